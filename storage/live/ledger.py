"""A watched clustering's own copy of its rows, with their labels, in the table `pages_<token>`.

It is an index made for change: small pages, under *districts* of a few dozen, under one root. All
bodies are little-endian.

    ROWS     as in `page_format.py`. The "point" of a row is its cargo: its features with gaps
             filled, any weight, any group's digest (two int64), and its code (int64)
    NODE 0   for each district: its number, its count of pieces, 1 if its sketch is current, and the
             low and high corners of its box
    NODE n   district n. For each page, and each part in it, a *piece*: the page, the corners of its
             box, and the part's record there (see `engine/summary.py`). Noise is the part -1
    LOCATOR  district n's portals (see `engine/portals.py`) as rows, whose ids are their pieces

Boxes are around *spots*: points on a few of their axes, led by 52 bits of any group's digest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.density import Density
from shoal.engine.distinct import numbers_of
from shoal.engine.features import Space
from shoal.engine.labels import code_of, is_core, part_of
from shoal.engine.metrics import GROUP_GAP
from shoal.engine.portals import portals
from shoal.engine.summary import record_type, records_of
from shoal.engine.workspace import Workspace
from shoal.storage.page_format import PAGE_BYTES, Kind, decode_pages, encode_rows
from shoal.storage.page_store import BufferPool, PageStore

DISTRICT_PAGES = 24  # when it is made. Like a page, it splits at twice that

_ROOT = 0
_PAGES_PER_READ_BYTES = 4 << 20


@dataclass
class State:
    """All that is not in the pages. It is stored as JSON."""

    axes: list[int]  # of the spots
    has_integer_key: bool  # which is then a row's id
    next_id: int
    next_part: int
    kinds: list[str | None]  # see `Extract.kinds`
    next_page: int = 1
    next_district: int = 1
    pages: int = 0
    shelf_pages: int = 0  # see `shelf_pages.py`
    built_shelf_pages: int = 0


class Entries(NamedTuple):
    ids: Ints
    cargo: Floats

    @property
    def codes(self) -> Ints:
        return self.cargo[:, -1].view(np.int64)

    def chosen(self, rows: Ints | slice) -> Entries:
        cargo = self.cargo[rows] if isinstance(rows, slice) else self.cargo.take(rows, axis=0)
        return Entries(self.ids[rows], cargo)


@dataclass(frozen=True)
class Cargo:
    """How rows are laid out."""

    space: Space
    weighted: bool

    @property
    def width(self) -> int:
        return self.space.features + self.weighted + 2 * self.space.grouped + 1

    @property
    def page_rows(self) -> int:
        """Of a new page."""
        return max(16, (PAGE_BYTES // 2 - 32) // (8 + 8 * self.width))

    def pack(self, block: Block, codes: Ints) -> Floats:
        groups = None if block.groups is None else block.groups.view(np.float64)
        columns = self.space.filled(block.values), block.weights, groups, codes.view(np.float64)
        return np.column_stack([column for column in columns if column is not None])

    def block(self, cargo: Floats) -> Block:
        features = self.space.features
        return Block(
            np.ascontiguousarray(cargo[:, :features]),
            cargo[:, features].copy() if self.weighted else None,
            cargo[:, -3:-1].view(np.int64).copy() if self.space.grouped else None,
            is_whole=True,
        )

    def points(self, block: Block, groups: Ints | None = None) -> Floats:
        """Groups are told apart by these numbers, or else nearly so by their digests."""
        if groups is None and block.groups is not None:
            groups = block.groups[:, 0] >> 12
        return self.space.prepare(replace(block, weights=None), 0, groups).points


class Ledger:
    def __init__(
        self, token: str, cargo: Cargo, state: State, store: PageStore, pool_bytes: int
    ) -> None:
        self.cargo, self.state, self.axes = cargo, state, np.array(state.axes, np.int64)
        self.pool = BufferPool(store, pool_bytes, seed=int(token, 16))
        box = [(name, "<f8", (len(state.axes),)) for name in ("lows", "highs")]
        record = record_type(cargo.space.features).newbyteorder("<")
        self.piece_type = np.dtype([("page", "<i8"), *box, ("record", record)])
        self.root_type = np.dtype(
            [(name, "<i8") for name in ("district", "pieces", "is_sketched")] + box
        )
        page_bytes = 16 * (1 + cargo.width) * cargo.page_rows
        self.pages_per_read = max(1, _PAGES_PER_READ_BYTES // page_bytes)

    @cached_property
    def root(self) -> Array:
        return np.frombuffer(self.pool.read(Kind.NODE, _ROOT), self.root_type)

    def save_root(self, root: Array) -> None:
        self.root = root
        self.pool.write(Kind.NODE, _ROOT, root.tobytes())

    def spots(self, cargo: Floats) -> Floats:
        return self.cargo.points(self.cargo.block(cargo)).take(self.axes, axis=1)

    def pieces(self, districts: Ints) -> Array:
        """Those of some districts, one after another."""
        bodies = self.pool.read_many(Kind.NODE, districts.tolist())
        return np.frombuffer(b"".join(bodies), self.piece_type)

    def read(self, pages: Sequence[int], kind: Kind = Kind.ROWS) -> Iterator[tuple[Entries, Ints]]:
        """A few pages at a time, with the page of each row."""
        for at in range(0, len(pages), self.pages_per_read):
            some = pages[at : at + self.pages_per_read]
            ids, cargo, sizes = decode_pages(self.pool.read_many(kind, some))
            yield Entries(ids, cargo), np.repeat(some, sizes)

    def write(self, entries: Entries, starts: Ints, pages: Ints, kind: Kind = Kind.ROWS) -> None:
        edges = starts.tolist()
        for page, start, end in zip(pages.tolist(), edges, edges[1:], strict=False):
            rows = Rows(entries.cargo[start:end], entries.ids[start:end], None)
            self.pool.write(kind, page, encode_rows(rows))

    def new_pages(self, count: int) -> Ints:
        self.state.next_page += count
        self.state.pages += count
        return np.arange(self.state.next_page - count, self.state.next_page)

    def tally(self, entries: Entries, starts: Ints) -> Array:
        """The pieces of runs of rows. Their pages are the runs' numbers."""
        runs, codes = np.arange(len(starts) - 1).repeat(np.diff(starts)), entries.codes
        numbers, firsts = numbers_of(np.column_stack([runs, part_of(codes)]))
        block, pieces = self.cargo.block(entries.cargo), np.empty(len(firsts), self.piece_type)
        own = code_of(numbers) | (codes - code_of(part_of(codes)))
        pieces["record"] = records_of(self.cargo.space, block, own, entries.ids, len(firsts))
        pieces["record"]["part"], pieces["page"] = part_of(codes[firsts]), runs[firsts]
        spots = self.cargo.points(block).T[self.axes]
        for name, end in (("lows", np.minimum), ("highs", np.maximum)):
            pieces[name] = end.reduceat(spots, starts[:-1], axis=1).T[runs[firsts]]
        return pieces

    def write_districts(self, pieces: Array, starts: Ints, districts: Ints) -> Array:
        """Returns their entries for the root."""
        edges, entries = starts.tolist(), np.zeros(len(districts), self.root_type)
        words = pieces.view(np.int64).reshape(-1, self.piece_type.itemsize // 8)
        for district, start, end in zip(districts.tolist(), edges, edges[1:], strict=False):
            self.pool.write(Kind.NODE, district, words[start:end].tobytes())
        entries["district"], entries["pieces"] = districts, np.diff(starts)
        entries["lows"] = np.minimum.reduceat(pieces["lows"], starts[:-1])
        entries["highs"] = np.maximum.reduceat(pieces["highs"], starts[:-1])
        return entries

    def sketch(self, workspace: Workspace, density: Density, district: Entries) -> Entries:
        """A district's portals, from all its rows. Rows of two groups are in two parts."""
        core = district.chosen(np.flatnonzero(is_core(district.codes)))
        block, grouped = self.cargo.block(core.cargo), self.cargo.space.grouped
        groups = None if block.groups is None else numbers_of(block.groups)[0]
        rows = Rows(self.cargo.points(block, groups), core.ids, None)
        chosen, pieces = portals(workspace, density, rows, self.axes[int(grouped) :])
        return Entries(pieces, core.cargo[chosen])

    def write_sketch(self, district: int, sketch: Entries) -> None:
        self.write(sketch, np.array([0, len(sketch.ids)]), np.array([district]), Kind.LOCATOR)


def group_spots(cargo: Floats) -> Floats:
    """Where rows lie on the axis of groups."""
    return np.asarray((cargo[:, -3].view(np.int64) >> 12) * GROUP_GAP)


def run_starts(keys: Ints) -> Ints:
    """Where each run of equal keys starts, and the end."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))[: len(keys) + 1]
