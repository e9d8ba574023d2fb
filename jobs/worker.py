"""A worker: it runs a catalog's requests one at a time, and turns its schedules into requests."""

import json
import logging
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shoal.engine.errors import InputError, ShoalError
from shoal.engine.progress import Progress
from shoal.jobs import run
from shoal.jobs.definition import Job
from shoal.jobs.home import Home
from shoal.jobs.schedules import request_due
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.desk import Desk
from shoal.storage.requests import Request, Requests

MOST_ATTEMPTS = 5

_LOOK_SECONDS = 1.0  # for dead workers' jobs, and for changed schedules
_REPORT_SECONDS = 0.5
_MOST_BACKOFF = 30.0
_log = logging.getLogger("shoal")


@dataclass
class Worker:
    home: Home
    resources: dict[str, Any]  # these override each job's own
    counts: Counter[str] = field(default_factory=Counter)

    def serve(self, *, once: bool) -> None:
        """Until interrupted; or with `once`, until nothing is due."""
        self.home.install()
        pause = 0.0
        while True:
            try:
                with self.home.idle_catalog() as catalog:
                    catalog.desk.open()
                    pause = 0.0
                    self._serve(catalog, catalog.desk, once=once)
                return
            except ShoalError as error:
                if once or (isinstance(error, InputError) and not pause):
                    raise
                pause = min(2 * pause or 0.25, _MOST_BACKOFF)
                _log.warning("%s; trying again in %g s.", error, pause)
                time.sleep(pause)

    def _serve(self, catalog: Catalog, desk: Desk, *, once: bool) -> None:
        while True:
            with catalog.transaction(writes=False):
                if not catalog.is_installed():
                    raise InputError("Shoal was uninstalled from this database")
                waiting = Requests(catalog).waiting()
                scheduled = min((each.due for each in catalog.schedules.all()), default=math.inf)
            if scheduled <= (now := time.time()):
                with catalog.transaction(writes=True):
                    request_due(catalog, now)
                continue
            firsts = {request.target: (request, due) for request, due in reversed(waiting)}
            ready = sorted(request for request, due in firsts.values() if due <= now)
            if any(self._try(catalog, desk, request) for request in ready):
                continue
            if once:
                return
            wake = min(
                [
                    scheduled,
                    *(max(due, now + _LOOK_SECONDS * (due <= now)) for _, due in firsts.values()),
                ]
            )
            while (
                not desk.wait(min(max(wake - time.time(), 0), _LOOK_SECONDS)) and time.time() < wake
            ):
                pass

    def _try(self, catalog: Catalog, desk: Desk, request: Request) -> bool:
        """False if another worker has it."""
        with desk.reserving(request.target) as is_mine:
            if not is_mine:
                return False
            with catalog.transaction(writes=True):
                Requests(catalog).forget_old()
                claimed = Requests(catalog).claim(request)
            if claimed is None:
                return False
            try:
                self._run(claimed)
            except KeyboardInterrupt:
                with catalog.transaction(writes=True):
                    Requests(catalog).settle(claimed, "queued", attempts=claimed.attempt - 1)
                raise
            except Exception as error:
                self._failed(claimed, error)
        return True

    def _run(self, request: Request) -> None:
        if request.attempt > MOST_ATTEMPTS:
            raise InputError(f"its worker stopped {MOST_ATTEMPTS} times")

        def published(catalog: Catalog, entry: Entry) -> None:
            """In the publishing transaction, so a job is published exactly when it is done."""
            result = json.dumps({"name": entry.name.name, **entry.facts})
            if not Requests(catalog).settle(request, "done", error=None, result=result):
                raise ShoalError("the job was cancelled")

        with _Reporter(self.home, request) as progress:
            if (
                request.source is None
                and request.name
                and not (request.algorithm or request.options)
            ):
                entry = run.refresh(
                    self.home, request.name, self.resources, progress, refit=False, then=published
                )
            else:
                job, overwrite = self._job(request)
                entry = run.run(
                    self.home,
                    job,
                    progress,
                    overwrite=overwrite,
                    resources=self.resources,
                    then=published,
                )
        self.counts["done"] += 1
        _log.warning(
            "Job %d is done: %s, in %.1f s.", request.id, entry.name, entry.facts["seconds"]
        )

    def _job(self, request: Request) -> tuple[Job, bool]:
        """A request never names a place on the worker's machine, or another database."""
        if not (request.source and request.algorithm):
            raise InputError("a request needs a source and an algorithm, or just a name to refresh")
        try:
            options = json.loads(request.options or "{}")
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"the options are not JSON: {error}") from None
        if not isinstance(options, dict):
            raise InputError('the options must be a JSON object, such as {"columns": ["x", "y"]}')
        options = {name.replace("-", "_"): value for name, value in options.items()}
        for name in options.keys() & {"scratch_dir", "store", "catalog_schema"}:
            raise InputError(f"{name} is for the worker to choose, and not for a request")
        overwrite = options.pop("overwrite", False) is True
        return Job.of(
            request.source, request.algorithm, {"name": request.name} | options
        ), overwrite

    def _failed(self, request: Request, error: Exception) -> None:
        """What is wrong with the request or the data stays wrong. Anything else may pass."""
        message = str(error) if isinstance(error, ShoalError) else repr(error)
        message = message.encode(errors="replace").decode().replace("\0", "?")
        if isinstance(error, InputError | UnicodeError) or request.attempt >= MOST_ATTEMPTS:
            state, due, outcome = "failed", 0.0, f"failed: {message}"
        else:
            pause = 2.0**request.attempt
            state, due, outcome = (
                "queued",
                time.time() + pause,
                f"will be tried again in {pause:g} s: {message}",
            )
        with self.home.catalog(writes=True) as catalog:
            if Requests(catalog).remark(request, message):
                state, outcome = "done", f"is done in part: {message}"
            elif not Requests(catalog).settle(request, state, error=message, due=due):
                state, outcome = "cancelled", "was cancelled"
        self.counts["retrying" if state == "queued" else state] += 1
        _log.warning("Job %d %s.", request.id, outcome)


class _Reporter(Progress):
    """From its own thread, writes a job's progress to its request, and sees if it is cancelled."""

    def __init__(self, home: Home, request: Request) -> None:
        self._home, self._request, self._over = home, request, threading.Event()
        self._stage, self._rows, self._total, self._written = "Starting", 0, 0, ""
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> "_Reporter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def stage(self, name: str, total: int | None = None) -> None:
        self._stage, self._rows, self._total = name, 0, total or 0
        self.advance(0)

    def advance(self, rows: int) -> None:
        self._rows += rows
        if self.is_cancelled:
            raise ShoalError("the job was cancelled")

    def _report(self) -> None:
        """Outside any transaction, so that a busy database costs only this one report."""
        while not self._over.wait(_REPORT_SECONDS):
            share = f": {min(self._rows / self._total, 1):.0%}" if self._total else ""
            with suppress(ShoalError), self._home.idle_catalog() as catalog:
                if not Requests(catalog).is_wanted(self._request):
                    self.cancel()
                elif (text := self._stage + share) != self._written:
                    Requests(catalog).note(self._request, text)
                    self._written = text
