"""What every estimator shares: scikit-learn's protocol, and running the engine on an array."""

import logging
import sys
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from sklearn.utils import Tags, TargetTags

from shoal.engine.arrays import Array, Floats, Ints, as_floats
from shoal.engine.blocks import Block
from shoal.engine.declaration import GREAT_CIRCLE, Algorithm, is_function
from shoal.engine.errors import InputError, suggestion
from shoal.engine.labels import NOISE, PART_STEP, SKIPPED, Labels
from shoal.engine.options import option, options_of, parsed, values_of, whole
from shoal.engine.workspace import Workspace
lazy from shoal.engine.features import EARTH_RADIUS, Fit, Space
lazy from shoal.engine.ids import Numbering, lowest_ids
lazy from shoal.engine.models import Fitted, Models
lazy from shoal.engine.shelf import Shelf
lazy from shoal.engine.spaces import space_for
lazy from shoal.engine.summary import summarise
lazy from shoal.engine.task import Task
lazy from shoal.storage import arrays
lazy from shoal.storage.sources import LooseRows
lazy from shoal.storage.tables import Form


def _not_fitted(message: str) -> InputError:
    """A program that has imported scikit-learn can catch it as that library's own."""
    theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", AttributeError)
    error: InputError = type("NotFitted", (InputError, theirs), {})(message)
    return error


class Run(NamedTuple):
    """What a fit leaves for an estimator to keep."""

    asked: Any  # the estimator, with its parameters parsed
    block: Block
    labels: Labels
    codes: Ints
    ids: Ints  # of the parts; negative for one with no rows


def jobs_option() -> Any:
    def count(value: Any) -> int | None:
        return None if value == -1 else whole(1, 1024)(value)

    return option(None, count, "N", "Threads; all usable cores by default.")


def seed_option() -> Any:
    return option(None, whole(0, 2**32 - 1), "N", "The seed; 0 by default.")


