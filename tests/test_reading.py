"""Promise 9 and the kinds of source: every value is read as what it is, or stops the run."""

import json
import re
from datetime import UTC, datetime

import numpy as np
import pytest
from sklearn import preprocessing
from sklearn.impute import SimpleImputer

import shoal
from tests import oracle
from tests.databases import Db
from tests.test_budget import fill

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC).timestamp()


def as_read(db, sql_type, values):
    """What Shoal makes of each value: every row is a group, and so a cluster, of its own."""
    db.table("t", f"id integer PRIMARY KEY, x {sql_type}", enumerate(values))
    db.cluster(group_by="id", min_samples=1)
    found = dict(db.sql("SELECT id, x_min FROM r_clusters"))
    return [found.get(row) for row in range(len(values))]


@pytest.mark.parametrize(
    "cases",
    [
        {"1": 1, "-2.5": -2.5, "1e3": 1000, "+.5": 0.5, "007": 7},
        {" 1\t": 1, "\xa02": 2, "": None, " ": None, None: None, "NaN": None, "-Infinity": None},
        {"true": 1, "FALSE": 0, "t": 1, "f": 0, "1": 1},
        {"2024-03-01": NOON - 43200, "2024-03-01 12:00:00": NOON, "2024-03-01T13:00+01:00": NOON},
        {"2024-03-01T12:00:00.5Z": NOON + 0.5, "2024-03-01 12:00:00 UTC": NOON, "": None},
        {"01:30": 5400, "00:00:02.5": 2.5},
    ],
)
def test_numbers_stored_as_text(db, cases):
    assert as_read(db, "text", list(cases)) == list(cases.values())


@pytest.mark.parametrize(
    ("sql_type", "cases"),
    [
        ("numeric", {"1.25": 1.25, "NaN": None, "Infinity": None, None: None}),
        ("smallint", {"-3": -3, None: None}),
        ("real", {"0.5": 0.5, "-inf": None}),
        ("boolean", {"t": 1, "f": 0, None: None}),
        ("money", {"12.50": 12.5}),
        ("date", {"2024-03-01": NOON - 43200, "infinity": None}),
        ("timestamp", {"2024-03-01 12:00": NOON}),
        ("timestamptz", {"2024-03-01 13:00+01": NOON}),
        ("interval", {"1 day 2 s": 86402}),
        ("time", {"01:30": 5400}),
        ("char(6)", {"1.5": 1.5}),
        ("positive", {"4": 4}),
    ],
)
def test_postgresql_types(pg, sql_type, cases):
    pg.sql("CREATE DOMAIN positive AS integer CHECK (VALUE > 0)")
    pg.sql(f"ALTER DATABASE {pg.name} SET timezone = 'Asia/Tokyo'")
    assert as_read(pg, sql_type, list(cases)) == list(cases.values())


def test_a_sqlite_column_of_several_types(lite):
    assert as_read(lite, "", [1, 2.5, "3", None, "", 9e999]) == [1, 2.5, 3, None, None, None]


@pytest.mark.parametrize(
    "value",
    [
        "abc",
        "1_0",
        "1,5",
        "12 kg",
        "0x10",
        "N/A",
        "١٢",
        "1e999",
        "01/02/2024",
        "2024-03-01",
        "[1,2]",
    ],
)
def test_any_other_value_stops_the_run(db, value):
    db.table("t", "id text PRIMARY KEY, x text", [("a", "1"), ("b", value)])
    with pytest.raises(shoal.InputError, match=f"'x' holds {re.escape(repr(value))} at id = 'b'"):
        db.cluster()


def test_a_blob_stops_the_run(lite):
    lite.table("t", "x", [(1,), (b"12",)])
    with pytest.raises(shoal.InputError, match="holds b'12' at rowid = 2"):
        lite.cluster()


@pytest.mark.parametrize("sql_type", ["text", "real[]", "numeric[]"])
def test_arrays(db, sql_type):
    if sql_type != "text" and not db.is_postgres:
        sql_type = "json"
    brackets = "{}" if sql_type.endswith("[]") else "[]"
    texts = [None, "", "0,0,1", "0,0.5,1", "0,null,1", "9,9,9"]
    rows = [(i, t if t is None else t.join(brackets), 2) for i, t in enumerate(texts)]
    db.table("t", f"id integer PRIMARY KEY, v {sql_type}, y real", rows)
    result = db.cluster(columns="v,y")
    assert db.labels() == [None, None, 0, 0, None, -1]
    ((centre, y),) = db.sql("SELECT v_centre, y_centre FROM r_clusters")
    assert (centre if db.is_postgres else json.loads(centre), y) == ([0, 0.25, 1], 2)
    db.insert("t", [(6, "1,2".join(brackets), 2)])
    with pytest.raises(shoal.InputError, match="at id = 6: its length is 2"):
        result.refresh()


