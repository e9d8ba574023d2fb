"""ISODATA (Ball and Hall 1965): k-means, and between its runs, drop, split or merge clusters.

The paper's limits are distances that few users can guess. Without them, shapes decide. The
*separation* of two sets of rows is the distance between their means over the sum of their
deviations along it: 1.32 for the halves of a Gaussian, 1.73 for those of a uniform stretch, and
more when there is a gap. A cluster splits where some cut across its widest axis passes 1.9
(more, if it has few rows), and two clusters merge below 1.65.

Rounds run on a sample first, and then on all the rows until nothing changes or a state returns.

A round is one k-means and up to two more scans. A tie goes to the first cluster.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import kernel
from shoal.engine.kmeans import Means
from shoal.engine.models import Model
from shoal.engine.nearest import nearest
from shoal.engine.slabs import Slab, Slabs, weight_at

_SPLIT_ABOVE, _MERGE_BELOW = 1.9, 1.65
_LEAST_SIDE = 0.1  # of a cluster's weight, on either side of a cut
_BINS, _BINS_PER_DEVIATION = 64, 8
_MOST_ROUNDS = 40


class _Shapes(NamedTuple):
    """By cluster."""

    rows: Ints
    weights: Floats
    squares: Floats  # by axis too: the mean square of the gaps from the centre


class Isodata(Means):
    def draft(self, k: int) -> Model:
        start = super().draft(k).centres
        if len(self.sample) >= self.rows.rows or self.asked.centres:
            return self.model(start)
        return self.model(self._adapted(Slabs.of(self.task.workspace, self.sample), start, k))

    def finish(self, model: Model, k: int) -> Model:
        return self.model(self._adapted(self.rows, model.centres, k))

    def resume(self, model: Model, k: int) -> Model:
        return self.finish(model, k)

    def _adapted(self, rows: Slabs, centres: Floats, k: int) -> Floats:
        least, seen = self.asked.min_cluster_size, set[bytes]()
        least = rows.spread.weight / (20 * k) if least is None else least
        while True:
            centres = self.iterate(rows, centres)
            shapes = self._shapes(rows, centres)
            is_kept = shapes.weights >= min(least, shapes.weights.max())
            if not is_kept.all():  # the smaller half first: the rest may grow by their rows
                centres = centres[is_kept | (shapes.weights > np.median(shapes.weights[~is_kept]))]
                continue
            state = np.sort(shapes.rows).tobytes()
            if state in seen or len(seen) == _MOST_ROUNDS:
                return centres
            seen.add(state)
            room = (self.asked.max_clusters or 4 * k) - len(centres)
            changed = self._merged(centres, shapes)
            if len(changed) == len(centres):
                changed = self._split(rows, centres, shapes, least, room)
            if len(changed) == len(centres):
                return centres
            centres = changed

    def _members(self, rows: Slabs, centres: Floats) -> Iterable[tuple[Slab, Ints]]:
        return rows.map(lambda _, slab: (slab, nearest(self.metric, slab.points, centres).centres))

    def _shapes(self, rows: Slabs, centres: Floats) -> _Shapes:
        counts, squares = np.zeros(len(centres), np.int64), np.zeros(centres.shape)
        shapes = _Shapes(counts, np.zeros(len(centres)), squares)
        for slab, clusters in self._members(rows, centres):
            _add(slab.points, slab.weights, centres, clusters, shapes)
        squares /= np.maximum(shapes.weights, 1e-300)[:, None]
        return shapes

    def _split(
        self, rows: Slabs, centres: Floats, shapes: _Shapes, least: float, room: int
    ) -> Floats:
        """Each across its widest axis, into the means of its two sides."""
        axes, deviations = shapes.squares.argmax(axis=1), np.sqrt(shapes.squares.max(axis=1))
        bins = np.zeros((3, len(centres), _BINS))
        for slab, clusters in self._members(rows, centres):
            _bin(slab.points, slab.weights, centres, clusters, axes, deviations + 1e-300, bins)
        below = bins.cumsum(axis=2)
        weights, sums, squares = np.stack([below, below[..., -1:] - below], axis=1)
        means, squares = (each / np.maximum(weights, 1e-300) for each in (sums, squares))
        separations = (means[1] - means[0]) / np.sqrt(np.abs(squares - means**2) + 1e-30).sum(
            axis=0
        )
        if self.asked.max_std is None:
            is_even = (
                weights.min(axis=0) >= np.maximum(least, _LEAST_SIDE * shapes.weights)[:, None]
            )
            cuts = (separations * is_even).argmax(axis=1)
            limits = _SPLIT_ABOVE * (1 + 2 / np.sqrt(np.maximum(shapes.rows, 1)))
            is_wide = (separations * is_even).max(axis=1) > limits
        else:
            cuts = np.full(len(centres), _BINS // 2 - 1)
            is_wide = deviations > self.task.space.ball(self.asked.max_std).radius
            is_wide &= weights[:, :, _BINS // 2 - 1].min(axis=0) >= least
        wide = np.flatnonzero(is_wide)
        wide = wide[np.argsort(-deviations[wide], kind="stable")[: max(room, 0)]]
        sides = np.stack([centres, centres])
        sides[:, wide, axes[wide]] += means[:, wide, cuts[wide]] * deviations[wide]
        return np.concatenate([sides[0], sides[1, wide]])

    def _merged(self, centres: Floats, shapes: _Shapes) -> Floats:
        """Each cluster proposes its least separate neighbour, and the closest pairs go first."""
        distance, count = self.asked.min_distance, len(centres)
        limit = _MERGE_BELOW if distance is None else self.task.space.ball(distance).radius
        scores, others = np.empty(count), np.empty(count, np.int64)
        _propose(centres, shapes.squares, distance is None, scores, others)
        merged, is_kept, taken = centres.copy(), np.ones(count, bool), set[int]()
        for one in scores.argsort(kind="stable")[: np.count_nonzero(scores < limit)].tolist():
            pair = [one, int(others[one])]
            if taken.isdisjoint(pair):
                taken.update(pair)
                weights = shapes.weights[pair] + 1e-300
                merged[one] = (weights[:, None] * centres[pair]).sum(axis=0) / weights.sum()
                is_kept[pair[1]] = False
        return merged[is_kept]


@kernel
def _propose(
    centres: Floats, squares: Floats, by_separation: bool, scores: Floats, others: Ints
) -> None:
    for one in range(len(centres)):
        scores[one] = math.inf
        for other in range(len(centres)):
            total = own = theirs = 0.0
            for axis in range(centres.shape[1]):
                total += (centres[one, axis] - centres[other, axis]) ** 2
            for axis in range(centres.shape[1] * by_separation):
                along = (centres[one, axis] - centres[other, axis]) ** 2 / max(total, 1e-300)
                own += along * squares[one, axis]
                theirs += along * squares[other, axis]
            score = math.sqrt(total)
            if by_separation:
                score /= math.sqrt(own) + math.sqrt(theirs)
            if other != one and score < scores[one]:
                scores[one], others[one] = score, other


@kernel
def _add(points: Floats, weights: Floats, centres: Floats, clusters: Ints, shapes: _Shapes) -> None:
    for row, point in enumerate(points):
        cluster, weight = clusters[row], weight_at(weights, row)
        shapes.rows[cluster] += 1
        shapes.weights[cluster] += weight
        for axis in range(len(point)):
            gap = point[axis] - centres[cluster, axis]
            shapes.squares[cluster, axis] += weight * gap * gap


@kernel
def _bin(
    points: Floats, weights: Floats, centres: Floats, clusters: Ints, axes: Ints,
    deviations: Floats, bins: Floats,
) -> None:  # fmt: skip
    """Weights, sums and squares along each cluster's axis, in its deviations."""
    for row, cluster in enumerate(clusters):
        gap = (points[row, axes[cluster]] - centres[cluster, axes[cluster]]) / deviations[cluster]
        at = int(min(max(gap * _BINS_PER_DEVIATION + _BINS // 2, 0), _BINS - 1))
        for power in range(3):
            bins[power, cluster, at] += weight_at(weights, row) * gap**power
