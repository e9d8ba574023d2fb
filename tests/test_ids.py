"""Promises 3 and 4: the same clusters every time, under ids that last."""

from collections import Counter

import numpy as np
import pytest

import shoal
from shoal.engine.workspace import Workspace
from tests import oracle


@pytest.fixture
def no_memory(monkeypatch):
    """Makes everything spill, however small."""
    start = Workspace.__init__
    monkeypatch.setattr(
        Workspace, "__init__", lambda self, memory, **more: start(self, 8192, **more)
    )


def test_a_first_run_numbers_by_size_then_by_coordinates(db):
    db.points([(5, 1), (5, 1), (5, -3), (5, -3), (9, 9), (9, 9), (9, 9), (-2, 7), (-2, 7)])
    db.cluster(columns=["x", "y"])
    assert db.labels() == [3, 3, 2, 2, 0, 0, 0, 1, 1]


def test_ids_survive_and_retired_ones_never_return(db):
    db.points([0, 1, 2, 50, 51, 52])
    db.cluster()
    db.insert("t", [(6, -50), (7, -49)])
    db.cluster()
    assert db.labels() == [0, 0, 0, 1, 1, 1, 2, 2]
    db.sql("DELETE FROM t WHERE x < 10")
    db.cluster()
    db.insert("t", [(8, 500), (9, 500)])
    db.cluster()
    assert db.labels() == [1, 1, 1, 3, 3]
    assert db.labels("r_clusters", "cluster", "cluster") == [1, 3]


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.thinned
def test_pairing_is_greedy_by_shared_keys(db, request, spills):
    if spills:
        request.getfixturevalue("no_memory")
    rng = np.random.default_rng(2)
    X = rng.integers(0, 900, 400).astype(float)
    db.points(X)
    result, next_id = db.cluster(eps=2), 0
    for _ in range(3):
        old = db.labels()
        next_id = max(next_id, max(old) + 1)
        moved = rng.choice(400, 80, replace=False)
        X[moved] = rng.integers(0, 900, 80) + 1000 * rng.integers(0, 2)
        db.sql("DELETE FROM t")
        db.insert("t", enumerate(X.tolist()))
        result.refresh()

        fresh = oracle.dbscan(X, 2, 2)[0].tolist()
        shared = Counter(pair for pair in zip(old, fresh, strict=True) if min(pair) >= 0)
        ids = {}
        for was, now in sorted(shared, key=lambda pair: (-shared[pair], pair)):
            if now not in ids and was not in ids.values():
                ids[now] = was
        new = dict(zip(fresh, db.labels(), strict=True))
        assert oracle.same_partition(db.labels(), fresh)
        assert {cluster: new[cluster] for cluster in ids} == ids
        assert all(new[now] >= next_id for _, now in shared if now not in ids)


@pytest.mark.parametrize("spills", [False, True])
def test_without_shared_keys_clusters_pair_by_position(db, request, spills):
    if spills:
        request.getfixturevalue("no_memory")
    places = [(10 * place, group) for place in range(20) for group in (1, 2)]
    db.points(places * 2)
    result = db.cluster(group_by="y")
    before = db.sql("SELECT x_min, y, cluster FROM r_clusters WHERE x_min > 0 ORDER BY 1, 2")
    db.sql("DELETE FROM t")
    reloaded = [*places[2:] * 2, *[(190.5, 1)] * 5, *[(-10, 1)] * 2]
    db.insert("t", [(1000 + i, *row) for i, row in enumerate(reloaded)])
    result.refresh()
    after = db.sql("SELECT x_min, y, cluster FROM r_clusters ORDER BY 1, 2")
    assert after == [(-10, 1, 40), *before]


def test_a_source_with_no_key_keeps_its_ids(db):
    db.table("base", "x real", [(0,), (1,), (50,), (51,), (52,)])
    db.sql("CREATE VIEW t AS SELECT x FROM base")
    result = db.cluster()
    db.insert("base", [(1.5,), (2,), (2,)])
    result.refresh()
    assert db.columns("r") == ["x", "cluster", "core"]
    assert db.labels(key="x") == [1, 1, 1, 1, 1, 0, 0, 0]


def test_an_empty_source_retires_nothing(db):
    db.points([0, 1, 50, 51, 52])
    result = db.cluster(scale="minmax", eps=0.1)
    relations = len(db.relations())
    db.sql("DELETE FROM t")
    assert (result.refresh().rows, result.refresh().clusters, db.labels()) == (0, 0, [])
    db.insert("t", [(0, 0), (1, 1), (2, 50), (3, 51), (7, 2), (8, 2)])
    result.refresh()
    assert db.labels() == [1, 1, 0, 0, 1, 1]
    assert len(db.relations()) == relations


def test_ids_survive_a_change_of_the_keys_type(db):
    db.points([0, 1, 50, 51, 52])
    result = db.cluster()
    db.sql("DROP TABLE t")
    db.table("t", "id text, x real", [("0", 700), ("1", 700), ("9", 700), ("2", 900), ("3", 900)])
    result.refresh()
    assert db.labels() == [1, 1, 0, 0, 1]


@pytest.mark.parametrize("scale", ["standard", "robust"])
@pytest.mark.thinned("robust")
def test_nothing_but_the_rows_decides_the_result(pg, lite, request, scale):
    rng = np.random.default_rng(3)
    X = np.round(oracle.clumps(rng, 900, 2), 1)
    rows = [
        (i, x, y, 0.1 * (i % 7), f"g{g}") for g in range(3) for i, (x, y) in enumerate(X.tolist())
    ]
    results = []
    for attempt, (db, threads) in enumerate([(pg, 1), (lite, 2), (lite, 3), (pg, 2)]):
        if attempt == 2:
            request.getfixturevalue("no_memory")
        columns = "id integer, x double precision, y double precision, w double precision, g text"
        db.table(f"t{attempt}", columns, [rows[i] for i in rng.permutation(len(rows))])
        db.cluster(
            f"t{attempt}", name=f"r{attempt}", columns=["x", "y"], key=["g", "id"], group_by="g",
            weight="w", scale=scale, eps=0.06, threads=threads,
        )  # fmt: skip
        summary = "cluster, g, size, core_rows, locations, x_min, y_max"
        results.append(
            (
                db.sql(f"SELECT * FROM r{attempt} ORDER BY g, id"),
                db.sql(f"SELECT {summary} FROM r{attempt}_clusters ORDER BY 1"),
            )
        )
    assert len(results[0][1]) > 10
    assert results[1:] == results[:1] * 3


def test_the_budget_changes_no_digit_of_the_summary(db, request):
    columns = db.points(oracle.clumps(np.random.default_rng(4), 1500, 3))
    db.cluster(columns=columns, eps=0.2)
    request.getfixturevalue("no_memory")
    db.cluster(columns=columns, eps=0.2, name="s", threads=3)
    ample, tight = (db.sql(f"SELECT * FROM {name}_clusters ORDER BY 1") for name in "rs")
    assert len(ample) > 30
    assert ample == tight


def test_a_table_and_an_array_get_the_same_ids(db):
    X = oracle.clumps(np.random.default_rng(6), 500, 2)
    estimator = shoal.DBSCAN(eps=0.2, min_samples=3)
    shoal.connect(db.url).cluster("t", estimator, columns=db.points(X), name="r")
    assert db.labels() == estimator.fit_predict(X).tolist()
