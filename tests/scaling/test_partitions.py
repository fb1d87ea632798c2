"""A fit to partitions is the fit to the same table in memory."""

import numpy as np
import pandas as pd
import pytest

import likewise as lw
from likewise.data.partitions import sources
from likewise.models.wrappers.partitioned import build, chunk_models

dd = pytest.importorskip("dask.dataframe")


@pytest.fixture(autouse=True)
def _small_tables_stay_partitioned(monkeypatch):
    monkeypatch.setattr(sources, "MAX_COLLECTED_ROWS", 0)
    monkeypatch.setattr(build, "PILOT_ROWS", 300)
    monkeypatch.setattr(chunk_models, "_MAX_ROWS", 700)


def make_table(n=2400):
    """Sorted so that each partition lacks levels, and with groups and PSUs in every partition."""
    rng = np.random.default_rng(1)
    x, z, g = rng.normal(size=n), rng.gamma(2, size=n), rng.integers(150, size=n)
    f, h = np.sort(rng.choice(list("abcd"), n)), rng.integers(3, size=n)
    effects = rng.normal(size=(5, 150))
    eta = 0.5 * x + 0.3 * (f == "c") + 0.7 * effects[3, g]
    mean, trials = np.exp(eta), rng.integers(1, 6, n)
    trials[:800] = 1
    wins = rng.binomial(trials, mean / (1 + mean))
    return pd.DataFrame({"x": x, "z": z, "f": f, "g": g, "h": h}).assign(
        y=eta + 0.4 * effects[4, g] * x + 0.5 * effects[h, g] + rng.standard_t(6, n),
        ill=np.where(rng.logistic(size=n) < eta, "yes", "no"),
        count=rng.poisson(mean * rng.gamma(2, 0.5, n)) * (rng.random(n) < 0.8),
        size=rng.gamma(3, mean),
        share=rng.beta(4 * mean, 4),
        grade=np.digitize(eta + rng.logistic(size=n), [-1, 0, 1]) + (np.arange(n) > n - 4) * 9,
        status=np.where(np.arange(n) < 800, 2, rng.integers(1, 3, n)),
        wins=wins,
        losses=trials - wins,
        trials=trials,
        w=rng.uniform(1, 4, n) * (rng.random(n) < 0.97),
        stratum=g % 7,
        psus=200 + 10 * (g % 7),
        people=5000 + 100 * (g % 7),
        gaps=np.where((np.arange(n) < 700) | (rng.random(n) < 0.1), np.nan, z),
    )


TABLE = make_table()
FRAME = dd.from_pandas(TABLE, npartitions=4)
NEW = TABLE.iloc[::211].assign(g=lambda t: t["g"].mask(t["x"] > 0.5, 999), w=2.0)


def assert_same(actual, expected, tolerance=2e-3):
    assert actual.model.is_partitioned
    assert (actual.status, actual.method, actual.nobs) == (
        expected.status,
        expected.method,
        expected.nobs,
    )
    assert list(actual.params.index) == list(expected.params.index)
    assert actual.loglik == pytest.approx(expected.loglik, abs=tolerance)
    regular = np.isfinite(expected.se)
    assert (np.abs(actual.params - expected.params) <= tolerance * expected.se)[regular].all()
    np.testing.assert_array_equal(actual.params[~regular], expected.params[~regular])
    np.testing.assert_allclose(actual.se, expected.se, tolerance)
    assert actual.model.notes == expected.model.notes


