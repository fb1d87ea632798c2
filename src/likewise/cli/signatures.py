"""Options that several commands share, added to the signatures from which typer reads them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from typer import Option

#: The type and the help text of each option, by its parameter's name.
type OptionTable = Mapping[str, tuple[Any, str]]


def add_options(
    command: Callable[..., None], replaced: str, options: OptionTable
) -> Callable[..., None]:
    """Return `command`, showing `options`, which default to None, for the parameter `replaced`."""
    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != replaced]
    parameters += [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[option_type | None, Option(help=text)],
        )
        for name, (option_type, text) in options.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
