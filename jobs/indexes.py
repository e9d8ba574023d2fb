"""Creating indexes, and seeing that one is current before it is used."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from shoal.engine.errors import Busy, InputError, ShoalError, suggestion
from shoal.engine.progress import Progress
from shoal.engine.workspace import Workspace
from shoal.jobs.definition import Data, Resources, as_stored
from shoal.jobs.home import Home
from shoal.jobs.index_definition import IndexJob
from shoal.jobs.plan import exactly, select
from shoal.storage.captures import Captures, Following
from shoal.storage.catalog import Catalog, IndexEntry
from shoal.storage.change_log import NeedsRebuild
from shoal.storage.database import PATIENCE, Database
from shoal.storage.index import upkeep
from shoal.storage.index.build import Builder
from shoal.storage.index.stored import State, StoredIndex, Tables
from shoal.storage.names import readings
from shoal.storage.page_format import DamagedPage
from shoal.storage.tables import Selection


@dataclass
class Session:
    """An index inside a transaction, during which it does not change."""

    catalog: Catalog
    entry: IndexEntry
    index: StoredIndex
    upkeep: str  # what it took to make it current: current, updated, verified or rebuilt


def find(catalog: Catalog, typed: str) -> IndexEntry:
    entries, same = catalog.indexes.all(), catalog.database.same_name
    for name in readings(typed, folds=catalog.database.folds):
        for entry in entries:
            if same(entry.name) == same(name):
                return entry
    raise InputError(f"there is no index {typed!r}{suggestion(typed, (e.name for e in entries))}")


class IndexPlan(NamedTuple):
    name: str
    definition: dict[str, Any]
    selection: Selection
    previous: IndexEntry | None
    was_installed: bool

    @property
    def change(self) -> str:
        if self.previous is None:
            return "create"
        is_same = self.previous.definition == as_stored(self.definition)
        return "unchanged" if is_same else "replace"


def plan(home: Home, job: IndexJob) -> IndexPlan:
    previous = None
    with home.source.open() as source, source.transaction(writes=False):
        selection = _selection(source, job)
    table, index = selection.table.name, job.index
    with home.catalog(writes=False) as catalog:
        catalog.act_as_owner()
        store, was_installed = catalog.database, catalog.is_installed()
        store.check_writable(catalog.own_name(""), catalog.own_name(""))
        name = (
            readings(index.name, folds=store.folds)[0]
            if index.name
            else f"{table.name}_{index.kind}"
        )
        if "://" in name:
            raise InputError("that name is a URL; choose another")
        with suppress(InputError):
            previous = find(catalog, index.name or name)
            name = previous.name
    stored = replace(
        index.named(exactly(selection.features)), name=None, key=exactly(selection.key)
    )
    definition = {
        "table": str(table),
        "options": replace(job, index=stored).options,
        "source": home.remote_source,
    }
    return IndexPlan(name, definition, selection, previous, was_installed)


def create(home: Home, job: IndexJob, progress: Progress | None) -> IndexEntry:
    """Build an index, or replace the one of that name."""
    name, definition, selection, _, was_installed = plan(home, job)
    with _Upkeep.begin(home, name, job.resources, progress) as work:
        following = work.follow(selection, PATIENCE)
        try:
            return work.rebuild(definition, selection, following, is_new=True)
        except BaseException:
            if following is not None:
                work.undo_following(uninstall=not was_installed)
            raise


def drop(home: Home, typed: str) -> None:
    with home.catalog(writes=True) as catalog:
        upkeep.drop_indexes(catalog, [find(catalog, typed)])


@contextmanager
def as_it_is(home: Home, typed: str, pool_bytes: int, note: str = "current") -> Iterator[Session]:
    with home.catalog(writes=False) as catalog:
        catalog.database.lock(upkeep.lock_key(catalog, find(catalog, typed).name), shared=True)
        entry = find(catalog, typed)
        yield Session(catalog, entry, upkeep.open_index(catalog, entry, pool_bytes), note)


@contextmanager
def current(
    home: Home, typed: str, resources: Resources | None, progress: Progress | None, *,
    pool_bytes: int, is_damaged: bool = False,
) -> Iterator[Session]:  # fmt: skip
    """An index that has every change committed before this was called."""
    with as_it_is(home, typed, pool_bytes) as session:
        entry = session.entry
        home.check_source(f"the index {entry.name!r}", entry.definition["source"])
        if not is_damaged and unread(home, session.catalog, entry) == 0:
            yield session
            return
    resources = resources or job_of(entry).resources
    try:
        with _Upkeep.begin(replace(home, dask=None), entry.name, resources, progress) as work:
            note = work.catch_up(is_damaged=is_damaged)
    except InputError as error:
        raise InputError(
            f"the index {entry.name!r} cannot be brought up to date: {error}"
        ) from None
    with as_it_is(home, typed, pool_bytes, note) as session:
        yield session


def using[Result](
    home: Home, typed: str, use: Callable[[Session], Result], resources: Resources | None,
    progress: Progress | None, *, pool_bytes: int,
) -> Result:  # fmt: skip
    """Use a current index. If that meets a damaged page, rebuild the index and start again."""
    try:
        with current(home, typed, resources, progress, pool_bytes=pool_bytes) as session:
            return use(session)
    except DamagedPage as damage:
        logging.getLogger("shoal").warning("Rebuilding the index %s: %s.", typed, damage)
    with current(
        home, typed, resources, progress, pool_bytes=pool_bytes, is_damaged=True
    ) as session:
        return use(session)


def unread(home: Home, catalog: Catalog, entry: IndexEntry) -> int | None:
    """How many logged changes an index lacks; None if it has to be compared with its source."""
    if home.store is not None or entry.definition["source"] or entry.state["following"] is None:
        return None
    selection = _selection(catalog.database, job_of(entry))
    return Captures(catalog).unread(selection, Following(*entry.state["following"]))


def job_of(entry: IndexEntry) -> IndexJob:
    return IndexJob.of(entry.definition["table"], entry.definition["options"])


def _selection(source: Database, job: IndexJob) -> Selection:
    index = job.index
    data = Data(columns=index.columns, lon=index.lon, lat=index.lat, key=index.key)
    selection = select(source, job.table, data)
    if not selection.key:
        raise InputError(f"an index needs a key, and {selection.table.name} has none; give --key")
    source.check_readable(selection)
    return selection


@dataclass
class _Upkeep:
    """The work on one index, which nobody else is reading or changing meanwhile."""

    home: Home
    catalog: Catalog
    workspace: Workspace
    name: str

    @classmethod
    @contextmanager
    def begin(
        cls, home: Home, name: str, resources: Resources, progress: Progress | None
    ) -> Iterator[_Upkeep]:
        with (
            home.workspace(resources, progress) as workspace,
            home.idle_catalog() as catalog,
            catalog.database.holding(upkeep.lock_key(catalog, name)),
        ):
            yield cls(home, catalog, workspace, name)

    def catch_up(self, *, is_damaged: bool) -> str:
        with self.catalog.transaction(writes=False):
            entry = self._entry()
        with self.home.source.open() as source, source.transaction(writes=False):
            selection = _selection(source, job_of(entry))
        following = None
        with suppress(Busy):  # the table is in use, so do without triggers until the next time
            following = self.follow(selection, 1)
        if following is not None and not is_damaged:
            with suppress(NeedsRebuild, InputError):  # building gives the clearest error
                return self._apply(entry.definition, selection)
        new = self.rebuild(
            entry.definition, selection, following, is_new=False, verify=not is_damaged
        )
        return "verified" if new.token == entry.token else "rebuilt"

    def follow(self, selection: Selection, patience: float) -> Following | None:
        """Where the source's change log stands, if it can have one."""
        if self.home.store is not None:
            return None
        with self.catalog.transaction(writes=False):
            if not Captures(self.catalog).suits(selection):
                return None
        with self.catalog.transaction(writes=True):
            self._install()
            capture = Captures(self.catalog).ensure(selection, patience)
        with self.catalog.transaction(writes=False):
            return Following(
                capture.token, capture.epoch, Captures(self.catalog).log(capture.token).position()
            )

    def rebuild(
        self, definition: dict[str, Any], selection: Selection, following: Following | None, *,
        is_new: bool, verify: bool = False,
    ) -> IndexEntry:  # fmt: skip
        """With `verify`, not if the source turns out to be what the index was built from."""
        catalog, index = self.catalog, IndexJob.of(definition["table"], definition["options"]).index
        extract = self.home.extract(self.workspace, selection)
        with self.home.source.open() as source:
            dialect = catalog.database.dialect if self.home.store else None
            extract.read(source, dialect, on_globe=bool(index.lon), strict=False)
        old = None
        if not is_new:
            with catalog.transaction(writes=False):
                old = self._entry()
        extract.settle_widths(old.state["widths"] if old else [1] * len(extract.widths))
        digest = extract.digest() if following is None else None
        if verify and old and digest is not None and digest == old.state["source_digest"]:
            return old

        token, metric = secrets.token_hex(6), index.metric or "euclidean"
        builder = Builder(
            self.workspace, extract, token, kind=index.kind, metric=metric, p=index.p,
            page_rows=index.page_rows,
        )  # fmt: skip
        state = replace(builder.state, following=following, source_digest=digest)
        entry = IndexEntry(self.name, token, definition, asdict(state))
        with catalog.transaction(writes=True):
            self._install()
            old = catalog.indexes.get(self.name) if is_new else self._entry(definition)
            builder.publish(catalog.database, Tables.of(catalog, token))
            catalog.indexes.save(entry)
            if old is not None:
                upkeep.drop_tables(catalog, old.token)
        self._tidy()
        return entry

    def undo_following(self, *, uninstall: bool) -> None:
        """After a first build has failed. If this fails too, the next tidying does it."""
        catalog = self.catalog
        with suppress(Exception), catalog.transaction(writes=True):
            Captures(catalog).tidy()
            if uninstall:
                catalog.lock(None)
                if not (catalog.entries() or catalog.indexes.all() or catalog.captures.all()):
                    catalog.uninstall()

    def _apply(self, definition: dict[str, Any], selection: Selection) -> str:
        catalog, captures = self.catalog, Captures(self.catalog)
        with catalog.transaction(writes=True, snapshot_of=selection.table.name):
            entry = self._entry(definition)
            state, count = State(**entry.state), unread(self.home, catalog, entry)
            if count == 0:
                return "current"
            if count is None or not upkeep.is_worth_applying(state, count):
                raise NeedsRebuild
            self.workspace.progress.stage("Applying changes", count)
            log = captures.log(entry.state["following"][0])
            entry.state = asdict(
                upkeep.apply_changes(self.workspace, catalog, entry, selection, log)
            )
            catalog.indexes.save(entry)
        self._tidy()
        return "updated"

    def _entry(self, definition: dict[str, Any] | None = None) -> IndexEntry:
        entry = self.catalog.indexes.get(self.name)
        if entry is None or definition not in (None, entry.definition):
            raise ShoalError(f"the index {self.name!r} was dropped or redefined while in use")
        return entry

    def _install(self) -> None:
        if not self.catalog.is_current():
            self.catalog.lock(None)
            self.catalog.install()

    def _tidy(self) -> None:
        with self.catalog.transaction(writes=True):
            Captures(self.catalog).tidy()
