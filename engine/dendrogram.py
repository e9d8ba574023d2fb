"""Binary hierarchies of any size: making one from sorted edges, and passing values down it.

Leaves are nodes 0 to n - 1, and merge i is node n + i. A group's merges are consecutive, by rising
height. What does not fit in memory is taken a batch of merges at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.disjoint_set import SpilledSets
from shoal.engine.errors import InputError
from shoal.engine.jit import inline, kernel
from shoal.engine.labels import NOISE, SKIPPED, TREE_NODE
from shoal.engine.lanes import prefetch
from shoal.engine.spill import Vector, rebatched
from shoal.engine.workspace import Workspace

WEIGHT, LEAF_HEIGHT, IS_THERE = range(3)  # the columns of a leaf
BIG, SMALL, HEIGHT, SIZE, LESSER = range(5)  # of a merge: its children, and the small one's size
LEAF, MERGE = ("f8", (3,)), ("f8", (5,))

_UNSEEN, _OPEN, _FIRST_PART = 0, 1, 3  # what a flat cut passes down; noise is between
_AHEAD = 16


@dataclass
class Dendrogram:
    workspace: Workspace
    leaves: Vector
    merges: Vector

    @classmethod
    def of(cls, workspace: Workspace, leaves: Vector, edges: Iterable[Floats]) -> Dendrogram:
        """Kruskal's merges, from (height, leaf, leaf) rows in order."""
        merges, count = Vector(workspace, max(len(leaves) - 1, 0), MERGE), 0
        with workspace.lending():  # if they fit, no batch needs that room
            tops = Vector(workspace, len(leaves), ("f8", (2,)))  # at a set's root: its node, size
        for start, block in leaves.windows():
            first = tops.read(start, len(block))
            first[:, 0], first[:, 1] = np.arange(start, start + len(block)), block[:, WEIGHT]
            tops.write(start, first)
        sets = SpilledSets(Vector(workspace, len(leaves) * (tops.resident is None)))
        for batch in edges if tops.resident is not None else rebatched(edges, workspace.batch_rows):
            ends, own = batch[:, 1:].astype(np.int64), tops.resident
            if own is None:
                members, ends = np.unique(sets.find(ends.ravel()), return_inverse=True)
                own = tops.take(members)
            found = merges.read(count, len(batch))
            made = _merge(ends.reshape(-1, 2), batch[:, 0].copy(), own, len(leaves) + count, found)
            merges.write(count, found[:made])
            count += made
            if tops.resident is None:
                roots = np.arange(len(own))
                _roots(own, roots)
                _, firsts, sets_of = np.unique(roots, return_index=True, return_inverse=True)
                sets.attach(members, members[firsts[sets_of]])
                tops.put(members[firsts], own[roots[firsts]])
        merges.shorten(count)
        return cls(workspace, leaves, merges)

    def passed_down(self, step: Callable[..., int], width: int, *args: Any) -> Vector:
        """A row of values for each node, zeros at a root.

        `step(merges, first, values, low, beyond, *args)` takes merges from the last, the first of
        which is node `first`, and gives their children values through `hand`.
        """
        workspace, count = self.workspace, len(self.leaves)
        values = Vector(workspace, count + len(self.merges), ("f8", (width,)))
        size = workspace.batch_rows
        for start in reversed(range(0, len(self.merges), size)):
            merges, low = self.merges.read(start, size), (count + start) * (values.resident is None)
            own = values.read(low, count + start + len(merges) - low)
            beyond = np.empty((2 * len(merges) * (low > 0), 1 + width))
            handed = step(merges, count + start, own, low, beyond, *args)
            values.write(low, own)
            values.put(beyond[:handed, 0].astype(np.int64), beyond[:handed, 1:])
        return values

    def cut(self, k: int | None, height: float | None, least: float = 0) -> tuple[Vector, int]:
        """Each node's part, and the count of parts: k in each group, or those that `height` leaves.

        A part weighs at least `least`, and the rest are NOISE. A node above the cut is SKIPPED.
        Merges at height 0 are never undone.
        """
        count, level = len(self.leaves), -np.inf if height is None else float(height)
        reached = np.zeros(count - len(self.merges) if k and least else 0, np.int64)
        for _ in range(1 + (len(reached) > 0)):  # the first pass finds how many each group can give
            counts = np.array([0, 0, -1, 0])
            values = self.passed_down(_cut, 1, k or 0, level, float(least), counts, reached)
        parts, made = Vector(self.workspace, len(values)), int(counts[0])
        for start, block in values.windows():
            found = block[:, 0].astype(np.int64) - _FIRST_PART
            is_open = found < NOISE
            found[is_open] = SKIPPED
            if start < count:
                leaves = self.leaves.read(start, len(found))
                alone = np.flatnonzero(is_open[: len(leaves)])
                alone = alone[leaves[alone, IS_THERE] > 0]
                found[alone] = NOISE
                alone = alone[leaves[alone, WEIGHT] >= least]
                found[alone], made = made + np.arange(len(alone)), made + len(alone)
            parts.write(start, found)
        return parts, made

    def nodes(self, parts: Vector, first: int = 0) -> Iterator[Array]:
        """Records of TREE_NODE, numbered from `first`."""
        count, size = len(self.leaves), self.workspace.block_bytes // TREE_NODE.itemsize
        parents = self.passed_down(_parents, 1)
        for vector, offset, columns in (
            (self.leaves, 0, (LEAF_HEIGHT, WEIGHT)),
            (self.merges, count, (HEIGHT, SIZE)),
        ):
            for start in range(0, len(vector), size):
                block = vector.read(start, size)
                above = parents.read(offset + start, len(block))[:, 0].astype(np.int64)
                tree = np.empty(len(block), TREE_NODE)
                tree["node"] = first + offset + start + np.arange(len(block))
                tree["parent"] = np.where(above > 0, first + above, -1)
                tree["height"], tree["size"] = block[:, columns].T
                tree["part"] = parts.read(offset + start, len(block))
                yield tree if vector is self.merges else tree[block[:, IS_THERE] > 0]


