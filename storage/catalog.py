"""Shoal's record of its clusterings. It installs and upgrades itself on the first write."""

import re
import threading
from dataclasses import asdict, dataclass
from typing import Any, Self

import sqlalchemy as sa

from shoal.engine.errors import InputError, suggestion
from shoal.migrations import REVISIONS
from shoal.storage.database import Database
from shoal.storage.names import Name, quote, relation_readings, spelled

_OWN_NAMES = re.compile(r"clusterings|catalog_version|indexes|captures|[a-z]+_[0-9a-f]{12}")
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


def clusterings_table(name: Name) -> sa.Table:
    """The table as the latest migration leaves it. `schema` is empty in SQLite."""
    return sa.Table(
        name.name,
        sa.MetaData(schema=name.schema),
        sa.Column("schema", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *(sa.Column(c, sa.JSON, nullable=False) for c in ("definition", "fit", "basis", "facts")),
        sa.Column("result", sa.Text, nullable=False),
        sa.Column("next_id", sa.BigInteger, nullable=False),
    )


class Catalog:
    """Open it outside a transaction, and use it inside one of `database`'s."""

    def __init__(self, database: Database, schema: str | None) -> None:
        self.database, self._schema = database, schema
        self._table = clusterings_table(self.own_name("clusterings"))
        engine = sa.create_engine(
            database.alchemy_url, creator=lambda: database.connection, poolclass=sa.StaticPool
        )
        self.connection = engine.connect()
        self.connection.begin()  # only on paper, so that neither SQLAlchemy nor Alembic commits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def own_name(self, name: str) -> Name:
        return self.database.own_name(self._schema, name)

    def entries(self, name: Name | None = None) -> list[Entry]:
        """Every clustering, or those with one stored name, in any schema if it gives none."""
        if self._revision() is None:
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

    def lock(self, name: Name | None) -> None:
        """Keep other writers off one clustering, or off the whole catalog."""
        self.database.lock(
            str(self.own_name("")), shared=name is not None and self._revision() == REVISIONS[-1]
        )
        if name is not None:
            self.database.lock(str(name))

    def act_as_owner(self) -> None:
        """Whatever is created in a catalog belongs to the catalog's owner."""
        self.database.act_as_owner(self.own_name("clusterings"))

    def is_reserved(self, name: Name) -> bool:
        return name.schema == self._table.schema and bool(_OWN_NAMES.fullmatch(name.name))

    def install(self) -> None:
        """Bring the catalog up to date, once it is locked."""
        if self._revision() == REVISIONS[-1]:
            return
        from alembic import command, config

        self.database.make_schema(self._table.schema)
        attributes = {"connection": self.connection, "own_name": self.own_name}
        settings = config.Config(attributes=attributes)
        settings.set_main_option("script_location", "shoal:migrations")
        with _ALEMBIC_LOCK:
            command.upgrade(settings, "head")

    def uninstall(self) -> None:
        if self._revision() is not None:
            for table in ("clusterings", "catalog_version"):
                self.database.run(f"DROP TABLE {self.own_name(table).sql}")
            self.database.drop_schema(self._table.schema)

    def save(self, entry: Entry) -> None:
        self.delete(entry.name)
        fields = {**asdict(entry), "schema": entry.name.schema or "", "name": entry.name.name}
        self.connection.execute(sa.insert(self._table).values(fields))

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
        if self.database.find(table) is None:
            return None
        ((revision,),) = self.database.run(f"SELECT version_num FROM {table.sql}")
        if revision not in REVISIONS:
            raise InputError(
                f"this catalog has format {revision}, from a newer Shoal; upgrade Shoal to use it"
            )
        return str(revision)
