"""The algorithms on arrays, in scikit-learn's style. scikit-learn itself is not needed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shoal.engine import agglomerative, density_based, hierarchies
from shoal.engine.arrays import Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.labels import NOISE, SKIPPED, is_core, part_of
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace
from shoal.fitting import Estimator, Run, jobs_option
from shoal.model_estimators import Modelled
lazy from shoal.engine.dendrogram import Dendrogram, leaves_of, linkage_matrix
lazy from shoal.engine.predicting import Radii, by_rows
lazy from shoal.engine.task import Task
lazy from shoal.storage.sources import LooseRows


class _ByRows(Estimator):
    """New rows are labelled by a copy of the fitted ones: all, or the core rows."""

    def predict(self, X: ArrayLike) -> Ints:
        """The cluster of each row's nearest such row, if that is near enough, or else -1."""
        block, space = self._new(X)
        groups = None if self._groups is None else self._groups[self._rows]
        anchors = Block(self._values[self._rows], self.labels_[self._rows].astype(float), groups)
        with Workspace(threads=self._threads) as workspace:
            source = LooseRows.of_blocks(workspace, space, [block], len(block))
            both = source.with_anchors([block], Spool.of(workspace, [anchors]))
            codes = by_rows(
                Task(workspace, space, both), len(block), self._reach, self._radii
            ).codes
        return np.maximum(part_of(codes.read(0, len(block))), NOISE)

    def _keep(self, run: Run) -> None:
        labels = run.labels
        self._reach: Any = labels.reach
        self._rows: Any = slice(None)
        self._radii = None
        if labels.radii is None:
            self._rows = np.flatnonzero(is_core(run.codes))
        else:
            self._radii = Radii.by_id(labels.radii, Vector.holding(Workspace(), run.ids))
        self._values, self._groups = run.block.values.copy(), run.block.groups
        self.n_clusters_ = int(self.labels_.max(initial=NOISE)) + 1


class _WithTree(Estimator):
    _vectors: list[Floats]

    @property
    def linkage_matrix_(self) -> Floats:
        """The tree in SciPy's form."""
        with Workspace() as workspace:
            tree = Dendrogram(workspace, *(Vector.holding(workspace, v) for v in self._vectors))
            matrix = linkage_matrix(tree.nodes(Vector(workspace, sum(map(len, self._vectors)))))
        matrix[:, 2] = self._as_given(matrix[:, 2])
        return matrix

    def _keep_tree(self, run: Run) -> None:
        if structure := run.labels.structure:
            self._vectors = [structure[name].read(0, 2**62) for name in ("leaves", "merges")]
        else:
            model = vars(self)["_model"]
            self._vectors = [leaves_of(model.weights), model.merges]


@dataclass(kw_only=True, eq=False)
class DBSCAN(density_based.DBSCAN, _ByRows):
    """Exact DBSCAN, for `Connection.cluster` or for an array.

    On an array, `eps` defaults to 0.5. `metric="great-circle"` takes (longitude, latitude) in
    degrees and an `eps` with a unit; `metric="haversine"` takes scikit-learn's (latitude,
    longitude) in radians. Fitting sets `labels_` and `core_sample_indices_`.
    """

    n_jobs: int | None = jobs_option()

    def _suit_arrays(self, *, in_radians: bool) -> None:
        self.eps = 0.5 if self.eps is self.predicate is None else self.eps
        super()._suit_arrays(in_radians=in_radians)

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        self.core_sample_indices_ = self._rows


@dataclass(kw_only=True, eq=False)
class GDBSCAN(DBSCAN):
    """DBSCAN by the name of its generalised form. `predicate` may be a function of two rows."""

    name = "gdbscan"


@dataclass(kw_only=True, eq=False)
class GridClustering(hierarchies.GridClustering, _ByRows, _WithTree):
    """GRID clustering, for `Connection.cluster` or for an array. Fitting sets `labels_`."""

    n_jobs: int | None = jobs_option()

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        self._keep_tree(run)


@dataclass(kw_only=True, eq=False)
class HDBSCAN(hierarchies.HDBSCAN, _ByRows, _WithTree):
    """HDBSCAN, for `Connection.cluster` or for an array. Fitting also sets `probabilities_`."""

    n_jobs: int | None = jobs_option()

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        self._keep_tree(run)
        assert run.labels.measures is not None
        self.probabilities_ = run.labels.measures.values.read(0, len(run.codes))[:, 0]


@dataclass(kw_only=True, eq=False)
class OPTICS(hierarchies.OPTICS, _ByRows):
    """OPTICS, for `Connection.cluster` or for an array.

    Fitting also sets scikit-learn's `ordering_`, `reachability_`, `core_distances_`,
    `predecessor_` and `cluster_hierarchy_`, and the `max_eps_` that was used.
    """

    n_jobs: int | None = jobs_option()

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        assert run.labels.measures is not None
        assert run.labels.tree is not None
        measures = run.labels.measures.values.read(0, len(run.codes)).copy()
        is_there = part_of(run.codes) != SKIPPED
        measures[~is_there] = -1
        positions, predecessors = measures[:, [0, 3]].T.astype(np.int64)
        self.ordering_ = np.empty(is_there.sum(), np.int64)
        self.ordering_[positions[is_there]] = np.flatnonzero(is_there)
        distances = self._as_given(np.where(measures[:, 1:3] < 0, np.inf, measures[:, 1:3]))
        self.reachability_, self.core_distances_ = distances.T.copy()
        self.predecessor_ = np.append(self.ordering_, -1)[predecessors]
        (clusters,) = run.labels.tree()
        self.cluster_hierarchy_ = np.column_stack(
            [clusters["first_position"], clusters["last_position"]]
        )
        self.max_eps_ = run.asked.max_eps


@dataclass(kw_only=True, eq=False)
class AgglomerativeClustering(agglomerative.AgglomerativeClustering, Modelled, _ByRows, _WithTree):
    """Linkage, for `Connection.cluster` or for an array. Fitting also sets `linkage_matrix_`."""

    def predict(self, X: ArrayLike) -> Ints:
        """The cluster of each row's nearest leaf."""
        return _ByRows.predict(self, X) if hasattr(self, "_values") else Modelled.predict(self, X)

    def _keep(self, run: Run) -> None:
        vars(self).pop("_values", None)
        (_ByRows if run.labels.structure else Modelled)._keep(self, run)
        self._keep_tree(run)
