"""User-defined composite likelihoods, with components written in JAX."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from likewise.data.formula.factors import as_factor, require_numeric
from likewise.data.tables import Sample, as_frame, select_complete_rows
from likewise.errors import ModelError, NotApplicableError, check_options
from likewise.inference.quantities import resolve_quantities
from likewise.likelihoods.composite import traces
from likewise.likelihoods.composite.components import batch_groups_by_size
from likewise.likelihoods.composite.weights import compute_optimal_weights
from likewise.models.custom.build import Bounds, LogLikelihood
from likewise.models.custom.composite.base import ComponentModel
from likewise.models.custom.composite.layout import ComponentLayout
from likewise.models.custom.composite.likelihood import ComponentLikelihood
from likewise.models.custom.composite.terms import ComponentTerms, map_components
from likewise.models.custom.coordinates.parameter_transform import ParameterTransform
from likewise.models.custom.tracing.binding import Columns, read_data
from likewise.models.custom.tracing.checks import translate_errors
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

_SELECTION_OPTIONS = ("cutoff", "neighbours", "block")
_MAX_REPLICATE_ROWS = 2000


def composite(
    function: Callable[..., Any],
    data: Any,
    *,
    start: Mapping[str, ArrayLike] | None = None,
    bounds: Bounds | None = None,
    components: Literal["independence", "pairwise", "blocks", "full"]
    | Sequence[int | Sequence[int]]
    | None = None,
    weights: ArrayLike | Callable[[Columns], ArrayLike] | None = None,
    replicate: str | bool | None = None,
    site: str | Sequence[str] | None = None,
    cutoff: float | None = None,
    neighbours: int | None = None,
    block: str | int | None = None,
    response: str | None = None,
    simulate: Callable[[dict[str, Any], np.random.Generator], ArrayLike] | None = None,
    variability: Literal["auto", "replicates", "exact", "simulation", "windows"] = "auto",
    window: float | None = None,
    **unknown_options: Any,
) -> CompositeModel:
    """Build a weighted sum of marginal or conditional log-likelihoods from a JAX function.

    The variance of the score requires one of `replicate`, a Gaussian model, `simulate` or `site`.

    Parameters
    ----------
    function : callable
        With `components`, `function(params, rows)` returns the log density of the rows of one
        component, or their Gaussian `(mean, covariance)`. Without, `function(params, data)`
        returns all the terms.
    data : table or mapping
        A table, or without `components` also a mapping of arrays.
    start : mapping
        The name and initial value, scalar or array, of each parameter. Required.
    bounds : mapping, optional
        `(lower, upper)` by parameter name. None is an open end.
    components : {"independence", "pairwise", "blocks", "full"} or list of tuples, optional
        The rows of each component. A tuple holds row indices within a replicate.
    weights : array_like or callable, optional
        One weight for each component, one for each component of a replicate, or a function of
        the components' rows. Weights may be negative. The default is 1.
    replicate : str or bool, optional
        The column that labels independent replicates. Without `components`, True means that the
        first axis of the terms indexes them.
    site : str or list of str, optional
        The columns of coordinates or times.
    cutoff : float, optional
        With `components="pairwise"`, the maximum distance within a pair.
    neighbours : int, optional
        With `components="pairwise"`, the number of nearest rows paired with each row.
    block : str or int, optional
        With `components="blocks"`, a column of block labels or the maximum rows in a block.
    response : str, optional
        The response column. The default is "y".
    simulate : callable, optional
        `simulate(params, rng)` returns a new response.
    variability : {"auto", "replicates", "exact", "simulation", "windows"}, default "auto"
        The estimator of the variance of the score. "auto" selects the best that applies.
    window : float, optional
        The window width for `variability="windows"`, in the units of `site`.
    **unknown_options
        Any other keyword raises `ModelError`, which suggests the closest valid name.

    Returns
    -------
    CompositeModel
        The model, with the methods `fit`, `using` and `compute_optimal_weights`.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> import likewise as lw
    >>> def moments(params, rows):
    ...     correlation = params["rho"] + (1 - params["rho"]) * jnp.eye(len(rows["Days"]))
    ...     return params["mean"], params["sd"] ** 2 * correlation
    >>> model = lw.models.composite(
    ...     moments,
    ...     lw.dataset("sleepstudy"),
    ...     response="Reaction",
    ...     replicate="Subject",
    ...     components="pairwise",
    ...     start={"mean": 250, "sd": 50, "rho": 0.2},
    ...     bounds={"sd": (0, None), "rho": (-0.1, 1)},
    ... )
    >>> round(float(model.fit().params["mean"]), 1)
    298.5
    """
    options = {name: value for name, value in locals().items() if name in _OPTIONS}
    data = unknown_options.pop("saved_arrays", data)
    saved = unknown_options.pop("saved_chart", None)
    check_options(unknown_options, _OPTIONS)
    if not callable(function) or not (simulate is None or callable(simulate)):
        raise ModelError("function(params, data) and simulate(params, rng) must be callable.")
    options["site"] = [site] if isinstance(site, str) else list(site or [])
    model = (_build_from_terms if components is None else _build_from_rows)(function, data, options)
    if saved is not None:
        *coordinates, point, rows, signature = saved
        model.set_transform(ParameterTransform(model.program.sites.params, *coordinates), point)
        if rows == model.nobs and not np.isclose(model.compute_checksum(), signature, 1e-8):
            raise ModelError(f"{model.description} is not the function of this fit.")
    return model


_OPTIONS = list(composite.__kwdefaults__ or ())


def _build_from_terms(
    function: Callable[..., Any], data: Any, options: dict[str, Any]
) -> CompositeModel:
    if supplied := [name for name in _SELECTION_OPTIONS if options[name] is not None]:
        raise ModelError(f"{supplied[0]}= needs components=.")
    replicate, site = options["replicate"], options["site"]
    labels = (*site, *([replicate] if isinstance(replicate, str) else []))
    response = _get_response_name(options) if options["simulate"] else options["response"]
    terms = ComponentTerms(function, None, options["weights"], response, labels)
    model = CompositeModel(terms, data, options)
    shape, entries = model.shape, model.program.call.data.entries
    for name in labels:
        if np.shape(entries[name]) != shape[:1]:
            raise ModelError(
                f"{name!r} has shape {np.shape(entries[name])} and the function's terms {shape}. "
                "There must be one label for each entry of their first axis."
            )
    leading_indices = np.repeat(np.arange(shape[0]), np.prod(shape[1:], dtype=int))
    if isinstance(replicate, str):
        model.groups = as_factor(entries[replicate]).codes[leading_indices]
    elif replicate:
        model.groups = leading_indices
    if site:
        model.points = np.column_stack([require_numeric(entries[name], name) for name in site])[
            leading_indices
        ]
    return model


def _build_from_rows(
    function: Callable[..., Any], data: Any, options: dict[str, Any]
) -> CompositeModel:
    replicate, site, block = options["replicate"], options["site"], options["block"]
    table, read_columns = as_frame(data), dict[str, None]()
    labels = [*site, *(name for name in (replicate, block) if isinstance(name, str))]
    if replicate is True:
        raise ModelError("With components=, replicate= names the column that labels replicates.")

    def build_layout(sample: Sample) -> ComponentLayout:
        used = sample.table
        groups = as_factor(used[replicate]).codes if replicate else np.zeros(len(used), int)
        points = [require_numeric(np.asarray(used[name]), name) for name in site]
        selectors = {name: options[name] for name in _SELECTION_OPTIONS}
        selectors["block"] = as_factor(used[block]).codes if isinstance(block, str) else block
        coordinates = np.column_stack(points) if site else None
        return ComponentLayout.from_components(
            options["components"], groups, coordinates, **selectors
        )

    def columns(sample: Sample) -> Columns:
        source = dict(sample.table.items())
        return Columns(
            source, lambda n: read_columns.setdefault(n) or read_data(source, [n]).entries[n]
        )

    def returns_moments(sample: Sample, members: Array) -> bool:
        start = LogLikelihood.from_function(function, options["start"], {}, False).start
        params = Columns(start, lambda name: jax.numpy.asarray(start[name], float))
        with translate_errors():
            trace = TracedFunction(
                lambda: map_components(function, params, columns(sample), members[:, :1])
            )
        return isinstance(trace.shapes, tuple)

    # A first run shows which columns the function reads, and so which rows are complete.
    sample = select_complete_rows(table, labels)
    sample = replace(sample, table=table.iloc[sample.rows])
    layout = build_layout(sample)
    is_gaussian = returns_moments(sample, layout.members[0])
    response = (
        _get_response_name(options) if is_gaussian or options["simulate"] else options["response"]
    )
    if callable(options["weights"]):
        with translate_errors():
            options["weights"](Columns(table, lambda n: columns(sample)[n][layout.members[0]]))
    complete = select_complete_rows(
        table, dict.fromkeys([*read_columns, *labels, *filter(None, [response])])
    )
    layout = layout if len(complete.rows) == len(sample.rows) else build_layout(complete)
    entries = columns(complete)
    weights = layout.resolve_weights(
        options["weights"], lambda m: Columns(entries, lambda n: entries[n][m])
    )
    model = CompositeModel(
        ComponentTerms(function, layout.members, weights, response), complete.table, options
    )
    model.layout, model.groups, model.points = layout, layout.replicate_codes, layout.centres
    model.table, model.notes, model.nobs = complete.table, complete.notes, len(complete.rows)
    model.observations = replace(model.observations, rows=complete.rows)
    sizes = np.bincount(layout.groups).astype(float)
    is_within_budget = (sizes @ sizes) * model.parameters.size <= traces.MAX_ENTRIES
    if is_gaussian and is_within_budget and sizes.max() <= _MAX_REPLICATE_ROWS:
        try:
            returns_moments(complete, batch_groups_by_size(layout.groups)[-1])
            model.replicate_batches = batch_groups_by_size(layout.groups)
        except ModelError:
            pass  # The function was written for components of one size.
    return model


def _get_response_name(options: Mapping[str, Any]) -> str:
    return options["response"] or "y"


class CompositeModel(ComponentModel):
    """A composite likelihood with a user-defined log density for each component."""

    def using(self, **changes: Any) -> CompositeModel:
        """Return this model rebuilt with other components, weights or options."""
        options = dict(self.options) | (
            dict.fromkeys((*_SELECTION_OPTIONS, "weights")) if "components" in changes else {}
        )
        other = composite(self.function, self.data, **{**options, **changes})
        other.fit_defaults = self.fit_defaults
        return other

    def optimal_weights(self, params: Any, target: Any = None, seed: int | None = 0) -> pd.Series:
        """Return the weights that minimise the variance of `target` at `params`.

        There is one for each component of a replicate. With several targets, or by default all the
        parameters, they minimise the determinant of the covariance matrix.
        """
        model = self if self.options["weights"] is None else self.using(weights=None)
        x, names = model.at(params).x, model.parameters.names if target is None else target
        gradients = np.array(
            [quantity.gradient(x) for quantity in resolve_quantities(model, names, x)]
        )
        best = compute_optimal_weights(
            model.likelihood(seed=seed).compute_component_covariance(x), gradients
        )
        return pd.Series(best, pd.Index(model.patterns[1], tupleize_cols=False), name="weight")

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> ComponentLikelihood:
        return ComponentLikelihood(self, seed)

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        self.raise_unsupported("a distribution function")

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.DataFrame:
        self.raise_unsupported("prediction")

    def make_recipe(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if value is not None}
        if self.simulator is not None:
            raise NotApplicableError("Cannot save simulate=: a saved file contains only data.")
        if "weights" in options:
            options["weights"] = self.weights.reshape(self.shape)
        if self.table is None:
            options["saved_arrays"] = self.program.call.data.decode_entries()
        transform = self.transform
        options["saved_chart"] = [
            *(transform.origin, transform.basis, transform.open_mask, transform.caps, self.start),
            *(self.nobs, self.compute_checksum()),
        ]
        return {"builder": "composite", "function": True, "arguments": options}
