"""A result's rows as its source has them now, or a sample of them, ready to describe or draw."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.declaration import SHAPES
from shoal.engine.errors import BadValue, InputError
from shoal.engine.features import Space
from shoal.engine.profiles import Attribute, Numbers, Tags
from shoal.engine.spill import grouped
from shoal.engine.workspace import Workspace
from shoal.jobs import reading
from shoal.jobs.definition import PROFILED_ROWS, Job
from shoal.jobs.home import Home
from shoal.jobs.plan import select
from shoal.storage import labelled
from shoal.storage.catalog import Entry
from shoal.storage.database import Database
from shoal.storage.extract import Extract, as_fitted
from shoal.storage.model_table import read_space
from shoal.storage.names import quote
from shoal.storage.numbers import NumberReader
from shoal.storage.tables import Column, Selection

MOST_ROWS = PROFILED_ROWS

_MOST_VALUES = 2_000_000
_MOST_DOCUMENTS = 20_000  # or rows of a result whose clusters overlap
_PROBED_ROWS = 100


@dataclass
class Sample:
    extract: Extract  # of all the source: the features, and then any other columns to describe
    space: Space
    placed: int  # how many of its columns are features
    numbers: Ints  # of the sampled rows in it, ascending
    block: Block
    stands_for: Floats
    pairs: Ints  # (row of the sample, cluster)
    positions: Floats | None

    @classmethod
    def read(
        cls, workspace: Workspace, home: Home, entry: Entry, job: Job, sizes: dict[int, int],
        describe: Sequence[str],
    ) -> Sample:  # fmt: skip
        """`sizes` are those of the clusters that matter."""
        if entry.basis is None or entry.facts["rows"] == entry.facts["skipped"]:
            raise InputError(f"{entry.name} has no rows to describe")
        is_sparse = job.data.text or job.data.set or job.algorithm.overlaps
        width, basis = sum(entry.basis.widths) + len(describe), entry.basis
        count = _MOST_DOCUMENTS if is_sparse else min(MOST_ROWS, _MOST_VALUES // width)
        own = Home(home.store or home.source)
        if basis.key:
            home.check_source(repr(entry.name.name), entry.definition["source"])
            own, table = home, job.table
        else:  # the result has the features, in no order that another read would repeat
            table, job = entry.name.sql, _on_result(job)
        with home.catalog(writes=False) as catalog:
            space, dialect = read_space(catalog, entry.result), catalog.database.dialect
            drawn = labelled.draw(workspace, catalog, entry, sizes, count) if basis.key else None
        with own.source.open() as source, source.transaction(writes=False):
            selection = as_fitted(select(source, table, job.data, job), space.fit, basis.widths)
            placed = len(selection.features)
            selection = _describing(source, selection, describe, with_labels=drawn is None)
            source.check_readable(selection)
        lenient = replace(job, data=replace(job.data, missing="skip"))
        extract = reading.read(workspace, own, lenient, selection, dialect if own.store else None)
        extract.settle_widths([*basis.widths, *[1] * (len(selection.features) - placed)])
        if extract.widths[:placed] != basis.widths:
            raise InputError(f"the features of {job.table} have changed; refresh the clustering")
        drawn = drawn or labelled.draw_among(extract, count)
        words, firsts, rows = np.unique(drawn.words, return_index=True, return_inverse=True)
        places, numbers, block = labelled.find(extract, words)
        if not len(places):
            raise InputError(f"{job.table} has none of the clustered rows now; refresh it")
        found = np.full(len(words), -1)
        found[places] = np.arange(len(places))
        pairs = np.column_stack([found[rows], drawn.clusters])[found[rows] >= 0]
        space = replace(space, shelf=extract.objects.shelf if extract.objects else None)
        positions = None if drawn.positions is None else drawn.positions[firsts[places]]
        stands_for = drawn.stands_for[firsts[places]]
        return cls(extract, space, placed, numbers, block, stands_for, pairs, positions)

    @property
    def is_whole(self) -> bool:
        return bool((self.stands_for == 1).all())

    @cached_property
    def weights(self) -> Floats:
        assert self.block.weights is not None
        own = np.nan_to_num(self.block.weights)
        return np.asarray(self.stands_for * np.maximum(own / (own.max() or 1), 1e-30))

    @cached_property
    def labels(self) -> Ints:
        """Each row's lowest cluster."""
        lowest = np.full(len(self.numbers), 2**62)
        np.minimum.at(lowest, *self.pairs.T)
        return lowest

    @cached_property
    def members(self) -> dict[int, Ints]:
        clusters, places = np.unique(self.pairs[:, 1], return_inverse=True)
        return {int(clusters[at]): np.sort(self.pairs[own, 0]) for at, own in grouped(places)}

    @cached_property
    def features(self) -> Floats:
        return self.space.filled(self.block.values[:, : self.space.features])

    @cached_property
    def attributes(self) -> list[Attribute]:
        return list({a.name: a for at in self._columns for a in self._attributes_of(at)}.values())

    @cached_property
    def points(self) -> Floats:
        """Vectors whose gaps roughly follow the clustering's distances."""
        space = self.space
        if space.shelf is None and space.fit.is_category is None:
            found = space.points(self.features)[:, len(space.gates) :]
        elif space.metric == SHAPES:
            found = self.features[:, :2]
        else:
            own = chain.from_iterable(map(self._attributes_of, range(self.placed)))
            found = np.column_stack([attribute.coordinates() for attribute in own])
        return np.asarray(np.nan_to_num(found))

    def keys(self, rows: Ints) -> list[Any]:
        """Of some of the sample's rows, which ascend. A key of several columns is a list."""
        selection = self.extract.selection
        key = selection.key or selection.features[: self.placed]
        found = [labelled.values_at(self.extract, column, self.numbers[rows]) for column in key]
        return found[0] if len(found) == 1 else list(map(list, zip(*found, strict=True)))

    @property
    def _columns(self) -> range:
        selection = self.extract.selection
        return range(len(selection.features) - (not selection.key))

    def _attributes_of(self, at: int) -> Iterator[Attribute]:
        extract, weights = self.extract, self.weights
        column, first = extract.selection.features[at], sum(extract.widths[:at])
        values = self.block.values[:, first : first + extract.widths[at]]
        if not at and extract.objects and self.space.metric != SHAPES:
            yield self._terms
        elif column in extract.categories:
            is_known = ~np.isnan(values[:, 0])
            codes, tags = np.unique(values[is_known, 0], return_inverse=True)
            named = list(map(extract.categories[column].original, codes.tolist()))
            starts = np.append(0, is_known.cumsum())
            yield Tags(column.name, starts, tags, named, weights, "category")
        else:
            is_shape = not at and extract.objects
            names = (
                [f"{column.name}_{axis}" for axis in "xy"]
                if is_shape
                else extract.feature_names[first:]
            )
            is_time = extract.kinds[at] == "dates" or str(column.type).startswith(
                ("date", "timest")
            )
            for name, own in zip(names, values.T, strict=False):
                yield Numbers(name, own.copy(), weights, "time" if is_time else "number")

    @cached_property
    def _terms(self) -> Tags:
        reader: Any = self.extract.objects
        column, places = self.extract.selection.features[0], dict[Any, int]()
        rows = map(reader.words, labelled.values_at(self.extract, column, self.numbers))
        tags = [[places.setdefault(word, len(places)) for word in row] for row in rows]
        starts, entries = np.cumsum([0, *map(len, tags)]), np.fromiter(chain(*tags), np.int64)
        return Tags(column.name, starts, entries, list(places), self.weights, "term")


