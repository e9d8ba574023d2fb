"""Which page each row is in, so that a changed key leads to its old row: a hash file.

A row's hash is its id times an odd constant, modulo 2**64, which loses nothing. There are 2**bits
pages, and a hash's top bits, read as a signed number, choose one. A page of n rows:

    n hashes (int64), ascending; then their n pages (int32), -1 for a row that was skipped
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.shuffle import Scan, sort_pairs
from shoal.engine.spill import grouped
from shoal.engine.workspace import Workspace
from shoal.storage.page_format import Kind
from shoal.storage.page_store import BufferPool

SKIPPED = -1
ABSENT = -2

_FACTOR = 0x2545F4914F6CDD1D
_INVERSE = np.uint64(pow(_FACTOR, -1, 2**64)).view(np.int64)
_MOST_PER_PAGE = 600
_PAGES_PER_READ = 128


class RepeatedId(Exception):
    """Its argument is the id."""


def hashed(ids: Ints) -> Ints:
    return ids * _FACTOR


def bits_for(rows: int) -> int:
    return max(1, (rows // _MOST_PER_PAGE).bit_length())


class Locator:
    def __init__(self, pool: BufferPool, bits: int) -> None:
        self._pool, self._bits = pool, bits

    def __len__(self) -> int:
        return 1 << self._bits

    def bulk_load(self, workspace: Workspace, pairs: Scan) -> None:
        """From blocks of (hash, page)."""
        held, done = np.empty((0, 2), np.int64), 0
        for block in sort_pairs(workspace, pairs):
            hashes, pages = np.concatenate([held, block]).T.copy()
            if len(repeats := np.flatnonzero(hashes[1:] == hashes[:-1])):
                raise RepeatedId(int((hashes[repeats] * _INVERSE)[0]))
            homes = self._homes(hashes)
            starts = np.searchsorted(homes, np.arange(done, homes[-1] + 1)).tolist()
            for start, end in pairwise(starts):  # the last may go on in the next block
                self._write(done, hashes[start:end], pages[start:end])
                done += 1
            held = np.column_stack([hashes[starts[-1] :], pages[starts[-1] :]])
        for home in range(done, len(self)):
            self._write(home, held[:, 0], held[:, 1])
            held = held[:0]

    def exchange(self, ids: Ints, pages: Ints | None) -> Ints:
        """Where distinct rows were. With `pages`, note where they are now, or ABSENT."""
        hashes, before = hashed(ids), np.full(len(ids), ABSENT)
        homes = list(grouped(self._homes(hashes)))
        for at in range(0, len(homes), _PAGES_PER_READ):
            batch = homes[at : at + _PAGES_PER_READ]
            bodies = self._pool.read_many(Kind.LOCATOR, [home for home, _ in batch])
            for (home, which), (known, places) in zip(batch, map(_decoded, bodies), strict=True):
                _, old, new = np.intersect1d(known, hashes[which], True, return_indices=True)
                before[which[new]] = places[old]
                if pages is None:
                    continue
                which = which[pages[which] != ABSENT]
                known = np.append(np.delete(known, old), hashes[which])
                places = np.append(np.delete(places, old), pages[which])
                if len(old) or len(which):
                    self._write(home, np.sort(known), places[known.argsort()])
        return before

    def read(self, homes: range) -> tuple[Ints, Ints]:
        """The ids in some of the locator's pages, and where those rows are."""
        hashes, pages = zip(*map(_decoded, self._pool.read_many(Kind.LOCATOR, homes)), strict=True)
        return np.concatenate(hashes) * _INVERSE, np.concatenate(pages).astype(np.int64)

    def skipped(self) -> Iterator[Ints]:
        """The ids of the rows that are in no page."""
        for start in range(0, len(self), _PAGES_PER_READ):
            ids, pages = self.read(range(start, min(start + _PAGES_PER_READ, len(self))))
            yield ids[pages == SKIPPED]

    def _homes(self, hashes: Ints) -> Ints:
        return (hashes >> (64 - self._bits)) + len(self) // 2

    def _write(self, home: int, hashes: Ints, pages: Ints) -> None:
        body = hashes.astype("<i8").tobytes() + pages.astype("<i4").tobytes()
        self._pool.write(Kind.LOCATOR, home, body)


def _decoded(body: memoryview) -> tuple[Ints, Ints]:
    count = len(body) // 12
    return np.frombuffer(body, "<i8", count), np.frombuffer(body, "<i4", count, 8 * count)
