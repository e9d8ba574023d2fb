"""The declarations of the methods whose clusters are read from a stored tree or order."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

lazy import numpy as np

from shoal.engine.declaration import (
    Algorithm,
    Measured,
    check_unit,
    flat_metric_option,
)
from shoal.engine.errors import InputError
from shoal.engine.options import at_least, choice, distance, fraction, length, option, switch, whole
lazy from shoal.engine.features import Space
lazy from shoal.engine.forest import Forest
lazy from shoal.engine.grid import grid_labels, grid_structure
lazy from shoal.engine.hdbscan import hdbscan_labels
lazy from shoal.engine.k_distances import KDistances
lazy from shoal.engine.labels import Labels, Structure
lazy from shoal.engine.nested import cluster_nested, flat_cut, spanning_structure, tree_of
lazy from shoal.engine.optics import cluster_order
lazy from shoal.engine.order_labels import order_labels, with_borders
lazy from shoal.engine.spill import Vector
lazy from shoal.engine.task import Task
lazy from shoal.engine.xi import xi_clusters


def _cut_count_option() -> Any:
    return option(None, whole(1, 2**53), "K", "Cut the tree into this many clusters instead.", "k")


def _min_samples_option(default: int | None, more: str = "") -> Any:
    return option(
        default, whole(1, 10**15), "N",
        "A row's core distance takes in this many rows (or this weight), itself included." + more,
    )  # fmt: skip


class Nested(Algorithm):
    """`nested.cluster_nested` runs one of these."""

    @property
    def has_tree(self) -> bool:
        return True

    def cluster(self, task: Task) -> Labels:
        return cluster_nested(task, self)

    def build(self, task: Task) -> Structure:
        raise NotImplementedError

    def extract(self, task: Task, structure: Structure) -> Labels:
        """The labels of the structure's items."""
        raise NotImplementedError

    def complete(self, task: Task, labels: Labels) -> Labels:
        """Whatever is left to do once the labels are the rows'."""
        return labels


def _for_sample(space: Space, min_samples: int, weight: float) -> int:
    """Enough to take in a few sampled rows."""
    return max(min_samples, math.ceil(space.few_rows * weight))


@dataclass(kw_only=True, eq=False)
class GridClustering(Nested):
    """Clusters are the peaks of density among the buckets of a grid file."""

    name = "grid"
    for_more = "a smaller --min-cluster-size"
    for_several = "a smaller --bucket-size or --contrast"
    cuts = ("n_clusters", "height")

    bucket_size: int | None = option(
        None, whole(1, 10**5), "N", "The most rows in a bucket; by default it grows with the table."
    )
    contrast: float = option(
        2.5, at_least(1), "X",
        "A peak is a cluster when it is this many times as dense as the valley beside it.",
    )  # fmt: skip
    significance: float = option(
        1.0, at_least(0), "Z",
        "Its mean density must also be this many standard errors above that valley's.",
    )  # fmt: skip
    min_cluster_size: int | None = option(
        None, whole(1, 10**15), "N",
        "Smaller clusters are noise; by default, twice the bucket size.",
    )  # fmt: skip
    n_clusters: int | None = _cut_count_option()
    height: float | None = option(None, at_least(0), "X", "Or cut it at this height.")
    metric: str | None = flat_metric_option()

    @property
    def adds(self) -> tuple[str, ...]:
        return ("node",)

    def check(self) -> None:
        self.check_one_cut()

    def build(self, task: Task) -> Structure:
        return grid_structure(task.workspace, task.space, task.source, self)

    def extract(self, task: Task, structure: Structure) -> Labels:
        return grid_labels(task, structure, self)


@dataclass(kw_only=True, eq=False)
class SingleLink(Nested):
    """What `linkage --linkage single` runs."""

    n_clusters: int | None
    height: float | str | None
    metric: str | None
    p: float | str | None

    def build(self, task: Task) -> Structure:
        return spanning_structure(task, self.p, None)

    def extract(self, task: Task, structure: Structure) -> Labels:
        return flat_cut(task, tree_of(task, structure), self.n_clusters, self.height)


