"""The declaration of DBSCAN, and the list of all the algorithms."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from shoal.engine import agglomerative, hierarchies, partitioners
from shoal.engine.declaration import (
    Algorithm,
    check_p,
    check_unit,
    metric_option,
    p_option,
)
from shoal.engine.errors import InputError, suggestion
from shoal.engine.options import distance, metres, option, whole

if TYPE_CHECKING:
    from shoal.engine.density import Density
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
        "Rows at most this far apart are neighbours. On the globe it needs a unit: 150m, 2km, 1mi. "
        "By default, what shoal suggest would say.",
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

    @property
    def takes_changes(self) -> bool:
        return True

    def check(self) -> None:
        check_p(self.metric, self.p)
        check_unit("eps", self.eps, self.metric)

    def choose(self, task: "Task") -> dict[str, Any]:
        if self.eps is not None:
            return {}
        from shoal.engine.k_distances import KDistances

        found = KDistances(task, self.p, max(self.min_samples, 2)).valley()
        return {} if found is None else {"eps": found}

    def cluster(self, task: "Task") -> "Labels":
        """With no eps chosen, no row has enough neighbours at any."""
        nothing = "0m" if task.space.on_globe else 0.0
        return Algorithm.cluster(replace(self, eps=self.eps or nothing), task)

    def label(self, task: "Task") -> "Labels":
        from shoal.engine.dbscan import Dbscan, bytes_per_row

        pages = task.source.pages(bytes_per_row(task.space.axes))
        run = Dbscan(task.workspace, pages, self.density(task.space), task.in_full)
        return run.labels(task.source.rows)._replace(reach=(self.eps, self.p))

    def density(self, space: "Space") -> "Density":
        from shoal.engine.density import Density

        assert self.eps is not None
        return Density(space.ball(self.eps, self.p), self.min_samples, space.grouped)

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


_DECLARED: list[type[Algorithm]] = [
    DBSCAN, hierarchies.OPTICS, hierarchies.HDBSCAN, hierarchies.GridClustering,
    *partitioners.DECLARED, agglomerative.AgglomerativeClustering, agglomerative.CURE,
]  # fmt: skip
ALGORITHMS = {each.name: each for each in _DECLARED}


def algorithm_named(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        hint = suggestion(name, ALGORITHMS) or f"; choose from {', '.join(ALGORITHMS)}"
        raise InputError(f"there is no algorithm {name!r}{hint}")
    return ALGORITHMS[name]
