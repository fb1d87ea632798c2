"""Greyscale images and image stacks, read from arrays and files."""

from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from likewise.errors import DataError, ModelError, TooLargeError
from likewise.numerics.arrays import Array

_MIN_SIDE_LENGTH, _MAX_SIDE_LENGTH = 5, 2048
_DETECTOR_MAXIMA = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_MULTICHANNEL_MESSAGE = (
    "has colour or several channels. Pass the channel to be searched, as an array."
)


class Frames(NamedTuple):
    """A stack of images, and the reading from which a pixel is censored."""

    #: Shape (frames, rows, columns), in the input dtype. A masked pixel becomes NaN.
    values: Array
    #: For an integer type, half a unit below the saturated reading. Infinite if there is no limit.
    censoring_level: float


def read_frames(source: Any, saturation: float | None = None) -> Frames:
    """Read an image or a stack from an array, a TIFF file or a NumPy file.

    `saturation` is the detector's largest reading. By default it is inferred for an integer dtype.
    """
    if saturation is not None and not (isinstance(saturation, Real) and saturation > -np.inf):
        raise ModelError(f"saturation must be a number, or inf for none, not {saturation!r}.")
    label = "The image"
    if isinstance(source, str | PathLike):
        label, source = str(source), _read_file(Path(source))
    try:
        is_masked = np.ma.isMaskedArray(source)
        frames = source.astype(float).filled(np.nan) if is_masked else np.asarray(source)
    except ValueError:
        raise DataError("The frames must all have the same rows and columns.") from None
    if frames.dtype.kind not in "iuf":
        raise DataError(f"{label} must hold real numbers, not values of type {frames.dtype}.")
    if frames.ndim > 2 and frames.shape[-1] in (3, 4):
        raise DataError(f"{label} {_MULTICHANNEL_MESSAGE}")
    if frames.ndim not in (2, 3) or not frames.size or min(frames.shape[-2:]) < _MIN_SIDE_LENGTH:
        raise DataError(
            f"{label} has the shape {frames.shape}. It must be (rows, columns) or (frames, rows, "
            f"columns), with at least {_MIN_SIDE_LENGTH} pixels each way."
        )
    if frames.shape[-2] * frames.shape[-1] > _MAX_SIDE_LENGTH**2:
        raise TooLargeError(
            f"A frame may have {_MAX_SIDE_LENGTH} x {_MAX_SIDE_LENGTH} pixels, but has the shape "
            f"{frames.shape[-2:]}. Crop it."
        )
    if np.isinf(frames).any():
        raise DataError(f"{label} has infinite values. Set pixels to NaN to leave them out.")
    dtype = source.dtype if is_masked else frames.dtype
    if saturation is None:
        saturation = _infer_saturation(frames, dtype)
    if not np.any(frames < saturation) and not np.isnan(frames).all():
        raise DataError(f"{label} has no pixel below its saturation level of {saturation:g}.")
    is_rounded = dtype.kind != "f" and float(saturation).is_integer()
    return Frames(frames.reshape(-1, *frames.shape[-2:]), float(saturation - 0.5 * is_rounded))


def _infer_saturation(frames: Array, dtype: np.dtype) -> float:
    """Return the maximum of `dtype`, or of a lower bit depth if several pixels equal it."""
    if dtype.kind == "f" or np.isnan(frames).all():
        return np.inf
    max_value = np.nanmax(frames)
    if max_value in _DETECTOR_MAXIMA and np.count_nonzero(frames == max_value) > 1:
        return float(max_value)
    return float(np.iinfo(dtype).max) if dtype.itemsize <= 4 else np.inf


def _read_file(path: Path) -> Array:
    import tifffile

    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        with tifffile.TiffFile(path) as file:
            is_multichannel = any({"C", "S"} & set(series.axes) for series in file.series)
            # A stack that was written a page at a time is a series for each page.
            arrays = [series.asarray() for series in file.series]
            stack = np.squeeze(np.stack(arrays))
    except Exception as error:
        raise DataError(f"{path} cannot be read as a TIFF or NumPy file: {error}") from None
    if is_multichannel:
        raise DataError(f"{path} {_MULTICHANNEL_MESSAGE}")
    return stack
