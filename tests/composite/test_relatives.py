"""Twin and pedigree models, against the reference cases and dense normal densities."""

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import likewise as lw
from likewise.models.applications.kinship.pedigree import compute_relatedness, format_labels

BMI = lw.dataset("twin_bmi_women")
FIT_OPTIONS = {
    "ACE_unconstrained": {"constrained": False},
    "ACE_constrained": {},
    "AE": {"components": "AE"},
    "CE": {"components": "CE"},
}


def build_twin_model(data=BMI, formula="bmi ~ age", **options):
    return lw.models.twins(formula, data, **{"pair": "pair", "zygosity": "zygosity"} | options)


def compute_tabular_relatedness(father, mother):
    """Relationships by the row-by-row rule. Parents come first, and -1 is unknown."""
    matrix = np.zeros((len(father) + 1,) * 2)
    for i, (f, m) in enumerate(zip(father, mother, strict=True)):
        matrix[i, :i] = matrix[:i, i] = (matrix[f, :i] + matrix[m, :i]) / 2
        matrix[i, i] = 1 + matrix[f, m] / 2
    return matrix[:-1, :-1]


def simulate_families(count, children=3, seed=0):
    rng, size = np.random.default_rng(seed), children + 2
    home, member_index = np.divmod(np.arange(count * size), size)
    father, mother = (np.where(member_index < 2, -1, home * size + k) for k in (0, 1))
    related = compute_tabular_relatedness(father, mother)
    covariance = 2 * related + (home[:, None] == home) + np.eye(len(home))
    y = np.linalg.cholesky(covariance) @ rng.standard_normal(len(home))
    columns = {"id": np.arange(len(home)) + 1, "dad": father + 1, "mum": mother + 1}
    return pd.DataFrame(columns | {"home": home, "y": y, "ill": y > 0.5}), related


def build_pedigree_model(data, formula="y ~ 1", **options):
    return lw.models.relatives(
        formula, data, **{"id": "id", "father": "dad", "mother": "mum"} | options
    )


@pytest.mark.parametrize(
    ("case", "name"),
    [("twin-bmi-ace", name) for name in FIT_OPTIONS]
    + [("twin-stutter-liability", name) for name in FIT_OPTIONS if name != "CE"],
)
def test_reference_twins(case, name):
    case = reference.case("composite", case)
    trait = {"formula": "stutter ~ male", "family": "binomial"} if "stutter" in case["id"] else {}
    fit = build_twin_model(reference.table(case["data"]), **trait, **FIT_OPTIONS[name]).fit()
    expected = case["expect"][name]
    assert fit.params.to_dict() == pytest.approx(expected["estimate"], abs=1e-5)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-5)
    assert fit.status == ("boundary" if name == "ACE_constrained" else "ok")
    if "se_observed" in expected:
        assert fit.se.to_dict() == pytest.approx(expected["se_observed"], rel=1e-4)
        assert fit.robust().se.to_dict() == pytest.approx(expected["se_sandwich"], rel=1e-4)


def test_tests_and_intervals_allow_for_the_boundary():
    fit, ce = build_twin_model().fit(), build_twin_model(components="CE").fit()
    test, ratio = fit.test("var_A"), 2 * (fit.loglik - ce.loglik)
    assert test.pvalue == pytest.approx(stats.chi2.sf(ratio, 1) / 2, rel=1e-4, abs=0)
    assert fit.test("c2").pvalue == 1
    bounds = fit.confint(["var_C", "c2", "heritability"])
    assert list(bounds.lower_end) == ["limit", "limit", "found"]
    # Heritability can fall as C leaves its boundary, which the AE model does not allow.
    assert (
        bounds.lower.iloc[2]
        < build_twin_model(components="AE").fit().confint("heritability").lower.item()
    )
    assert "mixture" in lw.compare({"ACE": fit, "CE": ce}).tests.reference.item()


