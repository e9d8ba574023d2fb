"""What the algorithms' declarations share. They stay light, because `shoal --help` imports them."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from shoal.engine.errors import InputError
from shoal.engine.options import choice, exponent, option

if TYPE_CHECKING:
    from shoal.engine.features import Space
    from shoal.engine.labels import Labels
    from shoal.engine.metrics import Ball
    from shoal.engine.task import Task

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


def flat_metric_option() -> Any:
    """For a method that needs coordinates, and not only distances."""
    return option(
        None, choice("euclidean", "cosine", GREAT_CIRCLE, l2="euclidean", haversine=GREAT_CIRCLE),
        "NAME", "euclidean (the default), or cosine to cluster directions.",
    )  # fmt: skip


class Algorithm:
    """What a declaration provides, besides its options."""

    name: ClassVar[str]
    predicts: ClassVar[bool] = True
    takes_categories: ClassVar[bool] = False
    for_more: ClassVar[str] = ""  # what to try when everything is noise
    for_several: ClassVar[str] = ""  # and when everything is one cluster
    metric: str | None

    @property
    def has_tree(self) -> bool:
        return False

    @property
    def adds(self) -> tuple[str, ...]:
        """Its columns of the result, besides `cluster`."""
        return ()

    @property
    def suits_index(self) -> bool:
        """Whether it may take its rows from an index, in the index's order."""
        return True

    def check(self) -> None:
        """Refuse parameters that do not go together."""

    def cluster(self, task: "Task") -> "Labels":
        """Label the task's rows, through a sample if it asks for one."""
        if task.sample is None:
            return self.label(task)
        from shoal.engine.sampling import label_by_sample

        return label_by_sample(task, self)

    def label(self, task: "Task") -> "Labels":
        raise NotImplementedError

    def on_sample(self, space: "Space", rows: float, weight: float) -> tuple[Self, "Ball | None"]:
        """For a sample whose rows each stand for so many rows, of so much weight in all.

        Gives the parameters to use, and how far a row may be from a sampled core row to join it.
        With no ball, every row follows the nearest sampled row.
        """
        return self, None
