"""How good a model is: its cost, and its silhouettes (Rousseeuw 1987).

The silhouette *against representatives* compares each row's distances to its own representative
and to the nearest other, so it is cheap for all rows. The *classic* one compares mean distances to
the clusters' rows, so it is taken on a sample. A cluster of one row scores 0 in both.
"""

import math

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.features import Space
from shoal.engine.jit import kernel
from shoal.engine.lanes import WIDE, aligned, fused, load_wide, store, zeros_wide
from shoal.engine.metrics import root
from shoal.engine.models import Assigned, Mixture, Model
from shoal.engine.nearest import Measure, tiled, to_point
from shoal.engine.slabs import Slab, weight_at
lazy from shoal.engine.rulers.tabled import numbered

STRONG, USABLE, WEAK = 0.7, 0.5, 0.25

_CLEARLY = 0.01  # of a cost, or in the mean log-likelihood
_MOST_SAMPLED, _LEAST_SAMPLED = 2048, 512
_SAMPLED_VALUES = 1 << 17


class Scores:
    """Sums for each of a model's clusters, over rows in source order."""

    def __init__(self, model: Model) -> None:
        self.__setstate__((model, np.zeros((len(model), 5))))

    def __getstate__(self) -> tuple[Model, Floats]:
        return self.model, self._sums

    def __setstate__(self, state: tuple[Model, Floats]) -> None:
        self.model, self._sums = state
        self.rows, self.weights, self.costs, self.silhouette_sums, self._distances = self._sums.T

    def add(self, found: Assigned, weights: Floats) -> None:
        _add(found.clusters, found.own, found.other, found.costs, weights, self._sums)

    @property
    def is_perfect(self) -> bool:
        """Whether every row is on its representative."""
        return not self._distances.any()

    @property
    def silhouettes(self) -> Floats:
        counts = (np.maximum(self.rows, self.weights) > 1) & (np.count_nonzero(self.rows) > 1)
        sums = np.where(counts, self.silhouette_sums, 0)
        return np.asarray(sums / np.maximum(self.weights, 1e-300))

    @property
    def silhouette(self) -> float | None:
        if np.count_nonzero(self.rows) < 2:
            return None
        return float((self.silhouettes * self.weights).sum() / self.weights.sum())

    def is_clearly_better(self, other: Scores) -> bool:
        gain = float(other.costs.sum() - self.costs.sum())
        if isinstance(self.model, Mixture):
            return bool(-gain > _CLEARLY * self.weights.sum())
        return bool(gain > _CLEARLY * other.costs.sum())

    @property
    def bic(self) -> float | None:
        if not isinstance(self.model, Mixture):
            return None
        rows = self.rows.sum()  # heavier rows are no more evidence
        likelihood = self.costs.sum() * (rows / self.weights.sum())
        return float(self.model.parameters * math.log(rows) - 2 * likelihood)


def reading(silhouette: float | None) -> str | None:
    """After Kaufman and Rousseeuw 1990."""
    if silhouette is None:
        return None
    words = {"strong": STRONG, "usable": USABLE, "weak": WEAK, "none": -2}
    return next(word for word, least in words.items() if silhouette > least)


def sample_size(space: Space, axes: int) -> int:
    if space.ruler is not None:
        return _LEAST_SAMPLED
    return max(_LEAST_SAMPLED, min(_MOST_SAMPLED, _SAMPLED_VALUES // axes))


def classic_silhouette(space: Space, model: Model, sample: Slab, *, is_all: bool) -> float | None:
    """On the globe it goes by chords. A weight counts as so many rows only if these are all."""
    present, clusters = np.unique(model.assign(space, sample.points).clusters, return_inverse=True)
    if len(present) < 2:
        return None
    if space.alone.ruler is not None:
        space, sample = numbered(space.alone.ruler, sample)
    weights = sample.every_weight
    selves = np.minimum(weights, 1) if is_all else weights
    total = _classic(
        model.measure(space), space.is_squared, sample.points, tiled(sample.points), weights,
        selves, clusters, np.bincount(clusters, weights).astype(float), aligned(len(present), WIDE),
    )  # fmt: skip
    return total / float(weights.sum())


@kernel
def _add(
    clusters: Ints, own: Floats, other: Floats, costs: Floats, weights: Floats, sums: Floats
) -> None:
    for row, cluster in enumerate(clusters):
        weight, larger = weight_at(weights, row), max(own[row], other[row])
        sums[cluster, 0] += 1
        sums[cluster, 1] += weight
        sums[cluster, 2] += weight * costs[row]
        sums[cluster, 4] += weight * own[row]
        if 0 < larger < math.inf:
            sums[cluster, 3] += weight * (other[row] - own[row]) / larger


@kernel
def _classic(
    metric: Measure, is_squared: bool, points: Floats, tiles: Floats, weights: Floats,
    selves: Floats, clusters: Ints, masses: Floats, sums: Floats,
) -> float:  # fmt: skip
    total = 0.0
    for number, tile in enumerate(tiles):
        for cluster in range(len(masses)):
            store(sums, cluster * WIDE, zeros_wide())
        for row, point in enumerate(points):
            at, lengths = clusters[row] * WIDE, to_point(metric, tile, point)
            lengths = lengths if is_squared else root(metric, lengths)
            store(sums, at, fused(lengths, weights[row], load_wide(sums, at)))
        for row in range(number * WIDE, min((number + 1) * WIDE, len(points))):
            mine, other = clusters[row], math.inf
            for cluster, mass in enumerate(masses):
                other = other if cluster == mine else min(other, sums[cluster, row % WIDE] / mass)
            if masses[mine] > selves[row]:
                own = sums[mine, row % WIDE] / (masses[mine] - selves[row])
                total += weights[row] * (other - own) / max(own, other, 1e-300)
    return total
