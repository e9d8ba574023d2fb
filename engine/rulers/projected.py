"""Euclidean neighbours in many dimensions, filtered by products of matrices in single precision.

Rows are turned onto their principal axes, and only as many are kept as rule out nearly all pairs.
A distance on some axes is never more than the whole one, and the filter allows for its own
rounding, so whatever passes is measured just as a box tree would, and nothing is missed. Blocks of
rows whose boxes are too far apart on the first axes are left out.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.kd_split import equal_parts
from shoal.engine.lanes import NARROW, fused, load_narrow, sum_of, zeros_narrow
from shoal.engine.metrics import Ball
from shoal.engine.rulers.questions import COUNT, NEAREST, Question, answer, is_open, is_wanted
from shoal.engine.rulers.things import Ruler, Things

_BLOCK = 384
_SAMPLED_ROWS = 1024
_BOXED_AXES = 16
_STRETCH = 64  # products that are tested at once
_MEASURING_COST = 25  # of a pair on one axis, against its product


class _Turned(NamedTuple):
    """The product of a row of `left` and one of `right` is half of what their total lacks."""

    left: Array
    right: Array
    lows: Floats  # of each block, on the group's axis and the first principal ones
    highs: Floats


class Projected(Ruler):
    def __init__(self, ball: Ball, sample: Floats, *, grouped: bool) -> None:
        self.grouped, self._ball = grouped, ball
        self._sample = sample[:: -(-len(sample) // _SAMPLED_ROWS), int(grouped) :]
        self._mean = self._sample.mean(axis=0)

    @cached_property
    def _basis(self) -> Floats:
        """[axis, kept axis], scaled so that the radius is 1."""
        centred = (self._sample - self._mean) / self._ball.radius
        half, axes = centred[::2], centred.shape[1]
        if axes <= len(half):
            basis = np.linalg.eigh(half.T @ half)[1][:, ::-1]
        else:
            basis = np.linalg.svd(half, full_matrices=False)[2].T
        rows = centred[1::2][:256]
        is_far, costs = _totals(rows) > 1, {}
        for kept in (14, 30, 46, 62, 94, 126, 190, 254, 382, 510):
            passing = np.mean((_totals(rows @ basis[:, :kept]) <= 1) & is_far)
            costs[min(kept, basis.shape[1])] = min(kept, axes) + _MEASURING_COST * axes * passing
        best = min(costs, key=costs.__getitem__)
        return (basis[:, :best] if costs[best] < axes else np.eye(axes)) / self._ball.radius

    def arranged(self, points: Floats) -> Ints:
        spots = self._spots(points, self._turned(points, _BOXED_AXES))
        return equal_parts(spots, max(1, len(points) // (_BLOCK // 4)))[0]

    def load(self, points: Floats) -> _Turned:
        turned = self._turned(points, None)
        spots, starts = (
            self._spots(points, turned[:, :_BOXED_AXES]),
            np.arange(0, len(points), _BLOCK),
        )
        squares, kept = np.einsum("ij,ij->i", turned, turned), turned.shape[1]
        halves = (0.5 + 1e-6 - squares * (1 - (kept + 8) * 2.0**-22)) / 2
        is_wild = ~(squares < 1e30)  # such a row passes with every other
        turned[is_wild], halves[is_wild] = 0, 1e31
        left, right = np.ones((2, len(points), kept + 2), np.float32)
        left[:, :kept] = right[:, :kept] = turned
        left[:, -1] = right[:, -2] = halves
        return _Turned(left, right, *(f.reduceat(spots, starts) for f in (np.minimum, np.maximum)))

    def search(self, asking: Things, among: Things, question: Question) -> None:
        own, theirs = asking.items, among.items
        is_halved = question.is_mutual and question.kind != NEAREST

        def run(block: int) -> None:
            start, room = block * _BLOCK, np.empty(_BLOCK * _BLOCK, np.float32)
            left = own.left[start : start + _BLOCK]
            with np.errstate(over="ignore"):
                gaps = np.maximum(theirs.lows - own.highs[block], own.lows[block] - theirs.highs)
                totals = np.square(gaps.clip(0)).sum(axis=1)[: block + 1 if is_halved else None]
            for other in np.argsort(totals)[: np.count_nonzero(totals <= 1 + 1e-6)].tolist():
                sides = [
                    question.own[at * _BLOCK :][:_BLOCK] for at in (block, other)[: 1 + is_halved]
                ]
                if question.stop[0] or (question.kind == COUNT and max(map(np.max, sides)) <= 0):
                    continue
                right = theirs.right[other * _BLOCK :][:_BLOCK]
                products = room[: len(left) * len(right)].reshape(len(left), len(right))
                np.matmul(left, right.T, out=products)
                is_both = is_halved and question.kind == COUNT and other != block
                _sift(question, asking.points, start, other * _BLOCK, products, is_both)

        with threadpool_limits(1, "blas"):
            list(asking.workspace.map(run, range(len(own.lows))[::-1]))

    def _turned(self, points: Floats, kept: int | None) -> Floats:
        basis = np.ascontiguousarray(self._basis[:, :kept])
        found = np.empty((len(points), basis.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for at in range(0, len(points), 4 * _BLOCK):
                some = slice(at, at + 4 * _BLOCK)
                np.matmul(points[some, int(self.grouped) :] - self._mean, basis, out=found[some])
        return found

    def _spots(self, points: Floats, turned: Floats) -> Floats:
        """Far rows are drawn in, which only makes boxes nearer, and their rounding harmless."""
        return np.column_stack(
            [points[:, : int(self.grouped)], np.nan_to_num(turned).clip(-1e6, 1e6)]
        )


def suits(ball: Ball, points: Floats) -> bool:
    """Single precision must be able to tell the radius from the spread of most rows."""
    sample = points[:: -(-len(points) // 64), -16:]
    return bool(np.median(np.abs(sample - sample[0]).max(axis=1)) < 20 * ball.radius)


def _totals(rows: Floats) -> Floats:
    squares = np.einsum("ij,ij->i", rows, rows)
    return np.asarray(squares[:, None] + squares - 2 * rows @ rows.T)


@kernel
def _sift(
    question: Question, points: Floats, first: int, other: int, products: Array, is_both: bool
) -> None:
    """With `is_both`, the other rows are counting these too."""
    for place, found in enumerate(products):
        row = first + place
        for start in range(0, len(found) if is_both or is_open(question, row) else 0, _STRETCH):
            stretch, passing = found[start : start + _STRETCH], 0
            for at in range(len(stretch)):
                passing += stretch[at] >= 0
            for at in range(len(stretch) if passing else 0):
                theirs = other + start + at
                if stretch[at] >= 0 and (
                    is_wanted(question, row, theirs) or (is_both and is_open(question, theirs))
                ):
                    total = _total(question, points[row], question.points[theirs])
                    if total <= question.ball.limit:
                        answer(question, row, theirs, total)
                        if is_both:
                            answer(question, theirs, row, total)


@inline
def _total(question: Question, a: Floats, b: Floats) -> float:
    """Summed axis by axis wherever its last digits could matter."""
    lanes, whole, total = zeros_narrow(), len(a) - len(a) % NARROW, 0.0
    for at in range(0, whole, NARROW):
        gaps = load_narrow(a, at) - load_narrow(b, at)
        lanes = fused(gaps, gaps, lanes)
    for at in range(whole, len(a)):
        total += (a[at] - b[at]) * (a[at] - b[at])
    total += sum_of(lanes)
    limit = question.ball.limit
    if total > limit * (1 + 1e-11) or (total < limit * (1 - 1e-11) and question.kind != NEAREST):
        return float(total)
    total = 0.0
    for at in range(len(a)):
        total += (a[at] - b[at]) * (a[at] - b[at])
    return total
