"""A job: what to cluster and how. Flags, Python calls and the catalog all lead to one of these."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from shoal.engine.algorithms import algorithm_named
from shoal.engine.declaration import DOCUMENTS, GREAT_CIRCLE, OBJECTS, SHAPES, Algorithm
from shoal.engine.errors import InputError
from shoal.engine.options import (
    at_least,
    changed_values,
    choice,
    distance,
    folder,
    fraction,
    memory_size,
    names,
    option,
    parsed_parts,
    switch,
    whole,
)
from shoal.engine.options import text as _text

KEPT_RUNS = 1000
PROFILED_ROWS = 250_000  # beyond this, profiles rest on a sample and wait to be asked for

_OBJECTS = {"geometry": (SHAPES, "euclidean"), "text": (DOCUMENTS, "cosine"), "set": ("jaccard",)}


def _delimiter(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("some text, such as ; or a space")
    return value


@dataclass(kw_only=True)
class Features:
    """The columns that make a row's point, and those that identify it."""

    columns: tuple[str, ...] = option(
        (), names, "A,B", "The features. A column may be a numeric array or a pgvector vector."
    )
    lon: str | None = option(None, _text, "COLUMN", "Longitude in degrees, instead of --columns.")
    lat: str | None = option(None, _text, "COLUMN", "Latitude in degrees.")
    key: tuple[str, ...] = option(
        (), names, "A,B", "What identifies a row; by default the primary key, or SQLite's rowid."
    )

    @property
    def features(self) -> tuple[str, ...]:
        return (self.lon, self.lat) if self.lon and self.lat else self.columns

    def named(self, features: tuple[str, ...]) -> Self:
        """With the features spelled another way."""
        if self.columns:
            return replace(self, columns=features)
        return replace(self, lon=features[0], lat=features[1])

    def checked_metric(self, metric: str | None) -> str | None:
        """The metric to use, if the features are named properly and go with the one given."""
        if bool(self.lon) != bool(self.lat):
            raise InputError("--lon and --lat go together")
        if bool(self.lon) == bool(self.columns):
            raise InputError("name the features with either --columns a,b or --lon a --lat b")
        if self.lon and metric not in (None, GREAT_CIRCLE):
            raise InputError(f"--lon and --lat are measured on the globe, not by {metric}")
        if self.columns and metric == GREAT_CIRCLE:
            raise InputError("great-circle distances need --lon and --lat instead of --columns")
        return GREAT_CIRCLE if self.lon else metric


@dataclass(kw_only=True)
class Describing:
    describe: tuple[str, ...] = option(
        (), names, "A,B", "Also profile these columns, which are not clustered on."
    )


