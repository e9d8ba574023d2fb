"""Points, lines and polygons, which Shapely tests from their WKB on a shelf.

On the globe, edges are arcs of great circles. Each pair is drawn on a plane that touches the sphere
between them, where such arcs are straight, and their nearest points there are measured on the
sphere. A shape's longitudes run on past 180 if it crosses that meridian.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from shoal.engine.access import Window
from shoal.engine.arrays import Array, Floats
from shoal.engine.distinct import numbers_of
from shoal.engine.features import EARTH_RADIUS, unit_vectors
from shoal.engine.metrics import Gates
from shoal.engine.rulers.boxed import BoxedRuler
from shoal.engine.shelf import HANDLE, Shelf

CENTRE, BOX, REST = slice(0, 2), slice(2, 6), slice(2, 13)
FEATURES = 13
"""A shape's features: its box's centre; west, south, east and north; the other coordinate of a
vertex on each of those sides; a hash; and its handle. A point ends with all but the centre."""

_LOADED_BYTES = 2 << 20
_PREPARED_BYTES = 4096  # a shape with more is indexed
_RECENTRED = 0.02  # radians; a pair that is larger is drawn again, around its nearest points
_OWN = slice(-11, None)


@dataclass
class ShapeRuler(BoxedRuler):
    grouped: bool
    window: Window
    gates: Gates
    shelf: Shelf
    on_globe: bool
    eps: float | None  # in metres on the globe
    predicate: str | Callable[[Any, Any], Any] | None
    is_predicting: bool  # then an equal shape stands for the row itself

    def __post_init__(self) -> None:
        is_reflexive = self.predicate in (None, "intersects")
        self.handle, self.bytes_per_row = HANDLE * is_reflexive, 200
        if is_reflexive:
            reach = self.window.reach * (1 - 1e-6) - 1e-12 * self.on_globe
            self.sure = max(max(reach, 0) ** 2, 5e-324) if not self.predicate else -1.0

    def vertices(self, points: Floats) -> Floats:
        if self.sure < 0:
            return super().vertices(points)
        vertices = points[:, _OWN].take([0, 4, 5, 1, 2, 6, 7, 3], axis=1).reshape(-1, 2)
        return (unit_vectors(vertices) if self.on_globe else vertices).reshape(len(points), 4, -1)

    def test(self, points: Floats, others: Floats) -> Floats:
        """The lesser shape of a pair comes first, so that either side gets the same answer."""
        own, theirs = points[:, _OWN], others[:, _OWN]
        differing = (own[:, :-HANDLE] != theirs[:, :-HANDLE]).argmax(axis=1)
        swaps = (own > theirs)[np.arange(len(own)), differing][:, None]
        own, theirs = np.where(swaps, theirs, own), np.where(swaps, own, theirs)
        larger = np.where(own[:, -1] < theirs[:, -1], theirs[:, -2], own[:, -2])
        order, found = larger.argsort(kind="stable"), np.empty(len(own))
        sizes = np.sort([own[order, -1], theirs[order, -1]], axis=0)
        if not (self.on_globe and self.eps is not None):  # where each pair is drawn afresh
            sizes[1] *= np.diff(larger[order], prepend=-1) > 0
        edges = np.flatnonzero(np.diff(sizes.sum(axis=0).cumsum() // _LOADED_BYTES)) + 1
        for some in np.split(order, edges):
            found[some] = self._tested(own[some], theirs[some])
        same = slice(-HANDLE) if self.is_predicting else slice(-HANDLE, None)
        return np.where((own[:, same] == theirs[:, same]).all(axis=1), 0, found)

    def _tested(self, own: Floats, theirs: Floats) -> Floats:
        a, b = np.split(load(self.shelf, np.concatenate([own, theirs])), 2)
        found, is_second = np.zeros(len(a)), own[:, -1] < theirs[:, -1]
        larger, lesser = np.where(is_second, b, a), np.where(is_second, a, b)
        is_detailed = np.maximum(own[:, -1], theirs[:, -1]) > _PREPARED_BYTES
        shapely.prepare(larger[is_detailed])
        if self.eps is not None and self.on_globe:
            found = _on_globe(a, b, own[:, :4], theirs[:, :4])
            found[found > self.eps * (1 + 1e-12) + 1e-8] = math.inf
        elif self.eps is not None:
            some, is_open = np.flatnonzero(is_detailed), ~is_detailed
            some = some[~shapely.intersects(larger[some], lesser[some])]
            is_open[some] = shapely.dwithin(larger[some], lesser[some], self.eps * (1 + 1e-9))
            found[some], found[is_open] = math.inf, shapely.distance(a[is_open], b[is_open])
            found[found > self.eps] = math.inf
        if callable(self.predicate):
            near = np.flatnonzero(found < math.inf)
            found[near[~np.fromiter(map(self.predicate, a[near], b[near]), bool)]] = math.inf
        elif self.predicate is not None:
            holds = getattr(shapely, self.predicate)
            is_near = holds(larger, lesser)
            for turn in (-360, 360) if self.on_globe else ():
                meet = (theirs[:, 0] + turn <= own[:, 2]) & (theirs[:, 2] + turn >= own[:, 0])
                moved = shapely.transform(b[meet], lambda xy, turn=turn: xy + np.array([turn, 0]))
                is_near[meet] |= holds(a[meet], moved)
            found[~is_near] = math.inf
        return found


def load(shelf: Shelf, points: Floats) -> Array:
    """The shapes of rows that end with handles. Each is parsed once."""
    numbers, firsts = numbers_of(np.ascontiguousarray(points[:, -HANDLE:]).view(np.int64))
    data, places = shelf.take(points[firsts])
    edges = places.tolist()
    values = map(data.tobytes().__getitem__, map(slice, edges, edges[1:]))
    return np.asarray(shapely.from_wkb(np.fromiter(values, object, len(firsts)))[numbers])


def _on_globe(a: Array, b: Array, own: Floats, theirs: Floats) -> Floats:
    """Metres between the shapes of each pair, given their boxes."""
    theirs = theirs + 360 * np.round((own[:, :1] - theirs[:, :1]) / 360) * [1, 0, 1, 0]
    between = np.maximum(own[:, :2], theirs[:, :2]) + np.minimum(own[:, 2:], theirs[:, 2:])
    ends = _nearest_points(a, b, unit_vectors(between / 2))
    spans = np.maximum(own[:, 2:], theirs[:, 2:]) - np.minimum(own[:, :2], theirs[:, :2])
    large = np.flatnonzero((spans.max(axis=1) > math.degrees(_RECENTRED)) & np.ptp(ends, 1).any(1))
    if len(large):
        ends[large] = _nearest_points(a[large], b[large], _unit(ends[large].sum(axis=1)))
    chords = np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1)
    return np.asarray(2 * EARTH_RADIUS * np.arcsin(np.minimum(chords / 2, 1)))


def _nearest_points(a: Array, b: Array, centres: Floats) -> Floats:
    """[pair, side, axis]: unit vectors, as the gnomonic projections around `centres` show them."""
    easts = _unit(np.cross(np.where(np.abs(centres[:, 2:]) < 0.9, [0, 0, 1], [1, 0, 0]), centres))
    frames = np.stack([easts, np.cross(centres, easts), centres], axis=1)
    lines = shapely.shortest_line(_drawn(a, frames), _drawn(b, frames))
    flat = shapely.get_coordinates(lines).reshape(-1, 2, 2)
    return _unit(np.einsum("psi,pia->psa", flat, frames[:, :2]) + centres[:, None])


def _drawn(shapes: Array, frames: Floats) -> Array:
    degrees, owners = shapely.get_coordinates(shapes, return_index=True)
    turned = np.einsum("via,va->vi", frames[owners], unit_vectors(degrees))
    return np.asarray(shapely.set_coordinates(shapes.copy(), turned[:, :2] / turned[:, 2:]))


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def areas(shapes: Array, *, on_globe: bool) -> Floats:
    """On the globe in square metres, by Lambert's cylindrical projection, which keeps them."""
    if on_globe:
        shapes = shapely.segmentize(shapes, 0.1)
        radians = np.radians(shapely.get_coordinates(shapes))
        radians[:, 1] = np.sin(radians[:, 1])
        shapes = shapely.set_coordinates(shapes, radians * EARTH_RADIUS)
    return np.asarray(shapely.area(shapes))
