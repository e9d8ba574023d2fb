"""Watches: what each kind of method and source does on a refresh."""

import numpy as np
import psycopg
import pytest

import shoal
from shoal.storage.filters import is_steady
from shoal.storage.names import Name
from shoal.storage.tables import Column, Selection, Sort, Table
from tests.test_worker import jobs, own

MODELS = {
    "kmeans": {"k": 3, "group_by": "g", "weight": "w", "scale": "standard"},
    "em": {"k": "2..4", "probabilities": True},
    "pam": {"k": 3},
    "kmodes": {"k": 3, "columns": "g,x"},
    "birch": {"k": 3},
}


def blobs(db, rows=600):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((rows, 2)) + 8 * rng.integers(3, size=(rows, 1))
    listed = [(i, x, y, "ab"[i % 2], 1 + i % 3) for i, (x, y) in enumerate(points.tolist())]
    db.table("t", "id integer PRIMARY KEY, x float8, y float8, g text, w integer", listed)
    return shoal.connect(db.url)


@pytest.mark.parametrize("algorithm", MODELS)
@pytest.mark.thinned
def test_a_model_labels_changed_rows_until_it_drifts(db, algorithm):
    options = {"name": "r", "columns": "x,y"} | MODELS[algorithm]
    result = blobs(db).cluster("t", algorithm, **options).watch()
    before = db.sql("SELECT * FROM r WHERE id BETWEEN 10 AND 500 ORDER BY id")
    db.sql(
        "INSERT INTO t VALUES (600, 16.5, 15, 'a', 2), (601, NULL, 0, 'b', 1)",
        "UPDATE t SET x = 8, y = 8.5 WHERE id = 3",
        "DELETE FROM t WHERE id IN (501, 550, 599)",
    )
    result.refresh()
    assert (result.mode, result.changes, result.rows, result.skipped) == ("incremental", 6, 599, 1)
    assert (result.exact, 0 < result.drift < 0.1) == (False, True)
    assert db.sql("SELECT * FROM r WHERE id BETWEEN 10 AND 500 ORDER BY id") == before
    result.predict("t", into="p")
    assert db.labels() == db.labels("p")
    weight = "w" if "weight" in options else "1"
    expected = db.sql(
        f"SELECT count(*), sum({weight} * x) / sum({weight}), min(x), max(x) "
        "FROM t JOIN r USING (id) WHERE cluster >= 0 GROUP BY cluster ORDER BY cluster"
    )
    found = db.sql("SELECT size, x_centre, x_min, x_max FROM r_clusters ORDER BY cluster")
    assert np.allclose(found, expected)
    assert db.column("SELECT sum(cost) FROM r_clusters") == pytest.approx([result.cost])
    if algorithm == "kmeans":
        costs = "SELECT sum(w * distance * distance) FROM t JOIN r USING (id)"
        assert db.column(costs) == pytest.approx([result.cost])

    db.sql("INSERT INTO t SELECT id + 1000, x + 1, y, g, w FROM t WHERE id < 100")
    assert (result.refresh().mode, result.drift, result.refresh().mode) == (
        "full",
        None,
        "unchanged",
    )


def test_a_model_is_fitted_again_for_a_new_group_or_a_lost_medoid(db):
    result = blobs(db).cluster("t", "pam", name="r", columns="x,y", k=3, group_by="g").watch()
    db.sql("DELETE FROM t WHERE id = (SELECT min(medoid_id) FROM r_clusters)")
    assert result.refresh().mode == "full"
    db.sql("INSERT INTO t VALUES (600, 0, 0, 'c', 1)")
    assert (result.refresh().mode, result.clusters) == ("full", 7)


def test_birch_absorbs_new_rows_into_its_stored_tree(db):
    result = blobs(db).cluster("t", "birch", name="r", columns="x,y", k=3).watch()
    for step, mode in ((1, "incremental"), (2, "full")):
        db.sql(f"INSERT INTO t SELECT id + {step}000, x, y + 0.1, g, w FROM t WHERE id < 40")
        assert result.refresh().mode == mode
    assert (result.tree["rows_kept"], result.rows) == (600, 680)