@dataclass(kw_only=True)
class Data(Describing, Features):
    """The rows, their preparation, and where the result goes."""

    geometry: str | None = option(
        None,
        _text,
        "COLUMN",
        "Shapes, instead of --columns: PostGIS, WKB, WKT, GeoJSON, GeoPackage.",
    )
    text: str | None = option(None, _text, "COLUMN", "Documents, measured by cosine.")
    set: str | None = option(
        None, _text, "COLUMN", "Sets, measured by Jaccard: an array, JSON or delimited text."
    )
    delimiter: str | None = option(
        None, _delimiter, "TEXT", "What lies between the members of --set; by default a comma."
    )
    name: str | None = option(
        None,
        _text,
        "NAME",
        "The result's name; <table>_<algorithm> by default. A rerun replaces it.",
    )
    keep: tuple[str, ...] = option((), names, "A,B", "Copy these columns into the result.")
    where: str | None = option(
        None, _text, "SQL", "Cluster only the rows that meet this condition."
    )
    group_by: tuple[str, ...] = option((), names, "A,B", "Cluster each group of rows by itself.")
    weight: str | None = option(None, _text, "COLUMN", "How many rows each row counts for.")
    log: tuple[str, ...] = option(
        (), names, "A,B", "Replace these features by ln(1 + |x|), keeping the sign."
    )
    scale: str = option(
        "none", choice("none", "standard", "minmax", "robust"), "HOW",
        "Rescale each feature: none, standard, minmax or robust.",
    )  # fmt: skip
    missing: str | None = option(
        None, choice("skip", "mean", "error"), "HOW",
        "For a missing value: skip the row (the default), use the mean, or stop with an error.",
    )  # fmt: skip
    write_column: str | None = option(
        None, _text, "COLUMN", "Also store each label in this column of the source table."
    )
    profile: bool = option(
        False, switch, "", "Keep profiles in <name>_profile and <name>_rules, as --describe does."
    )
    sample: int | None = option(
        None, whole(1, 2**53), "N",
        "Cluster this many rows, spread over the pages, and carry the result to every row.",
    )  # fmt: skip
    index: str = option(
        "auto", choice("auto", "none"), "auto|none", "Whether to use a stored index that matches."
    )
    seed: int = option(0, whole(0, 2**32 - 1), "N", "The seed of any random choice.")

    @property
    def _objects(self) -> list[str]:
        return [name for name in _OBJECTS if getattr(self, name)]

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(getattr(self, name) for name in self._objects) or super().features

    def named(self, features: tuple[str, ...]) -> Self:
        own: dict[str, Any] = dict(zip(self._objects, features, strict=False))
        return replace(self, **own) if own else super().named(features)

    def checked_metric(self, metric: str | None) -> str | None:
        ways = len(self._objects) + bool(self.columns) + bool(self.lon or self.lat)
        if ways != 1:
            raise InputError(
                "name the features with either --columns a,b or --lon a --lat b, or with one of "
                "--geometry, --text and --set"
            )
        if self.delimiter and not self.set:
            raise InputError("--delimiter goes with --set")
        for name, metrics in _OBJECTS.items():
            if name in self._objects and metric not in (None, *metrics):
                raise InputError(f"--{name} has a distance of its own; leave out --metric")
            if name not in self._objects and metric == metrics[0]:
                raise InputError(f"for that metric, name one column in --{name}")
        return _OBJECTS[self._objects[0]][0] if self._objects else super().checked_metric(metric)


@dataclass(kw_only=True)
class Target:
    """The rows to predict, and where their labels go."""

    into: str | None = option(None, _text, "TABLE", "The table to write. A rerun refills it.")
    columns: tuple[str, ...] = option(
        (), names, "A,B", "The features, in order, if their names here are not the clustering's."
    )
    key: tuple[str, ...] = option((), names, "A,B", "What identifies a row.")
    keep: tuple[str, ...] = option((), names, "A,B", "Copy these columns beside the labels.")
    where: str | None = option(None, _text, "SQL", "Label only the rows that meet this condition.")


@dataclass(kw_only=True)
class Cut:
    """Where to cut a stored tree or order. Each method takes some of these."""

    n_clusters: int | None = option(None, whole(1, 2**53), "K", "Into this many clusters.", "k")
    height: float | str | None = option(None, distance, "HEIGHT", "Make every merge up to this.")
    eps: float | str | None = option(None, distance, "DISTANCE", "As DBSCAN would at this eps.")
    xi: float | None = option(None, fraction, "X", "Where reachability changes this steeply.")
    min_cluster_size: int | None = option(
        None, whole(1, 10**15), "N", "Smaller clusters are noise."
    )


@dataclass(kw_only=True)
class Suggestion:
    """What `shoal suggest` takes, besides the options of DBSCAN that it `SHARES`."""

    SHARES: ClassVar = (
        "metric", "p", "categorical", "numeric", "damping", "idf", "text", "set", "delimiter",
        "columns", "lon", "lat", "key", "where", "group_by", "weight", "log",
        "scale", "missing", "seed", "memory", "threads", "scratch_dir",
    )  # fmt: skip

    k: int | None = option(
        None, whole(1, 10**15), "K", "The neighbour to measure; by default 2 x features - 1.", "k"
    )
    min_samples: int | None = option(None, whole(2, 10**15), "N", "Or this, which is k + 1.")

    @classmethod
    def apart(cls, options: dict[str, Any]) -> tuple[Suggestion, dict[str, Any]]:
        """Its own options, and the rest."""
        (own,) = parsed_parts([cls], {k: v for k, v in options.items() if k not in cls.SHARES})
        if own.k and own.min_samples:
            raise InputError("give either k or min_samples, and not both")
        return own, {name: value for name, value in options.items() if name in cls.SHARES}


