"""Identities that any design variance obeys, and awkward input."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import likewise as lw
from likewise.data.survey.stages import sum_by_code

DESIGN_OPTIONS = {"strata": "stratum", "psu": "psu", "weights": "w"}
STAGES = {"strata": "stratum", "psu": ["psu", "house", "person"], "fpc": ["N1", "N2", "N3"]}


def test_two_stage_variance_is_unbiased_over_every_sample():
    values = np.array([[1.0, 5, 2], [9, 4, 4], [0, 7, 20]])
    totals, variances = [], []
    for sampled_clusters in combinations(range(3), 2):
        for within in product(combinations(range(3), 2), repeat=2):
            y = np.concatenate(
                [values[c, list(w)] for c, w in zip(sampled_clusters, within, strict=True)]
            )
            table = {"y": y, "psu": np.repeat(sampled_clusters, 2), "N": [3] * 4}
            result = lw.Design(table, psu="psu", fpc=["N", "N"]).total("y")
            totals.append(result.params["y"])
            variances.append(result.se["y"] ** 2)
    assert np.mean(totals) == pytest.approx(values.sum())
    assert np.mean(variances) == pytest.approx(np.var(totals))


@given(st.integers(0, 10**6))
def test_order_labels_and_replication_do_not_change_a_total(seed):
    rng = np.random.default_rng(seed)
    cells = np.repeat(np.arange(10), rng.integers(1, 5, 10))
    table = pd.DataFrame({"stratum": cells // 2, "psu": cells % 2, "unique": cells, "N": 7})
    table = table.assign(y=rng.normal(size=len(cells)), w=rng.uniform(1, 9, len(cells)))
    expected = lw.Design(table, **DESIGN_OPTIONS, fpc="N").total("y").se["y"]
    shuffled = table.sample(frac=1, random_state=seed).set_axis([0] * len(table))
    for options in [{"psu": "unique"}, *({"replicates": k} for k in ("jackknife", "brr", "fay"))]:
        design = lw.Design(shuffled, **DESIGN_OPTIONS | options, fpc="N")
        assert design.total("y").se["y"] == pytest.approx(expected)


def test_replicates_cover_later_stages(data):
    expected = lw.Design(data, **STAGES).total("x").se["x"]
    assert lw.Design(data, **STAGES, replicates="jackknife").total("x").se["x"] == pytest.approx(
        expected
    )
    bootstrap = lw.Design(data, **STAGES, replicates="bootstrap", n_replicates=4000, seed=1)
    assert bootstrap.total("x").se["x"] == pytest.approx(expected, rel=4 / np.sqrt(2 * 4000))


@pytest.mark.parametrize(("kind", "options"), [("brr", {}), ("fay", {"fay": 0.3})])
def test_supplied_replicates_equal_those_made(data, kind, options):
    made = lw.Design(data, **DESIGN_OPTIONS | {"psu": "half"}, replicates=kind, **options)
    wide = data.join(made.replicate_weights)
    supplied = lw.Design(wide, weights="w", replicates=r"rep\d", replicate_type=kind, **options)
    assert supplied.mean("y").se["y"] == pytest.approx(made.mean("y").se["y"])
    assert supplied.df == made.df == 6


def test_the_variance_is_a_function_of_cluster_totals(data, design):
    (stage,), values = design.survey.stages, (data["w"] * data["y"]).to_numpy()[None]
    chunks = np.array_split(np.arange(len(data)), 5)
    totals = sum(
        sum_by_code(values[:, rows], stage.units[rows], len(stage.strata)) for rows in chunks
    )
    assert np.linalg.norm(stage.compute_deviations(totals)) == pytest.approx(
        design.total("y").se["y"]
    )


def test_an_empty_psu_stays_in_the_variance(data, design):
    is_excluded = (data["stratum"] == 3) & (data["psu"] == 1)
    expected = (
        lw.Design(data.assign(y=data["y"].mask(is_excluded, 0)), **DESIGN_OPTIONS)
        .total("y")
        .se["y"]
    )
    designs = [
        design.subset(~is_excluded),
        design.subset((~is_excluded).sample(frac=1, random_state=0)),
        lw.Design(data.assign(y=data["y"].mask(is_excluded)), **DESIGN_OPTIONS),
        lw.Design(data.assign(w=data["w"].mask(is_excluded, 0)), **DESIGN_OPTIONS),
    ]
    fits = [lw.fit("y ~ 1", variant) for variant in designs]
    for variant, fit in zip(designs, fits, strict=True):
        assert variant.total("y").se["y"] == pytest.approx(expected)
        assert fit.se["Intercept"] == pytest.approx(designs[0].mean("y").se["y"])
    assert lw.Design(data[~is_excluded], **DESIGN_OPTIONS).total("y").se["y"] != pytest.approx(
        expected, rel=0.01
    )


def test_probabilities_and_response_probabilities_make_the_weights(data, design):
    data = data.assign(q=np.where(data["sex"] == "f", 0.8, 0.5))
    other = lw.Design(data, probabilities=1 / data["w"] / data["q"], response_probabilities="q")
    assert other.weights.tolist() == pytest.approx(design.weights.tolist())


def test_calibrated_totals_are_met_with_no_error(data, design):
    counts = {(g, s): 500 + 100 * k for k, (g, s) in enumerate(product("abc", "fm"))}
    result = design.poststratify(["g", "sex"], counts).total("x > -99", by=["g", "sex"])
    assert result.params.tolist() == pytest.approx(list(counts.values()))
    assert result.se.max() < 1e-8
    twice = design.poststratify("sex", {"f": 2e3, "m": 2e3}).calibrate({"y": 6e4}, population=4e3)
    assert twice.total("y").params["y"] == pytest.approx(6e4)
    assert twice.total("y").se["y"] < 1e-7


def test_a_share_of_zero_or_one_has_an_interval(design):
    limits = design.proportion(["y < 0", "y > 0"]).confint()
    assert limits.iloc[0, 0] == 0 < limits.iloc[0, 1] < 0.05
    assert limits.iloc[1].tolist() == pytest.approx([1 - limits.iloc[0, 1], 1])


def test_groups_agree_with_domains_and_print(design):
    result = design.quantile(["y", "x"], [0.25, 0.5], by="sex")
    domain_result = design.subset("sex == 'm'").quantile("x")
    assert (
        result.confint("m:x[0.5]").to_numpy().tolist()
        == domain_result.confint().to_numpy().tolist()
    )
    assert np.sqrt(np.diag(result.cov)) == pytest.approx(result.se.to_numpy())
    assert "f:y[0.25]" in repr(result)
    assert "6 strata, 18 PSUs, 12 df" in repr(design)
    assert "no interval" in design.subset("(stratum == 1) & (psu == 1)").mean("y").notes[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"w": -1.0}, {}, "cannot be negative"),
        ({"w": np.nan}, {}, "'w' .* is missing in 1 rows"),
        ({"w": np.inf}, {}, "not a finite number"),
        ({"psu": np.nan}, {}, "'psu' .* is missing"),
        ({}, {"strata": "lonely"}, "only one PSU in lonely = 7; lonely = 8"),
        ({}, {"fpc": "N2"}, "must be constant"),
        ({}, {"fpc": 3}, "population of 3 units in stratum = 3, fewer than the 4"),
        ({}, {"weights": "W"}, "Did you mean 'w'"),
        ({}, {"weight": "w"}, "Did you mean 'weights'"),
        ({}, {"lonely_psu": "ajust"}, "Did you mean 'adjust'"),
        ({}, {"probabilities": "w"}, "not both"),
        ({}, {"weights": None, "probabilities": "w"}, "at most 1"),
        ({}, {"weights": ["w", "N1"]}, "same in all of its rows"),
        ({}, {"replicates": "brr"}, "exactly two PSUs"),
        ({}, {"replicates": "jackknife", "fay": 0.5}, "fay="),
        ({}, {"replicates": ["w", "w"], "scale": 1}, "take the place"),
        ({}, {"replicates": ["v", "v"], "strata": None, "psu": None}, "replicate_type="),
        ({}, {"replicates": ["half"] * 2, "strata": None, "psu": None}, "multipliers"),
    ],
)
def test_a_bad_design_raises_a_specific_error(data, change, options, message):
    for name, value in change.items():
        data[name] = data[name].mask(data.index == 5, value)
    with pytest.raises(lw.LikewiseError, match=message):
        lw.Design(data.assign(v=data["w"]), **DESIGN_OPTIONS | options)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda d: d.poststratify("sex", {"f": 5}), "'sex' = m, but no count"),
        (lambda d: d.poststratify("sex", {"f": 5, "m": 5, "x": 1}), "No sampled row"),
        (lambda d: d.rake({"sex": {"f": 5, "m": 5}, "half": {0: 4, 1: 4}}), "disagree"),
        (lambda d: d.rake({"sex": {"f": 2e3, "m": 2e3}, "y": 1e3}), "cannot be met by positive"),
        (lambda d: d.calibrate({"y": 1e6}, bounds=(0.5, 2)), "within the bounds"),
        (lambda d: d.calibrate({"half": {0: 5, 1: 5}, "ill": 0, "N3": "4"}), "finite number"),
        (lambda d: d.calibrate({"g": 5}), "must hold numbers"),
        (lambda d: d.subset(d.data["x"]), "true or false"),
        (lambda d: d.subset("x > 99"), "No row"),
        (lambda d: d.mean("yy"), "Did you mean 'y'"),
        (lambda d: d.proportion("y"), "is a measurement"),
        (lambda d: d.quantile("y", 50), "from 0 to 1"),
        (lambda d: d.quantile("g"), "must hold numbers"),
        (lambda d: d.ratio("y", "0 * x"), "total of zero"),
    ],
)
def test_a_bad_request_raises_a_specific_error(design, ask, message):
    with pytest.raises(lw.LikewiseError, match=message):
        ask(design)
