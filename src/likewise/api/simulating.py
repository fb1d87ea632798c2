"""Inference for models that can only be simulated."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd

from likewise.api.fitting import model
from likewise.data.formula.factors import require_numeric
from likewise.errors import DataError, ModelError, check_options, format_unknown_name
from likewise.inference.abc import sampling
from likewise.inference.abc.choice import Choice, choose_model
from likewise.inference.abc.posterior import Posterior
from likewise.inference.abc.priors import EmpiricalPrior, ProductPrior
from likewise.inference.abc.runner import Runner
from likewise.inference.abc.sampling import Settings
from likewise.inference.abc.sources import SimulationSource
from likewise.models.custom.simulators.sources import build_source
from likewise.report.progress import track_progress


def abc(
    simulator: Any,
    observed: Any = None,
    prior: Any = None,
    *,
    summaries: Callable[..., Any] | None = None,
    distance: Callable[..., float] | None = None,
    epsilon: float | None = None,
    method: Literal["smc", "rejection"] = "smc",
    adjust: bool | None = None,
    draws: int | None = None,
    budget: int | None = None,
    where: Any = None,
    vectorised: bool = False,
    prior_weights: Mapping[Any, float] | None = None,
    batch: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
    **options: Any,
) -> Posterior | Choice:
    """Run approximate Bayesian computation (ABC) for a model that can only be simulated.

    Parameters
    ----------
    simulator : callable, str, Model, DataFrame or dict
        A function of `(params, rng)`, or of `(params, key)` for JAX; a NumPyro function; a formula;
        a model; or a table of simulations. A dict of these requests model choice.
    observed : object
        The observed data. With a table of simulations, the observed summaries by column.
    prior : dict, optional
        SciPy or NumPyro distributions by parameter name. For model choice, a dict of these by
        model. A NumPyro function defines its prior itself.
    summaries : callable, optional
        Maps a data set to summary statistics. By default they are learnt from simulations.
    distance : callable, optional
        The distance between simulated and observed summaries. The default is Euclidean, with
        adaptive scaling.
    epsilon : float, optional
        The tolerance on `distance`, or on the unscaled Euclidean distance. By default it is the
        smallest that `budget` simulations allow for `draws` draws.
    method : {"smc", "rejection"}, default "smc"
        The sampler.
    adjust : bool, optional
        Whether to apply a regression adjustment. The default is True unless `epsilon` is given.
    draws : int, optional
        The number of posterior draws. The default is `budget // 25`, clipped to 20 to 2,000.
    budget : int, optional
        The maximum number of simulations: by default 100,000, or 3,000,000 with `epsilon`, and at
        least 20 for each of `draws`.
    where : callable or dict, optional
        A predicate on the parameters that truncates the prior. For model choice, a dict by model.
    vectorised : bool, default False
        Whether `simulator` and `summaries` take a batch along the leading axis.
    prior_weights : dict, optional
        For model choice: the prior probabilities of the models.
    batch : int, optional
        The number of simulations in a batch.
    checkpoint : str or path, optional
        A directory from which an interrupted run resumes.
    seed : int, default 0
        The seed of the simulations.
    n_jobs : int, default 1
        The number of workers.
    **options
        For a formula: options of `model`, such as `family`.

    Returns
    -------
    Posterior or Choice
        Weighted posterior draws, or the posterior probabilities of several models.

    Examples
    --------
    >>> from scipy import stats
    >>> import likewise as lw
    >>> def simulate_mean(params, rng):
    ...     return rng.normal(params["mu"], 1, 20).mean()
    >>> posterior = lw.abc(simulate_mean, 0.5, {"mu": stats.norm()}, epsilon=0.2, draws=100)
    >>> list(posterior.draws)
    ['mu']
    """
    if not isinstance(simulator, str):
        check_options(options, abc.__kwdefaults__ or ())
    for name, function in {"summaries": summaries, "distance": distance}.items():
        if not (function is None or callable(function)):
            raise ModelError(f"{name}= must be a function, not a {type(function).__name__}.")
    if isinstance(simulator, pd.DataFrame):
        settings = Settings.from_options("rejection", len(simulator), draws, epsilon, adjust)
        return Posterior(_sample_from_table(simulator, observed, prior, settings, distance))
    settings = Settings.from_options(method, budget, draws, epsilon, adjust)
    batch_size = None if batch is None else sampling.parse_count("batch", batch, 1)

    def source(value: Any, model_prior: Any, model_where: Any) -> SimulationSource:
        value = model(value, observed, **options) if isinstance(value, str) else value
        return build_source(
            value, observed, model_prior, model_where, summaries, vectorised, batch_size
        )

    with track_progress("Simulating", settings.budget) as report:
        runner = Runner(seed, n_jobs, checkpoint, report)
        if not isinstance(simulator, Mapping):
            return Posterior(
                sampling.run_sampler(source(simulator, prior, where), settings, distance, runner)
            )
        priors, regions = (
            _read_per_model_option(name, value, simulator)
            for name, value in (("prior", prior), ("where", where))
        )
        sources = {
            k: source(specification, priors.get(k), regions.get(k))
            for k, specification in simulator.items()
        }
        return choose_model(sources, settings, distance, prior_weights, runner)


def _read_per_model_option(option: str, value: Any, models: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(value or {}, Mapping) or not set(value or {}) <= set(models):
        raise ModelError(f"With several models, {option}= is a dict by model: {list(models)}.")
    return value or {}


def _sample_from_table(
    table: pd.DataFrame, observed: Any, prior: Any, settings: Settings, distance: Any
) -> sampling.SamplingRun:
    """Run rejection ABC on a table of simulations.

    The columns named in `observed` are summaries. The parameters are the columns named in `prior`,
    r else all the others.
    """
    if not isinstance(observed, Mapping | pd.Series):
        raise ModelError(
            "With a table, give the observed summaries by column, as in {'mean': 1.2}."
        )
    labels = list(dict(observed))
    user_prior = None if prior is None else ProductPrior(prior)
    names = user_prior.names if user_prior else [name for name in table if name not in labels]
    for name in [*labels, *names]:
        if name not in table:
            raise DataError(format_unknown_name("column", name, table))
    if not names:
        raise DataError("The table has no column for a parameter.")
    target = np.array([observed[label] for label in labels], float)
    if not np.isfinite(target).all():
        raise DataError(f"The observed summaries must be finite numbers, with no NaN: {target}.")
    points = np.column_stack([require_numeric(table[name].to_numpy(), name) for name in names])
    statistics = np.column_stack(
        [require_numeric(table[name].to_numpy(), name, finite=False) for name in labels]
    )
    resolved_prior = user_prior or EmpiricalPrior(names, points)
    return sampling.run_table_rejection(
        resolved_prior, points, statistics, target, labels, settings, distance
    )
