"""A job: what to cluster and how. Flags, Python calls and the catalog all lead to one of these."""

from dataclasses import dataclass
from typing import Any

from shoal.engine.algorithms import GREAT_CIRCLE, Algorithm, algorithm_named
from shoal.engine.errors import InputError, suggestion
from shoal.engine.options import (
    choice,
    folder,
    memory_size,
    names,
    option,
    options_of,
    parsed,
    text,
    values_of,
    whole,
)


@dataclass(kw_only=True)
class Data:
    """The rows, the features, and where the result goes."""

    columns: tuple[str, ...] = option(
        (), names, "A,B", "The features. A column may be a numeric array or a pgvector vector."
    )
    lon: str | None = option(None, text, "COLUMN", "Longitude in degrees, instead of --columns.")
    lat: str | None = option(None, text, "COLUMN", "Latitude in degrees.")
    name: str | None = option(
        None,
        text,
        "NAME",
        "The result's name; <table>_<algorithm> by default. A rerun replaces it.",
    )
    key: tuple[str, ...] = option(
        (), names, "A,B", "What identifies a row; by default the primary key, or SQLite's rowid."
    )
    keep: tuple[str, ...] = option((), names, "A,B", "Copy these columns into the result.")
    where: str | None = option(None, text, "SQL", "Cluster only the rows that meet this condition.")
    group_by: tuple[str, ...] = option((), names, "A,B", "Cluster each group of rows by itself.")
    weight: str | None = option(None, text, "COLUMN", "How many rows each row counts for.")
    log: tuple[str, ...] = option(
        (), names, "A,B", "Replace these features by ln(1 + |x|), keeping the sign."
    )
    scale: str = option(
        "none", choice("none", "standard", "minmax", "robust"), "HOW",
        "Rescale each feature: none, standard, minmax or robust.",
    )  # fmt: skip
    missing: str = option(
        "skip", choice("skip", "mean", "error"), "HOW",
        "For a missing value: skip the row, use the column's mean, or stop with an error.",
    )  # fmt: skip
    write_column: str | None = option(
        None, text, "COLUMN", "Also store each label in this column of the source table."
    )
    seed: int = option(0, whole(0, 2**32 - 1), "N", "The seed of any random choice.")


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


@dataclass
class Job:
    table: str
    algorithm: Algorithm
    data: Data
    resources: Resources

    @classmethod
    def of(cls, table: str, algorithm: str, options: dict[str, Any]) -> "Job":
        """A job from its options in one flat dict, checked as far as can be without a database."""
        parts = (algorithm_named(algorithm), Data, Resources)
        homes = {each.name: part for part in parts for each in options_of(part)}
        for name in options.keys() - homes.keys():
            raise InputError(f"there is no option {name!r}{suggestion(name, homes)}")
        if not isinstance(table, str) or "\0" in table:
            raise InputError("the table must be given by its name")
        given = [{k: v for k, v in options.items() if homes[k] is part} for part in parts]
        job = cls(table, *map(parsed, parts, given))
        job._check()
        return job

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults. `Job.of` takes them back."""
        parts = (self.algorithm, self.data, self.resources)
        defaults = {each.name: each.default for part in parts for each in options_of(part)}
        values = {name: value for part in parts for name, value in values_of(part).items()}
        return {name: value for name, value in values.items() if value != defaults[name]}

    @property
    def features(self) -> tuple[str, ...]:
        data = self.data
        return (data.lon, data.lat) if data.lon and data.lat else data.columns

    def _check(self) -> None:
        data, algorithm = self.data, self.algorithm
        if bool(data.lon) != bool(data.lat):
            raise InputError("--lon and --lat go together")
        if bool(data.lon) == bool(data.columns):
            raise InputError("name the features with either --columns a,b or --lon a --lat b")
        if data.lon:
            if algorithm.metric not in (None, GREAT_CIRCLE):
                raise InputError(
                    f"--lon and --lat are measured on the globe, not by {algorithm.metric}"
                )
            if data.log or data.scale != "none" or data.missing == "mean":
                raise InputError(
                    "--log, --scale and --missing mean do not apply to --lon and --lat"
                )
            algorithm.metric = GREAT_CIRCLE
        elif algorithm.metric == GREAT_CIRCLE:
            raise InputError("great-circle distances need --lon and --lat instead of --columns")
        algorithm.check()
