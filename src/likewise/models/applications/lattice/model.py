"""`y ~ x + neighbours(row, col)`: autologistic and Gaussian auto-models (Besag 1974, 1975)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.factors import as_factor
from likewise.data.formula.records import Formula, list_columns
from likewise.data.tables import as_frame, get_column, select_complete_rows
from likewise.errors import DataError, ModelError, NotApplicableError, check_choice, check_options
from likewise.inference.model import Term
from likewise.likelihoods.composite.base import hash_components
from likewise.likelihoods.composite.variability import (
    VariabilityEstimator,
    make_neighbour_estimator,
    make_simulation_estimator,
    make_window_estimator,
)
from likewise.models.applications.lattice import graph as graphs
from likewise.models.applications.lattice.likelihood import (
    NO_JOINT_MESSAGE,
    Lattice,
    PseudoLikelihood,
)
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import FormulaModel
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.parameters import Coefficients, Parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

_OPTIONS = ("graph", "cutoff", "interior", "given", "replicate", "variability", "window")
_CONDITIONED_COLUMN = "(given)"
#: With fewer terms the products of neighbouring scores are too noisy.
_MIN_EMPIRICAL_SITES = 400


def build_auto_model(formula: Formula, data: Any, **options: Any) -> AutoModel:
    """Build the auto-model of a formula with a `neighbours(...)` term.

    The option `given` names a boolean column of sites that are conditioned on but have no term.
    """
    term, *others = formula.neighbourhoods
    if others or formula.groups or formula.fields or formula.autoregressions:
        raise ModelError("neighbours(...) goes with fixed terms only, and only once.")
    options = {k: v for k, v in {**options, **term.options}.items() if v is not None}
    check_options(options, [*_OPTIONS, "family"], "option of an auto-model")
    family, replicate = options.get("family", "gaussian"), options.get("replicate")
    check_choice("family of an auto-model", family, ["gaussian", "binomial"])
    if not term.coordinates or ("graph" in options and len(term.coordinates) > 1):
        raise ModelError("Write neighbours(row, col), or neighbours(site) together with graph=.")
    data, extra = as_frame(data), [replicate] if replicate else []
    # Sites whose response is missing still shape the neighbourhoods.
    sites = select_complete_rows(data, [*list_columns(term.coordinates), *extra])
    groups = as_factor(sites.table[replicate]).codes if replicate else 0 * sites.rows
    points, is_conditioned = None, np.zeros(len(groups), bool)
    if "graph" in options:
        labels = term.coordinates[0].evaluate(sites.table)
        options["graph"] = graphs.to_edge_table(options["graph"], labels)
        adjacency, is_conditioned = graphs.build_adjacency(options["graph"], labels, groups)
    else:
        points = np.column_stack([axis.evaluate_numeric(sites.table) for axis in term.coordinates])
        options.setdefault("cutoff", graphs.estimate_spacing(points))
        adjacency = graphs.build_distance_graph(points, groups, options["cutoff"])
    fixed = FixedEffectsModel(formula, data, {"family": family}, extra)
    if fixed.response.trials is not None:
        raise ModelError("The autologistic model needs a response of 0 or 1 at each site.")
    used = np.isin(sites.rows, fixed.rows)
    is_conditioned = is_conditioned | (adjacency @ ~used > 0)
    if incomplete_count := int(is_conditioned[used].sum()):
        fixed.notes.append(
            f"{incomplete_count:,} sites lack a neighbour's value, so are only conditioned on."
        )
    if options.get("interior"):
        is_conditioned |= adjacency.sum(axis=1) < adjacency.sum(axis=1).max()
    if "given" in options:
        flags = get_column(data, options["given"]).iloc[sites.rows]
        if not flags.isin([0, 1]).all():
            raise DataError(f"{options['given']!r} must be true or false in every row.")
        is_conditioned |= flags.to_numpy(bool)
    adjacency, free = adjacency[used][:, used], ~is_conditioned[used]
    if not adjacency[free].nnz:
        raise DataError("No site has a term with neighbours. Check the graph, or raise cutoff=.")
    if is_conditioned.any():
        fixed.table, options["given"] = (
            fixed.table.assign(**{_CONDITIONED_COLUMN: ~free}),
            _CONDITIONED_COLUMN,
        )
    unit = 1 / adjacency.sum(axis=1).mean() if family == "gaussian" else 1.0
    lattice = Lattice(fixed, adjacency, free, unit)
    return AutoModel(lattice, None if points is None else points[used], options)


class AutoModel(FormulaModel):
    """A model on a lattice, stated by its full conditionals."""

    methods = ("pseudo-likelihood",)

    def __init__(self, lattice: Lattice, points: Array | None, options: dict[str, Any]) -> None:
        super().__init__(lattice.fixed)
        self.lattice, self.points, self.options = lattice, points, options
        interaction = Coefficients(["neighbours"], np.array([[lattice.unit]]))
        self.parameters = Parameters([*self.fixed.blocks, interaction])
        self.terms = {**self.terms, "neighbours": Term(["neighbours"], frozenset(["neighbours"]))}
        links = f"{lattice.adjacency.nnz // 2:,} links, {lattice.free.sum():,} conditional terms"
        self.summary_metadata = {**self.summary_metadata, "Graph": links}

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> PseudoLikelihood:
        lattice = self.lattice
        likelihood = PseudoLikelihood(lattice, self.parameters)
        likelihood.component_fingerprint = hash_components(
            self.fixed.response.y[None, lattice.free], 1.0
        )
        estimators: dict[str, Callable[[], VariabilityEstimator]] = {
            "neighbours": partial(
                make_neighbour_estimator, likelihood.compute_site_scores, lattice.adjacency
            ),
            "simulation": partial(make_simulation_estimator, self._simulate_scores, seed),
        }
        if lattice.free.sum() < _MIN_EMPIRICAL_SITES:
            estimators = dict(reversed(estimators.items()))
        if self.points is not None:
            width = self.options.get("window")
            estimators["windows"] = partial(
                make_window_estimator, likelihood.compute_site_scores, self.points, width
            )
        likelihood.select_variability(self.options.get("variability", "auto"), estimators)
        return likelihood

    def _simulate_scores(
        self, x: Array, n: int, rng: np.random.Generator
    ) -> Iterator[tuple[Array, Array]]:
        lattice, size = self.lattice, max(1, 200_000 // self.nobs)
        if lattice.is_centered and not self._has_joint(x):
            # Simulate at an interaction for which the precision is positive definite.
            x = np.append(x[:-1], 0.99 * np.sign(x[-1]) / self._max_scaled_degree)
        for first in range(0, n, size):
            for y in lattice.draw(x, min(size, n - first), rng):
                evaluation = PseudoLikelihood(lattice.with_response(y), self.parameters).evaluate(x)
                yield np.asarray(evaluation.curvature), evaluation.gradient[None]

    @property
    def _max_scaled_degree(self) -> float:
        return float(self.lattice.unit * self.lattice.adjacency.sum(axis=1).max())

    def _has_joint(self, x: Array) -> bool:
        return (
            abs(x[-1]) * self._max_scaled_degree < 1
            or self.lattice.factorize_precision(x) is not None
        )

    def get_warnings(self, x: Array) -> list[str]:
        return [NO_JOINT_MESSAGE] if self.lattice.is_centered and not self._has_joint(x) else []

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        return self.lattice.draw(x, n, rng)

    def with_response(self, response: Array) -> AutoModel:
        other = copy(self)
        other.lattice = self.lattice.with_response(response)
        other.fixed, other.observations = other.lattice.fixed, other.lattice.fixed.observations
        return other

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        return self.fixed.compute_cdf_bounds(x, self.lattice.compute_neighbour_effect(x)[0])

    def predict_latent_effect(
        self, fit: Fit, table: pd.DataFrame, **options: Any
    ) -> tuple[Any, ...]:
        names = list_columns(self.fixed.formula.neighbourhoods[0].coordinates)
        sites = table.reindex(columns=names).to_numpy()
        if not np.array_equal(sites, self.fixed.table[names].to_numpy()):
            raise NotApplicableError(
                "An auto-model predicts each fitted site from its neighbours, not new sites."
            )
        shift, jacobian = self.lattice.compute_neighbour_effect(fit.x)
        return shift, 0.0, 0.0, jacobian

    def compute_marginal_means(self, fit: Fit, factors: Sequence[str], **options: Any) -> Any:
        if not self.lattice.is_centered:
            self.raise_unsupported("marginal means in closed form")
        return super().compute_marginal_means(fit, factors, **options)

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return {"map": _plot_maps} if self.points is not None and self.points.shape[1] == 2 else {}

    def make_recipe(self) -> dict[str, Any]:
        return {"kind": "auto-model", "formula": self.description, "options": self.options}


def _plot_maps(fit: Fit, seed: int | None = 0) -> Figure:
    """Plot the data above a simulation from the fit, to compare their spatial clustering."""
    from likewise.report.plots.lattice import plot_lattice_maps

    model = fit.model
    assert isinstance(model, AutoModel)
    assert model.points is not None
    names = [axis.label for axis in model.fixed.formula.neighbourhoods[0].coordinates]
    simulated = model.simulate(fit.x, 1, make_rng(seed))[0]
    layers = {"Data": model.fixed.response.y, "Simulated from the fit": simulated}
    return plot_lattice_maps(
        layers, model.points, graphs.estimate_spacing(model.points), names, model.observations.name
    )
