"""Labelling the rows of any table, or an array, by a stored clustering."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.blocks import Block
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.labels import NOISE, SKIPPED, Labels, part_of
from shoal.engine.options import parsed_parts
from shoal.engine.predicting import by_models, by_rows
from shoal.engine.progress import Progress
from shoal.engine.scans import Afar
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs import reading
from shoal.jobs.definition import Job, Resources, Target, check_table
from shoal.jobs.home import Home
from shoal.jobs.plan import exactly, result_name, select
from shoal.storage import layout
from shoal.storage.arrays import check_crs, in_order, read_array
from shoal.storage.catalog import Entry
from shoal.storage.database import Database
from shoal.storage.extract import Extract, as_fitted
from shoal.storage.live.anchors import read_anchors
from shoal.storage.marked import PREDICTED, MarkedTable
from shoal.storage.model_table import StoredModel, anchors_afar, read_model
from shoal.storage.predictions import write_prediction
from shoal.storage.sources import LooseRows
from shoal.storage.tables import Selection


@dataclass
class Predictor:
    """A clustering as it was at one moment."""

    entry: Entry
    job: Job
    space: Space
    stored: StoredModel
    afar: Afar[Block] | None = None  # the anchors, if a crew has them

    @classmethod
    def load(
        cls, workspace: Workspace, home: Home, typed: str, *, whole: bool = False
    ) -> Predictor:
        for _ in range(3):  # a refresh may drop the tables of the entry that was just read
            with home.catalog(writes=False) as catalog:
                entry = catalog.named(typed)
                if stored := read_model(workspace, catalog, entry.result, whole=whole):
                    if workspace.crew or not (stored.head["reach"] and stored.head.get("ledger")):
                        break
                    catalog.database.lock(str(entry.name), shared=True)
                    if catalog.named(typed).result == entry.result:
                        anchors = read_anchors(catalog, entry.result, stored.space, stored.head)
                        stored.anchors.extend(anchors)
                        break
                    stored = None
        return cls.of(entry, stored)

    @classmethod
    def of(cls, entry: Entry, stored: StoredModel | None) -> Predictor:
        if entry.facts["rows"] == entry.facts["skipped"]:
            raise InputError(f"{entry.name} was made from no rows; refresh it when there are some")
        if stored is None:
            raise InputError(f"{entry.name} has no stored model; refresh it first")
        return cls(entry, job_of(entry), stored.space, stored)

    def share_out(self, workspace: Workspace, home: Home) -> None:
        algorithm, head = self.job.algorithm, self.stored.head
        is_model = head["reach"] is None and not (algorithm.is_ruled or algorithm.overlaps)
        if not (is_model or (algorithm.suits_crew and not head.get("ledger"))):
            raise InputError(
                "--dask predicts numbers or categories, by a method with k clusters or by an "
                "unwatched dbscan"
            )
        if not is_model:
            with home.catalog(writes=False) as catalog:
                store = (home.store or home.source).for_others(catalog.database)
                self.afar = anchors_afar(workspace, store, catalog, self.entry.result)

    def label(
        self, workspace: Workspace, source: LooseRows, blocks: Iterable[Block], shown: Sequence[str]
    ) -> Labels:
        """The codes have ids for parts. `blocks` are those of the source, in their own units."""
        space, reach = self.space, self.stored.head["reach"]
        if reach is None:
            return by_models(Task(workspace, space, source), self.stored.models, shown)
        both = source.with_anchors(blocks, self.afar or self.stored.anchors)
        return by_rows(Task(workspace, space, both), source.rows, reach, self.stored.radii)

    def check(self, extract: Extract) -> None:
        """Refuse rows that are not like the model's."""
        assert self.entry.basis is not None
        selection, widths = extract.selection, self.entry.basis.widths
        extract.settle_widths(widths)
        for name, has, wanted in zip(
            exactly(selection.features), extract.widths, widths, strict=True
        ):
            if has != wanted:
                raise InputError(f"{name} has {has} numbers a row, but the model has {wanted}")
        check_crs(extract.objects, self.space)
        kinds = zip(extract.text_groups, self.stored.head["text_groups"], strict=True)
        for name, (is_text, was_text) in zip(exactly(selection.groups), kinds, strict=True):
            if extract.rows and {is_text, was_text} == {True, False}:
                here, there = ("text", "numbers") if is_text else ("numbers", "text")
                raise InputError(
                    f"the group {name} holds {here} here, but {there} in the clustering; "
                    "predict a view that casts it"
                )

    def selection(self, source: Database, table: str, target: Target) -> Selection:
        """The same features and groups in another table, with its own key if it has one."""
        data, found = self.job.data, source.table(table)
        if target.columns and len(target.columns) != len(data.features):
            raise InputError(f"--columns must name {len(data.features)}, as the clustering does")
        has_key = not found.key and all(source.find_column(found, name) for name in data.key)
        data = replace(
            data.named(target.columns or data.features), where=target.where, keep=target.keep,
            key=target.key or data.key * has_key, weight=None,
        )  # fmt: skip
        assert self.entry.basis is not None
        selection = select(source, table, data, self.job)
        if selection.form is not None:
            form = replace(selection.form, area=False, usual_crs=self.space.fit.crs)
            selection = replace(selection, form=form)
        source.check_same_groups(selection.groups)
        return as_fitted(selection, self.space.fit, self.entry.basis.widths)


