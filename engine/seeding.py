"""Rows to start from: at random, or by greedy k-means++ (Arthur and Vassilvitskii 2007)."""

import math

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.disjoint_set import peek
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import WIDE, fused, if_less, load_wide, store, sum_of, zeros_wide
from shoal.engine.lottery import uniform
from shoal.engine.nearest import Measure, padded, tiled, to_point
from shoal.engine.slabs import Slab
from shoal.engine.workspace import Workspace


def seeds(
    workspace: Workspace, slab: Slab, metric: Measure, count: int, attempts: int, seed: int, *,
    greedy: bool = True,
) -> Ints:  # fmt: skip
    """[attempt, count] rows, at distinct points until there are no more; then the first repeats."""
    tiles, weights = tiled(slab.points), padded(slab.every_weight)
    chosen = np.empty((attempts, count), np.int64)
    trials = 2 + int(math.log(count)) if greedy else 0

    def run(first: int, last: int) -> None:
        _seed(
            metric, slab.points, tiles, weights, trials, (seed << 20) + first, chosen[first:last],
            np.empty(len(weights)), np.empty(len(tiles)), workspace.stop,
        )  # fmt: skip

    workspace.split(run, attempts, 1 + (1 << 16) // (len(slab) * count))
    return chosen


@kernel
def _seed(
    metric: Measure, points: Floats, tiles: Floats, weights: Floats, trials: int, seed: int,
    chosen: Ints, least: Floats, masses: Floats, stop: Ints,
) -> None:  # fmt: skip
    """A row's chance is its weight times `least`: its total to the nearest seed, or 0 or 1."""
    for attempt, rows in enumerate(chosen):
        for tile in range(len(tiles)):
            store(least, tile * WIDE, zeros_wide() + 1.0)
            masses[tile] = sum_of(load_wide(weights, tile * WIDE))
        for number in range(len(rows)):
            mass, lowest = 0.0, math.inf
            for each in masses:
                mass += each
            rows[number] = rows[0] if number else 0
            tries = trials if number and trials else 1
            for trial in range(tries if mass > 0 and not peek(stop, 0) else 0):
                place = mass * uniform(seed + attempt, number * tries + trial)
                row, left = _row_at(place, masses, weights, least), zeros_wide()
                for tile in range(len(tiles) if tries > 1 else 0):
                    totals = to_point(metric, tiles[tile], points[row])
                    totals = min(totals, load_wide(least, tile * WIDE))
                    left = fused(totals, load_wide(weights, tile * WIDE), left)
                if sum_of(left) < lowest or not trial:
                    rows[number], lowest = row, sum_of(left)
            for tile in range(len(tiles) if mass > 0 else 0):
                totals = to_point(metric, tiles[tile], points[rows[number]])
                if not trials:
                    totals = if_less(0.0, totals, 1.0, 0.0)
                if number:
                    totals = min(totals, load_wide(least, tile * WIDE))
                store(least, tile * WIDE, totals)
                masses[tile] = sum_of(totals * load_wide(weights, tile * WIDE))


@inline
def _row_at(place: float, masses: Floats, weights: Floats, least: Floats) -> int:
    """The row at a place along the chances. Rounding never leads to one that has none."""
    tile = found = 0
    for each in range(len(masses)):
        if masses[each] > 0:
            tile = each
            if place < masses[each]:
                break
            place -= masses[each]
    for row in range(tile * WIDE, (tile + 1) * WIDE):
        if weights[row] * least[row] > 0:
            found = row
            place -= weights[row] * least[row]
            if place < 0:
                break
    return found
