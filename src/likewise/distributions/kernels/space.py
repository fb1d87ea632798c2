"""Coordinates as users give them, turned into points between which distances are taken."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression, State
from likewise.data.formula.factors import is_text
from likewise.errors import DataError, ModelError
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import build_kd_tree

EARTH_RADIUS_KM = 6371.0


class Extent(NamedTuple):
    """The median distance between neighbouring sites, and the diameter of all sites."""

    spacing: float
    diameter: float

    def make_log_ranges(self, count: int) -> Array:
        """Logs of ranges that span what the sites can resolve, over `middle`."""
        return np.log(np.geomspace(self.spacing, self.diameter, count) / self.middle)

    @property
    def middle(self) -> float:
        return float(np.sqrt(self.spacing * self.diameter))


def compute_extent(points: Array, what: str) -> Extent:
    """Return the extent of `points`. `what` names them in an error message."""
    points = find_distinct_points(points)[0]
    if len(points) < 2:
        raise DataError(f"Every row has the same {what}, so there is no field to estimate.")
    gaps = build_kd_tree(points).query(points[:: len(points) // 500 + 1], [2])[0]
    diameter = float(np.linalg.norm(np.ptp(points, axis=0)))
    # Sites that nearly coincide say little about the scales at which the field varies.
    return Extent(max(float(np.median(gaps)), 0.1 * diameter / len(points)), diameter)


def find_distinct_points(points: Array) -> tuple[Array, Array]:
    """Return the distinct points in order of appearance, and each row's index among them."""
    site = np.zeros(len(points), np.intp)
    for axis in points.T:
        codes, values = pd.factorize(axis + 0.0)
        site = pd.factorize(site * len(values) + codes)[0]
        if site.max(initial=-1) + 1 == len(points):
            return points, site
    sites = np.empty((site.max(initial=-1) + 1, points.shape[1]))
    sites[site] = points
    return sites, site


class Space:
    """The meaning of a field's columns. Dates count in days, and a sphere lies in 3 dimensions."""

    def __init__(
        self, columns: Sequence[Expression], table: pd.DataFrame, sphere: bool, timed: bool
    ) -> None:
        self.columns, self.names = columns, [column.label for column in columns]
        self.sphere, self.timed = sphere, timed
        if len(columns) <= timed:
            time = ", and then the time" if timed else ""
            raise ModelError(f"field(...) needs its coordinates{time}, as in field(x, y).")
        if sphere and len(columns) - timed != 2:
            raise ModelError(
                "Great-circle distance needs longitude and latitude, in that order and in degrees."
            )
        self._state: State = {}
        axes = self.coordinates(table)
        #: Dates are large numbers, whose rounding would decide ties between neighbours.
        self._first = axes[-1].min() if timed else 0.0
        self.points = self.embed(axes)

    def coordinates(self, table: pd.DataFrame) -> list[Array]:
        for name in self.columns[-1].columns:
            if name in table and is_text(table[name]):
                texts = table[name].astype(str)
                dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
                if dates.notna().all() and texts.str.contains("-").all():
                    table = table.assign(**{name: dates.array})
        return [column.evaluate_numeric(table, self._state) for column in self.columns]

    def locate(self, table: pd.DataFrame) -> Array:
        """Points of shape (rows, dim), for complete rows."""
        return self.embed(self.coordinates(table))

    def embed(self, axes: list[Array]) -> Array:
        axes[-1] = axes[-1] - self._first
        if self.sphere:
            axes[:2] = self._project_on_sphere(*axes[:2])
        return np.column_stack(axes)

    def _project_on_sphere(self, longitude: Array, latitude: Array) -> list[Array]:
        for name, values, limit in zip(self.names, (longitude, latitude), (360, 90), strict=False):
            if (np.abs(values) > limit).any():
                raise DataError(
                    f"{name!r} reaches {values[np.abs(values).argmax()]:g}. Great-circle "
                    "distance needs longitude and then latitude, in degrees."
                )
        east, north = np.radians(longitude % 360), np.radians(latitude)
        ring = EARTH_RADIUS_KM * np.where(np.abs(latitude) == 90, 0, np.cos(north))
        return [ring * np.cos(east), ring * np.sin(east), EARTH_RADIUS_KM * np.sin(north)]

    def get_spatial_coordinates(self, points: Array) -> Array:
        """The spatial part of points."""
        return points[:, : points.shape[1] - self.timed]

    def distance(self, delta: Array, arc: bool = True) -> Array:
        """Spatial distances for differences (dim, ...). On a sphere, arcs or else chords."""
        delta = delta[: len(delta) - self.timed]
        length = np.einsum("i...,i...->...", delta, delta)
        length = np.sqrt(length, out=length)
        if self.sphere and arc:
            return 2 * EARTH_RADIUS_KM * np.arcsin(np.fmin(length / (2 * EARTH_RADIUS_KM), 1))
        return length

    def chord(self, distance: float) -> float:
        """The straight distance between points this far apart."""
        if self.sphere and distance < np.pi * EARTH_RADIUS_KM:
            return 2 * EARTH_RADIUS_KM * np.sin(distance / (2 * EARTH_RADIUS_KM))
        return distance
