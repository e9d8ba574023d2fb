"""A shelf in a model's table, as pages of kind LOCATOR. Page n has the bytes from n * PAGE on.

A refresh in place begins a new page, so pages may be short.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shoal.engine.arrays import Array, Ints, spans
from shoal.engine.shelf import Shelf, copy_runs
from shoal.engine.workspace import Workspace
from shoal.storage.page_format import Kind
from shoal.storage.page_store import BufferPool

PAGE = 8000

_PAGES_PER_BLOCK = 128


def bodies_of(shelf: Shelf | None) -> Iterator[bytes]:
    for block in shelf.blocks(PAGE * _PAGES_PER_BLOCK) if shelf else ():
        yield from (block[at : at + PAGE] for at in range(0, len(block), PAGE))


def whole_shelf(workspace: Workspace, bodies: Iterable[memoryview], count: int) -> Shelf:
    shelf = Shelf(workspace)
    for body in bodies:
        shelf.extend(bytes(-shelf.size % PAGE) + body)
    shelf.count = count
    return shelf


def lazy_shelf(workspace: Workspace, pool: BufferPool, pages: int) -> Shelf:
    """One that goes on from so many stored pages, and reads those as needed, on this thread."""

    def fill(starts: Ints, sizes: Ints, data: Array, places: Ints) -> None:
        for some in np.array_split(starts.argsort(), 1 + len(starts) // _PAGES_PER_BLOCK):
            firsts = starts[some] // PAGE
            wanted = np.unique(spans(firsts, (starts[some] + sizes[some] - 1) // PAGE + 1))
            bodies = pool.read_many(Kind.LOCATOR, wanted.tolist())
            read = bytearray().join(bytes(body).ljust(PAGE) for body in bodies)
            within = np.searchsorted(wanted, firsts) * PAGE + starts[some] % PAGE
            copy_runs(np.frombuffer(read, np.uint8), within, sizes[some], data, places[some])

    return Shelf(workspace, pages * PAGE, fill)


def append(pool: BufferPool, shelf: Shelf) -> int:
    """Store what was put on a `lazy_shelf`. Returns the count of pages."""
    for page, body in enumerate(bodies_of(shelf), shelf.start // PAGE):
        pool.write(Kind.LOCATOR, page, body)
    return pages_of(shelf)


def pages_of(shelf: Shelf | None) -> int:
    return -(-shelf.size // PAGE) if shelf else 0
