"""The declaration of CLIQUE."""

from dataclasses import dataclass
from typing import Any

from shoal.engine.declaration import Algorithm
from shoal.engine.errors import InputError
from shoal.engine.options import fraction, option, switch, whole
lazy from shoal.engine.clique import clique
lazy from shoal.engine.labels import Labels
lazy from shoal.engine.task import Task


@dataclass(kw_only=True, eq=False)
class CLIQUE(Algorithm):
    """Clusters are connected dense cells of a grid, each on only some of the columns."""

    name = "clique"
    for_more = "a smaller --density or fewer --intervals"
    metrics = ("euclidean",)
    metric = None
    overlaps = True

    intervals: int = option(10, whole(2, 1000), "N", "Cut each column's range into this many.")
    density: float | None = option(
        None, fraction, "SHARE",
        "A cell is dense with this share of the rows; by default 1.5 over the intervals.",
    )  # fmt: skip
    prune: bool = option(False, switch, "", "Drop the subspaces that cover few rows, by MDL.")
    all_subspaces: bool = option(False, switch, "", "Give clusters in all, not just the maximal.")

    @property
    def notes(self) -> tuple[str, ...]:
        return "subspace", "dimensions", "condition"

    @property
    def suits_index(self) -> bool:
        return False

    @property
    def shaping(self) -> dict[str, Any]:
        return {"is_raw": True}

    def check(self) -> None:
        if self.density == 0:
            raise InputError("density must be above 0")

    def cluster(self, task: Task) -> Labels:
        return clique(task, self)
