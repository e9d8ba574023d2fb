"""Cluster PostgreSQL and SQLite tables in place, at any size, inside a memory budget."""

from shoal.engine.errors import InputError, ShoalError
lazy from shoal.connection import Clustering, Connection, connect
lazy from shoal.estimators import (
    DBSCAN,
    GDBSCAN,
    HDBSCAN,
    OPTICS,
    AgglomerativeClustering,
    GridClustering,
)
lazy from shoal.indexes import Index
lazy from shoal.model_estimators import (
    CLARANS,
    CLIQUE,
    CURE,
    ISODATA,
    PAM,
    Birch,
    GaussianMixture,
    KMeans,
    KModes,
)

__all__ = [
    "CLARANS",
    "CLIQUE",
    "CURE",
    "DBSCAN",
    "GDBSCAN",
    "HDBSCAN",
    "ISODATA",
    "OPTICS",
    "PAM",
    "AgglomerativeClustering",
    "Birch",
    "Clustering",
    "Connection",
    "GaussianMixture",
    "GridClustering",
    "Index",
    "InputError",
    "KMeans",
    "KModes",
    "ShoalError",
    "connect",
]