class Estimator(Algorithm):
    """What scikit-learn expects of a clusterer, for a dataclass of options."""

    labels_: Ints
    n_features_in_: int
    n_jobs: int | None
    _space: Space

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
        return self._fit(X, sample_weight)

    def fit_predict(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None
    ) -> Ints:
        """Cluster the rows of `X`, and return their labels."""
        return self.fit(X, y, sample_weight).labels_

    def _fit(
        self, X: ArrayLike, sample_weight: ArrayLike | None,
        earlier: tuple[Fitted, list[Floats]] | None = None,
    ) -> Self:  # fmt: skip
        """An array is a source whose only page is resident. It may add to an `earlier` tree."""
        asked = parsed(type(self), self.get_params())
        asked._suit_arrays(in_radians=self.metric == "haversine")
        with Workspace(threads=asked.n_jobs) as workspace:
            block, space = self._read(workspace, asked, X) if earlier is None else self._new(X)
            if sample_weight is not None:
                weights = as_floats(sample_weight, "sample_weight")
                if weights.shape != (len(block),):
                    shape = weights.shape
                    raise InputError(f"sample_weight has shape {shape} but X has {len(block)} rows")
                block.weights = weights if block.weights is None else weights * block.weights
            arrays.check_array(block, space)
            space = space.fitted([block], "none", None)
            source = LooseRows.of_blocks(workspace, space, [block], len(block))
            task = Task(workspace, space, source, getattr(asked, "random_state", None) or 0)
            if earlier is not None:
                task.earlier, task.adds_rows = Models.empty(workspace), True
                task.earlier.fitted.append(earlier[0])
                task.earlier.nodes.extend(earlier[1])
            asked = asked.with_chosen(asked.choose(task))
            labels = asked.cluster(task)
            records = summarise(workspace, space, [block], labels, shapes=False).records
            numbered = Numbering(workspace, records, labels.parts, 0).finish()
            ids, codes = numbered.read(0, labels.parts), labels.codes.read(0, len(block))
            lowest = lowest_ids(workspace, labels, numbered).read(0, 2**62)
            self.labels_ = np.append([NOISE] * -SKIPPED, lowest).repeat(PART_STEP).take(codes)
            self._space, self._threads, shape = space, asked.n_jobs, getattr(X, "shape", ())
            plain = 1 if space.shelf else space.features + len(self._apart[0])
            self.n_features_in_ = (*shape[1:], plain)[0]
            self._names: list[str] | None = (
                arrays.column_names(X) if earlier is None else self._names
            )
            self._keep(Run(asked, block, labels, codes, ids))
            self._readers: dict[int, Any] = {}
        for warning in labels.warnings:
            logging.getLogger("shoal").warning("%s", warning)
        return self

    def _read(self, workspace: Workspace, asked: Any, X: ArrayLike) -> tuple[Block, Space]:
        """It also settles `asked`, whose metric may follow from X."""
        (same, within), kinds = asked.attributes, None
        parts, self._apart = arrays.split(X, same, list(within)), (same, list(within))
        predicate = getattr(asked, "predicate", None)
        wants_shapes = bool(
            getattr(asked, "crs", None) or (predicate and not is_function(predicate))
        )
        asked.metric = metric = arrays.metric_for(
            parts.main, asked.metric, wants_shapes=wants_shapes
        )
        asked.check_metric()
        asked.check()
        if form := Form.of(metric, asked.shaping):
            found = arrays.read_objects(workspace, parts.main, form, Shelf(workspace))
        elif asked.takes_categories:
            every = range(np.shape(X)[-1]) if metric == "hamming" else asked.categorical
            found = arrays.read_mixed(
                parts.main, every, asked.numeric, keeps_null=not asked.is_ruled
            )
            kinds = [place in found.readers for place in range(found.block.values.shape[1])]
        else:
            values = arrays.matrix(as_floats(parts.main, "X"))
            if metric == GREAT_CIRCLE and values.shape[1] != 2:
                raise InputError(f"the {self.metric} metric needs 2 columns, not {values.shape[1]}")
            found = arrays.ArrayRows(Block(self._as_degrees(values)), {})
        block, self._readers, objects = arrays.joined_again(found.block, parts), *found[1:]
        return block, space_for(
            block.values.shape[1], metric, grouped=bool(same), gates=tuple(within.values()),
            fit=Fit(is_category=kinds, crs=objects.crs if objects else None), options=asked.shaping,
            shelf=objects.shelf if objects else None,
        )  # fmt: skip

    def _new(self, X: ArrayLike) -> tuple[Block, Space]:
        """Rows for the fitted space, and that with a shelf that has their values too."""
        if not hasattr(self, "_space"):
            raise _not_fitted(f"this {type(self).__name__} is not fitted yet; call fit first")
        X, space = arrays.in_order(X, self._names), self._space
        for width in getattr(X, "shape", ())[1:2]:
            if width != self.n_features_in_:
                wanted = (
                    f"{type(self).__name__} is expecting {self.n_features_in_} features as input"
                )
                raise InputError(f"X has {width} features, but {wanted}")
        parts = arrays.split(X, *self._apart)
        if self.metric == "haversine":
            parts = parts._replace(main=self._as_degrees(arrays.matrix(as_floats(parts.main, "X"))))
        with Workspace(threads=self._threads) as workspace:
            if space.shelf is not None:
                space = replace(space, shelf=Shelf(workspace, space.shelf.size, space.shelf.fill))
            return arrays.read_array(workspace, parts, space, "error"), space

    def _as_given(self, distances: Floats) -> Floats:
        """In radians, under scikit-learn's haversine."""
        return distances / EARTH_RADIUS if self.metric == "haversine" else distances

    def _as_degrees(self, values: Array) -> Floats:
        return np.degrees(values[:, ::-1], order="C") if self.metric == "haversine" else values

    def _suit_arrays(self, *, in_radians: bool) -> None:
        """Fill in the defaults that only arrays have, and give angles a unit."""
        for each in options_of(self) if in_radians else ():
            if each.metavar == "DISTANCE" and isinstance(angle := getattr(self, each.name), float):
                setattr(self, each.name, f"{angle * EARTH_RADIUS!r}m")

    def _keep(self, run: Run) -> None:
        """Set the method's own fitted attributes."""

    def __sklearn_tags__(self) -> Any:
        return Tags(estimator_type="clusterer", target_tags=TargetTags(required=False))
