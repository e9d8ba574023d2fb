"""Shoal from Python: `connect`, then cluster tables and manage the clusterings."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from shoal import words
from shoal.engine.declaration import Algorithm
from shoal.engine.errors import InputError
from shoal.engine.options import parsed, values_of
from shoal.engine.progress import Progress
from shoal.jobs.definition import Job, Resources
from shoal.jobs.home import Home
from shoal.jobs.index_definition import IndexJob
from shoal.storage.address import address_of
from shoal.storage.catalog import Entry
lazy from shoal.indexes import Index
lazy from shoal.jobs import predict, schedules
lazy from shoal.jobs.apply import apply
lazy from shoal.jobs.cut import cut, stored_linkage
lazy from shoal.jobs.indexes import create, find
lazy from shoal.jobs.refresh import refresh, watch
lazy from shoal.jobs.run import run
lazy from shoal.jobs.scoring import expression
lazy from shoal.jobs.study import study_of
lazy from shoal.jobs.suggest import suggest
lazy from shoal.jobs.watching import facts_of, set_watch
lazy from shoal.jobs.worker import Worker
lazy from shoal.report.page import LISTED, page_of
lazy from shoal.report.pictures import named


def connect(database: Any, *, store: Any = None, catalog_schema: str | None = None) -> Connection:
    """Open a PostgreSQL URL, a SQLite URL, the path of a SQLite file, or a SQLAlchemy Engine.

    `store` is another database to keep results and catalog in, and `catalog_schema` is a
    PostgreSQL schema for Shoal's own tables instead of `shoal`.
    """
    return Connection(Home(address_of(database)).moved(store, catalog_schema))


class Connection:
    """A database. It holds nothing open between calls, so threads may share it."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<shoal.Connection {self._home.source.label}>"

    def cluster(
        self, table: str, algorithm: Algorithm | str, *, overwrite: bool = False, store: Any = None,
        catalog_schema: str | None = None, dask: Any = None, progress: Progress | None = None,
        **options: Any,
    ) -> Clustering:  # fmt: skip
        """Cluster a table or a view, and return once the result is published.

        `algorithm` is an estimator or its name. `options` are those of `shoal run`, with `_` for
        `-`; the algorithm's parameters may be among them. `dask` is a scheduler's address or a
        `Client`, here and wherever else it is taken.
        """
        if isinstance(algorithm, Algorithm):
            parameters = values_of(algorithm)
            if (threads := parameters.pop("n_jobs", None)) not in (None, -1):
                parameters["threads"] = threads
            if (seed := parameters.pop("random_state", None)) is not None:
                parameters["seed"] = seed
            algorithm, options = algorithm.name, parameters | options
        elif not isinstance(algorithm, str):
            raise InputError("the algorithm must be a name, or an estimator such as shoal.DBSCAN()")
        job, home = Job.of(table, algorithm, options), self._home.moved(store, catalog_schema)
        return Clustering.of(
            home, run(replace(home, dask=dask), job, progress, overwrite=overwrite)
        )

    def suggest(
        self, table: str, *, progress: Progress | None = None, **options: Any
    ) -> dict[str, Any]:
        """DBSCAN's parameters for a table, with the options of `shoal suggest`. Writes nothing."""
        return suggest(self._home, table, options, progress)

    def clustering(self, name: str) -> Clustering:
        """A clustering that was made earlier."""
        return Clustering.of(self._home, self._home.entry(name))

    def clusterings(self) -> list[Clustering]:
        """Every clustering, by name."""
        return [Clustering.of(self._home, entry) for entry in self._home.entries()]

    def create_index(
        self, table: str, *, dask: Any = None, progress: Progress | None = None, **options: Any
    ) -> Index:
        """Build an index in the database. `options` are those of `shoal index create`."""
        job = IndexJob.of(table, options)
        return Index(create(replace(self._home, dask=dask), job, progress).name, self._home)

    def index(self, name: str) -> Index:
        """An index that was made earlier."""
        with self._home.catalog(writes=False) as catalog:
            return Index(find(catalog, name).name, self._home)

    def indexes(self) -> list[Index]:
        """Every index, by name."""
        with self._home.catalog(writes=False) as catalog:
            return [Index(entry.name, self._home) for entry in catalog.indexes.all()]

    def install(self) -> None:
        """Create Shoal's own tables, so that SQL can make requests before any run."""
        self._home.install()

    def work(
        self, *, once: bool = False, memory: int | str | None = None, threads: int | None = None,
        scratch_dir: Any = None,
    ) -> dict[str, int]:  # fmt: skip
        """Serve requests and schedules until interrupted, or with `once` until none is due.

        Returns how many jobs ended in each way.
        """
        resources = {"memory": memory, "threads": threads, "scratch_dir": scratch_dir}
        parsed(Resources, resources)
        worker = Worker(self._home, resources)
        with suppress(KeyboardInterrupt):
            worker.serve(once=once)
        return {
            state: worker.counts[state] for state in ("done", "failed", "retrying", "cancelled")
        }

    def apply(
        self, path: str | Path, *, dry_run: bool = False, progress: Progress | None = None
    ) -> list[dict[str, str]]:
        """Make the database agree with a job file. Returns each thing's kind, name and action."""
        return apply(self._home, Path(path), progress, dry_run=dry_run)

    def uninstall(self) -> list[str]:
        """Drop every clustering and index, and the catalog. Returns the clusterings' names."""
        return [entry.name.name for entry in self._home.uninstall()]


