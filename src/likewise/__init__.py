"""Likelihood inference where the likelihood is hard."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from likewise.errors import DataError, LikewiseError, ModelError, NotApplicableError, TooLargeError

if TYPE_CHECKING:
    from likewise import models
    from likewise.api.comparing import compare, compare_draws
    from likewise.api.fitting import fit, model
    from likewise.api.loading import load
    from likewise.api.simulating import abc
    from likewise.api.surveys import Design
    from likewise.data.embedded import dataset
    from likewise.inference.fit import Fit
    from likewise.models.applications.curves.classifier import CurveClassifier

__version__ = "0.1.0"
__all__ = [
    "CurveClassifier",
    "DataError",
    "Design",
    "Fit",
    "LikewiseError",
    "ModelError",
    "NotApplicableError",
    "TooLargeError",
    "abc",
    "compare",
    "compare_draws",
    "dataset",
    "fit",
    "load",
    "model",
    "models",
]

# Each name is imported on first use, so that a small fit loads neither JAX nor scikit-learn.
_HOMES = {
    "CurveClassifier": "models.applications.curves.classifier",
    "Design": "api.surveys",
    "Fit": "inference.fit",
    "abc": "api.simulating",
    "compare": "api.comparing",
    "compare_draws": "api.comparing",
    "dataset": "data.embedded",
    "fit": "api.fitting",
    "load": "api.loading",
    "model": "api.fitting",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("likewise.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'likewise' has no attribute {name!r}")
    return getattr(import_module(f"likewise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
