"""An index in a database: its two tables, its state in the catalog, and reading its pages.

    pages_<token>  the pages of rows, of the directory and of the locator (see `page_table`)
    keys_<token>   c0.., id. Only when the key is not one integer; otherwise the key is the id.

Pages hold rows in their own units. Directories work on points, which differ on a sphere.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.features import Space
from shoal.engine.metrics import at_any_scale
from shoal.storage.catalog import Catalog
from shoal.storage.database import listed
from shoal.storage.index.directory import Directory, Shape
from shoal.storage.index.locator import Locator
from shoal.storage.names import Name
from shoal.storage.page_format import DamagedPage, Kind, decode_pages, encode_rows
from shoal.storage.page_store import BufferPool, PageStore
lazy from shoal.storage.index.gridfile import GridFile
lazy from shoal.storage.index.metric import MetricTree
lazy from shoal.storage.index.rtree import RTree

_READ_BYTES = 2 << 20
_READERS = 2


@dataclass
class State:
    """All that is not in the pages. It is stored as JSON."""

    kind: str
    metric: str
    p: float | str | None
    widths: list[int]  # of each feature column
    axes: list[int]
    capacity: int
    has_integer_key: bool
    locator_bits: int
    spacing: float  # roughly how far apart rows are
    built_rows: int
    rows: int = 0  # in pages
    skipped: int = 0
    pages: int = 0
    next_page: int = 0
    next_id: int = 0
    digest: int = 0  # the sum of the pages' own, which shows up an old copy of one
    changes: int = 0  # rows changed since it was built
    directory: dict[str, Any] = field(default_factory=dict)
    following: Sequence[Any] | None = None  # see `captures.Following`
    source_digest: str | None = None  # where there is no log
    kinds: list[str | None] = field(default_factory=list)  # see `Extract.kinds`


class Tables(NamedTuple):
    pages: Name
    keys: Name

    @classmethod
    def of(cls, catalog: Catalog, token: str) -> Tables:
        return cls(catalog.own_name(f"pages_{token}"), catalog.own_name(f"keys_{token}"))


class Loaded(NamedTuple):
    """The rows of some pages, one after another."""

    ids: Ints
    values: Floats
    starts: Ints
    digest: int


def directory_class(kind: str) -> type[Directory]:
    if kind == "rtree":
        return RTree
    return GridFile if kind == "gridfile" else MetricTree


class StoredIndex:
    """Rows go to a directory as a matrix: the point, the values if they differ, the id's bits."""

    def __init__(self, token: str, state: State, store: PageStore, pool_bytes: int) -> None:
        self.state, self.store = state, store
        self.space = space = Space(sum(state.widths), state.metric)
        self.metric = at_any_scale(space.ball("1m" if space.on_globe else 1.0, state.p).metric)
        self.pool = BufferPool(store, pool_bytes, seed=int(token, 16))
        shape = Shape(space.axes, np.array(state.axes), state.capacity, self.metric)
        self.directory = directory_class(state.kind)(self.pool, shape, state.directory)
        self.locator = Locator(self.pool, state.locator_bits)
        self.page_bytes = 8 * (space.features + 1) * state.capacity
        self.pages_per_read = max(1, _READ_BYTES // self.page_bytes)

    def points(self, values: Floats) -> Floats:
        """Of values that are all usable."""
        return self.space.prepare(Block(values), 0).points if self.space.is_projected else values

    def ids(self, matrix: Floats) -> Ints:
        return matrix[:, id_column(self.space)].view(np.int64)

    def load(self, pages: Sequence[int]) -> Loaded:
        return _decoded(self.pool.read_many(Kind.ROWS, pages))

    def load_each(self, runs: Sequence[Sequence[int]]) -> Iterator[Loaded]:
        """A server fetches the next runs while the last one is used."""
        if not self.store.is_remote or len(runs) < 2:
            yield from map(self.load, runs)
            return
        with ThreadPoolExecutor(_READERS) as readers:
            pending = deque(readers.submit(self.load, run) for run in runs[:_READERS])
            for following in range(_READERS, len(runs) + _READERS):
                loaded = pending.popleft().result()
                pending.extend(
                    readers.submit(self.load, run) for run in runs[following : following + 1]
                )
                yield loaded

    def load_all(self, runs: Sequence[Sequence[int]]) -> Iterator[Loaded]:
        """Runs that have every page once. By the end, they are known to be the right ones."""
        digest = 0
        for loaded in self.load_each(runs):
            digest += loaded.digest
            yield loaded
        if digest % 2**64 != self.state.digest:
            raise DamagedPage(Kind.ROWS, None, "is an old copy, or is not in the directory")

    def values_of(self, ids: Ints) -> Floats:
        """Of distinct rows that are in pages."""
        values = np.empty((len(ids), self.space.features))
        pages = np.unique(self.locator.exchange(ids, None)).tolist()
        for at in range(0, len(pages), self.pages_per_read):
            loaded = self.load(pages[at : at + self.pages_per_read])
            _, wanted, found = np.intersect1d(ids, loaded.ids, True, return_indices=True)
            values[wanted] = loaded.values[found]
        return values

    def write_pages(self, matrix: Floats, starts: Ints, pages: Sequence[int]) -> None:
        """Write runs of a matrix's rows, as pages that do not exist or have been `forgotten`."""
        end = id_column(self.space)
        ids, values = self.ids(matrix).copy(), matrix[:, end - self.space.features : end].copy()
        for page, start, stop in zip(pages, starts.tolist(), starts[1:].tolist(), strict=False):
            body = encode_rows(Rows(values[start:stop], ids[start:stop], None))
            self.pool.write(Kind.ROWS, page, body)
            self._count(1, stop - start, xxhash.xxh3_64_intdigest(body))

    def add_pages(self, matrix: Floats, starts: Ints) -> Ints:
        """Implements `directory.Sink`."""
        pages = np.arange(len(starts) - 1) + self.state.next_page
        self.state.next_page += len(pages)
        self.write_pages(matrix, starts, pages.tolist())
        return pages

    def forget(self, page: Loaded) -> None:
        """Take a page out of the totals, before it is rewritten or deleted."""
        self._count(-1, -len(page.ids), -page.digest)

    def _count(self, pages: int, rows: int, digest: int) -> None:
        self.state.pages += pages
        self.state.rows += rows
        self.state.digest = (self.state.digest + digest) % 2**64


def _decoded(bodies: list[memoryview]) -> Loaded:
    ids, values, sizes = decode_pages(bodies)
    return Loaded(ids, values, np.cumsum([0, *sizes]), sum(map(xxhash.xxh3_64_intdigest, bodies)))


def id_column(space: Space) -> int:
    return space.axes + space.features * space.is_projected


def as_matrix(space: Space, block: Block, ids: Ints, start: int = 0) -> tuple[Floats, Ints]:
    """A block's usable rows, each ending with its number; and the ids of the others."""
    rows = space.prepare(block, 0)
    usable = slice(None) if len(rows.numbers) == len(block) else rows.numbers
    values = [block.values[usable]] if space.is_projected else []
    columns = [rows.points, *values, ids[usable].view(np.float64), rows.numbers + start]
    return np.column_stack(columns), np.delete(ids, usable)


def keys_of(catalog: Catalog, token: str, state: State, ids: Ints) -> Array:
    """An array of the keys that ids stand for. A key of several columns is a tuple."""
    if state.has_integer_key:
        return ids
    distinct, places = np.unique(ids, return_inverse=True)
    table, found = Tables.of(catalog, token).keys, {}
    for some in listed(distinct):
        for *key, each in catalog.database.run(f"SELECT * FROM {table.sql} WHERE id IN ({some})"):
            found[each] = key[0] if len(key) == 1 else tuple(key)
    if len(found) < len(distinct):
        raise DamagedPage(Kind.ROWS, None, "has a row whose key is missing")
    return np.fromiter(map(found.get, distinct.tolist()), object, len(distinct))[places]
