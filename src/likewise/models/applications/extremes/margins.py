"""GEV margins with covariates, their likelihood, and their return levels."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from likewise.data.formula.records import Formula
from likewise.errors import DataError
from likewise.inference.model import Term
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.composite.margins import Margins
from likewise.models.formula.predictors import LinearDesign
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Block, Coefficients, Parameters, Positive

GEV_PARAMETERS = ("location", "scale", "shape")


class GevRegression:
    """Linear predictors for the location, log scale and shape. x = 0 is a Gumbel moment fit."""

    def __init__(self, formulas: Mapping[str, Formula], table: pd.DataFrame, y: Array) -> None:
        prefixes = "location:", "log_scale:", "shape:"
        self.designs = [
            LinearDesign(formulas[part], table, prefix)
            for part, prefix in zip(GEV_PARAMETERS, prefixes, strict=True)
        ]
        location, scale, shape = self.designs
        residuals = y - location.offset - location.matrix @ location.project(y)
        gumbel_scale = float(residuals.std()) * np.sqrt(6) / np.pi
        if not gumbel_scale > 1e-12 * np.abs(y).max():
            raise DataError("The maxima are constant, or the location's terms fit them exactly.")
        location.recentre(location.project(y - np.euler_gamma * gumbel_scale), gumbel_scale)
        scale.recentre(scale.project(np.full(len(y), np.log(gumbel_scale))), 1.0)
        shape.recentre(np.zeros(len(shape.names)), 0.3)
        self.blocks = [
            _build_block(*entry) for entry in zip(GEV_PARAMETERS, self.designs, strict=True)
        ]
        self.size = sum(len(design.names) for design in self.designs)
        self.design, self.offset = self._stack_designs([(d.matrix, d.offset) for d in self.designs])

    @property
    def terms(self) -> dict[str, Term]:
        return {name: term for design in self.designs for name, term in design.terms.items()}

    @property
    def aliased(self) -> list[str]:
        return [name for design in self.designs for name in design.aliased]

    @property
    def columns(self) -> list[str]:
        return [name for design in self.designs for name in design.formula.fixed_columns]

    def build_margins(self, y: Array) -> Margins:
        return Margins(partial(_to_gumbel, y), self.design, self.offset)

    def values(self, x: Array, gumbel: Array) -> Array:
        """Return the responses (..., rows) that have the standard Gumbel values `gumbel`."""
        return from_gumbel(gumbel, self.offset + x[: self.size] @ self.design)[0]

    def build_design(self, table: pd.DataFrame) -> tuple[Array, Array]:
        """Return the design (3, p, rows) and offset of `table`, with NaN if not estimable."""
        coded = [design.encode_rows(table) for design in self.designs]
        return self._stack_designs(
            [(m, np.where(is_estimable, offset, np.nan)) for m, offset, is_estimable in coded]
        )

    def get_warnings(self, x: Array) -> list[str]:
        min_shape = (self.offset[2] + x[: self.size] @ self.design[2]).min()
        note = (
            f"The shape falls to {min_shape:.2f}. Below -0.5 the usual errors and tests do not "
            "hold, and below -1 the likelihood has no maximum."
        )
        return [note] if min_shape < -0.5 else []

    def _stack_designs(self, parts: list[tuple[Array, Array | float]]) -> tuple[Array, Array]:
        rows, first = len(parts[0][0]), 0
        design, offsets = np.zeros((3, self.size, rows)), np.zeros((3, rows))
        for k, (matrix, offset) in enumerate(parts):
            design[k, first : first + matrix.shape[1]], offsets[k] = matrix.T, offset
            first += matrix.shape[1]
        return design, offsets


def _build_block(name: str, design: LinearDesign) -> Block:
    """Build a parameter block. With no covariates it is named `name`, and scale is not logged."""
    if design.names != [f"{design.prefix}Intercept"] or design.formula.offsets:
        return design.make_block()
    if name == "scale":
        return Positive(name, float(np.exp(design.origin[0])))
    return Coefficients([name], design.basis, design.origin)


def _to_gumbel(y: Array, predictors: Array) -> tuple[Array, Array]:
    location, log_scale, shape = predictors
    precision = np.exp(-log_scale)
    t = (y - location) * precision
    w = np.where(shape > -1, shape * t, np.nan)
    is_small, inverse = np.abs(w) < 1e-3, 1 / (1 + w)
    # The derivative of log1p(w) / w, from which that ratio follows without a division.
    d_ratio = np.where(
        is_small, -1 / 2 + w * (2 / 3 - w * (3 / 4 - w * 4 / 5)), (inverse - np.log1p(w) / w) / w
    )
    u = t * (inverse - w * d_ratio)
    jacobian = np.array([-precision * inverse, -t * inverse, t * t * d_ratio])
    d_log_jacobian = -shape * jacobian - [0 * u, np.ones(len(u)), u]
    return np.array([u, -log_scale - shape * u]), np.array([jacobian, d_log_jacobian])


def from_gumbel(u: Array | float, predictors: Array) -> tuple[Array, Array]:
    """Return GEV values, and their derivatives in the location, log scale and shape."""
    location, log_scale, shape = predictors
    w, scale = shape * u, np.exp(log_scale)
    with np.errstate(all="ignore"):
        ratio = np.where(w == 0, 1, np.expm1(w) / w)
        d_ratio = np.where(np.abs(w) < 1e-4, 1 / 2 + w * (1 / 3 + w / 8), (np.exp(w) - ratio) / w)
    excess = scale * u * ratio
    return location + excess, np.array([np.ones_like(excess), excess, scale * u * u * d_ratio])


class GevLikelihood(Likelihood):
    """The likelihood of independent GEV maxima."""

    def __init__(self, margins: Margins, parameters: Parameters) -> None:
        self.margins, self.parameters = margins, parameters

    def get_starts(self) -> Array:
        return np.zeros((1, self.margins.size))

    def evaluate(self, x: Array) -> Evaluation:
        with np.errstate(all="ignore"):
            (u, log_jacobian), (jacobian, d_log_jacobian) = self.margins.evaluate(x)
            tail = np.exp(-u)
            value = np.sum(log_jacobian - u - tail)
            second_order = self.margins.compute_weighted_hessian(
                x, np.array([tail - 1, np.ones(len(u))])
            )
            curvature = jacobian * tail @ jacobian.T - second_order
            gradient = jacobian @ (tail - 1) + d_log_jacobian.sum(axis=1)
        is_finite = np.isfinite(value) and np.isfinite(curvature).all()
        return Evaluation(float(value) if is_finite else -np.inf, gradient, curvature)

    def compute_scores(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            (u, _), (jacobian, d_log_jacobian) = self.margins.evaluate(x)
        return (jacobian * np.expm1(-u) + d_log_jacobian).T
