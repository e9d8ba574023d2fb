"""Promise 6: a run reads one snapshot, and publishes all or nothing."""

import os
import resource
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import shoal
from shoal.engine.progress import Progress
from tests.databases import Db
from tests.test_budget import fill


class At(Progress):
    """Acts when a stage begins or, with `midway`, after its first rows."""

    def __init__(self, stage, action, midway=False):
        self.wanted, self.action, self.midway, self.current = stage, action, midway, None

    def stage(self, name, total=None):
        self.current = name
        if not self.midway:
            self.advance(0)

    def advance(self, rows):
        if self.current == self.wanted:
            self.wanted = None
            self.action()


def interrupt():
    raise KeyboardInterrupt


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def allow_readers_and_writers(db):
    if not db.is_postgres:
        db.sql("PRAGMA journal_mode = WAL")


@pytest.mark.parametrize("stage", ["Reading", "Clustering", "Writing labels", "Publishing"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_cancelled_run_changes_nothing(db, stage, is_first):
    db.points([0, 1, 5])
    if not is_first:
        db.cluster()
    before = db.relations()
    with pytest.raises(KeyboardInterrupt):
        db.cluster(eps=10, progress=At(stage, interrupt))
    assert db.relations() == before
    assert is_first or db.labels() == [0, 0, -1]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.thinned("sqlite-9", "postgres-9", "postgres-2")
def test_a_run_killed_while_it_writes_leaves_the_old_result(db, tmp_path, how):
    fill(db, 1_500_000, "i AS x")
    db.cluster(key="id", where="id < 3")
    before, scratch = db.relations(), tmp_path / "scratch"
    scratch.mkdir()
    options = "--columns x --key id --eps 1 --name r --memory 16MB --scratch-dir"
    process = db.start("run dbscan", "t", *options.split(), scratch)
    copying = "SELECT FROM pg_stat_progress_copy WHERE command = 'COPY FROM'"
    wait_until(
        lambda: db.sql(copying) if db.is_postgres else os.access(db.url + "-journal", os.F_OK)
    )
    process.send_signal(how)
    _, err = process.communicate()
    assert how == signal.SIGKILL or (process.returncode, err.splitlines()[-1]) == (
        1,
        "shoal: stopped",
    )
    assert "Traceback" not in err
    assert (db.labels(), db.relations(), list(scratch.iterdir())) == ([0, 0, 0], before, [])
    assert db.cluster(key="id", where="id < 4").rows == 4


def test_ctrl_c_stops_a_kernel_that_would_run_for_hours(lite):
    columns = [f"(i * {7919 + 104729 * axis}) % 1009 AS x{axis}" for axis in range(30)]
    fill(lite, 200_000, ", ".join(columns).replace("(i *", "(i % 9973 * i *"))
    names = ",".join(f"x{axis}" for axis in range(30))
    options = f"--columns {names} --metric minkowski --p 2.5 --eps 700 --min-samples 9999"
    process = lite.start("run dbscan", "t", *options.split())
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(10)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[1].splitlines()[-1] == "shoal: stopped"
    assert lite.relations() == ["t"]


@pytest.mark.parametrize(
    "line",
    [
        "run dbscan: t --columns x --key id --eps 1 --name r",
        "index create: t --columns x --key id --name i",
        "refresh: r",
    ],
)
@pytest.mark.thinned
def test_a_full_scratch_disk_leaves_the_old_result(db, line):
    fill(db, 400_000, "i AS x")
    db.sql("ALTER TABLE t RENAME TO more", "CREATE TABLE t AS SELECT * FROM more WHERE id < 3")
    db.cluster(key="id", index="none")
    index = shoal.connect(db.url).create_index("t", columns="x", key="id", name="i")
    db.sql("INSERT INTO t SELECT * FROM more WHERE id >= 3")
    before, (words, options) = db.relations(), line.split(": ")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    more = ["--memory", "16MB", *["--index", "none"] * words.startswith("run")]
    process = db.start(words, *options.split(), *more, preexec_fn=limit_files)
    _, err = process.communicate()
    assert process.returncode == 1
    assert "cannot write scratch files" in err.splitlines()[-1]
    assert (db.labels(), index.facts()["rows"], db.relations()) == ([0, 0, 0], 3, before)


def test_a_full_sqlite_file_leaves_the_old_result(lite):
    fill(lite, 100_000, "i AS x")
    lite.cluster(where="id < 3", key="id")
    size = os.stat(lite.url).st_size + 50_000  # noqa: PTH116

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    options = ["--columns", "x", "--eps", "1", "--name", "r"]
    process = lite.start("run dbscan", "t", *options, preexec_fn=limit_files)
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, lite.labels()) == (1, [0, 0, 0])


@pytest.mark.parametrize("source", ["t", "v"])
@pytest.mark.thinned("sqlite-v", "postgres-t")
def test_a_run_reads_one_snapshot(db, source):
    allow_readers_and_writers(db)
    fill(db, 300_000, "0 AS x")
    db.sql("CREATE VIEW v AS SELECT * FROM t")
    write = At(
        "Reading", lambda: db.sql("UPDATE t SET x = 9", "INSERT INTO t VALUES (-1, 5)"), True
    )
    result = db.cluster(source, key="id", memory="16MB", threads=2, progress=write)
    assert write.wanted is None
    assert (result.rows, db.sql("SELECT x_min, x_max FROM r_clusters")) == (300_000, [(0, 0)])


@pytest.mark.parametrize("where", [None, "x >= 0"])
def test_a_reload_in_progress_does_not_read_as_empty(pg, where):
    pg.points([0, 1])
    with ThreadPoolExecutor() as pool:
        pg.sql("BEGIN", "TRUNCATE t")
        run = pool.submit(pg.cluster, where=where)
        wait_until(lambda: pg.sql("SELECT FROM pg_locks WHERE NOT granted"))
        pg.sql("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)", "COMMIT")
        assert run.result().rows == 3


def test_a_reader_with_an_old_snapshot_sees_a_whole_result(db):
    allow_readers_and_writers(db)
    db.points([0, 1, 5])
    db.cluster()
    reader = Db(db.url)
    reader.sql(
        "BEGIN ISOLATION LEVEL REPEATABLE READ" if db.is_postgres else "BEGIN", "SELECT * FROM t"
    )
    db.cluster(eps=10)
    seen = reader.labels(), reader.column("SELECT size FROM r_clusters")
    assert seen in (([0, 0, -1], [2]), ([0, 0, 0], [3]))


def test_readers_see_the_old_result_or_the_new(db):
    db.points(range(200))
    db.cluster()
    reader, done, seen = Db(db.url), threading.Event(), set()

    def read():
        while not done.is_set():
            seen.update(
                reader.sql("SELECT count(*), count(DISTINCT cluster), min(cluster) < 0 FROM r")
            )
            time.sleep(0.001)

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        for eps in [0.5, 1] * 4:
            db.cluster(eps=eps)
        done.set()
        reading.result()
    assert seen == {(200, 1, True), (200, 1, False)}


def test_publishing_waits_for_a_reader_without_holding_up_others(db):
    db.points([0, 1, 5])
    db.cluster()
    idle = Db(db.url)
    idle.sql("BEGIN", "SELECT * FROM r")
    with ThreadPoolExecutor() as pool:
        summarised = threading.Event()
        run = pool.submit(db.cluster, eps=10, progress=At("Summarising", summarised.set))
        summarised.wait()
        time.sleep(0.7)
        assert (db.labels(), run.done()) == ([0, 0, -1], False)
        idle.sql("COMMIT")
        run.result()
    assert db.labels() == [0, 0, 0]


def test_runs_at_once_on_a_new_catalog(db):
    db.points([0, 1, 5])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: db.cluster(name=name), "rrss"))
    assert (db.labels("r"), db.labels("s")) == ([0, 0, -1], [0, 0, -1])
    shoal.connect(db.url).uninstall()
    assert [name for name in db.relations() if "shoal" in name] == []


