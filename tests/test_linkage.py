"""Complete, average and Ward linkage against SciPy, and CURE."""

import numpy as np
import pytest
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score

import shoal
from benchmarks.quality import table
from benchmarks.workloads import blobs
from tests.test_real_tables import read

METRICS = {"euclidean": "euclidean", "manhattan": "cityblock", "cosine": "cosine"}


@pytest.mark.parametrize("matrix", [1, 40, 2048])
@pytest.mark.parametrize(
    ("linkage", "metric"),
    [("ward", "euclidean"), *((each, m) for each in ("complete", "average") for m in METRICS)],
)
def test_the_tree_is_scipys(linkage, metric, matrix, monkeypatch):
    monkeypatch.setattr("shoal.engine.linkage._MATRIX_CLUSTERS", matrix)
    X = blobs(400, 3 + matrix % 9 * 2, 5, matrix)
    ours = shoal.AgglomerativeClustering(n_clusters=7, linkage=linkage, metric=metric).fit(X)
    theirs = hierarchy.linkage(X, linkage, METRICS[metric])
    np.testing.assert_allclose(ours.linkage_matrix_, theirs, 1e-9, 1e-14)
    assert adjusted_rand_score(ours.labels_, hierarchy.fcluster(theirs, 7, "maxclust")) == 1
    assert (ours.predict(X) == ours.labels_).all()


@pytest.mark.parametrize("linkage", ["ward", "complete", "average"])
def test_weights_count_as_rows(linkage, monkeypatch):
    monkeypatch.setattr("shoal.engine.linkage._MATRIX_CLUSTERS", 30)
    X, counts = blobs(100, 2, 4), 1 + np.arange(100) % 3
    theirs = hierarchy.linkage(X.repeat(counts, axis=0), linkage)[:, 2]
    weighted = shoal.AgglomerativeClustering(linkage=linkage).fit(X, sample_weight=counts)
    np.testing.assert_allclose(weighted.linkage_matrix_[:, 2], theirs[-99:])
    repeated = shoal.AgglomerativeClustering(linkage=linkage).fit(X.repeat(counts, axis=0))
    np.testing.assert_allclose(repeated.linkage_matrix_[:, 2], theirs, atol=1e-12)


def test_chains():
    def labels(linkage):
        model = shoal.AgglomerativeClustering(linkage=linkage, distance_threshold=100)
        return model.fit_predict([[0], [70], [150]]).tolist()

    assert (labels("single"), labels("complete")) == ([0, 0, 0], [0, 0, 1])


def test_past_its_limit_it_takes_a_sample_unless_told(lite, command, monkeypatch):
    monkeypatch.setattr("shoal.engine.agglomerative.MOST_LINKED", 500)
    monkeypatch.setattr("shoal.engine.agglomerative.LINKED_SAMPLE", 100)
    lite.points(blobs(600, 2, 3))
    line = "run linkage DB t --columns x,y -k 3"
    assert "a sample of 100 rows" in command(line, lite).out
    assert command(line + " --exact --json", lite).json["exact"]


@pytest.mark.parametrize("copies", [1, 2])
def test_cures_representatives(lite, copies):
    rows = [(0, 0), (4, 0), (0, 4), (4, 4), (2, 2)] * copies
    options = {"n_clusters": 1, "n_representatives": 4, "shrink": 0.5}
    (found,) = shoal.CURE(**options).fit(rows).representatives_
    assert sorted(found.tolist()) == [[1, 1], [1, 3], [3, 1], [3, 3]]
    lite.points(rows)
    result = shoal.connect(lite.url).cluster("t", "cure", columns="x,y", scale="minmax", **options)
    assert (
        sorted(result.largest()[0]["representatives"].strip("[]").split(", "))
        == ["1.0"] * 4 + ["3.0"] * 4
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "k"), [("cure_t0_2000n_2d", 3), ("cure_t1_2000n_2d", 5)])
def test_cure_on_the_papers_shapes(data, name, k, seed):
    truth = [row[-1] for row in read(data, f"benchmarks/{name}")[1]]
    labels = shoal.CURE(n_clusters=k, random_state=seed).fit_predict(
        table(data, f"benchmarks/{name}")[0]
    )
    assert adjusted_rand_score(truth, labels) >= 0.95


def test_cure_keeps_a_loose_cluster_and_copes_with_hubs():
    rng, sizes = np.random.default_rng(0), [900, 900, 600]
    X = rng.normal(*np.repeat([[0, 0.1], [10, 0.1], [50, 3]], sizes, axis=0).T, (2, 2400)).T
    assert np.bincount(shoal.CURE(n_clusters=3).fit_predict(X)).tolist() == sizes
    assert shoal.CURE(n_clusters=5).fit(rng.normal(size=(600, 384))).n_clusters_ == 5
