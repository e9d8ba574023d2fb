"""Moving many rows out of and into SQLite, with as little Python per value as possible."""

import json
import sqlite3
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from shoal.engine.workspace import Workspace
from shoal.storage.database import Database, Row, duplicate_key
from shoal.storage.names import Name, quote
from shoal.storage.tables import Batch, Column, Selection, Sort, Values, as_list

_TYPES = {
    Sort.INTEGER: "INTEGER",
    Sort.SMALL_INTEGER: "INTEGER",
    Sort.BOOLEAN: "INTEGER",
    Sort.REAL: "REAL",
    Sort.TEXT: "TEXT",
    Sort.VECTOR: "TEXT",
}
_VALUES_PER_STATEMENT = 999
_MOST_ROWS_PER_FETCH = 1024


def read(database: Database, workspace: Workspace, selection: Selection) -> Iterator[Batch]:
    """One statement, whose values are fetched into a flat list and sliced into columns."""
    table = selection.table.name.sql
    # Qualified, because SQLite reads an unknown "name" as a string.
    fields = [f"{table}.{quote(c.name)}" for c in (*selection.carried, *selection.numeric)]
    if selection.groups:
        fields.append(" || ',' || ".join(_identity(database, table, c) for c in selection.groups))
    workspace.progress.stage("Reading")
    sql = f"SELECT {', '.join(fields)} FROM {table} WHERE {selection.filter}"
    carried, numeric, width = len(selection.carried), len(selection.numeric), len(fields)
    with closing(database.connection.execute(sql)) as cursor:
        while values := _fetch(cursor, width, 4 * workspace.block_bytes):
            columns = [values[field::width] for field in range(width)]
            yield Batch(
                list(map(_compact, columns[:carried])),
                list(columns[carried : carried + numeric]),
                columns[-1] if selection.groups else None,
            )


def _fetch(cursor: sqlite3.Cursor, width: int, size: int) -> list[Any]:
    """The values of the next rows, up to about `size` bytes, judged by a row of each fetch."""
    values: list[Any] = []
    step, room = 1, size
    while room > 0:
        before = len(values)
        values.extend(chain.from_iterable(islice(cursor, step)))
        if len(values) == before:
            break
        row_bytes = sum(map(sys.getsizeof, values[-width:])) + 16 * width
        room -= step * row_bytes
        step = max(1, min(2 * step, size // (16 * row_bytes), _MOST_ROWS_PER_FETCH))
    return values


def _compact(values: list[Any]) -> Values:
    with suppress(TypeError):
        return np.frombuffer(array("q", values), np.int64)
    return values


def _identity(database: Database, table: str, column: Column) -> str:
    """Text that is equal for the values that GROUP BY puts together."""
    value = f"{table}.{quote(column.name)}"
    # A compound query compares with the collation of its first part.
    probe = f"SELECT {value} FROM {table} WHERE 0 UNION SELECT 'a' UNION SELECT"
    text = value
    for other, function in (("'A'", "lower"), ("'a '", "rtrim")):
        if len(database.run(f"{probe} {other}")) == 1:
            text = f"{function}({value})"
    whole = f"CAST({value} AS INTEGER)"
    return (
        f"quote(CASE typeof({value}) WHEN 'text' THEN {text} "
        f"WHEN 'real' THEN iif({value} = {whole}, {whole}, {value}) ELSE {value} END)"
    )


def load(
    database: Database, name: Name, columns: Sequence[Column], batches: Iterable[list[Values]],
    key: int, ascends: bool,
) -> Row | None:  # fmt: skip
    """A rising integer key becomes the rowid, and needs no index of its own."""
    fields = [f"{quote(column.name)} {_TYPES.get(column.sort, '')}" for column in columns]
    fields[0] += " PRIMARY KEY" * (ascends and columns[0].sort is Sort.INTEGER)
    database.run(f"CREATE TABLE {name.sql} ({', '.join(fields)})")
    for batch in batches:
        _insert(database.connection, name, batch)
    if key and not fields[0].endswith(" PRIMARY KEY"):
        listed = ", ".join(quote(column.name) for column in columns[:key])
        index = Name(name.schema, f"{name.name}_key")
        try:
            database.run(f"CREATE UNIQUE INDEX {index.sql} ON {quote(name.name)} ({listed})")
        except sqlite3.IntegrityError:
            return duplicate_key(database, name, listed)
    return None


def _insert(connection: sqlite3.Connection, name: Name, batch: list[Values]) -> None:
    """Hundreds of rows to a statement."""
    width = len(batch)
    values: list[Any] = [None] * (width * len(batch[0]))
    for field, column in enumerate(batch):
        is_vector = isinstance(column, np.ndarray) and column.ndim == 2
        values[field::width] = map(json.dumps, as_list(column)) if is_vector else as_list(column)
    row, step = f"({','.join('?' * width)})", max(1, _VALUES_PER_STATEMENT // width) * width
    whole = len(values) // step * step
    insert = f"INSERT INTO {name.sql} VALUES "
    pieces = (values[start : start + step] for start in range(0, whole, step))
    connection.executemany(insert + ",".join([row] * (step // width)), pieces)
    rest = (values[start : start + width] for start in range(whole, len(values), width))
    connection.executemany(insert + row, rest)
