"""The pairs in which one row lies strictly within the other's own radius."""

import math
from functools import singledispatch

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.disjoint_set import peek
from shoal.engine.forest import Forest, by_node, to_row
from shoal.engine.jit import kernel
from shoal.engine.lanes import WIDE, least_of, load_wide, lowest_bit, store
from shoal.engine.metrics import Ball
from shoal.engine.spill import Spool, Vector
from shoal.engine.tree_joins import Tree, Walk, begin, descend, rows_of, start_walk, to_box

_BLOCK_EDGES = 1 << 15
_LEAF_GRAIN = 256


def near_edges(forest: Forest, cores: Vector, edges: Spool[Floats]) -> None:
    """Add the steps that are lighter than the core distance where they end.

    Each is (position, position, total), and weighs at least the core distance where it starts.
    """
    beyond = math.nextafter(forest.ball.limit, math.inf)
    widest = [forest.share(cores, number).max() for number in range(len(forest))]

    def add(number: int) -> None:
        tile, own = forest[number], forest.share(cores, number)
        for each in forest.reaching(tile.tree, widest):
            other = tile if each == number else forest[each]
            radii = np.minimum(forest.share(cores, each), beyond)
            offsets = number * forest.stride, each * forest.stride
            pairs_within(forest, tile.tree, own, other.tree, radii, edges, offsets)

    for _ in forest.map(add, "Neighbours"):
        pass


@singledispatch
def pairs_within(
    forest: Forest, tree: Tree, floors: Floats, other: Tree, radii: Floats, found: Spool[Floats],
    offsets: tuple[int, int] = (0, 0),
) -> None:  # fmt: skip
    """Add (row, other row, total) in any order. The total is raised to the first row's floor."""
    widest, workspace = by_node(other, radii, -1), forest.workspace

    def run(first: int, last: int) -> None:
        walk, state = start_walk(workspace.stop), np.array([first, last, 0])
        room = np.empty((_BLOCK_EDGES, 3))
        while state[0] < state[1]:
            count = _pairs(forest.ball, tree, floors, other, radii, widest, walk, state, room)
            found.extend([room[:count] + np.array([*offsets, 0])])

    workspace.split(run, len(tree.blocks), _LEAF_GRAIN)


@kernel
def _pairs(
    ball: Ball, tree: Tree, floors: Floats, other: Tree, radii: Floats, widest: Floats, walk: Walk,
    state: Ints, pairs: Floats,
) -> int:  # fmt: skip
    """`state` has the leaf at hand, the end, and the height of the stack, to go on from."""
    count, top = 0, state[2]
    while state[0] < state[1] and count + WIDE * WIDE <= len(pairs):
        leaf = state[0]
        top = (top or begin(walk, rows_of(tree, leaf))) - 1
        node, rows, own = walk.stack[top, 0], walk.stack[top, 1], load_wide(floors, leaf * WIDE)
        rows &= max(to_box(ball, tree, leaf, other, node, False), own) < widest[node]
        near, hits = node - (1 << other.depth), 0
        if rows and near < 0:
            top = descend(walk, top, tree, leaf, other, node, rows)
        elif rows:
            gaps = max(
                to_box(ball, other, near, tree, (1 << tree.depth) + leaf, False), least_of(own)
            )
            hits = (gaps < load_wide(radii, near * WIDE)) & rows_of(other, near)
        while hits:
            place = lowest_bit(hits)
            hits &= hits - 1
            totals = max(to_row(ball, tree, leaf, other, near, place), own)
            within = (totals < radii[near * WIDE + place]) & rows
            store(walk.least, 0, totals)
            while within:
                lane, pair = lowest_bit(within), pairs[count]
                pair[0], pair[1], pair[2] = (
                    leaf * WIDE + lane,
                    near * WIDE + place,
                    walk.least[lane],
                )
                count, within = count + 1, within & (within - 1)
        state[0] = state[1] if peek(walk.stop, 0) else leaf + (top == 0)
    state[2] = top
    return count
