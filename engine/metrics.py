"""Distances as kernels see them.

A distance is the `root` of a total, which `fold` builds from the gap on each axis in turn.
Kernels compare totals, and take roots only to report them. `fold` never falls as a gap grows, so
gaps to a box bound the totals to everything in it, rounding included.

Cosine and great-circle distances are chords between unit vectors (see `features`).
"""

import math
import struct
from bisect import bisect_right
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from shoal.engine.arrays import Floats
from shoal.engine.jit import INLINE_OPTIONS, by_class, inline, kernel
from shoal.engine.lanes import Lanes, if_less

GROUP_GAP = 2.0**600
"""Groups lie this far apart on an axis of their own: beyond any eps, so they never meet."""

_STEEP_P = 32
_MOST_TOLERANCE = 1e-3  # of a gate's width


class Euclidean(NamedTuple):
    p: float = 2.0

    def fold(self, total: Lanes, gap: Lanes) -> Lanes:
        return total + gap * gap

    def root(self, total: Any) -> Any:
        return np.sqrt(total)


class Manhattan(NamedTuple):
    p: float = 1.0

    def fold(self, total: Lanes, gap: Lanes) -> Lanes:
        return total + abs(gap)

    def root(self, total: Any) -> Any:
        return total


class Chebyshev(NamedTuple):
    p: float = math.inf

    def fold(self, total: Lanes, gap: Lanes) -> Lanes:
        return max(total, abs(gap))

    def root(self, total: Any) -> Any:
        return total


class WholeMinkowski(NamedTuple):
    """A whole p, by multiplication, which is far quicker than a power."""

    p: float

    def fold(self, total: Lanes, gap: Lanes) -> Lanes:
        power = abs(gap)
        for _ in range(1, int(self.p)):
            power = power * abs(gap)
        return total + power

    def root(self, total: Any) -> Any:
        return total ** (1 / self.p)


class Minkowski(NamedTuple):
    p: float

    def fold(self, total: Lanes, gap: Lanes) -> Lanes:
        return total + abs(gap) ** self.p

    def root(self, total: Any) -> Any:
        return total ** (1 / self.p)


class ScaledMinkowski(NamedTuple):
    """For a p or an eps whose powers leave the range of floats. The total is the distance."""

    p: float

    def fold(self, total: Lanes, gap: Lanes) -> Lanes:
        larger, smaller = max(total, abs(gap)), min(total, abs(gap))
        return larger * ((smaller / max(larger, 5e-324)) ** self.p + 1.0) ** (1.0 / self.p)

    def root(self, total: Any) -> Any:
        return total


type Metric = Euclidean | Manhattan | Chebyshev | WholeMinkowski | Minkowski | ScaledMinkowski


class Mixed(NamedTuple):
    """Euclidean, but any gap on a category's axis adds just its cap. See `nearest.step`."""

    stretches: Floats  # 1 for a number; for a category, enough to take any gap past the cap
    caps: Floats

    def root(self, total: Any) -> Any:
        return np.sqrt(total)


class Gates(NamedTuple):
    """Axes on which rows must be within a width of each other, and which add to no distance."""

    first: int
    widths: Floats
    scales: Floats  # powers of two, which make the widths like the radius

    def slacks(self, axes: int) -> Floats:
        """For each of the first so many axes, a gap that surely covers its width."""
        slacks = np.zeros(axes)
        slacks[self.first :][: len(self.widths)] = self.widths * (1 + 2 * _MOST_TOLERANCE)
        return slacks


class Gated(NamedTuple):
    inner: Metric
    gates: Gates


@by_class
def fold(metric: Metric, total: Lanes, gap: Lanes) -> Lanes:
    return metric.fold(total, gap)


@by_class
def root(metric: Metric | Mixed, total: Lanes) -> Lanes:
    return metric.root(total)


@inline
def _allowance(a: Lanes, b: Lanes, width: float) -> Lanes:
    """As floats, 0.08 and 0.07 are a little over 0.01 apart, and still count as within it."""
    return min((max(abs(a), abs(b)) + width) * 2.0**-51, width * _MOST_TOLERANCE) + width


