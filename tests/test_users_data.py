"""Promises 7, 8 and 10: users' data is theirs, nothing is stale in silence, names stay names."""

import sqlite3

import pytest
import sqlalchemy as sa

import shoal
from tests.databases import Db
from tests.server import PASSWORD


def rebuild(db, select="SELECT * FROM t"):
    """What dbt does."""
    db.sql(f"CREATE TABLE t_new AS {select}", "ALTER TABLE t RENAME TO t_old")
    db.sql("ALTER TABLE t_new RENAME TO t", "DROP TABLE t_old" + " CASCADE" * db.is_postgres)


def test_a_run_leaves_the_source_alone_and_uninstall_leaves_no_trace(db):
    db.points([0, 1, 5])
    before = db.relations(), db.sql("SELECT * FROM t")
    db.cluster()
    db.cluster(name="s")
    triggers = "pg_trigger" if db.is_postgres else "sqlite_master WHERE type = 'trigger'"
    assert db.sql(f"SELECT * FROM {triggers}") == []
    assert shoal.connect(db.url).uninstall() == ["r", "s"]
    assert (db.relations(), db.sql("SELECT * FROM t")) == before
    assert shoal.connect(db.url).uninstall() == []


def test_the_source_can_be_dropped(db):
    db.points([0, 1, 5])
    result = db.cluster()
    db.sql("DROP TABLE t")
    with pytest.raises(shoal.InputError, match="no table or view"):
        result.refresh()
    assert db.labels() == [0, 0, -1]
    result.drop()
    assert not [name for name in db.relations() if "labels" in name or "clusters" in name]


@pytest.mark.parametrize("name", ["r", "r_clusters"])
@pytest.mark.parametrize("kind", ["TABLE", "VIEW"])
def test_a_relation_of_the_users_is_replaced_only_when_told(db, name, kind):
    db.points([0, 1])
    db.sql(f"CREATE {kind} {name} AS SELECT 42 AS mine")
    with pytest.raises(shoal.InputError, match="--overwrite"):
        db.cluster()
    assert db.sql(f"SELECT * FROM {name}") == [(42,)]
    result = db.cluster(overwrite=True)
    assert db.labels() == [0, 0]

    db.sql(f"DROP VIEW {name}", f"CREATE {kind} {name} AS SELECT 43 AS mine")
    with pytest.raises(shoal.InputError, match="--overwrite"):
        result.refresh()
    result.drop()
    assert db.sql(f"SELECT * FROM {name}") == [(43,)]


def test_a_result_never_replaces_its_source_or_another_result(db):
    db.points([0, 1])
    db.cluster()
    with pytest.raises(shoal.InputError, match="its own source"):
        db.cluster(name="t", overwrite=True)
    with pytest.raises(shoal.InputError, match="belongs to the clustering"):
        db.cluster(name="r_clusters", overwrite=True)


def test_a_dropped_view_comes_back(db):
    db.points([0, 1])
    result = db.cluster()
    db.sql("DROP VIEW r")
    result.refresh()
    assert db.labels() == [0, 0]


def test_writing_a_column_touches_only_rows_that_differ(db):
    db.points([0, 1, 5, None, 20])
    result = db.cluster(write_column="cluster", where="x IS NULL OR t.x < 10")
    assert (db.labels("t"), result.written) == ([0, 0, -1, None, None], 3)
    assert result.refresh().written == 0
    db.sql("UPDATE t SET x = 30 WHERE id = 0", "UPDATE t SET x = 2 WHERE id = 4")
    assert (result.refresh().written, db.labels("t")) == (2, [None, 0, -1, None, 0])


def test_writing_a_column_needs_a_key_that_is_unique_beyond_the_filter(db):
    db.table("t", "id integer, day integer, x real", [(1, 1, 0), (2, 1, 0), (1, 2, 0)])
    with pytest.raises(shoal.InputError, match=r"whole table.*id = 1"):
        db.cluster(key="id", where="day = 1", write_column="c")


def test_the_column_gets_the_results_labels_though_the_filter_is_volatile(db):
    db.points(range(200))
    db.cluster(where="random() < 0.5", write_column="c")
    written = db.sql("SELECT id, c FROM t WHERE c IS NOT NULL ORDER BY id")
    assert written == db.sql("SELECT id, cluster FROM r ORDER BY id")


