"""Predictions from a NumPyro model, by running its function on new data."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from scipy import special

from likewise.data.tables import as_frame
from likewise.errors import (
    DataError,
    ModelError,
    NotApplicableError,
    check_choice,
    format_unknown_name,
)
from likewise.likelihoods.marginal.modes import find_modes
from likewise.models.custom.blocks.integrand import NumPyroIntegrand, compute_site_values
from likewise.models.custom.likelihood import LikelihoodSurface
from likewise.models.custom.posterior import choose_draw_count, sample_latents
from likewise.models.custom.simulation import ResponseLayout
from likewise.models.custom.tracing.binding import BoundCall, get_named_entries, read_data
from likewise.models.custom.tracing.checks import translate_errors
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.densities import (
    destandardise,
    unwrap_distribution,
    with_array_arguments,
)
from likewise.models.custom.tracing.indices import check_indices
from likewise.models.custom.tracing.sites import get_role, get_scan_step
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.parallel import make_rng
from likewise.numerics.reference_distributions import compute_critical_value

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

PREDICT_OPTIONS = ("interval", "level", "site", "latent")


def predict(
    surface: LikelihoodSurface,
    responses: ResponseLayout,
    index: pd.Index,
    fit: Fit,
    data: Any,
    interval: str | None = None,
    level: float = 0.95,
    site: str | None = None,
    latent: str = "fitted",
) -> pd.Series | pd.DataFrame:
    """Predict the mean of the observed sites, or the value of a deterministic `site`.

    Latents are averaged over their posterior, or over their prior for a new row, for an unseen
    group, or with `latent="average"`. `index` labels the fitted rows, for `data=None`.
    """
    check_choice("interval", interval or "confidence", ["confidence", "prediction"])
    check_choice("choice of latent", latent, ["fitted", "average"])
    program, critical_value = responses.program, compute_critical_value(level)
    if site is not None:
        check_choice("site", site, [*program.sites.observed, *program.density.shapes.values])
    targets = [site] if site else list(program.sites.observed)
    if not targets:
        raise NotApplicableError("A prediction needs an observed site, or a site= to report.")
    if interval == "prediction" and site and site not in program.sites.observed:
        raise ModelError(f"A prediction interval is for an observed site, and {site!r} is not one.")
    rows = _NewData(responses, index, data)
    prior_latents = set(program.sites.latents) if latent == "average" else rows.row_latents
    columns: Any = None
    for unseen, row_mask in rows.group_by_unseen_latents():
        forecast = _Predictor(surface, responses, fit, rows.call, targets, prior_latents | unseen)
        result = forecast.columns(interval, level, critical_value)
        if columns is not None and len(result["estimate"]) != len(row_mask):
            raise NotApplicableError("Unseen groups need a prediction with one entry for each row.")
        columns = (
            result
            if columns is None
            else {k: _select_rows(row_mask, result[k], columns[k]) for k in result}
        )
    frame = rows.to_frame(columns)
    if frame["estimate"].isna().all():
        raise DataError(
            "Every prediction is NaN. The function may need its response among the new data, or "
            "its distribution may have no mean."
        )
    return frame if interval else frame["estimate"]


def _select_rows(row_mask: Array, selected: Array, others: Array) -> Array:
    return np.where(row_mask, selected.T, others.T).T


class _NewData:
    """New data, encoded like the fitted data."""

    def __init__(self, responses: ResponseLayout, index: pd.Index, data: Any) -> None:
        self.response_layout, self.program = responses, responses.program
        self.call, self.index = self.program.call, index
        #: For each column of group codes, the rows whose level is not in the fitted data.
        self.unseen_masks: dict[str, Array] = {}
        self.row_latents: set[str] = set()
        self.missing_mask = np.zeros(len(self.index), bool)
        if data is not None:
            self._read_data(data)

    def _read_data(self, data: Any) -> None:
        fitted_data, source = self.call.data, get_named_entries(data)
        by_row = [
            name
            for name, array in fitted_data.arrays.items()
            if len(array) == self.program.row_count
        ]
        for name in by_row:
            if name not in source and name not in self.response_layout.source_names:
                raise DataError(
                    format_unknown_name("column", name, source) + " The new data need it."
                )
        source = {
            n: np.atleast_1d(v) if n in by_row and np.isscalar(v) else v for n, v in source.items()
        }
        new_data = read_data(source, [name for name in fitted_data.entries if name in source])
        lengths = {len(new_data.entries[name]) for name in by_row if name in source}
        if len(lengths) > 1:
            raise DataError(f"The entries of the new data differ in length: {sorted(lengths)}.")
        if isinstance(data, dict):
            self.index = pd.RangeIndex(lengths.pop() if lengths else 1)
        else:
            self.index = as_frame(data).index
        if not len(self.index):
            raise DataError("The data have no rows.")
        entries, self.missing_mask = dict(new_data.entries), np.zeros(len(self.index), bool)
        for name in by_row:
            if name in self.response_layout.source_names and name not in fitted_data.levels:
                shape = len(self.index), *fitted_data.entries[name].shape[1:]
                entries.setdefault(name, np.full(shape, np.nan))
            elif name not in source:
                entries[name] = np.zeros(len(self.index), int)
            else:
                entries[name] = self._encode_column(
                    name, new_data.entries[name], new_data.levels.get(name)
                )
                if name in new_data.missing_masks:
                    self.missing_mask |= (
                        new_data.missing_masks[name].reshape(len(self.index), -1).any(axis=1)
                    )
        self.call = replace(self.call, data=fitted_data.with_entries(entries))
        self.row_latents = self._get_latents_of_length(self.program.row_count)

    def _encode_column(self, name: str, values: Array, labels: list[Any] | None) -> Array:
        fitted_data = self.call.data
        levels, fitted = fitted_data.levels.get(name), fitted_data.entries[name]
        if levels is None and labels is not None:
            raise DataError(f"{name!r} held numbers in the fit, but holds text in the new data.")
        if levels is None:
            if (
                fitted.dtype.kind != "i"
                or fitted.min()
                or not self._get_latents_of_length(fitted.max() + 1)
            ):
                is_integer = fitted.dtype.kind == "i" and (np.nan_to_num(values) % 1 == 0).all()
                return np.nan_to_num(values).astype(int) if is_integer else values
            levels = list(range(fitted.max() + 1))
        raw_values = values if labels is None else np.array([*labels, None], object)[values]
        codes = pd.Index(levels).get_indexer(raw_values.ravel()).reshape(raw_values.shape)
        if (unseen := (codes < 0) & ~pd.isna(raw_values)).any():
            program = self.program
            others = [
                *(s.shape for s in program.sites.params.values()),
                *(a.shape for a in fitted_data.arrays.values()),
            ]
            is_ambiguous = len(levels) in [max(shape, default=0) for shape in others]
            if not self._get_latents_of_length(len(levels)) or is_ambiguous or codes.ndim > 1:
                raise DataError(
                    f"{name!r} has the level {raw_values[unseen][0]!r}, which the fit never saw."
                )
            self.unseen_masks[name] = unseen
        return codes.clip(0)

    def _get_latents_of_length(self, length: int) -> set[str]:
        return {
            name
            for name, s in self.program.sites.latents.items()
            if length == max(s.shape, default=0)
        }

    def group_by_unseen_latents(self) -> list[tuple[set[str], Array]]:
        """Return each set of latents to draw from the prior, with the mask of its rows."""
        flags = np.column_stack([np.zeros(len(self.index), bool), *self.unseen_masks.values()])
        counts = [1 + self.program.call.data.entries[name].max() for name in self.unseen_masks]
        return [
            (
                set().union(
                    *(
                        self._get_latents_of_length(n)
                        for n, is_unseen in zip(counts, pattern[1:], strict=True)
                        if is_unseen
                    )
                ),
                (flags == pattern).all(axis=1),
            )
            for pattern in np.unique(flags, axis=0)
        ]

    def to_frame(self, columns: dict[str, Array]) -> pd.DataFrame:
        shape, index = columns["estimate"].shape, None
        if shape[:1] == (len(self.index),):
            columns = {
                k: _select_rows(self.missing_mask, np.nan * v, v) for k, v in columns.items()
            }
            axes = [self.index, *map(range, shape[1:])]
            index = pd.MultiIndex.from_product(axes) if shape[1:] else self.index
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)


class _Predictor:
    """Predicts `targets` on one data set, with `prior_latents` drawn from their priors."""

    def __init__(
        self,
        surface: LikelihoodSurface,
        responses: ResponseLayout,
        fit: Fit,
        call: BoundCall,
        targets: list[str],
        prior_latents: Collection[str],
    ) -> None:
        self.surface, self.response_layout, self.program = surface, responses, responses.program
        self.fit, self.call, self.targets, self.prior_latents = fit, call, targets, prior_latents
        self.posterior_latents = [
            name for name in self.program.sites.latents if name not in prior_latents
        ]
        self.draw_count, self.rng = (
            choose_draw_count(4 * len(self.program.observed_term_mask)),
            make_rng(fit.seed, 1),
        )
        if self.posterior_latents:
            structure, context = self.surface.get_context(fit.x)
            links, program = structure.links, self.program
            if structure.plan.summation is not None and links is not None:
                is_discrete_link = program.observed_term_mask[links.terms] & (
                    program.support_sizes[links.elements] != 0
                )
                if len(np.unique(np.array(links)[:, is_discrete_link], axis=1).T) > len(
                    np.unique(links.terms[is_discrete_link])
                ):
                    raise NotApplicableError(
                        "An observation depends on several discrete latents, whose joint posterior "
                        "is not kept. Use latent='average'."
                    )
            self.posterior_draws = sample_latents(structure, context, self.draw_count, self.rng)
        self.support: Any = None

    def columns(
        self, interval: str | None, level: float, critical_value: float
    ) -> dict[str, Array]:
        x, parameters = self.fit.x, self.surface.transform.parameters
        mean, count = (
            self._trace_targets(sample=False),
            self.draw_count if self.program.sites.latents else 1,
        )
        latents = self._get_latent_values(x, count)
        first_latents = {name: values[0] for name, values in latents.items()}
        check_indices(mean, (self.surface.transform.to_theta(x), first_latents, np.array(0)))
        draws = self._evaluate_targets(mean, np.tile(x, (count, 1)), latents)
        estimate = draws.mean(axis=0)
        if interval is None:
            return {"estimate": estimate}
        subsample_size = min(count, 512)
        derivatives = approximate_jacobian(
            lambda p: self._evaluate_targets(
                mean, np.tile(p, (subsample_size, 1)), self._get_latent_values(p, subsample_size)
            ).mean(axis=0),
            x,
            1e-4,
            parameters.lower,
            parameters.upper,
        )
        variance = np.einsum(
            "...i,ij,...j->...", derivatives, self.fit.working_covariance, derivatives
        )
        se = np.sqrt(variance + (draws.var(axis=0) if self.posterior_latents else 0))
        if interval == "confidence":
            lower, upper = self._compute_limits(estimate, critical_value * se)
        else:
            points = np.tile(x, (self.draw_count, 1))
            if not self.posterior_latents:
                points = self.rng.multivariate_normal(
                    x, self.fit.working_covariance, self.draw_count, method="eigh"
                )
            points = points.clip(parameters.lower, parameters.upper)
            simulated = self._evaluate_targets(
                self._trace_targets(sample=True),
                points,
                self._get_latent_values(x, self.draw_count),
            )
            if simulated.shape[1:] != estimate.shape:
                raise NotApplicableError(
                    "A category is predicted by its probabilities. Use interval='confidence'."
                )
            lower, upper = np.quantile(
                simulated, [0.5 - level / 2, 0.5 + level / 2], 0, method="inverted_cdf"
            )
        return {"estimate": estimate, "se": se, "lower": lower, "upper": upper}

    def _compute_limits(self, estimate: Array, half_width: Array) -> Array:
        """Return limits that are symmetric on the logit or log scale if the support is bounded."""
        signed = np.multiply.outer([-1, 1], half_width)
        with np.errstate(all="ignore"):
            if self.support in (constraints.boolean, constraints.unit_interval):
                return special.expit(special.logit(estimate) + signed / (estimate * (1 - estimate)))
            if (
                np.ndim(lower_bound := getattr(self.support, "lower_bound", 1)) == 0
                and lower_bound == 0
            ):
                return estimate * np.exp(signed / estimate)
        return estimate + signed

    def _get_latent_values(self, x: Array, n: int) -> dict[str, Array]:
        """Return `n` posterior draws, shifted with their modes if `x` is not the estimate."""
        if not self.posterior_latents:
            return {}
        (structure, context), w = self.surface.get_context(x), self.posterior_draws[:n].copy()
        for part in structure.parts if x is not self.fit.x else ():
            fitted = NumPyroIntegrand(structure, self.surface.get_context(self.fit.x)[1], part)
            fitted_mode = find_modes(fitted, self.posterior_draws[0, part.elements], 1e-9).location
            shifted_mode = find_modes(
                NumPyroIntegrand(structure, context, part), fitted_mode, 1e-9
            ).location
            w[:, part.elements] += shifted_mode - fitted_mode
        values = structure.program.density.map(compute_site_values, context[1:], [w])
        return {name: values[name] for name in self.posterior_latents}

    def _evaluate_targets(
        self, traced: TracedFunction, points: Array, latents: dict[str, Array]
    ) -> Array:
        rows = [self.surface.transform.to_theta(points), latents, np.arange(len(points))]
        result = traced.map(_call_on_row, None, rows, max_batch_size=len(points))
        return self.response_layout.join(result, 1) if len(result) > 1 else result[self.targets[0]]

    def _trace_targets(self, sample: bool) -> TracedFunction:
        program, n = self.program, self.draw_count
        scores = special.ndtri((self.rng.permutation(n) + 0.5) / n)

        def run(theta: Any, latents: dict[str, Any], k: Any) -> dict[str, Any]:
            def value(site: dict[str, Any]) -> Any:
                name, step = site["name"], get_scan_step(site)
                if site["type"] == "param":
                    return program.get_parameter(name, theta)
                if name in latents:
                    return latents[name] if step is None else latents[name][step]
                if name not in self.prior_latents or step is not None or get_role(site) != "latent":
                    return None
                base = unwrap_distribution(site).base
                if type(base) not in (dist.Normal, dist.LogNormal, dist.MultivariateNormal):
                    return None
                # Every element cycles through the same normal scores, which reduces variance.
                shifts = self.rng.integers(n, size=site["fn"].shape(site["kwargs"]["sample_shape"]))
                z = jnp.asarray(scores)[(k + shifts) % n]
                return biject_to(base.support)(destandardise(base, z)[0])

            model = handlers.substitute(self.call, substitute_fn=value)
            with handlers.seed(rng_seed=jax.random.key(k)):
                trace = handlers.trace(model).get_trace()
                return {name: self._get_target_value(trace[name], sample) for name in self.targets}

        with translate_errors():
            examples = {
                name: np.zeros(s.shape, s.dtype)
                for name, s in program.density.shapes.values.items()
                if name in self.posterior_latents
            }
            return TracedFunction(run, np.zeros(program.size), examples, np.array(0))

    def _get_target_value(self, site: dict[str, Any], sample: bool) -> Any:
        if site["name"] not in self.program.sites.observed:
            return site["value"]
        base = unwrap_distribution(site).base
        shape = np.broadcast_shapes(jnp.shape(site["value"]), base.shape())
        if sample:
            return base.expand(shape[: len(shape) - base.event_dim]).sample(numpyro.prng_key())
        if isinstance(base, dist.CategoricalProbs | dist.CategoricalLogits):
            self.support = constraints.unit_interval
            return jnp.broadcast_to(base.probs, (*shape, base.probs.shape[-1]))
        self.support = base.support if len(self.targets) == 1 else None
        try:
            return jnp.broadcast_to(with_array_arguments(base).mean, shape)
        except NotImplementedError:
            raise NotApplicableError(
                f"NumPyro has no mean for {site['name']!r}. Name what to predict with "
                "numpyro.deterministic, and pass it as site=."
            ) from None


def _call_on_row(function: Callable[..., Any], _: None, *row: Any) -> Any:
    return function(*row)
