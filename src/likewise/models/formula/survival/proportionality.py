"""The test of proportional hazards for a Cox fit (Grambsch and Therneau 1994)."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError, check_choice
from likewise.likelihoods.survival.cox import CoxLikelihood
from likewise.likelihoods.survival.risk_sets import RiskSets
from likewise.models.formula.survival.base import SurvivalModelBase
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_chi_square_tail

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

_MAX_PANELS = 12


class ProportionalHazardsTest:
    """The score and information of coefficients that vary linearly with transformed time.

    The transform is one minus the pooled Kaplan-Meier curve, on which events are uniformly spaced.
    Frailties are fixed at their conditional means.
    """

    def __init__(self, model: SurvivalModelBase, fit: Fit) -> None:
        likelihood, design = model.cached_likelihood, model.fixed.designs["e"]
        assert isinstance(likelihood, CoxLikelihood)
        if not design.names or model.options.truncated or fit.status not in ("ok", "boundary"):
            cause = "truncated=True" if model.options.truncated else f"status {fit.status}"
            raise NotApplicableError(
                "Proportional hazards cannot be checked in a fit with "
                f"{cause if design.names else 'no covariates'}."
            )
        self.model, self.fit, self.likelihood, self.names = model, fit, likelihood, design.names
        baseline, self.response = likelihood.estimate_baseline(fit.x), model.fixed.response
        columns = baseline.matrix @ np.linalg.inv(design.basis)
        self.scales = columns.std(axis=0)
        self.columns, self.risks = columns / self.scales, baseline.frailties * baseline.risks
        self.totals = likelihood.risk_sets.sum_at_risk(self.risks)
        self.means = (
            likelihood.risk_sets.sum_at_risk(self.risks[:, None] * self.columns)
            / self.totals[:, None]
        )

    def transform_times(self, times: Array) -> Array:
        response, likelihood = self.response, self.likelihood
        pooled = RiskSets(
            response.entry, response.y, likelihood.events, np.zeros(len(response.y), int)
        )
        survival = np.cumprod(1 - pooled.events / pooled.sum_at_risk(likelihood.weights))
        return 1 - np.append(1, survival)[np.searchsorted(pooled.times, times)]

    def compute_information(self, factors: Array | float) -> Array:
        """Return the risk-set covariances of the columns, summed over events with `factors`."""
        weights = self.likelihood.risk_sets.events * factors
        rows = self.risks * self.likelihood.risk_sets.sum_over_jumps(weights / self.totals)
        return (self.columns.T * rows) @ self.columns - (self.means.T * weights) @ self.means

    def compute_scores(self, factors: Array) -> Array:
        """Return each row's contribution to the score of the columns times `factors` (per jump)."""
        risk_sets, weighted_means = (
            self.likelihood.risk_sets,
            np.column_stack([factors, factors[:, None] * self.means]),
        )
        expected = risk_sets.sum_over_jumps(
            weighted_means * (risk_sets.events / self.totals)[:, None]
        )
        residuals = (
            self.likelihood.events[:, None] * risk_sets.average_at_event(weighted_means)
            - self.risks[:, None] * expected
        )
        return residuals[:, :1] * self.columns - residuals[:, 1:]

    def tabulate_tests(self) -> pd.DataFrame:
        """Tabulate a score test for each term, and a global test."""
        calibration: Any = self.fit.calibration
        if self.fit.meat is not None and self.model.frailty_groups:
            raise NotApplicableError("To test proportional hazards with a frailty, omit robust().")
        risk_sets = self.likelihood.risk_sets
        transformed_times = self.transform_times(risk_sets.times)
        transformed_times -= np.average(transformed_times, weights=risk_sets.events)
        score = self.compute_scores(transformed_times).sum(axis=0)
        is_free = ~np.isin(self.names, list(self.fit.fixed))
        information, cross = (
            self.compute_information(1.0),
            self.compute_information(transformed_times)[is_free],
        )
        projection = np.linalg.solve(information[np.ix_(is_free, is_free)], cross)
        variance = self.compute_information(transformed_times**2) - cross.T @ projection
        if self.fit.meat is not None:
            projected_scores = (
                self.compute_scores(np.ones(len(transformed_times)))[:, is_free] @ projection
            )
            variance = calibration.compute_total_covariance(
                self.compute_scores(transformed_times) - projected_scores
            )
        terms = {name: term.parameters for name, term in self.model.fixed.terms.items()}
        rows = {}
        for name, members in {**terms, "all terms": self.names}.items():
            is_member = np.isin(self.names, members)
            eigenvalues, eigenvectors = np.linalg.eigh(variance[np.ix_(is_member, is_member)])
            is_nonzero = eigenvalues > 1e-10 * risk_sets.events.sum()
            if df := int(is_nonzero.sum()):
                statistic = float(
                    np.sum(
                        (score[is_member] @ eigenvectors)[is_nonzero] ** 2 / eigenvalues[is_nonzero]
                    )
                )
                rows[name] = (
                    statistic,
                    df,
                    compute_chi_square_tail(statistic, df, calibration.residual_df),
                )
        return pd.DataFrame.from_dict(rows, "index", columns=["statistic", "df", "pvalue"])


def plot_schoenfeld_residuals(
    model: SurvivalModelBase, fit: Fit, term: str | None = None
) -> Figure:
    """Plot scaled Schoenfeld residuals, whose mean approximates the time-varying coefficient."""
    from likewise.report.plots.survival import plot_time_varying_coefficients

    test = ProportionalHazardsTest(model, fit)
    names = test.names
    if term is not None:
        check_choice("term", term, model.fixed.terms)
        names = [name for name in model.fixed.terms[term].parameters if name in names]
    has_event = test.likelihood.events > 0
    times, weights = test.response.y[has_event], test.likelihood.events[has_event]
    covariance = np.linalg.inv(test.compute_information(1.0) / weights.sum())
    raw = (test.columns - test.likelihood.risk_sets.average_at_event(test.means))[has_event]
    values = raw @ covariance / test.scales + fit.params[test.names].to_numpy()
    residuals = pd.DataFrame(values, times, test.names)[names[:_MAX_PANELS]]
    return plot_time_varying_coefficients(
        residuals, test.transform_times(times), weights, fit.params
    )
