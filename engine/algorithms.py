"""The declarations of the density-based methods, and the list of all the algorithms."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from shoal.engine import partitioners
from shoal.engine.declaration import (
    Algorithm,
    check_p,
    check_unit,
    flat_metric_option,
    metric_option,
    p_option,
)
from shoal.engine.errors import InputError, suggestion
from shoal.engine.options import at_least, distance, metres, option, whole

if TYPE_CHECKING:
    from shoal.engine.features import Space
    from shoal.engine.labels import Labels
    from shoal.engine.metrics import Ball
    from shoal.engine.task import Task


@dataclass(kw_only=True, eq=False)
class DBSCAN(Algorithm):
    """Clusters are dense regions of any shape; rows in sparse regions are noise."""

    name = "dbscan"
    for_more = "a larger --eps or a smaller --min-samples"
    for_several = "a smaller --eps or a larger --min-samples"

    eps: float | str | None = option(
        None, distance, "DISTANCE",
        "Rows at most this far apart are neighbours. On the globe it needs a unit: 150m, 2km, 1mi.",
    )  # fmt: skip
    min_samples: int = option(
        5, whole(1, 10**15), "N",
        "A row is core when its neighbours, itself included, number (or weigh) this much.",
    )  # fmt: skip
    metric: str | None = metric_option()
    p: float | str | None = p_option()

    @property
    def adds(self) -> tuple[str, ...]:
        return ("core",)

    def check(self) -> None:
        if self.eps is None:
            raise InputError("dbscan needs eps: the distance within which rows are neighbours")
        check_p(self.metric, self.p)
        check_unit("eps", self.eps, self.metric)

    def label(self, task: "Task") -> "Labels":
        from shoal.engine.dbscan import Dbscan, bytes_per_row

        assert self.eps is not None
        space, source = task.space, task.source
        pages, ball = source.pages(bytes_per_row(space.axes)), space.ball(self.eps, self.p)
        run = Dbscan(task.workspace, pages, ball, self.min_samples, space.grouped, task.in_full)
        return run.labels(source.rows)._replace(reach=(self.eps, self.p))

    def on_sample(self, space: "Space", rows: float, weight: float) -> tuple[Self, "Ball | None"]:
        """Widens the ball until, at the least density that is core, it holds a few sampled rows."""
        assert self.eps is not None
        few = min(2 * space.dimensions + 2, 10)
        volume = min(max(few * weight / self.min_samples, 1), rows)
        stretch = volume ** ((2 if space.metric == "cosine" else 1) / space.dimensions)
        eps = (
            f"{metres(self.eps) * stretch:.6g}m"
            if isinstance(self.eps, str)
            else self.eps * stretch
        )
        wider = replace(self, eps=eps, min_samples=math.floor(self.min_samples * volume))
        return wider, space.ball(eps, self.p)


@dataclass(kw_only=True, eq=False)
class GridClustering(Algorithm):
    """Clusters are the peaks of density among the buckets of a grid file."""

    name = "grid"
    predicts = False
    for_more = "a smaller --min-cluster-size"
    for_several = "a smaller --bucket-size or --contrast"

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
        None,
        whole(1, 10**15),
        "N",
        "Smaller clusters are noise; by default, twice the bucket size.",
    )
    metric: str | None = flat_metric_option()

    @property
    def has_tree(self) -> bool:
        return True

    def label(self, task: "Task") -> "Labels":
        from shoal.engine.grid import grid_clusters

        return grid_clusters(task.workspace, task.space, task.source, self)


_DECLARED: list[type[Algorithm]] = [DBSCAN, GridClustering, *partitioners.DECLARED]
ALGORITHMS = {each.name: each for each in _DECLARED}


def algorithm_named(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        hint = suggestion(name, ALGORITHMS) or f"; choose from {', '.join(ALGORITHMS)}"
        raise InputError(f"there is no algorithm {name!r}{hint}")
    return ALGORITHMS[name]
