"""PostgreSQL's side of `storage.database.Database`."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakSet

import psycopg
from psycopg import errors, pq
from psycopg.sql import quote as literal

from shoal.engine.errors import InputError, ShoalError
from shoal.engine.workspace import Workspace
from shoal.sql import statements
from shoal.storage.change_log import ChangeLog
from shoal.storage.database import Database, Row, duplicate_key
from shoal.storage.filters import is_steady
from shoal.storage.names import Name, quote, readings, spelled
from shoal.storage.postgres import writer
from shoal.storage.postgres.change_log import PostgresChangeLog
from shoal.storage.postgres.desk import PostgresDesk
from shoal.storage.postgres.reader import Connection, Reader
from shoal.storage.postgres.types import PostgresColumn, definition
from shoal.storage.tables import Batch, Column, Selection, Sort, Table, Values, text_of

_KINDS = {
    "r": "table", "p": "table", "v": "view", "m": "materialized view", "f": "foreign table",
    "S": "sequence", "c": "type",
}  # fmt: skip
_SCHEMA_MARK = "Shoal's catalog and results"


@dataclass(frozen=True)
class _Table(Table):
    oid: int = field(compare=False)
    has_ranges: bool  # it can be read by ctid
    estimate: int = field(compare=False)  # of its rows; 0 if there is none


class PostgresDatabase(Database):
    dialect = "postgres"
    in_place_share = 0.02
    alchemy_url = "postgresql+psycopg://"
    folds = True
    name_bytes = 63
    differs = "IS DISTINCT FROM"
    greatest = "greatest"
    quoting = "quote_literal"
    temporary_schema = "pg_temp"
    is_remote = True

    def __init__(self, connection: Connection, connect: Callable[[], Connection]) -> None:
        super().__init__(connection)
        self._connect = connect
        self._streams: WeakSet[Any] = WeakSet()

    def _begin(self, *, writes: bool, snapshot_of: Name | None) -> None:
        level = "READ COMMITTED" if snapshot_of is None else "REPEATABLE READ"
        self.run(f"BEGIN ISOLATION LEVEL {level}" + ("" if writes else " READ ONLY"))
        if snapshot_of is not None:  # locked first, or a TRUNCATE meanwhile would read as no rows
            self.run(f"LOCK {snapshot_of.sql} IN ACCESS SHARE MODE")

    def blobs(self, sql: str) -> list[Row]:
        """One call of libpq, during which other threads run."""
        with self.connection.lock:
            result = self.connection.pgconn.exec_params(sql.encode(), None, None, None, 1)
        if result.status != pq.ExecStatus.TUPLES_OK:
            raise errors.error_from_result(result)
        value = result.get_value
        return [(int.from_bytes(value(row, 0)), value(row, 1)) for row in range(result.ntuples)]

    def change_log(self, own_name: Callable[[str], Name], token: str) -> ChangeLog:
        return PostgresChangeLog(self, own_name, token)

    def desk(self, own_name: Callable[[str], Name]) -> PostgresDesk:
        return PostgresDesk(self, own_name)

    @contextmanager
    def holding(self, key: str) -> Iterator[None]:
        with self.transaction(writes=False):
            self.patiently(lambda: self.query("session_lock", key=f"shoal {key}"))
        try:
            yield
        finally:
            with suppress(psycopg.Error):  # a lost connection has let go already
                self.query("session_unlock", key=f"shoal {key}")

    def _briefly[Result](self, action: Callable[[], Result]) -> Result:
        """The wait is shorter than deadlock detection's, so a deadlock's victim is always Shoal."""
        with self.savepoint():
            self.run("SET LOCAL lock_timeout = 200")
            result = action()
            self.run("SET LOCAL lock_timeout = 0")
            return result

    def _displace_upkeep(self, tables: Sequence[Name]) -> None:
        """Autovacuum yields only to one who has waited a second. This lock stops nobody else."""
        for table in filter(self._oid, tables):
            with suppress(errors.LockNotAvailable, errors.DeadlockDetected), self.savepoint():
                self.run("SET LOCAL lock_timeout = 1500")
                self.run(f"LOCK {table.sql} IN SHARE UPDATE EXCLUSIVE MODE")
                self.run("SET LOCAL lock_timeout = 0")

    def _is_busy(self, error: Exception) -> bool:
        return isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected)

    def _stream(self, sql: str) -> Iterator[Row]:
        self._streams.add(rows := self.connection.cursor().stream(sql, binary=True))
        return cast(Iterator[Row], rows)

    def _end_streams(self) -> None:
        for rows in list(self._streams):
            rows.close()

    def claim_rows(self, table: Name, joined: str | None, where: str) -> bool:
        """It never waits for a lock, or a user who waits for it could be a deadlock's victim."""
        rows = f"SELECT FROM {table.sql}{f', {joined}' if joined else ''} WHERE {where}"
        free = f"{rows} FOR NO KEY UPDATE OF {quote(table.name)} SKIP LOCKED"
        ((count,),) = self.run(counting := f"SELECT count(*) FROM ({rows}) a")
        for wanted in (count, counting, counting, counting):  # others may change the count
            if not count or self.run(f"SELECT ({wanted}) = count(*) FROM ({free}) b") == [(True,)]:
                return bool(count)
            time.sleep(0.05)
        raise errors.LockNotAvailable

    def same_name(self, name: str) -> str:
        return name

    def find(self, name: Name) -> _Table | None:
        for oid, schema, kind, has_ranges, estimate in self.query("relation", **name._asdict()):
            rows = self.query("columns", oid=oid)
            columns = tuple(PostgresColumn.described(*row[:-1]) for row in rows)
            places = {row[-1]: column for row, column in zip(rows, columns, strict=True) if row[-1]}
            key = tuple(places[place] for place in sorted(places))
            kind = _KINDS.get(kind, "index")
            return _Table(Name(schema, name.name), kind, columns, key, oid, has_ranges, estimate)
        return None

    def relations(self) -> list[str]:
        rows = self.query("relations")
        return [str(Name(None if visible else schema, name)) for schema, name, visible in rows]

    def own_name(self, catalog_schema: str | None, name: str) -> Name:
        schema = readings(catalog_schema or "shoal", folds=True)[0]
        self.check_length(schema)
        return Name(schema, name)

    def result_name(self, name: Name, beside: str | None) -> Name:
        schema = name.schema or beside or self.query("session_facts")[0][1]
        if schema is None or not self.query("schema", schema=schema):
            raise InputError(
                f"there is no schema {schema or 'on the search path'!r} for the result"
            )
        return Name(schema, name.name)

    def check_readable(self, selection: Selection) -> None:
        if selection.where is not None:
            for where in (selection.where + "\n", selection.filter):  # both parse: it is balanced
                sql = f"SELECT FROM {selection.table.name.sql} WHERE {where} LIMIT 0"
                try:
                    self.connection.execute(sql, binary=True)  # binary allows one statement only
                except errors.InsufficientPrivilege:
                    raise
                except (psycopg.ProgrammingError, psycopg.DataError) as error:
                    raise InputError(f"the filter is wrong: {error.diag.message_primary}") from None
        self.run(Reader(selection, self.carried_as(selection.carried, None)).query + " LIMIT 0")

    def carried_as(self, columns: Sequence[Column], store: str | None) -> list[Column]:
        def survives(column: PostgresColumn) -> bool:
            elsewhere = store == self.dialect and column.is_builtin
            return column.is_portable and (store is None or elsewhere)

        typed = cast(Sequence[PostgresColumn], columns)
        return [column if survives(column) else PostgresColumn.plain(column) for column in typed]

    def read(
        self, workspace: Workspace, selection: Selection, carried: Sequence[Column]
    ) -> Iterator[Batch]:
        reader, name = Reader(selection, carried), selection.table.name
        in_ranges = cast(_Table, selection.table).has_ranges and reader.suits_ranges
        in_ranges = in_ranges and not self.in_transaction
        with self.transaction(writes=False, snapshot_of=name if in_ranges else None):
            self.scan_in_order(selection)
            if not in_ranges:  # takes the locks, before the statement that takes the snapshot
                self.run(reader.query + " LIMIT 0")
            table = self.find(name)
            if table is None or table != selection.table:
                raise ShoalError(f"{name} was altered as the run began; try again")
            workspace.progress.stage("Reading", None if selection.where else table.estimate or None)
            if in_ranges:
                ((pages,),) = self.query("pages", oid=table.oid)
                yield from reader.ranges(workspace, self.connection, self._connect, pages)
            else:
                yield from reader.stream(self.connection, workspace.block_bytes)

    def scan_in_order(self, selection: Selection) -> None:
        """A table's rows come as they lie, whatever the plan. Bitmap scans use indexes too."""
        self.run("SET LOCAL max_parallel_workers_per_gather = 0")
        if selection.table.kind != "view" and is_steady(selection) and not selection.order:
            self.run("SET LOCAL enable_indexscan = off")

    def check_same_groups(self, groups: Sequence[Column]) -> None:
        for column in cast(Sequence[PostgresColumn], groups):
            if column.is_ranked:
                raise InputError(
                    f"groups of the type or collation of {column.name!r} cannot be matched with "
                    "the model's; cluster a view that casts it to plain text"
                )

    def as_number(self, column: Column, element: int | None) -> str:
        typed = cast(PostgresColumn, column)
        value = typed.as_numbers(quote(column.name))
        if typed.is_text and element is None:
            value = statements("postgres")["number"].format(value=value)
        elif typed.is_text:
            value = f"translate(nullif(btrim({value}), ''), '[]', '{{}}')::float8[]"
        if typed.is_vector or element is not None:
            value = f"({value})[{(element or 0) + 1}]"
        return f"nullif(nullif(nullif({value}, 'NaN'), 'inf'), '-inf')"

    def as_bounded(self, column: Column, element: int | None) -> str:
        if not cast(PostgresColumn, column).is_number or column.sort is Sort.BOOLEAN:
            return self.as_number(column, element)
        is_float = cast(PostgresColumn, column).base in ("float4", "float8", "int2", "int4")
        return (
            quote(column.name)
            + "::numeric" * (column.type == "money")
            + "::float8" * (not is_float)
        )

    def as_category(self, column: Column, value: str) -> str:
        typed = cast(PostgresColumn, column)
        if typed.is_number:
            return f"nullif({value}, 'NaN')" if column.sort is Sort.REAL else value
        return f"nullif(btrim({typed.as_text(value)}), '') COLLATE \"C\""

    def literal(self, column: Column, value: Any) -> str:
        return f"{literal(None if value is None else text_of(value)).strip()}::{column.type}"

    def check_writable(self, result: Name, own: Name) -> None:
        ((role, _, may_add_schemas, is_read_only),) = self.query("session_facts")
        elsewhere = "or keep the result in another database with --store"
        if is_read_only:
            raise InputError(
                f"the database is read-only for {role}; connect as a writer, {elsewhere}"
            )
        for schema, other in (
            (result.schema, "--name schema.name"),
            (own.schema, "--catalog-schema"),
        ):
            found = self.query("schema", schema=schema)
            if not (found[0][0] if found else may_add_schemas):
                what = "in" if found else "the"
                raise InputError(
                    f"permission denied: {role} cannot create {what} schema {spelled(str(schema))};"
                    f" grant that, choose another with {other}, {elsewhere}"
                )

    def act_as_owner(self, table: Name) -> None:
        """A view reads with its owner's rights, so its tables must have the same owner."""
        for owner, is_member in self.query("other_owner", oid=self._oid(table)):
            if not is_member:
                raise InputError(
                    f"permission denied: the catalog in schema {table.schema} belongs to {owner}; "
                    "choose another with --catalog-schema"
                )
            self.run(f"SET LOCAL ROLE {owner}")

    def lock(self, key: str, *, shared: bool = False) -> None:
        self.query("lock", key=f"shoal {key}", shared=shared)

    def make_schema(self, schema: str | None) -> None:
        if schema and not self.query("schema", schema=schema):
            self.run(f"CREATE SCHEMA {quote(schema)}")
            self.run(f"COMMENT ON SCHEMA {quote(schema)} IS {literal(_SCHEMA_MARK)}")

    def drop_schema(self, schema: str | None) -> None:
        if schema and self.query("schema", schema=schema)[0][1] == _SCHEMA_MARK:
            with suppress(errors.DependentObjectsStillExist), self.savepoint():
                self.run(f"DROP SCHEMA {quote(schema)}")

    def load(
        self, workspace: Workspace, name: Name, columns: Sequence[Column],
        batches: Iterable[list[Values]], *, key: int, ascends: bool = False,
    ) -> Row | None:  # fmt: skip
        # A blob that fits in one of the server's pages stays there, and none is compressed.
        listed = ", ".join(map(definition, columns))
        self.run(f"CREATE TABLE {name.sql} ({listed}) WITH (toast_tuple_target = 8160)")
        self.run(f"ALTER TABLE {name.sql} REPLICA IDENTITY FULL")  # or a publication bars changes
        for column in columns:
            if column.mark:
                self._mark(name, column.name, column.mark)
            if column.sort is Sort.BLOB:
                self.run(f"ALTER TABLE {name.sql} ALTER {quote(column.name)} SET STORAGE EXTERNAL")
        writer.copy(self.connection, name, columns, batches, is_new=True, run=workspace.map)
        if key:
            listed = ", ".join(quote(column.name) for column in columns[:key])
            try:
                with self.savepoint():
                    self.run(f"CREATE UNIQUE INDEX ON {name.sql} ({listed})")
            except errors.UniqueViolation:
                return duplicate_key(self, name, listed)
        return None

    def append(
        self, name: Name, columns: Sequence[Column], batches: Iterable[list[Values]]
    ) -> None:
        writer.copy(self.connection, name, columns, batches, is_new=False)

    def geometry(self, srid: int) -> tuple[Column, bytes, str]:
        value = "{}"
        for (schema,) in self.query("postgis"):
            home = quote(schema).replace("{", "{{").replace("}", "}}")
            value = f"{home}.st_geomfromwkb({{}}, {srid:d})::{home}.geometry(Geometry, {srid:d})"
        return Column("geometry", Sort.BLOB), b"", value

    def replace_view(self, name: Name, select: str) -> None:
        ((options,),) = self.query("view_options", oid=self._oid(name))
        create = f"VIEW {name.sql} {options} AS {select}"
        try:
            with self.savepoint():
                self.run(f"CREATE OR REPLACE {create}")
                return
        except errors.InvalidTableDefinition as error:  # a column has gone or changed its type
            change = error.diag.message_primary
        grants = self._grants(name)
        try:
            self.run(f"DROP VIEW {name.sql}")
        except errors.DependentObjectsStillExist as error:
            needs = "; ".join(str(error.diag.message_detail).splitlines())
            raise InputError(
                f"the columns of {name} would change ({change}), but {needs}"
            ) from None
        self.run(f"CREATE {create}")
        for grantee in {grant[0] for grant in self._grants(name)}:  # from default privileges
            self.run(f"REVOKE ALL ON {name.sql} FROM {grantee}")
        for grantee, privilege, is_grantable, column in grants:
            privilege += f" ({quote(column)})" if column else ""
            passing = " WITH GRANT OPTION" * is_grantable
            with suppress(errors.UndefinedColumn), self.savepoint():
                self.run(f"GRANT {privilege} ON {name.sql} TO {grantee}{passing}")

    def _grants(self, name: Name) -> list[Row]:
        return self.query("grants", oid=self._oid(name))

    def _oid(self, name: Name) -> int:
        return next((row[0] for row in self.query("relation", **name._asdict())), 0)

    def view_reads(self, view: Name, table: Name) -> bool:
        return bool(self.query("view_reads", view=self._oid(view), table=self._oid(table)))

    def keeping_views(self) -> AbstractContextManager[None]:
        return nullcontext()  # the server refuses by itself

    def column_mark(self, table: Table, column: Column) -> str | None:
        mark: str | None = self._column_facts(table, column.name)[3]
        return mark

    def _column_facts(self, table: Table, name: str) -> Row:
        for facts in self.query("column_facts", oid=self._oid(table.name), column=name):
            return facts
        raise ShoalError(f"{table.name} was dropped or renamed meanwhile; try again")

    def check_fillable(self, table: Table, name: str) -> None:
        owns, may_update, is_free, _ = self._column_facts(table, name)
        if self.query("session_facts")[0][3] or not (owns if may_update is None else may_update):
            verb = "add" if may_update is None else "update"
            raise InputError(f"permission denied: cannot {verb} column {name!r} of {table.name}")
        for column in cast(Sequence[PostgresColumn], table.columns):
            is_number = column.sort in (Sort.INTEGER, Sort.REAL) or column.base == "numeric"
            if column.name == name and not (is_free and is_number):
                raise InputError(f"column {name!r} cannot hold labels: they are integers or NULL")

    def add_column(self, table: Table, name: str, mark: str) -> None:
        self.run(f"ALTER TABLE {table.name.sql} ADD COLUMN {quote(name)} bigint")
        self._mark(table.name, name, mark)

    def _mark(self, table: Name, column: str, mark: str) -> None:
        self.run(f"COMMENT ON COLUMN {table.sql}.{quote(column)} IS {literal(mark)}")

    def equal_across_types(self, left: str, right: str) -> str:
        return f"{left}::text = {right}::text"

    def cast(self, sql: str, column: Column) -> str:
        return f"{sql}::{column.type}"
