"""Requests from SQL, and the workers that serve them."""

import json
import signal
import time
from contextlib import contextmanager

import psycopg
import pytest

import shoal
from shoal.jobs import worker
from tests.databases import Db
from tests.test_budget import fill

OPTIONS = '{"columns": ["x"], "eps": 1, "min-samples": 2, "name": "r"}'
SLOW = '{"columns": "x", "key": "id", "k": 50, "exact": true, "n_init": 1000, "name": "slow"}'


def own(db, name):
    return f"shoal{'.' if db.is_postgres else '_'}{name}"


def ask(db, source, algorithm, options):
    if db.is_postgres:
        return db.column(f"SELECT shoal.cluster('{source}', '{algorithm}', '{options}')")[0]
    values = f"'{source}', '{algorithm}', '{options}'"
    return db.column(
        f"INSERT INTO shoal_requests(source, algorithm, options) VALUES ({values}) RETURNING id"
    )[0]


def refreshing(db, name="r"):
    return (
        f"SELECT shoal.refresh('{name}')"
        if db.is_postgres
        else f"INSERT INTO shoal_requests(name) VALUES ('{name}')"
    )


def jobs(db, columns="state"):
    return db.sql(f"SELECT {columns} FROM {own(db, 'jobs')} ORDER BY id")


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


@contextmanager
def working(db):
    with db.start("worker", "--threads", 1) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def ready(db):
    db.points([0, 1, 5])
    shoal.connect(db.url).install()
    return db


def test_a_failing_job_stops_no_other(ready, command):
    db = ready
    ask(db, "nowhere", "dbscan", OPTIONS)
    ask(db, "t", "dbscan", '{"columns": "x", "scratch_dir": "/"}')
    ask(db, "t", "dbscan", "[1]")
    db.sql(refreshing(db, "unknown"))
    ask(db, "t", "dbscan", OPTIONS)
    assert command("worker DB --once --json", db).json == {
        "done": 1,
        "failed": 4,
        "retrying": 0,
        "cancelled": 0,
    }
    *failed, (state, _, result) = jobs(db, "state, error, result")
    causes = (
        "no table or view 'nowhere'",
        "for the worker to choose",
        "a JSON object",
        "no clustering",
    )
    assert all(cause in error for cause, (_, error, _) in zip(causes, failed, strict=True))
    assert (state, json.loads(result)["noise"], db.labels()) == ("done", 1, [0, 0, -1])


def test_a_users_trigger_keeps_labels_current_beside_two_workers(ready):
    db = ready
    ask(db, "t", "dbscan", OPTIONS)
    if db.is_postgres:
        body = "BEGIN PERFORM shoal.refresh(''r''); RETURN NULL; END"
        db.sql(
            f"CREATE FUNCTION again() RETURNS trigger LANGUAGE plpgsql AS '{body}'",
            "CREATE TRIGGER mine AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION again()",
        )
    else:
        db.sql(f"CREATE TRIGGER mine AFTER INSERT ON t BEGIN {refreshing(db)}; END")
    with working(db) as one, working(db) as other:
        until(lambda: jobs(db) == [("done",)])
        for row in range(3, 40, 2):
            db.sql(f"INSERT INTO t VALUES ({row}, {row + 3}), ({row + 1}, {row + 4})")
            time.sleep(0.06)
        until(lambda: set(jobs(db)) == {("done",)})
        assert db.labels() == [0, 0] + [1] * 39
        assert len(jobs(db)) == (20 if db.is_postgres else 39)
        assert set(jobs(db, "attempts")) == {(1,)}
        for process in (one, other):
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == 0
    with pytest.raises(shoal.InputError, match="mine"):
        shoal.connect(db.url).uninstall()
    db.sql("DROP TABLE t", *["DROP FUNCTION again"] * db.is_postgres)
    shoal.connect(db.url).uninstall()
    assert db.relations() in ([], ["public."])


