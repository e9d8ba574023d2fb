"""CLIQUE's units: cells of a grid on some of the axes, and the rows that are in them.

An *item* is one interval of one axis: axis * intervals + interval. A unit is its items, ascending.
A stretch of rows has a bitmap for each item, so that a unit's rows are an AND of a few bitmaps.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shoal.engine.access import bounds
from shoal.engine.arrays import Array, Floats, Ints, signed_exp, signed_log
from shoal.engine.disjoint_set import flatten, unite
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import count_bits, lowest_bit
from shoal.engine.lottery import mixed
from shoal.engine.slabs import Slab, Slabs
from shoal.engine.spill import rebatched

_MOST_STRETCH = 1 << 14
_STRETCH_BITS = 1 << 23  # in all of its bitmaps
_DIGITS = 8  # of an edge, past the first of an interval's width


def grid(rows: Slabs, logged: Iterable[int], intervals: int) -> Floats:
    """[axis, interval + 1]: equal steps over each range, the last edge above all values.

    Edges are short decimals, so that 0.3 lies on the edge 0.3 here and in any database's SQL.
    """
    corners = np.concatenate(list(rows.map(lambda _, slab: np.array(bounds(slab.points)))))
    low, high, logs = corners.min(axis=0), corners.max(axis=0), list(logged)
    ends = np.column_stack([low, high])
    ends[logs] = signed_log(ends[logs])
    edges = ends[:, :1] + np.diff(ends) * np.arange(intervals + 1) / intervals
    edges[logs] = signed_exp(edges[logs])
    edges[low == high] = np.nan
    for axis in np.flatnonzero(low < high).tolist():
        own, least, most = edges[axis].tolist(), float(low[axis]), float(high[axis])
        places = _DIGITS - math.floor(math.log10(max(np.diff(own).min(), 1e-290)))
        short = [round(edge, places) + 0.0 for edge in (least, *own[1:-1], most)]
        if short[0] > least:
            short[0] = min(round(least - 10.0**-places, places), least)
        short[-1] = max(round(most + 10.0**-places, places), math.nextafter(most, math.inf))
        edges[axis] = np.maximum.accumulate(np.minimum(short, short[-1]))
    return np.asarray(edges)


def scan[Result](
    rows: Slabs, edges: Floats, units: Array, task: Callable[[Slab, Array, Array], Result],
    width: int = 0,
) -> Iterator[Result]:  # fmt: skip
    """In order, `task` of each stretch, its bitmaps, and the units as rows of those.

    Stretches are short enough for `width` more bitmaps, and do not depend on the budget.
    """
    intervals, (items, places) = edges.shape[1] - 1, np.unique(units, return_inverse=True)
    slots, axes = np.full(len(edges) * intervals, len(items)), np.unique(items // intervals)
    slots[items], places = np.arange(len(items)), places.reshape(units.shape).astype(np.int32)
    size = 64 * max(1, min(_STRETCH_BITS // (len(items) + width + 1), _MOST_STRETCH) // 64)

    def run(slab: Slab) -> Result:
        bits = np.zeros((len(items) + 1, -(-len(slab) // 64)), np.int64)
        _mark(slab.points, edges, axes.astype(np.int64), slots, bits)
        return task(slab, bits, places)

    work = map if rows.rows <= size else rows.workspace.map
    for result in work(run, rebatched(rows, size, Slab.joined)):
        rows.workspace.progress.advance(0)
        yield result


def weigh(rows: Slabs, edges: Floats, units: Array, scale: float) -> Ints:
    """Each unit's rows, in one scan; or their weights, each times `scale` and rounded."""

    def task(slab: Slab, bits: Array, places: Array) -> Ints:
        sums, weights = np.zeros(len(places), np.int64), np.rint(slab.weights * scale)
        _weigh(bits, places, weights.astype(np.int64), np.empty_like(bits[0]), sums)
        return sums

    return sum(scan(rows, edges, units, task), np.zeros(len(units), np.int64))


class Sets(NamedTuple):
    """The distinct sets of clusters in a stretch of rows."""

    of_rows: Ints  # -1 for none
    pairs: Ints  # (set, cluster), ascending
    marks: Ints  # a hash of each


def members(bits: Array, places: Array, owners: Ints, rows: int) -> Sets:
    masks, sums = (
        np.zeros((owners.max(initial=-1) + 1, bits.shape[1]), np.int64),
        np.zeros(rows, np.int64),
    )
    _cover(bits, places, owners, np.empty_like(bits[0]), masks, sums)
    inside, sets = np.flatnonzero(sums), np.full(rows, -1)
    marks, firsts, sets[inside] = np.unique(sums[inside], return_index=True, return_inverse=True)
    shifts = (inside[firsts] & 7).astype(np.uint8)
    pairs = np.argwhere((masks.view(np.uint8)[:, inside[firsts] >> 3] >> shifts & 1).T)
    return Sets(sets, pairs, marks)


