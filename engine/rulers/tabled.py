"""Medoids and linkage under a ruler: they run on the rows' numbers in a table of distances."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.method import Method
from shoal.engine.models import Model
from shoal.engine.nearest import Lookup
from shoal.engine.rulers.things import BLOCK, BLOCK_BYTES, Loaded, Ruler
from shoal.engine.slabs import Slab, Slabs
from shoal.engine.tree_models import Merges
from shoal.engine.workspace import Workspace


@dataclass(frozen=True)
class Numbered(Space):
    """A point is a row's number in the table."""

    table: Floats = field(default_factory=lambda: np.empty((0, 0)), compare=False)

    @property
    def is_normed(self) -> bool:
        return False

    def measure(self, p: float = 2, gamma: float = 1) -> Lookup:
        return Lookup(self.table)


def numbered(ruler: Ruler, slab: Slab, workspace: Workspace | None = None) -> tuple[Numbered, Slab]:
    """The rows as numbers, and the space that measures those."""
    table, blocks = np.empty((len(slab), len(slab))), ruler.blocks(slab.points)
    is_light = len(slab) * ruler.bytes_per_row <= BLOCK_BYTES

    def items(block: Loaded) -> Any:
        return block.items if is_light else ruler.load(slab.points[block.rows])

    def fill(at: int) -> None:
        own, loaded = blocks[at], items(blocks[at])
        for other in blocks[at:]:
            block = ruler.measure(items(other), loaded)
            block = np.tril(block, -1) + np.tril(block, -1).T if other is own else block
            table[other.rows, own.rows], table[own.rows, other.rows] = block, block.T

    list((workspace.map if workspace else map)(fill, range(len(blocks))))
    return Numbered(1, table=table), replace(
        slab, points=np.arange(len(slab), dtype=float)[:, None]
    )


class Tabled(Method[Any]):
    def draft(self, k: int) -> Model:
        return self._real(self._inner.draft(k))

    def finish(self, model: Model, k: int) -> Model:
        return self.fit(k)

    def fit(self, k: int) -> Model:
        return self._real(self._inner.fit(k))

    @cached_property
    def _points(self) -> Slab:
        count, workspace = self.rows.rows, self.task.workspace
        if not workspace.affords(8 * count * count + 24 * BLOCK * BLOCK):
            raise InputError(
                f"the distances of {count:,} such rows need {count * count / 2**17:,.0f}MB; raise "
                "--memory to twice that, or take a smaller sample"
            )
        return self.rows.whole()

    @cached_property
    def _inner(self) -> Method[Any]:
        ruler, workspace = self.task.space.alone.ruler, self.task.workspace
        assert ruler is not None
        space, slab = numbered(ruler, self._points, workspace)
        task = replace(self.task, space=space)
        kind: type[Method[Any]] = self.asked.method()
        return kind(task, self.asked, Slabs.of(workspace, slab), None, self.facts)

    def _real(self, model: Model) -> Model:
        points = self._points.points
        model = replace(model, centres=points[model.centres[:, 0].astype(np.int64)], power=1)
        if isinstance(model, Merges):
            centres = self.task.space.means(points, model.weights, model.owners)
            return replace(model, points=points, centres=centres)
        return model
