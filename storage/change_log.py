"""A log of a table's changed keys, which triggers in plain SQL keep. Each dialect has its own.

A log holds keys only. Whoever applies it reads those rows as they are now, so applying an entry
twice is harmless, and the order of entries does not matter.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from shoal.storage.names import Name, quote
from shoal.storage.tables import Column, Selection, Table
lazy from shoal.storage.database import Database

MOST_KEYS = 1_000_000  # a log that grows beyond about this forgets, and its readers rebuild


class NeedsRebuild(Exception):
    """The changes cannot be applied in place. The transaction must be rolled back."""


class ChangeLog(ABC):
    """A *position* is JSON that says how far one reader has come."""

    def __init__(self, database: Database, own_name: Callable[[str], Name], token: str) -> None:
        self.database, self.token, self.own_name = database, token, own_name
        self.name = own_name(f"changes_{token}")

    @abstractmethod
    def suits(self, table: Table) -> bool:
        """Whether triggers can be put on a table, and would see all its changes."""

    @abstractmethod
    def install(self, table: Table, key: Sequence[Column]) -> None:
        """Create the log and its triggers."""

    @abstractmethod
    def remove(self) -> None:
        """Drop the log and its triggers, wherever they are by now."""

    @abstractmethod
    def stamp(self, table: Table) -> str | None:
        """Text that changes when rows may have changed unlogged; None if a trigger is missing."""

    @abstractmethod
    def position(self) -> Any:
        """The position after everything that can be seen now."""

    @abstractmethod
    def unread(self, position: Any, horizon: int) -> int | None:
        """How many keys were logged after a position; None if they are not all known."""

    @abstractmethod
    def unread_keys(self, position: Any, key: Sequence[Column]) -> str:
        """A query for those keys, with repeats."""

    def distinct(self, position: Any, key: Sequence[Column]) -> int:
        """How many different ones they are."""
        keys = f"({self.unread_keys(position, key)}) AS k"
        return int(
            self.database.run(f"SELECT count(*) FROM (SELECT DISTINCT * FROM {keys}) AS d")[0][0]
        )

    def is_unread(self, position: Any, key: Sequence[Column]) -> str:
        """A condition on a table with these key columns."""
        return f"({', '.join(quote(c.name) for c in key)}) IN ({self.unread_keys(position, key)})"

    @abstractmethod
    def trim(self, positions: Sequence[Any]) -> int:
        """Delete what all readers have seen. Returns the horizon: older positions are void."""

    @abstractmethod
    def latest(self, position: Any) -> Any:
        """None if nothing was logged after a position; else something that each entry changes."""

    @abstractmethod
    def past_own(self, position: Any, start: Any) -> Any:
        """If it can, one that skips what this transaction logged since it was at `start`."""

    def has_company(self, table: Table) -> bool:
        """Whether the table has triggers that are not Shoal's."""
        return bool(self.database.query("other_triggers", **table.name._asdict()))

    def agrees(self, selection: Selection, rows: int) -> bool:
        """Whether a reader that now has so many rows has missed no delete."""
        return True