def test_other_methods_run_again_but_not_for_nothing(db, command):
    blobs(db).cluster("t", "linkage", name="r", columns="x,y", k=3)
    assert command("watch DB r --debounce 0 --json", db).json["watch"]["how"] == "reruns"
    assert command("cut DB r -k 2 --json", db).json["mode"] == "cut"
    assert "Unchanged" in command("refresh DB r", db).out
    db.sql("DELETE FROM t WHERE id = 0")
    assert command("worker DB --once --json", db).json["done"] == 1
    assert db.sql("SELECT count(*), count(DISTINCT cluster) FROM r") == [(599, 2)]
    assert command("worker DB --once --json", db).json["done"] == 0
    assert command("refresh DB r --full --json", db).json["mode"] == "full"


def test_rows_age_out(db):
    now = (
        "extract(epoch FROM clock_timestamp())"
        if db.is_postgres
        else "(julianday('now') - 2440587.5) * 86400"
    )
    db.table("t", "id integer PRIMARY KEY, x float8, until float8")
    db.sql(f"INSERT INTO t VALUES (0, 0, 9e9), (1, 1, 9e9), (2, 2, 9e9), (3, 3, {now} + 9e9)")
    result = db.cluster(where=f"until > {now}").watch()
    assert (result.watching()["how"], result.refresh().mode) == ("polling", "unchanged")
    db.sql(f"UPDATE t SET until = {now} + 1.5 WHERE id = 3")
    result.refresh()
    while db.column(f"SELECT until > {now} FROM t WHERE id = 3")[0]:
        pass
    assert (result.refresh().mode, db.labels()) == ("full", [0, 0, 0])


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("x > 1e3 AND t.kind IN ('a', 'it''s (so)') AND NOT \"X\" IS NULL", True),
        ("abs(x) BETWEEN 1 AND 2.5 OR lower(kind) LIKE 'now_%'", True),
        ("x > now()", False),
        ("x > 'NOW'", False),
        ("x > current_date", False),
        ("kind = user", False),
        ("x IN (SELECT x FROM t)", False),
        ("x IN kind", False),
        ("x < random ()", False),
        ("t.mine", False),
        ('"mine"(x)', False),
        ("x > 1 /* ' */ AND mine(x) /* ' */", False),
    ],
)
def test_which_filters_are_steady(where, expected):
    columns = tuple(Column(name, Sort.ANY) for name in ("x", "kind", "user"))
    table = Table(Name(None, "t"), "table", columns, ())
    assert is_steady(Selection(table, (), (), (), 0, (), None, where)) is expected


def test_a_view_and_a_store_are_read_again(db, new_db):
    db.points([0, 1, 5])
    db.sql("CREATE VIEW v AS SELECT * FROM t")
    on_view = db.cluster("v", key="id").watch()
    in_store = db.cluster(store=(store := new_db("sqlite")).url).watch()
    assert (on_view.refresh().mode, in_store.refresh().mode) == ("unchanged", "unchanged")
    db.sql("UPDATE t SET x = 2 WHERE id = 2")
    assert shoal.connect(db.url).work(once=True)["done"] == 1
    assert (db.labels(), in_store.refresh().mode, store.labels()) == ([0] * 3, "full", [0] * 3)


def test_the_table_is_rebuilt(db):
    db.points([0, 1, 10, 11, 12])
    result = db.cluster().watch()
    db.sql("CREATE VIEW mine AS SELECT * FROM r")
    db.points([0, 1, 10, 11, 12, 2], "t_new")
    db.sql("ALTER TABLE t RENAME TO t_old", "ALTER TABLE t_new RENAME TO t")
    db.sql("DROP TABLE t_old" + " CASCADE" * db.is_postgres)
    assert (result.refresh().mode, db.labels("mine")) == ("full", [1, 1, 0, 0, 0, 1])
    db.sql("INSERT INTO t VALUES (6, 13)")
    assert (result.refresh().mode, db.labels("mine")) == ("incremental", [1, 1, 0, 0, 0, 1, 0])


def test_an_emptied_table_retires_nothing(db):
    db.points([0, 1, 10, 11, 12])
    result = db.cluster().watch()
    db.sql("DELETE FROM t WHERE id = 4")
    result.refresh()
    db.sql("DELETE FROM t")
    assert (result.refresh().rows, result.history()[-1]["events"]) == (0, [])
    db.insert("t", enumerate([0, 1, 10, 11]))
    assert (result.refresh().mode, db.labels()) == ("full", [1, 1, 0, 0])


