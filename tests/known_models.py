"""Latent-variable models whose likelihoods can be computed without likewise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import special, stats

import likewise as lw


@dataclass
class CandidatePair:
    """Two parameter values of one model, and its true log-likelihood."""

    model: object
    first: dict
    second: dict
    loglik: Callable

    @property
    def candidates(self):
        return {"a": self.model.at(self.first), "b": self.model.at(self.second)}

    @property
    def log_ratio(self):
        return self.loglik(self.first) - self.loglik(self.second)


def _integrate_on_grid(log_terms, grid):
    return special.logsumexp(log_terms, axis=-1) + np.log(grid[1] - grid[0])


@cache
def make_gaussian():
    """The two posteriors are over 20 standard deviations apart, and the log ratio is 256."""

    def function(y):
        mu = numpyro.param("mu", 0.0)
        w = numpyro.sample("w", dist.Normal(mu, 1.0))
        numpyro.sample("y", dist.Normal(w, 1.0), obs=y)

    y = np.array([0.0])
    return CandidatePair(
        lw.model(function, {"y": y}),
        {"mu": 0.0},
        {"mu": 32.0},
        lambda p: stats.norm.logpdf(y, p["mu"], np.sqrt(2)).sum(),
    )


@cache
def make_gamma_poisson():
    def function(y):
        shape = numpyro.param("shape", 1.0, constraint=constraints.positive)
        with numpyro.plate("rows", len(y)):
            rate = numpyro.sample("rate", dist.Gamma(shape, 0.5))
            numpyro.sample("y", dist.Poisson(rate), obs=y)

    y = np.random.default_rng(1).negative_binomial(0.8, 1 / 3, 40)
    return CandidatePair(
        lw.model(function, {"y": y}),
        {"shape": 0.6},
        {"shape": 9.0},
        lambda p: stats.nbinom.logpmf(y, p["shape"], 1 / 3).sum(),
    )


@cache
def make_scale_mixture():
    def function(y):
        df = numpyro.param("df", 4.0, constraint=constraints.positive)
        with numpyro.plate("rows", len(y)):
            precision = numpyro.sample("precision", dist.Gamma(df / 2, df / 2))
            numpyro.sample("y", dist.Normal(0.0, precision**-0.5), obs=y)

    y = np.random.default_rng(2).standard_t(2, 30)
    return CandidatePair(
        lw.model(function, {"y": y}),
        {"df": 1.5},
        {"df": 3.0},
        lambda p: stats.t.logpdf(y, p["df"]).sum(),
    )


@cache
def make_discrete_mixture():
    """Each row has a class, and a continuous latent within it."""

    def function(y):
        share = numpyro.param("share", 0.5, constraint=constraints.unit_interval)
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(share))
            w = numpyro.sample("w", dist.Normal(4.0 * z - 2, 0.5))
            numpyro.sample("y", dist.Normal(w, 1.5), obs=y)

    y = np.random.default_rng(3).normal(1, 2, 20)
    low, high = (stats.norm.pdf(y, mean, np.sqrt(2.5)) for mean in (-2, 2))
    return CandidatePair(
        lw.model(function, {"y": y}),
        {"share": 0.3},
        {"share": 0.8},
        lambda p: np.log((1 - p["share"]) * low + p["share"] * high).sum(),
    )


@cache
def make_bimodal():
    """The data fix the square of the latent, and the prior weighs its two signs unequally."""

    def function(y):
        mu = numpyro.param("mu", 0.0)
        with numpyro.plate("rows", len(y)):
            w = numpyro.sample("w", dist.Normal(mu, 1.5))
            numpyro.sample("y", dist.Normal(w**2, 0.3), obs=y)

    y, grid = np.array([4.0, 9.0, 0.6]), np.linspace(-6, 6, 12_001)
    data = stats.norm.logpdf(y[:, None], grid**2, 0.3)
    return CandidatePair(
        lw.model(function, {"y": y}),
        {"mu": 0.2},
        {"mu": -1.2},
        lambda p: _integrate_on_grid(data + stats.norm.logpdf(grid, p["mu"], 1.5), grid).sum(),
    )


TOENAIL = "y ~ treatment * time + (1 | patient)"


@cache
def make_toenail():
    """At the exact maximum, and at Laplace's."""
    data = lw.dataset("toenail")
    model = lw.model(TOENAIL, data, family="binomial")
    treated, time = (data["treatment"] == "terbinafine").to_numpy(), data["time"].to_numpy()
    design = np.column_stack([np.ones(len(data)), treated, time, treated * time])
    names = ["Intercept", "treatment[T.terbinafine]", "time", "treatment[T.terbinafine]:time"]
    sd, grid = "sd(Intercept|patient)", np.linspace(-8, 8, 201)
    patients = np.unique(data["patient"], return_inverse=True)[1]

    def loglik(p):
        eta = (design @ [p[name] for name in names])[:, None] + p[sd] * grid
        terms = np.zeros((patients.max() + 1, len(grid)))
        np.add.at(terms, patients, data["y"].to_numpy()[:, None] * eta - np.logaddexp(0, eta))
        return _integrate_on_grid(terms + stats.norm.logpdf(grid), grid).sum()

    exact = dict(zip([*names, sd], [-1.6183, -0.1608, -0.3910, -0.1368, 4.0066], strict=True))
    laplace = dict(zip([*names, sd], [-2.5234, -0.3070, -0.4001, -0.1373, 4.5709], strict=True))
    return CandidatePair(model, exact, laplace, loglik)


PAIR_FACTORIES = [
    make_gaussian,
    make_gamma_poisson,
    make_scale_mixture,
    make_discrete_mixture,
    make_bimodal,
    make_toenail,
]


@cache
def make_eight_schools():
    """Rubin's eight schools: the centred model, whose posterior is a funnel, and one mean."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sd = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def varying(y):
        mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
        with numpyro.plate("schools", 8):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
            numpyro.sample("y", dist.Normal(theta, jnp.asarray(sd)), obs=y)

    def common(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0.0, 5.0)), sd), obs=y)

    def compute_conditional_loglik(tau):
        return stats.multivariate_normal.logpdf(y, cov=np.diag(sd**2 + tau**2) + 25)

    grid = np.linspace(-14, 8, 221)
    terms = [
        compute_conditional_loglik(np.exp(v)) + stats.halfcauchy.logpdf(np.exp(v), scale=5) + v
        for v in grid
    ]
    models = {"a": lw.model(varying, {"y": y}), "b": lw.model(common, {"y": y})}
    return models, _integrate_on_grid(np.array(terms), grid) - compute_conditional_loglik(0.0)
