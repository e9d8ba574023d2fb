"""Functions of whole `Lanes`, by their series, to within a few units in the last place."""

import math

import numpy as np

from shoal.engine.jit import inline
from shoal.engine.lanes import Lanes, as_exponent, fused, if_less

_EXP = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
_ASIN = tuple(math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(22, -1, -1))
_LN2_HIGH = 2977044471 / 2**32  # few enough bits that its multiples are exact
_LN2_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52 + 1023  # adding it leaves a whole number, as an exponent, in the low bits
_FLOOR = -340.0


@inline
def _series(terms: tuple[float, ...], x: Lanes) -> Lanes:
    total = fused(x, terms[0], terms[1])
    for at in range(2, len(terms)):
        total = fused(total, x, terms[at])
    return total


@inline
def exponential(x: Lanes) -> Lanes:
    """Of numbers up to 0. Below about 1e-148 it gives 0, since subnormal products are slow."""
    kept = max(x, _FLOOR)
    rounded = fused(kept, 1 / math.log(2), _ROUNDER)
    twos = rounded - _ROUNDER
    rest = fused(twos, -_LN2_LOW, fused(twos, -_LN2_HIGH, kept))
    return if_less(_FLOOR, x, _series(_EXP, rest) * as_exponent(rounded), 0.0)


@inline
def arcsine(x: Lanes) -> Lanes:
    """Of numbers from 0 to 1."""
    small = if_less(x, 0.5, x, np.sqrt(fused(x, -0.5, 0.5)))
    angle = small * _series(_ASIN, small * small)
    return if_less(x, 0.5, angle, fused(angle, -2.0, math.pi / 2))
