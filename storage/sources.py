"""`access.Source` for rows in any order, and for rows that come from an index's pages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

import numpy as np

from shoal.engine.access import Box, Buckets, Pages, Rows, bounds, joined
from shoal.engine.arrays import Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.distinct import number_groups
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.grouping import Keyed
from shoal.engine.labels import NOISE
from shoal.engine.metrics import Chebyshev
from shoal.engine.probes import Probes
from shoal.engine.scans import Afar, chained, changed, placed
from shoal.engine.shuffle import scatter
from shoal.engine.slabs import slab_of
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace
from shoal.storage import paging
from shoal.storage.index.directory import Node, Shape, TooMany, patch_rows
from shoal.storage.index.gridfile import GridFile
from shoal.storage.page_format import rows_per_page
from shoal.storage.page_store import BufferPool, ScratchStore
from shoal.storage.paging import PageLimits
lazy from shoal.storage.index.rtree import patches

_BYTES_PER_BUCKET = 400
_MOST_PAIRS = 1 << 18


@dataclass
class LooseRows:
    """Each arrangement is built in scratch space when it is asked for."""

    workspace: Workspace
    space: Space
    rows: int
    blocks: Callable[[], Iterable[Rows]]
    keyed_blocks: Callable[[], Iterable[Keyed]] | None = field(default=None, kw_only=True)

    @classmethod
    def of_blocks(
        cls, workspace: Workspace, space: Space, blocks: Iterable[Block], rows: int
    ) -> LooseRows:
        """`blocks` may be scanned again and again."""
        return cls(workspace, space, rows, lambda: prepared(workspace, space, lambda: blocks, rows))

    @classmethod
    def of_block(cls, workspace: Workspace, space: Space, block: Block) -> LooseRows:
        """With its groups, for a method that takes one at a time."""
        rows = space.prepare(block, 0)
        keyed = (
            slab_of(rows, rows.numbers),
            None if block.groups is None else block.groups[rows.numbers],
        )
        return replace(
            cls.of_blocks(workspace, space, [block], len(block)), keyed_blocks=lambda: [keyed]
        )

    def with_anchors(
        self, blocks: Iterable[Block], anchors: Spool[Block] | Afar[Block]
    ) -> LooseRows:
        """These rows, from their blocks, and the anchors, as `predicting.by_anchors` wants them."""

        def both() -> Iterable[Block]:
            new = changed(blocks, lambda b: replace(b, weights=np.full(len(b), float(NOISE))))
            return chained(new, anchors)

        workspace, space, rows = self.workspace, self.space, self.rows + anchors.rows
        return LooseRows(workspace, space, rows, lambda: prepared(workspace, space, both, rows))

    @property
    def bucket_rows(self) -> int:
        return rows_per_page(self.space.features)

    def scan(self) -> Iterable[Rows]:
        return self.blocks()

    def pages(self, bytes_per_row: int) -> Pages:
        limits = PageLimits.within(self.workspace, self.rows, bytes_per_row)
        return paging.scratch_pages(self.workspace, self.scan(), self.rows, self.space, limits)

    def patches(self) -> tuple[int, Iterator[Rows]]:
        spool, axes = self._spooled(), self.space.axes
        shares = patches(self.workspace, spool, paging.paged_axes(spool, self.space))
        return spool.rows, (paging.unpacked(np.concatenate(list(share)), axes) for share in shares)

    def buckets(self, size: int) -> Buckets:
        workspace, axes, grouped = self.workspace, self.space.axes, self.space.grouped
        pairs: Spool[Ints] = Spool(workspace)
        weights, groups, extents = [np.empty(0)], [np.empty(0)], [np.empty((0, axes))]
        count, counts = 0, [np.empty(0, np.int64)]

        def sink(matrix: Floats, starts: Ints) -> Ints:
            nonlocal count
            rows, sizes = paging.unpacked(matrix, axes), np.diff(starts)
            pages, count = count + np.arange(len(sizes)), count + len(sizes)
            self._afford(count * _BYTES_PER_BUCKET)
            pairs.append(np.column_stack([rows.numbers, pages.repeat(sizes) + 1]))
            weights.append(
                sizes if rows.weights is None else np.add.reduceat(rows.weights, starts[:-1])
            )
            counts.append(sizes)
            groups.append(rows.points[starts[:-1], 0])
            extents.append(np.array(bounds(rows.points)))
            workspace.progress.advance(len(matrix))
            return pages

        workspace.progress.stage("Building buckets", self.rows)
        grid = GridFile(self._pool(), Shape(axes, np.arange(axes), size, Chebyshev(), grouped), {})
        grid.bulk_load(workspace, self._spooled(), sink)
        leaves = grid.leaves()
        lows, highs = clipped(leaves.chosen(leaves.targets.argsort()), bounds(np.vstack(extents)))
        if grouped:
            lows[:, 0] = highs[:, 0] = np.concatenate(groups)
        pages = Vector(workspace, self.rows)
        scatter(workspace, pairs, pages)
        return Buckets(lows, highs, np.concatenate(counts), np.concatenate(weights), pages)

    def touching(self, lows: Floats, highs: Floats) -> Iterator[Ints]:
        tree = paging.tree_over(self.workspace, self._pool(), lows, highs)
        start, step = 0, 4096
        while start < len(lows):
            some = slice(start, start + step)
            try:
                found = tree.candidates(
                    Probes(lows[some], highs[some], 0 * lows[some, 0]), _MOST_PAIRS
                )
            except TooMany:
                step = max(1, step // 4)
                continue
            yield np.column_stack([found.queries + start, found.items])
            start += step

    def keyed(self) -> Iterable[Keyed]:
        """Rows that are no table's have their positions for keys."""
        if self.keyed_blocks is None:
            return ((slab_of(rows, rows.numbers), None) for rows in self.scan())
        return self.keyed_blocks()

    def like(self, space: Space, rows: int, blocks: Callable[[], Iterable[Rows]]) -> LooseRows:
        return LooseRows(self.workspace, space, rows, blocks)

    def _spooled(self) -> Spool[Floats]:
        return Spool.of(self.workspace, map(paging.packed, self.scan()))

    def _pool(self) -> BufferPool:
        return BufferPool(ScratchStore(self.workspace), self.workspace.pool_bytes)

    def _afford(self, size: int) -> None:
        if not self.workspace.affords(size):
            raise InputError("the buckets do not fit in memory; raise --bucket-size or --memory")


