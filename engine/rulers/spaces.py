"""The spaces whose rows a ruler measures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xxhash

from shoal.engine import statistics
from shoal.engine.access import Rows, Window
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.declaration import DOCUMENTS, function_named
from shoal.engine.density import Density
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.metrics import GROUP_GAP, Ball, Chebyshev
from shoal.engine.rulers import sparse
from shoal.engine.rulers.gower import ABSENT, Gower
from shoal.engine.rulers.own import OwnDistance
from shoal.engine.rulers.sparse import TOKEN, SparseRuler, Vocabulary
from shoal.engine.rulers.things import BLOCK, Ruler
from shoal.engine.shelf import HANDLE, Shelf
lazy from shoal.engine.rulers.predicates import OwnPredicate

SPARSE_FEATURES = 3 + HANDLE
MOST_TERMS = 2_000_000

_LOADED_ROWS = 4096


@dataclass(frozen=True)
class RuledSpace(Space):
    """No box bounds its distances, so every tile is in reach of every other of its group."""

    @cached_property
    def ruler(self) -> Ruler:
        if self.metric == "hamming":
            return SparseRuler(sparse.MATCHING, self.grouped)
        return OwnDistance(self.grouped, function_named(self.metric))

    @cached_property
    def categories(self) -> Ints:
        """No method sees them as such."""
        return np.empty(0, np.int64)

    @property
    def dimensions(self) -> int:
        return 2

    @property
    def is_placed(self) -> bool:
        return False

    def ball(self, eps: float | str, p: float | str | None = None) -> Ball:
        return Ball(Chebyshev(), float(eps), float(eps), False)

    def anywhere(self, p: float | str | None = None) -> Ball:
        return Ball(Chebyshev(), GROUP_GAP / 2, GROUP_GAP / 2, False)

    def density(
        self,
        eps: float | str | None,
        p: float | str | None,
        need: float,
        *,
        is_predicting: bool = False,
    ) -> Density:
        groups = np.arange(int(self.grouped))
        window = Window(groups, groups, np.zeros(len(groups)), 0.0)
        ball = self.anywhere() if eps is None else self.ball(eps)
        return Density(ball, need, self.grouped, window, self.ruler)

    def measure(self, p: float = 2, gamma: float = 1) -> Any:
        return self.alone.ruler

    def means(self, points: Floats, weights: Floats, owners: Ints) -> Floats:
        """Each cluster's medoid stands in."""
        medoids, ruler = [], self.alone.ruler
        assert ruler is not None
        for members in (np.flatnonzero(owners == each) for each in range(owners.max() + 1)):
            own, shares = points[members], weights[members]
            costs = [
                ruler.between(own[at : at + BLOCK], own) @ shares
                for at in range(0, len(own), BLOCK)
            ]
            medoids.append(members[np.concatenate(costs).argmin()])
        return points[medoids]


@dataclass(frozen=True)
class GowerSpace(RuledSpace):
    """A row with some values missing is kept. The scale is each number's range."""

    @cached_property
    def ruler(self) -> Ruler:
        return Gower(self.grouped, np.where(self.fit.is_category or False, 1e300, 1.0))

    def fitted(self, blocks: Iterable[Block], scale: str, missing: str | None) -> Self:
        space = Space.fitted(self, blocks, "none", missing)
        if not any(blocks):
            return space
        low, high = statistics.extent(lambda: (space.scaled(block.values) for block in blocks))
        is_plain = np.array(self.fit.is_category) | ~(high > low)
        low, spread = np.where(is_plain, 0, low), np.where(is_plain, 1, high - low)
        return replace(space, fit=replace(space.fit, shift=low.tolist(), scale=spread.tolist()))

    def points(self, values: Floats) -> Floats:
        points = self.scaled(values)
        gaps = np.isnan(points)
        is_skipped = gaps.any(axis=1) if self.options.get("missing") == "skip" else gaps.all(axis=1)
        return np.where(gaps & ~np.asarray(is_skipped)[:, None], ABSENT, points)

    def summarised(self, values: Floats) -> Floats:
        return np.nan_to_num(self.filled(values), nan=math.inf)


