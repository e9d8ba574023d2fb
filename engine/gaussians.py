"""The kernels of a Gaussian mixture: rows' shares in its components, and the sums over them."""

import math
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.elementary import exponential
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import (
    WIDE,
    Lanes,
    aligned,
    fused,
    if_less,
    load_wide,
    store,
    sum_of,
    zeros_wide,
)
from shoal.engine.nearest import transpose

_FARTHEST = 1e308
_LOG_ROOT_TAU = math.log(math.tau) / 2


class Gaussians(NamedTuple):
    means: Floats
    factors: Floats  # [component, axis, axis or 1]: lower-triangular or diagonal; they whiten gaps
    offsets: Floats  # the log of the weight times the density at the mean
    barred: Floats


class Shares(NamedTuple):
    """Of some rows, in tiles."""

    tiles: Floats  # [tile, axis, lane]
    shares: Floats  # [tile, component, lane]
    best: Floats  # each row's likeliest component
    likelihoods: Floats  # as logarithms


def of(weights: Floats, means: Floats, factors: Floats, barred: Floats) -> Gaussians:
    mixture = Gaussians(means, factors, np.empty(len(means)), barred)
    set_offsets(mixture, weights)
    return mixture


def room_for(rows: int, components: int, axes: int) -> Shares:
    tiles = -(-rows // WIDE)
    lanes = aligned(tiles, axes, WIDE), aligned(tiles, components, WIDE)
    return Shares(*lanes, np.empty(tiles * WIDE), np.empty(tiles * WIDE))


def label(mixture: Gaussians, points: Floats, width: int) -> tuple[Ints, Floats, Floats]:
    """Each row's component, log-likelihood, and probability of that one and then of each."""
    count, (components, axes) = len(points), mixture.means.shape
    found = np.empty(count, np.int64), np.empty(count), np.zeros((count, width))
    _label(mixture, points, room_for(WIDE, components, axes), *found)
    return found


@kernel
def set_offsets(mixture: Gaussians, weights: Floats) -> None:
    for component, factor in enumerate(mixture.factors):
        peak = 0.0
        for axis in range(len(factor)):
            peak += math.log(factor[axis, axis if factor.shape[1] > 1 else 0]) - _LOG_ROOT_TAU
        mixture.offsets[component] = math.log(max(weights[component], 1e-300)) + peak


@inline
def _squares(mixture: Gaussians, component: int, tile: Floats) -> Lanes:
    """Of the Mahalanobis distances."""
    mean, factor, totals = mixture.means[component], mixture.factors[component], zeros_wide()
    for axis in range(len(mean)):
        if factor.shape[1] == 1:
            white = (load_wide(tile, axis * WIDE) - mean[axis]) * factor[axis, 0]
        else:
            white = zeros_wide()
            for other in range(axis + 1):
                gaps = load_wide(tile, other * WIDE) - mean[other]
                white = fused(gaps, factor[axis, other], white)
        totals = fused(white, white, totals)
    return min(totals, _FARTHEST)


@kernel
def expect(first: int, last: int, mixture: Gaussians, points: Floats, found: Shares) -> None:
    """The E step, for a range of tiles."""
    for tile in range(first, last):
        transpose(points, tile * WIDE, found.tiles[tile])
        shares, start = found.shares[tile], tile * WIDE
        top = lead = zeros_wide() - math.inf
        best = total = zeros_wide()
        for component in range(len(shares)):
            squares = _squares(mixture, component, found.tiles[tile])
            logs = fused(squares, -0.5, mixture.offsets[component])
            store(shares, component * WIDE, logs)
            top, logs = max(top, logs), logs + mixture.barred[component]
            best, lead = if_less(lead, logs, component, best), max(lead, logs)
        for component in range(len(shares)):
            densities = exponential(load_wide(shares, component * WIDE) - top)
            store(shares, component * WIDE, densities)
            total = total + densities
        scale = (zeros_wide() + 1.0) / total
        for component in range(len(shares)):
            store(shares, component * WIDE, load_wide(shares, component * WIDE) * scale)
        store(found.best, start, total)
        store(found.likelihoods, start, top)
        for row in range(start, start + WIDE):
            found.likelihoods[row] += math.log(found.best[row])
        store(found.best, start, best)


@kernel
def _label(
    mixture: Gaussians, points: Floats, room: Shares, clusters: Ints, likelihoods: Floats,
    probabilities: Floats,
) -> None:  # fmt: skip
    for start in range(0, len(points), WIDE):
        expect(0, 1, mixture, points[start : start + WIDE], room)
        for place in range(min(WIDE, len(points) - start)):
            row, best = start + place, int(room.best[place])
            clusters[row], likelihoods[row] = best, room.likelihoods[place]
            probabilities[row, 0] = room.shares[0, best, place]
            for component in range(min(probabilities.shape[1] - 1, len(mixture.means))):
                probabilities[row, 1 + component] = room.shares[0, component, place]


class Moments(NamedTuple):
    """Weighted sums of the gaps from each component's mean so far, which keeps their digits."""

    weights: Floats
    gaps: Floats
    products: Floats  # shaped as the factors


@kernel
def add_moments(
    first: int, last: int, means: Floats, found: Shares, weights: Floats, is_hard: bool,
    moments: Moments, room: Floats,
) -> None:  # fmt: skip
    """The M step's sums, for a range of components, a stretch of rows at a time.

    `room` is [axes + 2, stretch]. With `is_hard`, a row is wholly in its likeliest component.
    """
    axes, stretch = means.shape[1], room.shape[1]
    shares, weighted = room[axes], room[axes + 1]
    for start in range(0, len(weights), stretch):
        size = min(stretch, len(weights) - start)
        for component in range(first, last):
            total = zeros_wide()
            for at in range(0, size, WIDE):
                own = load_wide(found.shares[(start + at) // WIDE], component * WIDE)
                if is_hard:
                    own = if_less(abs(load_wide(found.best, start + at) - component), 0.5, 1.0, 0.0)
                own = own * load_wide(weights, start + at)
                store(shares, at, own)
                total = total + own
            if not sum_of(total):
                continue
            moments.weights[component] += sum_of(total)
            products = moments.products[component]
            for axis in range(axes):
                total = zeros_wide()
                for at in range(0, size, WIDE):
                    gaps = load_wide(found.tiles[(start + at) // WIDE], axis * WIDE)
                    gaps = gaps - means[component, axis]
                    store(room[axis], at, gaps)
                    gaps = gaps * load_wide(shares, at)
                    store(weighted, at, gaps)
                    total = total + gaps
                moments.gaps[component, axis] += sum_of(total)
                nearest = axis if products.shape[1] == 1 else 0
                for other in range(nearest, axis + 1):
                    total = zeros_wide()
                    for at in range(0, size, WIDE):
                        total = fused(load_wide(weighted, at), load_wide(room[other], at), total)
                    products[axis, other - nearest] += sum_of(total)
