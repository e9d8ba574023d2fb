"""What makes a row core: a neighbourhood, and a test of its weight.

DBSCAN and its incremental form see rows only through this, and through the `Neighbours` it gives.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.engine.access import Neighbours, Rows, Window, bounds
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.box_tree import BoxTree
from shoal.engine.cells import neighbours
from shoal.engine.metrics import Ball, Euclidean, Gated
from shoal.engine.workspace import Workspace
lazy from shoal.engine.rulers.projected import Projected, suits
lazy from shoal.engine.rulers.things import Things

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.engine.rulers.things import Ruler


_WEIGHT_BITS = 50
_MOST_COUNTED_BY_CELLS = 2048  # a tree counts whole nodes at once, which wins beyond this
_LEAST_PROJECTED_AXES, _LEAST_PROJECTED_VALUES = 48, 1 << 19


@dataclass(frozen=True)
class Density:
    ball: Ball
    min_samples: float
    grouped: bool = False
    window: Window | None = None  # which boxes are in reach, if the ball does not say
    ruler: Ruler | None = None

    def bytes_per_row(self, axes: int) -> int:
        """The most memory that a task needs for each row of its tile, halo included."""
        may_project = axes >= _LEAST_PROJECTED_AXES and type(self.ball.metric) is Euclidean
        return (
            (72 if may_project else 44) * axes
            + 120
            + (self.ruler.bytes_per_row if self.ruler else 0)
        )

    def index(self, workspace: Workspace, rows: Rows, points: Floats) -> Any:
        """`Neighbours` of points that lie among these rows, ready to meet any near them."""
        if ruler := self.ruler or self._projected(rows.points):
            return Things.of(workspace, self.ball, ruler, points)
        typical_weight = 1 if rows.weights is None else rows.weights.mean()
        is_gated = isinstance(self.ball.metric, Gated)
        if is_gated or self.min_samples > _MOST_COUNTED_BY_CELLS * typical_weight:
            return BoxTree(workspace, self.ball, points)
        return neighbours(workspace, self.ball, points, bounds(rows.points), grouped=self.grouped)

    def identities(self, points: Floats) -> Floats:
        """Equal for rows that are at one location."""
        handle = self.ruler.handle if self.ruler else 0
        return np.ascontiguousarray(points[:, : points.shape[1] - handle])

    def needs(self, rows: int, *, weighted: bool) -> Array:
        """The weight that each row's neighbourhood must have, for `Neighbours.count`."""
        need = self.min_samples
        need = int(need * unit_weight(need)) if weighted else math.ceil(need)
        return np.full(rows, need, np.int64 if weighted or need >= 2**30 else np.int32)

    def weights(self, rows: Rows, index: Neighbours) -> Ints:
        """Those of the rows that an index was made from, for `Neighbours.count`."""
        if rows.weights is None:
            return np.empty(0, np.int64)
        return fixed_weights(rows.weights[index.order], self.min_samples)

    def _projected(self, points: Floats) -> Ruler | None:
        is_wide = (
            points.shape[1] >= _LEAST_PROJECTED_AXES and points.size >= _LEAST_PROJECTED_VALUES
        )
        if not is_wide or type(self.ball.metric) is not Euclidean:
            return None
        return (
            Projected(self.ball, points, grouped=self.grouped) if suits(self.ball, points) else None
        )


def linked(index: Neighbours) -> tuple[Ints, Ints]:
    """Each sorted row's unit, and a forest of the units in which neighbours are united."""
    units = index.cliques()
    parent = np.arange(units.max(initial=-1) + 1)
    index.link(index, units, units, parent)
    return units, parent


def unit_weight(min_samples: float) -> float:
    return 2.0 ** (_WEIGHT_BITS - math.frexp(min_samples)[1])


def fixed_weights(weights: Floats, min_samples: float) -> Ints:
    """Weights in fixed point, so that their sums do not depend on the order.

    They are rounded up, so that ten weights of 0.1 reach 1, and so do 0.7 and 0.3.
    """
    return np.ceil(np.minimum(weights, min_samples) * unit_weight(min_samples)).astype(np.int64)
