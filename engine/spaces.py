"""The class of space that each metric has."""

from typing import Any

from shoal.engine.arrays import Floats
from shoal.engine.declaration import DOCUMENTS, SHAPES, is_function
from shoal.engine.features import Fit, Space
lazy from shoal.engine.rulers import spaces
lazy from shoal.engine.rulers.shape_space import ShapeSpace


class RawSpace(Space):
    """For a method that takes values in their own units, and heeds `logged` by itself."""

    def scaled(self, values: Floats) -> Floats:
        return self.filled(values)


def space_for(features: int, metric: str | None, **fields: Any) -> Space:
    kind = RawSpace if fields.get("options", {}).get("is_raw") else Space
    has_predicate = fields.get("options", {}).get("predicate")
    if metric == SHAPES:
        kind = ShapeSpace
    elif (
        metric in (DOCUMENTS, "jaccard", "gower", "hamming") or is_function(metric) or has_predicate
    ):
        kinds = {
            DOCUMENTS: spaces.SparseSpace,
            "jaccard": spaces.SparseSpace,
            "gower": spaces.GowerSpace,
        }
        kind = spaces.PredicateSpace if has_predicate else kinds.get(str(metric), spaces.RuledSpace)
    return kind(features, metric or "euclidean", **fields)


def space_from(stored: dict[str, Any], **held: Any) -> Space:
    """From `Space.stored`, and what that leaves out."""
    listed: dict[str, Any] = {name: tuple(stored.get(name, ())) for name in ("logged", "gates")}
    listed["fit"] = Fit(**stored["fit"])
    return space_for(**stored | listed, **held)