@dataclass(frozen=True)
class SparseSpace(RuledSpace):
    """Of sets or documents. The features are a row's count of tokens, two hashes and a handle."""

    @cached_property
    def ruler(self) -> Ruler:
        form = sparse.COSINE if self.metric == DOCUMENTS else sparse.JACCARD
        return SparseRuler(form, self.grouped, self.shelf, self.vocabulary)

    @property
    def paged_axes(self) -> Ints:
        return np.array([0, 2] if self.grouped else [1])

    @property
    def handle(self) -> slice:
        return slice(SPARSE_FEATURES - HANDLE, SPARSE_FEATURES)

    def fitted(self, blocks: Iterable[Block], scale: str, missing: str | None) -> Self:
        """The idf is scikit-learn's smooth one."""
        if not self.options.get("idf"):
            return self
        assert self.shelf is not None
        tokens, counts, held, documents = np.empty(0, np.int64), np.empty(0), list[Ints](), 0

        def settle() -> tuple[Ints, Floats]:
            found, places = np.unique(np.concatenate([tokens, *held]), return_inverse=True)
            if len(found) > MOST_TERMS:
                raise InputError(f"--idf takes at most {MOST_TERMS:,} distinct terms")
            held.clear()
            each = np.append(counts, np.ones(len(places) - len(counts)))
            return found, np.asarray(np.bincount(places, each), float)

        for block in blocks:
            usable = self.prepare(block, 0).points
            documents += len(usable)
            for at in range(0, len(usable), _LOADED_ROWS):
                held.append(
                    self.shelf.take(usable[at : at + _LOADED_ROWS])[0].view(TOKEN)["token"].copy()
                )
                if sum(map(len, held)) > max(len(tokens) // 2, 1 << 18):
                    tokens, counts = settle()
        tokens, counts = settle()
        weights = 1 + np.log((1 + documents) / (1 + np.append(counts[counts > 1], 1)))
        return replace(self, vocabulary=Vocabulary(tokens[counts > 1], weights))

    def summarised(self, values: Floats) -> Floats:
        return values * ([1] * (SPARSE_FEATURES - HANDLE) + [0] * HANDLE)


def sparse_features(shelf: Shelf, entries: Array, counts: Ints) -> Floats:
    """Put rows of TOKEN on a shelf. A row with none is missing."""
    data, edges = entries.tobytes(), (np.append(0, counts.cumsum()) * TOKEN.itemsize).tolist()
    rows = map(memoryview(data).__getitem__, map(slice, edges, edges[1:]))
    words = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, rows)), "<u8").reshape(-1, 2)
    features = np.column_stack([counts, words >> 12, shelf.put(data, counts * TOKEN.itemsize)])
    features[counts == 0] = np.nan
    return np.asarray(features, float)


@dataclass(frozen=True)
class PredicateSpace(Space):
    """Of numbers, with a user's own predicate. A point also has the row's values and number."""

    @property
    def axes(self) -> int:
        return super().axes + self.features + 1

    @property
    def paged_axes(self) -> Ints:
        return np.arange(min(super().axes, 8))

    def prepare(self, block: Block, start: int, groups: Ints | None = None) -> Rows:
        rows = super().prepare(block, start, groups)
        values = self.filled(block.values)[rows.numbers - start]
        return rows._replace(points=np.column_stack([rows.points, values, rows.numbers]))

    def density(
        self,
        eps: float | str | None,
        p: float | str | None,
        need: float,
        *,
        is_predicting: bool = False,
    ) -> Density:
        ball, axes = None if eps is None else self.ball(eps, p), super().axes
        first = self.grouped + len(self.gates)
        boxed = np.arange(first if ball is None else min(axes, first + 4))
        gates, reach = self.scaled_gates, ball.radius if ball else 0.0
        window = Window(boxed, boxed, gates.slacks(len(boxed)), reach * (1 + 1e-9))
        function: Any = function_named(self.options["predicate"])
        ruler = OwnPredicate(
            self.grouped,
            window,
            gates,
            ball,
            slice(first, axes),
            self.features,
            function,
            is_predicting,
        )
        return Density(self.ball(eps or 0.0), need, self.grouped, window, ruler)
