"""Cluster PostgreSQL and SQLite tables in place, at any size, inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.engine.errors import InputError, ShoalError

if TYPE_CHECKING:
    from shoal.connection import Clustering, Connection, connect
    from shoal.estimators import (
        DBSCAN,
        GDBSCAN,
        HDBSCAN,
        OPTICS,
        AgglomerativeClustering,
        GridClustering,
    )
    from shoal.indexes import Index
    from shoal.model_estimators import (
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

# NumPy, Numba and the database drivers load only when they are first needed.
_HOMES = {
    "Index": "indexes",
    **dict.fromkeys(
        ("DBSCAN", "GDBSCAN", "OPTICS", "HDBSCAN", "GridClustering", "AgglomerativeClustering"),
        "estimators",
    ),
    **dict.fromkeys(("Clustering", "Connection", "connect"), "connection"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(import_module(f"shoal.{_HOMES.get(name, 'model_estimators')}"), name)


def __dir__() -> list[str]:
    return __all__