@pytest.mark.parametrize("declared", ["UUID", "INTEGER", "TEXT", ""])
def test_sqlite_keys_of_mixed_types_join_by_index(lite, declared):
    lite.table("t", f"id {declared}, x", [(i, i) for i in range(60_000)])
    result = lite.cluster(key="id")
    lite.insert("t", [("a1", -1)])
    lite.cluster(key="id", write_column="c")  # a nested scan would take many minutes
    assert (result.refresh().clusters, set(lite.labels("t", "c"))) == (1, {0})
    assert "SEARCH l" in str(
        lite.sql(
            "EXPLAIN QUERY PLAN SELECT * FROM t, r WHERE t.id = r.id AND x = 1 AND t.rowid = 2"
        )
    )


def test_a_result_never_replaces_the_catalog_or_what_its_source_reads(db):
    db.points([0, 1])
    db.sql("CREATE VIEW v AS SELECT * FROM t")
    db.cluster()
    for name in ("t", "shoal.clusterings" if db.is_postgres else "shoal_clusterings"):
        with pytest.raises(shoal.InputError):
            db.cluster("v", key="id", name=name, overwrite=True)
    assert (db.labels("t", "x"), len(shoal.connect(db.url).clusterings())) == ([0, 1], 1)


def test_a_refresh_by_a_member_of_the_owners_role(pg, server):
    pg.points([0, 1])
    result = pg.cluster()
    pg.sql("ALTER VIEW r SET (security_barrier = true)", "GRANT SELECT ON t TO guest")
    server.as_superuser("CREATE ROLE etl LOGIN IN ROLE analyst")
    shoal.connect(server.url(pg.name, "etl")).clustering("r").refresh()
    assert (pg.labels(), result.refresh().rows) == ([0, 0], 2)
    assert pg.column("SELECT reloptions FROM pg_class WHERE relname = 'r'") == [
        ["security_barrier=true"]
    ]
    with pytest.raises(shoal.InputError, match="belongs to analyst"):
        Db(server.url(pg.name, "guest")).cluster(name="s")


def test_a_result_depends_on_none_of_the_sources_types(pg):
    pg.sql("CREATE SCHEMA app", "CREATE TYPE app.kind AS ENUM ('a')")
    pg.table("app.t", "id int PRIMARY KEY, x real, k app.kind, v varchar(2)", [(0, 0, "a", "b")])
    result = pg.cluster("app.t", name="public.r", group_by="k,v")
    pg.sql("CREATE VIEW mine AS TABLE r", "ALTER TABLE app.t ALTER v TYPE varchar(9)")
    result.refresh()
    pg.sql("DROP SCHEMA app CASCADE")
    assert pg.sql("SELECT k, v FROM mine") == [("a", "b")]


def test_a_column_of_the_users_is_filled_only_when_told(db):
    db.points([(0, 7), (1, 7)])
    with pytest.raises(shoal.InputError, match="--overwrite"):
        db.cluster(write_column="y")
    with pytest.raises(shoal.InputError, match="the clustering reads it"):
        db.cluster(write_column="x", overwrite=True)
    assert db.labels("t", "y") == [7, 7]
    result = db.cluster(write_column="y", overwrite=True)
    db.insert("t", [(2, 9, 7)])
    result.refresh()
    assert db.labels("t", "y") == [0, 0, -1]


def test_a_written_column_in_a_rebuilt_table(db):
    db.points([0, 1, 5])
    result = db.cluster(write_column="c")
    with pytest.raises(shoal.InputError, match="--overwrite"):
        db.cluster(name="other", write_column="c")
    for select in ("SELECT * FROM t", "SELECT id, x FROM t"):
        rebuild(db, select)
        result.refresh()
        assert db.labels("t", "c") == [0, 0, -1]
    rebuild(db, "SELECT id, x, 42 AS c FROM t")
    with pytest.raises(shoal.InputError, match="--overwrite"):
        result.refresh()
    assert db.labels("t", "c") == [42, 42, 42]


def test_a_table_that_is_rebuilt(db):
    db.points([0, 1, 50, 51, 52])
    result = db.cluster()
    db.sql("CREATE VIEW mine AS SELECT id, cluster FROM r")
    rebuild(db, "SELECT id, x + 1000 AS x FROM t WHERE id < 4")
    result.refresh()
    assert db.labels("mine") == [1, 1, 0, 0]
    db.insert("t", [(5, 1002)])
    shoal.connect(db.url).clustering("r").refresh()
    assert db.labels("mine") == [1, 1, 0, 0, 1]


