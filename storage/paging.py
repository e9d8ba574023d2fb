"""Packing prepared rows into scratch pages of nearby rows, inside the budget.

Rows are dealt into tiles by a k-d tree drawn from a sample, and each tile into pages likewise.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.access import Box, Directory, OnePage, Pages, Rows, bounds, joined
from shoal.engine.arrays import Floats, Ints
from shoal.engine.features import Space
from shoal.engine.halo import PagesAfar
from shoal.engine.kd_split import plan_split
from shoal.engine.metrics import Chebyshev
from shoal.engine.probes import Probes
from shoal.engine.scans import Later, changed, kept, results
from shoal.engine.shuffle import Scan, divide, sample
from shoal.engine.spill import grouped
from shoal.engine.workspace import Workspace
from shoal.storage.index.directory import MOST_AXES, Shape, boxes
from shoal.storage.index.directory import Directory as PageDirectory
from shoal.storage.page_format import Kind, decode_rows, encode_rows
from shoal.storage.page_store import BufferPool, ScratchStore
lazy from shoal.storage.index.rtree import RTree

_MOST_TILE_ROWS = 1 << 19  # a larger tile only falls out of the processor's cache
_PAGES_PER_TILE = 16
_MOST_PAGES = 1 << 16  # beyond this pages grow, so that the directory does not
_SAMPLED_PER_PAGE = 16
_SAMPLED_FOR_AXES = 256


class PageLimits(NamedTuple):
    """In rows."""

    resident: int  # this many need no pages at all
    tile: int
    page: int

    @classmethod
    def within(cls, workspace: Workspace, rows: int, bytes_per_row: int) -> PageLimits:
        resident = max(2, workspace.work_bytes // bytes_per_row)
        tile = max(2, min(resident // workspace.tasks, _MOST_TILE_ROWS))
        if workspace.crew:  # `divide` fills three quarters of each
            even = -(-4 * rows // (3 * workspace.shares))
            resident, tile = -1, max(2, min(resident, _MOST_TILE_ROWS, even))
        page = max(tile // _PAGES_PER_TILE, 2048, rows // _MOST_PAGES)
        return cls(resident, tile, min(tile, page))


@dataclass
class PagedRows:
    """Implements `access.Pages`."""

    pool: BufferPool
    directory: Directory
    tiles: Sequence[range]
    tree: PageDirectory

    def read(self, pages: Sequence[int]) -> Rows:
        return joined(list(map(decode_rows, self.pool.read_many(Kind.ROWS, pages))))

    def near(self, box: Box) -> Ints:
        return _near(self.tree, box)


def _near(tree: PageDirectory, box: Box) -> Ints:
    return np.sort(tree.candidates(Probes(box.low[None], box.high[None], np.zeros(1))).items)


def scratch_pages(
    workspace: Workspace, blocks: Iterable[Rows], rows: int, space: Space, limits: PageLimits
) -> Pages:
    """Pages of the blocks, which have at most `rows` rows in all."""
    axes = space.axes
    if rows <= limits.resident:
        return one_page(blocks, axes)
    workspace.progress.stage("Building pages", rows)
    spool = kept(workspace, changed(blocks, packed))
    if not spool.rows:
        return one_page([], axes)
    widest = paged_axes(spool, space)
    tiles = divide(workspace, spool, limits.tile, lambda few, n: plan_split(few, widest, n))
    del spool
    write = _hold_tiles if workspace.crew else write_tiles
    return write(workspace, tiles, lambda tile: _pages(tile, axes, widest, limits.page), widest)


def one_page(blocks: Iterable[Rows], axes: int) -> Pages:
    listed = list(blocks) or [Rows(np.empty((0, axes)), np.empty(0, np.int64), None)]
    return OnePage(listed[0] if len(listed) == 1 else joined(listed))


def write_tiles[Tile](
    workspace: Workspace,
    tiles: Iterable[Tile],
    pages_of: Callable[[Tile], Iterable[Rows]],
    axes: Ints,
) -> Pages:
    """Put each tile's pages in a scratch store, under an R-tree on some of their axes."""

    def encode(tile: Tile) -> list[tuple[int, Floats, bytes]]:
        return [(*_outline(rows, axes), encode_rows(rows)) for rows in pages_of(tile)]

    pool = BufferPool(ScratchStore(workspace), workspace.pool_bytes)
    directory, runs = _listed(
        workspace, workspace.map(encode, tiles), axes, partial(pool.write, Kind.ROWS)
    )
    return PagedRows(pool, directory, runs, tree_over(workspace, pool, *directory[2:]))


