"""SQLite's side of `storage.database.Database`."""

import os
import re
import sqlite3
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.engine.errors import InputError
from shoal.engine.workspace import Workspace
from shoal.sql import statements
from shoal.storage.change_log import ChangeLog
from shoal.storage.database import Database, Row
from shoal.storage.names import Name, lower, quote
from shoal.storage.sqlite import bulk
from shoal.storage.sqlite.change_log import SqliteChangeLog
from shoal.storage.sqlite.desk import SqliteDesk
from shoal.storage.tables import Batch, Column, Selection, Sort, Table, Values

_PREFIX = "shoal_"
_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_AFFINITIES = (  # the first that matches a declared type
    ("int", "INTEGER", Sort.INTEGER),
    ("char|clob|text", "TEXT", Sort.TEXT),
    ("blob|^$", "BLOB", Sort.ANY),
    ("real|floa|doub", "REAL", Sort.REAL),
    ("^any$", "BLOB", Sort.ANY),  # as a STRICT table has it
    ("", "NUMERIC", Sort.ANY),
)
_TOKENS = re.compile(r"""'[^']*'|--.*|/\*(?s:.*?)\*/|\[[^]]*]|`[^`]*`|"((?:[^"]|"")*)\"""")


class SqliteDatabase(Database):
    dialect = "sqlite"
    in_place_share = 0.08
    alchemy_url = "sqlite://"
    folds = False
    name_bytes = 1000
    differs = "IS NOT"
    greatest = "max"
    quoting = "quote"
    temporary_schema = "temp"

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        super().__init__(connection)
        self._path = path

    def _begin(self, *, writes: bool, snapshot_of: Name | None) -> None:
        """Take the lock at once, so that nothing after can find the file busy.

        Under WAL, EXCLUSIVE is the same as IMMEDIATE. Without WAL, a writer that shares the file
        with a reader cannot write its cache out, and would hold the whole result in memory.
        """
        if writes:
            self.patiently(lambda: self.run("BEGIN EXCLUSIVE"))
        else:
            self.run("BEGIN")
            self.patiently(lambda: self.run("PRAGMA schema_version"))

    def _briefly[Result](self, action: Callable[[], Result]) -> Result:
        return action()

    def _is_busy(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY

    def _stream(self, sql: str) -> Iterator[Row]:
        yield from self.connection.execute(sql)

    def same_name(self, name: str) -> str:
        return lower(name)

    def find(self, name: Name) -> Table | None:
        found = self.query("relation", name=name.name)
        if not found or lower(name.schema or "main") != "main":
            return None
        ((stored, kind, _),) = found
        rows = self.query("columns", name=stored)
        columns = tuple(_column(row[0], row[1], kind) for row in rows)
        places = {row[2]: column for row, column in zip(rows, columns, strict=True) if row[2]}
        key = tuple(places[place] for place in sorted(places))
        if not key and kind == "table":
            taken = {lower(column.name) for column in columns}
            key = tuple(Column(n, Sort.INTEGER) for n in _ROWID_NAMES if n not in taken)[:1]
        return Table(Name(None, stored), kind, columns, key)

    def find_column(self, table: Table, typed: str) -> Column | None:
        found, name = super().find_column(table, typed), lower(typed.strip('"'))
        if found is None and name in _ROWID_NAMES and table.kind == "table":
            return Column(name, Sort.INTEGER)
        return found

    def relations(self) -> list[str]:
        return [name for name, _ in self.query("relations")]

    def own_name(self, catalog_schema: str | None, name: str) -> Name:
        if catalog_schema is not None:
            raise InputError("a catalog schema is for PostgreSQL: SQLite has no schemas")
        return Name(None, _PREFIX + name)

    def result_name(self, name: Name, beside: str | None) -> Name:
        if lower(name.schema or "main") != "main":
            raise InputError(f"SQLite has no schema {name.schema!r}")
        if lower(name.name).startswith((_PREFIX, "sqlite_")):
            raise InputError(f"the name {name.name!r} has a reserved prefix; choose another name")
        return Name(None, name.name)

    def check_readable(self, selection: Selection) -> None:
        if selection.where is not None:
            bare = _TOKENS.sub(_strictly_quoted, selection.where) + "\n"
            for where in (bare, selection.filter):  # if both parse, its brackets are balanced
                try:
                    self.run(f"SELECT 1 FROM {selection.table.name.sql} WHERE {where} LIMIT 0")
                except sqlite3.Error as error:
                    raise InputError(f"the filter is wrong: {error}") from None

    def carried_as(self, columns: Sequence[Column], store: str | None) -> list[Column]:
        return [replace(column, is_loose=True) for column in columns]

    def read(
        self, workspace: Workspace, selection: Selection, carried: Sequence[Column]
    ) -> Iterator[Batch]:
        with self.transaction(writes=False):
            yield from bulk.read(self, workspace, selection)

    def as_number(self, column: Column, element: int | None) -> str:
        value = quote(column.name)
        if element is not None:
            listed = f"replace(replace(nullif({value}, ''), '{{', '['), '}}', ']')"
            value = f"json_extract({listed}, '$[{element}]')"
        is_plain = column.sort in (Sort.INTEGER, Sort.REAL) or element is not None
        return statements("sqlite")["plain_number" if is_plain else "number"].format(
            value=value, text=f"trim({value}, ' []{{}}')"
        )

    def as_bounded(self, column: Column, element: int | None) -> str:
        """Text and blobs sort after every number."""
        is_plain = column.type in ("INTEGER", "REAL") and element is None
        return quote(column.name) if is_plain else self.as_number(column, element)

    def as_category(self, column: Column, value: str) -> str:
        return statements("sqlite")["category"].format(value=value)

    def literal(self, column: Column, value: Any) -> str:
        return str(self.connection.execute("SELECT quote(?)", [value]).fetchone()[0])

    def check_writable(self, result: Name, own: Name) -> None:
        paths = (self._path, self._path.parent)
        if self._path.exists() and not all(os.access(path, os.W_OK) for path in paths):
            raise InputError(f"{self._path} is read-only; keep the result elsewhere with a store")

    def act_as_owner(self, table: Name) -> None:
        """There are no roles."""

    def lock(self, key: str, *, shared: bool = False) -> None:
        """A writer has the whole file already."""

    def make_schema(self, schema: str | None) -> None:
        """There are no schemas."""

    def drop_schema(self, schema: str | None) -> None:
        """There are no schemas."""

    def load(
        self, workspace: Workspace, name: Name, columns: Sequence[Column],
        batches: Iterable[list[Values]], *, key: int, ascends: bool = False,
    ) -> Row | None:  # fmt: skip
        return bulk.load(self, name, columns, batches, key, ascends)

    def append(
        self, name: Name, columns: Sequence[Column], batches: Iterable[list[Values]]
    ) -> None:
        for batch in batches:
            bulk.insert(self.connection, name, batch)

    def schema_version(self) -> int:
        return int(self.run("PRAGMA schema_version")[0][0])

    def change_log(self, own_name: Callable[[str], Name], token: str) -> ChangeLog:
        return SqliteChangeLog(self, own_name, token)

    def desk(self, own_name: Callable[[str], Name]) -> SqliteDesk:
        return SqliteDesk(self, own_name, self._path)

    def geometry(self, srid: int) -> tuple[Column, bytes, str]:
        header = b""
        if self._is_geopackage:
            header = struct.pack("<2sBBi", b"GP", 0, 1, *self.query("layer_srid", srid=srid)[0])
        return Column("geometry", Sort.BLOB, "GEOMETRY", is_loose=True), header, "{}"

    def list_layer(self, view: Name, srid: int | None) -> None:
        if not self._is_geopackage:
            return
        ((known,),) = self.query("layer_srid", srid=srid)
        added = () if srid is None else ("add_layer", "add_geometry")
        for statement in ("forget_geometry", "forget_layer", *added):
            self.query(statement, name=view.name, srid=known)

    @property
    def _is_geopackage(self) -> bool:
        return bool(self.query("relation", name="gpkg_geometry_columns"))

    def replace_view(self, name: Name, select: str) -> None:
        self.run(f"DROP VIEW IF EXISTS {name.sql}")
        self.run(f"CREATE VIEW {name.sql} AS {select}")

    def view_reads(self, view: Name, table: Name) -> bool:
        found = self.query("relation", name=view.name)
        return any(kind == "view" and table.sql in sql for _, kind, sql in found)

    @contextmanager
    def keeping_views(self) -> Iterator[None]:
        """SQLite tracks no dependencies, so try every view before and after."""
        working = {name for name, works in self._views().items() if works}
        yield
        broken = [name for name, works in self._views().items() if name in working and not works]
        if broken:
            raise InputError(f"this would break the views {', '.join(broken)}; change them first")

    def _views(self) -> dict[str, bool]:
        views = {name: True for name, kind in self.query("relations") if kind == "view"}
        for name in views:
            try:
                self.run(f"EXPLAIN SELECT * FROM {quote(name)} /* {os.urandom(4).hex()} */")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                    raise
                views[name] = False
        return views

    def column_mark(self, table: Table, column: Column) -> str | None:
        ((_, _, sql),) = self.query("relation", name=table.name.name)
        found = re.search(
            re.escape(quote(column.name)) + r' INTEGER CONSTRAINT "((?:[^"]|"")+)"', sql
        )
        return found[1].replace('""', '"') if found else None

    def check_fillable(self, table: Table, name: str) -> None:
        self.check_writable(table.name, table.name)
        for stored, _, _, is_fixed in self.query("columns", name=table.name.name):
            if lower(stored) == lower(name) and is_fixed:
                raise InputError(
                    f"column {stored!r} cannot hold labels: it is NOT NULL or generated"
                )

    def add_column(self, table: Table, name: str, mark: str) -> None:
        column = f"{quote(name)} INTEGER{bulk.marked(mark)}"
        self.run(f"ALTER TABLE {table.name.sql} ADD COLUMN {column}")


def _column(name: str, declared: str, kind: str) -> Column:
    """A copy keeps a table's affinity, or joins could use no index. A view's is not enforced."""
    _, affinity, sort = next(row for row in _AFFINITIES if re.search(row[0], declared, re.I))
    return Column(name, sort, affinity if kind == "table" else None)


def _strictly_quoted(token: re.Match[str]) -> str:
    """SQLite takes an unknown "name" for a string, but never an unknown `name`."""
    if token[1] is None:
        return token[0]
    return "`" + token[1].replace('""', '"').replace("`", "``") + "`"