@pytest.mark.thinned("postgres")
def test_a_job_survives_its_workers_and_can_be_cancelled(db, tmp_path):
    fill(db, 60_000, "i * 7919 % 100003 AS x")
    shoal.connect(db.url).install()
    job = ask(db, "t", "pam", SLOW)
    for stop, left in ((signal.SIGTERM, ("queued", 0)), (signal.SIGKILL, ("running", 1))):
        with working(db) as process:
            until(lambda: jobs(db, "progress") == [("Clustering",)])
            process.send_signal(stop)
            process.wait(30)
        assert jobs(db, "state, attempts") == [left]
    with working(db):
        until(lambda: jobs(db, "attempts, progress") == [(2, "Clustering")])
        db.sql(
            f"SELECT shoal.cancel({job})"
            if db.is_postgres
            else "UPDATE shoal_requests SET state = 'cancelled'"
        )
        ask(db, "t", "dbscan", '{"columns": "x", "key": "id", "eps": 1}')
        until(lambda: jobs(db) == [("cancelled",), ("done",)])
        until(lambda: not list(tmp_path.glob("*-shoal-*")))
    assert [each.name for each in shoal.connect(db.url).clusterings()] == ["t_dbscan"]


def test_a_job_that_is_cancelled_at_the_last_moment_is_not_published(ready, monkeypatch):
    db, summarise = ready, shoal.jobs.publish.summarise

    def late(*arguments):
        db.sql(f"UPDATE {own(db, 'requests')} SET state = 'cancelled'")
        return summarise(*arguments)

    monkeypatch.setattr("shoal.jobs.publish.summarise", late)
    ask(db, "t", "dbscan", OPTIONS)
    assert shoal.connect(db.url).work(once=True)["cancelled"] == 1
    assert shoal.connect(db.url).clusterings() == []


def test_a_passing_fault_is_tried_again_later(ready, tmp_path, monkeypatch):
    db, connection = ready, shoal.connect(ready.url)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shoal.jobs.publish.summarise", full)
    ask(db, "t", "dbscan", OPTIONS)
    for attempt in range(1, worker.MOST_ATTEMPTS):
        assert (connection.work(once=True)["retrying"], connection.work(once=True)["retrying"]) == (
            1,
            0,
        )
        assert jobs(db, "state, attempts") == [("queued", attempt)]
        db.sql(f"UPDATE {own(db, 'requests')} SET due = 0")
    assert connection.work(once=True)["failed"] == 1
    assert "No space left" in jobs(db, "error")[0][0]


def test_waiting_and_a_lost_connection(pg, server):
    pg.sql("CREATE SCHEMA sales", "SET search_path = sales")
    pg.points([0, 1, 5])
    shoal.connect(pg.url).install()
    with (
        pytest.raises(psycopg.Error, match="until this transaction commits"),
        pg.connection.transaction(),
    ):
        pg.sql(f"CALL shoal.wait({ask(pg, 't', 'dbscan', OPTIONS)})")
    job = ask(pg, "t", "dbscan", OPTIONS)
    with pytest.raises(psycopg.Error, match="is a worker running"):
        pg.sql(f"CALL shoal.wait({job}, '50 ms')")
    with working(pg):
        pg.sql(f"CALL shoal.wait({job}, '90 s')")
        assert pg.labels("sales.r") == [0, 0, -1]
        server.as_superuser(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            f"WHERE datname = '{pg.name}' AND application_name = 'shoal'"
        )
        with pytest.raises(psycopg.Error, match="failed: there is no algorithm"):
            pg.sql(f"CALL shoal.wait({ask(pg, 'a.b.c.d', 'dbscn', '{}')}, '90 s')")


