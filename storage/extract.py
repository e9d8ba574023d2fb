"""A source's rows, read once under one snapshot and kept in spools for the rest of the run."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import numpy as np
import xxhash

from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.blocks import MISSING_REFUSED, Block, check
from shoal.engine.errors import BadValue, InputError, brief
from shoal.engine.features import Fit, Space
from shoal.engine.grouping import Keyed
from shoal.engine.labels import Labels
from shoal.engine.scans import changed, placed
from shoal.engine.shelf import Shelf
from shoal.engine.slabs import slab_of
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace
from shoal.storage import keys
from shoal.storage.categories import CategoryReader, Room, is_blank, settled
from shoal.storage.database import Database
from shoal.storage.numbers import NumberReader
from shoal.storage.objects import ObjectReader, reader_for
from shoal.storage.sources import LooseRows, prepared
from shoal.storage.tables import (
    Batch,
    Column,
    Selection,
    Sort,
    Values,
    as_list,
    first_null,
    sizes_of,
    take,
)

MOST_FEATURES = 16_384
MOST_CARRIED_BYTES = 32 << 20  # of one value

type Labelled = tuple[list[Values], Ints, list[Floats]]
type Reader = NumberReader | CategoryReader | ObjectReader

_SORTS = {int: Sort.INTEGER, float: Sort.REAL, str: Sort.TEXT, bytes: Sort.BLOB}


@dataclass
class Carried:
    """A block of the columns that go from the source to the result untouched."""

    columns: list[Values]

    def __len__(self) -> int:
        return len(self.columns[0])

    @cached_property
    def nbytes(self) -> int:
        return sum(
            8 * len(values) + sum(map(sys.getsizeof, values))
            if isinstance(values, list)
            else values.nbytes
            for values in self.columns
        )


class Extract:
    """Iterating gives the `Block`s of numbers. `carried` has the matching blocks of keys."""

    def __init__(
        self, workspace: Workspace, selection: Selection, shelf: Shelf | None = None
    ) -> None:
        self.selection = selection
        self.carried: Spool[Carried] = Spool(workspace)
        self.columns = list(selection.carried)  # as they were read, which may differ in type
        self.widths = [0] * len(selection.features)  # 0 where no value showed it
        self.key_ascends = len(selection.key) == 1  # the key is one integer that only rises
        self.absent = 0  # rows that are skipped, and are in no block
        self.categories: dict[Column, CategoryReader] = {}
        self.category_types: dict[Column, Column] = {}  # as the result may have them
        self._workspace = workspace
        self._blocks: Spool[Block] = Spool(workspace)
        self._readers, self._keeps_null = _readers(selection), True
        self.objects: ObjectReader | None = None
        if selection.form is not None:
            column, shelf = selection.features[0].name, shelf or Shelf(workspace)
            self._readers[0] = self.objects = reader_for(workspace, column, selection.form, shelf)
        self.widths[0] = self.objects.width if self.objects else 0
        self._early_widths: list[tuple[int, list[int]]] = []  # (first block, widths) as they grow
        self._count, self._on_globe = 0, False
        self._last_key = -(2**63) - 1
        self._types: list[set[type]] = [set() for _ in self.columns]

    @property
    def rows(self) -> int:
        return self.carried.rows

    @property
    def is_in_key_order(self) -> bool:
        return self.key_ascends

    @property
    def feature_names(self) -> list[str]:
        names = _feature_names(self.selection.features, self.widths)
        if self.objects is not None:
            names[: self.objects.width] = [self.objects.column] * self.objects.width
        return names

    @property
    def moded(self) -> list[Column]:
        return list(self.categories) if self.selection.has_modes else []

    @property
    def kinds(self) -> list[str | None]:
        return [each.kind if isinstance(each, NumberReader) else None for each in self._readers]

    def joins(self, kinds: list[str | None]) -> bool:
        """Whether a column would not mix kinds with earlier rows, whose `kinds` it completes."""
        kinds[:] = [old or new for old, new in zip_longest(kinds, self.kinds)]
        return all(new in (None, old) for old, new in zip(kinds, self.kinds, strict=True))

    def read(self, source: Database, store: str | None, *, on_globe: bool, strict: bool) -> None:
        """Read the rows, in types of the store's dialect. `strict` refuses missing values."""
        self._begin(source, store, on_globe)
        for batch in source.read(self._workspace, self.selection, self.columns):
            self._check_keys(batch)
            self._check_sizes(carried := Carried(batch.carried))
            try:
                block = self._block(batch)
                self._skip_blanks(batch, block, strict=strict)
                weight = self._readers[-1].column
                check(
                    block, self.feature_names, weight, on_globe=on_globe, allow_missing=not strict
                )
            except BadValue as bad:
                raise InputError(bad.located(self._describe(batch, bad.row))) from None
            for seen, values in zip(self._types, batch.carried, strict=True):
                if isinstance(values, list | np.ndarray):
                    seen.update(map(type, values) if isinstance(values, list) else [int])
            self._blocks.append(block)
            self.carried.append(carried)
            self._count += 1
            self._workspace.progress.advance(len(block))
        self.columns = list(map(_as_seen, self.columns, self._types))

    def _begin(self, source: Database, store: str | None, on_globe: bool) -> None:
        self._on_globe = on_globe
        self.columns = source.carried_as(self.selection.carried, store)
        maybe = (*self.selection.categories, *self.selection.unsure)
        self.category_types = dict(zip(maybe, source.carried_as(maybe, store), strict=True))

    def settle_widths(self, known: Sequence[int]) -> None:
        """Take `known` for the columns in which every value was missing."""
        self.widths = [own or other for own, other in zip(self.widths, known, strict=True)]
        if self._on_globe and self.widths[:2] != [1, 1]:
            raise InputError("a longitude or a latitude must be one number, not an array")

    @property
    def blocks(self) -> Iterable[Block]:
        """For `scans`."""
        return self

    def __iter__(self) -> Iterator[Block]:
        changes, widths = dict(self._early_widths), self.widths
        for number, block in enumerate(self._blocks):
            widths = changes.get(number, widths)
            yield self._settled(block if widths == self.widths else self._widened(block, widths))

    def settle_categories(self, *, keeps_null: bool) -> None:
        """Decide which features are categories, now that all their values are known."""
        self._keeps_null = keeps_null
        for column, reader in zip(self.selection.features, self._readers, strict=False):
            if isinstance(reader, CategoryReader) and reader.settle():
                self.categories[column] = reader

    def source(self, space: Space) -> LooseRows:
        blocks, keyed = partial(self.prepared, space), partial(self.keyed, space)
        return LooseRows(
            self._workspace, space, self.rows - self.absent, blocks, keyed_blocks=keyed
        )

    def prepared(self, space: Space) -> Iterable[Rows]:
        return prepared(self._workspace, space, lambda: self.blocks, self.rows)

    def keyed(self, space: Space) -> Iterable[Keyed]:
        def keyed(start: int, block: Block, words: Ints) -> Keyed:
            rows, groups = space.prepare(block, start), block.groups
            if len(rows.numbers) < len(block):
                usable = rows.numbers - start
                words, groups = words[usable], None if groups is None else groups[usable]
            return slab_of(rows, words), groups

        return self.each(keyed)

    def each[Result](
        self, task: Callable[[int, Block, Ints], Result], *, with_keys: bool = True,
        run: Callable[..., Any] = map,
    ) -> Iterable[Result]:  # fmt: skip
        """`scans.placed`, with each block's `key_words`, or else its rows' positions."""
        words = self.key_words()

        def item(start: int, block: Block) -> tuple[int, Block, Ints]:
            return start, block, next(words) if with_keys else start + np.arange(len(block))

        return changed(placed(self, item), lambda each: task(*each), run)

    def key_words(self) -> Iterator[Ints]:
        """For each block. With no key, a row's position stands in."""
        key, start = self.columns[: len(self.selection.key)], 0
        for block in self.carried:
            yield (
                keys.key_words(key, block.columns) if key else np.arange(start, start + len(block))
            )
            start += len(block)

    def digest(self) -> str:
        """Equal for two reads of the same keys and values in the same order, in any blocks."""
        hashes = [xxhash.xxh3_128() for _ in range(1 + len(self.columns))]
        for block in self:
            numbers = np.column_stack([a for a in (block.values, block.weights) if a is not None])
            hashes[0].update(np.where(np.isnan(numbers), np.inf, numbers).data)
        for carried in self.carried:
            for each, values in zip(hashes[1:], carried.columns, strict=True):
                if isinstance(values, list | np.ndarray):
                    each.update(f"{as_list(values)!r}"[1:-1].encode() + b", ")
                else:
                    each.update(values.data.tobytes())
        return xxhash.xxh3_128_hexdigest(
            repr([self.widths, *(h.digest() for h in hashes)]).encode()
        )

    def labelled(self, labels: Labels, *, placed: bool = False) -> Iterator[Labelled]:
        """Each block of carried columns, with its rows' codes and their columns of measures.

        With `placed`, a last column has each row's place among the blocks' from 1, or else 0.
        """
        start, extras = 0, labels.measures
        step = max(1, extras.values.window // 2) if extras else sys.maxsize
        for block in self.carried:
            for at in range(0, len(block), step):
                count, columns = min(step, len(block) - at), block.columns
                if count < len(block):
                    columns = [take(values, np.arange(at, at + count)) for values in columns]
                measures = extras.split(_padded(extras.values, start, count)) if extras else {}
                places = np.arange(start + 1.0, start + count + 1) if placed else None
                last = [] if places is None else [places * (places <= len(labels.codes))]
                yield columns, _padded(labels.codes, start, count), [*measures.values(), *last]
                start += count

    @property
    def text_groups(self) -> list[bool | None]:
        """Whether each group column holds text, and not numbers; None if it has both."""
        columns = (self.columns[self.selection.carried.index(c)] for c in self.selection.groups)
        kinds = {Sort.INTEGER: False, Sort.REAL: False, Sort.TEXT: True}
        return [None if c.type == "numeric" else kinds.get(c.sort) for c in columns]

    def _settled(self, block: Block) -> Block:
        """In place, which changes nothing the second time."""
        places = np.cumsum([0, *self.widths]).tolist()
        for column, reader, at in zip(self.selection.features, self._readers, places, strict=False):
            if isinstance(reader, CategoryReader) and reader.has_gaps:
                settled(block.values[:, at], column in self.categories, keeps_null=self._keeps_null)
                block.is_whole = False
        return block

    def _widened(self, block: Block, widths: list[int]) -> Block:
        """A block from before some column's width was known."""
        values = np.full((len(block), sum(self.widths)), np.nan)
        values[:, np.repeat(np.array(widths) > 0, self.widths)] = block.values[
            :, np.repeat(np.array(widths) > 0, np.maximum(widths, 1))
        ]
        return replace(block, values=values, is_whole=False)

    def _block(self, batch: Batch) -> Block:
        columns = [each.read(c) for each, c in zip(self._readers, batch.numeric, strict=True)]
        columns = [c if c.shape[1] else np.full((len(c), 1), np.nan) for c in columns]
        weights = None
        if self.selection.weight is not None:
            if columns[-1].shape[1] > 1:
                raise InputError(f"the weight {self.selection.weight.name!r} must not be an array")
            weights = columns.pop()[:, 0].astype(np.float64)
        if self.objects is not None and (areas := self.objects.areas) is not None:
            weights = areas if weights is None else areas * weights
        widths = [reader.width for reader in self._readers[: len(columns)]]
        if widths != self.widths or not self._count:
            self._early_widths.append((self._count, widths))
            self.widths = widths
        if sum(widths) > MOST_FEATURES:
            raise InputError(f"there are {sum(widths):,} features; the most is {MOST_FEATURES:,}")
        values = np.empty((len(columns[0]), sum(c.shape[1] for c in columns)))
        np.concatenate(columns, axis=1, out=values)
        values += 0.0  # so that -0.0 and 0.0 are one location
        return Block(values, weights, None if batch.groups is None else keys.digests(batch.groups))

    def _skip_blanks(self, batch: Batch, block: Block, *, strict: bool) -> None:
        for column in self.selection.same:
            values = batch.carried[self.selection.carried.index(column)]
            is_whole = column.sort is Sort.INTEGER and not isinstance(values, list)
            if is_whole and first_null(values) is None:
                continue
            blanks = np.fromiter(map(is_blank, as_list(values)), bool)
            if strict and blanks.any():
                raise BadValue(column.name, int(blanks.argmax()), None, MISSING_REFUSED)
            block.values[blanks] = np.nan

    def _check_keys(self, batch: Batch) -> None:
        for column, values in zip(self.selection.key, batch.carried, strict=False):
            if (row := first_null(values)) is not None:
                raise InputError(
                    f"the key column {column.name!r} is NULL in {self._numbered(row)}; "
                    "choose another key, or leave such rows out with a filter"
                )
        key = batch.carried[0]
        if self.key_ascends and isinstance(key, np.ndarray):
            self.key_ascends = self._last_key < int(key[0]) and bool((key[1:] > key[:-1]).all())
            self._last_key = int(key[-1])
        else:
            self.key_ascends = False

    def _check_sizes(self, block: Carried) -> None:
        is_large = block.nbytes > MOST_CARRIED_BYTES
        for column, values in zip(self.columns, block.columns, strict=True) if is_large else ():
            if (sizes := sizes_of(values)).max() > MOST_CARRIED_BYTES:
                raise InputError(
                    f"column {column.name!r} has a value of over {MOST_CARRIED_BYTES >> 20} MB in "
                    f"{self._numbered(int(sizes.argmax()))}, too large to copy to the result; "
                    "join the result to the source instead"
                )

    def _describe(self, batch: Batch, row: int) -> str:
        key = [
            as_list(take(values, np.array([row])))[0]
            for values in batch.carried[: len(self.selection.key)]
        ]
        return describe_key(self.selection.key, key) or self._numbered(row)

    def _numbered(self, row: int) -> str:
        piece = self.selection.piece
        return f"row {self.rows + row + 1:,}" + (f" from page {piece.start:,}" if piece else "")


def as_fitted(selection: Selection, fit: Fit, widths: list[int]) -> Selection:
    """With the features that were categories at the fit as categories again, and no others."""
    if fit.is_category is None:
        return selection
    firsts = np.cumsum([0, *widths[:-1]])
    pairs = zip(selection.features, firsts.tolist(), strict=True)
    return replace(
        selection, categories=tuple(c for c, at in pairs if fit.is_category[at]), unsure=()
    )


def _padded(vector: Vector, start: int, count: int) -> Array:
    """Absent rows come last, and have zeros."""
    values = vector.read(min(start, len(vector)), count)
    return (
        values
        if len(values) == count
        else np.concatenate([values, np.zeros(count - len(values), vector.dtype)])
    )


def _readers(selection: Selection) -> list[Reader]:
    room, maybe = Room(), (*selection.categories, *selection.unsure)
    readers: list[Reader] = [
        CategoryReader(c.name, c in selection.categories, room)
        if c in maybe
        else NumberReader(c.name)
        for c in selection.features
    ]
    return readers + ([NumberReader(selection.weight.name)] if selection.weight else [])


def describe_key(columns: Sequence[Column], values: Sequence[Any]) -> str:
    return ", ".join(f"{c.name} = {brief(v)}" for c, v in zip(columns, values, strict=False))


def not_unique(key: Sequence[Column], values: Sequence[Any]) -> InputError:
    return InputError(f"the key is not unique: more than one row has {describe_key(key, values)}")


def _feature_names(columns: Sequence[Column], widths: Sequence[int]) -> list[str]:
    return [
        f"{column.name}[{place + 1}]" if width > 1 else column.name
        for column, width in zip(columns, widths, strict=True)
        for place in range(max(width, 1))
    ]


def _as_seen(column: Column, types: set[type]) -> Column:
    """SQLite's declared types promise nothing, so go by the values."""
    sorts = {_SORTS[each] for each in types if each in _SORTS}
    return replace(column, sort=sorts.pop() if len(sorts) == 1 else Sort.ANY) if sorts else column