@dataclass(kw_only=True)
class Resources:
    """What a run may use. None of it changes the result."""

    memory: int = option(
        1 << 30, memory_size, "SIZE", "Working memory: 1GB by default, least 16MB."
    )
    threads: int | None = option(None, whole(1, 1024), "N", "All usable cores by default.")
    scratch_dir: str | None = option(
        None, folder, "DIR", "Where to spill; the system's temporary folder by default."
    )


@dataclass(kw_only=True)
class Watching:
    """How a watched clustering is kept current."""

    drift: float = option(
        0.1, at_least(0), "SHARE",
        "Fit a model again once this share of its rows, or of its cost, has changed.",
    )  # fmt: skip
    debounce: float = option(
        2.0,
        at_least(0),
        "SECONDS",
        "How long a table must rest before a worker clusters it afresh.",
    )
    interval: float = option(
        60.0,
        at_least(1),
        "SECONDS",
        "How often a worker reads a source whose changes are not logged.",
    )
    history: int = option(KEPT_RUNS, whole(1, 100_000), "N", "How many runs the history keeps.")

    @classmethod
    def declared(cls, value: Any) -> Watching | None:
        """From the `watch` of a request or of a job file."""
        if not isinstance(value, bool | dict):
            raise InputError("watch must be true, false, or a table of its options")
        return None if value is False else parsed_parts([cls], {} if value is True else value)[0]


@dataclass
class Job:
    table: str
    algorithm: Algorithm
    data: Data
    resources: Resources

    @classmethod
    def of(cls, table: str, algorithm: str, options: dict[str, Any]) -> Job:
        """A job from its options in one flat dict, checked as far as can be without a database."""
        parts = (algorithm_named(algorithm), Data, Resources)
        job = cls(check_table(table), *parsed_parts(parts, options))
        data = job.data
        job.algorithm.metric = data.checked_metric(job.algorithm.metric)
        job.algorithm.check_metric()
        job.algorithm.check()
        job._check_preparation()
        return job

    @classmethod
    def stored(cls, definition: dict[str, Any], overrides: dict[str, Any]) -> Job:
        return cls.of(
            definition["table"], definition["algorithm"], definition["options"] | overrides
        )

    def _check_preparation(self) -> None:
        data, metric, (same, _) = self.data, self.algorithm.metric, self.algorithm.attributes
        is_unscaled = metric in (GREAT_CIRCLE, "hamming", *OBJECTS)
        if is_unscaled and (data.log or data.scale != "none" or data.missing == "mean"):
            what = "--lon and --lat" if data.lon else "shapes, text, sets or categories"
            raise InputError(f"--log, --scale and --missing mean do not apply to {what}")
        if metric == "gower" and data.scale != "none":
            raise InputError("gower scales each number by its range; leave out --scale")
        if same and data.missing == "mean":
            raise InputError("the columns of --same have no mean; leave out --missing mean")
        if same and data.group_by and isinstance(getattr(self.algorithm, "min_weight", 0), str):
            raise InputError("a share of the weight goes with --same or --group-by, and not both")

    @property
    def keeps_null(self) -> bool:
        """Whether NULL is a category of its own."""
        return self.data.missing != "skip" and not self.algorithm.is_ruled

    @property
    def shaping(self) -> dict[str, Any]:
        """See `Space.options`."""
        own = {"jaccard": "delimiter", "gower": "missing"}.get(str(self.algorithm.metric))
        return self.algorithm.shaping | ({own: getattr(self.data, own)} if own else {})

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults. `Job.of` takes them back."""
        return changed_values(self.algorithm, self.data, self.resources)


def has_profiles(options: dict[str, Any]) -> bool:
    return bool(options.get("profile") or options.get("describe"))


def as_stored(definition: dict[str, Any]) -> Any:
    """As it would come back from the catalog."""
    return json.loads(json.dumps(definition))


def given(options: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (options or {}).items() if value is not None}


def without_flags(message: str) -> str:
    """For options that were given as JSON or TOML. Quoted text is the user's own."""

    def spelled(found: re.Match[str]) -> str:
        return found[0] if found[1] is None else found[1].replace("-", "_")

    return re.sub(
        r"(?<!\w)'[^']*'|(?<!\S)--(?!store|catalog|refit)([a-z]+(?:-[a-z]+)*)", spelled, message
    )


def check_table(table: object) -> str:
    if not isinstance(table, str) or "\0" in table:
        raise InputError("the table must be given by its name")
    return table
