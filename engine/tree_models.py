"""Models whose clusters are more than a centre: many representatives, or the nodes of a tree."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, Mask
from shoal.engine.dendrogram import Dendrogram, leaves_of
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.jit import kernel
from shoal.engine.labels import SKIPPED, TREE_NODE
from shoal.engine.metrics import Euclidean
from shoal.engine.models import Assigned, Model
from shoal.engine.nearest import Measure, between, given, nearest
from shoal.engine.spill import Vector
from shoal.engine.task import Task


@dataclass(kw_only=True)
class Representatives(Model):
    """Each row joins the cluster of the nearest point; a tie goes to the first."""

    kind: ClassVar[str] = "representatives"

    points: Floats
    owners: Ints

    def assign(self, space: Space, points: Floats, width: int = 1) -> Assigned:
        """A second measure is that point's number."""
        metric = self.measure(space)
        closest = nearest(metric, points, self.points).centres
        found = self._assigned(space, *given(metric, points, self.centres, self.owners[closest]))
        return found._replace(measures=np.column_stack([found.own, closest][:width]))

    def among(self, chosen: Mask) -> tuple[Self, Ints]:
        kept = chosen[self.owners]
        return replace(self, points=self.points[kept], owners=self.owners[kept]), np.arange(
            len(self)
        )

    def shown(self, space: Space, count: int) -> Floats:
        """So many points for each cluster, in the columns' own units; with fewer, they repeat."""
        values = space.unprepared(self.points)
        own = (values[self.owners == cluster] for cluster in range(len(self)))
        return np.array([np.resize(each, count * space.features) for each in own])


class Cuttable(Model):
    """A model that keeps its whole hierarchy."""

    def cut(self, task: Task, k: int, height: float | str | None = None) -> Model:
        raise NotImplementedError

    def nodes(self, task: Task, first_node: int, parts: Ints) -> Iterable[Array]:
        """Records of TREE_NODE, given the parts of its clusters."""
        raise NotImplementedError


@dataclass(kw_only=True)
class Merges(Representatives, Cuttable):
    """The points are the leaves of a dendrogram."""

    kind: ClassVar[str] = "merges"

    weights: Floats
    merges: Floats

    def cut(self, task: Task, k: int, height: float | str | None = None) -> Model:
        level = None if height is None else task.space.level(height)
        tree = self._tree(task)
        owners = tree.cut(k if level is None else None, level)[0].read(0, len(self.points)).copy()
        return replace(
            self, owners=owners, centres=task.space.means(self.points, self.weights, owners)
        )

    def nodes(self, task: Task, first_node: int, parts: Ints) -> Iterable[Array]:
        tree = self._tree(task)
        for block in tree.nodes(tree.cut(len(self), None)[0], first_node):
            block["part"] = np.append(np.where(parts < 0, SKIPPED, parts), [SKIPPED] * 2)[
                block["part"]
            ]
            yield block

    def _tree(self, task: Task) -> Dendrogram:
        vectors = (
            Vector.holding(task.workspace, v) for v in (leaves_of(self.weights), self.merges)
        )
        return Dendrogram(task.workspace, *vectors)


@dataclass(kw_only=True)
class Splits(Cuttable):
    """Each row goes down a binary tree, to the nearer child; a tie goes to the first.

    Nodes are in the order in which they were made, so k clusters take the first 2k - 1.
    """

    kind: ClassVar[str] = "splits"

    points: Floats  # the nodes' centres
    children: Ints  # a node's first child, which the second follows; 0 if it has none
    weights: Floats
    costs: Floats

    def links(self, k: int | None = None) -> Ints:
        """The children of the nodes in use, or ~cluster for one that is a leaf among them."""
        links = self.children[: 2 * (k or len(self)) - 1].copy()
        is_leaf = (links == 0) | (links >= len(links))
        links[is_leaf] = ~np.arange(is_leaf.sum())
        return links

    def cut(self, task: Task, k: int, height: float | str | None = None) -> Model:
        if 2 * k - 1 > len(self.points) and self.costs[self.children == 0].any():
            raise InputError(f"the tree has {len(self.points) // 2 + 1} leaves; run again for more")
        return replace(self, centres=self.points[np.flatnonzero(self.links(k) < 0)])

    def assign(self, space: Space, points: Floats, width: int = 1) -> Assigned:
        leaves = np.empty(len(points), np.int64)
        _descend(Euclidean(), points, self.points, self.links(), leaves)
        return self._assigned(space, *given(Euclidean(), points, self.centres, leaves))

    def among(self, chosen: Mask) -> tuple[Self, Ints]:
        return self, np.arange(len(self))

    def nodes(self, task: Task, first_node: int, parts: Ints) -> Iterable[Array]:
        """From the last, so that a parent follows its children."""
        tree, links = np.empty(len(self.points), TREE_NODE), self.links()
        tree["node"] = first_node + np.arange(len(tree))[::-1]
        tree["parent"], tree["height"], tree["size"], tree["part"] = (
            -1,
            self.costs,
            self.weights,
            SKIPPED,
        )
        tree["part"][np.flatnonzero(links < 0)] = parts
        for node in np.flatnonzero(self.children).tolist():
            pair = tree[self.children[node] :][:2]
            pair["parent"] = tree["node"][node]
            pair["part"] = np.maximum(pair["part"], tree["part"][node])
        return [tree[::-1].copy()]


@kernel
def _descend(metric: Measure, points: Floats, nodes: Floats, children: Ints, leaves: Ints) -> None:
    for row, point in enumerate(points):
        at = children[0]
        while at >= 0:
            at += between(metric, point, nodes[at + 1]) < between(metric, point, nodes[at])
            at = children[at]
        leaves[row] = ~at
