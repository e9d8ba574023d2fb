"""Rulers, and `access.Neighbours` over any of them. Rows that are alike are measured once."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.distinct import numbers_of
from shoal.engine.metrics import Ball
from shoal.engine.rulers.questions import COUNT, LINK, NEAREST, Inquiry, Question, answer_block
from shoal.engine.workspace import Workspace

BLOCK = 512  # rows on each side of a block of distances
BLOCK_BYTES = 32 << 20

type Lookup = Callable[[int, int, Inquiry], float]
"""Answers for a range of asking rows. Returns its work, as the pairs that a scan does meanwhile."""

_NO_INTS = np.empty(0, np.int64)
_LOOKUP_GRAIN = 1024


class Ruler:
    """By default, it finds neighbours by a blocked scan."""

    grouped: bool
    handle = 0  # columns at the end of a point that do not tell rows apart
    bytes_per_row = 0  # that items take, roughly
    has_index = False
    horizon = math.inf  # the index finds no pair beyond this; all such are equally far

    @property
    def block(self) -> int:
        return max(1, min(BLOCK, BLOCK_BYTES // max(self.bytes_per_row, 1)))

    def load(self, points: Floats) -> Any:
        return points

    def measure(self, items: Any, others: Any) -> Floats:
        """[item, other], whatever their groups."""
        raise NotImplementedError

    def arranged(self, points: Floats) -> Ints | slice:
        """The order in which a search wants its rows."""
        return np.argsort(points[:, 0], kind="stable") if self.grouped else slice(None)

    def between(self, points: Floats, others: Floats) -> Floats:
        """[point, other], for rows of one group."""
        found = np.empty((len(points), len(others)))
        for at in range(0, len(others), self.block):
            loaded = self.load(others[at : at + self.block])
            for start in range(0, len(points), self.block):
                block = self.measure(self.load(points[start : start + self.block]), loaded)
                found[start : start + self.block, at : at + self.block] = block
        return found

    def blocks(self, points: Floats) -> list[Loaded]:
        starts = range(0, len(points), self.block)
        return [Loaded(self, start, points[start : start + self.block]) for start in starts]

    def lookup(self, items: Any, others: Any, radius: float) -> Lookup | None:
        """Through an index of the others, for reaches up to `radius`. None if it cannot help."""
        return None

    def search(self, asking: Things, among: Things, question: Question) -> None:
        if self.has_index and (
            lookup := self.lookup(asking.items, among.items, question.ball.radius)
        ):
            asking.workspace.split(lookup, len(asking.points), _LOOKUP_GRAIN, question)
            return
        others, eps = self.blocks(among.points), question.ball.radius

        def run(own: Loaded) -> None:
            for other in others:
                is_done = question.kind == COUNT and question.own[own.rows].max() <= 0
                if is_done or question.stop[0]:
                    return
                if question.kind == LINK and question.is_mutual and other.start > own.start:
                    return
                if (block := own.to(other)) is not None:
                    answer_block(question, own.start, other.start, block, eps)

        list(asking.workspace.map(run, self.blocks(asking.points)))


class Loaded:
    """A block of rows."""

    def __init__(self, ruler: Ruler, start: int, points: Floats) -> None:
        self.start, self.rows = start, slice(start, start + len(points))
        self._ruler, self._points = ruler, points
        self._groups = points[:, 0] if ruler.grouped else np.zeros(1)

    @cached_property
    def items(self) -> Any:
        return self._ruler.load(self._points)

    def to(self, other: Loaded) -> Floats | None:
        """The distances, which are infinite between groups; None if all are."""
        own, theirs = self._groups, other._groups
        if own.min() > theirs.max() or own.max() < theirs.min():
            return None
        block = self._ruler.measure(self.items, other.items)
        if np.ptp(own) or np.ptp(theirs):
            block[own[:, None] != theirs] = math.inf
        return block


class Things:
    """Implements `access.Neighbours`. `points` are the distinct ones, in the ruler's order."""

    def __init__(
        self, workspace: Workspace, ball: Ball, ruler: Ruler, order: Ints, points: Floats,
        kinds: Ints,
    ) -> None:  # fmt: skip
        self.workspace, self.ball, self.order, self.points = workspace, ball, order, points
        self._ruler, self._kinds = ruler, kinds
        self._firsts = np.flatnonzero(np.diff(kinds, prepend=-1))

    @classmethod
    def of(cls, workspace: Workspace, ball: Ball, ruler: Ruler, points: Floats) -> Self:
        identities = np.ascontiguousarray(points[:, : points.shape[1] - ruler.handle])
        kinds, firsts = numbers_of(identities.view(np.int64))
        del identities
        distinct = points if len(firsts) == len(points) else points.take(firsts, axis=0)
        arranged, places = np.arange(len(firsts))[ruler.arranged(distinct)], np.empty_like(firsts)
        places[arranged] = np.arange(len(firsts))
        order = arranged if distinct is points else places[kinds].argsort(kind="stable")
        return cls(workspace, ball, ruler, order, distinct.take(arranged, 0), places[kinds[order]])

    @cached_property
    def items(self) -> Any:
        return self._ruler.load(self.points)

    def select(self, mask: Mask, *, is_last_use: bool = False) -> Self:
        rows = np.flatnonzero(mask)
        is_first = np.diff(self._kinds[rows], prepend=-1) > 0
        points, kinds = self.points.take(self._kinds[rows[is_first]], 0), is_first.cumsum() - 1
        return type(self)(self.workspace, self.ball, self._ruler, rows, points, kinds)

    def alike(self, points: Floats) -> Self:
        return self.of(self.workspace, self.ball, self._ruler, points)

    def cliques(self) -> Ints:
        return self._kinds

    def count(self, other: Self, weights: Ints, lack: Ints) -> None:
        sums = np.bincount(other._kinds, weights if len(weights) else None, len(other.points))
        own = lack[self._firsts].astype(np.int64)
        self._ask(other, COUNT, own, np.minimum(sums, 2.0**52).astype(np.int64))
        lack[:] = np.maximum(own, 0)[self._kinds]

    def link(self, other: Self, units: Ints, other_units: Ints, parent: Ints) -> None:
        self._ask(other, LINK, units[self._firsts], other_units[other._firsts], parent)

    def nearest(self, other: Self) -> Ints:
        found = np.full(len(self.points), -1)
        self._ask(other, NEAREST, found)
        return np.asarray(np.append(other._firsts, -1)[found][self._kinds])

    def _ask(
        self, other: Self, kind: int, own: Ints, theirs: Ints = _NO_INTS, parent: Ints = _NO_INTS
    ) -> None:
        if len(self.points) and len(other.points):
            least, stop = np.empty(len(own) * (kind == NEAREST)), self.workspace.stop
            asked = kind, own, theirs, parent, least, other.points, self.ball, other is self, stop
            self._ruler.search(self, other, Question(*asked))
            self.workspace.check()
