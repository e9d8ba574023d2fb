"""The rows of one clustering, kept for methods that scan them again and again.

How the rows are cut into slabs depends on the budget. No result does, because whatever adds rows
up takes them one at a time, or one stretch at a time, in source order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.errors import InputError
from shoal.engine.jit import inline, kernel
from shoal.engine.scans import Afar, Later, changed, fold, kept, placed, recut
from shoal.engine.spill import Vector
from shoal.engine.workspace import Workspace

UNWEIGHTED = np.empty(0)

_MOST_SLAB_BYTES = 32 << 20
_MOST_SLAB_ROWS = 1 << 16
_LEAST_SLAB_VALUES = 1 << 17
_RUN_VALUES, _LEAST_RUN_ROWS = 1 << 18, 4096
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

    def __getitem__(self, rows: slice | Array) -> Slab:
        weights = self.weights[rows] if len(self.weights) else UNWEIGHTED
        return Slab(self.points[rows], weights, self.numbers[rows], self.keys[rows])

    @property
    def nbytes(self) -> int:
        return self.points.nbytes + self.weights.nbytes + 16 * len(self)

    @property
    def every_weight(self) -> Floats:
        return self.weights if len(self.weights) else np.ones(len(self))

    @classmethod
    def of(cls, points: Floats, weights: Floats = UNWEIGHTED, start: int = 0) -> Slab:
        """Points that are no source's rows."""
        numbers = np.arange(start, start + len(points))
        return cls(points, weights, numbers, numbers)

    @classmethod
    def joined(cls, slabs: Sequence[Slab]) -> Slab:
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


def run_rows(axes: int) -> int:
    """Whole stretches. Sums over runs can be taken apart, and added in order."""
    return max(_LEAST_RUN_ROWS, _RUN_VALUES // axes // 256 * 256)


def _rows_afar(workspace: Workspace, threads: int, axes: int, rows: int) -> int:
    """Whole runs, in as few slabs for each thread as will do, since a fold stops at each."""
    most = min(workspace.share_bytes // 64, 4 * workspace.share_bytes // (8 * axes))
    size = rows / threads / max(1, math.ceil(rows / threads / max(most, 1)))
    return max(1, math.ceil(size / run_rows(axes))) * run_rows(axes)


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
        if isinstance(blocks, Afar):
            threads, blocks = blocks.crew.threads, kept(workspace, blocks)
            self._size = _rows_afar(workspace, threads, axes, blocks.rows)
        self.kept = kept(workspace, recut(blocks, self._size, Slab.joined))
        self.rows = self.kept.rows
        self._run: Any = map if self.rows <= self._size else workspace.map

    @classmethod
    def of(cls, workspace: Workspace, slab: Slab) -> Slabs:
        return cls(workspace, [slab], slab.points.shape[1], len(slab))

    def __iter__(self) -> Iterator[Slab]:
        return iter(self.kept)

    def map[Result](self, task: Callable[[int, Slab], Result]) -> Iterable[Result]:
        """One scan: in order, `task` of the count of rows before each slab, and of the slab."""
        return placed(self.kept, task, run=self._run)

    def by_runs[Result](self, task: Callable[[Iterable[Slab]], Result]) -> Iterable[Result]:
        """One scan: in order, `task` of the pieces of each run."""
        size = run_rows(self.axes)

        def pieces(slabs: Iterable[Slab], at: int = 0) -> Iterator[tuple[int, Slab]]:
            for slab in slabs:
                while len(slab):
                    yield at // size, (piece := slab[: size - at % size])
                    slab, at = slab[len(piece) :], at + len(piece)

        def runs(slabs: Iterable[Slab]) -> Iterator[Result]:
            return (
                task(map(itemgetter(1), run)) for _, run in groupby(pieces(slabs), itemgetter(0))
            )

        if isinstance(self.kept, Afar):
            return chain.from_iterable(changed(self.kept, lambda slab: list(runs([slab]))))
        return runs(self.kept)

    def marks(self, *kinds: type) -> list[Any]:
        """Numbers of these types for each row, zero at first, which only `sweep` can reach."""
        if isinstance(self.kept, Afar):
            return [[Later(np.zeros, size, kind) for kind in kinds] for size in self.kept.sizes]
        return [Vector(self.workspace, self.rows, kind) for kind in kinds]

    def sweep[Result, State](
        self, marks: list[Any], task: Callable[..., Result],
        step: Callable[[State, tuple[Slab, Result]], State], state: State,
    ) -> State:  # fmt: skip
        """One scan: `task` as in `map`, with the slab's marks to change; and `scans.fold`."""

        def here(at: int, slab: Slab, *own: Array) -> tuple[Slab, Result]:
            found = task(at, slab, *own)
            for vector, values in zip(marks, own, strict=True):
                vector.write(at, values)
            return slab, found

        if not isinstance(slabs := self.kept, Afar):
            return fold(placed(slabs, here, *marks, run=self._run), step, state)
        pairs = []
        starts = accumulate(slabs.sizes, initial=0)
        for number, (at, slab) in enumerate(zip(starts, slabs.parts, strict=False)):
            held = slabs.crew.submit(Later(_marking, task, at, slab, marks[number]), turn=number)
            marks[number] = Later(getitem, held, 0)
            pairs.append((slab, Later(getitem, held, 1)))
        return fold(Afar(self.workspace, pairs, slabs.sizes), step, state)

    def whole(self) -> Slab:
        return Slab.joined(list(self))

    def changed(self, change: Callable[[Slab], Slab]) -> Slabs:
        return Slabs(self.workspace, changed(self.kept, change, self._run), self.axes, self.rows)

    def with_some_weight(self) -> Slabs:
        """Rows that all weigh nothing count alike."""
        if any(changed(self.kept, lambda slab: not len(slab.weights) or slab.weights.any())):
            return self
        return self.changed(lambda slab: replace(slab, weights=UNWEIGHTED))

    @cached_property
    def spread(self) -> Spread:
        """Sums are of offsets from the first row, which keeps their digits."""

        def add(state: tuple[Any, float, Floats], slab: Slab) -> tuple[Any, float, Floats]:
            origin, weight, sums = state
            origin = slab.points[0].copy() if origin is None else origin
            return origin, _add(slab.points, slab.weights, origin, weight, sums), sums

        none: tuple[Any, float, Floats] = None, 0.0, np.zeros((3, self.axes))
        origin, weight, sums = fold(self.kept, add, none)
        offsets, squares, reach = sums
        check_range(sum(squares.tolist()), float(reach.max()))
        offsets /= weight
        return Spread(weight, origin + offsets, np.maximum(squares / weight - offsets**2, 0))


def _marking(task: Callable[..., Any], at: int, slab: Slab, old: list[Array]) -> Any:
    own = [values.copy() for values in old]
    return own, task(at, slab, *own)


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
