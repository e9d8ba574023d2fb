"""The sorted k-distance curve (Ester, Kriegel, Sander and Xu 1996), and the eps that it suggests.

Sampled rows are measured against the whole table, so the curve is on the table's own scale. Its
*first valley* is the knee of the logarithms: where the sorted distances lie farthest below the
straight line from their middle to their far end. Duplicates, at distance 0, are left out of that.
"""

import math
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context, Decimal
from functools import cached_property

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Floats
from shoal.engine.core_distances import totals_of
from shoal.engine.forest import Forest, Tile
from shoal.engine.lottery import Lottery, fitting
from shoal.engine.near_edges import pairs_within
from shoal.engine.slabs import UNWEIGHTED
from shoal.engine.spill import Spool, rebatched
from shoal.engine.task import Task

_SAMPLED_ROWS = 8192
_NOISE_ROWS = 2048
_DIGITS = Context(prec=3, rounding=ROUND_CEILING)


class KDistances:
    def __init__(self, task: Task, p: float | str | None, min_samples: int) -> None:
        self._task, self._min_samples, space = task, min_samples, task.space
        task.workspace.progress.stage("Measuring a sample")
        self._forest = forest = Forest.loose(task.workspace, space.anywhere(p), task.source, space)
        self.rows, self._points, self._totals = forest.rows, np.empty((0, space.axes)), np.empty(0)
        if forest.rows:
            self._points = self._sampled()
            self._totals = totals_of(forest, self._points, min_samples)

    @cached_property
    def distances(self) -> Floats:
        """Ascending; infinite for a row whose group is too small."""
        return np.sort(self._task.space.distances_of(self._forest.ball, self._totals))

    def valley(self) -> float | str | None:
        """None if no row has enough neighbours."""
        finite = self.distances[self.distances < math.inf]
        if not len(apart := finite[finite > 0]):
            return self.spelled(0) if len(finite) else None
        logs = np.log(apart[(len(apart) - 1) // 2 :])
        below = np.linspace(logs[0], logs[-1], len(logs)) - logs
        return self.spelled(math.exp(logs[below.argmax()] if below.max() > 1e-9 else logs[-1]))

    def largest(self) -> float | str | None:
        finite = self.distances[self.distances < math.inf]
        return self.spelled(finite[-1]) if finite.any() else None

    def spelled(self, distance: float) -> float | str:
        """As an option takes it: rounded up to three digits."""
        rounded = float(_DIGITS.plus(Decimal(f"{distance:.12g}")))
        rounded = (
            float(_DIGITS.next_plus(Decimal(repr(rounded))))
            if rounded < distance * (1 - 1e-15)
            else rounded
        )
        return f"{rounded:.12g}m" if self._task.space.on_globe else rounded

    def noise_levels(self) -> Floats:
        """For some sampled rows, the least eps at which each is in a cluster, as core or border."""
        forest, space = self._forest, self._task.space
        size = fitting(1 << 17, space.axes)
        count = min(len(self._points), _NOISE_ROWS, max(64, size // self._min_samples))
        if not count:
            return np.empty(0)
        asking = Tile.of(
            forest.workspace, forest.ball, Rows(self._points[:count], np.arange(count), None)
        )
        radii = self._totals[asking.numbers.astype(int)]
        levels, radii = radii.copy(), np.where(radii < math.inf, radii, 0)

        def near() -> Iterator[Floats]:
            """Rows within a sampled row's core distance: that row, the total, and the point."""
            for tile in map(forest.__getitem__, range(len(forest))):
                pairs: Spool[Floats] = Spool(forest.workspace)
                pairs_within(forest, tile.tree, 0 * tile.numbers, asking.tree, radii, pairs)
                for block in rebatched(pairs, size):
                    yield np.column_stack([block[:, 1:], tile.points(block[:, 0].astype(np.int64))])

        for block in rebatched(near(), size):
            cores = totals_of(forest, block[:, 2:].copy(), self._min_samples)
            np.minimum.at(levels, block[:, 0].astype(np.int64), np.maximum(cores, block[:, 1]))
        return space.distances_of(forest.ball, levels[:count])

    def _sampled(self) -> Floats:
        """In the order of their tickets, so that the first few are a sample too."""
        task = self._task
        lottery = Lottery(fitting(_SAMPLED_ROWS, task.space.axes), task.seed)
        for slab, _ in task.source.keyed():
            if len(slab):
                lottery.offer(lottery.entries(slab, UNWEIGHTED))
        numbers = lottery.winners().numbers
        order, points = numbers.argsort(), np.empty((len(numbers), task.space.axes))
        for rows in task.source.scan():
            if len(rows.numbers):
                some = order[
                    slice(*np.searchsorted(numbers[order], rows.numbers[[0, -1]] + [0, 1]))
                ]
                points[some] = rows.points[np.searchsorted(rows.numbers, numbers[some])]
        return points
