"""Spot detection, counting and tracking for an image or a stack."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from likewise.data.images import read_frames
from likewise.errors import DataError, ModelError, check_choice, check_integer
from likewise.inference.fit import Fit
from likewise.keywords import check_keywords
from likewise.models.applications.microscopy.count_selection import CRITERIA, CountSelector
from likewise.models.applications.microscopy.intervals import compute_spot_intervals
from likewise.models.applications.microscopy.likelihood import SPOT_PARAMETERS
from likewise.models.applications.microscopy.model import BACKGROUNDS, SpotModel, build_search
from likewise.models.applications.microscopy.pixels import get_spots
from likewise.models.applications.microscopy.tracks import link_tracks
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import parallel_map
from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.progress import iterate_with_progress
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INTERVAL_METHODS = ("rstar", "profile", "wald", "bootstrap")


@check_keywords
def find_spots(
    image: Any,
    *,
    width: float | None = None,
    count: int | None = None,
    background: Literal["auto", "even", "quadratic"] = "auto",
    criterion: Literal["test", "bic", "aic"] = "test",
    alpha: float = 0.01,
    gain: float = 1.0,
    offset: float = 0.0,
    saturation: float | None = None,
    max_step: float | None = None,
    gap: int = 1,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Spots:
    """Detect, count, localise and track fluorescent spots in an image or a stack.

    Each pixel is N(f, f + psi), where f is a background plus spots A exp(-d^2 / width^2).

    Parameters
    ----------
    image : array or path
        An array (rows, columns) or (frames, rows, columns), or a TIFF or NumPy file.
    width : float, optional
        The spot width in pixels. Estimated by default.
    count : int, optional
        The number of spots per frame. Selected by `criterion` by default.
    background : {"auto", "even", "quadratic"}
        "auto" selects for each frame by a likelihood ratio test.
    criterion : {"test", "bic", "aic"}
        How the count is selected. "test" uses likelihood ratio tests of size `alpha`.
    alpha : float
        The size of each test.
    gain, offset : float
        The photon counts are `(image - offset) / gain`.
    saturation : float, optional
        Pixels at or above this value are censored. By default the maximum of an integer dtype.
    max_step : float, optional
        The maximum displacement between frames, in pixels. By default three widths.
    gap : int
        The number of consecutive frames from which a tracked spot may be missing.
    seed : int or None
        The seed of the simulations that calibrate the tests.
    n_jobs : int
        The number of parallel workers.

    Returns
    -------
    Spots
        The spots in `table`, a fit per frame in `fits`, and intervals from `confint()`.

    Examples
    --------
    >>> y, x = np.indices((24, 24))
    >>> mean = 50 + 300 * np.exp(-((x - 9) ** 2 + (y - 12) ** 2) / 1.8**2)
    >>> spots = lw.models.find_spots(np.random.default_rng(0).poisson(mean))
    >>> len(spots.table)
    1
    """
    check_choice("background", background, ("auto", *BACKGROUNDS))
    check_choice("criterion", criterion, CRITERIA)
    _check_between("alpha", alpha, 0, 1)
    _check_between("gain", gain, 0, np.inf)
    _check_between("offset", offset, -np.inf, np.inf)
    _check_between("max_step", 1 if max_step is None else max_step, 0, np.inf)
    check_integer("gap", gap, 0)
    frames, censoring_level = read_frames(image, saturation)

    def fit_frame(indexed_frame: tuple[int, Array]) -> tuple[Fit, pd.DataFrame]:
        try:
            photons = (indexed_frame[1].astype(float) - offset) / gain
            search = build_search(
                photons, width, count, background, (censoring_level - offset) / gain
            )
        except DataError as error:
            raise DataError(f"Frame {indexed_frame[0]} cannot be fitted. {error}") from None
        selector = CountSelector(
            search, criterion if count is None else count, alpha, seed, background == "auto"
        )
        with np.errstate(all="ignore"):
            theta = selector.select_spots()
        return SpotModel(
            selector.search, len(get_spots(theta)), theta
        ).fit(), selector.tabulate_comparisons()

    results = list(
        iterate_with_progress(
            parallel_map(fit_frame, enumerate(frames), n_jobs), "Frames", len(frames)
        )
    )
    fits = [fit for fit, _ in results]
    widths = [fit.params["width"] for fit in fits if "width" in fit.params] or [1.0]
    tables = [_build_spot_table(fit) for fit in fits]
    positions = [table[["x", "y"]].to_numpy() for table in tables]
    tracks = link_tracks(positions, max_step or 3 * float(np.median(widths)), gap)
    tables = [table.assign(track=track) for table, track in zip(tables, tracks, strict=True)]
    rule = {"test": f"ratio tests of size {alpha:g}"}.get(criterion, criterion.upper())
    comparisons = _concatenate_frames([table for _, table in results])
    return Spots(
        fits, _concatenate_frames(tables), comparisons, rule if count is None else "the count given"
    )


@dataclass(frozen=True, repr=False)
class Spots(Reportable):
    """The detected spots. `x` is the column and `y` the row; the first pixel's centre is 0."""

    #: One for each frame.
    fits: list[Fit]
    #: By frame and spot: position and peak brightness with standard errors, and the track.
    table: pd.DataFrame
    #: By frame and number of spots: the criteria, and the test against one spot fewer.
    comparisons: pd.DataFrame
    rule: str

    @property
    def frames(self) -> pd.DataFrame:
        """The spot count, shared parameters and fit status of each frame."""
        shared = [fit.params.reindex(["background", "psi", "width"]) for fit in self.fits]
        table = pd.DataFrame(shared).reset_index(drop=True).rename_axis("frame")
        table.insert(0, "spots", [len(fit.params.filter(like="brightness")) for fit in self.fits])
        return table.assign(status=[fit.status for fit in self.fits])

    @property
    def notes(self) -> list[str]:
        frames: dict[str, list[int]] = {}
        for frame, fit in enumerate(self.fits):
            for note in fit.notes:
                frames.setdefault(note, []).append(frame)
        if len(self.fits) == 1:
            return list(frames)
        return [
            f"Frame {first}{f' and {len(others)} more' if others else ''}: {note}"
            for note, (first, *others) in frames.items()
        ]

    def confint(
        self, level: float = 0.95, method: str = "rstar", seed: int | None = 0, n_jobs: int = 1
    ) -> pd.DataFrame:
        """Return intervals by frame, spot and parameter, conditional on the spot count."""
        check_choice("method", method, INTERVAL_METHODS)
        compute_critical_value(level)
        tasks = [(self.fits[frame], spot) for frame, spot in self.table.index]
        parts = parallel_map(
            lambda task: compute_spot_intervals(*task, level, method, seed), tasks, n_jobs
        )
        rows = [
            row
            for part in iterate_with_progress(parts, "Intervals", len(tasks))
            for row in part.to_numpy()
        ]
        keys = [(*key, name) for key in self.table.index for name in SPOT_PARAMETERS]
        index = pd.MultiIndex.from_tuples(keys, names=["frame", "spot", "parameter"])
        table = pd.DataFrame(rows, index, ["lower", "upper", "method"]).infer_objects()
        table.insert(0, "estimate", self.table[list(SPOT_PARAMETERS)].to_numpy().ravel())
        return table

    def plot(self, kind: str = "image", frame: int = 0) -> Figure:
        """Plot one frame with its fit and residuals, or with kind="tracks" paths and brightness."""
        from likewise.report.plots import spots

        check_choice("plot", kind, ("image", "tracks"))
        check_choice("frame", frame, range(len(self.fits)))
        fit = self.fits[frame]
        assert isinstance(fit.model, SpotModel)
        pixels = fit.model.frame
        if kind == "image":
            return fit.plot("image")
        return spots.plot_tracks(pixels.to_image(pixels.counts), self.table.reset_index())

    def summary(self) -> Summary:
        facts: dict[str, object] = {"Spots": len(self.table), "Counted by": self.rule}
        tables = {"Frames": self.frames, "Spots": self.table}
        if len(self.fits) > 1:
            facts |= {"Frames": len(self.fits), "Tracks": self.table["track"].nunique()}
        else:
            tables["Spots"] = self.table.droplevel("frame").drop(columns="track")
            tables["Counts weighed"] = self.comparisons.droplevel("frame")
        nonempty = {caption: table for caption, table in tables.items() if len(table)}
        return Summary("Fluorescent spots", facts, nonempty, self.notes)


def _build_spot_table(fit: Fit) -> pd.DataFrame:
    estimates, errors = (
        part.filter(like="[").to_numpy().reshape(-1, 3) for part in (fit.params, fit.se)
    )
    columns = [*SPOT_PARAMETERS, *(f"{name}_se" for name in SPOT_PARAMETERS)]
    return pd.DataFrame(np.hstack([estimates, errors]), columns=columns).rename_axis("spot")


def _concatenate_frames(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, keys=range(len(tables)), names=["frame"])


def _check_between(name: str, value: object, lower: float, upper: float) -> None:
    if not (isinstance(value, Real) and lower < float(value) < upper):
        raise ModelError(f"{name} must be a number between {lower:g} and {upper:g}, not {value!r}.")
