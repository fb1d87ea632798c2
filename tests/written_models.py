"""Typical NumPyro functions, each with an independently computed log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from scipy import special, stats
from scipy.special import expit, logsumexp

Z = np.linspace(-9, 9, 601)
LOG_WEIGHTS = stats.norm.logpdf(Z) + np.log(Z[1] - Z[0])
EXAMPLES = {}


@dataclass
class Example:
    function: Callable
    data: object
    #: Takes the parameters as keywords, an array as the vector of its reported elements.
    loglik: Callable
    options: dict = field(default_factory=dict)

    def compute_reference_loglik(self, params):
        arrays = {}
        for name, value in dict(params).items():
            site, bracket, _ = name.partition("[")
            arrays[site] = np.append(arrays.get(site, []), value) if bracket else value
        return float(np.sum(self.loglik(**arrays)))

    def compute_discrepancies(self, fit):
        """Return the log-likelihood error and the largest true gradient per standard error."""
        params, steps = fit.params, np.diag(1e-3 * fit.se.fillna(0))
        differences = [
            self.compute_reference_loglik(params + step)
            - self.compute_reference_loglik(params - step)
            for step in steps
        ]
        return fit.loglik - self.compute_reference_loglik(params), np.abs(differences).max(
            initial=0
        ) / 2e-3


def register_example(factory):
    EXAMPLES[factory.__name__] = lambda: factory(np.random.default_rng(1))
    return factory


def declare_positive(name, start=1.0):
    return param(name, start, constraint=constraints.positive)


def integrate_by_group(terms, groups, log_weights=LOG_WEIGHTS):
    """Return the log integral of each group from `terms` of shape (rows, nodes)."""
    return logsumexp(pd.DataFrame(terms).groupby(groups).sum().to_numpy() + log_weights, axis=1)


def compute_normal_logpdf(y, mean, covariance):
    return stats.multivariate_normal.logpdf(y - mean, cov=covariance)


# Parameters only


@register_example
def single_precision(rng):
    def model(X, y=None):
        beta = param("beta", jnp.zeros(X.shape[1], jnp.float32))
        sigma = declare_positive("sigma", jnp.float32(1))
        with plate("rows", X.shape[0]):
            sample("obs", dist.Normal(jnp.dot(X, beta), sigma), obs=y)

    X = jnp.asarray(rng.normal(size=(60, 3)) * [1, 1e3, 1e-3], jnp.float32)
    y = jnp.asarray(X @ np.array([50, 0.2, 1e4]) + 30 * rng.normal(size=60), jnp.float32)
    doubles = np.asarray(X, float), np.asarray(y, float)
    return Example(
        model,
        {"X": X, "y": y},
        lambda beta, sigma: stats.norm.logpdf(doubles[1], doubles[0] @ beta, sigma),
    )


@register_example
def dose_response(rng):
    def model(dose, effect):
        top, ed50, hill = param("top", 1.0), declare_positive("ed50"), declare_positive("hill")
        deterministic("ed90", ed50 * 9 ** (1 / hill))
        mean = top * dose**hill / (ed50**hill + dose**hill)
        sample("effect", dist.Normal(mean, declare_positive("sigma")), obs=effect)

    def curve(top, ed50, hill):
        return top * dose**hill / (ed50**hill + dose**hill)

    dose = np.repeat([0, 10, 30, 100, 300, 1000, 3000], 5)
    effect = rng.normal(curve(800, 150, 1.4), 40)
    return Example(
        model,
        pd.DataFrame({"dose": dose, "effect": effect}),
        lambda sigma, **p: stats.norm.logpdf(effect, curve(**p), sigma),
    )


@register_example
def censored(rng):
    def model(x, time, event):
        distribution = dist.Weibull(
            jnp.exp(param("a", 0.0) + param("b", 0.0) * x), declare_positive("k")
        )
        with numpyro.handlers.mask(mask=event == 1):
            sample("time", distribution, obs=time)
        numpyro.factor("survived", jnp.where(event == 0, jnp.log1p(-distribution.cdf(time)), 0.0))

    def loglik(a, b, k):
        distribution = stats.weibull_min(k, scale=np.exp(a + b * x))
        return np.where(event, distribution.logpdf(time), distribution.logsf(time))

    x = rng.normal(size=80)
    life = np.exp(5 + 0.5 * x) * rng.weibull(1.5, 80)
    time, event = life.clip(max=200), (life < 200).astype(int)
    return Example(model, pd.DataFrame({"x": x, "time": time, "event": event}), loglik)


@register_example
def ordinal(rng):
    def model(x, y):
        cuts = param("cuts", jnp.arange(3.0), constraint=constraints.ordered_vector)
        sample("y", dist.OrderedLogistic(param("b", 0.0) * x, cuts), obs=y)

    def loglik(cuts, b):
        edges = np.r_[-np.inf, cuts, np.inf]
        return np.log(expit(edges[y + 1] - b * x) - expit(edges[y] - b * x))

    x = rng.normal(size=120)
    y = np.digitize(x + rng.logistic(size=120), [-1, 0, 1.5])
    return Example(model, pd.DataFrame({"x": x, "y": y}), loglik)


@register_example
def text_columns(rng):
    def model(site, choice):
        logits = param("logits", jnp.zeros((len(np.unique(site)), 2)))
        sample(
            "choice", dist.Categorical(logits=jnp.pad(logits, [(0, 0), (1, 0)])[site]), obs=choice
        )

    def loglik(logits):
        return special.log_softmax(np.c_[np.zeros(2), logits.reshape(2, 2)], 1)[site, choice]

    site, choice = rng.integers(2, size=90), rng.integers(3, size=90)
    text = {"site": np.array(["east", "west"])[site], "choice": np.array(list("abc"))[choice]}
    return Example(model, pd.DataFrame(text), loglik)


@register_example
def covariance_matrix(rng):
    def model(Y):
        cov = param("cov", jnp.eye(2), constraint=constraints.positive_definite)
        sample("Y", dist.MultivariateNormal(param("mu", jnp.zeros(2)), cov), obs=Y)

    Y = rng.multivariate_normal([100, -3], [[400, 10], [10, 1]], 40)
    return Example(
        model, {"Y": Y}, lambda cov, mu: compute_normal_logpdf(Y, mu, cov[[[0, 1], [1, 2]]])
    )


@register_example
def garch(rng):
    def model(y):
        omega = declare_positive("omega", 0.1)
        a = param("a", 0.1, constraint=constraints.unit_interval)
        b = param("b", 0.7, constraint=constraints.unit_interval)

        def step(variance, value):
            value = sample("y", dist.Normal(0, jnp.sqrt(variance)), obs=value)
            return omega + a * value**2 + b * variance, None

        scan(step, 1.0, y)

    def loglik(omega, a, b):
        variances = [1.0]
        for value in y[:-1]:
            variances.append(omega + a * value**2 + b * variances[-1])
        return stats.norm.logpdf(y, 0, np.sqrt(variances))

    y, variance = np.zeros(300), 1.0
    for t in range(300):
        y[t] = rng.normal(0, variance**0.5)
        variance = 0.2 + 0.3 * y[t] ** 2 + 0.5 * variance
    return Example(model, {"y": y}, loglik)


@register_example
def zero_inflated(rng):
    def model(x, y):
        gate = param("gate", 0.5, constraint=constraints.unit_interval)
        mean = jnp.exp(param("a", 0.0) + param("b", lambda key: jax.random.normal(key)) * x)
        sample(
            "y", dist.ZeroInflatedNegativeBinomial2(mean, declare_positive("k"), gate=gate), obs=y
        )

    def loglik(gate, a, b, k):
        mass = stats.nbinom.pmf(y, k, k / (k + np.exp(a + b * x)))
        return np.log(gate * (y == 0) + (1 - gate) * mass)

    x = rng.normal(size=200)
    y = rng.poisson(np.exp(2 + x / 2) * rng.gamma(3, 1 / 3, 200)) * (rng.random(200) > 0.3)
    return Example(model, pd.DataFrame({"x": x, "y": y}), loglik)


@register_example
def summed_mixture(rng):
    def model(y):
        weights = param("weights", jnp.ones(2) / 2, constraint=constraints.simplex)
        parts = dist.Normal(param("mu", jnp.zeros(2)), declare_positive("sd", jnp.ones(2)))
        sample("y", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=y)

    y = np.r_[rng.normal(55, 6, 70), rng.normal(80, 6, 130)]
    return Example(model, {"y": y}, partial(_compute_mixture_logpdf, y))


def _compute_mixture_logpdf(y, weights, mu, sd):
    return np.log(stats.norm.pdf(y[:, None], mu, sd) @ weights / sum(weights))


@register_example
def extremes(rng):
    def loglik(params, data):
        t = 1 + params["xi"] * (data["z"].values - params["mu"]) / params["sigma"]
        return (
            -jnp.log(params["sigma"])
            - (1 + 1 / params["xi"]) * jnp.log(t)
            - t ** (-1 / params["xi"])
        )

    z = stats.genextreme.rvs(-0.2, 40, 9, 80, random_state=rng)
    return Example(
        loglik,
        {"z": z},
        lambda mu, sigma, xi: stats.genextreme.logpdf(z, -xi, mu, sigma),
        {"start": {"mu": 0.0, "sigma": 1.0, "xi": 0.1}},
    )


# Parameters and latents


def _simulate_groups(rng, groups=25, size=5):
    g, x = np.repeat(np.arange(groups), size), rng.normal(size=groups * size)
    order = rng.permutation(len(g))
    return g[order], x, 0.3 + 0.6 * x + rng.normal(size=groups)[g[order]]


@register_example
def random_intercepts(rng):
    def model(clinic, x, y=None):
        a, b, tau = param("a", 0.0), param("b", 0.0), declare_positive("tau")
        with plate("clinics", len(np.unique(clinic))):
            u = sample("u", dist.Normal(a, tau))
        with plate("rows", len(x)):
            sample("y", dist.Bernoulli(logits=u[clinic] + b * x), obs=y)

    def loglik(a, b, tau):
        eta = (a + b * x)[:, None] + tau * Z
        return integrate_by_group(y[:, None] * eta - np.logaddexp(0, eta), g)

    g, x, eta = _simulate_groups(rng)
    y = rng.random(len(g)) < expit(eta)
    return Example(model, pd.DataFrame({"clinic": [f"c{k:02}" for k in g], "x": x, "y": y}), loglik)


@register_example
def heavy_tailed_effects(rng):
    def model(g, x, y, n_groups):
        u = sample("u", dist.StudentT(4, 0, declare_positive("tau")).expand([n_groups]).to_event(1))
        rate = jnp.exp(param("a", 0.0) + param("b", 0.0) * x + u[g])
        sample("y", dist.Poisson(rate).to_event(1), obs=y)

    def loglik(tau, a, b):
        u = np.linspace(-30, 8, 3801)
        weights = stats.t.logpdf(u, 4, 0, tau) + np.log(u[1] - u[0])
        return integrate_by_group(
            stats.poisson.logpmf(y[:, None], np.exp(a + b * x[:, None] + u)), g, weights
        )

    g, x, eta = _simulate_groups(rng)
    y = rng.poisson(np.exp(1 + eta))
    return Example(model, {"g": g, "x": x, "y": y, "n_groups": 25}, loglik)


@register_example
def correlated_slopes(rng):
    def model(g, x, y):
        beta, sd = param("beta", jnp.zeros(2)), declare_positive("sd", jnp.ones(2))
        root = param("root", jnp.eye(2), constraint=constraints.corr_cholesky)
        with plate("groups", g.max() + 1):
            u = sample("u", dist.MultivariateNormal(beta, scale_tril=sd[:, None] * root))
        sample("y", dist.Normal(u[g, 0] + u[g, 1] * x, declare_positive("sigma")), obs=y)

    def loglik(beta, sd, root, sigma):
        X, between = np.c_[np.ones(len(x)), x], np.outer(sd, sd) * np.where(np.eye(2), 1, root)
        return compute_normal_logpdf(
            y, X @ beta, X @ between @ X.T * (g == g[:, None]) + sigma**2 * np.eye(len(x))
        )

    g, x, eta = _simulate_groups(rng)
    y = 250 + 30 * rng.normal(eta + x * rng.normal(size=25)[g])
    return Example(model, pd.DataFrame({"g": g, "x": x, "y": y}), loglik)


@register_example
def beta_binomial(rng):
    def model(hits, tries):
        mean = param("mean", 0.5, constraint=constraints.unit_interval)
        size = declare_positive("size")
        with plate("players", len(hits)):
            p = sample("p", dist.Beta(mean * size, (1 - mean) * size))
            sample("hits", dist.Binomial(tries, p), obs=hits)

    tries = rng.integers(5, 40, 40)
    hits = rng.binomial(tries, rng.beta(0.8, 4, 40))
    return Example(
        model,
        pd.DataFrame({"hits": hits, "tries": tries}),
        lambda mean, size: stats.betabinom.logpmf(hits, tries, mean * size, (1 - mean) * size),
    )


@register_example
def item_response(rng):
    def model(answers):
        people, items = answers.shape
        a, b = declare_positive("a", jnp.ones(items)), param("b", jnp.zeros(items))
        with plate("people", people, dim=-2):
            ability = sample("ability", dist.Normal())
            with plate("items", items, dim=-1):
                sample("answers", dist.Bernoulli(logits=a * (ability - b)), obs=answers)

    def loglik(a, b):
        eta = a * (Z[:, None] - b)
        terms = np.nan_to_num(answers) @ eta.T - ~np.isnan(answers) @ np.logaddexp(0, eta).T
        return logsumexp(terms + LOG_WEIGHTS, axis=1)

    eta = 1.3 * (rng.normal(size=(200, 1)) - np.linspace(-1, 1, 5))
    answers = np.where(rng.random(eta.shape) < 0.05, np.nan, rng.random(eta.shape) < expit(eta))
    return Example(model, {"answers": answers}, loglik)


@register_example
def mixture(rng):
    def model(y):
        weights = param("weights", jnp.ones(2) / 2, constraint=constraints.simplex)
        mu, sd = param("mu", jnp.array([0.0, 1.0])), declare_positive("sd", jnp.ones(2))
        with plate("rows", len(y)):
            z = sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(mu[z], sd[z]), obs=y)

    summed = summed_mixture(rng)
    return Example(model, summed.data, summed.loglik)


@register_example
def three_classes(rng):
    """At the initial values the class of a row changes nothing."""

    def model(y, K=3):
        weights = param("weights", jnp.ones(K) / K, constraint=constraints.simplex)
        mu, sd = param("mu", jnp.zeros(K)), declare_positive("sd", jnp.ones(K))
        z = sample("z", dist.Categorical(weights).expand([len(y)]))
        sample("y", dist.Normal(mu[z], sd[z]), obs=y)

    y = np.r_[rng.normal(-5, 1, 100), rng.normal(0, 0.5, 60), rng.normal(7, 2, 140)]
    return Example(model, {"y": y}, partial(_compute_mixture_logpdf, y))


@register_example
def occupancy(rng):
    def model(seen):
        psi = param("psi", 0.5, constraint=constraints.unit_interval)
        p = param("p", 0.5, constraint=constraints.unit_interval)
        with plate("sites", len(seen)):
            z = sample("z", dist.Bernoulli(psi))
            sample("seen", dist.Binomial(5, z * p), obs=seen)

    seen = rng.binomial(5, 0.35 * (rng.random(80) < 0.6))
    return Example(
        model,
        {"seen": seen},
        lambda psi, p: np.log(psi * stats.binom.pmf(seen, 5, p) + (1 - psi) * (seen == 0)),
    )


@register_example
def abundance(rng):
    def model(counts):
        p = param("p", 0.5, constraint=constraints.unit_interval)
        n = sample("n", dist.Poisson(declare_positive("rate")).expand([len(counts)]))
        sample("counts", dist.Binomial(n[:, None], p), obs=counts)

    def loglik(p, rate):
        n = np.arange(300)
        terms = stats.binom.logpmf(counts[..., None], n, p).sum(1)
        return logsumexp(terms + stats.poisson.logpmf(n, rate), axis=1)

    counts = rng.binomial(rng.poisson(20, (40, 1)), 0.6, (40, 3))
    return Example(model, {"counts": counts}, loglik)


@register_example
def hidden_markov(rng):
    def model(y):
        stay = param("stay", jnp.full(2, 0.8), constraint=constraints.unit_interval)
        rate = declare_positive("rate", jnp.array([1.0, 3.0]))

        def step(state, value):
            state = sample("state", dist.Bernoulli(jnp.where(state == 1, stay[1], 1 - stay[0])))
            sample("y", dist.Poisson(rate[state]), obs=value)
            return state, None

        scan(step, 0, y)

    def loglik(stay, rate):
        transitions, forward = (
            np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]),
            np.eye(2)[0],
        )
        for value in y:
            forward = forward @ transitions * stats.poisson.pmf(value, rate)
        return np.log(forward.sum())

    y = rng.poisson(np.where(np.cumsum(rng.random(150) < 0.12) % 2, 8, 2))
    return Example(model, {"y": y}, loglik)


@register_example
def local_level(rng):
    def model(y):
        drift, noise = declare_positive("drift"), declare_positive("noise")

        def step(level, _):
            level = sample("level", dist.Normal(level, drift))
            sample("y", dist.Normal(level, noise))
            return level, None

        with numpyro.handlers.condition(data={"y": y}):
            scan(step, param("first", 0.0), None, length=len(y))

    t = np.arange(1, 41)
    y = 900 + 40 * rng.normal(size=40).cumsum() + 50 * rng.normal(size=40)
    return Example(
        model,
        {"y": y},
        lambda drift, noise, first: compute_normal_logpdf(
            y, first, drift**2 * np.minimum.outer(t, t) + noise**2 * np.eye(40)
        ),
    )


@register_example
def crossed(rng):
    def model(rater, item, y):
        a = sample("a", dist.Normal(0, declare_positive("sd_a")), sample_shape=(8,))
        b = declare_positive("sd_b") * sample("b", dist.Normal(jnp.zeros(12), 1))
        sample(
            "y",
            dist.Normal(param("mu", 0.0) + a[rater] + b[item], declare_positive("sigma")),
            obs=y,
        )

    def loglik(sd_a, sd_b, mu, sigma):
        shared = sd_a**2 * (rater == rater[:, None]) + sd_b**2 * (item == item[:, None])
        return compute_normal_logpdf(y, mu, shared + sigma**2 * np.eye(96))

    rater, item = np.divmod(np.arange(96), 12)
    y = rng.normal(5 + rng.normal(size=8)[rater] + rng.normal(size=12)[item])
    return Example(model, pd.DataFrame({"rater": rater, "item": item, "y": y}), loglik)


@register_example
def measurement_error(rng):
    def model(w, y):
        with plate("rows", len(y)):
            x = sample("x", dist.Normal(param("mu", 0.0), declare_positive("tau")))
            sample("w", dist.Normal(x, 0.5), obs=w)
            sample(
                "y",
                dist.Normal(param("a", 0.0) + param("b", 0.0) * x, declare_positive("sigma")),
                obs=y,
            )

    def loglik(mu, tau, a, b, sigma):
        covariance = tau**2 * np.outer([1, b], [1, b]) + np.diag([0.25, sigma**2])
        return compute_normal_logpdf(np.c_[w, y], [mu, a + b * mu], covariance)

    x = rng.normal(3, 1, 60)
    w, y = rng.normal(x, 0.5), rng.normal(1 + 2 * x, 1.5)
    return Example(model, pd.DataFrame({"w": w, "y": y}), loglik)


@register_example
def python_loop(rng):
    def model(studies):
        mu, tau = param("mu", 0.0), declare_positive("tau")
        for k, study in enumerate(studies):
            effect = sample(f"effect_{k}", dist.Normal(mu, tau))
            sample(f"y_{k}", dist.Normal(effect, 1), obs=study)

    studies = [rng.normal(rng.normal(2, 2), 1, n) for n in (3, 5, 2, 7, 4)]
    return Example(
        model,
        {"studies": studies},
        lambda mu, tau: [compute_normal_logpdf(y, mu, tau**2 + np.eye(len(y))) for y in studies],
    )


# Latents only


@register_example
def eight_schools(rng):
    @numpyro.handlers.reparam(config={"theta": LocScaleReparam(0)})
    def model(J, sigma, y=None):
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        with plate("J", J):
            theta = sample("theta", dist.Normal(mu, tau))
            sample("obs", dist.Normal(theta, sigma), obs=y)

    def loglik():
        taus = stats.halfcauchy.ppf((np.arange(2000) + 0.5) / 2000, scale=5)
        return logsumexp(
            [compute_normal_logpdf(y, 0, 25 + np.diag(sigma**2 + t**2)) for t in taus], b=1 / 2000
        )

    y, sigma = (
        np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
        np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
    )
    return Example(model, {"J": 8, "sigma": sigma, "y": y}, loglik)


@register_example
def conjugate_regression(rng):
    def model(X, y):
        variance = sample("variance", dist.InverseGamma(3.0, 2.0))
        beta = sample("beta", dist.Normal(0, 10 * jnp.sqrt(variance)).expand([X.shape[1]]))
        sample("y", dist.Normal(X @ beta, jnp.sqrt(variance)), obs=y)

    X = rng.normal(size=(50, 6))
    y = rng.normal(X @ np.arange(6.0))
    distribution = stats.multivariate_t(np.zeros(50), 2 / 3 * (np.eye(50) + 100 * X @ X.T), df=6)
    return Example(model, {"X": X, "y": y}, lambda: distribution.logpdf(y))


@register_example
def dirichlet(rng):
    def model(counts):
        p = sample("p", dist.Dirichlet(jnp.full(4, 0.5)))
        sample("counts", dist.Multinomial(counts.sum(), p), obs=counts)

    counts = np.array([12, 0, 5, 30])
    return Example(
        model, {"counts": counts}, lambda: stats.dirichlet_multinomial.logpmf(counts, [0.5] * 4, 47)
    )


@register_example
def change_point(rng):
    def model(y):
        early, late = sample("early", dist.Exponential(0.5)), sample("late", dist.Exponential(0.5))
        when = sample("when", dist.DiscreteUniform(0, len(y) - 1))
        sample("y", dist.Poisson(jnp.where(jnp.arange(len(y)) < when, early, late)), obs=y)

    def run(v):
        shape = v.sum() + 1
        return np.log(0.5) + special.gammaln(shape) - shape * np.log(len(v) + 0.5)

    y = rng.poisson(np.repeat([3.0, 1.0], 20))
    splits = [run(y[:k]) + run(y[k:]) - special.gammaln(y + 1).sum() for k in range(40)]
    return Example(model, {"y": y}, lambda: logsumexp(splits, b=1 / 40))


@register_example
def uniform_bound(rng):
    def model(y):
        top = sample("top", dist.Pareto(1.0, 2.0))
        sample("y", dist.Uniform(0, top), obs=y)

    y = rng.uniform(0, 5, 10)
    return Example(model, {"y": y}, lambda: np.log(2 / 12) - 12 * np.log(y.max()))


@register_example
def vague_priors(rng):
    def model(x, y):
        a, b = sample("a", dist.Normal(0, 1e4)), sample("b", dist.Normal(0, 1e4))
        sigma = sample("sigma", dist.Uniform(0, 1000))
        sample("y", dist.Normal(a + b * x, sigma), obs=y)

    def loglik():
        axes, lengths, _ = np.linalg.svd(np.c_[np.ones(40), x])
        sigmas, sizes = np.linspace(5, 80, 400), np.pad(1e8 * lengths**2, (0, 38))
        terms = stats.norm.logpdf(y @ axes, 0, np.sqrt(sizes + sigmas[:, None] ** 2)).sum(1)
        return logsumexp(terms, b=(sigmas[1] - sigmas[0]) / 1000)

    x = np.arange(1980.0, 2020)
    y = rng.normal(3 * x - 5000, 20)
    return Example(model, {"x": x, "y": y}, loglik)


@register_example
def vectorised_by_hand(rng):
    def model(Y):
        mu, tau = param("mu", 0.0), declare_positive("tau")
        u = sample("u", dist.LogNormal(mu, tau).expand([len(Y)]))
        decay = declare_positive("decay")
        mean = jax.vmap(lambda height: height * jnp.exp(-decay * jnp.arange(4)))(u)
        sample("Y", dist.LogNormal(jnp.log(mean), declare_positive("sigma")).to_event(2), obs=Y)

    def loglik(mu, tau, decay, sigma):
        logs = np.log(Y)
        return compute_normal_logpdf(
            logs, mu - decay * np.arange(4), tau**2 + sigma**2 * np.eye(4)
        ) - logs.sum(1)

    Y = np.exp(rng.normal(rng.normal(6, 0.5, (20, 1)) - 0.4 * np.arange(4), 0.2))
    return Example(model, {"Y": Y}, loglik)
