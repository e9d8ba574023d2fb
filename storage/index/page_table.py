"""Pages as rows of a table in the user's database: (id, data), where id = 4 * page + kind."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from shoal.engine.spill import Spool
from shoal.engine.workspace import Workspace
from shoal.storage.database import Database
from shoal.storage.extract import Carried
from shoal.storage.names import Name
from shoal.storage.page_format import Kind
from shoal.storage.tables import Column, Sort, Values

COLUMNS = (Column("id", Sort.INTEGER), Column("data", Sort.BLOB))
KINDS_OF_PAGE = 4
_BATCH_BYTES = 1 << 20


class PageTable:
    """Implements `page_store.PageStore`."""

    def __init__(self, database: Database, name: Name) -> None:
        self.is_remote = database.is_remote
        self._database, self._name = database, name
        self._unsaved: dict[int, bytes | None] = {}
        self._size = 0

    def load(self, kind: Kind, pages: Sequence[int]) -> list[bytes | None]:
        ids = [KINDS_OF_PAGE * page + kind for page in pages]
        sql = f"SELECT id, data FROM {self._name.sql} WHERE id IN ({','.join(map(str, ids))})"
        stored: dict[int, object] = dict(self._database.blobs(sql) if self._exists else [])
        found = (self._unsaved[each] if each in self._unsaved else stored.get(each) for each in ids)
        return [data if data is None or isinstance(data, bytes) else b"" for data in found]

    @cached_property
    def _exists(self) -> bool:
        return self._database.find(self._name) is not None

    def save(self, kind: Kind, page: int, data: bytes | None) -> None:
        self._unsaved[KINDS_OF_PAGE * page + kind] = data
        self._size += len(data or b"")
        if self._size > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write what was saved. Nothing is kept until the transaction commits."""
        if self._unsaved:
            listed = ",".join(map(str, self._unsaved))
            self._database.run(f"DELETE FROM {self._name.sql} WHERE id IN ({listed})")
            if pages := {each: data for each, data in self._unsaved.items() if data is not None}:
                self._database.append(self._name, COLUMNS, [_batch(pages)])
        self._unsaved, self._size = {}, 0

    def listing(self) -> Iterator[tuple[int, int]]:
        """The (kind, page) of every row."""
        for rows in self._database.batches(f"SELECT id FROM {self._name.sql}", 10_000):
            yield from (divmod(each, KINDS_OF_PAGE)[::-1] for (each,) in rows)


class NewPageTable:
    """A store that only collects pages, to be loaded into a new table in bulk."""

    is_remote = False

    def __init__(self, workspace: Workspace) -> None:
        self._spool: Spool[Carried] = Spool(workspace)
        self._unsaved: dict[int, bytes] = {}
        self._size = 0

    def load(self, kind: Kind, pages: Sequence[int]) -> list[bytes | None]:
        return [None] * len(pages)

    def save(self, kind: Kind, page: int, data: bytes | None) -> None:
        if data is not None:
            self._unsaved[KINDS_OF_PAGE * page + kind] = data
            self._size += len(data)
        if self._size > _BATCH_BYTES:
            self._spool.append(Carried(_batch(self._unsaved)))
            self._unsaved, self._size = {}, 0

    def batches(self) -> Iterator[list[Values]]:
        yield from (block.columns for block in self._spool)
        yield from [_batch(self._unsaved)] if self._unsaved else []


def page_batches(pages: Iterable[tuple[Kind, int, bytes]]) -> Iterator[list[Values]]:
    """Sealed pages with their kinds and numbers, as batches for `Database.load`."""
    held, size = {}, 0
    for kind, page, data in pages:
        held[KINDS_OF_PAGE * page + kind], size = data, size + len(data)
        if size > _BATCH_BYTES:
            yield _batch(held)
            held, size = {}, 0
    yield from [_batch(held)] if held else []


def _batch(pages: dict[int, bytes]) -> list[Values]:
    return [np.array(list(pages), np.int64), list(pages.values())]
