"""BIRCH (Zhang, Ramakrishnan and Livny 1996): summarise the rows in one scan, and cluster that.

1. Each row goes down the CF-tree to its nearest leaf entry, which absorbs it if it stays within the
   threshold. A node that overflows splits around its farthest pair.
2. Whenever there are too many leaf entries, the threshold rises and they are put in a new tree.
3. Another method clusters the leaf entries, by their weights.
4. A second scan labels the rows by that method's model (see `partition`).

The paper's outlier handling and merging refinement are left out. The tree follows the order of
the rows. A stored tree takes more rows just as if they had come in the same scan.

A row costs height x branching x features. Memory is the tree, which spills. A tie goes to the first
entry.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shoal.engine import lottery
from shoal.engine.arrays import Floats
from shoal.engine.cf_nodes import CHILD, SQUARES, WEIGHT, Shape
from shoal.engine.cf_tree import UNLIMITED, CfTree
from shoal.engine.errors import InputError
from shoal.engine.lanes import WIDE
from shoal.engine.method import Method, method_for
from shoal.engine.models import Model
from shoal.engine.partitioners import Birch
from shoal.engine.scans import fold
from shoal.engine.slabs import UNWEIGHTED, Slab, Slabs, add_in_order, check_range
from shoal.engine.spill import Spool, rebatched

_USUAL_ENTRIES, _ENTRIES_PER_CLUSTER = 2048, 20
_FEWEST, _MOST = 0.5, 0.85  # of the limit, after a rebuild
_MERGING = 0.5  # the share of entries that the next threshold would let merge
_LEAST_RISE = 1.05
_MOST_TRIES = 8
_CONSULTED = 1 << 16


@dataclass
class BirchMethod(Method[Birch]):
    def __post_init__(self) -> None:
        asked, workspace, axes = self.asked, self.task.workspace, self.rows.axes
        width = max(asked.branching_factor, asked.leaf_capacity)
        shape = Shape(
            axes, width + -width % WIDE, asked.branching_factor, asked.leaf_capacity,
            asked.threshold_on == "diameter",
        )  # fmt: skip
        threshold = 0 if asked.threshold is None else self.task.space.ball(asked.threshold).radius
        self._tree = CfTree(workspace, shape, float(threshold))
        held = self._restore()
        self._absorb(held)
        entries = Slabs(workspace, self._entries(), axes, self._tree.entries)
        self._inner = method_for(self.task, asked.inner, entries, None, is_source=False)
        if asked.then == "em":  # the entries stand for rows that are spread around them
            self._inner.blur = self._squares / (axes * entries.spread.weight)
        self.facts |= {"exact": False, "tree": self._tree.facts | {"rows_kept": held}}

    @property
    def clustered(self) -> Slabs:
        return self._inner.clustered

    def draft(self, k: int) -> Model:
        return self._inner.draft(k)

    def finish(self, model: Model, k: int) -> Model:
        return self._inner.finish(model, k)

    def fit(self, k: int) -> Model:
        return self._inner.fit(k)

    def resume(self, model: Model, k: int) -> Model:
        return self._inner.resume(model, k)

    def nodes(self) -> Iterable[Floats]:
        return self._tree.nodes()

    def _restore(self) -> int:
        """Carry on with the earlier tree if its rows still lead. Returns how many it has."""
        if self.earlier is None:
            return 0
        fitted, nodes = self.earlier
        held = 0 if self.task.adds_rows else fitted.rows
        if held and lottery.fingerprint(self.rows, held) != fitted.fingerprint:
            return 0
        if fitted.facts["tree"]["shape"] != list(self._tree.shape):
            raise InputError("the tree was built with other parameters; call fit to start again")
        self._tree.restore(fitted.facts["tree"], nodes)
        return held

    def _absorb(self, held: int) -> None:
        asked, limit = self.asked, self.asked.max_entries or UNLIMITED
        if asked.max_entries is None and asked.threshold is None:
            limit = max(_USUAL_ENTRIES, _ENTRIES_PER_CLUSTER * asked.counts[-1])
        workspace, shows_rows = self.task.workspace, not self.task.space.grouped

        def add(state: tuple[CfTree, int], slab: Slab) -> tuple[CfTree, int]:
            tree, rest = state[0], slab[state[1] :]
            while len(rest):
                rest = rest[tree.insert(rest.points, rest.weights, UNWEIGHTED, limit) :]
                if tree.entries > limit:
                    _rebuild(tree, limit)
            workspace.progress.advance(len(slab) * shows_rows)
            return tree, max(0, state[1] - len(slab))

        self._tree, _ = fold(self.rows.kept, add, (self._tree, held))

    def _entries(self) -> Iterator[Slab]:
        self._squares, start = 0.0, 0
        for block in self._tree.leaf_entries():
            points = block[:, :WEIGHT].copy()
            if self.task.space.is_projected:
                points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-300)
            yield Slab.of(points, block[:, WEIGHT].copy(), start)
            self._squares = add_in_order(self._squares, block[:, SQUARES].copy())
            start += len(block)


def _rebuild(tree: CfTree, limit: int) -> None:
    """In many dimensions a small rise can merge everything, so such a one is cut back."""
    entries = Spool.of(tree.workspace, tree.leaf_entries())
    merging = np.sort(next(rebatched((e[:, CHILD] for e in entries), _CONSULTED)))
    merging = merging[merging < math.inf]
    guess = float(merging[int(_MERGING * len(merging))]) if len(merging) else 0
    low, high = tree.threshold, math.inf
    tree.threshold = max(guess, low * _LEAST_RISE, float(merging.max(initial=0)) * 1e-6, 1e-150)
    for attempt in range(UNLIMITED):
        check_range(tree.threshold * tree.threshold)
        tree.clear()
        for block in entries:
            weights, squares = block[:, WEIGHT].copy(), block[:, SQUARES].copy()
            tree.insert(block[:, :WEIGHT].copy(), weights, squares)
        if tree.entries > max(1, _MOST * limit):
            low = tree.threshold
        elif tree.entries < _FEWEST * limit and attempt < _MOST_TRIES:
            high = tree.threshold
        else:
            return
        if high == math.inf:
            tree.threshold *= _LEAST_RISE ** (2**attempt)
        else:
            tree.threshold = (low + high) / 2 if attempt < _MOST_TRIES else high
