"""CLIQUE against an exhaustive count, ELKI's figures, and its own conditions run as SQL."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import shoal
from shoal.engine.covers import cover, worth_keeping


def planted(rng, rows=1500, axes=5):
    X = rng.integers(1000, size=(rows, axes)) / 10
    X[: rows // 3, :2] = rng.normal(30, 9, (rows // 3, 2)).round(1).clip(0, 100)
    X[rows // 4 : rows // 2, 2:] = rng.uniform(60, 80, (rows // 2 - rows // 4, axes - 2)).round(1)
    X[:2] = [[0], [100]]
    return X


def exhaustive(X, intervals, density, weights=None, *, maximal=True):
    """The set of (subspace, rows), for values from 0 to 100 in tenths."""
    cells = np.minimum(np.rint(X * 10).astype(int) * intervals // 1000, intervals - 1)
    weights, found = np.ones(len(X)) if weights is None else weights, set()
    for size in range(1, X.shape[1] + 1):
        for axes in itertools.combinations(range(X.shape[1]), size):
            sums, places = np.zeros([intervals] * size), tuple(cells[:, axes].T)
            np.add.at(sums, places, weights)
            labels, count = ndimage.label(sums / weights.sum() >= density)
            found |= {(axes, tuple(np.flatnonzero(labels[places] == c + 1))) for c in range(count)}
    spaces = [set(axes) for axes, _ in found]
    return {each for each in found if not (maximal and any(set(each[0]) < s for s in spaces))}


def memberships(db, name="r"):
    found = {}
    for cluster, row in db.sql(f"SELECT cluster, id FROM {name} WHERE cluster >= 0 ORDER BY id"):
        found.setdefault(cluster, []).append(row)
    return found


def check_conditions(db, found):
    rows = db.sql("SELECT cluster, size, condition FROM r_clusters")
    assert len(rows) == len(found) > 1
    for cluster, size, condition in rows:
        assert db.column(f"SELECT id FROM t WHERE {condition} ORDER BY id") == found[cluster]
        assert size == len(found[cluster])


@pytest.mark.parametrize(("intervals", "density"), [(10, 0.02), (5, 0.05), (8, 0.004), (10, 0.13)])
@pytest.mark.parametrize("everything", [False, True])
def test_an_exhaustive_count(intervals, density, everything):
    rng = np.random.default_rng(intervals)
    X = planted(rng)
    for weights in (None, rng.integers(4, size=len(X)) / 4):
        fitted = shoal.CLIQUE(intervals=intervals, density=density, all_subspaces=everything)
        rows, clusters = fitted.fit(X, sample_weight=weights).memberships_.T
        found = {(axes, tuple(rows[clusters == c])) for c, axes in enumerate(fitted.subspaces_)}
        assert found == exhaustive(X, intervals, density, weights, maximal=not everything)
        lowest = np.full(len(X), 10**9)
        np.minimum.at(lowest, rows, clusters)
        assert (
            fitted.labels_.tolist()
            == fitted.predict(X).tolist()
            == np.where(lowest < 10**9, lowest, -1).tolist()
        )


def test_elki(data):
    cases = json.loads((data / "expected.json").read_text())["cases"]
    for case in (each for each in cases if each["algorithm"] == "clique"):
        X, asked = pd.read_csv(data / case["file"]).drop(columns="label"), case["parameters"]
        fitted = shoal.CLIQUE(
            intervals=asked["intervals"], density=asked["tau"], prune=asked.get("prune", False),
            all_subspaces=True,
        ).fit(X)  # fmt: skip
        assert sorted(np.bincount(fitted.memberships_[:, 1])) == case["expected"]["cluster_sizes"]


def test_a_wide_table(db, command):
    X = np.tile(np.arange(100)[:, None] % 10 + 0.5, 30)
    X[:50, 1:4] = 0.5
    names = ",".join(db.points(X))
    line = f"run clique DB t --columns {names} --intervals 10 --name r --density"
    assert command(f"{line} 0.3 --json", db).json["noise"] == 45
    assert db.sql("SELECT subspace, dimensions, size FROM r_clusters") == [("y, z, x3", 3, 55)]
    outcome = command(f"{line} 0.05", db)
    assert (outcome.status, "raise --density" in outcome.err) == (2, True)


@pytest.mark.parametrize("kind", ["float8", "text", "numeric"])
@pytest.mark.parametrize(
    "more", [{}, {"log": "a", "missing": "mean", "group_by": "g", "scale": "robust"}]
)
def test_conditions_select_exactly_their_rows(db, kind, more):
    X = planted(np.random.default_rng(0), axes=4)
    rows = [
        [i, [None, "it's"][i % 2], i % 7 or None, *map(str, row)]
        for i, row in enumerate(X.tolist())
    ]
    for row in rows[5::50]:
        row[3 + row[0] % 4] = "" if kind == "text" else None
    db.table(
        "t",
        f"id integer PRIMARY KEY, g text, w integer, a {kind}, b {kind}, c {kind}, d {kind}",
        rows,
    )
    options = {"columns": "a,b,c,d", "density": 0.02, "weight": "w", "where": "id % 9 > 0"}
    result = shoal.connect(db.url).cluster("t", "clique", name="r", **options, **more)
    check_conditions(db, memberships(db))
    assert any(" OR " in text for text in db.column("SELECT condition FROM r_clusters"))
    counts = "count(DISTINCT id), count(*) - count(cluster), count(nullif(cluster >= 0, TRUE))"
    assert db.sql(f"SELECT {counts} FROM r") == [(result.rows, result.skipped, result.noise)]


def test_ids_columns_and_predictions(db, new_db):
    X = planted(np.random.default_rng(1), 40_000)
    options = {"columns": db.points(X), "density": 0.02, "name": "r", "write_column": "c"}
    result = shoal.connect(db.url).cluster("t", "clique", **options).watch()
    found, figures = memberships(db), db.sql("SELECT * FROM r_clusters ORDER BY cluster")
    assert {tuple(rows) for rows in found.values()} == {rows for _, rows in exhaustive(X, 10, 0.02)}
    centres = db.labels("r_clusters", "x_centre", "cluster")
    assert centres == pytest.approx([X[found[c], 0].mean() for c in sorted(found)])
    result.refresh(full=True, memory="16MB", threads=1).predict("t", into="p")
    assert db.sql("SELECT * FROM r_clusters ORDER BY cluster") == figures
    lowest = db.column("SELECT min(cluster) FROM r GROUP BY id ORDER BY id")
    assert db.labels("t", "c") == db.labels("p") == lowest
    db.sql("DELETE FROM t WHERE id BETWEEN 5 AND 4000")
    assert (result.refresh().mode, result.refresh().mode) == ("full", "unchanged")
    for cluster, rows in memberships(db).items():
        assert len(set(rows) & set(found[cluster])) > len(rows) / 2

    store = new_db("sqlite" if db.is_postgres else "postgres")
    options |= {"write_column": "d", "group_by": "c", "sample": 5000}
    assert not shoal.connect(db.url, store=store.url).cluster("t", "clique", **options).exact
    lowest = store.column("SELECT min(cluster) FROM r GROUP BY id ORDER BY id")
    assert db.labels("t", "d") == lowest
    ((size, condition),) = store.sql("SELECT size, condition FROM r_clusters WHERE cluster = 0")
    assert db.column(f"SELECT count(*) FROM t WHERE {condition}") == [size]


def test_nothing_to_cluster(db):
    db.points([[1, 2], [1, 2]])
    result = shoal.connect(db.url).cluster("t", "clique", columns="x,y", name="r")
    assert db.labels() == result.predict([[1, 2], [0, 0]]).tolist() == [-1, -1]
    db.sql("DELETE FROM t")
    assert (result.refresh().rows, db.sql("SELECT * FROM r_clusters")) == (0, [])


def test_a_cover_is_whole_maximal_and_without_spare_boxes():
    for seed in range(30):
        inside = np.random.default_rng(seed).random((5, 4, 3)) < 0.7
        cells = list(map(tuple, np.argwhere(inside).tolist()))
        boxes = [set(itertools.product(*box)) for box in cover(cells)]
        assert set().union(*boxes) == set(cells)
        for box in boxes:
            assert box - set().union(*(other for other in boxes if other is not box))
            for step in (*np.eye(3, dtype=int), *-np.eye(3, dtype=int)):
                assert not {tuple(cell + step) for cell in box} <= set(cells)


def test_pruning_keeps_the_well_covered_subspaces():
    assert worth_keeping(np.array([900.0, 20, 910, 30, 25])).tolist() == [1, 0, 1, 0, 0]
    assert worth_keeping(np.full(4, 100.0)).all()
    X = np.random.default_rng(0).uniform(size=(4000, 4))
    X[:2000, :2], X[2000:2600, 2:] = 0.55, 0.25
    found = [
        set(shoal.CLIQUE(density=0.14, prune=prune).fit(X).subspaces_) for prune in (False, True)
    ]
    assert (0, 1) in found[1]
    assert (2, 3) in found[0] - found[1]
