"""Changing a stored index in place: taking rows out, and putting rows in."""

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.spill import grouped
from shoal.storage.index.locator import ABSENT, SKIPPED
from shoal.storage.index.stored import Loaded, StoredIndex, as_matrix, id_column
from shoal.storage.page_format import DamagedPage, Kind

_SPARSE_SHARE = 4  # a page is merged or dissolved below this part of its capacity
_PAGES_PER_STEP = 64
_MOVES_PER_STEP = 1 << 16


class RepeatedKey(Exception):
    """A row came whose key is in the index already."""


class Editor:
    """Implements `directory.PageEditor`."""

    def __init__(self, index: StoredIndex) -> None:
        self._index = index
        self._moved: dict[int, int] = {}  # id to page, not yet in the locator

    def remove(self, ids: Ints) -> None:
        """Those of some distinct rows that are in the index."""
        index, sparse = self._index, {}
        pages = index.locator.exchange(ids, np.full(len(ids), ABSENT))
        index.state.skipped -= int((pages == SKIPPED).sum())
        distinct, places = np.unique(pages[pages >= 0], return_inverse=True)
        ids = ids[pages >= 0]
        for place, which in grouped(places):
            if place % _PAGES_PER_STEP == 0:
                self.prefetch(distinct[place : place + _PAGES_PER_STEP])
            page = int(distinct[place])
            rows = self._withdraw(page)
            stays = ~np.isin(index.ids(rows), ids[which])
            if len(rows) - stays.sum() != len(which):
                raise DamagedPage(Kind.ROWS, page, "lacks a row that the locator puts there")
            index.write_pages(rows[stays], np.array([0, stays.sum()]), [page])
            if stays.sum() < max(1, index.state.capacity // _SPARSE_SHARE):
                sparse[page] = rows[0, : index.space.axes].copy()
        if sparse:
            index.directory.shrink(self, sparse)
        self._settle()

    def insert(self, block: Block, ids: Ints) -> None:
        index = self._index
        matrix, skipped = as_matrix(index.space, block, ids)
        distinct = np.unique(ids)
        before = index.locator.exchange(distinct, np.full(len(distinct), SKIPPED))
        if len(before) < len(ids) or (before != ABSENT).any():
            raise RepeatedKey
        index.state.skipped += len(skipped)
        if len(matrix):
            index.directory.insert(self, matrix[:, :-1].copy())
        self._settle()

    def prefetch(self, pages: Ints) -> None:
        self._index.pool.prefetch(Kind.ROWS, pages[pages >= 0].tolist(), self._index.page_bytes)

    def get(self, page: int) -> Floats:
        return self._matrix(self._index.load([page]))

    def append(self, page: int, rows: Floats) -> None:
        whole = np.concatenate([self._withdraw(page), rows])
        self._index.write_pages(whole, np.array([0, len(whole)]), [page])
        self._note(rows, np.full(len(rows), page))

    def add(self, rows: Floats, starts: Ints) -> Ints:
        pages = self._index.add_pages(rows, starts)
        self._note(rows, pages.repeat(np.diff(starts)))
        return pages

    def take(self, page: int) -> Floats:
        rows = self._withdraw(page)
        self._index.pool.write(Kind.ROWS, page, None)
        return rows

    def _withdraw(self, page: int) -> Floats:
        loaded = self._index.load([page])
        self._index.forget(loaded)
        return self._matrix(loaded)

    def _matrix(self, page: Loaded) -> Floats:
        space = self._index.space
        return as_matrix(space, Block(page.values), page.ids)[0][:, : id_column(space) + 1]

    def _note(self, rows: Floats, pages: Ints) -> None:
        self._moved.update(zip(self._index.ids(rows).tolist(), pages.tolist(), strict=True))
        if len(self._moved) > _MOVES_PER_STEP:
            self._settle()

    def _settle(self) -> None:
        ids, pages = (np.fromiter(each, np.int64) for each in (self._moved, self._moved.values()))
        self._index.locator.exchange(ids, pages)
        self._moved = {}