def _on_result(job: Job) -> Job:
    return replace(job, data=replace(job.data, where="cluster IS NOT NULL", weight=None, keep=()))


def _describing(
    source: Database, selection: Selection, typed: Sequence[str], *, with_labels: bool
) -> Selection:
    """With the groups and these columns as more features, and any text carried as it is."""
    named = [source.column(selection.table, name) for name in typed]
    more = [c for c in dict.fromkeys([*selection.groups, *named]) if c not in selection.features]
    unsure = [c for c in more if c not in selection.groups and not _is_number(source, selection, c)]
    more += [source.column(selection.table, "cluster")] if with_labels else []
    is_text = selection.form and selection.form.kind != SHAPES
    carried = (
        selection.carried[: len(selection.carried) - selection.kept]
        + selection.features[: bool(is_text)]
    )
    return replace(
        selection, features=(*selection.features, *more), unsure=(*selection.unsure, *unsure),
        categories=(*selection.categories, *(c for c in more if c in selection.groups)),
        carried=tuple(dict.fromkeys(carried)), kept=0, gates=0,
    )  # fmt: skip


def _is_number(source: Database, selection: Selection, column: Column) -> bool:
    """Whether it plainly is: dates, times and arrays would otherwise pass for categories."""
    name, reader = quote(column.name), NumberReader(column.name)
    rows = f"{selection.table.name.sql} WHERE {name} IS NOT NULL LIMIT {_PROBED_ROWS}"
    with suppress(BadValue):
        reader.read([value for (value,) in source.run(f"SELECT CAST({name} AS text) FROM {rows}")])
        return reader.kind in ("dates", "times") or reader.width > 1
    return False
