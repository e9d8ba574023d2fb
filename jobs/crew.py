"""A Dask cluster as a workspace's crew.

Work is pickled here, with each held value that it refers to as a dependency. Dask sees only opaque
parcels, so no password or row gets into a task's name or a log. No task changes a held value, so
Dask can make again whatever a lost worker held.
"""

import hashlib
import io
import pickle
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import getitem
from pathlib import Path
from types import LazyImportType
from typing import Any

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError

from shoal.engine.errors import InputError, ShoalError
from shoal.engine.workspace import Workspace

_LOST = "the Dask scheduler was lost, or cancelled the run"
_IDLE = "the Dask scheduler has no workers"
_PATIENCE = 10  # seconds, for a scheduler and for its first worker


class _Parcel:
    """It is pickled whole, so that its arrays arrive aligned and writable, as kernels want them."""

    def __init__(self, value: Any, failure: Exception | None = None) -> None:
        self.value, self.failure = value, failure

    def __sizeof__(self) -> int:
        return _size(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (cloudpickle.dumps((self.value, self.failure)),)


def _unpacked(data: bytes) -> _Parcel:
    return _Parcel(*pickle.loads(data))


def _size(value: Any) -> int:
    """By which Dask places tasks near their rows, and spills."""
    if isinstance(value, list | tuple | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.needs: dict[Future, int] = {}

    def reducer_override(self, value: Any) -> Any:
        """A closure's globals may hold an import that nothing has used yet."""
        if isinstance(value, LazyImportType):
            return getitem, ([value.resolve()], 0)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | None:
        return self.needs.setdefault(value, len(self.needs)) if isinstance(value, Future) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, needs: tuple[_Parcel, ...]) -> None:
        super().__init__(io.BytesIO(data))
        self._needs = needs

    def persistent_load(self, place: int) -> Any:
        return self._needs[place].value


def _perform(work: _Parcel, *needs: _Parcel) -> _Parcel:
    """A refusal may quote the user's data, so it goes back as a value, which is not logged."""
    for need in needs:
        if need.failure is not None:
            return need
    try:
        return _Parcel(_Unpacker(work.value, needs).load())
    except InputError as refusal:
        return _Parcel(None, refusal)


def _edition() -> str:
    """Of the code that tasks run."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


class DaskCrew:
    """Implements `workspace.Crew`."""

    def __init__(self, workspace: Workspace, client: Client) -> None:
        self._workspace, self._client = workspace, client
        try:
            client.wait_for_workers(1, _PATIENCE)
        except TimeoutError:
            raise ShoalError(_IDLE) from None
        editions = client.run(_edition, on_error="return").values()
        if any(each != _edition() for each in editions if not isinstance(each, OSError)):
            raise InputError("every Dask worker needs this same version of Shoal")
        self._places = [worker for worker, count in client.nthreads().items() for _ in range(count)]
        self.threads = len(self._places)
        if not self.threads:
            raise ShoalError(_IDLE)

    def submit(self, work: Any, *, is_urgent: bool = False, turn: int | None = None) -> Future:
        """Dask learns how long tasks take by their names, and balances them by that."""
        if self._client.status != "running":
            raise ShoalError(_LOST)
        packer = _Packer(file := io.BytesIO())
        packer.dump(work)
        name = re.sub("[^A-Za-z]", "", getattr(getattr(work, "task", None), "__qualname__", ""))
        worker = None if turn is None else self._places[turn % self.threads]
        return self._client.submit(
            _perform,
            _Parcel(file.getvalue()),
            *packer.needs,
            key=f"shoal{name}-{secrets.token_hex(16)}",
            priority=int(is_urgent),
            workers=worker,
            allow_other_workers=turn is not None,
        )

    def result(self, held: Future) -> Any:
        while True:
            self._workspace.check()
            try:
                parcel = held.result(timeout=1)
            except KilledWorker:
                raise ShoalError(
                    "Dask workers died again and again at one task; give them more memory, "
                    "or the run a smaller --memory"
                ) from None
            except FutureCancelledError, CommClosedError:
                raise ShoalError(_LOST) from None
            except TimeoutError:
                if held.status == "error":
                    raise
                continue
            if parcel.failure is not None:
                raise parcel.failure
            return parcel.value


@contextmanager
def crewed(workspace: Workspace, scheduler: Any) -> Iterator[None]:
    """`scheduler` is an address, or a `Client`, which stays open."""
    with ExitStack() as stack:
        if isinstance(scheduler, str):
            try:
                scheduler = stack.enter_context(
                    Client(scheduler, timeout=_PATIENCE, set_as_default=False)
                )
            except OSError:
                raise ShoalError(f"no Dask scheduler answers at {scheduler}") from None
            except ValueError, TypeError:
                raise InputError(
                    "--dask must be a scheduler's address, such as tcp://scheduler:8786; "
                    "tls:// needs certificates in Dask's configuration"
                ) from None
        elif not (isinstance(scheduler, Client) and scheduler.status == "running"):
            raise InputError("dask must be a scheduler's address, or an open Client")
        # A tile's labels go with its task, which Dask would warn of.
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
        )
        workspace.crew = DaskCrew(workspace, scheduler)
        yield