def fit_partitioned_and_in_memory(formula, table=TABLE, **options):
    frame = FRAME if table is TABLE else dd.from_pandas(table, npartitions=4)
    return lw.fit(formula, frame, **options), lw.fit(formula, table, **options)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * f + gaps", {"precision_weights": "w"}),
        ("y ~ x", {"dispersion": "~ f", "precision_weights": "w"}),
        ("y ~ x + C(h, Sum)", {"family": "student_t"}),
        ("ill ~ bs(x, df=4) + f", {"family": "binomial", "frequency_weights": "trials"}),
        ("cbind(wins, losses) ~ x", {"family": "binomial", "link": "probit"}),
        ("count ~ x + offset(log(z))", {"family": "poisson", "hurdle": "~ f"}),
        ("count ~ f", {"family": "poisson", "link": "sqrt"}),
        ("count ~ x", {"family": "negative_binomial", "zero_inflation": "~ 1"}),
        ("size ~ x", {"family": "gamma", "precision_weights": "trials"}),
        ("share ~ x + f", {"family": "beta"}),
        ("grade ~ x + f", {"family": "ordinal"}),
        ("Surv(size, status) ~ x", {"family": "weibull"}),
        ("scale(y) ~ poly(scale(x), 3) + I(z > median(z)) + I((z - mean(z)) / sd(z))", {}),
        ("y ~ ns(x, 3) + cr(floor(10 * z), df=3) + cc(g, df=3)", {}),
    ],
)
def test_regressions(formula, options):
    actual, expected = fit_partitioned_and_in_memory(formula, **options)
    assert_same(actual, expected, 1e-4)
    assert actual.model.summary_metadata == expected.model.summary_metadata
    np.testing.assert_allclose(actual.predict(NEW), expected.predict(NEW), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + f + (x | g)", {}),
        ("y ~ x + f + (x || g)", {"reml": True}),
        ("y ~ x + (1 | g/h)", {}),
        ("y ~ x + (1 | h)", {"reml": True}),
        ("ill ~ x + (1 | g)", {"family": "binomial"}),
        ("count ~ x + (1 | g)", {"family": "poisson", "method": "laplace"}),
    ],
)
def test_groups_that_span_partitions(formula, options):
    actual, expected = fit_partitioned_and_in_memory(formula, **options)
    assert_same(actual, expected)
    assert actual.model.summary_metadata == expected.model.summary_metadata
    assert actual.loglik_se == pytest.approx(expected.loglik_se, rel=0.05, abs=1e-3)
    predictions = [fit.predict(NEW, interval="confidence") for fit in (actual, expected)]
    np.testing.assert_allclose(*predictions, 2e-3, 1e-3)
    effects = [
        f.latent().set_index(["group", "effect", "level"]).sort_index() for f in (actual, expected)
    ]
    pd.testing.assert_frame_equal(*effects, atol=1e-3)


@pytest.mark.parametrize(
    "design",
    [
        {"strata": "stratum", "psu": "g", "weights": "w", "fpc": "psus"},
        {"strata": "stratum", "weights": "w", "fpc": "people"},
        {"strata": "stratum", "psu": "g", "fpc": ["psus", "people"]},
        {"weights": "w"},
    ],
)
def test_strata_and_psus_that_span_partitions(design):
    designs = [lw.Design(data, **design).subset("gaps > 0.5") for data in (FRAME, TABLE)]
    actual, expected = (lw.fit("ill ~ scale(x) + f", d, family="binomial") for d in designs)
    assert_same(actual, expected, 1e-4)
    assert actual.model.summary_metadata["Design"] == expected.model.summary_metadata["Design"]
    assert actual.test("f").pvalue == pytest.approx(expected.test("f").pvalue, 1e-4)
    np.testing.assert_allclose(*(d.mean("y", by="h").se for d in designs))


def test_inference_is_that_of_any_fit():
    actual, expected = fit_partitioned_and_in_memory("ill ~ x + f", family="binomial")
    for ask in (
        lambda fit: fit.confint("x", n_jobs=2 if fit is actual else 1)[["lower", "upper"]],
        lambda fit: fit.anova("score")["statistic"],
        lambda fit: fit.profile("x", values=[0.3, 0.5]).table,
        lambda fit: fit.robust().se,
        lambda fit: fit.means("f").table,
    ):
        np.testing.assert_allclose(ask(actual), ask(expected), 1e-4, 1e-5)
    pairs = zip(
        (actual, expected), fit_partitioned_and_in_memory("ill ~ x", family="binomial"), strict=True
    )
    pd.testing.assert_frame_equal(*(lw.compare({"a": a, "b": b}).tests for a, b in pairs))
    with pytest.raises(lw.DataError, match="different rows"):
        lw.compare({"a": actual, "b": lw.fit("ill ~ gaps", FRAME, family="binomial")})


