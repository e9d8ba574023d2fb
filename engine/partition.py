"""Running a method of k clusters: for each group, choose k, fit a model, and label the rows by it.

The source is scanned once, into `Slabs`. Drafts for all the values of k are scored in one more scan
of those, and the last scan labels and scores. A group whose rows have not changed keeps its model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine import lottery
from shoal.engine.agglomerative import CURE
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.errors import InputError
from shoal.engine.grouping import each_group
from shoal.engine.kmeans import MOST_VALUES
from shoal.engine.labels import CORE, NOISE, Extras, Labels, code_of
from shoal.engine.method import Earlier, Method, method_for
from shoal.engine.models import Assigned, Finder, Fitted, Model, Models
from shoal.engine.outcome import Outcome
from shoal.engine.partitioners import CLARANS, PAM, Partitioner
from shoal.engine.row_writer import RowWriter
from shoal.engine.scores import Scores, classic_silhouette, reading, sample_size
from shoal.engine.slabs import Slab, Slabs, check_range
from shoal.engine.spill import Spool, Vector, rebatched
from shoal.engine.task import Task
from shoal.engine.tree_models import Cuttable, Representatives


def partition(task: Task, asked: Partitioner) -> Labels:
    if task.sample and getattr(asked, "exact", False):
        raise InputError("--exact and --sample do not go together")
    if sum(min(k, task.source.rows) for k in asked.counts) * task.space.features > MOST_VALUES:
        what = "k" if len(asked.counts) == 1 else "the sum of the values of k"
        raise InputError(f"{what} times the number of features may be at most {MOST_VALUES:,}")
    workspace, models = task.workspace, Models.empty(task.workspace)
    most = max(1, min(asked.counts[-1], task.source.rows))
    writer = RowWriter(task, asked.adds if task.in_full else (), most)
    run = _Partition(task, asked, writer, models, Outcome(asked, task.space))
    finder = Finder(task.earlier or Models.empty(workspace))
    workspace.progress.stage("Clustering")
    with workspace.lending():
        for group, rows in each_group(task):
            found = finder.find(group)
            run.add(group, rows.with_some_weight(), Earlier(found, finder.nodes) if found else None)
    return run.labels()


@dataclass
class _Partition:
    task: Task
    asked: Partitioner
    writer: RowWriter
    models: Models
    outcome: Outcome
    parts: int = 0

    def __post_init__(self) -> None:
        workspace, self._adds = self.task.workspace, self.asked.adds
        self.places: dict[str, int | slice] = {
            name: place for place, name in enumerate(self.asked.figures)
        }
        if len(self.task.space.categories):
            self.places["modes"] = slice(len(self.places), None)
        if isinstance(self.asked, CURE):
            self.places["representatives"] = slice(len(self.places) - 1, None)
        self._has_medoids = isinstance(self.asked, PAM | CLARANS)
        self._medoids: Spool[Ints] = Spool(workspace)
        self._figures: Spool[Floats] = Spool(workspace)
        self._tree: Spool[Array] = Spool(workspace)

    def add(self, group: bytes, rows: Slabs, earlier: Earlier | None) -> None:
        task, before = self.task, self.models.nodes.rows
        fingerprint = lottery.fingerprint(rows, rows.rows) if task.in_full else 0
        is_same = earlier and task.in_full and earlier.fitted.fingerprint == fingerprint
        if earlier and task.recuts:
            model, facts, fingerprint = self._recut(earlier.fitted)
            nodes = earlier.nodes()
        elif earlier and is_same and task.space.shelf is None:
            model, facts, nodes = earlier.fitted.model, earlier.fitted.facts, earlier.nodes()
        else:
            is_source = not task.space.grouped
            method = method_for(task, self.asked, rows, task.sample, earlier, is_source=is_source)
            model, facts, nodes = self._fit(method, rows, earlier), method.facts, method.nodes()
        self.models.nodes.extend(nodes)
        scores, classic = self._label(rows, model)
        check_range(float(scores.costs.sum()))
        self.outcome.add(facts, scores, classic)
        parts = np.where(scores.rows > 0, self.parts + np.arange(len(model)), NOISE)
        count = self.models.nodes.rows - before
        self.models.fitted.append(Fitted(group, model, parts, rows.rows, fingerprint, facts, count))
        self._describe(model, scores, parts)
        self.parts += len(model)

    def _recut(self, fitted: Fitted) -> tuple[Model, dict[str, Any], int]:
        assert isinstance(fitted.model, Cuttable)
        k, height = self.asked.counts[0], getattr(self.asked, "distance_threshold", None)
        facts = fitted.facts | {"k": k, "scores": None}
        return fitted.model.cut(self.task, k, height), facts, fitted.fingerprint

    def _fit(self, method: Method[Any], rows: Slabs, earlier: Earlier | None) -> Model:
        counts, most = self.asked.counts, method.clustered.rows
        if self.task.adds_rows:
            rows = method.clustered
        elif earlier and earlier.fitted.facts["k"] in counts:
            method.facts |= {key: earlier.fitted.facts.get(key) for key in ("k", "scores")}
            return self._resume(method, earlier.fitted.model, min(method.facts["k"], most))
        counts = range(counts.start, min(counts.stop, most + 1, rows.rows // 2 + 1))
        if len(counts) < 2:
            is_forced = len(self.asked.counts) > 1  # too few rows to choose, so choose next time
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
        if not self.task.space.grouped:
            method.facts["scores"] = [
                {"k": k, "cost": float(s.costs.sum()), "bic": s.bic}
                | {"silhouette": s.silhouette, "reading": reading(s.silhouette)}
                for k, s in zip(counts, scores, strict=False)
            ]
        return method.finish(drafts[best], counts[best])

    def _resume(self, method: Method[Any], earlier: Model, k: int) -> Model:
        """The rows may have changed so much that a fresh start is clearly better."""
        model, facts = method.resume(earlier, k), dict(method.facts)
        if self.asked.finds_own_k or self.asked.has_tree or self.asked.is_ruled:
            return model
        draft = method.draft(k)
        kept, fresh = self._scores(method.clustered, [model, draft])
        if fresh.is_clearly_better(kept):
            return method.finish(draft, k)
        method.facts |= facts
        return model

    def _scores(self, rows: Slabs, models: list[Model]) -> list[Scores]:
        """In one scan. Threads share the models, so that each one's sums stay in order."""
        scores, workspace = list(map(Scores, models)), self.task.workspace

        def add(first: int, last: int, slab: Slab) -> None:
            for model, sums in zip(models[first:last], scores[first:last], strict=True):
                sums.add(model.assign(self.task.space, slab.points), slab.weights)

        for slab in rows:
            workspace.split(add, len(models), max(1, (1 << 14) // len(slab)), slab)
        return scores

    def _label(self, rows: Slabs, model: Model) -> tuple[Scores, float | None]:
        """The scores, and the classic silhouette."""
        space, scores = self.task.space, Scores(model)
        size = sample_size(space, rows.axes)
        draw, medoids = lottery.Lottery(size, self.task.seed), np.empty((0, 3), np.int64)

        for slab, found in self.writer.assigned(rows, model):
            if "node" in self._adds:
                found.measures[:, 1:] += self._tree.rows
            scores.add(found, slab.weights)
            draw.offer(draw.entries(slab, slab.weights))
            self.writer.write(slab.numbers, code_of(found.clusters + self.parts), found.measures)
            if self._has_medoids:
                medoids = _on_centres(medoids, slab, found)
        self._medoids.extend([medoids[:, 2].copy()])
        return scores, classic_silhouette(space, model, draw.winners(), is_all=rows.rows <= size)

    def _describe(self, model: Model, scores: Scores, parts: Ints) -> None:
        figures = {"cost": scores.costs, "silhouette": scores.silhouettes, "modes": model.centres}
        figures |= model.figures()
        if isinstance(self.asked, CURE) and isinstance(model, Representatives):
            figures["representatives"] = model.shown(self.task.space, self.asked.n_representatives)
        self._figures.append(np.column_stack([figures[name] for name in self.places]))
        if isinstance(model, Cuttable):
            self._tree.extend(model.nodes(self.task, self._tree.rows, parts))

    def labels(self) -> Labels:
        workspace, (codes, measures) = self.task.workspace, self.writer.finish()
        for numbers in rebatched(self._medoids, workspace.batch_rows):
            codes.put(numbers, codes.take(numbers) | CORE)
        width = next((block.shape[1] for block in self._figures), 0)
        figures, at = Vector(workspace, self.parts, ("f8", (width or 1,))), 0
        for block in rebatched(self._figures, figures.window):
            figures.write(at, block)
            at += len(block)
        return Labels(
            codes, self.parts, tree=self._tree.__iter__ if self.asked.has_tree else None,
            measures=measures,
            figures=Extras(self.places, figures), has_medoids=self._has_medoids, models=self.models,
            facts=self.outcome.facts(), warnings=list(self.outcome.warnings()),
        )  # fmt: skip


def _on_centres(known: Ints, slab: Slab, found: Assigned) -> Ints:
    """For each cluster, the (cluster, key, number) of the row on its centre with the least key."""
    rows = np.flatnonzero(found.own == 0)
    more = np.column_stack([found.clusters[rows], slab.keys[rows], slab.numbers[rows]])
    known = np.concatenate([known, more])
    known = known[np.lexsort([known[:, 1], known[:, 0]])]
    return known[np.diff(known[:, 0], prepend=-1) > 0]
