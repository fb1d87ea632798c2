"""`Design`: a table together with its sampling design."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, Literal

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.records import list_columns
from likewise.data.partitions import sources
from likewise.data.survey import reading
from likewise.data.survey.calibration import read_margins
from likewise.data.survey.replicates import (
    GENERATED_REPLICATE_TYPES,
    Replicates,
    generate_replicates,
    get_replicate_scales,
)
from likewise.data.survey.structure import Survey
from likewise.data.tables import as_frame, select_columns
from likewise.errors import DataError, ModelError, check_choice, check_options, check_positive
from likewise.models.wrappers.survey import descriptive
from likewise.models.wrappers.survey.results import Description
from likewise.numerics.parallel import make_rng
from likewise.report.summary import Reportable, Summary

PARTITIONED_SCOPE = (
    "Only regressions, with or without a design, and mixed models with nested groups are fitted a "
    "partition at a time."
)


class Design(Reportable):
    """A survey sample. Pass it as the data of any model, or use its descriptive estimators.

    An option that describes rows is a column name or one value for each row. `strata`, `psu`,
    `weights`, `probabilities` and `fpc` also take a list of columns, one for each sampling stage.

    Parameters
    ----------
    data : DataFrame, dict of arrays or path
        The sampled rows, which may be a Dask data frame or a directory of Parquet files.
    strata : str, list or array, optional
        The stratum labels.
    psu : str, list or array, optional
        The labels of the primary sampling units, nested in strata. By default each row is one.
    weights : str, list or array, optional
        The sampling weights. By default they follow from `fpc`, or are equal.
    probabilities : str, list or array, optional
        The inclusion probabilities, instead of `weights`.
    response_probabilities : str or array, optional
        Known probabilities of responding, by which the weights are divided.
    fpc : str, list or array, optional
        The number of units in the stratum's population, or the sampling fraction. Without it, PSUs
        count as drawn with replacement.
    lonely_psu : {"fail", "certainty", "adjust", "average"}, default "fail"
        The variance rule for a stratum with one PSU.
    replicates : str, list or array, optional
        "jackknife", "brr", "fay" or "bootstrap" to generate replicate weights. Or supplied weights:
        a list of columns, a pattern for the start of their names, or a matrix.
    replicate_type : {"jackknife", "brr", "fay", "bootstrap", "sdr"}, optional
        How supplied replicate weights were made.
    scale : float or array, optional
        The factor on the squared deviations of supplied replicates, instead of `replicate_type`.
    fay : float, optional
        Fay's coefficient, in [0, 1). For generated replicates the default is 0.5.
    centre : {"mean", "estimate"}, default "mean"
        The value from which replicate estimates deviate.
    n_replicates : int, default 500
        The number of generated bootstrap replicates.
    df : float, optional
        The design degrees of freedom. The default is the number of PSUs minus that of strata.
    seed : int, default 0
        The seed of generated bootstrap replicates.
    n_jobs : int, default 1
        The number of workers that fit a model to the replicates.

    Examples
    --------
    >>> import likewise as lw
    >>> design = lw.Design(lw.dataset("nhanes_chol"), strata="stratum", psu="psu", weights="weight")
    >>> print(f"{design.mean('hi_chol').params['hi_chol']:.3f}")
    0.112
    >>> fit = lw.fit("hi_chol ~ race + sex", design, family="binomial")
    """

    #: The Dask data frame, if the table is too large for memory.
    frame: Any = None

    def __init__(
        self,
        data: Any,
        *,
        strata: Any = None,
        psu: Any = None,
        weights: Any = None,
        probabilities: Any = None,
        response_probabilities: Any = None,
        fpc: Any = None,
        lonely_psu: Literal["fail", "certainty", "adjust", "average"] = "fail",
        replicates: Any = None,
        replicate_type: Literal["jackknife", "brr", "fay", "bootstrap", "sdr"] | None = None,
        scale: Any = None,
        fay: float | None = None,
        centre: Literal["mean", "estimate"] = "mean",
        n_replicates: int | None = None,
        df: float | None = None,
        seed: int | None = 0,
        n_jobs: int = 1,
        **unknown_options: Any,
    ) -> None:
        check_options(unknown_options, Design.__init__.__kwdefaults__ or (), "option of Design")
        self.data = table = as_frame(data).copy(deep=False)
        if not len(table):
            raise DataError("The data have no rows.")
        is_generated = isinstance(replicates, str) and replicates in GENERATED_REPLICATE_TYPES
        is_supplied = replicates is not None and not is_generated
        kind = replicates if is_generated else replicate_type
        _check_replication(is_supplied, kind, replicate_type, scale, fay, centre, n_replicates)
        if df is not None:
            check_positive("df", df)
        if is_supplied and any(option is not None for option in (strata, psu, fpc)):
            raise ModelError("Supplied replicate weights take the place of strata, psu and fpc.")

        stages = () if is_supplied else reading.read_stages(table, strata, psu, fpc, lonely_psu)
        final_weights, stage_weights = reading.read_weights(
            table, stages, weights, probabilities, response_probabilities
        )
        replicate_set = None
        if is_supplied:
            reserved = [weights, probabilities, response_probabilities]
            matrix = reading.read_replicates(table, replicates, final_weights, reserved)
            replicate_set = Replicates(
                matrix, get_replicate_scales(len(matrix), kind, scale, fay), centre, n_jobs
            )
        elif is_generated:
            fay = 0.5 if kind == "fay" and fay is None else fay or 0.0
            matrix, scales = generate_replicates(
                replicates, stages, n_replicates or 500, fay, make_rng(seed)
            )
            replicate_set = Replicates(
                np.multiply(matrix, final_weights, out=matrix), scales, centre, n_jobs
            )
        full_domain = np.ones(len(table), bool)
        self.survey = Survey(
            final_weights, stages, full_domain, stage_weights, (), replicate_set, df
        )

    # `help` takes the signature of a class from `__new__`.
    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, data: Any = None, **options: Any) -> Design:
        if cls is Design and sources.is_partitioned(data):
            cls = PartitionedDesign if PartitionedDesign.is_applicable(data, options) else cls
        return super().__new__(cls)

    @property
    def weights(self) -> pd.Series:
        """The weight of each row after any calibration, and zero outside the domain."""
        return pd.Series(self.survey.weights * self.survey.domain, self.data.index, name="weight")

    @property
    def replicate_weights(self) -> pd.DataFrame | None:
        if self.survey.replicates is None:
            return None
        return pd.DataFrame(self.survey.replicates.weights.T, self.data.index).add_prefix("rep")

    @property
    def df(self) -> float:
        """The design degrees of freedom: the number of PSUs minus the number of strata."""
        return self.survey.df(self.survey.rows)

    def summary(self) -> Summary:
        rows = self.survey.rows
        weights = self.survey.weights[rows]
        facts = {
            **self.survey.get_summary_metadata(rows),
            "Observations": f"{len(rows):,}",
            "Weights": f"{weights.min():,.6g} to {weights.max():,.6g}, sum {weights.sum():,.8g}",
        }
        return Summary("Survey design", facts)

    # Derived designs

    def subset(self, mask: Any) -> Design:
        """Restrict the estimates to a domain. The other rows stay in the design for the variance.

        Parameters
        ----------
        mask : str or array of bool
            A condition such as `"age >= 20"`, or one truth value for each row.

        Returns
        -------
        Design
            A copy restricted to the domain.

        Examples
        --------
        >>> women = design.subset("sex == 'female'")
        """
        mask = Expression.parse(mask, self.data.columns) if isinstance(mask, str) else mask
        in_domain = reading.read_domain(self.data, mask)
        survey = replace(self.survey, domain=self.survey.domain & in_domain)
        if not len(survey.rows):
            raise DataError("No row with a weight is in this domain.")
        return self._copy_with_survey(survey)

    def calibrate(
        self,
        totals: Any,
        method: Literal["linear", "raking", "logit"] | None = None,
        *,
        population: float | None = None,
        bounds: tuple[float, float] | None = None,
    ) -> Design:
        """Adjust the weights to match known population totals.

        Parameters
        ----------
        totals : dict
            By column, the total of a numeric variable or a dict of counts by level.
        method : {"linear", "raking", "logit"}, optional
            The default is "linear", or "logit" if `bounds` is given.
        population : float, optional
            The population size, if no factor in `totals` determines it.
        bounds : (float, float), optional
            For method="logit": limits on the ratio of new weight to old, on each side of 1.

        Returns
        -------
        Design
            A copy with the calibrated weights.

        Examples
        --------
        >>> calibrated = design.calibrate({"sex": {"female": 140e6, "male": 136e6}})
        """
        method = method or ("linear" if bounds is None else "logit")
        check_choice("method", method, ["linear", "raking", "logit"])
        if (bounds is None) == (method == "logit"):
            raise ModelError(
                "bounds= is required for method='logit', and applies to no other; got "
                f"method={method!r} and bounds={bounds!r}."
            )
        if bounds is not None and not (
            np.shape(bounds) == (2,) and -np.inf < bounds[0] < 1 < bounds[1] < np.inf
        ):
            raise ModelError(f"bounds must lie on each side of 1, as (0.5, 2) do, not {bounds!r}.")
        margins = read_margins(self.data, self.survey.rows, totals, population)
        return self._copy_with_survey(self.survey.calibrate(margins, method, bounds or (0, np.inf)))

    def poststratify(self, by: str | list[str], counts: Any) -> Design:
        """Adjust the weights to match the population count of each post-stratum.

        Parameters
        ----------
        by : str or list of str
            The columns that define the post-strata.
        counts : dict
            The population count by level, or by tuple of levels.

        Returns
        -------
        Design
            A copy with the calibrated weights.

        Examples
        --------
        >>> adjusted = design.poststratify("sex", {"female": 140e6, "male": 136e6})
        """
        if not hasattr(counts, "items"):
            raise ModelError("counts must be a dict by level, as in {'f': 5200, 'm': 4800}.")
        return self.calibrate({by if isinstance(by, str) else tuple(by): counts})

    def rake(self, margins: Any) -> Design:
        """Adjust the weights by raking, to match the marginal counts of several factors.

        Parameters
        ----------
        margins : dict
            `{column: {level: count}}`.

        Returns
        -------
        Design
            A copy with the calibrated weights.

        Examples
        --------
        >>> races = {"r1": 42e6, "r2": 181e6, "r3": 33e6, "r4": 20e6}
        >>> raked = design.rake({"sex": {"female": 140e6, "male": 136e6}, "race": races})
        """
        return self.calibrate(margins, "raking")

    # Descriptive estimates

    def mean(self, variables: Any, by: Any = None) -> Description:
        """Estimate the means of numeric variables, and the share of each level of a factor.

        Parameters
        ----------
        variables : str or list of str
            Columns, or expressions such as `"age > 60"`.
        by : str or list of str, optional
            Columns or expressions that define groups, each with its own estimates.

        Returns
        -------
        Description
            The estimates, with standard errors, intervals and design effects.

        Examples
        --------
        >>> difference = design.mean("hi_chol", by="sex").estimate("male - female")
        """
        return descriptive.estimate_means(*self._get_survey_and_table(variables, by), variables, by)

    def proportion(self, variables: Any, by: Any = None) -> Description:
        """Estimate the share that is true, or that has each level, with intervals in [0, 1].

        Parameters
        ----------
        variables : str or list of str
            Columns, or expressions such as `"age > 60"`.
        by : str or list of str, optional
            Columns or expressions that define groups, each with its own estimates.

        Returns
        -------
        Description
            The estimates, with standard errors, intervals and design effects.

        Examples
        --------
        >>> intervals = design.proportion("hi_chol", by="race").confint()
        """
        return descriptive.estimate_means(
            *self._get_survey_and_table(variables, by), variables, by, shares=True
        )

    def total(self, variables: Any, by: Any = None) -> Description:
        """Estimate the totals of numeric variables, and the count of each level of a factor.

        Parameters
        ----------
        variables : str or list of str
            Columns, or expressions such as `"age > 60"`.
        by : str or list of str, optional
            Columns or expressions that define groups, each with its own estimates.

        Returns
        -------
        Description
            The estimates, with standard errors, intervals and design effects.

        Examples
        --------
        >>> counts = design.total("race").params
        """
        return descriptive.estimate_totals(
            *self._get_survey_and_table(variables, by), variables, by
        )

    def ratio(self, numerators: Any, denominator: str, by: Any = None) -> Description:
        """Estimate ratios of population totals.

        Parameters
        ----------
        numerators : str or list of str
            Columns, or expressions such as `"age > 60"`.
        denominator : str
            A column or expression.
        by : str or list of str, optional
            Columns or expressions that define groups, each with its own estimates.

        Returns
        -------
        Description
            The estimates, with standard errors, intervals and design effects.

        Examples
        --------
        >>> sex_ratio = design.ratio("sex == 'male'", "sex == 'female'", by="race")
        """
        return descriptive.estimate_ratios(
            *self._get_survey_and_table(numerators, denominator, by), numerators, denominator, by
        )

    def quantile(
        self,
        variables: Any,
        probabilities: Any = 0.5,
        by: Any = None,
        method: Literal["auto", "woodruff", "score"] = "auto",
    ) -> Description:
        """Estimate the smallest values at which the weighted CDF reaches `probabilities`.

        Parameters
        ----------
        variables : str or list of str
            Columns, or expressions such as `"age > 60"`.
        probabilities : float or list of float, default 0.5
            Values in [0, 1].
        by : str or list of str, optional
            Columns or expressions that define groups, each with its own estimates.
        method : {"auto", "woodruff", "score"}, default "auto"
            The method of intervals and standard errors. "auto" is Woodruff's, as in R, except in a
            sparse tail or among tied values, where it is the score interval.

        Returns
        -------
        Description
            The estimates, with standard errors and intervals.

        Examples
        --------
        >>> quartiles = design.quantile("weight", [0.25, 0.5, 0.75])
        """
        survey, table = self._get_survey_and_table(variables, by)
        return descriptive.estimate_quantiles(survey, table, variables, probabilities, by, method)

    def _get_survey_and_table(self, *variables: Any) -> tuple[Survey, pd.DataFrame]:
        """Return the survey, and a table that contains the columns of `variables`."""
        return self.survey, self.data

    def _copy_with_survey(self, survey: Survey) -> Design:
        other = copy(self)
        other.survey = survey
        return other


class PartitionedDesign(Design):
    """A design on a Dask data frame.

    Regressions run one partition at a time. Other operations collect the columns that they need,
    f those fit in memory.
    """

    @staticmethod
    def is_applicable(data: Any, options: Mapping[str, Any]) -> bool:
        from likewise.data.partitions.sampling import LABEL_OPTIONS, WEIGHT_OPTIONS

        specified = {name: value for name, value in options.items() if value is not None}
        if specified.keys() - {
            *LABEL_OPTIONS,
            *WEIGHT_OPTIONS,
            "lonely_psu",
            "df",
            "seed",
            "n_jobs",
        }:
            return False
        named = [_to_list(specified.get(option)) for option in (*LABEL_OPTIONS, *WEIGHT_OPTIONS)]
        if not all(isinstance(name, str) for names in named for name in names):
            return False
        return sources.is_large(sources.open_partitioned_table(data))

    def __init__(self, data: Any, **options: Any) -> None:
        from likewise.data.partitions.sampling import (
            LABEL_OPTIONS,
            WEIGHT_OPTIONS,
            PartitionedSurvey,
        )

        self.frame, self.options = sources.open_partitioned_table(data), options
        self.domain: tuple[Expression, ...] = ()
        names = {
            option: _to_list(options.get(option)) for option in (*LABEL_OPTIONS, *WEIGHT_OPTIONS)
        }
        self._design_columns = [name for specified in names.values() for name in specified]
        select_columns(self.frame, self._design_columns)
        if (df := options.get("df")) is not None:
            check_positive("df", df)
        self.sampling = PartitionedSurvey.read(
            self.frame, names, options.get("lonely_psu", "fail"), df
        )

    def collect_columns(self, names: Any, advice: str) -> Design:
        projection = select_columns(
            self.frame, [*names, *self._design_columns, *list_columns(self.domain)]
        )
        design = Design(
            sources.collect_table(projection, advice).reset_index(drop=True), **self.options
        )
        for condition in self.domain:
            design = design.subset(reading.read_domain(design.data, condition))
        return design

    @cached_property
    def _in_memory(self) -> Design:
        return self.collect_columns(self.frame.columns, PARTITIONED_SCOPE)

    @property
    def data(self) -> pd.DataFrame:
        return self._in_memory.data

    @property
    def survey(self) -> Survey:  # type: ignore[override]
        return self._in_memory.survey

    def summary(self) -> Summary:
        counts = self.sampling.counts
        sampling, rows = self.sampling.restrict_to_cells(counts > 0, counts.sum())
        facts = sampling.get_summary_metadata(rows) | {"Rows sampled": f"{counts.sum():,}"}
        facts |= {"Domain": " and ".join(part.label for part in self.domain)} if self.domain else {}
        return Summary("Survey design", facts)

    def subset(self, mask: Any) -> Design:
        condition = Expression.parse(mask, self.frame.columns) if isinstance(mask, str) else None
        if condition is None or condition.list_transforms():
            return self._in_memory.subset(mask)
        select_columns(self.frame, condition.columns)
        other = copy(self)
        vars(other).pop("_in_memory", None)
        other.domain = (*self.domain, condition)
        return other

    def _get_survey_and_table(self, *variables: Any) -> tuple[Survey, pd.DataFrame]:
        advice = "Descriptive estimates need their columns in memory, unlike a regression."
        design = self.collect_columns(find_mentioned_columns(self.frame, variables), advice)
        return design.survey, design.data

    def _copy_with_survey(self, survey: Survey) -> Design:
        return self._in_memory._copy_with_survey(survey)


def find_mentioned_columns(frame: Any, specified: Any) -> list[str]:
    """Return the columns of `frame` whose names occur in the text of `specified`."""
    text = str(specified)
    return [name for name in frame.columns if name in text or repr(name)[1:-1] in text]


def _to_list(specified: Any) -> list[Any]:
    return (
        []
        if specified is None
        else list(specified)
        if isinstance(specified, list | tuple)
        else [specified]
    )


def _check_replication(
    is_supplied: bool, kind: Any, replicate_type: Any, scale: Any, fay: Any, centre: Any, count: Any
) -> None:
    check_choice("centre", centre, ["mean", "estimate"])
    if not is_supplied and (replicate_type is not None or scale is not None):
        raise ModelError("replicate_type= and scale= describe the columns given in replicates=.")
    if fay is not None and not (kind == "fay" and isinstance(fay, int | float) and 0 <= fay < 1):
        raise ModelError(f"fay= must be in [0, 1), with replicates of type 'fay'; got {fay!r}.")
    if count is not None and (
        is_supplied or kind != "bootstrap" or not isinstance(count, int | np.integer) or count < 2
    ):
        raise ModelError(
            f"n_replicates= must be an integer above 1, with replicates='bootstrap'; got {count!r}."
        )
