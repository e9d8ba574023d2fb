"""Rows as a box tree for each tile, for searches that have no radius to draw a halo with.

A search takes one tile's tree against the others', nearest first, and loads only those that some
row can still reach. A row's *position* is its tile's number times `stride`, plus its place there.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shoal.engine.access import Rows, Source
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.box_tree import BoxTree
from shoal.engine.features import Space
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import WIDE, Lanes, least_of, load_wide, store, zeros_wide
from shoal.engine.metrics import Ball, fold
from shoal.engine.slabs import UNWEIGHTED, check_range
from shoal.engine.spill import Spool, Vector
from shoal.engine.tree_joins import Tree, Walk, begin, rows_of, to_box
from shoal.engine.workspace import Workspace


@dataclass
class Tile:
    """Arrays follow the tree's order, and their spare lanes repeat its last row."""

    tree: Tree
    numbers: Floats  # positions in the source, as lanes can hold them
    weights: Floats

    def __len__(self) -> int:
        return self.tree.size

    @property
    def nbytes(self) -> int:
        arrays = (self.tree.blocks, self.tree.lows, self.tree.highs, self.numbers, self.weights)
        return sum(array.nbytes for array in arrays)

    @property
    def every_weight(self) -> Floats:
        return self.weights if len(self.weights) else np.ones(len(self.numbers))

    def points(self, rows: Ints) -> Floats:
        return self.tree.points(rows)

    @classmethod
    def of(cls, workspace: Workspace, ball: Ball, rows: Rows) -> Tile:
        index = BoxTree(workspace, ball, rows.points)
        order = np.append(index.order, index.order[[-1] * (-len(index.order) % WIDE)])
        weights = UNWEIGHTED if rows.weights is None else rows.weights.take(order)
        return cls(index.tree, rows.numbers.take(order).astype(float), weights)


def bytes_per_row(space: Space) -> int:
    """The most memory that a task needs for each row of its tile, another tile included."""
    return 26 * space.axes + 170 + (space.ruler.bytes_per_row if space.ruler else 0)


