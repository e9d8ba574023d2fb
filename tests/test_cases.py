"""Small cases with known answers, each a kind of fault that other tools have had."""

import itertools

import numpy as np
import pytest

import shoal


@pytest.mark.parametrize("page", [4, 7, 1000])
def test_clusters_cross_page_edges(db, small_pages, page):
    small_pages(page)
    db.points(np.random.default_rng(0).permutation(100))
    db.cluster(eps=1, min_samples=3)
    assert db.sql("SELECT cluster, size, core_rows FROM r_clusters") == [(0, 100, 98)]


@pytest.mark.parametrize("page", [None, 1, 2])
def test_clusters_never_join_through_a_border_row(db, small_pages, page):
    if page:
        small_pages(page)
    db.points([26, 25, 24, 23, 13, 3, 2, 1, 0])
    db.cluster(eps=10, min_samples=4)
    assert db.labels() == [1, 1, 1, 1, 0, 0, 0, 0, 0]
    assert db.column("SELECT id FROM r WHERE NOT core") == [4]


def test_visiting_order_does_not_matter(db):
    orders = list(itertools.permutations([0, 10, 15, 20]))
    rows = [(4 * n + i, n, x) for n, order in enumerate(orders) for i, x in enumerate(order)]
    db.table("t", "id integer PRIMARY KEY, n integer, x integer", rows)
    db.cluster(eps=10, min_samples=3, group_by="n", keep="x")
    assert db.column("SELECT size FROM r_clusters") == [4] * 24
    assert db.column("SELECT x FROM r WHERE NOT core") == [0] * 24


def test_a_distance_equal_to_eps_counts(db):
    columns = db.points([(0, 0), (3, 4), (6, 8)])
    assert db.cluster(columns=columns, eps=5, min_samples=3).noise == 0
    assert db.cluster(columns=columns, eps=4.999999, min_samples=3).noise == 3


def test_eps_zero(db):
    db.points([0, 0, 5])
    db.cluster(eps=0, min_samples=1)
    assert db.labels() == [0, 0, 1]
    db.cluster(eps=0, min_samples=2)
    assert db.labels() == [0, 0, -1]


@pytest.mark.parametrize("eps", ["80m", "0.08 KM", "0.05mi"])
def test_metres_and_axis_order(db, eps):
    db.points([(10, 60), (10.001, 60), (10, 60.001)])
    db.cluster(lon="x", lat="y", eps=eps)
    assert db.labels() == [0, 0, -1]
    db.insert("t", [(3, 10, 95)])
    with pytest.raises(shoal.InputError, match=r"'y' holds 95.0 at id = 3.*swapped"):
        db.cluster(lon="x", lat="y", eps=eps)


def test_the_180th_meridian_and_the_poles(db):
    db.points([(179.9999, 0), (-179.9999, 0), (180, 0), (-180, 0), (0, 90), (77, 90)])
    db.cluster(lon="x", lat="y", eps="15m")
    assert db.labels() == [0, 0, 0, 0, 1, 1]
    assert db.labels("r_clusters", "locations", "cluster") == [3, 1]
    assert abs(db.labels("r_clusters", "x_centre", "cluster")[0]) == pytest.approx(180)


def test_a_tie_on_the_globe_goes_to_the_smaller_longitude(db):
    east = [(1, 0, 1), (1.5, 0, 5)]
    db.points([*east, (0, 0, 1), *((-x, y, w) for x, y, w in east)])
    db.cluster(lon="x", lat="y", weight="z", eps="120km", min_samples=5)
    assert db.labels() == [1, 1, 0, 0, 0]


def test_weights(db):
    db.points([(0, 5), (10, 1), (20, 0.7), (20, 4.3), (30, None)])
    result = db.cluster(weight="y", min_samples=5)
    assert db.labels() == [1, -1, 0, 0, None]
    assert result.skipped == 1


def test_the_centre_is_weighted(db):
    db.points([(0, 5), (10, 1)])
    db.cluster(weight="y", eps=10)
    assert db.column("SELECT x_centre FROM r_clusters") == [pytest.approx(10 / 6)]


def test_groups(db):
    rows = [(0, "A", 0), (1, "A", 1), (2, "B", 0), (3, None, 0), (4, None, 1), (5, "NULL", 0)]
    db.table("t", "id integer PRIMARY KEY, g text, x integer", rows)
    db.cluster(group_by="g")
    a, a_too, b, null, null_too, named_null = db.labels()
    assert (a, b, null, named_null) == (a_too, -1, null_too, -1)
    assert dict(db.sql("SELECT g, cluster FROM r_clusters")) == {"A": a, None: null}
    assert {a, null} == {0, 1}
    assert db.columns("r") == ["id", "g", "cluster", "core"]


def test_missing_values(db):
    db.points([0, 1, None, 10, 11, float("inf")])
    result = db.cluster()
    assert db.labels() == [0, 0, None, 1, 1, None]
    assert db.labels(column="core") == [True, True, None, True, True, None]
    assert db.labels("r_clusters", "x_centre", "cluster") == [0.5, 10.5]
    assert (result.rows, result.skipped, result.noise) == (6, 2, 0)


@pytest.mark.parametrize("options", [{}, {"scale": "robust", "missing": "mean", "group_by": "id"}])
def test_nothing_to_cluster(db, options):
    db.points([])
    assert "the source has no rows" in db.cluster(**options).warnings[0]
    db.insert("t", [(0, 1.0)])
    result = db.cluster(where="x > 5", **options)
    assert "no row meets the filter" in result.warnings[0]
    assert (result.rows, db.labels(), db.sql("SELECT * FROM r_clusters")) == (0, [], [])


def test_overflow(db):
    db.points([-1e308, 0, 1e308])
    with pytest.raises(shoal.InputError, match="range"):
        db.cluster()


def test_a_delete_splits(db):
    db.points(range(9))
    result = db.cluster(min_samples=3)
    db.sql("DELETE FROM t WHERE id = 4")
    result.refresh()
    assert db.labels() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert db.column("SELECT id FROM r WHERE NOT core ORDER BY id") == [0, 3, 5, 8]
    db.insert("t", [(4, 4)])
    result.refresh()
    assert db.labels() == [0] * 9
