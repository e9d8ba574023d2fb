"""`shoal.DBSCAN` on arrays, beside scikit-learn."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import base, cluster, pipeline, preprocessing

import shoal
from tests import oracle

X = oracle.clumps(np.random.default_rng(0), 400, 2)


def agrees(ours, theirs):
    """The same core rows, clusters of core rows, and noise. Contested border rows may differ."""
    core = theirs.core_sample_indices_
    return (
        np.array_equal(ours.core_sample_indices_, core)
        and np.array_equal(ours.labels_ < 0, theirs.labels_ < 0)
        and oracle.same_partition(ours.labels_[core], theirs.labels_[core])
    )


def test_the_defaults_are_scikit_learns():
    assert agrees(shoal.DBSCAN().fit(X), cluster.DBSCAN().fit(X))


@pytest.mark.parametrize(
    "params",
    [
        {"metric": "cosine", "eps": 0.0005},
        {"metric": "haversine", "eps": 0.04},
        {"metric": "l1", "eps": 0.04, "n_jobs": -1},
        {"metric": "minkowski", "p": 4, "eps": np.float32(0.04), "min_samples": np.int64(7)},
    ],
)
def test_scikit_learns_parameters(params):
    weights = np.arange(len(X)) % 3
    ours, theirs = shoal.DBSCAN(**params), cluster.DBSCAN(**params)
    assert agrees(*(model.fit(X / 5, sample_weight=weights) for model in (ours, theirs)))
    assert ours.labels_.max() > 1


def test_clone_pipeline_and_pickle():
    model = base.clone(shoal.DBSCAN(eps=9)).set_params(eps=0.1)
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), model)
    expected = oracle.dbscan(preprocessing.scale(X), 0.1, 5)[0].tolist()
    assert steps.fit_predict(X).tolist() == expected
    assert pickle.loads(pickle.dumps(model)).labels_.tolist() == expected
    assert base.is_clusterer(model)


def test_any_layout_of_array_and_no_change_to_it():
    whole = np.round(X * 10)
    frozen = np.asfortranarray(whole)
    frozen.flags.writeable = False
    expected = oracle.dbscan(whole, 2, 5)[0].tolist()
    for form in (whole, frozen, whole.astype("i2"), whole.astype(">f4"), whole.tolist()):
        assert shoal.DBSCAN(eps=2).fit_predict(form).tolist() == expected
    assert np.array_equal(whole, np.round(X * 10))


def test_no_rows():
    assert shoal.DBSCAN().fit_predict(np.empty((0, 3))).tolist() == []


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({}, ([[0, 1], [np.nan, 1]],), "NaN.*row 1"),
        ({}, ([[np.inf]],), "inf"),
        ({}, ([1, 2],), "reshape"),
        ({}, ([["a"]],), "numbers only"),
        ({}, ([["1_0"]],), "numbers only"),
        ({}, ([[1, 2], [3]],), "numbers only"),
        ({}, (sparse.eye(2),), "dense"),
        ({}, (X, None, [1]), "sample_weight has shape"),
        ({}, ([[0]], None, [-1]), "negative"),
        ({"eps": -1}, (X,), "eps must be"),
        ({"eps": "1km"}, (X,), "has a unit"),
        ({"min_samples": True}, (X,), "whole number"),
        ({"metric": "great-circle", "eps": "1km"}, ([[0, 0, 0]],), "2 columns"),
    ],
)
def test_bad_input(params, arguments, message):
    with pytest.raises(ValueError, match=message):
        shoal.DBSCAN(**params).fit(*arguments)
