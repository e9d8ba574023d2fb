"""Preparation: from a source's values to the points that every algorithm sees.

In order: fill in missing values, take logarithms, scale, project onto the unit sphere (for
longitude and latitude, and for cosine), and put the group on an axis of its own.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shoal.engine import statistics
from shoal.engine.access import Rows, Window
from shoal.engine.arrays import Floats, Ints, Mask, signed_exp, signed_log
from shoal.engine.blocks import Block
from shoal.engine.declaration import GREAT_CIRCLE
from shoal.engine.density import Density
from shoal.engine.errors import InputError
from shoal.engine.jit import kernel
from shoal.engine.metrics import (
    GROUP_GAP,
    Ball,
    Gated,
    Gates,
    Mixed,
    anywhere,
    ball,
    metric_of_order,
)
from shoal.engine.options import LARGEST, length, metres
from shoal.engine.scans import changed
lazy from shoal.engine.rulers.things import Ruler

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.engine.rulers.sparse import Vocabulary
    from shoal.engine.shelf import Shelf


EARTH_RADIUS = 6_371_008.8

_ORDERS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": math.inf}
_ULP = 2.0**-52
_STRETCH = 1e160


@dataclass(frozen=True)
class Fit:
    """What is learned from the data, one entry per feature, and stored for later runs."""

    fill: list[float | None] | None = None
    shift: list[float] | None = None
    scale: list[float] | None = None
    is_category: list[bool] | None = None
    chosen: dict[str, Any] | None = None  # parameters that the user left to the data
    crs: dict[str, Any] | None = None  # of shapes: `name`, `srid`, `is_geographic` and `metres`


@dataclass(frozen=True)
class Space:
    """How values become points, and how far apart points are."""

    features: int
    metric: str = "euclidean"
    logged: tuple[int, ...] = ()
    grouped: bool = False
    fit: Fit = Fit()
    gates: tuple[
        float, ...
    ] = ()  # the most that the last features may differ by; they lead a point
    options: dict[str, Any] = field(default_factory=dict)  # see `Algorithm.shaping`
    shelf: Shelf | None = field(default=None, compare=False)
    vocabulary: Vocabulary | None = field(default=None, compare=False)

    def stored(self) -> dict[str, Any]:
        """As JSON, without its shelf and vocabulary."""
        plain = ("features", "metric", "logged", "grouped", "gates", "options")
        return {name: getattr(self, name) for name in plain} | {"fit": asdict(self.fit)}

    @cached_property
    def ruler(self) -> Ruler | None:
        """What measures its rows, if they are not plain points."""
        return None

    @cached_property
    def alone(self) -> Self:
        """For the rows of one group, whose points have no axis for it."""
        return replace(self, grouped=False)

    @property
    def is_placed(self) -> bool:
        """Whether clusters' centres and extents say where they are."""
        return True

    @property
    def is_normed(self) -> bool:
        return True

    @property
    def is_angular(self) -> bool:
        return self.metric in ("cosine", "correlation")

    @property
    def paged_axes(self) -> Ints | None:
        """Those that pages should follow, unless it is the widest."""
        return None

    @property
    def handle(self) -> slice:
        """The features that say where a row's value is on the shelf."""
        return slice(0, 0)

    @property
    def is_bare(self) -> bool:
        """Whether points are the values as they are."""
        is_changed = self.grouped or self.is_projected or self.logged or self.gates
        return type(self) is Space and not (is_changed or self.fit.scale)

    @property
    def on_globe(self) -> bool:
        return self.metric == GREAT_CIRCLE

    @property
    def is_projected(self) -> bool:
        """Whether points are unit vectors."""
        return self.on_globe or self.is_angular

    @property
    def is_squared(self) -> bool:
        """Whether distances go as the squares of the lengths between points."""
        return self.is_angular or len(self.categories) > 0

    @property
    def dimensions(self) -> int:
        """Of the surface that the points lie on."""
        return max(1, self.features - len(self.gates) - self.is_angular)

    @property
    def few_rows(self) -> int:
        """A min_samples that suits it."""
        return min(2 * self.dimensions + 2, 10)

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
        if self.is_angular:
            chord = math.sqrt(2 * min(eps, 2)) * (1 + self.features * _ULP)
            return ball(2, chord + 4 * _ULP)
        return ball(self.order(p), eps)

    def density(
        self,
        eps: float | str | None,
        p: float | str | None,
        need: float,
        *,
        is_predicting: bool = False,
    ) -> Density:
        assert eps is not None
        within = self.ball(eps, p)
        if not self.gates:
            return Density(within, need, self.grouped)
        axes, gates = np.arange(self.axes), self.scaled_gates
        window = Window(axes, axes, gates.slacks(self.axes), within.radius * (1 + 1e-9))
        gated = within._replace(metric=Gated(within.metric, gates))
        return Density(gated, need, self.grouped, window)

    @cached_property
    def scaled_gates(self) -> Gates:
        radius = self.ball(self.options["eps"]).radius if self.options.get("eps") else 0
        radius, deltas = radius or (1e-5 if self.on_globe else 1.0), np.array(self.gates, float)
        scales = 2.0 ** np.clip(math.frexp(radius)[1] - np.frexp(deltas)[1], -64, 64)
        return Gates(int(self.grouped), deltas * scales, scales)

    def measure(self, p: float = 2, gamma: float = 1) -> Any:
        """A `nearest.Measure`. `gamma` is what a mismatch of categories adds to a square."""
        if not len(self.categories):
            return metric_of_order(p)
        stretches, caps = np.ones(self.features), np.full(self.features, math.inf)
        stretches[self.categories], caps[self.categories] = _STRETCH, gamma
        return Mixed(stretches, caps)

    def means(self, points: Floats, weights: Floats, owners: Ints) -> Floats:
        """Of each owner's points; as directions, if those are."""
        weights = np.maximum(weights, 1e-100)
        means = np.zeros((owners.max() + 1, points.shape[1]))
        means[owners] = points
        offsets = np.zeros(means.shape)
        np.add.at(offsets, owners, (points - means[owners]) * weights[:, None])
        means += offsets / np.bincount(owners, weights)[:, None]
        if self.is_projected:
            means /= np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-300)
        return means

    def distances(self, lengths: Floats) -> Floats:
        """Lengths between points in the metric's own terms: metres, on the globe."""
        if self.on_globe:
            return np.asarray(2 * EARTH_RADIUS * np.arcsin(np.minimum(lengths / 2, 1)))
        return lengths * lengths / 2 if self.is_angular else lengths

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
        values[:, self.logged] = signed_exp(logs)
        return values

    def fitted(self, blocks: Iterable[Block], scale: str, missing: str | None) -> Self:
        """This space with means and scales from `blocks`, which is scanned several times."""
        space = self
        if missing == "mean" and any(changed(blocks, len)):
            means = statistics.mean(lambda: changed(blocks, lambda block: block.values))
            means[np.flatnonzero(self.fit.is_category or [])] = np.nan
            fill = [None if np.isnan(m) else m for m in means.tolist()]
            space = replace(self, fit=replace(self.fit, fill=fill))

        def usable(block: Block) -> Floats:
            values = space.scaled(block.values)
            return values[_is_usable(values, block.weights)]

        def scan() -> Iterable[Floats]:
            return changed(blocks, usable)

        if scale == "none" or not any(changed(scan(), len)):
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
        for unscaled in (self.categories, slice(self.features - len(self.gates), None)):
            shift[unscaled], spread[unscaled] = 0, 1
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
            values[:, self.logged] = signed_log(columns)
        if self.fit.shift is not None:
            with np.errstate(over="ignore"):
                values = (values - self.fit.shift) / np.array(self.fit.scale) + 0.0
            if (np.abs(values) > LARGEST).any():
                raise InputError(f"after scaling, some values lie outside the range ±{LARGEST:g}")
        return values

    def summarised(self, values: Floats) -> Floats:
        """Values as clusters' centres and extents take them. Infinity is left out of those."""
        return self.filled(values)

    def points(self, values: Floats) -> Floats:
        """With no axis for groups. A row that is not usable has NaN."""
        points, gates = self.scaled(values), None
        if self.gates:
            points, gates = np.hsplit(points, [self.features - len(self.gates)])
        if self.metric == "correlation":
            is_varied = np.ptp(points, axis=1, keepdims=True) > 0
            points = (points - points.mean(axis=1, keepdims=True)) * is_varied
        if self.is_projected:
            points = (unit_vectors if self.on_globe else _directions)(np.ascontiguousarray(points))
        return (
            points if gates is None else np.column_stack([gates * self.scaled_gates.scales, points])
        )

    def prepare(self, block: Block, start: int, groups: Ints | None = None) -> Rows:
        """The usable rows of a block that begins at row `start`. They may share its memory."""
        points = self.points(block.values)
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


def eastward(west: Floats, east: Floats) -> Floats:
    return np.where(east >= west, east - west, (east - west) % 360)


def boxes_around(lows: Floats, highs: Floats) -> tuple[Floats, Floats]:
    """Boxes around the unit vectors of ranges of longitude and latitude."""
    west, width = lows[:, :1], np.minimum(eastward(lows[:, :1], highs[:, :1]), 360)
    south, north = np.clip(lows[:, 1:], -90, 90), np.clip(highs[:, 1:], -90, 90)
    # Sines and cosines are extreme at the ends of a range, or at a right angle inside it.
    turns = np.minimum((np.arange(0, 360, 90) - west) % 360, width)
    longitudes = np.radians(west % 360 + np.hstack([0 * west, width, turns]))[:, :, None]
    latitudes = np.radians(np.hstack([south, north, np.clip(0, south, north)]))[:, None, :]
    across = np.cos(latitudes)
    axes = np.broadcast_arrays(
        across * np.cos(longitudes), across * np.sin(longitudes), np.sin(latitudes)
    )
    vectors = np.stack(axes, axis=3).reshape(len(lows), 18, 3)
    return vectors.min(axis=1) - 8e-15, vectors.max(axis=1) + 8e-15
