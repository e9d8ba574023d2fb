"""A user's own predicate on rows of numbers, on top of any eps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.access import Window
from shoal.engine.arrays import Floats
from shoal.engine.metrics import Ball, Gates, totals_between
from shoal.engine.rulers.boxed import BoxedRuler


@dataclass
class OwnPredicate(BoxedRuler):
    """A point ends with the row's features in their own units, and then its number."""

    grouped: bool
    window: Window
    gates: Gates
    ball: Ball | None
    placed: slice  # the axes that the ball is on
    features: int
    predicate: Callable[[Any, Any], Any]
    is_predicting: bool  # then an equal row stands for the row itself

    def test(self, points: Floats, others: Floats) -> Floats:
        found = np.zeros(len(points))
        if self.ball is not None:
            found = totals_between(self.ball, points[:, self.placed], others[:, self.placed])
        same = slice(-1 if self.is_predicting else None)
        asked = np.flatnonzero(
            (found < math.inf) & (points[:, same] != others[:, same]).any(axis=1)
        )
        rows = (each[asked, -1 - self.features : -1] for each in (points, others))
        found[asked[~np.fromiter(map(self.predicate, *rows), bool)]] = math.inf
        return found
