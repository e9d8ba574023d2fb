"""Change capture: whatever way a table changes, its index is right when it is next used."""

import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shoal
from tests.databases import Db
from tests.test_index import create
from tests.test_users_data import rebuild

POINTS = [(i, 0) for i in range(6)]


def agrees(db, index, table="t", key="id"):
    held = {
        k: tuple(row)
        for page in index.pages()
        for k, row in zip(page.keys, page.values, strict=True)
    }
    return held == {row[0]: row[1:] for row in db.sql(f"SELECT {key}, x, y FROM {table}")}


def triggers(db):
    if db.is_postgres:
        return db.column("SELECT tgname FROM pg_trigger WHERE NOT tgisinternal")
    return db.column("SELECT name FROM sqlite_master WHERE type = 'trigger'")


def log_size(db):
    (log,) = [
        n
        for n in db.relations()
        if "changes_" in n and n.endswith(tuple("0123456789abcdef")) and len(n.split("_")[-1]) == 12
    ]
    return db.sql(f"SELECT count(*) FROM {log}")[0][0]


def test_upserts_key_updates_bulk_loads_and_rollbacks(db):
    db.points(POINTS)
    index = create(db)
    db.sql("BEGIN", "DELETE FROM t", "ROLLBACK")
    assert index.refresh() == "current"
    db.sql(
        "INSERT INTO t VALUES (0, 9, 9), (7, 7, 7) ON CONFLICT (id) DO UPDATE SET x = excluded.x"
    )
    db.sql("UPDATE t SET id = id + 100 WHERE id < 3", "DELETE FROM t WHERE id = 4")
    db.insert("t", [(1000 + i, i, i) for i in range(500)])
    assert (index.refresh(), agrees(db, index)) == ("updated", True)
    db.insert("t", [(2000 + i, i, i) for i in range(30_000)])
    assert (index.refresh(), agrees(db, index)) == ("rebuilt", True)
    db.sql("TRUNCATE t" if db.is_postgres else "DELETE FROM t", "INSERT INTO t VALUES (1, 1, 1)")
    assert agrees(db, index)


def test_transactions_that_commit_out_of_order(pg):
    pg.points(POINTS)
    index, other, slow = create(pg), create(pg, name="j"), Db(pg.url)
    slow.sql("BEGIN", "INSERT INTO t VALUES (10, 1, 1)")
    pg.insert("t", [(11, 2, 2)])
    assert (agrees(pg, index), agrees(pg, other)) == (True, True)
    slow.sql("COMMIT")
    assert (index.refresh(), agrees(pg, index), agrees(pg, other)) == ("updated", True, True)


def test_a_writer_needs_no_privilege_on_shoals_tables(pg, server):
    pg.points(POINTS)
    index = create(pg)
    pg.sql("GRANT INSERT ON t TO guest")
    Db(server.url(pg.name, "guest")).sql(
        "SET search_path = ''", "INSERT INTO public.t VALUES (9, 9, 9)"
    )
    server.as_superuser(
        "SET session_replication_role = replica; DELETE FROM t WHERE id = 0", pg.name
    )
    assert (index.refresh(), agrees(pg, index)) == ("updated", True)


def test_partitions(pg):
    pg.sql("CREATE TABLE t (id int PRIMARY KEY, x float8, y float8) PARTITION BY RANGE (id)")
    pg.sql("CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (10)")
    pg.sql("CREATE TABLE b PARTITION OF t FOR VALUES FROM (10) TO (20)")
    pg.insert("t", [(i, i, 0) for i in (1, 2, 11, 12)])
    index, of_part = create(pg), create(pg, "a", name="j")
    pg.sql(
        "INSERT INTO a VALUES (3, 3, 3)",
        "UPDATE t SET id = 13 WHERE id = 1",
        "DELETE FROM b WHERE id = 11",
    )
    assert (index.refresh(), agrees(pg, index), agrees(pg, of_part, "a")) == ("updated", True, True)
    for changes in [
        ["TRUNCATE a"],
        [
            "CREATE TABLE c PARTITION OF t FOR VALUES FROM (20) TO (30)",
            "INSERT INTO c VALUES (21, 0, 0)",
        ],
        ["ALTER TABLE t DETACH PARTITION b"],
        ["ALTER TABLE t ATTACH PARTITION b FOR VALUES FROM (10) TO (20)"],
        ["DROP TABLE c"],
    ]:
        pg.sql(*changes)
        assert agrees(pg, index), changes
    assert len(triggers(pg)) == 9