def leaves_of(weights: Floats, heights: Floats | float = 0) -> Floats:
    return np.column_stack(np.broadcast_arrays(weights, heights, 1.0))


def linkage_matrix(tree: Iterable[Array]) -> Floats:
    """SciPy's form of the records of one binary tree, with its leaves in order."""
    nodes = np.concatenate(
        [np.empty(0, TREE_NODE), *(b[list(TREE_NODE.names or ())] for b in tree)]
    )
    above = np.searchsorted(nodes["node"], nodes["parent"][nodes["parent"] >= 0])
    children = np.bincount(above, minlength=len(nodes))
    if len(above) != len(nodes) - 1 or not np.isin(children, (0, 2)).all():
        raise InputError(
            "a linkage matrix needs one binary tree, which OPTICS, groups, and fewer rows than "
            "min_samples do not give"
        )
    order = np.argsort(np.where(children > 0, nodes["height"], -1), kind="stable")
    numbers, matrix = order.argsort(), np.empty((len(nodes) // 2, 4))
    pairs = numbers[nodes["parent"] >= 0][numbers[above].argsort(kind="stable")]
    matrix[:, :2] = np.sort(pairs.reshape(-1, 2))
    matrix[:, 2] = nodes["height"][order[len(matrix) + 1 :]]
    _count_leaves(matrix)
    return matrix


@kernel
def _count_leaves(matrix: Floats) -> None:
    for merge in matrix:
        merge[3] = 0
        for child in merge[:2]:
            merge[3] += 1 if child <= len(matrix) else matrix[int(child) - len(matrix) - 1, 3]


@inline
def _root(tops: Floats, member: int) -> int:
    """A member that is no root has the opposite of its parent's number, less 1, for its node."""
    while tops[member, 0] < 0:
        above = int(-1 - tops[member, 0])
        if tops[above, 0] < 0:
            tops[member, 0] = tops[above, 0]
        member = above
    return member


@kernel
def _roots(tops: Floats, roots: Ints) -> None:
    for member in range(len(roots)):
        roots[member] = _root(tops, member)


@kernel
def _merge(ends: Ints, heights: Floats, tops: Floats, first: int, merges: Floats) -> int:
    count = 0
    for edge in range(len(ends)):
        for end in ends[min(edge + 2 * _AHEAD, len(ends) - 1)]:
            prefetch(tops, 2 * end)
        for end in ends[min(edge + _AHEAD, len(ends) - 1)]:
            prefetch(tops, 2 * max(int(-1 - tops[end, 0]), 0))
        big, small = _root(tops, ends[edge, 0]), _root(tops, ends[edge, 1])
        if big == small:
            continue
        if tops[big, 1] < tops[small, 1]:
            big, small = small, big
        merge = merges[count]
        merge[BIG], merge[SMALL], merge[HEIGHT] = tops[big, 0], tops[small, 0], heights[edge]
        merge[SIZE], merge[LESSER] = tops[big, 1] + tops[small, 1], tops[small, 1]
        tops[big, 0], tops[big, 1], tops[small, 0] = first + count, merge[SIZE], -1 - big
        count += 1
    return count


@inline
def hand(
    values: Floats, low: int, beyond: Floats, count: int, child: float, given: tuple[float, ...]
) -> int:
    """Give a child its values, in `beyond` if it is below `low`. Returns the count there."""
    if child < low:
        beyond[count, 0] = child
    for column, value in enumerate(given):
        if child < low:
            beyond[count, 1 + column] = value
        else:
            values[int(child) - low, column] = value
    return count + (child < low)


@kernel
def _parents(merges: Floats, first: int, values: Floats, low: int, beyond: Floats) -> int:
    count = 0
    for at, merge in enumerate(merges):
        for child in merge[:2]:
            count = hand(values, low, beyond, count, child, (float(first + at),))
    return count


@kernel
def _cut(
    merges: Floats, first: int, values: Floats, low: int, beyond: Floats, k: int, height: float,
    least: float, counts: Ints, reached: Ints,
) -> int:  # fmt: skip
    """`counts` has the parts so far; and of the group at hand, the branches, the number and k."""
    count = 0
    for at in range(len(merges) - 1, -1, -1):
        merge, value = merges[at], values[first + at - low, 0]
        if value == _UNSEEN:
            counts[1], counts[2], value = 1, counts[2] + 1, _OPEN
            counts[3] = reached[counts[2]] if len(reached) and reached[counts[2]] else k
        if value == _OPEN:
            splits = merge[HEIGHT] > height
            if k:
                splits = counts[1] < counts[3] and merge[SIZE] - merge[LESSER] >= least
                splits &= merge[HEIGHT] > 0
                counts[1] += splits and merge[LESSER] >= least
            if len(reached):
                reached[counts[2]] = counts[1]
            if merge[SIZE] < least:
                value = _FIRST_PART + NOISE
            elif not splits:
                value, counts[0] = _FIRST_PART + counts[0], counts[0] + 1
            values[first + at - low, 0] = value
        for child in merge[:2]:
            count = hand(values, low, beyond, count, child, (value,))
    return count
