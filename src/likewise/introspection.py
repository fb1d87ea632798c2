"""Function signatures, read without evaluating their annotations."""

from annotationlib import Format
from collections.abc import Callable, Mapping
from inspect import Parameter, signature


def get_parameters(function: Callable[..., object]) -> Mapping[str, Parameter]:
    """Return the parameters of `function` by name.

    An annotation may name a type that is imported only under `TYPE_CHECKING`.
    """
    return signature(function, annotation_format=Format.FORWARDREF).parameters