@dataclass(kw_only=True, eq=False)
class HDBSCAN(Measured, Nested):
    """Clusters are the dense regions that last longest as the density asked of them rises."""

    name = "hdbscan"
    for_more = "a smaller --min-cluster-size or --min-samples, or --allow-single-cluster"
    for_several = "a smaller --min-cluster-size"
    cuts = ("n_clusters", "eps")

    min_cluster_size: int = option(5, whole(2, 10**15), "N", "The least weight of a cluster.")
    min_samples: int | None = _min_samples_option(None, " By default, --min-cluster-size.")
    cluster_selection_method: str = option(
        "eom",
        choice("eom", "leaf"),
        "HOW",
        "eom (excess of mass), or leaf for the finest clusters.",
    )
    cluster_selection_epsilon: float | str | None = option(
        None, distance, "DISTANCE", "Do not split a cluster below this distance."
    )
    allow_single_cluster: bool = option(False, switch, "", "Let all the rows be one cluster.")
    n_clusters: int | None = _cut_count_option()
    eps: float | str | None = option(None, distance, "DISTANCE", "Or cut it at this.", "height")

    @property
    def adds(self) -> tuple[str, ...]:
        return ("probability", "node")

    def check(self) -> None:
        self.check_one_cut()
        super().check()
        check_unit("eps", self.eps, self.metric)
        check_unit("cluster_selection_epsilon", self.cluster_selection_epsilon, self.metric)

    def recut(self, given: dict[str, Any]) -> Self:
        """The tree stays that of its min_samples. A size alone goes back to excess of mass."""
        flat: dict[str, Any] = dict.fromkeys(self.cuts if len(given) == 1 else ())
        changed = Algorithm.recut(replace(self, **flat), given)
        return replace(changed, min_samples=self.min_samples or self.min_cluster_size)

    def on_sample(self, space: Space, rows: float, weight: float) -> tuple[Self, None]:
        wanted = self.min_samples or self.min_cluster_size
        return replace(self, min_samples=_for_sample(space, wanted, weight)), None

    def build(self, task: Task) -> Structure:
        return spanning_structure(task, self.p, self.min_samples or self.min_cluster_size)

    def extract(self, task: Task, structure: Structure) -> Labels:
        return hdbscan_labels(task, structure, self)


def _distance_or_infinity(value: Any) -> float | str:
    return "inf" if str(value).strip().lower() in ("inf", "infinity") else distance(value)


@dataclass(kw_only=True, eq=False)
class OPTICS(Measured, Nested):
    """Orders the rows so that clusters of any density are valleys of reachability."""

    name = "optics"
    for_more = "a smaller --xi or --min-samples, or a larger --eps or --max-eps"
    for_several = "a smaller --xi or --eps"
    cuts = ("eps", "xi", "cluster_method")

    min_samples: int = _min_samples_option(5)
    max_eps: float | str | None = option(
        None, _distance_or_infinity, "DISTANCE",
        "Rows farther apart never reach each other; may be inf. By default, from a sample.",
    )  # fmt: skip
    xi: float = option(0.05, fraction, "X", "How steeply reachability changes at a cluster's edge.")
    min_cluster_size: int | None = option(
        None, whole(2, 10**15), "N", "The least weight of a xi-cluster; by default --min-samples."
    )
    eps: float | str | None = option(
        None, distance, "DISTANCE", "Give DBSCAN's clusters at this eps instead.", "height"
    )
    cluster_method: str | None = option(
        None, choice("xi", "dbscan"), "xi|dbscan", "By default, dbscan exactly if --eps is given."
    )

    @property
    def adds(self) -> tuple[str, ...]:
        return ("position", "reachability", "core_distance", "predecessor")

    def check(self) -> None:
        super().check()
        check_unit("eps", self.eps, self.metric)
        check_unit("max_eps", None if self.max_eps == "inf" else self.max_eps, self.metric)
        if self.xi in (0, 1):
            raise InputError("xi must lie between 0 and 1")
        if self.cluster_method == "dbscan" and self.eps is None and self.max_eps in (None, "inf"):
            raise InputError("the dbscan method needs eps")
        if (
            self._cut is not None
            and self.max_eps is not None
            and length(self._cut) > length(self.max_eps)
        ):
            raise InputError(
                f"eps {self.eps} is beyond max_eps {self.max_eps}; run with a larger one"
            )

    @property
    def _cut(self) -> float | str | None:
        if self.cluster_method == "xi":
            return None
        return self.max_eps if self.eps is None and self.cluster_method else self.eps

    def recut(self, given: dict[str, Any]) -> Self:
        """A size alone goes back to xi."""
        if len(given) > 1 and given.keys() & {"eps", "height"}:
            raise InputError("a cut at --eps takes no other option")
        return Algorithm.recut(replace(self, eps=None, cluster_method=None), given)

    def choose(self, task: Task) -> dict[str, Any]:
        if self.max_eps is not None or task.sample:
            return {}
        found = KDistances(task, self.p, self.min_samples).largest()
        return {} if found is None else {"max_eps": max(found, self._cut or found, key=length)}

    def on_sample(self, space: Space, rows: float, weight: float) -> tuple[Self, None]:
        return replace(self, min_samples=_for_sample(space, self.min_samples, weight)), None

    def build(self, task: Task) -> Structure:
        workspace, space, rows = task.workspace, task.space, task.source.rows
        limit = "inf" if self.max_eps is None else self.max_eps
        ball = space.anywhere(self.p) if limit == "inf" else space.ball(limit, self.p)
        forest = Forest.of(workspace, ball, task.source, space)
        order = cluster_order(space, forest, self.min_samples, rows)
        return {
            "order": order,
            "counts": Vector.holding(workspace, np.array([rows, self.min_samples])),
        }

    def extract(self, task: Task, structure: Structure) -> Labels:
        order, (items, min_samples) = structure["order"], structure["counts"].read(0, 2).tolist()
        least = self.min_cluster_size or min_samples
        clusters = xi_clusters(task.workspace, order, self.xi, min_samples, least)
        level = None if self._cut is None else task.space.level(self._cut)
        return order_labels(task, order, items, clusters, level)

    def complete(self, task: Task, labels: Labels) -> Labels:
        return labels if self._cut is None else with_borders(task, labels, self._cut, self.p)
