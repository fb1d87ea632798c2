"""Edge cases in data and models, and invariances."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import linprog, minimize_scalar

import likewise as lw
from likewise.likelihoods.independent.separation import solve_sign_constraints

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_same_fit(first, second):
    assert first.nobs == second.nobs
    assert_allclose(first.loglik, second.loglik, rtol=1e-11)
    assert_allclose((first.params - second.params.to_numpy()) / first.se, 0, atol=1e-5)
    assert_allclose(first.se, second.se, rtol=1e-5)


@settings(max_examples=4)
@given(seed=st.integers(0, 99), power=st.integers(-9, 9), shift=st.sampled_from([0, 2000]))
def test_fit_is_invariant_to_order_units_and_coding(rows, family, seed, power, shift):
    response, options = family
    labels = dict(zip("abc", np.random.default_rng(seed).permutation([7, 30, 4]), strict=True))
    changed = rows.sample(frac=1, random_state=seed)
    changed = changed.assign(x=(changed.x + shift) * 10.0**power, g=changed.g.map(labels))
    first = lw.fit(f"{response} ~ x + I(x**2) + g", rows, **options)
    second = lw.fit(f"{response} ~ x + I(x**2) + C(g, Sum)", changed, **options)
    assert first.status == second.status == "ok"
    assert_allclose(second.loglik, first.loglik, atol=1e-6)
    for method in ("wald", "lr"):
        statistics = [fit.test("I(x ** 2)", method).statistic for fit in (first, second)]
        assert_allclose(*statistics, rtol=1e-4, atol=1e-6)
    assert_allclose(second.predict().sort_index(), first.predict(), rtol=1e-5)


@pytest.mark.parametrize("factor", [1e-9, 1e12])
@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("gaussian", None),
        ("gaussian", "log"),
        ("student_t", None),
        ("gamma", "inverse"),
        ("weibull", None),
    ],
)
def test_fit_is_invariant_to_response_units(rows, name, link, factor):
    first, second = (lw.fit(f"size * {k} ~ x", rows, family=name, link=link) for k in (1, factor))
    assert first.status == second.status
    assert_allclose(second.loglik + len(rows) * np.log(factor), first.loglik, atol=1e-7)
    assert_allclose(second.test("x").statistic, first.test("x").statistic, rtol=1e-7)
    assert_allclose(second.predict() / factor, first.predict(), rtol=1e-6)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
def test_huge_counts(rows, name):
    rng = np.random.default_rng(0)
    noise = rng.gamma(50, 1 / 50, len(rows)) if name != "poisson" else 1
    fit = lw.fit("y ~ x", rows.assign(y=rng.poisson(1e9 * np.exp(rows.x) * noise)), family=name)
    assert fit.status == "ok"
    interval = fit.confint("x").iloc[0]
    assert_allclose(interval.upper - interval.lower, 3.92 * fit.se["x"], rtol=0.02)


def test_frequency_weights_are_repeated_rows(rows, family):
    response, options = family
    formula, counts = f"{response} ~ bs(x, df=4) + g", rows.times.to_numpy() - (rows.index < 30)
    weighted = lw.fit(formula, rows, frequency_weights=counts, **options)
    repeated = lw.fit(formula, rows.iloc[np.repeat(rows.index, counts)], **options)
    assert_same_fit(weighted, repeated)
    assert_allclose(weighted.robust().se, repeated.robust().se, rtol=1e-4)
    assert_allclose(weighted.simulate(2, seed=0), repeated.simulate(2, seed=0), rtol=1e-4)


def test_one_mask_over_every_column_whatever_the_index(rows):
    incomplete = rows.assign(times=rows.times.astype("Int64"), unused=np.nan)
    incomplete.loc[rows.g == "c", "size"] = np.nan
    incomplete.loc[[0, 1], "h"], incomplete.loc[2, "times"] = None, pd.NA
    incomplete["g"] = pd.Categorical(incomplete.g, ["never", "a", "b", "c"])
    options = {"dispersion": "~ h", "frequency_weights": "times"}
    fit = lw.fit("size ~ x + g", incomplete.set_axis(rows.index[::-1] // 2), **options)
    clean = rows[(rows.g != "c") & (rows.index > 2)]
    assert_same_fit(fit, lw.fit("size ~ x + g", clean, **options))
    assert f"Dropped {len(rows) - len(clean)} of 150 rows" in fit.notes[0]


@pytest.mark.parametrize("convert", [dict, pl.DataFrame, pl.LazyFrame, pa.table])
def test_supported_table_types(rows, convert):
    columns = {name: [*rows[name].tolist()[1:], None] for name in ("hit", "x", "g")}
    columns["hit"] = [None if v is None else v == 1 for v in columns["hit"]]
    fit = lw.fit("hit ~ x + g", convert(columns), family="binomial")
    assert_same_fit(fit, lw.fit("hit ~ x + g", rows[1:], family="binomial"))


def test_changing_the_data_later_does_not_change_a_fit(rows):
    data = {"size": rows["size"].to_numpy().copy(), "x": rows.x.to_numpy().copy()}
    fit = lw.fit("size ~ x", data)
    before = fit.predict(), fit.test("x").statistic
    data["size"][:], data["x"][:] = 0, 0
    assert_allclose(fit.predict(), before[0])
    assert fit.test("x").statistic == before[1]


@pytest.mark.parametrize("levels", [("no", "yes"), (False, True), ("Control", "Case"), ("N", "Y")])
def test_binary_labels_and_awkward_names(rows, levels):
    data = {
        "got better": np.array(levels)[rows.hit],
        "dosé.mg": rows.x,
        "site (A-C)": rows.g,
    }
    fit = lw.fit("got better ~ dosé.mg + `site (A-C)`", data, family="binomial")
    assert_same_fit(fit, lw.fit("hit ~ x + g", rows, family="binomial"))
    assert f"got better = {levels[1]}" in str(fit.summary("wald"))
    assert set(fit.simulate(seed=0).iloc[:, 0]) == set(levels)


@pytest.mark.parametrize(
    ("formula", "options", "column", "value", "sign"),
    [
        ("hit", {"family": "binomial"}, "hit", 1, 1),
        ("hit", {"family": "binomial", "link": "cloglog"}, "hit", 0, -1),
        ("hit", {"family": "binomial", "link": "probit"}, "hit", 1, 1),
        ("count", {"family": "poisson"}, "count", 0, -1),
        ("count", {"family": "negative_binomial"}, "count", 0, -1),
        ("sparse", {"family": "poisson", "hurdle": "~ 1"}, "sparse", 1, -1),
        ("grade", {"family": "ordinal"}, "grade", 3, 1),
        ("Surv(time, event)", {"family": "weibull"}, "event", 0, -1),
    ],
)
def test_separation_in_one_level(rows, formula, options, column, value, sign):
    data = rows.assign(**{column: rows[column].mask(rows.g == "c", value)})
    fit = lw.fit(f"{formula} ~ x + g", data, **options)
    assert fit.status == "separation"
    assert "Separation in g" in fit.notes[0]
    assert fit.likelihood.find_separation_direction(fit.x) is not None
    assert fit.params["g[T.c]"] == sign * np.inf
    assert np.isfinite(fit.se.drop("g[T.c]")).all()
    limits = fit.confint("g[T.c]").iloc[0][["lower_end", "upper_end"]]
    assert list(limits)[::sign] == ["found", "unbounded"]
    if "hurdle" not in options:
        rest = lw.fit(f"{formula} ~ x + g", data[data.g != "c"], **options)
        assert_allclose(fit.params[rest.params.index], rest.params, atol=1e-5)
    predicted = fit.predict(interval="confidence", scale="link")
    assert (predicted.se.isna() == (data.g == "c")).all()


def test_complete_and_near_separation():
    x = np.linspace(-1, 1, 20_000)
    y = x > 0.3
    assert lw.fit("y ~ x", {"x": x, "y": y}, family="binomial").params["x"] == np.inf
    y[[12_990, 13_010]] = True, False
    assert lw.fit("y ~ x", {"x": x, "y": y}, family="binomial").status == "ok"


@settings(max_examples=60)
@given(st.integers(0, 10_000))
def test_separation_agrees_with_a_linear_programme(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(4, 16), rng.integers(1, 5)
    is_increasing, level = (
        rng.integers(-1, 3, (n, p)) * 1.0,
        rng.integers(-1, 2, (seed % 2, p)) * 1.0,
    )
    # Maximise the number of rows with a margin of 1.
    bounds = [(None, None)] * p + [(0, 1)] * n
    constraints = np.hstack([level, np.zeros((len(level), n))])
    costs = np.append(np.zeros(p), -np.ones(n))
    best = linprog(
        costs,
        np.hstack([-is_increasing, np.eye(n)]),
        np.zeros(n),
        constraints,
        constraints[:, -1],
        bounds,
    )
    assert (
        (is_increasing @ solve_sign_constraints(is_increasing, level) > 1e-9) == (best.x[p:] > 0.5)
    ).all()


def test_aliased_columns_and_an_empty_cell(rows):
    fit = lw.fit("size ~ x + shifted", rows.assign(shifted=rows.x + 1e4))
    assert (fit.status, fit.df) == ("not-identified", 3)
    assert "shifted" in fit.notes[0]
    assert_allclose(fit.params.dropna(), lw.fit("size ~ x", rows).params)

    for g, h in ["au", "cv"]:
        data = rows[(rows.g != g) | (rows.h != h)]
        fit = lw.fit("count ~ g * h", data, family="poisson")
        assert fit.df == 5
        assert fit.test("g:h").df == 1
        expected = (
            data.groupby(["g", "h"])["count"]
            .mean()
            .reindex(pd.MultiIndex.from_frame(rows[["g", "h"]]))
        )
        assert_allclose(fit.predict(rows), expected, rtol=1e-6)
        assert fit.means("g").table.estimate.isna().to_dict() == {k: k == g for k in "abc"}


def test_limits_of_a_family_are_boundaries():
    rng = np.random.default_rng(0)
    data = {"count": rng.binomial(6, 0.4, 200), "flat": rng.random(200)}
    for response, options, name, simpler in [
        ("count", {"family": "negative_binomial"}, "theta", "poisson"),
        ("count", {"family": "poisson", "zero_inflation": "~ 1"}, "zi:Intercept", "poisson"),
        ("flat", {"family": "student_t"}, "df", "gaussian"),
    ]:
        fit, limit = (lw.fit(f"{response} ~ 1", data, **o) for o in (options, {"family": simpler}))
        assert fit.status == "boundary"
        assert np.isinf(fit.params[name])
        assert_allclose([fit.loglik, fit.se.iloc[0]], [limit.loglik, limit.se.iloc[0]])
        assert fit.model.find_nesting_constraints(limit.model) == {name: fit.params[name]}


@pytest.mark.parametrize(
    ("name", "link", "y", "edge"),
    [
        ("binomial", "log", [0, 1, 0, 0, 1, 1, 1, 1, 1, 1], 9),
        ("poisson", "identity", [0, 0, 0, 1, 3, 2, 6, 5, 9, 8], 0),
    ],
)
def test_maximum_with_a_mean_on_its_boundary(name, link, y, edge):
    x = np.arange(10.0)
    fit = lw.fit("y ~ x", {"x": x, "y": y}, family=name, link=link)

    def deviance(slope):
        eta = slope * (x - edge)
        distribution = stats.poisson(eta) if name == "poisson" else stats.bernoulli(np.exp(eta))
        return -distribution.logpmf(y).sum()

    best = minimize_scalar(deviance, bounds=(1e-3, 5), options={"xatol": 1e-10})
    assert_allclose([fit.params["x"], fit.loglik], [best.x, -best.fun], atol=1e-5)
    assert_allclose(deviance(fit.confint("x").upper.iloc[0]) - best.fun, 1.92073, atol=1e-4)
    assert fit.status == "boundary"
    assert "edge of its range" in fit.notes[0]


def test_student_t_resists_outliers_of_high_leverage():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=40), [12, 12.2, 12.4, 11.8])
    y = np.where(x < 10, x, -x) + 0.2 * rng.normal(size=44)
    fit = lw.fit("y ~ x", {"x": x, "y": y}, family="student_t", fixed={"df": 3})
    assert_allclose(fit.params["x"], 1, atol=0.1)


def test_one_observation_suffices_with_known_dispersion():
    fit = lw.fit("y ~ 1", {"y": [3.0]}, family="gamma", link="identity", fixed={"shape": 1})
    assert_allclose([fit.params["Intercept"], fit.se["Intercept"]], 3, rtol=1e-5)


def test_a_model_with_no_coefficients(rows):
    fit = lw.fit("size ~ 0 + offset(x)", rows)
    assert_allclose(fit.params["sigma"] ** 2, np.mean((rows["size"] - rows.x) ** 2))
    assert lw.fit("grade ~ 1", rows, family="ordinal").df == 3
    assert_allclose(
        lw.fit("count ~ 0 + offset(x)", rows, family="poisson").predict(), np.exp(rows.x)
    )


def test_nesting_is_by_span_and_not_by_name(rows):
    def nests(large, small):
        return (
            lw.model(f"size ~ {large}", rows).find_nesting_constraints(
                lw.model(f"size ~ {small}", rows)
            )
            == {}
        )

    assert nests("poly(x, 2) + g", "I(3 * x - 1) + I(g == 'b')")
    assert nests("x", "offset(2 * x)")
    assert nests("x + g", "x")
    assert not nests("x", "x + g")
    assert not nests("x", "x + offset(times)")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("share ~ x", {"family": "binomial"}, "'share'.*family='beta'"),
        ("size ~ x", {"family": "poisson"}, "'size'.*whole numbers.*'gamma'"),
        ("count - 3 ~ x", {"family": "negative_binomial"}, "'count - 3' holds -"),
        ("count ~ x", {"family": "gamma"}, "hurdle"),
        ("g ~ x", {"family": "binomial"}, "two levels.*ordinal"),
        ("g ~ x", {"family": "ordinal"}, "order of the levels"),
        ("g ~ x", {}, "must hold numbers"),
        ("Surv(time, event) ~ x", {}, "weibull"),
        ("Surv(time, h) ~ x", {"family": "weibull"}, "Which value of 'h' is the event"),
        ("Surv(time, time, event) ~ x", {"family": "weibull"}, "before 'time'"),
        ("2 * x + 1 ~ x", {}, "fitted exactly"),
        ("sise ~ x", {}, "Did you mean 'size'"),
        ("size ~ x", {"famly": "gamma"}, "Did you mean 'family'"),
        ("size ~ x", {"family": "gama"}, "Did you mean 'gamma'"),
        ("size ~ x", {"link": "logit"}, "gaussian link"),
        ("size ~ x", {"frequency_weights": "x"}, "negative"),
        ("count ~ x", {"family": "poisson", "precision_weights": "times"}, "do not apply"),
        ("count ~ x", {"family": "poisson", "dispersion": "~ x"}, "negative_binomial"),
        ("hit ~ x", {"family": "binomial", "zero_inflation": "~ 1"}, "binary"),
        ("size ~ x", {"dispersion": "~ (1 | g)"}, "fixed terms"),
        ("size ~ stray", {}, "'stray' holds numbers.*'about 3'"),
        ("size ~ units", {}, "written as text"),
        ("size ~ dates", {}, "dates written as text"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(rows, formula, options, message):
    data = rows.assign(
        stray=rows.times.astype(str).mask(rows.index == 5, "about 3"),
        units=rows.x.map("{:.2f} kg".format),
        dates=pd.date_range("2020-01-01", periods=len(rows)).strftime("%d/%m/%Y"),
    )
    with pytest.raises(lw.LikewiseError, match=message):
        lw.fit(formula, data, **options)


@pytest.mark.parametrize("typed", ["north", "North.", "North ", "\uff2eorth"])
def test_similar_level_labels_are_reported(typed):
    data = {"site": ["North", "South", typed] * 3, "y": np.arange(9.0) ** 2}
    assert f"'North' and {typed!r}" in " ".join(lw.fit("y ~ site", data).notes)