@inline
def is_within(a: float, b: float, width: float) -> bool:
    return bool(abs(a - b) <= _allowance(a, b, width))


def advance(metric: Any, total: Lanes, a: Lanes, b: Lanes, axis: int) -> Lanes:
    """`fold` of the gap between two values, with any gates. It exists in kernels only."""
    raise NotImplementedError


def _compiled_advance(metric: Any, total: Any, a: Any, b: Any, axis: Any) -> Any:
    def gated(metric: Any, total: Any, a: Any, b: Any, axis: Any) -> Any:
        at = axis - metric.gates.first
        if 0 <= at < len(metric.gates.widths):
            return if_less(_allowance(a, b, metric.gates.widths[at]), abs(a - b), math.inf, total)
        return fold(metric.inner, total, a - b)

    if metric.instance_class is Gated:
        return gated
    return lambda metric, total, a, b, axis: fold(metric, total, a - b)


overload(advance, jit_options=INLINE_OPTIONS, strict=False)(_compiled_advance)


class Ball(NamedTuple):
    """A neighbourhood: rows are neighbours when their total is at most `limit`."""

    metric: Any  # a `Metric`, or `Gated`
    radius: float
    limit: float
    on_sphere: bool  # the last three axes are the unit vector of a longitude and a latitude

    def holds(self, gaps: list[float]) -> bool:
        """Whether rows this far apart on each axis are neighbours."""
        return bool(reduce(self.metric.fold, gaps, 0.0) <= self.limit)


def ball(p: float, radius: float, *, on_sphere: bool = False) -> Ball:
    """The rows within `radius` under the Minkowski distance of order `p`."""
    metric = _metric(float(p), radius)

    def is_beyond(bits: int) -> bool:
        try:
            return bool(metric.root(_float(bits)) > radius)
        except OverflowError:
            return True

    # The largest total whose root is within the radius: floats sort as their bit patterns do.
    limit = _float(bisect_right(range(0x7FF << 52), False, key=is_beyond) - 1)
    return Ball(metric, float(radius), max(limit, metric.fold(0.0, radius)), on_sphere)


def totals_between(within: Ball, points: Floats, others: Floats) -> Floats:
    """For each pair of rows; infinite beyond the ball."""
    totals = np.zeros(len(points))
    _totals_between(within, np.ascontiguousarray(points - others), totals)
    return totals


@kernel
def _totals_between(within: Ball, gaps: Floats, totals: Floats) -> None:
    for pair in range(len(gaps)):
        for gap in gaps[pair]:
            totals[pair] = fold(within.metric, totals[pair], gap)
        totals[pair] = totals[pair] if totals[pair] <= within.limit else math.inf


def anywhere(p: float = 2) -> Ball:
    """A ball that holds every row of one group, and none of another."""
    return Ball(metric_of_order(p), math.inf, 1e308 if p == 2 else GROUP_GAP / 2, False)


def at_any_scale(metric: Metric) -> Metric:
    """The same distance, for when no radius says how large its powers will be."""
    return ScaledMinkowski(metric.p) if type(metric) in (WholeMinkowski, Minkowski) else metric


def metric_of_order(p: float) -> Metric:
    return at_any_scale(_metric(float(p), 1))


def _metric(p: float, radius: float) -> Metric:
    if radius == 0 or p == math.inf:
        return Chebyshev()
    if p == 1:
        return Manhattan()
    if p > _STEEP_P or abs(math.log2(radius)) * p > 600:
        return ScaledMinkowski(p)
    if p == 2:
        return Euclidean()
    return WholeMinkowski(p) if p.is_integer() else Minkowski(p)


def _float(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


@inline
def precedes(ball: Ball, a: Floats, b: Floats) -> bool:
    """Whether point `a` has lexicographically smaller coordinates than `b`."""
    if ball.on_sphere:
        a_longitude, b_longitude = math.atan2(a[-2], a[-3]), math.atan2(b[-2], b[-3])
        if abs(a_longitude - b_longitude) > 1e-15:
            return a_longitude < b_longitude
        if a[-1] != b[-1]:
            return bool(a[-1] < b[-1])
    for axis in range(len(a)):
        if a[axis] != b[axis]:
            return bool(a[axis] < b[axis])
    return False
