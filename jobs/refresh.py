"""Bringing a result up to date: from its change log if it is watched, and otherwise in full.

It imports little until it has to, so that an unchanged table costs next to nothing.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from shoal.engine.errors import InputError
from shoal.engine.options import parsed_parts
from shoal.engine.progress import Progress
from shoal.engine.workspace import Workspace
from shoal.jobs import watching
from shoal.jobs.column import Only, write_column
from shoal.jobs.definition import Job, Resources, Watching, given, has_profiles
from shoal.jobs.home import Home
from shoal.jobs.plan import make_plan, select_logged
from shoal.jobs.watching import Watched
from shoal.storage import views
from shoal.storage.captures import Captures, Following
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.change_log import NeedsRebuild
from shoal.storage.history import History
from shoal.storage.label_column import LabelColumn
from shoal.storage.marked import outdate_profiles
lazy from shoal.jobs import advice, profiling
lazy from shoal.jobs.increment import Increment
lazy from shoal.jobs.run import rerun
lazy from shoal.storage.page_format import DamagedPage

type Then = Callable[[Catalog, Entry], None] | None  # the last step of the publishing transaction

_MOST_TRIES = 3


class _Overtaken(Exception):
    """Another refresh of the same clustering came first."""


def refresh(
    home: Home, typed: str, resources: dict[str, Any], progress: Progress | None, *,
    full: bool = False, refit: bool = False, then: Then = None,
) -> Entry:  # fmt: skip
    """`resources` override the clustering's own, for this time only."""
    started = time.perf_counter()
    for _ in range(0 if full or refit or home.store else _MOST_TRIES):
        try:
            return _FromLog(home, typed, resources, progress, then, started).refresh()
        except _Overtaken:
            continue
        except NeedsRebuild:
            break
    return rerun(home, typed, resources, progress, started, full=full, refit=refit, then=then)


def finish(home: Home, typed: str, resources: dict[str, Any], progress: Progress | None) -> Entry:
    """Write a published result's column and profiles. In a store, that takes a whole run."""
    if home.store is not None:
        return refresh(home, typed, resources, progress, full=True)
    entry = home.entry(typed)
    plan = make_plan(home, Job.stored(entry.definition, given(resources)), overwrite=False)
    if plan.label_column is not None:
        write_column(home, plan.label_column)
    with Workspace(**asdict(plan.job.resources), progress=progress) as workspace:
        keep_profiles(home, entry, workspace)
    return entry


def keep_profiles(
    home: Home, entry: Entry, workspace: Workspace, *, overwrite: bool = False
) -> None:
    """After publishing, if the definition asks for them."""
    if has_profiles(entry.definition["options"]):
        profiling.keep(workspace, home, entry, overwrite=overwrite)


def watch(home: Home, typed: str, options: dict[str, Any], progress: Progress | None) -> Entry:
    asked, _ = parsed_parts((Watching, Resources), options)
    resources = {name: options.get(name) for name in asdict(Resources())}
    with watching.starting(home, home.entry(typed).name, asked):
        return refresh(home, typed, resources, progress)


@dataclass
class _FromLog:
    home: Home
    typed: str
    resources: dict[str, Any]
    progress: Progress | None
    then: Then
    started: float
    _column: LabelColumn | None = None
    _only: Only | None = None

    def refresh(self) -> Entry:
        """Whatever is wrong with the source or the state, a full run says best, or mends."""
        try:
            with self.home.idle_catalog() as catalog:
                entry = self._publish(catalog)
        except InputError:
            raise NeedsRebuild from None
        if self._column is not None:
            entry.facts["written"] = 0
        if self._column is not None and self._watched.tracking.unwritten:
            entry.facts["written"] = write_column(self.home, self._column, self._only)
        with Workspace(**asdict(self._job.resources), progress=self.progress) as workspace:
            keep_profiles(self.home, entry, workspace)
        entry.facts["seconds"] = round(time.perf_counter() - self.started, 3)
        return entry

    def _publish(self, catalog: Catalog) -> Entry:
        with catalog.transaction(writes=False):
            entry, count = self._look(catalog)
        if count:
            try:
                return self._apply(catalog, entry)
            except DamagedPage as damage:
                logging.getLogger("shoal").warning("Clustering afresh, because %s.", damage)
                raise NeedsRebuild from None
        entry.facts |= {"mode": "unchanged", "changes": 0}
        if self.then is not None:
            with catalog.transaction(writes=True):
                self.then(catalog, entry)
        return entry

    def _look(self, catalog: Catalog) -> tuple[Entry, int]:
        """The clustering, and how many keys it has still to apply."""
        entry = catalog.named(self.typed)
        watched, stored = Watched.of(catalog, entry.name), entry.definition
        if not (watched and watched.tracking.is_steady and watched.tracking.result == entry.result):
            raise NeedsRebuild
        assert watched.tracking.following is not None
        self._job, self._watched = Job.stored(stored, given(self.resources)), watched
        self._selection, self._logged = select_logged(catalog.database, self._job)
        count = Captures(catalog).unread(self._selection, Following(*watched.tracking.following))
        if count is None or (count and not watched.tracking.ledger):
            raise NeedsRebuild
        if not views.are_whole(catalog, entry):
            raise NeedsRebuild
        if typed := self._job.data.write_column:
            self._column = LabelColumn.resolve(
                catalog.database,
                self._selection,
                typed,
                entry.name,
                overlaps=self._job.algorithm.overlaps,
            )
        return entry, count

    def _apply(self, catalog: Catalog, entry: Entry) -> Entry:
        watched, tracking = self._watched, self._watched.tracking
        assert tracking.following is not None
        with Workspace(**asdict(self._job.resources), progress=self.progress) as workspace:
            increment = Increment(workspace, catalog, self._job, entry, watched)
            with catalog.transaction(writes=False, snapshot_of=self._selection.table.name):
                if Watched.of(catalog, entry.name) != watched:
                    raise _Overtaken
                increment.read(self._selection, self._logged)
            with catalog.transaction(writes=True):
                catalog.lock(entry.name)
                if Watched.of(catalog, entry.name) != watched or catalog.entry(entry.name) != entry:
                    raise _Overtaken
                events, reader = increment.apply(), Following(*tracking.following)
                tracking.follow(reader._replace(position=increment.changes.position))
                if self._column and not tracking.unwritten and (keys := increment.relabelled()):
                    self._only = Only(reader, keys, (entry.result, tracking.heard))
                tracking.unwritten = self._column is not None
                watched.save(catalog)
                if has_profiles(entry.definition["options"]):
                    outdate_profiles(catalog, entry.name, are_kept=True)
                entry.facts["mode"] = "unchanged" if events is None else "incremental"
                if events is not None:
                    entry.facts |= {
                        "published": datetime.now(UTC).isoformat(timespec="seconds"),
                        "seconds": round(time.perf_counter() - self.started, 3),
                        "warnings": list(
                            advice.about_outcome(self._job, entry.facts, is_new_fit=False)
                        ),
                    }
                    catalog.save(entry)
                    History(catalog).add(entry, events, watched.options.history)
                if self.then is not None:
                    self.then(catalog, entry)
                Captures(catalog).trim(reader)
        return entry
