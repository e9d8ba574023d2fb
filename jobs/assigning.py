"""Labelling changed rows by a watched clustering's model, for as long as it has not drifted."""

from dataclasses import asdict
from typing import Any

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.features import Space
from shoal.engine.labels import Labels, code_of, part_of
from shoal.engine.predicting import by_models
from shoal.engine.scores import reading
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs.watching import Fitted
from shoal.storage.change_log import NeedsRebuild
from shoal.storage.live.parts import Parts
from shoal.storage.model_table import StoredModel
from shoal.storage.sources import LooseRows


class Assigner:
    def __init__(
        self, workspace: Workspace, space: Space, stored: StoredModel, fitted: dict[str, Any],
        adds: tuple[str, ...],
    ) -> None:  # fmt: skip
        self._workspace, self._space, self._models = workspace, space, stored.models
        self._fitted, self._adds = Fitted(**fitted), adds
        self._gains: dict[int, Floats] = {}  # each cluster's, in weight, cost and silhouettes

    def label(self, block: Block, parts: Parts, sign: int = 1) -> Labels:
        """Count rows in, or with -1 out. A new group needs a model of its own."""
        source, sums = LooseRows.of_block(self._workspace, self._space, block), dict[int, Floats]()
        task = Task(self._workspace, self._space, source)
        labels = by_models(task, self._models, self._adds, self._fitted.most, sums)
        if labels.facts["unknown"]:
            raise NeedsRebuild
        for cluster, values in sums.items():
            self._gains[cluster] = self._gains.get(cluster, 0) + sign * values
        codes = labels.codes.read(0, len(block))
        codes[codes > 0] = code_of(parts.of_clusters(part_of(codes[codes > 0])))
        labels.codes.write(0, codes)
        return labels

    def settle(self, facts: dict[str, Any], changes: int, limit: float) -> dict[str, Any]:
        """Bring the result's facts up to date. Returns what to store as `fitted`."""
        fitted, (weight, cost, silhouettes) = self._fitted, sum(self._gains.values(), np.zeros(3))
        fitted.changes += changes
        facts["cost"] += float(cost)
        rise = abs(facts["cost"] - fitted.cost) / max(abs(fitted.cost), 1e-300)
        facts["drift"] = max(fitted.changes / fitted.rows, rise)
        if facts["drift"] > limit or not fitted.weight + weight > 0:
            raise NeedsRebuild
        if facts["silhouette"] is not None:
            total = facts["silhouette"] * fitted.weight + silhouettes
            facts["silhouette"] = float(total / (fitted.weight + weight))
        fitted.weight += float(weight)
        facts["reading"] = reading(facts["silhouette"])
        facts["exact"] &= not fitted.changes
        return asdict(fitted)

    def figures(self, old: dict[str, Floats], records: Array, ids: Ints) -> dict[str, Floats]:
        """Those of some clusters, from what they were."""
        weights, costs, silhouettes = np.array(
            [self._gains.get(i, np.zeros(3)) for i in ids.tolist()]
        ).T
        total = old["silhouette"] * (records["weight"] - weights) + silhouettes
        now = total / np.maximum(records["weight"], 1e-300)
        return old | {"cost": old["cost"] + costs, "silhouette": np.clip(now, -1, 1)}
