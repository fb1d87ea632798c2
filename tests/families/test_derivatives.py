"""Each family's fast derivatives, against JAX's derivatives of a plainly written density."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

from likewise.distributions.families.family import FAMILIES, Density, Family
from likewise.distributions.families.ordinal import get_threshold_key
from likewise.distributions.families.responses import Response

MEANS = {
    "identity": lambda e: e,
    "log": jnp.exp,
    "sqrt": jnp.square,
    "inverse": lambda e: 1 / e,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda e: -jnp.expm1(-jnp.exp(e)),
    "cauchit": lambda e: 0.5 + jnp.arctan(e) / np.pi,
}
COUNTS, SIZES = np.array([0.0, 1, 4, 0, 9]), np.array([0.3, 1.7, 0.9, 4.0, 2.2])
RESPONSES = {
    "gaussian": Response("y", SIZES),
    "student_t": Response("y", SIZES),
    "gamma": Response("y", SIZES),
    "beta": Response("y", SIZES / 5),
    "poisson": Response("y", COUNTS),
    "negative_binomial": Response("y", COUNTS),
    "binomial": Response("y", COUNTS, trials=np.array([3.0, 2, 4, 2, 12])),
    "ordinal": Response("y", np.array([0.0, 1, 2, 2, 1])),
    "weibull": Response("y", SIZES, event=np.array([1.0, 0, 1, 1, 0]), entry=SIZES * COUNTS / 10),
}
CUTS = [get_threshold_key(k) for k in range(2)]


def choose(n, k):
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)


def plain(family, response, at, y):
    mu, s = MEANS[family.link](at["e"]), at.get("s")
    if family.log_dispersion and family.parameters[0].power:
        s = jnp.exp(s / family.parameters[0].power)
    match family.name:
        case "gaussian":
            return stats.norm.logpdf(y, mu, jnp.exp(s))
        case "student_t":
            return stats.t.logpdf(y, 1 / at["n"], mu, jnp.exp(s))
        case "gamma":
            return stats.gamma.logpdf(y, jnp.exp(s), scale=mu / jnp.exp(s))
        case "beta":
            a, b = mu * jnp.exp(s), (1 - mu) * jnp.exp(s)
            return (
                (a - 1) * np.log(y)
                + (b - 1) * np.log1p(-y)
                + choose(a + b, a)
                + jnp.log(a * b / (a + b))
            )
        case "poisson":
            return y * jnp.log(mu) - mu - special.gammaln(y + 1)
        case "negative_binomial":
            return choose(y + 1 / s - 1, y) + y * jnp.log(s * mu) - (y + 1 / s) * jnp.log1p(s * mu)
        case "binomial":
            n = 1.0 if response.trials is None else response.trials
            return choose(n, y) + y * jnp.log(mu) + (n - y) * jnp.log1p(-mu)
        case "ordinal":
            low, high = (MEANS[family.link](at[cut] - at["e"]) for cut in CUTS)
            return jnp.log(jnp.select([y == 0, y == 1], [low, high - low], 1 - high))
    shape, rate = s, mu
    if family.parameters[0].name == "sigma":
        shape, rate = jnp.exp(-s), jnp.exp(-at["e"] / jnp.exp(s))
    entered = jnp.where(response.entry > 0, np.maximum(response.entry, 1e-9) ** shape, 0)
    return response.event * jnp.log(rate * shape * y ** (shape - 1)) - rate * (y**shape - entered)


def log_density(family, response, at):
    y = response.y
    if not family.zeros:
        return plain(family, response, at, y)
    zero_probability = special.expit(at["z"])
    inner = plain(family, response, at, y if family.kind.discrete else np.where(y, y, 0.5))
    if family.zeros == "inflated":
        return jnp.log(zero_probability * (y == 0) + (1 - zero_probability) * jnp.exp(inner))
    if family.kind.discrete:
        inner -= jnp.log1p(-jnp.exp(plain(family, response, at, 0 * y)))
    return jnp.where(y == 0, jnp.log(zero_probability), jnp.log1p(-zero_probability) + inner)


def cases():
    for name in RESPONSES:
        kind = FAMILIES[name]
        for link in kind.links if name in ("binomial", "ordinal", "gaussian") else kind.links[:1]:
            yield Family.from_name(name, link), RESPONSES[name]
    yield Family.from_name("poisson", "sqrt"), RESPONSES["poisson"]
    yield Family.from_name("gamma", "identity"), RESPONSES["gamma"]
    yield Family.from_name("binomial"), Response("y", np.minimum(COUNTS, 1))
    yield Family.from_name("weibull", parameterisation="aft"), RESPONSES["weibull"]
    yield Family.from_name("weibull", log_dispersion=True), RESPONSES["weibull"]
    yield Family.from_name("gamma", zeros="hurdle"), Response("y", COUNTS)
    for zeros in ("inflated", "hurdle"):
        yield Family.from_name("binomial", "probit", zeros=zeros), RESPONSES["binomial"]
        negative = Family.from_name("negative_binomial", zeros=zeros, log_dispersion=True)
        yield negative, RESPONSES["poisson"]


def predictors(family):
    eta = np.array([0.2, 0.9, 0.5, 0.35, 0.7])
    at = {"e": -eta if (family.name, family.link) == ("binomial", "log") else eta}
    at |= {extra.predictor_name: np.full(5, 0.6) for extra in family.parameters}
    at |= {"z": eta - 1} if family.zeros else {}
    return at | (
        {CUTS[0]: eta * 0 - 0.4, CUTS[1]: eta * 0 + 0.8} if family.name == "ordinal" else {}
    )


def label(value):
    return f"{value.name}-{value.link}-{value.zeros}" if isinstance(value, Family) else ""


@pytest.mark.parametrize(("family", "response"), list(cases()), ids=label)
def test_value_and_derivatives_match_jax(family, response):
    at = predictors(family)
    keys, density = list(at), Density(family, response)
    actual = density.at(at["e"], {k: v for k, v in at.items() if k != "e"})

    def rows(shift):
        return log_density(family, response, {k: at[k] + shift[i] for i, k in enumerate(keys)})

    with jax.enable_x64(True):
        origin = np.zeros(len(keys))
        first = jax.jacfwd(rows)
        second = jax.jacfwd(first)
        orders = jax.jit(lambda x: (rows(x), first(x), second(x), jax.jacfwd(second)(x)))
        quickly = orders.lower(origin).compile({"xla_backend_optimization_level": 0})
        reference = [np.asarray(order) for order in quickly(origin)]
    np.testing.assert_allclose(actual[""] + density.constants, reference[0], rtol=1e-11)
    pairs = map("".join, itertools.product(keys, keys))
    zero_keys = ["zzz", "ezz", *["szz", "esz"] * ("s" in keys)] if family.zeros else []
    for key in [*keys, *pairs, *("ee" + predictor_name for predictor_name in keys), *zero_keys]:
        expected = reference[len(key)][(..., *map(keys.index, key))]
        np.testing.assert_allclose(actual[key], expected, rtol=1e-8, atol=1e-10, err_msg=key)


@pytest.mark.parametrize(("family", "response"), list(cases()), ids=label)
def test_draws_quantiles_and_distribution_function_agree(family, response):
    at = predictors(family)
    distribution = Density(family, response).at(at.pop("e"), at)
    draws = distribution.draw(np.random.default_rng(0), (20_000, 5))
    for p in (0.1, 0.5, 0.9):
        y = distribution.quantile(np.array(p))
        assert (distribution.compute_left_cdf(y) <= p + 1e-9).all()
        assert (distribution.cdf(y) >= p - 1e-9).all()
        np.testing.assert_allclose(
            (draws <= y).mean(axis=0), distribution.cdf(y), atol=4 * 0.5 / 141
        )
    if family.name not in ("student_t", "weibull"):
        trials = 1 if response.trials is None else response.trials
        error = np.abs(draws.mean(axis=0) - trials * distribution.mean())
        assert (error < 4 * draws.std(axis=0) / 141).all()


@pytest.mark.parametrize(
    ("name", "limit", "letter"),
    [("negative_binomial", "poisson", "s"), ("student_t", "gaussian", "n")],
)
def test_a_vanishing_dispersion_is_smooth_and_ends_at_the_simpler_family(name, limit, letter):
    eta, density = np.linspace(0.2, 1, 5), Density(Family.from_name(name), RESPONSES[name])

    def at(value):
        return density.at(eta, {"s": np.zeros(1), letter: np.array([value])})

    simple = Density(Family.from_name(limit), RESPONSES[name]).at(eta, {"s": np.zeros(1)})
    np.testing.assert_allclose(at(0.0)[""], simple[""], atol=1e-14)
    for value in (0.0, 1e-12, 1e-7, 1e-3, 0.0199, 0.05, 0.0999):
        here, there = at(value), at(value + 1e-5)
        for key in ("", letter):
            slope = (here[key + letter] + there[key + letter]) / 2
            np.testing.assert_allclose((there[key] - here[key]) / 1e-5, slope, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
@pytest.mark.parametrize("name", ["binomial", "ordinal"])
def test_far_tails_give_no_nan_at_quadrature_nodes(name, link):
    family = Family.from_name(name, link)
    extras = {k: v for k, v in predictors(family).items() if k != "e"}
    distribution = Density(family, RESPONSES[name]).at(np.linspace(-25, 25, 11)[:, None], extras)
    for key in ("", "e", "ee", "eee"):
        assert np.isfinite(distribution[key]).all()
        assert distribution[key].shape == (11, 5)


@pytest.mark.parametrize("key", ["sss", "zzzz"])
def test_a_derivative_that_is_not_implemented_raises(key):
    family = Family.from_name("negative_binomial", zeros="hurdle")
    values = predictors(family)
    distribution = Density(family, RESPONSES["poisson"]).at(values.pop("e"), values)
    with pytest.raises(NotImplementedError, match=key):
        distribution[key]


def test_every_family_with_a_density_is_covered():
    assert set(RESPONSES) == set(FAMILIES) - {"cox"}
