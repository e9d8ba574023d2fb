"""SQLite's desk. Clients write to the table of requests, and a worker watches the file's times."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from shoal.storage.database import Database
from shoal.storage.desk import Desk
from shoal.storage.names import Name

_POLL_SECONDS = 0.03
_COMMIT_SECONDS = 30  # a commit may show this long after its last write to the file


class SqliteDesk(Desk):
    job_name = (
        "coalesce(CASE WHEN json_valid(CAST(options AS TEXT)) "
        "THEN json_extract(CAST(options AS TEXT), '$.name') END, name)"
    )

    def __init__(self, database: Database, own_name: Callable[[str], Name], path: Path) -> None:
        super().__init__(database, own_name)
        self._path = path
        self._seen: list[tuple[int, int]] = []
        self._doubt = 0.0

    def callers(self) -> list[str]:
        return [
            name for (name,) in self.database.query("callers", table=self.own_name("requests").name)
        ]

    def open(self) -> None:
        """There are no roles. A request that is not UTF-8 must fail alone."""
        self.database.connection.text_factory = lambda text: text.decode(errors="replace")

    def own_mark(self) -> None:
        """There is one writer at a time."""

    def wait(self, seconds: float, *, for_writes: bool) -> bool:
        """Without WAL a reader holds up writers, so this lets the file rest first."""
        end, before = time.monotonic() + seconds, self._stamps()
        while time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
            if (now := self._stamps()) == before != self._seen or (
                len(now) > 1 and now != self._seen
            ):
                before = now
                break
            before = now
        if before != self._seen:
            self._seen, self._doubt = before, time.monotonic() + _COMMIT_SECONDS
        return time.monotonic() < self._doubt

    @contextmanager
    def reserving(self, target: str) -> Iterator[bool]:
        """A file beside the database, for as long as the job lasts."""
        digest = xxhash.xxh3_64_hexdigest(target.encode(errors="replace"))
        path, is_mine = self._path.with_name(f"{self._path.name}-shoal-{digest}"), False
        with path.open("a") as file:
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_mine = path.samefile(f"/proc/self/fd/{file.fileno()}")  # not one just removed
            try:
                yield is_mine
            finally:
                if is_mine:
                    path.unlink()

    def _stamps(self) -> list[tuple[int, int]]:
        found = []
        for path in (self._path, self._path.with_name(self._path.name + "-wal")):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size))
        return found
