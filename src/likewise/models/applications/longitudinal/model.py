"""Marginal regression for clustered outcomes: coefficients describe the population's means."""

from copy import copy
from typing import Any, Literal

import numpy as np
import pandas as pd

from likewise.data.formula.factors import as_factor
from likewise.errors import DataError, NotApplicableError, check_choice, check_flag
from likewise.inference.fit import Fit
from likewise.keywords import check_keywords
from likewise.likelihoods.base import Likelihood
from likewise.models.applications.copula.model import (
    CopulaModel,
    FamilyName,
    LinkName,
    build_marginal_regression,
)
from likewise.models.applications.copula.normal import exceeds_dense_limits
from likewise.models.applications.copula.rectangles import MAX_GROUP_SIZE, RectangleLikelihood
from likewise.models.applications.longitudinal.dropout import compute_dropout_pvalue
from likewise.models.applications.longitudinal.structures import (
    STRUCTURES,
    Exchangeable,
    VisitDependence,
)
from likewise.numerics.parameters import Parameters

#: A discrete response has the full likelihood if the test of random dropout rejects at this level.
_DROPOUT_ALPHA = 0.05


@check_keywords
def marginal(
    formula: str,
    data: Any,
    *,
    cluster: str,
    time: str | None = None,
    correlation: Literal["exchangeable", "ar1", "unstructured"] = "exchangeable",
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    constrained: bool = False,
    balanced: bool = False,
    variability: Literal["auto", "replicates", "simulation"] = "auto",
    method: Literal["auto", "pairwise", "exact"] = "auto",
    reml: bool = False,
) -> Marginal:
    """Build a population-averaged regression with correlation within clusters.

    Parameters
    ----------
    formula : str
        The response and its fixed effects.
    data : table
        One row per observation.
    cluster : str
        The column that identifies independent clusters.
    time : str, optional
        The column of visit times, which "ar1" and "unstructured" require.
    correlation : {"exchangeable", "ar1", "unstructured"}
        The within-cluster correlation structure.
    family : {"gaussian", "binomial", "ordinal"}
        The marginal distribution of the response.
    link : {"identity", "probit", "logit", "cloglog", "cauchit"}, optional
        By default the family's default link.
    constrained : bool
        Whether correlations are restricted to be non-negative.
    balanced : bool
        Whether the pairs of a cluster of m rows have weight 1 / (m - 1) instead of 1.
    variability : {"auto", "replicates", "simulation"}
        The estimator of the score variance of a pairwise likelihood.
    method : {"auto", "pairwise", "exact"}
        "exact" is the full likelihood. "auto" selects it for a Gaussian response, and for a
        discrete one if dropout depends on earlier responses. "auto" selects "pairwise" if
        `balanced` or `variability` is given.
    reml : bool
        Must be False: REML applies only to mixed models.

    Returns
    -------
    Marginal
        A model with `fit()` and `correlations()`.

    Examples
    --------
    >>> ohio = lw.dataset("ohio_wheeze")
    >>> fit = lw.models.marginal("resp ~ age + smoke", ohio, cluster="id", family="binomial").fit()
    """
    options = {name: argument for name, argument in locals().items() if name != "data"}
    _refuse_reml(options)
    check_choice("method", method, ["auto", *Marginal.methods])
    check_choice("correlation", correlation, STRUCTURES)
    for name in ("constrained", "balanced"):
        check_flag(name, options[name])
    fixed = build_marginal_regression(formula, data, family, link, [cluster, *filter(None, [time])])
    groups = as_factor(fixed.table[cluster]).codes
    sizes = np.bincount(groups)
    if sizes.max() < 2:
        raise DataError(f"Each {cluster!r} has one row, so there is no correlation to estimate.")
    dependence = STRUCTURES[correlation](groups, fixed.table, time, 0 if constrained else -1)
    recipe = {"builder": "marginal", "arguments": options}
    model = Marginal(fixed, dependence, [*fixed.blocks, *dependence.blocks], recipe)
    model.balanced, model.variability = balanced, variability
    if method == "auto":
        options["method"] = model.select_method()
    model.default_method = options["method"]
    size_range = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
    model.summary_metadata = {
        **model.summary_metadata,
        "Clusters": f"{len(sizes):,} of {size_range} rows",
        "Correlation": ("" if model.is_continuous else "latent, ")
        + correlation
        + dependence.summary_suffix,
    }
    return model


