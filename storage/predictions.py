"""The table that `shoal predict` writes. It is the user's, and Shoal only marks it as its work."""

from collections.abc import Iterator
from dataclasses import dataclass

from shoal.engine.labels import SKIPPED, Labels, part_of
from shoal.engine.workspace import Workspace
from shoal.storage import views
from shoal.storage.catalog import Catalog
from shoal.storage.extract import Extract, not_unique
from shoal.storage.layout import measure_columns
from shoal.storage.names import Name, quote
from shoal.storage.tables import Column, Sort, Table, Values

_CLUSTER = Column("cluster", Sort.INTEGER, mark="Predicted by Shoal")


@dataclass
class PredictionTable:
    catalog: Catalog
    name: Name

    def existing(self, *, overwrite: bool) -> Table | None:
        """What has the name now. Refuses what is not Shoal's to replace."""
        table = self.catalog.database.find(self.name)
        if table is not None and not self._is_own(table):
            views.check_replaceable(self.catalog, table, overwrite=overwrite)
        return table

    def write(
        self, workspace: Workspace, extract: Extract, labels: Labels, token: str, has_skipped: bool,
        overwrite: bool,
    ) -> None:  # fmt: skip
        """An earlier prediction with the same columns is refilled, so views and grants survive."""
        store, key = self.catalog.database, extract.selection.key
        leading = len(extract.columns) - extract.selection.kept
        added = [_CLUSTER, *measure_columns(labels)]
        columns = [*extract.columns[:leading], *added, *extract.columns[leading:]]

        def batches() -> Iterator[list[Values]]:
            workspace.progress.stage("Writing labels", extract.rows)
            for carried, codes, measures in extract.labelled(labels):
                yield [*carried[:leading], part_of(codes), *measures, *carried[leading:]]
                workspace.progress.advance(len(codes))

        def load(name: Name) -> Table | None:
            ascends = extract.key_ascends and name == self.name
            if repeated := store.load(
                workspace, name, columns, batches(), key=len(key), ascends=ascends
            ):
                raise not_unique(key, repeated)
            if has_skipped:
                nulls = ", ".join(f"{quote(column.name)} = NULL" for column in added)
                store.run(f"UPDATE {name.sql} SET {nulls} WHERE cluster = {SKIPPED}")
            return store.find(name)

        old, staged = self.existing(overwrite=overwrite), self.catalog.own_name(f"staged_{token}")
        if old and self._is_own(old) and _names(old.columns) == _names(columns):
            new = load(staged)
            is_alike = new is not None and [c.type for c in new.columns] == [
                c.type for c in old.columns
            ]
            if is_alike:
                store.patiently(lambda: store.run(f"DELETE FROM {self.name.sql}"))
                store.run(f"INSERT INTO {self.name.sql} SELECT * FROM {staged.sql}")
            store.run(f"DROP TABLE {staged.sql}")
            if is_alike:
                return
        with store.keeping_views():
            if old is not None:
                store.patiently(lambda: store.run(f"DROP {old.kind} {old.name.sql}"))
            load(self.name)

    def _is_own(self, table: Table) -> bool:
        store = self.catalog.database
        column = store.find_column(table, _CLUSTER.name) if table.kind == "table" else None
        return column is not None and store.column_mark(table, column) == _CLUSTER.mark


def _names(columns: list[Column] | tuple[Column, ...]) -> list[str]:
    return [column.name for column in columns]
