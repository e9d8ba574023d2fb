"""Shoal's own tables. They install and upgrade themselves on the first write."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import sqlalchemy as sa
lazy from alembic import command, config

from shoal.engine.errors import InputError, suggestion
from shoal.migrations import REVISIONS
from shoal.storage.database import Database
from shoal.storage.desk import VIEWS
from shoal.storage.history import history_tables
from shoal.storage.names import Name, quote, relation_readings, spelled
from shoal.storage.requests import requests_table

_TYPES: dict[Any, Any] = {str: sa.Text, int: sa.BigInteger}
_TABLES = (
    "clusterings", "indexes", "captures", "requests", "schedules", "watches", "run_log",
    "event_log", "catalog_version",
)  # fmt: skip
_OWN_NAMES = re.compile("|".join([*_TABLES, *VIEWS, "[a-z]+_[0-9a-f]{12}"]))
_ALEMBIC_LOCK = threading.Lock()  # Alembic keeps its context in a global


@dataclass
class Basis:
    """The last result that had rows. The next run's clusters take their ids from it."""

    result: str
    key: list[str]
    key_types: list[str]
    features: list[str]
    widths: list[int]


@dataclass
class Entry:
    """A clustering."""

    name: Name
    definition: dict[str, Any]
    fit: dict[str, Any] | None  # None until there have been rows to fit
    result: str  # the token in the names of the tables that its views show
    basis: Basis | None
    next_id: int
    facts: dict[str, Any]  # about the run that made the result

    @property
    def results(self) -> set[str]:
        return {self.result} if self.basis is None else {self.result, self.basis.result}


@dataclass
class IndexEntry:
    name: str
    token: str  # in the names of its tables; new with each build
    definition: dict[str, Any]
    state: dict[str, Any]


@dataclass
class Capture:
    """A change log on a table."""

    token: str
    source: str  # empty once its triggers are no longer on the table of that name
    key: list[str]
    epoch: str  # new whenever the log may have missed something
    stamp: str  # see `ChangeLog.stamp`
    version: int  # the schema version that the stamp holds for
    horizon: int  # see `ChangeLog.trim`


@dataclass
class Schedule:
    name: str  # the clustering's, as SQL
    cron: str
    timezone: str
    due: int  # the next run, in seconds since 1970


@dataclass
class Watch:
    name: str  # the clustering's, as SQL
    options: dict[str, Any]
    state: dict[str, Any]


class Records[Record: IndexEntry | Capture | Schedule | Watch]:
    """A table with a column for each field of a dataclass, keyed by the first."""

    def __init__(
        self, catalog: Catalog, name: str, kind: type[Record], since: str = REVISIONS[0]
    ) -> None:
        self._since = since
        self._catalog, self._kind, stored = catalog, kind, catalog.own_name(name)
        columns = [
            sa.Column(
                each.name, _TYPES.get(each.type, sa.JSON), primary_key=not place, nullable=False
            )
            for place, each in enumerate(fields(kind))
        ]
        self._key = columns[0]
        self.table = sa.Table(stored.name, catalog.metadata, *columns)

    def all(self) -> list[Record]:
        if not self._catalog.has(self._since):
            return []
        rows = self._catalog.connection.execute(sa.select(self.table).order_by(self._key))
        return [self._kind(*row) for row in rows]

    def get(self, key: str) -> Record | None:
        return next((each for each in self.all() if getattr(each, self._key.name) == key), None)

    def save(self, record: Record) -> None:
        values, execute = asdict(record), self._catalog.connection.execute
        chosen = self._key == values[self._key.name]
        if not execute(sa.update(self.table).where(chosen).values(values)).rowcount:
            execute(sa.insert(self.table).values(values))

    def change(self, record: Record, **values: Any) -> bool:
        """Only if it is still as it was read."""
        same = (self.table.c[name] == value for name, value in asdict(record).items())
        return (
            self._catalog.connection.execute(
                sa.update(self.table).where(*same).values(values)
            ).rowcount
            > 0
        )

    def delete(self, key: str) -> None:
        if self._catalog.has(self._since):
            self._catalog.connection.execute(sa.delete(self.table).where(self._key == key))


