"""The allow-list of functions and constants in a formula, and those of them that are numeric."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from scipy import special

from likewise.data.formula import categorical
from likewise.data.formula.operators import is_member, make_sequence, select_values
from likewise.data.formula.splines import evaluate_polynomial, evaluate_spline
from likewise.data.formula.values import Value, make_logical, to_numbers
from likewise.errors import ModelError, check_flag, check_integer
from likewise.numerics.arrays import Array

#: The state of one stateful call, fitted to the training rows.
TransformState = dict[str, Value]

SPLINES = ("bs", "ns", "cr", "cc")


def _scale(state: TransformState, x: Array, center: Value = True, scale: Value = True) -> Array:
    """Standardise `x`. `center` and `scale` are booleans, or the shift and the divisor."""
    if "shift" not in state:
        state["shift"] = x.mean() if center is True else float(center or 0)
    if "spread" not in state:
        deviation = np.sqrt(np.sum((x - state["shift"]) ** 2) / (len(x) - 1))
        state["spread"] = deviation if scale is True else float(scale or 1)
    return (x - state["shift"]) / state["spread"]


def _scale_legacy(
    state: TransformState, x: Array, center: Value = True, scale: Value = True
) -> Array:
    return _scale(state, x, bool(center), bool(scale))


def _summarize(
    statistic: Callable[[Array], float], state: TransformState, x: Array, /, na_rm: bool = True
) -> float:
    """Return `statistic` of the training values. Missing values are omitted for any `na_rm`."""
    if not isinstance(na_rm, bool):
        raise ModelError("A summary takes one column. For each row's extreme use pmin() or pmax().")
    if not state:
        state["value"] = float(statistic(x))
    return state["value"]


def _compute_quantiles(
    state: TransformState, x: Array, probs: Value = (0, 0.25, 0.5, 0.75, 1), na_rm: bool = True
) -> Value:
    if not state:
        state["value"] = np.quantile(x, probs).tolist()
    return state["value"]


def _compute_iqr(x: Array) -> float:
    return np.ptp(np.quantile(x, [0.25, 0.75]))


def _compute_log(x: Array, base: Value = None) -> Array:
    if base is None:
        return np.log(x)
    if np.ndim(base) == 0 and base in (2, 10):
        return np.log2(x) if base == 2 else np.log10(x)
    return np.log(x) / np.log(base)


def _round(x: Array, digits: Value = 0) -> Array:
    """Return the nearer of the two candidates in floating point, or the even one, as R does."""
    if digits != int(digits):
        raise ModelError(f"digits must be a whole number, not {digits}.")
    check_integer("digits", int(digits), -15, 15)
    unit = 10.0 ** int(digits)
    below, above = np.floor(x * unit), np.ceil(x * unit)
    excess = (x - below / unit) - (above / unit - x)
    return np.where((excess < 0) | ((excess == 0) & (below % 2 == 0)), below, above) / unit


def _compute_extreme(ufuncs: tuple[np.ufunc, np.ufunc], *x: Array, na_rm: Value = False) -> Array:
    """Reduce `x` with `ufuncs[0]`, which propagates NaN, or if `na_rm` with `ufuncs[1]`."""
    check_flag("na.rm", na_rm)
    return reduce(ufuncs[bool(na_rm)], x)


def _apply_xor(x: Array, y: Array) -> Value:
    return make_logical((x != 0) != (y != 0), np.isnan(x) | np.isnan(y))


def _find_interval(x: Value, vec: list[float]) -> Array:
    if (np.diff(vec) < 0).any():
        raise ModelError(f"findInterval() needs increasing breaks; got {vec}.")
    return np.where(np.isnan(x := to_numbers(x)), np.nan, np.searchsorted(vec, x, "right"))


def _concatenate(*items: Value) -> list[Value]:
    return [item for group in items for item in (group if isinstance(group, list) else [group])]


#: Functions that reduce a column to constants.
SUMMARIES: dict[str, Callable[..., Value]] = {
    "mean": partial(_summarize, np.mean),
    "median": partial(_summarize, np.median),
    "sd": partial(_summarize, partial(np.std, ddof=1)),
    "var": partial(_summarize, partial(np.var, ddof=1)),
    "min": partial(_summarize, np.min),
    "max": partial(_summarize, np.max),
    "IQR": partial(_summarize, _compute_iqr),
    "quantile": _compute_quantiles,
}
#: Stateful functions whose argument may be labels.
CASTS: dict[str, Callable[..., Value]] = {
    "as.numeric": categorical.convert_to_numbers,
    "as.double": categorical.convert_to_numbers,
    "as.integer": lambda state, x: np.trunc(categorical.convert_to_numbers(state, x)),
}
#: Functions that take their fitted state as their first argument.
STATEFUL: dict[str, Callable[..., Value]] = {
    **SUMMARIES,
    **CASTS,
    **{name: partial(evaluate_spline, name, False) for name in SPLINES},
    "scale": _scale,
    "center": partial(_scale, scale=False),
    "poly": evaluate_polynomial,
    "cut": categorical.cut_values,
}
#: The stateful functions that differ in formula version 1.
LEGACY_STATEFUL: dict[str, Callable[..., Value]] = {
    **{name: partial(evaluate_spline, name, True) for name in SPLINES},
    "scale": _scale_legacy,
    "center": partial(_scale_legacy, scale=False),
}
_NUMPY_NAMES = (
    *("log2", "log10", "log1p", "exp", "expm1", "sqrt", "square", "power", "abs", "sign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "trunc", "minimum", "maximum"),
)
#: Elementwise functions whose arguments are all converted to numbers.
ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES},
    **dict.fromkeys(("logit", "qlogis"), special.logit),
    **dict.fromkeys(("expit", "plogis"), special.expit),
    "log": _compute_log,
    "round": _round,
    "ceiling": np.ceil,
    "pnorm": special.ndtr,
    "qnorm": special.ndtri,
    "gamma": special.gamma,
    "lgamma": special.gammaln,
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "pmin": partial(_compute_extreme, (np.minimum, np.fmin)),
    "pmax": partial(_compute_extreme, (np.maximum, np.fmax)),
    "xor": _apply_xor,
    "is.finite": np.isfinite,
    "as.logical": lambda x: make_logical(x != 0, np.isnan(x)),
}
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **ELEMENTWISE,
    **STATEFUL,
    **categorical.LABEL_FUNCTIONS,
    **categorical.CONTRASTS,
    **categorical.CONVERSIONS,
    **dict.fromkeys(("ifelse", "where"), select_values),
    **dict.fromkeys(("seq", ":"), make_sequence),
    "%in%": is_member,
    "findInterval": _find_interval,
    "I": lambda x: x,
    "c": _concatenate,
}

#: Names that are never columns, unless in backticks.
CONSTANTS: dict[str, Value] = {
    **dict.fromkeys(("True", "TRUE"), True),
    **dict.fromkeys(("False", "FALSE"), False),
    "None": None,
    "np.pi": np.pi,
}
#: Names that are constants unless the data have such a column.
DEFAULT_CONSTANTS: dict[str, Value] = {
    "pi": np.pi,
    "T": True,
    "F": False,
    "NA": np.nan,
    "NULL": None,
    **dict.fromkeys(("Inf", "np.inf"), np.inf),
}

_SPLINE_ADVICE = "Write a regression spline, such as ns(x, df=4)."
_COLUMN_ADVICE = "Compute it as a column of the data."
#: What to write for functions that R's formulas have and these do not.
ALTERNATIVES = {
    **dict.fromkeys(
        ("s", "te", "ti", "pspline", "lo"), f"Smooths are not penalised. {_SPLINE_ADVICE}"
    ),
    **dict.fromkeys(("rcs", "nsk"), _SPLINE_ADVICE),
    **dict.fromkeys(("lag", "lead", "diff", "rank", "cumsum", "ave", "sum", "mad"), _COLUMN_ADVICE),
    "cluster": "For errors by cluster, use fit.robust(data['id']), or --cluster id.",
    "frailty": "Write (1 | group), with frailty='gamma' or 'lognormal'.",
    "Error": "Write a grouping term, such as (1 | block/plot).",
    "tt": "Split the rows in time, and write Surv(start, stop, status).",
    "pol": "Write poly(x, 2, raw=TRUE).",
    "if_else": "Write ifelse(test, yes, no).",
    "ln": "Write log(x).",
    "offset": "An offset is a term of its own, as in y ~ x + offset(log(n)).",
}
