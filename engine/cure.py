"""CURE (Guha, Rastogi and Shim 1998): merge the clusters whose representatives are closest.

A cluster's representatives are a few scattered rows, shrunk towards its mean. Random partitions of
the sample are first merged to a third of their rows. Clusters that have hardly grown are then
dropped as outliers, and tiny ones again near the end. Every row joins its nearest representative.

Time is the sample's rows squared. A tie goes to the cluster that was drawn first.
"""

import math
from copy import deepcopy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shoal.engine import lottery
from shoal.engine.agglomerative import CURE
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.disjoint_set import peek
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import WIDE, aligned, least_of
from shoal.engine.method import Method
from shoal.engine.models import Model
from shoal.engine.nearest import Measure, between, gather, to_point
from shoal.engine.slabs import Slab
from shoal.engine.tree_models import Representatives

_PARTITION_ROWS = 1024
_REDUCTION = 3
_LEAST_FOR_OUTLIERS = 40  # rows for each cluster; with fewer, none is called an outlier
_UNGROWN = 2  # rows
_NEAR_THE_END = 3  # times k
_MOST_DROPPED = 0.03  # of the rows, each time
_TINY = 0.1  # of the mean size, near the end


class _Clusters(NamedTuple):
    """By row. A cluster is named by its first row, and its first few hold its representatives."""

    points: Floats
    weights: Floats
    shown: Floats
    links: Ints  # the next row of the same cluster, or -1
    sizes: Ints  # at a name; 0 once it is gone
    nearest: Ints
    gaps: Floats  # to that cluster
    apart: Floats  # from the representatives so far, while they are chosen


class _Room(NamedTuple):
    tile: Floats
    rows: Ints
    mean: Floats
    found: Floats  # by name