def test_commit_order(pg):
    pg.points([0])
    result, slow = pg.cluster().watch(), pg.connect()
    with slow, slow.transaction():
        slow.execute("INSERT INTO t VALUES (1, 1)")
        pg.sql("INSERT INTO t VALUES (2, 2)")
        assert (result.refresh().mode, pg.labels()) == ("incremental", [-1, -1])
    assert (result.refresh().mode, pg.labels()) == ("incremental", [0, 0, 0])


def test_a_bad_row_is_named_and_loses_nothing(lite):
    lite.points([0, 1, 5])
    result = lite.cluster().watch()
    lite.sql("INSERT INTO t VALUES (3, 'six'), (4, 4)")
    with pytest.raises(shoal.InputError, match="'six' at id = 3"):
        result.refresh()
    lite.sql("UPDATE t SET x = '6' WHERE id = 3")
    assert (result.refresh().mode, lite.labels()) == ("incremental", [0, 0, 1, 1, 1])


def test_dates_and_numbers_do_not_mix_over_refreshes(db):
    db.table("t", "id integer PRIMARY KEY, x text", [(0, "2024-01-01"), (1, "2024-01-01")])
    result, index = db.cluster().watch(), shoal.connect(db.url).create_index("t", columns="x")
    db.sql("INSERT INTO t VALUES (2, '20240101')")
    for use in (result.refresh, lambda: index.nearest([[0]], 1)):
        with pytest.raises(shoal.InputError, match="mixes dates and numbers"):
            use()


def test_a_renamed_enum_value(pg):
    pg.sql("CREATE TYPE e AS ENUM ('a', 'b')")
    pg.table("t", "id integer PRIMARY KEY, x float8, g e", [(0, 0, "a"), (1, 0, "a")])
    result = pg.cluster(group_by="g").watch()
    pg.sql("ALTER TYPE e RENAME VALUE 'a' TO 'z'", "INSERT INTO t VALUES (2, 0, 'z')")
    result.refresh()
    assert pg.sql("SELECT DISTINCT g::text, cluster FROM r") == [("z", 0)]


def test_many_writes_to_one_row_are_one_change(lite):
    lite.points([0, 1, 5])
    result = lite.cluster().watch()
    lite.sql("BEGIN", *["UPDATE t SET x = 2 WHERE id = 2"] * 2500, "COMMIT")
    assert (result.refresh().mode, lite.labels()) == ("incremental", [0, 0, 0])


def test_a_filter_on_the_written_column_is_polled(db):
    db.table("t", "id integer PRIMARY KEY, x float8, c integer", [(0, 0, None), (1, 0, None)])
    result = db.cluster(where="c IS NULL", write_column="c", overwrite=True).watch()
    assert (result.watching()["how"], result.rows, result.refresh().rows) == ("polling", 0, 2)


def test_a_row_that_replace_deletes_in_silence(lite):
    lite.table("t", "id integer PRIMARY KEY, x real, tag UNIQUE", [(0, 0, "a"), (1, 1, "b")])
    result = lite.cluster().watch()
    lite.sql("REPLACE INTO t VALUES (2, 9, 'a')")
    result.refresh()
    assert lite.sql("SELECT id, cluster FROM r") == [(1, -1), (2, -1)]


def test_damage_is_mended(db):
    db.points([0, 1, 5])
    result = db.cluster().watch()
    (pages,) = (name for name in db.relations() if "pages_" in name and "idx" not in name)
    db.sql(f"DELETE FROM {pages} WHERE id = 4", "INSERT INTO t VALUES (3, 6)")
    assert (result.refresh().mode, db.labels()) == ("full", [0, 0, 1, 1])
    db.sql("DROP VIEW r_clusters")
    assert (result.refresh().mode, db.column("SELECT size FROM r_clusters")) == ("full", [2, 2])


