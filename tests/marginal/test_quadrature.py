import numpy as np
import pytest
from scipy import integrate, special, stats

from likewise.errors import TooLargeError
from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.quadrature import QuadratureIntegrals


class FunctionIntegrand(IntegrandBatch):
    """`log_density(w, a)`, with one value of `a` for each block."""

    is_differentiable = False

    def __init__(self, function, a, dim=1, unimodal=False):
        self.function, self.a = function, np.asarray(a, float)
        self.count, self.dim, self.is_unimodal = len(self.a), dim, unimodal

    def log_density(self, w):
        return self.function(w[..., 0] if self.dim == 1 else w, self.a)

    def take(self, index):
        return FunctionIntegrand(self.function, self.a[index], self.dim, self.is_unimodal)

    def sample_starts(self, n, rng):
        return 5 * super().sample_starts(n, rng)


def bimodal_log_density(w, a):
    return np.logaddexp(stats.norm.logpdf(w, -a, 0.05), stats.norm.logpdf(w, a, 0.3)) - np.log(2)


@pytest.mark.parametrize(
    ("density", "a"),
    [
        (lambda w, a: stats.t.logpdf(w, a), [1, 2, 5, 50]),
        (lambda w, a: a * w - np.exp(w) - special.gammaln(a), [0.1, 0.5, 3, 1000]),
        (lambda w, a: stats.gennorm.logpdf(w, a), [4, 8]),
        (bimodal_log_density, [0.3, 1, 3]),
    ],
    ids=["heavy tails", "skew", "flat top", "two modes"],
)
def test_densities_integrate_to_one(density, a):
    integrals = QuadratureIntegrals(FunctionIntegrand(density, a), 1e-7)
    assert np.abs(integrals.value).max() < 1e-6
    assert (np.abs(integrals.value) <= 3 * integrals.error + 1e-9).all()


def test_a_group_of_all_failures_with_a_wide_prior():
    def density(w, sd):
        return stats.norm.logpdf(w) - 7 * np.logaddexp(0, sd * w - 3)

    sds = [0.5, 4, 20]
    integrals = QuadratureIntegrals(FunctionIntegrand(density, sds, unimodal=True), 1e-8)
    exact = [
        integrate.quad(lambda w, sd=sd: np.exp(density(w, sd)), -9, 9, points=[0], epsrel=1e-11)[0]
        for sd in sds
    ]
    np.testing.assert_allclose(integrals.value, np.log(exact), atol=1e-8)
    assert integrals.levels[0] < integrals.levels[2]


def test_moments_of_a_banana():
    def banana(w, a):
        return stats.norm.logpdf(w[..., 0]) + stats.norm.logpdf(w[..., 1] - a * w[..., 0] ** 2)

    a = np.array([0.0, 0.2])
    integrals = QuadratureIntegrals(FunctionIntegrand(banana, a, dim=2, unimodal=True), 1e-8)
    mean, covariance = integrals.compute_moments()
    np.testing.assert_allclose(integrals.value, 0, atol=1e-7)
    np.testing.assert_allclose(mean[:, 1], a, atol=1e-6)
    np.testing.assert_allclose(covariance[:, 1, 1], 1 + 2 * a**2, atol=1e-5)


def test_error_estimate_covers_a_kink():
    integrals = QuadratureIntegrals(
        FunctionIntegrand(lambda w, a: stats.laplace.logpdf(w, 0.3, a), [0.01, 1, 30])
    )
    assert (np.abs(integrals.value) <= integrals.error).all()
    assert integrals.error.max() < 1e-2


def test_nan_is_counted_and_given_no_mass():
    blocks = FunctionIntegrand(lambda w, a: np.where(w > a, np.nan, stats.norm.logpdf(w)), [1, 100])
    integrals = QuadratureIntegrals(blocks)
    assert integrals.invalid[0] > 0 == integrals.invalid[1]
    np.testing.assert_allclose(integrals.value, [stats.norm.logcdf(1), 0], atol=0.01)


def test_too_many_dimensions_are_refused():
    with pytest.raises(TooLargeError, match="20 latent"):
        QuadratureIntegrals(FunctionIntegrand(lambda w, a: -(w**2).sum(-1), [0], dim=20))
