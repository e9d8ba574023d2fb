"""Cutting space into compact shares of about equal counts, by a k-d tree drawn from a sample."""

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import kernel
from shoal.engine.shuffle import Router


def plan_split(sample: Floats, axes: Ints, shares: int) -> Router:
    """A router that cuts on `axes`, and between rows that are equal there, on the last column.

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
