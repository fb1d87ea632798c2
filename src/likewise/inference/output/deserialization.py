"""Restoring a fit from the content of a saved file."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from likewise.errors import DataError
from likewise.inference.estimation.estimates import STATUSES, Estimates
from likewise.inference.fit import Fit
from likewise.inference.model import Model
from likewise.likelihoods.base import LikelihoodKind
from likewise.numerics.arrays import zero_non_finite


def restore_fit(model: Model, content: dict[str, Any]) -> Fit:
    """Validate `content` and restore its fit, on a `model` rebuilt from the saved recipe."""
    content = {"prediction_method": "wald", **content}
    parameters, estimates = model.parameters, Estimates(**content["estimates"])
    if content["names"] != parameters.names:
        raise DataError(
            f"The saved fit has the parameters {', '.join(content['names'])}, but the model has "
            f"{', '.join(parameters.names)}."
        )
    for name, is_valid in _make_field_validators(model).items():
        if not is_valid(content[name] if name in content else getattr(estimates, name)):
            raise ValueError(f"its field {name!r} does not fit the model")
    with np.errstate(all="ignore"):
        iterate = content["iterate"]
        if not np.allclose(parameters.to_natural(estimates.x), iterate, 1e-9, 0, equal_nan=True):
            # Working coordinates are not part of the format: convert to the current ones.
            x = parameters.to_working(np.nan_to_num(iterate, posinf=np.inf, neginf=-np.inf))
            new_jacobian, saved_jacobian = (
                zero_non_finite(m) for m in (parameters.jacobian(x), content["jacobian"])
            )
            transform = np.linalg.pinv(new_jacobian) @ saved_jacobian
            estimates = replace(
                estimates, x=x, covariance=transform @ estimates.covariance @ transform.T
            )
    model.notes = content["model_notes"]
    if content["rows"] is not None:
        model.observations = replace(model.observations, rows=content["rows"])
    fields = (content[name] for name in ("fixed", "requested", "seed", "clusters"))
    fit = Fit(model, estimates, *fields)
    fit.prediction_method = content["prediction_method"]
    return fit


def _make_field_validators(model: Model) -> dict[str, Callable[[Any], bool]]:
    """Return a validator for each field, so a file cannot fail later or exhaust memory."""
    parameter_count, size = len(model.parameters.names), model.parameters.size
    rows = len(model.observations.rows)

    def expect_array(kinds: str, *shape: int) -> Callable[[Any], bool]:
        return lambda v: isinstance(v, np.ndarray) and v.dtype.kind in kinds and v.shape == shape

    def expect_type(kind: Any) -> Callable[[Any], bool]:
        return lambda value: isinstance(value, kind)

    def is_string_list(value: Any) -> bool:
        return isinstance(value, list) and all(map(expect_type(str), value))

    def is_cluster_codes(value: Any) -> bool:
        return expect_array("iu", rows)(value) and 0 <= value.min() < value.max() < rows

    return {
        "x": lambda x: expect_array("f", size)(x) and not np.isnan(x).any(),
        "covariance": expect_array("f", size, size),
        "natural_covariance": expect_array("f", parameter_count, parameter_count),
        **dict.fromkeys(
            ("values", "monte_carlo_se", "iterate"), expect_array("f", parameter_count)
        ),
        **dict.fromkeys(("loglik", "loglik_se", "effective_df"), expect_type(Real)),
        **dict.fromkeys(("df", "troubles"), expect_type(Integral)),
        **dict.fromkeys(("notes", "model_notes"), is_string_list),
        **dict.fromkeys(("method", "requested"), ["auto", "exact", *model.methods].__contains__),
        "prediction_method": ("auto", "wald").__contains__,
        "kind": get_args(LikelihoodKind).__contains__,
        "status": STATUSES.__contains__,
        "rows": lambda used: model.is_partitioned or expect_array("iu", rows)(used),
        "fixed": lambda fixed: (
            isinstance(fixed, dict) and all(map(expect_type(Real), fixed.values()))
        ),
        "seed": lambda seed: seed is None or (isinstance(seed, Integral) and int(seed) >= 0),
        "clusters": lambda clusters: isinstance(clusters, bool) or is_cluster_codes(clusters),
    }
