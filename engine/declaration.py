"""What the algorithms' declarations share. They stay light, because `shoal --help` imports them."""

from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar, Self

from shoal.engine.errors import InputError
from shoal.engine.options import changed_values, checked, choice, exponent, option, options_of

if TYPE_CHECKING:
    from shoal.engine.features import Space
    from shoal.engine.labels import Labels
    from shoal.engine.metrics import Ball
    from shoal.engine.task import Task

GREAT_CIRCLE = "great-circle"
CUTS = {
    "n_clusters": "-k", "height": "--height", "eps": "--eps", "xi": "--xi",
    "min_cluster_size": "--min-cluster-size",
}  # fmt: skip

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


def check_unit(name: str, length: float | str | None, metric: str | None) -> None:
    """A distance has a unit exactly when it is on the globe."""
    if isinstance(length, str) and metric != GREAT_CIRCLE:
        raise InputError(
            f"{name} {length} has a unit, which needs a longitude and a latitude; "
            "for other columns give a plain number, in their own units"
        )
    if isinstance(length, int | float) and metric == GREAT_CIRCLE:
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
    cuts: ClassVar[tuple[str, ...]] = ()  # the options that say where a tree is cut, one at a time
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

    @property
    def takes_changes(self) -> bool:
        """Whether a watched result can be changed in place."""
        return False

    def check(self) -> None:
        """Refuse parameters that do not go together."""

    @property
    def sampled_parameters(self) -> dict[str, Any]:
        """Those that a sample's facts name: not the ones that a later cut may change."""
        free = self.cuts if self.has_tree else ()
        return {name: value for name, value in changed_values(self).items() if name not in free}

    def check_one_cut(self) -> None:
        if all(getattr(self, name) is not None for name in self.cuts):
            raise InputError(f"give either {' or '.join(self.cuts)}, and not both")

    def recut(self, given: dict[str, Any]) -> Self:
        """With another cut. `given` has some of the options of `shoal cut`."""
        options = {name: each for each in options_of(self) for name in (each.name, *each.aliases)}
        free = {*self.cuts, "min_cluster_size"} if self.has_tree and self.cuts else set()
        taken = [name for name in CUTS if name in options and options[name].name in free]
        if not taken:
            raise InputError(f"this {self.name} clustering keeps no tree or order to cut")
        if not given or given.keys() - taken:
            flags = ", ".join(dict.fromkeys(CUTS[name] for name in taken))
            raise InputError(f"say where to cut: {self.name} takes {flags}")
        changed, values = copy(self), {options[name].name: value for name, value in given.items()}
        for name in self.cuts if values.keys() & self.cuts else ():
            setattr(changed, name, options[name].default)
        for name, value in values.items():
            setattr(changed, name, checked(name, options[name].parse, value))
        if len(values) < len(given):
            raise InputError("--height and --eps are the same thing; give one")
        changed.check()
        return changed

    def choose(self, task: "Task") -> dict[str, Any]:
        """Values for the parameters that were left to the data."""
        return {}

    def with_chosen(self, chosen: dict[str, Any] | None) -> Self:
        changed = copy(self)
        vars(changed).update(chosen or {})
        return changed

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
