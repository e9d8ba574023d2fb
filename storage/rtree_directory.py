"""The R*-tree of libspatialindex as a directory of pages, with its nodes behind the buffer pool.

An exception in a storage callback would abort the process, or lose a node in silence. So nodes
are written to a dict and saved afterwards, a failed read is handed back as an error code, and
callers use worker threads, where Ctrl-C is not raised. The library is not thread-safe, so one
thread uses a tree at a time.
"""

import threading
from typing import Any

import numpy as np
from rtree import index

from shoal.engine.access import Box
from shoal.engine.arrays import Floats, Ints
from shoal.storage.page_format import Kind
from shoal.storage.page_store import BufferPool

MOST_AXES = 8

_HEADER = 1  # the library's first two pages are an empty root and then its header


class _Nodes(index.CustomStorage):
    def __init__(self, pool: BufferPool, *, exists: bool) -> None:
        self.written: dict[int, bytes] = {}
        self.failure: BaseException | None = None
        self._pool, self._exists, self._count = pool, exists, 0

    @property
    def hasData(self) -> bool:
        return self._exists

    def loadByteArray(self, page: int, returnError: Any) -> bytes:
        try:
            return self.written.get(page) or bytes(self._pool.read(Kind.NODE, page))
        except BaseException as failure:
            self.failure = failure
            returnError.contents.value = self.IllegalStateError
            return b""

    def storeByteArray(self, page: int, data: bytes, returnError: Any) -> int:
        if page == self.NewPage:
            page, self._count = self._count, self._count + 1
        self.written[page] = data
        return page

    def deleteByteArray(self, page: int, returnError: Any) -> None:
        self.written.pop(page, None)

    def _nothing(self, returnError: Any) -> None:
        pass

    create = destroy = flush = _nothing


class RTreeDirectory:
    """Finds the pages whose boxes meet a box."""

    def __init__(self, pool: BufferPool, lows: Floats, highs: Floats) -> None:
        """Bulk-load a box for each page."""
        self._pool, self._axes = pool, max(2, lows.shape[1])
        self._lock = threading.Lock()
        nodes = _Nodes(pool, exists=False)
        boxes = map(self._corners, map(Box, lows, highs))
        entries = ((page, corners, None) for page, corners in enumerate(boxes))
        index.Index(nodes, entries, properties=self._properties()).close()
        for page, body in nodes.written.items():
            pool.write(Kind.NODE, page, body)

    def near(self, box: Box) -> Ints:
        """The pages, ascending."""
        nodes = _Nodes(self._pool, exists=True)
        with self._lock:
            try:
                tree = index.Index(nodes, properties=self._properties(index_id=_HEADER))
                try:
                    return np.sort(np.fromiter(tree.intersection(self._corners(box)), np.int64))
                finally:
                    tree.close()
            except Exception as failure:
                raise nodes.failure or failure from None

    def _corners(self, box: Box) -> list[float]:
        padding = [0.0] * (self._axes - len(box.low))  # the library needs two axes or more
        return [*box.low.tolist(), *padding, *box.high.tolist(), *padding]

    def _properties(self, **more: Any) -> index.Property:
        return index.Property(dimension=self._axes, overwrite=False, **more)
