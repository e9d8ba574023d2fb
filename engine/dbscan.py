"""DBSCAN (Ester, Kriegel, Sander and Xu 1996), exact, a tile at a time.

The paper grows clusters by range queries. This finds the same clusters in three steps that keep
no neighbour list: count neighbours until a row is core, unite core rows that are neighbours, and
attach each other row to its nearest core row. A tie goes to the smallest coordinates, so unlike
the paper's, the result does not depend on the order of the rows.

Time is near linear in a few dimensions, and quadratic where boxes prune nothing. Memory is one
tile and one chunk of its halo per task. With one tile the pages are read once; with more, three
times: to solve each tile, to stitch the seams, and to put the labels in source order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.access import Neighbours, Pages, Rows
from shoal.engine.arrays import Array, Floats, Ints, Mask
from shoal.engine.density import Density, linked
from shoal.engine.disjoint_set import SpilledSets, joins, number_sets
from shoal.engine.distinct import first_of_each
from shoal.engine.halo import Chunk, Halo, over_tiles
from shoal.engine.jit import kernel
from shoal.engine.labels import (
    CORE,
    NEW_LOCATION,
    NOISE,
    PART_STEP,
    SKIPPED,
    Labels,
    is_core,
    part_of,
    with_parts,
)
from shoal.engine.shuffle import scatter
from shoal.engine.spill import Spool, Vector, rebatched
from shoal.engine.workspace import Workspace

_LEAST_CHUNK = 64
_GRAIN = 1 << 18


class _Solved(NamedTuple):
    """A tile's labels as far as it can know them alone, in page order."""

    codes: Ints
    anchors: Array  # for a border row, the tile's row that it is attached to
    parts: int


