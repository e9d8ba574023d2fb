"""Packing prepared rows into scratch pages of nearby rows, inside the budget.

Rows are dealt into tiles by a k-d tree drawn from a sample, and each tile into pages likewise.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shoal.engine.access import Box, Directory, OnePage, Pages, Rows, bounds, joined
from shoal.engine.arrays import Floats, Ints
from shoal.engine.kd_split import plan_split
from shoal.engine.shuffle import Scan, divide, sample
from shoal.engine.spill import Spool, grouped
from shoal.engine.workspace import Workspace
from shoal.storage.page_format import Kind, decode_rows, encode_rows
from shoal.storage.page_store import BufferPool, ScratchStore

if TYPE_CHECKING:
    from shoal.storage.rtree_directory import RTreeDirectory

_MOST_TILE_ROWS = 1 << 19  # a larger tile only falls out of the processor's cache
_PAGES_PER_TILE = 16
_MOST_PAGES = 1 << 16  # beyond this pages grow, so that the directory does not
_SAMPLED_PER_PAGE = 16


class PageLimits(NamedTuple):
    """In rows."""

    resident: int  # this many need no pages at all
    tile: int
    page: int

    @classmethod
    def within(cls, workspace: Workspace, rows: int, bytes_per_row: int) -> "PageLimits":
        resident = max(2, workspace.work_bytes // bytes_per_row)
        tile = max(2, min(resident // workspace.tasks, _MOST_TILE_ROWS))
        page = max(tile // _PAGES_PER_TILE, 2048, rows // _MOST_PAGES)
        return cls(resident, tile, min(tile, page))


@dataclass
class PagedRows:
    """Implements `access.Pages`."""

    pool: BufferPool
    directory: Directory
    tiles: Sequence[range]
    tree: "RTreeDirectory"

    def read(self, pages: Sequence[int]) -> Rows:
        return joined([decode_rows(self.pool.read(Kind.ROWS, page)) for page in pages])

    def near(self, box: Box) -> Ints:
        return self.tree.near(box)


def scratch_pages(
    workspace: Workspace, blocks: Iterable[Rows], rows: int, axes: int, limits: PageLimits
) -> Pages:
    """Pages of the blocks, which have at most `rows` rows in all."""
    if rows <= limits.resident:
        return OnePage(joined(list(blocks) or [_no_rows(axes)]))
    from shoal.storage.rtree_directory import MOST_AXES, RTreeDirectory

    workspace.progress.stage("Building pages", rows)
    spool: Spool[Floats] = Spool(workspace)
    for block in blocks:
        if len(block.points):
            spool.append(_packed(block))
    if not spool.rows:
        return OnePage(_no_rows(axes))
    spreads = np.ptp(sample(spool, min(limits.tile, 1000))[:, :axes], axis=0)
    widest = np.sort(np.argsort(-spreads, kind="stable")[:MOST_AXES])
    tiles = divide(workspace, spool, limits.tile, lambda few, n: plan_split(few, widest, n))
    del spool

    pool = BufferPool(ScratchStore(workspace), workspace.pool_bytes)
    sizes, runs = [0], []
    boxes: list[Floats] = []
    for pages in workspace.map(lambda tile: list(_pages(tile, axes, widest, limits.page)), tiles):
        runs.append(range(len(boxes), len(boxes) + len(pages)))
        for size, box, body in pages:
            pool.write(Kind.ROWS, len(boxes), body)
            sizes.append(size)
            boxes.append(np.array([box.low[widest], box.high[widest]]))
            workspace.progress.advance(size)
    lows, highs = np.stack(boxes, axis=1)
    (tree,) = workspace.map(lambda _: RTreeDirectory(pool, lows, highs), [None])
    return PagedRows(pool, Directory(np.cumsum(sizes), widest, lows, highs), runs, tree)


def _pages(tile: Scan, axes: int, widest: Ints, size: int) -> Iterator[tuple[int, Box, bytes]]:
    matrix = np.concatenate(list(tile))
    count = -(-len(matrix) // size)
    route = plan_split(matrix[:: max(1, size // _SAMPLED_PER_PAGE)], widest, count)
    for _, chosen in grouped(route(matrix)):
        for piece in np.array_split(chosen, -(-len(chosen) // (2 * size))):
            rows = _unpacked(matrix.take(piece, axis=0), axes)
            yield len(piece), bounds(rows.points), encode_rows(rows)


def _packed(rows: Rows) -> Floats:
    """One matrix: the point, any weight, and last the row's number, which is never repeated."""
    weights = [] if rows.weights is None else [rows.weights]
    return np.column_stack([rows.points, *weights, rows.numbers])


def _unpacked(matrix: Floats, axes: int) -> Rows:
    weights = matrix[:, axes] if matrix.shape[1] > axes + 1 else None
    return Rows(matrix[:, :axes].copy(), matrix[:, -1].astype(np.int64), weights)


def _no_rows(axes: int) -> Rows:
    return Rows(np.empty((0, axes)), np.empty(0, np.int64), None)
