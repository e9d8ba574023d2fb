"""Neighbours in up to three dimensions, from a grid of cells small enough to be cliques.

After Gunawan 2013 and Gan and Tao 2015. Only occupied cells exist, sorted by a key whose last
digit is the last axis. The cells within reach of one cell are then a few *strips* of
consecutive keys, each a run of consecutive rows, and a cursor per strip moves forward through
the keys as the cell does. Nothing is hashed or searched.
"""

import math
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from shoal.engine import cell_joins
from shoal.engine.access import Box
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.box_tree import BoxTree
from shoal.engine.cell_joins import Grid
from shoal.engine.jit import kernel
from shoal.engine.lanes import NARROW, prefetch
from shoal.engine.metrics import GROUP_GAP, Ball
from shoal.engine.workspace import Workspace

_MOST_AXES = 3
_MOST_CELLS_PER_AXIS = 2**32
_MARGIN = 2.0**-16  # shrinks cells by more than rounding can misplace a row on such an axis
_ROW_GRAIN = 1 << 18
_CELL_GRAIN = 1 << 12
_AHEAD = 48  # rows that are fetched before their turn


class Frame(NamedTuple):
    """Maps points to cell keys. It leaves room around its box for a halo and the halo's reach."""

    origin: Floats
    scales: Floats
    strides: Ints
    first_key: int
    key_bits: int
    skipped_axes: int  # 1 for the group's axis: no strip crosses it, so distances leave it out
    strips: Ints  # (lowest, highest) key offsets, nearest strip first


def neighbours(workspace: Workspace, ball: Ball, points: Floats, box: Box, *, grouped: bool) -> Any:
    """`access.Neighbours` for points in a box: cells where they suit, and a box tree otherwise."""
    frame = _frame_for(ball, box, grouped=grouped)
    if frame is None:
        return BoxTree(workspace, ball, points)
    return Cells.build(workspace, ball, frame, points)


def _frame_for(ball: Ball, box: Box, *, grouped: bool) -> Frame | None:
    """The grid over a box, or None where a grid is too fine or has too many axes."""
    axes = len(box.low) - grouped
    if axes > _MOST_AXES or ball.metric.p < 1 or ball.radius < 1e-300:
        return None
    cells_per_radius = axes ** (1 / ball.metric.p) * (1 + _MARGIN)
    side, reach = ball.radius / cells_per_radius, math.ceil(cells_per_radius)
    scales = [1 / GROUP_GAP] * grouped + [1 / side] * axes
    margins = [0] * grouped + [2 * reach + 1] * axes
    spans = [gap * scale for gap, scale in zip((box.high - box.low).tolist(), scales, strict=True)]
    if max(spans) > _MOST_CELLS_PER_AXIS:
        return None
    sizes = [int(span) + 1 + 2 * margin for span, margin in zip(spans, margins, strict=True)]
    if math.prod(sizes) >= 2**62:
        return None
    strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])

    def in_reach(*steps: int) -> bool:
        return ball.holds([max(abs(step) - 1 - _MARGIN / 4, 0) * side for step in steps])

    strips = []
    for steps in sorted(product(range(-reach, reach + 1), repeat=axes - 1), key=_length):
        if in_reach(*steps):
            middle = int(np.dot(steps, strides[grouped:-1]))
            half = max(last for last in range(reach + 1) if in_reach(*steps, last))
            strips.append((middle - half, middle + half))
    first_key, key_bits = int(strides @ margins), math.prod(sizes).bit_length()
    return Frame(
        box.low, np.array(scales), strides, first_key, key_bits, int(grouped), np.array(strips)
    )


def _length(steps: tuple[int, ...]) -> int:
    return sum(step * step for step in steps)


