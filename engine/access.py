"""How algorithms reach rows. Storage implements these protocols."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.jit import kernel
from shoal.engine.metrics import Ball
from shoal.engine.spill import Vector
lazy from shoal.engine.features import Space
lazy from shoal.engine.grouping import Keyed


class Rows(NamedTuple):
    """Prepared rows, column by column."""

    points: Floats  # one row each; with groups, the first axis is the group's
    numbers: Ints  # positions in the source
    weights: Floats | None

    def chosen(self, which: Mask | Ints) -> Rows:
        """A copy of some of the rows."""
        rows = np.flatnonzero(which) if which.dtype == bool else which
        weights = None if self.weights is None else self.weights[rows]
        return Rows(self.points.take(rows, axis=0), self.numbers[rows], weights)


def joined(blocks: Sequence[Rows]) -> Rows:
    """Several blocks of rows as one that is contiguous and writable, as kernels want it."""
    weights = [block.weights for block in blocks if block.weights is not None]
    return Rows(
        np.concatenate([block.points for block in blocks]),
        np.concatenate([block.numbers for block in blocks]),
        np.concatenate(weights) if weights else None,
    )


class Box(NamedTuple):
    low: Floats
    high: Floats


class Window(NamedTuple):
    """Rows can be neighbours only if, on each of some extents, their gap is within reach."""

    lows: Ints  # the axis on which a row's extent begins
    highs: Ints  # and the one on which it ends, which for a point is the same
    slacks: Floats  # to add to the reach
    reach: float

    def among(self, axes: Ints) -> Window:
        """The extents that lie on these axes."""
        kept = np.isin(self.lows, axes) & np.isin(self.highs, axes)
        return Window(self.lows[kept], self.highs[kept], self.slacks[kept], self.reach)

    def around(self, axes: Ints, lows: Floats, highs: Floats) -> Box:
        """For boxes on these axes: boxes that any page must meet, to hold a neighbour of theirs."""
        window = self.among(axes)
        below, above = (np.searchsorted(axes, side) for side in window[:2])
        low, high = np.full(lows.shape, -np.inf), np.full(highs.shape, np.inf)
        low[..., above] = np.nextafter(lows[..., below] - (self.reach + window.slacks), -np.inf)
        high[..., below] = np.nextafter(highs[..., above] + (self.reach + window.slacks), np.inf)
        return Box(low, high)


class Directory(NamedTuple):
    """Where each page's rows lie."""

    starts: Ints  # page i holds positions starts[i] to starts[i + 1] of the paged order
    axes: Ints  # the axes that the boxes cover
    lows: Floats
    highs: Floats


class Pages(Protocol):
    """The second access path: pages of nearby rows, found by region."""

    @property
    def directory(self) -> Directory: ...

    @property
    def tiles(self) -> Sequence[range]:
        """Runs of nearby pages, each small enough for one task."""

    def read(self, pages: Sequence[int]) -> Rows:
        """The rows of these pages, one after another."""

    def near(self, box: Box) -> Ints:
        """The pages whose boxes meet a box on the directory's axes, ascending."""


@dataclass
class OnePage:
    """Rows that fit in memory together."""

    rows: Rows

    @property
    def directory(self) -> Directory:
        everywhere = np.empty((1, 0))
        starts = np.array([0, len(self.rows.points)])
        return Directory(starts, np.empty(0, np.int64), everywhere, everywhere)

    @property
    def tiles(self) -> Sequence[range]:
        return [range(1)] if len(self.rows.points) else []

    def read(self, pages: Sequence[int]) -> Rows:
        return self.rows

    def near(self, box: Box) -> Ints:
        return np.zeros(1, np.int64)


class Buckets(NamedTuple):
    """The rows as a grid file divides them. Rows with one box may fill several pages."""

    lows: Floats  # [page, axis], cut back to the extent of the rows
    highs: Floats
    counts: Ints
    weights: Floats
    pages: Vector  # each source row's page, from 1; 0 if it is skipped


class Source(Protocol):
    """Prepared rows, in whichever arrangement an algorithm asks for."""

    @property
    def rows(self) -> int:
        """How many the source has, skipped ones included."""

    @property
    def bucket_rows(self) -> int:
        """How many fill a page of a stored index."""

    def scan(self) -> Iterable[Rows]:
        """The first access path: blocks in source order."""

    def pages(self, bytes_per_row: int) -> Pages:
        """In tiles that suit the budget."""

    def patches(self) -> tuple[int, Iterator[Rows]]:
        """The count of usable rows, and blocks of nearby ones that do not depend on the budget."""

    def buckets(self, size: int) -> Buckets:
        """Of at most `size` rows, none with two groups in it."""

    def touching(self, lows: Floats, highs: Floats) -> Iterator[Ints]:
        """Blocks of the (box, box) pairs that meet. Each has all those of the next boxes."""

    def keyed(self) -> Iterable[Keyed]:
        """A scan that gives keys too, and groups by their digests instead of on an axis."""

    def like(self, space: Space, rows: int, blocks: Callable[[], Iterable[Rows]]) -> Source:
        """A source of other rows."""


class Neighbours(Protocol):
    """Rows in memory, sorted so that a ball's rows can be found without listing them.

    Each question is asked of every row here about the rows of `other`: this same object, or one
    made from it by `select` or `alike`. Arrays follow their own side's sorted order.
    """

    ball: Ball
    order: Ints  # for each sorted row, its position in what this was made from

    def select(self, mask: Mask, *, is_last_use: bool = False) -> Self:
        """The chosen rows alone. On its last use, this object may give them its memory."""

    def alike(self, points: Floats) -> Self:
        """Other rows, which lie within a ball's radius of these rows' box."""

    def cliques(self) -> Ints:
        """A rising number from 0 for each row. Rows with one number are mutual neighbours."""

    def count(self, other: Self, weights: Ints, lack: Ints) -> None:
        """Subtract neighbours' weights from `lack`, until it is 0 or less. No weights mean ones."""

    def link(self, other: Self, units: Ints, other_units: Ints, parent: Ints) -> None:
        """Unite the units of each pair of neighbours. A clique's rows count as united already."""

    def nearest(self, other: Self) -> Ints:
        """Each row's nearest neighbour, ties to the smallest coordinates; -1 if it has none."""


def bounds(points: Floats) -> Box:
    """The smallest box around the points, ignoring NaN."""
    # Several rows at a time fill the vector registers when there are few axes.
    axes = points.shape[1]
    width = axes * max(1, 32 // axes)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    _bounds(points.ravel(), low, high)
    return Box(low.reshape(-1, axes).min(axis=0), high.reshape(-1, axes).max(axis=0))


@kernel
def _bounds(values: Floats, low: Floats, high: Floats) -> None:
    for start in range(0, len(values), len(low)):
        stretch = values[start : start + len(low)]
        for i in range(len(stretch)):
            low[i] = stretch[i] if stretch[i] < low[i] else low[i]
            high[i] = stretch[i] if stretch[i] > high[i] else high[i]