class Cure(Method[CURE]):
    def draft(self, k: int) -> Model:
        slab, count = self._shuffled, len(self._shuffled)
        clusters = deepcopy(self._start)
        names = np.flatnonzero(clusters.sizes)
        if count >= _LEAST_FOR_OUTLIERS * k:
            ungrown = names[clusters.sizes[names] <= _UNGROWN]
            names = _without(clusters, names, ungrown, -clusters.gaps, _NEAR_THE_END * k)
            names = self._merged(clusters, names, _NEAR_THE_END * k)
            tiny = names[clusters.sizes[names] < _TINY * count / k]
            names = _without(clusters, names, tiny, clusters.sizes, k)
        rows, owners = [], np.full(count, -1)
        for cluster, name in enumerate(self._merged(clusters, names, k).tolist()):
            members = [name]
            while (link := int(clusters.links[members[-1]])) >= 0:
                members.append(link)
            owners[members] = cluster
            rows += members[: self.asked.n_representatives]
        inside, space = owners >= 0, self.task.space
        centres = space.means(slab.points[inside], slab.every_weight[inside], owners[inside])
        shown = space.means(clusters.shown[rows], np.ones(len(rows)), np.arange(len(rows)))
        return Representatives(
            centres, space.order(self.asked.p), points=shown, owners=owners[rows]
        )

    def resume(self, model: Model, k: int) -> Model:
        return self.draft(k)

    @cached_property
    def _start(self) -> _Clusters:
        """After the partitions."""
        slab, count = self._shuffled, len(self._shuffled)
        whole = np.full(count, -1), np.ones(count, np.int64), np.zeros(count, np.int64)
        clusters = _Clusters(
            slab.points, slab.every_weight, slab.points.copy(), *whole, *np.zeros((2, count))
        )
        parts = np.array_split(
            np.arange(count), min(self.asked.partitions or -(-count // _PARTITION_ROWS), count)
        )
        most = _NEAR_THE_END * self.asked.counts[-1]

        def merged(names: Ints) -> Ints:
            return self._merged(clusters, names, max(len(names) // _REDUCTION, most))

        for _ in self.task.workspace.map(merged, parts):
            pass
        return clusters

    def _merged(self, clusters: _Clusters, names: Ints, left: int) -> Ints:
        axes, asked, space = self.rows.axes, self.asked, self.task.space
        room = _Room(
            aligned(axes, WIDE),
            np.empty(WIDE, np.int64),
            np.empty(axes),
            np.empty(len(clusters.sizes)),
        )
        metric, stop = space.measure(space.order(asked.p)), self.task.workspace.stop
        names = names.copy()
        count = _merge_to(
            metric, clusters, room, names, left, asked.n_representatives, asked.shrink, stop
        )
        return names[:count]

    @cached_property
    def _shuffled(self) -> Slab:
        return lottery.sample(self.rows, self.rows.rows, self.task.seed)


def _without(clusters: _Clusters, names: Ints, suspects: Ints, ranks: Array, least: int) -> Ints:
    """Suspects go by rising rank while `least` are left. Many of them are a loose cluster."""
    suspects = suspects[ranks[suspects].argsort(kind="stable")][: max(len(names) - least, 0)]
    is_few = clusters.sizes[suspects].cumsum() <= _MOST_DROPPED * len(clusters.sizes)
    return np.setdiff1d(names, suspects[is_few])


@kernel
def _merge_to(
    metric: Measure, clusters: _Clusters, room: _Room, names: Ints, left: int, most: int,
    shrink: float, stop: Ints,
) -> int:  # fmt: skip
    """Returns how many of the names are left, at the front and still in order."""
    count, nearest, gaps = len(names), clusters.nearest, clusters.gaps
    for name in names[: count * (count > left)]:
        _look(metric, clusters, room, names, name, most)
    while count > left and not peek(stop, 0):
        first = names[0]
        for name in names[:count]:
            first = name if gaps[name] < gaps[first] else first
        if nearest[first] < 0:  # its gap was only a lower bound
            _look(metric, clusters, room, names[:count], first, most)
            continue
        kept, gone, at = min(first, nearest[first]), max(first, nearest[first]), 0
        for name in names[:count]:
            names[at] = name
            at += name != gone
        count -= 1
        _join(metric, clusters, room, kept, gone, most, shrink)
        _look(metric, clusters, room, names[:count], kept, most)
        for name in names[:count]:
            is_stale = nearest[name] == kept or nearest[name] == gone
            if name != kept and room.found[name] <= gaps[name]:
                nearest[name], gaps[name] = kept, room.found[name]
            elif name != kept and is_stale:
                nearest[name] = -1
    return count


@kernel
def _look(
    metric: Measure, clusters: _Clusters, room: _Room, names: Ints, own: int, most: int
) -> None:
    """The totals from one cluster to all, and its nearest."""
    row, count = own, 0
    while row >= 0 and count < most:
        room.rows[count], row, count = row, clusters.links[row], count + 1
    gather(clusters.shown, room.rows[:count], room.tile)
    clusters.nearest[own], clusters.gaps[own] = own, math.inf
    for name in names:
        row, totals = name, to_point(metric, room.tile, clusters.shown[name])
        for _ in range(1, min(most, clusters.sizes[name])):
            row = clusters.links[row]
            totals = min(totals, to_point(metric, room.tile, clusters.shown[row]))
        room.found[name] = least = least_of(totals)
        if name != own and (least < clusters.gaps[own] or clusters.nearest[own] == own):
            clusters.nearest[own], clusters.gaps[own] = name, least


@inline
def _join(
    metric: Measure,
    clusters: _Clusters,
    room: _Room,
    kept: int,
    gone: int,
    most: int,
    shrink: float,
) -> None:
    """The first representative is the row farthest from the mean, and each next, from the rest."""
    points, links, mean, row, weight = clusters.points, clusters.links, room.mean, kept, 0.0
    while links[row] >= 0:
        row = links[row]
    links[row], row = gone, kept
    clusters.sizes[kept], clusters.sizes[gone] = clusters.sizes[kept] + clusters.sizes[gone], 0
    while row >= 0:
        weight += clusters.weights[row]
        for axis in range(len(mean)):
            before = mean[axis] if row != kept else points[row, axis]
            mean[axis] = before + (points[row, axis] - before) * (clusters.weights[row] / weight)
        row = links[row]
    place, latest = kept, -1
    for number in range(min(most, clusters.sizes[kept])):
        row = farthest = kept
        while row >= 0:
            total = between(metric, points[row], mean if latest < 0 else points[latest])
            clusters.apart[row] = total if number < 2 else min(clusters.apart[row], total)
            farthest = row if clusters.apart[row] > clusters.apart[farthest] else farthest
            row = links[row]
        for axis, value in enumerate(points[farthest]):
            clusters.shown[place, axis] = value + (mean[axis] - value) * shrink
        place, latest = links[place], farthest