class Cells:
    """Implements `access.Neighbours`."""

    def __init__(
        self, workspace: Workspace, ball: Ball, frame: Frame, order: Ints, grid: Grid
    ) -> None:
        self.ball, self.order = ball, order
        self._workspace, self._frame, self._grid = workspace, frame, grid
        self._count = len(grid.starts) - 1

    @classmethod
    def build(cls, workspace: Workspace, ball: Ball, frame: Frame, points: Floats) -> Self:
        """Sort points that lie in the frame into cells."""
        size = len(points)
        order, keys = _sorted_keys(workspace, frame, points)
        coords = _padded(points.shape[1] - frame.skipped_axes, size)
        workspace.split(_gather, size, _ROW_GRAIN, points, order, frame.skipped_axes, coords)
        starts = np.empty(size + 1, np.int64)
        count = _find_cells(keys, size, starts)
        return cls(workspace, ball, frame, order, _closed(coords, keys, starts, count, size))

    def select(self, mask: Mask, *, is_last_use: bool = False) -> Self:
        grid, order = self._grid, np.flatnonzero(mask)
        room = min(len(order), self._count)
        keys, starts = np.empty(room + NARROW, np.int64), np.empty(room + 1, np.int64)
        coords = grid.coords if is_last_use else _padded(len(grid.coords), len(order))
        _take(grid.coords, order, coords)
        count = _select_cells(grid, mask, keys, starts)
        chosen = _closed(coords, keys, starts, count, len(order))
        return type(self)(self._workspace, self.ball, self._frame, order, chosen)

    def alike(self, points: Floats) -> Self:
        return self.build(self._workspace, self.ball, self._frame, points)

    def cliques(self) -> Ints:
        numbers = np.zeros(len(self.order), np.int64)
        numbers[self._grid.starts[1:-1]] = 1
        return np.cumsum(numbers, out=numbers)

    def count(self, other: Self, weights: Ints, lack: Ints) -> None:
        self._join(cell_joins.count, other, self._frame.strips, weights, lack)

    def link(self, other: Self, units: Ints, other_units: Ints, parent: Ints) -> None:
        strips = self._frame.strips
        hard = np.zeros(self._count, bool), np.zeros(other._count, bool)
        if other is self:
            # Each pair is met once, from its lower key. Cells that share a face go first: they
            # link at once, and then most pairs further apart are united without a look.
            faces = self._frame.strides[self._frame.skipped_axes :, None].repeat(2, axis=1)
            self._join(cell_joins.link, self, faces, units, units, parent, *hard)
            strips = np.maximum(strips[strips[:, 1] > 0], 1)
            hard[0][:] = hard[1][:] = False
        self._join(cell_joins.link, other, strips, units, other_units, parent, *hard)
        if hard[0].any():
            (tree, rows), (other_tree, other_rows) = self._tree(hard[0]), other._tree(hard[1])
            tree.link(other_tree, units[rows], other_units[other_rows], parent)

    def nearest(self, other: Self) -> Ints:
        found = np.empty(len(self.order), np.int64)
        self._join(cell_joins.nearest, other, self._frame.strips, found)
        return found

    def _join(self, join: cell_joins.Join, other: Self, strips: Ints, *arrays: object) -> None:
        def run(first: int, last: int) -> None:
            if first < last:
                cursors = np.searchsorted(other._grid.keys, self._grid.keys[first] + strips[:, 0])
                sweep = cell_joins.Sweep(strips, cursors, np.empty_like(strips), stop)
                join(first, last, self.ball, self._grid, other._grid, sweep, *arrays)

        stop = self._workspace.stop
        self._workspace.split(run, self._count, _CELL_GRAIN)

    def _tree(self, cells: Mask) -> tuple[BoxTree, Ints]:
        """A box tree over the rows of some cells, and those rows in its order."""
        sizes = np.diff(self._grid.starts)
        rows = np.flatnonzero(cells.repeat(sizes))
        points = self._grid.coords.T[rows]
        if self._frame.skipped_axes:
            groups = self._grid.keys[: self._count][cells] // self._frame.strides[0]
            points = np.column_stack([groups.repeat(sizes[cells]) * GROUP_GAP, points])
        tree = BoxTree(self._workspace, self.ball, np.ascontiguousarray(points))
        return tree, rows[tree.order]


def _padded(axes: int, size: int) -> Floats:
    coords = np.empty((axes, size + NARROW))
    coords[:, size:] = 0
    return coords


def _closed(coords: Floats, keys: Ints, starts: Ints, count: int, size: int) -> Grid:
    starts[count] = size
    keys[count : count + NARROW] = np.iinfo(np.int64).max
    return Grid(coords, keys[: count + NARROW], starts[: count + 1])