class Forest:
    def __init__(
        self, workspace: Workspace, ball: Ball, readers: Iterable[Callable[[], Rows]], *,
        is_one: bool = False,
    ) -> None:  # fmt: skip
        self.workspace, self.ball = workspace, ball
        self.weight = 0.0  # to within rounding
        self.tiles: Spool[Tile] = Spool(workspace)
        self.sizes, corners, only = [], [], None
        run = map if is_one else workspace.map  # one tile's work is shared by threads
        for tile in run(lambda read: Tile.of(workspace, ball, read()), readers):
            self.sizes.append(len(tile))
            self.weight += float(
                tile.weights[: len(tile)].sum() if len(tile.weights) else len(tile)
            )
            corners.append([tile.tree.lows[1], tile.tree.highs[1]])
            only = tile if is_one else None
            self.tiles.extend([] if only else [tile])
        self._only, self.rows = only, sum(self.sizes)
        self.stride = -(-max(self.sizes, default=0) // WIDE) * WIDE
        lows, highs = (
            np.array(corners).transpose(1, 0, 2).copy() if corners else np.empty((2, 0, 1))
        )
        self._boxes = Tree(np.empty((0, 0, WIDE)), lows, highs, np.empty(0, np.int64), 0, 0)
        check_range(0, float((highs - lows).max(initial=0)) if ball.radius == math.inf else 0)

    @staticmethod
    def of(workspace: Workspace, ball: Ball, source: Source, space: Space) -> Forest:
        pages = source.pages(bytes_per_row(space))
        readers = (partial(pages.read, tile) for tile in pages.tiles)
        return _made(space, workspace, ball, readers, is_one=len(pages.tiles) == 1)

    @staticmethod
    def loose(workspace: Workspace, ball: Ball, source: Source, space: Space) -> Forest:
        """Of rows as they come, which is quicker to build and slower to search."""
        size = max(
            WIDE, min(workspace.work_bytes // (workspace.tasks * bytes_per_row(space)), 1 << 16)
        )
        pieces = (
            partial(rows.chosen, np.arange(start, min(start + size, len(rows.points))))
            for rows in source.scan()
            for start in range(0, len(rows.points), size)
        )
        return _made(space, workspace, ball, pieces, is_one=False)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> Tile:
        return self._only or self.tiles[number]

    def map[Result](
        self, task: Callable[[int], Result], stage: str | None = None
    ) -> Iterator[Result]:
        """`task` of each tile's number, in order."""
        progress = self.workspace.progress
        if stage:
            progress.stage(stage, self.rows if len(self) > 1 else None)
        results = (map if len(self) == 1 else self.workspace.map)(task, range(len(self)))
        for size, result in zip(self.sizes, results, strict=True):
            progress.advance(size * (stage is not None))
            yield result

    def vector(self, dtype: type = float) -> Vector:
        """With an element for each position."""
        return Vector(self.workspace, len(self) * self.stride, dtype)

    def share(self, vector: Vector, number: int) -> Array:
        """A tile's elements of one."""
        return vector.read(number * self.stride, -(-self.sizes[number] // WIDE) * WIDE)

    def borders(self, tree: Tree, number: int) -> Floats:
        """The total from each row of a tile to the nearest box of another."""
        found = np.full(len(tree.blocks) * WIDE, math.inf)
        others = np.array([other for other, _ in self._by_gap(tree) if other != number], np.int64)
        if len(others):
            _borders(self.ball, tree, self._boxes, others, found)
        return found

    def within(self, tree: Tree, limits: Callable[[int], Floats]) -> Iterator[int]:
        """The tiles that a row of any tree can reach, nearest first.

        `limits(tile)` gives each row's total as that tile's turn comes. For -1 it gives totals
        that are no lower than any other tile's.
        """
        farthest = math.inf
        for number, gap in self._by_gap(tree):
            if gap > farthest:
                return
            if len(self) == 1 or _reaches(self.ball, tree, self._boxes, number, limits(number)):
                yield number
                farthest = float(limits(-1).max()) if len(self) > 1 else 0

    def reaching(self, tree: Tree, reaches: Sequence[float]) -> list[int]:
        """The tiles that lie within a total of their own from a tree."""
        return [number for number, gap in self._by_gap(tree) if gap <= reaches[number]]

    def _by_gap(self, tree: Tree) -> list[tuple[int, float]]:
        gaps = np.empty(len(self))
        _gaps(self.ball, tree, self._boxes, gaps)
        order = gaps.argsort(kind="stable")
        order = order[gaps[order] <= self.ball.limit]
        return list(zip(order.tolist(), gaps[order].tolist(), strict=True))


def _made(space: Space, *arguments: Any, is_one: bool) -> Forest:
    if space.ruler is None:
        return Forest(*arguments, is_one=is_one)
    from shoal.engine.rulers.scanned import Scanned  # these subclass Forest
    from shoal.engine.rulers.searched import Searched

    forest = (Searched if space.ruler.has_index else Scanned)(*arguments, is_one=is_one)
    forest.ruler = space.ruler
    return forest


@inline
def apart(ball: Ball, tree: Tree, node: int, other: Tree, theirs: int) -> float:
    """The total between two nodes' boxes."""
    total = 0.0
    for axis in range(tree.lows.shape[1]):
        below = other.lows[theirs, axis] - tree.highs[node, axis]
        total = fold(
            ball.metric, total, max(below, tree.lows[node, axis] - other.highs[theirs, axis], 0.0)
        )
    return total


@inline
def to_row(ball: Ball, tree: Tree, leaf: int, other: Tree, near: int, place: int) -> Lanes:
    """From each row of a leaf to one row of another."""
    totals, axes = zeros_wide(), tree.blocks.shape[1]
    for axis in range(axes):
        mine = load_wide(tree.blocks, (leaf * axes + axis) * WIDE)
        totals = fold(ball.metric, totals, mine - other.blocks[near, axis, place])
    return totals


@inline
def begin_near(walk: Walk, tree: Tree, leaf: int, rows: int, is_own: bool) -> int:
    """`begin`; or in the leaf's own tree, at the leaf and then at its ancestors' siblings."""
    top = begin(walk, rows)
    for height in range(tree.depth * is_own - 1, -1, -1):
        node = ((1 << tree.depth) + leaf) >> height
        walk.stack[top - 1, 0], walk.stack[top, 0], walk.stack[top, 1] = node ^ 1, node, rows
        top += 1
    return top


@inline
def highest(lanes: Lanes) -> float:
    return -least_of(lanes * -1.0)  # type: ignore[no-any-return]


@kernel
def _gaps(ball: Ball, tree: Tree, boxes: Tree, gaps: Floats) -> None:
    for number in range(len(gaps)):
        gaps[number] = apart(ball, tree, 1, boxes, number)


@kernel
def _borders(ball: Ball, tree: Tree, boxes: Tree, others: Ints, found: Floats) -> None:
    for leaf in range(len(tree.blocks)):
        least, farthest = load_wide(found, leaf * WIDE), math.inf
        for number in others:
            if apart(ball, tree, (1 << tree.depth) + leaf, boxes, number) < farthest:
                least = min(least, to_box(ball, tree, leaf, boxes, number, False))
                farthest = highest(least)
        store(found, leaf * WIDE, least)


@kernel
def _reaches(ball: Ball, tree: Tree, boxes: Tree, number: int, limits: Floats) -> bool:
    found = 0
    for leaf in range(len(tree.blocks)):
        within = to_box(ball, tree, leaf, boxes, number, False) <= load_wide(limits, leaf * WIDE)
        found = within & rows_of(tree, leaf)
        if found:
            break
    return found != 0


@kernel
def extremes(tree: Tree, values: Floats, sign: float, found: Floats) -> None:
    """For each node the least of its rows' values, or with a `sign` of -1 the greatest."""
    first = 1 << tree.depth
    for leaf in range(first):
        is_real = leaf < len(tree.blocks)
        least = least_of(load_wide(values, leaf * WIDE) * sign) if is_real else math.inf
        found[first + leaf] = sign * least
    for node in range(first - 1, 0, -1):
        found[node] = sign * min(sign * found[2 * node], sign * found[2 * node + 1])


def by_node(tree: Tree, values: Floats, sign: float = 1) -> Floats:
    found = np.empty(len(tree.lows))
    extremes(tree, values, float(sign), found)
    return found
