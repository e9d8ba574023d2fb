"""Finding damaged, missing and misplaced pages in a stored index."""

from collections.abc import Iterator

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.probes import SLACK, closest
from shoal.storage.catalog import Catalog
from shoal.storage.index.directory import Node, stacked
from shoal.storage.index.locator import SKIPPED, hashed
from shoal.storage.index.page_table import PageTable
from shoal.storage.index.stored import StoredIndex, Tables
from shoal.storage.page_format import DamagedPage, Kind


def problems(catalog: Catalog, token: str, index: StoredIndex) -> Iterator[str]:
    """Each thing that is wrong, in words. The totals are compared only if the pages are whole."""
    state, damage = index.state, list[DamagedPage]()
    seen, nodes = np.zeros(state.next_page, np.int64), set()
    digest = rows = placement = 0
    for number, pages, path in index.directory.walk(damage.append):
        nodes.add(number)
        for entry, page in enumerate(pages.targets.tolist()):
            seen[page] += 1
            try:
                loaded = index.load([page])
            except DamagedPage as error:
                damage.append(error)
                continue
            regions = stacked([path, pages.chosen([entry])], len(state.axes))
            if not _holds(index, regions, loaded.values):
                yield f"page {page} is misplaced: it has rows outside its region"
            digest, rows = digest + loaded.digest, rows + len(loaded.ids)
            placement += _placement(loaded.ids, np.full(len(loaded.ids), page))

    skipped = id_sum = 0
    for home in range(len(index.locator)):
        try:
            ids, places = index.locator.read(range(home, home + 1))
        except DamagedPage as error:
            damage.append(error)
            continue
        skipped, id_sum = skipped + int((places == SKIPPED).sum()), id_sum + sum(ids.tolist())
        placement -= _placement(ids[places >= 0], places[places >= 0])
    yield from map(str, damage)
    if damage:
        return

    tables = Tables.of(catalog, token)
    for kind, page in PageTable(catalog.database, tables.pages).listing():
        if kind == Kind.ROWS and not (0 <= page < len(seen) and seen[page] == 1):
            yield f"page {page} is not in the directory exactly once"
    if (digest % 2**64, rows) != (state.digest, state.rows):
        yield "a page is an old copy: the pages do not add up to the index's digest"
    if placement % 2**64 or skipped != state.skipped:
        yield "the locator does not agree with the pages"
    if not state.has_integer_key and catalog.database.find(tables.keys) is None:
        yield "the table of keys is missing"
    elif not state.has_integer_key:
        ((count, total),) = catalog.database.run(f"SELECT count(*), sum(id) FROM {tables.keys.sql}")
        if (count, total or 0) != (state.rows + state.skipped, id_sum):
            yield "the table of keys does not agree with the pages"


def _holds(index: StoredIndex, regions: Node, values: np.ndarray) -> bool:
    spots = index.directory.project(index.points(values))
    for entry, radius in enumerate(regions.regions.radii):
        _, gaps = closest(index.metric, regions.chosen([entry]).regions, spots)
        if (gaps > radius * (1 + SLACK) + 1e-15 * index.space.is_projected).any():
            return False
    return True


def _placement(ids: Ints, pages: Ints) -> int:
    """A sum over (row, page) pairs, in any order."""
    mixed = hashed(ids)
    return int((hashed(mixed ^ (mixed >> 31)) * (2 * pages + 1)).sum())
