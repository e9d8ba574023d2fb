"""The kernels of a search: which of a directory's regions a query reaches, and which rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.metrics import Metric, fold, root

SLACK = 1e-9  # regions are judged generously; rows, exactly


class Regions(NamedTuple):
    """Each holds the points within a radius of a box: a plain box, or a ball about a point."""

    lows: Floats
    highs: Floats
    radii: Floats


class Probes(NamedTuple):
    """Each asks for what is within a reach of a box. For a point, the corners are equal."""

    lows: Floats
    highs: Floats
    reaches: Floats


class Found(NamedTuple):
    """Room for (query, item, measure) triples."""

    queries: Ints
    items: Ints
    measures: Floats

    @classmethod
    def room(cls, size: int) -> Found:
        return cls(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))

    @classmethod
    def joined(cls, parts: list[Found]) -> Found:
        return cls(*map(np.concatenate, zip(cls.room(0), *parts, strict=True)))

    def chosen(self, which: Ints | slice | np.ndarray) -> Found:
        return Found(self.queries[which], self.items[which], self.measures[which])


class Cells(NamedTuple):
    """A grid file's directory. With no scales, every region is tried."""

    scales: Floats  # [axis, line]: where cells meet, ascending, padded with infinity
    strides: Ints
    regions: Ints  # the first region of each cell
    runs: Ints  # for each region, how many regions from it on share its box


NO_CELLS = Cells(np.empty((0, 0)), *np.empty((3, 0), np.int64))


def match(metric: Metric, regions: Regions, cells: Cells, probes: Probes, queries: Ints) -> Found:
    """(place in `queries`, region, least distance) for each region that a probe reaches."""
    parts, done = [], 0
    marks, span = np.full(len(regions.radii), -1), np.empty((3, len(cells.strides)), np.int64)
    while done < len(queries):
        found = Found.room(4 * len(queries) + 2 * len(regions.radii))
        count, done = _match(metric, regions, cells, probes, queries, done, marks, span, found)
        parts.append(found.chosen(slice(count)))
    return parts[0] if len(parts) == 1 else Found.joined(parts)


def match_runs(
    metric: Metric, regions: Regions, probes: Probes, queries: Ints, starts: Ints, ends: Ints
) -> Found:
    """`match`, where each of `queries` tries only its own run of the regions."""
    found = Found.room(int((ends - starts).sum()))
    return found.chosen(slice(_match_runs(metric, regions, probes, queries, starts, ends, found)))


@kernel
def _match_runs(
    metric: Metric, regions: Regions, probes: Probes, queries: Ints, starts: Ints, ends: Ints,
    found: Found,
) -> int:  # fmt: skip
    count = 0
    for place, query in enumerate(queries):
        for region in range(starts[place], ends[place]):
            count = _try(metric, regions, region, probes, query, query, found, count)
    return count


@inline
def _total(metric: Metric, probes: Probes, query: int, regions: Regions, region: int) -> float:
    total = 0.0
    for axis in range(regions.lows.shape[1]):
        below = regions.lows[region, axis] - probes.highs[query, axis]
        above = probes.lows[query, axis] - regions.highs[region, axis]
        total = fold(metric, total, max(below, above, 0.0))
    return total


@inline
def _try(
    metric: Metric, regions: Regions, region: int, probes: Probes, query: int, place: int,
    found: Found, count: int,
) -> int:  # fmt: skip
    total, radius = _total(metric, probes, query, regions, region), regions.radii[region]
    if total <= fold(metric, 0.0, (probes.reaches[query] + radius) * (1 + SLACK)):
        found.queries[count], found.items[count] = place, region
        found.measures[count] = max(root(metric, total) * (1 - SLACK) - radius, 0.0)
        count += 1
    return count


@kernel
def _match(
    metric: Metric, regions: Regions, cells: Cells, probes: Probes, queries: Ints, first: int,
    marks: Ints, span: Ints, found: Found,
) -> tuple[int, int]:  # fmt: skip
    """Stops when `found` may have no room for another query. Returns (found, queries done)."""
    count, axes = 0, len(cells.strides)
    for place in range(first, len(queries)):
        query = queries[place]
        if count + len(regions.radii) > len(found.items):
            return count, place
        if not axes:
            for region in range(len(regions.radii)):
                count = _try(metric, regions, region, probes, query, place, found, count)
            continue
        reach, cell = probes.reaches[query] * (1 + SLACK), 0
        for axis in range(axes):
            low, high = probes.lows[query, axis], probes.highs[query, axis]
            span[0, axis] = span[1, axis] = _place(
                cells.scales[axis], low - reach - abs(low) * 1e-15
            )
            span[2, axis] = _place(cells.scales[axis], high + reach + abs(high) * 1e-15)
            cell += span[0, axis] * cells.strides[axis]
        axis = 0
        while axis >= 0:
            start = cells.regions[cell]
            if marks[start] != place:
                marks[start] = place
                for region in range(start, start + cells.runs[start]):
                    count = _try(metric, regions, region, probes, query, place, found, count)
            axis = axes - 1  # on to the next cell of the span, as an odometer turns
            while axis >= 0 and span[1, axis] == span[2, axis]:
                cell -= (span[1, axis] - span[0, axis]) * cells.strides[axis]
                span[1, axis] = span[0, axis]
                axis -= 1
            if axis >= 0:
                span[1, axis] += 1
                cell += cells.strides[axis]
    return count, len(queries)


