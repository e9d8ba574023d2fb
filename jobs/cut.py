"""Reading other clusters from a result's stored tree or order. The source is not read."""

import time
from dataclasses import asdict
from typing import Any

import numpy as np

from shoal.engine.arrays import Floats
from shoal.engine.dendrogram import linkage_matrix
from shoal.engine.errors import InputError
from shoal.engine.labels import TREE_NODE
from shoal.engine.options import changed_values, parsed_parts, values_of
from shoal.engine.progress import Progress
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs.definition import Cut, Resources
from shoal.jobs.home import Home
from shoal.jobs.plan import Plan, make_plan
from shoal.jobs.predict import Predictor, job_of
from shoal.jobs.publish import Publisher
from shoal.storage.catalog import Entry
from shoal.storage.layout import Tables
from shoal.storage.stored_rows import StoredRows


def cut(home: Home, typed: str, options: dict[str, Any], progress: Progress | None) -> Entry:
    """The cut becomes part of the definition, so a refresh keeps it."""
    started, entry = time.perf_counter(), home.entry(typed)
    asked, resources = parsed_parts((Cut, Resources), options)
    job = job_of(entry)
    before, job.algorithm = job.algorithm, job.algorithm.recut(changed_values(asked))
    if options.get("memory") is None:
        resources.memory = job.resources.memory
    kept = {k: v for k, v in entry.definition["options"].items() if k not in values_of(before)}
    definition = entry.definition | {"options": changed_values(job.algorithm) | kept}
    column = None
    if job.data.write_column is not None:
        home.check_source(repr(typed), entry.definition["source"])
        column = make_plan(home, job, overwrite=False).label_column

    with Workspace(**asdict(resources), progress=progress) as workspace:
        known = Predictor.load(workspace, home, typed, whole=True)
        algorithm, stored = job.algorithm.with_chosen(known.space.fit.chosen), known.stored
        algorithm.check()
        with home.catalog(writes=False) as catalog:
            extract = StoredRows(workspace, catalog, known.entry, stored)
        task = Task(
            workspace, known.space, extract.source(known.space), job.data.seed, in_full=True,
            earlier=stored.models, structure=stored.structure or None, recuts=True,
        )  # fmt: skip
        labels = algorithm.cluster(task)
        facts = {name: known.entry.facts[name] for name in ("exact", "sample")}
        labels = labels._replace(facts={**labels.facts, **facts, "mode": "cut"})
        plan = Plan(job, entry.name, extract.selection, (), None, entry, label_column=column)

        def is_as_read(now: Entry | None) -> bool:
            return now is not None and now.result == entry.result == known.entry.result

        publisher = Publisher(home, plan, workspace, started, definition, is_as_read)
        return publisher.publish(extract, known.space, labels, is_new_fit=False)


def stored_linkage(home: Home, typed: str) -> Floats:
    with home.catalog(writes=False) as catalog:
        entry = catalog.named(typed)
        table = catalog.database.find(Tables.of_result(catalog, entry.result).tree)
        if table is None:
            raise InputError(f"{entry.name} has no tree")
        sql = f"SELECT node, parent, height, size, cluster FROM {table.name.sql} ORDER BY node"
        return linkage_matrix(
            np.array(rows, TREE_NODE) for rows in catalog.database.batches(sql, 10_000)
        )
