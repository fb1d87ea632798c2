"""Keyword validation for public functions that have an explicit signature."""

from annotationlib import Format
from collections.abc import Callable
from functools import wraps
from inspect import signature

from likewise.errors import check_options


def check_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make an unknown keyword raise `ModelError` with a suggestion, instead of `TypeError`."""
    # Annotations may name classes that are defined later in the module.
    parameters = signature(function, annotation_format=Format.FORWARDREF).parameters
    names = [name for name in parameters if name != "self"]

    @wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> R:
        check_options(kwargs, names)
        return function(*args, **kwargs)

    return call_checked
