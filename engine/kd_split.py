"""Cutting rows into compact shares of about equal counts, along their widest axes."""

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.shuffle import Router

_SAMPLED_ROWS = 24
_NARROWED_ROWS, _PIVOTS = 512, 15


def plan_split(sample: Floats, axes: Ints, shares: int) -> Router:
    """A router drawn from a sample. It cuts on `axes`, or on the last column if they all tie.

    A cut never passes through a run of equal values, so shares do not overlap needlessly.
    """
    nodes: list[list[int]] = []  # [axis, left, right]; a child ~n is share n
    fences: list[float] = []
    leaves = 0

    def grow(rows: Floats, wanted: int) -> int:
        nonlocal leaves
        if wanted < 2 or len(rows) < 2:
            leaves += 1
            return ~(leaves - 1)
        spreads = np.ptp(rows[:, axes], axis=0)
        axis = int(axes[spreads.argmax()]) if spreads.any() else rows.shape[1] - 1
        rows = rows[rows[:, axis].argsort()]
        steps = np.flatnonzero(rows[1:, axis] > rows[:-1, axis]) + 1
        cut = int(steps[np.abs(steps - len(rows) * (wanted // 2) / wanted).argmin()])
        wanted_left = min(max(round(wanted * cut / len(rows)), 1), wanted - 1)
        node = len(nodes)
        nodes.append([axis])
        fences.append(rows[cut, axis])
        nodes[node] += [grow(rows[:cut], wanted_left), grow(rows[cut:], wanted - wanted_left)]
        return node

    grow(sample, shares)
    tree, values = np.array(nodes, np.int64).reshape(-1, 3), np.array(fences)

    def route(rows: Floats) -> Ints:
        found = np.zeros(len(rows), np.int64)
        if nodes:
            _route(rows, tree, values, found)
        return found

    return route


@kernel
def _route(rows: Floats, tree: Ints, fences: Floats, shares: Ints) -> None:
    for row in range(len(rows)):
        node = 0
        while node >= 0:
            node = tree[node, 1 + (rows[row, tree[node, 0]] >= fences[node])]
        shares[row] = ~node


def equal_parts(points: Floats, parts: int) -> tuple[Ints, Ints]:
    """An order of the rows, and where each of the parts starts in it, and the end."""
    order, starts = np.arange(len(points)), np.arange(parts + 1) * len(points) // parts
    stack = np.empty((64, 2), np.int64)
    _equal_parts(np.ascontiguousarray(points), starts, order, np.empty(len(points)), stack)
    return order, starts


@kernel
def _equal_parts(points: Floats, starts: Ints, order: Ints, values: Floats, stack: Ints) -> None:
    stack[0, 0], stack[0, 1], top = 0, len(starts) - 1, 1
    while top:
        top -= 1
        first, last = stack[top, 0], stack[top, 1]
        middle, start, end = (first + last) // 2, starts[first], starts[last]
        if first < middle and start < end:
            axis = widest_axis(points, order[start:end])
            for i in range(start, end):
                values[i] = points[order[i], axis]
            partition(values[start:end], order[start:end], starts[middle] - start)
            stack[top, 0], stack[top + 1, 0], stack[top + 1, 1] = middle, first, middle
            top += 2


@inline
def widest_axis(points: Floats, rows: Ints) -> int:
    step = max(1, len(rows) // _SAMPLED_ROWS)
    widest, widest_span = 0, -1.0
    for axis in range(points.shape[1]):
        low = high = points[rows[-1], axis]
        for i in range(0, len(rows), step):
            low, high = min(low, points[rows[i], axis]), max(high, points[rows[i], axis])
        if high - low > widest_span:
            widest, widest_span = axis, high - low
    return widest


@inline
def partition(values: Floats, rows: Ints, count: int) -> None:
    """Move the `count` smallest values to the front, and their rows with them (quickselect)."""
    start, end, random = 0, len(values), 1
    while start < count < end:
        random = (random * 48271) % 2147483647
        pivot, size = values[start + random % (end - start)], end - start
        if size > _NARROWED_ROWS:
            pivot = _near_rank(values[start:end], (count - start) / size, random)
        middle = move_forward(values, rows, start, end, pivot, False)
        if middle == start:  # the pivot is the least value, so set its equals aside
            start = move_forward(values, rows, start, end, pivot, True)
        elif middle <= count:
            start = middle
        else:
            end = middle


@inline
def _near_rank(values: Floats, share: float, random: int) -> float:
    """Of a few spread values, one with about this share of them below it, erring to the middle."""
    step = len(values) // _PIVOTS
    few, wanted, pivot, least = (
        values[random % step :: step][:_PIVOTS],
        1 + share * (_PIVOTS - 3),
        0.0,
        np.inf,
    )
    for value in few:
        below = 0
        for other in few:
            below += other < value
        if abs(below - wanted) < least:
            pivot, least = value, abs(below - wanted)
    return pivot


@inline
def move_forward(
    values: Floats, rows: Ints, start: int, end: int, pivot: float, inclusive: bool
) -> int:
    """Lomuto's partition, with no branch to mispredict."""
    for i in range(start, end):
        value, row = values[i], rows[i]
        values[i], rows[i] = values[start], rows[start]
        values[start], rows[start] = value, row
        start += (value < pivot) | (inclusive & (value == pivot))
    return start
