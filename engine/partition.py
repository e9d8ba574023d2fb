"""Running a method of k clusters: the groups' models, labels and figures, as one result."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shoal.engine.agglomerative import CURE
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.errors import InputError
from shoal.engine.group_fit import GroupFit
from shoal.engine.grouping import over_groups
from shoal.engine.kmeans import MOST_VALUES
from shoal.engine.labels import CORE, NOISE, Extras, Labels, code_of
from shoal.engine.method import Earlier
from shoal.engine.models import Finder, Model, Models
from shoal.engine.outcome import Outcome
from shoal.engine.partitioners import Partitioner
from shoal.engine.row_writer import RowWriter
from shoal.engine.scores import Scores
from shoal.engine.slabs import check_range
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

    def earlier(group: bytes) -> Earlier | None:
        if (found := finder.find(group)) is None:
            return None
        return Earlier(found, Spool.of(workspace, finder.nodes()))

    source = task.source.like(task.space, 0, tuple) if workspace.crew else task.source
    fit = partial(GroupFit, replace(task, source=source, earlier=None), asked, writer.width)
    workspace.progress.stage("Clustering")
    with workspace.lending():
        for group in over_groups(task, earlier, fit):
            run.add(group)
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
        self._has_medoids = self.asked.has_medoids
        self._medoids: Spool[Ints] = Spool(workspace)
        self._figures: Spool[Floats] = Spool(workspace)
        self._tree: Spool[Array] = Spool(workspace)

    def add(self, group: GroupFit) -> None:
        fitted, before = group.fitted, self.models.nodes.rows
        self.models.nodes.extend(group.nodes)
        for numbers, clusters, measures in group.pieces:
            if "node" in self._adds:
                measures[:, 1:] += self._tree.rows
            self.writer.write(numbers, code_of(clusters + self.parts), measures)
        self._medoids.extend([group.medoids])
        check_range(float(group.scores.costs.sum()))
        self.outcome.add(fitted.facts, group.scores, group.classic)
        fitted.parts = np.where(
            group.scores.rows > 0, self.parts + np.arange(len(fitted.model)), NOISE
        )
        fitted.nodes = self.models.nodes.rows - before
        self.models.fitted.append(fitted)
        self._describe(fitted.model, group.scores, fitted.parts)
        self.parts += len(fitted.model)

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
