"""Spline and polynomial bases. Knots follow R's `splines`; most bases come from formulaic."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from likewise.data.formula.factors import Basis, require_numeric
from likewise.data.formula.values import Value
from likewise.errors import (
    DataError,
    ModelError,
    check_choice,
    check_integer,
    format_truncated_list,
)
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

MAX_COLUMNS = 200
MAX_DEGREE = 20

type Quantiles = Callable[[Array], Array]


def evaluate_polynomial(
    state: dict[str, Value], x: Array, degree: int = 1, raw: bool = False
) -> Basis:
    """Evaluate `poly`. `state` holds the recurrence of the orthogonal polynomials."""
    from formulaic.transforms import poly

    check_integer("The degree", degree, 1, MAX_DEGREE)
    if not raw and not state and degree >= len(np.unique(x)):
        raise DataError(
            f"A polynomial of degree {degree} needs more than {degree} distinct values."
        )
    values = np.asarray(poly(x, degree, raw, _state=state)).T
    return Basis(values, [str(k + 1 - bool(raw)) for k in range(degree)])


def evaluate_spline(
    name: str,
    legacy: bool,
    state: dict[str, Value],
    x: Array,
    /,
    df: int | None = None,
    knots: Value = None,
    degree: int | None = None,
    **options: Value,
) -> Basis:
    """Evaluate `bs`, `ns`, `cr` or `cc`. `state` holds the knots and the centring constraint.

    `legacy` selects the knots of formula version 1.
    """
    options = normalize_options(name, degree, options)
    knots = None if knots is None else np.atleast_1d(np.array(knots, float))
    size = df if df is not None else 1 if knots is None else max(len(knots), 1)
    check_integer("df", size, 1, MAX_COLUMNS)
    x = require_numeric(x, "the spline's variable")
    if name == "cr" and (df == 1 or (knots is not None and not len(knots))):
        name = "ns"
    if "knots" in state:
        return _evaluate_basis(name, state, x, None, None, options)
    if df is not None and knots is not None:
        raise ModelError(f"{name}() takes df= or knots=, not both.")
    bounds = options.get("lower_bound", x.min()), options.get("upper_bound", x.max())
    if legacy:
        if name == "ns":
            df, knots = None, np.quantile(x, np.arange(1, df) / df) if df else np.unique(knots)
    elif not bounds[0] < bounds[1]:
        raise DataError(f"{name}() needs a range of values; got {bounds[0]:g} to {bounds[1]:g}.")
    elif knots is not None:
        knots = _sort_knots(name, knots, bounds)
    elif name in ("bs", "ns"):
        inside = x[(x >= bounds[0]) & (x <= bounds[1])]
        sources = partial(np.quantile, inside), lambda p: np.quantile(np.unique(inside), p)
        df, knots = None, select_knots(name, df, options, bounds, *sources, inside)
    # formulaic's natural spline needs at least one interior knot, and none repeated.
    if name == "ns" and (not len(knots) or not np.diff(knots).all()):
        state.update(lower_bound=bounds[0], upper_bound=bounds[1], from_bsplines=True)
        state["knots"] = [bounds[0], *knots, bounds[1]]
    return _evaluate_basis(name, state, x, df, knots, options)


def normalize_options(name: str, degree: int | None, options: dict[str, Value]) -> dict[str, Value]:
    """Check the options of a spline, and return them under formulaic's names."""
    options = {k: v for k, v in options.items() if v is not None or k == "constraints"}
    if name != "bs":
        # Without this the basis would span the intercept, and one column would be aliased.
        options.setdefault("constraints", "center")
    if degree is not None:
        check_integer("The degree", degree or 1, 1, MAX_DEGREE)
        options["degree"] = degree
    if "Boundary_knots" in options:
        options["lower_bound"], options["upper_bound"] = sorted(options.pop("Boundary_knots"))
    if name == "bs" and "intercept" in options:
        options["include_intercept"] = options.pop("intercept")
    specific = ["degree", "include_intercept"] if name == "bs" else ["constraints"]
    for option in options:
        check_choice(f"option of {name}", option, ["lower_bound", "upper_bound", *specific])
    return options


