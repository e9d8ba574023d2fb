"""Gaussian mixtures, against scikit-learn."""

import json

import numpy as np
import pytest
from sklearn import mixture

import shoal
from benchmarks.workloads import blobs

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def start(X, k, kind):
    axes = X.shape[1]
    precisions = {"full": [np.eye(axes)] * k, "diag": np.ones((k, axes)), "spherical": np.ones(k)}
    return {
        "n_components": k, "covariance_type": kind, "means_init": X[:k],
        "weights_init": np.full(k, 1 / k), "precisions_init": np.array(precisions[kind]) / 9,
    }  # fmt: skip


@pytest.mark.parametrize("kind", ["full", "diag", "spherical"])
@pytest.mark.parametrize(("axes", "limits"), [(1, {}), (3, {}), (9, {"max_iter": 7, "tol": 0})])
def test_from_the_same_start(kind, axes, limits):
    X = blobs(2500, axes, 4) @ np.random.default_rng(0).normal(size=(axes, axes))
    ours, theirs = (
        each.GaussianMixture(**start(X, 5, kind), **limits).fit(X) for each in (shoal, mixture)
    )
    order = [np.abs(theirs.means_ - mean).sum(axis=1).argmin() for mean in ours.means_]
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, theirs.converged_)
    for name in ("weights_", "means_", "covariances_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name)[order], 1e-6, 1e-9)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X)[:, order], 0, 1e-7)
    np.testing.assert_allclose(ours.score_samples(X), theirs.score_samples(X), 1e-7)
    assert (np.take(order, ours.labels_) == theirs.predict(X)).all()
    assert ours.bic(X) == pytest.approx(theirs.bic(X))


def test_weights_count_as_rows_and_the_origin_does_not_matter():
    X, counts = blobs(900, 2, 3), np.arange(900) % 4
    weighted = shoal.GaussianMixture(**start(X + 1e8, 3, "full")).fit(X + 1e8, sample_weight=counts)
    repeated = shoal.GaussianMixture(**start(X, 3, "full")).fit(X.repeat(counts, axis=0))
    assert weighted.inertia_ == pytest.approx(repeated.inertia_)


def test_columns_that_repeat_each_other_at_a_large_scale():
    x = blobs(2000, 1, 2, seed=3) * 1e7
    assert np.isfinite(shoal.GaussianMixture(n_components=2).fit(np.hstack([x, 3 * x])).inertia_)


@pytest.mark.parametrize("kind", ["full", "diag", "spherical"])
def test_collapsing_variance(db, kind):
    db.table(
        "t",
        "id integer PRIMARY KEY, x real, y real",
        [(i, 3 + i // 5 * 19998, 7) for i in range(10)],
    )
    result = shoal.connect(db.url).cluster("t", "em", columns="x,y", k=2, covariance=kind, name="r")
    assert db.sql("SELECT x_centre, weight FROM r_clusters ORDER BY 1") == [(3, 0.5), (20001, 0.5)]
    assert (np.isfinite(result.cost), db.labels(column="probability")) == (True, [1] * 10)


def test_every_probability_on_request(db, command):
    X = blobs(500, 2, 3)
    db.points(X)
    command("run em DB t --columns x,y -k 3 --probabilities --name r", db)
    shares = np.array(
        [p if db.is_postgres else json.loads(p) for p in db.labels(column="probabilities")]
    )
    places = np.array(db.labels("r_clusters", "component", "cluster")) - 1
    model = shoal.GaussianMixture(n_components=3).fit(X)
    assert (shares[:, places] == model.predict_proba(X)).all()
    assert db.labels(column="probability") == shares.max(axis=1).tolist()
    assert "--probabilities " in command("show DB r", db).out
