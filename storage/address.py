"""Where a database is: a PostgreSQL URL, a SQLite URL or path, or a SQLAlchemy engine."""

import os
import re
from contextlib import AbstractContextManager
from typing import Any, Protocol

from shoal.engine.errors import InputError
from shoal.storage.database import Database
lazy from shoal.storage.postgres.address import PostgresAddress
lazy from shoal.storage.sqlite.address import SqliteAddress


class Address(Protocol):
    """Connections are opened for a step of work and closed after it, so none sits idle."""

    is_server: bool  # so other machines can reach it

    @property
    def label(self) -> str:
        """A spelling without any password, fit to print."""

    @property
    def place(self) -> str:
        """The same, without the role."""

    def open(self) -> AbstractContextManager[Database]:
        """A connection. Within it, the driver's errors become Shoal's."""

    def apart(self) -> Address:
        """The same place, with connections of its own."""

    def for_others(self, opened: Any) -> Address:
        """For another process, with any password from a URL or an Engine, and no other."""

    def interrupt(self) -> None:
        """From any thread, fail those of its connections' statements that wait for a server."""


def address_of(target: Any) -> Address:
    if hasattr(target, "raw_connection"):
        scheme = target.dialect.name
    elif isinstance(target, str | os.PathLike):
        target = os.fspath(target)
        url = re.match(r"([a-z][a-z0-9]*)(\+\w+)?://", target, re.IGNORECASE)
        scheme = url[1].lower() if url else "sqlite"
    else:
        raise InputError("a database is a URL, the path of a SQLite file or a SQLAlchemy Engine")
    if scheme in ("postgresql", "postgres"):
        return PostgresAddress(target)
    if scheme == "sqlite":
        return SqliteAddress(target)
    raise InputError(f"Shoal works with PostgreSQL and SQLite, not with {scheme!r}")