def test_changes_that_fire_no_trigger(pg):
    pg.points(POINTS)
    index = create(pg)
    for changes in [
        [
            "ALTER TABLE t DISABLE TRIGGER USER",
            "DELETE FROM t WHERE id = 0",
            "ALTER TABLE t ENABLE TRIGGER USER",
        ],
        ["ALTER TABLE t ALTER x TYPE float8 USING x + 1"],
        [
            "ALTER TABLE t RENAME x TO w",
            "ALTER TABLE t RENAME y TO x",
            "ALTER TABLE t RENAME w TO y",
        ],
        [
            "ALTER TABLE t RENAME id TO k",
            "INSERT INTO t VALUES (50, 5, 5)",
            "ALTER TABLE t RENAME k TO id",
        ],
        ["ALTER TABLE t ALTER id TYPE text", "INSERT INTO t VALUES ('z', 1, 1)"],
    ]:
        pg.sql("UPDATE t SET x = x + 1", *changes)
        assert agrees(pg, index), changes


def test_a_table_dropped_and_created_again(db):
    db.points(POINTS)
    index = create(db)
    rebuild(db, "SELECT id, x + 5 AS x, y FROM t")
    assert agrees(db, index)
    db.sql("DROP TABLE t")
    with pytest.raises(shoal.InputError, match="no table"):
        index.refresh()
    db.points([(7, 7)])
    assert agrees(db, index)
    db.insert("t", [(1, 8, 8)])
    assert (index.refresh(), agrees(db, index), len(triggers(db))) == ("updated", True, 3)


def test_a_table_renamed_away_loses_its_triggers(db):
    db.points(POINTS)
    index = create(db)
    db.sql("ALTER TABLE t RENAME TO backup")
    db.points([(7, 7)])
    assert (agrees(db, index), len(triggers(db))) == (True, 3)


def test_sqlite_replace_and_conflict_clauses(lite):
    lite.table(
        "t",
        "id integer PRIMARY KEY, x real, y real, mail text UNIQUE",
        [(1, 0, 0, "a"), (2, 0, 0, "b")],
    )
    index = create(lite)
    lite.sql("REPLACE INTO t VALUES (1, 5, 5, 'a')", "UPDATE OR ABORT t SET x = 6 WHERE id = 1")
    lite.sql("INSERT OR ABORT INTO t VALUES (9, 1, 1, 'c')")
    assert lite.sql("SELECT last_insert_rowid(), changes()") == [(9, 1)]
    assert (index.refresh(), agrees(lite, index)) == ("updated", True)
    lite.sql("REPLACE INTO t VALUES (3, 7, 7, 'b')")
    assert agrees(lite, index)


def test_sqlite_vacuum_renumbers_rowids_but_a_run_does_not(lite):
    lite.table("t", "x real, y real", POINTS)
    lite.sql("DELETE FROM t WHERE x < 2")
    index = create(lite)
    lite.cluster(where="x > 0")
    assert index.refresh() == "current"
    lite.sql("VACUUM")
    assert agrees(lite, index, key="rowid")


@pytest.mark.parametrize("key", ["integer", "text"])
def test_a_bad_row_never_fails_the_write_but_stops_the_index(db, key):
    db.table("t", f"id {key}, x text, y real", [(1, "1", 0)])
    index = create(db, key="id")
    for row, message in [
        ((2, "abc", 0), "'abc' at id = '?2"),
        ((1, "2", 0), "not unique"),
        ((None, "2", 0), "NULL"),
    ]:
        db.insert("t", [row])
        with pytest.raises(shoal.InputError, match=message):
            index.refresh()
        db.sql("DELETE FROM t WHERE x <> '1'")
        assert list(map(int, index.nearest([0, 0], 5).keys)) == [1]


def test_the_log_is_shared_trimmed_and_removed_with_its_last_user(db):
    db.points(POINTS)
    before = db.relations()
    first, second = create(db), create(db, name="j", kind="gridfile")
    for i in range(5):
        db.insert("t", [(10 + i, i, i)])
    first.refresh()
    assert (len(triggers(db)), log_size(db)) == (3, 5)
    assert second.refresh() == "updated"
    assert log_size(db) <= 1
    first.drop()
    assert len(triggers(db)) == 3
    second.drop()
    assert triggers(db) == []
    create(db)
    shoal.connect(db.url).uninstall()
    assert (db.relations(), triggers(db)) == (before, [])


def test_the_log_stays_bounded_when_nobody_reads_it(db, monkeypatch):
    monkeypatch.setattr(
        f"shoal.storage.{'postgres' if db.is_postgres else 'sqlite'}.change_log.MOST_KEYS", 100
    )
    db.points(POINTS)
    index = create(db)
    for i in range(300):
        db.sql(
            f"INSERT INTO t VALUES ({10 + i}, 1, 1)", f"UPDATE t SET id = -id WHERE id = {10 + i}"
        )
    assert log_size(db) <= 100
    assert (index.refresh(), agrees(db, index)) == ("rebuilt", True)


