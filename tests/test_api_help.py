"""`help` shows every option of the public functions, and their examples run."""

import doctest
import inspect
import re
from typing import get_args

import pytest

import likewise as lw
from likewise.api.options import ModelOptions
from likewise.distributions.families.family import FAMILIES
from likewise.distributions.links import LINKS
from likewise.likelihoods.composite.base import VARIABILITY_METHODS
from likewise.likelihoods.gaussian_process.neighbourhood import ORDERINGS
from likewise.likelihoods.survival.frailties import FRAILTIES

DESIGN_METHODS = [
    *("subset", "calibrate", "poststratify", "rake"),
    *("mean", "proportion", "total", "ratio", "quantile"),
]
FUNCTIONS = [
    *(lw.fit, lw.model, lw.load, lw.compare, lw.compare_draws, lw.abc, lw.Design),
    *(getattr(lw.Design, name) for name in DESIGN_METHODS),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_parameter_is_documented(function):
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    expected = [p.name for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    documented = re.findall(r"^(\w+) : ", function.__doc__, re.MULTILINE)
    assert documented == [name for name in expected if name != "self"]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_examples_run(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    design = lw.Design(lw.dataset("nhanes_chol"), strata="stratum", psu="psu", weights="weight")
    examples = doctest.DocTestParser().get_doctest(
        function.__doc__, {"design": design}, function.__name__, None, 0
    )
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("family", FAMILIES),
        ("link", LINKS),
        ("frailty", FRAILTIES),
        ("ordering", ORDERINGS),
        ("variability", ["auto", *VARIABILITY_METHODS]),
    ],
)
def test_literal_choices_are_those_implemented(option, expected):
    assert set(get_args(ModelOptions.__annotations__[option])) == set(expected)


@pytest.mark.parametrize("function", [lw.fit, lw.model])
def test_a_mistyped_option_gets_a_suggestion(function):
    with pytest.raises(lw.ModelError, match="Did you mean 'family'"):
        function("y ~ 1", {"y": [1, 2, 3]}, famly="poisson")
