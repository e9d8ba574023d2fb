"""Filling a new table in bulk."""

import select
from collections.abc import Iterable
from typing import Any

import numpy as np
import psycopg

from shoal.engine.workspace import Workspace
from shoal.storage.names import Name
from shoal.storage.postgres import wire
from shoal.storage.tables import Values, as_list

_SEND_BYTES = 1 << 17


def copy_binary(
    workspace: Workspace, connection: psycopg.Connection[Any], table: Name,
    batches: Iterable[list[Values]],
) -> None:  # fmt: skip
    """Columns that are arrays, or are still in PostgreSQL's encoding.

    FREEZE makes the rows visible to readers whose snapshots are older than this transaction.
    Without it they would see the new result's definition, and no rows.
    """
    pgconn = connection.pgconn
    with connection.cursor().copy(f"COPY {table.sql} FROM STDIN (FORMAT binary, FREEZE)") as copy:
        copy.write(wire.COPY_HEADER)
        for rows in workspace.map(_encoded, batches):
            for start in range(0, len(rows), _SEND_BYTES):
                copy.write(rows[start : start + _SEND_BYTES])
                _drain(pgconn)
        copy.write(wire.COPY_TRAILER)


def copy_text(
    connection: psycopg.Connection[Any], table: Name, batches: Iterable[list[Values]]
) -> None:
    """Columns of Python values, as another kind of database gives them."""
    with connection.cursor().copy(f"COPY {table.sql} FROM STDIN (FREEZE)") as copy:
        for batch in batches:
            for row in zip(*map(as_list, batch), strict=True):
                copy.write_row(row)
            _drain(connection.pgconn)


def _encoded(batch: list[Values]) -> memoryview:
    columns = [c if isinstance(c, wire.Wire) else wire.encode(np.asarray(c)) for c in batch]
    return wire.copy_rows(columns)


def _drain(pgconn: psycopg.pq.abc.PGconn) -> None:
    """Wait for the server. Otherwise libpq would buffer all that it has not taken yet."""
    while pgconn.flush():
        if select.select([pgconn.socket], [pgconn.socket], [])[0]:
            pgconn.consume_input()
