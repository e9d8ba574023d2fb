"""What a run may use: memory, threads, scratch files and the user's attention."""

import ctypes
import errno
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import IO, Any, Protocol, Self

import numpy as np

from shoal.engine.errors import ShoalError
from shoal.engine.progress import Progress

_SPARE_BYTES = 48 << 20  # of what a process may use beyond its budget

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TIDIED_BYTES = 1 << 40  # an array has no budget to keep
_LEAST_TASK_BYTES = 4 << 20
_MOST_BLOCK_BYTES = 2 << 20
_MOST_SHARE_BYTES = 256 << 20


class Crew(Protocol):
    """Workers on other machines. See `scans`."""

    threads: int

    def submit(self, work: Any, *, is_urgent: bool = False, turn: int | None = None) -> Any:
        """Unpickle it on a worker, which holds the value. In later work, the handle is that.

        Work goes to what it refers to, unless it has a `turn`, which deals it out evenly.
        """

    def result(self, held: Any) -> Any: ...


class Workspace:
    """Divides a memory budget, and runs tasks on threads.

    A quarter of the budget holds data at rest (see `spill`) and half is for the task at hand. The
    rest covers blocks in flight, the buffer pool and the allocator's waste. The budget decides
    where data lives and how work is cut up, never what the result is.
    """

    def __init__(
        self,
        memory: int = 1 << 60,
        threads: int | None = None,
        scratch_dir: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.work_bytes = memory // 2
        self.fixed_bytes = self.work_bytes + _SPARE_BYTES  # for what cannot spill
        self.block_bytes = min(memory // 32, _MOST_BLOCK_BYTES)
        self.pool_bytes = memory // 16
        self.share_bytes = min(memory // 16, _MOST_SHARE_BYTES)  # of a block that a crew holds
        self.crew: Crew | None = None
        self.closing = ExitStack()
        self.threads = threads or os.process_cpu_count() or 1
        self.progress = progress or Progress()
        self.stop = np.zeros(1, np.int64)  # long kernels return early once this is set
        self.progress.attach(self.stop)
        self._free_bytes = memory // 4
        self._scratch_dir = scratch_dir
        self._lock = threading.RLock()  # a finaliser may release memory on a thread that holds it
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(self.threads, "shoal", self._mark_worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self.stop[0] = 1
        self._pool.shutdown(wait=failure is None, cancel_futures=True)
        self.closing.close()
        if isinstance(failure, OSError) and failure.errno in _NO_ROOM:
            raise ShoalError(
                f"cannot write scratch files: {failure.strerror}; choose another --scratch-dir"
            ) from failure

    def __reduce__(self) -> tuple[Any, ...]:
        return _InLine, (2 * self.work_bytes, 1)

    @property
    def shares(self) -> int:
        """Into how many pieces work is cut at least, to keep a crew busy."""
        return 4 * self.crew.threads if self.crew else 1

    @property
    def tasks(self) -> int:
        """How many tasks may share `work_bytes` at once."""
        return max(1, min(self.threads, self.work_bytes // _LEAST_TASK_BYTES))

    @property
    def batch_rows(self) -> int:
        """How many rows of a few integers to work on at once, temporaries included."""
        return max(1, min(self.work_bytes // 256, 1 << 20))

    def affords(self, size: int) -> bool:
        """Whether something that cannot spill will fit."""
        return size <= self.fixed_bytes

    def reserve(self, size: int) -> bool:
        """Claim memory for data at rest, if there is any left."""
        with self._lock:
            fits = size <= self._free_bytes
            self._free_bytes -= size * fits
            return fits

    def release(self, size: int) -> None:
        """Give back what `reserve` granted."""
        with self._lock:
            self._free_bytes += size

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Let data at rest have half of `work_bytes` too, for work that scans it many times."""
        self.tidy()
        self.release(self.work_bytes // 2)
        try:
            yield
        finally:
            self.release(-(self.work_bytes // 2))

    def tidy(self) -> None:
        """Between phases, hand back what the last one freed, which glibc keeps for each thread."""
        if self.work_bytes < _TIDIED_BYTES and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
            library.malloc_trim(0)

    def scratch_file(self, owner: object) -> IO[bytes]:
        """A nameless file that lasts as long as `owner`, so not even a crash leaves it behind."""
        file = tempfile.TemporaryFile(dir=self._scratch_dir, prefix="shoal")  # noqa: SIM115
        weakref.finalize(owner, file.raw.close)
        return file

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Each item's result, in order, with at most `tasks` of them under way."""
        if self._on_worker():
            yield from map(task, items)
            return
        pending: deque[Future[Result]] = deque()
        spare = self.tasks == self.threads  # one queued task keeps the threads from idling
        for item in items:
            if len(pending) == self.tasks + spare:
                yield pending.popleft().result()
            pending.append(self._pool.submit(task, item))
        while pending:
            yield pending.popleft().result()

    def split[Result](
        self, kernel: Callable[..., Result], count: int, grain: int, *args: Any
    ) -> None:
        """Call `kernel(first, last, *args)` on ranges of `count`, none far below `grain`."""
        if count <= grain or self._on_worker():
            kernel(0, count, *args)
        else:
            pieces = min(-(-count // grain), 8 * self.threads)
            edges = [count * piece // pieces for piece in range(pieces + 1)]
            for future in [self._pool.submit(kernel, *span, *args) for span in pairwise(edges)]:
                future.result()
        self.check()

    def check(self) -> None:
        """After work that may have returned early."""
        if self.stop[0]:
            raise ShoalError("the run was stopped")

    @contextmanager
    def in_line(self) -> Iterator[None]:
        """Run tasks on this thread, for those that use what only it may."""
        self._mark_worker()
        try:
            yield
        finally:
            del self._thread.is_worker

    def _mark_worker(self) -> None:
        self._thread.is_worker = True

    def _on_worker(self) -> bool:
        """Tasks run their own subtasks in line: waiting for the pool from inside could deadlock."""
        return hasattr(self._thread, "is_worker")


class _InLine(Workspace):
    """A task's own, on a crew's worker. That has the threads, and does the spilling."""

    def reserve(self, size: int) -> bool:
        return True

    def _on_worker(self) -> bool:
        return True
