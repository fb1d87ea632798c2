"""Estimates, their covariance and the status diagnosis at a maximum."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol, get_args, runtime_checkable

import numpy as np

from likewise.errors import format_truncated_list
from likewise.inference.description import ModelDescription
from likewise.inference.estimation.curvature import changes_along
from likewise.inference.estimation.maximum import Maximum, maximize_from_starts
from likewise.inference.estimation.sandwich import compute_sandwich
from likewise.likelihoods.base import LikelihoodKind, make_generic_point
from likewise.numerics.arrays import Array, zero_non_finite

Status = Literal["ok", "boundary", "approximate", "not-identified", "separation", "not-converged"]
#: From the best to the worst.
STATUSES: tuple[Status, ...] = get_args(Status)
#: A bias of this many standard errors lowers the coverage of a 95% interval to 92%.
MAX_BIAS = 0.5


@runtime_checkable
class SupportsScaleLimit(Protocol):
    """A model whose coefficients and latent sd can grow together without bound."""

    def describe_scale_limit(self, x: Array, is_fixed: Array, /) -> str | None:
        """Return a note if they diverge at `x`. `is_fixed` flags the fixed parameters."""


@dataclass(frozen=True)
class Estimates:
    """The numerical results of a fit. The field names are keys of saved files."""

    #: The maximum, and its covariance, in working coordinates.
    x: Array
    covariance: Array
    #: By parameter: the natural values, their covariance, and the Monte Carlo error of each.
    values: Array
    natural_covariance: Array
    monte_carlo_se: Array
    loglik: float
    loglik_se: float
    #: The number of free parameters, and its composite form tr(H^-1 J).
    df: int
    effective_df: float
    method: str
    kind: LikelihoodKind
    status: Status
    notes: list[str]
    #: How many of the notes, from the first, explain the status.
    troubles: int


def compute_estimates(
    model: ModelDescription, maximum: Maximum, meat: Array | None, is_fixed: Array
) -> Estimates:
    """Return the estimates at `maximum`. `meat` is J, or None if J = H, and `is_fixed` flags the
    parameters that the user fixed.
    """
    likelihood, x, parameters = maximum.likelihood, maximum.point.x, model.parameters
    with np.errstate(all="ignore"):
        values, jacobian = parameters.to_natural(x), parameters.jacobian(x)
    bread = maximum.spectrum.inverse
    diagnosis = _StatusDiagnosis(model, maximum, values, jacobian, is_fixed)
    jacobian = zero_non_finite(jacobian) * ~is_fixed[:, None]
    covariance = compute_sandwich(bread, meat)
    natural = jacobian @ covariance @ jacobian.T
    natural[diagnosis.is_irregular] = natural[:, diagnosis.is_irregular] = np.nan
    infinite = np.flatnonzero(np.isinf(diagnosis.values) & diagnosis.is_diverging)
    natural[infinite, infinite] = np.inf
    gradient_covariance = likelihood.estimate_gradient_covariance(x)
    error = (
        np.zeros_like(natural)
        if gradient_covariance is None
        else jacobian @ compute_sandwich(bread, gradient_covariance) @ jacobian.T
    )
    df = maximum.restriction.compute_tangent_basis(x).shape[1] - diagnosis.rank_deficiency
    is_model_based = likelihood.kind in ("full", "restricted", "partial")
    return Estimates(
        x,
        covariance,
        diagnosis.values,
        natural,
        np.sqrt(np.abs(np.diag(error))),
        maximum.point.value,
        float(likelihood.estimate_error(x)),
        df,
        float(df) if is_model_based or meat is None else float(np.nansum(bread * meat)),
        likelihood.method,
        likelihood.kind,
        diagnosis.status,
        [*diagnosis.notes, *model.notes, *model.get_warnings(x), *likelihood.get_notes(x)],
        len(diagnosis.notes),
    )


class _StatusDiagnosis:
    """The status of a maximum, and the parameters that have no ordinary standard error."""

    def __init__(
        self,
        model: ModelDescription,
        maximum: Maximum,
        values: Array,
        jacobian: Array,
        is_fixed: Array,
    ) -> None:
        self.model, self.maximum, self.values = model, maximum, values.copy()
        self.jacobian = zero_non_finite(jacobian)
        self.names, self.limits = np.array(model.parameters.names), model.parameters.limits
        self.status: Status = "ok"
        self.notes: list[str] = []
        self.is_irregular = np.zeros(len(values), bool)
        self.is_diverging = np.zeros(len(values), bool)
        #: The number of directions in which the likelihood is flat.
        self.rank_deficiency = 0
        self._check_aliasing()
        self._check_ridge(is_fixed)
        self._check_separation(is_fixed)
        if maximum.point.converged or self.status == "separation":
            self._check_boundary_ridge(is_fixed)
            self._check_boundary(is_fixed)
            if isinstance(model, SupportsScaleLimit) and (
                note := model.describe_scale_limit(maximum.point.x, is_fixed)
            ):
                self._record_status("boundary", note, ~is_fixed)
            for warning in maximum.likelihood.get_boundary_warnings(maximum.point.x):
                self._record_status("boundary", warning, self.is_irregular)
            self._check_flat_directions(is_fixed)
            if self.status == "not-identified":
                self.rank_deficiency = (
                    self.rank_deficiency or maximum.spectrum.flat_directions.shape[1]
                )
            self._check_bias()
        else:
            self._report_nonconvergence()

    def _record_status(self, status: Status, note: str, affected: Array) -> None:
        self.status = max(self.status, status, key=STATUSES.index)
        self.notes.append(note)
        self.is_irregular |= affected

    def _format_names(self, mask: Array) -> str:
        return format_truncated_list(self.names[mask], 8)

    def _check_aliasing(self) -> None:
        if self.model.aliased:
            self._record_status(
                "not-identified",
                f"Aliased, and so not estimated: {', '.join(self.model.aliased)}. Each is empty or "
                "a combination of other columns; drop it or merge levels.",
                self.is_irregular,
            )

    def _check_ridge(self, is_fixed: Array) -> None:
        """Report a ridge that the design implies.

        It is described at a generic point, since the maximum may lie where it meets a boundary.
        """
        likelihood, restriction = self.maximum.likelihood, self.maximum.restriction
        x = self.maximum.point.x
        if not likelihood.find_ridge(x, restriction.compute_tangent_basis(x)).size:
            return
        generic = np.clip(make_generic_point(len(x)), restriction.lower, restriction.upper)
        ridge = np.linalg.qr(
            likelihood.find_ridge(generic, restriction.compute_tangent_basis(generic))
        ).Q
        self.rank_deficiency = ridge.shape[1]
        with np.errstate(all="ignore"):
            is_unidentified = (
                changes_along(self.model.parameters.jacobian(generic), ridge) & ~is_fixed
            )
        if is_unidentified.any():
            self._report_unidentified(is_unidentified)

    def _check_boundary_ridge(self, is_fixed: Array) -> None:
        """Report a ridge that ends on a bound, in a model whose design cannot be analysed."""
        maximum = self.maximum
        x, restriction = maximum.point.x, maximum.restriction
        active = np.flatnonzero(restriction.find_active_bounds(x))
        if self.model.function is None or len(active) != 1 or self.status != "ok":
            return
        index, information = active[0], zero_non_finite(maximum.information)
        coupling = information[index] @ maximum.spectrum.inverse @ information[index]
        if (
            max(abs(maximum.point.gradient[index]), abs(information[index, index] - coupling))
            > 1e-2
        ):
            return
        lower, upper = restriction.lower.copy(), restriction.upper.copy()
        step = min(0.3, (upper[index] - lower[index]) / 2)
        lower[index] = upper[index] = x[index] + (step if x[index] <= lower[index] else -step)
        interior_result = maximize_from_starts(
            maximum.likelihood, replace(restriction, lower=lower, upper=upper), x[None]
        )
        if interior_result.value < maximum.point.value - 1e-6:
            return
        direction = (interior_result.x - x)[:, None] / np.linalg.norm(interior_result.x - x)
        self.rank_deficiency = 1 + maximum.spectrum.flat_directions.shape[1]
        gradients = self.model.parameters.jacobian(interior_result.x)
        self._report_unidentified(changes_along(gradients, direction, 1e-3) & ~is_fixed)

    def _report_unidentified(self, is_unidentified: Array) -> None:
        self._record_status(
            "not-identified",
            f"The data do not determine {self._format_names(is_unidentified)}: other values fit "
            "as well. Hold one with fixed=, or simplify the model.",
            is_unidentified,
        )

    def _check_separation(self, is_fixed: Array) -> None:
        direction = self._find_divergence_direction()
        if direction is None:
            return
        rates = self.jacobian @ direction / np.linalg.norm(direction)
        self.is_diverging = (
            np.abs(rates) > 1e-6 * np.linalg.norm(self.jacobian, axis=1)
        ) & ~is_fixed
        if self.maximum.spectrum.flat_directions.size:
            self.is_diverging &= self.maximum.spectrum.is_unidentified(self.jacobian)
        limits = np.where(rates > 0, self.limits[:, 1], self.limits[:, 0])
        self.values[self.is_diverging] = limits[self.is_diverging]
        separated = self.is_diverging & np.isinf(self.limits).all(axis=1)
        separated &= ~np.isin(self.names, self.model.boundary_at_infinity_names)
        if separated.any():
            terms = self.model.terms.items()
            term_names = [
                name for name, term in terms if set(term.parameters) & {*self.names[separated]}
            ]
            location = f" in {', '.join(term_names)}" if term_names else ""
            self._record_status(
                "separation",
                f"Separation{location}: some outcomes are fitted "
                "perfectly, and the likelihood rises for ever along "
                f"{self._format_names(separated)}. "
                "Profile intervals and ratio tests still hold; Wald ones do not. Merge levels or "
                "drop the term to get finite estimates.",
                self.is_diverging,
            )

    def _find_divergence_direction(self) -> Array | None:
        """Return a flat direction in which the likelihood increases to a supremum, or None."""
        likelihood = self.maximum.likelihood
        restriction = self.maximum.restriction
        point = self.maximum.point
        direction, flat = (
            likelihood.find_separation_direction(point.x),
            self.maximum.spectrum.flat_directions,
        )
        if direction is not None:
            allowed = restriction.compute_tangent_basis(point.x).T @ direction
            if np.linalg.norm(allowed) > (1 - 1e-9) * np.linalg.norm(direction):
                return direction
        if not flat.size or not point.converged or self.rank_deficiency:
            return None
        direction = flat @ (flat.T @ (point.x - likelihood.get_starts()[0]))
        with np.errstate(all="ignore"):
            forward_value, backward_value = (
                likelihood.compute_value(
                    np.clip(point.x + t * direction, restriction.lower, restriction.upper)
                )
                for t in (0.3, -1)
            )
        return (
            direction
            if forward_value > point.value - 1e-6 and backward_value < point.value - 1e-4
            else None
        )

    def _check_boundary(self, is_fixed: Array) -> None:
        is_at_limit = np.isclose(self.values[:, None], self.limits, rtol=1e-12, atol=0).any(axis=1)
        is_at_limit &= ~is_fixed & ~self.is_irregular
        if is_at_limit.any():
            pairs = zip(self.names[is_at_limit], self.values[is_at_limit], strict=True)
            self._record_status(
                "boundary",
                f"The maximum is on a boundary: {', '.join(f'{n} = {v:g}' for n, v in pairs)}. "
                "This is a valid estimate, but it has no standard error: use its profile interval.",
                is_at_limit,
            )
        elif self.maximum.restriction.find_active_bounds(self.maximum.point.x).any():
            active = self.maximum.restriction.find_active_bounds(self.maximum.point.x)
            blocks = zip(self.model.parameters.rows, self.model.parameters.columns, strict=True)
            for rows, columns in blocks:
                is_at_limit[rows] = active[columns].any()
            if self.rank_deficiency and self.is_irregular[is_at_limit].all():
                return
            names = self._format_names(is_at_limit)
            note = f"The maximum is on a boundary of the values that {names} can take."
            self._record_status("boundary", note, self.is_irregular)

    def _check_flat_directions(self, is_fixed: Array) -> None:
        is_flat = self.maximum.spectrum.is_unidentified(self.jacobian) | np.isnan(self.values)
        is_flat &= ~self.is_irregular & ~is_fixed
        if not is_flat.any():
            return
        if self.status in ("boundary", "separation"):
            self._record_status(
                self.status,
                f"There the data say nothing about {self._format_names(is_flat)}.",
                is_flat,
            )
            return
        self._report_unidentified(is_flat)

    def _check_bias(self) -> None:
        likelihood = self.maximum.likelihood
        bias = likelihood.estimate_bias(self.maximum.point.x, self.maximum.spectrum.inverse)
        if bias is None or bias.size < MAX_BIAS:
            return
        size = "an unknown amount" if np.isnan(bias.size) else f"{bias.size:.2g} standard errors"
        self._record_status(
            "approximate",
            f"The approximate likelihood (method={likelihood.method!r}) biases the estimates by "
            f"{size}, so intervals and tests may not hold their level. {bias.remedy}",
            self.is_irregular,
        )

    def _report_nonconvergence(self) -> None:
        gradient_sizes = np.abs(self.jacobian @ zero_non_finite(self.maximum.point.gradient))
        gradient_sizes /= np.maximum(np.linalg.norm(self.jacobian, axis=1), 1e-300)
        names = self._format_names(gradient_sizes >= gradient_sizes.max() / 2)
        self._record_status(
            "not-converged",
            "No maximum was found, so these values are not estimates. The likelihood was still "
            f"changing with {names}, and may be unbounded. Try "
            "other values in start=, or a simpler model.",
            np.ones(len(self.values), bool),
        )
