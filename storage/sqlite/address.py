"""Opening a SQLite file. A file that is not there is never created."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

lazy import numpy as np

from shoal.engine.errors import InputError, ShoalError
from shoal.storage.sqlite.database import SqliteDatabase
lazy from shoal.storage.objects.formats import parse

_USERS_FAULT = {
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_AUTH,
    sqlite3.SQLITE_NOTADB,
}
_STEPS_PER_CHECK = 200_000
_BUSY_MILLISECONDS = 250
_OF_GEOPACKAGE = (
    "ST_IsEmpty",
    "ST_MinX",
    "ST_MinY",
    "ST_MaxX",
    "ST_MaxY",
)  # its triggers name these


class SqliteAddress:
    """Implements `address.Address`."""

    is_server = False

    def __init__(self, target: Any) -> None:
        self._engine = None if isinstance(target, str) else target
        if self._engine is not None:
            self._path = Path(target.url.database or ":memory:")
        else:
            url = re.fullmatch(r"sqlite(?:\+\w+)?:///?(?:file:)?([^?]*).*", target, re.I | re.S)
            self._path = Path(unquote(url[1]) if url else target).expanduser()
        if self._engine is None or not re.search("^:memory:$|^file:", str(self._path)):
            self._check_exists()
        self._path = self._path.resolve()

    @property
    def label(self) -> str:
        return str(self._path)

    place = label

    @contextmanager
    def open(self) -> Iterator[SqliteDatabase]:
        try:
            with self._connect() as connection:
                # Returning to Python now and then lets Ctrl-C stop a long statement.
                connection.set_progress_handler(lambda: None, _STEPS_PER_CHECK)
                connection.execute(f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")
                yield SqliteDatabase(connection, self._path)
        except Exception as wrapped:
            error = getattr(wrapped, "orig", wrapped)  # SQLAlchemy wraps the driver's errors
            if not isinstance(error, sqlite3.Error):
                raise
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if code == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            kind = InputError if code in _USERS_FAULT else ShoalError
            raise kind(f"{self._path.name}: {error}") from error

    def for_others(self, opened: Any) -> SqliteAddress:
        return self

    def apart(self) -> SqliteAddress:
        return self

    def interrupt(self) -> None:
        """There is no server, and whoever holds up a job holds up its cancelling too."""

    def _check_exists(self) -> None:
        if re.search(r"password\s*=|:/|@", str(self._path), re.I) and not self._path.exists():
            raise InputError("there is no such SQLite file; a PostgreSQL URL begins postgresql://")
        if not self._path.is_file():
            raise InputError(f"there is no SQLite file {str(self._path)!r}")

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        if self._engine is None:
            uri = f"{self._path.as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
                for place, name in enumerate(_OF_GEOPACKAGE):
                    connection.create_function(name, 1, partial(_of_shape, place))
                yield connection
            return
        # Borrowed as it is, so that an in-memory database and the user's functions are there.
        with closing(self._engine.raw_connection()) as pooled:
            connection = pooled.driver_connection
            if connection.in_transaction:
                raise InputError("the engine's connection is in a transaction; commit it first")
            level = connection.isolation_level
            (timeout,) = connection.execute("PRAGMA busy_timeout").fetchone()
            connection.isolation_level = None
            try:
                yield connection
            finally:
                connection.set_progress_handler(None, 0)
                connection.execute(f"PRAGMA busy_timeout = {timeout}")
                connection.isolation_level = level


def _of_shape(place: int, blob: Any) -> float:
    (shape,), _, _ = parse("geometry", [blob], np.arange(1))
    return float([shape is None or shape.is_empty, *(shape.bounds if shape else [0] * 4)][place])