def test_an_array_whose_first_blocks_are_all_missing(db):
    fill(db, 60_000, "i AS x, CASE WHEN i >= 59998 THEN '[1,2]' END AS v, 5 AS y")
    result = db.cluster(columns="x,v,y", key="id", memory="16MB")
    assert (result.skipped, db.sql("SELECT x_min, y_max FROM r_clusters")) == (
        59_998,
        [(59_998, 5)],
    )


def test_a_longitude_cannot_be_an_array(db):
    db.table("t", "id integer PRIMARY KEY, x text, y real", [(0, "[1,2]", 3)])
    with pytest.raises(shoal.InputError, match="one number, not an array"):
        db.cluster(lon="x", lat="y", eps="1m")
    with pytest.raises(shoal.InputError, match="one number, not an array"):
        shoal.connect(db.url).create_index("t", lon="x", lat="y")


def test_hundreds_of_columns(db):
    X = oracle.clumps(np.random.default_rng(0), 120, 400)
    db.cluster(columns=db.points(X), eps=9, min_samples=3)
    assert db.labels() == oracle.dbscan(X, 9, 3)[0].tolist()
    assert db.columns("r_clusters")[-3:] == ["features_centre", "features_min", "features_max"]


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ("a bigint", [(-(2**63),), (2**63 - 1,), (5,)]),
        ("a text", [("",), ("007",), ("é\n\t\\",)]),
        ("a uuid", [(f"{i}bcdef00-0000-0000-0000-000000000000",) for i in "abc"]),
        ("a text, b integer", [("k", 2), ("k", 1), ("", 1)]),
        ("a date, b numeric", [("2024-01-01", 1.5), ("2024-01-01", 2), ("2023-01-01", 2)]),
    ],
)
def test_keys_come_back_as_they_were(db, columns, keys):
    names = ", ".join(column.split()[0] for column in columns.split(","))
    rows = [(*key, x) for key, x in zip(keys, [0, 1, 5], strict=True)]
    db.table("t", f"{columns}, x real, PRIMARY KEY ({names})", rows)
    db.cluster(write_column="c").refresh()
    assert db.column(f"SELECT cluster FROM t JOIN r USING ({names}) ORDER BY x") == [0, 0, -1]
    assert db.labels("t", "c", "x") == [0, 0, -1]
    assert set(db.sql(f"SELECT {names} FROM r")) == set(db.sql(f"SELECT {names} FROM t"))


def test_the_result_is_indexed_by_key(db):
    fill(db, 20_000, "i AS x, 'k' || i AS k")
    db.cluster(key="k")
    explain = "EXPLAIN" if db.is_postgres else "EXPLAIN QUERY PLAN"
    assert re.search("index", str(db.sql(f"{explain} SELECT * FROM r WHERE k = 'k7'")), re.I)


def test_kept_columns_of_any_postgresql_type(pg):
    pg.sql("CREATE TYPE mood AS ENUM ('up')", "CREATE TABLE pair (a int, b text)")
    columns = (
        'a int[], b jsonb, c mood, d point, e bytea, f numeric(5,2), g text COLLATE "C", h pair'
    )
    row = ("{{1},{2}}", '{"k": 1}', "up", "(1,2)", b"\0\xff", 1.5, "g", "(1,x)")
    pg.table("t", f"id int PRIMARY KEY, x real, {columns}", [(0, 0, *row), (1, 1, *[None] * 8)])
    pg.cluster(keep="a,b,c,d,e,f,g,h").refresh()
    kept = "SELECT a, b, c::text, d, e, f, g, h FROM {} ORDER BY id"
    assert pg.sql(kept.format("r")) == pg.sql(kept.format("t"))
    pg.sql("DROP TABLE t, pair")


def test_groups_are_those_of_group_by(db):
    kinds = {"numeric": ["1.0", "1.00", "2"], "real": [0.0, -0.0, 1.5]}
    if db.is_postgres:
        db.sql("CREATE EXTENSION citext")
        kinds |= {"citext": ["a", "A", "b"], "interval": ["1 day", "24 h", "1 h"]}
        kinds |= {"jsonb": ["[1]", "[1.0]", "[2]"], "boolean": ["t", "t", "f"]}
    else:
        kinds |= {"text COLLATE NOCASE": ["a", "A", "b"], "text COLLATE RTRIM": ["a", "a ", "A"]}
        kinds |= {"": [1, 1.0, "1"]}
    for number, (sql_type, values) in enumerate(kinds.items()):
        columns = f"id integer PRIMARY KEY, g {sql_type}, x real"
        db.table(f"t{number}", columns, [(i, value, 0) for i, value in enumerate(values)])
        db.cluster(f"t{number}", name=f"r{number}", group_by="g")
        assert db.labels(f"r{number}") == [0, 0, -1], sql_type


