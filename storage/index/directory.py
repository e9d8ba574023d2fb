"""What the three kinds of directory share. Each is a tree of nodes whose entries are regions.

Rows reach a directory as a matrix that begins with the point. The other columns are cargo, and
the last is never repeated.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.metrics import Metric
from shoal.engine.probes import NO_CELLS, Cells, Found, Probes, Regions, match
from shoal.engine.shuffle import Scan
from shoal.engine.spill import grouped
from shoal.engine.workspace import Workspace
from shoal.storage.page_format import DamagedPage, Kind
from shoal.storage.page_store import BufferPool

MOST_AXES = 8  # that boxes cover
EMPTY = -1  # a target that is neither a page (0 or more) nor a node (see `child`)

_PATCH_BYTES = 4 << 20

type Sink = Callable[[Floats, Ints], Ints]  # writes runs of a matrix's rows as pages, by id


class Shape(NamedTuple):
    width: int  # the axes of a point
    axes: Ints  # those that regions cover
    capacity: int  # rows in a page
    metric: Metric
    grouped: bool = False


class Node(NamedTuple):
    regions: Regions
    targets: Ints
    cells: Cells = NO_CELLS

    def chosen(self, which: Any) -> Node:
        lows, highs, radii = self.regions
        return Node(Regions(lows[which], highs[which], radii[which]), self.targets[which])


class PageEditor(Protocol):
    """Changes data pages for a directory, and keeps track of where each row is."""

    def prefetch(self, pages: Ints) -> None: ...

    def get(self, page: int) -> Floats: ...

    def append(self, page: int, rows: Floats) -> None: ...

    def add(self, rows: Floats, starts: Ints) -> Ints: ...

    def take(self, page: int) -> Floats:
        """Remove a page, and give its rows."""


class TooMany(Exception):
    """Ask again with fewer queries."""


def child(node: Any) -> Any:
    """The target for a node, and the node of such a target."""
    return -2 - node


def boxes(lows: Floats, highs: Floats, targets: Ints) -> Node:
    corners = (np.array(corner, np.float64, order="C") for corner in (lows, highs))
    return Node(Regions(*corners, np.zeros(len(targets))), targets)  # type: ignore[call-arg]


def stacked(nodes: list[Node], axes: int) -> Node:
    """The entries of several nodes."""
    nodes = [boxes(np.empty((0, axes)), np.empty((0, axes)), np.empty(0, np.int64)), *nodes]
    regions = Regions(*map(np.concatenate, zip(*(node.regions for node in nodes), strict=True)))
    return Node(regions, np.concatenate([node.targets for node in nodes]))


def patch_rows(columns: int) -> int:
    """How many rows are arranged in memory at once. It shapes pages, so it ignores the budget."""
    return max(256, _PATCH_BYTES // (8 * columns))


class Directory(ABC):
    """`state` is kept by the owner, and must hold nothing but JSON."""

    def __init__(self, pool: BufferPool, shape: Shape, state: dict[str, Any]) -> None:
        self.pool, self.shape, self.state = pool, shape, state

    def __getstate__(self) -> dict[str, Any]:
        """A copy only arranges rows."""
        return {"shape": self.shape}

    @abstractmethod
    def bulk_load(self, workspace: Workspace, rows: Scan, sink: Sink) -> None:
        """Pack rows into pages, and build the nodes over them."""

    @abstractmethod
    def insert(self, editor: PageEditor, rows: Floats) -> None:
        """Put rows in pages, which split when they overflow."""

    @abstractmethod
    def shrink(self, editor: PageEditor, sparse: dict[int, Floats]) -> None:
        """Merge or dissolve pages that have few rows left, each given with a point it held."""

    @abstractmethod
    def decode(self, body: memoryview) -> Node: ...

    def node(self, number: int) -> Node:
        return self.decode(self.pool.read(Kind.NODE, number))

    def project(self, points: Floats) -> Floats:
        """Points as the regions see them."""
        return points.take(self.shape.axes, axis=1)

    def candidates(self, probes: Probes, most: int | None = None) -> Found:
        """(query, page, least distance) for each page that may hold a row in a probe's reach."""
        probes = Probes(self.project(probes.lows), self.project(probes.highs), probes.reaches)
        count, found = len(probes.reaches), []
        level = [(self.state["root"], np.arange(count), np.zeros(count))]
        held = 0
        while level:
            self.pool.prefetch(Kind.NODE, [number for number, *_ in level[-64:]])
            visits, level = level[-64:], level[:-64]
            for number, queries, floors in visits:
                node = self.node(number)
                places, entries, gaps = match(
                    self.shape.metric, node.regions, node.cells, probes, queries
                )
                hits = Found(
                    queries[places], node.targets[entries], np.maximum(gaps, floors[places])
                )
                found.append(hits.chosen(hits.items >= 0))
                held += len(entries)
                if most is not None and held > most and count > 1:
                    raise TooMany
                inner = np.flatnonzero(hits.items < EMPTY)
                for entry, rows in grouped(entries[inner]):
                    below = hits.chosen(inner[rows])
                    level.append((child(int(node.targets[entry])), below.queries, below.measures))
        return Found.joined(found)

    def walk(
        self, on_damage: Callable[[DamagedPage], None] | None = None
    ) -> Iterator[tuple[int, Node, Node]]:
        """Each node's number, its entries for pages, and the entries that lead to it."""
        axes = len(self.shape.axes)
        pending = [(self.state["root"], stacked([], axes))]
        while pending:
            number, path = pending.pop()
            try:
                node = self.node(number)
            except DamagedPage as damage:
                if on_damage is None:
                    raise
                on_damage(damage)
                continue
            yield number, node.chosen(node.targets >= 0), path
            for entry in np.flatnonzero(node.targets < EMPTY)[::-1]:
                below = stacked([path, node.chosen([entry])], axes)
                pending.append((child(int(node.targets[entry])), below))

    def leaves(self, axes: int | None = None) -> Node:
        """The entry of every page, on all the axes or only the first few."""
        found = []
        for _, ((lows, highs, radii), targets, _), _ in self.walk():
            found.append(
                Node(Regions(lows[:, :axes].copy(), highs[:, :axes].copy(), radii), targets)
            )
        return stacked(found, len(self.shape.axes[:axes]))

    def new_node(self) -> int:
        number: int = self.state.get("nodes", 0)
        self.state["nodes"] = number + 1
        return number

    def path_to(self, page: int, point: Floats) -> list[tuple[int, int]]:
        """The (node, entry) pairs from the root to a page whose region holds a point."""
        spot = self.project(point[None])
        probe, only = Probes(spot, spot, np.zeros(1)), np.zeros(1, np.int64)
        pending: list[tuple[int, list[tuple[int, int]]]] = [(self.state["root"], [])]
        while pending:
            number, path = pending.pop()
            node = self.node(number)
            for entry in match(
                self.shape.metric, node.regions, node.cells, probe, only
            ).items.tolist():
                if node.targets[entry] == page:
                    return [*path, (number, entry)]
                if node.targets[entry] < EMPTY:
                    pending.append((child(int(node.targets[entry])), [*path, (number, entry)]))
        raise DamagedPage(Kind.ROWS, page, "is not where the directory says")