def test_a_run_does_not_wait_to_put_triggers_back(pg):
    pg.points(POINTS)
    index, busy = create(pg), Db(pg.url)
    pg.sql("ALTER TABLE t DISABLE TRIGGER USER", "ALTER TABLE t ENABLE TRIGGER USER")
    busy.sql("BEGIN", "INSERT INTO t VALUES (9, 9, 9)")
    assert pg.cluster(columns="x,y").rows == 6
    busy.sql("COMMIT")
    assert (agrees(pg, index), index.facts()["captured"], len(triggers(pg))) == (True, True, 3)


def test_a_parent_that_could_gain_a_foreign_partition_gets_no_triggers(pg):
    pg.sql("CREATE TABLE t (id int, x real, y real) PARTITION BY RANGE (id)")
    assert (create(pg, key="id").refresh(), triggers(pg)) == ("verified", [])


def test_writes_outlive_the_catalog(pg):
    pg.points(POINTS)
    create(pg)
    pg.sql(
        "ALTER SCHEMA shoal RENAME TO gone",
        "DELETE FROM t WHERE id = 0",
        "DROP SCHEMA gone CASCADE",
    )
    assert pg.sql("DELETE FROM t WHERE id = 1", "SELECT count(*) FROM t") == [(4,)]


@pytest.mark.parametrize("why", ["view", "store", "not the owner", "row security"])
def test_without_triggers_the_index_is_verified(pg, lite, server, why):
    pg.points(POINTS)
    pg.sql(
        "CREATE VIEW v AS TABLE t",
        "GRANT SELECT ON t TO guest",
        f"GRANT CREATE ON DATABASE {pg.name} TO guest",
    )
    if why == "row security":
        pg.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    url = server.url(pg.name, "guest") if why == "not the owner" else pg.url
    connection = shoal.connect(url, store=lite.url if why == "store" else None)
    index = connection.create_index("v" if why == "view" else "t", columns="x,y", key="id")
    assert (triggers(pg), index.refresh()) == ([], "verified")
    pg.sql("UPDATE t SET y = 1e-300 WHERE id = 3")
    assert (index.refresh(), agrees(pg, index)) == ("rebuilt", True)
    if why == "store":
        assert connection.cluster("t", "dbscan", columns="x,y", eps=1, write_column="c").index
        assert lite.labels("t_dbscan") == pg.labels("t", "c") == [-1] * 6


def test_a_sqlite_view_is_verified(lite):
    lite.points(POINTS)
    lite.sql("CREATE VIEW v AS SELECT 'k' || id AS id, x, y FROM t")
    index = create(lite, "v", key="id")
    assert index.refresh() == "verified"
    lite.sql("UPDATE t SET id = 77 WHERE id = 5")
    assert (index.refresh(), agrees(lite, index, "v")) == ("rebuilt", True)


def test_dump_and_restore(db, new_db, server):
    db.points(POINTS)
    create(db)
    db.insert("t", [(10, 1, 1)])
    copy = new_db("postgres" if db.is_postgres else "sqlite")
    if db.is_postgres:
        dump, psql = (shutil.which(name, path=server.programs) for name in ("pg_dump", "psql"))
        script = subprocess.check_output([dump, db.url])
        subprocess.run(
            [psql, "-qv", "ON_ERROR_STOP=1", copy.url],
            input=script,
            check=True,
            capture_output=True,
        )
    else:
        copy.connection.executescript("\n".join(db.connection.iterdump()))
    index = shoal.connect(copy.url).index("i")
    assert index.check() == []
    copy.insert("t", [(11, 2, 2)])
    assert agrees(copy, index)
    copy.insert("t", [(12, 3, 3)])
    assert (index.refresh(), agrees(copy, index)) == ("updated", True)


def test_concurrent_writers_and_readers_see_whole_transactions(db):
    """Each transaction moves one row left and another right, so the sum of x stays 0."""
    if not db.is_postgres:
        db.sql("PRAGMA journal_mode = WAL")
    db.points([(0, i) for i in range(40)])
    indexes, done = (
        [create(db, name=kind, kind=kind) for kind in ("rtree", "gridfile")],
        threading.Event(),
    )

    def write(first):
        writer, step = Db(db.url), 0
        while not done.wait(0.002):
            left, step = first + step % 19, step + 1
            moves = (f"UPDATE t SET x = x + {by} WHERE id = {left + (by > 0)}" for by in (-1, 1))
            writer.sql("BEGIN" if db.is_postgres else "BEGIN IMMEDIATE", *moves, "COMMIT")

    def read(index):
        return {sum(page.values[:, 0].sum() for page in index.pages()) for _ in range(8)}

    with ThreadPoolExecutor(6) as pool:
        writers = [pool.submit(write, first) for first in (0, 20)]
        try:
            assert list(pool.map(read, indexes * 2)) == [{0}] * 4
        finally:
            done.set()
        assert [writer.result() for writer in writers] == [None, None]
    assert [(agrees(db, index), index.check()) for index in indexes] == [(True, [])] * 2
