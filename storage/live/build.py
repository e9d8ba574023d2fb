"""Building a ledger from a run's rows and labels, inside the budget."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.density import Density
from shoal.engine.features import Space
from shoal.engine.kd_split import equal_parts
from shoal.engine.labels import Labels
from shoal.engine.shuffle import Scan, scatter
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace
from shoal.storage.database import Database
from shoal.storage.extract import Extract
from shoal.storage.index.page_table import COLUMNS, NewPageTable
from shoal.storage.index.rtree import patches
from shoal.storage.layout import Tables
from shoal.storage.live.ledger import DISTRICT_PAGES, Cargo, Entries, Ledger, State
from shoal.storage.live.parts import create_parts, places_of
from shoal.storage.paging import paged_axes
from shoal.storage.shelf_pages import pages_of
from shoal.storage.tables import Sort


class LedgerBuilder:
    """Arranges the pages when it is made, outside any transaction. There must be a usable row."""

    def __init__(
        self, workspace: Workspace, token: str, extract: Extract, space: Space, labels: Labels,
        density: Density | None,
    ) -> None:  # fmt: skip
        self._workspace, self._density = workspace, density
        key = extract.columns[: len(extract.selection.key)]
        has_integer_key = [column.sort for column in key] == [Sort.INTEGER]
        cargo = Cargo(space, extract.selection.is_weighted)
        self._lead = 0 if space.is_bare else space.axes
        workspace.progress.stage("Building pages", extract.rows)
        rows = Spool.of(workspace, self._matrices(extract, cargo, labels, has_integer_key))
        axes = paged_axes(rows, space)
        axes = np.union1d([0], axes[1:]) if space.grouped else axes
        self.state = State(
            axes.tolist(), has_integer_key, extract.rows, labels.parts, extract.kinds
        )
        self.state.shelf_pages = self.state.built_shelf_pages = pages_of(space.shelf)
        self._pages, self._places = NewPageTable(workspace), Spool[Ints](workspace)
        self._ledger = Ledger(token, cargo, self.state, self._pages, 0)
        self.columns = {"page": Vector(workspace, extract.rows)}
        shares = patches(workspace, rows, axes)
        del rows
        scatter(workspace, self._written(shares), self.columns["page"])
        if not has_integer_key:
            self.columns["id"] = ids = Vector(workspace, extract.rows)
            for start, window in ids.windows():
                ids.write(start, start + np.arange(len(window)))

    def publish(self, store: Database, tables: Tables, records: Spool[Array], ids: Vector) -> None:
        """Once the table of labels is there."""
        workspace = self._workspace
        workspace.progress.stage("Writing pages")
        store.load(workspace, tables.pages, COLUMNS, self._pages.batches(), key=1, ascends=True)
        create_parts(workspace, store, tables, records, ids, self._places)
        if not self.state.has_integer_key:
            store.add_index(tables.labels, "id", unique=True)

    def _matrices(
        self, extract: Extract, cargo: Cargo, labels: Labels, has_integer_key: bool
    ) -> Iterator[Floats]:
        """Of the usable rows: the point unless the cargo begins with it, cargo, id and number."""
        start = 0
        for block, words in zip(extract, extract.key_words(), strict=True):
            codes, numbers = labels.codes.read(start, len(block)), start + np.arange(len(block))
            usable = slice(None) if codes.all() else np.flatnonzero(codes)
            packed, ids = cargo.pack(block, codes)[usable], words if has_integer_key else numbers
            points = [cargo.points(cargo.block(packed))] if self._lead else []
            yield np.column_stack([*points, packed, ids[usable].view(np.float64), numbers[usable]])
            start += len(block)

    def _written(self, shares: Iterator[Scan]) -> Iterator[Ints]:
        """Write the pages, and give each row's number and page."""
        ledger, root = self._ledger, []
        for numbers, entries, starts, pieces, firsts, sketches in self._workspace.map(
            self._arranged, shares
        ):
            pages = ledger.new_pages(len(starts) - 1)
            districts = self.state.next_district + np.arange(len(firsts) - 1)
            self.state.next_district += len(districts)
            ledger.write(entries, starts, pages)
            edges = np.searchsorted(pieces["page"], firsts)
            pieces["page"] = pages[pieces["page"]]
            root.append(ledger.write_districts(pieces, edges, districts))
            root[-1]["is_sketched"] = bool(sketches)
            for district, sketch in zip(districts.tolist(), sketches, strict=False):
                ledger.write_sketch(district, sketch)
            self._places.extend([places_of(pieces, districts.repeat(np.diff(edges)))])
            self._workspace.progress.advance(len(numbers))
            yield np.column_stack([numbers, pages.repeat(np.diff(starts))])
        ledger.save_root(np.concatenate(root))

    def _arranged(self, patch: Scan) -> tuple[Ints, Entries, Ints, Array, Ints, list[Entries]]:
        """Its rows' numbers and entries, where pages start, their pieces, each district's first
        page, and the districts' sketches."""
        ledger, matrix = self._ledger, np.concatenate(list(patch))
        spots, size = matrix.take(ledger.axes, axis=1), ledger.cargo.page_rows
        order, edges = equal_parts(spots, -(-len(matrix) // (size * DISTRICT_PAGES)))
        runs = []
        for start, end in pairwise(edges.tolist()):
            within, starts = equal_parts(spots.take(order[start:end], 0), -(-(end - start) // size))
            order[start:end] = order[start:end][within]
            runs.append(start + starts[:-1])
        matrix, starts = matrix.take(order, axis=0), np.concatenate([*runs, [len(matrix)]])
        entries = Entries(matrix[:, -2].view(np.int64).copy(), matrix[:, self._lead : -2].copy())
        sketches = [
            ledger.sketch(self._workspace, self._density, entries.chosen(slice(*span)))
            for span in pairwise(edges.tolist())
            if self._density is not None
        ]
        firsts, pieces = np.searchsorted(starts, edges), ledger.tally(entries, starts)
        return matrix[:, -1].astype(np.int64), entries, starts, pieces, firsts, sketches
