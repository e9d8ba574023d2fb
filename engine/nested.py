"""Methods that first build a *structure*, and then read clusters from it, as often as wanted.

A structure is a few named vectors, which a result stores. It is about *items*: the source's rows,
or sampled rows, or GRID's peaks. If they are not the rows, "places" has each row's item, from 1.
"""

import math

import numpy as np

from shoal.engine import dendrogram
from shoal.engine.arrays import Array, Floats
from shoal.engine.core_distances import core_totals
from shoal.engine.dendrogram import LEAF, Dendrogram
from shoal.engine.forest import Forest
from shoal.engine.labels import Extras, Labels, Structure, code_of
from shoal.engine.sampling import Sample
from shoal.engine.shuffle import scatter, sort_records
from shoal.engine.spanning import spanning_edges
from shoal.engine.spanning_search import GROUP, HIGH, LOW, TOTAL
from shoal.engine.spill import Spool, Vector
from shoal.engine.task import Task
lazy from shoal.engine.hierarchies import Nested


def cluster_nested(task: Task, asked: Nested) -> Labels:
    structure, facts = task.structure, {}
    if structure is None and (sample := Sample.of(task, asked)):
        structure, facts = sample.adapted.build(sample.task), sample.facts
        items = np.arange(1, sample.task.source.rows + 1)
        if "places" in structure:
            items = structure["places"].read(0, len(items))
        structure["places"] = sample.carried(items, 0)
    structure = structure or asked.build(task)
    task.workspace.progress.stage("Extracting clusters")
    task.workspace.tidy()
    labels = asked.extract(task, structure)
    if "places" in structure:
        places, extras = structure["places"], labels.measures
        measures = extras and Extras(extras.places, _by_place(task, extras.values, places))
        labels = labels._replace(codes=_by_place(task, labels.codes, places), measures=measures)
    k = getattr(asked, "n_clusters", None)
    if k and 0 < labels.parts < k:
        message = f"The tree gives only {labels.parts:,} of the {k:,} clusters asked for."
        labels = labels._replace(warnings=[message])
    reach = None, getattr(asked, "p", None)
    return asked.complete(task, labels._replace(structure=structure, reach=reach, facts=facts))


def _by_place(task: Task, values: Vector, places: Vector) -> Vector:
    """Items other than rows are few enough to be in memory."""
    known = np.insert(values.read(0, len(values)), 0, 0, axis=0)
    found = Vector(task.workspace, len(places), values.dtype)
    for start, block in places.windows():
        found.write(start, known[block])
    return found


def spanning_structure(task: Task, p: float | str | None, min_samples: int | None) -> Structure:
    """The single-link dendrogram of the rows, under mutual reachability if there are cores."""
    workspace, space = task.workspace, task.space
    ball, leaves = space.anywhere(p), Vector(workspace, task.source.rows, LEAF)
    edges = _edges(task, Forest.of(workspace, ball, task.source, space), min_samples, leaves)
    workspace.progress.stage("Building the tree")
    workspace.tidy()
    columns = [GROUP] * space.grouped + [TOTAL, LOW, HIGH]
    words = (block.take(columns, axis=1).view(np.uint64) for block in edges)  # none is negative

    def with_heights(block: Array) -> Floats:
        found = block.view(np.float64)[:, -3:]
        found[:, 0] = space.distances_of(ball, found[:, 0])
        return found

    tree = Dendrogram.of(workspace, leaves, map(with_heights, sort_records(workspace, words)))
    return {"leaves": leaves, "merges": tree.merges}


def _edges(task: Task, forest: Forest, min_samples: int | None, leaves: Vector) -> Spool[Floats]:
    """Also fills in the leaves, whose heights are the core distances."""
    if min_samples is None:
        for rows in task.source.scan():
            weights = np.ones(len(rows.numbers)) if rows.weights is None else rows.weights
            leaves.put_ascending(rows.numbers, dendrogram.leaves_of(weights))
        return spanning_edges(forest, None)
    cores = core_totals(forest, min_samples)

    def numbered(number: int) -> Floats:
        tile, heights = (
            forest[number],
            task.space.distances_of(forest.ball, forest.share(cores, number)),
        )
        own = dendrogram.leaves_of(tile.every_weight, np.nan_to_num(heights, posinf=0))
        return np.column_stack([tile.numbers, own])[: len(tile)]

    scatter(task.workspace, forest.map(numbered), leaves)
    return spanning_edges(forest, cores, duplicates_first=True)


def tree_of(task: Task, structure: Structure) -> Dendrogram:
    return Dendrogram(task.workspace, structure["leaves"], structure["merges"])


def from_nodes(
    task: Task, tree: Dendrogram, parts: Vector, count: int, shares: Vector | None = None
) -> Labels:
    """The labels of a dendrogram's leaves, from its nodes' parts. `shares` are probabilities."""
    names = ["probability"] * (shares is not None) + ["node"] * task.in_full
    size, places = len(tree.leaves), {name: at for at, name in enumerate(names)}
    codes, measures = (
        Vector(task.workspace, size),
        Vector(task.workspace, size, ("f8", (len(names),))),
    )
    for start, block in codes.windows():
        codes.write(start, code_of(parts.read(start, len(block))))
        columns = [] if shares is None else [shares.read(start, len(block))]
        columns += [np.arange(start, start + len(block), dtype=float)] * task.in_full
        if columns:
            measures.write(start, np.column_stack(columns))
    extras = Extras(dict(places), measures) if names else None
    return Labels(codes, count, tree=lambda: tree.nodes(parts), measures=extras, radii=math.inf)


def flat_cut(task: Task, tree: Dendrogram, k: int | None, height: float | str | None) -> Labels:
    level = None if height is None else task.space.level(height)
    return from_nodes(task, tree, *tree.cut(k, level, 0))