@dataclass
class PackedRows(LooseRows):
    """Each block is a run of an index's pages, and runs of 2, 4, 8... blocks are compact too."""

    largest_block: int
    stored_buckets: tuple[int, Node, Ints] | None  # a grid file's capacity, pages and their sizes

    def pages(self, bytes_per_row: int) -> Pages:
        workspace, axes = self.workspace, self.space.axes
        limits = PageLimits.within(workspace, self.rows, bytes_per_row)
        if self.rows <= limits.resident or self.largest_block > limits.tile:
            return super().pages(bytes_per_row)
        workspace.progress.stage("Building pages", self.rows)
        firsts = Spool.of(workspace, (block.points[:1].copy() for block in self.scan()))
        widest = paging.widest_axes(firsts, axes)
        return paging.write_tiles(workspace, self._runs(limits.tile), iter, widest)

    def patches(self) -> tuple[int, Iterator[Rows]]:
        return self.rows, map(joined, self._runs(patch_rows(self.space.axes + 2)))

    def buckets(self, size: int) -> Buckets:
        if self.stored_buckets is None or self.stored_buckets[0] != size or not self.rows:
            return super().buckets(size)
        _, leaves, sizes = self.stored_buckets
        self._afford(len(sizes) * _BYTES_PER_BUCKET)
        extent = bounds(np.vstack([bounds(block.points) for block in self.scan()]))
        pages, ends = Vector(self.workspace, self.rows), sizes.cumsum()
        for start, window in pages.windows():
            pages.write(start, 1 + np.searchsorted(ends, start + np.arange(len(window)), "right"))
        return Buckets(*clipped(leaves, extent), sizes, sizes.astype(float), pages)

    def _runs(self, rows: int) -> Iterator[list[Rows]]:
        count = 1 << max(0, (rows // self.largest_block).bit_length() - 1)
        return map(list, batched(self.scan(), count, strict=False))


def prepared(
    workspace: Workspace, space: Space, scan: Callable[[], Iterable[Block]], rows: int
) -> Iterable[Rows]:
    def digests() -> Iterable[Any]:
        return changed(scan(), lambda block: block.groups)

    groups = [number_groups(workspace, digests, rows)] if space.grouped else []
    return placed(scan(), lambda start, block, *own: space.prepare(block, start, *own), *groups)


def clipped(leaves: Node, extent: Box) -> tuple[Floats, Floats]:
    """The corners of regions, within the extent of the rows."""
    return np.clip(leaves.regions.lows, *extent), np.clip(leaves.regions.highs, *extent)
