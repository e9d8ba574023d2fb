"""Virtual ids: which cluster each part belongs to, and which districts hold its rows.

    parts_<token>   part, head, cluster. The head is the part in the table of clusters
    places_<token>  part, district

Labels and pages name only parts, so a merge changes rows of the first table and no others.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shoal.engine.arrays import Array, Ints
from shoal.engine.labels import NOISE
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace
from shoal.storage.database import PER_STATEMENT, Database, listed
from shoal.storage.layout import Tables
from shoal.storage.live.ledger import State
from shoal.storage.tables import Column, Sort, Values

MOST_PARTS = 2**31

_PARTS = [Column(name, Sort.INTEGER) for name in ("part", "head", "cluster")]
_PLACES = [Column(name, Sort.INTEGER) for name in ("part", "district")]


def create_parts(
    workspace: Workspace, store: Database, tables: Tables, records: Iterable[Array], ids: Vector,
    places: Spool[Ints],
) -> None:  # fmt: skip
    rows: Iterator[list[Values]] = ([r["part"], r["part"], ids.take(r["part"])] for r in records)
    store.load(workspace, tables.parts, _PARTS, rows, key=1, ascends=True)
    store.add_index(tables.parts, "head")
    pairs: Iterator[list[Values]] = (list(np.divmod(block, MOST_PARTS)) for block in places)
    store.load(workspace, tables.places, _PLACES, pairs, key=2)


def places_of(pieces: Array, districts: Ints) -> Ints:
    """Each distinct part and district, as one number."""
    parts = pieces["record"]["part"]
    return np.unique((parts * MOST_PARTS + districts)[parts > NOISE])


def as_values(*columns: Ints) -> Iterator[str]:
    """As relations `v`, whose columns are `column1` and so on."""
    for at in range(0, len(columns[0]), PER_STATEMENT):
        rows = zip(*(column[at : at + PER_STATEMENT].tolist() for column in columns), strict=True)
        yield f"(VALUES {','.join(map(str, rows))}) AS v"


class Parts:
    """Implements `incremental.Parts`. Merges stay in memory until `save`."""

    def __init__(self, store: Database, tables: Tables, state: State) -> None:
        self._store, self._tables, self._state = store, tables, state
        self._stored: dict[int, tuple[int, int]] = {}  # a part's head and cluster
        self._above: dict[int, int] = {}  # for a head that was merged
        self._new: set[int] = set()

    def heads(self, parts: Ints) -> Ints:
        distinct, places = np.unique(parts, return_inverse=True)
        self._fetch("part", set(distinct.tolist()) - self._stored.keys() - self._new - {NOISE})
        return np.array([self._head(part) for part in distinct.tolist()], np.int64)[places]

    def merge(self, heads: Ints, others: Ints) -> None:
        for pair in set(zip(heads.tolist(), others.tolist(), strict=True)):
            first, second = sorted(map(self._head, pair))
            if first != second:
                self._above[second] = first

    def fresh(self, count: int) -> Ints:
        parts = self._state.next_part + np.arange(count)
        self._state.next_part += count
        self._new.update(parts.tolist())
        return parts

    @property
    def merged(self) -> Ints:
        return np.array(list(self._above), np.int64)

    def before(self, parts: Ints) -> Ints:
        """The head and the cluster that each known part had, or -1 twice."""
        found = [self._stored.get(part, (NOISE, NOISE)) for part in parts.tolist()]
        return np.array(found, np.int64).reshape(-1, 2)

    def clusters(self, parts: Ints) -> Ints:
        """As they are stored."""
        distinct, places = np.unique(parts, return_inverse=True)
        self._fetch("part", set(distinct.tolist()))
        return np.asarray(self.before(distinct)[places, 1])

    def of_clusters(self, clusters: Ints) -> Ints:
        """For a model's clusters, each of which is one part."""
        self._fetch("cluster", set(clusters.tolist()))
        parts = {cluster: part for part, (_, cluster) in self._stored.items()}
        return np.fromiter(map(parts.__getitem__, clusters.tolist()), np.int64)

    def members(self, heads: Ints) -> Ints:
        """Every part of these clusters, ascending."""
        wanted = set(heads.tolist())
        self._fetch("head", wanted | {head for head in self._above if self._head(head) in wanted})
        every = sorted([*self._stored, *self._new])
        return np.array([part for part in every if self._head(part) in wanted], np.int64)

    def districts(self, parts: Ints) -> Ints:
        sql = f"SELECT DISTINCT district FROM {self._tables.places.sql} WHERE part IN"
        found = {row[0] for some in listed(parts) for row in self._store.run(f"{sql} ({some})")}
        return np.array(sorted(found), np.int64)

    def move(self, old: Ints, new: Ints) -> None:
        """Replace some `places_of` by others."""
        table, gone = self._tables.places, np.setdiff1d(old, new, assume_unique=True)
        for parts, places in zip(listed(gone // MOST_PARTS), listed(gone), strict=True):
            self._store.run(
                f"DELETE FROM {table.sql} "
                f"WHERE part IN ({parts}) AND part * {MOST_PARTS} + district IN ({places})"
            )
        if len(added := np.setdiff1d(new, old, assume_unique=True)):
            self._store.append(table, _PLACES, [list(np.divmod(added, MOST_PARTS))])

    def save(self, known: Ints, kept: Ints, clusters: Ints) -> None:
        """Of the `known` parts, only those that are `kept` remain, in these clusters."""
        heads = self.heads(kept)
        differs = (self.before(kept) != np.column_stack([heads, clusters])).any(axis=1)
        stale = np.setdiff1d(known, kept[~differs])
        for some in listed(stale[self.before(stale)[:, 0] > NOISE]):
            self._store.run(f"DELETE FROM {self._tables.parts.sql} WHERE part IN ({some})")
        if differs.any():
            rows = [kept[differs], heads[differs], clusters[differs]]
            self._store.append(self._tables.parts, _PARTS, [[*rows]])

    def _fetch(self, column: str, values: set[int]) -> None:
        sql = f"SELECT part, head, cluster FROM {self._tables.parts.sql} WHERE {column} IN"
        for some in listed(values):
            self._stored |= {part: (h, c) for part, h, c in self._store.run(f"{sql} ({some})")}

    def _head(self, part: int) -> int:
        head = self._stored[part][0] if part in self._stored else part
        while head in self._above:
            above = self._above[head]
            self._above[head], head = self._above.get(above, above), above
        return head
