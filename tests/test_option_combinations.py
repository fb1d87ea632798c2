"""Any combination of family, terms, weights and methods gives a result or a `LikewiseError`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_kinds import table

import likewise as lw

pytestmark = pytest.mark.filterwarnings("error", "ignore:No maximum was found")

RESPONSES = [
    ("gaussian", "y"),
    ("student_t", "y"),
    ("binomial", "hit"),
    ("binomial", "cbind(count, cases)"),
    ("poisson", "count"),
    ("negative_binomial", "count"),
    ("gamma", "time"),
    ("beta", "share"),
    ("ordinal", "grade"),
    ("weibull", "Surv(time, dead)"),
    ("cox", "Surv(time, dead)"),
    ("cox", "Surv(w + t, dead)"),
]
FIXED_TERMS = ["x", "x + f", "x * f", "0 + x", "x + offset(log(w))", "x + I(2 * x)"]
#: Each with the values of `method=` that are worth drawing for it.
LATENT_TERMS = {
    "": ["exact", "empirical"],
    " + (1 | g)": ["exact", "laplace", "quadrature", "monte-carlo"],
    " + (x | g)": ["laplace", "quadrature"],
    " + (1 | stratum / g)": ["laplace", "quadrature"],
    " + (1 | g) + (1 | t)": ["laplace", "monte-carlo"],
    " + ar1(t | g)": ["laplace", "ep"],
    " + field(row, col)": ["exact", "laplace", "vecchia", "pairwise", "ep"],
    " + neighbours(row, col)": ["pseudo-likelihood"],
    " + strata(stratum)": ["exact"],
}
WEIGHTS = [
    {},
    {"frequency_weights": "w"},
    {"precision_weights": "w"},
    {"frequency_weights": "t"},
    {"precision_weights": "t"},
    {"design": {"weights": "w", "psu": "g", "strata": "stratum"}},
    {"design": {"weights": "w", "psu": "g", "replicates": "jackknife"}},
]
#: Each option, with the families that it is meant for.
FAMILY_OPTIONS = [
    ({"reml": True}, {"gaussian"}),
    ({"dispersion": "~ x"}, {"gaussian", "student_t", "negative_binomial", "gamma", "beta"}),
    ({"zero_inflation": "~ 1"}, {"poisson", "negative_binomial"}),
    ({"hurdle": "~ x"}, {"poisson", "negative_binomial"}),
    ({"link": "probit"}, {"binomial", "beta", "ordinal"}),
    ({"link": "log"}, {"gaussian", "binomial"}),
    ({"frailty": "gamma"}, {"cox", "weibull"}),
    ({"ties": "breslow"}, {"cox"}),
]
OPERATIONS = {
    "test": lambda fit: fit.test("x").pvalue,
    "score": lambda fit: fit.test("x", "score").pvalue,
    "rstar": lambda fit: fit.test("x", "rstar", replicates=100).pvalue,
    "kenward-roger": lambda fit: fit.test("x", "kenward-roger").pvalue,
    "satterthwaite": lambda fit: fit.test("x", "satterthwaite").pvalue,
    "bootstrap": lambda fit: fit.test("x", "bootstrap", replicates=2).pvalue,
    "confint": lambda fit: fit.confint("x"),
    "anova": lambda fit: fit.anova("wald"),
    "means": lambda fit: fit.means("x", at={"x": [0, 1]}).contrasts().table,
    "robust": lambda fit: fit.robust().test("x").pvalue,
    "cluster": lambda fit: fit.robust(table().stratum).se,
    "predict": lambda fit: fit.predict(table().head(3), interval="confidence"),
    "residuals": lambda fit: fit.residuals(),
    "simulate": lambda fit: fit.simulate(seed=0),
    "latent": lambda fit: fit.latent(),
}


def draw_specification(rng):
    """Return a formula, the options of `fit` and the names of operations.

    Most draws are meaningful combinations; one in ten takes an option regardless of the family.
    """

    def choose(values):
        return list(values)[rng.integers(len(values))]

    family, response = choose(RESPONSES)
    latent_term = choose(["", "", " + (1 | g)", " + (1 | g)", *LATENT_TERMS])
    options = {"family": family, **choose([{}, {}, *WEIGHTS])}
    suited = [option for option, families in FAMILY_OPTIONS if family in families]
    options |= choose([{}, *suited] if rng.random() < 0.9 else [o for o, _ in FAMILY_OPTIONS])
    options["method"] = choose(["auto", "auto", *LATENT_TERMS[latent_term]])
    operations = rng.choice(list(OPERATIONS), 3, replace=False).tolist()
    return f"{response} ~ {choose(FIXED_TERMS)}{latent_term}", options, operations


def run_specification(formula, options, operations):
    options = dict(options)
    try:
        design = options.pop("design", None)
        fit = lw.fit(formula, lw.Design(table(), **design) if design else table(), **options)
    except lw.LikewiseError as error:
        return [str(error)]
    assert fit.status == "not-converged" or np.isfinite(fit.loglik)
    messages = []
    for name in operations:
        try:
            assert OPERATIONS[name](fit) is not None
        except lw.LikewiseError as error:
            messages.append(str(error))
    return messages


@settings(max_examples=60)
@given(st.integers(0, 10**6).map(lambda seed: draw_specification(np.random.default_rng(seed))))
def test_any_combination_gives_a_result_or_a_likewise_error(specification):
    for message in run_specification(*specification):
        assert message.endswith((".", "?"))
