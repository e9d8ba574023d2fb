"""A Dask scheduler and single-thread worker processes of our own, on the loopback address."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Client

_QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(ExitStack):
    def __init__(self, workers, log_level="warning"):
        super().__init__()
        self._folder = Path(self.enter_context(TemporaryDirectory(prefix="shoal-dask-")))
        self._environment = os.environ | {"DASK_LOGGING__DISTRIBUTED": log_level}
        self.log, self.workers = self._folder / "log", []
        self.scheduler = self._start("scheduler", "--port", "0")
        self.client = self.enter_context(
            Client(scheduler_file=self._folder / "address", set_as_default=False)
        )
        self.address = self.client.scheduler.address
        self.add_workers(workers)

    def add_workers(self, count):
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", self._folder]
        self.workers += [self._start("worker", *options) for _ in range(count)]
        self.client.wait_for_workers(len(self.workers), 60)

    def kill_worker(self):
        worker = self.workers.pop()
        worker.kill()
        worker.wait()

    def _start(self, role, *options):
        words = [sys.executable, "-m", "dask", role, "--scheduler-file", self._folder / "address"]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [*words, *_QUIET, *options], stdout=log, stderr=log, env=self._environment
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process
