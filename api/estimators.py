"""The algorithms on arrays, in scikit-learn's style. scikit-learn itself is not needed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from shoal.engine import algorithms
from shoal.engine.arrays import Floats, Ints, as_floats
from shoal.engine.blocks import Block, check
from shoal.engine.errors import InputError, suggestion
from shoal.engine.labels import NOISE, PART_STEP, SKIPPED, is_core
from shoal.engine.options import option, parsed, values_of, whole
from shoal.engine.workspace import Workspace

if TYPE_CHECKING:
    from shoal.engine.features import Space


class Estimator(algorithms.Algorithm):
    """What scikit-learn expects of a clusterer, for a dataclass of options."""

    labels_: Ints
    n_jobs: int | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, as they were given."""
        return values_of(self)

    def set_params(self, **params: Any) -> Self:
        """Change parameters. They are checked when they are used."""
        known = self.get_params()
        for name, value in params.items():
            if name not in known:
                raise InputError(f"there is no parameter {name!r}{suggestion(name, known)}")
            setattr(self, name, value)
        return self

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Cluster the rows of `X`. Clusters are numbered by falling size, and noise is -1."""
        from shoal.engine.features import Space

        run, values = parsed(type(self), self.get_params()), _matrix(X)
        if run.metric == algorithms.GREAT_CIRCLE and values.shape[1] != 2:
            raise InputError(f"the {self.metric} metric needs 2 columns, not {values.shape[1]}")
        if self.metric == "haversine":
            values = np.degrees(values[:, ::-1], order="C")
        run._suit_arrays(in_radians=self.metric == "haversine")
        run.check()
        space = Space(values.shape[1], run.metric or "euclidean")
        with Workspace(threads=run.n_jobs) as workspace:
            self.labels_, codes = _cluster(workspace, run, space, values, sample_weight)
        self.n_features_in_ = space.features
        self._keep(codes)
        return self

    def fit_predict(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> Ints:
        """Cluster the rows of `X`, and return their labels."""
        return self.fit(X, y, sample_weight).labels_

    def _suit_arrays(self, *, in_radians: bool) -> None:
        """Fill in the defaults that only arrays have."""

    def _keep(self, codes: Ints) -> None:
        """Set the method's own fitted attributes."""

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags  # only scikit-learn calls this

        return Tags(estimator_type="clusterer", target_tags=TargetTags(required=False))


def _job_count(value: Any) -> int | None:
    return None if value == -1 else whole(1, 1024)(value)


def _jobs_option() -> Any:
    return option(None, _job_count, "N", "Threads; all usable cores by default.")


@dataclass(kw_only=True, eq=False)
class DBSCAN(algorithms.DBSCAN, Estimator):
    """Exact DBSCAN, for `Connection.cluster` or for an array.

    On an array, `eps` defaults to 0.5. `metric="great-circle"` takes (longitude, latitude) in
    degrees and an `eps` with a unit; `metric="haversine"` takes scikit-learn's (latitude,
    longitude) in radians. Fitting sets `labels_` and `core_sample_indices_`.
    """

    n_jobs: int | None = _jobs_option()

    def _suit_arrays(self, *, in_radians: bool) -> None:
        from shoal.engine.features import EARTH_RADIUS

        self.eps = 0.5 if self.eps is None else self.eps
        if in_radians and not isinstance(self.eps, str):
            self.eps = f"{self.eps * EARTH_RADIUS!r}m"

    def _keep(self, codes: Ints) -> None:
        self.core_sample_indices_ = np.flatnonzero(is_core(codes))


@dataclass(kw_only=True, eq=False)
class GridClustering(algorithms.GridClustering, Estimator):
    """GRID clustering, for `Connection.cluster` or for an array. Fitting sets `labels_`."""

    n_jobs: int | None = _jobs_option()


def _cluster(
    workspace: Workspace,
    algorithm: algorithms.Algorithm,
    space: "Space",
    values: Floats,
    sample_weight: ArrayLike | None,
) -> tuple[Ints, Ints]:
    """Each row's id and its code. An array is a source whose only page is resident."""
    from shoal.engine.ids import Numbering
    from shoal.engine.summary import summarise
    from shoal.storage.sources import LooseRows

    weights = None if sample_weight is None else as_floats(sample_weight, "sample_weight")
    if weights is not None and weights.shape != (len(values),):
        raise InputError(f"sample_weight has shape {weights.shape} but X has {len(values)} rows")
    block = Block(values, weights)
    names = [f"X[:, {column}]" for column in range(space.features)]
    check(block, names, "sample_weight", on_globe=space.on_globe, allow_missing=False)
    source = LooseRows(workspace, space, len(values), lambda: [space.prepare(block, 0)])
    labels = algorithm.label(workspace, space, source, locations=False)
    records = summarise(workspace, space, [block], labels, shapes=False).records
    ids = Numbering(workspace, records, labels.parts, 0).finish().read(0, labels.parts)
    codes = labels.codes.read(0, len(values))
    return np.append([NOISE] * -SKIPPED, ids).repeat(PART_STEP).take(codes), codes


def _matrix(X: ArrayLike) -> Floats:
    values = as_floats(X, "X")
    if values.ndim != 2 or not values.shape[1]:
        raise InputError(
            f"X must have a row per sample and a column per feature, not shape {values.shape}; "
            "use X.reshape(-1, 1) for one feature"
        )
    return values
