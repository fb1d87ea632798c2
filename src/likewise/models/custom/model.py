"""The `Model` for a NumPyro function or a plain JAX log-likelihood."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Never

import numpy as np
import pandas as pd

from likewise.errors import ModelError, check_choice, check_options, format_truncated_list
from likewise.inference.model import Model, Observations, Term
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.marginal.integrands import JointIntegrand
from likewise.likelihoods.marginal.method_selection import METHODS, make_marginal_likelihood
from likewise.models.custom import prediction
from likewise.models.custom.blocks.integrand import build_joint
from likewise.models.custom.blocks.probing import perturb_parameters
from likewise.models.custom.blocks.structure import BlockStructure, find_structure
from likewise.models.custom.coordinates.parameter_transform import (
    ParameterTransform,
    flatten_by_element,
    get_initial_theta,
    get_parameter_names,
    make_element_names,
)
from likewise.models.custom.coordinates.pilot import run_pilot_fit
from likewise.models.custom.coordinates.scaling import is_nonsmooth_at
from likewise.models.custom.evidence import EvidenceLikelihood
from likewise.models.custom.likelihood import (
    ExactLikelihood,
    GaussianLatentLikelihood,
    LikelihoodSurface,
    NumPyroLatentModel,
)
from likewise.models.custom.posterior import build_latent_table, sample_latents
from likewise.models.custom.simulation import ResponseLayout
from likewise.models.custom.stacked import evaluate_stacked
from likewise.models.custom.tracing.program import Program
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective
from likewise.numerics.parallel import make_rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit
    from likewise.inference.higher_order.canonical import CanonicalParameter

_MAX_DERIVED_SIZE = 100
#: Above this operation count, a summary reports Wald intervals instead of profile intervals.
_MAX_PROFILE_WORK = 1e5


class NumPyroModel(Model):
    """A traced user-defined function, bound to its data.

    The working coordinates are the natural ones until `fit` makes a rescaled copy. `function` and
    `options` are the user's arguments. `kept` marks the rows that remain after missing values were
    dropped, and `index` labels the input rows.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        program: Program,
        kept: Array | None = None,
        index: pd.Index | None = None,
    ) -> None:
        self.function, self.options, self.program = function, options, program
        self.response, self.response_layout = program.response, ResponseLayout(program)
        self.description = getattr(getattr(function, "func", function), "__name__", "model")
        self.methods = ["exact"] * (program.is_gaussian or not program.continuous_latents)
        self.methods += METHODS if program.continuous_latents else ()
        self.nobs = int(program.used_rows.sum())
        self._set_observations(kept, index)
        sites = program.sites.params
        self.terms = {
            name: Term(names)
            for name, site in sites.items()
            if site.shape and (names := get_parameter_names(site))
        }
        self.summary_metadata = {
            f"Codes of {name}": ", ".join(f"{level} = {k}" for k, level in enumerate(levels))
            for name, levels in program.call.data.levels.items()
            if len(levels) <= 6
        }
        if latents := program.sites.latents:
            descriptions = [
                f"{name} ({np.prod(site.shape, dtype=int):,})" for name, site in latents.items()
            ]
            self.summary_metadata["Latents"] = format_truncated_list(descriptions, 6)
        self._structure: BlockStructure | None = None
        self._probed_thetas: list[Array] = []
        self.start: Array
        self.set_transform(ParameterTransform.identity(sites), get_initial_theta(sites))
        if options.get("start"):
            self.start = self.parameters.parse_values(
                self.flatten_values(options["start"]), self.start
            )

    def set_transform(self, transform: ParameterTransform, start: Array) -> None:
        """Set the working coordinates to `transform`, and the starting point to `start`."""
        self.transform, self.start, self.parameters = transform, start, transform.parameters
        density = self.program.density
        depends_on_latents = density.get_dependence(1).values
        self.derived = {
            element: partial(_evaluate_derived, self.program, transform, name, k)
            for name, shape in density.shapes.values.items()
            if not depends_on_latents[name] and shape.size <= _MAX_DERIVED_SIZE
            for k, element in enumerate(make_element_names(name, shape.shape))
        }

    def fit(
        self,
        method: str | None = None,
        *,
        start: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **unknown: Never,
    ) -> Fit:
        check_options(unknown, ("start", "fixed", "seed"), "option of fit")
        if method in self.alternative_model_factories:
            return Model.fit(self, method, start=start, fixed=fixed, seed=seed)
        check_choice("method", method or "auto", ["auto", *self.methods])
        start, fixed = (
            self._merge_fit_defaults("start", start),
            self._merge_fit_defaults("fixed", fixed),
        )
        model = self
        while True:
            model = model.rescale_from_pilot(start, fixed)
            model.fit_defaults = {**self.fit_defaults, "start": None}
            fit = Model.fit(model, method, fixed=fixed, seed=seed)
            structure = model._structure
            if structure is None or not structure.is_contradicted(model.transform.to_theta(fit.x)):
                return fit
            if len(model._probed_thetas) > 6:
                raise ModelError(
                    "The dependence structure of the latents changes with the parameters."
                )
            model = copy(model)
            model.get_structure(model.transform.to_theta(fit.x))
            model.set_transform(self.transform, self.start)

    def rescale_from_pilot(
        self, start: Mapping[str, Any], fixed: Mapping[str, Any]
    ) -> NumPyroModel:
        """Return a copy whose coordinates and starting point come from a pilot fit."""
        model, parameters = copy(self), self.parameters
        if not parameters.size:
            return model
        indices = self.transform.theta_indices
        fixed_values = {
            name: value for name, value in self.flatten_values(fixed).items() if name in indices
        }
        theta = self.transform.to_theta(
            parameters.parse_values(self.flatten_values(start) | fixed_values, self.start)
        )
        fixed_mask = np.isin(np.arange(len(theta)), [indices[name] for name in fixed_values])
        identity = ParameterTransform.identity(self.program.sites.params)
        for _ in range(8):
            structure = model.get_structure(theta)
            surface = LikelihoodSurface(structure, identity, self.response, theta)
            surface = run_pilot_fit(
                surface,
                theta,
                fixed_mask,
                self.program.call.data.compute_typical_values(),
                make_rng(0),
            )
            theta = surface.transform.to_theta(surface.start)
            if model.get_structure(theta) is structure:
                break
        model.set_transform(surface.transform, surface.start)
        return model

    def flatten_values(self, values: Mapping[str, Any]) -> dict[str, float]:
        return flatten_by_element(self.program.sites.params, values)

    def get_structure(self, theta: Array) -> BlockStructure:
        """Return the block structure, detecting it again if it is not valid at `theta`."""
        structure = self._structure
        if structure is None or not structure.is_valid_at(theta, self.response):
            self._probed_thetas = [
                theta,
                perturb_parameters(theta, self.transform.limits),
                *self._probed_thetas[:6],
            ]
            thetas = self._probed_thetas if len(theta) else [theta]
            structure = self._structure = find_structure(self.program, thetas, self.response)
        return structure

    def make_surface(self, x: Array) -> LikelihoodSurface:
        return LikelihoodSurface(
            self.get_structure(self.transform.to_theta(x)), self.transform, self.response, x
        )

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        surface = self.make_surface(self.start)
        if not surface.structure.parts:
            return ExactLikelihood(surface)
        marginal, size = NumPyroLatentModel(surface), self.parameters.size
        likelihood: Likelihood
        if method == "exact" or (method == "auto" and self.program.is_gaussian):
            likelihood = GaussianLatentLikelihood(marginal)
        elif method in ("auto", "monte-carlo") and not size:
            likelihood = EvidenceLikelihood(self, method, seed)
        else:
            likelihood = make_marginal_likelihood(marginal, method, seed)
        likelihood.is_expensive |= (
            marginal.evaluation_cost * (size * marginal.block_dim) ** 2 > _MAX_PROFILE_WORK
        )
        return likelihood

    def get_warnings(self, x: Array) -> list[str]:
        if (
            self.program.continuous_latents
            or not len(x)
            or not is_nonsmooth_at(self.make_surface(x), x)
        ):
            return []
        return [
            "The log-likelihood is not differentiable at the estimates. A corner from abs or "
            "maximum, or a support that depends on a parameter, can cause this. Standard errors "
            "require smoothness: use softplus or the like, or set that parameter with fixed=."
        ]

    def describe_sample(self) -> SampleStructure | None:
        return None if self.program.sites.latents else SampleStructure(self.nobs)

    def build_joint_density(self, x: Array) -> JointIntegrand | None:
        return (
            build_joint(*self.make_surface(x).get_context(x))
            if self.program.sites.latents
            else None
        )

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        if self.response_entry and not self.program.sites.factors:
            self.raise_unsupported("a response that is the values of its observed sites")
        return self.response_layout.draw(self.transform.to_theta(x), n, rng)

    def with_response(self, response: Array) -> NumPyroModel:
        model = copy(self)
        if self.response_entry is None:
            model.response = self.response_layout.split(response)
        else:
            call = self.program.call
            data = call.data.with_entries({self.response_entry: np.asarray(response)})
            model.program = Program(replace(call, data=data))
            model.response, model.response_layout = (
                model.program.response,
                ResponseLayout(model.program),
            )
            model._structure = None
        model.observations = replace(self.observations, values=np.asarray(response))
        return model

    def make_replicate_objective(
        self, responses: Array, method: str, seed: int | None
    ) -> Objective:
        surface = self.make_surface(self.start)
        if surface.structure.parts or self.program.has_unbounded_latents or self.response_entry:
            return super().make_replicate_objective(responses, method, seed)
        return lambda points, rows: surface.evaluate_replicates(
            points, self.response_layout.split(responses[rows], 1)
        )

    def make_replicate_evaluator(
        self, responses: Array, method: str, seed: int | None
    ) -> Callable[[Array], Evaluation]:
        surface = self.make_surface(self.start)
        if (
            len(surface.structure.closed_form_blocks)
            or self.program.has_unbounded_latents
            or self.response_entry
        ):
            return super().make_replicate_evaluator(responses, method, seed)
        split_responses = self.response_layout.split(responses, 1)
        return lambda x: evaluate_stacked(
            NumPyroLatentModel(surface), x, split_responses, method == "quadrature"
        )

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        """Return P(Y < y) and P(Y <= y) given one posterior draw of the latents.

        Conditioning on a draw makes the residuals exactly pivotal.
        """
        if not self.program.sites.observed:
            self.raise_unsupported("a distribution function")
        structure, context = self.make_surface(x).get_context(x)
        w = sample_latents(structure, context, 1, make_rng(0))[0]
        cdf_limits = self.response_layout.cdf_function(context.theta, w, self.response)
        below, at_or_below = self.response_layout.join(
            {k: np.moveaxis(v, -1, 0) for k, v in cdf_limits.items()}, 1
        )
        return below, at_or_below

    def build_canonical_parameter(
        self, x: Array, responses: Array | None = None, mean: bool = False
    ) -> CanonicalParameter | None:
        from likewise.models.custom.pivots import build_site_canonical

        if responses is None:
            response = {name: values[None] for name, values in self.response.items()}
        else:
            response = self.response_layout.split(responses, 1)
        return build_site_canonical(self.program, self.transform, x, response, mean)

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        check_options(options, prediction.PREDICT_OPTIONS, "option of predict")
        index = self.get_row_labels(self.program.row_count)
        return prediction.predict(
            self.make_surface(fit.x), self.response_layout, index, fit, data, **options
        )

    def predict_latent(self, fit: Fit) -> pd.DataFrame:
        if not self.program.sites.latents:
            self.raise_unsupported("latent variables")
        return build_latent_table(*self.make_surface(fit.x).get_context(fit.x), make_rng(fit.seed))

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return {"latent": _plot_caterpillars} if self.program.sites.latents else {}

    def make_recipe(self) -> dict[str, Any]:
        transform, data = self.transform, self.program.call.data
        recipe = {
            "kind": "written",
            "options": {name: value for name, value in self.options.items() if value is not None},
            "coordinates": [
                transform.origin,
                transform.basis,
                transform.open_mask,
                transform.caps,
                self.start,
            ],
            "bare": getattr(self.program.call.function, "bare", False),
            "check": [self.program.row_count, self.compute_checksum()],
        }
        return recipe if self.table is not None else recipe | {"data": data.decode_entries()}

    def compute_checksum(self) -> float:
        """Return the log density at the starting point, to detect a changed function on loading."""
        return float(
            self.program.compute_signature(self.transform.to_theta(self.start), self.response).sum()
        )

    def _set_observations(self, kept: Array | None, index: pd.Index | None) -> None:
        data, observed = self.program.call.data, self.program.sites.observed
        row_count = self.program.row_count
        rows, notes = np.arange(row_count), []
        if kept is not None:
            notes.append(f"Dropped {(~kept).sum():,} of {len(kept):,} rows with missing values.")
            rows = np.flatnonzero(kept) if kept.sum() == row_count else rows
        if self.nobs < row_count:
            notes.append(
                f"Dropped {row_count - self.nobs:,} of {row_count:,} rows that are masked."
            )
        self.notes = notes
        if (
            data.entries
            and all(np.shape(v) == (row_count,) for v in data.arrays.values())
            and len(data.arrays) == len(data.entries)
        ):
            self.table = pd.DataFrame(data.decode_entries(), rows if index is None else index[rows])
        name = self.options.get("response") or (None if observed else "y")
        #: The entry of the data that is the response, if the observed sites do not say.
        self.response_entry = name if name in data.arrays else None
        if name in data.arrays:
            values = data.arrays[name]
            is_discrete = bool((values % 1 == 0).all())
            self.observations = Observations(name, values, rows, discrete=is_discrete)
        elif self.options.get("response"):
            raise ModelError(f"response={name!r} is not an array that the function reads.")
        else:
            observed_values = {name: site.values for name, site in observed.items()}
            has_response = (
                observed and not self.program.sites.factors and len(self.response) == len(observed)
            )
            self.observations = Observations(
                ", ".join(list(observed)[:3]),
                self.response_layout.join(observed_values) if has_response else np.empty(0),
                rows,
                discrete=all(site.is_discrete for site in observed.values()),
                mask=self.response_layout.get_mask() if has_response else None,
            )


def _evaluate_derived(
    program: Program, transform: ParameterTransform, name: str, index: int, x: Array
) -> float:
    arguments = transform.to_theta(x), np.zeros(len(program.support_sizes)), program.response
    return float(program.density.run(_select_small_values, *arguments)[name].flat[index])


def _select_small_values(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    return {
        name: v for name, v in function(*arguments).values.items() if v.size <= _MAX_DERIVED_SIZE
    }


def _plot_caterpillars(fit: Fit) -> Figure:
    from likewise.report.plots.caterpillar import plot_caterpillars

    sites = fit.latent().groupby("site", sort=False)
    return plot_caterpillars({str(name): frame for name, frame in list(sites)[:6]})