def _hold_tiles[Tile](
    workspace: Workspace, tiles: Iterable[Tile], pages_of: Callable[[Tile], Iterable[Rows]],
    axes: Ints,
) -> Pages:  # fmt: skip
    """The same on a crew. Each page is held by itself, so that a halo takes only its own."""
    crew, held, sizes = workspace.crew, dict[int, Any](), list[int]()
    assert crew is not None
    listed = [crew.submit(Later(lambda tile: list(pages_of(tile)), tile)) for tile in tiles]

    def outlined(pages: list[Rows]) -> list[tuple[int, Floats, int]]:
        return [(*_outline(rows, axes), rows.points.nbytes) for rows in pages]

    def handles() -> Iterator[list[tuple[int, Floats, Any]]]:
        found = results(crew, (Later(outlined, each) for each in listed))
        for tile, pages in zip(listed, found, strict=True):
            sizes.extend(size for *_, size in pages)
            yield [
                (*page[:2], crew.submit(Later(getitem, tile, at))) for at, page in enumerate(pages)
            ]

    directory, runs = _listed(workspace, handles(), axes, held.__setitem__)
    pool = BufferPool(ScratchStore(workspace), workspace.pool_bytes)
    near = partial(_near, tree_over(workspace, pool, *directory[2:]))
    return PagesAfar(directory, runs, held, near, sum(sizes) // len(sizes))


def _outline(rows: Rows, axes: Ints) -> tuple[int, Floats]:
    return len(rows.points), np.array(bounds(rows.points))[:, axes]


def _listed(
    workspace: Workspace, tiles: Iterable[list[tuple[int, Floats, Any]]], axes: Ints,
    keep: Callable[[int, Any], None],
) -> tuple[Directory, list[range]]:  # fmt: skip
    """From each page's size, box, and what to `keep` under its number. Also the tiles' pages."""
    sizes, runs, corners = [0], [], list[Floats]()
    for pages in tiles:
        runs.append(range(len(corners), len(corners) + len(pages)))
        for size, box, body in pages:
            keep(len(corners), body)
            sizes.append(size)
            corners.append(box)
            workspace.progress.advance(size)
    lows, highs = np.ascontiguousarray(np.stack(corners, axis=1))
    return Directory(np.cumsum(sizes), axes, lows, highs), runs


def tree_over(workspace: Workspace, pool: BufferPool, lows: Floats, highs: Floats) -> PageDirectory:
    """An R-tree of boxes, whose targets are their numbers."""
    axes = lows.shape[1]
    tree = RTree(pool, Shape(axes, np.arange(axes), 0, Chebyshev(), grouped=True), {})
    tree.load_entries(workspace, boxes(lows, highs, np.arange(len(lows))))
    return tree


def paged_axes(rows: Scan, space: Space) -> Ints:
    return widest_axes(rows, space.axes) if space.paged_axes is None else space.paged_axes


def widest_axes(rows: Scan, axes: int) -> Ints:
    """Those that boxes should cover."""
    if axes <= MOST_AXES or not rows.rows:
        return np.arange(min(axes, MOST_AXES))
    spreads = np.ptp(sample(rows, _SAMPLED_FOR_AXES)[:, :axes], axis=0)
    return np.sort(np.argsort(-spreads, kind="stable")[:MOST_AXES])


def _pages(tile: Scan, axes: int, widest: Ints, size: int) -> Iterator[Rows]:
    matrix = np.concatenate(list(tile))
    count = -(-len(matrix) // size)
    route = plan_split(matrix[:: max(1, size // _SAMPLED_PER_PAGE)], widest, count)
    for _, chosen in grouped(route(matrix)):
        for piece in np.array_split(chosen, -(-len(chosen) // (2 * size))):
            yield unpacked(matrix.take(piece, axis=0), axes)


def packed(rows: Rows) -> Floats:
    """One matrix: the point, any weight, and last the row's number, which is never repeated."""
    weights = [] if rows.weights is None else [rows.weights]
    return np.column_stack([rows.points, *weights, rows.numbers])


def unpacked(matrix: Floats, axes: int) -> Rows:
    weights = matrix[:, axes].copy() if matrix.shape[1] > axes + 1 else None
    return Rows(matrix[:, :axes].copy(), matrix[:, -1].astype(np.int64), weights)