@dataclass
class Dbscan:
    workspace: Workspace
    pages: Pages
    density: Density
    count_locations: bool = False

    def labels(self, source_rows: int) -> Labels:
        """Cluster the pages, whose rows are among the first `source_rows` of the source."""
        workspace, tiles = self.workspace, self.pages.tiles
        rows = int(self.pages.directory.starts[-1])
        workspace.progress.stage("Clustering", rows if len(tiles) > 1 else None)
        if len(tiles) == 1 and workspace.crew is None:
            return self._only_tile(tiles[0], source_rows)

        codes, anchors = Vector(workspace, rows), Vector(workspace, rows, np.int32)
        parts = 0
        for tile, solved in zip(tiles, self._each(Dbscan._solve), strict=True):
            solved.codes[part_of(solved.codes) > NOISE] += parts * PART_STEP
            codes.write(self._start(tile), solved.codes)
            anchors.write(self._start(tile), solved.anchors)
            parts += solved.parts
            workspace.progress.advance(len(solved.codes))

        workspace.progress.stage("Merging tiles", rows)
        pairs: Spool[Ints] = Spool(workspace)
        for tile, seam in zip(tiles, self._each(Dbscan._stitch, codes, anchors), strict=True):
            edge, settled, links = seam
            codes.put(self._start(tile) + edge, settled)
            pairs.extend(links)
            workspace.progress.advance(self._size(tile))
        sets = SpilledSets(Vector(workspace, parts))
        for batch in rebatched(pairs, workspace.batch_rows):
            sets.unite(batch)
        sets.flatten()

        labels = Labels(Vector(workspace, source_rows), parts, has_flags=True)
        numbers = over_tiles(workspace, self.pages, None, lambda pages, t: pages.read(t).numbers)
        numbered = workspace.map(
            lambda each: self._numbered(*each, codes, sets), zip(tiles, numbers, strict=True)
        )
        scatter(workspace, numbered, labels.codes)
        return labels

    def _each(self, method: Callable[..., Any], *vectors: Vector) -> Iterator[Any]:
        workspace, density, counts = self.workspace, self.density, self.count_locations

        @wraps(method)
        def task(pages: Pages, *arguments: Any) -> Any:
            return method(Dbscan(workspace, pages, density, counts), *arguments)

        return over_tiles(workspace, self.pages, density, task, *vectors)

    def _only_tile(self, tile: range, source_rows: int) -> Labels:
        solved = self._solve(tile)
        labels = Labels(Vector(self.workspace, source_rows), solved.parts, has_flags=True)
        numbers = self.pages.read(tile).numbers
        if len(numbers) == source_rows and (numbers[1:] > numbers[:-1]).all():
            labels.codes.adopt(solved.codes)
        else:
            labels.codes.put(numbers, solved.codes)
        return labels

    def _solve(self, tile: range) -> _Solved:
        """Find the tile's core rows for good, and its clusters as if it had no seams."""
        rows = self.pages.read(tile)
        size = len(rows.points)
        index = self.density.index(self.workspace, rows, rows.points)
        is_short = self._lack(tile, rows, index) > 0
        rest, core = index.select(is_short), index.select(~is_short, is_last_use=True)
        order = index.order
        del index

        units, sets = linked(core)
        solved = _Solved(np.empty(size, np.int64), np.zeros(size, np.int32), number_sets(sets))
        known = order, core.order, units, sets, solved.codes
        self.workspace.split(_label_core, len(core.order), _GRAIN, *known)
        attached = rest.order, rest.nearest(core), solved.anchors
        self.workspace.split(_label_rest, len(rest.order), _GRAIN, *known, *attached)
        if self.count_locations:
            del core, rest, known, attached
            np.add(
                solved.codes,
                first_of_each(self.density.identities(rows.points)) * NEW_LOCATION,
                out=solved.codes,
            )
        return solved

    def _lack(self, tile: range, rows: Rows, index: Neighbours) -> Ints:
        """How much weight each sorted row's neighbourhood lacks for the row to be core."""
        lack = self.density.needs(len(index.order), weighted=rows.weights is not None)
        index.count(index, self.density.weights(rows, index), lack)
        halo = Halo(self.pages, tile, self.density)
        if halo:
            unsure = index.select((lack > 0) & halo.edge(rows.points)[index.order])
            still = lack[unsure.order]
            for chunk in halo.chunks(chunk_size(rows)) if len(still) else ():
                other = index.alike(chunk.rows.points)
                unsure.count(other, self.density.weights(chunk.rows, other), still)
                if still.max() <= 0:
                    break
            lack[unsure.order] = still
        return lack

    def _stitch(
        self, tile: range, codes: Vector, anchors: Vector
    ) -> tuple[Ints, Ints, Spool[Ints]]:
        """The rows along a tile's seams, their settled codes, and the parts that meet there.

        Of other tiles it reads only core rows' parts, which settling does not change.
        """
        start, size, pairs = self._start(tile), self._size(tile), Spool[Ints](self.workspace)
        halo, none = Halo(self.pages, tile, self.density), np.empty(0, np.int64)
        if not halo:
            return none, none, pairs
        rows = self.pages.read(tile)
        own = codes.read(start, size)
        edge = np.flatnonzero(halo.edge(rows.points))
        if not len(edge):
            return none, none, pairs
        points = rows.points[edge]
        index = self.density.index(self.workspace, rows, points)
        seam = _Seam(index, points, own[edge], rows.points, anchors.read(start, size)[edge])
        size_of_chunks = chunk_size(rows)
        del rows, index
        for chunk in halo.chunks(size_of_chunks, codes):
            pairs.extend([seam.meet(chunk)])
            if chunk.earlier and self.count_locations:
                seam.forget_locations(chunk, self.density)
        return edge, seam.codes, pairs

    def _numbered(self, tile: range, numbers: Ints, codes: Vector, sets: SpilledSets) -> Ints:
        """The (source row, final code) of each of a tile's rows."""
        own = codes.read(self._start(tile), len(numbers))
        parts = part_of(own)
        parts[parts > NOISE] = sets.roots(parts[parts > NOISE])
        return np.column_stack([numbers, with_parts(own, parts)])

    def _start(self, tile: range) -> int:
        return int(self.pages.directory.starts[tile.start])

    def _size(self, tile: range) -> int:
        return int(self.pages.directory.starts[tile.stop]) - self._start(tile)


