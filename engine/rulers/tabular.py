"""Rulers that must look at every pair of rows: Gower's distance, and a user's own function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats
from shoal.engine.errors import InputError, brief
from shoal.engine.jit import kernel
from shoal.engine.rulers.things import Ruler

ABSENT = -1e152  # stands for a missing value in a point
DIGITS = 1e13  # of a distance, so that a tie at eps stays one


@dataclass
class Gower(Ruler):
    """Gower 1971. Numbers come scaled by their ranges, and categories as codes."""

    grouped: bool
    stretches: Floats  # for each feature: 1, or enough to make any gap a whole mismatch

    def load(self, points: Floats) -> Floats:
        """[feature, row]"""
        values = points[:, int(self.grouped) :].T.copy()
        values[values == ABSENT] = np.nan
        return values

    def measure(self, items: Floats, others: Floats) -> Floats:
        block = np.zeros((items.shape[1], others.shape[1]))
        _gower(items, others, self.stretches, np.empty(others.shape[1]), block)
        return block


@dataclass
class OwnDistance(Ruler):
    grouped: bool
    function: Callable[[Any, Any], Any]

    def load(self, points: Floats) -> list[Floats]:
        values = points[:, int(self.grouped) :].copy()
        values.flags.writeable = False
        return list(values)

    def measure(self, items: list[Floats], others: list[Floats]) -> Floats:
        function = self.function
        found = [function(item, other) for item in items for other in others]
        try:
            block = np.array(found, float).reshape(len(items), len(others))
        except (TypeError, ValueError):
            raise InputError(f"the metric must give one number, not {brief(found[0])}") from None
        for wrong in block[~((block >= 0) & (block < math.inf))]:
            raise InputError(f"the metric gave {wrong}, but a distance is finite and not negative")
        return block


@kernel
def _gower(items: Floats, others: Floats, stretches: Floats, counts: Floats, block: Floats) -> None:
    for row, sums in enumerate(block):
        for other in range(len(sums)):
            counts[other] = 0
        for axis, values in enumerate(others):
            own, stretch = items[axis, row], stretches[axis]
            for other in range(len(sums)):
                gap = abs(values[other] - own) * stretch
                sums[other] += (1.0 if gap > 1 else gap) if gap == gap else 0.0
                counts[other] += gap == gap
        for other in range(len(sums)):
            mean = np.rint(sums[other] / counts[other] * DIGITS) / DIGITS
            sums[other] = mean if counts[other] else 1.0
