"""Searching a ledger's districts: for the pages near some boxes, and for a page to take a row."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.metrics import Chebyshev, Metric
from shoal.engine.probes import Found, Probes, Regions, closest, match_runs
from shoal.storage.index.directory import TooMany, boxes
from shoal.storage.live.ledger import Ledger, run_starts

_RUN = 32  # districts that are next to each other in the root, and so in space
_MOST_PAIRS = 1 << 18


class Pages(NamedTuple):
    """Those of some districts, one after another."""

    numbers: Ints
    districts: Ints
    sizes: Ints
    regions: Regions
    starts: Ints  # for each entry of the root, and then its end
    ends: Ints


class Directory:
    """As long as the ledger does not change. It raises `TooMany` rather than hold `most` bytes."""

    def __init__(self, ledger: Ledger, metric: Metric, most: int) -> None:
        self._ledger, self._metric, self._most, self._root = ledger, metric, most, ledger.root
        self._districts = _regions(self._root["lows"], self._root["highs"])
        self._edges = np.append(np.arange(0, len(self._root), _RUN), len(self._root))
        self._runs = _regions(
            np.minimum.reduceat(self._districts.lows, self._edges[:-1]),
            np.maximum.reduceat(self._districts.highs, self._edges[:-1]),
        )

    def near(self, lows: Floats, highs: Floats, reach: float) -> tuple[Pages, Ints]:
        """Some pages, and which of them are within reach of a box."""
        pages, pairs = self.pairs(lows, highs, reach)
        is_near = np.zeros(len(pages.numbers), bool)
        for found in pairs():
            is_near[found.items] = True
        return pages, np.flatnonzero(is_near)

    def pairs(
        self, lows: Floats, highs: Floats, reach: float
    ) -> tuple[Pages, Callable[[], Iterator[Found]]]:
        """Some pages, and a scan of each box with each of them in its reach, box after box."""
        probes, every = Probes(lows, highs, np.full(len(lows), reach)), np.arange(len(lows))
        runs = self._all(self._runs, probes, every, 0 * every, 0 * every + len(self._edges) - 1)
        edges = self._edges[runs.items], self._edges[runs.items + 1]
        queries, entries, _ = self._all(self._districts, probes, runs.queries, *edges)
        pages = self.pages(np.unique(entries))
        spans = queries, pages.starts[entries], pages.ends[entries]
        return pages, partial(self._matches, self._metric, pages.regions, probes, *spans)

    def homes(self, spots: Floats) -> tuple[Pages, Ints]:
        """Some pages, and for each spot the nearest page of the nearest district."""
        entries, _ = closest(Chebyshev(), self._districts, spots)
        pages, homes = self.pages(np.unique(entries)), np.empty(len(spots), np.int64)
        probes = Probes(spots, spots, np.full(len(spots), np.inf))
        spans = np.arange(len(spots)), pages.starts[entries], pages.ends[entries]
        for found in self._matches(Chebyshev(), pages.regions, probes, *spans):
            starts = run_starts(found.queries)
            least = np.minimum.reduceat(found.measures, starts[:-1]).repeat(np.diff(starts))
            best = found.chosen(found.measures == least)
            homes[best.queries] = best.items
        return pages, homes

    def pages(self, entries: Ints) -> Pages:
        """Of these ascending entries of the root."""
        pieces, counts = self.pieces(entries), self._root["pieces"][entries]
        firsts = run_starts(pieces["page"])[:-1]
        starts, ends = np.zeros((2, len(self._root)), np.int64)
        ends[entries] = np.searchsorted(firsts, counts.cumsum())
        starts[entries[1:]] = ends[entries[:-1]]
        return Pages(
            pieces["page"][firsts], self._root["district"][entries].repeat(counts)[firsts],
            np.add.reduceat(pieces["record"]["size"], firsts),
            _regions(pieces["lows"][firsts], pieces["highs"][firsts]), starts, ends,
        )  # fmt: skip

    def pieces(self, entries: Ints) -> Array:
        if self._root["pieces"][entries].sum() * self._ledger.piece_type.itemsize > self._most:
            raise TooMany
        return self._ledger.pieces(self._root["district"][entries])

    def _all(self, regions: Regions, probes: Probes, *runs: Ints) -> Found:
        found, count = [], 0
        for some in self._matches(self._metric, regions, probes, *runs):
            found.append(some.chosen(np.arange(len(some.items))))
            if (count := count + len(some.items)) * 64 > self._most:
                raise TooMany
        return Found.joined(found)

    def _matches(
        self, metric: Metric, regions: Regions, probes: Probes, *runs: Ints
    ) -> Iterator[Found]:
        _, starts, ends = runs
        for first, last in pairwise(run_starts((ends - starts).cumsum() // _MOST_PAIRS).tolist()):
            yield match_runs(metric, regions, probes, *(each[first:last] for each in runs))


def _regions(lows: Floats, highs: Floats) -> Regions:
    return boxes(lows, highs, np.empty(len(lows), np.int64)).regions
