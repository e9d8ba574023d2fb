"""Neighbours that only a slow test can tell: boxes find the candidates, and few are tested.

A row that has its weight, or a pair that is linked already, needs no test. Nor do two shapes that
have outermost vertices within eps of each other.
"""

import math
from typing import NamedTuple

import numpy as np

from shoal.engine.access import Window
from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.kd_split import equal_parts
from shoal.engine.metrics import Gates, is_within
from shoal.engine.rulers import questions
from shoal.engine.rulers.questions import LINK, NEAREST, Question, answer, is_open, is_wanted
from shoal.engine.rulers.things import Ruler, Things

_FAN = 8
_GRAIN = 4096
_FIRST_TESTS = 16  # of each row; the rest wait until those are answered
_PAIRS = 1 << 15


class Boxes(NamedTuple):
    """A tree whose first nodes are the rows, and whose last is the root."""

    lows: Floats
    highs: Floats
    children: Ints  # [node above the rows, 2]: a range of nodes
    vertices: Floats  # [row, vertex, axis]; there may be none


class _Pass(NamedTuple):
    window: Window
    gates: Gates
    sure: float  # vertices whose total is below this are neighbours
    start: int  # of each row's doubtful pairs, those from this place
    end: int


class BoxedRuler(Ruler):
    window: Window
    gates: Gates
    sure = -1.0

    def vertices(self, points: Floats) -> Floats:
        return np.empty((len(points), 0, 0))

    def test(self, points: Floats, others: Floats) -> Floats:
        """For each pair, infinity unless they are neighbours; else their distance."""
        raise NotImplementedError

    def arranged(self, points: Floats) -> Ints:
        return equal_parts(points.take(self.window.lows, axis=1), max(1, len(points) // _FAN))[0]

    def load(self, points: Floats) -> Boxes:
        lows, highs = ([points.take(side, axis=1)] for side in self.window[:2])
        children, first = list[Ints](), 0
        while not children or len(lows[-1]) > 1:
            starts, count = np.arange(0, len(lows[-1]), _FAN), len(lows[-1])
            children.append(first + np.column_stack([starts, np.minimum(starts + _FAN, count)]))
            lows.append(np.minimum.reduceat(lows[-1], starts))
            highs.append(np.maximum.reduceat(highs[-1], starts))
            first += count
        low, high, below = np.concatenate(lows), np.concatenate(highs), np.concatenate(children)
        return Boxes(low, high, below, self.vertices(points))

    def search(self, asking: Things, among: Things, question: Question) -> None:
        own, theirs, crowded = asking.items, among.items, np.zeros(1, np.int64)

        def run(first: int, last: int, each: _Pass) -> None:
            pairs, stack = (
                np.empty((2, _PAIRS + len(among.points)), np.int64),
                np.empty(256, np.int64),
            )
            while first < last and not question.stop[0]:
                first, count = _candidates(
                    first, last, question, each, asking.points, own, theirs, stack, pairs, crowded
                )
                for at in range(0, count, _PAIRS):
                    self._settle(question, asking.points, *pairs[:, at : min(at + _PAIRS, count)])

        sure = -1.0 if question.kind == NEAREST else self.sure
        for span in ((0, _FIRST_TESTS), (_FIRST_TESTS, 2**62)):
            if not span[0] or crowded[0]:
                each = _Pass(self.window, self.gates, sure, *span)
                asking.workspace.split(run, len(asking.points), _GRAIN, each)

    def _settle(self, question: Question, points: Floats, rows: Ints, others: Ints) -> None:
        wanted = np.empty(len(rows), bool)
        questions.mark_wanted(question, rows, others, wanted)
        if wanted.any():
            rows, others = rows[wanted], others[wanted]
            found = self.test(points[rows], question.points[others])
            near = found < math.inf
            questions.answer_pairs(question, rows[near], others[near], found[near])


@inline
def _meet(window: Window, own: Boxes, row: int, other: Boxes, node: int) -> bool:
    for axis in range(len(window.slacks)):
        below = other.lows[node, axis] - own.highs[row, axis]
        gap = max(below, own.lows[row, axis] - other.highs[node, axis])
        if gap - window.slacks[axis] > window.reach:
            return False
    return True


@inline
def _are_sure(sure: float, own: Floats, other: Floats) -> bool:
    for i in range(len(own)):
        for j in range(len(other)):
            total = 0.0
            for axis in range(own.shape[1]):
                total += (own[i, axis] - other[j, axis]) ** 2
            if total < sure:
                return True
    return False


@inline
def _pass_gates(gates: Gates, own: Floats, other: Floats) -> bool:
    for at, width in enumerate(gates.widths):
        if not is_within(own[gates.first + at], other[gates.first + at], width):
            return False
    return True


@kernel
def _candidates(
    first: int, last: int, question: Question, each: _Pass, points: Floats, own: Boxes,
    other: Boxes, stack: Ints, pairs: Ints, crowded: Ints,
) -> tuple[int, int]:  # fmt: skip
    """Answers what is sure, and lists what is not. Returns the next row, and the pairs' count."""
    count, size = 0, len(question.points)
    for row in range(first, last):
        if count >= _PAIRS:
            return row, count
        end = row if question.is_mutual and question.kind == LINK else size
        stack[0], top, place = len(other.lows) - 1, 1, 0
        while top and is_open(question, row):
            top -= 1
            start, stop = other.children[stack[top] - size]
            for node in range(start, stop if start >= size else min(stop, end)):
                if not _meet(each.window, own, row, other, node):
                    continue
                if node >= size:
                    stack[top], top = node, top + 1
                elif not _pass_gates(each.gates, points[row], question.points[node]):
                    continue
                elif _are_sure(each.sure, own.vertices[row], other.vertices[node]):
                    if not each.start:
                        answer(question, row, node, 0.0)
                else:
                    if each.start <= place < each.end and is_wanted(question, row, node):
                        pairs[0, count], pairs[1, count], count = row, node, count + 1
                    place += 1
        if place > each.end:
            crowded[0] = 1
    return last, count
