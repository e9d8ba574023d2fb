"""One declaration per algorithm. This module stays light, because `shoal --help` imports it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from shoal.engine.errors import InputError, suggestion
from shoal.engine.options import choice, distance, exponent, option, whole

if TYPE_CHECKING:
    from shoal.engine.access import Pages
    from shoal.engine.features import Space
    from shoal.engine.labels import Labels
    from shoal.engine.workspace import Workspace

GREAT_CIRCLE = "great-circle"
_METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski", "cosine", GREAT_CIRCLE)


@dataclass(kw_only=True, eq=False)
class DBSCAN:
    """Clusters are dense regions of any shape; rows in sparse regions are noise."""

    name: ClassVar[str] = "dbscan"

    eps: float | str | None = option(
        None, distance, "DISTANCE",
        "Rows at most this far apart are neighbours. On the globe it needs a unit: 150m, 2km, 1mi.",
    )  # fmt: skip
    min_samples: int = option(
        5, whole(1, 10**15), "N",
        "A row is core when its neighbours, itself included, number (or weigh) this much.",
    )  # fmt: skip
    metric: str | None = option(
        None,
        choice(*_METRICS, l2="euclidean", l1="manhattan", cityblock="manhattan",
               haversine=GREAT_CIRCLE),
        "NAME",
        "euclidean (the default), manhattan, chebyshev, minkowski or cosine; "
        "great-circle goes with --lon and --lat.",
    )  # fmt: skip
    p: float | str | None = option(None, exponent, "P", "The order of minkowski; 2 if not given.")

    def check(self) -> None:
        """Refuse parameters that do not go together."""
        if self.eps is None:
            raise InputError("dbscan needs eps: the distance within which rows are neighbours")
        if self.p is not None and self.metric != "minkowski":
            raise InputError("p goes with the minkowski metric only")
        if isinstance(self.eps, str) and self.metric != GREAT_CIRCLE:
            raise InputError(
                f"eps {self.eps} has a unit, which needs a longitude and a latitude; "
                "for other columns give a plain number, in their own units"
            )
        if not isinstance(self.eps, str) and self.metric == GREAT_CIRCLE:
            raise InputError(
                f"on the globe eps needs a unit, such as {self.eps:g}m or {self.eps:g}km"
            )

    def bytes_per_row(self, axes: int) -> int:
        """The working memory for each row of a tile."""
        from shoal.engine.dbscan import bytes_per_row

        return bytes_per_row(axes)

    def label(
        self, workspace: "Workspace", space: "Space", pages: "Pages", rows: int, *, locations: bool
    ) -> "Labels":
        """Label the `rows` rows of a source; with `locations`, mark the distinct ones too."""
        from shoal.engine.dbscan import Dbscan

        assert self.eps is not None
        ball = space.ball(self.eps, self.p)
        run = Dbscan(workspace, pages, ball, self.min_samples, space.grouped, locations)
        return run.labels(rows)


Algorithm = DBSCAN
ALGORITHMS: dict[str, type[Algorithm]] = {DBSCAN.name: DBSCAN}


def algorithm_named(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        hint = suggestion(name, ALGORITHMS) or f"; choose from {', '.join(ALGORITHMS)}"
        raise InputError(f"there is no algorithm {name!r}{hint}")
    return ALGORITHMS[name]
