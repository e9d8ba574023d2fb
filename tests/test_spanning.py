"""Core distances, single link, HDBSCAN and OPTICS, by definition and against peers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, squareform
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score

import shoal
from benchmarks.workloads import towns
from shoal.engine import optics
from shoal.engine.spill import Vector
from shoal.engine.workspace import Workspace
from shoal.engine.xi import xi_clusters
from shoal.storage.paging import PageLimits
from tests import oracle
from tests.effort import repeats

SCIPY = {"euclidean": "euclidean", "manhattan": "cityblock"}
problems = given(st.integers(0, 10**6))


def problem(seed):
    """Points, often with ties and duplicates; weights or None; a metric; and min_samples."""
    rng = np.random.default_rng(seed)
    X = oracle.clumps(rng, int(rng.integers(2, 500)), int(rng.choice([1, 2, 2, 3, 9])))
    if seed % 3 == 0:
        X = np.round(X / X.std() * 4)
    weights = rng.choice([0, 0.25, 1, 1, 6], len(X)) if seed % 4 == 1 else None
    return X, weights, "manhattan" if seed % 5 == 0 else "euclidean", int(rng.choice([1, 2, 5, 24]))


def cores(matrix, weights, min_samples):
    order = matrix.argsort(axis=1)
    sums = (np.ones(len(matrix)) if weights is None else weights)[order].cumsum(axis=1)
    return np.where(sums >= min_samples, np.sort(matrix), np.inf).min(axis=1)


def in_tiles(estimator, X, weights, page):
    """Fitted with tiles of three pages of so many rows, and with nothing in memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PageLimits, "within", lambda *_: PageLimits(0, 3 * page, page))
        patch.setattr(Workspace, "reserve", lambda *_: False)
        patch.setattr(Workspace, "batch_rows", 97)
        patch.setattr("shoal.engine.workspace._MOST_BLOCK_BYTES", 4000)
        return type(estimator)(**estimator.get_params()).fit(X, sample_weight=weights)


@settings(max_examples=repeats(60))
@problems
def test_the_order_is_the_definitions(seed):
    X, weights, metric, m = problem(seed)
    matrix = cdist(X, X, SCIPY[metric])
    limit = np.inf if seed % 2 else np.quantile(matrix, 0.08) * 1.001
    model = shoal.OPTICS(min_samples=m, max_eps=limit, metric=metric).fit(X, sample_weight=weights)
    core = cores(matrix, weights, m)
    core[core > limit] = np.inf
    np.testing.assert_allclose(model.core_distances_, core, 1e-12)
    steps = np.where(matrix <= limit, np.maximum(matrix, core[:, None]), np.inf)
    reach, waiting = np.full(len(X), np.inf), np.ones(len(X), bool)
    for row in model.ordering_:
        assert waiting[row]
        assert np.allclose([model.reachability_[row], reach[row]], reach[waiting].min(), 1e-12, 0)
        if reach[row] < np.inf:
            before = model.predecessor_[row]
            assert (waiting[before], steps[before, row]) == (False, pytest.approx(reach[row]))
        else:
            assert (row, model.predecessor_[row]) == (waiting.argmax(), -1)
        waiting[row], reach = False, np.minimum(reach, steps[row])

    tiled = in_tiles(model, X, weights, 10 + seed % 30)
    for name in ("ordering_", "reachability_", "predecessor_", "labels_"):
        assert (getattr(tiled, name) == getattr(model, name)).all()


@settings(max_examples=repeats(25))
@problems
def test_a_cut_of_the_order_is_dbscan(seed):
    X, weights, metric, m = problem(seed)
    options = {
        "eps": np.quantile(cdist(X, X, SCIPY[metric]), 0.04),
        "min_samples": m,
        "metric": metric,
    }
    ours, dbscan = (
        each(**options).fit(X, sample_weight=weights) for each in (shoal.OPTICS, shoal.DBSCAN)
    )
    assert (ours.labels_ == dbscan.labels_).all()
    assert (
        np.flatnonzero(ours.core_distances_ <= options["eps"]) == dbscan.core_sample_indices_
    ).all()
    assert (ours.predict(X + 0.01) == dbscan.predict(X + 0.01)).all()


@pytest.mark.parametrize(("m", "limit"), [(3, np.inf), (10, 0.15)])
def test_core_distances_and_xi_are_scikit_learns(m, limit):
    X = towns(700, seed=m).round(2)
    theirs = cluster.OPTICS(min_samples=m, max_eps=limit + 1e-6).fit(X)
    ours = shoal.OPTICS(min_samples=m, max_eps=limit + 1e-6).fit(X)
    np.testing.assert_allclose(ours.core_distances_, theirs.core_distances_, 0, 1e-12)
    order, positions = np.ones((len(X), 6)), np.append(theirs.ordering_.argsort(), -1)
    order[:, optics.REACH] = theirs.reachability_[theirs.ordering_]
    order[:, optics.PREDECESSOR] = positions[theirs.predecessor_[theirs.ordering_]]
    plot = {n: getattr(theirs, n + "_") for n in ("reachability", "predecessor", "ordering")}
    for xi, least in ((0.01, 2), (0.05, m), (0.3, 20)):
        labels, spans = cluster.cluster_optics_xi(
            **plot, min_samples=m, xi=xi, min_cluster_size=least
        )
        found = xi_clusters(Workspace(), Vector.holding(Workspace(), order), xi, m, least)
        assert found[["first_position", "last_position"]].tolist() == list(
            map(tuple, spans.tolist())
        )
        assert (found["part"] >= 0).sum() == labels.max() + 1
    plot = {n: getattr(ours, n + "_") for n in plot}
    assert (
        adjusted_rand_score(cluster.cluster_optics_xi(**plot, min_samples=m)[0], ours.labels_) == 1
    )


