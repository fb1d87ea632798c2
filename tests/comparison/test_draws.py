"""Log densities with external draws, and the samplers on densities with known integrals."""

import itertools

import numpy as np
import pandas as pd
import pytest
from known_integrals import (
    DENSITIES,
    NormalisedDensity,
    RepeatedIntegrand,
    make_normal,
    make_normal_mixture,
)
from scipy import special, stats

import likewise as lw
from likewise.likelihoods.marginal.sampling.adaptive_allocation import integrate_candidates
from likewise.likelihoods.marginal.sampling.mode_search import search_modes

STANDARD_NORMAL = make_normal(1)


def compare_with_standard_normal(log_joint, draws, **options):
    reference_draws = STANDARD_NORMAL.draw(2000, np.random.default_rng(9))
    return lw.compare_draws(
        {"a": log_joint, "b": STANDARD_NORMAL.log_density},
        {"a": draws, "b": reference_draws},
        **options,
    )


def assert_log_ratio(result, expected, max_se=0.06):
    value, se = result.log_ratio("a", "b")
    assert abs(value - expected) < 3.5 * se < 3.5 * max_se


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", DENSITIES)
def test_difficult_posteriors(name, rng):
    density = DENSITIES[name]
    assert_log_ratio(
        compare_with_standard_normal(
            lambda x: density.log_density(x) + 300, density.draw(4000, rng)
        ),
        300,
        0.1,
    )


@pytest.mark.parametrize("distance", [1, 5, 20, 1000])
def test_separated_posteriors(distance, rng):
    density = make_normal(1, distance)
    arguments = (lambda x: density.log_density(x) + 20), density.draw(2000, rng)
    assert_log_ratio(compare_with_standard_normal(*arguments), 20)
    assert_log_ratio(compare_with_standard_normal(*arguments, method="truncated"), 20, np.inf)


def test_autocorrelated_chains_and_arviz(rng):
    az = pytest.importorskip("arviz")
    chains = rng.standard_normal((4, 1000, 3))
    for step in range(1, 1000):
        chains[:, step] = 0.98 * chains[:, step - 1] + np.sqrt(1 - 0.98**2) * chains[:, step]
    result = compare_with_standard_normal(make_normal(3).log_density, chains)
    assert_log_ratio(result, 0)
    dataset = az.convert_to_dataset({"first": chains[..., 0], "rest": chains[..., 1:]})
    assert compare_with_standard_normal(make_normal(3).log_density, dataset).table.equals(
        result.table
    )


def test_draws_that_miss_a_mode(rng):
    density = make_normal_mixture(2, [0.5, 0.5], [-6, 6], [1, 1])
    result = compare_with_standard_normal(density.log_density, make_normal(2, 6).draw(2000, rng))
    assert_log_ratio(result, 0)
    assert "miss 1 of the 2 modes" in " ".join(result.notes)


def test_draws_of_another_density(rng):
    result = compare_with_standard_normal(
        make_normal(3).log_density, make_normal(3, 0.5, 1.5).draw(4000, rng)
    )
    assert_log_ratio(result, 0)
    assert "do not follow" in " ".join(result.notes)


def test_nan_outside_the_support(rng):
    result = compare_with_standard_normal(
        lambda x: np.log(x[:, 0]) - x[:, 0], rng.gamma(2, size=(2000, 1))
    )
    assert_log_ratio(result, 0)
    assert "NaN" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:5], "distinct draws"),
        (lambda x: x * [1, 0], "constant"),
        (lambda x: x[:, :1] * [1, 2], "follow from the others"),
        (lambda x: np.where(x > 2, np.nan, x), "NaN or infinite"),
        (lambda x: "draws", "must be numbers"),
        (lambda x: np.hstack([x, x]), "failed on points"),
    ],
)
def test_bad_draws(change, message, rng):
    with pytest.raises(lw.LikewiseError, match=message):
        compare_with_standard_normal(
            make_normal(2).log_density, change(rng.standard_normal((500, 2)))
        )


def log_normal_gamma(x):
    return stats.norm.logpdf(x[:, 0]) + stats.gamma(5).logpdf(x[:, 1])


