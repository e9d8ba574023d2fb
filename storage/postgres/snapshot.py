"""One state of a table, in pieces that other machines read.

Its holder takes no lock, so a user's DDL never waits for a whole run. A reader checks instead that
its piece is still in the file that the snapshot knows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import psycopg

from shoal.engine.errors import InputError, ShoalError
from shoal.storage.filters import is_steady
from shoal.storage.names import Name
from shoal.storage.postgres.address import PostgresAddress
from shoal.storage.postgres.database import PostgresDatabase
from shoal.storage.postgres.reader import PAGE_BYTES, Reader
from shoal.storage.tables import Piece, Selection


@dataclass
class Snapshot:
    address: PostgresAddress
    name: str
    settings: list[Any] = field(repr=False)  # those that a filter or a value's text may rest on

    @classmethod
    @contextmanager
    def held(cls, address: PostgresAddress) -> Iterator[Self]:
        with address.open() as holder:
            holder.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            holder.run("SET LOCAL idle_in_transaction_session_timeout = 0")
            ((name,),) = holder.run("SELECT pg_export_snapshot()")
            yield cls(address.for_others(holder), name, holder.query("settings"))

    def pieces(self, selection: Selection, size: int, least: int) -> list[Selection]:
        """In the order of one scan. Each has at most `size` bytes, and there are `least` or so."""
        table = selection.table.name
        if not is_steady(selection):
            raise InputError(
                "with --dask, --where may use only the row's columns, constants and simple "
                "functions, since each worker tests it by itself"
            )
        with self.open() as source:
            source.scan_in_order(selection)
            query = Reader(selection, source.carried_as(selection.carried, None)).query
            (((plan,),),) = source.run(f"EXPLAIN (VERBOSE, FORMAT JSON) {query}")
            names = [table, *_scanned(plan["Plan"])]
            found = [source.query("storage", **name._asdict())[0] for name in names]
        if found[0][0] not in "rpm":
            raise InputError(f"--dask reads tables and materialized views, and {table} is neither")
        for name, (kind, may_read, is_guarded, *_) in zip(names, found, strict=True):
            if is_guarded:  # a policy may ask the clock, or a setting that only this session has
                raise InputError(f"--dask cannot read {name}, which has row-level security")
            if kind not in "rpm" or not may_read:
                raise InputError(f"--dask needs {name} to be a table with SELECT granted on it all")
        step = max(1, min(size // PAGE_BYTES, -(-sum(row[-1] for row in found[1:]) // least)))
        return [
            replace(selection, piece=Piece(name, file, start, start + step))
            for name, (*_, file, pages) in zip(names[1:], found[1:], strict=True)
            for start in range(0, pages, step)
        ]

    @contextmanager
    def open(self, piece: Piece | None = None) -> Iterator[PostgresDatabase]:
        with self.address.open() as source, source.transaction(writes=False):
            source.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            try:
                source.run(f"SET TRANSACTION SNAPSHOT '{self.name}'")
            except psycopg.DataError, psycopg.errors.UndefinedObject:
                raise ShoalError(
                    "a worker cannot share the run's snapshot: the run has lost its connection, "
                    f"or {self.address.place} is another server for that worker"
                ) from None
            for name, value in self.settings:
                source.query("set_locally", name=name, value=value)
            if piece is not None:
                source.run(f"SELECT FROM ONLY {piece.table.sql} LIMIT 0")  # takes the lock
                if source.query("file", table=piece.table.sql) != [(piece.file,)]:
                    raise ShoalError(f"{piece.table} was rewritten during the run; try again")
            yield source


def _scanned(node: dict[str, Any]) -> Iterator[Name]:
    """Those of a plan, but for the ones that its conditions consult."""
    if "Relation Name" in node:
        yield Name(node["Schema"], node["Relation Name"])
    for below in node.get("Plans", ()):
        if below["Parent Relationship"] in ("Outer", "Member"):
            yield from _scanned(below)
