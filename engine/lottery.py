"""Samples that are drawn by a hash of the seed and each row's key, in one scan.

This is priority sampling (Duffield, Lund and Thorup 2007): the rows with the largest chance over
ticket are kept, and weighted so that sums over them estimate sums over all rows. A sample comes
in the order of its tickets, so neither it nor anything seeded from it follows the source's order.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.nearest import Measure, nearest
from shoal.engine.slabs import Slab, Slabs, weight_at

_MOST_SAMPLE_BYTES = 12 << 20

type Entries = tuple[Slab, Floats]  # rows, and the priority of each


@inline
def mixed(word: int) -> int:
    """The finaliser of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = np.uint64(word)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@inline
def uniform(seed: int, draw: int) -> float:
    """A number between 0 and 1, and neither, for each pair of integers."""
    return ((mixed(mixed(seed + 1) + draw * 0x61C8864680B583EB) & (2**52 - 1)) + 0.5) * 2.0**-52


def fitting(rows: int, axes: int) -> int:
    """As many of so many rows as any budget can hold."""
    return min(rows, max(256, _MOST_SAMPLE_BYTES // (8 * axes)))


class Lottery:
    """Keeps `size` of the rows that it is offered."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._held: list[Entries] = []
        self._count, self._bar = 0, 0.0  # the bar is the highest priority that has lost

    def __getstate__(self) -> dict[str, Any]:
        """A copy is only asked for `entries`."""
        return vars(self) | {"_held": []}

    def entries(self, slab: Slab, chances: Floats) -> Entries:
        """The rows that may yet win. Any thread may ask; empty `chances` are equal."""
        rows, priorities = np.empty(len(slab), np.int64), np.empty(len(slab))
        count = _enter(slab.keys, chances, self._seed, self._bar, rows, priorities)
        best = _highest(priorities[:count], self._size + 1)
        return slab[rows[best]], priorities[best]

    def offer(self, entries: Entries) -> None:
        self._held.append(entries)
        self._count += len(entries[0])
        if self._count > 3 * self._size // 2:
            self._prune()

    def winners(self) -> Slab:
        slab, priorities = self._prune()
        tickets = np.empty(len(slab))
        _tickets(slab.keys, self._seed, tickets)
        if self._bar:
            boosts = np.maximum(1, self._bar / (priorities * tickets))
            slab = replace(slab, weights=slab.every_weight * boosts)
        return slab[tickets.argsort()]

    def _prune(self) -> Entries:
        slabs, priorities = zip(*self._held, strict=True)
        slab, ranks = Slab.joined(slabs), np.concatenate(priorities)
        if len(ranks) > self._size:
            best = _highest(ranks, self._size + 1)
            self._bar = max(self._bar, float(ranks[best[0]]))
            slab, ranks = slab[best[1:]], ranks[best[1:]]
        self._held, self._count = [(slab, ranks)], len(ranks)
        return slab, ranks


def _highest(values: Floats, count: int) -> Ints:
    """If there are so many, the least of them comes first."""
    return np.arange(len(values)) if len(values) < count else values.argpartition(-count)[-count:]


def sample(rows: Slabs, size: int, seed: int, metric: Measure | None = None) -> Slab:
    """Up to `size` rows, of those that have any weight.

    With a metric, half of the chances go by the squared distance from the mean (Bachem, Lucic
    and Krause 2018), so that the few far rows which decide a sum of squares are not missed.
    """
    lottery = Lottery(size, seed)
    spread = rows.spread if metric is not None and rows.rows > size else None
    variance = float(spread.variances.sum()) if spread else 0

    def enter(_: int, slab: Slab) -> Entries:
        if metric is None or spread is None or not variance:
            return lottery.entries(slab, slab.weights)
        squares = np.square(nearest(metric, slab.points, spread.means[None]).own)
        return lottery.entries(slab, slab.every_weight * (1 + squares / variance))

    for entries in rows.map(enter):
        lottery.offer(entries)
    return lottery.winners()


@kernel
def _enter(keys: Ints, chances: Floats, seed: int, bar: float, rows: Ints, found: Floats) -> int:
    count = 0
    for row in range(len(keys)):
        chance, ticket = weight_at(chances, row), uniform(seed, keys[row])
        if chance > 0.99 * bar * ticket:
            rows[count], found[count] = row, chance / ticket
            count += 1
    return count


@kernel
def _tickets(keys: Ints, seed: int, tickets: Floats) -> None:
    for row in range(len(keys)):
        tickets[row] = uniform(seed, keys[row])


def fingerprint(rows: Slabs, count: int) -> int:
    """Of the first `count` rows, with their keys and weights, in any order."""

    def of(start: int, slab: Slab) -> int:
        part = slab[: max(0, count - start)]
        return _fingerprint(part.keys, part.points.view(np.int64), part.weights.view(np.int64))

    return sum(rows.map(of)) % 2**63


@kernel
def _fingerprint(keys: Ints, words: Ints, weights: Ints) -> int:
    total = 0
    for row in range(len(keys)):
        inner = mixed(weights[row]) if len(weights) else 0
        for axis in range(words.shape[1]):
            inner += mixed(words[row, axis] + (axis + 1) * 0x61C8864680B583EB)
        total += mixed(inner ^ mixed(keys[row]))
    return total
