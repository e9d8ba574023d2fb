"""Workers beside writers: a watched result ends up right, whatever happens to them."""

import shutil
import subprocess
import threading
import time

import numpy as np
import psycopg
import pytest

import shoal
from tests import oracle
from tests.databases import Db
from tests.server import running_server
from tests.test_worker import OPTIONS, ask, jobs, own, until, working


def is_current(db):
    rows = db.sql("SELECT x, y, cluster, c FROM t LEFT JOIN r USING (id) ORDER BY id")
    labels, _ = oracle.dbscan([row[:2] for row in rows], 1.5, 4)
    return (
        db.column("SELECT count(*) FROM r") == [len(rows)]
        and all(row[2] == row[3] is not None for row in rows)
        and oracle.same_partition([row[2] for row in rows], labels)
    )


@pytest.mark.thinned("postgres")
def test_concurrent_writers_and_killed_workers(db):
    rng, stop = np.random.default_rng(0), threading.Event()
    if not db.is_postgres:
        db.sql("PRAGMA journal_mode = WAL")
    db.points(rng.integers(30, size=(450, 2)))
    result = db.cluster(columns="x,y", eps=1.5, min_samples=4, write_column="c").watch()

    def write(seed):
        own_rng, connection = np.random.default_rng(seed), db.connect()
        while not stop.wait(0.01):
            row, x, y = own_rng.integers([250, 30, 30]).tolist()
            connection.execute("BEGIN" if db.is_postgres else "BEGIN IMMEDIATE")
            connection.execute(f"DELETE FROM t WHERE id = {2 * row + seed}")
            if x:
                connection.execute(f"INSERT INTO t (id, x, y) VALUES ({2 * row + seed}, {x}, {y})")
            time.sleep(own_rng.uniform(0, 0.01))
            connection.execute("COMMIT")
        connection.close()

    writers = [threading.Thread(target=write, args=[seed]) for seed in (0, 1)]
    for writer in writers:
        writer.start()
    try:
        for _ in range(3):
            runs = len(result.history())
            with working(db), working(db):
                until(lambda runs=runs: len(result.history()) > runs + 2)
                result.refresh()
                time.sleep(rng.uniform(0, 0.2))
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    with working(db):
        until(lambda: is_current(db) and set(jobs(db)) == {("done",)})
    runs = result.history()
    assert sum(run["mode"] == "incremental" for run in runs) > len(runs) / 2
    begun = [
        e["cluster"] for run in runs for e in run["events"] if e["event"] in ("birth", "split")
    ]
    ended = {
        e["cluster"] for run in runs for e in run["events"] if e["event"] in ("death", "merge")
    }
    assert len(begun) == len(set(begun))
    assert set(db.column("SELECT cluster FROM r_clusters")) == set(begun) - ended


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="SQLite's shell is missing")
def test_with_nothing_but_a_sql_client(db, server):
    def client(*statements):
        words = ["sqlite3", "-cmd", ".timeout 30000", db.url]
        if db.is_postgres:
            words = [server.programs / "psql", "-qAtX", "-v", "ON_ERROR_STOP=1", db.url]
        script = "\n".join(statements)
        return subprocess.run(
            words, input=script, text=True, check=True, capture_output=True
        ).stdout

    client("CREATE TABLE t (id int PRIMARY KEY, x real);", "INSERT INTO t VALUES (0, 0), (1, 1);")
    assert db.start("install").wait() == 0
    labels = "SELECT cluster FROM r ORDER BY id;"
    with working(db):
        options = OPTIONS.replace("{", '{"watch": true, ')
        values = f"'t', 'dbscan', '{options}'"
        if db.is_postgres:
            client(f"SELECT shoal.cluster({values}) AS job \\gset", "CALL shoal.wait(:job);")
        else:
            client(f"INSERT INTO shoal_requests(source, algorithm, options) VALUES ({values});")
            until(lambda: client("SELECT name, state FROM shoal_jobs;") == "r|done\n")
        assert client(labels).split() == ["0", "0"]
        client("INSERT INTO t VALUES (2, 7), (3, 8);")
        until(lambda: client(labels).split() == ["0", "0", "1", "1"])
        assert client(f"SELECT mode FROM {own(db, 'runs')};").split()[-1] == "incremental"


