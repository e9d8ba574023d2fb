"""A user's own function. Nothing is known of it, so it must look at every pair of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats
from shoal.engine.errors import InputError, brief
from shoal.engine.rulers.things import Ruler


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
        except TypeError, ValueError:
            raise InputError(f"the metric must give one number, not {brief(found[0])}") from None
        for wrong in block[~((block >= 0) & (block < math.inf))]:
            raise InputError(f"the metric gave {wrong}, but a distance is finite and not negative")
        return block
