"""Creation of figures in the shared style."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def create_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.0, 3.6), **subplot_options: Any
) -> Iterator[tuple[Figure, Any]]:
    """Yield a figure and its axes, each panel of `size` inches, with mathtext disabled."""
    with plt.rc_context(_STYLE):
        yield plt.subplots(
            rows, columns, figsize=(size[0] * columns, size[1] * rows), **subplot_options
        )


@contextmanager
def create_panel_grid(count: int, size: tuple[float, float]) -> Iterator[tuple[Figure, list[Any]]]:
    """Yield a figure and a list of `count` axes, three per row."""
    columns = min(count, 3)
    with create_figure(-(-count // columns), columns, size, squeeze=False) as (figure, grid):
        for unused_axes in grid.flat[count:]:
            unused_axes.set_visible(False)
        yield figure, list(grid.flat[:count])
