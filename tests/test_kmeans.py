"""k-means, its variants and ISODATA, against scikit-learn and against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import cluster
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import shoal
from benchmarks.workloads import blobs
from tests.effort import repeats


def squares(X, centres):
    return np.square(X[:, None] - centres).sum(axis=2)


def by_rows(points):
    return points[np.lexsort(points.T)]


def is_a_fixed_point(X, model, weights=None):
    means = [
        np.average(X[rows], 0, None if weights is None else weights[rows])
        for rows in (model.labels_ == label for label in range(model.n_clusters_))
    ]
    nearest = squares(X, model.cluster_centers_).argmin(axis=1)
    return np.allclose(means, model.cluster_centers_) and (nearest == model.labels_).all()


@settings(max_examples=repeats(40))
@given(
    st.integers(0, 10**6), st.sampled_from([1, 2, 7, 8, 19]), st.integers(1, 70), st.integers(1, 30)
)
def test_every_iteration_is_scikit_learns(seed, axes, k, iterations):
    X = blobs(3000, axes, 1 + seed % 50, seed)
    weights = np.random.default_rng(seed).uniform(0.1, 3, len(X)) if seed % 2 else None
    options = {"n_clusters": k, "init": X[:k], "max_iter": iterations, "tol": 0}
    ours = shoal.KMeans(**options).fit(X, sample_weight=weights)
    theirs = cluster.KMeans(**options).fit(X, sample_weight=weights)
    assert adjusted_rand_score(ours.labels_, theirs.labels_) == 1
    np.testing.assert_allclose(by_rows(ours.cluster_centers_), by_rows(theirs.cluster_centers_))
    assert ours.inertia_ == pytest.approx(theirs.inertia_)


def test_it_stops_where_scikit_learn_does():
    X = blobs(20_000, 3, 30)
    ours, theirs = (each.KMeans(n_clusters=20, init=X[:20]).fit(X) for each in (shoal, cluster))
    assert (ours.n_iter_, ours.inertia_) == (theirs.n_iter_, pytest.approx(theirs.inertia_))


def test_ties_on_a_lattice_go_to_the_first_centre():
    X = np.random.default_rng(0).integers(0, 12, (4000, 2)) * 1.0
    centres = start = np.unique(X, axis=0)[::9]
    for _ in range(6):
        labels = squares(X, centres).argmin(axis=1)
        centres = np.array([X[labels == label].mean(axis=0) for label in range(len(start))])
    ours = shoal.KMeans(init=start, max_iter=6, tol=0).fit(X)
    np.testing.assert_allclose(by_rows(ours.cluster_centers_), by_rows(centres))


def test_empty_clusters_take_the_farthest_rows():
    X = np.array([[0.0], [1], [2], [10], [11], [50]])
    model = shoal.KMeans(init=[[1], [1], [900]], tol=0).fit(X)
    assert model.cluster_centers_.ravel().tolist() == [1, 10.5, 50]


def test_rare_values_that_a_sample_misses_still_get_clusters():
    X = np.zeros((60_000, 1))
    X[:30_000], X[5], X[-5] = 1000, 1000.001, 0.001
    assert shoal.KMeans(n_clusters=4).fit(X).inertia_ == 0


def test_far_from_the_origin_and_beside_a_huge_outlier():
    X = blobs(3000, 2, 4)
    plain = shoal.KMeans(init=X[:4], tol=0).fit(X)
    assert (shoal.KMeans(init=X[:4] + 1e9, tol=0).fit(X + 1e9).labels_ == plain.labels_).all()
    both = np.vstack([X, [[1e30, 0]]])
    model = shoal.KMeans(init=X[[0, 1, 2, 3, 0]], tol=0).fit(both)
    assert is_a_fixed_point(both, model)
    assert np.bincount(model.labels_)[-1] == 1


@pytest.mark.parametrize(
    "options", [{}, {"init": "random"}, {"init": "refine"}, {"variant": "macqueen"}]
)
def test_any_start_ends_at_a_good_fixed_point(options):
    X, weights = blobs(15_000, 4, 8), np.arange(15_000) % 3
    model = shoal.KMeans(n_clusters=8, tol=0, **options).fit(X, sample_weight=weights)
    assert is_a_fixed_point(X, model, weights)
    best = cluster.KMeans(8, n_init=5, random_state=0).fit(X, sample_weight=weights)
    assert model.inertia_ < 1.02 * best.inertia_


def test_macqueen_moves_the_centres_after_each_row():
    X = blobs(400, 2, 9)
    labels = squares(X, X[:6]).argmin(axis=1)

    def centres():
        return np.array([X[labels == label].mean(axis=0) for label in range(6)])

    for row in range(len(X)):
        labels[row] = squares(X[[row]], centres()).argmin()
    model = shoal.KMeans(init=X[:6], variant="macqueen", max_iter=1).fit(X)
    np.testing.assert_allclose(by_rows(model.cluster_centers_), by_rows(centres()))


@pytest.mark.parametrize(
    ("variant", "peer"),
    [("minibatch", cluster.MiniBatchKMeans), ("bisecting", cluster.BisectingKMeans)],
)
def test_variants_are_as_good_as_scikit_learns(variant, peer):
    X = blobs(30_000, 6, 12)
    model = shoal.KMeans(n_clusters=12, variant=variant).fit(X)
    costs = [peer(12, random_state=seed).fit(X).inertia_ for seed in range(3)]
    assert (model.inertia_ < 1.01 * np.mean(costs), model.exact_) == (True, variant == "bisecting")


def test_the_bisecting_hierarchy(db):
    db.points([0, 1, 10, 11, 100, 102])
    shoal.connect(db.url).cluster("t", "kmeans", columns="x", k=3, variant="bisecting", name="r")
    nodes = "SELECT n.size, n.height, n.cluster, p.size FROM r_tree n LEFT JOIN r_tree p"
    assert db.sql(nodes + " ON p.node = n.parent ORDER BY 1, 2, 3") == [
        (2, 0.5, 0, 4), (2, 0.5, 1, 4), (2, 2, 2, 6), (4, 101, None, 6),
        (6, pytest.approx(np.var([0, 1, 10, 11, 100, 102]) * 6), None, None),
    ]  # fmt: skip


def test_given_centres_are_in_the_columns_own_units(lite):
    lite.points([1000, 1001, 1004, 1005, 1008, 1009])
    options = {"columns": "x", "scale": "standard", "name": "r"}
    for start, labels in (
        ([[1000], [1006]], [1, 1, 0, 0, 0, 0]),
        ("[1003, 1009]", [0] * 4 + [1] * 2),
    ):
        result = shoal.connect(lite.url).cluster("t", "kmeans", init=start, **options)
        assert lite.labels() == labels
        result.drop()


def test_a_refresh_starts_from_the_last_centres(lite):
    lite.points([0, 0, 4, 4, 8, 8.01])
    result = shoal.connect(lite.url).cluster("t", "kmeans", columns="x", k=2, name="r")
    lite.sql("UPDATE t SET x = 7.99 WHERE x > 8")
    result.refresh()
    assert lite.labels() == [0, 0, 0, 0, 1, 1]
    result.refresh(refit=True)
    assert lite.labels()[2:] == [0, 0, 0, 0]


@pytest.mark.parametrize("k", [2, 3, 5, 8, 15])
def test_isodata_finds_five_clusters_from_any_count(k):
    rng = np.random.default_rng(k)
    truth = rng.integers(5, size=12_000)
    X = np.array([[0, 0], [12, 1], [3, 15], [25, 20], [-14, 9]])[truth] + rng.normal(
        size=(12_000, 2)
    )
    X[:2] = [[60, 60], [61, 60]]  # too few for a cluster
    model = shoal.ISODATA(n_clusters=k).fit(X)
    assert (model.n_clusters_, adjusted_rand_score(truth, model.labels_) > 0.99) == (5, True)


def test_isodata_keeps_given_limits():
    X = np.random.default_rng(0).uniform(0, 10, (3000, 2))
    split = shoal.ISODATA(n_clusters=2, max_std=1, min_distance=0, max_clusters=40, tol=0).fit(X)
    assert is_a_fixed_point(X, split)
    assert max(X[split.labels_ == c].std(axis=0).max() for c in range(split.n_clusters_)) <= 1
    merged = shoal.ISODATA(n_clusters=30, min_distance=4, max_std=99).fit(X).cluster_centers_
    assert np.sort(squares(merged, merged))[:, 1].min() >= 16
    assert (
        np.bincount(shoal.ISODATA(n_clusters=30, min_cluster_size=400).fit_predict(X)).min() >= 400
    )


def test_in_a_pipeline_and_before_a_fit():
    X = blobs(300, 3, 3)
    pipeline = clone(make_pipeline(StandardScaler(), shoal.KMeans(n_clusters=3, random_state=1)))
    assert (pipeline.fit_predict(X) == pipeline.predict(X)).all()
    assert pipeline.score(X) == pytest.approx(-pipeline[-1].inertia_)
    with pytest.raises(ValueError, match="not fitted"):
        shoal.KMeans().predict(X)
    with pytest.raises(ValueError, match="X has 2 features, but KMeans is expecting 3"):
        pipeline[-1].predict(X[:, :2])
