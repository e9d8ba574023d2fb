"""Lloyd's iterations (1957), with the labels that measuring every distance would give.

Three things spare work. A row is left alone while the centres have moved less than the gap between
its two nearest (Hamerly 2010). The other rows are taken in tiles of one old centre, and meet only
the centres within twice their distance of it (Phillips 2002). And only rows that change cluster
touch the sums. A tie goes to the first centre. An empty cluster takes the row that is farthest
from its centre, as in scikit-learn.

An iteration is one scan. Each row has 12 bytes of state, which spill with the rows.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.disjoint_set import peek
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import (
    NARROW,
    WIDE,
    aligned,
    first_lanes,
    if_less,
    least_of,
    load_wide,
    lowest_bit,
    prefetch,
    store,
    zeros_wide,
)
from shoal.engine.metrics import root
from shoal.engine.nearest import Measure, between, gather, to_point, transpose, two_nearest
from shoal.engine.slabs import Slab, Slabs, weight_at
from shoal.engine.tally import Axes, Tally, add, clear, empty_tally, find_centre
from shoal.engine.workspace import Workspace

_MARGIN = 1e-9  # bounds are loosened by far more than rounding can tighten them
_MOST_COMPARED_CENTRES = 1024
_WINDOW = 4096

type _Far = tuple[Slab, Floats, Array]  # rows, their totals to their centres, and their labels


class Limits(NamedTuple):
    iterations: int
    shift: float  # stop once the squares of the centres' moves add up to no more


class _Centres(NamedTuple):
    points: Floats
    gaps: Floats  # between them; empty where that would cost more than it saves
    wear: Floats  # how much of a row's slack the moves so far may have used, by its centre
    drifts: Floats
    moved: Floats  # room for one


class _Room(NamedTuple):
    """One thread's working memory."""

    tile: Floats
    ranks: Floats
    reaches: Floats  # [2, lane]
    margins: Floats
    among: Ints
    ends: Ints
    order: Ints


class _State(NamedTuple):
    """For each row of a slab."""

    labels: Array  # the centre's number + 1, and 0 at first
    slack: Floats  # the row stays where it is while this is above its centre's wear
    moved: Array  # [2, count]: the rows that just changed cluster, and their old labels


