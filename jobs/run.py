"""One run of a job: table -> blocks -> features -> pages -> algorithm -> labels -> result."""

import json
import logging
import secrets
import time
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from shoal.engine.errors import InputError, ShoalError
from shoal.engine.features import Fit, Space
from shoal.engine.ids import Numbering
from shoal.engine.labels import Labels
from shoal.engine.models import Models
from shoal.engine.partitioners import Partitioner
from shoal.engine.progress import Progress
from shoal.engine.spill import Vector
from shoal.engine.summary import Summary, summarise
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs import advice, reading
from shoal.jobs.definition import Job
from shoal.jobs.home import Home
from shoal.jobs.plan import Plan, make_plan, matching_index
from shoal.storage import layout, views
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.extract import Extract
from shoal.storage.model_table import read_model, write_model
from shoal.storage.names import quote
from shoal.storage.page_format import DamagedPage
from shoal.storage.result_tables import ResultWriter


def run(home: Home, job: Job, progress: Progress | None, *, overwrite: bool = False) -> Entry:
    """Cluster a table, and publish the result."""
    return _execute(home, job, progress, overwrite=overwrite, refreshes=None, refit=True)


def refresh(
    home: Home, typed: str, resources: dict[str, Any], progress: Progress | None, *, refit: bool
) -> Entry:
    """Run a stored definition again. `resources` override its own, for this run only."""
    stored = home.entry(typed).definition
    home.check_source(repr(typed), stored["source"])
    given = {name: value for name, value in resources.items() if value is not None}
    job = Job.of(stored["table"], stored["algorithm"], stored["options"] | given)
    return _execute(home, job, progress, overwrite=False, refreshes=stored, refit=refit)


def _execute(
    home: Home,
    job: Job,
    progress: Progress | None,
    *,
    overwrite: bool,
    refreshes: dict[str, Any] | None,
    refit: bool,
) -> Entry:
    started = time.perf_counter()
    plan = make_plan(home, job, overwrite=overwrite)
    with Workspace(**asdict(job.resources), progress=progress) as workspace:
        entry = _Run(home, plan, workspace, started, overwrite, refreshes).execute(refit=refit)
    for warning in entry.facts["warnings"]:
        logging.getLogger("shoal").warning("%s", warning)
    return entry


