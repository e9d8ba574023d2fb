"""A worker: it runs requests one at a time, and makes them for watches and schedules."""

import json
import logging
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.engine.errors import Busy, InputError, ShoalError
from shoal.engine.progress import Progress
from shoal.jobs import refresh, run
from shoal.jobs.definition import Job, Watching, has_profiles, without_flags
from shoal.jobs.home import Home
from shoal.jobs.lookout import Lookout
from shoal.jobs.schedules import request_due
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.desk import Desk
from shoal.storage.requests import MOST_JOB_BYTES, Request, Requests, target_of

MOST_ATTEMPTS = 5

_LOOK_SECONDS = 1.0  # for dead workers' jobs, and for changed schedules
_IDLE_RATIO = 3  # to the time that a look at many watches takes
_REPORT_SECONDS = 0.5
_MOST_BACKOFF = 30.0
_ROW_PATIENCE = 1.0  # then the job is put back, so that others get their turn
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
        """With `once`, watches are looked at only once, or a busy table would keep it for ever."""
        lookout, looks = Lookout(is_hasty=once), True
        while True:
            began = time.time()
            with catalog.transaction(writes=False):
                if not catalog.is_installed():
                    raise InputError("Shoal was uninstalled from this database")
                waiting = Requests(catalog).waiting()
                scheduled = min((each.due for each in catalog.schedules.all()), default=math.inf)
                watches = lookout.dues(catalog, began) if looks else {}
            now, looks = time.time(), not once
            firsts = {request.target: (request, due) for request, due in reversed(waiting)}
            idle = {name: due for name, due in watches.items() if target_of(name) not in firsts}
            if min([scheduled, *idle.values()]) <= now:
                with catalog.transaction(writes=True):
                    request_due(catalog, now)
                    for name in (name for name, due in idle.items() if due <= now):
                        lookout.asked(name, now)
                        Requests(catalog).add_refresh(name, unless_open=True)
                continue
            ready = sorted(request for request, due in firsts.values() if due <= now)
            if any(self._try(catalog, desk, request) for request in ready):
                continue
            if once:
                return
            retries = (max(due, now + _LOOK_SECONDS * (due <= now)) for _, due in firsts.values())
            wake = min([scheduled, *idle.values(), *retries])
            time.sleep(min(_IDLE_RATIO * (now - began), _LOOK_SECONDS) if len(watches) > 4 else 0)
            while time.time() < wake and not desk.wait(
                min(wake - time.time(), _LOOK_SECONDS), for_writes=bool(watches)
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
            """In the publishing transaction, so that a job is published once."""
            state = "running" if _has_sequel(entry) else "done"
            result = json.dumps({"name": entry.name.name, **entry.facts})
            if not Requests(catalog).settle(request, state, error=None, result=result):
                raise ShoalError("the job was cancelled")

        home = replace(self.home.interruptible(), row_patience=_ROW_PATIENCE)
        with _Reporter(self.home, request, home) as progress:
            if request.result is not None:  # only its column or profiles were left to write
                entry = refresh.finish(
                    home, json.loads(request.result)["sql"][0], self.resources, progress
                )
            elif (
                request.name
                and (request.source, request.algorithm, request.options or None) == (None,) * 3
            ):
                entry = refresh.refresh(
                    home, request.name, self.resources, progress, then=published
                )
            else:
                job, overwrite, watch = self._job(request)
                entry = run.run(
                    home,
                    job,
                    progress,
                    overwrite=overwrite,
                    watch=watch,
                    resources=self.resources,
                    then=published,
                )
        if _has_sequel(entry):
            with self.home.catalog(writes=True) as catalog:
                Requests(catalog).settle(request, "done", error=None)
        self.counts["done"] += 1
        _log.warning(
            "Job %d is done: %s, %s, in %.2f s.", request.id, entry.name, entry.facts["mode"],
            entry.facts["seconds"],
        )  # fmt: skip

    def _job(self, request: Request) -> tuple[Job, bool, Watching | None]:
        """A request never names a place on the worker's machine, or another database."""
        if not (request.source and request.algorithm):
            raise InputError("a request needs a source and an algorithm, or just a name to refresh")
        if len(request.options or "") > MOST_JOB_BYTES:
            raise InputError(f"the options may take at most {MOST_JOB_BYTES >> 20} MB")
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
        watch = Watching.declared(options.pop("watch", False))
        job = Job.of(request.source, request.algorithm, {"name": request.name} | options)
        return job, overwrite, watch

    def _failed(self, request: Request, error: Exception) -> None:
        """What is wrong with the request or the data stays wrong. A lock passes; the rest may."""
        message = without_flags(str(error)) if isinstance(error, ShoalError) else repr(error)
        message = message.encode(errors="replace").decode().replace("\0", "?")
        attempts = request.attempt - isinstance(error, Busy)
        if isinstance(error, InputError | UnicodeError) or attempts >= MOST_ATTEMPTS:
            state, due, outcome = "failed", 0.0, f"failed: {message}"
        else:
            pause = 2.0**request.attempt
            state, due, outcome = (
                "queued",
                time.time() + pause,
                f"will be tried again in {pause:g} s: {message}",
            )
        with self.home.catalog(writes=True) as catalog:
            if not Requests(catalog).settle(
                request, state, error=message, due=due, attempts=attempts
            ):
                state, outcome = "cancelled", "was cancelled"
        self.counts["retrying" if state == "queued" else state] += 1
        _log.warning("Job %d %s.", request.id, outcome)


def _has_sequel(entry: Entry) -> bool:
    """Whether there is more to write after publishing."""
    options = entry.definition["options"]
    return "write_column" in options or has_profiles(options)


class _Reporter(Progress):
    """From its own thread, writes a job's progress to its request, and sees if it is cancelled."""

    def __init__(self, home: Home, request: Request, jobs_own: Home) -> None:
        self._home, self._request, self._over = home, request, threading.Event()
        self._jobs_own = jobs_own
        self._stage, self._rows, self._total, self._written = "Starting", 0, 0, ""
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> _Reporter:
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
                    self._jobs_own.interrupt()
                elif (text := self._stage + share) != self._written:
                    Requests(catalog).note(self._request, text)
                    self._written = text
