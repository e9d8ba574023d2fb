"""What the algorithms' declarations share. They stay light, because `shoal --help` imports them."""

import os
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from shoal.engine.errors import InputError
from shoal.engine.options import (
    Parser,
    changed_values,
    checked,
    choice,
    exponent,
    names_or_places,
    option,
    options_of,
    switch,
)
lazy from shoal.engine.algorithms import ALGORITHMS
lazy from shoal.engine.features import Space
lazy from shoal.engine.labels import Labels
lazy from shoal.engine.metrics import Ball
lazy from shoal.engine.sampling import label_by_sample
lazy from shoal.engine.task import Task

GREAT_CIRCLE = "great-circle"
CUTS = {
    "n_clusters": "-k", "height": "--height", "eps": "--eps", "xi": "--xi",
    "min_cluster_size": "--min-cluster-size",
}  # fmt: skip

DOCUMENTS, SHAPES = "documents", "shapes"  # the metrics that --text and --geometry stand for
FLAT = ("euclidean", "cosine", GREAT_CIRCLE)
POINTS = (*FLAT, "manhattan", "chebyshev", "minkowski", "correlation")
OBJECTS = ("jaccard", DOCUMENTS, SHAPES)
RULED = ("hamming", "gower", "jaccard", DOCUMENTS)

_ALIASES = {
    "l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "haversine": GREAT_CIRCLE,
    "matching": "hamming",
}  # fmt: skip
_OWN = "python:"
_functions: dict[str, Any] = {}


def or_function(parse: Parser) -> Parser:
    """A function is stored by a name that only this process knows, and is never imported by it."""

    def parse_either(value: Any) -> Any:
        if callable(value):
            label = getattr(value, "__qualname__", type(value).__name__)
            _functions[name := f"{_OWN}{label}@{os.getpid():x}.{id(value):x}"] = value
            return name
        return value if is_function(value) else parse(value)

    return parse_either


def is_function(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(_OWN)


def function_named(name: str) -> Any:
    if name not in _functions:
        raise InputError(
            f"this needs the Python function {name.removeprefix(_OWN).rpartition('@')[0]}, which "
            "is not stored; cluster again from Python, under the same name"
        )
    return _functions[name]


def metric_option(
    help: str = "euclidean (the default), manhattan, chebyshev, minkowski, cosine or correlation.",
) -> Any:
    """It takes every name. `Algorithm.check_metric` knows which go with a method."""
    return option(None, or_function(choice(*POINTS, *RULED, SHAPES, **_ALIASES)), "NAME", help)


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
    return metric_option("euclidean (the default), or cosine to cluster directions.")


def categorical_option() -> Any:
    return option(
        (), names_or_places, "A,B", "Features that are categories, whatever their values look like."
    )


def numeric_option() -> Any:
    return option((), names_or_places, "A,B", "Features that are numbers, likewise.")


def damping_option() -> Any:
    return option(
        None, choice("log", "sqrt", "none", "binary"), "HOW",
        "For --text, what a term's count becomes: log (1 + ln n, the default), sqrt, none, binary.",
    )  # fmt: skip


def idf_option() -> Any:
    return option(False, switch, "", "For --text, weigh each term by its rarity.")


class Algorithm:
    """What a declaration provides, besides its options."""

    name: ClassVar[str]
    cuts: ClassVar[tuple[str, ...]] = ()  # the options that say where a tree is cut, one at a time
    metrics: ClassVar[tuple[str, ...]] = FLAT
    for_more: ClassVar[str] = ""  # what to try when everything is noise
    for_several: ClassVar[str] = ""  # and when everything is one cluster
    overlaps: ClassVar[bool] = False  # a row may be in several clusters
    metric: str | None

    @property
    def has_tree(self) -> bool:
        return False

    @property
    def adds(self) -> tuple[str, ...]:
        """Its columns of the result, besides `cluster`."""
        return ()

    @property
    def notes(self) -> tuple[str, ...]:
        """Its columns of `<name>_clusters` that are no numbers."""
        return ()

    @property
    def suits_index(self) -> bool:
        """Whether it may take its rows from an index, in the index's order."""
        return not self.is_ruled

    @property
    def suits_crew(self) -> bool:
        """Whether its scans go through `scans`, and so can run on other machines."""
        return False

    @property
    def is_ruled(self) -> bool:
        """Whether its rows are more than points."""
        return self.metric in (*RULED, SHAPES) or is_function(self.metric)

    @property
    def takes_categories(self) -> bool:
        return self.metric in ("hamming", "gower")

    @property
    def shaping(self) -> dict[str, Any]:
        """Those of its options that the space needs."""
        if self.metric != DOCUMENTS:
            return {}
        return {name: getattr(self, name) for name in ("damping", "idf")}

    @property
    def attributes(self) -> tuple[tuple[Any, ...], dict[Any, float]]:
        """The columns in which neighbours must be equal, and those in which they must be close."""
        return (), {}

    @property
    def takes_changes(self) -> bool:
        """Whether a watched result can be changed in place."""
        return False

    def check(self) -> None:
        """Refuse parameters that do not go together."""

    def check_metric(self) -> None:
        metric = "gower" if is_function(self.metric) else self.metric or "euclidean"
        if metric not in self.metrics:
            what = {
                DOCUMENTS: "text",
                SHAPES: "geometry",
                GREAT_CIRCLE: "--lon and --lat",
                "jaccard": "sets",
            }.get(metric, f"the {metric} metric")
            what = "a metric of your own" if is_function(self.metric) else what
            *others, last = (name for name, each in ALGORITHMS.items() if metric in each.metrics)
            raise InputError(f"{self.name} cannot take {what}; {', '.join(others)} and {last} can")
        for name in ("damping", "idf") * (self.metric != DOCUMENTS):
            if getattr(self, name, None):
                raise InputError(f"--{name} goes with --text")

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

    def choose(self, task: Task) -> dict[str, Any]:
        """Values for the parameters that were left to the data."""
        return {}

    def with_chosen(self, chosen: dict[str, Any] | None) -> Self:
        changed = copy(self)
        vars(changed).update(chosen or {})
        return changed

    def cluster(self, task: Task) -> Labels:
        """Label the task's rows, through a sample if it asks for one."""
        if task.sample is None:
            return self.label(task)
        return label_by_sample(task, self)

    def label(self, task: Task) -> Labels:
        raise NotImplementedError

    def on_sample(self, space: Space, rows: float, weight: float) -> tuple[Self, Ball | None]:
        """For a sample whose rows each stand for so many rows, of so much weight in all.

        Gives the parameters to use, and how far a row may be from a sampled core row to join it.
        With no ball, every row follows the nearest sampled row.
        """
        return self, None


@dataclass(kw_only=True, eq=False)
class Measured(Algorithm):
    """The options of a method that needs nothing but a distance."""

    metrics: ClassVar[tuple[str, ...]] = (*POINTS, *RULED)

    metric: Any = metric_option(
        "euclidean (the default), manhattan, chebyshev, minkowski, cosine, correlation, hamming "
        "(on categories) or gower (on mixed rows)."
    )
    p: float | str | None = p_option()
    categorical: tuple[Any, ...] = categorical_option()
    numeric: tuple[Any, ...] = numeric_option()
    damping: str | None = damping_option()
    idf: bool = idf_option()

    def check(self) -> None:
        check_p(self.metric, self.p)
        if (self.categorical or self.numeric) and self.metric != "gower":
            raise InputError("--categorical and --numeric go with --metric gower, or with kmodes")
