"""Labelling new rows by a fitted model, or by the anchors of a density-based result."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from shoal.engine.access import Pages, Rows, bounds
from shoal.engine.arrays import Ints
from shoal.engine.cells import neighbours
from shoal.engine.dbscan import Attachments, bytes_per_row, chunk_size
from shoal.engine.grouping import each_group
from shoal.engine.halo import Halo
from shoal.engine.labels import NOISE, Labels, code_of
from shoal.engine.metrics import Ball
from shoal.engine.models import Finder, Models
from shoal.engine.row_writer import RowWriter
from shoal.engine.shuffle import scatter
from shoal.engine.spill import Vector
from shoal.engine.task import Task


def by_models(task: Task, models: Models, measures: Sequence[str]) -> Labels:
    """Rows of a group that has no model are skipped. Codes have the models' own parts."""
    most = max((len(fitted.model) for fitted in models.fitted), default=1)
    writer, finder, unknown = RowWriter(task, measures, most), Finder(models), 0
    for group, rows in each_group(task):
        if (fitted := finder.find(group)) is None:
            unknown += rows.rows
            continue
        model, parts = fitted.predictor()
        for slab, found in writer.assigned(rows, model):
            writer.write(slab.numbers, code_of(parts[found.clusters]), found.measures)
    codes, extras = writer.finish()
    return Labels(codes, 0, measures=extras, facts={"unknown": unknown})


def by_anchors(task: Task, ball: Ball, rows: int) -> Labels:
    """Each row joins its nearest anchor in the ball, as a border row joins a core row.

    The source has the `rows` to label, with NOISE for weights, and then the anchors, with their
    parts for weights.
    """
    pages, codes = task.source.pages(bytes_per_row(task.space.axes)), Vector(task.workspace, rows)
    pairs = task.workspace.map(lambda tile: _attached(task, pages, ball, tile), pages.tiles)
    scatter(task.workspace, pairs, codes)
    return Labels(codes, 0)


def _attached(task: Task, pages: Pages, ball: Ball, tile: range) -> Ints:
    """The (source row, code) of each of a tile's rows that is no anchor."""

    def parts_of(rows: Rows) -> Ints:
        return np.asarray(rows.weights, np.int64)

    own = pages.read(tile)
    asking = own.chosen(parts_of(own) == NOISE)
    if not len(asking.points):
        return np.empty((0, 2), np.int64)
    box, grouped = bounds(own.points), task.space.grouped
    index = neighbours(task.workspace, ball, asking.points, box, grouped=grouped)
    found = Attachments(index, asking.points, parts_of(asking))
    halo = (chunk.rows for chunk in Halo(pages, tile, ball).chunks(chunk_size(own)))
    for rows in chain([own], halo):
        anchors = rows.chosen(parts_of(rows) != NOISE)
        found.offer(anchors.points, parts_of(anchors))
    return np.column_stack([asking.numbers[index.order], code_of(found.parts)])
