"""What Shoal needs from a database. Each dialect's folder implements it."""

import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import batched
from typing import Any, ClassVar

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.errors import Busy, InputError, suggestion
from shoal.engine.workspace import Workspace
from shoal.sql import statements
from shoal.storage.change_log import ChangeLog
from shoal.storage.desk import Desk
from shoal.storage.names import Name, quote, readings, relation_readings
from shoal.storage.tables import Batch, Column, Selection, Table, Values

type Row = tuple[Any, ...]

PATIENCE = 600  # seconds to wait for other people's locks

PER_STATEMENT = 5000


class Database(ABC):
    """One connection, outside any transaction unless it says so.

    SQL that names users' relations goes to the driver with no parameters, so that nothing in a
    name or a filter is taken for a placeholder.
    """

    dialect: ClassVar[str]
    alchemy_url: ClassVar[str]
    folds: ClassVar[bool]  # whether bare names become lower case
    name_bytes: ClassVar[int]  # the longest name
    differs: ClassVar[str]  # the operator for "unequal, counting NULL as a value"
    greatest: ClassVar[str]  # the function for the largest of its arguments
    quoting: ClassVar[str]  # the function that gives a value as SQL
    temporary_schema: ClassVar[str]
    in_place_share: ClassVar[float]  # of the rows; more changes are quicker in a full run
    is_remote: ClassVar[bool] = False  # another process does its work, and any thread may ask

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.in_transaction = False

    def run(self, sql: str) -> list[Row]:
        """Run one statement."""
        cursor = self.connection.execute(sql)
        return cursor.fetchall() if cursor.description else []

    def blobs(self, sql: str) -> list[Row]:
        """`run`, for a query that gives a bigint of 0 or more, and a large binary value."""
        return self.run(sql)

    def change(self, sql: str) -> int:
        """Run one statement, and count the rows that it changed."""
        return int(self.connection.execute(sql).rowcount)

    def query(self, statement: str, /, **parameters: Any) -> list[Row]:
        """Run one of the dialect's fixed statements."""
        sql = statements(self.dialect)[statement]
        return list(self.connection.execute(sql, parameters))

    def batches(self, sql: str, size: int) -> Iterator[list[Row]]:
        """A query's rows, never all in memory at once."""
        yield from map(list, batched(self._stream(sql), size, strict=False))

    @contextmanager
    def transaction(self, *, writes: bool, snapshot_of: Name | None = None) -> Iterator[None]:
        """With `snapshot_of`, every statement sees one state, in which that table is whole.

        Inside another transaction, this is simply part of it.
        """
        if self.in_transaction:
            yield
            return
        try:
            self.in_transaction = True
            self._begin(writes=writes, snapshot_of=snapshot_of)
            yield
            self.run("COMMIT")
        except BaseException:
            with suppress(Exception):  # the connection may be gone; the first error says why
                self._end_streams()
                self.run("ROLLBACK")
            raise
        finally:
            self.in_transaction = False

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo what happens inside if it fails, and keep the transaction."""
        self.run("SAVEPOINT shoal")
        try:
            yield
        except Exception:
            with suppress(Exception):
                self._end_streams()
                self.run("ROLLBACK TO shoal")
                self.run("RELEASE shoal")
            raise
        self.run("RELEASE shoal")

    def patiently[Result](
        self, action: Callable[[], Result], patience: float = PATIENCE, tables: Sequence[Name] = ()
    ) -> Result:
        """Try again while others hold locks. Each try is short, so nobody queues behind it.

        The server's own upkeep of `tables` is asked to give way.
        """
        start, said = time.monotonic(), False
        while True:
            try:
                return self._briefly(action)
            except Exception as error:
                if not self._is_busy(error):
                    raise
            if tables:
                self._displace_upkeep(tables)
                tables = ()
                continue
            waited = time.monotonic() - start
            if waited > patience:
                raise Busy(f"gave up after {patience} s: another connection holds a lock")
            if waited > 2 and not said:
                said = True
                logging.getLogger("shoal").warning("Waiting for another connection's lock.")
            time.sleep(random.uniform(0.02, min(0.1 + waited / 4, 1)))

    def table(self, typed: str) -> Table:
        """The table or view that a user named."""
        names = relation_readings(typed, folds=self.folds)
        for name in names:
            if (table := self.find(name)) and table.kind not in ("index", "sequence", "type"):
                return table
        raise InputError(
            f"there is no table or view {typed!r}{suggestion(typed, self.relations())}"
        )

    def find_column(self, table: Table, typed: str) -> Column | None:
        columns = {self.same_name(column.name): column for column in table.key + table.columns}
        names = map(self.same_name, readings(typed, folds=self.folds))
        return next((columns[name] for name in names if name in columns), None)

    def column(self, table: Table, typed: str) -> Column:
        """The column that a user named."""
        if column := self.find_column(table, typed):
            return column
        names = [column.name for column in table.columns]
        hint = suggestion(typed, names) or f"; it has {', '.join(names[:20])}"
        raise InputError(f"{table.name} has no column {typed!r}{hint}")

    def check_length(self, name: str, spare: int = 0) -> None:
        most = self.name_bytes - spare
        if len(name.encode()) > most:
            raise InputError(f"the name {name!r} is too long: the most is {most} bytes")

    @abstractmethod
    def _begin(self, *, writes: bool, snapshot_of: Name | None) -> None: ...

    @abstractmethod
    def _briefly[Result](self, action: Callable[[], Result]) -> Result:
        """Do something, or undo it and fail if it has to wait for a lock for long."""

    def claim_rows(self, table: Name, joined: str | None, where: str) -> bool:
        """Within `patiently`, lock the rows that are about to change. False if it saw none."""
        return True

    def _end_streams(self) -> None:
        """Those that would hold up the next statement."""
        return

    def _displace_upkeep(self, tables: Sequence[Name]) -> None:
        return

    @abstractmethod
    def _is_busy(self, error: Exception) -> bool: ...

    @abstractmethod
    def _stream(self, sql: str) -> Iterator[Row]: ...

    # Names

    @abstractmethod
    def same_name(self, name: str) -> str:
        """Equal for the stored names that the database cannot tell apart."""

    @abstractmethod
    def find(self, name: Name) -> Table | None:
        """The relation with this stored name."""

    @abstractmethod
    def relations(self) -> list[str]:
        """Every table and view, as a user would type it."""

    @abstractmethod
    def own_name(self, catalog_schema: str | None, name: str) -> Name:
        """What one of Shoal's own tables is called."""

    @abstractmethod
    def result_name(self, name: Name, beside: str | None) -> Name:
        """Where a result goes, given the schema of its source, if that is in this database."""

    # Reading

    @abstractmethod
    def check_readable(self, selection: Selection) -> None:
        """Refuse a filter, a type or a lack of privilege before any row is read."""

    @abstractmethod
    def carried_as(self, columns: Sequence[Column], store: str | None) -> list[Column]:
        """The types in which to read columns that go back here, or to a store of some dialect."""

    @abstractmethod
    def read(
        self, workspace: Workspace, selection: Selection, carried: Sequence[Column]
    ) -> Iterator[Batch]:
        """The selected rows under one snapshot, in non-empty batches."""

    def check_same_groups(self, groups: Sequence[Column]) -> None:
        """Refuse columns whose groups could not be told again in another read."""
        return

    @abstractmethod
    def as_number(self, column: Column, element: int | None) -> str:
        """SQL for a column, or an element of it, as a run reads it. What is missing is NULL."""

    @abstractmethod
    def as_bounded(self, column: Column, element: int | None) -> str:
        """The same, or shorter SQL that is as good between two finite bounds."""

    @abstractmethod
    def as_category(self, column: Column, value: str) -> str:
        """SQL that is equal for a column's values that are one category."""

    @abstractmethod
    def literal(self, column: Column, value: Any) -> str:
        """SQL for a value of a column, or for its text."""

    # Writing

    @abstractmethod
    def act_as_owner(self, table: Name) -> None:
        """Until the transaction ends, create things as a table's owner would, or else refuse."""

    @abstractmethod
    def check_writable(self, result: Name, own: Name) -> None:
        """Refuse now if a result, or a table of Shoal's own, could not be created later."""

    @abstractmethod
    def lock(self, key: str, *, shared: bool = False) -> None:
        """Keep out other writers that lock the same key, until the transaction ends."""

    def holding(self, key: str) -> AbstractContextManager[None]:
        """Keep that lock over several transactions, where the database has locks by key."""
        return nullcontext()

    def schema_version(self) -> int:
        """A number that changes with any change of schema, where the database keeps one."""
        return 0

    @abstractmethod
    def change_log(self, own_name: Callable[[str], Name], token: str) -> ChangeLog: ...

    @abstractmethod
    def desk(self, own_name: Callable[[str], Name]) -> Desk: ...

    @abstractmethod
    def make_schema(self, schema: str | None) -> None:
        """Create the catalog's schema if it is missing."""

    @abstractmethod
    def drop_schema(self, schema: str | None) -> None:
        """Drop the catalog's schema if Shoal made it and it is empty."""

    @abstractmethod
    def load(
        self, workspace: Workspace, name: Name, columns: Sequence[Column],
        batches: Iterable[list[Values]], *, key: int, ascends: bool = False,
    ) -> Row | None:  # fmt: skip
        """Create a table, fill it, and index its first `key` columns.

        Returns a key that is not unique, if there is one. `ascends` vouches that the key is one
        integer, unique, and rising often enough to be inserted in order.
        """

    @abstractmethod
    def append(
        self, name: Name, columns: Sequence[Column], batches: Iterable[list[Values]]
    ) -> None:
        """Add rows to a table that `load` made."""

    def add_index(self, table: Name, column: str, *, unique: bool = False) -> None:
        """On a table of Shoal's own."""
        name = quote(f"{table.name}_{column}")
        self.run(f"CREATE {'UNIQUE ' * unique}INDEX {name} ON {table.sql} ({column})")

    @abstractmethod
    def geometry(self, srid: int) -> tuple[Column, bytes, str]:
        """To keep shapes as a GIS opens them: a column, what precedes WKB, and SQL to format."""

    def list_layer(self, view: Name, srid: int | None) -> None:
        """Where a GIS must be told: that a view has a `geometry`, or with None that it has not."""
        return

    @abstractmethod
    def replace_view(self, name: Name, select: str) -> None:
        """Create a view, or redefine it and keep what users have built on it."""

    @abstractmethod
    def view_reads(self, view: Name, table: Name) -> bool:
        """Whether a view exists and is defined on a table."""

    @abstractmethod
    def keeping_views(self) -> AbstractContextManager[None]:
        """Fail, naming them, if what happens inside would break views that users made."""

    @abstractmethod
    def column_mark(self, table: Table, column: Column) -> str | None:
        """The mark that `add_column` or `load` left on a column."""

    @abstractmethod
    def check_fillable(self, table: Table, name: str) -> None:
        """Refuse now if labels could not be written to this column, or it could not be added."""

    @abstractmethod
    def add_column(self, table: Table, name: str, mark: str) -> None:
        """Add an integer column."""

    def equal_across_types(self, left: str, right: str) -> str:
        """A join condition for two columns that may hold the same keys in different types."""
        return f"{left} = {right}"

    def cast(self, sql: str, column: Column) -> str:
        """An expression in the type of one of this database's columns."""
        return sql


def listed(numbers: Iterable[int] | Ints) -> Iterator[str]:
    """As SQL lists of a bearable length."""
    every = numbers.tolist() if isinstance(numbers, np.ndarray) else numbers
    return (",".join(map(str, some)) for some in batched(every, PER_STATEMENT, strict=False))


def duplicate_key(database: Database, table: Name, key: str) -> Row | None:
    """A value of the columns listed in `key` that more than one row has."""
    sql = f"SELECT {key} FROM {table.sql} GROUP BY {key} HAVING count(*) > 1 LIMIT 1"
    return next(iter(database.run(sql)), None)