@pytest.fixture(params=["arviz", "frame"])
def named_draws(request, rng):
    """Draws of `log_normal_gamma`, with a deterministic variable that it does not use."""
    variables = {"mu": rng.normal(size=(4, 500)), "v": rng.gamma(5, size=(4, 500))}
    variables["sd"] = np.sqrt(variables["v"])
    if request.param == "frame":
        return pd.DataFrame({name: values.ravel() for name, values in variables.items()})
    return pytest.importorskip("arviz").from_dict({"posterior": variables})


@pytest.mark.parametrize("method", ["auto", "truncated"])
def test_an_unused_variable_is_refused_by_name(named_draws, method):
    with pytest.raises(lw.DataError, match=r"'a' does not depend on variable 'sd'.*var_names="):
        compare_with_standard_normal(log_normal_gamma, named_draws, method=method)


def test_var_names_selects_and_orders_variables(named_draws):
    assert_log_ratio(
        compare_with_standard_normal(log_normal_gamma, named_draws, var_names=["mu", "v"]), 0
    )
    reversed_order = {"a": ["v", "mu"]}
    result = compare_with_standard_normal(
        lambda x: log_normal_gamma(x[:, ::-1]), named_draws, var_names=reversed_order
    )
    assert_log_ratio(result, 0)


@pytest.mark.parametrize(
    ("var_names", "message"),
    [
        (["mu", "w"], "Unknown variable of 'a' in var_names 'w'"),
        (["mu", "mu"], "distinct"),
        ([], "one or more"),
        ({"c": ["mu"]}, "Unknown candidate in var_names 'c'"),
        ({"b": "mu"}, "draws of 'b' have no variable names"),
    ],
)
def test_bad_var_names(named_draws, var_names, message):
    with pytest.raises(lw.LikewiseError, match=message):
        compare_with_standard_normal(log_normal_gamma, named_draws, var_names=var_names)


def test_a_flat_column_is_refused_unless_it_is_bounded_on_both_sides(rng):
    draws = np.column_stack([rng.normal(size=2000), rng.uniform(0, 2, 2000)])

    def make_log_joint(upper):
        return lambda x: np.where(
            (x[:, 1] > 0) & (x[:, 1] < upper), STANDARD_NORMAL.log_density(x[:, :1]), -np.inf
        )

    assert_log_ratio(compare_with_standard_normal(make_log_joint(2), draws), np.log(2))
    with pytest.raises(lw.DataError, match="does not depend on column 1"):
        compare_with_standard_normal(make_log_joint(np.inf), draws)


def test_errors_cover_in_a_batch():
    integrals = integrate_candidates(
        RepeatedIntegrand(make_normal(2, correlation=0.5), 300), np.arange(300)
    )
    assert 0.9 <= np.mean(np.abs(integrals.value) < 1.96 * integrals.se) <= 0.99


def make_permutation_mixture(dim):
    """Return a density with a mode at every permutation of the coordinates."""
    means = 8.0 * np.array(list(itertools.permutations(range(dim)))) - 4 * (dim - 1)

    def log_density(x):
        constant = (means[0] ** 2).sum() / 2 + np.log(len(means)) + dim * np.log(2 * np.pi) / 2
        return special.logsumexp(x @ means.T, 1) - (x**2).sum(1) / 2 - constant

    return NormalisedDensity(
        dim, log_density, None, lambda x: special.softmax(x @ means.T, 1) @ means - x
    )


def test_every_order_of_the_labels_is_found(rng):
    mode_search = search_modes(
        RepeatedIntegrand(make_permutation_mixture(5)), None, 24, rng, thorough=True
    )
    assert mode_search.mixture.mean.shape[1] == 120
    assert mode_search.log_missed_mass[0] < 0.01


def test_modes_that_are_not_kept_are_accounted_for(rng):
    mode_search = search_modes(
        RepeatedIntegrand(make_permutation_mixture(6)), None, 24, rng, thorough=True
    )
    assert mode_search.mixture.mean.shape[1] * np.exp(
        mode_search.log_missed_mass[0]
    ) == pytest.approx(720, rel=0.3)
