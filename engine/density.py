"""What makes a row core: a neighbourhood, and a test of its weight.

DBSCAN and its incremental form see rows only through this, and through the `Neighbours` it gives.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.access import Neighbours, Rows, bounds
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.box_tree import BoxTree
from shoal.engine.cells import neighbours
from shoal.engine.metrics import Ball
from shoal.engine.workspace import Workspace

_WEIGHT_BITS = 50
_MOST_COUNTED_BY_CELLS = 2048  # a tree counts whole nodes at once, which wins beyond this


@dataclass(frozen=True)
class Density:
    ball: Ball
    min_samples: int
    grouped: bool = False

    def index(self, workspace: Workspace, rows: Rows, points: Floats) -> Any:
        """`Neighbours` of points that lie among these rows, ready to meet any near them."""
        typical_weight = 1 if rows.weights is None else rows.weights.mean()
        if self.min_samples > _MOST_COUNTED_BY_CELLS * typical_weight:
            return BoxTree(workspace, self.ball, points)
        return neighbours(workspace, self.ball, points, bounds(rows.points), grouped=self.grouped)

    def needs(self, rows: int, *, weighted: bool) -> Array:
        """The weight that each row's neighbourhood must have, for `Neighbours.count`."""
        need = self.min_samples * (unit_weight(self.min_samples) if weighted else 1)
        return np.full(rows, int(need), np.int64 if weighted or need >= 2**30 else np.int32)

    def weights(self, rows: Rows, index: Neighbours) -> Ints:
        """Those of the rows that an index was made from, for `Neighbours.count`."""
        if rows.weights is None:
            return np.empty(0, np.int64)
        return fixed_weights(rows.weights[index.order], self.min_samples)


def linked(index: Neighbours) -> tuple[Ints, Ints]:
    """Each sorted row's unit, and a forest of the units in which neighbours are united."""
    units = index.cliques()
    parent = np.arange(units.max(initial=-1) + 1)
    index.link(index, units, units, parent)
    return units, parent


def unit_weight(min_samples: int) -> float:
    return 2.0 ** (_WEIGHT_BITS - min_samples.bit_length())


def fixed_weights(weights: Floats, min_samples: int) -> Ints:
    """Weights in fixed point, so that their sums do not depend on the order.

    They are rounded up, so that ten weights of 0.1 reach 1, and so do 0.7 and 0.3.
    """
    return np.ceil(np.minimum(weights, min_samples) * unit_weight(min_samples)).astype(np.int64)
