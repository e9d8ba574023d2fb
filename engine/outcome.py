"""What a run of a method of k clusters tells its user, over all its groups."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal.engine.features import Space
from shoal.engine.partitioners import Partitioner
from shoal.engine.scores import USABLE, Scores, reading

_BULK, _TINY = 0.9, 0.05  # shares of the weight


class Outcome:
    def __init__(self, asked: Partitioner, space: Space) -> None:
        self._asked, self._space, self._grouped = asked, space, space.grouped
        self._last: dict[str, Any] = {}
        self._sums: dict[str, Any] = Counter()
        self._troubles: dict[str, tuple[int, str]] = {}  # how many groups have each, and a message
        self._iterations = 0

    def add(self, facts: dict[str, Any], scores: Scores, classic: float | None) -> None:
        sums, weight, silhouette = self._sums, float(scores.weights.sum()), scores.silhouette
        self._last = self._last | facts | {"bic": scores.bic}
        self._iterations = max(self._iterations, facts.get("iterations", 0))
        sums["groups"] += 1
        sums["cost"] += float(scores.costs.sum())
        sums["sampled"] += facts["sample"]["rows"] if "sample" in facts else int(scores.rows.sum())
        for name in ("entries", "nodes", "rows_kept"):
            sums[name] += facts.get("tree", {}).get(name, 0)
        for name, value in (("silhouette", silhouette), ("sample_silhouette", classic)):
            if value is not None:
                sums[name] += weight * value
                sums[name + " weight"] += weight
        for kind, message in self._troubles_of(facts, scores, silhouette or 0):
            count, first = self._troubles.get(kind, (0, message))
            self._troubles[kind] = count + 1, first

    def _troubles_of(
        self, facts: dict[str, Any], scores: Scores, silhouette: float
    ) -> Iterator[tuple[str, str]]:
        asked, sizes = self._asked, scores.weights[scores.rows > 0]
        found, k = len(sizes), facts["k"] or asked.counts.start
        if found < k and not asked.finds_own_k:
            if scores.is_perfect:
                cause = "There is only 1 distinct row" if found == 1 else ""
                cause = cause or f"There are only {found:,} distinct rows"
            elif facts.get("tree", {}).get("entries", k) < k:
                cause = "The tree has too few leaf entries; lower --threshold"
            elif facts.get("sample", {}).get("rows", k) < k:
                cause = "The sample has too few rows; raise --sample"
            else:
                cause = "Some clusters were left with no rows"
            yield cause[:8], f"{cause}: {found:,} of the {k:,} clusters asked for came out."
        share = sizes / sizes.sum()
        if silhouette > USABLE and share.max() > _BULK and share.min() < _TINY:
            tiny = int(scores.rows[scores.rows > 0][share.argmin()])
            yield "outliers", (
                f"The silhouette of {silhouette:.2f} rests on outliers: one cluster has "
                f"{np.floor(1000 * share.max()) / 10}% of the rows, and another just {tiny:,}. "
                "If a column has a long tail, try --log."
            )  # fmt: skip
        if facts.get("converged") is False and getattr(asked, "tol", None) != 0:
            yield "limit", f"Stopped at --max-iter {facts['iterations']} without converging."
        if len(asked.counts) > 1 and facts["k"] == asked.counts[-1]:
            yield "edge", f"The best k is the largest tried; try -k {k}..{min(2 * k, k + 99)}."

    def facts(self) -> dict[str, Any]:
        last, sums = self._last, self._sums
        facts = {"exact": last.get("exact", True), "cost_kind": self._asked.cost_kind}
        facts |= {"cost": float(sums["cost"]), "iterations": self._iterations or None}
        for name in ("silhouette", "sample_silhouette"):
            facts[name] = sums[name] / sums[name + " weight"] if name in sums else None
        facts["reading"] = reading(facts["silhouette"])
        if "sample" in last:
            facts["sample"] = last["sample"] | {"rows": sums["sampled"]}
        if "tree" in last:
            facts["tree"] = {name: sums[name] for name in ("entries", "nodes", "rows_kept")}
            if not self._grouped:
                threshold = float(self._space.distances(last["tree"]["threshold"]))
                facts["tree"] |= {"height": last["tree"]["height"], "threshold": threshold}
        if not self._grouped:
            facts |= {name: last.get(name) for name in ("k", "scores", "bic", "converged")}
            facts["k"] = None if getattr(self._asked, "distance_threshold", None) else facts["k"]
        return facts

    def warnings(self) -> Iterator[str]:
        for count, message in self._troubles.values():
            where = f"In {count:,} of {self._sums['groups']:,} groups{', such as' * (count > 1)}: "
            yield where + message[0].lower() + message[1:] if self._grouped else message
