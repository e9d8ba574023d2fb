"""Distances from rows to a few representatives, with 32 of one or the other in the lanes.

A *tile* is 32 rows stored axis by axis. Every route adds the same squared gaps in the same order,
so a row has one distance to a centre, however it was found. No dot products are used: they lose
the digits of data that lies far from the origin.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import INLINE_OPTIONS, inline, kernel
from shoal.engine.lanes import (
    NARROW,
    STRIP,
    WIDE,
    Lanes,
    aligned,
    fused,
    gathered,
    if_less,
    least_of,
    load_narrow,
    load_strip,
    load_wide,
    lowest_bit,
    store,
    store_turned,
    zeros_strip,
    zeros_wide,
)
from shoal.engine.metrics import Euclidean, Mixed, fold, root

type Measure = Any  # a `Metric`, `Mixed` or a `Lookup`; outside kernels, also a `Ruler`

_RULED_VALUES = 1 << 19


class Lookup(NamedTuple):
    """A point's one axis is its number in a table of distances."""

    table: Floats

    def root(self, total: Any) -> Any:
        return total


def step(metric: Any, total: Lanes, a: Lanes, b: float, axis: int) -> Lanes:
    """A total after one more axis. It exists in kernels only."""
    raise NotImplementedError


def _compiled_step(metric: Any, total: Any, a: Any, b: Any, axis: Any) -> Any:
    def mixed(metric: Any, total: Any, a: Any, b: Any, axis: Any) -> Any:
        stretched = (a - b) * metric.stretches[axis]
        return total + min(stretched * stretched, metric.caps[axis])

    if metric.instance_class is Euclidean:
        return lambda metric, total, a, b, axis: fused(a - b, a - b, total)
    if metric.instance_class is Mixed:
        return mixed
    if metric.instance_class is Lookup:
        return lambda metric, total, a, b, axis: gathered(metric.table[int(b)], a)
    return lambda metric, total, a, b, axis: fold(metric, total, a - b)


overload(step, jit_options=INLINE_OPTIONS, strict=False)(_compiled_step)


@inline
def between(metric: Measure, a: Floats, b: Floats) -> float:
    """The total between two points."""
    total = 0.0
    for axis in range(len(a)):
        total = step(metric, total, a[axis], b[axis], axis)
    return total


@inline
def gather(points: Floats, rows: Any, tile: Floats) -> None:
    """Up to 32 rows, by an array or a range's ends, as a tile. Spare lanes repeat the last."""
    axes = points.shape[1]
    if axes < NARROW:
        for axis in range(axes):
            for place in range(WIDE):
                tile[axis, place] = points[np.uint64(_nth(rows, place)), axis]
        return
    for place in range(0, WIDE, NARROW):
        a, b = _nth(rows, place) * axes, _nth(rows, place + 1) * axes
        c, d = _nth(rows, place + 2) * axes, _nth(rows, place + 3) * axes
        e, f = _nth(rows, place + 4) * axes, _nth(rows, place + 5) * axes
        g, h = _nth(rows, place + 6) * axes, _nth(rows, place + 7) * axes
        for start in range(0, axes, NARROW):
            at = min(start, axes - NARROW)
            block = (
                load_narrow(points, a + at), load_narrow(points, b + at),
                load_narrow(points, c + at), load_narrow(points, d + at),
                load_narrow(points, e + at), load_narrow(points, f + at),
                load_narrow(points, g + at), load_narrow(points, h + at),
            )  # fmt: skip
            store_turned(tile, at * WIDE + place, block)


def _nth(rows: Any, place: int) -> int:
    """It exists in kernels only."""
    raise NotImplementedError


def _compiled_nth(rows: Any, place: Any) -> Any:
    if isinstance(rows, types.Array):
        return lambda rows, place: rows[np.uint64(min(place, len(rows) - 1))]
    return lambda rows, place: min(rows[0] + place, rows[1] - 1)


overload(_nth, jit_options=INLINE_OPTIONS, strict=False)(_compiled_nth)


@inline
def transpose(points: Floats, start: int, tile: Floats) -> None:
    """The same for the rows from `start`."""
    gather(points, (start, len(points)), tile)


