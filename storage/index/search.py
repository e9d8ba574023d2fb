"""Range, box and nearest-neighbour queries on a stored index, any number at a time.

The directory pairs queries with pages. Then each page is read once for all its queries.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shoal.engine import probes
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.features import boxes_around, eastward
from shoal.engine.metrics import Chebyshev, Metric
from shoal.engine.options import LARGEST
from shoal.engine.probes import Found, Probes
from shoal.storage.index.directory import TooMany
from shoal.storage.index.stored import Loaded, StoredIndex

_MOST_PAIRS = 1 << 21
_ROUNDING = 1e-15  # of a unit vector's coordinates


class Hits(NamedTuple):
    """Query i found rows starts[i] to starts[i + 1]."""

    starts: Ints
    ids: Ints
    distances: Floats


def within(index: StoredIndex, values: Floats, distance: float | str) -> Hits:
    ball, points = index.space.ball(distance, index.state.p), index.points(values)
    asked = Probes(points, points, np.full(len(points), ball.radius))
    hits = _in_halves(lambda part: _gathered(index, part, ball.metric, ball.limit), asked)
    return hits._replace(distances=index.space.distances(ball.metric.root(hits.distances)))


def inside(index: StoredIndex, lows: Floats, highs: Floats) -> Hits:
    """Boxes are closed, and in the columns' own units. On the globe they run from west to east."""
    far = np.array([180, 90]) if index.space.on_globe else LARGEST
    lows, highs = (np.where(np.isinf(each), np.copysign(far, each), each) for each in (lows, highs))

    def accepts(queries: Ints, values: Floats) -> Mask:
        low, high = lows[queries], highs[queries]
        is_inside = (low <= values) & (values <= high)
        if index.space.on_globe:
            is_inside[:, 0] = (values[:, 0] - low[:, 0]) % 360 <= eastward(low[:, 0], high[:, 0])
        return np.asarray(is_inside.all(axis=1))

    asked, is_projected = Probes(lows, highs, np.zeros(len(lows))), index.space.is_projected
    if is_projected:
        everywhere = np.ones((len(lows), index.space.axes))
        corners = boxes_around(lows, highs) if index.space.on_globe else (-everywhere, everywhere)
        asked = Probes(corners[0] - _ROUNDING, corners[1] + _ROUNDING, asked.reaches)
    test = accepts if is_projected else None
    return _in_halves(lambda part: _gathered(index, part, Chebyshev(), 0.0, test), asked)


def nearest(index: StoredIndex, values: Floats, count: int) -> Hits:
    """Nearest first, with ties to the lower id."""
    points, count = index.points(values), min(count, index.state.rows)
    asked = Probes(points, points, np.zeros(len(points)))
    hits = _in_halves(lambda part: _nearest(index, part.probes.lows, count), asked)
    return hits._replace(distances=index.space.distances(index.metric.root(hits.distances)))


class _Part(NamedTuple):
    """Some of a batch's queries."""

    probes: Probes
    first: int


def _in_halves(answer: Callable[[_Part], Hits], asked: Probes, first: int = 0) -> Hits:
    """Where little is pruned, a batch's pairs with pages would not fit in memory."""
    try:
        return answer(_Part(asked, first))
    except TooMany:
        half = len(asked.reaches) // 2
    left = _in_halves(answer, Probes(*(column[:half] for column in asked)), first)
    right = _in_halves(answer, Probes(*(column[half:] for column in asked)), first + half)
    starts = np.append(left.starts, right.starts[1:] + left.starts[-1])
    return Hits(starts, np.append(left.ids, right.ids), np.append(left.distances, right.distances))


def _visits(index: StoredIndex, pairs: Found) -> Iterator[tuple[probes.Pages, Loaded]]:
    """The pages of (query, page) pairs, a few at a time."""
    order = pairs.items.argsort()
    queries, pages = pairs.queries[order], pairs.items[order]
    firsts = np.flatnonzero(np.diff(pages, prepend=-1))
    bounds, step = np.append(firsts, len(pages)), index.pages_per_read
    spans = [bounds[at : at + step + 1] for at in range(0, len(firsts), step)]
    reads = index.load_each([pages[edges[:-1]].tolist() for edges in spans])
    for edges, loaded in zip(spans, reads, strict=True):
        coords = np.ascontiguousarray(index.points(loaded.values).T)
        which = np.arange(len(edges) - 1).repeat(np.diff(edges))
        room = np.empty(np.diff(loaded.starts).max())
        own = queries[edges[0] : edges[-1]]
        yield probes.Pages(coords, loaded.ids, loaded.starts, own, which, room), loaded


def _gathered(
    index: StoredIndex, part: _Part, metric: Metric, limit: float,
    accepts: Callable[[Ints, Floats], Mask] | None = None,
) -> Hits:  # fmt: skip
    asked, found = part.probes, []
    counts = np.zeros(len(asked.reaches), np.int64)
    for pages, loaded in _visits(index, index.directory.candidates(asked, _MOST_PAIRS)):
        for hits in probes.scan_within(metric, asked, pages, limit):
            if accepts is not None:
                hits = hits.chosen(accepts(hits.queries + part.first, loaded.values[hits.items]))
            found.append(Found(hits.queries.copy(), loaded.ids[hits.items], hits.measures.copy()))
            probes.tally(hits.queries, counts)
    starts = np.append(0, counts.cumsum())
    whole, ends = (
        Hits(starts, np.empty(starts[-1], np.int64), np.empty(starts[-1])),
        starts[:-1].copy(),
    )
    while found:
        probes.gather(found.pop(), ends, whole.ids, whole.distances)
    return whole


def _nearest(index: StoredIndex, points: Floats, count: int) -> Hits:
    """Each query takes its pages in order of their least distance, more with each round.

    It is done when no page is left within its count-th distance. Until it has that many rows, its
    reach grows.
    """
    size = len(points)
    totals, ids = np.full((size, count), np.inf), np.full((size, count), np.iinfo(np.int64).max)
    reaches, seen = np.zeros(size), np.empty(0, np.int64)
    step = index.state.spacing * count ** (1 / index.space.dimensions) / 4
    active, quota = np.arange(size if count else 0), math.ceil(count / index.state.capacity)
    while len(active):
        asked = Probes(points[active], points[active], reaches[active])
        places, pages, gaps = index.directory.candidates(asked, _MOST_PAIRS)
        pairs = Found(active[places], pages, gaps)
        pairs = pairs.chosen(~np.isin(pairs.items * size + pairs.queries, seen, assume_unique=True))
        pairs = pairs.chosen(np.lexsort([pairs.measures, pairs.queries]))
        is_taken = (
            np.arange(len(pairs.items)) - np.searchsorted(pairs.queries, pairs.queries) < quota
        )
        taken, has_more = pairs.chosen(is_taken), np.zeros(size, bool)
        has_more[pairs.queries[~is_taken]] = True
        seen = np.append(seen, taken.items * size + taken.queries)
        for visit, _ in _visits(index, taken):
            probes.scan_nearest(index.metric, Probes(points, points, reaches), visit, totals, ids)
        worst = index.metric.root(totals[:, 0])
        active = active[(has_more | (worst > reaches))[active]]
        with np.errstate(over="ignore"):
            wider = np.where(has_more, reaches, np.maximum(4 * reaches, step))
        reaches, quota = np.where(worst < np.inf, worst, wider), 4 * quota
    order = np.lexsort([ids, totals])
    found, measures = (np.take_along_axis(each, order, axis=1).ravel() for each in (ids, totals))
    return Hits(np.arange(size + 1) * count, found, measures)
