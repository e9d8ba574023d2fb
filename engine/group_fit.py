"""One group under a method of k clusters: choose k, fit a model, and label the rows by it.

Drafts for all the values of k are scored in one scan, and the last scan labels and scores. A group
whose rows have not changed keeps its model.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shoal.engine import lottery
from shoal.engine.arrays import Floats, Ints
from shoal.engine.method import Earlier, Method, method_for
from shoal.engine.models import Assigned, Fitted, Model
from shoal.engine.partitioners import Partitioner
from shoal.engine.row_writer import Labelled, assigned
from shoal.engine.scans import folds
from shoal.engine.scores import Scores, classic_silhouette, reading, sample_size
from shoal.engine.slabs import Slab, Slabs
from shoal.engine.task import Task
from shoal.engine.tree_models import Cuttable

_SHARED_ROWS = 1 << 13  # in a slab, for threads to score models side by side


class GroupFit(Labelled):
    """`scores`, `classic` and `medoids` are known once the pieces have been taken."""

    def __init__(
        self, task: Task, asked: Partitioner, width: int, group: bytes, rows: Slabs,
        earlier: Earlier | None,
    ) -> None:  # fmt: skip
        self._task, self._asked, rows = task, asked, rows.with_some_weight()
        fingerprint = lottery.fingerprint(rows, rows.rows) if task.in_full else 0
        is_same = earlier and task.in_full and earlier.fitted.fingerprint == fingerprint
        if earlier and task.recuts:
            model, facts, fingerprint = self._recut(earlier.fitted)
            nodes = earlier.nodes
        elif earlier and is_same and task.space.shelf is None:
            model, facts, nodes = earlier.fitted.model, earlier.fitted.facts, earlier.nodes
        else:
            is_source = not task.space.grouped
            method = method_for(task, asked, rows, task.sample, earlier, is_source=is_source)
            model, facts, nodes = self._fit(method, rows, earlier), method.facts, method.nodes()
        self.fitted = Fitted(group, model, np.empty(0, np.int64), rows.rows, fingerprint, facts)
        self.nodes: Iterable[Floats] = nodes
        self.pieces = self._labelled(rows, model, width)

    def __getstate__(self) -> dict[str, Any]:
        self.nodes = list(self.nodes)
        return super().__getstate__()

    def _recut(self, fitted: Fitted) -> tuple[Model, dict[str, Any], int]:
        assert isinstance(fitted.model, Cuttable)
        k, height = self._asked.counts[0], getattr(self._asked, "distance_threshold", None)
        facts = fitted.facts | {"k": k, "scores": None}
        return fitted.model.cut(self._task, k, height), facts, fitted.fingerprint

    def _fit(self, method: Method[Any], rows: Slabs, earlier: Earlier | None) -> Model:
        counts, most = self._asked.counts, method.clustered.rows
        if self._task.adds_rows:
            rows = method.clustered
        elif earlier and earlier.fitted.facts["k"] in counts:
            method.facts |= {key: earlier.fitted.facts.get(key) for key in ("k", "scores")}
            return self._resume(method, earlier.fitted.model, min(method.facts["k"], most))
        counts = range(counts.start, min(counts.stop, most + 1, rows.rows // 2 + 1))
        if len(counts) < 2:
            is_forced = len(self._asked.counts) > 1  # too few rows to choose, so choose next time
            method.facts["k"] = None if is_forced else counts.start
            return method.fit(min(counts.start, most))
        drafts = [method.draft(counts.start)]
        for k in counts[1:]:
            if len(draft := method.draft(k)) == len(drafts[-1]) == k - 1:
                break  # there are no more distinct rows
            drafts.append(draft)
        scores = self._scores(rows, drafts)
        ranks = [-(s.silhouette or 0) if s.bic is None else s.bic for s in scores]
        best = ranks.index(min(ranks))
        method.facts["k"] = counts[best]
        if not self._task.space.grouped:
            method.facts["scores"] = [
                {"k": k, "cost": float(s.costs.sum()), "bic": s.bic}
                | {"silhouette": s.silhouette, "reading": reading(s.silhouette)}
                for k, s in zip(counts, scores, strict=False)
            ]
        return method.finish(drafts[best], counts[best])

    def _resume(self, method: Method[Any], earlier: Model, k: int) -> Model:
        """The rows may have changed so much that a fresh start is clearly better."""
        model, facts = method.resume(earlier, k), dict(method.facts)
        if self._asked.finds_own_k or self._asked.has_tree or self._asked.is_ruled:
            return model
        draft = method.draft(k)
        kept, fresh = self._scores(method.clustered, [model, draft])
        if fresh.is_clearly_better(kept):
            return method.finish(draft, k)
        method.facts |= facts
        return model

    def _scores(self, rows: Slabs, models: list[Model]) -> list[Scores]:
        """In one scan. Threads share the models, so that each one's sums stay in order."""
        space, workspace = self._task.space, self._task.workspace

        def add(scores: Scores, slab: Slab) -> Scores:
            scores.add(scores.model.assign(space, slab.points), slab.weights)
            return scores

        run = workspace.map if rows.rows >= _SHARED_ROWS else map
        return folds(rows.kept, add, list(map(Scores, models)), run)

    def _labelled(
        self, rows: Slabs, model: Model, width: int
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        space, size = self._task.space, sample_size(self._task.space, rows.axes)
        draw, medoids = lottery.Lottery(size, self._task.seed), np.empty((0, 3), np.int64)
        self.scores = Scores(model)
        for slab, found, entries in assigned(
            space, rows, model, width, lambda slab: draw.entries(slab, slab.weights)
        ):
            self.scores.add(found, slab.weights)
            draw.offer(entries)
            if self._asked.has_medoids:
                medoids = _on_centres(medoids, slab, found)
            yield slab.numbers, found.clusters, found.measures
        self.medoids = medoids[:, 2].copy()
        self.classic = classic_silhouette(space, model, draw.winners(), is_all=rows.rows <= size)


def _on_centres(known: Ints, slab: Slab, found: Assigned) -> Ints:
    """For each cluster, the (cluster, key, number) of the row on its centre with the least key."""
    rows = np.flatnonzero(found.own == 0)
    more = np.column_stack([found.clusters[rows], slab.keys[rows], slab.numbers[rows]])
    known = np.concatenate([known, more])
    known = known[np.lexsort([known[:, 1], known[:, 0]])]
    return known[np.diff(known[:, 0], prepend=-1) > 0]
