"""Copying labels into a column of the source table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shoal.engine.errors import InputError
from shoal.engine.ids import ids_of
from shoal.engine.labels import SKIPPED, Labels, part_of
from shoal.engine.spill import Vector
from shoal.engine.workspace import Workspace
from shoal.storage.database import PATIENCE, Database, duplicate_key
from shoal.storage.extract import Extract, describe_key
from shoal.storage.layout import numbered
from shoal.storage.names import Name, quote, readings
from shoal.storage.tables import Column, Selection, Sort, Values


@dataclass
class LabelColumn:
    """A column that Shoal adds carries a mark with the clustering's name."""

    selection: Selection
    name: str
    clustering: Name
    overlaps: bool  # then a row gets the lowest of its clusters

    @classmethod
    def resolve(
        cls, source: Database, selection: Selection, typed: str, clustering: Name, *, overlaps: bool
    ) -> LabelColumn:
        """The column that a user named, if labels could be written to it."""
        table = source.table(selection.table.name.sql)
        found = source.find_column(table, typed)
        name = found.name if found else readings(typed, folds=source.folds)[0]
        if table.kind != "table":
            raise InputError(f"labels cannot be written to {table.name}: it is a {table.kind}")
        if not selection.key:
            raise InputError(f"writing labels to {table.name} needs a key, and it has none")
        if found in selection.carried + selection.numeric:
            raise InputError(f"labels cannot be written to {name!r}: the clustering reads it")
        listed = ", ".join(quote(column.name) for column in selection.key)
        may_repeat = selection.where is not None and selection.key != table.key
        if may_repeat and (repeated := duplicate_key(source, table.name, listed)):
            raise InputError(
                "writing labels needs a key that is unique in the whole table, but more than one "
                f"row has {describe_key(selection.key, repeated)}"
            )
        source.check_length(name)
        source.check_fillable(table, name)
        return cls(selection, name, clustering, overlaps)

    def is_own(self, source: Database, *, was_written: bool, result: Name | None) -> bool:
        """Whether the column is missing, or is Shoal's to fill.

        Rebuilding a table copies the column and loses its mark. Then it is still Shoal's if it
        holds nothing but the labels of the current `result`.
        """
        table = source.table(self.selection.table.name.sql)
        column = source.find_column(table, quote(self.name))
        if column is None or source.column_mark(table, column) == self._mark:
            return True
        strange = f"SELECT 1 FROM {table.name.sql} WHERE {self._column} IS NOT NULL"
        if result is not None:
            labels = self._from_view(result)
            same = f"{self._same_key(source)} AND shoal_cluster = {self._column}"
            strange += f" AND NOT EXISTS (SELECT 1 FROM {labels} WHERE {same})"
        return was_written and not source.run(strange + " LIMIT 1")

    def is_filled(self, source: Database, *, beside: bool) -> bool:
        """Whether it has the published labels; or any labels, if the result is not `beside` it."""
        table = self.selection.table.name.sql
        if source.find_column(source.table(table), quote(self.name)) is None:
            return False
        if not beside:
            return bool(
                source.run(f"SELECT 1 FROM {table} WHERE {self._column} IS NOT NULL LIMIT 1")
            )
        return not source.run(
            f"SELECT 1 FROM {table}, {self._from_view(self.clustering)} WHERE "
            f"{self._same_key(source)} AND {self._column} {source.differs} shoal_cluster LIMIT 1"
        )

    def fill_from_view(self, source: Database, keys: Sequence[str] | None, patience: float) -> int:
        """Returns how many rows changed. With queries for `keys`, it looks at no others."""
        labels, key = self._from_view(self.clustering), self.selection.key
        if keys is None:
            return self._update(source, labels, patience=patience)
        own = ", ".join(f"{self.selection.table.name.sql}.{quote(c.name)}" for c in key)
        names = ", ".join(f"k{place}" for place in range(len(key)))
        typed = ", ".join(source.cast(f"k{place}", column) for place, column in enumerate(key))
        only = [f"({own}) IN (WITH k({names}) AS ({some}) SELECT {typed} FROM k)" for some in keys]
        return self._update(source, labels, only, patience)

    def fill_from_run(
        self, workspace: Workspace, source: Database, extract: Extract, labels: Labels, ids: Vector
    ) -> int:
        """For a result in another database: the labels go through a temporary table."""
        size = len(self.selection.key)

        def batches() -> Iterator[list[Values]]:
            for columns, codes, _ in extract.labelled(labels):
                yield [*columns[:size], ids_of(part_of(codes), ids)]

        self.add(source)
        staged = Name(source.temporary_schema, "shoal_labels")
        columns = [*numbered(extract.columns[:size]), Column("cluster", Sort.INTEGER)]
        with source.transaction(writes=True):
            source.load(
                workspace, staged, columns, batches(), key=size, ascends=extract.key_ascends
            )
            keys = [column.name for column in columns[:size]]
            changed = self._update(source, _labels(staged, keys, f"nullif(cluster, {SKIPPED})"))
            source.run(f"DROP TABLE {staged.sql}")
        return changed

    def add(self, source: Database) -> None:
        """In a transaction of its own, since it locks out readers until it commits."""
        with source.transaction(writes=True):
            table = source.table(self.selection.table.name.sql)
            if source.find_column(table, quote(self.name)) is None:
                source.patiently(
                    lambda: source.add_column(table, self.name, self._mark), tables=[table.name]
                )

    def _update(
        self, source: Database, labels: str, only: Sequence[str] = ("1 = 1",),
        patience: float = PATIENCE,
    ) -> int:  # fmt: skip
        """A row that the result lacks gets NULL. Between tries, it holds no row's lock."""
        table, matches = self.selection.table.name, self._same_key(source)
        differs = f"{matches} AND {self._column} {source.differs} shoal_cluster"
        lacks = (
            f"{self._column} IS NOT NULL AND NOT EXISTS (SELECT 1 FROM {labels} WHERE {matches})"
        )

        def write(value: str, joined: str | None, where: str) -> int:
            if not source.claim_rows(table, joined, where):
                return 0
            rows = f"FROM {joined} " * bool(joined) + f"WHERE {where}"
            return source.change(f"UPDATE {table.sql} SET {quote(self.name)} = {value} {rows}")

        def write_all() -> int:
            return sum(
                write("NULL", None, f"{some} AND {lacks}")  # first, while few rows have a label
                + write("shoal_cluster", labels, f"{some} AND {differs}")
                for some in only
            )

        return source.patiently(write_all, patience)

    def _from_view(self, view: Name) -> str:
        key = [column.name for column in self.selection.key]
        if not self.overlaps:
            return _labels(view, key, "cluster")
        return _labels(
            view, key, "min(cluster)", f" GROUP BY {', '.join(f'r.{quote(k)}' for k in key)}"
        )

    def _same_key(self, source: Database) -> str:
        return " AND ".join(
            f"{source.cast(f'shoal_key{place}', column)} = "
            f"{self.selection.table.name.sql}.{quote(column.name)}"
            for place, column in enumerate(self.selection.key)
        )

    @property
    def _column(self) -> str:
        return f"{self.selection.table.name.sql}.{quote(self.name)}"

    @property
    def _mark(self) -> str:
        return f"Labels of the Shoal clustering {self.clustering}"


def _labels(relation: Name, key: list[str], cluster: str, rest: str = "") -> str:
    """A subquery whose column names cannot be mistaken for the source's."""
    keys = ", ".join(f"r.{quote(name)} AS shoal_key{place}" for place, name in enumerate(key))
    rows = f"SELECT {keys}, {cluster} AS shoal_cluster FROM {relation.sql} AS r{rest}"
    return f"({rows}) AS shoal_result"
