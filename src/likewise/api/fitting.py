"""`fit` and `model`: dispatch from a formula or a function to the model builder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Unpack

from likewise.api.options import Method, ModelOptions, copy_parameter_docs, expand_model_options
from likewise.api.surveys import Design
from likewise.data.formula.parser import parse_formula
from likewise.data.formula.roles import check_formula_labels
from likewise.data.formula.versions import LegacyFormula
from likewise.data.partitions.sources import is_partitioned
from likewise.data.tables import as_frame
from likewise.errors import ModelError
from likewise.inference.fit import Fit
from likewise.inference.model import Model
from likewise.models.formula.model import build_regression_model

Spec = str | Callable[..., Any]

_COMPOSITE_OPTIONS = {"components", "replicate", "site", "simulate"}


@expand_model_options
def fit(
    spec: Spec,
    data: Any = None,
    *,
    method: Method | None = None,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    seed: int | None = None,
    **options: Unpack[ModelOptions],
) -> Fit:
    """Fit a model by maximum likelihood. Equivalent to `model(spec, data, ...).fit()`.

    Parameters
    ----------
    spec : str or callable
        A formula such as `"y ~ x + (1 | group)"`, a NumPyro model function, or a JAX function of
        `(params, data)` that returns a log-likelihood or estimating equations.
    data : DataFrame, dict of arrays, path or Design
        The observations. A Dask data frame or a directory of Parquet files is fitted one partition
        at a time. A `Design` gives design-weighted estimates and design-based standard errors.
    method : str, default "auto"
        How the likelihood is computed. `model(...).methods` lists those that apply to a model,
        besides "auto" and "empirical".
    start : dict, optional
        Starting values by parameter name. For a JAX function it is required, and defines the names
        and shapes of the parameters.
    fixed : dict, optional
        Values at which to fix parameters, by name.
    seed : int, default 0
        The seed of any Monte Carlo computation.

    Other Parameters
    ----------------
    family : str, default "gaussian"
        The response distribution of a formula.
    link : str, optional
        The link function. The default is "identity" for gaussian and student_t, "logit" for
        binomial, beta and ordinal, and "log" for poisson, negative_binomial and gamma.
    parameterisation : {"ph", "aft"}, default "ph"
        For family="weibull": proportional hazards or accelerated failure time.
    dispersion : str, optional
        A formula such as `"~ x"` for the log of `sigma`, `shape`, `phi` or `theta`.
    zero_inflation : str, optional
        A formula for the logit of the probability of a structural zero. True means `"~ 1"`.
    hurdle : str, optional
        A formula for the logit of the probability of a zero. Other values are zero-truncated.
    frequency_weights : str or array, optional
        The column or values that count identical rows.
    precision_weights : str or array, optional
        The column or values of inverse variances, or of the trials of a binomial proportion.
    keep_zero_trials : bool, default False
        Whether binomial rows with no trials count as observations.
    reml : bool, default False
        Whether to estimate the variances of a Gaussian mixed or field model by REML.
    ties : {"efron", "breslow"}, default "efron"
        For family="cox": the approximation for tied event times.
    timefix : bool, default True
        For family="cox": whether times that differ only by rounding are tied.
    reference : {"auto", "zero", "mean"}, default "auto"
        For family="cox": the covariate values to which hazards are relative.
    alias_strata : bool, default True
        For family="cox": whether columns that are constant within strata are aliased.
    frailty : {"lognormal", "gamma"}, default "lognormal"
        The distribution of the `(1 | group)` term of a Cox or Weibull model.
    truncated : bool, optional
        Whether a frailty's group is observed only if all its members survive to entry. Required
        if there is late entry and the rows do not determine it.
    nugget : bool, optional
        Whether a `field(...)` has independent noise. By default only a Gaussian response does.
    neighbours : int, optional
        The number of nearest neighbours of each row in a Vecchia or pairwise likelihood.
    ordering : {"maxmin", "random", "coordinate", "given"}, optional
        The order of the sites in a Vecchia likelihood.
    cutoff : float or (float, float), optional
        The maximum distance, or distance and time lag, in a pairwise or tapered likelihood, or
        between the neighbours of an auto-model.
    calibration : {"null", "estimate"}, default "null"
        Where the tests of a pairwise spatial GLM evaluate the sensitivity and variability matrices.
    graph : matrix, edge list, dict or NetworkX graph, optional
        The adjacency of the sites of `neighbours(site)` in an auto-model.
    interior : bool, default False
        Whether the edge sites of an auto-model are conditioned on but contribute no term.
    given : str, optional
        A boolean column of other such sites.
    bounds : dict, optional
        `(lower, upper)` by parameter name, for a JAX function. None means unbounded.
    response : str, optional
        The entry of `data` that a log-likelihood or a `numpyro.factor` is the density of.
    components : str or list of tuples, optional
        The components of a composite likelihood: "independence", "pairwise", "blocks", "full", or
        tuples of row indices within a replicate. See `likewise.models.composite`.
    weights : array or callable, optional
        The weights of those components. For rows use `frequency_weights`, `precision_weights` or
        `Design(weights=)`.
    replicate : str or bool, optional
        The column that labels independent replicates, or True if they are the first axis of the
        terms.
    site : str or list of str, optional
        The columns of coordinates or times of a composite likelihood.
    block : str or int, optional
        For components="blocks": the grouping column, or the maximum number of rows in a block.
    simulate : callable, optional
        `simulate(params, rng)` draws a new response, for the variance of a composite score.
    variability : str, default "auto"
        The estimator of the variance of a composite score.
    window : float, optional
        The window width for variability="windows".
    residual_df : float, optional
        Under a `Design`: the denominator degrees of freedom of tests and intervals.
    jackknife : bool, default True
        For a mixed model under a `Design`: whether the variance is a one-step jackknife.
    equations : bool, optional
        Whether a JAX function returns estimating equations. By default it does with
        method="empirical", or under a `Design` if its result has columns.
    known_means : dict, optional
        For method="empirical": by column, a population mean or a dict of counts by level.
    adjusted : bool, default False
        Whether to use the adjusted empirical likelihood, which is finite everywhere.
    stratum_shares : bool, default True
        For method="empirical" under a `Design`: whether each stratum keeps its share of the mass.

    Returns
    -------
    Fit
        The estimates, with methods for tests, intervals, prediction and diagnostics.

    Raises
    ------
    ModelError
        If an option is unknown or does not apply to the model.
    DataError
        If the model cannot use the data.

    Examples
    --------
    >>> import likewise as lw
    >>> fit = lw.fit("Reaction ~ Days + (Days | Subject)", lw.dataset("sleepstudy"), reml=True)
    >>> print(f"{fit.params['Days']:.2f}")
    10.47
    """
    return model(spec, data, method=method, start=start, fixed=fixed, seed=seed, **options).fit()


@expand_model_options
def model(
    spec: Spec,
    data: Any = None,
    *,
    method: Method | None = None,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    seed: int | None = None,
    **options: Unpack[ModelOptions],
) -> Model:
    """Build a model and bind it to data, without fitting it. The parameters are those of `fit`.

    Returns
    -------
    Model
        `fit()` maximises its likelihood, `loglik(params)` evaluates it, and `at(params)` gives a
        candidate for `compare`.

    Examples
    --------
    >>> import likewise as lw
    >>> model = lw.model("n ~ 1", {"n": [0, 1, 2]}, family="poisson")
    >>> print(f"{model.loglik({'Intercept': 0.0}).value:.3f}")
    -3.693
    """
    if not (callable(spec) or isinstance(spec, str)):
        raise ModelError(f"A model is a formula or a function, not a {type(spec).__name__}.")
    presets: dict[str, Any] = {"start": start, "fixed": fixed, "seed": seed}

    def state(source: Any, **model_options: Any) -> Model:
        if isinstance(source, Design) or method == "empirical" or "equations" in model_options:
            from likewise.api.weighting import build_weighted_model

            return build_weighted_model(
                _build_base_model, spec, source, method, presets, model_options
            )
        return _build_base_model(spec, source, start, model_options)

    if is_partitioned(data.frame if isinstance(data, Design) else data):
        from likewise.api.partitioned import build_model_from_partitions

        result = build_model_from_partitions(state, spec, data, method, options)
    else:
        result = state(data, **options)
    result.fit_defaults = {"method": method, **presets}
    if "empirical" not in result.methods:
        result.alternative_model_factories = {
            "empirical": partial(model, spec, data, **presets, **options)
        }
    return result


copy_parameter_docs(fit, model)


def _build_base_model(spec: Spec, data: Any, start: Any, options: dict[str, Any]) -> Model:
    # Each kind of model is imported lazily, to keep the start-up of a small fit fast.
    if isinstance(spec, str):
        return _dispatch_formula_model(spec, data, options)
    if _COMPOSITE_OPTIONS & options.keys():
        from likewise.models.custom.composite.model import composite

        return composite(spec, data, start=start, **options)
    from likewise.models.custom import build_custom_model

    return build_custom_model(spec, data, start=start, **options)


def _dispatch_formula_model(text: str, data: Any, options: dict[str, Any]) -> Model:
    table = as_frame(data)
    formula = parse_formula(text, list(table))
    if not isinstance(text, LegacyFormula):  # A fit saved by 0.1.0 loads whatever its labels.
        check_formula_labels(formula, table)
    if options.get("family") == "cox" or any(map(options.get, ("frailty", "ties", "truncated"))):
        from likewise.models.formula.survival.model import build_survival_model

        return build_survival_model(formula, table, **options)
    if formula.neighbourhoods:
        from likewise.models.applications.lattice.model import build_auto_model

        return build_auto_model(formula, table, **options)
    if formula.fields:
        from likewise.models.formula.fields.build import build_field_model

        return build_field_model(formula, table, **options)
    if formula.has_latents:
        from likewise.models.formula.mixed.model import build_mixed_model

        if options.get("family") == "weibull":
            from likewise.models.formula.survival.late_entry import build_weibull_mixed_model

            return build_weibull_mixed_model(build_mixed_model, formula, table, **options)
        return build_mixed_model(formula, table, **options)
    return build_regression_model(formula, table, **options)
