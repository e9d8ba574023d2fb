"""The declarations of DBSCAN and of its generalised form, which are one scheme."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

lazy import numpy as np

from shoal.engine.declaration import (
    RULED,
    SHAPES,
    Algorithm,
    Measured,
    check_unit,
    is_function,
    or_function,
)
from shoal.engine.errors import InputError
from shoal.engine.options import (
    at_least,
    choice,
    distance,
    metres,
    names,
    names_or_places,
    option,
    switch,
    whole,
)
lazy from shoal.engine.access import Rows, Source
lazy from shoal.engine.dbscan import Dbscan
lazy from shoal.engine.density import Density
lazy from shoal.engine.features import Space
lazy from shoal.engine.k_distances import KDistances
lazy from shoal.engine.labels import Labels
lazy from shoal.engine.metrics import GROUP_GAP, Ball
lazy from shoal.engine.scans import changed
lazy from shoal.engine.spill import Vector
lazy from shoal.engine.task import Task

_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MOST_GATES = 64


def _deltas(value: Any) -> tuple[tuple[str | int, float], ...]:
    """From 'a=1,b=10min', a mapping, or a list of such texts or of pairs."""
    try:
        listed = (
            value.items()
            if isinstance(value, Mapping)
            else [value]
            if isinstance(value, str)
            else value
        )
        pairs = [
            pair
            for each in listed
            for pair in (
                [p.rsplit("=", 1) for p in names(each)] if isinstance(each, str) else [each]
            )
        ]
        return tuple(
            (names_or_places([c.strip() if type(c) is str else c])[0], _delta(d)) for c, d in pairs
        )
    except TypeError, ValueError, KeyError:
        units = ", ".join(filter(None, _SECONDS))
        raise ValueError(f"such as colour=5 or ts=10min; the units of time are {units}") from None


def _delta(value: Any) -> float:
    spelled = re.fullmatch(r"(.*[\d.])\s*([a-z]*)\s*", value) if isinstance(value, str) else None
    number, unit = spelled.groups() if spelled else (value, "")
    return float(at_least(0)(number) * _SECONDS[unit])


def _least_weight(value: Any) -> float | str:
    is_share = isinstance(value, str) and value.strip().endswith("%")
    try:
        number = at_least(1e-100)(value.strip()[:-1] if is_share else value)
    except ValueError:
        number = math.inf
    if number > (100 if is_share else 1e100):
        raise ValueError("a number above 0, or a share such as 5%")
    return f"{number!r}%" if is_share else float(number)


def _crs(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("an EPSG code such as 4326, or planar")
    return str(value).strip()


@dataclass(kw_only=True, eq=False)
class DBSCAN(Measured):
    """Clusters are dense regions of any shape; rows in sparse regions are noise."""

    name = "dbscan"
    for_more = "a larger --eps or a smaller --min-samples"
    for_several = "a smaller --eps or a larger --min-samples"
    metrics = (*Measured.metrics, SHAPES)

    eps: float | str | None = option(
        None, distance, "DISTANCE",
        "Rows at most this far apart are neighbours. On the globe it needs a unit: 150m, 2km, 1mi. "
        "By default, what shoal suggest would say.",
    )  # fmt: skip
    min_samples: int = option(
        5, whole(1, 10**15), "N",
        "A row is core when its neighbours, itself included, number (or weigh) this much.",
    )  # fmt: skip
    min_weight: float | str | None = option(
        None, _least_weight, "X", "Or when they weigh this much, or this share of all: 2.5, 5%."
    )
    area: bool = option(False, switch, "", "Each shape weighs its area, times any --weight.")
    predicate: Any = option(
        None, or_function(choice("intersects", "touches")), "NAME",
        "Instead of --eps, shapes are neighbours if one intersects, or touches, the other.",
    )  # fmt: skip
    same: tuple[Any, ...] = option(
        (), names_or_places, "A,B", "Neighbours must also be equal in these columns."
    )
    within: Any = option(
        (), _deltas, "A=X,...", "And at most so far apart in these: colour=5,ts=10min."
    )
    crs: str | None = option(
        None, _crs, "CRS", "That of the shapes, such as 4326, or planar; by default their SRID."
    )
    hull: bool = option(False, switch, "", "Give each cluster's convex hull, as geometry.")

    @property
    def adds(self) -> tuple[str, ...]:
        return ("core",)

    @property
    def notes(self) -> tuple[str, ...]:
        return ("geometry",) * self.hull

    @property
    def takes_changes(self) -> bool:
        is_local = not (isinstance(self.min_weight, str) or self.hull)
        return (
            is_local
            and not (self.is_ruled and self.metric != SHAPES)
            and not is_function(self.predicate)
        )

    @property
    def suits_crew(self) -> bool:
        return not (self.is_ruled or self.predicate)

    @property
    def suits_index(self) -> bool:
        return not (self.is_ruled or self.within or self.predicate or self.same)

    @property
    def attributes(self) -> tuple[tuple[Any, ...], dict[Any, float]]:
        return self.same, dict(self.within)

    @property
    def is_general(self) -> bool:
        """Whether its neighbours are more than the rows within eps by a distance."""
        return bool(self.metric == SHAPES or self.within or self.predicate)

    @property
    def shaping(self) -> dict[str, Any]:
        named = ("eps", "predicate", "crs", "area") if self.is_general else ()
        general = {name: getattr(self, name) for name in named}
        return super().shaping | general

    def check(self) -> None:
        super().check()
        if self.metric != SHAPES:
            check_unit("eps", self.eps, self.metric)
            for name in ("area", "crs", *["predicate"] * (not is_function(self.predicate))):
                if getattr(self, name):
                    raise InputError(f"--{name} is for shapes; name their column in --geometry")
        if self.metric in RULED and (self.within or self.predicate):
            raise InputError(
                f"--within and predicates go with numbers or shapes, not {self.metric}"
            )
        if is_function(self.metric) and (self.within or self.predicate):
            raise InputError("--within and predicates do not go with a metric of your own")
        if self.eps is not None and self.predicate in ("intersects", "touches"):
            raise InputError("give either --eps or --predicate, and not both")
        if self.eps is None and self.predicate is None and self.is_general:
            raise InputError(
                "say what neighbours are with --eps" + " or --predicate" * (self.metric == SHAPES)
            )
        if self.eps is None and self.predicate is None and self.min_weight is not None:
            raise InputError("--min-weight needs an --eps")
        if len(dict(self.within)) < len(self.within):
            raise InputError("--within names a column twice")
        if len(self.within) > _MOST_GATES:
            raise InputError(f"--within takes at most {_MOST_GATES} columns")

    def choose(self, task: Task) -> dict[str, Any]:
        if self.eps is not None or self.predicate is not None:
            return {}
        found = KDistances(task, self.p, max(self.min_samples, 2)).valley()
        return {} if found is None else {"eps": found}

    def cluster(self, task: Task) -> Labels:
        """With no eps chosen, no row has enough neighbours at any."""
        if task.sample and (self.is_general or self.min_weight):
            raise InputError(
                "--sample does not go with shapes, predicates, --within or --min-weight"
            )
        is_flat = task.space.features - len(task.space.gates) == 2 and not self.is_ruled
        if self.hull and not (is_flat or self.metric == SHAPES):
            raise InputError("--hull needs shapes, a longitude and a latitude, or two numbers")
        nothing = None if self.predicate else "0m" if task.space.on_globe else 0.0
        return Algorithm.cluster(replace(self, eps=nothing if self.eps is None else self.eps), task)

    def label(self, task: Task) -> Labels:
        source = (
            _as_shares(task, is_pooled=bool(self.same))
            if isinstance(self.min_weight, str)
            else task.source
        )
        density = self.density(task.space)
        pages = source.pages(density.bytes_per_row(task.space.axes))
        run = Dbscan(task.workspace, pages, density, task.in_full)
        return run.labels(source.rows)._replace(reach=(self.eps, self.p))

    def density(self, space: Space) -> Density:
        need = self.min_weight or self.min_samples
        return space.density(
            self.eps, self.p, float(need[:-1]) / 100 if isinstance(need, str) else need
        )

    def on_sample(self, space: Space, rows: float, weight: float) -> tuple[Self, Ball | None]:
        """Widens the ball until, at the least density that is core, it holds a few sampled rows.

        A ruler's balls have no volume to go by, so there it is the least density that rises.
        """
        assert self.eps is not None
        few = space.few_rows
        if space.ruler is not None:
            denser = replace(self, min_samples=max(self.min_samples, math.ceil(2 * weight)))
            return denser, space.ball(self.eps)
        volume = min(max(few * weight / self.min_samples, 1), rows)
        stretch = volume ** ((2 if space.is_angular else 1) / space.dimensions)
        eps = (
            f"{metres(self.eps) * stretch:.6g}m"
            if isinstance(self.eps, str)
            else self.eps * stretch
        )
        wider = replace(self, eps=eps, min_samples=math.floor(self.min_samples * volume))
        return wider, space.ball(eps, self.p)


@dataclass(kw_only=True, eq=False)
class GDBSCAN(DBSCAN):
    """DBSCAN with any neighbourhood and weight: shapes, predicates, attributes and areas."""

    name = "gdbscan"


def _as_shares(task: Task, *, is_pooled: bool) -> Source:
    """The rows, each weighing its share of its group, or of them all."""
    source, grouped = task.source, task.space.grouped and not is_pooled
    totals = Vector(task.workspace, 1 + source.rows * grouped, float)

    def weighed(rows: Rows) -> tuple[Any, Any]:
        groups = (rows.points[:, 0] / GROUP_GAP * grouped).astype(np.int64)
        return groups, np.ones(len(groups)) if rows.weights is None else rows.weights

    count = 1
    for groups, weights in changed(source.scan(), weighed):
        distinct, places = np.unique(groups, return_inverse=True)
        sums, count = totals.take(distinct), max(count, distinct.max(initial=0) + 1)
        np.add.at(sums, places, weights)
        totals.put(distinct, sums)
    known = totals.read(0, count) if task.workspace.crew else totals

    def shared(rows: Rows) -> Rows:
        groups, weights = weighed(rows)
        whole = np.maximum(known.take(groups), 1e-300) * (1 - 1e-12)  # for the sum's rounding
        return rows._replace(weights=weights / whole)

    return source.like(task.space, source.rows, lambda: changed(source.scan(), shared))
