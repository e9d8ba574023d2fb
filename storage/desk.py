"""Where SQL clients and a worker meet. Each dialect has its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from shoal.storage.names import Name
from shoal.storage.tables import Column
lazy from shoal.storage.database import Database

VIEWS = {
    "jobs": (
        "SELECT id, state, {name} AS name, source, algorithm, options, progress, error, result, "
        "attempts, requested, started, finished FROM {requests}"
    ),
    "runs": (
        'SELECT id AS run, schema, name, mode, published, seconds, "rows", clusters, noise, '
        "skipped, changes FROM {run_log}"
    ),
    "events": (
        "SELECT run, schema, name, published, event, cluster, nullif(other, -1) AS other, size "
        "FROM {event_log} JOIN {run_log} ON id = run"
    ),
}


class Desk(ABC):
    job_name = "name"  # as SQL
    has_routines = False

    def __init__(self, database: Database, own_name: Callable[[str], Name]) -> None:
        self.database, self.own_name = database, own_name

    def install(self) -> None:
        """Create or update what clients call and read."""
        tables = {name: self.own_name(name).sql for name in ("requests", "run_log", "event_log")}
        for view, select in VIEWS.items():
            self.database.replace_view(
                self.own_name(view), select.format(name=self.job_name, **tables)
            )

    def remove(self) -> None:
        for view in VIEWS:
            self.database.run(f"DROP VIEW IF EXISTS {self.own_name(view).sql}")

    def add_scorer(self, token: str, columns: Sequence[Column], features: int, sql: str) -> None:
        """Let `predict` use a result's expression on some columns, of which the features lead."""
        return

    def drop_scorer(self, token: str) -> None:
        return

    @abstractmethod
    def callers(self) -> list[str]:
        """The users' triggers that make requests, and would fail without the desk."""

    @abstractmethod
    def own_mark(self) -> str | None:
        """The `made_in` of this transaction's requests, once all its triggers have fired."""

    @abstractmethod
    def open(self) -> None:
        """Refuse a worker that may not serve here, and begin to listen."""

    @abstractmethod
    def wait(self, seconds: float, *, for_writes: bool) -> bool:
        """Until there may be a new request, or any write at all. False if there surely is none."""

    @abstractmethod
    def reserving(self, target: str) -> AbstractContextManager[bool]:
        """Take a lock that ends with this process, if it is free."""
