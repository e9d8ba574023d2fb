"""The rows just outside a tile that its own rows may have as neighbours."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shoal.engine.access import Box, Pages, Rows, joined
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.jit import kernel
from shoal.engine.metrics import Ball, fold
from shoal.engine.spill import Vector


class Chunk(NamedTuple):
    rows: Rows
    codes: Ints | None
    earlier: bool  # whether its pages come before the tile's


class Halo:
    """A tile's surroundings. They are streamed, so they may be any size: even the whole table."""

    def __init__(self, pages: Pages, tile: range, ball: Ball) -> None:
        self._pages, self._tile, self._ball = pages, tile, ball
        self._directory = directory = pages.directory
        self._own = own = np.array(tile)
        reach = ball.radius * (1 + 1e-9)
        low, high = directory.lows[own].min(axis=0), directory.highs[own].max(axis=0)
        low, high = np.nextafter(low - reach, -np.inf), np.nextafter(high + reach, np.inf)
        near = pages.near(Box(low, high))
        self._foreign = near[(near < tile.start) | (near >= tile.stop)]

    def __bool__(self) -> bool:
        return len(self._foreign) > 0

    def edge(self, points: Floats) -> Mask:
        """Which of the tile's rows are within reach of a foreign page."""
        starts = self._directory.starts[self._tile.start : self._tile.stop + 1]
        return self._within_reach(points, starts - starts[0], self._own, self._foreign)

    def chunks(self, size: int, codes: Vector | None = None) -> Iterator[Chunk]:
        """The foreign rows within reach, about `size` at a time, with their share of `codes`."""
        for earlier in (True, False):
            held: list[Rows] = []
            held_codes: list[Ints] = []
            count = 0
            side = self._foreign[(self._foreign < self._tile.start) == earlier].tolist()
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
        _, axes, lows, highs = self._directory
        near, room = np.zeros(len(points), bool), np.empty_like(others)
        _within_reach(self._ball, points, starts, pages, others, axes, lows, highs, room, near)
        return near


@kernel
def _within_reach(
    ball: Ball, points: Floats, starts: Ints, pages: Ints, others: Ints, axes: Ints, lows: Floats,
    highs: Floats, close: Ints, near: Mask,
) -> None:  # fmt: skip
    """Mark the rows of `pages` whose ball meets the box of one of `others`."""
    for place, page in enumerate(pages):
        count = 0
        for other in others:
            total = 0.0
            for i in range(len(axes)):
                gap = max(lows[other, i] - highs[page, i], lows[page, i] - highs[other, i])
                total = fold(ball.metric, total, max(gap, 0.0))
            close[count] = other
            count += total <= ball.limit
        for row in range(starts[place], starts[place + 1] if count else 0):
            for other in close[:count]:
                total = 0.0
                for i in range(len(axes)):
                    value = points[row, axes[i]]
                    gap = value - min(max(value, lows[other, i]), highs[other, i])
                    total = fold(ball.metric, total, gap)
                if total <= ball.limit:
                    near[row] = True
                    break
