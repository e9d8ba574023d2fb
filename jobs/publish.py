"""The end of a run or a cut: from labels to a published result."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from shoal.engine.errors import ShoalError
from shoal.engine.features import Space
from shoal.engine.ids import Numbering
from shoal.engine.labels import Labels
from shoal.engine.spill import Vector
from shoal.engine.summary import Summary, summarise
from shoal.engine.workspace import Workspace
from shoal.jobs import advice
from shoal.jobs.home import Home
from shoal.jobs.plan import Plan
from shoal.storage import layout, views
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.extract import Extract
from shoal.storage.model_table import write_model
from shoal.storage.result_tables import ResultWriter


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

    def publish(self, extract: Extract, space: Space, labels: Labels, *, is_new_fit: bool) -> Entry:
        self.workspace.progress.stage("Summarising")
        summary = summarise(self.workspace, space, extract, labels)
        summary.skipped += extract.absent
        facts = self._facts(extract, space, summary, labels)
        fit = asdict(space.fit) if extract.rows > summary.skipped or not is_new_fit else None
        with self.home.catalog(writes=True) as catalog:
            entry, ids = self._publish(catalog, extract, space, labels, summary, fit, facts)
            if self.then is not None:
                self.then(catalog, entry)
        if self.plan.label_column is not None:
            entry.facts["written"] = self._write_column(extract, labels, ids)
        entry.facts["seconds"] = self._seconds
        for warning in entry.facts["warnings"]:
            logging.getLogger("shoal").warning("%s", warning)
        return entry

    def _head(self, extract: Extract, space: Space) -> dict[str, Any]:
        """What the model's readers need to know of the run."""
        selection = extract.selection
        shape = {
            "carried": [column.name for column in selection.carried], "key": len(selection.key),
            "groups": [column.name for column in selection.groups], "kept": selection.kept,
        }  # fmt: skip
        return {
            "definition": self.definition, "space": asdict(space), "selection": shape,
            "text_groups": extract.text_groups,
        }  # fmt: skip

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
            "chosen": space.fit.chosen,
            **labels.facts,
        }
        if self.plan.job.algorithm.takes_categories:
            facts["categorical"] = [column.name for column in extract.categories]
        facts["warnings"] = [
            *advice.about_outcome(self.plan.job, facts),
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
        name, head = self.plan.name, self._head(extract, space)
        catalog.lock(name)
        catalog.install()
        previous = catalog.entry(name)
        if not self.may_replace(previous):
            raise ShoalError(f"{name} was dropped or redefined meanwhile; try again")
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
        entry = Entry(name, self.definition, fit, token, basis, numbering.next_id, facts)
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
            if self.home.store is None:
                with self.home.idle_catalog() as catalog:
                    return column.fill_from_view(catalog)
            with self.home.source.open() as source:
                return column.fill_from_run(self.workspace, source, extract, labels, ids)
        except ShoalError as error:
            raise ShoalError(f"{halfway}: {error}") from error
        except KeyboardInterrupt:
            logging.getLogger("shoal").warning("%s.", halfway)
            raise

    @property
    def _seconds(self) -> float:
        return round(time.perf_counter() - self.started, 3)
