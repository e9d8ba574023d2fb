"""Pages, the buffer pool, the R-tree, spilling and the catalog, each by itself."""

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from scipy.sparse import coo_matrix, csgraph

import shoal
from shoal.engine import statistics
from shoal.engine.access import Box, Rows
from shoal.engine.disjoint_set import SpilledSets
from shoal.engine.features import Space
from shoal.engine.shuffle import ordered_words, scatter, sort_records
from shoal.engine.spill import Vector
from shoal.engine.workspace import Workspace
from shoal.jobs.home import Home
from shoal.migrations import REVISIONS
from shoal.storage import page_format
from shoal.storage.address import address_of
from shoal.storage.page_format import DamagedPage, Kind
from shoal.storage.page_store import BufferPool, ScratchStore
from shoal.storage.paging import PageLimits, scratch_pages


@pytest.fixture(params=[4096, 1 << 30], ids=["spilled", "resident"])
def workspace(request):
    with Workspace(request.param, threads=2) as made:
        yield made


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def paged(workspace, points):
    rows = Rows(points, np.arange(len(points)), points[:, 0] * 2)
    return scratch_pages(
        workspace, [rows], len(points), Space(points.shape[1]), PageLimits(0, 200, 10)
    )


def test_any_damage_to_a_page_is_found():
    page = page_format.seal(7, Kind.ROWS, b"some rows")
    assert page_format.unseal(7, Kind.ROWS, page) == b"some rows"
    flipped = [page[:i] + bytes([page[i] ^ 1]) + page[i + 1 :] for i in range(len(page))]
    for damaged in [*flipped, *(page[:i] for i in range(len(page)))]:
        with pytest.raises(DamagedPage):
            page_format.unseal(7, Kind.ROWS, damaged)
    for place in ((8, Kind.ROWS), (7, Kind.NODE)):
        with pytest.raises(DamagedPage, match="misplaced"):
            page_format.unseal(*place, page)


def test_a_newer_page_is_refused(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(page_format, "VERSION", page_format.VERSION + 1)
        page = page_format.seal(7, Kind.ROWS, b"")
    with pytest.raises(DamagedPage, match="newer Shoal"):
        page_format.unseal(7, Kind.ROWS, page)


def test_the_pool_keeps_the_most_recently_used(workspace):
    pool = BufferPool(ScratchStore(workspace), capacity=3000)
    for page in range(3):
        pool.write(Kind.ROWS, page, bytes([page]) * 1000)
    assert [pool.read(Kind.ROWS, page)[0] for page in (0, 1, 0, 2, 0, 1)] == [0, 1, 0, 2, 0, 1]
    assert pool.reads == 4
    pool.write(Kind.ROWS, 1, b"new")
    assert pool.read(Kind.ROWS, 1) == b"new"


@pytest.mark.parametrize("axes", [1, 2, 70])
def test_pages_hold_every_row_and_the_tree_finds_them(workspace, rng, axes):
    points = np.round(rng.standard_normal((3000, axes)), 1)
    pages = paged(workspace, points)
    starts, chosen, lows, highs = pages.directory
    rows = pages.read(range(len(lows)))
    assert sorted(rows.numbers) == list(range(3000))
    assert np.array_equal(rows.points, points[rows.numbers])
    assert np.array_equal(rows.weights, rows.points[:, 0] * 2)
    assert np.array_equal(np.minimum.reduceat(rows.points[:, chosen], starts[:-1]), lows)
    assert max(starts[tile.stop] - starts[tile.start] for tile in pages.tiles) <= 200
    for centre in points[:30, chosen]:
        meets = ((lows <= centre + 0.1) & (highs >= centre - 0.1)).all(axis=1)
        assert (
            pages.near(Box(centre - 0.1, centre + 0.1)).tolist() == np.flatnonzero(meets).tolist()
        )


def test_sorting(workspace, rng):
    values = np.column_stack([rng.integers(-2, 3, 3000) * 1e-300, rng.standard_normal(3000)])
    words = np.column_stack([ordered_words(values), np.arange(3000, dtype=np.uint64)])
    ordered = np.concatenate(list(sort_records(workspace, np.array_split(words, 7))))
    assert ordered[:, 2].tolist() == np.lexsort(values.T[::-1]).tolist()


def test_scattering(workspace, rng):
    positions, vector = rng.permutation(20_000)[:15_000], Vector(workspace, 20_000)
    scatter(workspace, np.array_split(np.column_stack([positions, positions + 1]), 9), vector)
    assert np.array_equal(vector.take(positions), positions + 1)
    assert np.count_nonzero(vector.read(0, 20_000)) == 15_000


def test_sets(workspace, rng):
    pairs, sets = rng.integers(3000, size=(2000, 2)), SpilledSets(Vector(workspace, 3000))
    for batch in np.array_split(pairs, 20):
        sets.unite(batch)
    sets.flatten()
    _, expected = csgraph.connected_components(coo_matrix((np.ones(2000), pairs.T), (3000, 3000)))
    assert (
        np.unique(sets.roots(np.arange(3000)), return_inverse=True)[1].tolist() == expected.tolist()
    )


def test_statistics_agree_with_numpy_in_any_order(rng):
    values = rng.standard_normal((1002, 4)) * [1, 1e-9, 1e140, 0] + [1e9, 0, 0, -3]
    found = []
    for order in (values, rng.permutation(values)):
        scan = np.array_split(order, 5).copy
        means = statistics.mean(scan)
        spreads, quartiles = (
            statistics.deviation(scan, means),
            statistics.quantiles(scan, [0.25, 0.5]),
        )
        found.append(np.vstack([means, spreads, quartiles]))
    expected = [values.mean(axis=0), values.std(axis=0), *np.quantile(values, [0.25, 0.5], axis=0)]
    assert np.array_equal(*found)
    assert np.allclose(found[0], expected, rtol=1e-9, atol=0)


def test_the_migrations_build_the_catalog_that_the_code_expects(db):
    settings = Config()
    settings.set_main_option("script_location", "shoal:migrations")
    scripts = ScriptDirectory.from_config(settings).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == REVISIONS
    with Home(address_of(db.url)).catalog(writes=True) as catalog:
        catalog.install()
        version = catalog.own_name("catalog_version")
        options = {"version_table": version.name, "version_table_schema": version.schema}
        context = MigrationContext.configure(
            catalog.connection, opts=options | {"include_schemas": True}
        )
        assert compare_metadata(context, catalog.metadata) == []


def test_the_users_own_alembic_is_left_alone_and_a_newer_catalog_is_refused(db):
    db.table("alembic_version", "version_num text", [("theirs",)])
    db.points([0, 1])
    db.cluster()
    assert db.sql("SELECT * FROM alembic_version") == [("theirs",)]
    db.sql(f"UPDATE shoal{'.' if db.is_postgres else '_'}catalog_version SET version_num = '9999'")
    for action in (db.cluster, shoal.connect(db.url).clusterings, shoal.connect(db.url).uninstall):
        with pytest.raises(shoal.InputError, match="newer Shoal"):
            action()
