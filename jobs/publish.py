"""The end of a run or a cut: from labels to a published result."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from shoal.engine.declaration import SHAPES
from shoal.engine.density_based import DBSCAN
from shoal.engine.errors import ShoalError
from shoal.engine.features import Space
from shoal.engine.ids import Event, Numbering, lowest_ids
from shoal.engine.labels import Labels
from shoal.engine.spill import Vector
from shoal.engine.summary import Summary, summarise
from shoal.engine.workspace import Workspace
from shoal.jobs import advice
from shoal.jobs.column import after_publishing, write_column
from shoal.jobs.definition import KEPT_RUNS, has_profiles
from shoal.jobs.home import Home
from shoal.jobs.plan import Plan
from shoal.jobs.refresh import keep_profiles
from shoal.jobs.watching import Fitted, Tracking, Watched
from shoal.storage import layout, notes, views
from shoal.storage.captures import Captures
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.database import Database
from shoal.storage.extract import Extract
from shoal.storage.history import EVENTS_PER_RUN, History
from shoal.storage.label_column import LabelColumn
from shoal.storage.marked import outdate_profiles
from shoal.storage.model_table import write_model
from shoal.storage.result_tables import ResultWriter
lazy from shoal.jobs.scoring import add_scorer
lazy from shoal.storage.live.build import LedgerBuilder


@dataclass
class Publisher:
    home: Home
    plan: Plan
    workspace: Workspace
    started: float
    definition: dict[str, Any]
    may_replace: Callable[[Entry | None], bool]  # of whatever has the name by now
    overwrite: bool = False
    then: Callable[[Catalog, Entry], None] | None = None  # the last step of the transaction
    tracking: Tracking | None = None  # of a watched clustering, as its source was about to be read

    def publish(self, extract: Extract, space: Space, labels: Labels, *, is_new_fit: bool) -> Entry:
        self.workspace.progress.stage("Summarising")
        summary = summarise(self.workspace, space, extract.blocks, labels)
        summary.skipped += extract.absent
        facts = self._facts(extract, space, summary, labels, is_new_fit)
        fit = asdict(space.fit) if extract.rows > summary.skipped or not is_new_fit else None
        self._token = secrets.token_hex(6)
        self._ledger = self._build_ledger(extract, space, labels, summary)
        with self.home.catalog(writes=True) as catalog:
            entry, ids = self._publish(catalog, extract, space, labels, summary, fit, facts)
            if self.then is not None:
                self.then(catalog, entry)
        return self._finish(
            entry,
            lambda source, column: column.fill_from_run(
                self.workspace, source, extract, labels, lowest_ids(self.workspace, labels, ids)
            ),
        )

    def keep(self) -> Entry | None:
        """The published result, if its watch shows that it was made from just the same rows."""
        with self.home.catalog(writes=True) as catalog:
            catalog.lock(self.plan.name)
            entry, watched = catalog.entry(self.plan.name), Watched.of(catalog, self.plan.name)
            if not (entry and watched and self.tracking and self.may_replace(entry)):
                return None
            known = watched.tracking.result, watched.tracking.digest
            if known != (entry.result, self.tracking.digest) or not views.are_whole(catalog, entry):
                return None
            self._track(catalog, watched, entry)
            if has_profiles(entry.definition["options"]):
                outdate_profiles(catalog, entry.name, are_kept=True)
            entry.facts |= {"mode": "unchanged", "changes": 0}
            if self.then is not None:
                self.then(catalog, entry)
        return self._finish(entry, None)

    def _build_ledger(
        self, extract: Extract, space: Space, labels: Labels, summary: Summary
    ) -> LedgerBuilder | None:
        tracking, algorithm = self.tracking, self.plan.job.algorithm.with_chosen(space.fit.chosen)
        if not (tracking and self.plan.takes_changes(tracking.is_steady)):
            return None
        is_open = isinstance(algorithm, DBSCAN) and algorithm.eps is algorithm.predicate is None
        if extract.rows == summary.skipped or is_open:
            return None
        density = algorithm.density(space) if isinstance(algorithm, DBSCAN) else None
        builder = LedgerBuilder(self.workspace, self._token, extract, space, labels, density)
        tracking.ledger = asdict(builder.state)
        if labels.measures is not None:
            weight = sum(float(block["weight"].sum()) for block in summary.records)
            most = labels.measures.values.dtype.shape[0] - 1
            tracking.fitted = asdict(Fitted(extract.rows, labels.facts["cost"], most, weight))
        return builder

    def _track(self, catalog: Catalog, watched: Watched, entry: Entry) -> None:
        assert self.tracking is not None
        unwritten = self.plan.label_column is not None
        watched.tracking = replace(self.tracking, result=entry.result, unwritten=unwritten)
        watched.save(catalog)
        Captures(catalog).tidy()

    def _finish(
        self, entry: Entry, from_run: Callable[[Database, LabelColumn], int] | None
    ) -> Entry:
        """`from_run` writes the column of a source in another database."""
        if (column := self.plan.label_column) is not None:
            self.workspace.progress.stage("Writing the column")
            if self.home.store is None:
                entry.facts["written"] = write_column(self.home, column)
            elif from_run is not None:
                with after_publishing(column), self.home.source.open() as source:
                    entry.facts["written"] = from_run(source, column)
        self.workspace.crew = None  # profiles read the result, which is a view
        keep_profiles(self.home, entry, self.workspace, overwrite=self.overwrite)
        entry.facts["seconds"] = self._seconds
        for warning in entry.facts["warnings"]:
            logging.getLogger("shoal").warning("%s", warning)
        return entry

    def _head(self, extract: Extract) -> dict[str, Any]:
        """What the model's readers need to know of the run."""
        selection = extract.selection
        shape = {
            "carried": [column.name for column in selection.carried], "key": len(selection.key),
            "groups": [column.name for column in selection.groups], "kept": selection.kept,
        }  # fmt: skip
        return {
            "definition": self.definition, "selection": shape,
            "text_groups": extract.text_groups,
            "ledger": asdict(self._ledger.state) if self._ledger else None,
        }  # fmt: skip

    def _facts(
        self, extract: Extract, space: Space, summary: Summary, labels: Labels, is_new_fit: bool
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
            "chosen": space.fit.chosen,
            **labels.facts,
        }
        if self.plan.job.algorithm.takes_categories:
            facts["categorical"] = [column.name for column in extract.categories]
        if extract.objects is not None and extract.objects.form.kind == SHAPES:
            facts["repaired"] = extract.objects.repaired
        facts["warnings"] = [
            *advice.about_outcome(self.plan.job, facts, is_new_fit=is_new_fit),
            *advice.about_categories(extract),
            *labels.warnings,
            *advice.about_scales(space, extract),
        ]
        return facts

    def _publish(
        self, catalog: Catalog, extract: Extract, space: Space, labels: Labels, summary: Summary,
        fit: dict[str, Any] | None, facts: dict[str, Any],
    ) -> tuple[Entry, Vector]:  # fmt: skip
        """Everything here is one transaction, so a failure at any point leaves no trace."""
        name, head = self.plan.name, self._head(extract)
        catalog.lock(name)
        catalog.install()
        previous = catalog.entry(name)
        if not self.may_replace(previous):
            raise ShoalError(f"{name} was dropped or redefined meanwhile; try again")
        replaced = views.in_the_way(
            catalog, name, labels.tree is not None, overwrite=self.overwrite
        )

        token, ledger = self._token, self._ledger
        tables, places = layout.Tables.of_result(catalog, token), ledger.columns if ledger else {}
        writer = ResultWriter(self.workspace, catalog.database, extract, tables, labels, places)
        writer.write_labels()
        basis, next_id = (previous.basis, previous.next_id) if previous else (None, 0)
        numbering = Numbering(self.workspace, summary.records, labels.parts, next_id)
        old = layout.Tables.of_result(catalog, basis.result) if basis else None
        if basis and old and summary.records.rows:
            writer.pair(numbering, basis, old, is_placed=space.is_placed)
        ids = numbering.finish()
        writer.write_clusters(summary.records, ids)
        writer.write_tree(ids)
        write_model(
            self.workspace,
            catalog,
            token,
            head,
            labels,
            ids,
            space,
            None if ledger else extract.blocks,
        )
        if ledger is not None:
            ledger.publish(catalog.database, tables, summary.records, ids)
        store, noted = catalog.database, self._notes(catalog, extract, space, labels)
        if noted is not None:
            store.load(
                self.workspace, tables.notes, noted.columns, noted.batches, key=1, ascends=True
            )
        store.list_layer(layout.view_names(name)[1], noted.srid if noted else None)
        shown = noted.shown if noted else []
        selects = layout.selects(store, extract, tables, labels, shown, is_live=bool(ledger))
        events = []
        if extract.rows > summary.skipped:  # an empty source may be in the middle of a reload
            basis = writer.basis(token)
            events = numbering.events(writer.sizes(old) if old else (), EVENTS_PER_RUN)

        facts |= {
            "sql": [catalog.for_people(view) for view in layout.view_names(name)[: len(selects)]],
            "published": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": self._seconds,
        }
        entry = Entry(name, self.definition, fit, token, basis, numbering.next_id, facts)
        catalog.save(entry)
        self._record(catalog, entry, previous, events)
        if previous and has_profiles(previous.definition["options"]):
            outdate_profiles(catalog, name, are_kept=has_profiles(self.definition["options"]))
        if (
            labels.models
            and not labels.members
            and entry.facts["clusters"]
            and space.is_placed
            and catalog.desk.has_routines
            and not self.home.store
        ):
            self._add_scorer(catalog, entry)
        views.swap(catalog, name, selects, replaced, previous, entry.results)
        return entry, ids

    def _notes(
        self, catalog: Catalog, extract: Extract, space: Space, labels: Labels
    ) -> notes.Notes | None:
        store, algorithm = catalog.database, self.plan.job.algorithm
        if algorithm.overlaps:
            with self.home.source.open() if self.home.store else nullcontext(store) as source:
                return notes.conditions(source, store, extract, space, labels)
        return (
            notes.hulls(self.workspace, store, extract, space, labels) if algorithm.notes else None
        )

    def _record(
        self, catalog: Catalog, entry: Entry, previous: Entry | None, events: list[Event]
    ) -> None:
        """In the history, and in any watch."""
        watched = Watched.of(catalog, entry.name)
        History(catalog).add(entry, events, watched.options.history if watched else KEPT_RUNS)
        is_cut = watched and previous and watched.tracking.result == previous.result
        if watched and entry.facts["mode"] == "cut" and is_cut:
            self.tracking = watched.tracking
        if watched and self.tracking:
            self._track(catalog, watched, entry)

    def _add_scorer(self, catalog: Catalog, entry: Entry) -> None:
        add_scorer(self.workspace, catalog, entry)

    @property
    def _seconds(self) -> float:
        return round(time.perf_counter() - self.started, 3)
