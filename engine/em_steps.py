"""The M step of a Gaussian mixture, and whole runs of steps on rows that are few."""

import math
from typing import NamedTuple

from shoal.engine.arrays import Floats, Ints
from shoal.engine.disjoint_set import peek
from shoal.engine.gaussians import Gaussians, Moments, Shares, add_moments, expect, set_offsets
from shoal.engine.jit import inline, kernel

DONE, FLAT, TOO_WIDE = range(3)  # how a step ends

_JITTERS = (1e-14, 1e-11, 1e-8)  # of a second moment, against rounding in a flat covariance


class Rules(NamedTuple):
    floor: float  # added to every variance
    is_spherical: bool
    iterations: int
    tolerance: float


class Fitting(NamedTuple):
    """A mixture that steps change in place."""

    mixture: Gaussians
    weights: Floats
    moments: Moments
    covariance: Floats  # room for one, shaped as a factor


@kernel
def maximise(fitting: Fitting, rules: Rules) -> int:
    """Move the mixture to what its moments say, and clear them."""
    mixture, moments, total = fitting.mixture, fitting.moments, 0.0
    for weight in moments.weights:
        total += max(weight, 1e-300)
    for component, factor in enumerate(mixture.factors):
        weight = max(moments.weights[component], 1e-300)
        shifts, seconds = moments.gaps[component], moments.products[component]
        for axis in range(len(shifts)):
            shifts[axis] /= weight
            for other in range(min(axis + 1, seconds.shape[1])):
                seconds[axis, other] /= weight
                if not math.isfinite(4 * seconds[axis, other]):
                    return TOO_WIDE
        if factor.shape[1] > 1:
            is_whitened = _whiten(shifts, seconds, rules.floor, fitting.covariance, factor)
        else:
            is_whitened = _scale(shifts, seconds, rules, factor)
        if not is_whitened:
            return FLAT
        fitting.weights[component], moments.weights[component] = weight / total, 0
        for axis in range(len(shifts)):
            mixture.means[component, axis] += shifts[axis]
            shifts[axis] = 0
            for other in range(seconds.shape[1]):
                seconds[axis, other] = 0
    set_offsets(mixture, fitting.weights)
    return DONE


@inline
def _scale(shifts: Floats, seconds: Floats, rules: Rules, factor: Floats) -> bool:
    mean = 0.0
    for axis in range(len(shifts)):
        factor[axis, 0] = max(seconds[axis, 0] - shifts[axis] ** 2, 0.0) + rules.floor
        mean += factor[axis, 0] / len(shifts)
    for axis in range(len(shifts)):
        if not (variance := mean if rules.is_spherical else factor[axis, 0]):
            return False
        factor[axis, 0] = 1 / math.sqrt(variance)
    return True


@inline
def _whiten(shifts: Floats, seconds: Floats, floor: float, upper: Floats, factor: Floats) -> bool:
    """The inverse of the covariance's Cholesky factor, by the least jitter that gives one."""
    for jitter in _JITTERS:
        for axis in range(len(shifts)):
            for other in range(axis + 1):
                upper[other, axis] = seconds[axis, other] - shifts[axis] * shifts[other]
                factor[axis, other] = other == axis
            upper[axis, axis] += floor + jitter * seconds[axis, axis]
        if _eliminate(upper, factor):
            return True
    return False


@inline
def _eliminate(upper: Floats, lower: Floats) -> bool:
    """The row operations that leave a symmetric matrix's Cholesky factor, on another matrix too."""
    for axis in range(len(upper)):
        if not upper[axis, axis] > 0:
            return False
        pivot, right, left = math.sqrt(upper[axis, axis]), upper[axis], lower[axis, : axis + 1]
        for at in range(axis, len(right)):
            right[at] /= pivot
        for at in range(len(left)):
            left[at] /= pivot
        for row in range(axis + 1, len(upper)):
            _subtract(upper[row, row:], right[row], right[row:])
            _subtract(lower[row], right[row], left)
    return True


@inline
def _subtract(row: Floats, times: float, other: Floats) -> None:
    for at in range(len(other)):
        row[at] -= times * other[at]


@kernel
def converge(
    fitting: Fitting, rules: Rules, points: Floats, weights: Floats, is_hard: bool, found: Shares,
    room: Floats, stop: Ints,
) -> tuple[int, int, float, float]:  # fmt: skip
    """How the steps ended, their count, and the mean log-likelihoods before the last two."""
    mixture, steps, status = fitting.mixture, 0, DONE
    before = likelihood = -math.inf
    while steps < rules.iterations and status == DONE and not peek(stop, 0):
        expect(0, len(found.tiles), mixture, points, found)
        count = len(mixture.means)
        add_moments(0, count, mixture.means, found, weights, is_hard, fitting.moments, room)
        before, likelihood, total = likelihood, 0.0, 0.0
        for row in range(len(points)):
            likelihood += found.likelihoods[row] * weights[row]
            total += weights[row]
        likelihood, steps, status = likelihood / total, steps + 1, maximise(fitting, rules)
        if abs(likelihood - before) < rules.tolerance:
            break
    return status, steps, before, likelihood
