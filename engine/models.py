"""Fitted models, which label any row: the same code labels a run's rows and predicts new ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from shoal.engine import gaussians
from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.features import Space
from shoal.engine.metrics import Euclidean
from shoal.engine.nearest import Measure, given, nearest
from shoal.engine.spill import Spool
from shoal.engine.workspace import Workspace


class Assigned(NamedTuple):
    """For each row. Distances are in the metric's own terms."""

    clusters: Ints
    own: Floats  # to its cluster's representative
    other: Floats  # to the nearest of the others
    costs: Floats
    measures: Floats  # [row, column]: what the result shows


@dataclass
class Model:
    """Each row joins the nearest centre; a tie goes to the first."""

    kind: ClassVar[str] = "centres"

    centres: Floats
    p: float = 2  # the order of the distance
    gamma: float = 1  # what a mismatch of categories adds to its square
    power: int = 2  # of a distance, in the cost

    def __len__(self) -> int:
        return len(self.centres)

    def measure(self, space: Space) -> Measure:
        return space.measure(self.p, self.gamma)

    def assign(self, space: Space, points: Floats, width: int = 1) -> Assigned:
        """`width` is that of the measures."""
        return self._assigned(space, *nearest(self.measure(space), points, self.centres))

    def among(self, chosen: Mask) -> tuple[Self, Ints]:
        """The model that gives only the chosen clusters, and the old number of each of its own."""
        return replace(self, centres=self.centres[chosen]), np.flatnonzero(chosen)

    def figures(self) -> dict[str, Floats]:
        """What the result shows of each cluster."""
        return {}

    def _assigned(self, space: Space, clusters: Ints, own: Floats, other: Floats) -> Assigned:
        if len(space.categories):
            own, other = own * own, other * other
            if len(space.categories) == space.features:  # whole counts stay whole
                own = np.round(own / self.gamma) * self.gamma
        else:
            own, other = space.distances(own), space.distances(other)
        is_square = self.power == 1 or space.is_squared
        return Assigned(clusters, own, other, own if is_square else own * own, own[:, None])


@dataclass(kw_only=True)
class Mixture(Model):
    """Each row joins its likeliest Gaussian. A row's cost is its log-likelihood."""

    kind: ClassVar[str] = "mixture"

    weights: Floats
    factors: Floats  # see `gaussians.Gaussians`
    barred: Floats  # -inf for a component that labels no row, and else 0
    parameters: int  # how many are free

    def gaussians(self) -> gaussians.Gaussians:
        return gaussians.of(self.weights, self.centres, self.factors, self.barred)

    def assign(self, space: Space, points: Floats, width: int = 1) -> Assigned:
        clusters, likelihoods, measures = gaussians.label(self.gaussians(), points, width)
        found = self._assigned(space, *given(Euclidean(), points, self.centres, clusters))
        return found._replace(costs=likelihoods, measures=measures)

    def among(self, chosen: Mask) -> tuple[Self, Ints]:
        return replace(self, barred=np.where(chosen, 0, -np.inf)), np.arange(len(self))

    def figures(self) -> dict[str, Floats]:
        return {"weight": self.weights, "component": np.arange(1, len(self) + 1, dtype=float)}


@dataclass
class Fitted:
    """One group's model."""

    group: bytes  # its digest; empty if there are no groups
    model: Model
    parts: Ints  # of the model's clusters, or their ids once stored; negative if one has no rows
    rows: int
    fingerprint: int  # of those rows
    facts: dict[str, Any]  # how it was fitted
    nodes: int = 0  # of its CF-tree

    def __len__(self) -> int:
        return 1

    @property
    def nbytes(self) -> int:
        return 2048 + sum(getattr(value, "nbytes", 0) for value in vars(self.model).values())

    def predictor(self) -> tuple[Model, Ints]:
        """A model that gives no cluster that has no rows, and the parts of its clusters."""
        model, numbers = self.model.among(self.parts >= 0)
        return model, self.parts[numbers]


@dataclass
class Models:
    """The groups' models in the order of their digests, and their trees' nodes in that order."""

    fitted: Spool[Fitted]
    nodes: Spool[Floats]  # no block has nodes of two trees; all may be left out

    @classmethod
    def empty(cls, workspace: Workspace) -> Self:
        return cls(Spool(workspace), Spool(workspace))


@dataclass
class Finder:
    """Finds the models of groups that are asked for in the order of their digests."""

    models: Models
    _found: Fitted | None = None
    _unread: int = 0  # of its nodes
    _rest: Iterator[Fitted] = field(init=False)
    _blocks: Iterator[Floats] = field(init=False)

    def __post_init__(self) -> None:
        self._rest, self._blocks = iter(self.models.fitted), iter(self.models.nodes)
        self._advance()

    def find(self, group: bytes) -> Fitted | None:
        while self._found is not None and self._found.group < group:
            self._advance()
        return self._found if self._found and self._found.group == group else None

    def nodes(self) -> Iterator[Floats]:
        """Those of the model that was just found, once."""
        while self._unread:
            block = next(self._blocks)
            self._unread -= len(block)
            yield block

    def _advance(self) -> None:
        for _ in self.nodes():
            pass
        self._found = next(self._rest, None)
        self._unread = self._found.nodes if self._found and self.models.nodes.rows else 0
