"""Cluster PostgreSQL and SQLite tables in place, at any size, inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.engine.errors import InputError, ShoalError

if TYPE_CHECKING:
    from shoal.connection import Clustering, Connection, connect
    from shoal.estimators import DBSCAN, GridClustering
    from shoal.indexes import Index

__all__ = [
    "DBSCAN",
    "Clustering",
    "Connection",
    "GridClustering",
    "Index",
    "InputError",
    "ShoalError",
    "connect",
]

# NumPy, Numba and the database drivers load only when they are first needed.
_HOMES = {
    "DBSCAN": "estimators",
    "GridClustering": "estimators",
    "Index": "indexes",
    "Clustering": "connection",
    "Connection": "connection",
    "connect": "connection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(import_module(f"shoal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
