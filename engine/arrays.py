"""The array types that the engine passes around."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.engine.errors import InputError, WrongType

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Mask = NDArray[np.bool_]


def as_floats(values: ArrayLike, name: str) -> Floats:
    """A user's numbers as kernels want them, with no copy if they are so already."""
    if hasattr(values, "toarray") or np.ma.is_masked(values):
        raise InputError(f"{name} must be dense: not sparse or masked")
    try:
        array = np.asarray(values)
        if array.dtype.kind == "c":
            raise TypeError("Complex data not supported")
        if array.dtype.kind not in "biufO" or (
            array.dtype == object and any(isinstance(value, str | bytes) for value in array.flat)
        ):
            raise TypeError("it has text or dates")
        return np.require(array, np.float64, ["C", "A", "W"])
    except (TypeError, ValueError) as error:
        raise WrongType(f"{name} must hold numbers only: {error}") from None


def spans(starts: Ints, ends: Ints) -> Ints:
    """The numbers of several ranges, one after another."""
    sizes = ends - starts
    return np.asarray(np.arange(sizes.sum()) + (starts - sizes.cumsum() + sizes).repeat(sizes))


def signed_log(values: Floats) -> Floats:
    """What --log takes: ln(1 + |x|), keeping the sign."""
    return np.asarray(np.copysign(np.log1p(np.abs(values)), values))


def signed_exp(logs: Floats) -> Floats:
    """The inverse of `signed_log`."""
    return np.asarray(np.copysign(np.expm1(np.abs(logs)), logs))