def select_knots(
    name: str,
    df: int | None,
    options: dict[str, Value],
    bounds: tuple[float, float],
    quantiles: Quantiles,
    distinct_quantiles: Quantiles,
    x: Array,
) -> Array:
    """Return the interior knots of `bs` or `ns`, at quantiles of the values within `bounds`.

    As in R, a knot on a boundary moves an eighth of the way to the next knot. If that fails, or
    ties make the basis rank deficient on `x`, the quantiles of the distinct values are used.
    """
    degree = options.get("degree", 3)
    min_df = degree + bool(options.get("include_intercept")) if name == "bs" else 1
    if df is not None and df < min_df:
        raise ModelError(f"{name}() with degree={degree} needs df of {min_df} or more; got {df}.")
    if df is None or df == min_df:
        return np.empty(0)
    probabilities = np.linspace(0, 1, df - min_df + 2)[1:-1]
    knots = quantiles(probabilities)
    if (np.diff([bounds[0], *knots, bounds[1]]) > 0).all():
        return knots
    for bound in bounds:
        if (others := knots[knots != bound]).size:
            knots[knots == bound] += (others[np.abs(others - bound).argmin()] - bound) / 8
    interior = ((knots > bounds[0]) & (knots < bounds[1])).all()
    if interior and np.unique_counts(knots).counts.max() <= degree:
        splines = _make_bsplines([bounds[0], *knots, bounds[1]], degree, natural=name != "bs")
        basis = splines(np.unique(x))
        if np.linalg.matrix_rank(basis) == basis.shape[1]:
            return knots
    return distinct_quantiles(probabilities)


def _sort_knots(name: str, knots: Array, bounds: tuple[float, float]) -> Array:
    if len(outside := knots[~((knots >= bounds[0]) & (knots <= bounds[1]))]):
        raise DataError(
            f"The knots {format_truncated_list(outside, 5)} of {name}() are outside its bounds, "
            f"{bounds[0]:g} to {bounds[1]:g}. Remove them, or set lower_bound= and upper_bound=."
        )
    # A knot on a boundary adds no basis function within the bounds.
    return np.sort(knots[~np.isin(knots, bounds)])


def _evaluate_basis(
    name: str,
    state: dict[str, Value],
    x: Array,
    df: int | None,
    knots: Array | None,
    options: dict[str, Value],
) -> Basis:
    if state.get("from_bsplines"):
        values = _evaluate_natural_spline(state, x, options["constraints"])
        return Basis(values.T, [str(k + 1) for k in range(values.shape[1])])
    from formulaic.transforms import TRANSFORMS

    spline = TRANSFORMS["cr" if name == "ns" else name]
    basis = spline(x, df=df, knots=knots, extrapolation="extend", _state=state, **options)
    return Basis(np.array([basis[key] for key in basis]), [str(key) for key in basis])


def _evaluate_natural_spline(state: dict[str, Value], x: Array, constraints: Value) -> Array:
    """Return a natural cubic basis of shape (rows, columns), linear beyond its bounds."""
    splines = _make_bsplines(state["knots"], 3, natural=True)
    clipped = np.clip(x, state["lower_bound"], state["upper_bound"])
    values = splines(clipped) + splines(clipped, nu=1) * (x - clipped)[:, None]
    if "constraints" not in state:
        state["constraints"] = values.mean(axis=0) if constraints == "center" else constraints
    if state["constraints"] is None:
        return values
    return values @ _compute_null_space(np.atleast_2d(state["constraints"]))


def _make_bsplines(knots: list[float], degree: int, natural: bool) -> BSpline:
    """`knots` includes the bounds. With `natural`, the second derivatives are zero there."""
    from scipy.interpolate import BSpline

    padded = np.pad(knots, degree, "edge")
    splines = BSpline(padded, np.eye(len(padded) - degree - 1), degree)
    if not natural:
        return splines
    return BSpline(padded, _compute_null_space(splines([knots[0], knots[-1]], nu=2)), degree)


def _compute_null_space(constraints: Array) -> Array:
    return np.linalg.qr(constraints.T, mode="complete").Q[:, len(constraints) :]
