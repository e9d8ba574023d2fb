"""GRID clustering."""

import numpy as np
import pytest
from scipy.sparse import csgraph
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import shoal
from shoal.engine.access import Rows
from shoal.engine.features import Space
from shoal.engine.workspace import Workspace
from shoal.storage.sources import LooseRows
from tests import oracle
from tests.test_index import create
from tests.test_real_tables import read

X, TRUTH = make_blobs([900, 600, 300], centers=[(0, 0), (12, 0), (5, 14)], random_state=1)


def grid(db, **options):
    features = {} if "lon" in options else {"columns": "x,y"}
    return shoal.connect(db.url).cluster("t", "grid", **{"name": "r"} | features | options)


def buckets_of(points, size):
    rows = Rows(points, np.arange(len(points)), None)
    with Workspace() as workspace:
        found = LooseRows(workspace, Space(points.shape[1]), len(points), lambda: [rows]).buckets(
            size
        )
        return found.lows, found.highs, found.pages.read(0, len(points)) - 1


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_extremes_of_contrast_against_the_definition(axes):
    points = np.unique(oracle.clumps(np.random.default_rng(axes), 1500, axes), axis=0)
    lows, highs, bucket = buckets_of(points, 9)
    counts = np.bincount(bucket)
    assert counts.max() <= 9
    assert ((lows[bucket] <= points) & (points <= highs[bucket])).all()
    touch = ((lows[:, None] <= highs) & (lows <= highs[:, None])).all(axis=2)
    density = np.log(counts) - np.log(highs - lows).sum(axis=1)
    rank = np.lexsort([*highs.T[::-1], *lows.T[::-1], -density]).argsort()
    peak = np.where(touch, rank, len(rank)).argmin(axis=1)
    for _ in range(10):
        peak = peak[peak]

    for contrast, expected in ((1, peak), (1e300, csgraph.connected_components(touch)[1])):
        model = shoal.GridClustering(
            bucket_size=9, contrast=contrast, significance=0, min_cluster_size=1
        )
        assert oracle.same_partition(model.fit_predict(points), expected[bucket])


@pytest.mark.parametrize("name", ["hepta", "r15", "unbalance"])
def test_the_defaults_find_well_separated_sets(data, name):
    table = np.array(read(data, f"benchmarks/{name}")[1], float)
    assert (
        adjusted_rand_score(table[:, -1], shoal.GridClustering().fit_predict(table[:, :-1])) > 0.9
    )


def test_a_table_and_its_dendrogram(db):
    db.points([*X.tolist(), (None, 0)])
    result = grid(db)
    assert (result.clusters, result.skipped, result.exact) == (3, 1, True)
    assert db.labels()[:-1] == shoal.GridClustering().fit_predict(X).tolist()
    assert adjusted_rand_score(TRUTH, db.labels()[:-1]) > 0.95
    assert db.columns("r") == ["id", "cluster", "node"]

    children = "SELECT count(*), sum(c.size) - p.size, max(c.height) <= p.height FROM r_tree p"
    joined = "JOIN r_tree c ON c.parent = p.node GROUP BY p.node, p.size, p.height"
    assert set(db.sql(f"{children} {joined}")) == {(2, 0, True)}
    leaves = (
        "FROM r_tree WHERE cluster >= 0 AND node NOT IN (SELECT coalesce(parent, -1) FROM r_tree)"
    )
    assert db.sql(f"SELECT cluster, sum(size) {leaves} GROUP BY 1 ORDER BY 1") == db.sql(
        "SELECT cluster, size FROM r_clusters ORDER BY 1"
    )
    db.cluster(columns="x,y")
    assert not [name for name in db.relations() if "tree" in name]


def test_a_stored_grid_files_buckets_are_used_as_they_are(db):
    db.points(X)
    grid(db, bucket_size=12, name="s")
    create(db, name="a", kind="rtree")
    create(db, kind="gridfile", page_rows=12)
    for size in (12, 13):
        assert grid(db, bucket_size=size).index == "i"
        assert size != 12 or db.labels() == db.labels("s")
        assert adjusted_rand_score(TRUTH, db.labels()) > 0.95


def test_groups_weights_and_the_globe(db):
    db.points([(*row, group) for group in (1, 2) for row in X.tolist()])
    grid(db, group_by="z", weight="z", lon="x", lat="y", memory="16MB", min_cluster_size=100)
    truth = np.concatenate([TRUTH, TRUTH + 3])
    assert adjusted_rand_score(truth, db.labels()) > 0.9
    assert db.sql(
        "SELECT DISTINCT count(DISTINCT z) FROM r WHERE cluster >= 0 GROUP BY cluster"
    ) == [(1,)]


@pytest.mark.parametrize(("rows", "labels"), [([], []), ([(1, 1)], [0]), ([(1, 1)] * 50, [0] * 50)])
def test_next_to_nothing(db, rows, labels):
    db.table(
        "t", "id integer PRIMARY KEY, x real, y real", [(i, *row) for i, row in enumerate(rows)]
    )
    grid(db)
    assert db.labels() == labels


@pytest.mark.parametrize("stretch", [[1], [1, 0], [1, 0.01]])
def test_rows_along_a_line(stretch):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6000, len(stretch))) * 30 + rng.integers(3, size=(6000, 1)) * 1000
    assert shoal.GridClustering().fit_predict(points * stretch).max() == 2


def test_too_many_features():
    with pytest.raises(shoal.InputError, match="at most 8 features"):
        shoal.GridClustering().fit(np.zeros((5, 9)))
