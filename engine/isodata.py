"""ISODATA (Ball and Hall 1965): k-means, and between its runs, drop, split or merge clusters.

The paper's limits are distances that few users can guess. Without them, shapes decide. The
*separation* of two sets of rows is the distance between their means over the sum of their
deviations along it: 1.32 for the halves of a Gaussian, 1.73 for those of a uniform stretch, and
more when there is a gap. A cluster splits when its halves pass 2, and two merge below 1.65.

Rounds run on a sample first, and then on all the rows until nothing changes or a state returns.
"""

from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import kernel
from shoal.engine.kmeans import Means
from shoal.engine.models import Model
from shoal.engine.nearest import nearest
from shoal.engine.slabs import Slabs, weight_at

_SPLIT_ABOVE, _MERGE_BELOW = 2.0, 1.65
_LEAST_SHAPED = 16  # rows; fewer seem to have gaps by chance
_MOST_ROUNDS = 40


class _Shapes(NamedTuple):
    """By cluster and axis: sums over rows, and then their means."""

    rows: Ints
    weights: Floats
    squares: Floats  # of the gaps from the centre
    gaps: Floats  # without their signs
    above: Floats  # of the centre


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
                changed = self._split(centres, shapes, least, room)
            if len(changed) == len(centres):
                return centres
            centres = changed

    def _shapes(self, rows: Slabs, centres: Floats) -> _Shapes:
        sums = np.zeros((3, *centres.shape))
        shapes = _Shapes(np.zeros(len(centres), np.int64), np.zeros(len(centres)), *sums)
        for slab, found in rows.map(lambda _, s: (s, nearest(self.metric, s.points, centres))):
            _add(slab.points, slab.weights, centres, found.centres, shapes)
        sums /= np.maximum(shapes.weights, 1e-300)[:, None]
        return shapes

    def _split(self, centres: Floats, shapes: _Shapes, least: float, room: int) -> Floats:
        """Each along its widest axis, into the means of its two sides."""
        at = np.arange(len(centres)), shapes.squares.argmax(axis=1)
        variances, above = shapes.squares[at], np.clip(shapes.above[at], 1e-12, 1 - 1e-12)
        apart = shapes.gaps[at] / (2 * above * (1 - above))
        if self.asked.max_std is None:
            within = np.sqrt(np.maximum(variances - apart * shapes.gaps[at] / 2, 0))
            is_wide = (apart > _SPLIT_ABOVE * 2 * within) & (shapes.rows >= _LEAST_SHAPED)
        else:
            is_wide = np.sqrt(variances) > self.task.space.ball(self.asked.max_std).radius
        is_wide &= np.minimum(above, 1 - above) * shapes.weights >= least
        wide = np.flatnonzero(is_wide)
        wide = wide[np.argsort(-variances[wide], kind="stable")[: max(room, 0)]]
        lower, upper = centres.copy(), centres.copy()
        lower[wide, at[1][wide]] -= (apart * above)[wide]
        upper[wide, at[1][wide]] += (apart * (1 - above))[wide]
        return np.concatenate([lower, upper[wide]])

    def _merged(self, centres: Floats, shapes: _Shapes) -> Floats:
        """Each cluster proposes its least separate neighbour, and the closest pairs go first."""
        limit, proposals = _MERGE_BELOW, []
        for one, centre in enumerate(centres):
            squares = np.square(centres - centre)
            scores = np.sqrt(squares.sum(axis=1))
            if self.asked.min_distance is None:
                along = squares / np.maximum(scores * scores, 1e-300)[:, None]
                spreads = (along * shapes.squares[one], along * shapes.squares)
                with np.errstate(divide="ignore", invalid="ignore"):
                    scores /= sum(np.sqrt(each.sum(axis=1)) for each in spreads)
            else:
                limit = self.task.space.ball(self.asked.min_distance).radius
            scores[one] = np.inf
            proposals.append((scores.min(), one, int(scores.argmin())))
        merged, is_kept, taken = centres.copy(), np.ones(len(centres), bool), set[int]()
        for _, *pair in sorted(each for each in proposals if each[0] < limit):
            if taken.isdisjoint(pair):
                taken.update(pair)
                merged[pair[0]] = np.average(centres[pair], 0, shapes.weights[pair] + 1e-300)
                is_kept[pair[1]] = False
        return merged[is_kept]


@kernel
def _add(points: Floats, weights: Floats, centres: Floats, clusters: Ints, shapes: _Shapes) -> None:
    for row, point in enumerate(points):
        cluster, weight = clusters[row], weight_at(weights, row)
        shapes.rows[cluster] += 1
        shapes.weights[cluster] += weight
        for axis in range(len(point)):
            gap = point[axis] - centres[cluster, axis]
            shapes.squares[cluster, axis] += weight * gap * gap
            shapes.gaps[cluster, axis] += weight * abs(gap)
            shapes.above[cluster, axis] += weight * (gap > 0)
