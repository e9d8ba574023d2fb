"""Index-based sampling (Ester, Kriegel and Xu 1995), and carrying a sample's clusters to all rows.

The paper takes the most central row of each page. For a sample of another size, runs of nearby
pages are cut afresh into that many parts of equal counts. No random number is drawn.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.access import Box, Rows, bounds, joined
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.box_tree import BoxTree
from shoal.engine.cells import neighbours
from shoal.engine.declaration import Algorithm
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.kd_split import equal_parts
from shoal.engine.labels import ANCHOR, NOISE, Labels, code_of, is_core, part_of
from shoal.engine.metrics import Ball, anywhere
from shoal.engine.spill import Vector
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
lazy from shoal.engine.rulers.things import Things


def central_rows(rows: Rows, starts: Ints) -> Rows:
    """For each run of rows, the one nearest its mean, with the weight of the whole run."""
    counts = np.diff(starts)
    offsets = rows.points - rows.points[starts[:-1]].repeat(counts, axis=0)
    offsets -= (np.add.reduceat(offsets, starts[:-1]) / counts[:, None]).repeat(counts, axis=0)
    squares = np.einsum("ij,ij->i", offsets, offsets)
    is_least = squares == np.minimum.reduceat(squares, starts[:-1]).repeat(counts)
    ties = np.flatnonzero(is_least)
    chosen = ties[np.searchsorted(ties, starts[:-1])]
    weights = counts * 1.0 if rows.weights is None else np.add.reduceat(rows.weights, starts[:-1])
    return Rows(rows.points[chosen], rows.numbers[chosen], weights)


def draw(
    patches: Iterable[Rows], total: int, size: int, *, grouped: bool = False
) -> Iterable[Rows]:
    """Blocks of `size` rows in all, of the `total` in the patches; more where groups meet."""
    seen, carried = 0, None
    for patch in patches:
        before, seen = seen, seen + len(patch.points)
        share = min(size, total) * seen // total - min(size, total) * before // total
        if patch.weights is None:
            patch = patch._replace(weights=np.ones(len(patch.points)))
        patch = joined([patch, carried] if carried else [patch])
        order, starts = equal_parts(patch.points, max(share, 1))
        if grouped:
            parts = np.arange(len(starts) - 1).repeat(np.diff(starts))
            order = order[np.lexsort([patch.points[order, 0], parts])]
            starts = np.union1d(starts, np.flatnonzero(np.diff(patch.points[order, 0])) + 1)
        drawn = central_rows(patch.chosen(order), starts)
        # A patch that is due no row of its own hands its weight on to the next.
        carried = None if share or grouped else drawn
        if carried is None:
            yield drawn


def index_sample(
    workspace: Workspace, space: Space, patches: Iterable[Rows], total: int, size: int
) -> Rows:
    """`draw`, in one piece."""
    blocks, count = [], 0
    for block in draw(patches, total, size, grouped=space.grouped):
        blocks.append(block)
        count += len(block.points)
        if not workspace.affords(count * (32 * space.axes + 128)):
            raise InputError("the sample does not fit in memory; lower --sample or raise --memory")
    return joined(blocks)


@dataclass
class Sample:
    """A task's sample, as a task of its own."""

    whole: Task
    rows: Rows
    extent: Box
    adapted: Any  # the algorithm, with parameters that suit the sample
    reach: Ball | None

    @classmethod
    def of(cls, task: Task, algorithm: Algorithm) -> Sample | None:
        """A sample that would have every row is none."""
        if task.sample is None:
            return None
        total, patches = task.source.patches()
        if task.sample >= total:
            return None
        task.workspace.progress.stage("Sampling")
        boxes: list[Floats] = []

        def bounded(patch: Rows) -> Rows:
            boxes.extend(bounds(patch.points))
            return patch

        rows = index_sample(task.workspace, task.space, map(bounded, patches), total, task.sample)
        assert rows.weights is not None
        adapted = algorithm.on_sample(
            task.space, total / len(rows.points), float(rows.weights.mean())
        )
        return cls(task, rows, bounds(np.array(boxes)), *adapted)

    @property
    def task(self) -> Task:
        whole, count = self.whole, len(self.rows.points)
        renumbered = self.rows._replace(numbers=np.arange(count))
        source = whole.source.like(whole.space, count, lambda: [renumbered])
        return Task(whole.workspace, whole.space, source, whole.seed)

    @property
    def facts(self) -> dict[str, Any]:
        sample = {"rows": len(self.rows.points), "parameters": self.adapted.sampled_parameters}
        return {"exact": False, "sample": sample}

    def carried(self, values: Ints, otherwise: int, among: Mask | slice = slice(None)) -> Vector:
        """For every row, the value of the nearest sampled one in reach."""
        workspace, source, points = self.whole.workspace, self.whole.source, self.rows.points[among]
        space = self.whole.space
        if space.ruler is not None:
            sample: Any = Things.of(workspace, self.reach or space.anywhere(), space.ruler, points)
        elif self.reach is None:
            p = space.order(getattr(self.adapted, "p", None))
            sample = BoxTree(workspace, anywhere(p), points)
        else:
            sample = neighbours(workspace, self.reach, points, self.extent, grouped=space.grouped)
        found = np.append(values[among][sample.order], otherwise)

        def follow(rows: Rows) -> tuple[Ints, Ints]:
            index = sample.alike(rows.points)
            return rows.numbers[index.order], found[index.nearest(sample)]

        workspace.progress.stage("Labelling", source.rows)
        carried = Vector(workspace, source.rows)
        for numbers, block in workspace.map(follow, source.scan()):
            carried.put(numbers, block)
            workspace.progress.advance(len(block))
        return carried


def label_by_sample(task: Task, algorithm: Algorithm) -> Labels:
    """Every row joins the nearest sampled core row in reach."""
    if (sample := Sample.of(task, algorithm)) is None:
        return algorithm.label(task)
    labels: Labels = sample.adapted.label(sample.task)
    own = labels.codes.read(0, len(labels.codes))
    codes = sample.carried(code_of(part_of(own)), code_of(NOISE), is_core(own))
    anchors = sample.rows.numbers[is_core(own)]
    codes.put(anchors, codes.take(anchors) | ANCHOR)
    return Labels(codes, labels.parts, reach=labels.reach, facts=sample.facts)
