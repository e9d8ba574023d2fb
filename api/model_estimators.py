"""The methods with k clusters on arrays, in scikit-learn's style."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from shoal.engine import agglomerative, partitioners, subspaces
from shoal.engine.arrays import Floats, Ints, spans
from shoal.engine.errors import InputError
from shoal.engine.labels import NOISE, Labels, is_core, part_of
from shoal.engine.workspace import Workspace
from shoal.fitting import Estimator, Run, jobs_option, seed_option
lazy from shoal.engine.cf_nodes import leaf_means
lazy from shoal.engine.features import degrees_of
lazy from shoal.engine.models import Fitted, Model, Models
lazy from shoal.engine.predicting import by_models
lazy from shoal.engine.task import Task
lazy from shoal.storage.sources import LooseRows


@dataclass(kw_only=True, eq=False)
class _ByModel(Estimator):
    if TYPE_CHECKING:
        _fitted: Fitted = field(init=False)

    random_state: int | None = seed_option()
    n_jobs: int | None = jobs_option()

    def predict(self, X: ArrayLike) -> Ints:
        """Each row's cluster."""
        return np.maximum(part_of(self._labelled(X).codes.read(0, 2**62)), NOISE)

    def _labelled(self, X: ArrayLike, measures: tuple[str, ...] = ()) -> Labels:
        block, space = self._new(X)
        with Workspace(threads=self._threads) as workspace:
            models, source = (
                Models.empty(workspace),
                LooseRows.of_blocks(workspace, space, [block], len(block)),
            )
            models.fitted.append(self._fitted)
            return by_models(Task(workspace, space, source), models, measures)


class Modelled(_ByModel):
    """Fitting sets `labels_`, `cluster_centers_`, `inertia_`, `n_clusters_`, `n_iter_`,
    `silhouette_`, `sample_silhouette_`, and `scores_` for each k that was tried."""

    def score(self, X: ArrayLike, y: None = None) -> float:
        """The opposite of the rows' cost."""
        return -float(np.nansum(self._costs(X)))

    def _costs(self, X: ArrayLike) -> Floats:
        """NaN for a row that has no direction."""
        block, space = self._new(X)
        rows, costs = space.prepare(block, 0), np.full(len(block), np.nan)
        costs[rows.numbers] = self._model.assign(space, rows.points).costs
        return costs

    def _keep(self, run: Run) -> None:
        assert run.labels.models is not None
        facts = run.labels.facts
        if (fitted := next(iter(run.labels.models.fitted), None)) is None:
            raise InputError("X has no rows to fit")
        is_empty, ids = fitted.parts < 0, run.ids.copy()
        ids[is_empty] = np.arange(len(ids) - is_empty.sum(), len(ids))
        self._fitted = replace(fitted, parts=ids)
        self._model: Model = fitted.model
        self._order = ids.argsort()
        centres = self._model.centres[self._order]
        centres = degrees_of(centres) if self._space.on_globe else centres
        self.cluster_centers_ = (
            np.radians(centres[:, ::-1]) if self.metric == "haversine" else centres
        )
        if self._space.shelf or (self._space.fit.is_category and not self._space.is_placed):
            del self.cluster_centers_  # they are no rows of numbers
        self.n_clusters_, self.inertia_, self.n_iter_ = len(ids), facts["cost"], facts["iterations"]
        self.silhouette_, self.sample_silhouette_ = facts["silhouette"], facts["sample_silhouette"]
        self.scores_, self.exact_ = facts["scores"], facts["exact"]


@dataclass(kw_only=True, eq=False)
class KMeans(partitioners.KMeans, Modelled):
    """k-means, for `Connection.cluster` or for an array."""


@dataclass(kw_only=True, eq=False)
class ISODATA(partitioners.ISODATA, Modelled):
    """ISODATA, for `Connection.cluster` or for an array."""


class _WithMedoids(Modelled):
    def _keep(self, run: Run) -> None:
        super()._keep(run)
        rows = np.flatnonzero(is_core(run.codes))
        self.medoid_indices_ = rows[self.labels_[rows].argsort()]


@dataclass(kw_only=True, eq=False)
class PAM(partitioners.PAM, _WithMedoids):
    """PAM, for `Connection.cluster` or for an array. Fitting also sets `medoid_indices_`."""


@dataclass(kw_only=True, eq=False)
class CLARANS(partitioners.CLARANS, _WithMedoids):
    """CLARANS, for `Connection.cluster` or for an array. Fitting also sets `medoid_indices_`."""


