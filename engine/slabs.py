"""The rows of one clustering, kept for methods that scan them again and again.

How the rows are cut into slabs depends on the budget. No result does, because whatever adds rows
up takes them one at a time, or one stretch at a time, in source order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.errors import InputError
from shoal.engine.jit import inline, kernel
from shoal.engine.spill import Spool, rebatched
from shoal.engine.workspace import Workspace

Result = TypeVar("Result")

UNWEIGHTED = np.empty(0)

_MOST_SLAB_BYTES = 32 << 20
_MOST_SLAB_ROWS = 1 << 16
_LEAST_SLAB_VALUES = 1 << 17
_BYTES_PER_ROW = 96  # besides the point, with what a task makes of the row
_NARROWEST = 1e-140


@dataclass
class Slab:
    """Prepared rows of one group, or before `grouping`, of any."""

    points: Floats
    weights: Floats  # empty if they are all 1
    numbers: Ints  # positions in the source
    keys: Ints  # the row's key if that is an integer, or else a hash of it

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice | Array) -> "Slab":
        weights = self.weights[rows] if len(self.weights) else UNWEIGHTED
        return Slab(self.points[rows], weights, self.numbers[rows], self.keys[rows])

    @property
    def nbytes(self) -> int:
        return self.points.nbytes + self.weights.nbytes + 16 * len(self)

    @property
    def every_weight(self) -> Floats:
        return self.weights if len(self.weights) else np.ones(len(self))

    @classmethod
    def of(cls, points: Floats, weights: Floats = UNWEIGHTED, start: int = 0) -> "Slab":
        """Points that are no source's rows."""
        numbers = np.arange(start, start + len(points))
        return cls(points, weights, numbers, numbers)

    @classmethod
    def joined(cls, slabs: Sequence["Slab"]) -> "Slab":
        return cls(*map(np.concatenate, zip(*(vars(s).values() for s in slabs), strict=True)))


def slab_of(rows: Rows, keys: Ints) -> Slab:
    weights = UNWEIGHTED if rows.weights is None else rows.weights
    return Slab(np.ascontiguousarray(rows.points), weights, rows.numbers, keys)


class Spread(NamedTuple):
    weight: float
    means: Floats
    variances: Floats


def stretch_rows(axes: int) -> int:
    """Every slab but the last has a multiple of this many rows."""
    return 256 if axes <= 512 else 32


def slab_rows(workspace: Workspace, axes: int, rows: int) -> int:
    room = min(workspace.work_bytes // (8 * workspace.tasks), _MOST_SLAB_BYTES)
    shared = max(rows // (4 * workspace.tasks), _LEAST_SLAB_VALUES // axes)
    size = min(room // (8 * axes + _BYTES_PER_ROW), shared, _MOST_SLAB_ROWS)
    return max(1, size // stretch_rows(axes)) * stretch_rows(axes)


class Slabs:
    """At most `rows` rows: in memory while the budget has room, and then in a scratch file."""

    def __init__(self, workspace: Workspace, blocks: Iterable[Slab], axes: int, rows: int) -> None:
        self.workspace, self.axes = workspace, axes
        self._size = slab_rows(workspace, axes, rows)
        self._spool = Spool.of(workspace, rebatched(blocks, self._size, Slab.joined))
        self.rows = self._spool.rows

    @classmethod
    def of(cls, workspace: Workspace, slab: Slab) -> "Slabs":
        return cls(workspace, [slab], slab.points.shape[1], len(slab))

    def __iter__(self) -> Iterator[Slab]:
        return iter(self._spool)

    def map(self, task: Callable[[int, Slab], Result]) -> Iterator[Result]:
        """One scan: in order, `task` of each slab and of the count of rows before it."""
        items = zip(range(0, self.rows, self._size), self, strict=True)
        run = map if self.rows <= self._size else self.workspace.map
        return run(lambda item: task(*item), items)

    def whole(self) -> Slab:
        return Slab.joined(list(self))

    def changed(self, change: Callable[[Slab], Slab]) -> "Slabs":
        return Slabs(self.workspace, self.map(lambda _, slab: change(slab)), self.axes, self.rows)

    def with_some_weight(self) -> "Slabs":
        """Rows that all weigh nothing count alike."""
        if any(not len(slab.weights) or slab.weights.any() for slab in self):
            return self
        return self.changed(lambda slab: replace(slab, weights=UNWEIGHTED))

    @cached_property
    def spread(self) -> Spread:
        """Sums are of offsets from the first row, which keeps their digits."""
        slabs = iter(self)
        first, sums, weight = next(slabs), np.zeros((3, self.axes)), 0.0
        origin = first.points[0].copy()
        for slab in chain([first], slabs):
            weight = _add(slab.points, slab.weights, origin, weight, sums)
        offsets, squares, reach = sums
        check_range(sum(squares.tolist()), float(reach.max()))
        offsets /= weight
        return Spread(weight, origin + offsets, np.maximum(squares / weight - offsets**2, 0))


def check_range(squares: float, reach: float = 0) -> None:
    if not math.isfinite(4 * squares) or 0 < reach < _NARROWEST:
        raise InputError(
            "the squares of these distances leave the range of a float; use --scale minmax"
        )


@inline
def weight_at(weights: Floats, row: int) -> float:
    return weights[row] if len(weights) else 1.0


@kernel
def _add(points: Floats, weights: Floats, origin: Floats, total: float, sums: Floats) -> float:
    offsets, squares, reach = sums[0], sums[1], sums[2]
    for row in range(len(points)):
        weight, point = weight_at(weights, row), points[row]
        total += weight
        for axis in range(len(point)):
            gap = point[axis] - origin[axis]
            offsets[axis] += weight * gap
            squares[axis] += weight * gap * gap
            reach[axis] = max(reach[axis], abs(gap))
    return total


@kernel
def add_in_order(total: float, values: Floats) -> float:
    for value in values:
        total += value
    return total