def job_of(entry: Entry) -> Job:
    """Without its scratch folder, which may be gone."""
    return Job.stored(entry.definition, {"scratch_dir": None})


def predict_table(
    home: Home, typed: str, table: str, options: dict[str, Any], progress: Progress | None, *,
    overwrite: bool,
) -> dict[str, Any]:  # fmt: skip
    """Write a table of labels, and return the facts of it."""
    started = time.perf_counter()
    target, resources = parsed_parts((Target, Resources), options)
    if target.into is None:
        raise InputError("say which table to write with --into")
    with home.workspace(resources, progress) as workspace:
        predictor = Predictor.load(workspace, home, typed)
        if workspace.crew:
            predictor.share_out(workspace, home)
        adds = () if predictor.stored.head["reach"] else predictor.job.algorithm.adds
        shown = [name for name in adds if name != "node"]
        with home.source.open() as source, source.transaction(writes=False):
            selection = predictor.selection(source, check_table(table), target)
            source.check_readable(selection)
        with home.catalog(writes=False) as catalog:
            name = result_name(catalog, target.into, selection, beside=home.store is None)
            layout.check_carried(
                catalog.database, selection.carried, selection, ["cluster", *shown]
            )
            catalog.database.check_writable(name, catalog.own_name(""))
            MarkedTable(catalog, name, PREDICTED).existing(overwrite=overwrite)
            dialect = catalog.database.dialect if home.store else None

        extract = reading.read(
            workspace, home, predictor.job, selection, dialect, predictor.space.shelf
        )
        predictor.check(extract)
        workspace.progress.stage("Labelling")
        labels = predictor.label(workspace, extract.source(predictor.space), extract.blocks, shown)
        counts = np.zeros(2, np.int64)
        for _, codes in labels.codes.windows():
            counts += [np.count_nonzero(part_of(codes) == part) for part in (NOISE, SKIPPED)]
        with home.catalog(writes=True) as catalog:
            catalog.lock(name)
            written = MarkedTable(catalog, name, PREDICTED)
            write_prediction(
                workspace,
                written,
                extract,
                labels,
                has_skipped=bool(counts[1]),
                overwrite=overwrite,
            )
            into = catalog.for_people(name)
    if unknown := labels.facts.get("unknown"):
        message = "%s rows are in groups that the clustering never saw; their cluster is NULL."
        logging.getLogger("shoal").warning(message, f"{unknown:,}")
    facts = predictor.entry.facts
    return {
        "name": predictor.entry.name.name, "into": into, "rows": extract.rows,
        "clusters": facts["clusters"], "noise": int(counts[0]), "skipped": int(counts[1]),
        "exact": facts["exact"], "seconds": round(time.perf_counter() - started, 3),
    }  # fmt: skip


def predict_array(home: Home, typed: str, rows: Any) -> Ints:
    """Each row's cluster. A row that would be skipped gets -1, as noise does."""
    with Workspace() as workspace:
        predictor = Predictor.load(workspace, home, typed)
        space, missing = predictor.space, predictor.job.data.missing
        if space.grouped:
            raise InputError("a clustering with groups predicts the rows of tables only")
        assert predictor.entry.basis is not None
        rows = in_order(rows, predictor.entry.basis.features)
        block = read_array(workspace, rows, space, missing)
        source = LooseRows.of_blocks(workspace, space, [block], len(block))
        codes = predictor.label(workspace, source, [block], ()).codes
        return np.maximum(part_of(codes.read(0, len(block))), NOISE)