@dataclass(kw_only=True, eq=False)
class GaussianMixture(partitioners.GaussianMixture, Modelled):
    """EM, for `Connection.cluster` or for an array.

    Fitting also sets `weights_`, `means_`, `covariances_` and `converged_`.
    """

    def predict_proba(self, X: ArrayLike) -> Floats:
        """[row, cluster]"""
        measures = self._labelled(X, ("probability", "probabilities")).measures
        assert measures is not None
        return np.asarray(measures.values.read(0, 2**62)[:, 1 + self._order])

    def score_samples(self, X: ArrayLike) -> Floats:
        """Each row's log-likelihood."""
        return self._costs(X)

    def score(self, X: ArrayLike, y: None = None) -> float:
        """The mean log-likelihood."""
        return float(np.nanmean(self._costs(X)))

    def bic(self, X: ArrayLike) -> float:
        """The Bayesian information criterion. Lower is better."""
        likelihoods = self._costs(X)
        likelihoods = likelihoods[~np.isnan(likelihoods)]
        return float(self._parameters * np.log(len(likelihoods)) - 2 * likelihoods.sum())

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        model: Any = self._model
        self.weights_, self.means_ = model.weights[self._order], self.cluster_centers_
        self.converged_, self._parameters = run.labels.facts["converged"], model.parameters
        factors = model.factors[self._order]
        if run.asked.covariance_type == "full":
            roots = np.linalg.inv(factors)
            self.covariances_ = roots @ roots.transpose(0, 2, 1)
        else:
            axes = slice(None) if run.asked.covariance_type == "diag" else 0
            self.covariances_ = factors[:, axes, 0] ** -2


@dataclass(kw_only=True, eq=False)
class KModes(partitioners.KModes, Modelled):
    """k-modes and k-prototypes, for `Connection.cluster`, an array of any type, or a data frame.

    `cluster_centers_` has the original values, and `categorical_` the positions of the categories.
    """

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        codes, self.cluster_centers_ = self.cluster_centers_, self.cluster_centers_.astype(object)
        for place, reader in self._readers.items():
            for cluster, code in enumerate(codes[:, place].tolist()):
                self.cluster_centers_[cluster, place] = reader.original(code)
        self.categorical_, self.gamma_ = list(self._readers), self._model.gamma


@dataclass(kw_only=True, eq=False)
class Birch(partitioners.Birch, Modelled):
    """BIRCH, for `Connection.cluster` or for an array.

    Fitting also sets `threshold_`, and the leaf entries' `subcluster_centers_`.
    """

    def partial_fit(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to the tree, and cluster its entries again. `labels_` are these rows'."""
        if not hasattr(self, "_fitted"):
            return self.fit(X, y, sample_weight)
        return self._fit(X, sample_weight, (self._fitted, self._nodes))

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        assert run.labels.models is not None
        self._nodes: list[Floats] = list(run.labels.models.nodes)
        self.threshold_ = run.labels.facts["tree"]["threshold"]
        self.subcluster_centers_ = leaf_means(np.concatenate(self._nodes), self._space.axes)


@dataclass(kw_only=True, eq=False)
class CURE(agglomerative.CURE, Modelled):
    """CURE, for `Connection.cluster` or for an array. Fitting also sets `representatives_`."""

    def _keep(self, run: Run) -> None:
        super()._keep(run)
        model: Any = self._model
        values = self._space.unprepared(model.points)
        values = np.radians(values[:, ::-1]) if self.metric == "haversine" else values
        self.representatives_ = [values[model.owners == cluster] for cluster in self._order]


@dataclass(kw_only=True, eq=False)
class CLIQUE(subspaces.CLIQUE, _ByModel):
    """CLIQUE, for `Connection.cluster` or for an array.

    `labels_` has each row's lowest cluster, and `memberships_` every (row, cluster) pair. For each
    cluster, `subspaces_` has its columns and `boxes_` its cover, as [box, column, (from, below)].
    """

    def _keep(self, run: Run) -> None:
        assert run.labels.models is not None
        assert run.labels.members is not None
        if (fitted := next(iter(run.labels.models.fitted), None)) is None:
            raise InputError("X has no rows to fit")
        model: Any = fitted.model
        self._fitted, self.n_clusters_ = replace(fitted, parts=run.ids[: len(model)]), len(model)
        covers = list(model.covers())
        self.subspaces_ = [tuple(covers[at][0].tolist()) for at in self._fitted.parts.argsort()]
        self.boxes_ = [covers[at][1] for at in self._fitted.parts.argsort()]
        self._pairs = np.concatenate([np.empty((0, 2), np.int64), *run.labels.members])
        self._sets = part_of(run.codes)

    @property
    def memberships_(self) -> Ints:
        starts, ends = np.searchsorted(self._pairs[:, 0], [self._sets, self._sets + 1])
        clusters = self._fitted.parts[self._pairs[spans(starts, ends), 1]]
        return np.column_stack([np.arange(len(starts)).repeat(ends - starts), clusters])
