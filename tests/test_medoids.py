"""PAM and CLARANS, against every possible swap."""

import kmedoids
import numpy as np
import pytest
from sklearn.metrics import pairwise_distances

import shoal
from benchmarks.workloads import blobs
from shoal.engine.features import EARTH_RADIUS
from tests.test_budget import fill


@pytest.mark.parametrize("k", [1, 2, 9])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "minkowski", "haversine"])
def test_no_single_swap_helps(metric, k):
    X, weights = blobs(150, 2, 6, k) / 14, np.random.default_rng(k).uniform(0, 2, 150)
    p = {"p": 3} if metric == "minkowski" else {}
    model = shoal.PAM(n_clusters=k, metric=metric, n_init=1, **p).fit(X, sample_weight=weights)
    matrix = pairwise_distances(X, metric=metric, **p) * (
        EARTH_RADIUS if metric == "haversine" else 1
    )
    to_medoids = matrix[:, model.medoid_indices_]
    assert (model.labels_ == to_medoids.argmin(axis=1)).all()
    assert model.inertia_ == pytest.approx(weights @ to_medoids.min(axis=1))
    for leaving in range(k):
        rest = np.delete(to_medoids, leaving, 1).min(axis=1, initial=np.inf)
        assert (np.minimum(matrix, rest) @ weights).min() >= model.inertia_ * (1 - 1e-7)


@pytest.mark.parametrize(("model", "slack"), [(shoal.PAM, 1.002), (shoal.CLARANS, 1.01)])
def test_as_good_as_fasterpam(model, slack):
    X = blobs(2000, 8, 20)
    matrix = pairwise_distances(X)
    theirs = np.mean(
        [kmedoids.fasterpam(matrix, 20, random_state=s, n_cpu=1).loss for s in range(3)]
    )
    assert model(n_clusters=20).fit(X).inertia_ <= slack * theirs


def test_clarans_tries_as_much_as_it_is_told():
    X = blobs(3000, 8, 20)
    costs = [
        shoal.CLARANS(n_clusters=20, num_local=local, max_neighbor=tried).fit(X).inertia_
        for local, tried in ((1, 1), (6, 3000))
    ]
    assert costs[0] > costs[1]


def test_a_large_table_goes_through_a_sample_and_says_so(db, command):
    fill(db, 120_000, "i % 3 + i % 2 * 100 AS x")
    said = command("run pam DB t --columns x --key id -k 2 --name r", db).out
    assert ("approximate" in said, "a sample of 20,000 rows" in said) == (True, True)
    assert "TD 80,000" in said
    medoids = "SELECT x, medoid_id FROM r_clusters JOIN t ON id = medoid_id ORDER BY x"
    assert db.sql(medoids) == [(1, 4), (101, 1)]


def test_medoids_by_a_composite_key_or_by_their_features(db):
    rows = [(f"k{x}", x % 2, x) for x in (0, 1, 2, 50, 51, 52, 53, 54)]
    db.table("t", "a text, b integer, x integer, PRIMARY KEY (a, b)", rows)
    db.sql("CREATE VIEW v AS SELECT x FROM t")
    for table, shown in (("t", "medoid_a, medoid_b"), ("v", "medoid_x")):
        result = shoal.connect(db.url).cluster(table, "clarans", columns="x", k=2, exact=True)
        found = db.sql(f"SELECT {shown} FROM {result.name}_clusters ORDER BY cluster")
        assert (result.exact, found) == (
            True,
            [("k52", 0), ("k1", 1)] if table == "t" else [(52,), (1,)],
        )
