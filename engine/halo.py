"""The rows just outside a tile that its own rows may have as neighbours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.access import Box, Directory, Pages, Rows, Window, joined
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.density import Density
from shoal.engine.errors import InputError
from shoal.engine.jit import kernel
from shoal.engine.metrics import Ball, Chebyshev, fold
from shoal.engine.scans import Excerpt, Later, results
from shoal.engine.spill import Vector
from shoal.engine.workspace import Workspace


class Chunk(NamedTuple):
    rows: Rows
    codes: Ints | None
    earlier: bool  # whether its pages come before the tile's


class Halo:
    """A tile's surroundings. They are streamed, so they may be any size: even the whole table."""

    def __init__(self, pages: Pages, tile: range, density: Density) -> None:
        self._pages, self._tile, self._ball = pages, tile, density.ball
        self._directory = directory = pages.directory
        self._own, axes, window = np.array(tile), directory.axes, density.window
        if window is None:
            window = Window(axes, axes, np.zeros(len(axes)), density.ball.radius * (1 + 1e-9))
        else:
            self._ball = Ball(Chebyshev(), window.reach, window.reach, False)
        self._window = window = window.among(axes)
        below, above = (np.searchsorted(axes, side) for side in window[:2])
        self._boxes = Box(directory.lows.take(below, axis=1), directory.highs.take(above, axis=1))
        lows, highs = directory.lows[self._own].min(axis=0), directory.highs[self._own].max(axis=0)
        near = pages.near(window.around(axes, lows, highs))
        self.foreign = near[(near < tile.start) | (near >= tile.stop)]

    def __bool__(self) -> bool:
        return len(self.foreign) > 0

    def edge(self, points: Floats) -> Mask:
        """Which of the tile's rows are within reach of a foreign page."""
        starts = self._directory.starts[self._tile.start : self._tile.stop + 1]
        return self._within_reach(points, starts - starts[0], self._own, self.foreign)

    def chunks(self, size: int, codes: Vector | None = None) -> Iterator[Chunk]:
        """The foreign rows within reach, about `size` at a time, with their share of `codes`."""
        for earlier in (True, False):
            held: list[Rows] = []
            held_codes: list[Ints] = []
            count = 0
            side = self.foreign[(self.foreign < self._tile.start) == earlier].tolist()
            for page in side:
                rows = self._pages.read([page])
                extent = np.array([0, len(rows.points)])
                near = self._within_reach(rows.points, extent, np.array([page]), self._own)
                held.append(rows.chosen(near))
                count += len(held[-1].points)
                if codes is not None:
                    held_codes.append(codes.read(self._directory.starts[page], len(near))[near])
                if count >= size or (count and page == side[-1]):
                    chunk_codes = np.concatenate(held_codes) if held_codes else None
                    chunk = Chunk(joined(held), chunk_codes, earlier)
                    held, held_codes, count = [], [], 0
                    yield chunk

    def _within_reach(self, points: Floats, starts: Ints, pages: Ints, others: Ints) -> Mask:
        near, room = np.zeros(len(points), bool), np.empty_like(others)
        _within_reach(
            self._ball, self._window, points, starts, pages, others, self._boxes, room, near
        )
        return near


@dataclass
class PagesAfar:
    """Implements `access.Pages`. A task on a worker gets those that it needs."""

    directory: Directory
    tiles: Sequence[range]
    held: dict[int, Any]  # by page; each turns into its `Rows` on a worker
    meeting: Callable[[Box], Ints]
    page_bytes: int  # on average

    def read(self, pages: Sequence[int]) -> Rows:
        return joined([self.held[page] for page in pages])

    def near(self, box: Box) -> Ints:
        return self.meeting(box)


class _Stretches(dict[int, Any]):
    """Those of a vector that a task on a worker reads, by their starts."""

    def read(self, start: int, count: int) -> Any:
        return self[start]


def over_tiles[Result](
    workspace: Workspace, pages: Pages, density: Density | None, task: Callable[..., Result],
    *vectors: Vector,
) -> Iterator[Result]:  # fmt: skip
    """`task` of the pages, each tile, and the vectors, which are in page order.

    It may read its tile whole, and with a density each page of the halo.
    """
    if not isinstance(pages, PagesAfar):
        return workspace.map(lambda tile: task(pages, tile, *vectors), pages.tiles)
    assert workspace.crew is not None
    starts, directory = pages.directory.starts, workspace.crew.submit(pages.directory)

    def work(tile: range) -> Later:
        foreign = Halo(pages, tile, density).foreign if density else np.empty(0, np.int64)
        if len(foreign) * pages.page_bytes > 2 * workspace.work_bytes:
            raise InputError(
                "with --dask, the rows within --eps of a tile must fit in --memory, and they take "
                f"{len(foreign) * pages.page_bytes >> 20:,} MB; raise --memory, or lower --eps"
            )
        held = {page: pages.held[page] for page in (*tile, *foreign.tolist())}
        spans = [starts[[tile.start, tile.stop]], *(starts[page : page + 2] for page in foreign)]
        own = (_Stretches({a: Excerpt(v, a, b - a) for a, b in spans}) for v in vectors)
        return Later(task, PagesAfar(directory, (), held, lambda _: foreign, 0), tile, *own)

    return results(workspace.crew, map(work, pages.tiles))


@kernel
def _within_reach(
    ball: Ball, window: Window, points: Floats, starts: Ints, pages: Ints, others: Ints,
    boxes: Box, close: Ints, near: Mask,
) -> None:  # fmt: skip
    """Mark the rows of `pages` whose ball meets the box of one of `others`."""
    lows, highs = boxes
    for place, page in enumerate(pages):
        count = 0
        for other in others:
            total = 0.0
            for i, slack in enumerate(window.slacks):
                gap = max(lows[other, i] - highs[page, i], lows[page, i] - highs[other, i])
                total = fold(ball.metric, total, max(gap - slack, 0.0))
            close[count] = other
            count += total <= ball.limit
        for row in range(starts[place], starts[place + 1] if count else 0):
            for other in close[:count]:
                total = 0.0
                for i, slack in enumerate(window.slacks):
                    below = lows[other, i] - points[row, window.highs[i]]
                    gap = max(below, points[row, window.lows[i]] - highs[other, i])
                    total = fold(ball.metric, total, max(gap - slack, 0.0))
                if total <= ball.limit:
                    near[row] = True
                    break
