"""CLIQUE (Agrawal, Gehrke, Gunopulos and Raghavan 1998): dense units, level by level.

Clusters overlap, so a row's *part* is a set of them, and `Labels.members` says which.

Unlike the paper's, it keeps only maximal subspaces and does no MDL pruning, unless asked. It takes
one scan for each level, one for the ranges and one to label. A value on an edge is in the upper
interval.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from shoal.engine import covers, lottery, units
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.errors import InputError
from shoal.engine.grouping import each_group
from shoal.engine.labels import NOISE, Labels, code_of
from shoal.engine.models import Fitted, Model, Models
from shoal.engine.options import MOST_CLUSTERS
from shoal.engine.row_writer import RowWriter
from shoal.engine.slabs import Slab, Slabs, add_in_order
from shoal.engine.spill import Spool
from shoal.engine.task import Task
lazy from shoal.engine.subspaces import CLIQUE

MOST_CANDIDATES = 300_000  # of one level
MOST_UNITS = 100_000  # in clusters

_MOST_REMEMBERED = 1 << 17  # sets of clusters
_CURE = "raise --density, or give fewer --columns"
_MOST_MEMBERSHIPS, _MOST_OF_A_ROW = 10_000_000, 50  # both must be passed


@dataclass(kw_only=True)
class Units(Model):
    """Its centres have no axes. A unit with fewer axes than others repeats its last item."""

    kind: ClassVar[str] = "units"

    edges: Floats
    items: Array
    owners: Ints  # ascending

    def labelled(self, rows: Slabs) -> Iterator[tuple[Slab, units.Sets]]:
        """Stretches of rows, each with its `units.members`."""

        def task(slab: Slab, bits: Array, places: Array) -> tuple[Slab, units.Sets]:
            return slab, units.members(bits, places, self.owners, len(slab))

        return units.scan(rows, self.edges, self.items, task, len(self))

    def covers(self) -> Iterator[tuple[Ints, Floats]]:
        """Each cluster's axes, and its boxes as [box, axis, 2]: from one edge to below another."""
        intervals = self.edges.shape[1] - 1
        for start, end in pairwise(np.searchsorted(self.owners, range(len(self) + 1)).tolist()):
            axes = np.unique(self.items[start] // intervals)
            cells = self.items[start:end, : len(axes)] % intervals
            boxes = covers.cover(list(map(tuple, cells.tolist())))
            ends = np.array([[(side.start, side.stop) for side in box] for box in boxes])
            yield axes, self.edges[axes[:, None], ends]

    def lowest(self, rows: Slabs, parts: Ints) -> Iterator[tuple[Ints, Ints, Floats]]:
        """As `Labelled.pieces`: each row gets the lowest of the parts that it is in."""
        for slab, (own, pairs, _) in self.labelled(rows):
            lowest = np.append(np.full(own.max() + 1, 2**62), NOISE)
            np.minimum.at(lowest, pairs[:, 0], parts[pairs[:, 1]])
            yield slab.numbers, lowest[own], _none(slab)


@dataclass
class _Sets:
    """Numbers the sets of clusters. One that is forgotten gets another number when it returns."""

    pairs: Spool[Ints]
    count: int = 0
    known: dict[int, int] = field(default_factory=dict)  # by mark

    def parts(self, found: units.Sets, first_cluster: int) -> Ints:
        """Those of the rows."""
        if len(self.known) > _MOST_REMEMBERED:
            self.known.clear()
        numbers = np.array([self.known.get(mark, -1) for mark in found.marks.tolist()], np.int64)
        is_new = numbers < 0
        numbers[is_new] = new = self.count + np.arange(np.count_nonzero(is_new))
        self.known.update(zip(found.marks[is_new].tolist(), new.tolist(), strict=True))
        sets, clusters = found.pairs[is_new[found.pairs[:, 0]]].T
        self.pairs.extend([np.column_stack([numbers[sets], first_cluster + clusters])])
        self.count += len(new)
        return np.append(numbers, NOISE)[found.of_rows]


def clique(task: Task, asked: CLIQUE) -> Labels:
    if task.space.features * asked.intervals > MOST_CANDIDATES:
        raise InputError(f"--intervals times the features may be at most {MOST_CANDIDATES:,}")
    workspace, writer, sets = task.workspace, RowWriter(task, (), 1), _Sets(Spool(task.workspace))
    models, clusters, sampled, is_sampled = Models.empty(workspace), 0, 0, False
    workspace.progress.stage("Clustering")
    with workspace.lending():
        for group, rows in each_group(task):
            edges, counted = units.grid(rows, task.space.logged, asked.intervals), rows
            if task.sample and task.sample < rows.rows:
                counted, is_sampled = (
                    Slabs.of(workspace, lottery.sample(rows, task.sample, task.seed)),
                    True,
                )
            model = _clusters(asked, counted.with_some_weight(), edges, rows.rows)
            for slab, found in model.labelled(rows):
                writer.write(slab.numbers, code_of(sets.parts(found, clusters)), _none(slab))
            sets.known.clear()
            parts = clusters + np.arange(len(model))
            models.fitted.append(Fitted(group, model, parts, rows.rows, 0, {}))
            clusters, sampled = clusters + len(model), sampled + counted.rows
    facts: dict[str, Any] = {}
    if is_sampled:
        facts = {
            "exact": False,
            "sample": {"rows": sampled, "parameters": asked.sampled_parameters},
        }
    return Labels(writer.finish()[0], clusters, models=models, members=sets.pairs, facts=facts)


def _none(slab: Slab) -> Floats:
    return np.empty((len(slab), 0))


def _levels(asked: CLIQUE, rows: Slabs, edges: Floats) -> Iterator[tuple[Array, Floats]]:
    """The dense units of one axis, of two, and so on, with their shares of the rows."""
    intervals, weight = asked.intervals, 0.0
    for slab in rows:
        weight = add_in_order(weight, slab.weights)
    scale = 2.0**60 / weight if weight else 0.0
    whole, least = 2.0**60 if weight else rows.rows, asked.density or 1.5 / intervals
    found: Array | None = np.flatnonzero(~np.isnan(edges[:, 1:]))[:, None].astype(np.int32)
    while found is not None and len(found):
        shares = units.weigh(rows, edges, found, scale) / whole
        kept = np.flatnonzero(shares >= least * (1 - 1e-10))
        if asked.prune and len(kept):
            _, subspaces = np.unique(found[kept] // intervals, axis=0, return_inverse=True)
            coverages = np.round(np.bincount(subspaces, shares[kept]) * rows.rows, 3)
            kept = kept[covers.worth_keeping(coverages.astype(float))[subspaces]]
        if not len(kept):
            return
        yield found[kept], shares[kept]
        axes, found = (
            found.shape[1] + 1,
            units.joined(found[kept], intervals, MOST_CANDIDATES, rows.workspace.stop),
        )
        rows.workspace.check()
    if found is None:
        raise InputError(
            f"over {MOST_CANDIDATES:,} cells of {axes} columns could be dense; {_CURE}"
            + ", or try --prune" * (not asked.prune)
        )


def _clusters(asked: CLIQUE, rows: Slabs, edges: Floats, labelled: int) -> Units:
    intervals, levels = asked.intervals, list[tuple[Array, Floats]]()
    for dense, shares in _levels(asked, rows, edges):
        if levels and not asked.all_subspaces:
            larger, (lower, theirs) = np.unique(dense // intervals, axis=0), levels[-1]
            inside = np.concatenate([np.delete(larger, at, 1) for at in range(larger.shape[1])])
            is_maximal = ~np.isin(_as_text(lower // intervals), _as_text(inside))
            levels[-1] = lower[is_maximal], theirs[is_maximal]
        if sum(len(each) for each, _ in levels) > MOST_UNITS:
            break
        levels.append((dense, shares))
    levels = [level for level in levels if len(level[0])]
    width, owners, items = max((d.shape[1] for d, _ in levels), default=1), list[Ints](), []
    count = sum(len(dense) for dense, _ in levels)
    of_a_row = sum(float(shares.sum()) for _, shares in levels)
    if count > MOST_UNITS:
        raise InputError(f"over {MOST_UNITS:,} cells are dense; {_CURE}")
    if of_a_row > _MOST_OF_A_ROW and of_a_row * labelled > _MOST_MEMBERSHIPS:
        raise InputError(f"each row would be in {of_a_row:,.0f} clusters; {_CURE}")
    for dense, _ in levels:
        owners.append(sum(map(len, owners)) + units.connected(dense, intervals))
        items.append(np.pad(dense, ((0, 0), (0, width - dense.shape[1])), "edge"))
    firsts, numbers = np.unique(
        np.concatenate([np.empty(0, np.int64), *owners]), return_inverse=True
    )
    if len(firsts) > MOST_CLUSTERS:
        raise InputError(f"there are over {MOST_CLUSTERS:,} clusters; {_CURE}")
    order, listed = (
        numbers.argsort(kind="stable"),
        np.concatenate([np.empty((0, width), np.int32), *items]),
    )
    return Units(
        np.empty((len(firsts), 0)), edges=edges, items=listed[order], owners=numbers[order]
    )


def _as_text(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel()
