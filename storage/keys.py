"""A 64-bit word for each row's key, by which samples are drawn.

An integer is its own word, and text has the same word in both databases.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from shoal.engine.arrays import Array, Ints
from shoal.storage.tables import Column, Sort, Values, as_integers

_STEP = 0x2545F4914F6CDD1D


def key_words(key: Sequence[Column], columns: Sequence[Values]) -> Ints:
    first, *rest = (_words(column, values) for column, values in zip(key, columns, strict=False))
    for words in rest:
        first = first * _STEP + words
    return first


def _words(column: Column, values: Values) -> Ints:
    if isinstance(values, list):
        return np.fromiter(map(_word, values), np.uint64, len(values)).view(np.int64)
    if isinstance(values, np.ndarray) or column.sort is Sort.INTEGER:
        return as_integers(values)
    hashes = map(xxhash.xxh3_64_intdigest, values.payloads())
    return np.fromiter(hashes, np.uint64, len(values)).view(np.int64)


def _word(value: Any) -> int:
    if isinstance(value, int):
        return value % 2**64
    return xxhash.xxh3_64_intdigest(value if isinstance(value, bytes) else str(value).encode())


def digests(groups: list[bytes]) -> Array:
    """[row, 2], from bytes that are equal for the rows of a group."""
    return np.frombuffer(bytearray().join(map(xxhash.xxh3_128_digest, groups)), "<i8").reshape(
        -1, 2
    )
