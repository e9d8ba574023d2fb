"""What holds for every method of k clusters, on both databases."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import shoal
from benchmarks.workloads import blobs

METHODS = {
    "kmeans": {},
    "kmeans macqueen": {"variant": "macqueen"},
    "kmeans minibatch": {"variant": "minibatch", "batch_size": 100},
    "kmeans bisecting": {"variant": "bisecting"},
    "isodata": {},
    "pam": {"metric": "manhattan"},
    "clarans": {},
    "em": {"probabilities": True},
    "em diag": {"covariance_type": "diag"},
    "kmodes": {},
    "birch": {"max_entries": 60},
    "birch em": {"then": "em"},
}
ESTIMATORS = {
    "kmeans": shoal.KMeans, "isodata": shoal.ISODATA, "pam": shoal.PAM, "clarans": shoal.CLARANS,
    "em": shoal.GaussianMixture, "kmodes": shoal.KModes, "birch": shoal.Birch,
}  # fmt: skip
TRUTH = np.arange(600) % 3
X = np.random.default_rng(0).normal(size=(600, 2)) + np.array([[0, 0], [20, 0], [5, 30]])[TRUTH]


def run(db, method, table="t", **options):
    features = {} if "lon" in options else {"columns": "x,y"}
    options = {"name": "r", "k": 3, **features, **METHODS.get(method, {}), **options}
    return shoal.connect(db.url).cluster(table, method.split()[0], **options)


def agrees_with_itself(db, result, table="t", key="id"):
    """Prediction and the SQL expression both give the training rows their labels."""
    result.predict(table, into="p")
    shown = [c for c in db.columns("p") if c in db.columns(result.name)]
    assert len(shown) >= 3
    mine, predicted = (
        db.sql(f"SELECT {', '.join(shown)} FROM {name} ORDER BY {key}")
        for name in (result.name, "p")
    )
    assert mine == predicted
    assert db.labels(table, result.expression(), key) == db.labels(result.name, key=key)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.thinned
def test_a_life_with_groups_weights_scales_and_gaps(db, method):
    rows = [(i, *X[i % 600] + i // 600 * 100, "ab"[i // 600], 1 + i % 2) for i in range(1200)]
    rows += [(1200, None, 1, "a", 1), (1201, 5, 5, None, 1)]
    db.table("t", "id integer PRIMARY KEY, x float8, y float8, g text, w integer", rows)
    result = run(db, method, group_by="g", weight="w", scale="minmax")
    labels = db.labels()
    assert (result.clusters, result.skipped, result.noise, labels[1200]) == (7, 1, 0, None)
    assert adjusted_rand_score([*TRUTH, *TRUTH + 3], labels[:1200]) == 1
    assert any("1 of 3 groups" in w for w in result.warnings) == (method != "isodata")
    assert sum(db.column("SELECT cost FROM r_clusters")) == pytest.approx(result.cost)
    agrees_with_itself(db, result)

    before = db.sql("SELECT * FROM r ORDER BY id")
    result.refresh()
    assert db.sql("SELECT * FROM r ORDER BY id") == before
    db.sql("DELETE FROM t WHERE id < 30", "INSERT INTO t VALUES (2000, 20, 1, 'a', 1)")
    result.refresh()
    assert db.labels() == [*labels[30:], labels[1]]

    result.drop()
    shoal.connect(db.url).uninstall()
    db.sql("DROP TABLE p", "DROP TABLE t")
    assert db.relations() in ([], ["public."])


@pytest.mark.parametrize("method", METHODS)
def test_a_table_under_any_budget_gives_what_an_array_does(lite, method, monkeypatch):
    points = blobs(12_000 if method != "pam" else 3000, 3, 7, seed=1)
    lite.points(points)
    count = "n_components" if method.startswith("em") else "n_clusters"
    estimator = ESTIMATORS[method.split()[0]](**{count: 5}, **METHODS[method], random_state=3)
    ample = shoal.connect(lite.url).cluster("t", estimator, columns="x,y,z", name="ample")
    assert lite.labels("ample") == estimator.fit(points).labels_.tolist()
    assert ample.cost == estimator.inertia_
    assert (
        ample.predict(points).tolist() == estimator.predict(points).tolist() == lite.labels("ample")
    )

    assert lite.labels("t", ample.expression()) == lite.labels("ample")

    monkeypatch.setattr("shoal.engine.slabs._MOST_SLAB_ROWS", 512)
    monkeypatch.setattr("shoal.engine.workspace._MOST_BLOCK_BYTES", 5000)
    monkeypatch.setattr("shoal.engine.workspace.Workspace.reserve", lambda *_: False)
    run(lite, method, columns="x,y,z", k=5, seed=3, memory="16MB", threads=1)
    assert lite.sql("SELECT * FROM r") == lite.sql("SELECT * FROM ample")
    assert lite.sql("SELECT * FROM r_clusters") == lite.sql("SELECT * FROM ample_clusters")


def test_groups_that_spill_get_the_models_that_they_would_alone(lite, monkeypatch):
    points = blobs(60_000, 2, 5)
    groups = np.where(np.arange(60_000) % 6, -1, np.arange(60_000) // 6 % 40)
    lite.points(np.column_stack([points, groups]))
    monkeypatch.setattr("shoal.engine.workspace.Workspace.reserve", lambda *_: False)
    assert run(lite, "kmeans", group_by="z", memory="16MB").clusters == 123
    for group in (-1, 7):
        run(lite, "kmeans", where=f"z = {group}", name="alone")
        both = np.array(lite.sql("SELECT r.distance, a.distance FROM r JOIN alone a USING (id)"))
        assert len(both) == (groups == group).sum()
        assert (both[:, 0] == both[:, 1]).all()


@pytest.mark.parametrize("method", ["kmeans", "pam", "kmodes"])
def test_neither_the_database_nor_the_order_of_rows_matters(pg, lite, method):
    points = blobs(9000 if method == "kmeans" else 1500, 2, 12).round(1)
    rows = [(f"key {i}", *row) for i, row in enumerate(points.tolist())]
    for db, order in ((pg, rows), (lite, rows[::-1])):
        db.table("t", "id text PRIMARY KEY, x float8, y float8", order)
        run(db, method, k=8, **({"gamma": 2} if method == "kmodes" else {}))
    assert sorted(pg.sql("SELECT * FROM r")) == sorted(lite.sql("SELECT * FROM r"))


@pytest.mark.parametrize(("method", "key"), [("kmeans", "id"), ("pam", "id,z"), ("em diag", "id")])
def test_rows_may_come_from_an_index(db, method, key):
    db.points([*np.column_stack([X, TRUTH]).tolist(), (None, 0, 0)])
    shoal.connect(db.url).create_index("t", columns="x,y", key=key, name="ix")
    assert run(db, method, key=key).index == "ix"
    assert run(db, method, key=key, name="s", index="none").index is None
    for view in ("", "_clusters"):
        mine, theirs = (
            np.array(db.sql(f"SELECT * FROM {name}{view} ORDER BY 1"), float) for name in "rs"
        )
        np.testing.assert_allclose(mine, theirs, 1e-9, 1e-12)


@pytest.mark.parametrize("method", ["kmeans", "kmeans bisecting", "clarans", "em", "birch"])
@pytest.mark.thinned
def test_on_the_globe_across_the_180th_meridian(db, method):
    places = np.array([[180, 0], [170, 5], [20, 80]])[TRUTH] + (X - X[TRUTH]) / 10
    places[:, 0] = (places[:, 0] + 180) % 360 - 180
    db.points(places)
    result = run(db, method, lon="x", lat="y")
    assert adjusted_rand_score(TRUTH, db.labels()) == 1
    if method != "em":
        assert 5_000 < np.median(db.labels(column="distance")) < 20_000  # metres
    agrees_with_itself(db, result)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("kmeans", {"metric": "cosine"}),
        ("kmeans", {"log": "v", "scale": "robust", "missing": "mean"}),
        ("pam", {"metric": "chebyshev"}),
        ("pam", {"metric": "minkowski", "p": 3}),
        ("kmeans", {"sample": 50}),
        ("em", {"covariance_type": "spherical", "probabilities": False}),
    ],
)
@pytest.mark.thinned
def test_sql_reads_stored_text_and_arrays_as_a_run_does(db, method, options):
    days = np.datetime64("2024-01-01") + (TRUTH * 40 + np.arange(600) % 7)
    rows = [
        (i, f"[{x}, {y}]", f" {x * y:.3f}", str(days[i]), "tf"[i % 2]) for i, (x, y) in enumerate(X)
    ]
    rows += [
        (600, "", "1", "2024-01-01", "t"),
        (601, "[1, 2]", "", "2024-01-01 10:00", "true"),
        (602, "{1,2}", "[1.5]", "2024-01-01 10:00:00+02", "f"),
    ]
    db.table("t", 'id integer PRIMARY KEY, v text, "a""b" text, day text, flag text', rows)
    options = {"scale": "standard"} | options
    agrees_with_itself(db, run(db, method, columns=["v", 'a"b', "day", "flag"], **options))


@pytest.mark.parametrize("method", ["kmeans", "kmeans bisecting", "pam", "em", "kmodes", "birch"])
@pytest.mark.thinned
def test_too_few_distinct_rows_and_none(db, method):
    db.points([(0.1, 1)] * 7 + [(0.7, 2)] * 3)
    result = run(db, method, k=4)
    assert db.labels() == [0] * 7 + [1] * 3
    assert any("only 2 distinct rows" in warning for warning in result.warnings)
    db.sql("CREATE TABLE old AS SELECT * FROM t", "DELETE FROM t")
    assert (result.refresh().rows, db.sql("SELECT * FROM r_clusters")) == (0, [])
    with pytest.raises(shoal.InputError, match="from no rows"):
        result.predict("old", into="p")
    db.sql("INSERT INTO t SELECT * FROM old")
    assert (result.refresh().clusters, db.labels()) == (2, [0] * 7 + [1] * 3)


def test_cases_of_weights_gaps_and_small_groups(db):
    db.points([(0, 5), (10, 1)])
    run(db, "kmeans", columns="x", weight="y", k=1)
    assert db.column("SELECT x_centre FROM r_clusters") == [pytest.approx(10 / 6)]
    db.points([0, 1, None, 10, 11, np.inf], "gaps")
    assert run(db, "kmeans", "gaps", columns="x", k=2, name="s").skipped == 2
    assert db.labels("s_clusters", "x_centre", "cluster") == [0.5, 10.5]
    assert db.labels("s", "distance") == [0.5, 0.5, None, 0.5, 0.5, None]
    db.points([(0, 0), (1, 0), (10, 0), (11, 0), (5, 1)], "few")
    result = run(db, "kmeans", "few", columns="x", k=2, group_by="y", name="g")
    assert db.sql("SELECT y, x_centre FROM g_clusters ORDER BY 1, 2") == [
        (0, 0.5),
        (0, 10.5),
        (1, 5),
    ]
    assert "In 1 of 2 groups: there is only 1 distinct row" in result.warnings[0]


@pytest.mark.parametrize("method", ["kmeans", "pam", "em diag", "birch"])
def test_k_is_chosen_shown_and_kept(lite, command, method):
    lite.points(X)
    said = command(f"run {method.split()[0]} DB t --columns x,y -k 2..6 --name r", lite).out
    (chosen,) = (line.split() for line in said.splitlines() if "chosen" in line)
    assert (chosen[0], "strong" in chosen, "BIC" in said) == ("3", True, method == "em diag")
    lite.insert("t", [(600 + i, x + 99, y) for i, (x, y) in enumerate(X[TRUTH == 0].tolist())])
    assert command("refresh DB r --json", lite).json["k"] == 3
    assert command("refresh DB r --refit --json", lite).json["k"] == 4


@pytest.mark.parametrize("method", ["kmeans", "em diag", "birch"])
def test_a_refresh_does_not_cling_to_a_model_that_the_rows_have_outgrown(lite, method):
    lite.points(X[TRUTH == 0])
    result = run(lite, method)
    for blob in (1, 2):
        lite.insert(
            "t", [(200 * blob + i, *row) for i, row in enumerate(X[blob == TRUTH].tolist())]
        )
        result.refresh()
    assert lite.column("SELECT size FROM r_clusters") == [200] * 3


def test_the_choice_of_k_ignores_the_scale_of_weights_and_ends_with_the_distinct_rows():
    assert shoal.GaussianMixture().fit(X, sample_weight=np.full(600, 1000)).n_clusters_ == 3
    assert [row["k"] for row in shoal.KMeans().fit(X[:4].repeat(20, axis=0)).scores_] == [2, 3, 4]


def test_a_data_frames_features_go_by_their_names():
    frame = pd.DataFrame(X, columns=["x", "y"])
    model = shoal.KMeans(n_clusters=3).fit(frame)
    assert (model.predict(frame.assign(z=0)[["z", "y", "x"]]) == model.labels_).all()
    with pytest.raises(shoal.InputError, match="no column 'y'"):
        model.predict(frame.rename(columns={"y": "z"}))


def test_a_score_that_rests_on_outliers_is_doubted(lite):
    lite.points(np.random.default_rng(0).lognormal(0, 2.5, (3000, 2)))
    assert any("try --log" in warning for warning in run(lite, "kmeans", k="auto").warnings)
    assert not any("--log" in w for w in run(lite, "kmeans", k="auto", log="x,y").warnings)


def test_silhouettes_are_those_of_their_definitions():
    from sklearn.metrics import pairwise_distances, silhouette_score

    points = blobs(700, 5, 6)
    for model, metric in ((shoal.KMeans, "euclidean"), (shoal.PAM, "cosine"), (shoal.PAM, "l1")):
        fitted = model(n_clusters=4, metric=metric).fit(points)
        own, other = np.sort(pairwise_distances(points, fitted.cluster_centers_, metric)).T[:2]
        assert fitted.silhouette_ == pytest.approx(np.mean(1 - own / other))
        classic = silhouette_score(points, fitted.labels_, metric=metric)
        assert fitted.sample_silhouette_ == pytest.approx(classic)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("kmeans -k 0", "whole number from 1"),
        ("kmeans -k 9..2", "range such as 2..20"),
        ("kmeans -k 3 --init [[0,0],[1,1]]", "init has 2 centres, but k is 3"),
        ("kmeans --init [[0],[1]]", "there are 2 features"),
        ("kmeans --init [[0,0],[1]]", "centres such as"),
        ("kmeans --metric manhattan", "cannot take the manhattan metric"),
        ("kmeans --keep distance", "named like a column of the result"),
        ("pam --exact --sample 5", "do not go together"),
        ("em --weights-init [1]", "go with means_init"),
        ("em --init [[0,0]] --precisions-init [[[1,0],[0,-1]]]", "positive definite"),
        ("kmodes --numeric id", "not one of the features"),
        ("kmodes --categorical x --log x", "both a category and a number"),
        ("birch --threshold 5km", "has a unit"),
    ],
)
def test_wrong_requests(lite, command, options, message):
    lite.table("t", "id integer PRIMARY KEY, x, y, distance", [(i, i, i, 0) for i in range(9)])
    before, (method, rest) = lite.relations(), options.split(" ", 1)
    outcome = command(f"run {method} DB t --columns x,y {rest}", lite)
    assert (outcome.status, message in outcome.err, lite.relations()) == (2, True, before)


@pytest.mark.parametrize("scale", [1e-160, 1e149])
def test_squares_beyond_a_float_are_refused(scale):
    with pytest.raises(shoal.InputError, match="range of a float"):
        shoal.KMeans(n_clusters=2).fit(X / 4 * scale, sample_weight=np.full(600, 1e9))
