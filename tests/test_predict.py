"""`shoal predict`: DBSCAN's rule, and the table that it writes."""

import numpy as np
import pytest
from sklearn.metrics import pairwise_distances

import shoal
from benchmarks.workloads import towns
from tests import oracle
from tests.test_models import X, run


def nearest_core(points, labels, core, new, eps):
    distances = pairwise_distances(new, points[core])
    return np.where(distances.min(axis=1) <= eps, labels[core][distances.argmin(axis=1)], -1)


@pytest.mark.parametrize("axes", [2, 5])
def test_dbscan_on_an_array(axes):
    points, new = np.split(oracle.clumps(np.random.default_rng(axes), 1200, axes), 2)
    eps = np.quantile(np.sort(pairwise_distances(points))[:, 4], 0.6) * 1.0001
    model = shoal.DBSCAN(eps=eps).fit(points)
    expected = nearest_core(points, model.labels_, model.core_sample_indices_, new, eps)
    assert (model.predict(points) == model.labels_).all()
    points[:] = 0
    assert (model.predict(new) == expected).all()
    assert -1 in expected


@pytest.mark.parametrize("page", [None, 40])
def test_dbscan_outlives_its_source(db, small_pages, page):
    points, new = (
        np.column_stack([each, np.arange(1500) % 2]) for each in np.split(towns(3000), 2)
    )
    db.points(points)
    db.points([*new.tolist(), (None, 0, 0), (*points[0, :2], 9)], "new")
    result = db.cluster(columns="x,y", eps=0.02, min_samples=4, scale="minmax", group_by="z")
    labels, core = np.array(db.labels()), np.array(db.labels(column="core"), bool)
    if page:
        small_pages(page)
    result.predict("t", into="p")
    assert db.labels("p") == labels.tolist()
    db.sql("DROP TABLE t")
    facts = result.predict("new", into="p")
    span = [*np.ptp(points[:, :2], axis=0), 1]
    expected = nearest_core(points / span, labels, core, new / span, 0.02).tolist()
    assert db.labels("p") == [*expected, None, -1]
    assert (facts["rows"], facts["noise"], facts["skipped"]) == (1502, expected.count(-1) + 1, 1)


def test_dbscan_on_a_sample_and_on_the_globe(lite):
    lite.points(towns(4000))
    result = lite.cluster(lon="x", lat="y", eps="8km", min_samples=20, sample=500)
    assert result.predict(towns(4000)).tolist() == lite.labels()
    assert len(set(lite.labels())) > 2


def test_the_table_is_refilled_and_is_never_another_of_the_users(db, command):
    db.points(X)
    run(db, "kmeans")
    db.table("new", "code text PRIMARY KEY, a real, b real, note text", [("k", 20, 0, "n")])
    line = "predict DB r new --columns a,b --keep note --json --into "
    assert command(line + "p", db).json["rows"] == 1
    assert db.columns("p") == ["code", "cluster", "distance", "note"]
    db.sql(
        "CREATE VIEW mine AS SELECT code, cluster FROM p",
        "INSERT INTO new VALUES ('m', NULL, 0, '')",
    )
    assert command(line + "p", db).json["skipped"] == 1
    assert db.sql("SELECT * FROM mine ORDER BY 1") == [("k", db.labels()[1]), ("m", None)]
    before = db.relations()
    for into, message in (
        ("t", "--overwrite"), ("new --overwrite", "its own source"),
        ("r_clusters --overwrite", "belongs to the clustering"),
    ):  # fmt: skip
        outcome = command(line + into, db)
        assert (outcome.status, message in outcome.err, db.relations()) == (2, True, before)
    assert command("predict DB r t --into p", db).status == 2  # it would break the view
    assert command(line + "mine --overwrite", db).status == 0


def test_unknown_groups_and_other_databases(pg, lite, caplog):
    pg.points(np.column_stack([X, np.arange(600) % 2]))
    result = run(pg, "kmeans", group_by="z", store=lite.url)
    pg.sql("INSERT INTO t VALUES (600, 0, 0, 5)")
    result.predict("t", into="p")
    assert lite.labels("p") == pg.labels("t", result.expression()) == [*lite.labels(), None]
    assert "never saw" in caplog.text
    pg.sql("CREATE TABLE imported AS SELECT id, x, y, z::text FROM t")
    with pytest.raises(shoal.InputError, match="group z holds text here, but numbers"):
        result.predict("imported", into="p")


def test_what_cannot_predict(lite, command):
    lite.points(X)
    lite.table("wide", "x, y", [("[1,2]", 3)])
    for name, options in (("dbscan", "--eps 1"), ("kmeans", "-k 2")):
        command(f"run {name} DB t --columns x,y --name {name} {options}", lite)
    for line, message in (
        ("show DB dbscan --sql", "has no centres"),
        ("predict DB kmeans t", "--into"),
        ("predict DB kmeans t --into p --columns x", "must name 2"),
        ("predict DB kmeans wide --into p", "x has 2 numbers a row"),
    ):
        outcome = command(line, lite)
        assert (outcome.status, message in outcome.err) == (2, True)
    assert lite.labels("t", command("show DB kmeans --sql", lite).out) == lite.labels("kmeans")


def test_a_damaged_or_missing_model(db):
    db.points(X)
    result = run(db, "kmeans")
    (table,) = (name for name in db.relations() if "model_" in name and "idx" not in name)
    db.sql(f"DELETE FROM {table} WHERE id = 7")
    with pytest.raises(shoal.ShoalError, match="model page 1"):
        result.predict(X)
    assert result.refresh().predict(X).tolist() == db.labels()
    (table,) = (name for name in db.relations() if "model_" in name and "idx" not in name)
    db.sql(f"DROP TABLE {table}")
    with pytest.raises(shoal.InputError, match="refresh it first"):
        result.predict(X)
