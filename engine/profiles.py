"""What sets a cluster apart: each attribute against the whole table, on weighted rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints, Mask, spans

_CATEGORIES, _TERMS = 3, 8  # that a profile lists
_MOST_DRAWN_TAGS = 200
_MOST_VALUES = 1 << 21


class Finding(NamedTuple):
    """Of a number; or of a `value`, whose mean is the share of the rows that have it.

    A number's contrast is in the table's spreads, and a share's is Cohen's h.
    """

    attribute: str
    kind: str  # number, time, category or term
    value: Any
    mean: float
    spread: float | None
    overall_mean: float
    overall_spread: float | None
    contrast: float


@dataclass
class Numbers:
    name: str
    values: Floats  # NaN where it is missing
    weights: Floats
    kind: str = "number"

    @cached_property
    def overall(self) -> tuple[float, float]:
        return self._moments(slice(None)) or (0.0, 0.0)

    def findings(self, rows: Ints) -> list[Finding]:
        if (own := self._moments(rows)) is None:
            return []
        contrast = (own[0] - self.overall[0]) / self.overall[1] if self.overall[1] else 0.0
        return [Finding(self.name, self.kind, None, *own, *self.overall, contrast)]

    def coordinates(self) -> Floats:
        return (self.values - self.overall[0]) / (2 * self.overall[1] or 1)

    def _moments(self, rows: Ints | slice) -> tuple[float, float] | None:
        values, weights = self.values[rows], self.weights[rows]
        if not (is_known := ~np.isnan(values)).any():
            return None
        values, weights = values[is_known], weights[is_known] / weights[is_known].sum()
        mean = values[0] + float((values - values[0]) @ weights)
        return float(mean), float(np.sqrt((values - mean) ** 2 @ weights))


@dataclass
class Tags:
    """A row has at most one category, or any number of terms."""

    name: str
    starts: Ints  # of each row's entries, and the end
    tags: Ints  # of each entry: a place among the values
    values: list[Any]
    weights: Floats
    kind: str

    @cached_property
    def owners(self) -> Ints:
        return np.arange(len(self.weights)).repeat(np.diff(self.starts))

    @cached_property
    def overall(self) -> Floats:
        return self._shares(np.arange(len(self.weights)))

    def findings(self, rows: Ints) -> list[Finding]:
        """The commonest categories, or the terms that stand out most."""
        own, overall = self._shares(rows), self.overall
        present = np.flatnonzero(own)
        contrasts = 2 * (np.arcsin(np.sqrt(own[present])) - np.arcsin(np.sqrt(overall[present])))
        is_term = self.kind == "term"
        order = np.argsort(-(contrasts if is_term else own[present]), kind="stable")
        return [
            Finding(
                self.name,
                self.kind,
                self.values[tag],
                float(own[tag]),
                None,
                float(overall[tag]),
                None,
                float(contrasts[at]),
            )
            for at in order[: _TERMS if is_term else _CATEGORIES].tolist()
            for tag in [int(present[at])]
        ]

    def has(self, value: Any) -> Mask:
        found = np.zeros(len(self.weights), bool)
        found[self.owners[self.tags == self._places[value]]] = True
        return found

    def coordinates(self) -> Floats:
        """[row, tag] for the commonest few. Terms are weighed by their rarity, in unit rows."""
        count = max(2, min(_MOST_DRAWN_TAGS, _MOST_VALUES // len(self.weights)))
        chosen = np.argsort(-self.overall, kind="stable")[:count]
        places = np.full(len(self.values), len(chosen))
        places[chosen] = np.arange(len(chosen))
        found = np.zeros((len(self.weights), len(chosen) + 1))
        if self.kind != "term":
            found[self.owners, places[self.tags]] = 1
            return found
        found[self.owners, places[self.tags]] = 1 - np.log(self.overall[self.tags])
        found[:, -1] = 0
        return np.asarray(found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-9))

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {value: place for place, value in enumerate(self.values)}

    def _shares(self, rows: Ints) -> Floats:
        entries = spans(self.starts[rows], self.starts[rows + 1])
        sums = np.bincount(self.tags[entries], self.weights[self.owners[entries]], len(self.values))
        return np.asarray(np.minimum(sums / self.weights[rows].sum(), 1))


type Attribute = Numbers | Tags


def ranked(attributes: list[Attribute], rows: Ints) -> list[tuple[Attribute, list[Finding]]]:
    """By falling contrast."""
    found = [(each, findings) for each in attributes if (findings := each.findings(rows))]
    return sorted(found, key=lambda pair: -max(abs(each.contrast) for each in pair[1]))


def typical(points: Floats, weights: Floats, rows: Ints, count: int) -> Ints:
    """Those of the rows that are nearest their mean."""
    own = points[rows]
    gaps = own - weights[rows] @ own / weights[rows].sum()
    return rows[np.argsort(np.einsum("ra,ra->r", gaps, gaps), kind="stable")[:count]]
