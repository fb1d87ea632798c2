"""The parts of a parsed formula."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from likewise.data.formula.expressions import Expression
from likewise.data.missing import merge_columns

#: A product of expressions. The empty product is the intercept.
Product = tuple[Expression, ...]


def format_term_label(product: Product) -> str:
    """Return the label of a term, such as `a:b`."""
    return ":".join(part.label for part in product) or "Intercept"


def list_columns(expressions: Iterable[Expression]) -> list[str]:
    """Return the distinct columns that `expressions` read, in order."""
    return merge_columns(name for part in expressions for name in part.columns)


@dataclass(frozen=True)
class Outcome:
    """The left side: one expression, or the arguments of `cbind` or `Surv`."""

    label: str
    kind: Literal["plain", "cbind", "Surv"]
    parts: tuple[Expression, ...]


@dataclass(frozen=True)
class Grouping:
    """`(terms | factors)`. `a/b` has become two of these, with factors (a,) and (a, b)."""

    terms: tuple[Product, ...]
    factors: Product
    #: False for `||`.
    is_correlated: bool = True

    @property
    def label(self) -> str:
        return format_term_label(self.factors)


@dataclass(frozen=True)
class Field:
    """`field(x, y, ...)` or `neighbours(x, y, ...)`. Its model checks the literal options."""

    label: str
    coordinates: tuple[Expression, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Autoregression:
    """`ar1(time | factors)`. `ar1(time)` has no factors."""

    label: str
    time: Expression
    factors: Product


@dataclass(frozen=True)
class Formula:
    """A parsed formula, with its terms sorted by their kind."""

    text: str
    #: None for a one-sided formula.
    response: Outcome | None
    #: The fixed terms, in order of degree.
    terms: tuple[Product, ...]
    offsets: tuple[Expression, ...] = ()
    groups: tuple[Grouping, ...] = ()
    fields: tuple[Field, ...] = ()
    autoregressions: tuple[Autoregression, ...] = ()
    neighbourhoods: tuple[Field, ...] = ()
    #: The factors whose combinations each have a baseline hazard.
    strata: Product = ()

    @property
    def has_latents(self) -> bool:
        return bool(self.groups or self.fields or self.autoregressions or self.neighbourhoods)

    @property
    def fixed_columns(self) -> list[str]:
        """The columns that the fixed terms and offsets read."""
        return list_columns([*(part for term in self.terms for part in term), *self.offsets])

    @property
    def columns(self) -> list[str]:
        """Every column that any part reads."""
        latent = [part for g in self.groups for term in (*g.terms, g.factors) for part in term]
        latent += [
            part for field in self.fields + self.neighbourhoods for part in field.coordinates
        ]
        latent += [part for ar in self.autoregressions for part in (ar.time, *ar.factors)]
        response_columns = list_columns(self.response.parts if self.response else ())
        return merge_columns(
            [*response_columns, *self.fixed_columns, *list_columns([*latent, *self.strata])]
        )
