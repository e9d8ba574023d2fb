"""The table that `shoal predict` writes."""

from collections.abc import Iterator

from shoal.engine.labels import SKIPPED, Labels, part_of
from shoal.engine.workspace import Workspace
from shoal.storage.extract import Extract, not_unique
from shoal.storage.layout import measure_columns
from shoal.storage.marked import MarkedTable
from shoal.storage.names import Name, quote
from shoal.storage.tables import Values


def write_prediction(
    workspace: Workspace, table: MarkedTable, extract: Extract, labels: Labels, *,
    has_skipped: bool, overwrite: bool,
) -> None:  # fmt: skip
    store, key = table.catalog.database, extract.selection.key
    leading = len(extract.columns) - extract.selection.kept
    added = [table.marked, *measure_columns(labels)]
    columns = [*extract.columns[:leading], *added, *extract.columns[leading:]]

    def batches() -> Iterator[list[Values]]:
        workspace.progress.stage("Writing labels", extract.rows)
        for carried, codes, measures in extract.labelled(labels):
            yield [*carried[:leading], part_of(codes), *measures, *carried[leading:]]
            workspace.progress.advance(len(codes))

    def load(name: Name) -> None:
        ascends = extract.key_ascends and name == table.name
        if repeated := store.load(
            workspace, name, columns, batches(), key=len(key), ascends=ascends
        ):
            raise not_unique(key, repeated)
        if has_skipped:
            nulls = ", ".join(f"{quote(column.name)} = NULL" for column in added)
            store.run(f"UPDATE {name.sql} SET {nulls} WHERE cluster = {SKIPPED}")

    table.write(columns, load, overwrite)
