"""The kernels that answer `access.Neighbours` questions over two box trees.

Each takes the leaves `first` to `last` of `tree`. A leaf's rows walk `other` together, nearer
child first, with one bit per row for those that still need the node at hand.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.cell_joins import weight_of
from shoal.engine.disjoint_set import find, peek, unite
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import (
    WIDE,
    Lanes,
    first_lanes,
    if_less,
    lane,
    leading_zeros,
    load_wide,
    lowest_bit,
    zeros_wide,
)
from shoal.engine.metrics import Ball, advance, precedes

type Join = Callable[..., None]

_AXES_PER_CHECK = 16  # a sum is dropped part-way once every lane is too far


class Tree(NamedTuple):
    """A complete binary tree: node 1 is the root, and node n has the children 2n and 2n + 1."""

    blocks: Floats  # [leaf, axis, lane]; only the last leaf may have unused lanes
    lows: Floats  # [node, axis]; a node without rows has an inside-out box, infinitely far away
    highs: Floats
    axes: Ints  # what each inner node was split on
    size: int
    depth: int  # leaf i is node 2**depth + i

    def points(self, rows: Ints) -> Floats:
        return np.ascontiguousarray(self.blocks[rows // WIDE, :, rows % WIDE])


class Walk(NamedTuple):
    """One thread's working room."""

    stack: Ints  # (node, rows) pairs
    roots: Ints
    other_roots: Ints
    least: Floats
    stop: Ints


def start_walk(stop: Ints) -> Walk:
    roots, other_roots = np.zeros(WIDE, np.int64), np.zeros(WIDE, np.int64)
    return Walk(np.empty((64, 2), np.int64), roots, other_roots, np.empty(WIDE), stop)


@inline
def rows_of(tree: Tree, leaf: int) -> int:
    return first_lanes(tree.size - leaf * WIDE)


@inline
def _height(tree: Tree, node: int) -> int:
    """0 for a leaf."""
    return int(tree.depth - 63 + leading_zeros(node))


@inline
def _is_point(tree: Tree, node: int) -> bool:
    axis = 0
    while axis < tree.lows.shape[1] and tree.lows[node, axis] == tree.highs[node, axis]:
        axis += 1
    return bool(axis == tree.lows.shape[1])


@inline
def begin(walk: Walk, rows: int) -> int:
    """Start at the root. Returns the height of the stack."""
    walk.stack[0, 0], walk.stack[0, 1] = 1, rows
    return 1


@inline
def descend(walk: Walk, top: int, tree: Tree, leaf: int, other: Tree, node: int, rows: int) -> int:
    """Push a node's children, the nearer on top. Returns the height of the stack."""
    axis = other.axes[node]
    nearer = 2 * node + (tree.blocks[leaf, axis, lowest_bit(rows)] > other.highs[2 * node, axis])
    walk.stack[top, 0], walk.stack[top, 1] = nearer ^ 1, rows
    walk.stack[top + 1, 0], walk.stack[top + 1, 1] = nearer, rows
    return top + 2


@inline
def to_box(ball: Ball, tree: Tree, leaf: int, other: Tree, node: int, far: bool) -> Lanes:
    """From each row of a leaf to the nearest point of a node's box, or to the farthest."""
    totals, axes = zeros_wide(), tree.blocks.shape[1]
    for axis in range(axes):
        mine = load_wide(tree.blocks, (leaf * axes + axis) * WIDE)
        low, high = other.lows[node, axis], other.highs[node, axis]
        if far:
            corners = if_less(abs(mine - low), abs(mine - high), high, low)
        else:
            corners = min(max(mine, low), high)
        totals = advance(ball.metric, totals, mine, corners, axis)
    return totals


