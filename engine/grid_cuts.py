"""Dividing a grid file's regions (Nievergelt, Hinterberger and Sevcik 1984).

A region with too many rows is halved across its longest side. Halves of halves fall on the same
few lines, which keeps the scales short. A cut that would need a new line, when the directory has
no room for the cells it adds, is not made: the caller gives that region a directory of its own.
"""

from typing import NamedTuple

import numpy as np

from shoal.engine.access import Box
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.jit import inline, kernel

_MOST_CELLS = 1 << 15


class Allowance(NamedTuple):
    rows: int  # in a region
    regions: int
    cells: int  # for a start
    more_cells: int  # for each further region that is worth a page
    by_medians: bool  # halve the rows and not the side, where that has kept failing
    grouped: bool  # the first axis is the group, and no region may mix groups
    sampled: bool  # the rows are a sample, so others may differ where these are equal


class Cuts(NamedTuple):
    """Region i spans lows[i] <= x < highs[i], and holds rows order[starts[i] : ends[i]]."""

    lows: Floats
    highs: Floats
    starts: Ints
    ends: Ints
    is_crowded: Mask  # it should be cut further, and could be
    order: Ints


def cut(
    points: Floats, region: Box, domain: Box, scales: list[Floats], allowance: Allowance
) -> Cuts:
    """Cut one region. Sides are measured inside `domain`, which is finite and holds the points."""
    room, axes = allowance.regions, points.shape[1]
    lows, highs = np.tile(region.low, (room, 1)), np.tile(region.high, (room, 1))
    starts, ends = np.zeros(room, np.int64), np.full(room, len(points))
    cuts = Cuts(lows, highs, starts, ends, np.ones(room, bool), np.arange(len(points)))
    counts = np.array([len(scale) for scale in scales])
    lines = np.empty((axes, counts.max() + room))
    for axis, scale in enumerate(scales):
        lines[axis, : len(scale)] = scale
    made = _cut(
        np.array(points, order="C"), domain, allowance, lines, counts, np.zeros(room, bool), cuts
    )
    return Cuts(*(column[:made] for column in cuts[:-1]), cuts.order)  # type: ignore[arg-type, call-arg]


@kernel
def _cut(
    points: Floats, domain: Box, allowance: Allowance, lines: Floats, counts: Ints, is_stuck: Mask,
    cuts: Cuts,
) -> int:  # fmt: skip
    """Level by level, so that the allowance runs out on the smallest regions. Moves `points`."""
    made, before, cells = 1, 0, allowance.cells
    while before < made:
        before = made
        for region in range(before):
            if is_stuck[region]:
                continue
            start, end = cuts.starts[region], cuts.ends[region]
            axis = _longest_side(points[start:end], domain, allowance, cuts, region)
            cuts.is_crowded[region], is_stuck[region] = axis >= 0, True
            if axis < 0 or made == allowance.regions:
                continue
            low = max(cuts.lows[region, axis], domain.low[axis])
            high = min(cuts.highs[region, axis], domain.high[axis])
            line = low / 2 + high / 2 if low / 2 + high / 2 > low else high
            if allowance.by_medians:
                line = _median(points[start:end], axis, line)
            if line >= cuts.highs[region, axis] or not _draw(
                lines, counts, axis, line, min(cells, _MOST_CELLS)
            ):
                continue
            middle = _separate(points, cuts.order, start, end, axis, line)
            for other in range(points.shape[1]):
                cuts.lows[made, other] = cuts.lows[region, other]
                cuts.highs[made, other] = cuts.highs[region, other]
            cuts.highs[region, axis] = cuts.lows[made, axis] = line
            cuts.ends[region], cuts.starts[made], cuts.ends[made] = middle, middle, end
            cells += allowance.more_cells * (8 * min(middle - start, end - middle) > allowance.rows)
            is_stuck[region] = False
            made += 1
    return made


@inline
def _longest_side(
    points: Floats, domain: Box, allowance: Allowance, cuts: Cuts, region: int
) -> int:
    """The longest of the axes on which the rows differ; -1 if no cut is needed or possible."""
    is_full = len(points) > allowance.rows
    best, longest = -1, 0.0
    for axis in range(points.shape[1] if is_full else int(allowance.grouped)):
        high = min(cuts.highs[region, axis], domain.high[axis])
        side = high - max(cuts.lows[region, axis], domain.low[axis])
        if side > longest and (_differ(points, axis) or (allowance.sampled and _same(points))):
            best, longest = axis, side
    return best


@inline
def _median(points: Floats, axis: int, otherwise: float) -> float:
    """Of a few rows, if it is above the least of them."""
    step, best, nearest = max(1, len(points) // 15), otherwise, len(points)
    for row in range(0, len(points), step):
        below = 0
        for other in range(0, len(points), step):
            below += step * (points[other, axis] < points[row, axis])
        if below and abs(2 * below - len(points)) < nearest:
            best, nearest = points[row, axis], abs(2 * below - len(points))
    return best


@inline
def _differ(points: Floats, axis: int) -> bool:
    for row in range(1, len(points)):  # noqa: SIM110 - kernels have no generators
        if points[row, axis] != points[0, axis]:
            return True
    return False


@inline
def _same(points: Floats) -> bool:
    differing = 0
    for axis in range(points.shape[1]):
        differing += _differ(points, axis)
    return differing == 0


@inline
def _draw(lines: Floats, counts: Ints, axis: int, line: float, most_cells: int) -> bool:
    """Make sure that a scale has a line, unless that would make too many cells."""
    for i in range(counts[axis]):
        if lines[axis, i] == line:
            return True
    cells = 1
    for other in range(len(counts)):
        cells *= counts[other] + 1 + (other == axis)
    if cells <= most_cells:
        lines[axis, counts[axis]] = line
        counts[axis] += 1
    return bool(cells <= most_cells)


@inline
def _separate(points: Floats, order: Ints, start: int, end: int, axis: int, line: float) -> int:
    """Move the rows below a line to the front, with no branch to mispredict."""
    for row in range(start, end):
        is_below = points[row, axis] < line
        order[row], order[start] = order[start], order[row]
        for other in range(points.shape[1]):
            points[row, other], points[start, other] = points[start, other], points[row, other]
        start += is_below
    return start
