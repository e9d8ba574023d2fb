"""The algorithms on arrays, in scikit-learn's style. scikit-learn itself is not needed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from shoal.engine import algorithms
from shoal.engine.arrays import Floats, Ints
from shoal.engine.blocks import Block, check
from shoal.engine.errors import InputError, suggestion
from shoal.engine.labels import NOISE, PART_STEP, SKIPPED, is_core
from shoal.engine.options import option, parsed, values_of, whole
from shoal.engine.workspace import Workspace

if TYPE_CHECKING:
    from shoal.engine.features import Space


class Estimator:
    """What scikit-learn expects of a clusterer, for a dataclass of options."""

    labels_: Ints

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
        raise NotImplementedError

    def fit_predict(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> Ints:
        """Cluster the rows of `X`, and return their labels."""
        return self.fit(X, y, sample_weight).labels_

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags  # only scikit-learn calls this

        return Tags(estimator_type="clusterer", target_tags=TargetTags(required=False))


def _job_count(value: Any) -> int | None:
    return None if value == -1 else whole(1, 1024)(value)


@dataclass(kw_only=True, eq=False)
class DBSCAN(algorithms.DBSCAN, Estimator):
    """Exact DBSCAN, for `Connection.cluster` or for an array.

    On an array, `eps` defaults to 0.5. `metric="great-circle"` takes (longitude, latitude) in
    degrees and an `eps` with a unit; `metric="haversine"` takes scikit-learn's (latitude,
    longitude) in radians. Fitting sets `labels_` and `core_sample_indices_`.
    """

    n_jobs: int | None = option(None, _job_count, "N", "Threads; all usable cores by default.")

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Cluster the rows of `X`. Clusters are numbered by falling size, and noise is -1."""
        from shoal.engine.features import EARTH_RADIUS, Space

        run, values = parsed(DBSCAN, self.get_params()), _matrix(X)
        run.eps = 0.5 if run.eps is None else run.eps
        if run.metric == algorithms.GREAT_CIRCLE and values.shape[1] != 2:
            raise InputError(f"the {self.metric} metric needs 2 columns, not {values.shape[1]}")
        if self.metric == "haversine":
            values = np.degrees(values[:, ::-1], order="C")
            run.eps = run.eps if isinstance(run.eps, str) else f"{run.eps * EARTH_RADIUS!r}m"
        run.check()
        space = Space(values.shape[1], run.metric or "euclidean")
        with Workspace(threads=run.n_jobs) as workspace:
            self.labels_, codes = _cluster(workspace, run, space, values, sample_weight)
        self.core_sample_indices_ = np.flatnonzero(is_core(codes))
        self.n_features_in_ = space.features
        return self


def _cluster(
    workspace: Workspace,
    algorithm: algorithms.Algorithm,
    space: "Space",
    values: Floats,
    sample_weight: ArrayLike | None,
) -> tuple[Ints, Ints]:
    """Each row's id and its code. An array is a source whose only page is resident."""
    from shoal.engine.access import OnePage
    from shoal.engine.ids import Numbering
    from shoal.engine.summary import summarise

    weights = None if sample_weight is None else _floats(sample_weight, "sample_weight")
    if weights is not None and weights.shape != (len(values),):
        raise InputError(f"sample_weight has shape {weights.shape} but X has {len(values)} rows")
    block = Block(values, weights)
    names = [f"X[:, {column}]" for column in range(space.features)]
    check(block, names, "sample_weight", on_globe=space.on_globe, allow_missing=False)
    pages = OnePage(space.prepare(block, 0))
    labels = algorithm.label(workspace, space, pages, len(values), locations=False)
    records = summarise(workspace, space, [block], labels, shapes=False).records
    ids = Numbering(workspace, records, labels.parts, 0).finish().read(0, labels.parts)
    codes = labels.codes.read(0, len(values))
    return np.append([NOISE] * -SKIPPED, ids).repeat(PART_STEP).take(codes), codes


def _matrix(X: ArrayLike) -> Floats:
    values = _floats(X, "X")
    if values.ndim != 2 or not values.shape[1]:
        raise InputError(
            f"X must have a row per sample and a column per feature, not shape {values.shape}; "
            "use X.reshape(-1, 1) for one feature"
        )
    return values


def _floats(values: ArrayLike, name: str) -> Floats:
    if hasattr(values, "toarray") or np.ma.is_masked(values):
        raise InputError(f"{name} must be dense: not sparse or masked")
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO" or (
            array.dtype == object and any(isinstance(value, str | bytes) for value in array.flat)
        ):
            raise TypeError("it has text, dates or complex numbers")
        return np.require(array, np.float64, ["C", "A", "W"])
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers only: {error}") from None
