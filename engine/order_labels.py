"""Labels from a cluster order: its innermost xi-clusters, or DBSCAN's clusters at some eps."""

from collections.abc import Iterator

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.labels import ANCHOR, NOISE, SKIPPED, Extras, Labels, code_of, is_core, part_of
from shoal.engine.optics import CORE, NUMBER, PREDECESSOR, REACH
from shoal.engine.predicting import by_anchors
from shoal.engine.shuffle import scatter
from shoal.engine.spill import Vector
from shoal.engine.task import Task

MEASURES = ("position", "reachability", "core_distance", "predecessor")


def order_labels(
    task: Task, order: Vector, items: int, clusters: Array, level: float | None
) -> Labels:
    """With a `level`, only the core rows get their parts here; see `with_borders`."""
    workspace, leaves, count = task.workspace, clusters[clusters["part"] >= 0], 0

    def by_xi(start: int, block: Floats) -> Ints:
        positions = np.arange(start, start + len(block))
        parts = np.searchsorted(leaves["first_position"], positions, "right") - 1
        ends = np.append(leaves["last_position"], -1)[parts]
        return np.asarray(code_of(np.where(positions <= ends, parts, NOISE)))

    def by_level(_: int, block: Floats) -> Ints:
        nonlocal count
        assert level is not None
        is_dense = block[:, CORE] <= level
        parts = count - 1 + np.cumsum(is_dense & (block[:, REACH] > level))
        count = int(parts[-1]) + 1
        return np.asarray(np.where(is_dense, code_of(parts) | ANCHOR, code_of(NOISE)))

    def measured() -> Iterator[Floats]:
        for start, block in order.windows():
            distances = np.nan_to_num(block[:, [REACH, CORE]], posinf=-1)
            positions = np.arange(start, start + len(block))
            yield np.column_stack([block[:, NUMBER], positions, distances, block[:, PREDECESSOR]])

    rule = by_xi if level is None else by_level
    codes, measures = Vector(workspace, items), Vector(workspace, items, ("f8", (len(MEASURES),)))
    scatter(
        workspace,
        (np.column_stack([b[:, NUMBER], rule(at, b)]) for at, b in order.windows()),
        codes,
    )
    scatter(workspace, measured(), measures)
    extras = Extras({name: at for at, name in enumerate(MEASURES)}, measures)
    if level is None:
        return Labels(
            codes, len(leaves), tree=lambda: [clusters], measures=extras, radii=leaves["height"]
        )
    clusters["part"] = SKIPPED
    return Labels(codes, count, tree=lambda: [clusters], measures=extras)


def with_borders(task: Task, labels: Labels, eps: float | str, p: float | str | None) -> Labels:
    """An order can pass a border row before its cluster. Here each joins its nearest core row."""
    codes, source = labels.codes, task.source

    def marked() -> Iterator[Rows]:
        for rows in source.scan():
            yield rows._replace(weights=part_of(codes.take(rows.numbers)).astype(float))

    both = Task(task.workspace, task.space, source.like(task.space, source.rows, marked))
    borders = by_anchors(both, (eps, p), source.rows).codes
    for start, block in borders.windows():
        own = codes.read(start, len(block))
        codes.write(start, np.where(is_core(own), own, block))
    return labels._replace(reach=(eps, p))
