"""A sample of a result's rows, and where its source has them now. The two may be in two databases.

Keys are drawn by a formula that SQL can apply too. Small clusters are taken whole.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.blocks import Block
from shoal.engine.errors import InputError
from shoal.engine.workspace import Workspace
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.extract import Extract
from shoal.storage.names import quote
from shoal.storage.tables import Column, Selection, Sort, as_list, take

_PRIME, _STEP = 1_000_003, 618_035  # their ratio is golden, which spreads a run of keys evenly
_LEAST_ROWS = 100  # that a cluster should have in a sample


class Drawn(NamedTuple):
    """A row for each membership."""

    words: Ints  # of the keys
    clusters: Ints
    stands_for: Floats  # how many rows
    positions: Floats | None  # in an order


def draw(
    workspace: Workspace, catalog: Catalog, entry: Entry, sizes: dict[int, int], count: int
) -> Drawn:
    """About `count` rows of a result that has a key."""
    store, options = catalog.database, entry.definition["options"]
    if (view := store.find(entry.name)) is None or entry.basis is None:
        raise InputError(f"the view {entry.name} was dropped; refresh the clustering")
    named = {column.name: column for column in view.columns}
    key = tuple(named[name] for name in entry.basis.key)
    rate = min(1.0, count / (entry.facts["rows"] - entry.facts["skipped"]))
    rare = sorted((size, cluster) for cluster, size in sizes.items() if size * rate < _LEAST_ROWS)
    within = np.cumsum([size for size, _ in rare]) <= count // 2
    small = [cluster for (_, cluster), fits in zip(rare, within, strict=True) if fits and rate < 1]
    where, bound = "cluster IS NOT NULL", int(rate * _PRIME)
    if rate < 1 and [kind.rpartition(" ")[2] for kind in entry.basis.key_types] == [
        Sort.INTEGER.value
    ]:
        word = f"(CAST({quote(key[0].name)} AS bigint) % {_PRIME} + {_PRIME})"
        where += f" AND ({word} * {_STEP} % {_PRIME} < {bound}"
        where += f" OR cluster IN ({', '.join(map(str, small))}))" if small else ")"
    is_order = entry.definition["algorithm"] == "optics" and "sample" not in options
    numbers = tuple(named[name] for name in ("cluster", "position")[: 1 + is_order])
    rows = Extract(workspace, Selection(view, key, (), key, 0, numbers, None, where))
    rows.read(store, None, on_globe=False, strict=False)

    def chosen() -> Iterator[tuple[Ints, Floats, Mask]]:
        yield np.empty(0, np.int64), np.empty((0, len(numbers))), np.empty(0, bool)
        for block, words in zip(rows, rows.key_words(), strict=True):
            is_small = np.isin(block.values[:, 0], small)
            kept = is_small | (_tickets(words) < bound)
            yield words[kept], block.values[kept], is_small[kept]

    words, values, is_small = map(np.concatenate, zip(*chosen(), strict=True))
    stands_for = np.where(is_small, 1, 1 / rate)
    return Drawn(
        words, values[:, 0].astype(np.int64), stands_for, values[:, 1] if is_order else None
    )


def draw_among(extract: Extract, count: int) -> Drawn:
    """From a result with no key, which was itself read with its clusters as the last feature."""
    rate, words, clusters = min(1.0, count / max(extract.rows, 1)), [], []
    for block, own in zip(extract, extract.key_words(), strict=True):
        words.append(own[kept := _tickets(own) < rate * _PRIME])
        clusters.append(block.values[kept, -1].astype(np.int64))
    stands_for = np.full(sum(map(len, words)), 1 / rate)
    return Drawn(np.concatenate(words), np.concatenate(clusters), stands_for, None)


def _tickets(words: Ints) -> Ints:
    return words % _PRIME * _STEP % _PRIME


def find(extract: Extract, words: Ints) -> tuple[Ints, Ints, Block]:
    """Of the rows that have some of these ascending words: which, their numbers and values."""
    is_wanted, start = np.zeros(1 << 22, bool), 0
    is_wanted[words % len(is_wanted)] = True
    found = [(words[:0], words[:0], np.empty((0, sum(extract.widths))), np.empty(0))]
    for block, own in zip(extract, extract.key_words(), strict=True):
        rows = np.flatnonzero(is_wanted[own % len(is_wanted)])
        places = np.searchsorted(words, own[rows]) % len(words)
        rows, places = rows[words[places] == own[rows]], places[words[places] == own[rows]]
        weights = np.ones(len(rows)) if block.weights is None else block.weights[rows]
        found.append((places, start + rows, block.values[rows], weights))
        start += len(block)
    places, numbers, values, weights = map(np.concatenate, zip(*found, strict=True))
    return places, numbers, Block(values, weights)


def values_at(extract: Extract, column: Column, numbers: Ints) -> list[Any]:
    """Those of a carried column in some rows, which ascend."""
    place, start, found = extract.selection.carried.index(column), 0, []
    for block in extract.carried:
        first, last = np.searchsorted(numbers, [start, start + len(block)])
        if last > first:
            found += as_list(take(block.columns[place], numbers[first:last] - start))
        start += len(block)
    return found
