"""Runs, index builds and refreshes meet faults at random moments."""

import subprocess
import time

import numpy as np
import pytest

import shoal
from tests import faults
from tests.databases import Db
from tests.effort import repeats
from tests.server import PASSWORD, running_server

# An autovacuum worker is in the database too, and an ordinary role may not end it.
OTHERS = (
    "FROM pg_stat_activity WHERE datname = current_database() "
    "AND usename = current_user AND pid <> pg_backend_pid()"
)


def moments(count):
    return np.random.default_rng(0).uniform(0, 0.3, count)


def check_clear_end(process):
    message = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in message, PASSWORD in message) == (3, False, False), (
        message
    )


def test_sigkill(db):
    relations = faults.prepare(db)
    for moment in moments(repeats(4)):
        with faults.working(db):
            time.sleep(moment)
        faults.check_recovery(db, relations)


def test_dropped_connections(pg):
    relations = faults.prepare(pg)
    for moment in moments(repeats(4)):
        with faults.working(pg) as process:
            time.sleep(moment)
            pg.sql(f"SELECT pg_terminate_backend(pid) {OTHERS}")
            check_clear_end(process)
        faults.check_recovery(pg, relations)


def test_a_server_restart():
    with running_server() as server:
        server.as_superuser("CREATE DATABASE own OWNER analyst")
        server.as_superuser("ALTER SCHEMA public OWNER TO analyst", "own")
        relations = faults.prepare(db := Db(server.url("own")))
        for moment, mode in zip(moments(2), ("fast", "immediate"), strict=True):
            with faults.working(db) as process:
                time.sleep(moment)
                server.restart(mode)
                check_clear_end(process)
            db.connection.close()
            faults.check_recovery(db := Db(db.url), relations)
        db.connection.close()


def test_a_locked_sqlite_file_is_waited_for(lite):
    relations = faults.prepare(lite)
    with faults.working(lite) as process:
        for moment in moments(3):
            time.sleep(moment)
            lite.sql("BEGIN EXCLUSIVE")
            time.sleep(0.7)
            lite.sql("ROLLBACK")
        assert process.poll() is None
    faults.check_recovery(lite, relations)


@pytest.mark.parametrize("what", ["COLUMN x TO y", "TO gone"])
@pytest.mark.thinned
def test_the_source_is_altered(db, what):
    relations = faults.prepare(db)
    for moment in moments(repeats(2)):
        with faults.working(db) as process:
            time.sleep(moment)
            db.sql(f"ALTER TABLE t RENAME {what}")
            check_clear_end(process)
        db.sql("ALTER TABLE gone RENAME TO t" if "gone" in what else "ALTER TABLE t RENAME y TO x")
        faults.check_recovery(db, relations)


@pytest.mark.thinned("postgres")
def test_the_source_is_dropped(db):
    relations = faults.prepare(db)
    db.sql("CREATE TABLE copy AS SELECT id, x FROM t")
    with faults.working(db) as process:
        time.sleep(0.1)
        db.sql("DROP TABLE t")
        check_clear_end(process)
    assert len(db.labels()) == faults.ROWS
    db.table("t", "id integer PRIMARY KEY, x float8")
    db.sql("INSERT INTO t SELECT * FROM copy", "DROP TABLE copy")
    faults.work(db, 0)
    faults.check_recovery(db, relations)


@pytest.mark.thinned("postgres")
def test_two_processes_on_the_same_names(db):
    relations = faults.prepare(db)
    with faults.working(db) as first, faults.working(db) as second:
        time.sleep(1.5)
        for process in (first, second):
            if process.poll() is not None:
                check_clear_end(process)
    faults.check_recovery(db, relations)


def test_dump_and_restore_into_a_new_database(db, new_db, request):
    relations = faults.prepare(db)
    db.sql("UPDATE u SET x = -x WHERE id = 0")  # logged, and not applied yet
    other, dump, restore = (
        new_db("postgres" if db.is_postgres else "sqlite"),
        ["sqlite3", db.url, ".dump"],
        ["sqlite3", "-bail"],
    )
    if db.is_postgres:
        programs = request.getfixturevalue("server").programs
        dump, restore = [programs / "pg_dump", db.url], [programs / "psql", "-vON_ERROR_STOP=1"]
    subprocess.run(
        [*restore, other.url], input=subprocess.check_output(dump), check=True, capture_output=True
    )
    faults.check_whole(other)
    assert shoal.connect(other.url).clustering("w").refresh().clusters == 1
    assert shoal.connect(other.url).clustering("r").predict([[0.5]]).tolist() == db.labels()[:1]
    faults.check_recovery(other, relations)
