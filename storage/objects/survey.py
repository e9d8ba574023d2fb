"""One pass over WKB for each shape's features, which also tells the shapes that need no more care.

A shape is *plain* if it is flat, little-endian, in one piece without holes, and clearly valid.
Most shapes of a large table are, and so are never made into objects unless a pair is in doubt.
"""

import math
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, Mask
from shoal.engine.jit import inline, kernel
from shoal.engine.lottery import mixed
from shoal.engine.workspace import Workspace

ENVELOPES = (0, 32, 48, 48, 64, 0, 0, 0)  # bytes, by the flags of a GeoPackage header
HEAD = 5  # bytes of order and type

_POINT, _LINE, _POLYGON = 1, 2, 3
_HAS_SRID = 0x20000000
_MOST_CHECKED = 64  # vertices of a ring
_GRAIN = 4096


class Survey(NamedTuple):
    features: Floats  # the box, the outermost vertices and the hash, as in `rulers/shapes.py`
    kinds: Ints
    bodies: Ints  # where each one's WKB goes on after its order, its type and any SRID
    srids: Ints
    is_plain: Mask


def survey(workspace: Workspace, data: Array, starts: Ints, ends: Ints) -> Survey:
    """Features are NaN for a shape that is empty, not finite, or not flat little-endian WKB."""
    count = len(starts)
    kinds, bodies, srids = np.zeros((3, count), np.int64)
    found = Survey(np.empty((count, 9)), kinds, bodies, srids, np.zeros(count, bool))

    def run(first: int, last: int) -> None:
        _survey(first, last, data, starts, ends, np.empty((_MOST_CHECKED, 2)), found)

    workspace.split(run, count, _GRAIN)
    return found


@inline
def _whole(data: Array, at: int, end: int) -> int:
    """Of four bytes; or too large for any count, if they are not there."""
    if at + 4 > end:
        return 1 << 32
    own, word = data[at:], 0
    for place in range(4):
        word |= int(np.int64(own[place])) << 8 * place
    return word


@inline
def _float(data: Array, at: int) -> float:
    word = _whole(data, at, at + 4) | _whole(data, at + 4, at + 8) << 32
    return float(np.int64(word).view(np.float64)) + 0.0


@inline
def _side(a: Floats, b: Floats, c: Floats) -> int:
    """1 or -1 if c is clearly on that side of the line from a to b, and else 0."""
    left, right = (b[0] - a[0]) * (c[1] - a[1]), (b[1] - a[1]) * (c[0] - a[0])
    doubt = 1e-12 * (abs(left) + abs(right)) + 1e-290
    return int(left - right > doubt) - int(right - left > doubt)


@inline
def _is_simple(ring: Floats, count: int) -> bool:
    edges = count - 1
    if edges < 3 or ring[0, 0] != ring[edges, 0] or ring[0, 1] != ring[edges, 1]:
        return False
    for edge in range(edges):
        a, b, c = ring[edge], ring[edge + 1], ring[(edge + 2) % edges]
        goes_on = (b[0] - a[0]) * (c[0] - b[0]) + (b[1] - a[1]) * (c[1] - b[1]) > 0
        if not (goes_on or _side(a, b, c)):
            return False
        for other in range(edge + 2, edges - (edge == 0)):
            c, d = ring[other], ring[other + 1]
            is_apart = False
            for axis in range(2):
                is_apart |= max(a[axis], b[axis]) < min(c[axis], d[axis])
                is_apart |= max(c[axis], d[axis]) < min(a[axis], b[axis])
            is_apart = is_apart or _side(a, b, c) * _side(a, b, d) > 0
            if not (is_apart or _side(c, d, a) * _side(c, d, b) > 0):
                return False
    return True


@inline
def _add(data: Array, at: int, count: int, ring: Floats, own: Floats, mark: int) -> int:
    """Widen a shape's box by some vertices. Returns its hash so far."""
    for vertex in range(count):
        x, y = _float(data, at + 16 * vertex), _float(data, at + 16 * vertex + 8)
        ring[vertex % len(ring), 0], ring[vertex % len(ring), 1] = x, y
        if x < own[0]:
            own[0], own[4] = x, y
        if y < own[1]:
            own[1], own[5] = y, x
        if x > own[2]:
            own[2], own[6] = x, y
        if y > own[3]:
            own[3], own[7] = y, x
        own[8] += x * 0 + y * 0
        for value in (x, y):
            mark = mixed(mark + int(np.float64(value).view(np.int64)))
    return mark


@kernel
def _survey(
    first: int, last: int, data: Array, starts: Ints, ends: Ints, ring: Floats, found: Survey
) -> None:
    for row in range(first, last):
        at, end, own = starts[row], ends[row], found.features[row]
        own[0], own[1], own[2], own[3], own[8] = math.inf, math.inf, -math.inf, -math.inf, 0
        if _whole(data, at, end) & 0x1FFFFFF == 0x1005047 and at + 8 < end:  # GeoPackage
            found.srids[row] = np.int32(_whole(data, at + 4, end))
            at += 8 + ENVELOPES[_whole(data, at, end) >> 25 & 7]
        left, mark, runs, count, kind, wanted = 1, 0, 0, 0, 0, 0
        while left and at + HEAD <= end and data[at] == 1:
            kind, at = _whole(data, at + 1, end), at + HEAD
            if not found.kinds[row]:
                if kind & _HAS_SRID:
                    found.srids[row] = np.int32(_whole(data, at, end))
                    kind, at = kind ^ _HAS_SRID, at + 4
                found.kinds[row], found.bodies[row] = kind, at
            if not _POINT <= kind <= 7:
                break
            runs += wanted != 0 and wanted != kind  # only a member of the right type is plain
            parts = 1 if kind <= _LINE else _whole(data, at, end)
            at, left, mark = at + 4 * (kind > _LINE), left - 1, mixed(mark + 8 * parts + kind)
            if kind > _POLYGON:
                left, wanted, runs = left + parts, kind - _POLYGON, runs + (parts != 1)
            for _ in range(parts if kind <= _POLYGON else 0):
                count = 1 if kind == _POINT else _whole(data, at, end)
                at, runs = at + 4 * (kind != _POINT) + 16 * count, runs + 1
                if at > end:
                    break
                if kind == _POINT and math.isnan(_float(data, at - 16)):  # an empty one
                    continue
                mark = _add(data, at - 16 * count, count, ring, own, mixed(mark + count))
        if left or at != end or own[8] != 0 or own[0] > own[2]:
            for feature in range(len(own)):
                own[feature] = math.nan
            continue
        own[8] = mark >> 12
        if runs == 1 and kind == _POLYGON:
            found.is_plain[row] = count <= len(ring) and _is_simple(ring, count)
        elif runs == 1:
            found.is_plain[row] = kind == _POINT or own[0] < own[2] or own[1] < own[3]
