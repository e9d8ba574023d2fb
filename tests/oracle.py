"""DBSCAN by its definition, from a full matrix of distances. It shares no code with Shoal."""

from fractions import Fraction

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

EARTH_RADIUS = 6_371_008.8
ORDERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


def distances(X, metric="euclidean", p=None):
    if metric == "great-circle":
        lon, lat = np.radians(X).T
        across = np.cos(lat[:, None]) * np.cos(lat) * np.sin((lon[:, None] - lon) / 2) ** 2
        haversine = np.sin((lat[:, None] - lat) / 2) ** 2 + across
        return 2 * EARTH_RADIUS * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
    if metric == "cosine":
        return distances(X / np.linalg.norm(X, axis=1, keepdims=True)) ** 2 / 2
    p = ORDERS.get(metric, p)
    if p in ORDERS.values():
        return cdist(X, X, "minkowski", p=p)
    totals = np.zeros((len(X), len(X)))
    unit = distances(X, "chebyshev").clip(1e-300) if p > 32 else 1  # or powers overflow
    for column in X.T:
        totals += (np.abs(column[:, None] - column) / unit) ** p
    if p == 3:  # in double precision, some systems' cube root of 27 is above 3
        return np.cbrt(totals.astype(np.longdouble)).astype(float)
    return unit * totals ** (1 / p)


def dbscan(X, eps, min_samples, metric="euclidean", p=None, weights=None, groups=None):
    """(labels, core). Clusters are numbered by falling size, then by smallest coordinates."""
    X = np.asarray(X, float).reshape(len(X), -1)
    apart = distances(X, metric, p)
    near = apart <= eps
    if groups is not None:
        near &= np.equal.outer(groups, groups)
    if weights is None:
        core = near.sum(axis=1) >= min_samples
    else:
        exact = np.array([Fraction(str(weight)) for weight in weights])
        core = np.array([exact[row].sum() >= min_samples for row in near])

    found = np.full(len(X), -1)
    for seed in np.flatnonzero(core):
        frontier = [seed] if found[seed] < 0 else []
        while len(frontier):
            found[frontier] = seed
            frontier = np.flatnonzero(near[frontier].any(axis=0) & core & (found < 0))
    for row in np.flatnonzero(~core):
        rivals = np.flatnonzero(near[row] & core)
        if len(rivals):
            found[row] = found[min(rivals, key=lambda r: (apart[row, r], X[r].tolist()))]

    def rank(seed):
        members = X[found == seed]
        return -len(members), min(members.tolist())

    ids = {seed: place for place, seed in enumerate(sorted(set(found) - {-1}, key=rank))}
    return np.array([ids.get(seed, -1) for seed in found], int), core


def same_partition(a, b):
    """Whether two labellings have the same noise, and the same clusters up to their numbers."""
    pairs = set(zip(a, b, strict=True))
    same_noise = all((x == -1) == (y == -1) for x, y in pairs)
    return same_noise and len(pairs) == len(set(a)) == len(set(b))


def clumps(rng, rows, axes):
    """Clusters of differing density over noise, with some repeated rows."""
    centres = rng.uniform(-4, 4, (5, axes))
    which = rng.integers(5, size=rows)
    X = centres[which] + rng.standard_normal((rows, axes)) * (0.1 + 0.15 * which[:, None])
    X[: rows // 6] = rng.uniform(-5, 5, (rows // 6, axes))
    X[rng.integers(rows, size=rows // 8)] = X[rng.integers(rows, size=rows // 8) // 4]
    return rng.permutation(X)


def check_density(labels, apart, near, need, weights=None):
    """That labels are DBSCAN's for these neighbours. A border row may follow any nearest core."""
    labels, near = np.asarray(labels), near | np.eye(len(near), dtype=bool)
    core = near @ (np.ones(len(near)) if weights is None else weights) >= need
    _, sets = connected_components(near[core][:, core])
    assert same_partition(labels[core].tolist(), sets.tolist())
    for row in np.flatnonzero(~core):
        rivals = np.flatnonzero(near[row] & core)
        least = apart[row, rivals].min(initial=np.inf)
        allowed = labels[rivals[apart[row, rivals] <= least * (1 + 1e-6) + 1e-12]]
        assert labels[row] in (allowed if len(rivals) else [-1])
    return core