def _centres(points: Floats, rows: int) -> _Centres:
    count = len(points)
    compared = count if 8 <= count <= min(_MOST_COMPARED_CENTRES, rows // 8) else 0
    gaps = np.empty((compared, count + -count % WIDE))
    return _Centres(points, gaps, np.zeros(count), np.zeros(count), np.empty(points.shape[1]))


def _room(centres: Floats, rows: int) -> _Room:
    (count, axes), lanes = centres.shape, aligned(centres.shape[1] + 5, WIDE)
    whole = np.empty(2 * count + 2 + min(rows, max(_WINDOW, WIDE * count)), np.int64)
    among, ends, order = whole[:count], whole[count : 2 * count + 2], whole[2 * count + 2 :]
    margins = np.empty(count + -count % WIDE)
    return _Room(lanes[:axes], lanes[axes:-2], lanes[-2:], margins, among, ends, order)


class _Reassigner(NamedTuple):
    metric: Measure
    centres: _Centres

    def reassign(self, _: int, slab: Slab, labels: Array, slack: Floats) -> tuple[_State, int]:
        state = _State(labels, slack, np.empty((2, len(slab)), np.int32))
        room = _room(self.centres.points, len(slab))
        return state, _reassign(self.metric, slab.points, self.centres, room, state)

    def __reduce__(self) -> tuple[Any, ...]:
        """The gaps are quicker to measure again than to send."""
        return _with_gaps, (
            self.metric,
            self.centres._replace(gaps=np.empty(0)),
            self.centres.gaps.shape,
        )


def _with_gaps(metric: Measure, centres: _Centres, shape: tuple[int, int]) -> _Reassigner:
    centres = centres._replace(gaps=np.empty(shape))
    _compare(metric, centres, _room(centres.points, 0))
    return _Reassigner(metric, centres)


def lloyd(
    rows: Slabs, metric: Measure, axes: Axes, start: Floats, limits: Limits
) -> tuple[Floats, int, bool]:
    """The centres, less any that no row can fill; the iterations; and whether they converged."""
    centres, marks = _centres(start.copy(), rows.rows), rows.marks(np.int32, float)
    tally, room = empty_tally(axes, len(start)), _room(start, 0)

    def apply(tally: Tally, found: tuple[Slab, tuple[_State, int]]) -> Tally:
        slab, moves = found
        _apply(axes, tally, slab.points, slab.weights, *moves)
        return tally

    for iteration in range(1, limits.iterations + 1):
        tally = rows.sweep(marks, _Reassigner(metric, centres).reassign, apply, tally)
        rows.workspace.progress.advance(rows.rows)
        refilled = not tally.members.all() and _refill(
            rows, metric, axes, tally, centres.points, marks
        )
        if _move(metric, axes, tally, centres, room) <= limits.shift and not refilled:
            return centres.points[tally.members > 0], iteration, True
    return centres.points, limits.iterations, False


def _refill(
    rows: Slabs, metric: Measure, axes: Axes, tally: Tally, centres: Floats, marks: list[Any]
) -> bool:
    """Give the farthest rows to the empty clusters. False if every row is on its centre."""
    empty = np.flatnonzero(tally.members == 0)

    def farthest(slab: Slab, totals: Floats, labels: Array) -> _Far:
        some = np.flatnonzero(totals * slab.every_weight > 0)
        best = some[np.lexsort([slab.keys[some], -totals[some]])[: len(empty)]]
        return slab[best], totals[best], labels[best]

    def search(at: int, slab: Slab, labels: Array, _: Floats) -> _Far:
        totals = np.empty(len(slab))
        _own_totals(metric, slab.points, centres, labels, totals)
        return farthest(replace(slab, numbers=np.arange(at, at + len(slab))), totals, labels)

    def merge(known: list[_Far], found: tuple[Slab, _Far]) -> list[_Far]:
        slabs, totals, labels = zip(*known, found[1], strict=True)
        return [farthest(Slab.joined(slabs), np.concatenate(totals), np.concatenate(labels))]

    def mark(at: int, slab: Slab, labels: Array, slack: Floats) -> None:
        own = (far.numbers >= at) & (far.numbers < at + len(slab))
        labels[far.numbers[own] - at], slack[far.numbers[own] - at] = state.labels[own], -np.inf

    ((far, _, before),) = rows.sweep(marks, search, merge, list[_Far]())
    if len(far):
        moved = np.array([np.arange(len(far)), before], np.int32)
        state = _State(empty[: len(far)].astype(np.int32) + 1, np.empty(0), moved)
        _apply(axes, tally, far.points, far.weights, state, len(far))
        rows.sweep(marks, mark, lambda *_: None, None)
    return len(far) > 0


def settle(
    workspace: Workspace, slab: Slab, metric: Measure, axes: Axes, starts: Floats, limits: Limits
) -> Floats:
    """Iterate on rows in memory from each of several starts, in place. Returns their costs.

    A cluster that falls empty stays where it is.
    """
    costs, rows = np.empty(len(starts)), len(slab)

    def run(first: int, last: int) -> None:
        state = _State(np.empty(rows, np.int32), np.empty(rows), np.empty((2, rows), np.int32))
        _settle(
            metric, slab.points, slab.weights, axes, empty_tally(axes, starts.shape[1]),
            _centres(starts[first].copy(), rows), _room(starts[first], rows), state, limits,
            starts[first:last], costs[first:last], workspace.stop,
        )  # fmt: skip

    workspace.split(run, len(starts), 1 + (1 << 15) // (rows * starts.shape[1]))
    return costs


@kernel
def _settle(
    metric: Measure, points: Floats, weights: Floats, axes: Axes, tally: Tally, centres: _Centres,
    room: _Room, state: _State, limits: Limits, starts: Floats, costs: Floats, stop: Ints,
) -> None:  # fmt: skip
    for attempt, start in enumerate(starts):
        for row in range(len(points)):
            state.labels[row] = 0
        for cluster in range(len(start)):
            clear(tally, cluster)
            centres.wear[cluster] = 0
            for axis in range(points.shape[1]):
                centres.points[cluster, axis] = start[cluster, axis]
        for _ in range(limits.iterations):
            count = _reassign(metric, points, centres, room, state)
            _apply(axes, tally, points, weights, state, count)
            if _move(metric, axes, tally, centres, room) <= limits.shift or peek(stop, 0):
                break
        _own_totals(metric, points, centres.points, state.labels, state.slack)
        costs[attempt] = 0
        for row in range(len(points)):
            costs[attempt] += weight_at(weights, row) * state.slack[row]
        for cluster in range(len(start)):
            for axis in range(points.shape[1]):
                start[cluster, axis] = centres.points[cluster, axis]


@kernel
def _reassign(
    metric: Measure, points: Floats, centres: _Centres, room: _Room, state: _State
) -> int:
    """Give each row its nearest centre. Returns how many changed."""
    labels, slack, rows, before = state.labels, state.slack, state.moved[0], state.moved[1]
    row, moved, prunes = 0, 0, len(centres.gaps) > 0
    while row < len(points):
        count = moved
        while row < len(points) and count - moved < len(room.order):
            rows[count], before[count] = row, labels[row]
            limit = centres.wear[max(labels[row] - 1, 0)] * (1 + _MARGIN)
            count += (labels[row] == 0) | (not slack[row] > limit)
            row += 1
        if prunes:
            _sort(rows[moved:count], before[moved:count], room)
        for at in range(0 if prunes else count - moved):
            room.order[at] = rows[moved + at]
        spared = 0
        for start in range(0, count - moved, WIDE):
            tile = room.order[start : min(start + WIDE, count - moved)]
            for coming in room.order[start + WIDE : min(start + 2 * WIDE, count - moved)]:
                for axis in range(0, min(points.shape[1], 4 * NARROW), NARROW):
                    prefetch(points, coming * points.shape[1] + axis)
            met = _revisit(metric, points, tile, centres, room, state, prunes)
            spared += len(room.among) - 2 * met
        prunes &= spared >= 0  # sorting pays only if it halves the centres to meet
        for at in range(moved, count):
            has_moved = labels[rows[at]] != before[at]
            rows[moved], before[moved] = rows[at], before[at]
            moved += has_moved
    return moved


@inline
def _sort(rows: Array, labels: Array, room: _Room) -> None:
    ends = room.ends
    for label in range(len(ends)):
        ends[label] = 0
    for label in labels:
        ends[label + 1] += 1
    for label in range(1, len(ends)):
        ends[label] += ends[label - 1]
    for at in range(len(rows)):
        room.order[ends[labels[at]]] = rows[at]
        ends[labels[at]] += 1


@inline
def _revisit(
    metric: Measure, points: Floats, rows: Ints, centres: _Centres, room: _Room, state: _State,
    prunes: bool,
) -> int:  # fmt: skip
    """Returns how many centres the rows met."""
    gather(points, rows, room.tile)
    count, beyond = len(room.among), math.inf
    if prunes and state.labels[rows[0]]:
        count, beyond = _candidates(metric, rows, centres, room, state.labels)
    else:
        for centre in range(count):
            room.among[centre] = centre
    two_nearest(metric, room.tile, centres.points, room.among[:count], room.ranks)
    for place, row in enumerate(rows):
        centre, own = int(room.ranks[0, place]), room.ranks[1, place]
        other = min(room.ranks[2, place], beyond + room.reaches[1, place])
        state.labels[row] = centre + 1
        state.slack[row] = other * (1 - _MARGIN) - own * (1 + _MARGIN) + centres.wear[centre]
    return count


@inline
def _candidates(
    metric: Measure, rows: Ints, centres: _Centres, room: _Room, labels: Array
) -> tuple[int, float]:
    """List the centres that could be nearest to a row of the tile, which is sorted by label.

    Returns their count, and a distance. A row is at least that and `reaches[1]` from the rest.
    """
    margins, start = room.margins, 0
    for at in range(0, len(margins), WIDE):
        store(margins, at, zeros_wide() + math.inf)
    while start < len(rows):
        label, end, reach = labels[rows[start]], start, 0.0
        store(room.reaches, 0, root(metric, to_point(metric, room.tile, centres.points[label - 1])))
        while end < len(rows) and labels[rows[end]] == label:
            reach = max(reach, room.reaches[0, end] * (2 + _MARGIN))
            end += 1
        for place in range(start, end):
            room.reaches[1, place] = reach - room.reaches[0, place]
        gaps, start = centres.gaps[label - 1], end
        for at in range(0, len(margins), WIDE):
            store(margins, at, min(load_wide(gaps, at) - reach, load_wide(margins, at)))
    count, beyond = 0, zeros_wide() + math.inf
    for at in range(0, len(margins), WIDE):
        some = load_wide(margins, at)  # spare lanes repeat the last centre
        near = (some <= 0.0) & first_lanes(len(room.among) - at)
        beyond = min(beyond, if_less(0.0, some, some, math.inf))
        while near:
            room.among[count] = at + lowest_bit(near)
            count, near = count + 1, near & (near - 1)
    return count, least_of(beyond)


@kernel
def _apply(
    axes: Axes, tally: Tally, points: Floats, weights: Floats, state: _State, count: int
) -> None:
    for at in range(count):
        row, before = state.moved[0, at], state.moved[1, at]
        if before:
            add(axes, tally, before - 1, points[row], -weight_at(weights, row))
        add(axes, tally, state.labels[row] - 1, points[row], weight_at(weights, row))


@kernel
def _move(metric: Measure, axes: Axes, tally: Tally, centres: _Centres, room: _Room) -> float:
    """Put each centre where its rows are. Returns the sum of the squares of the moves."""
    points, drifts = centres.points, centres.drifts
    shift = largest = second = 0.0
    for cluster in range(len(points)):
        drifts[cluster] = 0
        if find_centre(axes, tally, cluster, centres.moved):
            total = between(metric, points[cluster], centres.moved)
            shift, drifts[cluster] = shift + total, root(metric, total)
            for axis in range(points.shape[1]):
                points[cluster, axis] = centres.moved[axis]
        second, largest = max(second, min(largest, drifts[cluster])), max(largest, drifts[cluster])
    for cluster, drift in enumerate(drifts):
        centres.wear[cluster] += drift + (second if drift == largest else largest)
    _compare(metric, centres, room)
    return shift


@kernel
def _compare(metric: Measure, centres: _Centres, room: _Room) -> None:
    points = centres.points
    for start in range(0, len(centres.gaps), WIDE):
        transpose(points, start, room.tile)
        for cluster in range(len(points)):
            gaps = root(metric, to_point(metric, room.tile, points[cluster]))
            store(centres.gaps[cluster], start, gaps * (1 - _MARGIN))


@kernel
def _own_totals(
    metric: Measure, points: Floats, centres: Floats, labels: Array, totals: Floats
) -> None:
    for row in range(len(points)):
        totals[row] = between(metric, points[row], centres[labels[row] - 1])
