"""Costs with default settings, against each peer's, on the real tables that have labels."""

import csv
import gzip
import os
import warnings
from pathlib import Path

import betula_cluster
import kmedoids
import numpy as np
from kmodes.kmodes import KModes
from sklearn import cluster, metrics, mixture

import shoal
from benchmarks.bench import note
from benchmarks.fitters import squared_error

NUMERIC = ("kmeans", "pam", "clarans", "em", "birch")

_FOLDERS = ("benchmarks", "elki", "multidim", "categorical")
_MOST_FOR_A_MATRIX = 10_000


def table(data, name):
    """The features, and the number of classes."""
    (path,) = data.glob(f"{name}.csv*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        cells = np.array(list(csv.reader(file))[1:])
    X = cells[:, :-1]
    return X if name.startswith("categorical") else X.astype(float), len(set(cells[:, -1]))


def _costs(method, X, k, seed):
    """Shoal's and the peer's."""
    options = {"n_clusters": k, "random_state": seed}
    if method == "kmeans":
        return [each.KMeans(**options).fit(X).inertia_ for each in (shoal, cluster)]
    if method == "em":
        fits = (
            each.GaussianMixture(n_components=k, random_state=seed) for each in (shoal, mixture)
        )
        return [-model.fit(X).score(X) for model in fits]
    if method == "kmodes":
        peer = KModes(n_init=1, **options).fit(np.char.add("c", X))
        return shoal.KModes(**options).fit(X).inertia_, peer.cost_
    if method == "birch":
        theirs = np.asarray(betula_cluster.fit_predict(X, k, method="kmeans", seed=seed))
        return [squared_error(X, each) for each in (shoal.Birch(**options).fit_predict(X), theirs)]
    peer = kmedoids.fasterpam(metrics.euclidean_distances(X), k, random_state=seed, n_cpu=1)
    return getattr(shoal, method.upper())(**options).fit(X).inertia_, peer.loss


def excess(method, X, k, seeds=10):
    """How far Shoal's mean cost is above the peer's, as a share of it."""
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = np.mean([_costs(method, X, k, seed) for seed in range(seeds)], axis=0)
    return (ours - theirs) / abs(theirs)


def quality(bench):
    if "SHOAL_TEST_DATA" not in os.environ:
        return
    data = Path(os.environ["SHOAL_TEST_DATA"])
    names = [
        f"{f}/{path.name.split('.')[0]}" for f in _FOLDERS for path in sorted((data / f).iterdir())
    ]
    tables = {name: table(data, name) for name in names}
    for method in (*NUMERIC, "kmodes"):
        found = {
            name.split("/")[1]: excess(method, X, k)
            for name, (X, k) in tables.items()
            if (method == "kmodes") == name.startswith("categorical")
            and (len(X) <= _MOST_FOR_A_MATRIX or method not in ("pam", "clarans"))
        }
        worst = max(found, key=found.get)
        figure = f"worst {found[worst]:+.2%} ({worst}); mean {np.mean(list(found.values())):+.2%}"
        note(f"Cost of {method} on {len(found)} tables, over the peer's", figure, "+1%")
