"""The declarations of the methods that merge clusters from the bottom up."""

from dataclasses import dataclass
from typing import Any

from shoal.engine.declaration import (
    FLAT,
    POINTS,
    Measured,
    check_p,
    check_unit,
    metric_option,
    p_option,
)
from shoal.engine.errors import InputError
from shoal.engine.hierarchies import SingleLink
from shoal.engine.options import choice, cluster_counts, distance, fraction, option, switch, whole
from shoal.engine.partitioners import Partitioner
lazy from shoal.engine.labels import Labels
lazy from shoal.engine.task import Task

MOST_LINKED, LINKED_SAMPLE = 30_000, 8192
CURE_SAMPLE = 2500


def _count_option() -> Any:
    return option(
        None, cluster_counts, "K", "How many clusters: 2 by default; or a range, or auto.", "k"
    )


@dataclass(kw_only=True, eq=False)
class AgglomerativeClustering(Measured, Partitioner):
    """Merges the two nearest clusters again and again, and cuts the tree of those merges."""

    name = "linkage"
    fitted_by = "linkage.Linkage"
    usual_k = 2
    cuts = ("n_clusters", "distance_threshold")

    n_clusters: int | str | None = _count_option()
    distance_threshold: float | str | None = option(
        None, distance, "DISTANCE", "Or make every merge up to this height.", "height", "eps"
    )
    linkage: str = option(
        "ward", choice("ward", "complete", "average", "single"), "NAME",
        "The distance between clusters: ward, complete, average or single.",
    )  # fmt: skip
    exact: bool = option(False, switch, "", "Link all the rows, however many, and not a sample.")

    @property
    def has_tree(self) -> bool:
        return True

    @property
    def adds(self) -> tuple[str, ...]:
        return ("node",) if self.linkage == "single" else ("distance", "node")

    @property
    def finds_own_k(self) -> bool:
        return self.distance_threshold is not None

    def usual_sample(self, axes: int, rows: int) -> int | None:
        if self.exact or rows <= min(MOST_LINKED, 2**20 // axes):
            return None
        return max(min(LINKED_SAMPLE, 2**20 // axes), 4 * self.counts[-1])

    def check(self) -> None:
        self.check_one_cut()
        Measured.check(self)
        check_unit("distance_threshold", self.distance_threshold, self.metric)
        if self.linkage == "ward" and self.metric not in (None, *FLAT, "correlation"):
            raise InputError("ward needs means, so for this distance choose another --linkage")
        if self.linkage == "single" and isinstance(self.n_clusters, str):
            raise InputError("single linkage takes one k; try others with shoal cut")

    def cluster(self, task: Task) -> Labels:
        if self.linkage != "single":
            return super().cluster(task)
        k, height = None if self.finds_own_k else self.counts[0], self.distance_threshold
        return SingleLink(n_clusters=k, height=height, metric=self.metric, p=self.p).cluster(task)


@dataclass(kw_only=True, eq=False)
class CURE(Partitioner):
    """Merges clusters by a few scattered rows of each, so they may have any shape and size."""

    name = "cure"
    fitted_by = "cure.Cure"
    metrics = POINTS
    usual_k = 2

    n_clusters: int | str | None = _count_option()
    n_representatives: int = option(10, whole(1, 32), "N", "The scattered rows of a cluster.")
    shrink: float = option(0.3, fraction, "X", "How far they move towards its mean, from 0 to 1.")
    partitions: int | None = option(
        None, whole(1, 10**6), "N", "Parts of the sample that are merged alone at first."
    )
    metric: str | None = metric_option()
    p: float | str | None = p_option()

    @property
    def figures(self) -> tuple[str, ...]:
        return (*super().figures, "representatives")

    def usual_sample(self, axes: int, rows: int) -> int | None:
        return max(min(CURE_SAMPLE, 2**20 // axes), min(50 * self.counts[-1], 20_000))

    def check(self) -> None:
        check_p(self.metric, self.p)