def _clusterings_table(name: Name, metadata: sa.MetaData) -> sa.Table:
    """`schema` is empty in SQLite."""
    return sa.Table(
        name.name,
        metadata,
        sa.Column("schema", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *(sa.Column(c, sa.JSON, nullable=False) for c in ("definition", "fit", "basis", "facts")),
        sa.Column("result", sa.Text, nullable=False),
        sa.Column("next_id", sa.BigInteger, nullable=False),
    )


class Catalog:
    """Open it outside any transaction, and use it inside its own."""

    def __init__(self, database: Database, schema: str | None) -> None:
        self.database, self._schema = database, schema
        self.metadata = sa.MetaData(schema=self.own_name("").schema)  # as the migrations leave it
        self._table = _clusterings_table(self.own_name("clusterings"), self.metadata)
        self.indexes = Records(self, "indexes", IndexEntry)
        self.captures = Records(self, "captures", Capture)
        self.schedules = Records(self, "schedules", Schedule, "0002")
        self.requests_table = requests_table(self.own_name("requests"), self.metadata)
        self.watches = Records(self, "watches", Watch, "0003")
        logs = self.own_name("run_log"), self.own_name("event_log")
        self.history_tables = history_tables(*logs, self.metadata)
        self.desk = database.desk(self.own_name)
        self.version = 0  # the database's schema version as the transaction began
        self._found = ""  # the revision, as far as this transaction knows
        engine = sa.create_engine(
            database.alchemy_url, creator=lambda: database.connection, poolclass=sa.StaticPool
        )
        self.connection = engine.connect()
        self.connection.begin()  # only on paper, so that neither SQLAlchemy nor Alembic commits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    @contextmanager
    def transaction(self, *, writes: bool, snapshot_of: Name | None = None) -> Iterator[None]:
        """Shoal's own changes of schema are no reason to distrust a change log."""
        with self.database.transaction(writes=writes, snapshot_of=snapshot_of):
            self.version, self._found = self.database.schema_version(), ""
            if writes:
                self.act_as_owner()
            yield
            if (now := self.database.schema_version()) != self.version and self.is_installed():
                captures = self.captures.table
                carry = sa.update(captures).where(captures.c.version == self.version)
                self.connection.execute(carry.values(version=now))

    def is_installed(self) -> bool:
        return self.has(REVISIONS[0])

    def has(self, revision: str) -> bool:
        """Whether it is installed, with the tables of that revision."""
        if self._found < revision:
            self._found = self._revision() or ""
        return self._found >= revision

    def is_current(self) -> bool:
        return self._revision() == REVISIONS[-1]

    def own_name(self, name: str) -> Name:
        return self.database.own_name(self._schema, name)

    def entries(self, name: Name | None = None) -> list[Entry]:
        """Every clustering, or those with one stored name, in any schema if it gives none."""
        if not self.is_installed():
            return []
        columns, same = self._table.c, self.database.same_name
        rows = self.connection.execute(
            sa.select(self._table).order_by(columns.name, columns.schema)
        )
        return [
            Entry(
                Name(row.schema or None, row.name), row.definition, row.fit, row.result,
                row.basis and Basis(**row.basis), row.next_id, row.facts,
            )
            for row in rows
            if name is None
            or (same(row.name) == same(name.name) and name.schema in (None, row.schema or "main"))
        ]  # fmt: skip

    def entry(self, name: Name) -> Entry | None:
        return next(iter(self.entries(name)), None)

    def named(self, typed: str) -> Entry:
        """The clustering that a user named."""
        for name in relation_readings(typed, folds=self.database.folds):
            found = self.entries(name)
            if len(found) == 1:
                return found[0]
            if found:
                choices = " or ".join(str(entry.name) for entry in found)
                raise InputError(f"{typed!r} is ambiguous: say {choices}")
        known = [entry.name.name for entry in self.entries()]
        raise InputError(f"there is no clustering {typed!r}{suggestion(typed, known)}")

    def lock(self, name: Name | str | None) -> None:
        """Keep other writers off one clustering or index, or off the whole catalog."""
        self.database.lock(str(self.own_name("")), shared=name is not None and self.is_current())
        if name is not None:
            self.database.lock(str(name))

    def act_as_owner(self) -> None:
        """Whatever is created in a catalog belongs to the catalog's owner."""
        self.database.act_as_owner(self.own_name("clusterings"))

    def is_reserved(self, name: Name) -> bool:
        return name.schema == self._table.schema and bool(_OWN_NAMES.fullmatch(name.name))

    def install(self) -> None:
        """Bring the catalog up to date, once it is locked."""
        if self.is_current():
            return
        self.database.make_schema(self._table.schema)
        attributes = {"connection": self.connection, "own_name": self.own_name}
        settings = config.Config(attributes=attributes)
        settings.set_main_option("script_location", "shoal:migrations")
        with _ALEMBIC_LOCK:
            command.upgrade(settings, "head")
        self.desk.install()

    def uninstall(self) -> None:
        if self.is_installed():
            if callers := self.desk.callers():
                raise InputError(
                    f"triggers still make requests: {', '.join(callers)}; drop them first"
                )
            self._found = ""
            self.desk.remove()
            for table in _TABLES:
                self.database.run(f"DROP TABLE IF EXISTS {self.own_name(table).sql}")
            self.database.drop_schema(self._table.schema)

    def save(self, entry: Entry) -> None:
        self.delete(entry.name)
        values = {**asdict(entry), "schema": entry.name.schema or "", "name": entry.name.name}
        self.connection.execute(sa.insert(self._table).values(values))

    def delete(self, name: Name) -> None:
        columns = self._table.c
        chosen = (columns.schema == (name.schema or "")) & (columns.name == name.name)
        self.connection.execute(sa.delete(self._table).where(chosen))

    def for_people(self, name: Name) -> str:
        """SQL for a name, with no more quotes than it needs."""
        reserved = self.connection.dialect.identifier_preparer.reserved_words
        return ".".join(quote(p) if p in reserved else spelled(p) for p in name if p is not None)

    def _revision(self) -> str | None:
        table = self.own_name("catalog_version")
        if not self.database.query("relation", **table._asdict()):
            return None
        ((revision,),) = self.database.run(f"SELECT version_num FROM {table.sql}")
        if revision not in REVISIONS:
            raise InputError(
                f"this catalog has format {revision}, from a newer Shoal; upgrade Shoal to use it"
            )
        return str(revision)
