"""Tables that are the user's, and that Shoal only marks as its work: predictions and profiles."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shoal.storage import views
from shoal.storage.catalog import Catalog
from shoal.storage.names import Name
from shoal.storage.tables import Column, Sort, Table

PREDICTED = Column("cluster", Sort.INTEGER, mark="Predicted by Shoal")
PROFILED = Column("cluster", Sort.INTEGER, mark="Profiled by Shoal")


@dataclass
class MarkedTable:
    catalog: Catalog
    name: Name
    marked: Column

    def existing(self, *, overwrite: bool) -> Table | None:
        """What has the name now. Refuses what is not Shoal's to replace."""
        table = self.catalog.database.find(self.name)
        if table is not None and not self.is_own():
            views.check_replaceable(self.catalog, table, overwrite=overwrite)
        return table

    def is_own(self) -> bool:
        store = self.catalog.database
        if (table := store.find(self.name)) is None or table.kind != "table":
            return False
        column = store.find_column(table, self.marked.name)
        return column is not None and store.column_mark(table, column) == self.marked.mark

    def write(
        self, columns: Sequence[Column], load: Callable[[Name], object], overwrite: bool
    ) -> None:
        """An earlier one with the same columns is refilled, so that views and grants survive."""
        store, old = self.catalog.database, self.existing(overwrite=overwrite)
        if old and self.is_own() and [c.name for c in old.columns] == [c.name for c in columns]:
            load(staged := self.catalog.own_name(f"staged_{secrets.token_hex(6)}"))
            new = store.find(staged)
            is_alike = new and [c.type for c in new.columns] == [c.type for c in old.columns]
            if is_alike:
                self.empty()
                store.run(f"INSERT INTO {self.name.sql} SELECT * FROM {staged.sql}")
            store.run(f"DROP TABLE {staged.sql}")
            if is_alike:
                return
        with store.keeping_views():
            if old is not None:
                store.patiently(lambda: store.run(f"DROP {old.kind} {old.name.sql}"))
            load(self.name)

    def empty(self) -> None:
        store = self.catalog.database
        store.patiently(lambda: store.run(f"DELETE FROM {self.name.sql}"))

    def drop(self) -> None:
        store = self.catalog.database
        with store.keeping_views():
            store.patiently(lambda: store.run(f"DROP TABLE {self.name.sql}"))


def profile_tables(catalog: Catalog, name: Name) -> list[MarkedTable]:
    names = (Name(name.schema, name.name + end) for end in ("_profile", "_rules"))
    return [MarkedTable(catalog, each, PROFILED) for each in names]


def outdate_profiles(catalog: Catalog, name: Name, *, are_kept: bool) -> None:
    """As a result changes or goes: empty them until they are made again, or else drop them."""
    for table in filter(MarkedTable.is_own, profile_tables(catalog, name)):
        (table.empty if are_kept else table.drop)()
