"""Column statistics over scans, in constant memory and the same for any order of the rows.

NaN is left out, and a column with nothing else gives NaN.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from shoal.engine.access import Box, bounds
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.jit import kernel
from shoal.engine.scans import changed, fold
from shoal.engine.shuffle import ordered_words

type Columns = Callable[[], Iterable[Floats]]  # starts a scan of [row, column] blocks

_HALF = 31


def extent(scan: Columns) -> Box:
    low = high = np.array(np.nan)
    for box in changed(scan(), bounds):
        present = box.low <= box.high
        low = np.fmin(low, np.where(present, box.low, np.nan))
        high = np.fmax(high, np.where(present, box.high, np.nan))
    return Box(low, high)


def mean(scan: Columns) -> Floats:
    """Sums are taken in fixed point, to 62 bits of the range: integers add up in any order."""
    low, high = extent(scan)
    low, exponents = np.nan_to_num(low), 2 * _HALF - np.frexp(np.nan_to_num(high - low))[1]
    sums, counts = np.zeros(len(low), object), np.zeros(len(low), np.int64)

    def summed(block: Floats) -> list[Ints]:
        fixed = np.ldexp(np.nan_to_num(block - low), exponents).astype(np.int64)
        return [a.sum(axis=0) for a in (~np.isnan(block), fixed >> _HALF, fixed & (1 << _HALF) - 1)]

    for present, upper, lower in changed(scan(), summed):
        counts += present
        sums += (upper.astype(object) << _HALF) + lower.astype(object)
    columns = zip(low.tolist(), sums, counts.tolist(), exponents.tolist(), strict=True)
    return np.array(
        [
            float(Fraction(least) + Fraction(total, count) / Fraction(2) ** shift)
            if count
            else np.nan
            for least, total, count, shift in columns
        ]
    )


def deviation(scan: Columns, means: Floats) -> Floats:
    """The population standard deviation."""
    return np.sqrt(mean(lambda: changed(scan(), lambda block: np.square(block - means))))


def quantiles(scan: Columns, shares: Sequence[float]) -> Floats:
    """[share, column], interpolated as NumPy does, for blocks with rows and no NaN.

    Exact: a radix selection finds one more byte of each wanted value in each of eight scans.
    """
    rows = columns = 0
    for shape in changed(scan(), np.shape):
        rows, columns = rows + shape[0], shape[1]
    places = np.array(shares) * (rows - 1)
    ranks = np.tile(np.concatenate([np.floor(places), np.ceil(places)]).astype(int), (columns, 1))
    found = np.zeros(ranks.shape, np.int64)
    for shift in range(56, -1, -8):
        none = np.zeros((*ranks.shape, 256), np.int64)
        counts = fold(scan(), partial(_counted, found, shift), none)
        passed = counts.cumsum(axis=2) <= ranks[..., None]
        ranks -= (counts * passed).sum(axis=2)
        found |= passed.sum(axis=2) << shift
    below, above = np.split(_floats(found).T, 2)
    return below + (above - below) * (places % 1)[:, None]  # type: ignore[no-any-return]


def _counted(found: Ints, shift: int, counts: Ints, block: Floats) -> Ints:
    _count_bytes(ordered_words(block).view(np.int64), found, shift, counts)
    return counts


def _floats(words: Ints) -> Array:
    """The inverse of `ordered_words`."""
    return (words ^ ((~words >> 63) | np.int64(-1 << 63))).view(np.float64)


@kernel
def _count_bytes(words: Ints, found: Ints, shift: int, counts: Ints) -> None:
    """Count the byte at `shift` of the words that begin with the bytes found so far."""
    known = -256 << shift
    for row in range(len(words)):
        for column in range(words.shape[1]):
            word = words[row, column]
            for wanted in range(found.shape[1]):
                if word & known == found[column, wanted]:
                    counts[column, wanted, (word >> shift) & 255] += 1