def _sorted_keys(workspace: Workspace, frame: Frame, points: Floats) -> tuple[Ints, Ints]:
    """The rows by key, and their keys (padded). A vectorised sort of words beats any argsort."""
    size = len(points)
    row_bits = size.bit_length()
    spare_bits = 63 - row_bits
    padded = np.empty(size + NARROW, np.int64)
    keys, order = padded[:size], np.empty(size, np.int64)
    if frame.key_bits <= spare_bits:
        workspace.split(_keys, size, _ROW_GRAIN, frame, points, row_bits, keys)
        _sort(workspace, keys)
        workspace.split(_unpack, size, _ROW_GRAIN, row_bits, keys, order)
        return order, padded
    # Key and row do not fit one word: sort by the key's low bits, then stably by the rest.
    workspace.split(_keys, size, _ROW_GRAIN, frame, points, 0, keys)
    order = np.arange(size)
    for shift in range(0, frame.key_bits, spare_bits):
        words = (((keys >> shift) & ((1 << spare_bits) - 1)) << row_bits) | np.arange(size)
        _sort(workspace, words)
        words &= (1 << row_bits) - 1
        order, keys[:] = order[words], keys[words]
    return order, padded


def _sort(workspace: Workspace, words: Ints) -> None:
    """Sort in place, on several threads."""

    def halve(piece: Ints) -> tuple[Ints, Ints]:
        piece.partition(len(piece) // 2)
        return piece[: len(piece) // 2], piece[len(piece) // 2 :]

    pieces = [words]
    while len(pieces) < workspace.threads and len(pieces[0]) > _ROW_GRAIN:
        pieces = [half for halves in workspace.map(halve, pieces) for half in halves]
    if len(pieces) == 1:
        words.sort()
    else:
        list(workspace.map(np.ndarray.sort, pieces))


@kernel
def _keys(first: int, last: int, frame: Frame, points: Floats, row_bits: int, keys: Ints) -> None:
    """Each row's key, with the row's number in `row_bits` bits below it."""
    for row in range(first, last):
        key = frame.first_key
        for axis in range(points.shape[1]):
            step = math.floor((points[row, axis] - frame.origin[axis]) * frame.scales[axis])
            key += step * frame.strides[axis]
        keys[row] = (key << row_bits) | (row & ((1 << row_bits) - 1))


@kernel
def _unpack(first: int, last: int, row_bits: int, keys: Ints, order: Ints) -> None:
    for i in range(first, last):
        order[i] = keys[i] & ((1 << row_bits) - 1)
        keys[i] >>= row_bits


@kernel
def _gather(first: int, last: int, points: Floats, order: Ints, skip: int, coords: Floats) -> None:
    for i in range(first, last):
        prefetch(points, order[min(i + _AHEAD, last - 1)] * points.shape[1])
        row = order[i]
        for axis in range(_MOST_AXES):  # a fixed bound unrolls, and lets the reads overlap
            if axis < len(coords):
                coords[axis, i] = points[row, axis + skip]


@kernel
def _take(source: Floats, order: Ints, coords: Floats) -> None:
    """`order` rises, so the two may be one array."""
    for axis in range(len(coords)):
        for i in range(len(order)):
            coords[axis, i] = source[axis, order[i]]


@kernel
def _find_cells(keys: Ints, size: int, starts: Ints) -> int:
    """Move each distinct key to the front, and note its first row. Returns their count."""
    count, previous = 0, -1
    for row in range(size):
        key = keys[row]
        keys[count], starts[count] = key, row
        count += key != previous
        previous = key
    return count


@kernel
def _select_cells(grid: Grid, mask: Mask, keys: Ints, starts: Ints) -> int:
    """The keys and first rows of the cells that keep a row. Returns their count."""
    count = kept = 0
    for cell in range(len(grid.starts) - 1):
        keys[count], starts[count] = grid.keys[cell], kept
        for row in range(grid.starts[cell], grid.starts[cell + 1]):
            kept += mask[row]
        count += kept > starts[count]
    return count
