"""The model of one frame with a fixed number of spots."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtr

from likewise.data.images import read_frames
from likewise.errors import DataError, ModelError, check_choice, check_integer, check_options
from likewise.inference.model import Model, Observations
from likewise.models.applications.microscopy.censoring import compute_mills_ratio
from likewise.models.applications.microscopy.count_selection import CountSelector
from likewise.models.applications.microscopy.likelihood import (
    SpotCanonical,
    SpotLikelihood,
    SpotParameters,
    make_replicate_objective,
)
from likewise.models.applications.microscopy.pixels import (
    BACKGROUND,
    MIN_WIDTH,
    PSI,
    Pixels,
    detect_hot_pixels,
    get_spots,
)
from likewise.models.applications.microscopy.search import SpotSearch
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Objective

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

BACKGROUNDS = ("even", "quadratic")


def spot_model(
    data: Any,
    count: int,
    *,
    width: float | None = None,
    background: Literal["even", "quadratic"] = "even",
    saturation: float | None = None,
) -> SpotModel:
    """Build the model of one frame with a known number of spots.

    `find_spots` also selects the number.

    Parameters
    ----------
    data : array or path
        Photon counts (rows, columns), or a TIFF or NumPy file with one frame.
    count : int
        The number of spots.
    width : float, optional
        The spot width in pixels. Estimated by default.
    background : {"even", "quadratic"}
        A constant background, or a quadratic surface.
    saturation : float, optional
        Pixels at or above this value are censored. By default the maximum of an integer dtype.

    Returns
    -------
    SpotModel
        A model with `fit()` and `loglik()`.

    Examples
    --------
    >>> y, x = np.indices((24, 24))
    >>> mean = 50 + 300 * np.exp(-((x - 9) ** 2 + (y - 12) ** 2) / 1.8**2)
    >>> fit = lw.models.spot_model(np.random.default_rng(0).poisson(mean), 1).fit()
    """
    check_choice("background", background, BACKGROUNDS)
    if isinstance(data, pd.DataFrame) and "counts" in data:
        data = data["counts"].to_numpy().reshape(data["y"].nunique(), -1)
    frames, censoring_level = read_frames(data, saturation)
    if len(frames) > 1:
        raise DataError(f"This is a stack of {len(frames)} frames. Pass one, or use find_spots.")
    return SpotModel(build_search(frames[0], width, count, background, censoring_level), count)


def build_search(
    image: Array, width: float | None, count: int | None, background: str, censoring_level: float
) -> SpotSearch:
    """Validate `width` and `count`, and build a search over the usable pixels of `image`."""
    max_width = max(image.shape) / 2
    if width is not None and not (isinstance(width, Real) and MIN_WIDTH < width < max_width):
        raise ModelError(
            f"width must lie between {MIN_WIDTH} and {max_width:g} pixels, not {width!r}."
        )
    if count is not None:
        check_integer("count", count, 0)
    if np.isnan(image).all():
        raise DataError("Every pixel is missing.")
    frame = Pixels.from_image(
        np.where(detect_hot_pixels(image, width), np.nan, image), censoring_level
    )
    search = SpotSearch(frame, frame.counts[None], width)
    search.check_spot_count(count or 0)
    return search.with_trend(background == "quadratic")


class SpotModel(Model):
    """Spots of one width on an even or quadratic background."""

    parameters: SpotParameters

    def __init__(self, search: SpotSearch, count: int, start: Array | None = None) -> None:
        frame, self.count, self.width, self.start = search.frame, count, search.width, start
        self.frame, self.parameters, self.nobs = frame, SpotParameters(frame, count), len(frame.x)
        self.description = f"{count} fluorescent spot{'s' * (count != 1)}"
        self.background = BACKGROUNDS[frame.has_trend]
        self.summary_metadata = {"Image": "{} rows, {} columns".format(*frame.shape)}
        self.summary_metadata["Background"] = self.background
        if saturated_count := np.count_nonzero(frame.counts >= frame.censoring_level):
            self.summary_metadata["Saturated pixels"] = f"{saturated_count:,}, censored"
        self.observations = Observations("counts", frame.counts, frame.y * frame.shape[1] + frame.x)
        self.fit_defaults = {"fixed": {"width": self.width}} if self.width and count else {}

    @property
    def table(self) -> pd.DataFrame:  # type: ignore[override]
        y, x = np.indices(self.frame.shape).reshape(2, -1)
        return pd.DataFrame(
            {"y": y, "x": x, "counts": self.frame.to_image(self.frame.counts).ravel()}
        )

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> SpotLikelihood:
        return SpotLikelihood(self.frame, self.parameters, self._find_start)

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        mean, sd = self._compute_moments(x)
        counts = mean + sd * rng.standard_normal((n, len(mean)))
        return np.minimum(counts, self.frame.censoring_level)

    def with_response(self, response: Array) -> SpotModel:
        model = copy(self)
        model.frame = replace(self.frame, counts=response)
        model.observations = replace(self.observations, values=response)
        return model

    def make_replicate_objective(
        self, responses: Array, method: str, seed: int | None
    ) -> Objective:
        return make_replicate_objective(self.frame, self.parameters, responses)

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        (mean, sd), counts, level = (
            self._compute_moments(x),
            self.frame.counts,
            self.frame.censoring_level,
        )
        cdf = ndtr((np.minimum(counts, level) - mean) / sd)
        return cdf, np.where(counts >= level, 1.0, cdf)

    def build_canonical_parameter(
        self, x: Array, responses: Array | None = None, mean: bool = False
    ) -> SpotCanonical | None:
        counts = self.frame.counts[None] if responses is None else responses
        return None if mean else SpotCanonical(self.frame, self.parameters, x, counts)

    def get_warnings(self, x: Array) -> list[str]:
        z, notes = self._compute_residuals(x)[self.frame.counts < self.frame.censoring_level], []
        sampling_error = 5 / np.sqrt(len(z))
        if saturated_count := self.nobs - len(z):
            notes.append(f"Saturated pixels, treated as censored: {saturated_count}.")
        if excluded_count := np.prod(self.frame.shape) - self.nobs:
            notes.append(f"Pixels left out, as missing or as lone hot pixels: {excluded_count}.")
        if self.parameters.to_theta(x)[0, [BACKGROUND, PSI]].sum() < 2:
            notes.append(
                "The background is under two photons, where counts are far from normal. If the "
                "image is not in photons, give the camera's gain and offset."
            )
        if (dispersion := np.mean(z**2)) < 0.9 - sampling_error:
            notes.append(
                f"The noise has {dispersion:.2g} of the variance of photon counts, so errors are "
                "too wide. Give the camera's gain and offset."
            )
        if np.mean(z[1:] * z[:-1]) > dispersion * max(sampling_error, 0.05):
            notes.append(
                "Neighbouring residuals are correlated, so the count and the errors are in doubt. "
                "The background may be patchy, or the spots of other shapes or unequal widths."
            )
        return notes

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series:
        """Return the mean count of each pixel. `.unstack()` reshapes it to an image."""
        check_options(options, ())
        if data is not None:
            self.raise_unsupported("prediction for new data")
        return pd.Series(
            self._compute_moments(fit.x)[0], self.get_row_labels(self.nobs), name="mean"
        )

    def get_row_labels(self, count: int) -> pd.Index:
        return pd.MultiIndex.from_arrays([self.frame.y, self.frame.x], names=["y", "x"])

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return {"image": self._plot_image}

    def make_recipe(self) -> dict[str, Any]:
        arguments = {"count": self.count, "width": self.width}
        if np.isfinite(self.frame.censoring_level):
            arguments["saturation"] = self.frame.censoring_level
        return {"builder": "spot_model", "arguments": arguments | {"background": self.background}}

    def _find_start(self) -> Array:
        if self.start is None:
            search = SpotSearch(self.frame, self.frame.counts[None], self.width)
            self.start = CountSelector(search, self.count).select_spots()
        return self.start

    def _compute_moments(self, x: Array) -> tuple[Array, Array]:
        theta = self.parameters.to_theta(x)
        mean = self.frame.mean(theta)[0]
        return mean, np.sqrt(mean + theta[0, PSI])

    def _compute_residuals(self, x: Array) -> Array:
        """Return standardised residuals, with the conditional mean for saturated pixels."""
        (mean, sd), counts, level = (
            self._compute_moments(x),
            self.frame.counts,
            self.frame.censoring_level,
        )
        z = (np.minimum(counts, level) - mean) / sd
        return np.where(counts >= level, compute_mills_ratio(-z), z)

    def _plot_image(self, fit: Fit) -> Figure:
        from likewise.report.plots import spots

        layers = self.frame.counts, self._compute_moments(fit.x)[0], self._compute_residuals(fit.x)
        counts, mean, residuals = self.frame.to_image(np.array(layers))
        centres = get_spots(self.parameters.to_theta(fit.x))[0, :, :2]
        return spots.plot_fitted_image(counts, mean, residuals, centres, self.description)
