"""The exception types for invalid input, and the option validators that raise them."""

from collections.abc import Collection, Iterable
from numbers import Integral, Real

from likewise.suggestions import suggest_name


class LikewiseError(Exception):
    """Base of every error that names a cause the user can act on."""


class DataError(LikewiseError, ValueError):
    """The data, or a file, cannot be used as given."""


class ModelError(LikewiseError, ValueError):
    """A formula, model function, parameter or option is invalid."""


class NotApplicableError(LikewiseError):
    """The method does not apply to this model or fit."""


class TooLargeError(LikewiseError):
    """The computation exceeds a documented size limit."""


def format_truncated_list(items: Iterable[object], max_count: int) -> str:
    """Return the first `max_count` of `items`, joined by commas, and "..." if there are more."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_count]) + (", ..." if len(texts) > max_count else "")


def format_unknown_name(description: str, name: object, choices: Iterable[object]) -> str:
    """Return an error message for a `name` that is not in `choices`, with any close match."""
    names = list(dict.fromkeys(map(str, choices)))
    if (suggestion := suggest_name(str(name), names)) is not None:
        return f"Unknown {description} {name!r}. Did you mean {suggestion!r}?"
    if not names:
        return f"Unknown {description} {name!r}: none applies here."
    return f"Unknown {description} {name!r}. Choose from: {format_truncated_list(names, 20)}."


def check_choice(description: str, name: object, choices: Collection[object]) -> None:
    """Raise ModelError unless `name` is in `choices`. `description` says what it names."""
    if name not in list(choices):
        raise ModelError(format_unknown_name(description, name, choices))


def check_options(
    keywords: Iterable[str], valid_names: Collection[str], description: str = "option"
) -> None:
    """Raise ModelError for the first of `keywords` that is not in `valid_names`."""
    for name in keywords:
        check_choice(description, name, valid_names)


def check_flag(name: str, value: object) -> None:
    """Raise ModelError unless `value` is True or False."""
    check_choice(f"value of {name}", value, [False, True])


def check_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    """Raise ModelError unless `value` is an integer from `minimum` to `maximum`."""
    if (
        not isinstance(value, Integral)
        or value < minimum
        or (maximum is not None and int(value) > maximum)
    ):
        allowed = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum:,}"
        raise ModelError(f"{name} must be a whole number {allowed}, not {value!r}.")


def check_positive(name: str, value: object, description: str = "number") -> None:
    """Raise ModelError unless `value` is a positive real number."""
    if not (isinstance(value, Real) and float(value) > 0):
        raise ModelError(f"{name} must be a positive {description}, not {value!r}.")