@inline
def _place(scale: Floats, value: float) -> int:
    """How many of a scale's lines are at or below a value."""
    low, high, value = 0, len(scale), min(value, 1e308)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if scale[middle] <= value else (low, middle)
    return low


def closest(metric: Metric, regions: Regions, points: Floats) -> tuple[Ints, Floats]:
    """For each point, the region whose box is nearest, and the distance to that box."""
    found = Found.room(len(points))
    points = np.ascontiguousarray(points)
    _closest(metric, regions, Probes(points, points, found.measures), found)
    return found.items, found.measures


@kernel
def _closest(metric: Metric, regions: Regions, probes: Probes, found: Found) -> None:
    for query in range(len(probes.lows)):
        best, least = 0, np.inf
        for region in range(len(regions.radii)):
            total = _total(metric, probes, query, regions, region)
            if total < least:
                best, least = region, total
        found.items[query], found.measures[query] = best, root(metric, least)


class Pages(NamedTuple):
    """Some pages' rows, axis by axis, and the (query, page) pairs to try on them."""

    coords: Floats
    ids: Ints
    starts: Ints
    queries: Ints
    pages: Ints
    totals: Floats  # room for one page's


@inline
def _measure(metric: Metric, probes: Probes, pages: Pages, pair: int) -> tuple[int, int]:
    """Fill `pages.totals` for a pair. Returns where its page starts, and its size."""
    query, start = pages.queries[pair], pages.starts[pages.pages[pair]]
    size, totals = pages.starts[pages.pages[pair] + 1] - start, pages.totals
    for row in range(size):
        totals[row] = 0.0
    for axis in range(len(pages.coords)):
        values, low, high = (
            pages.coords[axis][start:],
            probes.lows[query, axis],
            probes.highs[query, axis],
        )
        for row in range(size):
            gap = values[row] - (
                low if values[row] < low else high if values[row] > high else values[row]
            )
            totals[row] = fold(metric, totals[row], gap)
    return start, size


def scan_within(metric: Metric, probes: Probes, pages: Pages, limit: float) -> Iterator[Found]:
    """(query, row, total) for each row within `limit`. Each part overwrites the last."""
    found, done = Found.room((min(len(pages.queries), 128) + 1) * len(pages.totals) + 1), 0
    while done < len(pages.queries):
        count, done = _scan_within(metric, probes, pages, limit, done, found)
        yield found.chosen(slice(count))


@kernel
def _scan_within(
    metric: Metric, probes: Probes, pages: Pages, limit: float, first: int, found: Found
) -> tuple[int, int]:
    count = 0
    for pair in range(first, len(pages.queries)):
        if count + len(pages.totals) >= len(found.items):
            return count, pair
        start, size = _measure(metric, probes, pages, pair)
        before = count
        for row in range(size):
            found.items[count], found.measures[count] = start + row, pages.totals[row]
            count += pages.totals[row] <= limit
        for hit in range(before, count):
            found.queries[hit] = pages.queries[pair]
    return count, len(pages.queries)


@kernel
def scan_nearest(metric: Metric, probes: Probes, pages: Pages, totals: Floats, ids: Ints) -> None:
    """Each query's row of `totals` and `ids` is a heap of its nearest rows, the worst on top."""
    width = totals.shape[1]
    for pair in range(len(pages.queries)):
        start, size = _measure(metric, probes, pages, pair)
        heap, names = totals[pages.queries[pair]], ids[pages.queries[pair]]
        for row in range(size):
            total, name = pages.totals[row], pages.ids[start + row]
            if total > heap[0] or (total == heap[0] and name > names[0]):
                continue
            at = 0
            while 2 * at + 1 < width:
                child = 2 * at + 1
                if child + 1 < width and _is_worse(
                    heap, names, child + 1, heap[child], names[child]
                ):
                    child += 1
                if not _is_worse(heap, names, child, total, name):
                    break
                heap[at], names[at], at = heap[child], names[child], child
            heap[at], names[at] = total, name


@inline
def _is_worse(heap: Floats, names: Ints, at: int, total: float, name: int) -> bool:
    return bool((heap[at] > total) | ((heap[at] == total) & (names[at] > name)))


@kernel
def tally(queries: Ints, counts: Ints) -> None:
    for query in queries:
        counts[query] += 1


@kernel
def gather(found: Found, ends: Ints, ids: Ints, totals: Floats) -> None:
    """Move hits to their queries' places, where `ends` says how far each is filled."""
    for hit in range(len(found.items)):
        at = ends[found.queries[hit]]
        ids[at], totals[at] = found.items[hit], found.measures[hit]
        ends[found.queries[hit]] = at + 1