def tiled(points: Floats) -> Floats:
    """[tile, axis, lane]"""
    tiles = aligned(-(-len(points) // WIDE), points.shape[1], WIDE)
    _tile(points, tiles)
    return tiles


def padded(weights: Floats) -> Floats:
    """With zeros for the spare lanes of the last tile."""
    return np.concatenate([weights, np.zeros(-len(weights) % WIDE)])


@kernel
def _tile(points: Floats, tiles: Floats) -> None:
    for tile in range(len(tiles)):
        transpose(points, tile * WIDE, tiles[tile])


@inline
def to_point(metric: Measure, tile: Floats, point: Floats) -> Lanes:
    """The totals from a tile's rows to one point."""
    totals = zeros_wide()
    for axis in range(len(point)):
        totals = step(metric, totals, load_wide(tile, axis * WIDE), point[axis], axis)
    return totals


@inline
def _ranked(found: Any, totals: Lanes, centre: int) -> Any:
    best, least, second = found
    return (
        if_less(totals, least, centre, best),
        min(totals, least),
        min(second, max(totals, least)),
    )


@inline
def two_nearest(metric: Measure, tile: Floats, centres: Floats, among: Ints, found: Floats) -> None:
    """Fill `found` with each row's nearest centre, its distance, and that of the next nearest.

    A tie goes to the first in `among`. Four centres share each load of the tile.
    """
    for lane in range(0, WIDE, STRIP):
        far = zeros_strip() + math.inf
        ranks = zeros_strip() + among[0], far, far
        for at in range(0, len(among) - 3, 4):
            a = b = c = d = zeros_strip()
            i, j, k, m = among[at], among[at + 1], among[at + 2], among[at + 3]
            for axis in range(centres.shape[1]):
                values = load_strip(tile, axis * WIDE + lane)
                a = step(metric, a, values, centres[i, axis], axis)
                b = step(metric, b, values, centres[j, axis], axis)
                c = step(metric, c, values, centres[k, axis], axis)
                d = step(metric, d, values, centres[m, axis], axis)
            ranks = _ranked(_ranked(_ranked(_ranked(ranks, a, i), b, j), c, k), d, m)
        for centre in among[len(among) & ~3 :]:
            a = zeros_strip()
            for axis in range(centres.shape[1]):
                values = load_strip(tile, axis * WIDE + lane)
                a = step(metric, a, values, centres[centre, axis], axis)
            ranks = _ranked(ranks, a, centre)
        store(found, lane, ranks[0])
        store(found, WIDE + lane, root(metric, ranks[1]))
        store(found, 2 * WIDE + lane, root(metric, ranks[2]))


@inline
def closest(columns: Floats, width: int, point: Floats) -> tuple[int, float]:
    """The nearest of `width` points that lie axis by axis, and its squared Euclidean distance.

    `width` is a multiple of 32, and unused places hold infinity.
    """
    best, least = 0, math.inf
    for start in range(0, width, WIDE):
        totals = zeros_wide()
        for axis in range(len(point)):
            gaps = load_wide(columns, axis * width + start) - point[axis]
            totals = fused(gaps, gaps, totals)
        lowest = least_of(totals)
        if lowest < least or not start:
            best, least = start + lowest_bit(totals == lowest), lowest
    return best, least


class Nearest(NamedTuple):
    """For each row."""

    centres: Ints
    own: Floats  # the distance to that centre
    other: Floats  # and to the nearest of the rest; infinite if there is none


def nearest(metric: Measure, points: Floats, centres: Floats) -> Nearest:
    if not isinstance(metric, tuple):
        return _by_ruler(metric, points, centres, None)
    found = Nearest(np.empty(len(points), np.int64), np.empty(len(points)), np.empty(len(points)))
    room = aligned(points.shape[1] + 3, WIDE)
    _nearest(metric, points, centres, np.arange(len(centres)), room[3:], room[:3], found)
    return found


def given(metric: Measure, points: Floats, centres: Floats, chosen: Ints) -> Nearest:
    """For rows that have their centres by some other rule than being nearest."""
    if not isinstance(metric, tuple):
        return _by_ruler(metric, points, centres, chosen)
    found = nearest(metric, points, centres)
    _correct(metric, points, centres, chosen, found)
    return found


def _by_ruler(ruler: Any, points: Floats, centres: Floats, chosen: Ints | None) -> Nearest:
    found = Nearest(np.empty(len(points), np.int64), *np.empty((2, len(points))))
    size = max(1, _RULED_VALUES // len(centres))
    for some in (slice(at, at + size) for at in range(0, len(points), size)):
        block = ruler.between(points[some], centres)
        own = found.centres[some] = block.argmin(axis=1) if chosen is None else chosen[some]
        places, is_apart = (np.arange(len(own)), own), (points[some] != centres[own]).any(axis=1)
        found.own[some], block[places] = block[places] * is_apart, math.inf
        found.other[some] = block.min(axis=1)
    return found


@kernel
def _nearest(
    metric: Measure, points: Floats, centres: Floats, among: Ints, tile: Floats, ranks: Floats,
    found: Nearest,
) -> None:  # fmt: skip
    for start in range(0, len(points), WIDE):
        transpose(points, start, tile)
        two_nearest(metric, tile, centres, among, ranks)
        for place in range(min(WIDE, len(points) - start)):
            found.centres[start + place] = int(ranks[0, place])
            found.own[start + place], found.other[start + place] = ranks[1, place], ranks[2, place]


@kernel
def _correct(
    metric: Measure, points: Floats, centres: Floats, chosen: Ints, found: Nearest
) -> None:
    for row in range(len(points)):
        if chosen[row] != found.centres[row]:
            found.centres[row], found.other[row] = chosen[row], found.own[row]
            found.own[row] = root(metric, between(metric, points[row], centres[chosen[row]]))
