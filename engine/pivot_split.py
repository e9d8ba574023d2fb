"""Cutting rows into tight balls. In many dimensions no single axis separates clusters, but the
line between two distant rows does."""

from collections.abc import Iterator

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.shuffle import Router

_ROUNDS = 4


def _along(points: Floats, direction: Floats) -> Floats:
    return np.asarray(np.einsum("ij,j->i", points, direction))


def _cut(points: Floats) -> tuple[Floats, float] | None:
    """A direction and a place on it that two-means would cut at; None if the rows are equal."""
    offsets = points - points[0]
    scale = np.abs(offsets).max()
    if not scale:
        return None
    offsets /= scale
    direction = offsets[np.einsum("ij,ij->i", offsets, offsets).argmax()]
    left_sizes = np.arange(1, len(points))
    for round_ in range(_ROUNDS):
        places = _along(offsets, direction)
        order = places.argsort(kind="stable")
        sums = np.cumsum(places[order] - places.mean())[:-1]
        size = 1 + int((sums**2 / (left_sizes * left_sizes[::-1])).argmax())
        if round_ + 1 < _ROUNDS:
            direction = offsets[order[size:]].mean(axis=0) - offsets[order[:size]].mean(axis=0)
    fence = _along(points[order[size - 1 : size + 1]], direction).mean()
    return direction, float(fence)


def ball_parts(points: Floats, most: int) -> tuple[Ints, Ints]:
    """An order of the rows, and the starts in it of parts of at most `most` rows, and the end."""

    def parts() -> Iterator[Ints]:
        pending = [np.arange(len(points))]
        while pending:
            rows = pending.pop()
            if len(rows) <= most:
                yield rows
                continue
            cut = _cut(points[rows[:: max(1, len(rows) // 256)]])
            places = _along(points[rows], cut[0]) - cut[1] if cut else np.zeros(len(rows))
            # Neither side may be tiny, or outliers would be peeled off one at a time.
            least = max(1, len(rows) // 32, most // 8)
            size = (
                int(np.clip((places < 0).sum(), least, len(rows) - least))
                if cut
                else len(rows) // 2
            )
            right, left = np.split(rows[places.argsort(kind="stable")], [size])[::-1]
            pending += [right, left]

    found = list(parts())
    return np.concatenate(found), np.cumsum([0, *map(len, found)])


def plan_balls(sample: Floats, axes: int, shares: int) -> Router:
    """A router drawn from a sample. Rows that are equal on the axes are cut on the last column."""
    cuts: list[tuple[int, slice, Floats, float]] = []  # each makes a new share from part of one
    members = [sample]
    while len(members) < shares:
        share = max(range(len(members)), key=lambda each: len(members[each]))
        rows = members[share]
        for columns in (slice(axes), slice(-1, None)):
            cut = _cut(rows[:, columns])
            beyond = _along(rows[:, columns], cut[0]) > cut[1] if cut else np.zeros(1, bool)
            if cut and beyond.any() and not beyond.all():
                cuts.append((share, columns, *cut))
                members[share] = rows[~beyond]
                members.append(rows[beyond])
                break
        else:
            break

    def route(rows: Floats) -> Ints:
        found = np.zeros(len(rows), np.int64)
        for new, (share, columns, direction, fence) in enumerate(cuts, 1):
            inside = np.flatnonzero(found == share)
            found[inside[_along(rows[inside, columns], direction) > fence]] = new
        return found

    return route
