"""The rows of a ledger that a batch of changes needs, read as they are asked for."""

from itertools import pairwise

import numpy as np

from shoal.engine import shadows
from shoal.engine.access import Rows
from shoal.engine.arrays import Array, Floats, Ints, spans
from shoal.engine.density import Density, fixed_weights
from shoal.engine.distinct import first_of_each, numbers_of
from shoal.engine.labels import is_core, part_of
from shoal.engine.metrics import Chebyshev, Euclidean
from shoal.engine.probes import Found
from shoal.engine.workspace import Workspace
from shoal.storage.index.directory import TooMany
from shoal.storage.live.directory import Directory, Pages
from shoal.storage.live.ledger import Cargo, Entries, Ledger, group_spots, run_starts
from shoal.storage.live.parts import Parts
from shoal.storage.page_format import DamagedPage, Kind

NO_PAGE = -1  # of an arrival, or of a portal


def most_rows(workspace: Workspace, cargo: Cargo) -> int:
    """That a region may hold, with all the work on them."""
    return workspace.fixed_bytes * 3 // 4 // (32 * cargo.space.axes + 16 * cargo.width + 100)


class Region:
    """Implements `incremental.Region`. It raises `TooMany` rather than outgrow the budget."""

    def __init__(
        self, workspace: Workspace, ledger: Ledger, parts: Parts, density: Density | None,
        arrivals: Entries, leaving: Ints, their_pages: Ints,
    ) -> None:  # fmt: skip
        self._workspace, self._ledger, self._parts, self._density = (
            workspace,
            ledger,
            parts,
            density,
        )
        cargo, metric = (
            ledger.cargo,
            density.ball.metric if density and not density.window else Chebyshev(),
        )
        self._room = room = min(
            most_rows(workspace, cargo),
            len(arrivals.ids) + 4 * cargo.page_rows * ledger.state.pages,
        )
        self._directory = Directory(ledger, metric, workspace.fixed_bytes // 8)
        self._entries = Entries(np.empty(room, np.int64), np.empty((room, cargo.width)))
        self._points = np.empty((room, cargo.space.axes))
        self._codes, self._pages = np.empty((2, room), np.int64)
        self._count = 0
        self._groups: dict[tuple[int, int], int] = {}
        self._spans: dict[int, tuple[int, int]] = {}  # of each page's rows here
        self.districts: dict[int, int] = {}  # of those pages

        self.arrived = self._add(arrivals, np.full(len(arrivals.ids), NO_PAGE))
        self._read(np.unique(their_pages).tolist())
        stored = self._entries.ids[len(self.arrived) : self._count]
        self.gone = len(self.arrived) + np.flatnonzero(np.isin(stored, leaving))
        if len(self.gone) != len(leaving):
            raise DamagedPage(Kind.ROWS, None, "lacks a row that the labels put there")
        pages, near = self._directory.near(*self._boxes(self.gone), 0)
        self._note(pages, near)

    @property
    def codes(self) -> Ints:
        return self._codes[: self._count]

    @property
    def entries(self) -> Entries:
        return self._entries.chosen(slice(self._count))

    @property
    def pages(self) -> Ints:
        return self._pages[: self._count]

    def rows(self, numbers: Ints) -> Rows:
        cargo = self._ledger.cargo
        weights = self._entries.cargo[numbers, cargo.space.features] if cargo.weighted else None
        return Rows(self._points.take(numbers, axis=0), numbers, weights)

    def near(self, numbers: Ints, stretch: float = 1) -> Ints:
        assert self._density is not None
        boxes, reach = self._boxes(numbers), self._density.ball.radius * stretch
        if (window := self._density.window) is not None:
            points = self._points.take(numbers, axis=0)
            extent = (points[:, window.highs] - points[:, window.lows]).max(initial=0)
            wider = window.reach * stretch + extent * (stretch - 1)
            window = window._replace(reach=wider, slacks=window.slacks * stretch)
            boxes, reach = window.around(self._ledger.axes, *boxes), 0
        rows = self.of_pages(self._load(*self._directory.near(*boxes, reach)))
        return np.concatenate([self.arrived, rows])

    def affected(self) -> Ints:
        """First the pages next to each change, and then those that their rows do not shadow."""
        density, cargo, changed = (
            self._density,
            self._ledger.cargo,
            np.append(self.arrived, self.gone),
        )
        assert density is not None
        radius, first_axis = density.ball.radius, int(cargo.space.grouped)
        is_plain = type(density.ball.metric) is Euclidean and density.window is None
        if not is_plain or len(self._ledger.axes) < cargo.space.axes:
            return self.near(changed)
        distinct = changed[first_of_each(self._points[changed])]
        spots = self.spots(distinct)
        pages, pairs = self._directory.pairs(spots, spots, radius)
        sides = (pages.regions.highs - pages.regions.lows)[:, first_axis:].max(axis=1)
        share = (2 * density.min_samples / cargo.page_rows) ** (1 / cargo.space.dimensions)
        reaches, inner = np.minimum(share * sides, radius / 2), []
        for found in pairs():
            inner.append(found.chosen(found.measures <= reaches[found.items]))
            if sum(len(each.items) for each in inner) > most_rows(self._workspace, cargo):
                raise TooMany
        queries, items, _ = Found.joined(inner)
        which, places = np.unique(items, return_inverse=True)
        runs = np.array([self._spans[page] for page in self._load(pages, which).tolist()], np.int64)

        weights = np.ones(self._count, np.int64)
        if cargo.weighted:
            weights = fixed_weights(
                self.entries.cargo[:, cargo.space.features], density.min_samples
            )
        weights[changed] = 0
        near = shadows.Surroundings(
            self._points, weights, distinct, np.searchsorted(queries, np.arange(len(distinct) + 1)),
            runs.reshape(-1, 2)[places], first_axis, radius,
            int(density.needs(1, weighted=cargo.weighted)[0]),
        )  # fmt: skip
        is_exposed, room = np.zeros(len(sides), bool), np.empty(shadows.MOST_WITNESSES, np.int64)
        is_exposed[which] = True
        for found in pairs():
            shadows.mark_exposed(near, pages.regions, found, room, is_exposed)
        return np.append(self.arrived, self.of_pages(self._load(pages, np.flatnonzero(is_exposed))))

    def of_pages(self, pages: Ints) -> Ints:
        """The rows of pages that were read, ascending, but for those that are gone."""
        edges = np.array(sorted(map(self._spans.__getitem__, pages.tolist())), np.int64)
        rows = spans(*edges.reshape(-1, 2).T)
        places = np.searchsorted(rows, self.gone)
        places = places[places < len(rows)]
        return np.delete(rows, places[rows[places] == self.gone[: len(places)]])

    def homes(self) -> Ints:
        """A page for each arrival, which is then read."""
        pages, homes = self._directory.homes(self.spots(self.arrived))
        self._load(pages, np.unique(homes))
        return np.asarray(pages.numbers[homes])

    def spots(self, numbers: Ints) -> Floats:
        spots = self._points.take(numbers, axis=0).take(self._ledger.axes, axis=1)
        if self._ledger.cargo.space.grouped:
            spots[:, 0] = group_spots(self._entries.cargo[numbers])
        return spots

    def portals(self, heads: Ints, lost: Ints) -> tuple[Ints, Ints]:
        """A district that loses rows now has no sketch to trust, and gives all its rows."""
        ledger, parts = self._ledger, self._parts.members(heads)
        entries = np.flatnonzero(np.isin(ledger.root["district"], self._parts.districts(parts)))
        losing = [self.districts[page] for page in np.unique(self._pages[lost]).tolist()]
        is_losing = np.isin(ledger.root["district"][entries], losing)
        pages = self._directory.pages(entries[is_losing])
        rows = [self.of_pages(self._load(pages, np.arange(len(pages.numbers))))]
        pairs, entries = [np.empty((0, 2), np.int64)], entries[~is_losing]
        self._sketch(entries[ledger.root["is_sketched"][entries] == 0])
        for sketch, districts in ledger.read(
            ledger.root["district"][entries].tolist(), Kind.LOCATOR
        ):
            own = np.flatnonzero(is_core(sketch.codes) & np.isin(part_of(sketch.codes), parts))
            rows.append(self._add(sketch.chosen(own), np.full(len(own), NO_PAGE)))
            pieces, firsts = numbers_of(np.column_stack([districts[own], sketch.ids[own]]))
            pairs.append(np.column_stack([rows[-1], rows[-1][firsts[pieces]]]))
        return np.concatenate(rows), np.concatenate(pairs)

    def _sketch(self, entries: Ints) -> None:
        """Those of districts that have changed since they were last asked for."""
        ledger, root = self._ledger, self._ledger.root.copy()
        assert self._density is not None
        for entry in entries[:, None]:
            reads = [rows for rows, _ in ledger.read(self._directory.pages(entry).numbers.tolist())]
            district = Entries(*map(np.concatenate, zip(*reads, strict=True)))
            sketch = ledger.sketch(self._workspace, self._density, district)
            ledger.write_sketch(int(root["district"][entry[0]]), sketch)
            root["is_sketched"][entry] = 1
        if len(entries):
            ledger.save_root(root)

    def _boxes(self, numbers: Ints) -> tuple[Floats, Floats]:
        """One around those that are in each page."""
        numbers = np.sort(numbers)
        pages, spots = self._pages[numbers], self.spots(numbers)
        starts = run_starts(np.where(pages == NO_PAGE, ~numbers, pages))[:-1]
        return np.minimum.reduceat(spots, starts), np.maximum.reduceat(spots, starts)

    def _note(self, pages: Pages, which: Ints) -> None:
        found = zip(pages.numbers[which].tolist(), pages.districts[which].tolist(), strict=True)
        self.districts.update(found)

    def _load(self, pages: Pages, which: Ints) -> Ints:
        self._note(pages, which)
        numbers = pages.numbers[which]
        is_new = np.array([page not in self._spans for page in numbers.tolist()], bool)
        if self._count + pages.sizes[which][is_new].sum() > self._room:
            raise TooMany
        self._read(np.sort(numbers[is_new]).tolist())
        return np.asarray(numbers)

    def _read(self, pages: list[int]) -> None:
        for entries, homes in self._ledger.read(pages):
            starts = run_starts(homes)
            edges = pairwise((self._count + starts).tolist())
            self._spans.update(zip(homes[starts[:-1]].tolist(), edges, strict=True))
            self._add(entries, homes)
            self._workspace.progress.advance(0)

    def _add(self, entries: Entries, pages: Ints) -> Ints:
        start, end = self._count, self._count + len(pages)
        if end > self._room:
            raise TooMany
        block = self._ledger.cargo.block(entries.cargo)
        groups = None if block.groups is None else self._numbered(block.groups)
        self._points[start:end] = self._ledger.cargo.points(block, groups)
        self._entries.ids[start:end], self._entries.cargo[start:end] = entries
        self._codes[start:end], self._pages[start:end], self._count = entries.codes, pages, end
        return np.arange(start, end)

    def _numbered(self, digests: Array) -> Ints:
        numbers, firsts = numbers_of(digests)
        known = self._groups
        found = [known.setdefault((a, b), len(known)) for a, b in digests[firsts].tolist()]
        return np.array(found, np.int64)[numbers]
