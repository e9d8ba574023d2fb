"""Writing a run's tables, and comparing them with the last run's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.ids import Numbering, ids_of, position_of
from shoal.engine.labels import Labels, is_core, part_of
from shoal.engine.shuffle import sort_records
from shoal.engine.spill import Spool, Vector, rebatched
from shoal.engine.summary import record_type
from shoal.engine.workspace import Workspace
from shoal.storage.catalog import Basis
from shoal.storage.database import Database
from shoal.storage.extract import Carried, Extract, not_unique
from shoal.storage.layout import (
    PLACE,
    Tables,
    figures,
    measure_columns,
    medoid_key,
    numbered,
    positions,
)
from shoal.storage.tables import Column, Sort, Values, take


@dataclass
class ResultWriter:
    workspace: Workspace
    store: Database
    extract: Extract
    tables: Tables
    labels: Labels
    places: dict[str, Vector] = field(default_factory=dict)  # each row's, in a ledger

    def __post_init__(self) -> None:
        self._medoids: Spool[Carried] = Spool(self.workspace)

    def basis(self, token: str) -> Basis:
        """What the next run needs to know to pair its clusters with these."""
        selection = self.extract.selection
        key = self.extract.columns[: len(selection.key)]
        return Basis(
            token,
            [column.name for column in key],
            [f"{column.type} {column.sort.value}" for column in key],
            [column.name for column in selection.features],
            self.extract.widths,
        )

    @property
    def label_columns(self) -> list[Column]:
        labels, small = self.labels, Sort.SMALL_INTEGER
        part = Column(
            "part", small if labels.parts < 2**31 and not labels.members else Sort.INTEGER
        )
        added = [Column("core", Sort.BOOLEAN)] if labels.has_flags else measure_columns(labels)
        added += [Column(PLACE, Sort.INTEGER)] * self._is_placed
        added += [Column(name, small if name == "page" else Sort.INTEGER) for name in self.places]
        return [*numbered(self.extract.columns), part, *added]

    def label_batches(self) -> Iterator[list[Values]]:
        """The column after the carried ones has the parts."""
        labels, start = self.labels, 0
        own = self.label_columns[len(self.extract.columns) :]
        for columns, codes, measures in self.extract.labelled(labels, placed=self._is_placed):
            places = [vector.read(start, len(codes)) for vector in self.places.values()]
            added = [part_of(codes), *([is_core(codes)] if labels.has_flags else measures), *places]
            if labels.has_medoids and len(rows := np.flatnonzero(is_core(codes))):
                key = columns[: len(medoid_key(self.extract.selection))]
                self._medoids.append(
                    Carried([take(c, rows) for c in (_as_sort(own[0], added[0]), *key)])
                )
            yield [*columns, *map(_as_sort, own, added)]
            start += len(codes)

    def write_labels(self) -> None:
        """Building the index is also what proves the key unique."""
        extract, progress, columns = self.extract, self.workspace.progress, self.label_columns

        def batches() -> Iterator[list[Values]]:
            progress.stage("Writing labels", extract.rows)
            for batch in self.label_batches():
                yield batch
                progress.advance(len(batch[-1]))
            progress.stage("Publishing")

        key = extract.selection.key
        repeated = self.store.load(
            self.workspace, self.tables.labels, columns, batches(), key=len(key),
            ascends=extract.key_ascends,
        )  # fmt: skip
        if repeated is not None:
            raise not_unique(key, repeated)
        if self.labels.members is not None:
            pairs: Iterator[list[Values]] = (
                list(b.T) for b in rebatched(self.labels.members, self._batch_rows)
            )
            listed = [Column("part", Sort.INTEGER), Column("member", Sort.INTEGER)]
            self.store.load(self.workspace, self.tables.members, listed, pairs, key=2)
        if self.labels.has_medoids:
            columns = [
                columns[len(extract.columns)],
                *columns[: len(medoid_key(extract.selection))],
            ]
            blocks = (block.columns for block in self._medoids)
            self.store.load(self.workspace, self.tables.medoids, columns, blocks, key=1)

    def pair(
        self, numbering: Numbering, old: Basis, old_tables: Tables, *, is_placed: bool
    ) -> None:
        """Let the written clusters take over the ids of an earlier result's."""
        new = self.basis("")
        if new.key and len(new.key) == len(old.key) and self._same(new.key, old.key):
            numbering.pair_by_keys(self._overlaps(new, old, old_tables))
        if is_placed and new.widths == old.widths and self._same(new.features, old.features):
            numbering.pair_by_position(self._positions(old_tables))

    def sizes(self, tables: Tables) -> Iterator[Ints]:
        """Blocks of the ids and sizes of an earlier result's clusters."""
        sql = f"SELECT cluster, f0 FROM {tables.clusters.sql}"
        return map(np.array, self.store.batches(sql, self._batch_rows))

    @property
    def cluster_columns(self) -> list[Column]:
        extract = self.extract
        return [
            Column("part", Sort.INTEGER),
            Column("cluster", Sort.INTEGER),
            *numbered([extract.columns[place] for place in self._group_places]),
            *(Column(f"m{place}", Sort.ANY) for place in range(len(extract.moded))),
            *(Column(f"f{i}", each.sort) for i, each in enumerate(figures(extract, self.labels))),
            Column("position", Sort.BLOB),
        ]

    def cluster_batch(
        self, records: Array, ids: Ints, named: Sequence[Values], extras: dict[str, Floats]
    ) -> list[Values]:
        """`named` are the groups and then the modes; `extras`, the method's own figures."""
        position = position_of(records).astype("<f8", order="C")
        fields = {name: records[name] for name in records.dtype.names or ()} | extras
        return [
            records["part"], ids, *named,
            *(figure.values(fields) for figure in figures(self.extract, self.labels)),
            position.view(f"V{position[0].nbytes}").ravel(),
        ]  # fmt: skip

    def write_clusters(self, records: Spool[Array], ids: Vector) -> None:
        def batches() -> Iterator[list[Values]]:
            for batch, groups in self._with_groups(records, self._group_places):
                own = self.labels.figures
                extras = own.split(own.values.take(batch["part"])) if own else {}
                named = [*groups, *self._modes(extras)]
                yield self.cluster_batch(batch, ids.take(batch["part"]), named, extras)

        self.store.load(
            self.workspace, self.tables.clusters, self.cluster_columns, batches(), key=1,
            ascends=not self._group_places,
        )  # fmt: skip

    @property
    def _group_places(self) -> list[int]:
        selection = self.extract.selection
        return [selection.carried.index(column) for column in selection.groups]

    @property
    def _is_placed(self) -> bool:
        return self.labels.tree is not None and not self.extract.is_in_key_order

    def _modes(self, fields: dict[str, Array]) -> Iterator[Values]:
        features, axes = self.extract.selection.features, np.cumsum([0, *self.extract.widths])
        for column in self.extract.moded:
            reader = self.extract.categories[column]
            yield list(
                map(reader.original, fields["modes"][:, axes[features.index(column)]].tolist())
            )

    def write_tree(self, ids: Vector) -> None:
        if self.labels.tree is None:
            return
        sorts = {
            "node": Sort.INTEGER,
            "parent": Sort.INTEGER,
            "height": Sort.REAL,
            "size": Sort.REAL,
        }
        spans = ("first_position", "last_position") * ("order" in (self.labels.structure or {}))
        listed = sorts | dict.fromkeys(("cluster", *spans), Sort.INTEGER)
        self.workspace.progress.stage("Writing the tree")
        batches: Iterator[list[Values]] = (
            [*(n[f] for f in sorts), ids_of(n["part"], ids), *(n[f] for f in spans)]
            for n in rebatched(self.labels.tree(), self.workspace.block_bytes // 64)
        )
        columns = [Column(*each) for each in listed.items()]
        self.store.load(self.workspace, self.tables.tree, columns, batches, key=1, ascends=True)

    def _same(self, names: Sequence[str], others: Sequence[str]) -> bool:
        return list(map(self.store.same_name, names)) == list(map(self.store.same_name, others))

    def _overlaps(self, new: Basis, old: Basis, old_tables: Tables) -> Iterator[Ints]:
        """Blocks of (old id, part, shared keys). The database joins them, and spills if it must."""
        same_key = " AND ".join(
            f"o.c{place} = n.c{place}" if mine == theirs
            else self.store.equal_across_types(f"o.c{place}", f"n.c{place}")
            for place, (mine, theirs) in enumerate(zip(new.key_types, old.key_types, strict=True))
        )  # fmt: skip
        pairs = (
            "SELECT o.part AS old_part, n.part, count(*) AS shared "
            f"FROM {self.tables.labels.sql} n JOIN {old_tables.labels.sql} o ON {same_key} "
            "WHERE o.part >= 0 AND n.part >= 0 GROUP BY o.part, n.part"
        )
        ids = old_tables.parts if self.store.find(old_tables.parts) else old_tables.clusters
        joins, was, now = "", "p.old_part", "p.part"
        if self.store.find(old_tables.members):
            joins, was = f"JOIN {old_tables.members.sql} w ON w.part = {was} ", "w.member"
        if self.labels.members is not None:
            joins, now = f"{joins}JOIN {self.tables.members.sql} m ON m.part = {now} ", "m.member"
        sql = (
            f"SELECT c.cluster, {now}, CAST(sum(p.shared) AS bigint) FROM ({pairs}) p {joins}"
            f"JOIN {ids.sql} c ON c.part = {was} GROUP BY c.cluster, {now}"
        )
        return map(np.array, self.store.batches(sql, self._batch_rows))

    def _positions(self, tables: Tables) -> Iterator[Floats]:
        sql = f"SELECT cluster, position FROM {tables.clusters.sql}"
        for rows in self.store.batches(sql, self._batch_rows):
            yield positions(*zip(*rows, strict=True))

    @property
    def _batch_rows(self) -> int:
        """Of clusters, as Python objects."""
        return max(1, self.workspace.block_bytes // (64 * sum(self.extract.widths) + 128))

    def _with_groups(
        self, records: Spool[Array], places: list[int]
    ) -> Iterator[tuple[Array, list[Values]]]:
        """Batches of records, with the group columns of each cluster's first row."""
        if not places:
            yield from ((batch, []) for batch in rebatched(records, self._batch_rows))
            return
        words = (batch.view(np.uint64).reshape(len(batch), -1) for batch in records)
        by_first_row = rebatched(sort_records(self.workspace, words), self._batch_rows)
        blocks, start, end = iter(self.extract.carried), 0, 0
        for sorted_words in by_first_row:
            batch = sorted_words.view(record_type(sum(self.extract.widths))).ravel()
            while len(batch):
                while end <= batch["first_row"][0]:
                    block = next(blocks)
                    start, end = end, end + len(block)
                here, batch = np.split(batch, [np.searchsorted(batch["first_row"], end)])
                yield here, [take(block.columns[p], here["first_row"] - start) for p in places]


def _as_sort(column: Column, values: Array) -> Array:
    kind = {Sort.INTEGER: np.int64, Sort.SMALL_INTEGER: np.int32}.get(column.sort)
    return values if kind is None else values.astype(kind, copy=False)