@dataclass
class Clustering:
    """A named definition, and the facts of its result as of the last run or look."""

    name: str
    schema: str | None
    algorithm: str
    table: str
    options: dict[str, Any] = field(repr=False)
    rows: int
    clusters: int
    noise: int
    skipped: int
    exact: bool
    seconds: float
    sample: dict[str, Any] | None = field(repr=False)  # its rows and parameters, if not exact
    index: str | None = field(repr=False)  # the stored index that the rows came from
    mode: str = field(repr=False)
    published: str = field(repr=False)
    warnings: list[str] = field(repr=False)
    sql: list[str] = field(repr=False)  # the result's views, ready for a query
    _home: Home = field(repr=False, compare=False)
    _stored_name: str = field(repr=False)
    written: int | None = field(default=None, repr=False)  # rows that --write-column changed
    changes: int | None = field(default=None, repr=False)  # rows that a watched refresh took in
    drift: float | None = field(default=None, repr=False)  # of a watched model, since its fit
    k: int | None = field(default=None, repr=False)  # this and the rest: for methods with a k
    scores: list[dict[str, Any]] | None = field(default=None, repr=False)  # of each k tried
    cost: float | None = field(default=None, repr=False)
    cost_kind: str | None = field(default=None, repr=False)
    bic: float | None = field(default=None, repr=False)
    silhouette: float | None = field(default=None, repr=False)
    reading: str | None = field(default=None, repr=False)
    sample_silhouette: float | None = field(default=None, repr=False)
    iterations: int | None = field(default=None, repr=False)
    converged: bool | None = field(default=None, repr=False)
    tree: dict[str, Any] | None = field(default=None, repr=False)  # BIRCH's
    chosen: dict[str, Any] | None = field(default=None, repr=False)  # an automatic eps or max_eps
    categorical: list[str] | None = field(default=None, repr=False)
    repaired: int | None = field(default=None, repr=False)  # invalid shapes that were read

    @classmethod
    def of(cls, home: Home, entry: Entry) -> Self:
        defined = {key: entry.definition[key] for key in ("algorithm", "table", "options")}
        place: dict[str, Any] = {"_home": home, "_stored_name": entry.name.sql}
        return cls(**entry.name._asdict(), **defined, **entry.facts, **place)

    def facts(self) -> dict[str, Any]:
        """The attributes, as `--json` prints them."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def refresh(
        self, *, full: bool = False, refit: bool = False, memory: int | str | None = None,
        threads: int | None = None, scratch_dir: Any = None, dask: Any = None,
        progress: Progress | None = None,
    ) -> Self:  # fmt: skip
        """Bring the result up to date with its source. Clusters keep their ids.

        A watched clustering applies just the changes, unless `full` is set. Stored means, scales
        and k are used again, and a model starts from the last one, unless `refit` is set.
        """
        resources = {"memory": memory, "threads": threads, "scratch_dir": scratch_dir}
        where = replace(self._home, dask=dask), self._stored_name, resources, progress
        return self._as(refresh(*where, full=full, refit=refit))

    def watch(self, *, progress: Progress | None = None, **options: Any) -> Self:
        """Capture the source's changes, and refresh. `options` are those of `shoal watch`."""
        return self._as(watch(self._home, self._stored_name, options, progress))

    def unwatch(self) -> bool:
        """Stop capturing changes. The result stays as it is. Returns whether it was watched."""
        return set_watch(self._home, self._home.entry(self._stored_name).name, None)

    def watching(self) -> dict[str, Any] | None:
        """If it is watched: the options, `how` it is kept current, and a worker's last `error`."""
        return facts_of(self._home, self._stored_name)

    def history(self) -> list[dict[str, Any]]:
        """Its last runs, oldest first, each with the `events` of its clusters."""
        return self._home.history(self._stored_name)

    def _as(self, entry: Entry) -> Self:
        vars(self).update(vars(self.of(self._home, entry)))
        return self

    def cut(self, *, progress: Progress | None = None, **options: Any) -> Self:
        """Publish other clusters from the stored tree or order, with the options of `shoal cut`."""
        return self._as(cut(self._home, self._stored_name, options, progress))

    def linkage_matrix(self) -> Any:
        """The tree in SciPy's form. Its leaves are in the order of their nodes."""
        return stored_linkage(self._home, self._stored_name)

    def predict(
        self, rows: Any, *, overwrite: bool = False, dask: Any = None,
        progress: Progress | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        """Label new rows, with the stored scaling.

        Given a table's name and the options of `shoal predict`, it writes the table `into`, and
        returns the facts of it. Given an array of features, it returns their clusters.
        """
        if isinstance(rows, str):
            where = replace(self._home, dask=dask), self._stored_name, rows
            return predict.predict_table(*where, options, progress, overwrite=overwrite)
        for name in [*options, *["dask"] * (dask is not None)]:
            raise InputError(f"the option {name!r} goes with a table, not with an array")
        return predict.predict_array(self._home, self._stored_name, rows)

    def expression(self) -> str:
        """SQL that gives the cluster of a row with the source's columns, inside the database."""
        return expression(self._home, self._stored_name)

    def schedule(self) -> dict[str, Any] | None:
        """Its `cron` expression, `timezone` and `next` run, if it has a schedule."""
        return schedules.facts_of(schedules.schedule_of(self._home, self._stored_name))

    def set_schedule(self, cron: str | None, timezone: str = "UTC") -> None:
        """Have a worker refresh it by a cron expression; or with None, no longer."""
        schedules.set_schedule(self._home, self._stored_name, cron, timezone)

    def largest(self, limit: int | None = 10) -> list[dict[str, Any]]:
        """Rows of `<name>_clusters`, by falling size; all of them if `limit` is None."""
        return self._home.largest_clusters(self._stored_name, limit)

    def profiles(
        self, limit: int = 10, *, progress: Progress | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """Of the largest clusters and of any noise. `describe` names more columns to profile."""
        with self._study(limit, options, progress) as study:
            return [profile.facts() for profile in study.profiles]

    def report(self, path: str | Path, *, progress: Progress | None = None, **options: Any) -> Path:
        """Write the report, a page that loads nothing. It takes `describe` too."""
        with self._study(LISTED, options, progress) as study:
            Path(path).write_text(page_of(study), "utf-8")
        return Path(path)

    def plot(
        self, picture: str = "rows", *, progress: Progress | None = None, **options: Any
    ) -> Any:
        """One of the report's pictures, as a Matplotlib figure."""
        with self._study(LISTED, options, progress) as study:
            return named(study, picture)

    def _study(self, limit: int, options: dict[str, Any], progress: Progress | None) -> Any:
        return study_of(self._home, self._stored_name, limit, options, progress)

    def to_arrow(self, relation: str = "labels") -> Any:
        """The `labels`, `clusters`, `tree`, `profile` or `rules`, whole."""
        return import_module("pyarrow").table(self._home.columns_of(self._stored_name, relation))

    def to_polars(self, relation: str = "labels") -> Any:
        """Likewise."""
        columns = self._home.columns_of(self._stored_name, relation)
        return import_module("polars").DataFrame(columns, strict=False)

    def to_pandas(self, relation: str = "labels") -> Any:
        """Likewise. `cluster` stays whole where it has NULLs."""
        frame = import_module("pandas").DataFrame(
            self._home.columns_of(self._stored_name, relation)
        )
        return frame.astype({"cluster": "Int64"}) if frame["cluster"].hasnans else frame

    def _repr_html_(self) -> str:
        """For notebooks: the summary, and the largest clusters."""
        largest, counts = self.largest(), f"{self.noise:,} noise, {self.skipped:,} skipped"
        rows = [list(largest[0]), *(list(row.values()) for row in largest)] if largest else []
        table = "".join(
            "<tr>"
            + "".join(f"<td>{escape(words.cell(value))}</td>" for value in list(row)[:12])
            + "</tr>"
            for row in rows
        )
        return (
            f"<p><b>{escape(self.name)}</b>, {self.algorithm} on {escape(self.table)}: "
            f"{words.count(self.clusters, 'cluster')} in {words.count(self.rows, 'row')}; "
            f"{counts}; {'exact' if self.exact else 'approximate'}.</p><table>{table}</table>"
        )

    def drop(self) -> None:
        """Remove the definition and the result. A column that was written to the source stays."""
        self._home.drop(self._stored_name)
