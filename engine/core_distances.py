"""How far each row must reach for its neighbours, itself included, to weigh `min_samples`.

A leaf's 32 rows keep their nearest totals sorted, a lane each. Time is about rows x min_samples
squared over 32. Weights are DBSCAN's own, in fixed point, so the two agree on every core row.
"""

import logging
import math
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Floats, Ints
from shoal.engine.density import fixed_weights, unit_weight
from shoal.engine.disjoint_set import peek
from shoal.engine.errors import InputError
from shoal.engine.forest import Forest, Tile, highest, to_row
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import (
    WIDE,
    Lanes,
    aligned,
    if_less,
    load_wide,
    lowest_bit,
    store,
    zeros_wide,
)
from shoal.engine.metrics import Ball
from shoal.engine.spill import Vector
from shoal.engine.tree_joins import Tree, Walk, begin, descend, rows_of, start_walk, to_box

MOST_NEIGHBOURS = 16_384

_SLOW = 5e11  # rows x neighbours squared
_CACHED_BYTES = 1 << 20


class _Lists(NamedTuple):
    """For some leaves."""

    totals: Floats  # [leaf, rank, lane], ascending
    masses: Floats  # the weights that go with them, if there are any
    depths: Ints  # how many ranks count
    is_full: Ints  # the lanes that have their weight


@singledispatch
def core_totals(forest: Forest, min_samples: int) -> Vector:
    """By position; infinite beyond the forest's ball."""

    def of(number: int) -> None:
        tile = forest[number]
        totals = _Search(forest, tile.tree, min_samples, tile).totals()
        edge = np.flatnonzero((forest.borders(tile.tree, number) < totals)[: len(tile)])
        if len(edge):
            totals[edge] = totals_of(forest, tile.points(edge), min_samples)
            totals[len(tile) :] = totals[len(tile) - 1]
        cores.write(number * forest.stride, totals)

    if forest.rows * (min_samples * forest.rows / max(forest.weight, min_samples)) ** 2 > _SLOW:
        logging.getLogger("shoal").warning(
            "Core distances for a min_samples of %d are slow; a smaller --min-samples is quicker.",
            min_samples,
        )
    cores = forest.vector()
    for _ in forest.map(of, "Core distances"):
        pass
    return cores


@singledispatch
def totals_of(forest: Forest, points: Floats, min_samples: int) -> Floats:
    """The same for any points, among the forest's rows."""
    asking = Tile.of(forest.workspace, forest.ball, Rows(points, np.arange(len(points)), None))
    found, only = np.empty(len(points)), forest[0] if len(forest) == 1 else None
    found[asking.numbers.astype(int)] = _Search(forest, asking.tree, min_samples, only).totals()
    return found