def test_a_busy_table_is_debounced_and_a_bad_row_makes_no_loop(lite):
    lite.points([0, 1, 5, 6])
    result = shoal.connect(lite.url).cluster("t", "linkage", columns="x", k=2, name="r")
    result.watch(debounce=1)
    with working(lite):
        lite.sql("INSERT INTO t VALUES (4, 7)")
        until(lambda: jobs(lite) == [("done",)])
        for row in range(5, 15):
            lite.sql(f"INSERT INTO t VALUES ({row}, 7)")
            time.sleep(0.05)
        until(lambda: len(lite.labels()) == 15)
        lite.sql("INSERT INTO t VALUES (15, 'x')")
        until(lambda: jobs(lite)[-1] == ("failed",))
        time.sleep(1.5)
        lite.sql("UPDATE t SET x = 0 WHERE id = 15")
        until(lambda: len(lite.labels()) == 16)
    assert jobs(lite) == [("done",), ("done",), ("failed",), ("done",)]


def test_a_job_that_waits_for_a_lock_can_be_cancelled(pg):
    pg.points([0, 1, 5])
    pg.points([0, 1, 5], "u")
    shoal.connect(pg.url).install()
    with working(pg), pg.connect() as other, other.transaction():
        other.execute("LOCK t")
        job = ask(pg, "t", "dbscan", OPTIONS)
        until(lambda: pg.sql("SELECT FROM pg_locks WHERE NOT granted"))
        pg.sql(f"SELECT shoal.cancel({job})")
        pg.sql(f"CALL shoal.wait({ask(pg, 'u', 'dbscan', OPTIONS)}, '60 s')")
    assert jobs(pg) == [("cancelled",), ("done",)]


def test_a_worker_outlives_a_restart_of_the_server():
    with running_server() as server:
        server.as_superuser("CREATE DATABASE own OWNER analyst")
        db = Db(server.url("own"))
        db.points([0, 1, 5])
        db.cluster().watch()
        with working(db):
            db.sql("INSERT INTO t VALUES (3, 6)")
            until(lambda: db.labels() == [0, 0, 1, 1])
            server.restart()
            with pytest.raises(psycopg.OperationalError):
                db.sql("SELECT 1")
            db = Db(db.url)
            db.sql("INSERT INTO t VALUES (4, 7)")
            until(lambda: db.labels() == [0, 0, 1, 1, 1])
        db.connection.close()


def test_a_locked_row_holds_up_neither_its_writer_nor_other_jobs(pg):
    pg.points([0, 50, 50])
    pg.cluster(write_column="c").watch()
    pg.sql("CREATE TABLE u AS SELECT id, x FROM t", "ALTER TABLE u ADD PRIMARY KEY (id)")
    other = shoal.connect(pg.url).cluster("u", shoal.DBSCAN(eps=1), columns="x").watch()
    pg.sql("INSERT INTO t (id, x) VALUES (3, 0.5)")
    user = pg.connect()
    user.execute("BEGIN; SET lock_timeout = 700; SELECT FROM t WHERE id = 0 FOR UPDATE")
    with user, working(pg):
        until(lambda: pg.column("SELECT count(*) FROM r") == [4])
        pg.sql("INSERT INTO u VALUES (3, 9)")
        until(lambda: len(other.history()) == 3)
        user.execute("SELECT FROM t WHERE id = 3 FOR UPDATE; COMMIT")
        until(lambda: pg.labels("t", "c") == [1, 0, 0, 1])


def test_a_failing_refresh_is_not_tried_after_every_write(lite, command):
    lite.points([0, 1, 5])
    lite.cluster().watch()
    lite.sql("INSERT INTO t VALUES (3, 'N/A')")
    with working(lite):
        until(lambda: jobs(lite) == [("failed",)])
        began = time.monotonic()
        for row in range(4, 24):
            lite.sql(f"INSERT INTO t VALUES ({row}, 0)")
            time.sleep(0.1)
        assert len(jobs(lite)) <= 2 + np.log2(1 + time.monotonic() - began)
        until(lambda: "'N/A' at id = 3" in command("show DB r", lite).out)
        lite.sql("DELETE FROM t WHERE id = 3")
        until(lambda: len(lite.labels()) == 23)
