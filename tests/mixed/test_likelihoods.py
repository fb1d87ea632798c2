"""Values against dense algebra and brute force, and derivatives against differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import likewise as lw
from likewise.inference.model import Model
from likewise.likelihoods.latent_gaussian.replicates import ReplicateObjective
from likewise.likelihoods.marginal.block_laplace import BlockLaplace
from likewise.likelihoods.marginal.quadrature import DifferentiableIntegrals
from likewise.likelihoods.marginal.quadrature_likelihood import Quadrature
from likewise.numerics.differences import approximate_jacobian


def make_grouped_data(n=240, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "a": rng.integers(12, size=n),
            "b": rng.integers(4, size=n),
            "c": rng.integers(30, size=n),
            "f": rng.choice(["p", "q", "r"], n),
            "t": rng.choice([1, 2, 3, 4, 5, 6, 10], n),
            "when": rng.random(n) * 50,
            "w": rng.integers(1, 4, n),
        }
    )
    eta = 0.3 * table.x + 0.7 * rng.normal(size=12)[table.a] + 0.4 * rng.normal(size=30)[table.c]
    return table.assign(
        y=eta + rng.normal(size=n),
        hit=rng.random(n) < special.expit(eta),
        count=rng.negative_binomial(3, 3 / (3 + np.exp(eta))) * (rng.random(n) < 0.8),
        size=rng.gamma(3, np.exp(eta) / 3),
        share=rng.beta(8 * special.expit(eta), 8 * special.expit(-eta)),
        grade=np.digitize(eta + rng.logistic(size=n), [-1, 0, 1]),
    )


def build_same_group_matrix(*columns):
    return np.all([np.equal.outer(c.to_numpy(), c.to_numpy()) for c in columns], axis=0)


def build_dense_covariance(terms, d, p):
    x = d.x.to_numpy()
    if terms == "(x | a) + (1 | c)":
        s0, s1, r = p["sd(Intercept|a)"], p["sd(x|a)"], p["cor(Intercept,x|a)"]
        within = s0**2 + r * s0 * s1 * np.add.outer(x, x) + s1**2 * np.outer(x, x)
        return (
            build_same_group_matrix(d.a) * within
            + build_same_group_matrix(d.c) * p["sd(Intercept|c)"] ** 2
        )
    if terms == "(1 | a/b)":
        return (
            build_same_group_matrix(d.a) * p["sd(Intercept|a)"] ** 2
            + build_same_group_matrix(d.a, d.b) * p["sd(Intercept|a:b)"] ** 2
        )
    if terms == "(x || a)":
        return build_same_group_matrix(d.a) * (
            p["sd(Intercept|a)"] ** 2 + p["sd(x|a)"] ** 2 * np.outer(x, x)
        )
    if terms == "(f || a)":
        return build_same_group_matrix(d.a, d.f) * np.array(
            [p[f"sd(f[{level}]|a)"] ** 2 for level in d.f]
        )
    time = "t" if "(t |" in terms else "when"
    differences = np.abs(np.subtract.outer(d[time].to_numpy(), d[time].to_numpy()))
    series = p[f"sd(ar1({time})|a)"] ** 2 * p[f"rho(ar1({time})|a)"] ** differences
    return build_same_group_matrix(d.a) * (series + p.get("sd(Intercept|a)", 0) ** 2)


STRUCTURES = [
    "(x | a) + (1 | c)",
    "(1 | a/b)",
    "(x || a)",
    "(f || a)",
    "ar1(t | a)",
    "ar1(when | a) + (1 | a)",
]


def draw_interior_point(model, seed=1):
    """Return a random working vector inside the bounds."""
    x = model.likelihood("laplace").get_starts()[0]
    x = x + 0.15 * np.random.default_rng(seed).normal(size=len(x))
    return np.maximum(x, model.parameters.lower + 0.2)


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("terms", STRUCTURES)
def test_gaussian_likelihood_is_the_multivariate_normal(terms, reml):
    d = make_grouped_data()
    model = lw.model(f"y ~ x + {terms}", d, reml=reml, precision_weights="w")
    x, likelihood = draw_interior_point(model), model.likelihood()
    p = dict(zip(model.parameters.names, model.parameters.to_natural(x), strict=True))
    covariance = build_dense_covariance(terms, d, p) + np.diag(p["sigma"] ** 2 / d.w)
    expected = stats.multivariate_normal.logpdf(d.y, p["Intercept"] + p["x"] * d.x, covariance)
    if reml:
        design = np.column_stack([np.ones(len(d)), d.x])
        gram = design.T @ np.linalg.solve(covariance, design)
        expected -= np.linalg.slogdet(gram / (2 * np.pi)).logabsdet / 2
    assert model.loglik(p).value == pytest.approx(expected, abs=1e-7)
    np.testing.assert_allclose(
        likelihood.evaluate(x).gradient,
        approximate_jacobian(likelihood.compute_value, x),
        atol=1e-5,
    )


FAMILIES = {
    "probit": ("hit", {"family": "binomial", "link": "probit"}),
    "zero-inflated": ("count", {"family": "negative_binomial", "zero_inflation": "~ x"}),
    "hurdle": ("count", {"family": "poisson", "hurdle": "~ 1", "frequency_weights": "w"}),
    "gamma": ("size", {"family": "gamma", "dispersion": "~ x"}),
    "beta": ("share", {"family": "beta"}),
    "student_t": ("y", {"family": "student_t"}),
    "ordinal": ("grade", {"family": "ordinal"}),
    "weibull": ("size", {"family": "weibull"}),
}


def check_derivatives(likelihood, x):
    evaluation = likelihood.evaluate(x)
    np.testing.assert_allclose(
        evaluation.gradient, approximate_jacobian(likelihood.compute_value, x, 1e-4), atol=2e-3
    )
    hessian = approximate_jacobian(lambda point: likelihood.evaluate(point).gradient, x, 1e-3)
    np.testing.assert_allclose(
        likelihood.compute_information(x), -hessian, atol=1e-3 * abs(hessian).max()
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("method", "terms"), [("laplace", "(x | a) + ar1(t | b)"), ("quadrature", "(1 | a)")]
)
def test_derivatives_in_every_family(family, method, terms):
    response, options = FAMILIES[family]
    model = lw.model(f"{response} ~ x + {terms}", make_grouped_data(), **options)
    check_derivatives(model.likelihood(method), draw_interior_point(model))


@pytest.mark.parametrize("terms", ["(1 | a/b)", "(x | a)", "(f || a) + (1 | a)"])
def test_quadrature_of_a_linear_model_is_exact(terms):
    model = lw.model(f"y ~ x + {terms}", make_grouped_data())
    x, exact, quadrature = (
        draw_interior_point(model),
        model.likelihood(),
        model.likelihood("quadrature"),
    )
    assert quadrature.compute_value(x) == pytest.approx(exact.compute_value(x), abs=1e-8)
    np.testing.assert_allclose(quadrature.compute_scores(x), exact.compute_scores(x), atol=1e-7)
    np.testing.assert_allclose(
        quadrature.compute_information(x), exact.compute_information(x), atol=1e-5
    )


def test_nested_quadrature_matches_tensor_grids():
    d = make_grouped_data()
    model = lw.model("hit ~ x + (1 | a/b)", d, family="binomial")
    p = {"Intercept": -0.5, "x": 0.4, "sd(Intercept|a)": 1.5, "sd(Intercept|a:b)": 2.5}
    z = np.linspace(-8, 8, 161)
    weights = stats.norm.pdf(z) * (z[1] - z[0])
    eta = -0.5 + 0.4 * d.x.to_numpy()[:, None, None] + 1.5 * z[:, None] + 2.5 * z
    probability = special.expit(np.where(d.hit, 1, -1)[:, None, None] * eta)
    expected = 0.0
    for _, outer in d.groupby("a"):
        inner = [probability[rows.index].prod(axis=0) @ weights for _, rows in outer.groupby("b")]
        expected += np.log(np.prod(inner, axis=0) @ weights)
    value, error = model.loglik(p, method="quadrature")
    assert abs(value - expected) <= min(error, 1e-5)
    assert error < 3e-4
    check_derivatives(model.likelihood("quadrature"), model.parameters.parse_values(p))


@pytest.mark.parametrize("terms", STRUCTURES)
def test_block_integrands_give_the_same_laplace_likelihood(terms):
    model = lw.model(f"count ~ x + {terms}", make_grouped_data(100), family="negative_binomial")
    x, fast, baseline = (
        draw_interior_point(model),
        model.likelihood("laplace"),
        BlockLaplace(model.marginal),
    )
    assert baseline.compute_value(x) == pytest.approx(fast.compute_value(x), abs=1e-8)
    np.testing.assert_allclose(baseline.evaluate(x).gradient, fast.evaluate(x).gradient, atol=1e-4)
    if "(1 | c)" not in terms:
        np.testing.assert_allclose(baseline.compute_scores(x), fast.compute_scores(x), atol=1e-4)


def test_quadrature_of_blocks_and_of_the_tree_agree():
    model = lw.model(
        "count ~ x + (x | a)", make_grouped_data(), family="poisson", zero_inflation="~ 1"
    )
    x = draw_interior_point(model)
    tree = Quadrature(model.marginal, target=1e-5).evaluate(x)
    blocks = DifferentiableIntegrals(*model.marginal.make_integrands(x), tolerance=1e-7)
    scores, information = blocks.compute_derivatives()
    assert blocks.value.sum() == pytest.approx(tree.value, abs=1e-5)
    np.testing.assert_allclose(scores.sum(axis=0), tree.gradient, atol=1e-4)
    np.testing.assert_allclose(information, tree.curvature, atol=1e-3)


def test_one_poisson_model_on_one_scale():
    model = lw.model("count ~ x + (1 | a)", make_grouped_data(), family="poisson")
    laplace, exact, sampled = (model.fit(m) for m in ("laplace", "quadrature", "monte-carlo"))
    assert abs(sampled.loglik - exact.loglik) < 4 * sampled.loglik_se + 1e-3
    assert laplace.loglik_se == pytest.approx(abs(laplace.loglik - exact.loglik), rel=0.1)


def test_the_error_of_laplace_is_measured_on_a_sample_of_many_groups():
    rng, g = np.random.default_rng(0), np.arange(30_000) // 5
    table = {"y": rng.random(len(g)) < special.expit(1.5 * rng.normal(size=6000)[g]), "g": g}
    model = lw.model("y ~ (1 | g)", table, family="binomial")
    fit = model.fit("laplace")
    assert fit.loglik_se == pytest.approx(model.loglik(fit.params).value - fit.loglik, rel=0.1)


STACKED = [
    ("y ~ x + (x | a)", "exact", {"precision_weights": "w"}),
    ("y ~ x + (1 | a/b)", "exact", {"reml": True, "dispersion": "~ x"}),
    ("y ~ 0 + (f || a)", "exact", {"reml": True, "frequency_weights": "w"}),
    ("count ~ x + (1 | a/b)", "quadrature", {"family": "poisson"}),
    *(
        (f"{response} ~ x + (1 | a)", method, options)
        for response, options in FAMILIES.values()
        for method in ("laplace", "quadrature")
    ),
]


@pytest.mark.parametrize(("formula", "method", "options"), STACKED)
def test_batched_replicates_match_individual_likelihoods(formula, method, options):
    model = lw.model(formula, make_grouped_data(120), **options)
    points = np.array([draw_interior_point(model, seed) for seed in range(4)])
    responses = model.simulate(points[0], 4, np.random.default_rng(0))
    combined = model.make_replicate_objective(responses, method, 0)
    individual = Model.make_replicate_objective(model, responses, method, 0)
    assert isinstance(combined, ReplicateObjective)
    combined.fallback = None
    for members in map(np.array, ([0, 1, 2, 3], [0, 2, 3], [1])):
        at = points[members] + 0.01 * len(members)
        actual, expected = combined(at, members), individual(at, members)
        np.testing.assert_allclose(actual.value, expected.value, atol=1e-4)
        np.testing.assert_allclose(actual.gradient, expected.gradient, atol=2e-3)


def test_inflated_zeros_keep_a_gradient_on_the_widest_grids():
    table = {"y": [0, 0, 0, 40, 55, 3], "g": [0, 0, 0, 1, 1, 2]}
    model = lw.model("y ~ (1 | g)", table, family="poisson", zero_inflation="~ 1")
    x = model.at({"Intercept": 4, "sd(Intercept|g)": 6, "zi:Intercept": -0.3}).x
    check_derivatives(Quadrature(model.marginal, target=1e-11), x)


def test_the_error_of_laplace_includes_what_crossed_terms_add_jointly():
    formula = "mate ~ 0 + cross + (1 | female) + (1 | male)"
    model = lw.model(formula, lw.dataset("salamander_mating"), family="binomial")
    fit = model.fit("laplace")
    assert fit.loglik_se == pytest.approx(model.loglik(fit.params).value - fit.loglik, rel=0.12)
