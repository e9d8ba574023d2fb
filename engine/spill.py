"""Containers that stay in memory while the budget has room, and otherwise use a scratch file.

Both give back their memory and disk as soon as they are dropped, and threads may share them.
"""

import pickle
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from shoal.engine.arrays import Array, Ints
from shoal.engine.workspace import Workspace

_BLOCK_OVERHEAD = 256


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...


class Sliceable(Sized, Protocol):
    def __getitem__(self, rows: slice, /) -> Any: ...


class Spool[Block: Sized]:
    """Blocks of rows that are appended, then scanned in order as often as needed."""

    def __init__(self, workspace: Workspace) -> None:
        self.rows = 0
        self._workspace = workspace
        self._resident: list[Block] = []
        self._reserved = [0]
        self._file: IO[bytes] | None = None
        self._end = 0
        self._starts = array("q")  # of the blocks in the file
        self._lock = threading.Lock()
        weakref.finalize(self, lambda held=self._reserved: workspace.release(held[0]))  # type: ignore[misc]

    @classmethod
    def of(cls, workspace: Workspace, blocks: Iterable[Block]) -> Spool[Block]:
        """The blocks that have rows."""
        spool = cls(workspace)
        spool.extend(blocks)
        return spool

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool.of, (self._workspace, list(self))

    def extend(self, blocks: Iterable[Block]) -> None:
        for block in filter(len, blocks):
            self.append(block)

    def append(self, block: Block) -> None:
        """Add a block. It must own its memory, and nobody may change it afterwards."""
        size = block.nbytes + _BLOCK_OVERHEAD
        with self._lock:
            self.rows += len(block)
            if self._file is None and self._workspace.reserve(size):
                self._reserved[0] += size
                self._resident.append(block)
                return
            self._file = self._file or self._workspace.scratch_file(self)
            self._file.seek(self._end)
            self._starts.append(self._end)
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
            self._end = self._file.tell()

    def __iter__(self) -> Iterator[Block]:
        yield from self._resident
        for number in range(len(self._starts)):
            yield self[len(self._resident) + number]

    def __getitem__(self, number: int) -> Block:
        if self._file is None or number < len(self._resident):
            return self._resident[number]
        with self._lock:
            self._file.seek(self._starts[number - len(self._resident)])
            block: Block = pickle.load(self._file)
        return block


class Vector:
    """A fixed number of elements, zero at first, read and written by range or in batches.

    With a `dtype` such as `("f8", (3,))`, the elements are the rows of a matrix.
    """

    def __init__(self, workspace: Workspace, length: int, dtype: DTypeLike = np.int64) -> None:
        self.dtype = np.dtype(dtype)
        self.window = max(1, workspace.block_bytes // max(self.dtype.itemsize, 1))
        self.resident: Array | None = None
        self._length = length
        size = length * self.dtype.itemsize
        if not size or workspace.reserve(size):
            weakref.finalize(self, workspace.release, size)
            self.resident = np.zeros(length, self.dtype)
        else:
            self._file = workspace.scratch_file(self)
            self._file.truncate(size)
            self._lock = threading.Lock()

    @classmethod
    def holding(cls, workspace: Workspace, values: Array) -> Vector:
        """Of values that are in memory anyway."""
        vector = cls(workspace, 0, (values.dtype, values.shape[1:]))
        vector.resident, vector._length = values, len(values)
        return vector

    def __len__(self) -> int:
        return self._length

    def shorten(self, length: int) -> None:
        self._length = length
        self.resident = None if self.resident is None else self.resident[:length]

    def adopt(self, values: Array) -> None:
        """Replace all the elements, with no copy if they stay in memory."""
        if self.resident is None:
            self.write(0, values)
        else:
            self.resident = values

    def read(self, start: int, count: int) -> Array:
        """Up to `count` elements from `start`. Changes to them count only once written back."""
        if self.resident is not None:
            return self.resident[start : start + count]
        values = np.empty(min(count, self._length - start), self.dtype)
        with self._lock:
            self._file.seek(start * self.dtype.itemsize)
            self._file.readinto(values.view(np.uint8))  # type: ignore[attr-defined]
        return values

    def write(self, start: int, values: Array) -> None:
        """Replace the elements from `start`."""
        if self.resident is not None:
            self.resident[start : start + len(values)] = values
            return
        with self._lock:
            self._file.seek(start * self.dtype.itemsize)
            self._file.write(np.ascontiguousarray(values, self.dtype.base).view(np.uint8).data)

    def windows(self) -> Iterator[tuple[int, Array]]:
        """All the elements, as (start, block) pairs."""
        for start in range(0, self._length, self.window):
            yield start, self.read(start, self.window)

    def take(self, positions: Ints) -> Array:
        """The elements at these positions."""
        if self.resident is not None:
            return self.resident[positions]
        values = np.empty(len(positions), self.dtype)
        for start, window, chosen in self._visit(positions):
            values[chosen] = window[positions[chosen] - start]
        return values

    def put(self, positions: Ints, values: Array) -> None:
        """Replace the elements at these positions. Only one thread may put at a time."""
        if self.resident is not None:
            self.resident[positions] = values
            return
        for start, window, chosen in self._visit(positions):
            window[positions[chosen] - start] = values[chosen]
            self.write(start, window)

    def put_ascending(self, positions: Ints, values: Array) -> None:
        """`put`, which is a plain write if the positions leave no gap."""
        if len(positions) and positions[-1] - positions[0] < len(positions):
            self.write(int(positions[0]), values)
        else:
            self.put(positions, values)

    def _visit(self, positions: Ints) -> Iterator[tuple[int, Array, Ints]]:
        """For each window with a position in it: the part that matters, and which ones it has."""
        for _, chosen in grouped(positions // self.window):
            start = int(positions[chosen].min())
            yield start, self.read(start, int(positions[chosen].max()) - start + 1), chosen


def grouped(keys: Array) -> Iterator[tuple[int, Ints]]:
    """Each small natural number among `keys`, ascending, with its positions in order."""
    counts = np.bincount(keys)
    order = np.argsort(keys.astype(np.min_scalar_type(len(counts)), copy=False), kind="stable")
    ends = np.cumsum(counts)
    for key in np.flatnonzero(counts).tolist():
        yield key, order[ends[key] - counts[key] : ends[key]]


def rebatched[Sliced: Sliceable](
    blocks: Iterable[Sliced], rows: int, join: Callable[[list[Any]], Any] = np.concatenate
) -> Iterator[Sliced]:
    """The same rows in the same order, in blocks of exactly `rows` but for the last."""
    held: list[Sliced] = []
    room = rows
    for block in blocks:
        while len(block):
            held.append(block[:room])
            block = block[room:]
            room -= len(held[-1])
            if not room:
                yield _drained(held, join)
                room = rows
    if held:
        yield _drained(held, join)


def _drained[Sliced: Sliceable](blocks: list[Sliced], join: Callable[[list[Any]], Any]) -> Sliced:
    whole: Sliced = blocks[0] if len(blocks) == 1 else join(blocks)
    blocks.clear()
    return whole
