"""Every kind of model under a design, and everything that a fit offers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from typer.testing import CliRunner

import likewise as lw
from likewise.cli.app import app

DESIGN_OPTIONS = {"strata": "stratum", "psu": "psu", "weights": "w"}
START = {"a": 0.0, "b": 0.0}


def logistic(x, ill=None):
    a, b = numpyro.param("a", 0.0), numpyro.param("b", 0.0)
    numpyro.sample("ill", dist.Bernoulli(logits=a + b * x), obs=ill)


def loglik(params, data):
    eta = params["a"] + params["b"] * data["x"]
    return data["ill"] * eta - jnp.logaddexp(0, eta)


def equations(params, data):
    residual = data["ill"] - jax.nn.sigmoid(params["a"] + params["b"] * data["x"])
    return jnp.column_stack([residual, residual * data["x"]])


def assert_same_fit(fit, other, rel=1e-5):
    assert fit.params.tolist() == pytest.approx(other.params.tolist(), rel=rel)
    assert fit.se.tolist() == pytest.approx(other.se.tolist(), rel=rel)


@pytest.mark.parametrize("function", [logistic, loglik, equations])
def test_functions_agree_with_the_formula(data, function, tmp_path):
    data.loc[3, "x"] = np.nan
    design = (
        lw.Design(data, **DESIGN_OPTIONS).poststratify("sex", {"f": 2e3, "m": 2e3}).subset("y > 12")
    )
    formula = lw.fit("ill ~ x", design, family="binomial")
    fit = lw.fit(function, design, start=START)
    assert_same_fit(fit, formula)
    fit.save(tmp_path / "fit")
    for candidate in (fit, lw.load(tmp_path / "fit", function)):
        method = "wald" if function is equations else "lr"
        assert candidate.test("b", method).pvalue == pytest.approx(
            formula.test("x", method).pvalue, rel=1e-4
        )


def test_a_function_is_refitted_in_each_replicate(data):
    design = lw.Design(data, **DESIGN_OPTIONS, replicates="jackknife")
    assert_same_fit(lw.fit(logistic, design), lw.fit("ill ~ x", design, family="binomial"))


def test_a_latent_in_each_row_is_integrated_out(design):
    def noisy(x, y=None):
        a, b = numpyro.param("a", 10.0), numpyro.param("b", 0.0)
        sd = numpyro.param("sd", 1.0, constraint=dist.constraints.positive)
        u = numpyro.sample("u", dist.Normal(0, 1).expand(x.shape))
        numpyro.sample("y", dist.Normal(a + b * x + sd * u, 1.0), obs=y)

    fit, formula = lw.fit(noisy, design), lw.fit("y ~ x", design)
    assert fit.se.tolist()[:2] == pytest.approx(formula.se.tolist()[:2], rel=1e-3)
    assert fit.params["sd"] ** 2 + 1 == pytest.approx(formula.params["sigma"] ** 2, rel=1e-3)
    assert fit.loglik == pytest.approx(formula.loglik, abs=1e-3)


def test_the_scale_of_the_weights_does_not_matter(data, design):
    options = {"family": "negative_binomial"}
    fit = lw.fit("time ~ x", design, **options)
    other = lw.fit(
        "time ~ x", lw.Design(data, **DESIGN_OPTIONS | {"weights": data["w"] * 1e6}), **options
    )
    assert_same_fit(fit, other)
    assert fit.confint("x").iloc[0, :2].tolist() == pytest.approx(
        other.confint("x").iloc[0, :2].tolist()
    )


def test_a_replicate_with_no_estimate_is_noted(data):
    data["rare"] = (data["ill"] == 0) & (data.index % 5 == 0) | (data.index == data["ill"].idxmax())
    replicated = lw.Design(data, **DESIGN_OPTIONS, replicates="jackknife")
    fit = lw.fit("ill ~ rare", replicated, family="binomial")
    assert "1 of the replicates" in fit.notes[-1]
    assert fit.se["rare"] < 2


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("ill ~ x + g", {"family": "binomial"}),
        ("y ~ x + g", {"method": "empirical", "known_means": {"count": 2.0}}),
        ("y ~ x + g + (1 | stratum:psu)", {}),
        ("Surv(time, status) ~ x + g", {"family": "cox"}),
    ],
)
@pytest.mark.parametrize("replicates", [None, "jackknife"])
def test_a_fit_does_everything_or_refuses(data, formula, options, replicates, tmp_path):
    design = lw.Design(data, **DESIGN_OPTIONS, replicates=replicates).subset("x > -1.5")
    fit = lw.fit(formula, design, **options)
    assert fit.status == "ok"
    assert "18 PSUs" in fit.summary("wald").to_text()
    fit.save(tmp_path / "fit")
    loaded = lw.load(tmp_path / "fit")
    assert loaded.anova()["pvalue"].tolist() == pytest.approx(
        fit.anova()["pvalue"].tolist(), rel=1e-4
    )
    assert loaded.predict(data[:3]).tolist() == pytest.approx(fit.predict(data[:3]).tolist())
    wald = fit.test({"x": fit.params["x"] + fit.se["x"] / 20}, "wald")
    # The score test has no estimate to refit in each replicate, so it differs from these.
    for method in ("lr",) if replicates else ("lr", "score"):
        nearby_test = fit.test({"x": fit.params["x"] + fit.se["x"] / 20}, method)
        assert nearby_test.statistic == pytest.approx(wald.statistic, rel=0.25)
    for method in ("bootstrap", "rstar", "bartlett", "kenward-roger"):
        with pytest.raises(lw.NotApplicableError):
            fit.test("x", method)
    with pytest.raises(lw.NotApplicableError):
        fit.robust()


def test_fits_are_compared_on_common_rows(data):
    data.loc[:9, "x"] = np.nan
    design = lw.Design(data, **DESIGN_OPTIONS)
    fits = {"x": lw.fit("y ~ x + g", design), "g": lw.fit("y ~ g", design)}
    with pytest.raises(lw.DataError, match="different rows"):
        lw.compare(fits)
    tests = lw.compare(fits, common_rows=True).tests
    assert tests.loc["x", "pvalue"] == pytest.approx(fits["x"].test("x").pvalue)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("y ~ x", {"frequency_weights": "w"}, "design holds the weights"),
        ("y ~ x", {"known_means": {"x": 0}}, "method='empirical'"),
        ("y ~ x", {"residual_df": 0}, "positive"),
        ("y ~ x + (1 | psu)", {"reml": True}, "reml"),
        ("y ~ x + (1 | psu)", {"method": "laplace"}, "pairwise"),
        ("y ~ field(x, time)", {}, "does not apply to fields"),
        ("N1 * 0 ~ 1", {}, "constant"),
        (lambda params, data: loglik(params, data).sum(), {"start": START}, "each row"),
    ],
)
def test_refusals(design, spec, options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.fit(spec, design, **options)


def test_the_command_line(data, design, tmp_path):
    data.to_csv(file := tmp_path / "data.csv", index=False)
    (totals := tmp_path / "totals.csv").write_text(
        "variable,level,total\nsex,f,2e3\nsex,m,2e3\nx,,0"
    )

    def run(command, *arguments):
        flags = ["--strata", "stratum", "--psu", "psu", "--weights", "w", "--json"]
        result = CliRunner().invoke(app, [command, str(file), *arguments, *flags])
        assert result.exit_code == 0, result.exception
        return json.loads(result.stdout)

    raked = design.rake({"sex": {"f": 2e3, "m": 2e3}, "x": 0}).subset("g != 'a'")
    flags = ["--totals", str(totals), "--calibration", "raking", "--domain", "g != 'a'"]
    assert run("fit", "y ~ x", *flags)["se"] == pytest.approx(lw.fit("y ~ x", raked).se.to_dict())
    pseudo = lw.fit("y ~ 1", design, method="empirical", known_means={"x": 0})
    result = run("fit", "y ~ 1", "--method", "empirical", "--known-means", "x=0")
    assert result["params"] == pytest.approx(pseudo.params.to_dict())
    assert run("compare", "y ~ x", "y ~ 1")["best"] == "y ~ x"
