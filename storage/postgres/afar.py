"""An extract whose features a crew reads and holds. Only the keys and kept columns come here."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.blocks import Block
from shoal.engine.scans import Afar, Later, changed, kept, placed, results
from shoal.engine.workspace import Workspace
from shoal.storage.address import Address
from shoal.storage.database import Database
from shoal.storage.extract import Extract
from shoal.storage.postgres.address import PostgresAddress
from shoal.storage.postgres.snapshot import Snapshot
from shoal.storage.tables import Selection


@dataclass
class _Keyed:
    block: Block
    words: Ints | None  # with no key, there are none

    def __len__(self) -> int:
        return len(self.block)

    @property
    def nbytes(self) -> int:
        return self.block.nbytes + 8 * len(self)


class _Piece(Extract):
    """What a worker has read."""

    @classmethod
    def of(
        cls, workspace: Workspace, snapshot: Snapshot, selection: Selection, store: str | None,
        checks: dict[str, bool],
    ) -> _Piece:  # fmt: skip
        piece = cls(workspace, selection)
        with snapshot.open(selection.piece) as source:
            piece.read(source, store, **checks)
        return piece

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for spool in (self._blocks, self.carried) for block in spool)

    def without_features(self) -> _Piece:
        rest = copy(self)
        del rest._blocks
        return rest

    def settled(self, widths: list[int], categories: Any, keeps_null: bool) -> _Keyed:
        own = copy(self)
        own.widths, own.categories, own._keeps_null = widths, categories, keeps_null
        words = np.concatenate(list(self.key_words())) if self.selection.key else None
        return _Keyed(Block.joined(list(own)), words)


class ExtractAfar(Extract):
    def __init__(self, workspace: Workspace, selection: Selection, address: Address) -> None:
        super().__init__(workspace, selection)
        assert isinstance(address, PostgresAddress)
        self._address, self._pieces = address, list[Any]()

    def read(self, source: Database, store: str | None, *, on_globe: bool, strict: bool) -> None:
        workspace, crew = self._workspace, self._workspace.crew
        assert crew is not None
        self._begin(source, store, on_globe)
        snapshot = workspace.closing.enter_context(Snapshot.held(self._address))
        workspace.progress.stage("Reading")
        checks = {"on_globe": on_globe, "strict": strict}
        pieces = snapshot.pieces(self.selection, workspace.share_bytes, workspace.shares)
        held = [
            crew.submit(Later(_Piece.of, workspace, snapshot, each, store, checks), turn=at)
            for at, each in enumerate(pieces)
        ]
        found = results(crew, (Later(_Piece.without_features, each) for each in held))
        for each, piece in zip(held, found, strict=True):
            if piece.rows:
                self._add(piece)
                self._pieces.append(each)

    @property
    def blocks(self) -> Iterable[Block]:
        return changed(self._keyed, lambda keyed: keyed.block)

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)

    def each[Result](
        self, task: Callable[[int, Block, Ints], Result], *, with_keys: bool = True,
        run: Callable[..., Any] = map,
    ) -> Iterable[Result]:  # fmt: skip
        def on(start: int, keyed: _Keyed) -> Result:
            has_words = with_keys and keyed.words is not None
            words: Any = keyed.words if has_words else start + np.arange(len(keyed))
            return task(start, keyed.block, words)

        return placed(self._keyed, on)

    @cached_property
    def _keyed(self) -> Iterable[_Keyed]:
        known = self.widths, dict.fromkeys(self.categories), self._keeps_null
        parts = [Later(_Piece.settled, self._pieces.pop(0), *known) for _ in self._pieces[:]]
        return kept(self._workspace, Afar(self._workspace, parts, []))

    def _add(self, piece: _Piece) -> None:
        pairs: Iterable[tuple[Any, Any]] = zip(self._readers, piece._readers, strict=True)
        for own, other in pairs:
            own.absorb(other)
        self.widths = [reader.width for reader in self._readers[: len(self.widths)]]
        self.carried.extend(piece.carried)
        self.key_ascends = False
        self._workspace.progress.advance(piece.rows)
