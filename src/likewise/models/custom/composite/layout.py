"""The rows and weights of the components that a user selects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import DataError, ModelError, check_choice
from likewise.likelihoods.composite.components import (
    batch_groups_by_size,
    find_group_pairs,
    split_into_compact_blocks,
)
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import rank_within_groups

#: The built-in choices, and the options that each takes.
_BUILT_IN_SCHEMES = {
    "independence": (),
    "pairwise": ("cutoff", "neighbours"),
    "blocks": ("block",),
    "full": (),
}


@dataclass(frozen=True)
class ComponentLayout:
    """The rows that make up each component of a composite likelihood."""

    #: The replicate of each row, and its coordinates if there are any.
    groups: Array
    points: Array | None
    #: Batches of components of one size, as row numbers (size, components).
    members: list[Array]

    @classmethod
    def from_components(
        cls, components: Any, groups: Array, points: Array | None, **options: Any
    ) -> ComponentLayout:
        is_built_in = isinstance(components, str)
        if is_built_in:
            check_choice("components", components, _BUILT_IN_SCHEMES)
        for name, value in options.items():
            if value is not None and not (is_built_in and name in _BUILT_IN_SCHEMES[components]):
                raise ModelError(f"{name}= does not apply to these components.")
        if not is_built_in:
            return cls(groups, points, _expand_listed_components(components, groups))
        if components == "independence":
            return cls(groups, points, [np.arange(len(groups))[None]])
        if components == "full":
            return cls(groups, points, batch_groups_by_size(groups))
        if components == "pairwise":
            members = find_group_pairs(groups, points, options["cutoff"], options["neighbours"])
            if not members.size:
                raise DataError("There are no pairs. Check replicate=, or raise cutoff=.")
            return cls(groups, points, [members])
        if (block := options["block"]) is None:
            raise ModelError("Blocks need block=: a column of labels, or the maximum block size.")
        if isinstance(block, np.ndarray):
            return cls(
                groups, points, batch_groups_by_size(pd.factorize(groups * len(groups) + block)[0])
            )
        return cls(
            groups, points, batch_groups_by_size(split_into_compact_blocks(groups, points, block))
        )

    @property
    def replicate_codes(self) -> Array:
        """The replicate of each component."""
        return np.concatenate([self.groups[batch[0]] for batch in self.members])

    @property
    def centres(self) -> Array | None:
        if self.points is None:
            return None
        return np.vstack([self.points[batch].mean(axis=0) for batch in self.members])

    @cached_property
    def patterns(self) -> tuple[Array, list[tuple[int, ...]]]:
        """A pattern code for each component, and each pattern's row indices within a replicate."""
        indices = rank_within_groups(self.groups)
        codes: list[Array] = []
        patterns: list[tuple[int, ...]] = []
        for batch in self.members:
            distinct, code = np.unique(indices[batch], axis=1, return_inverse=True)
            codes.append(code.ravel() + len(patterns))
            patterns += map(tuple, distinct.T.tolist())
        return np.concatenate(codes), patterns

    def resolve_weights(self, specification: Any, rows: Callable[[Array], Any]) -> Array:
        """Return one weight for each component.

        `specification` is None, an array by component or by pattern, or a function of the rows.
        """
        if specification is None:
            return np.ones(len(self.replicate_codes))
        if callable(specification):
            return np.concatenate(
                [validate_weights(specification(rows(m)), m.shape[1:]) for m in self.members]
            )
        if np.shape(specification) == self.replicate_codes.shape and self.groups.any():
            return validate_weights(specification, self.replicate_codes.shape)
        codes, patterns = self.patterns
        return validate_weights(specification, (len(patterns),))[codes]


def validate_weights(weights: Any, shape: tuple[int, ...]) -> Array:
    """Broadcast `weights` to `shape`. Raise ModelError unless they are finite and not all zero."""
    try:
        values = np.broadcast_to(np.asarray(weights, float), shape)
    except TypeError, ValueError:
        raise ModelError(
            f"weights must be numbers that fit the shape {shape} of the components."
        ) from None
    if not np.isfinite(values).all() or not values.any():
        raise ModelError("weights must be finite, and not all zero.")
    return values


def _expand_listed_components(components: Sequence[Any], groups: Array) -> list[Array]:
    """Convert tuples of indices within a replicate to batches of row numbers.

    A component is omitted from replicates that have too few rows.
    """
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts, members = np.cumsum(sizes) - sizes, []
    for component in components if isinstance(components, list | tuple | np.ndarray) else [None]:
        indices = np.array(component, ndmin=1)
        is_index_vector = indices.dtype.kind in "iu" and indices.ndim == 1
        if (
            not is_index_vector
            or len(set(indices)) < len(indices)
            or not np.isin(indices, range(max(sizes))).all()
        ):
            raise ModelError(
                f"components must be one of {', '.join(_BUILT_IN_SCHEMES)}, or a list of tuples of "
                f"distinct row indices in a replicate, from 0 to {sizes.max() - 1}, "
                f"not {component!r}."
            )
        members.append(order[starts[sizes > indices.max()] + indices[:, None]])
    if not members:
        raise ModelError("The list of components is empty.")
    return members