def test_what_needs_every_row_is_refused(tmp_path):
    fit = lw.fit("y ~ x", FRAME)
    for ask in (
        fit.predict,
        fit.residuals,
        fit.simulate,
        fit.check,
        fit.bootstrap,
        lambda: fit.robust("g"),
        lambda: fit.test("x", "rstar"),
    ):
        with pytest.raises(lw.NotApplicableError, match="partitioned"):
            ask()
    fit.report(tmp_path / "fit.html")


def test_rare_rows_decide_separation_and_aliasing():
    rare = (np.arange(len(TABLE)) % 20 == 0) * 1.0
    table = TABLE.assign(rare=rare, sick=np.maximum(TABLE["ill"] == "yes", rare), twin=TABLE["x"])
    actual, expected = fit_partitioned_and_in_memory(
        "sick ~ x + rare + twin", table, family="binomial"
    )
    assert expected.status == "separation"
    assert_same(actual, expected)
    table.loc[1500, "sick"], table.loc[1701, "twin"] = 0, 0.0
    actual, expected = fit_partitioned_and_in_memory("sick ~ x + rare", table, family="binomial")
    assert expected.status == "ok"
    assert_same(actual, expected)
    actual, expected = fit_partitioned_and_in_memory("y ~ x + twin", table)
    assert expected.status == "ok"
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("formula", "options", "design"),
    [
        ("y ~ bs(x, df=4) + poly(z, 2) + f", {}, None),
        ("y ~ x + (1 | g)", {"reml": True}, None),
        ("ill ~ x + (1 | g)", {"family": "binomial"}, None),
        ("y ~ x", {}, {"psu": "g", "weights": "w"}),
    ],
)
def test_a_saved_fit_needs_no_data(tmp_path, formula, options, design):
    fit = lw.fit(formula, lw.Design(FRAME, **design) if design else FRAME, **options)
    fit.save(tmp_path / "a.fit")
    loaded = lw.load(tmp_path / "a.fit")
    assert str(loaded) == str(fit)
    predict_options = {"interval": "confidence"} | (
        {"effects": "average"} if "|" in formula else {}
    )
    pd.testing.assert_frame_equal(
        loaded.predict(NEW, **predict_options), fit.predict(NEW, **predict_options)
    )
    with pytest.raises(lw.NotApplicableError, match="saved fit"):
        loaded.confint("Intercept")


def test_a_directory_whose_files_differ_in_their_categories(tmp_path):
    for k, rows in enumerate(np.array_split(np.arange(len(TABLE))[::-1], 3)):
        part = TABLE.iloc[rows][["y", "x", "f", "g"]].astype({"f": "category"})
        part.to_parquet(tmp_path / f"{k}.parquet")
    full_table = pd.read_parquet(tmp_path)
    assert_same(lw.fit("y ~ . - g + (1 | g)", tmp_path), lw.fit("y ~ . - g + (1 | g)", full_table))


def test_other_models_collect_only_what_fits(monkeypatch):
    actual, expected = fit_partitioned_and_in_memory("y ~ x + (1 | g) + (1 | h)")
    assert actual.loglik == expected.loglik
    monkeypatch.setattr(sources, "MAX_COLLECTED_BYTES", 1000)
    with pytest.raises(lw.TooLargeError, match="nested groups"):
        lw.fit("y ~ x + (1 | g) + (1 | h)", FRAME)
    with pytest.raises(lw.TooLargeError, match="collect it yourself"):
        lw.Design(FRAME, psu="g", replicates="jackknife")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ nothing", {}, "Unknown column"),
        ("y ~ x", {"famly": "gamma"}, "Did you mean 'family'"),
        ("y ~ x", {"family": "gamma"}, "positive values"),
        ("y ~ x", {"frequency_weights": "x"}, "cannot be negative"),
        ("y ~ log(x)", {}, "not a finite number"),
        ("y ~ bs(x, fd=3)", {}, "option of bs"),
        ("y ~ scale()", {}, "scale needs a column"),
    ],
)
def test_invalid_input_raises_a_specific_error(formula, options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.fit(formula, FRAME, **options)


def test_directories_without_a_table(tmp_path):
    with pytest.raises(lw.DataError, match="Parquet files"):
        lw.fit("y ~ x", tmp_path)
    (tmp_path / "a.parquet").write_text("not a table")
    with pytest.raises(lw.DataError, match="Cannot read"):
        lw.fit("y ~ x", tmp_path)
