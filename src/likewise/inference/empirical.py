"""Results specific to empirical likelihood: row probabilities and the over-identification test."""

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import format_chi_square_name
from likewise.likelihoods.combinators.design_weights import DesignWeightedLikelihood
from likewise.likelihoods.empirical.likelihood import EmpiricalLikelihood
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_weighted_chi_square_tail,
)


def get_empirical_likelihood(fit: FitState) -> EmpiricalLikelihood:
    """Return the empirical likelihood of `fit`, unwrapping any survey design."""
    likelihood = fit.likelihood
    likelihood = (
        likelihood.inner if isinstance(likelihood, DesignWeightedLikelihood) else likelihood
    )
    if not isinstance(likelihood, EmpiricalLikelihood):
        raise NotApplicableError(
            f"This requires a fit with method='empirical'; got method={fit.method!r}."
        )
    return likelihood


def compute_fitted_weights(fit: FitState) -> pd.Series:
    """Return the probability of each row at the estimate."""
    probabilities = get_empirical_likelihood(fit).compute_masses(fit.x)
    assert probabilities is not None
    return pd.Series(probabilities, fit.model.get_row_labels(len(probabilities)), name="weight")


def run_overidentification_test(fit: FitState) -> Test:
    """Run Qin and Lawless's test. Under a design the reference is a weighted chi-square sum."""
    likelihood, design = get_empirical_likelihood(fit), fit.likelihood
    values, jacobian = likelihood.linearise(fit.x)
    jacobian = jacobian @ fit.maximum.restriction.compute_tangent_basis(fit.x)
    complement_basis = np.linalg.svd(jacobian)[0][:, fit.df :]
    weights: Array = np.ones(complement_basis.shape[1])
    if isinstance(design, DesignWeightedLikelihood) and len(weights):
        variance = design.survey.compute_variance(
            complement_basis.T @ values * likelihood.weights, design.rows
        )
        weights = np.linalg.eigvalsh(variance)
        # Drop the directions that the design fixes, such as the stratum proportions.
        weights = weights[weights > 1e-9]
    if not (df := len(weights)):
        raise NotApplicableError(
            "There are no more equations than parameters, so all of them can always be met."
        )
    ratio, residual_df = max(2 * (likelihood.max_value - fit.loglik), 0.0), design.residual_df
    statistic, reference = ratio / weights.mean(), format_chi_square_name(df, residual_df)
    pvalue = compute_chi_square_tail(statistic, df, residual_df)
    if np.ptp(weights):
        pvalue, reference = (
            compute_weighted_chi_square_tail(ratio, weights, residual_df),
            f"weighted {reference}",
        )
    if fit.status == "not-converged":
        statistic = pvalue = np.nan
    return Test(
        *("Over-identification", float(statistic), df, pvalue, reference),
        notes=fit.status_messages,
        null="all the estimating equations",
        method="lr",
        status=fit.status,
    )
