"""General-purpose statistics of a data set, from which summaries are learnt."""

import numpy as np

from likewise.numerics.arrays import Array

#: A data set with at most this many values is used directly as its statistics.
_MAX_RAW_SIZE = 8
_QUANTILE_LEVELS = np.array([0, 0.02, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.98, 1])
_LAG_COUNT, _BIN_COUNT, _MAX_COLUMNS = 5, 10, 6


def compute_features(data: Array, basis: Array | None = None) -> Array:
    """Return one row of statistics for each data set along the first axis of `data`.

    `basis` has orthonormal columns, such as those of a design, onto which the data are projected.
    """
    count = len(data)
    if data[0].size <= _MAX_RAW_SIZE:
        return data.reshape(count, -1)
    series = data.reshape(count, data.shape[1], -1)
    if series.shape[1] < series.shape[2]:
        series = series.swapaxes(1, 2)
    with np.errstate(all="ignore"):
        if series.shape[2] > _MAX_COLUMNS:
            parts = [
                _compute_series_features(a.reshape(count, -1))
                for a in (series, series.swapaxes(1, 2))
            ]
        else:
            columns = np.moveaxis(series, 2, 0)
            parts = [_compute_series_features(np.ascontiguousarray(column)) for column in columns]
            centred = _standardise(columns)
            pairs = zip(*np.triu_indices(len(columns), 1), strict=True)
            parts += [(centred[a] * centred[b]).mean(axis=1, keepdims=True) for a, b in pairs]
        if basis is not None:
            y = series[..., 0]
            for values in (y, np.arcsinh(y)):
                coordinates = values @ basis
                parts += [
                    coordinates,
                    _compute_series_features(values - coordinates @ basis.T)[:, :4],
                ]
    return np.hstack(parts)


def _compute_series_features(y: Array) -> Array:
    n, z, asinh_y = y.shape[1], _standardise(y), np.arcsinh(y)
    mean, sd = y.mean(axis=1), y.std(axis=1)
    quantiles = np.sort(y, axis=1)[:, np.round(_QUANTILE_LEVELS * (n - 1)).astype(int)]
    iqr = quantiles[:, 7] - quantiles[:, 3]
    autocorrelations = [
        np.einsum("ij,ij->i", z[:, k:], z[:, :-k]) / n for k in range(1, min(_LAG_COUNT + 1, n))
    ]
    square = z * z
    moments = [
        *(
            mean,
            sd,
            _log_scale(sd),
            _log_scale(iqr),
            np.arcsinh(mean),
            asinh_y.mean(axis=1),
            asinh_y.std(axis=1),
        ),
        *(
            (square * z).mean(axis=1),
            _log_scale((square * square).mean(axis=1)),
            np.abs(z).mean(axis=1),
        ),
        *(_log_scale(sd * sd / (np.abs(mean) + 1e-12)), (y == 0).mean(axis=1)),
        (square[:, 1:] * square[:, :-1]).mean(axis=1),
    ]
    bin_starts = np.unique(np.arange(_BIN_COUNT) * n // _BIN_COUNT)
    bin_means = np.add.reduceat(y, bin_starts, axis=1) / np.diff(bin_starts, append=n)
    return np.column_stack(
        [*moments, quantiles, *autocorrelations, *(sd * sd * np.array(autocorrelations)), bin_means]
    )


def _standardise(y: Array) -> Array:
    sd = y.std(axis=-1, keepdims=True)
    return (y - y.mean(axis=-1, keepdims=True)) / np.where(sd > 0, sd, 1)


def _log_scale(scale: Array) -> Array:
    return np.log(np.where(scale > 0, scale, 0.1))
