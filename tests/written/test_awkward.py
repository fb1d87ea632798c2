"""Invalid models raise specific errors, and degenerate fits report their status."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from numpyro.distributions import constraints
from scipy import stats
from written_models import declare_positive

import likewise as lw

X, Y = np.random.default_rng(0).normal(size=(2, 8))


def slope_model(x, y=None):
    sample("y", dist.Normal(param("b", 0.0) * x, declare_positive("s")), obs=y)


def make_model(make_distribution):
    return lambda y: sample("y", make_distribution(), obs=y)


def group_means_model(g, y):
    sample("y", dist.Normal(param("m", np.zeros(2))[g], 1), obs=y)


def subsampled_model(y):
    with plate("rows", 8, subsample_size=4) as rows:
        sample("y", dist.Normal(param("m", 0.0), 1), obs=jax.numpy.asarray(y)[rows])


def make_while_loop_distribution():
    return dist.Normal(
        jax.lax.while_loop(lambda z: z > 1, lambda z: z / 2, declare_positive("a")), 1
    )


@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (slope_model, {"x": X, "yy": Y}, "observes nothing.*Did you mean 'yy'"),
        (slope_model, {"xx": X, "y": Y}, "Unknown column 'x'"),
        (slope_model, {"x": X, "y": Y[:, None]}, "counted many times"),
        (slope_model, {"x": X[:0], "y": Y[:0]}, "no rows"),
        (slope_model, {"x": X, "y": list("abcabcab")}, "'y' holds labels"),
        (slope_model, {"x": [*map(str, X[1:]), "n/a?"], "y": Y}, "'x' holds numbers and also"),
        (group_means_model, {"g": np.arange(8) % 2 + 1, "y": Y}, "index 2 in an array of 2"),
        (subsampled_model, {"y": Y}, "subsamples"),
        (
            make_model(lambda: dist.Poisson(declare_positive("s"))),
            {"y": abs(Y)},
            "'y' is impossible",
        ),
        (make_model(lambda: dist.Normal(np.exp(param("m", 0.0)))), {"y": Y}, "Use jax.numpy"),
        (make_model(make_while_loop_distribution), {"y": Y}, "while_loop"),
        (lambda params, data: -(params["m"] ** 2), {"y": Y}, "needs start="),
    ],
)
def test_invalid_models_are_rejected(function, data, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.fit(function, data)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: dist.ImproperUniform(constraints.real, (), ()),
        lambda: dist.Normal().mask(False),
        lambda: dist.Uniform(0, np.inf),
        lambda: dist.Normal(0, np.inf),
    ],
)
def test_an_improper_prior_has_no_evidence(prior):
    with pytest.raises(lw.LikewiseError, match="'m' is improper"):
        lw.model(make_model(lambda: dist.Normal(sample("m", prior()))), {"y": Y}).loglik()


def test_a_density_that_is_nan_in_part_is_reported():
    function = make_model(lambda: dist.Normal(0, sample("s", dist.Normal(1, 1))))
    assert any("NaN" in note for note in lw.fit(function, {"y": Y[:1]}).notes)


@pytest.mark.parametrize(
    ("make_distribution", "y", "status"),
    [
        (lambda: dist.Bernoulli(logits=param("b", 0.0) * X), X > 0, "separation"),
        (lambda: dist.Normal(param("a", 0.0) + param("b", 1.0)), Y, "not-identified"),
        (lambda: dist.Normal(param("b", 0.0) * X, declare_positive("s")), 2 * X, "not-converged"),
        (lambda: dist.Poisson(declare_positive("rate")), np.zeros(8), "boundary"),
        (lambda: dist.StudentT(declare_positive("df", 4.0)), np.linspace(-1.5, 1.5, 8), "boundary"),
    ],
)
def test_status(make_distribution, y, status):
    assert lw.fit(make_model(make_distribution), {"y": y}).status == status


def test_rows_with_no_exposure_add_nothing():
    exposure, y = np.array([0.0, 1, 2, 5]), np.array([0, 2, 3, 11])
    fit = lw.fit(make_model(lambda: dist.Poisson(declare_positive("rate") * exposure)), {"y": y})
    assert [fit.params["rate"], fit.se["rate"]] == pytest.approx([2, 0.5])
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(y, 2 * exposure).sum())


def test_the_summary_gives_the_codes_of_text():
    function = make_model(lambda: dist.Bernoulli(logits=param("a", 0.0)))
    assert "no = 0, yes = 1" in str(lw.fit(function, {"y": ["yes", "no", "yes"]}))


def test_a_maximum_at_the_edge_of_a_moving_support_is_named():
    model = make_model(lambda: dist.Uniform(0, param("top", 10.0, constraint=constraints.positive)))
    with pytest.raises(lw.ModelError, match=r"rises to top = 2\.5"):
        lw.fit(model, {"y": np.array([0.3, 2.5, 1.1, 1.9])})


def test_a_null_that_takes_a_class_from_a_mixture_has_no_chi_square_reference():
    def mixture(classes):
        def make_distribution():
            weights = param("p", np.ones(classes) / classes, constraint=constraints.simplex)
            means = param("m", np.linspace(-3, 3, classes))
            return dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, 1))

        return make_model(make_distribution)

    y = np.random.default_rng(0).normal(np.repeat([-3, 0, 3], 20))
    two, three = (lw.fit(mixture(classes), {"y": y}) for classes in (2, 3))
    assert lw.compare({"two": two, "three": three}).tests is None
    for null in ({"p[2]": 0}, {"m[1] - m[2]": 0}):
        with pytest.raises(lw.NotApplicableError, match="no chi-square distribution"):
            three.test(null, method="lr")
