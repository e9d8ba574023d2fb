"""Complete, average and Ward linkage by nearest-neighbour chains (Murtagh 1983), in linear memory.

A chain follows nearest clusters until two are each other's, and merges them. Ward's distance needs
only means and weights. The others are measured between rows, but only for the clusters whose means
are near enough, since no linkage is below the distance of the means. Once 2,048 clusters are left,
their distances go in a matrix of fixed size (Lance and Williams 1967).

Time is rows squared x features. A tie goes to the cluster before in the chain. The rows must be in
memory, which a sample always is.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shoal.engine.agglomerative import AgglomerativeClustering
from shoal.engine.arrays import Floats, Ints
from shoal.engine.dendrogram import Dendrogram, leaves_of
from shoal.engine.disjoint_set import peek
from shoal.engine.errors import InputError
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import (
    WIDE,
    aligned,
    fused,
    least_of,
    load_wide,
    lowest_bit,
    store,
    zeros_wide,
)
from shoal.engine.medoids import as_costs, form_of
from shoal.engine.method import Method
from shoal.engine.metrics import root
from shoal.engine.models import Model
from shoal.engine.nearest import Measure, gather, padded, tiled, to_point
from shoal.engine.slabs import check_range
from shoal.engine.spill import Vector
from shoal.engine.tree_models import Merges

_COMPLETE, _AVERAGE, _WARD = range(3)
_KINDS = {"complete": _COMPLETE, "average": _AVERAGE, "ward": _WARD}
_MATRIX_CLUSTERS = 2048
_COUNT, _LENGTH, _CURSOR = range(3)


class _Rows(NamedTuple):
    points: Floats
    weights: Floats
    links: Ints  # the next row of the same cluster, or -1
    kind: int
    form: int
    is_bounded: bool  # by the distance of the means, as under any norm


class _Clusters(NamedTuple):
    """Those that are left have the first slots. A cluster is named by its first row."""

    means: Floats  # as tiles
    sizes: Floats
    heights: Floats
    firsts: Ints
    lasts: Ints
    slots: Ints  # by name
    chain: Ints  # of names
    steps: Floats  # from each in the chain to the one before
    state: Ints


class _Room(NamedTuple):
    distances: Floats  # by slot
    wanted: Ints
    tile: Floats
    rows: Ints  # [2, lane]: those in the tile, and their slots
    lanes: Floats
    point: Floats


class Linkage(Method[AgglomerativeClustering]):
    def draft(self, k: int) -> Model:
        return self._tree.cut(self.task, k, self.asked.distance_threshold)

    def resume(self, model: Model, k: int) -> Model:
        return self.draft(k)

    @cached_property
    def _tree(self) -> Merges:
        workspace, space, count = self.task.workspace, self.task.space, self.rows.rows
        if not workspace.affords(count * (32 * self.rows.axes + 200)):
            raise InputError(
                f"linking all {count:,} rows needs more --memory; or leave out --exact"
            )
        slab, kind, p = self.rows.whole(), _KINDS[self.asked.linkage], space.order(self.asked.p)
        weights = np.maximum(slab.every_weight, 1e-12 * slab.every_weight.mean())
        rows = _Rows(
            slab.points,
            weights,
            np.full(count, -1),
            kind,
            form_of(space),
            p >= 1 and space.is_normed,
        )
        firsts, lasts, slots, chain = np.tile(np.arange(count), (4, 1))
        clusters = _Clusters(
            tiled(slab.points), padded(weights), np.zeros(count), firsts, lasts, slots, chain,
            np.empty(count), np.array([count, 0, 0]),
        )  # fmt: skip
        metric, edges = space.measure(p), np.empty((count - 1, 3))

        def room() -> _Room:
            lanes, size = aligned(self.rows.axes + 1, WIDE), len(clusters.sizes)
            whole = np.empty(size, np.int64), lanes[1:], np.empty((2, WIDE), np.int64)
            return _Room(np.empty(size), *whole, lanes[0], np.empty(self.rows.axes))

        def fill(first: int, last: int) -> None:
            _fill(first, last, metric, rows, clusters, room(), matrix, workspace.stop)

        left = 1 if kind == _WARD else min(count, _MATRIX_CLUSTERS)
        _link(metric, rows, clusters, room(), np.empty((0, 0)), left, edges, workspace.stop)
        matrix = np.empty((left, left + -left % WIDE))
        workspace.split(fill, left, 64)
        _link(metric, rows, clusters, room(), matrix, 1, edges, workspace.stop)
        check_range(float(edges[:, 0].max(initial=0)))
        if kind == _WARD:
            edges[:, 0] = space.ward_heights(edges[:, 0])
        leaves = Vector.holding(workspace, leaves_of(slab.every_weight))
        tree = Dendrogram.of(workspace, leaves, [edges[edges[:, 0].argsort(kind="stable")]])
        merges = tree.merges.read(0, count)
        return Merges(
            slab.points,
            p,
            points=slab.points,
            owners=np.arange(count),
            weights=slab.every_weight,
            merges=merges,
        )


@kernel
def _link(
    metric: Measure, rows: _Rows, clusters: _Clusters, room: _Room, matrix: Floats, left: int,
    edges: Floats, stop: Ints,
) -> None:  # fmt: skip
    """Merge until so many are `left`. Chains start at each slot in turn, so all grow alike."""
    state, chain = clusters.state, clusters.chain
    state[_LENGTH] = 0
    while state[_COUNT] > left and not peek(stop, 0):
        if not state[_LENGTH]:
            state[_CURSOR] = (state[_CURSOR] + 1) % state[_COUNT]
            chain[0], clusters.steps[0], state[_LENGTH] = (
                clusters.firsts[state[_CURSOR]],
                math.inf,
                1,
            )
        top = state[_LENGTH] - 1
        slot, step = clusters.slots[chain[top]], clusters.steps[top]
        if len(matrix):
            nearest, distance = _least(matrix[slot], state[_COUNT], slot)
        else:
            nearest, distance = _nearest(metric, rows, clusters, room, slot, step)
        is_new = distance < step or not top
        for name in chain[:top]:  # only rounding could lead back into the chain
            is_new &= name != clusters.firsts[nearest]
        if is_new:
            chain[top + 1], clusters.steps[top + 1] = clusters.firsts[nearest], distance
            state[_LENGTH] += 1
        else:
            other, edge = clusters.slots[chain[top - 1]], edges[len(edges) + 1 - state[_COUNT]]
            edge[0] = max(step, clusters.heights[slot], clusters.heights[other])
            edge[1], edge[2], state[_LENGTH] = chain[top], chain[top - 1], top - 1
            _merge(rows, clusters, matrix, min(slot, other), max(slot, other), edge[0])


@inline
def _least(distances: Floats, count: int, own: int) -> tuple[int, float]:
    distances[own], least = math.inf, zeros_wide() + math.inf
    for spare in range(count, count + -count % WIDE):
        distances[spare] = math.inf
    for at in range(0, count, WIDE):
        least = min(load_wide(distances, at), least)
    lowest = least_of(least)
    for at in range(0, count if lowest < math.inf else 0, WIDE):
        if load_wide(distances, at) == lowest:
            return at + lowest_bit(load_wide(distances, at) == lowest), lowest
    return int(own == 0), lowest


@inline
def _nearest(
    metric: Measure, rows: _Rows, clusters: _Clusters, room: _Room, slot: int, step: float
) -> tuple[int, float]:
    """Exact if it is nearer than `step`."""
    count, size, distances = clusters.state[_COUNT], clusters.sizes[slot], room.distances
    for axis in range(len(room.point)):
        room.point[axis] = clusters.means[slot // WIDE, axis, slot % WIDE]
    for at in range(0, count, WIDE):
        totals = to_point(metric, clusters.means[at // WIDE], room.point)
        if rows.kind == _WARD:
            sizes = load_wide(clusters.sizes, at)
            totals = totals * (sizes * (2 * size)) / (sizes + size)
        store(distances, at, totals)
    nearest, least = _least(distances, count, slot)
    if rows.kind == _WARD:
        return nearest, math.sqrt(least)
    room.wanted[0], wanted = nearest, 0
    _measure(metric, rows, clusters, room, slot, 1)
    least, distances[nearest] = distances[nearest], math.inf
    limit = min(least, step) * (1 + 1e-9) if rows.is_bounded else math.inf
    for at in range(0, count, WIDE):
        near = as_costs(rows.form, root(metric, load_wide(distances, at))) < limit
        near &= load_wide(distances, at) < math.inf
        while near:
            room.wanted[wanted] = at + lowest_bit(near)
            wanted, near = wanted + 1, near & (near - 1)
    _measure(metric, rows, clusters, room, slot, wanted)
    for other in room.wanted[:wanted]:
        if distances[other] < least:
            nearest, least = other, distances[other]
    return nearest, least


@kernel
def _measure(
    metric: Measure, rows: _Rows, clusters: _Clusters, room: _Room, slot: int, count: int
) -> None:
    """The linkage from one slot to the first `count` wanted ones, 32 of their rows at a time."""
    held, distances = 0, room.distances
    for at, other in enumerate(room.wanted[:count]):
        row, distances[other] = clusters.firsts[other], 0
        while row >= 0:
            room.rows[0, held], room.rows[1, held] = row, other
            held, row = held + 1, rows.links[row]
            if held < WIDE and (row >= 0 or at + 1 < count):
                continue
            gather(rows.points, room.rows[0, :held], room.tile)
            sums, own = zeros_wide(), clusters.firsts[slot]
            while own >= 0:
                found = as_costs(
                    rows.form, root(metric, to_point(metric, room.tile, rows.points[own]))
                )
                sums = fused(found, rows.weights[own], sums) if rows.kind else max(sums, found)
                own = rows.links[own]
            store(room.lanes, 0, sums)
            for place in range(held):
                owner, value = room.rows[1, place], room.lanes[place]
                if rows.kind == _AVERAGE:
                    distances[owner] += value * rows.weights[room.rows[0, place]]
                else:
                    distances[owner] = max(distances[owner], value)
            held = 0
    for other in room.wanted[: count * (rows.kind == _AVERAGE)]:
        distances[other] /= clusters.sizes[other] * clusters.sizes[slot]


@kernel
def _fill(
    first: int, last: int, metric: Measure, rows: _Rows, clusters: _Clusters, room: _Room,
    matrix: Floats, stop: Ints,
) -> None:  # fmt: skip
    for other in range(len(matrix)):
        room.wanted[other] = other
    for slot in range(first, last):
        _measure(metric, rows, clusters, room, slot, 0 if peek(stop, 0) else slot)
        for other in range(slot):
            matrix[slot, other] = matrix[other, slot] = room.distances[other]


@inline
def _merge(
    rows: _Rows, clusters: _Clusters, matrix: Floats, kept: int, gone: int, height: float
) -> None:
    """The last slot's cluster then moves into the one that is free."""
    means, sizes, last = clusters.means, clusters.sizes, clusters.state[_COUNT] - 1
    share = sizes[gone] / (sizes[kept] + sizes[gone])
    for axis in range(means.shape[1]):
        mean, other = means[kept // WIDE, axis, kept % WIDE], means[gone // WIDE, axis, gone % WIDE]
        means[kept // WIDE, axis, kept % WIDE] = mean + (other - mean) * share
        means[gone // WIDE, axis, gone % WIDE] = means[last // WIDE, axis, last % WIDE]
    for slot in range(last + 1 if len(matrix) else 0):
        a, b = matrix[kept, slot], matrix[gone, slot]
        matrix[kept, slot] = matrix[slot, kept] = a + (b - a) * share if rows.kind else max(a, b)
    for slot in range(last if len(matrix) else 0):
        matrix[gone, slot] = matrix[slot, gone] = matrix[last, slot]
    rows.links[clusters.lasts[kept]] = clusters.firsts[gone]
    clusters.lasts[kept], clusters.heights[kept] = clusters.lasts[gone], height
    sizes[kept], sizes[gone] = sizes[kept] + sizes[gone], sizes[last]
    clusters.firsts[gone], clusters.lasts[gone] = clusters.firsts[last], clusters.lasts[last]
    clusters.heights[gone], clusters.slots[clusters.firsts[gone]] = clusters.heights[last], gone
    clusters.state[_COUNT] = last