def joined(units: Array, intervals: int, most: int, stop: Ints) -> Array | None:
    """Those of one more axis whose every projection is among these; None if over `most`."""
    found = np.empty((most + 1, units.shape[1] + 1), np.int32)
    count = _join(units, intervals, np.empty_like(units[0]), found, stop)
    return found[:count].copy() if count <= most else None


def connected(units: Array, intervals: int) -> Ints:
    """For each unit, the first of those that it reaches through shared faces."""
    parent = np.arange(len(units))
    _connect(units, intervals, np.empty_like(units[0]), parent)
    flatten(parent)
    return parent


@inline
def _intersect(bits: Array, unit: Array, both: Array) -> None:
    for word in range(len(both)):
        both[word] = -1
    for item in unit:
        own = bits[item]
        for word in range(len(both)):
            both[word] &= own[word]


@inline
def _find(units: Array, wanted: Array) -> int:
    """Its place among ascending units, or -1."""
    low, high = 0, len(units)
    while low < high:
        middle, at = (low + high) // 2, 0
        while at < len(wanted) and units[middle, at] == wanted[at]:
            at += 1
        if at == len(wanted):
            return middle
        low, high = (middle + 1, high) if units[middle, at] < wanted[at] else (low, middle)
    return -1


@kernel
def _mark(points: Floats, edges: Floats, axes: Ints, slots: Ints, bits: Array) -> None:
    """A row outside an axis's range is in none of its intervals."""
    intervals = edges.shape[1] - 1
    for start in range(0, len(points), 64):
        for axis in axes:
            own = edges[axis]
            stretch = intervals / (own[intervals] - own[0])
            for row in range(start, min(start + 64, len(points))):
                value = points[row, axis]
                if own[0] <= value < own[intervals]:
                    guess = (value - own[0]) * stretch
                    cell = int(guess) if guess < intervals else intervals - 1
                    while value < own[cell]:
                        cell -= 1
                    while value >= own[cell + 1]:
                        cell += 1
                    bits[slots[axis * intervals + cell], start >> 6] |= 1 << (row & 63)


@kernel
def _weigh(bits: Array, units: Array, weights: Ints, both: Array, sums: Ints) -> None:
    last = units.shape[1] - 1
    for number, unit in enumerate(units):
        is_like = number > 0
        for at in range(last if number else 0):
            is_like &= unit[at] == units[number - 1, at]
        if not is_like:
            _intersect(bits, unit[:last], both)
        own, total = bits[unit[last]], 0
        for word in range(0 if len(weights) else len(both)):
            total += count_bits(both[word] & own[word])
        for word in range(len(both) if len(weights) else 0):
            left = both[word] & own[word]
            while left:
                total, left = total + weights[64 * word + lowest_bit(left)], left & (left - 1)
        sums[number] = total


@kernel
def _cover(bits: Array, units: Array, owners: Ints, both: Array, masks: Array, sums: Ints) -> None:
    for number, unit in enumerate(units):
        _intersect(bits, unit, both)
        mask = masks[owners[number]]
        for word in range(len(both)):
            mask[word] |= both[word]
    for cluster in range(len(masks)):
        mark = mixed(mixed(cluster + 1))
        for word in range(len(both)):
            left = masks[cluster, word]
            while left:
                sums[64 * word + lowest_bit(left)] += mark
                left &= left - 1


@kernel
def _join(units: Array, intervals: int, wanted: Array, found: Array, stop: Ints) -> int:
    count, last = 0, units.shape[1] - 1
    for first in range(len(units)):
        for second in range(first + 1, len(units)):
            is_like = True
            for at in range(last):
                is_like &= units[first, at] == units[second, at]
            if not is_like:
                break
            if units[first, last] // intervals == units[second, last] // intervals:
                continue
            for left_out in range(last):
                for at in range(last):
                    wanted[at] = units[first, at + (at >= left_out)]
                wanted[last] = units[second, last]
                if _find(units, wanted) < 0:
                    break
            else:
                for at in range(last + 1):
                    found[count, at] = units[first, at]
                found[count, last + 1], count = units[second, last], count + 1
                if count == len(found) or stop[0]:
                    return count
    return count


@kernel
def _connect(units: Array, intervals: int, wanted: Array, parent: Ints) -> None:
    for number, unit in enumerate(units):
        for moved in range(len(unit)):
            for at in range(len(unit)):
                wanted[at] = unit[at] + (at == moved)
            other = _find(units, wanted) if wanted[moved] % intervals else -1
            if other >= 0:
                unite(parent, number, other)