@dataclass
class _Run:
    home: Home
    plan: Plan
    workspace: Workspace
    started: float
    overwrite: bool
    refreshes: dict[str, Any] | None  # the stored definition, when this is a refresh

    def execute(self, *, refit: bool) -> Entry:
        workspace, plan = self.workspace, self.plan
        extract = self._from_index() or self._read(refit=refit)
        space, is_new_fit = self._space(extract, refit=refit)
        labels = self._label(extract, space, is_new_fit=is_new_fit)
        workspace.progress.stage("Summarising")
        summary = summarise(workspace, space, extract, labels)
        summary.skipped += extract.absent
        facts = self._facts(extract, space, summary, labels)
        fit = asdict(space.fit) if extract.rows > summary.skipped or not is_new_fit else None
        with self.home.catalog(writes=True) as catalog:
            entry, ids = self._publish(catalog, extract, space, labels, summary, fit, facts)
        if plan.label_column is not None:
            entry.facts["written"] = self._write_column(extract, labels, ids)
        entry.facts["seconds"] = self._seconds
        return entry

    def _from_index(self) -> Extract | None:
        """None if the table must be read after all, which also reports any fault in its rows."""
        plan, resources = self.plan, self.plan.job.resources
        if plan.index is None:
            return None
        from shoal.jobs import indexes
        from shoal.storage.index.copy import IndexCopy

        def copy(session: indexes.Session) -> IndexCopy:
            if matching_index(session.catalog, plan, self.home) != plan.index:
                raise InputError(f"the indexes on {plan.job.table} changed as the run began")
            return IndexCopy(
                self.workspace, plan.selection, session.catalog, session.entry.token, session.index
            )

        try:
            where = self.home, quote(plan.index)
            extract = indexes.using(*where, copy, resources, self.workspace.progress, pool_bytes=0)
        except InputError as error:
            logging.getLogger("shoal").warning("Reading the table instead of an index: %s.", error)
            extract = None
        if extract is None or (extract.absent and plan.job.data.missing == "error"):
            plan.index = None
            return None
        with self.home.source.open() as source:
            extract.key_as(source.carried_as(plan.selection.key, plan.store_dialect)[0])
        return extract

    def _read(self, *, refit: bool) -> Extract:
        plan, selection = self.plan, self.plan.selection
        basis, fit = (plan.previous.basis, plan.previous.fit) if plan.previous else (None, None)
        same = basis and basis.features == [column.name for column in selection.features]
        widths = basis.widths if basis and same else [1] * len(selection.features)
        if fit and not refit:
            selection = reading.as_fitted(selection, Fit(**fit), widths)
        extract = reading.read(self.workspace, self.home, plan.job, selection, plan.store_dialect)
        extract.settle_widths(widths)
        return extract

    def _space(self, extract: Extract, *, refit: bool) -> tuple[Space, bool]:
        """The space, and whether it was fitted to these rows."""
        plan, job = self.plan, self.plan.job
        space = reading.space_of(job, extract, plan.logged)
        if refit or plan.previous is None or plan.previous.fit is None:
            return space.fitted(extract, job.data.scale, job.data.missing), True
        if any(part and len(part) != space.features for part in plan.previous.fit.values()):
            raise InputError("the number of features has changed; refresh with --refit")
        return replace(space, fit=Fit(**plan.previous.fit)), False

    def _label(self, extract: Extract, space: Space, *, is_new_fit: bool) -> Labels:
        job = self.plan.job
        task = Task(
            self.workspace, space, extract.source(space), job.data.seed, job.data.sample,
            in_full=True, earlier=None if is_new_fit else self._earlier(space),
        )  # fmt: skip
        return job.algorithm.cluster(task)

    def _earlier(self, space: Space) -> Models | None:
        """The last models that had rows, if they were made by this definition in this space."""
        basis = self.plan.previous and self.plan.previous.basis
        if not basis or not isinstance(self.plan.job.algorithm, Partitioner):
            return None
        try:
            with self.home.catalog(writes=False) as catalog:
                stored = read_model(self.workspace, catalog, basis.result, trees=True)
        except DamagedPage as damage:
            logging.getLogger("shoal").warning("Fitting afresh, because %s.", damage)
            return None
        head = json.loads(json.dumps(self._head(space)))
        return stored.models if stored and stored.head | head == stored.head else None

    def _head(self, space: Space) -> dict[str, Any]:
        return {
            "definition": self.refreshes or self.plan.definition(self.home),
            "space": asdict(space),
        }

    def _facts(
        self, extract: Extract, space: Space, summary: Summary, labels: Labels
    ) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "rows": extract.rows,
            "clusters": summary.records.rows,
            "noise": summary.noise,
            "skipped": summary.skipped,
            "exact": True,
            "sample": None,
            "index": self.plan.index,
            "mode": "full",
            **labels.facts,
        }
        if self.plan.job.algorithm.takes_categories:
            facts["categorical"] = [column.name for column in extract.categories]
        features = [column.name for column in self.plan.selection.features]
        columns = np.repeat(features, extract.widths).tolist()
        facts["warnings"] = [
            *advice.about_outcome(self.plan.job, facts),
            *advice.about_categories(extract),
            *labels.warnings,
            *advice.about_scales(space, extract, extract.rows, columns),
        ]
        return facts

    def _publish(
        self, catalog: Catalog, extract: Extract, space: Space, labels: Labels, summary: Summary,
        fit: dict[str, Any] | None, facts: dict[str, Any],
    ) -> tuple[Entry, Vector]:  # fmt: skip
        """Everything here is one transaction, so a failure at any point leaves no trace."""
        name, head = self.plan.name, self._head(space)
        head["text_groups"] = extract.text_groups
        catalog.lock(name)
        catalog.install()
        previous = catalog.entry(name)
        if self.refreshes and (previous is None or previous.definition != self.refreshes):
            raise ShoalError(f"{name} was dropped or redefined while it was being refreshed")
        replaced = views.in_the_way(
            catalog, name, labels.tree is not None, overwrite=self.overwrite
        )

        token = secrets.token_hex(6)
        tables = layout.Tables.of_result(catalog, token)
        writer = ResultWriter(self.workspace, catalog.database, extract, tables, labels)
        writer.write_labels()
        basis, next_id = (previous.basis, previous.next_id) if previous else (None, 0)
        numbering = Numbering(self.workspace, summary.records, labels.parts, next_id)
        if basis is not None and summary.records.rows:
            writer.pair(numbering, basis, layout.Tables.of_result(catalog, basis.result))
        ids = numbering.finish()
        writer.write_clusters(summary.records, ids)
        writer.write_tree(ids)
        write_model(self.workspace, catalog, token, head, labels, ids, extract)
        selects = layout.selects(catalog.database, extract, tables, labels)
        if extract.rows > summary.skipped:  # an empty source may be in the middle of a reload
            basis = writer.basis(token)

        facts |= {
            "sql": [catalog.for_people(view) for view in layout.view_names(name)[: len(selects)]],
            "published": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": self._seconds,
        }
        entry = Entry(name, head["definition"], fit, token, basis, numbering.next_id, facts)
        catalog.save(entry)
        views.swap(
            catalog,
            name,
            selects,
            replaced,
            previous,
            entry.results,
        )
        return entry, ids

    def _write_column(self, extract: Extract, labels: Labels, ids: Vector) -> int:
        column = self.plan.label_column
        assert column is not None
        halfway = f"{self.plan.name} is published, but column {column.name!r} is unchanged"
        self.workspace.progress.stage("Writing the column")
        try:
            with self.home.source.open() as source:
                if self.home.store is None:
                    return column.fill_from_view(source)
                return column.fill_from_run(self.workspace, source, extract, labels, ids)
        except ShoalError as error:
            raise ShoalError(f"{halfway}: {error}") from error
        except KeyboardInterrupt:
            logging.getLogger("shoal").warning("%s.", halfway)
            raise

    @property
    def _seconds(self) -> float:
        return round(time.perf_counter() - self.started, 3)
