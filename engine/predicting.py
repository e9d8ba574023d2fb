"""Labelling new rows by a fitted model, or by the anchors of a density-based result."""

from collections.abc import Iterator, Sequence
from functools import partial, singledispatch
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.access import Pages, Rows
from shoal.engine.arrays import Floats, Ints
from shoal.engine.clique import Units
from shoal.engine.dbscan import Attachments, chunk_size
from shoal.engine.density import Density
from shoal.engine.features import Space
from shoal.engine.forest import Forest, Tile, by_node
from shoal.engine.grouping import over_groups
from shoal.engine.halo import Halo, over_tiles
from shoal.engine.labels import NOISE, Labels, code_of
from shoal.engine.models import Finder, Fitted, Model, Models
from shoal.engine.row_writer import Labelled, RowWriter, assigned
from shoal.engine.scores import Scores
from shoal.engine.shuffle import scatter
from shoal.engine.slabs import Slabs
from shoal.engine.spanning import nothing_found, search_tile, side_of
from shoal.engine.spanning_search import Side
from shoal.engine.spill import Vector
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace


class Radii(NamedTuple):
    """How far a new row may be from a row of each cluster. With no ids, there is one for all."""

    ids: Ints
    values: Floats

    @classmethod
    def by_id(cls, radii: Floats | float, ids: Vector) -> Radii:
        if isinstance(radii, float):
            return cls(np.empty(0, np.int64), np.array([radii]))
        own = ids.read(0, len(radii))
        return cls(np.sort(own), np.append(radii[own.argsort()], 0))

    def of(self, ids: Ints) -> Floats:
        return self.values[np.searchsorted(self.ids, ids)]


class _Predicted(Labelled):
    def __init__(
        self, space: Space, width: int, is_scored: bool, _: bytes, rows: Slabs,
        fitted: Fitted | None,
    ) -> None:  # fmt: skip
        self.unknown, self.sums = rows.rows * (fitted is None), dict[int, Floats]()
        if fitted is None:
            self.pieces = ()
        elif isinstance(fitted.model, Units):
            self.pieces = fitted.model.lowest(rows, fitted.parts)
        else:
            self.pieces = self._pieces(space, width, is_scored, rows, *fitted.predictor())

    def _pieces(
        self, space: Space, width: int, is_scored: bool, rows: Slabs, model: Model, parts: Ints
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        scores = Scores(model)
        for slab, found, _ in assigned(space, rows, model, width, len):
            if is_scored:
                scores.add(found, slab.weights)
            yield slab.numbers, parts[found.clusters], found.measures
        if is_scored:
            figures = np.column_stack([scores.weights, scores.costs, scores.silhouette_sums])
            self.sums = dict(zip(parts.tolist(), figures, strict=True))


def by_models(
    task: Task, models: Models, measures: Sequence[str], most: int | None = None,
    sums: dict[int, Floats] | None = None,
) -> Labels:  # fmt: skip
    """Rows of a group that has no model are skipped. Codes have the models' own parts.

    `sums` gets each part's weight, cost and sum of silhouettes.
    """
    most = most or max((len(fitted.model) for fitted in models.fitted), default=1)
    writer, unknown = RowWriter(task, measures, most), 0
    label = partial(_Predicted, task.space, writer.width, sums is not None)
    for group in over_groups(task, Finder(models).find, label):
        for numbers, parts, values in group.pieces:
            writer.write(numbers, code_of(parts), values)
        unknown += group.unknown
        if sums is not None:
            sums.update(group.sums)
    codes, extras = writer.finish()
    return Labels(codes, 0, measures=extras, facts={"unknown": unknown})


def by_rows(task: Task, rows: int, reach: Sequence[Any], radii: Radii | None) -> Labels:
    """`reach` is an eps and a p."""
    if radii is None:
        return by_anchors(task, reach, rows)
    return by_nearest(task, reach[1], rows, radii)


def by_anchors(task: Task, reach: Sequence[Any], rows: int) -> Labels:
    """Each row joins its nearest anchor in the ball, as a border row joins a core row.

    The source has the `rows` to label, with NOISE for weights, and then the anchors, with their
    parts for weights.
    """
    density, codes = (
        task.space.density(reach[0], reach[1], 1, is_predicting=True),
        Vector(task.workspace, rows),
    )
    pages = task.source.pages(density.bytes_per_row(task.space.axes))
    pairs = over_tiles(task.workspace, pages, density, partial(_attached, task.workspace, density))
    scatter(task.workspace, pairs, codes)
    return Labels(codes, 0)


def _attached(workspace: Workspace, density: Density, pages: Pages, tile: range) -> Ints:
    """The (source row, code) of each of a tile's rows that is no anchor."""

    def parts_of(rows: Rows) -> Ints:
        return np.asarray(rows.weights, np.int64)

    own = pages.read(tile)
    asking = own.chosen(parts_of(own) == NOISE)
    if not len(asking.points):
        return np.empty((0, 2), np.int64)
    index = density.index(workspace, own._replace(weights=None), asking.points)
    found = Attachments(index, asking.points, parts_of(asking))
    halo = (chunk.rows for chunk in Halo(pages, tile, density).chunks(chunk_size(own)))
    for rows in chain([own], halo):
        anchors = rows.chosen(parts_of(rows) != NOISE)
        found.offer(anchors.points, parts_of(anchors))
    return np.column_stack([asking.numbers[index.order], code_of(found.parts)])


def by_nearest(task: Task, p: float | str | None, rows: int, radii: Radii) -> Labels:
    """Each row takes the label of its nearest anchor, if that is within the label's radius.

    The source is as for `by_anchors`, but anchors may be noise. A tie goes to the first.
    """
    space, codes = task.space, Vector(task.workspace, rows)
    forest = Forest.of(task.workspace, space.anywhere(p), task.source, space)

    def attached(number: int) -> Ints:
        tile = forest[number]
        limits = np.where(tile.numbers >= rows, -1, forest.ball.limit)
        best = np.full((3, len(tile.numbers)), np.inf)
        for other in map(forest.__getitem__, forest.within(tile.tree, lambda _: limits)):
            totals, nearest = nearest_anchors(forest, tile, other, rows, limits)
            new = np.array([totals, other.numbers[nearest], other.weights[nearest]])
            wins = (new[0] < best[0]) | ((new[0] == best[0]) & (new[1] < best[1]))
            best[:, wins] = new[:, wins]
        parts = np.where(best[0] < np.inf, best[2], NOISE).astype(np.int64)
        parts[space.distances_of(forest.ball, best[0]) > radii.of(parts)] = NOISE
        pairs = np.column_stack([tile.numbers.astype(np.int64), code_of(parts)])[: len(tile)]
        return pairs[pairs[:, 0] < rows]

    scatter(task.workspace, forest.map(attached), codes)
    return Labels(codes, 0)


@singledispatch
def nearest_anchors(
    forest: Forest, tile: Tile, other: Tile, first: int, limits: Floats
) -> tuple[Floats, Ints]:
    """Each row's total to another tile's nearest that is numbered from `first`, and its place."""

    def side(tile: Tile) -> Side:
        is_anchor = tile.numbers >= first
        firsts = by_node(tile.tree, np.where(is_anchor, tile.numbers, np.inf))
        return side_of(tile, is_anchor.astype(float))._replace(least_numbers=firsts)

    found = nothing_found(np.full(len(limits), -1.0))
    search_tile(forest, tile, side(tile), other, side(other), np.arange(len(limits)), limits, found)
    return found.totals, found.rows
