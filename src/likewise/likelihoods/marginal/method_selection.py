"""Selection of the marginal likelihood method. Budgets count evaluations, never seconds."""

from functools import partial

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.marginal.laplace import ApproximationError, Laplace
from likewise.likelihoods.marginal.protocol import MAX_SAMPLED_DIMENSION, LatentModel
from likewise.likelihoods.marginal.quadrature_likelihood import Quadrature
from likewise.numerics.arrays import Array

METHODS = ("laplace", "quadrature", "monte-carlo")


def make_marginal_likelihood(model: LatentModel, method: str, seed: int | None) -> Likelihood:
    """Return the marginal likelihood of `model` for `method`.

    "auto" uses quadrature if it is affordable. Otherwise it starts with the Laplace approximation,
    and either upgrades to Monte Carlo or keeps the approximation and measures its error.
    """
    if method == "monte-carlo":
        return _make_monte_carlo(model, seed, None)
    if method == "quadrature":
        return Quadrature(model)
    make_upgrade = partial(make_monte_carlo_if_affordable, model, seed)
    if method == "auto" and is_quadrature_affordable(model):
        return Quadrature(model, make_upgrade)
    laplace = make_laplace_with_error(model, seed)
    if method == "auto":
        laplace.upgrade, laplace.remedy = lambda x, _: make_upgrade(x), suggest_exact_method(model)
    return laplace


def suggest_exact_method(model: LatentModel) -> str:
    """Return a sentence that names a slower method which removes the bias of an approximation."""
    if model.grid_dim <= 2:
        return "Refit with method='quadrature', which is exact and slower."
    if model.block_dim <= MAX_SAMPLED_DIMENSION:
        return "Refit with method='monte-carlo', which is exact and slower."
    return (
        f"Blocks of {model.block_dim:,} dependent latent variables are too large for an exact "
        f"method. Fit a subset with at most {MAX_SAMPLED_DIMENSION:,} by method='monte-carlo'."
    )


def make_laplace_with_error(model: LatentModel, seed: int | None) -> Laplace:
    """Return the Laplace approximation, with the cheapest available estimator of its error."""

    def measure_error(x: Array) -> ApproximationError | None:
        if error := model.estimate_laplace_error(x, laplace):
            return error
        exact: Likelihood | None
        if is_quadrature_affordable(model):
            exact = Quadrature(model, target=max(1e-2, 1e-4 * model.evaluation_cost))
        elif (exact := make_monte_carlo_if_affordable(model, seed, x)) is None:
            return None
        exact_result, laplace_result = exact.evaluate(x), laplace.evaluate(x)
        return ApproximationError(
            float(exact_result.value - laplace_result.value),
            exact_result.gradient - laplace_result.gradient,
        )

    laplace = model.make_laplace()
    laplace.measure_error = measure_error
    return laplace


def _make_monte_carlo(model: LatentModel, seed: int | None, x: Array | None) -> Likelihood:
    from likewise.likelihoods.marginal.monte_carlo.likelihood import MonteCarlo

    return MonteCarlo(model, x, seed)


def make_monte_carlo_if_affordable(
    model: LatentModel, seed: int | None, x: Array
) -> Likelihood | None:
    """Return the Monte Carlo likelihood near `x`, or None if it is too costly or cannot help."""
    affordable = (
        model.block_dim <= 600 and model.evaluation_cost * max(model.parameters.size, 20) <= 1e6
    )
    return _make_monte_carlo(model, seed, x) if affordable and not model.get_warnings(x) else None


def is_quadrature_affordable(model: LatentModel, work: float | None = None) -> bool:
    """Return whether quadrature is within budget. `work` overrides the model's evaluation cost."""
    dim, work = model.grid_dim, work or model.evaluation_cost
    if dim <= 3:
        return dim <= 1 or 10**dim * work <= 1.5e8
    return dim <= 5 and model.has_second_derivatives and 10**dim * work <= 1e7
