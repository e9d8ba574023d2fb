"""A PostgreSQL server of our own, on the loopback address, for tests and benchmarks."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
from pytest_postgresql.executors.proc import PostgreSQLExecutor

PASSWORD = "s3cret-pw"

_STARTING = 1  # the status of pg_isready


class Server:
    def __init__(self, port, programs, control):
        self.port, self.programs, self._control = port, programs, control

    def restart(self, mode="fast"):
        subprocess.run(
            [*self._control, "restart", "-w", "-m", mode], check=True, capture_output=True
        )

    def url(self, database, role="analyst"):
        return f"postgresql://{role}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def as_superuser(self, sql, database="postgres"):
        with psycopg.connect(self.url(database, "postgres"), autocommit=True) as connection:
            connection.execute(sql)


@contextmanager
def running_server(options=""):
    """Has the ordinary roles `analyst` and `guest`."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    pg_ctl = Path(shutil.which("pg_ctl") or debian[-1])
    with tempfile.TemporaryDirectory(prefix="shoal-pg-") as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        control = [
            str(_unprivileged(pg_ctl, Path(folder))),
            "-D",
            f"{folder}/data",
            "-l",
            f"{folder}/log",
        ]
        executor = PostgreSQLExecutor(
            control[0], "127.0.0.1", port, f"{folder}/data", folder,
            f"{folder}/log", "-w", "postgres", postgres_options=options,
        )  # fmt: skip
        with executor:
            server = Server(port, pg_ctl.resolve().parent, control)
            at = ["--quiet", "--host=127.0.0.1", f"--port={port}", "--username=postgres"]
            while subprocess.run([server.programs / "pg_isready", *at]).returncode == _STARTING:
                time.sleep(0.05)  # the executor waits only for the port
            for role in ("analyst", "guest"):
                server.as_superuser(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
            yield server


def _unprivileged(pg_ctl, folder):
    """initdb refuses root, so root gets a pg_ctl that becomes another user first."""
    if os.geteuid() != 0:
        return pg_ctl
    user = pwd.getpwnam("nobody")
    os.chown(folder, user.pw_uid, user.pw_gid)
    wrapper = folder / "pg_ctl"
    become = f"setpriv --reuid={user.pw_uid} --regid={user.pw_gid} --clear-groups"
    wrapper.write_text(f'#!/bin/sh\ncd / && exec {become} "{pg_ctl}" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper
