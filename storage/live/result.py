"""Changing the rows of a watched result's tables of labels and of clusters."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.labels import is_core, part_of
from shoal.engine.summary import merged, record_type
from shoal.storage.database import listed
from shoal.storage.live.editor import Moves
from shoal.storage.live.ledger import Ledger, run_starts
from shoal.storage.live.parts import Parts, as_values
from shoal.storage.result_tables import ResultWriter

_TALLIED_BYTES = 4 << 20


@dataclass
class ResultEditor:
    writer: ResultWriter  # of the arrivals
    has_integer_key: bool

    def __post_init__(self) -> None:
        self._store, self._tables = self.writer.store, self.writer.tables
        self._id = "c0" if self.has_integer_key else "id"

    def change_labels(self, gone: Ints, others: Moves) -> None:
        """Put the arrivals in the place of the rows that are gone, and update the others."""
        store, table = self._store, self._tables.labels
        for ids in listed(gone):
            store.run(f"DELETE FROM {table.sql} WHERE {self._id} IN ({ids})")
        if self.writer.extract.rows:
            store.append(table, self.writer.label_columns, self.writer.label_batches())
        core = ", core = (v.column4 = 1)" * self.writer.labels.has_flags
        columns = others.ids, part_of(others.after), others.pages, is_core(others.after).astype(int)
        for rows in as_values(*columns):
            store.run(
                f"UPDATE {table.sql} SET part = v.column2, page = v.column3{core} "
                f"FROM {rows} WHERE {self._id} = v.column1"
            )

    def keys_of(self, ids: Ints) -> str:
        """A query for some rows' keys."""
        key = ", ".join(f"c{i}" for i in range(len(self.writer.extract.selection.key)))
        chosen = ",".join(listed(ids)) or "NULL"
        return f"SELECT {key} FROM {self._tables.labels.sql} WHERE {self._id} IN ({chosen})"

    def take_clusters(self, heads: Ints) -> dict[str, list[Any]]:
        """Delete some clusters, and return their columns but for the groups, by ascending head."""
        names = [c.name for c in self.writer.cluster_columns if not re.fullmatch(r"c\d+", c.name)]
        rows = []
        for some in listed(np.sort(heads)):
            chosen = f"FROM {self._tables.clusters.sql} WHERE part IN ({some})"
            rows += self._store.run(f"SELECT {', '.join(names)} {chosen} ORDER BY part")
            self._store.run(f"DELETE {chosen}")
        return {name: [row[place] for row in rows] for place, name in enumerate(names)}

    def add_clusters(
        self, records: Array, ids: Ints, modes: list[list[Any]], figures: dict[str, Floats]
    ) -> None:
        """A record's first row is the id of a member, whose label has the group."""
        store, table, selection = self._store, self._tables.clusters, self.writer.extract.selection
        blank = [[None] * len(records) for _ in selection.groups]
        batch = self.writer.cluster_batch(records, ids, [*blank, *modes], figures)
        store.append(table, self.writer.cluster_columns, [batch])
        groups = [f"c{i} = l.c{selection.carried.index(c)}" for i, c in enumerate(selection.groups)]
        for rows in as_values(records["part"], records["first_row"]) if groups else ():
            store.run(
                f"UPDATE {table.sql} SET {', '.join(groups)} FROM {rows} "
                f"JOIN {self._tables.labels.sql} AS l ON l.{self._id} = v.column2 "
                f"WHERE {table.sql}.part = v.column1"
            )


def tallies(ledger: Ledger, parts: Parts, members: Ints) -> Array:
    """A record for each of these parts that has rows, from its pieces."""
    space = ledger.cargo.space
    found = np.empty(0, record_type(space.features))
    for pieces in pieces_of(ledger, parts, members):
        found = np.concatenate([found, pieces["record"]])
        found = merged(space, found, found["part"])
    return found


def pieces_of(ledger: Ledger, parts: Parts, members: Ints) -> Iterator[Array]:
    """Those of some parts, a few districts at a time."""
    root = ledger.root[np.isin(ledger.root["district"], parts.districts(members))]
    edges = run_starts(root["pieces"].cumsum() * ledger.piece_type.itemsize // _TALLIED_BYTES)
    for districts in np.split(root["district"], edges[1:-1]):
        pieces = ledger.pieces(districts)
        yield pieces.compress(np.isin(pieces["record"]["part"], members))
