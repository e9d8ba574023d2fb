"""The kernels that answer `access.Neighbours` questions over two grids with one frame.

Each takes the cells `first` to `last` of `grid` and looks at the rows of `other`.
"""

from collections.abc import Callable
from typing import NamedTuple

from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.disjoint_set import find, peek, unite
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import (
    NARROW,
    Lanes,
    count_bits,
    first_lanes,
    lane,
    load_narrow,
    lowest_bit,
    zeros_narrow,
)
from shoal.engine.metrics import Ball, fold, precedes

type Join = Callable[..., None]


class Grid(NamedTuple):
    coords: Floats  # one padded row per axis
    keys: Ints  # of the occupied cells, ascending, padded with the largest integer
    starts: Ints  # cell i holds rows starts[i] to starts[i + 1]


class Sweep(NamedTuple):
    """One thread's place in the other grid."""

    strips: Ints  # (lowest, highest) key offsets
    cursors: Ints  # per strip, a cell that is not past the strip's start
    runs: Ints  # room for a (start, end) pair per strip
    stop: Ints


@inline
def _advance(keys: Ints, cell: int, key: int) -> int:
    """The first cell from `cell` on whose key is at least `key`."""
    while True:
        passed: int = count_bits(load_narrow(keys, cell) < key)
        cell += passed
        if passed < NARROW:
            return cell


@inline
def _strip(other: Grid, sweep: Sweep, strip: int, key: int) -> tuple[int, int]:
    """The range of cells in one strip around `key`."""
    start = _advance(other.keys, sweep.cursors[strip], key + sweep.strips[strip, 0])
    sweep.cursors[strip] = start
    return start, _advance(other.keys, start, key + sweep.strips[strip, 1] + 1)


@inline
def _find_runs(other: Grid, sweep: Sweep, key: int) -> int:
    """Fill `sweep.runs` with the ranges of rows within reach of `key`. Returns their count."""
    count = 0
    for strip in range(len(sweep.strips)):
        start, end = _strip(other, sweep, strip, key)
        sweep.runs[count, 0], sweep.runs[count, 1] = other.starts[start], other.starts[end]
        count += end > start
    return count


@inline
def _totals(ball: Ball, grid: Grid, row: int, other: Grid, start: int) -> Lanes:
    """From one row to the rows of `other` from `start` on."""
    totals = zeros_narrow()
    for axis in range(len(grid.coords)):
        theirs = load_narrow(other.coords, axis * other.coords.shape[1] + start)
        totals = fold(ball.metric, totals, theirs - grid.coords[axis, row])
    return totals


@inline
def _hits(ball: Ball, grid: Grid, row: int, other: Grid, start: int, end: int) -> int:
    hits: int = _totals(ball, grid, row, other, start) <= ball.limit
    return hits & first_lanes(end - start)


@inline
def weight_of(hits: int, weights: Ints, start: int) -> int:
    """The summed weights of the chosen lanes, which begin at row `start`."""
    total: int = count_bits(hits)
    if len(weights):
        total = 0
        while hits:
            total += weights[start + lowest_bit(hits)]
            hits &= hits - 1
    return total


@kernel
def count(
    first: int, last: int, ball: Ball, grid: Grid, other: Grid, sweep: Sweep, weights: Ints,
    lack: Ints,
) -> None:  # fmt: skip
    twin = sweep.cursors[0]
    for cell in range(first, last):
        key, most = grid.keys[cell], 0
        rows = range(grid.starts[cell], grid.starts[cell + 1])
        for row in rows:
            most = max(most, lack[row])
        twin = _advance(other.keys, twin, key)
        if most == 0 or (other.keys[twin] == key and _weighs(other, twin, weights, most)):
            for row in rows:
                lack[row] = 0
            continue
        runs = _find_runs(other, sweep, key)
        for row in rows:
            if peek(sweep.stop, 0):
                return
            missing, run = lack[row], 0
            while run < runs and missing > 0:
                start, end = sweep.runs[run, 0], sweep.runs[run, 1]
                while start < end and missing > 0:
                    missing -= weight_of(_hits(ball, grid, row, other, start, end), weights, start)
                    start += NARROW
                run += 1
            lack[row] = missing


@inline
def _weighs(grid: Grid, cell: int, weights: Ints, least: int) -> bool:
    """Whether a cell's rows weigh at least `least`."""
    if not len(weights):
        return bool(grid.starts[cell + 1] - grid.starts[cell] >= least)
    for row in range(grid.starts[cell], grid.starts[cell + 1]):
        least -= weights[row]
        if least <= 0:
            return True
    return False


@kernel
def link(
    first: int, last: int, ball: Ball, grid: Grid, other: Grid, sweep: Sweep, units: Ints,
    other_units: Ints, parent: Ints, hard: Mask, other_hard: Mask,
) -> None:  # fmt: skip
    """Unite cells at their first close pair.

    Two crowded cells that just fail to touch would take quadratic time. After a linear number
    of tries, both are marked `hard` and left to a box tree.
    """
    for cell in range(first, last):
        if peek(sweep.stop, 0):
            return
        start, end = grid.starts[cell], grid.starts[cell + 1]
        root = find(parent, units[start])
        for strip in range(len(sweep.strips)):
            near_start, near_end = _strip(other, sweep, strip, grid.keys[cell])
            for near in range(near_start, near_end):
                low, high = other.starts[near], other.starts[near + 1]
                if find(parent, other_units[low]) == root:
                    continue
                tried = min(end - start, 256 + 256 * (end - start) // (high - low))
                if _touch(ball, grid, start, start + tried, other, low, high):
                    root = unite(parent, root, other_units[low])
                elif start + tried < end:
                    hard[cell] = other_hard[near] = True


@inline
def _touch(ball: Ball, grid: Grid, start: int, end: int, other: Grid, low: int, high: int) -> bool:
    for row in range(start, end):
        for at in range(low, high, NARROW):
            if _hits(ball, grid, row, other, at, high):
                return True
    return False


@kernel
def nearest(
    first: int, last: int, ball: Ball, grid: Grid, other: Grid, sweep: Sweep, found: Ints
) -> None:
    for cell in range(first, last):
        runs = _find_runs(other, sweep, grid.keys[cell])
        for row in range(grid.starts[cell], grid.starts[cell + 1]):
            if peek(sweep.stop, 0):
                return
            best, least = -1, ball.limit
            for run in range(runs):
                end = sweep.runs[run, 1]
                for start in range(sweep.runs[run, 0], end, NARROW):
                    totals = _totals(ball, grid, row, other, start)
                    hits = (totals <= least) & first_lanes(end - start)
                    while hits:
                        hit = lowest_bit(hits)
                        hits &= hits - 1
                        total, rival = lane(totals, hit), start + hit
                        if best < 0 or total < least or (
                            total == least
                            and precedes(ball, other.coords[:, rival], other.coords[:, best])
                        ):  # fmt: skip
                            best, least = rival, total
            found[row] = best
