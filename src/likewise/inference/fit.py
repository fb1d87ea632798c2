"""The public result of fitting, for every model and likelihood."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Never

import pandas as pd
from numpy.typing import ArrayLike

from likewise.errors import (
    ModelError,
    NotApplicableError,
    check_choice,
    check_integer,
    check_options,
)
from likewise.inference import residuals
from likewise.inference.checks import Checks, run_checks
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjusted import AdjustedFit
from likewise.inference.higher_order.cluster_leverage import BiasReducedWald
from likewise.inference.higher_order.forms import Form, Pivot
from likewise.inference.higher_order.rstar import RStarExpansion
from likewise.inference.hypotheses.bootstrap import Bootstrap, run_bootstrap
from likewise.inference.hypotheses.profiles import Profile, compute_profile
from likewise.inference.hypotheses.test_result import Alternative, Test
from likewise.inference.methods import Method, compute_confidence_intervals, run_hypothesis_test
from likewise.inference.output import tabulation
from likewise.inference.quantities import Hypothesis, QuantityKey, QuantityKeys
from likewise.inference.selection import get_correction
from likewise.introspection import get_parameters
from likewise.numerics.parallel import make_rng
from likewise.report.summary import Reportable, Summary, to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.higher_order.significance import Significance
    from likewise.inference.higher_order.size_simulation import RejectionRates
    from likewise.inference.higher_order.tangent_model import TangentModel

_EXPANSION_OPTIONS = ("form", "pivot", "replicates", "seed")
#: The attributes and methods that `dir` and tab completion show.
_PUBLIC = frozenset(
    {
        *(
            "params",
            "se",
            "cov",
            "monte_carlo_se",
            "loglik",
            "loglik_se",
            "aic",
            "bic",
            "nobs",
            "df",
        ),
        *("model", "method", "fixed", "seed", "status", "notes", "plots", "prediction_method"),
        *("estimate", "test", "confint", "profile", "anova", "bootstrap", "significance"),
        *("calibrate", "tangent_model", "robust", "holding", "predict", "means", "simulate"),
        *("residuals", "check", "latent", "weights", "overidentification", "plot"),
        *("table", "summary", "report", "to_dict", "to_json", "save"),
    }
)


class Fit(FitState, Reportable):
    """A model at its maximum, with methods for tests, intervals, prediction and reports.

    Wherever a parameter is named, you may give a term of the formula, an expression such as
    `"-Intercept / dose"`, or a function that takes the parameters by name.

    Attributes
    ----------
    params, se : pandas.Series
        Estimates and standard errors by parameter name, on the natural scale.
    cov : pandas.DataFrame
        The covariance of `params`.
    loglik, loglik_se : float
        The maximised log-likelihood and its numerical error.
    status : str
        "ok", "boundary", "approximate", "not-identified", "separation" or "not-converged".
    notes : list of str
        Messages about the status, the data and the likelihood.

    Examples
    --------
    >>> import likewise as lw
    >>> fit = lw.fit("Reaction ~ Days + (1 | Subject)", lw.dataset("sleepstudy"))
    >>> fit.status
    'ok'
    """

    def __dir__(self) -> list[str]:
        """List the public interface, omitting the state that only the package uses."""
        return [name for name in super().__dir__() if name.startswith("__") or name in _PUBLIC]

    # Inference

    @property
    def correction(self) -> str:
        """The family of methods from which `method="auto"` chooses for this fit."""
        return get_correction(self)

    @property
    def adjusted(self) -> AdjustedFit:
        """This model at the maximum of its restricted likelihood."""
        return self.get_or_build(AdjustedFit)

    @property
    def cr2_wald(self) -> BiasReducedWald:
        """The Wald test with the CR2 variance, which corrects for the leverage of clusters."""
        return self.get_or_build(BiasReducedWald)

    def test(
        self,
        null: Hypothesis,
        method: Method = "auto",
        alternative: Alternative = "two-sided",
        *,
        seed: int | None = 0,
        n_jobs: int = 1,
        **options: Any,
    ) -> Test:
        """Test that parameters have given values, or that a term is absent.

        Parameters
        ----------
        null : mapping, str, callable or list
            Null values by name. A name without a value is tested at 0, and a term for absence.
        method : str, default "auto"
            The test. "auto" selects one that suits the fit, and `Test.method` names it.
        alternative : {"two-sided", "greater", "less"}, default "two-sided"
            A one-sided alternative requires a null with one constraint.
        seed : int or None, default 0
            The random seed, for methods that simulate.
        n_jobs : int, default 1
            The number of workers, for methods that simulate.
        **options
            These depend on `method`:

            - `replicates`, the number of simulated data sets: "auto", "lr", "adjusted",
              "bootstrap", "bartlett" and "rstar".
            - `alpha`, the level at which the decision must be accurate: "auto", "lr" and
              "adjusted".
            - `adjustment`, the calibration of a composite, weighted or sandwich ratio: "auto",
              "lr" and "lr-f". One of "exact", "moment", "satterthwaite", "chandler-bate" and
              "pace-salvan-sartori".
            - `given`, constraints that are assumed true: "auto", "exact", "satterthwaite",
              "kenward-roger", "adjusted-wald" and "cr2".
            - `form`: "rstar". `pivot`: "rstar" and "conditional". See `significance`.

        Returns
        -------
        Test
            With `statistic`, `df`, `pvalue`, `reference`, `method` and `notes`.

        Examples
        --------
        >>> pvalue = fit.test("Days").pvalue
        >>> test = fit.test({"Days": 10}, method="lr", alternative="greater")
        """
        options |= {"seed": seed, "n_jobs": n_jobs}
        return run_hypothesis_test(self, null, method, alternative, options)

    def confint(
        self,
        names: QuantityKeys | None = None,
        level: float = 0.95,
        method: Method = "auto",
        *,
        seed: int | None = 0,
        n_jobs: int = 1,
        **options: Any,
    ) -> pd.DataFrame:
        """Compute confidence intervals by inverting a test.

        Parameters
        ----------
        names : str, callable, list or mapping, optional
            The quantities; a mapping gives them labels. By default, every free parameter.
        level : float, default 0.95
            The confidence level.
        method : str, default "auto"
            The test to invert, as in `test`. "auto" selects one for each quantity.
        seed : int or None, default 0
            The random seed, for methods that simulate.
        n_jobs : int, default 1
            The number of workers.
        **options
            `replicates` for "bootstrap", "bartlett" and "rstar"; `form` for "rstar"; `pivot` for
            "rstar" and "conditional".

        Returns
        -------
        pandas.DataFrame
            A row for each quantity, with `lower`, `upper`, `lower_end` and `upper_end`. The last
            two hold "found", "limit", "unbounded" or "failed".

        Examples
        --------
        >>> intervals = fit.confint(["Days", "Intercept / Days"], level=0.9, method="profile")
        """
        options |= {"seed": seed, "n_jobs": n_jobs}
        return compute_confidence_intervals(self, names, level, method, options)

    def profile(
        self,
        *names: QuantityKey,
        points: int | None = None,
        values: ArrayLike | None = None,
        n_jobs: int = 1,
    ) -> Profile:
        """Compute the profile likelihood of one or two quantities.

        Parameters
        ----------
        *names : str or callable
            One or two quantities.
        points : int, optional
            The grid size for each quantity. By default 31 for one quantity and 17 for two.
        values : array_like, optional
            An explicit grid, or a pair of grids for two quantities.
        n_jobs : int, default 1
            The number of workers.

        Returns
        -------
        Profile
            With `table` and `plot()`.

        Examples
        --------
        >>> table = fit.profile("Days", values=[9, 10, 11]).table
        """
        targets = [target for name in names for target in self._resolve_targets(name)]
        self._check_free(targets)
        self._check_converged()
        return compute_profile(self.refit_by_ml_if_needed(targets), targets, points, values, n_jobs)

    def anova(
        self, method: Method = "auto", *, seed: int | None = 0, n_jobs: int = 1, **options: Any
    ) -> pd.DataFrame:
        """Test each term, given the other terms that do not contain it (type II).

        Parameters
        ----------
        method, seed, n_jobs, **options
            As in `test`.

        Returns
        -------
        pandas.DataFrame
            A row for each term, with `statistic`, `df`, `pvalue` and `reference`.

        Examples
        --------
        >>> terms = fit.anova("lr")
        """
        options |= {"seed": seed, "n_jobs": n_jobs}
        return self._attach_status(tabulation.run_term_tests(self, method, options))

    def bootstrap(
        self,
        names: QuantityKeys | None = None,
        replicates: int = 999,
        seed: int | None = 0,
        n_jobs: int = 1,
    ) -> Bootstrap:
        """Refit data sets simulated from this fit (the parametric bootstrap).

        Parameters
        ----------
        names : str, callable, list or mapping, optional
            The quantities to estimate. By default, every free parameter.
        replicates : int, default 999
            The number of simulated data sets.
        seed : int or None, default 0
            The random seed.
        n_jobs : int, default 1
            The number of workers. The result does not depend on it.

        Returns
        -------
        Bootstrap
            With `draws`, `se`, `bias` and `failures`.

        Examples
        --------
        >>> se = fit.bootstrap("Days", replicates=50).se
        """
        self._check_converged()
        return run_bootstrap(
            self, self._resolve_targets(names), replicates, seed=seed, n_jobs=n_jobs
        )

    def significance(
        self,
        name: QuantityKey,
        values: ArrayLike | None = None,
        *,
        form: Form = "auto",
        pivot: Pivot | None = None,
        replicates: int | None = None,
        seed: int | None = 0,
        **unknown: Never,
    ) -> Significance:
        """Tabulate the Wald statistic, r, r* and the modified profile likelihood of one quantity.

        Parameters
        ----------
        name : str or callable
            The quantity.
        values : array_like, optional
            Its null values. By default, a grid that covers the 99% intervals.
        form : {"auto", "skovgaard", "canonical"}, default "auto"
            The form of r*. "canonical" requires a Cox model without a frailty.
        pivot : callable, optional
            A function of `(params, y)` whose distribution does not depend on the parameters.
        replicates : int, optional
            The number of data sets, if the form is simulated.
        seed : int or None, default 0
            The random seed for that simulation.

        Returns
        -------
        Significance
            With `table`, `modified_estimate` and `plot()`.

        Examples
        --------
        >>> table = fit.significance("Days", [9, 10, 11]).table
        """
        from likewise.inference.higher_order.significance import compute_significance_function

        self._check_converged()
        check_options(unknown, _EXPANSION_OPTIONS)
        return compute_significance_function(
            self, self._resolve_targets(name), values, form, pivot, replicates, seed
        )

    def calibrate(
        self,
        null: Hypothesis | None = None,
        replicates: int = 2000,
        *,
        params: Mapping[str, Any] | None = None,
        tests: Sequence[Method] | None = None,
        level: float = 0.95,
        seed: int | None = 0,
        n_jobs: int = 1,
        **unknown: Never,
    ) -> RejectionRates:
        """Estimate how often each test rejects a true hypothesis, by simulation from this fit.

        Parameters
        ----------
        null : mapping, str or list, optional
            Values by name are one hypothesis, under which the data are simulated. Names are each
            tested at their true value. By default, every free parameter.
        replicates : int, default 2000
            The number of simulated data sets.
        params : mapping, optional
            True values that replace the estimates.
        tests : sequence of str, optional
            Methods of `test`. By default "wald", "lr", and "rstar" if it needs no simulation.
        level : float, default 0.95
            One minus the nominal rejection rate.
        seed : int or None, default 0
            The random seed.
        n_jobs : int, default 1
            The number of workers.

        Returns
        -------
        RejectionRates
            With `table`, `statistics`, `failures`, `declined` and `plot()`.

        Examples
        --------
        >>> rates = fit.calibrate("Days", 50, tests=["wald", "lr"]).table
        """
        from likewise.inference.higher_order.size_simulation import simulate_rejection_rates

        self._check_converged()
        check_options(unknown, ("params", "tests", "level", "seed", "n_jobs"))
        return simulate_rejection_rates(self, null, replicates, params, tests, level, seed, n_jobs)

    def tangent_model(
        self,
        *,
        form: Form = "auto",
        pivot: Pivot | None = None,
        replicates: int | None = None,
        seed: int | None = 0,
        **unknown: Never,
    ) -> TangentModel:
        """Build the tangent exponential model at the data, which also gives the p* density.

        Parameters
        ----------
        form, pivot, replicates, seed
            As in `significance`.

        Returns
        -------
        TangentModel
            With `phi`, `density`, `pstar` and `plot`.

        Examples
        --------
        >>> phi = fit.tangent_model().phi({"Days": 10})
        """
        from likewise.inference.higher_order.tangent_model import TangentModel

        self._check_converged()
        check_options(unknown, _EXPANSION_OPTIONS)
        return TangentModel(RStarExpansion(self, form, pivot, replicates, seed))

    def robust(self, cluster: str | ArrayLike | None = None) -> Fit:
        """Return this fit with sandwich errors, and tests and intervals corrected to match.

        Parameters
        ----------
        cluster : str or array_like, optional
            A label for each row, or the name of a column that the model holds. By default, each
            independent unit of the model is a cluster.

        Returns
        -------
        Fit
            A new fit with the same estimates.

        Examples
        --------
        >>> se = fit.robust("Subject").se
        """
        if self.estimates.kind in ("weighted", "empirical"):
            raise NotApplicableError("The errors of this fit are already of the sandwich form.")
        clusters = True if cluster is None else self.model.encode_row_labels(cluster)
        return Fit.from_maximum(
            self.model, self.maximum, self.fixed, self.requested_method, self.seed, clusters
        )

    # Prediction and diagnostics

    def predict(self, data: Any = None, **options: Any) -> pd.Series | pd.DataFrame:
        """Predict the response for new rows, or for the fitted rows.

        Parameters
        ----------
        data : table, optional
            The new rows. By default, the rows that were fitted.
        **options
            These depend on the model, and an unknown option raises ModelError:

            - Formulas: `interval` ("confidence" or "prediction"), `level`, `method`, `scale`
              ("response" or "link"), `above` (a threshold to exceed), `quantile` and `trials`.
            - With grouping terms: `effects` ("fitted", "zero" or "average").
            - With a field: `leave_out`, `draws` and `seed`.
            - NumPyro models: `interval`, `level`, `site` and `latent` ("fitted" or "average").

        Returns
        -------
        pandas.Series or pandas.DataFrame
            A value for each row, or a table if there are intervals or several values a row.

        Examples
        --------
        >>> limits = fit.predict({"Days": [5]}, effects="zero", interval="confidence")
        """
        return self._attach_status(self.model.predict(self, data, **options), warn=True)

    def means(self, *factors: str, **options: Any) -> Any:
        """Compute marginal means at the levels of factors.

        Parameters
        ----------
        *factors : str
            The variables whose levels are crossed. Other factors are averaged with equal weights,
            and covariates are set to their means.
        **options
            For a formula: `at` (values of covariates), `scale` ("response" or "link"), `level`
            (0.95), `effects` ("zero" or "average") and `method` ("auto" or "wald").

        Returns
        -------
        Means
            With `table`, and `contrasts()` to compare the means.

        Examples
        --------
        >>> contrasts = fit.means("Days", at={"Days": [0, 9]}).contrasts()
        """
        self._check_converged()
        return self.model.compute_marginal_means(self, factors, **options)

    def simulate(self, n: int = 1, seed: int | None = None) -> pd.DataFrame:
        """Simulate responses at the estimates, with new latent variables.

        Parameters
        ----------
        n : int, default 1
            The number of data sets.
        seed : int, optional
            The random seed. By default each call differs.

        Returns
        -------
        pandas.DataFrame
            A column for each data set.

        Examples
        --------
        >>> responses = fit.simulate(3, seed=1)
        """
        check_integer("n", n, 1)
        responses = self.model.simulate(self.x, n, make_rng(seed))
        return self._attach_status(self.model.build_response_table(responses), warn=True)

    def residuals(self, seed: int | None = 0) -> pd.Series:
        """Compute quantile residuals, which are standard normal if the model is correct.

        Parameters
        ----------
        seed : int or None, default 0
            The random seed. Residuals of a discrete response are randomised.

        Returns
        -------
        pandas.Series
            A residual for each observation.

        Examples
        --------
        >>> sd = fit.residuals().std()
        """
        if isinstance(seed, str):
            raise ModelError(
                f"residuals() returns quantile residuals and takes no type such as {seed!r}; its "
                "only argument is seed."
            )
        return self._attach_status(residuals.compute_quantile_residuals(self, seed), warn=True)

    def check(self, seed: int | None = 0) -> Checks:
        """Run goodness-of-fit checks: residuals, proportional hazards or simulated counts.

        Parameters
        ----------
        seed : int or None, default 0
            The random seed for residuals and simulation.

        Returns
        -------
        Checks
            With `tables`, a dict of the checks that apply by caption.

        Examples
        --------
        >>> moments = fit.check().tables["Quantile residuals"]
        """
        self._check_converged()
        return run_checks(self, seed)

    def latent(self) -> pd.DataFrame:
        """Predict the latent variables from the data.

        Returns
        -------
        pandas.DataFrame
            A row for each latent value, with its prediction and uncertainty.

        Examples
        --------
        >>> effects = fit.latent()
        """
        return self._attach_status(self.model.predict_latent(self), warn=True)

    def weights(self) -> pd.Series:
        """Return the probability that an empirical likelihood assigns to each row.

        Returns
        -------
        pandas.Series
            The probabilities at the estimate. This requires `method="empirical"`.

        Examples
        --------
        >>> empirical = lw.fit("Reaction ~ Days", lw.dataset("sleepstudy"), method="empirical")
        >>> weights = empirical.weights()
        """
        from likewise.inference.empirical import compute_fitted_weights

        return self._attach_status(compute_fitted_weights(self))

    def overidentification(self) -> Test:
        """Test whether estimating equations that outnumber the parameters can all hold.

        Returns
        -------
        Test
            Qin and Lawless's test. This requires `method="empirical"`.

        Examples
        --------
        >>> import jax.numpy as jnp
        >>> def equations(params, data):
        ...     residual = data["time"] - params["mean"]
        ...     return jnp.column_stack([residual, residual**2 - params["mean"] ** 2])
        >>> data = lw.dataset("leuk")
        >>> empirical = lw.fit(equations, data, start={"mean": 30.0}, method="empirical")
        >>> pvalue = empirical.overidentification().pvalue
        """
        from likewise.inference.empirical import run_overidentification_test

        return run_overidentification_test(self)

    def plot(self, kind: str | None = None, **options: Any) -> Figure:
        """Draw a plot of this fit.

        Parameters
        ----------
        kind : str, optional
            A key of `plots`, which depends on the model. By default, the first.
        **options
            These depend on `kind`: `seed` for "residuals", and the arguments of `table` for
            "estimates". The guide to each model lists those of its plots.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> figure = fit.plot("estimates", level=0.9)
        """
        plots = self.plots
        check_choice("plot", kind or next(iter(plots)), plots)
        plot_function = plots[kind or next(iter(plots))]
        keywords = list(get_parameters(plot_function).values())[1:]
        if all(keyword.kind is not keyword.VAR_KEYWORD for keyword in keywords):
            check_options(options, [keyword.name for keyword in keywords], "option of this plot")
        return plot_function(self, **options)

    @property
    def plots(self) -> Mapping[str, Any]:
        """The plot functions of this fit, by the `kind` that `plot` takes."""
        return residuals.collect_plot_functions(self.model)

    # Reports

    def table(
        self,
        method: Method = "auto",
        level: float = 0.95,
        *,
        seed: int | None = 0,
        n_jobs: int = 1,
        **options: Any,
    ) -> pd.DataFrame:
        """Tabulate the estimates with standard errors, intervals and p-values.

        Parameters
        ----------
        method, level, seed, n_jobs, **options
            As in `confint`. With "auto", Wald intervals replace those that are slow to profile.

        Returns
        -------
        pandas.DataFrame
            A row for each parameter. `pvalue` tests 0, for parameters that may have either sign.

        Examples
        --------
        >>> pvalues = fit.table()["pvalue"]
        """
        options |= {"seed": seed, "n_jobs": n_jobs}
        return self._attach_status(tabulation.build_parameter_table(self, method, level, options))

    def summary(
        self,
        method: Method = "auto",
        level: float = 0.95,
        *,
        seed: int | None = 0,
        n_jobs: int = 1,
        **options: Any,
    ) -> Summary:
        """Summarise the model, the estimates and the notes. Printing a fit shows this.

        Parameters
        ----------
        method, level, seed, n_jobs, **options
            As in `table`.

        Returns
        -------
        Summary
            It prints as text, and renders as HTML in a notebook.

        Examples
        --------
        >>> text = str(fit.summary("wald", level=0.9))
        """
        return tabulation.build_fit_summary(
            self, self.table(method, level, seed=seed, n_jobs=n_jobs, **options)
        )

    def report(
        self,
        path: str | PathLike[str],
        method: Method = "auto",
        level: float = 0.95,
        *,
        seed: int | None = 0,
        n_jobs: int = 1,
        **options: Any,
    ) -> None:
        """Write one self-contained HTML page: data, model, estimates, accuracy and plots.

        Parameters
        ----------
        path : str or path-like
            The output file.
        method, level, seed, n_jobs, **options
            As in `table`.

        Examples
        --------
        >>> fit.report("fit.html")
        """
        from likewise.inference.output.reporting import write_fit_report

        write_fit_report(
            self, path, self.summary(method, level, seed=seed, n_jobs=n_jobs, **options)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the estimates and metadata as plain Python data.

        Returns
        -------
        dict
            With the keys `model`, `facts`, `params`, `se`, `loglik`, `loglik_se`, `method`,
            `status`, `notes`, `nobs`, `df`, `aic`, `bic` and `fixed`, and `monte_carlo_se` for a
            sampled likelihood.

        Examples
        --------
        >>> slope = fit.to_dict()["params"]["Days"]
        """
        return tabulation.convert_to_dict(self)

    def to_json(self) -> str:
        """Return the result of `to_dict` as JSON text."""
        return to_json(self.to_dict())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with the columns that it used, to a data-only file that `load` reads.

        Parameters
        ----------
        path : str or path-like
            The output file.

        Examples
        --------
        >>> fit.save("fit.lw")
        >>> restored = lw.load("fit.lw")
        """
        from likewise.inference.output.serialization import save_fit

        save_fit(self, path)