@inline
def _to_leaf(ball: Ball, tree: Tree, row: int, other: Tree, leaf: int, limit: float) -> Lanes:
    """From one row to each row of a leaf. Totals above `limit` may be incomplete."""
    totals, axes = zeros_wide(), tree.blocks.shape[1]
    point = tree.blocks[row // WIDE, :, row % WIDE]
    for start in range(0, axes, _AXES_PER_CHECK):
        for axis in range(start, min(start + _AXES_PER_CHECK, axes)):
            theirs = load_wide(other.blocks, (leaf * axes + axis) * WIDE)
            totals = advance(ball.metric, totals, theirs, point[axis], axis)
        if not totals <= limit:
            break
    return totals


@inline
def _precedes(ball: Ball, tree: Tree, a: int, b: int) -> bool:
    return precedes(ball, tree.blocks[a // WIDE, :, a % WIDE], tree.blocks[b // WIDE, :, b % WIDE])


@kernel
def count(
    first: int, last: int, ball: Ball, tree: Tree, other: Tree, walk: Walk, weights: Ints,
    masses: Ints, lack: Ints,
) -> None:  # fmt: skip
    """Given `masses`, a node that lies wholly inside a row's ball is counted without a look."""
    for leaf in range(first, last):
        short = 0
        for place in range(min(WIDE, tree.size - leaf * WIDE)):
            short |= (lack[leaf * WIDE + place] > 0) << place
        top = begin(walk, short)
        while top and short and not peek(walk.stop, 0):
            top -= 1
            node, rows = walk.stack[top, 0], walk.stack[top, 1] & short
            if rows:
                rows &= to_box(ball, tree, leaf, other, node, False) <= ball.limit
            if rows and len(masses):
                inside = rows & (to_box(ball, tree, leaf, other, node, True) <= ball.limit)
                rows ^= inside
                while inside:
                    place = lowest_bit(inside)
                    inside &= inside - 1
                    lack[leaf * WIDE + place] -= masses[node]
                    short ^= (lack[leaf * WIDE + place] <= 0) << place
            near = node - (1 << other.depth)
            if rows and near < 0:
                top = descend(walk, top, tree, leaf, other, node, rows)
                continue
            while rows:
                place = lowest_bit(rows)
                rows &= rows - 1
                row = leaf * WIDE + place
                hits = _to_leaf(ball, tree, row, other, near, ball.limit) <= ball.limit
                lack[row] -= weight_of(hits & rows_of(other, near), weights, near * WIDE)
                short ^= (lack[row] <= 0) << place


@kernel
def link(
    first: int, last: int, ball: Ball, tree: Tree, other: Tree, walk: Walk, same: bool,
    units: Ints, other_units: Ints, parent: Ints, united: Ints,
) -> None:  # fmt: skip
    """`united[node]` is a member of the one set that holds all the node's rows, once known.

    Rows skip the nodes of their own set. Within one tree, a leaf looks only at itself and at
    earlier leaves, which are mostly united already.
    """
    for leaf in range(first, last):
        _find_roots(tree, leaf, units, parent, walk.roots)
        top = begin(walk, rows_of(tree, leaf))
        while top and not peek(walk.stop, 0):
            top -= 1
            node, rows = walk.stack[top, 0], walk.stack[top, 1]
            height = _height(other, node)
            near = (node << height) - (1 << other.depth)
            if same and near > leaf:
                continue
            if height and united[node] < 0:
                left, right = united[2 * node], united[2 * node + 1]
                if min(left, right) >= 0 and find(parent, left) == find(parent, right):
                    united[node] = left
            if united[node] >= 0:
                rows &= ~(load_wide(walk.roots, 0) == find(parent, united[node]))
            if rows:
                rows &= to_box(ball, tree, leaf, other, node, False) <= ball.limit
            if rows and height:
                top = descend(walk, top, tree, leaf, other, node, rows)
            elif rows:
                _find_roots(other, near, other_units, parent, walk.other_roots)
                _link_leaves(ball, tree, leaf, rows, other, near, walk, parent)
                if not _apart(other, near, walk, walk.other_roots[0]):
                    united[node] = walk.other_roots[0]


@inline
def _find_roots(tree: Tree, leaf: int, units: Ints, parent: Ints, roots: Ints) -> None:
    for place in range(min(WIDE, tree.size - leaf * WIDE)):
        roots[place] = find(parent, units[leaf * WIDE + place])


@inline
def _apart(other: Tree, near: int, walk: Walk, root: int) -> int:
    """The rows of the other leaf that are not known to be in this root's set."""
    together: int = load_wide(walk.other_roots, 0) == root
    return rows_of(other, near) & ~together


@inline
def _link_leaves(
    ball: Ball, tree: Tree, leaf: int, rows: int, other: Tree, near: int, walk: Walk, parent: Ints
) -> None:
    """Roots noted in `walk` may be out of date. That costs a needless union and nothing more."""
    while rows:
        place = lowest_bit(rows)
        rows &= rows - 1
        hits = _apart(other, near, walk, walk.roots[place])
        if hits:
            hits &= _to_leaf(ball, tree, leaf * WIDE + place, other, near, ball.limit) <= ball.limit
        while hits:
            mine, theirs = walk.roots[place], walk.other_roots[lowest_bit(hits)]
            root = unite(parent, mine, theirs)
            for roots in (walk.roots, walk.other_roots):
                for i in range(WIDE):
                    roots[i] = root if (roots[i] == mine) | (roots[i] == theirs) else roots[i]
            hits &= _apart(other, near, walk, root)


@kernel
def nearest(
    first: int, last: int, ball: Ball, tree: Tree, other: Tree, walk: Walk, found: Ints
) -> None:
    for leaf in range(first, last):
        for place in range(WIDE):
            walk.least[place] = ball.limit
        top = begin(walk, rows_of(tree, leaf))
        while top and not peek(walk.stop, 0):
            top -= 1
            node, rows = walk.stack[top, 0], walk.stack[top, 1]
            rows &= to_box(ball, tree, leaf, other, node, False) <= load_wide(walk.least, 0)
            if rows and _is_point(other, node):  # its first leaf stands for all the duplicates
                node <<= _height(other, node)
            near = node - (1 << other.depth)
            if rows and near < 0:
                top = descend(walk, top, tree, leaf, other, node, rows)
                continue
            while rows:
                place = lowest_bit(rows)
                rows &= rows - 1
                row, least = leaf * WIDE + place, walk.least[place]
                totals = _to_leaf(ball, tree, row, other, near, least)
                hits = (totals <= least) & rows_of(other, near)
                while hits:
                    hit = lowest_bit(hits)
                    hits &= hits - 1
                    total, rival, best = lane(totals, hit), near * WIDE + hit, found[row]
                    if best < 0 or total < least or (
                        total == least and _precedes(ball, other, rival, best)
                    ):  # fmt: skip
                        found[row], least = rival, total
                walk.least[place] = least
