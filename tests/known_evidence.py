"""Bayesian models with difficult posteriors. Each factory returns a model and its log evidence."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample
from scipy import special, stats

import likewise as lw


def _integrate_on_grid(log_terms, grid):
    return special.logsumexp(log_terms, axis=-1) + np.log(grid[1] - grid[0])


def _integrate_over_scale(prior, loglik, low=-12, high=6, node_count=400):
    """Return the log integral of `exp(loglik(scale))` against the SciPy distribution `prior`."""
    grid = np.linspace(low, high, node_count)
    return _integrate_on_grid([loglik(np.exp(v)) + prior.logpdf(np.exp(v)) + v for v in grid], grid)


def _make_normal_loglik(y, fixed, varying):
    """Return the log density of y as a function of s, with covariance fixed * I + s^2 * varying."""
    values, vectors = np.linalg.eigh(varying)
    rotated = vectors.T @ y
    return lambda s: stats.norm.logpdf(rotated, 0, np.sqrt(fixed + s**2 * values.clip(0))).sum()


def make_funnel(groups=30):
    """Centred group effects, with data that barely rule out a scale of zero."""
    y = np.random.default_rng(0).normal(0, 1.1, groups)

    def function(y):
        scale = sample("scale", dist.HalfCauchy(1.0))
        with plate("groups", len(y)):
            sample("y", dist.Normal(sample("effect", dist.Normal(0.0, scale)), 1.0), obs=y)

    expected = _integrate_over_scale(stats.halfcauchy, _make_normal_loglik(y, 1, np.eye(groups)))
    return lw.model(function, {"y": y}), expected


def make_random_walk(steps=300):
    """Hundreds of dependent latents, under one unknown scale."""
    rng = np.random.default_rng(1)
    y = rng.normal(0, 0.3, steps).cumsum() + rng.normal(size=steps)

    def function(y):
        scale = sample("scale", dist.HalfNormal(1.0))
        level = sample("level", dist.GaussianRandomWalk(scale, len(y)))
        sample("y", dist.Normal(level, 1.0), obs=y)

    time = np.arange(1, steps + 1)
    loglik = _make_normal_loglik(y, 1, np.minimum.outer(time, time))
    return lw.model(function, {"y": y}), _integrate_over_scale(stats.halfnorm, loglik, -4, 1)


def make_vague_regression():
    """Priors thousands of times as wide as the posterior, on columns of unlike sizes."""
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(40), rng.normal(2000, 10, 40), rng.normal(size=(40, 3))])
    y = x @ [100, 2, 30, 0, 0] + rng.normal(0, 50, 40)

    def function(x, y):
        variance = sample("variance", dist.InverseGamma(0.01, 0.01))
        coefficients = sample("slopes", dist.Normal(jnp.zeros(5), 100 * jnp.sqrt(variance)))
        sample("y", dist.Normal(x @ coefficients, jnp.sqrt(variance)), obs=y)

    precision = x.T @ x + 1e-4 * np.eye(5)
    coefficients = np.linalg.solve(precision, x.T @ y)
    sum_of_squares = ((y - x @ coefficients) ** 2).sum() + 1e-4 * coefficients @ coefficients
    expected = special.gammaln(20.01) - special.gammaln(0.01) + 0.01 * np.log(0.01)
    expected -= 20.01 * np.log(0.01 + sum_of_squares / 2) + 20 * np.log(2 * np.pi)
    expected -= np.linalg.slogdet(1e4 * precision)[1] / 2
    return lw.model(function, {"x": x, "y": y}), expected


def _make_mixture_model(y, classes):
    def function(y):
        weights = sample("shares", dist.Dirichlet(jnp.ones(classes)))
        means = sample("means", dist.Normal(jnp.zeros(classes), 20.0))
        with plate("rows", len(y)):
            sample("y", dist.Normal(means[sample("z", dist.Categorical(weights))], 1.0), obs=y)

    return lw.model(function, {"y": y})


def _compute_complete_loglik(y, labels, classes):
    """Return the log probability of `y` and each row of `labels` under the mixture model."""
    total = special.gammaln(classes) - special.gammaln(classes + len(y))
    for k in range(classes):
        n, sums = (labels == k).sum(1), (labels == k) @ y
        total = total + special.gammaln(1 + n) - np.log1p(400 * n) / 2 + sums**2 / (2 * n + 0.005)
    return total + stats.norm.logpdf(y).sum()


def make_overfitted_mixture():
    """Three classes for two clusters: labels switch, and a class may be empty."""
    y = np.random.default_rng(3).normal(np.repeat([-3, 3], 5))
    labels = np.array(list(itertools.product(range(3), repeat=len(y))))
    return _make_mixture_model(y, 3), special.logsumexp(_compute_complete_loglik(y, labels, 3))


def make_label_switching(classes=3):
    """Well-separated clusters, so the posterior has `classes!` equal modes."""
    labels = np.repeat(np.arange(classes), 20)
    y = np.random.default_rng(4).normal(14 * (labels - labels.mean()))
    expected = _compute_complete_loglik(y, labels[None], classes)[0] + math.lgamma(classes + 1)
    return _make_mixture_model(y, classes), expected


def make_sparse_simplex():
    counts = np.array([9, 0, 0, 1, 0, 25, 0, 0, 2, 0, 0, 3])

    def function(y):
        sample("y", dist.Multinomial(40, sample("p", dist.Dirichlet(jnp.full(12, 0.2)))), obs=y)

    expected = stats.dirichlet_multinomial.logpmf(counts, np.full(12, 0.2), 40)
    return lw.model(function, {"y": counts}), expected


def make_heavy_tails():
    """Cauchy effects round a common mean, with Cauchy noise. An outlier gives two modes."""
    y = np.array([0.3, -1.0, 0.8, 14.0, -0.2, -25.0])

    def function(y):
        mean = sample("mean", dist.Cauchy(0.0, 1.0))
        with plate("rows", len(y)):
            sample("y", dist.Cauchy(sample("effect", dist.Cauchy(mean, 1.0)), 0.5), obs=y)

    grid = np.linspace(-100, 100, 4001)
    terms = stats.cauchy.logpdf(y[:, None], grid, 1.5).sum(0) + stats.cauchy.logpdf(grid)
    return lw.model(function, {"y": y}), _integrate_on_grid(terms, grid)


def make_horseshoe(y=(0.1, -0.5, 6.0, 0.9, -0.2, 0.4, -3.0, 1.1), centred=True):
    """A funnel for every effect, under one global scale."""
    y = np.array(y)

    def function(y):
        common = sample("common", dist.HalfCauchy(1.0))
        with plate("rows", len(y)):
            scale = common * sample("own", dist.HalfCauchy(1))
            if centred:
                effect = sample("effect", dist.Normal(0.0, scale))
            else:
                effect = scale * sample("standardised", dist.Normal(0.0, 1.0))
            sample("y", dist.Normal(effect, 1.0), obs=y)

    v = np.linspace(-20, 20, 401)
    weights = stats.halfcauchy.logpdf(np.exp(v)) + v

    def loglik(common):
        terms = stats.norm.logpdf(y[:, None], 0, np.hypot(1, common * np.exp(v))) + weights
        return _integrate_on_grid(terms, v).sum()

    return lw.model(function, {"y": y}), _integrate_over_scale(
        stats.halfcauchy, loglik, node_count=120
    )


def make_shell(dim=4):
    """The data fix only the length of the latent vector."""

    def function(y):
        w = sample("w", dist.Normal(jnp.zeros(dim), 1.0))
        sample("y", dist.Normal(jnp.sqrt(w @ w + 1e-12), 0.05), obs=y)

    grid = np.linspace(2, 4, 1001)
    terms = stats.chi.logpdf(grid, dim) + stats.norm.logpdf(3, grid, 0.05)
    return lw.model(function, {"y": np.array([3.0])}), _integrate_on_grid(terms, grid)


def make_sinusoid():
    """A sinusoid of unknown frequency: one narrow peak among hundreds of low ones."""
    rng = np.random.default_rng(5)
    time = np.sort(rng.uniform(0, 100, 50))
    y = 1.2 * np.sin(7.3 * time + 1) + rng.normal(size=50)

    def function(time, y):
        angle = sample("frequency", dist.Uniform(0.0, 10.0)) * time
        a = sample("a", dist.Normal(jnp.zeros(3), 1.0))
        sample("y", dist.Normal(a[0] + a[1] * jnp.sin(angle) + a[2] * jnp.cos(angle), 1.0), obs=y)

    grid = np.linspace(0, 10, 10_001)
    angle = grid[:, None] * time
    x = np.stack([np.ones_like(angle), np.sin(angle), np.cos(angle)], 1)
    precision, projection = x @ x.mT + np.eye(3), (x @ y)[..., None]
    terms = (projection.mT @ np.linalg.solve(precision, projection))[:, 0, 0]
    terms -= np.linalg.slogdet(precision)[1]
    expected = _integrate_on_grid(terms / 2, grid) + stats.norm.logpdf(y).sum() - np.log(10)
    return lw.model(function, {"time": time, "y": y}), expected


def make_change_point():
    """A discrete latent that every row depends on."""
    y = np.random.default_rng(6).poisson(np.repeat([3.0, 1.5], [25, 15]))

    def function(y):
        rates = sample("rates", dist.Gamma(jnp.ones(2), 0.5))
        change = sample("change", dist.Categorical(jnp.full(40, 1 / 40)))
        sample("y", dist.Poisson(jnp.where(jnp.arange(40) < change, rates[0], rates[1])), obs=y)

    def compute_segment_evidence(counts):
        total = 1 + counts.sum()
        return special.gammaln(total) - total * np.log(0.5 + len(counts)) + np.log(0.5)

    terms = [compute_segment_evidence(y[:k]) + compute_segment_evidence(y[k:]) for k in range(40)]
    expected = special.logsumexp(terms) - np.log(40) - special.gammaln(y + 1).sum()
    return lw.model(function, {"y": y}), expected


def make_nan_half_space(dim=4):
    """The density is NaN wherever the sum of the latents is negative."""

    def function(y):
        w = sample("w", dist.Normal(jnp.zeros(dim) + 0.1, 1.0))
        sample("y", dist.Normal(jnp.sqrt(w.sum()), 1.0), obs=y)

    root = np.linspace(0, 6, 6001)[1:]
    terms = stats.norm.logpdf(root**2, 0.1 * dim, np.sqrt(dim)) + stats.norm.logpdf(0.5, root)
    return lw.model(function, {"y": np.array([0.5])}), _integrate_on_grid(
        terms + np.log(2 * root), root
    )


def make_boundary_mode():
    """The support of the data depends on the latent, so the mode is at a discontinuity."""
    y = np.random.default_rng(7).uniform(0, 3, 25)

    def function(y):
        upper = sample("top", dist.Pareto(1.0, 2.0))
        numpyro.factor("y", jnp.where(upper > y.max(), -len(y) * jnp.log(upper), -jnp.inf))

    return lw.model(function, {"y": y}), np.log(2 / 27) - 27 * np.log(y.max())


MODEL_FACTORIES = [
    make_funnel,
    make_random_walk,
    make_vague_regression,
    make_overfitted_mixture,
    make_label_switching,
    make_sparse_simplex,
    make_heavy_tails,
    make_horseshoe,
    make_shell,
    make_sinusoid,
    make_change_point,
    make_nan_half_space,
    make_boundary_mode,
]