@settings(max_examples=repeats(60))
@problems
def test_merge_heights_are_scipys(seed):
    X, weights, metric, m = problem(seed)
    matrix = cdist(X, X, SCIPY[metric])
    model = shoal.AgglomerativeClustering(
        linkage="single", metric=metric, n_clusters=min(3, len(X))
    )
    if seed % 2:
        core = cores(matrix, weights, m)
        if np.isinf(core).any():
            return
        matrix = np.maximum(matrix, np.maximum.outer(core, core))
        model = shoal.HDBSCAN(min_samples=m, metric=metric)
    ours = model.fit(X, sample_weight=weights).linkage_matrix_
    theirs = hierarchy.linkage(squareform(matrix, checks=False), "single")
    assert hierarchy.is_valid_linkage(ours)
    np.testing.assert_allclose(hierarchy.cophenet(ours), hierarchy.cophenet(theirs), 1e-12)
    tiled = in_tiles(model, X, weights, 10 + seed % 30)
    assert (tiled.linkage_matrix_ == ours).all()
    assert (tiled.labels_ == model.labels_).all()


@pytest.mark.parametrize(
    "options",
    [
        {"min_cluster_size": 30, "min_samples": 1},
        {"min_cluster_size": 4, "min_samples": 1},
        {"min_cluster_size": 50, "min_samples": 10},
        {"min_cluster_size": 20, "min_samples": 1, "cluster_selection_method": "leaf"},
        {"min_cluster_size": 600, "min_samples": 1, "allow_single_cluster": True},
    ],
)
def test_hdbscan_is_scikit_learns_up_to_ties(options):
    X = towns(1500, seed=2)
    ours, theirs = shoal.HDBSCAN(**options).fit(X), cluster.HDBSCAN(**options, copy=True).fit(X)
    has_ties = options["min_samples"] > 1
    assert adjusted_rand_score(ours.labels_, theirs.labels_) >= (0.99 if has_ties else 1)
    assert np.isclose(ours.probabilities_, theirs.probabilities_).mean() >= (
        0.99 if has_ties else 1
    )


def test_hdbscan_does_not_split_below_epsilon_or_at_one_point():
    X = np.concatenate([np.arange(10), np.arange(13, 23), np.arange(100, 110)])[:, None]
    assert shoal.HDBSCAN(min_samples=2).fit(X).n_clusters_ == 3
    assert shoal.HDBSCAN(min_samples=2, cluster_selection_epsilon=5).fit(X).n_clusters_ == 2
    assert shoal.HDBSCAN().fit_predict([[0]] * 60 + [[9]] * 50).tolist() == [0] * 60 + [1] * 50
    heavy = shoal.HDBSCAN().fit([[0], [0.1], [9], [50]], sample_weight=[9, 1, 7, 1])
    assert heavy.labels_.tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize("estimator", [shoal.HDBSCAN(), shoal.OPTICS(max_eps="inf")])
def test_many_duplicates_take_no_quadratic_time(estimator):
    X = np.random.default_rng(0).integers(3, size=(300_000, 1)) * 10.0
    assert adjusted_rand_score(X[:, 0], estimator.fit_predict(X)) == 1
    assert (estimator.predict(X) == estimator.labels_).all()


@pytest.mark.parametrize("page", [None, 30])
def test_a_new_row_follows_its_nearest_within_that_clusters_height(page, small_pages):
    X, new = np.split(towns(2000), 2)
    nearest = cdist(new, X).argmin(axis=1)
    single = shoal.AgglomerativeClustering(linkage="single", n_clusters=40).fit(X)
    dense = [shoal.HDBSCAN(min_cluster_size=20).fit(X), shoal.OPTICS(min_samples=20).fit(X)]
    if page:
        small_pages(page)
    assert (single.predict(new) == single.labels_[nearest]).all()
    for model in dense:
        assert (model.predict(X) == model.labels_).all()
        found = model.predict(np.vstack([new, [[999, 999]]]))
        assert ((found[:-1] == model.labels_[nearest]).mean() > 0.95, found[-1]) == (True, -1)


def test_rounded_rows_at_one_point_share_a_label():
    X = np.random.default_rng(0).normal(size=(3000, 2)).round(1)
    model = shoal.HDBSCAN().fit(X)
    assert (model.predict(X) == model.labels_).all()


def test_a_k_that_the_tree_cannot_give(caplog):
    X = np.repeat([[0.0], [5], [9]], 100, axis=0)
    jittered = X + np.random.default_rng(0).normal(0, 0.01, X.shape)
    for model, rows in (
        (shoal.HDBSCAN(n_clusters=4), X),
        (shoal.HDBSCAN(n_clusters=4, min_cluster_size=60, min_samples=3), jittered),
        (shoal.AgglomerativeClustering(n_clusters=4, linkage="single"), X),
    ):
        assert np.bincount(model.fit_predict(rows) + 1).tolist() == [0, 100, 100, 100]
    assert caplog.text.count("only 3 of the 4 clusters") == 3
