"""Cluster PostgreSQL and SQLite tables in place, at any size, inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.engine.errors import InputError, ShoalError

if TYPE_CHECKING:
    from shoal.connection import Clustering, Connection, connect
    from shoal.estimators import (
        CLARANS,
        DBSCAN,
        ISODATA,
        PAM,
        Birch,
        GaussianMixture,
        GridClustering,
        KMeans,
        KModes,
    )
    from shoal.indexes import Index

__all__ = [
    "CLARANS",
    "DBSCAN",
    "ISODATA",
    "PAM",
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
    **dict.fromkeys(("Clustering", "Connection", "connect"), "connection"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(import_module(f"shoal.{_HOMES.get(name, 'estimators')}"), name)


def __dir__() -> list[str]:
    return __all__
