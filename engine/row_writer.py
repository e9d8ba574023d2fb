"""Putting codes and measures in source order, as the rows are labelled a group at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.features import Space
from shoal.engine.labels import Extras
from shoal.engine.models import Assigned, Model
from shoal.engine.scans import changed, recut
from shoal.engine.shuffle import scatter
from shoal.engine.slabs import Slab, Slabs
from shoal.engine.spill import Spool, Vector
from shoal.engine.task import Task


class Labelled:
    """A group's rows as (numbers, clusters, measures), which are found as they are asked for.

    A subclass may gather figures meanwhile. A copy is complete.
    """

    pieces: Iterable[tuple[Ints, Ints, Floats]]

    def __getstate__(self) -> dict[str, Any]:
        self.pieces = list(self.pieces)
        return vars(self)


def assigned[Result](
    space: Space, rows: Slabs, model: Model, width: int,
    more: Callable[[Slab], Result],
) -> Iterable[tuple[Slab, Assigned, Result]]:  # fmt: skip
    """One scan: rows without their points, their places in the model, and `more` of them.

    Measures are `width` wide. Wide ones come a few rows at a time.
    """

    def assign(slab: Slab) -> tuple[Slab, Assigned, Result]:
        bare = replace(slab, points=np.empty((len(slab), 0)))
        return bare, model.assign(space, slab.points, width), more(slab)

    if width <= 2:
        return rows.map(lambda _, slab: assign(slab))
    size = max(1, rows.workspace.block_bytes // (8 * width))
    return changed(recut(rows.kept, size, Slab.joined), assign, rows.workspace.map)


class RowWriter:
    """`names` are those of the measures. Probabilities are `clusters` numbers."""

    def __init__(self, task: Task, names: Sequence[str], clusters: int) -> None:
        self._workspace = workspace = task.workspace
        self.width = 1 + clusters if "probabilities" in names else max(len(names), 1)
        self._codes, self._measures = Vector(workspace, task.source.rows), None
        if names:
            values = Vector(workspace, task.source.rows, ("f8", (self.width,)))
            places: list[int | slice] = [0, slice(1, None) if "probabilities" in names else 1]
            self._measures = Extras(dict(zip(names, places, strict=False)), values)
        is_scattered = task.space.grouped and not all(v.resident is not None for v in self._vectors)
        self._held: Spool[Floats] | None = Spool(workspace) if is_scattered else None

    @property
    def _vectors(self) -> list[Vector]:
        return [self._codes, *([self._measures.values] if self._measures else [])]

    def write(self, numbers: Ints, codes: Ints, measures: Floats) -> None:
        """`numbers` ascend."""
        if self._held is not None:
            self._held.append(np.column_stack([numbers, codes, measures]))
            return
        for vector, values in zip(self._vectors, (codes, measures), strict=False):
            vector.put_ascending(numbers, values)

    def finish(self) -> tuple[Vector, Extras | None]:
        if self._held is not None:
            scatter(self._workspace, (block[:, :2] for block in self._held), self._codes)
            for vector in self._vectors[1:]:
                scatter(self._workspace, (np.delete(block, 1, 1) for block in self._held), vector)
        return self._codes, self._measures
