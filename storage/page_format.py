"""The bytes of a page. Everything is little-endian.

Every page:

    0   8  checksum: XXH3-64 of all that follows
    8   4  "SHPG"
    12  2  format version
    14  2  kind: 1 for rows, 2 for an R-tree node
    16  8  the page's own id, which shows up a misplaced page
    24     the body

The body of a page of n rows with d axes, column after column:

    0   4  n
    4   2  1 if the rows have weights, else 0
    6   2  d
    8      n row numbers (int64); n points (d float64 each); n weights (float64), if any

The body of an R-tree node is libspatialindex's own.
"""

import struct
from enum import IntEnum

import numpy as np
import xxhash

from shoal.engine.access import Rows
from shoal.engine.errors import ShoalError

VERSION = 1
MOST_AXES = 2**16 - 1

_MAGIC = b"SHPG"
_CHECKSUM = struct.Struct("<Q")
_HEADER = struct.Struct("<4sHHq")
_ROWS = struct.Struct("<IHH")


class Kind(IntEnum):
    ROWS = 1
    NODE = 2


class DamagedPage(ShoalError):
    def __init__(self, page: int, problem: str) -> None:
        super().__init__(f"page {page} {problem}")


def seal(page: int, kind: Kind, body: bytes) -> bytes:
    """A body as a whole page."""
    checked = _HEADER.pack(_MAGIC, VERSION, kind, page) + body
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(checked)) + checked


def unseal(page: int, kind: Kind, data: bytes) -> memoryview:
    """The body of a page that is whole, and is the one that was asked for."""
    checked = memoryview(data)[_CHECKSUM.size :]
    if len(checked) < _HEADER.size:
        raise DamagedPage(page, "is cut short")
    magic, version, found_kind, found_page = _HEADER.unpack_from(checked)
    if _CHECKSUM.unpack_from(data)[0] != xxhash.xxh3_64_intdigest(checked) or magic != _MAGIC:
        raise DamagedPage(page, "is damaged: its checksum is wrong")
    if version > VERSION:
        raise DamagedPage(page, f"has format {version}, from a newer Shoal; upgrade to read it")
    if (found_kind, found_page) != (kind, page):
        raise DamagedPage(page, f"is misplaced: it holds page {found_page} of kind {found_kind}")
    return checked[_HEADER.size :]


def encode_rows(rows: Rows) -> bytes:
    count, axes = rows.points.shape
    columns = [rows.numbers.astype("<i8", copy=False), rows.points.astype("<f8", copy=False)]
    if rows.weights is not None:
        columns.append(rows.weights.astype("<f8", copy=False))
    header = _ROWS.pack(count, rows.weights is not None, axes)
    return b"".join([header, *(np.ascontiguousarray(column).data for column in columns)])


def decode_rows(body: memoryview) -> Rows:
    """Read-only views of a body."""
    count, weighted, axes = _ROWS.unpack_from(body)
    words = np.frombuffer(body, "<f8", offset=_ROWS.size)
    points, weights = words[count : count * (1 + axes)], words[count * (1 + axes) :]
    return Rows(
        points.reshape(count, axes), words[:count].view("<i8"), weights if weighted else None
    )