def test_views_and_filters_are_read_again(db):
    db.points([0, 1, 2, 3])
    db.table("bound", "most integer", [(3,)])
    db.sql("CREATE VIEW v AS SELECT * FROM t WHERE x > 0")
    result = db.cluster("v", key="id", where="x <= (SELECT most FROM bound) -- a comment")
    db.sql("UPDATE bound SET most = 2")
    assert (result.rows, result.refresh().rows) == (3, 2)


def test_a_row_that_commits_late_is_labelled(pg):
    pg.points([0])
    result, slow = pg.cluster(), Db(pg.url)
    slow.sql("BEGIN", "INSERT INTO t VALUES (1, 1)")
    pg.insert("t", [(2, 2)])
    assert result.refresh().rows == 2
    slow.sql("COMMIT")
    assert (result.refresh().rows, pg.labels()) == (3, [0, 0, 0])


@pytest.mark.parametrize(
    "odd", ['a"b', "x; DROP TABLE t --", "%s %(a)s :b ? $1", "a.b, c'\\", "Ünï 名"]
)
def test_any_name_is_only_a_name(db, odd):
    def quoted(suffix):
        return '"' + (odd + suffix).replace('"', '""') + '"'

    table, key, x, group, result, label = map(quoted, "tkxgrc")
    db.table(
        table, f"{key} text PRIMARY KEY, {x} real, {group} text", [(odd, 0, odd), ("b", 1, odd)]
    )
    options = {"columns": x, "group_by": [odd + "g"], "where": f"{group} <> '%:a?'"}
    made = db.cluster(table, name=result, write_column=label, **options)
    made.refresh()
    assert db.sql(f"SELECT {group}, cluster FROM {made.sql[0]} WHERE {key} <> 'b'") == [(odd, 0)]
    assert (made.largest()[0][odd + "x_centre"], db.labels(table, label, key)) == (0.5, [0, 0])
    shoal.connect(db.url).clustering(result).drop()


@pytest.mark.parametrize(
    "where",
    [
        "true; DROP TABLE t",
        "\"typo\" <> 'a'",
        "x = 0) OR (x = 1",
        "true) TO STDOUT; DROP TABLE t; --",
    ],
)
def test_a_filter_is_one_condition(db, where):
    db.points([0, 1])
    with pytest.raises(shoal.InputError, match="the filter is wrong"):
        db.cluster(where=where)
    assert db.labels("t", "x") == [0, 1]


def test_letter_case_is_matched_as_the_database_does(db):
    db.table('"Mixed"', 'id integer PRIMARY KEY, "Lon" real, lat real', [(1, 0, 0), (2, 0, 0)])
    db.sql('CREATE TABLE plain AS SELECT * FROM "Mixed"')
    assert db.cluster("Mixed", columns="Lon,LAT", name="Spots").clusters == 1
    assert db.cluster("PLAIN", columns='"Lon"', key="ID", name="SPOTS").clusters == 1
    assert db.labels("spots") == [0, 0]
    assert [each.name.lower() for each in shoal.connect(db.url).clusterings()] == ["spots"]
    if db.is_postgres:
        with pytest.raises(shoal.InputError, match="did you mean 'Lon'"):
            db.cluster("plain", columns="lon")