class _Search:
    """Of a tree's rows, among one tile's or among all the forest's."""

    def __init__(self, forest: Forest, tree: Tree, min_samples: int, only: Tile | None) -> None:
        self._forest, self._tree, self._min_samples, self._only = forest, tree, min_samples, only
        self._beyond = math.nextafter(forest.ball.limit, math.inf)
        self._totals = np.full(len(tree.blocks) * WIDE, math.inf)
        self._typical = self._weights(only or forest[0])
        self._need = min_samples * (unit_weight(min_samples) if len(self._typical) else 1.0)

    def totals(self) -> Floats:
        workspace, leaves, ranks = self._forest.workspace, len(self._tree.blocks), self._min_samples
        if self._min_samples > self._forest.weight * (1 + 1e-9):
            return self._totals
        if len(self._typical):
            ranks = int(min(2 * self._need / max(self._typical.mean(), 1) + 8, MOST_NEIGHBOURS))
        grain = 64 if self._only else max(64, -(-leaves // workspace.tasks))
        workspace.split(self._run, leaves, grain, ranks)
        self._totals[self._totals > self._forest.ball.limit] = math.inf
        return self._totals

    def _run(self, first: int, last: int, ranks: int) -> None:
        """Rows whose lists fill up before they have their weight start again with longer ones."""
        if ranks > MOST_NEIGHBOURS:
            raise InputError(
                f"a weight of {self._min_samples:,} takes more than {MOST_NEIGHBOURS:,} "
                "neighbours; give a smaller --min-samples"
            )
        workspace, is_weighted = self._forest.workspace, len(self._typical) > 0
        room = _CACHED_BYTES if self._only else workspace.work_bytes // (4 * workspace.tasks)
        step = min(last - first, max(1, room // (ranks * WIDE * 16)))
        arrays = aligned(step, ranks, WIDE), aligned(step * is_weighted, ranks, WIDE)
        for start in range(first, last, step):
            end = min(start + step, last)
            lists = _Lists(
                *arrays, np.zeros(end - start, np.int64), np.zeros(end - start, np.int64)
            )
            found = self._filled(start, end, lists)
            is_short = lists.is_full[:, None] >> np.arange(WIDE) & 1 == 0
            if is_weighted and (is_short.ravel() & (found < self._beyond)).any():
                self._run(start, end, min(8 * ranks, max(MOST_NEIGHBOURS, ranks + 1)))

    def _filled(self, first: int, last: int, lists: _Lists) -> Floats:
        forest, tree, some = self._forest, self._tree, slice(first * WIDE, last * WIDE)
        limits = self._totals if self._only else np.full(len(self._totals), -1.0)
        limits[some], walk = self._beyond, start_walk(forest.workspace.stop)
        reached = map(forest.__getitem__, forest.within(tree, lambda _: limits))
        for other in [self._only] if self._only else reached:
            weights = self._typical if self._only else self._weights(other)
            _gather(first, forest.ball, tree, other.tree, walk, weights, self._need, lists, limits)
        self._totals[some] = limits[some]
        return limits[some]

    def _weights(self, tile: Tile) -> Floats:
        return fixed_weights(tile.weights, self._min_samples).astype(float)


@kernel
def _gather(
    first: int, ball: Ball, tree: Tree, other: Tree, walk: Walk, weights: Floats, need: float,
    lists: _Lists, limits: Floats,
) -> None:  # fmt: skip
    """Add another tree's rows to the lists of the leaves from `first`, and lower their limits."""
    for at in range(len(lists.depths)):
        leaf, totals, depth = first + at, lists.totals[at], lists.depths[at]
        masses = lists.masses[at] if len(weights) else totals[:0]
        limit, top = load_wide(limits, leaf * WIDE), begin(walk, rows_of(tree, leaf))
        while top and not peek(walk.stop, 0):
            top -= 1
            node, rows = walk.stack[top, 0], walk.stack[top, 1]
            rows &= to_box(ball, tree, leaf, other, node, False) < limit
            near = node - (1 << other.depth)
            if rows and near < 0:
                top = descend(walk, top, tree, leaf, other, node, rows)
            if not rows or near < 0:
                continue
            gaps = to_box(ball, other, near, tree, (1 << tree.depth) + leaf, False)
            hits = (gaps < highest(limit)) & rows_of(other, near)
            while hits:
                place = lowest_bit(hits)
                hits &= hits - 1
                found = to_row(ball, tree, leaf, other, near, place)
                weight = weights[near * WIDE + place] if len(weights) else 1.0
                if not (found < limit) or weight == 0:
                    continue
                if depth < len(totals):
                    store(totals, depth * WIDE, limit)
                    if len(masses):
                        store(masses, depth * WIDE, zeros_wide())
                    depth += 1
                _insert(totals, masses, depth, found, weight)
                if depth == len(totals):
                    limit = min(limit, load_wide(totals, (depth - 1) * WIDE))
            if len(masses):
                limit, depth, lists.is_full[at] = _weigh(totals, masses, depth, need, limit)
        store(limits, leaf * WIDE, limit)
        lists.depths[at] = depth


@inline
def _insert(totals: Floats, masses: Floats, depth: int, found: Lanes, weight: float) -> None:
    """From the far end, for as long as some lane's new total belongs nearer."""
    at = (depth - 1) * WIDE
    here = load_wide(totals, at)
    while at:
        before = load_wide(totals, at - WIDE)
        if len(masses):
            kept = if_less(found, here, weight, load_wide(masses, at))
            store(masses, at, if_less(found, before, load_wide(masses, at - WIDE), kept))
        store(totals, at, min(here, max(before, found)))
        if at > 16 * WIDE and not found < before:
            return
        here, at = before, at - WIDE
    if len(masses):
        store(masses, 0, if_less(found, here, weight, load_wide(masses, 0)))
    store(totals, 0, min(here, found))


@inline
def _weigh(
    totals: Floats, masses: Floats, depth: int, need: float, limit: Lanes
) -> tuple[Lanes, int, int]:
    """The lowered limits, the ranks that still count, and the lanes that have their weight."""
    weight, short = zeros_wide(), (1 << WIDE) - 1
    for rank in range(depth):
        weight = weight + load_wide(masses, rank * WIDE)
        limit = min(limit, if_less(weight, need, math.inf, load_wide(totals, rank * WIDE)))
        short = weight < need
        if not short:
            return limit, rank + 1, (1 << WIDE) - 1
    return limit, depth, ~short & (1 << WIDE) - 1