def chunk_size(rows: Rows) -> int:
    return max(len(rows.points) // 2, _LEAST_CHUNK)


class Attachments:
    """For each sorted row of an index: the nearest core point so far, and its part, or NOISE."""

    def __init__(self, index: Neighbours, anchors: Floats, parts: Ints) -> None:
        self._index, self._anchors, self.parts = index, anchors, parts

    def offer(self, points: Floats, parts: Ints, others: Neighbours | None = None) -> None:
        """Move rows to a nearer one of these core points, which `others` may have sorted."""
        if not (len(points) and len(self.parts)):
            return
        others = others or self._index.alike(points)
        nearest = self._index.nearest(others)
        rows, winners = np.flatnonzero(nearest >= 0), others.order[nearest[nearest >= 0]]
        is_contested = (nearest >= 0) & (self.parts > NOISE)
        contested = np.flatnonzero(is_contested)
        old_points, old_parts = self._anchors[contested], self.parts[contested]
        self._anchors[rows], self.parts[rows] = points[winners], parts[winners]
        if len(contested):  # the search itself settles ties
            points = np.concatenate([self._anchors[contested], old_points])
            parts = np.concatenate([self.parts[contested], old_parts])
            asking, rivals = self._index.select(is_contested), self._index.alike(points)
            winners = rivals.order[asking.nearest(rivals)]
            self._anchors[asking.order], self.parts[asking.order] = points[winners], parts[winners]


class _Seam:
    """The rows along a tile's edge, as chunks of its halo pass by."""

    def __init__(
        self, index: Neighbours, points: Floats, codes: Ints, tile: Floats, anchors: Array
    ) -> None:
        self.codes, self._points = codes, points
        sorted_core: Mask = is_core(codes)[index.order]
        self._core, rest = index.select(sorted_core), index.select(~sorted_core)
        self._core_parts = part_of(codes[index.order[self._core.order]])
        self._rest_rows = rows = index.order[rest.order]
        self._rest = Attachments(rest, tile[anchors[rows]], part_of(codes[rows]))

    def meet(self, chunk: Chunk) -> Ints:
        """Attach rows to it, and give the pairs of parts that are one cluster.

        Each seam is linked once, from its later side.
        """
        points, parts = _core_rows(chunk)
        links = chunk.earlier and len(points) and len(self._core_parts)
        other = self._core.alike(points) if links else None
        self._rest.offer(points, parts, other)
        self.codes[self._rest_rows] = with_parts(self.codes[self._rest_rows], self._rest.parts)
        if other is None:
            return np.empty((0, 2), np.int64)
        both = np.concatenate([self._core_parts, parts[other.order]])
        members, units = np.unique(both, return_inverse=True)
        parent = np.arange(len(members))
        own_units, other_units = np.split(units, [len(self._core_parts)])
        self._core.link(other, own_units, other_units, parent)
        return joins(members, parent)

    def forget_locations(self, chunk: Chunk, density: Density) -> None:
        """A point that an earlier tile also holds is no new location."""
        first = first_of_each(density.identities(np.concatenate([chunk.rows.points, self._points])))
        self.codes[~first[len(chunk.rows.points) :]] &= ~NEW_LOCATION


def _core_rows(chunk: Chunk) -> tuple[Floats, Ints]:
    assert chunk.codes is not None
    core = is_core(chunk.codes)
    return chunk.rows.points.compress(core, axis=0), part_of(chunk.codes[core])


@kernel
def _label_core(
    first: int, last: int, order: Ints, core: Ints, units: Ints, sets: Ints, codes: Ints
) -> None:
    for i in range(first, last):
        codes[order[core[i]]] = (sets[units[i]] - SKIPPED) * PART_STEP + CORE


@kernel
def _label_rest(
    first: int, last: int, order: Ints, core: Ints, units: Ints, sets: Ints, codes: Ints,
    rest: Ints, nearest: Ints, anchors: Array,
) -> None:  # fmt: skip
    for i in range(first, last):
        row, found = order[rest[i]], nearest[i]
        codes[row] = ((sets[units[found]] if found >= 0 else NOISE) - SKIPPED) * PART_STEP
        anchors[row] = order[core[found]] if found >= 0 else row
