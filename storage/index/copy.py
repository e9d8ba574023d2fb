"""An index's rows, copied to scratch space so that no transaction stays open during a run."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.blocks import Block
from shoal.engine.features import Space
from shoal.engine.kd_split import equal_parts
from shoal.engine.labels import Labels
from shoal.engine.shuffle import scatter, sort_pairs
from shoal.engine.spill import Spool, Vector, rebatched
from shoal.engine.workspace import Workspace
from shoal.storage.catalog import Catalog
from shoal.storage.extract import Extract, Labelled
from shoal.storage.index.directory import MOST_AXES, Node
from shoal.storage.index.stored import StoredIndex, Tables
from shoal.storage.page_format import DamagedPage, Kind
from shoal.storage.sources import PackedRows
from shoal.storage.tables import Column, Selection, Sort, Values

type Words = Callable[[int, int], Ints]  # one for each of so many rows from a start; never -1

_BLOCK_BYTES = 1 << 17
_DENSE = 3


class IndexCopy(Extract):
    """Each block is a run of nearby pages. Skipped rows are in no block."""

    def __init__(
        self, workspace: Workspace, selection: Selection, catalog: Catalog, token: str,
        index: StoredIndex,
    ) -> None:  # fmt: skip
        super().__init__(workspace, selection)
        self.state = state = index.state
        self.widths, self.absent, self.key_ascends = (
            state.widths,
            state.skipped,
            state.has_integer_key,
        )
        self.ids: Spool[Ints] = Spool(workspace)
        self.leaves, runs = in_spatial_order(index, _BLOCK_BYTES)
        sizes = [np.empty(0, np.int64)]
        workspace.progress.stage("Reading the index", state.rows)
        step = max(1, index.pages_per_read * len(runs) // max(1, state.pages))
        reads = [np.concatenate(runs[at : at + step]).tolist() for at in range(0, len(runs), step)]
        lengths, largest = iter(map(len, runs)), 1
        for loaded in index.load_all(reads):
            sizes.append(np.diff(loaded.starts))
            page = 0
            while page < len(sizes[-1]):
                start, end = loaded.starts[page], loaded.starts[page := page + next(lengths)]
                self._blocks.append(Block(loaded.values[start:end].copy()))
                largest = max(largest, int(end - start))
                self.ids.append(loaded.ids[start:end].copy())
            workspace.progress.advance(len(loaded.ids))
        self.sizes = np.concatenate(sizes)
        self._largest = largest
        self._skipped = Spool.of(workspace, index.locator.skipped() if state.skipped else [])
        self._keys: Extract | None = None
        if not state.has_integer_key:
            self._keys = _keys(workspace, catalog, token)
            if self._keys.rows != self.rows:
                raise DamagedPage(Kind.ROWS, None, "has a row whose key is missing")
            self.columns = [
                replace(stored, name=column.name)
                for stored, column in zip(self._keys.columns, selection.key, strict=True)
            ]

    @property
    def rows(self) -> int:
        return self.state.rows + self.state.skipped

    def key_as(self, column: Column) -> None:
        """Give an integer key the type that reading it from the source would have."""
        if self._keys is None:
            self.columns = [replace(column, sort=Sort.INTEGER, is_loose=False)]

    def source(self, space: Space) -> PackedRows:
        is_grid = self.state.kind == "gridfile" and len(self.state.axes) == space.axes
        stored = (self.state.capacity, self.leaves, self.sizes) if is_grid else None
        blocks, keyed = partial(self.prepared, space), partial(self.keyed, space)
        return PackedRows(
            self._workspace, space, self.state.rows, blocks, self._largest, stored,
            keyed_blocks=keyed,
        )  # fmt: skip

    def key_words(self) -> Iterator[Ints]:
        if self._keys is None:
            return iter(self.ids)
        by_id = Vector(self._workspace, self.state.next_id)
        pairs = (
            np.column_stack([block.values[:, 0].astype(np.int64), words])
            for block, words in zip(self._keys, self._keys.key_words(), strict=True)
        )
        scatter(self._workspace, pairs, by_id)
        return map(by_id.take, self.ids)

    @property
    def is_in_key_order(self) -> bool:
        return False

    def labelled(self, labels: Labels, *, placed: bool = False) -> Iterator[Labelled]:
        """In the order of an integer key, which makes the result's index cheap to build."""

        def measure(column: int) -> Words:
            assert labels.measures is not None
            values = labels.measures.values
            return lambda start, count: values.read(start, count)[:, column].view(np.int64)

        def places(start: int, count: int) -> Ints:
            return np.arange(start + 1.0, start + count + 1).view(np.int64)

        columns = range(len(labels.measures.places) if labels.measures else 0)
        readers = [labels.codes.read, *map(measure, columns), *[places] * placed]
        for (key, codes), *measures in zip(*map(self._by_key, readers), strict=True):
            yield key, codes, [words.view(np.float64) for _, words in measures]

    def _by_key(self, words: Words) -> Iterator[tuple[list[Values], Ints]]:
        workspace, pairs = self._workspace, self._pairs(words)
        if self._keys is None:
            size = getattr(self.columns[0], "size", 8)
            for ids, codes in self._by_id(pairs):
                yield [ids.astype(f"i{size}", copy=False)], codes
            return
        by_id = Vector(workspace, self.state.next_id)
        scatter(workspace, pairs, by_id)
        for block, carried in zip(self._keys, self._keys.carried, strict=True):
            yield carried.columns, by_id.take(block.values[:, 0].astype(np.int64))

    def _by_id(self, pairs: Iterator[Ints]) -> Iterator[tuple[Ints, Ints]]:
        """Nearly consecutive keys are put in their places, which is quicker than a sort."""
        workspace, step = self._workspace, self._workspace.block_bytes // 32
        ends = [
            int(end) for ids in chain(self.ids, self._skipped) for end in (ids.min(), ids.max())
        ]
        first, span = min(ends, default=0), max(ends, default=0) - min(ends, default=0) + 1
        if span > _DENSE * self.rows:
            for block in rebatched(sort_pairs(workspace, Spool.of(workspace, pairs)), step):
                yield block[:, 0], block[:, 1]
            return
        placed = Vector(workspace, span)
        scatter(workspace, (block - np.array([first, -1]) for block in pairs), placed)
        for start in range(0, span, step):
            codes = placed.read(start, step)
            if len(present := np.flatnonzero(codes)):
                yield present + (first + start), codes[present] - 1

    def _pairs(self, words: Words) -> Iterator[Ints]:
        start = 0
        for ids in rebatched(self.ids, self._workspace.block_bytes // 16):
            yield np.column_stack([ids, words(start, len(ids))])
            start += len(ids)
        yield from (np.column_stack([ids, np.zeros_like(ids)]) for ids in self._skipped)


def in_spatial_order(index: StoredIndex, size: int) -> tuple[Node, list[Ints]]:
    """The pages' entries, and their ids in a power of two of runs of at most about `size` bytes.

    Regions in many dimensions are too large to hold for every page, so only a few axes are kept.
    """
    leaves = index.directory.leaves(MOST_AXES)
    count = len(leaves.targets)
    if not count:
        return leaves, []
    lows, highs, _ = leaves.regions
    ends = np.where(np.isinf([lows, highs]), [highs, lows], [lows, highs])
    centres = np.nan_to_num(ends, posinf=0, neginf=0).mean(axis=0)
    wanted = -(-count // max(1, size // index.page_bytes))
    order, starts = equal_parts(centres, min(1 << (wanted - 1).bit_length(), count))
    if len(index.state.axes) > MOST_AXES:  # a metric tree's own order is better than a few axes
        order = np.arange(count)
    leaves = leaves.chosen(order)
    return leaves, np.split(leaves.targets, starts[1:-1])


def _keys(workspace: Workspace, catalog: Catalog, token: str) -> Extract:
    table = catalog.database.find(Tables.of(catalog, token).keys)
    if table is None:
        raise DamagedPage(Kind.ROWS, None, "has a row whose key is missing")
    key, ids = table.columns[:-1], table.columns[-1:]
    extract = Extract(workspace, Selection(table, key, (), key, 0, ids, None, None))
    extract.read(catalog.database, None, on_globe=False, strict=True)
    extract.settle_widths([1])
    return extract
