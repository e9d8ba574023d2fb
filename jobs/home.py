"""The databases that clusterings live in, and what can be done with a clustering but run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from shoal.engine.errors import InputError
from shoal.engine.progress import Progress
from shoal.engine.workspace import Workspace
from shoal.jobs.definition import Resources
from shoal.storage import views
from shoal.storage.address import Address, address_of
from shoal.storage.captures import Captures
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.database import PATIENCE
from shoal.storage.history import History
from shoal.storage.marked import outdate_profiles
from shoal.storage.tables import Selection
lazy from shoal.engine.shelf import Shelf
lazy from shoal.storage.extract import Extract
lazy from shoal.storage.index.upkeep import drop_indexes
lazy from shoal.storage.postgres.afar import ExtractAfar

_RELATIONS = ("labels", "clusters", "tree", "profile", "rules")


@dataclass
class Home:
    source: Address
    store: Address | None = None  # where results and catalog go, if not with the source
    catalog_schema: str | None = None
    row_patience: float = PATIENCE  # seconds to wait for users' locks on the rows of a source
    dask: Any = None  # a scheduler's address or a client, for runs, predictions and new indexes

    def moved(self, store: Any, catalog_schema: str | None) -> Home:
        """With another store or schema, where one is given."""
        address = self.store if store is None else address_of(store)
        is_apart = address is not None and address.label != self.source.label
        return Home(
            self.source, address if is_apart else None, catalog_schema or self.catalog_schema
        )

    @contextmanager
    def workspace(self, resources: Resources, progress: Progress | None) -> Iterator[Workspace]:
        """With a crew, if there is a cluster."""
        with Workspace(**asdict(resources), progress=progress) as workspace:
            if self.dask is not None:
                if not all(a.is_server for a in filter(None, (self.source, self.store))):
                    raise InputError("--dask needs PostgreSQL, which its workers can reach")
                try:
                    from shoal.jobs.crew import crewed
                except ImportError:
                    raise InputError(
                        '--dask needs its extra: pip install ".[dask]" in a clone'
                    ) from None
                workspace.closing.enter_context(crewed(workspace, self.dask))
            yield workspace

    def extract(
        self, workspace: Workspace, selection: Selection, shelf: Shelf | None = None
    ) -> Extract:
        """Not read yet."""
        if workspace.crew is None:
            return Extract(workspace, selection, shelf)
        return ExtractAfar(workspace, selection, self.source)

    def interruptible(self) -> Home:
        """The same, with connections that `interrupt` tells from any others."""
        return replace(self, source=self.source.apart(), store=self.store and self.store.apart())

    def interrupt(self) -> None:
        """From any thread, fail the statements that are under way."""
        for address in filter(None, (self.source, self.store)):
            address.interrupt()

    @contextmanager
    def idle_catalog(self) -> Iterator[Catalog]:
        """The catalog, outside any transaction."""
        with (
            (self.store or self.source).open() as store,
            Catalog(store, self.catalog_schema) as own,
        ):
            yield own

    @contextmanager
    def catalog(self, *, writes: bool) -> Iterator[Catalog]:
        """The catalog, in a transaction."""
        with self.idle_catalog() as catalog, catalog.transaction(writes=writes):
            yield catalog

    def install(self) -> None:
        with self.catalog(writes=False) as catalog:
            catalog.act_as_owner()
            if catalog.is_current():
                return
            catalog.database.check_writable(catalog.own_name(""), catalog.own_name(""))
        with self.catalog(writes=True) as catalog:
            catalog.lock(None)
            catalog.install()

    @property
    def remote_source(self) -> str | None:
        """What a definition records of its source: nothing, if it is kept in that database."""
        return self.source.place if self.store else None

    def check_source(self, what: str, stored: str | None) -> None:
        """Refuse to read another database than the one that a definition was made on."""
        if stored not in (None, self.remote_source):
            raise InputError(
                f"{what} is on a table in {stored}; use it there, with its own database as "
                "--store, or define it anew"
            )
        if stored is None and self.store is not None:
            raise InputError(f"{what} is on a table in the store itself; leave out --store")

    def entries(self) -> list[Entry]:
        with self.catalog(writes=False) as catalog:
            return catalog.entries()

    def entry(self, typed: str) -> Entry:
        with self.catalog(writes=False) as catalog:
            return catalog.named(typed)

    def largest_clusters(self, typed: str, limit: int | None) -> list[dict[str, Any]]:
        with self.catalog(writes=False) as catalog:
            return views.largest_clusters(catalog, catalog.named(typed), limit)

    def columns_of(self, typed: str, relation: str) -> dict[str, list[Any]]:
        """One of a result's relations, whole."""
        with self.catalog(writes=False) as catalog:
            name, store = catalog.named(typed).name, catalog.database
            end = "" if relation == "labels" else f"_{relation}"
            if relation not in _RELATIONS or not (
                table := store.find(name._replace(name=name.name + end))
            ):
                raise InputError(
                    f"{name} has no {relation!r}; a result may have {', '.join(_RELATIONS)}"
                )
            columns: dict[str, list[Any]] = {column.name: [] for column in table.columns}
            for rows in store.batches(f"SELECT * FROM {table.name.sql}", 10_000):
                for held, values in zip(columns.values(), zip(*rows, strict=True), strict=True):
                    held += values
        return columns

    def history(self, typed: str) -> list[dict[str, Any]]:
        with self.catalog(writes=False) as catalog:
            return History(catalog).runs(catalog.named(typed).name)

    def drop(self, typed: str) -> None:
        with self.catalog(writes=True) as catalog:
            catalog.lock(catalog.named(typed).name)
            outdate_profiles(catalog, catalog.named(typed).name, are_kept=False)
            views.drop(catalog, [catalog.named(typed)])
            Captures(catalog).tidy()

    def uninstall(self) -> list[Entry]:
        """Remove every clustering and index, and the catalog. Returns the clusterings."""
        with self.catalog(writes=True) as catalog:
            catalog.lock(None)
            entries = catalog.entries()
            for watch in catalog.watches.all():  # a first run that was killed leaves one
                catalog.watches.delete(watch.name)
            for entry in entries:
                outdate_profiles(catalog, entry.name, are_kept=False)
            views.drop(catalog, entries)
            if catalog.is_installed():
                drop_indexes(catalog, catalog.indexes.all())
            catalog.uninstall()
        return entries