@pytest.mark.parametrize("has_trigger", [False, True])
@pytest.mark.thinned
def test_the_column_follows_and_sets_off_nothing(db, has_trigger):
    db.points([*range(15_000), *range(15_001, 25_000), -9])
    if has_trigger and db.is_postgres:
        db.sql(
            "CREATE TRIGGER mine BEFORE UPDATE ON t FOR EACH ROW "
            "EXECUTE FUNCTION suppress_redundant_updates_trigger()"
        )
    elif has_trigger:
        db.sql("CREATE TRIGGER mine AFTER UPDATE ON t BEGIN SELECT 1; END")
    result, work = db.cluster(write_column="c", where="x > -20").watch(), shoal.connect(db.url).work
    for change, written in (
        ("INSERT INTO t (id, x) VALUES (-1, 15000)", 10_000),
        ("UPDATE t SET x = -30 WHERE x = -9", 1),
        ("UPDATE t SET c = 77 WHERE id = 5", 1),
        ("DELETE FROM t WHERE id = 1", 1),
    ):
        db.sql(change)
        assert result.refresh().written == written
        assert db.labels("t", "c") == db.labels("t LEFT JOIN r USING (id)")
        assert work(once=True)["done"] == 0
    assert has_trigger or {run["mode"] for run in result.history()[2:]} == {"incremental"}


def test_a_column_that_was_not_written_is_written_later(db, monkeypatch):
    db.points([0, 1, 5])
    result = db.cluster(write_column="c").watch()
    db.sql("UPDATE t SET x = 2 WHERE id = 2")
    with monkeypatch.context() as patch:
        patch.setattr("shoal.jobs.refresh.write_column", lambda *_: 1 / 0)
        assert shoal.connect(db.url).work(once=True)["retrying"] == 1
    assert (db.labels(), db.labels("t", "c")) == ([0, 0, 0], [0, 0, -1])
    db.sql(f"UPDATE {own(db, 'requests')} SET due = 0")
    shoal.connect(db.url).work(once=True)
    assert (jobs(db), db.labels("t", "c"), len(result.history())) == ([("done",)], [0] * 3, 3)


def test_unwatch_and_drop_leave_nothing_behind(db, command):
    db.points([0, 1, 5])
    shoal.connect(db.url).install()
    installed = db.relations()
    result = db.cluster().watch(history=3)
    shoal.connect(db.url).create_index("t", columns="x")
    for row in range(3, 8):
        db.sql(f"INSERT INTO t VALUES ({row}, {row + 3})")
        result.refresh()
    assert [run["rows"] for run in result.history()] == [6, 7, 8]
    assert len(shoal.connect(db.url).index("t_rtree").nearest([[0]], 99)[0].ravel()) == 8
    assert db.cluster(eps=4).watching()["history"] == 3
    assert command("unwatch DB r", db).out == "r is no longer watched.\n"
    assert (result.predict([[3]]).tolist(), result.refresh().mode) == ([1], "full")
    result.watch().drop()
    shoal.connect(db.url).index("t_rtree").drop()
    assert db.relations() == installed
    assert db.sql(f"SELECT count(*) FROM {own(db, 'runs')}") == [(0,)]


def test_a_watch_that_fails_is_not_kept(db):
    db.points([0, 1, 5])
    result = db.cluster()
    db.sql("ALTER TABLE t RENAME x TO y")
    with pytest.raises(shoal.InputError, match="no column 'x'"):
        result.watch()
    assert result.watching() is None


def test_predict_in_sql(pg):
    db = blobs(pg)
    db.cluster("t", "kmeans", name="r", columns="x,y", k=3, group_by="g", scale="standard")
    db.cluster("t", "em", name='"My r"', columns="x,y", k=3)
    db.cluster("t", "dbscan", name="d", columns="x,y", eps=1)
    assert pg.column("SELECT shoal.predict('r', t) FROM t ORDER BY id") == pg.labels()
    arrays = """SELECT shoal.predict('public."My r"', ARRAY[x, y]) FROM t ORDER BY id"""
    assert pg.column(arrays) == pg.labels('"My r"')
    found = pg.column("""SELECT shoal.predict('My r', '{"x": 0, "y": 0}')""")
    assert found == db.clustering('"My r"').predict([[0, 0]]).tolist()
    assert pg.column("""SELECT shoal.predict('r', '{"x": 0, "y": null, "g": "a"}')""") == [None]
    for arguments, cause in (
        ("""'r', '{"x": 0, "y": 0}'""", "these columns: x, y, g"),
        ("'r', ARRAY[1]", "these features"),
        ("'d', ARRAY[1, 2]", "no centres"),
        ("'nothing', ARRAY[1, 2]", "no clustering"),
    ):
        with pytest.raises(psycopg.Error, match=cause):
            pg.sql(f"SELECT shoal.predict({arguments})")
    db.uninstall()
    assert pg.sql("SELECT FROM pg_namespace WHERE nspname = 'shoal'") == []