def test_a_refresh_does_not_bring_back_a_dropped_clustering(db):
    db.points([0, 1])
    result = db.cluster()
    with pytest.raises(shoal.ShoalError, match="dropped or redefined"):
        result.refresh(progress=At("Clustering", result.drop))
    assert shoal.connect(db.url).clusterings() == []


def test_users_views_survive_a_rerun(db):
    db.points([(0, 7), (1, 8), (5, 9)])
    db.cluster()
    db.sql("CREATE VIEW mine AS SELECT id, size FROM r JOIN r_clusters USING (cluster)")
    db.cluster(eps=10, keep="y")
    assert db.labels("mine", "size") == [3, 3, 3]


def test_a_rerun_that_would_break_a_users_view_is_refused(db):
    db.points([(0, 7), (1, 8), (5, 9)])
    result = db.cluster(keep="y")
    db.sql("CREATE VIEW mine AS SELECT id, y FROM r")
    for change in (lambda: db.cluster(eps=10), result.drop, shoal.connect(db.url).uninstall):
        with pytest.raises(shoal.InputError, match="mine"):
            change()
        assert (db.labels("mine", "y"), db.labels()) == ([7, 8, 9], [0, 0, -1])


def test_grants_survive_a_rerun_and_none_are_added(pg, server):
    pg.points([(0, 7), (1, 8)])
    pg.cluster(keep="y")
    pg.sql("GRANT SELECT (id, cluster, y) ON r TO guest", "GRANT SELECT ON r_clusters TO PUBLIC")
    pg.sql("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO guest")
    guest = Db(server.url(pg.name, "guest"))
    for options in ({"keep": "y"}, {"columns": ["y"]}):
        pg.cluster(**options)
        assert (guest.labels(), guest.column("SELECT size FROM r_clusters")) == ([0, 0], [2])
        for forbidden in ("SELECT core FROM r", "SELECT * FROM shoal.clusterings"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                guest.sql(forbidden)