def test_another_role_may_refresh_by_name_and_no_more(pg, server, request):
    pg.points([0, 1, 5])
    pg.cluster()
    guest = Db(server.url(pg.name, "guest"))
    request.addfinalizer(guest.connection.close)
    pg.sql("GRANT USAGE ON SCHEMA shoal TO guest")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        guest.sql(refreshing(pg))
    pg.sql(
        "GRANT EXECUTE ON ALL ROUTINES IN SCHEMA shoal TO guest", "UPDATE t SET x = 2 WHERE x = 5"
    )
    guest.sql(refreshing(pg))
    for sql in (
        "SELECT shoal.cluster('t', 'dbscan')",
        "SELECT shoal.cancel(1)",
        "TABLE shoal.jobs",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            guest.sql(sql)
    for role in ("guest", "postgres"):
        with pytest.raises(shoal.InputError, match="belongs to analyst"):
            shoal.connect(server.url(pg.name, role)).work(once=True)
    assert (shoal.connect(pg.url).work(once=True)["done"], pg.labels()) == (1, [0, 0, 0])


def test_a_catalog_of_the_first_format_opens_and_upgrades(db):
    db.points([0, 1, 5])
    db.cluster()
    routines = [
        "DROP ROUTINE shoal.cluster, shoal.refresh, shoal.cancel, shoal.wait",
        "DROP ROUTINE shoal.predict(text, text), shoal.predict(text, anyelement)",
    ] * db.is_postgres
    tables = (
        f"DROP TABLE {own(db, name)}"
        for name in ("requests", "schedules", "watches", "run_log", "event_log")
    )
    db.sql(
        *(f"DROP VIEW {own(db, name)}" for name in ("jobs", "runs", "events")), *routines, *tables
    )
    db.sql(f"UPDATE {own(db, 'catalog_version')} SET version_num = '0001'")
    result = shoal.connect(db.url).clustering("r")
    assert (result.schedule(), result.predict([[0.5]]).tolist()) == (None, [0])
    result.refresh()
    db.sql(refreshing(db))
    assert shoal.connect(db.url).work(once=True)["done"] == 1


def test_the_label_column_does_not_set_off_refreshes_without_end(ready):
    db, names = ready, ("r", "s")
    for name in names:
        ask(db, "t", "dbscan", OPTIONS.replace('"r"', f'"{name}", "write_column": "{name}"'))
    shoal.connect(db.url).work(once=True)
    if db.is_postgres:
        body = "BEGIN PERFORM refresh(''r''), refresh(''s''); RETURN NULL; END"
        db.sql(
            "CREATE FUNCTION again() RETURNS trigger SET search_path = shoal "
            f"LANGUAGE plpgsql AS '{body}'",
            "CREATE TRIGGER mine AFTER UPDATE ON t EXECUTE FUNCTION again()",
        )
    else:
        both = "; ".join(refreshing(db, name) for name in names)
        db.sql(f"CREATE TRIGGER mine AFTER UPDATE ON t BEGIN {both}; END")
    db.sql("UPDATE t SET x = 2 WHERE x = 5")
    assert shoal.connect(db.url).work(once=True)["done"] == 3  # s's column asks for r once more
    assert db.sql("SELECT r, s FROM t") == [(0, 0)] * 3
    with pytest.raises(shoal.InputError, match="mine"):
        shoal.connect(db.url).uninstall()


def test_refreshes_do_not_overtake_a_run(ready):
    db = ready
    db.sql(refreshing(db))
    ask(db, "t", "dbscan", OPTIONS)
    db.sql(refreshing(db), refreshing(db))
    assert shoal.connect(db.url).work(once=True)["done"] == 2
    assert jobs(db) == [("failed",), ("done",), ("done",), ("done",)]


def test_a_request_of_the_wrong_types_fails_alone(lite):
    lite.points([0, 1, 5])
    lite.cluster()
    rows = "(CAST(x'ff' AS TEXT), 0), (x'ff00', 0), (7, 0), ('r', datetime('now'))"
    lite.sql(f"INSERT INTO shoal_requests(name, due) VALUES {rows}")
    shoal.connect(lite.url).work(once=True)
    assert jobs(lite) == [("failed",)] * 3 + [("done",)]
