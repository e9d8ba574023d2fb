"""Settings and features of the databases that their manuals warn of."""

import os
import resource
import threading
import time

import pytest

import shoal
from shoal.storage.address import address_of


def test_a_publication_of_all_tables(pg, server):
    server.as_superuser("CREATE PUBLICATION everything FOR ALL TABLES", pg.name)
    pg.points([0, 1, 5, 6])
    db, result = shoal.connect(pg.url), pg.cluster().watch()
    db.create_index("t", columns="x", name="i")
    pg.sql("UPDATE t SET x = 2 WHERE id = 2")
    assert (result.refresh().mode, pg.labels()) == ("incremental", [0, 0, 0, -1])
    assert db.index("i").nearest([[2.1]], 1)[0].tolist() == [2]
    assert db.uninstall() == ["r"]


def test_a_user_is_never_the_victim_of_a_deadlock(pg):
    """The user waits for a row that Shoal has, and then Shoal comes to one of the user's."""
    pg.points([0, 1, 2])
    pg.cluster(write_column="c")
    pg.sql(
        "UPDATE t SET c = NULL",
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
        "$$BEGIN PERFORM pg_sleep(0.45); RETURN NEW; END$$",
        "CREATE TRIGGER slow BEFORE UPDATE OF c ON t FOR EACH ROW EXECUTE FUNCTION slow()",
    )
    busy = "SELECT FROM pg_stat_activity WHERE query ~ '^UPDATE.*shoal_cluster|SKIP LOCKED\\) b$'"
    with pg.connect() as user, user.transaction():
        user.execute("UPDATE t SET x = x WHERE id = 2")
        (run := threading.Thread(target=lambda: pg.cluster(write_column="c"))).start()
        while not pg.sql(busy) and run.is_alive():
            time.sleep(0.005)
        user.execute("UPDATE t SET x = x WHERE id = 0")
    run.join()
    assert pg.labels("t", "c") == [0, 0, 0]


def test_a_column_named_true(lite):
    lite.table("t", 'id integer PRIMARY KEY, x, "true"', [(i, i, i % 2) for i in range(4)])
    assert lite.cluster(keep='"true"', write_column="c").rows == 4
    assert lite.labels("t", "c") == [0] * 4


def test_an_error_in_the_middle_of_a_stream(pg):
    with address_of(pg.url).open() as database:
        batches = database.batches("SELECT generate_series(1, 100000)", 1)
        with pytest.raises(ZeroDivisionError), database.transaction(writes=False):
            next(batches)[0][0] / 0
        assert database.run("SELECT 1") == [(1,)]


def test_other_styles_of_dates(pg, server):
    for setting in ("DateStyle = 'SQL, DMY'", "IntervalStyle = 'iso_8601'"):
        server.as_superuser(f"ALTER DATABASE {pg.name} SET {setting}")
    rows = [(i, i, ("2020-01-02", "2020-02-01")[i > 1], "1 day") for i in range(5)]
    pg.table("t", "id integer PRIMARY KEY, x float8, day date, span interval", rows)
    result = shoal.connect(pg.url).cluster(
        "t", "kmeans", columns="x", n_clusters=1, group_by="day,span", name="r"
    )
    assert pg.labels("t", "shoal.predict('r', t)") == pg.labels() == [1, 1, 0, 0, 0]
    assert (len(result.history()), len(result.largest())) == (1, 2)


def test_a_new_collation_changes_a_filter(pg):
    if not pg.sql("SELECT FROM pg_collation WHERE collname = 'en-x-icu'"):
        pytest.skip("the server has no ICU")
    pg.table(
        "t", 'id integer PRIMARY KEY, x float8, s text COLLATE "C"', [(0, 0, "a"), (1, 1, "Z")]
    )
    result = pg.cluster(where="s < 'b'").watch()
    pg.sql('ALTER TABLE t ALTER s TYPE text COLLATE "en-x-icu"')
    assert (result.rows, result.refresh().rows) == (2, 1)


def test_a_trigger_that_skips_the_others(lite):
    lite.points([0, 1, 5, 6])
    result = lite.cluster().watch()
    lite.sql("CREATE TRIGGER own AFTER UPDATE ON t BEGIN SELECT RAISE(IGNORE); END")
    result.refresh()
    lite.sql("UPDATE t SET x = 9 WHERE id = 3")
    assert result.refresh().clusters == 1


def test_a_process_with_many_open_files(pg):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    pg.points([0, 1])
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        assert pg.cluster(where="pg_sleep(0.01) IS NOT NULL").rows == 2
    finally:
        list(map(os.close, files))


def test_a_virtual_column_changes_with_no_write(pg):
    if pg.connection.info.server_version < 180_000:
        pytest.skip("the server has no virtual columns")
    pg.table("t", "id int PRIMARY KEY, a float8", enumerate([0, 1, 2]))
    pg.sql("ALTER TABLE t ADD x float8 GENERATED ALWAYS AS (a) VIRTUAL")
    result = pg.cluster().watch()
    assert pg.labels() == [0, 0, 0]
    pg.sql("ALTER TABLE t ALTER x SET EXPRESSION AS (a * a)")
    result.refresh()
    assert pg.labels() == [0, 0, -1]


def test_a_role_with_a_short_lock_timeout(pg, server):
    server.as_superuser(f"ALTER DATABASE {pg.name} SET lock_timeout = 1")
    pg.points([0, 1, 5])
    pg.sql("BEGIN", "LOCK t")
    (release := threading.Timer(0.3, pg.sql, ["COMMIT"])).start()
    assert pg.cluster().noise == 1
    release.join()


def test_a_table_that_is_renamed_between_two_lookups(pg):
    pg.points([0])
    with address_of(pg.url).open() as source:
        table = source.table("t")
        pg.sql("ALTER TABLE t RENAME TO gone")
        with pytest.raises(shoal.ShoalError, match="t was dropped or renamed meanwhile"):
            source.column_mark(table, table.columns[0])
