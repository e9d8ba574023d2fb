"""Promises 1 and 2: the textbook result, whatever the metric, pages, budget and threads."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.engine import density_based
from shoal.engine.blocks import Block
from shoal.engine.features import Space
from shoal.engine.ids import Numbering
from shoal.engine.labels import is_core, part_of
from shoal.engine.summary import summarise
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.storage.paging import PageLimits, scratch_pages
from tests import oracle
from tests.effort import repeats

METRICS = [
    ("euclidean", None), ("manhattan", None), ("chebyshev", None), ("minkowski", 3),
    ("minkowski", 1.5), ("minkowski", 0.5), ("minkowski", 200), ("cosine", None),
    ("great-circle", None),
]  # fmt: skip


def through_pages(X, eps, m, metric, p, weights, groups, page, memory, threads):
    """(labels, core, cluster records by id) from the engine and scratch pages alone."""
    eps = f"{eps!r}m" if metric == "great-circle" else eps
    algorithm = density_based.DBSCAN(eps=eps, min_samples=m, metric=metric, p=p)
    space = Space(X.shape[1], metric, grouped=groups is not None)
    digests = None if groups is None else np.column_stack([groups << 12, groups])
    block = Block(X, weights, digests)
    with Workspace(memory, threads) as workspace:
        limits = PageLimits(0, 3 * page, page) if page else PageLimits(len(X), 0, 0)
        rows = [space.prepare(block, 0, groups)]
        pages = scratch_pages(workspace, rows, len(X), space, limits)
        source = SimpleNamespace(rows=len(X), pages=lambda _: pages)
        labels = algorithm.label(Task(workspace, space, source, in_full=True))
        records = summarise(workspace, space, [block], labels).records
        ids = Numbering(workspace, records, labels.parts, 0).finish().read(0, labels.parts)
        codes = labels.codes.read(0, len(X))
        by_id = {ids[record["part"]]: record for batch in records for record in batch}
        return np.append(ids, -1)[part_of(codes)], is_core(codes), by_id


def problem(rng, metric, p, axes, on_lattice):
    """Points, and an eps that makes a mix of core rows, border rows and noise."""
    X = oracle.clumps(rng, int(rng.integers(2, 400)), axes)
    if metric == "great-circle":  # about a pole or the 180th meridian, among other places
        X = oracle.clumps(rng, len(X), 2) * 10.0 ** rng.integers(-4, 2)
        X += [(180, 0), (0, 90), (10, 60), (0, 0)][rng.integers(4)]
        X[:, 0], X[:, 1] = (X[:, 0] + 180) % 360 - 180, np.minimum(X[:, 1], 180 - X[:, 1])
    has_exact_ties = metric in oracle.ORDERS or p == 3
    if on_lattice and has_exact_ties:
        X = np.round(X * rng.choice([1, 3, 10])) + 0.0
    apart = np.sort(oracle.distances(X, metric, p), axis=1)
    eps = float(np.quantile(apart[:, min(6, len(X) - 1)], rng.uniform(0.2, 0.9), method="lower"))
    if on_lattice and has_exact_ties:
        return X, float(np.round(eps)) if p == 3 else eps
    return X, eps * (1 + 1e-6)


@pytest.mark.parametrize(("metric", "p"), METRICS)
@settings(max_examples=repeats(60))
@given(
    seed=st.integers(0, 2**32),
    axes=st.sampled_from([1, 2, 2, 3, 3, 4, 8, 40]),
    page=st.sampled_from([0, 0, 4, 7, 30, 1000]),
    memory=st.sampled_from([1 << 12, 1 << 16, 1 << 30]),
    threads=st.integers(1, 3),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_equals_brute_force(metric, p, seed, axes, page, memory, threads, flags):
    rng = np.random.default_rng(seed)
    on_lattice, weighted, grouped = flags
    X, eps = problem(rng, metric, p, axes, on_lattice)
    weights = rng.choice([0, 0.1, 0.3, 0.7, 1, 2.5, 40], len(X)) if weighted else None
    groups = rng.integers(1, rng.choice([2, 4, 40]), len(X)) if grouped else None
    m = int(rng.integers(1, 10))

    labels, core, records = through_pages(
        X, eps, m, metric, p, weights, groups, page, memory, threads
    )

    expected, expected_core = oracle.dbscan(X, eps, m, metric, p, weights, groups)
    assert core.tolist() == expected_core.tolist()
    assert oracle.same_partition(labels, expected)
    assert grouped or labels.tolist() == expected.tolist()
    for cluster, record in records.items():
        members = X[labels == cluster]
        assert (record["size"], record["core_rows"]) == (
            len(members),
            core[labels == cluster].sum(),
        )
        assert record["low"].tolist() == members.min(axis=0).tolist()
        assert record["high"].tolist() == members.max(axis=0).tolist()
        assert metric == "cosine" or record["locations"] == len(np.unique(members, axis=0))


@pytest.mark.parametrize("axes", [1, 2, 3, 6, 300])
@pytest.mark.parametrize("m", [4, 150])
@pytest.mark.thinned
def test_larger_arrays_equal_brute_force(axes, m):
    X = oracle.clumps(np.random.default_rng(axes), 2500 if axes < 300 else 1800, axes)
    apart = np.sort(oracle.distances(X), axis=1)
    eps = float(np.median(apart[:, m])) if axes > 1 else 0.004 * m**0.7
    model = shoal.DBSCAN(eps=eps, min_samples=m).fit(X)
    labels, core = oracle.dbscan(X, eps, m)
    assert model.labels_.tolist() == labels.tolist()
    assert model.core_sample_indices_.tolist() == np.flatnonzero(core).tolist()


@pytest.mark.parametrize("eps", [1e-3, 1e-6, 1e-9, 1e-13])
def test_an_eps_far_below_the_extent(eps):
    """Cell keys outgrow the word that they share with the row, and then a word of their own."""
    rng = np.random.default_rng(0)
    X = np.repeat(rng.uniform(0, 1, (60, 2)), 10, axis=0) + rng.standard_normal((600, 2)) * eps
    labels = shoal.DBSCAN(eps=eps, min_samples=4).fit_predict(X)
    assert labels.tolist() == oracle.dbscan(X, eps, 4)[0].tolist()


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**400])
def test_the_scale_of_the_numbers_does_not_matter(scale):
    X = oracle.clumps(np.random.default_rng(1), 300, 2)
    labels = shoal.DBSCAN(eps=0.3 * scale, min_samples=5).fit_predict(X * scale)
    assert labels.tolist() == oracle.dbscan(X, 0.3, 5)[0].tolist()


@pytest.mark.parametrize(("gap", "clusters"), [(1.0001, 2), (0.9999, 1)])
def test_crowded_cells_that_barely_touch(gap, clusters):
    """Two dense diagonal lines, of which only the very last rows may be within eps."""
    along = np.linspace(0, 0.3, 60_000)[:, None] * [1, 1]
    across = np.array([1, -1]) / np.sqrt(2)
    X = np.vstack([along, along + 1.0001 * across, along[-1] + gap * across])
    assert shoal.DBSCAN(eps=1, min_samples=5).fit_predict(X).max() + 1 == clusters


def test_cosine_keeps_exact_ties():
    X = np.array([[1, 1], [3, 3], [-2, 2], [0.1, 0.1], [0, 0]])
    assert shoal.DBSCAN(eps=0, min_samples=2, metric="cosine").fit_predict(X).tolist() == [
        0, 0, -1, 0, -1,
    ]  # fmt: skip
    assert shoal.DBSCAN(eps=1, min_samples=4, metric="cosine").fit(X).core_sample_indices_.size == 4


@pytest.mark.parametrize(("metric", "p"), METRICS)
@pytest.mark.thinned
def test_tables_equal_brute_force(db, small_pages, metric, p):
    rng = np.random.default_rng(5)
    X, eps = problem(rng, metric, p, 3, on_lattice=True)
    weights, groups = rng.choice([0.5, 1, 2], len(X)), rng.integers(2, size=len(X))
    *features, weight, group = db.points(np.column_stack([X, weights, groups]))
    small_pages(7)
    where = {"lon": "x", "lat": "y", "eps": f"{eps}m"}
    where = where if metric == "great-circle" else {"columns": features, "eps": eps}

    db.cluster(**where, min_samples=4, metric=metric, p=p, weight=weight, group_by=group)

    labels, core = oracle.dbscan(X, eps, 4, metric, p, weights, groups)
    assert oracle.same_partition(db.labels(), labels)
    assert db.labels(column="core") == core.tolist()