class Marginal(CopulaModel):
    """A population-averaged regression with correlated visits."""

    dependence: VisitDependence
    table: pd.DataFrame

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        _refuse_reml(options)
        arguments = self._recipe["arguments"]
        is_exact = (self.default_method if method in (None, "auto") else method) == "exact"
        if not (is_exact and self.has_shared_effect) or arguments["constrained"]:
            return super().fit(method, **options)
        # The full likelihood integrates over a shared effect, whose variance is not negative.
        model = copy(self)
        model.dependence = Exchangeable(self.dependence.groups, self.table, arguments["time"], 0)
        model.parameters = Parameters([*self.fixed.blocks, *model.dependence.blocks])
        model._recipe = {**self._recipe, "arguments": arguments | {"constrained": True}}
        return model.fit(method, **options)

    @property
    def has_shared_effect(self) -> bool:
        """Whether the full likelihood is that of a probit model with a random intercept."""
        is_probit = self.fixed.family.link == "probit" and not self.fixed.formula.offsets
        return (
            is_probit
            and isinstance(self.dependence, Exchangeable)
            and int(self.group_sizes.max()) > 2
        )

    def build_full_likelihood(self, seed: int | None) -> Likelihood:
        if self.has_shared_effect:
            from likewise.models.applications.longitudinal.probit import build_exchangeable_probit

            cluster = self._recipe["arguments"]["cluster"]
            return build_exchangeable_probit(self.fixed, cluster, self.parameters, seed)
        if self.group_sizes.max() > MAX_GROUP_SIZE:
            raise NotApplicableError(
                f"method='exact' takes a discrete response in clusters of at most {MAX_GROUP_SIZE} "
                f"rows, but the largest has {self.group_sizes.max():,}. Use method='pairwise', or "
                "an exchangeable probit model with no offset."
            )
        parts = self._layout.batches
        return RectangleLikelihood(self.fixed, self.dependence, parts, self.parameters, seed)

    def select_method(self) -> str:
        """Return the method that method="auto" selects, and note informative dropout."""
        if self.balanced or self.variability != "auto":
            return "pairwise"
        if self.is_continuous and not exceeds_dense_limits(self.group_sizes):
            return "exact"
        time = self.dependence.time
        times = None if time is None else as_factor(self.table[time]).codes
        pvalue = compute_dropout_pvalue(self.fixed.response.y, self.dependence.groups, times)
        if pvalue >= _DROPOUT_ALPHA or self.group_sizes.max() <= 2:
            return "pairwise"
        finding = f"Missed visits depend on the previous response (p < {_DROPOUT_ALPHA})"
        if self.has_shared_effect or (
            not self.is_continuous and self.group_sizes.max() <= MAX_GROUP_SIZE
        ):
            self.notes = [*self.notes, f"{finding}, so method='auto' is the full likelihood."]
            return "exact"
        self.bias_remedy = (
            f"{finding}, and clusters of {self.group_sizes.max():,} rows are too large for the "
            "full likelihood. Use a mixed model."
        )
        return "pairwise"


def _refuse_reml(options: dict[str, Any]) -> None:
    if options.pop("reml", False):
        raise NotApplicableError(
            "reml=True does not apply to a marginal model, which is fitted by maximum likelihood. "
            "For REML use a mixed model, such as fit('y ~ x + (1 | cluster)', data, reml=True)."
        )
