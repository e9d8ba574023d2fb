"""Preparation: from a source's values to the points that every algorithm sees.

In order: fill in missing values, take logarithms, scale, project onto the unit sphere (for
longitude and latitude, and for cosine), and put the group on an axis of its own.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from shoal.engine import statistics
from shoal.engine.access import Rows
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.blocks import Block
from shoal.engine.declaration import GREAT_CIRCLE
from shoal.engine.errors import InputError
from shoal.engine.jit import kernel
from shoal.engine.metrics import GROUP_GAP, Ball, anywhere, ball
from shoal.engine.options import LARGEST, length, metres

EARTH_RADIUS = 6_371_008.8

_ORDERS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": math.inf}
_ULP = 2.0**-52


@dataclass(frozen=True)
class Fit:
    """What is learned from the data, one entry per feature, and stored for later runs."""

    fill: list[float | None] | None = None
    shift: list[float] | None = None
    scale: list[float] | None = None
    is_category: list[bool] | None = None
    chosen: dict[str, Any] | None = None  # parameters that the user left to the data


@dataclass(frozen=True)
class Space:
    """How values become points, and how far apart points are."""

    features: int
    metric: str = "euclidean"
    logged: tuple[int, ...] = ()
    grouped: bool = False
    fit: Fit = Fit()

    @property
    def on_globe(self) -> bool:
        return self.metric == GREAT_CIRCLE

    @property
    def is_projected(self) -> bool:
        """Whether points are unit vectors."""
        return self.on_globe or self.metric == "cosine"

    @property
    def is_squared(self) -> bool:
        """Whether distances go as the squares of the lengths between points."""
        return self.metric == "cosine" or len(self.categories) > 0

    @property
    def dimensions(self) -> int:
        """Of the surface that the points lie on."""
        return max(1, self.features - (self.metric == "cosine"))

    @property
    def axes(self) -> int:
        return self.features + self.on_globe + self.grouped

    @cached_property
    def categories(self) -> Ints:
        """The axes whose values are codes, which are only ever equal or not."""
        return np.flatnonzero(self.fit.is_category or [])

    def order(self, p: float | str | None) -> float:
        """Of the Minkowski distance between points."""
        return _ORDERS.get(self.metric) or float(p or 2)

    def ball(self, eps: float | str, p: float | str | None = None) -> Ball:
        """The points within `eps`.

        A chord between unit vectors orders as the angle does. It gets a few roundings of slack,
        so that directions that are exactly `eps` apart stay neighbours.
        """
        if isinstance(eps, str):
            chord = 2 * math.sin(min(metres(eps) / EARTH_RADIUS, math.pi) / 2)
            return ball(2, chord + 4 * _ULP if chord else 0, on_sphere=True)
        if self.metric == "cosine":
            chord = math.sqrt(2 * min(eps, 2)) * (1 + self.features * _ULP)
            return ball(2, chord + 4 * _ULP)
        return ball(self.order(p), eps)

    def distances(self, lengths: Floats) -> Floats:
        """Lengths between points in the metric's own terms: metres, on the globe."""
        if self.on_globe:
            return np.asarray(2 * EARTH_RADIUS * np.arcsin(np.minimum(lengths / 2, 1)))
        return lengths * lengths / 2 if self.metric == "cosine" else lengths

    def anywhere(self, p: float | str | None = None) -> Ball:
        return anywhere(self.order(p))

    def distances_of(self, within: Ball, totals: Floats) -> Floats:
        """`distances`, from a ball's totals. Infinity stays."""
        found = self.distances(np.array(within.metric.root(totals)))
        return np.where(totals < math.inf, found, math.inf) if self.on_globe else found

    def level(self, eps: float | str) -> float:
        """The largest of `distances` that counts as within `eps`."""
        reach = self.distances(np.array(self.ball(eps).radius)) if self.is_projected else 0
        return max(float(reach), length(eps))

    def ward_heights(self, lengths: Floats) -> Floats:
        """They grow with the clusters, and so may pass any chord."""
        return lengths * EARTH_RADIUS if self.on_globe else lengths

    def unprepared(self, points: Floats) -> Floats:
        """Points in the columns' own units; under cosine, as unit vectors."""
        if self.is_projected:
            return degrees_of(points) if self.on_globe else points
        values: Floats = points * np.array(self.fit.scale or 1.0) + np.array(self.fit.shift or 0.0)
        logs = values[:, self.logged]
        values[:, self.logged] = np.copysign(np.expm1(np.abs(logs)), logs)
        return values

    def fitted(self, blocks: Iterable[Block], scale: str, missing: str | None) -> Self:
        """This space with means and scales from `blocks`, which is scanned several times."""
        space = self
        if missing == "mean" and any(blocks):
            means = statistics.mean(lambda: (block.values for block in blocks))
            means[self.categories] = np.nan
            fill = [None if np.isnan(m) else m for m in means.tolist()]
            space = replace(self, fit=replace(self.fit, fill=fill))

        def scan() -> Iterator[Floats]:
            for block in blocks:
                values = space.scaled(block.values)
                yield values[_is_usable(values, block.weights)]

        if scale == "none" or not any(map(len, scan())):
            return space
        if scale == "standard":
            shift = statistics.mean(scan)
            spread = statistics.deviation(scan, shift)
        elif scale == "minmax":
            shift, high = statistics.extent(scan)
            spread = high - shift
        else:
            lower, shift, upper = statistics.quantiles(scan, [0.25, 0.5, 0.75])
            spread = upper - lower
        spread[spread == 0] = 1
        shift[self.categories], spread[self.categories] = 0, 1
        return replace(space, fit=replace(space.fit, shift=shift.tolist(), scale=spread.tolist()))

    def filled(self, values: Floats) -> Floats:
        """Values in their own units, with any stored means in the gaps."""
        if self.fit.fill is None:
            return values
        return np.where(np.isnan(values), np.array(self.fit.fill, float), values)

    def scaled(self, values: Floats) -> Floats:
        """Values after filling, logarithms and scaling."""
        values = self.filled(values)
        if self.logged:
            values, columns = values.copy(), np.ascontiguousarray(values[:, self.logged])
            values[:, self.logged] = np.copysign(np.log1p(np.abs(columns)), columns)
        if self.fit.shift is not None:
            with np.errstate(over="ignore"):
                values = (values - self.fit.shift) / np.array(self.fit.scale) + 0.0
            if (np.abs(values) > LARGEST).any():
                raise InputError(f"after scaling, some values lie outside the range ±{LARGEST:g}")
        return values

    def prepare(self, block: Block, start: int, groups: Ints | None = None) -> Rows:
        """The usable rows of a block that begins at row `start`. They may share its memory."""
        points = self.scaled(block.values)
        if self.on_globe:
            points = unit_vectors(points)
        elif self.metric == "cosine":
            points = _directions(points)
        if groups is not None:
            points = np.column_stack([groups * GROUP_GAP, points])
        rows = Rows(points, np.arange(start, start + len(block)), block.weights)
        doubtful = [block.weights] + [points] * (self.is_projected or not block.is_whole)
        if any(np.isnan(a.min(initial=0)) for a in doubtful if a is not None):
            return rows.chosen(_is_usable(points, block.weights))
        return rows


