"""Where pages are kept, and the buffer pool that every read goes through."""

import threading
import weakref
from collections import OrderedDict
from typing import IO, Protocol

from shoal.engine.workspace import Workspace
from shoal.storage.page_format import Kind, seal, unseal


class PageStore(Protocol):
    """Sealed pages by kind and id. Threads may share one."""

    def load(self, kind: Kind, page: int) -> bytes: ...

    def save(self, kind: Kind, page: int, data: bytes) -> None: ...


class ScratchStore:
    """Pages for one run: in memory while the budget has room, then in a scratch file."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._resident: dict[tuple[Kind, int], bytes] = {}
        self._extents: dict[tuple[Kind, int], tuple[int, int]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def load(self, kind: Kind, page: int) -> bytes:
        if (kind, page) in self._resident:
            return self._resident[kind, page]
        assert self._file is not None
        start, size = self._extents[kind, page]
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def save(self, kind: Kind, page: int, data: bytes) -> None:
        with self._lock:
            if self._file is None and self._workspace.reserve(len(data)):
                weakref.finalize(self, self._workspace.release, len(data))
                self._resident[kind, page] = data
            else:
                self._file = self._file or self._workspace.scratch_file(self)
                self._extents[kind, page] = self._file.seek(0, 2), len(data)
                self._file.write(data)


class BufferPool:
    """Checks each page as it comes from a store, and keeps the most recently used."""

    def __init__(self, store: PageStore, capacity: int) -> None:
        self.requests = 0
        self.reads = 0  # the requests that went to the store
        self._store, self._room = store, capacity
        self._bodies: OrderedDict[tuple[Kind, int], memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, kind: Kind, page: int) -> memoryview:
        """A page's body."""
        key = kind, page
        with self._lock:
            self.requests += 1
            if key in self._bodies:
                self._bodies.move_to_end(key)
                return self._bodies[key]
            self.reads += 1
        body = unseal(page, kind, self._store.load(kind, page))
        with self._lock:
            self._forget(key)
            self._bodies[key] = body
            self._room -= len(body)
            while self._room < 0:
                self._forget(next(iter(self._bodies)))
        return body

    def write(self, kind: Kind, page: int, body: bytes) -> None:
        """Seal a body and put it in the store."""
        self._store.save(kind, page, seal(page, kind, body))
        with self._lock:
            self._forget((kind, page))

    def _forget(self, key: tuple[Kind, int]) -> None:
        self._room += len(self._bodies.pop(key, b""))