def test_concordant_mz_twins_give_zero_unique_variance():
    rng = np.random.default_rng(0)
    ill = rng.random((80, 2)) < 0.4
    ill[:60, 1] = ill[:60, 0]
    data = {"ill": ill.ravel(), "pair": np.arange(160) // 2, "zygosity": ["MZ"] * 80 + ["DZ"] * 80}
    fit = build_twin_model(data, "ill ~ 1", family="binomial").fit()
    assert fit.status == "boundary"
    assert fit.params["a2"] + fit.params["c2"] == pytest.approx(1)


@given(st.integers(0, 1000))
def test_a_shuffled_inbred_pedigree_has_the_tabular_relationships(seed):
    rng = np.random.default_rng(seed)
    father, mother = rng.integers(-1, np.arange(15), (2, 15))
    order = rng.permutation(15)
    parents = [format_labels(side[order] + 1) for side in (father, mother)]
    actual = compute_relatedness(format_labels(order + 1), parents, None, np.arange(15)).toarray()
    assert actual == pytest.approx(compute_tabular_relatedness(father, mother)[order][:, order])


def test_identical_twins_in_a_pedigree_are_the_twin_model():
    data = BMI[:600].assign(id=np.arange(600))
    data = data.assign(dad="f" + data.pair.astype(str), mum="m" + data.pair.astype(str))
    data["mz"] = (data.zygosity == "MZ").astype(int)
    fit = build_pedigree_model(data, "bmi ~ age", identical="mz", household="pair").fit()
    assert fit.params.to_numpy() == pytest.approx(build_twin_model(data).fit().params.to_numpy())


@pytest.mark.parametrize(("children", "household"), [(3, "home"), (14, None), (14, "home")])
def test_the_likelihood_is_the_dense_normal_density(children, household, tmp_path):
    data, matrix = simulate_families(12, children)
    data.loc[[0, 1, 7], "y"] = np.nan
    fit = build_pedigree_model(data, household=household).fit()
    p, is_observed = fit.params, data.y.notna().to_numpy()
    covariance = p["var_A"] * matrix + p["var_E"] * np.eye(len(data))
    covariance += p.get("var_C", 0) * np.equal.outer(data.home.values, data.home.values)
    covariance = covariance[is_observed][:, is_observed]
    dense = stats.multivariate_normal.logpdf(data.y[is_observed] - p["Intercept"], cov=covariance)
    assert fit.loglik == pytest.approx(dense)
    draws = fit.simulate(4000, seed=0).to_numpy()[:25]
    assert np.cov(draws) == pytest.approx(covariance[:25, :25], abs=0.1 * covariance.max())
    fit.save(tmp_path / "fit.lw")
    assert lw.load(tmp_path / "fit.lw").robust().se.iloc[0] == pytest.approx(
        fit.robust().se.iloc[0]
    )


def test_every_form_of_kinship_gives_the_pedigree_fit():
    data, matrix = simulate_families(20)
    expected = build_pedigree_model(data).fit().loglik
    square = pd.DataFrame(matrix / 2, data.id, data.id.astype(str))
    listed = square.stack().loc[lambda s: s > 0].rename_axis(["a", "b"]).reset_index()
    for kinship, id in [
        (matrix, None),
        (sparse.coo_array(matrix / 2), None),
        (square[::-1], "id"),
        (listed, "id"),
    ]:
        fit = lw.models.relatives("y ~ 1", data, kinship=kinship, id=id).fit()
        assert fit.loglik == pytest.approx(expected)


def test_a_family_liability_model_recovers_the_parameters():
    data = simulate_families(250)[0]
    fit = build_pedigree_model(data, "ill ~ 1", family="binomial", household="home").fit()
    assert fit.method == "pairwise"
    assert (np.abs(fit.params - [-0.25, 0.5, 0.25]) < 3 * fit.se).all()
    assert list(fit.model.correlations(fit).index) == ["0", "0.5"]
    assert fit.plot("correlation").axes


def test_invalid_input_raises_a_specific_error():
    data, matrix = simulate_families(3)
    invalid_calls = {
        "'MZ' or 'DZ'": lambda: build_twin_model(BMI.assign(zygosity=1)),
        "more than two": lambda: build_twin_model(BMI.assign(pair=BMI.pair // 9)),
        "different zygosity": lambda: build_twin_model(BMI.assign(zygosity=["MZ", "DZ"] * 3050)),
        "cannot tell apart": lambda: build_twin_model(BMI[BMI.zygosity == "MZ"]),
        "No two": lambda: build_twin_model(BMI.drop_duplicates("pair")),
        "components": lambda: build_twin_model(components="ACDE"),
        "own ancestor": lambda: build_pedigree_model(
            data.assign(dad=data.dad.mask(data.id == 1, 3))
        ),
        "twice": lambda: build_pedigree_model(data.assign(id=1)),
        "household=": lambda: build_pedigree_model(data, components="ACE"),
        "or else kinship": lambda: build_pedigree_model(data, kinship=matrix),
        "15 by 15": lambda: lw.models.relatives("y ~ 1", data, kinship=matrix[1:, 1:]),
        "symmetric": lambda: lw.models.relatives("y ~ 1", data, kinship=np.triu(matrix)),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(lw.LikewiseError, match=message):
            call()
