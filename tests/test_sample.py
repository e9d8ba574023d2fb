"""`--sample`: clustering some rows, spread over the pages, and carrying the result to all."""

import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score

import shoal
from tests.test_grid import TRUTH as BLOBS_TRUTH
from tests.test_grid import X as BLOBS
from tests.test_index import create, small_nodes  # noqa: F401

RINGS, TRUTH = make_circles(20_000, noise=0.02, factor=0.5, random_state=0)
OPTIONS = {"columns": "x,y", "eps": 0.02, "min_samples": 8}


@pytest.mark.parametrize("kind", [None, "rtree", "gridfile", "metric"])
@pytest.mark.thinned
def test_curved_shapes_keep_their_rows(db, kind):
    db.points([*RINGS.tolist(), (9, 9), (None, 0)])
    if kind:
        create(db, kind=kind, page_rows=None)
    result = db.cluster(**OPTIONS, sample=1000)
    *labels, outlier, skipped = db.labels()
    assert (result.exact, result.sample["rows"], result.clusters) == (False, 1000, 2)
    assert result.sample["parameters"]["eps"] > OPTIONS["eps"]
    assert (adjusted_rand_score(TRUTH, labels) > 0.99, outlier, skipped) == (True, -1, None)


def test_sparse_rows_do_not_become_clusters_for_their_weight(lite):
    noise = np.random.default_rng(0).uniform(2, 12, (5000, 2))
    lite.points(np.vstack([RINGS, noise]))
    assert lite.cluster(**OPTIONS, sample=1000).clusters == 2
    assert set(lite.labels()[len(RINGS) :]) == {-1}


@pytest.mark.usefixtures("small_nodes")
def test_the_same_sample_under_any_budget_with_groups_and_weights(db, monkeypatch):
    db.points([(*row, 1 + i % 2) for i, row in enumerate(RINGS.tolist())])
    options = OPTIONS | {"sample": 3000, "group_by": "z", "weight": "z", "min_samples": 4}
    assert db.cluster(**options).clusters == 4
    monkeypatch.setattr("shoal.engine.workspace._MOST_BLOCK_BYTES", 5000)
    db.cluster(**options, name="s", memory="16MB", threads=1)
    assert db.labels("r") == db.labels("s")


def test_a_sample_of_everything_is_exact(lite):
    lite.points([0, 1, 5])
    assert (lite.cluster(sample=3).exact, lite.labels()) == (True, [0, 0, -1])


def test_a_hierarchy_is_carried_by_the_nearest_sampled_row(db, command):
    db.points(BLOBS)
    said = command("run grid DB t --columns x,y --sample 400 --name r", db).out
    assert "approximate" in said
    assert "a sample of 400 rows" in said
    assert adjusted_rand_score(BLOBS_TRUTH, db.labels()) > 0.95
    assert db.column("SELECT sum(size) FROM r_tree WHERE parent IS NULL") == [len(BLOBS)]
    assert not shoal.connect(db.url).clustering("r").refresh().exact
