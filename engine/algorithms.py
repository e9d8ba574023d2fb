"""The list of all the algorithms."""

from shoal.engine import agglomerative, density_based, hierarchies, partitioners, subspaces
from shoal.engine.declaration import Algorithm
from shoal.engine.errors import InputError, suggestion

_DECLARED: list[type[Algorithm]] = [
    density_based.DBSCAN, density_based.GDBSCAN, hierarchies.OPTICS, hierarchies.HDBSCAN,
    hierarchies.GridClustering, *partitioners.DECLARED, agglomerative.AgglomerativeClustering,
    agglomerative.CURE, subspaces.CLIQUE,
]  # fmt: skip
ALGORITHMS = {each.name: each for each in _DECLARED}


def algorithm_named(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        hint = suggestion(name, ALGORITHMS) or f"; choose from {', '.join(ALGORITHMS)}"
        raise InputError(f"there is no algorithm {name!r}{hint}")
    return ALGORITHMS[name]
