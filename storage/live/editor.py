"""Writing a region's changes to its ledger: the pages, then their districts, then the root."""

from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, spans
from shoal.engine.kd_split import equal_parts
from shoal.engine.labels import is_core, part_of
from shoal.storage.live.ledger import DISTRICT_PAGES, Ledger, run_starts
from shoal.storage.live.parts import Parts, places_of
from shoal.storage.live.region import NO_PAGE, Region
from shoal.storage.page_format import Kind


class Moves(NamedTuple):
    """The rows whose codes or pages changed. A row that is in no page has the code 0."""

    ids: Ints
    before: Ints
    after: Ints
    pages: Ints

    @classmethod
    def joined(cls, moves: list[Moves]) -> Moves:
        """Each row once, by id, as it was before the first and is after the last."""
        ids, before, after, pages = (
            np.concatenate([np.empty(0, np.int64), *(each[field] for each in moves)])
            for field in range(4)
        )
        order = np.argsort(ids, kind="stable")
        starts = run_starts(ids[order])
        firsts, lasts = order[starts[:-1]], order[starts[1:] - 1]
        return cls(ids[firsts], before[firsts], after[lasts], pages[lasts])


def commit(ledger: Ledger, parts: Parts, region: Region, codes: Ints, homes: Ints) -> list[Moves]:
    """`codes` are the region's new ones, and `homes` the pages of arrivals."""
    old, gone, arrived = region.codes, region.gone, region.arrived
    changed = np.union1d(np.flatnonzero((codes != old) & (region.pages != NO_PAGE)), gone)
    dirty = np.union1d(region.pages[changed], homes)
    rows = np.concatenate([region.of_pages(dirty), arrived])
    were = np.concatenate([region.pages[rows[: len(rows) - len(arrived)]], homes])
    order = np.argsort(were, kind="stable")
    rows, were = rows[order], were[order]

    order, starts, runs = _split(were, region.spots(rows), ledger.cargo.page_rows)
    rows, were = rows[order], were[order]
    pages = were[starts[:-1]]
    districts = np.array([region.districts[page] for page in pages.tolist()], np.int64)
    for page in np.setdiff1d(dirty, pages).tolist():
        ledger.pool.write(Kind.ROWS, page, None)
        ledger.state.pages -= 1
    pages[runs] = ledger.new_pages(len(runs))
    entries = region.entries.chosen(rows)
    entries.codes[:] = codes[rows]
    ledger.write(entries, starts, pages)

    pieces = ledger.tally(entries, starts)
    districts, pieces["page"] = districts[pieces["page"]], pages[pieces["page"]]
    stays = is_core(codes[changed]) & (part_of(codes[changed]) == part_of(old[changed]))
    stays &= ~np.isin(changed, gone)
    losing = np.unique(region.pages[changed[is_core(old[changed]) & ~stays]])
    touched, unsketched = ([region.districts[p] for p in each.tolist()] for each in (dirty, losing))
    _replace(ledger, parts, np.unique(touched), dirty, pieces, districts, unsketched)

    now, before = pages.repeat(np.diff(starts)), np.where(rows < len(arrived), 0, old[rows])
    moved = np.flatnonzero((entries.codes != before) | (now != were))
    return [
        Moves(region.entries.ids[gone], old[gone], 0 * gone, 0 * gone),
        Moves(entries.ids[moved], before[moved], entries.codes[moved], now[moved]),
    ]


def _split(owners: Ints, spots: Floats, size: int) -> tuple[Ints, Ints, Ints]:
    """Cut the runs of one owner that are over twice `size`.

    Returns an order of the members, where each run starts in it, and which runs are new.
    """
    order, edges = np.arange(len(owners)), run_starts(owners)
    cuts = [np.empty(0, np.int64)]
    for run in np.flatnonzero(np.diff(edges) > 2 * size).tolist():
        start, end = edges[run : run + 2]
        within, starts = equal_parts(spots[start:end], (end - start) // size)
        order[start:end] = start + within
        cuts.append(start + starts[1:-1])
    starts = np.union1d(edges, np.concatenate(cuts))
    return order, starts, np.searchsorted(starts, np.concatenate(cuts))


def _replace(
    ledger: Ledger, parts: Parts, touched: Ints, dirty: Ints, pieces: Array, owners: Ints,
    unsketched: list[int],
) -> None:  # fmt: skip
    """In the `touched` districts, put new pieces in the place of those of the `dirty` pages."""
    root = ledger.root
    entries = np.flatnonzero(np.isin(root["district"], touched))
    old = ledger.pieces(root["district"][entries])
    places = entries.repeat(root["pieces"][entries])
    before = places_of(old, root["district"][places])
    stays, by_number = ~np.isin(old["page"], dirty), root["district"].argsort()
    pieces = np.concatenate([_raw(old)[stays], _raw(pieces)]).view(old.dtype)
    arriving = by_number[np.searchsorted(root["district"], owners, sorter=by_number)]
    places = np.concatenate([places[stays], arriving])
    order = np.lexsort([pieces["page"], places])
    pieces, places = pieces.take(order), places[order]

    firsts = run_starts(pieces["page"])
    centres = (pieces["lows"] + pieces["highs"])[firsts[:-1]]
    order, starts, runs = _split(places[firsts[:-1]], centres, DISTRICT_PAGES)
    places, sizes = places[firsts[order[starts[:-1]]]], np.diff(firsts)[order]
    pieces = pieces.take(spans(firsts[order], firsts[order] + sizes))
    starts, districts = np.append(0, sizes.cumsum())[starts], root["district"][places]
    for district in np.setdiff1d(touched, districts).tolist():
        for kind in (Kind.NODE, Kind.LOCATOR):
            ledger.pool.write(kind, district, None)
    unsketched += districts[runs].tolist()
    districts[runs] = ledger.state.next_district + np.arange(len(runs))
    ledger.state.next_district += len(runs)

    written = ledger.write_districts(pieces, starts, districts)
    written["is_sketched"] = root["is_sketched"][places] * ~np.isin(districts, unsketched)
    written["is_sketched"][runs] = 0
    others = np.delete(np.arange(len(root)), entries)
    new = np.concatenate([root[others], written])[np.append(others, places).argsort(kind="stable")]
    if new.tobytes() != root.tobytes():
        ledger.save_root(new)
    parts.move(before, places_of(pieces, districts.repeat(np.diff(starts))))


def _raw(records: Array) -> Array:
    """NumPy copies these whole, and not field by field."""
    return records.view(f"V{records.itemsize}")