def test_group_columns_do_not_run_together(db):
    rows = [(0, "a','b", "c", 0), (1, "a", "b','c", 0), (2, "a", "b','c", 0)]
    db.table("t", "id integer PRIMARY KEY, g text, h text, x real", rows)
    db.cluster(group_by="g,h")
    assert db.labels() == [-1, 0, 0]


def test_partitions_inheritance_and_materialized_views(pg):
    pg.sql("CREATE TABLE t (id int PRIMARY KEY, x real) PARTITION BY HASH (id)")
    for part in range(3):
        pg.sql(f"CREATE TABLE t{part} PARTITION OF t FOR VALUES WITH (MODULUS 3, REMAINDER {part})")
    pg.insert("t", [(i, i) for i in range(5000)])
    pg.sql("CREATE MATERIALIZED VIEW m AS TABLE t", "CREATE TABLE parent (id int, x real)")
    pg.sql("CREATE TABLE child () INHERITS (parent)", "INSERT INTO child TABLE t")
    for source in ("t", "m", "parent"):
        pg.cluster(source, key="id")
        assert pg.labels() == [0] * 5000


def test_column_grants_and_row_security(pg, lite, server):
    pg.points([(0, 1), (1, 1), (2, 0)])
    pg.sql("GRANT SELECT (id, x) ON t TO guest", "ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    pg.sql("CREATE POLICY seen ON t USING (y = 1)")
    guest = Db(server.url(pg.name, "guest"))
    assert guest.cluster(store=lite.url).rows == 2
    with pytest.raises(shoal.InputError, match="permission denied"):
        guest.cluster(store=lite.url, columns="x,y")


def test_a_large_table_with_holes_and_one_connection_to_spare(pg, server):
    fill(pg, 400_000, "i AS x, 'key ' || i AS k, CASE WHEN i % 2 = 0 THEN i END AS n")
    pg.sql("DELETE FROM t WHERE id BETWEEN 50000 AND 199999")
    for limit in (-1, 2):
        server.as_superuser(f"ALTER DATABASE {pg.name} CONNECTION LIMIT {limit}")
        pg.cluster(key="k", keep="n", memory="16MB", threads=2)
        same = "t.n IS NOT DISTINCT FROM r.n AND (id < 50000) = (cluster = 1)"
        assert pg.sql(f"SELECT count(*) FROM t JOIN r USING (k) WHERE {same}") == [(250_000,)]


def test_sqlite_tables_without_rowid_and_generated_columns(lite):
    lite.sql("CREATE TABLE t (id TEXT PRIMARY KEY, a REAL, x REAL AS (a / 10)) WITHOUT ROWID")
    lite.sql("INSERT INTO t VALUES ('p', 0), ('q', 10), ('r', 90)")
    lite.cluster()
    assert lite.labels() == [0, 0, -1]


SCALERS = {
    "standard": preprocessing.StandardScaler,
    "minmax": preprocessing.MinMaxScaler,
    "robust": preprocessing.RobustScaler,
}


@pytest.mark.parametrize("scale", SCALERS)
def test_means_logarithms_and_scales_agree_with_scikit_learn(db, scale):
    rng = np.random.default_rng(1)
    X = oracle.clumps(rng, 401, 3) * [1, 1000, 0] + [1e6, 0, 7]
    X[rng.random(X.shape) < 0.05] = np.nan
    columns = db.points([[None if np.isnan(v) else v for v in row] for row in X.tolist()])
    prepared = SimpleImputer().fit_transform(X)
    prepared[:, 1] = np.sign(prepared[:, 1]) * np.log1p(np.abs(prepared[:, 1]))
    prepared = SCALERS[scale]().fit_transform(prepared)

    result = db.cluster(columns=columns, log="y", scale=scale, missing="mean", eps=0.02)

    assert db.labels() == oracle.dbscan(prepared, 0.02, 2)[0].tolist()
    assert (result.skipped, result.clusters > 2) == (0, True)
    assert min(db.column("SELECT x_min FROM r_clusters")) > 999_000


def test_a_refresh_reuses_the_fit_unless_told(db):
    db.points([0, 1, 10])
    result = db.cluster(scale="minmax", eps=0.15)
    db.insert("t", [(3, 1000)])
    assert (result.refresh().noise, result.refresh(refit=True).noise, result.refresh().noise) == (
        2,
        1,
        1,
    )


def test_missing_values_can_be_an_error(db):
    db.points([0, None])
    with pytest.raises(shoal.InputError, match=r"'x' holds .*NULL.* at id = 1"):
        db.cluster(missing="error")
