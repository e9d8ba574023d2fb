"""One declaration per algorithm. This module stays light, because `shoal --help` imports it."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from shoal.engine.errors import InputError, suggestion
from shoal.engine.options import at_least, choice, distance, exponent, metres, option, whole

if TYPE_CHECKING:
    from shoal.engine.access import Source
    from shoal.engine.features import Space
    from shoal.engine.labels import Labels
    from shoal.engine.metrics import Ball
    from shoal.engine.workspace import Workspace

GREAT_CIRCLE = "great-circle"
_METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski", "cosine", GREAT_CIRCLE)
_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "haversine": GREAT_CIRCLE,
}


def metric_option() -> Any:
    return option(
        None, choice(*_METRICS, **_ALIASES), "NAME",
        "euclidean (the default), manhattan, chebyshev, minkowski or cosine; "
        "great-circle goes with --lon and --lat.",
    )  # fmt: skip


def p_option() -> Any:
    return option(None, exponent, "P", "The order of minkowski; 2 if not given.")


def check_p(metric: str | None, p: float | str | None) -> None:
    if p is not None and metric != "minkowski":
        raise InputError("p goes with the minkowski metric only")


def check_unit(name: str, length: float | str, metric: str | None) -> None:
    """A distance has a unit exactly when it is on the globe."""
    if isinstance(length, str) and metric != GREAT_CIRCLE:
        raise InputError(
            f"{name} {length} has a unit, which needs a longitude and a latitude; "
            "for other columns give a plain number, in their own units"
        )
    if not isinstance(length, str) and metric == GREAT_CIRCLE:
        raise InputError(f"on the globe {name} needs a unit, such as {length:g}m or {length:g}km")


class Algorithm:
    """What a declaration provides, besides its options."""

    name: ClassVar[str]
    has_tree: ClassVar[bool] = False
    for_more: ClassVar[str]  # what to try when everything is noise
    for_several: ClassVar[str]  # and when everything is one cluster
    metric: str | None

    def check(self) -> None:
        """Refuse parameters that do not go together."""

    def label(
        self, workspace: "Workspace", space: "Space", source: "Source", *, locations: bool
    ) -> "Labels":
        """Label a source's rows. `locations` asks for distinct ones to be marked too."""
        raise NotImplementedError

    def on_sample(self, space: "Space", rows: float, weight: float) -> tuple[Self, "Ball | None"]:
        """For a sample whose rows each stand for so many rows, of so much weight in all.

        Gives the parameters to use, and how far a row may be from a sampled core row to join it.
        With no ball, every row follows the nearest sampled row.
        """
        return self, None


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

    def check(self) -> None:
        if self.eps is None:
            raise InputError("dbscan needs eps: the distance within which rows are neighbours")
        check_p(self.metric, self.p)
        check_unit("eps", self.eps, self.metric)

    def label(
        self, workspace: "Workspace", space: "Space", source: "Source", *, locations: bool
    ) -> "Labels":
        from shoal.engine.dbscan import Dbscan, bytes_per_row

        assert self.eps is not None
        pages, ball = source.pages(bytes_per_row(space.axes)), space.ball(self.eps, self.p)
        run = Dbscan(workspace, pages, ball, self.min_samples, space.grouped, locations)
        return run.labels(source.rows)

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
    has_tree = True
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
    metric: str | None = option(
        None, choice("euclidean", "cosine", GREAT_CIRCLE, haversine=GREAT_CIRCLE), "NAME",
        "euclidean (the default), or cosine to cluster directions.",
    )  # fmt: skip

    def label(
        self, workspace: "Workspace", space: "Space", source: "Source", *, locations: bool
    ) -> "Labels":
        from shoal.engine.grid import grid_clusters

        return grid_clusters(workspace, space, source, self)


ALGORITHMS: dict[str, type[Algorithm]] = {each.name: each for each in (DBSCAN, GridClustering)}


def algorithm_named(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        hint = suggestion(name, ALGORITHMS) or f"; choose from {', '.join(ALGORITHMS)}"
        raise InputError(f"there is no algorithm {name!r}{hint}")
    return ALGORITHMS[name]