def test_schemas(pg):
    pg.sql("CREATE SCHEMA a", "CREATE SCHEMA b")
    pg.points([0, 1], "a.t")
    pg.cluster("a.t")
    pg.cluster("a.t", name="b.r", eps=0.5)
    pg.cluster("a.t", name="s", catalog_schema="b")
    assert (pg.labels("a.r"), pg.labels("b.r"), pg.labels("a.s")) == ([0, 0], [-1, -1], [0, 0])
    with pytest.raises(shoal.InputError, match=r"say a\.r or b\.r"):
        shoal.connect(pg.url).clustering("r")
    assert shoal.connect(pg.url, catalog_schema="b").uninstall() == ["s"]
    assert shoal.connect(pg.url).clustering("b.r").noise == 2


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_a_store_in_another_database(db, new_db, store_kind):
    store = new_db(store_kind)
    rows = [
        ("a", 1, 0, 0.5, "p"),
        ("b", 1, 1, None, "p"),
        ("c", 2, 1, 1.5, None),
        ("d", 2, None, 1, ""),
    ]
    db.table("t", "id text PRIMARY KEY, g integer, x real, y real, note text", rows)
    before = db.relations()
    result = db.cluster(store=store.url, group_by="g", keep="y,note", write_column="c")
    result.refresh()
    assert store.sql("SELECT * FROM r ORDER BY id") == [
        ("a", 1, 0, True, 0.5, "p"), ("b", 1, 0, True, None, "p"), ("c", 2, -1, False, 1.5, None),
        ("d", 2, None, None, 1, ""),
    ]  # fmt: skip
    assert store.sql("SELECT g, size FROM r_clusters") == [(1, 2)]
    assert (db.relations(), db.labels("t", "c")) == (before, [0, 0, -1, None])
    catalog = "shoal.clusterings" if store.is_postgres else "shoal_clusterings"
    assert PASSWORD not in str(store.sql(f"SELECT * FROM {catalog}"))
    with pytest.raises(shoal.InputError, match="--store"):
        shoal.connect(store.url).clustering("r").refresh()
    with pytest.raises(shoal.InputError, match="is on a table in"):
        shoal.connect(new_db("sqlite").url, store=store.url).clustering("r").refresh()


def test_a_read_only_role_with_a_store(pg, lite, server):
    pg.sql("CREATE TYPE mood AS ENUM ('up', 'down')")
    pg.table("t", "id uuid PRIMARY KEY, g mood, x real", [(f"{i:032}", "up", i) for i in (1, 2)])
    pg.sql("GRANT SELECT ON t TO guest")
    guest = Db(server.url(pg.name, "guest"))
    with pytest.raises(shoal.InputError, match=r"permission denied.*--store"):
        guest.cluster()
    guest.cluster(store=lite.url, group_by="g")
    assert lite.sql("SELECT * FROM r ORDER BY id")[0] == (
        f"00000000-0000-0000-0000-{1:012}",
        "up",
        0,
        1,
    )


@pytest.mark.parametrize(
    "line",
    [
        "list postgresql://analyst:{pw}@127.0.0.1:{port}/absent",
        "list postgresql+psycopg2://nobody:{pw}@127.0.0.1:{port}/postgres",
        "list postgresql://analyst:a@{pw}@127.0.0.1:{port}/postgres",
        "list postgresql://analyst:{pw}/a@127.0.0.1:{port}/postgres",
        "list postgresql://analyst:{pw}%zz@127.0.0.1:{port}/postgres",
        "list postgresql://127.0.0.1:{port}/postgres?password={pw}&nonsense=1",
        "list mysql://analyst:{pw}@127.0.0.1:{port}/x",
        "list 'host=127.0.0.1 password={pw}'",
        "run postgresql://analyst:{pw}@127.0.0.1:{port}/postgres dbscan",
    ],
)
def test_passwords_are_never_printed(command, server, line):
    outcome = command(line.format(pw=PASSWORD, port=server.port))
    assert outcome.status == 2
    assert PASSWORD not in outcome.out + outcome.err


def test_other_ways_to_name_a_database(db, monkeypatch):
    db.points([0, 1])
    url = db.url.replace(":", "+psycopg:", 1) if db.is_postgres else f"sqlite:///{db.url}"
    engine = sa.create_engine(url)
    targets = [url, engine, url + "?application_name=me@work" * db.is_postgres]
    if db.is_postgres:
        for name in ("host", "port", "user", "password"):
            monkeypatch.setenv(f"PG{name.upper()}", str(getattr(db.connection.info, name)))
        targets.append(f"postgres:///{db.name}")
    for target in targets:
        assert shoal.connect(target).cluster("t", "dbscan", columns="x", eps=1).rows == 2
        assert PASSWORD not in repr(shoal.connect(target))
    with engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM t_dbscan")) == 2


def test_an_in_memory_engine():
    raw = sqlite3.connect(":memory:")
    raw.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (0), (1), (9)")
    engine = sa.create_engine("sqlite://", creator=lambda: raw)
    shoal.connect(engine).cluster("t", shoal.DBSCAN(eps=1, min_samples=2), columns=["x"])
    assert raw.execute("SELECT rowid, cluster FROM t_dbscan").fetchall() == [
        (1, 0),
        (2, 0),
        (3, -1),
    ]