def _is_usable(values: Floats, weights: Floats | None) -> Mask:
    usable = np.asarray(~np.isnan(values).any(axis=1))
    return usable if weights is None else usable & ~np.isnan(weights)


def _directions(values: Floats) -> Floats:
    """Unit vectors. A row of zeros has no direction, and becomes missing."""
    directions = np.empty_like(values)
    _normalise(values, directions)
    return directions


@kernel
def _normalise(values: Floats, directions: Floats) -> None:
    """Dividing by the largest entry first avoids overflow, and makes multiples exactly equal."""
    for row in range(len(values)):
        largest = squares = 0.0
        for value in values[row]:
            largest = max(largest, abs(value))
        for axis in range(values.shape[1]):
            directions[row, axis] = values[row, axis] / largest
            squares += directions[row, axis] * directions[row, axis]
        for axis in range(values.shape[1]):
            directions[row, axis] = directions[row, axis] / math.sqrt(squares) + 0.0


def unit_vectors(degrees: Floats) -> Floats:
    """(longitude, latitude) as points on the unit sphere."""
    vectors = np.empty((len(degrees), 3))
    _project(degrees, vectors)
    return vectors


@kernel
def _project(degrees: Floats, vectors: Floats) -> None:
    """A place has one vector however it is spelled: 180 is -180, and a pole has no longitude."""
    for row in range(len(degrees)):
        longitude, latitude = degrees[row, 0], degrees[row, 1]
        longitude = (longitude - 360 if longitude > 180 else longitude) * (math.pi / 180)
        longitude = math.pi if degrees[row, 0] == -180 else longitude
        across = 0.0 if abs(latitude) == 90 else math.cos(latitude * (math.pi / 180))
        vectors[row, 0] = across * math.cos(longitude) + 0.0
        vectors[row, 1] = across * math.sin(longitude) + 0.0
        vectors[row, 2] = math.sin(latitude * (math.pi / 180)) + 0.0


def degrees_of(vectors: Floats) -> Floats:
    """The (longitude, latitude) that vectors point at."""
    x, y, z = vectors.T
    return np.column_stack(
        [np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))]
    )
