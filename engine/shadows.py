"""Pages within eps of a change that the change cannot affect, so that dense places cost no more.

A change's *witnesses* are unchanged rows within eps / 2 of it. Suppose that some of them weigh
enough for a core row, and are each nearer than the change to all of a page's box. Then they are
core, and so is any row there within eps of the change, which is linked to them with or without it.
The test is for Euclidean distances, where nearer than another point is a half-space.
"""

from typing import NamedTuple

from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.jit import inline, kernel
from shoal.engine.probes import SLACK, Found, Regions

MOST_WITNESSES = 4096


class Surroundings(NamedTuple):
    points: Floats
    weights: Ints  # 0 for a row that has changed
    changes: Ints  # the row of each query
    firsts: Ints  # each query's runs of rows to find witnesses in, and the end
    runs: Ints  # (start, end)
    first_axis: int  # boxes know the axis of groups only roughly
    radius: float
    need: int


@kernel
def mark_exposed(
    near: Surroundings, boxes: Regions, pairs: Found, witnesses: Ints, is_exposed: Mask
) -> None:
    """Of (query, page) pairs in the order of their queries, the pages that have to be read."""
    query = count = -1
    for pair, page in enumerate(pairs.items):
        if is_exposed[page]:
            continue
        if pairs.queries[pair] != query:
            query = pairs.queries[pair]
            count = _find_witnesses(near, query, witnesses)
        lack = near.need
        for witness in witnesses[:count]:
            if _is_nearer(near, witness, near.changes[query], boxes, page):
                lack -= near.weights[witness]
                if lack <= 0:
                    break
        is_exposed[page] = lack > 0


@inline
def _find_witnesses(near: Surroundings, query: int, witnesses: Ints) -> int:
    count, change = 0, near.points[near.changes[query]]
    for run in range(near.firsts[query], near.firsts[query + 1]):
        for row in range(near.runs[run, 0], near.runs[run, 1]):
            squares = 0.0
            for axis in range(len(change)):
                squares += (near.points[row, axis] - change[axis]) ** 2
            if near.weights[row] and 4 * squares * (1 + SLACK) < near.radius**2:
                witnesses[count] = row
                count += 1
                if count == len(witnesses):
                    return count
    return count


@inline
def _is_nearer(near: Surroundings, witness: int, change: int, boxes: Regions, page: int) -> bool:
    excess = 0.0  # the most that the square of a distance can grow by
    for axis in range(near.first_axis, near.points.shape[1]):
        origin = near.points[change, axis]
        step = near.points[witness, axis] - origin
        edge = (boxes.lows[page, axis] if step > 0 else boxes.highs[page, axis]) - origin
        excess += step * (step - 2 * min(max(edge, -near.radius), near.radius))
    return excess < -SLACK * near.radius**2
