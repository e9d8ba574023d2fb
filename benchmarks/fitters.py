"""Shoal and its peers on arrays. Each maps (X, k) to labels and a cost: None for the squared
error, and -1 if there is none."""

import numpy as np

ITERATIONS = {"max_iter": 20, "tol": 0}


def squared_error(X, labels):
    sizes = np.maximum(np.bincount(labels), 1)
    gaps = (x - (np.bincount(labels, x) / sizes)[labels] for x in X.T)
    return float(sum(gap @ gap for gap in gaps))


def shoal_options(work, X, k):
    """The algorithm and its options, for an estimator or a command."""
    return {
        "kmeans": ("KMeans", {"init": X[:k].tolist(), **ITERATIONS}),
        "em": ("GaussianMixture", _em_start(X, k) | ITERATIONS),
        "pam": ("PAM", {"n_clusters": k}),
        "birch": ("Birch", {"n_clusters": k}),
        "kmodes": ("KModes", {"n_clusters": k}),
        "optics": ("OPTICS", {"min_samples": 10, "max_eps": 0.5}),
        "hdbscan": ("HDBSCAN", {"min_cluster_size": 50, "min_samples": 10}),
        "single": ("AgglomerativeClustering", {"linkage": "single", "n_clusters": k}),
        "average": ("AgglomerativeClustering", {"linkage": "average", "n_clusters": k}),
    }[work]


def _em_start(X, k):
    precisions = [np.eye(min(X.shape[1], 16)).tolist()] * k
    return {
        "means_init": X[:k].tolist(),
        "weights_init": [1 / k] * k,
        "precisions_init": precisions,
    }


def of_shoal(work):
    import shoal

    def fit(X, k):
        name, options = shoal_options(work, X, k)
        model = getattr(shoal, name)(**options).fit(X)
        return model.labels_, None if work in ("kmeans", "birch", "average") else getattr(
            model, "inertia_", -1
        )

    return fit


def sklearn_kmeans(X, k, algorithm="lloyd"):
    from sklearn.cluster import KMeans

    return KMeans(k, init=X[:k], n_init=1, algorithm=algorithm, **ITERATIONS).fit(X).labels_, None


def sklearn_elkan(X, k):
    return sklearn_kmeans(X, k, "elkan")


def faiss_kmeans(X, k):
    import faiss

    model = faiss.Kmeans(X.shape[1], k, niter=20, max_points_per_centroid=len(X))
    model.train(X, init_centroids=X[:k])
    return model.assign(X)[1], None


def sklearn_em(X, k):
    from sklearn.mixture import GaussianMixture

    start = {name: np.array(value) for name, value in _em_start(X, k).items()}
    model = GaussianMixture(k, init_params="random_from_data", **start, **ITERATIONS)
    return model.fit_predict(X), model.lower_bound_ * len(X)


def fasterpam(X, k):
    import kmedoids
    from sklearn.metrics import euclidean_distances

    found = kmedoids.fasterpam(euclidean_distances(X), k, random_state=0)
    return found.labels.astype(int), float(found.loss)


def betula(X, k):
    import betula_cluster

    return np.asarray(betula_cluster.fit_predict(X, n_clusters=k, method="kmeans")), None


def huang(X, k):
    from kmodes.kmodes import KModes

    model = KModes(k, n_init=1, random_state=0).fit(X)
    return model.labels_.astype(int), float(model.cost_)


def fast(X, k):
    import fast_hdbscan

    return fast_hdbscan.HDBSCAN(min_cluster_size=50, min_samples=10).fit_predict(X), -1


def spanning(X, k):
    """Only the spanning tree: the peer makes no dendrogram and no labels."""
    import quitefastmst

    quitefastmst.mst_euclid(X)
    return np.zeros(len(X), int), -1


def average(X, k):
    import fastcluster
    from scipy.cluster.hierarchy import fcluster

    return fcluster(fastcluster.linkage(X, "average"), k, "maxclust"), None


PEERS = {
    "`fast_hdbscan`": (fast, "f8"),
    "`quitefastmst`": (spanning, "f8"),
    "`fastcluster`": (average, "f8"),
    "scikit-learn": (sklearn_kmeans, "f8"),
    "scikit-learn, Elkan": (sklearn_elkan, "f8"),
    "scikit-learn, float32": (sklearn_kmeans, "f4"),
    "scikit-learn, Elkan, float32": (sklearn_elkan, "f4"),
    "faiss, float32": (faiss_kmeans, "f4"),
    "scikit-learn EM": (sklearn_em, "f8"),
    "`kmedoids`": (fasterpam, "f8"),
    "`kmedoids`, float32": (fasterpam, "f4"),
    "`betula-cluster`": (betula, "f8"),
    "`kmodes`": (huang, "i8"),
}
