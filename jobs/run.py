"""One run of a job: table -> blocks -> features -> pages -> algorithm -> labels -> result."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Any

from shoal.engine.errors import InputError
from shoal.engine.features import Fit, Space
from shoal.engine.models import Models
from shoal.engine.partitioners import Partitioner
from shoal.engine.progress import Progress
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs import reading, watching
from shoal.jobs.definition import Job, Watching, as_stored, given
from shoal.jobs.home import Home
from shoal.jobs.plan import Plan, make_plan, matching_index
from shoal.jobs.publish import Publisher
from shoal.jobs.refresh import Then
from shoal.storage.catalog import Entry
from shoal.storage.extract import Extract, as_fitted
from shoal.storage.model_table import read_model, read_space
from shoal.storage.names import quote
from shoal.storage.page_format import DamagedPage
lazy from shoal.jobs import indexes
lazy from shoal.storage.index.copy import IndexCopy


def run(
    home: Home, job: Job, progress: Progress | None, *, overwrite: bool = False,
    resources: dict[str, Any] | None = None, then: Then = None, watch: Watching | None = None,
) -> Entry:  # fmt: skip
    """Cluster a table, and publish the result. `resources` override its own, for this run only."""
    started, plan = time.perf_counter(), make_plan(home, job, overwrite=overwrite)
    definition = plan.definition(home)
    plan.job = Job.of(plan.job.table, job.algorithm.name, plan.job.options | given(resources))
    with home.workspace(plan.job.resources, progress) as workspace:
        publisher = Publisher(
            home, plan, workspace, started, definition, lambda _: True, overwrite, then
        )
        with watching.starting(home, plan.name, watch):
            plan.is_watched |= watch is not None
            return _Run(home, plan, workspace, definition).execute(publisher, refit=True)


def rerun(
    home: Home, typed: str, resources: dict[str, Any], progress: Progress | None, started: float, *,
    full: bool, refit: bool, then: Then,
) -> Entry:  # fmt: skip
    """Run a stored definition again, likewise. Unless `full`, a watch may show that it need not."""
    stored = home.entry(typed).definition
    home.check_source(repr(typed), stored["source"])
    job = Job.stored(stored, given(resources))
    plan = make_plan(home, job, overwrite=False)

    def is_unchanged(now: Entry | None) -> bool:
        return now is not None and now.definition == stored

    with home.workspace(job.resources, progress) as workspace:
        publisher = Publisher(home, plan, workspace, started, stored, is_unchanged, False, then)
        return _Run(home, plan, workspace, stored).execute(
            publisher, refit=refit, full=full or refit
        )


@dataclass
class _Run:
    home: Home
    plan: Plan
    workspace: Workspace
    definition: dict[str, Any]

    def execute(self, publisher: Publisher, *, refit: bool, full: bool = True) -> Entry:
        plan, job = self.plan, self.plan.job
        tracking, written = None, plan.label_column and plan.label_column.name
        if plan.is_watched:
            tracking = watching.begin(self.home, plan.name, plan.selection, written or None)
        has_ledger = tracking is not None and plan.takes_changes(tracking.is_steady)
        publisher.tracking, plan.index = tracking, None if has_ledger else plan.index
        extract = self._from_index() or self._read(refit=refit)
        if tracking and not (has_ledger or plan.index):
            tracking.digest = extract.digest()
            may_keep = not full and not (self.home.store and plan.label_column)
            if may_keep and (entry := publisher.keep()):
                return entry
        space, is_new_fit = self._space(extract, refit=refit)
        task = Task(
            self.workspace, space, extract.source(space), job.data.seed, job.data.sample,
            in_full=True, earlier=None if is_new_fit else self._earlier(space),
        )  # fmt: skip
        chosen = space.fit.chosen or job.algorithm.choose(task) or None
        labels = job.algorithm.with_chosen(chosen).cluster(task)
        space = replace(space, fit=replace(space.fit, chosen=chosen))
        return publisher.publish(extract, space, labels, is_new_fit=is_new_fit)

    def _from_index(self) -> Extract | None:
        """None if the table must be read after all, which also reports any fault in its rows."""
        plan, resources = self.plan, self.plan.job.resources
        if plan.index is None:
            return None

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
            selection = as_fitted(selection, Fit(**fit), widths)
        extract = reading.read(self.workspace, self.home, plan.job, selection, plan.store_dialect)
        extract.settle_widths(widths)
        return extract

    def _space(self, extract: Extract, *, refit: bool) -> tuple[Space, bool]:
        """The space, and whether it was fitted to these rows."""
        plan, job = self.plan, self.plan.job
        space = reading.space_of(job, extract, plan.logged)
        if refit or plan.previous is None or plan.previous.fit is None:
            return space.fitted(extract.blocks, job.data.scale, job.data.missing), True
        if any(
            isinstance(p, list) and len(p) != space.features for p in plan.previous.fit.values()
        ):
            raise InputError("the number of features has changed; refresh with --refit")
        fit, vocabulary = replace(Fit(**plan.previous.fit), crs=space.fit.crs), None
        if space.options.get("idf") and plan.previous.basis:
            with self.home.catalog(writes=False) as catalog:
                vocabulary = read_space(catalog, plan.previous.basis.result).vocabulary
        return replace(space, fit=fit, vocabulary=vocabulary), False

    def _earlier(self, space: Space) -> Models | None:
        """The last models that had rows, if they were made by this definition in this space."""
        basis, algorithm = self.plan.previous and self.plan.previous.basis, self.plan.job.algorithm
        if not basis or not isinstance(algorithm, Partitioner) or algorithm.adds == ("node",):
            return None
        try:
            with self.home.catalog(writes=False) as catalog:
                stored = read_model(self.workspace, catalog, basis.result, whole=True)
        except DamagedPage as damage:
            logging.getLogger("shoal").warning("Fitting afresh, because %s.", damage)
            return None
        is_same = stored and stored.head["definition"] == as_stored(self.definition)
        return stored.models if stored and is_same and stored.space == space else None
