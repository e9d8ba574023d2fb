"""Where values of any length are kept. A row names its own by two features: a start and a size."""

import os
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import IO, Any

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.jit import kernel
from shoal.engine.workspace import Workspace

HANDLE = 2  # columns

_SKIPPED_BYTES = 4096  # a gap that is quicker read than left out
_READ_BYTES = 1 << 20


class Shelf:
    """In memory while the budget has room, and otherwise in a scratch file.

    It may go on from an `earlier` shelf of `start` bytes, which fills in a part of a `take`.
    """

    def __init__(
        self, workspace: Workspace, start: int = 0,
        earlier: Callable[[Ints, Ints, Array, Ints], None] | None = None,
    ) -> None:  # fmt: skip
        self.start, self.size, self.count = start, start, 0
        self._workspace, self._earlier = workspace, earlier
        self._resident, self._reserved = bytearray(), [0]
        self._file: IO[bytes] | None = None
        weakref.finalize(self, lambda held=self._reserved: workspace.release(held[0]))  # type: ignore[misc]

    def put(self, data: bytes | Array, sizes: Ints) -> Floats:
        """Add values that lie one after another, and give their handles."""
        handles = np.column_stack([self.size + sizes.cumsum() - sizes, sizes]).astype(float)
        self.count += len(sizes)
        self.extend(data if isinstance(data, bytes) else data.tobytes())
        return handles

    def extend(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        if self._file is None and self._workspace.reserve(len(data)):
            self._reserved[0] += len(data)
            self._resident += data
            return
        if self._file is None:
            self._file = self._workspace.scratch_file(self)
            self._file.write(self._resident)
            self._workspace.release(self._reserved[0])
            self._resident, self._reserved[0] = bytearray(), 0
        self._file.write(data)
        self._file.flush()

    def take(self, points: Floats) -> tuple[Array, Ints]:
        """The bytes of rows that end with handles, and where each one's start, and the end."""
        starts, sizes = np.ascontiguousarray(points[:, -HANDLE:].T, np.int64)
        places = np.append(0, sizes.cumsum())
        data = np.empty(places[-1], np.uint8)
        self.fill(starts, sizes, data, places[:-1])
        return data, places

    def fill(self, starts: Ints, sizes: Ints, data: Array, places: Ints) -> None:
        is_own = starts >= self.start
        if self._earlier is not None and not is_own.all():
            self._earlier(starts[~is_own], sizes[~is_own], data, places[~is_own])
        own = starts[is_own] - self.start, sizes[is_own], data, places[is_own]
        if self._file is None:
            copy_runs(np.frombuffer(self._resident, np.uint8), *own)
        elif is_own.any():
            self._read(self._file, *own)

    def adopted(self, other: Shelf, values: Floats, handle: slice) -> Floats:
        """Rows whose handles were another shelf's, once their values are on this one."""
        values, rows = values.copy(), np.flatnonzero(values[:, handle.start] >= 0)
        sizes = values[rows, handle.stop - 1].cumsum() // _READ_BYTES
        for some in np.split(rows, np.flatnonzero(np.diff(sizes)) + 1):
            data, places = other.take(values[some, handle])
            values[some, handle] = self.put(data, np.diff(places))
        return values

    def blocks(self, size: int) -> Iterator[bytes]:
        """Its own bytes."""
        for at in range(0, self.size - self.start, size):
            if self._file is None:
                yield bytes(self._resident[at : at + size])
            else:
                yield os.pread(self._file.fileno(), size, at)

    def __getstate__(self) -> dict[str, Any]:
        """That of an estimator, which is in memory and takes no more."""
        return {name: value for name, value in vars(self).items() if name != "_workspace"}

    def _read(self, file: IO[bytes], starts: Ints, sizes: Ints, data: Array, places: Ints) -> None:
        """Nearby values are read together, and a few reads at a time are copied out."""
        order = starts.argsort()
        starts, sizes, places = starts[order], sizes[order], places[order]
        ends = starts + sizes
        is_first = starts - np.append(-2 * _SKIPPED_BYTES, ends[:-1]) > _SKIPPED_BYTES
        is_first |= np.diff(starts // _READ_BYTES, prepend=-1) > 0
        firsts = np.append(np.flatnonzero(is_first), len(starts))
        lows, highs = starts[firsts[:-1]], ends[firsts[1:] - 1]
        before, number = np.append(0, (highs - lows).cumsum()), file.fileno()
        within = starts + (before[:-1] - lows).repeat(np.diff(firsts))
        batches = np.flatnonzero(np.diff(before[:-1] // _READ_BYTES, prepend=-1))
        for first, last in pairwise([*batches.tolist(), len(lows)]):
            spans = zip(lows[first:last].tolist(), highs[first:last].tolist(), strict=True)
            read = bytearray().join([os.pread(number, high - low, low) for low, high in spans])
            some = slice(firsts[first], firsts[last])
            source = np.frombuffer(read, np.uint8)
            copy_runs(source, within[some] - before[first], sizes[some], data, places[some])


@kernel
def copy_runs(source: Array, starts: Ints, sizes: Ints, target: Array, places: Ints) -> None:
    for run in range(len(sizes)):
        old, new = source[starts[run] :], target[places[run] :]
        for i in range(sizes[run]):
            new[i] = old[i]
