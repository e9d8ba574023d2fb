"""Where pages are kept, and the buffer pool that every read goes through."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import IO, Protocol

from shoal.engine.workspace import Workspace
from shoal.storage.page_format import PAGE_BYTES, Kind, seal, unseal

_OVERHEAD = 500  # bytes of Python objects for each page in a pool


class PageStore(Protocol):
    """Sealed pages by kind and id."""

    is_remote: bool  # whether it pays to load on another thread

    def load(self, kind: Kind, pages: Sequence[int]) -> list[bytes | None]:
        """None for a page that is missing."""

    def save(self, kind: Kind, page: int, data: bytes | None) -> None:
        """None deletes the page."""


class ScratchStore:
    """Pages for one run: in memory while the budget has room, then in a scratch file."""

    is_remote = False

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._resident: dict[tuple[Kind, int], bytes] = {}
        self._extents: dict[tuple[Kind, int], tuple[int, int]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def load(self, kind: Kind, pages: Sequence[int]) -> list[bytes | None]:
        return [self._resident.get((kind, page)) or self._spilled(kind, page) for page in pages]

    def _spilled(self, kind: Kind, page: int) -> bytes | None:
        if self._file is None or (kind, page) not in self._extents:
            return None
        start, size = self._extents[kind, page]
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def save(self, kind: Kind, page: int, data: bytes | None) -> None:
        with self._lock:
            self._resident.pop((kind, page), None)
            self._extents.pop((kind, page), None)
            if data is None:
                return
            if self._file is None and self._workspace.reserve(len(data)):
                weakref.finalize(self, self._workspace.release, len(data))
                self._resident[kind, page] = data
            else:
                self._file = self._file or self._workspace.scratch_file(self)
                self._extents[kind, page] = self._file.seek(0, 2), len(data)
                self._file.write(data)


class BufferPool:
    """Checks each page as it comes from a store, and keeps the most recently used."""

    def __init__(self, store: PageStore, capacity: int, seed: int = 0) -> None:
        self.reads = 0  # pages that came from the store
        self.capacity = capacity  # in bytes
        self._store, self._seed, self._used = store, seed, 0
        self._bodies: OrderedDict[tuple[Kind, int], memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, kind: Kind, page: int) -> memoryview:
        """A page's body."""
        return self.read_many(kind, [page])[0]

    def read_many(self, kind: Kind, pages: Sequence[int]) -> list[memoryview]:
        """Several bodies, with one request to the store."""
        bodies = {}
        with self._lock:
            for page in pages:
                if (kind, page) in self._bodies:
                    self._bodies.move_to_end((kind, page))
                    bodies[page] = self._bodies[kind, page]
        absent = [page for page in pages if page not in bodies]
        for page, data in zip(
            absent, self._store.load(kind, absent) if absent else [], strict=True
        ):
            bodies[page] = body = unseal(page, kind, data, self._seed)
            with self._lock:
                self.reads += 1
                self._forget((kind, page))
                self._bodies[kind, page] = body
                self._used += len(body) + _OVERHEAD
                while self._used > self.capacity:
                    self._forget(next(iter(self._bodies)))
        return [bodies[page] for page in pages]

    def prefetch(self, kind: Kind, pages: Sequence[int], size: int = 8 * PAGE_BYTES) -> None:
        """Fetch pages of about `size` bytes together, as far as they will stay until needed."""
        self.read_many(kind, pages[: self.capacity // (2 * size)])

    def write(self, kind: Kind, page: int, body: bytes | None) -> None:
        """Seal a body and put it in the store; or with None, delete the page."""
        self._store.save(kind, page, None if body is None else seal(page, kind, body, self._seed))
        with self._lock:
            self._forget((kind, page))

    def _forget(self, key: tuple[Kind, int]) -> None:
        if key in self._bodies:
            self._used -= len(self._bodies.pop(key)) + _OVERHEAD
