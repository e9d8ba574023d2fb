"""Rows as they leave a source, and the checks that every source's numbers go through."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.arrays import Array, Floats, Mask
from shoal.engine.errors import BadValue
from shoal.engine.jit import kernel
from shoal.engine.options import LARGEST

MISSING_REFUSED = "missing values are not allowed"


class _Missing:
    def __str__(self) -> str:
        return "NULL, NaN or infinity"


_MISSING = _Missing()


@dataclass
class Block:
    """Consecutive source rows in their own units."""

    values: Floats  # [row, feature]; NaN is a missing value
    weights: Floats | None = None
    groups: Array | None = None  # [row, 2]: a 128-bit digest of the row's group
    is_whole: bool = False  # `check` found no value missing

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self.values, self.weights, self.groups) if a is not None)

    @classmethod
    def joined(cls, blocks: Sequence[Block]) -> Block:
        def whole(name: str) -> Any:
            arrays = [getattr(block, name) for block in blocks]
            return None if arrays[0] is None else np.concatenate(arrays)

        is_whole = all(block.is_whole for block in blocks)
        return cls(whole("values"), whole("weights"), whole("groups"), is_whole)


def check(
    block: Block, names: Sequence[str], weight_name: str, *, on_globe: bool, allow_missing: bool
) -> None:
    """Refuse values that cannot be clustered, and turn infinities into missing values."""
    block.is_whole = _check_finite(block.values, names, allow_missing)
    if on_globe:
        longitudes, latitudes = block.values[:, :1], block.values[:, 1:2]
        problem = "a latitude lies from -90 to 90; are longitude and latitude swapped?"
        _refuse(np.abs(latitudes) > 90, latitudes, names[1:], problem)
        problem = "a longitude lies from -180 to 360 degrees"
        _refuse((longitudes < -180) | (longitudes > 360), longitudes, names, problem)
    if block.weights is not None:
        weights = block.weights[:, None]
        _check_finite(weights, [weight_name], allow_missing)
        _refuse(weights < 0, weights, [weight_name], "a weight cannot be negative")


def _check_finite(values: Floats, names: Sequence[str], allow_missing: bool) -> bool:
    """Returns whether none is missing."""
    if _are_plain(values.ravel()):
        return True
    missing = ~np.isfinite(values)
    if not allow_missing:
        _refuse(missing, values, names, MISSING_REFUSED)
    values[missing] = np.nan
    problem = f"distances would overflow, so values must lie in the range ±{LARGEST:g}"
    _refuse(np.abs(values) > LARGEST, values, names, problem)
    return False


@kernel
def _are_plain(values: Floats) -> bool:
    count = 0
    for at in range(len(values)):
        count += abs(values[at]) <= LARGEST
    return count == len(values)


def _refuse(wrong: Mask, values: Floats, names: Sequence[str], problem: str) -> None:
    if wrong.any():
        row, column = divmod(int(wrong.argmax()), wrong.shape[1])
        value = float(values[row, column])
        raise BadValue(names[column], row, value if np.isfinite(value) else _MISSING, problem)
