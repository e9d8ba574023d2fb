"""Connecting to PostgreSQL, without ever printing or storing a password."""

import os
import re
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from copy import copy
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from shoal.engine.errors import InputError, ShoalError
from shoal.sql import statements
from shoal.storage.postgres.database import PostgresDatabase

_OLDEST_SERVER = 14
# SQLSTATE prefixes: data, constraints, read-only, dependents, schemas, syntax and privileges,
# unsupported features, limits, and errors raised by users' own functions.
_USERS_FAULT = ("22", "23", "25006", "2B", "3F", "42", "0A", "54", "P0")
_REFUSED = re.compile(r"does not exist|authentication failed|no password|pg_hba|permission denied")


class PostgresAddress:
    """Implements `address.Address`."""

    is_server = True

    def __init__(self, target: Any) -> None:
        self._engine = None
        self._open: weakref.WeakSet[psycopg.Connection[Any]] = weakref.WeakSet()
        if not isinstance(target, str):
            self._engine = target if target.dialect.driver == "psycopg" else None
            target = target.url.render_as_string(hide_password=False).replace(" ", "%20")
        rest = target.split("://", 1)[1]
        try:
            # The parser's own messages quote the URL, and it would take part of such a password
            # for a host, whose name is then printed.
            if re.match(r"[^?]*@[^?]*@|[^/@:]*:(?!\d*/[^@]*\?)[^@]*/.*@", rest):
                raise ValueError
            self._options: dict[str, Any] = conninfo_to_dict("postgresql://" + rest)
        except (psycopg.Error, ValueError) as error:
            unknown = re.search(r'query parameter: "\w+"', str(error))
            hint = "in a password, write @ as %40, / as %2F and % as %25"
            hint = f"it has an unknown {unknown[0]}" if unknown else hint
            raise InputError(f"the PostgreSQL URL is not valid; {hint}") from None

    @property
    def label(self) -> str:
        user = self._setting("user", "PGUSER")
        return self.place.replace("//", f"//{user}@", 1) if user else self.place

    @property
    def place(self) -> str:
        host, port = self._setting("host", "PGHOST"), self._setting("port", "PGPORT")
        port = f":{port}" if port not in ("", "5432") else ""
        return f"postgresql://{host}{port}/{self._setting('dbname', 'PGDATABASE')}"

    def _setting(self, key: str, variable: str) -> str:
        return quote(self._options.get(key) or os.environ.get(variable, ""), safe=",")

    @contextmanager
    def open(self) -> Iterator[PostgresDatabase]:
        try:
            with closing(self._connect()) as connection:
                yield PostgresDatabase(connection, self._connect)
        except Exception as wrapped:
            error = getattr(wrapped, "orig", wrapped)  # SQLAlchemy wraps the driver's errors
            if not isinstance(error, psycopg.Error):
                raise
            raise _translated(error) from None

    def apart(self) -> PostgresAddress:
        other = copy(self)
        other._engine = self._engine
        return other

    def for_others(self, opened: PostgresDatabase) -> PostgresAddress:
        info, other = opened.connection.info, self.apart()
        found = {
            "host": info.host,
            "port": str(info.port),
            "user": info.user,
            "dbname": info.dbname,
        }
        if self._engine is not None and info.password:
            found["password"] = info.password
        other._engine, other._options = None, {"options": info.options} | self._options | found
        return other

    def __getstate__(self) -> dict[str, Any]:
        return self._options

    def __setstate__(self, options: dict[str, Any]) -> None:
        self._engine, self._options, self._open = None, options, weakref.WeakSet()

    def interrupt(self) -> None:
        with suppress(RuntimeError, psycopg.Error):  # it opened or closed one meanwhile; ask again
            for connection in list(self._open):
                connection.cancel_safe()

    def _connect(self) -> psycopg.Connection[Any]:
        connection: psycopg.Connection[Any]
        if self._engine is None:
            connection = psycopg.connect(**{"fallback_application_name": "shoal", **self._options})
        else:  # taken out of the engine's pool for good, since its settings change here
            pooled = self._engine.raw_connection()
            connection = pooled.driver_connection
            pooled.detach()
            connection.rollback()
        self._open.add(connection)
        connection.autocommit, connection.prepare_threshold = True, None
        if connection.info.server_version < _OLDEST_SERVER * 10_000:
            connection.close()
            raise InputError(f"Shoal needs PostgreSQL {_OLDEST_SERVER} or newer")
        connection.execute(statements("postgres")["session"])
        with suppress(psycopg.DataError):  # lets the server drop a killed run's work; Unix only
            connection.execute("SET client_connection_check_interval = 1000")
        return connection


def _translated(error: psycopg.Error) -> ShoalError:
    message = error.diag.message_primary or str(error).splitlines()[0]
    if error.sqlstate is None:
        is_users = isinstance(error, psycopg.DataError) or bool(_REFUSED.search(message))
    else:
        is_users = error.sqlstate.startswith(_USERS_FAULT)
    if error.diag.message_detail:
        message += f" ({'; '.join(error.diag.message_detail.splitlines())})"
    return (InputError if is_users else ShoalError)(" ".join(message.split()))
