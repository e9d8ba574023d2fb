"""Where SQL clients and a worker meet. Each dialect has its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from shoal.storage.names import Name

if TYPE_CHECKING:
    from shoal.storage.database import Database

JOB_COLUMNS = (
    "id, state, name, source, algorithm, options, progress, error, result, attempts, "
    "requested, started, finished"
)


class Desk(ABC):
    def __init__(self, database: "Database", own_name: Callable[[str], Name]) -> None:
        self.database, self.own_name = database, own_name

    def install(self) -> None:
        """Create or update what clients call and read."""
        select = f"SELECT {JOB_COLUMNS} FROM {self.own_name('requests').sql}"
        self.database.replace_view(self.own_name("jobs"), select)

    def remove(self) -> None:
        self.database.run(f"DROP VIEW IF EXISTS {self.own_name('jobs').sql}")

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
    def wait(self, seconds: float) -> bool:
        """Until there may be a new request. False if there surely is none."""

    @abstractmethod
    def reserving(self, target: str) -> AbstractContextManager[bool]:
        """Take a lock that ends with this process, if it is free."""
