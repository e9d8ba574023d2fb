"""One contract for every kind of index, on both databases, with any pool: brute force's answers."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import shoal
from shoal.storage.index import directory, gridfile, metric, search
from tests import oracle
from tests.databases import feature_names

KINDS = ["rtree", "gridfile", "metric"]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def small_nodes(monkeypatch):
    """Makes small tables take the paths of large ones."""
    monkeypatch.setattr(directory, "_PATCH_BYTES", 0)
    monkeypatch.setattr(metric, "_MOST_ENTRIES", 4)
    monkeypatch.setattr(gridfile, "_CELLS_PER_REGION", 2)
    monkeypatch.setattr(gridfile, "_FIRST_CELLS", 4)
    monkeypatch.setattr(gridfile, "_LONGEST_RECUT", 3)
    monkeypatch.setattr(search, "_MOST_PAIRS", 100)


def create(db, table="t", **options):
    features = {} if "lon" in options else {"columns": "x,y"}
    return shoal.connect(db.url).create_index(
        table, **{"name": "i", "page_rows": 8} | features | options
    )


def assert_answers(index, keys, X, queries, eps, metric="euclidean", p=None):
    """Range, nearest and box queries, in one batch each."""
    apart = oracle.distances(np.vstack([queries, X]), metric, p)[: len(queries), len(queries) :]
    corners = np.sort([queries, queries[::-1]], axis=0)
    with index.snapshot() as now:
        within = now.within(queries, f"{eps}m" if metric == "great-circle" else eps)
        nearest, boxes = now.nearest(queries, 11), now.box(*corners)
    for query, row in enumerate(apart.astype(float)):
        exact = dict(zip(keys, row, strict=True))
        assert sorted(within.of(query).keys) == sorted(k for k in keys if exact[k] <= eps)
        assert nearest.of(query).distances == pytest.approx(np.sort(row)[:11], abs=1e-7)
        for found in (within.of(query), nearest.of(query)):
            assert len(set(found.keys)) == len(found.keys)
            assert found.distances == pytest.approx([exact[k] for k in found.keys], abs=1e-7)
        inside = ((corners[0, query] <= X) & (corners[1, query] >= X)).all(axis=1)
        assert sorted(boxes.of(query).keys) == sorted(np.array(keys, object)[inside])


@pytest.mark.parametrize("pool_bytes", [0, 2000, 1 << 20])
@pytest.mark.parametrize("axes", [1, 2, 5, 40])
@pytest.mark.thinned
def test_queries_equal_brute_force(db, kind, small_nodes, pool_bytes, axes):
    rng = np.random.default_rng(axes)
    X = np.round(oracle.clumps(rng, 700, axes) * 4)
    X[:60], X[60] = X[0], 1e6
    index = create(db, columns=db.points(X), kind=kind)
    index.pool_bytes = pool_bytes
    queries = np.vstack([X[:70:3], rng.integers(-40, 40, (6, axes)), X[60] * -1])
    assert_answers(index, range(700), X, queries, eps=float(round(2 * axes**0.5)))
    assert index.check() == []


@pytest.mark.parametrize(
    ("metric", "p"),
    [("manhattan", None), ("chebyshev", None), ("minkowski", 1.5), ("cosine", None)],
)
def test_other_metrics(lite, kind, metric, p):
    X = oracle.clumps(np.random.default_rng(0), 500, 3)
    index = create(lite, columns=lite.points(X), kind=kind, metric=metric, p=p)
    assert_answers(
        index, range(500), X, X[:20] + 0.01, 0.01 if metric == "cosine" else 0.7, metric, p
    )


def test_the_globe(db, kind):
    rng = np.random.default_rng(1)
    X = np.column_stack(
        [rng.uniform(-180, 180, 900), np.degrees(np.arcsin(rng.uniform(-1, 1, 900)))]
    )
    db.points(X)
    index = create(db, lon="x", lat="y", kind=kind)
    queries = np.vstack([X[:20], (180, 0), (0, 90), (-180, -90)])
    assert_answers(index, range(900), X, queries, 900_000, "great-circle")
    assert len(index.box([-np.inf] * 2, [np.inf] * 2).keys) == 900
    assert len(index.box([0, -np.inf], [np.inf] * 2).keys) == (X[:, 0] >= 0).sum()
    across = index.box([170, -40], [-160, 40]).keys
    assert (
        across.tolist()
        == np.flatnonzero((abs(X[:, 1]) <= 40) & ((X[:, 0] >= 170) | (X[:, 0] <= -160))).tolist()
    )


def test_metric_pages_prune_where_boxes_do_not(lite):
    rng = np.random.default_rng(2)
    X = rng.standard_normal((30, 128))[rng.integers(30, size=4000)] + 0.2 * rng.standard_normal(
        (4000, 128)
    )
    columns = lite.points(X)
    balls, boxes = (
        create(lite, columns=columns, kind=k, name=k, page_rows=None) for k in ("metric", "rtree")
    )
    reads = [sum(index.nearest(row, 5).pages_read for row in X[:10]) for index in (balls, boxes)]
    assert reads[0] < reads[1] / 2


@pytest.mark.parametrize("axes", [2, 8])
def test_skew_and_duplicates_do_not_blow_up_the_grid_files_directory(lite, axes):
    rng = np.random.default_rng(3)
    diagonal = np.exp(rng.uniform(-300, 300, (10_000, 1))) * np.ones(axes)
    X = np.vstack([diagonal, rng.lognormal(0, 4, (10_000, axes)), np.zeros((5000, axes))])
    index = create(lite, columns=lite.points(X), kind="gridfile", page_rows=None)
    (pages,) = [name for name in lite.relations() if "pages" in name]
    rows, nodes = lite.column(f"SELECT sum(length(data)) FROM {pages} GROUP BY id % 4")[:2]
    assert nodes < rows / 2
    assert (len(index.within(np.zeros(axes), 0).keys), index.check()) == (5000, [])


def test_walking_the_pages_and_sampling_them(db, kind):
    X = oracle.clumps(np.random.default_rng(4), 600, 2)
    db.points(X)
    index = create(db, kind=kind)
    pages = list(index.pages())
    assert sorted(key for page in pages for key in page.keys) == list(range(600))
    central = {}
    for page in pages:
        assert (page.values.tolist(), page.count) == (X[page.keys].tolist(), len(page.keys))
        gaps = np.linalg.norm(page.values - np.clip(page.values, page.low, page.high), axis=1)
        assert gaps.max() <= page.radius
        to_mean = np.linalg.norm(page.values - page.values.mean(axis=0), axis=1)
        central |= dict.fromkeys(page.keys[to_mean <= to_mean.min() + 1e-12], page.count)

    keys, _, weights = index.sample()
    assert (len(keys), weights.tolist()) == (len(pages), [central[key] for key in keys])
    for n in (1, 7, 250, 10_000):
        keys, values, weights = index.sample(n)
        assert (len(set(keys)), weights.sum()) == (min(n, 600), 600)
        assert values.tolist() == X[keys].tolist()
    assert np.abs(np.average(index.sample(60).values, 0) - X.mean(axis=0)).max() < 0.1


def test_a_sample_of_the_globe_is_in_degrees(lite):
    X = oracle.clumps(np.random.default_rng(4), 200, 2)
    lite.points(X)
    keys, values, _ = create(lite, lon="x", lat="y").sample(20)
    assert values.tolist() == X[keys].tolist()


@pytest.mark.parametrize("key", ["integer", "text"])
@pytest.mark.thinned
def test_any_sequence_of_changes(db, kind, key, small_nodes):
    spots = st.tuples(st.integers(0, 2**32), st.integers(1, 120), st.sampled_from([0, 1, 30, 1e6]))
    named = (lambda i: i * 7919 - 5000) if key == "integer" else "k{}".format

    class Changes(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            db.sql("DROP TABLE IF EXISTS t")
            db.table("t", f"id {key} PRIMARY KEY, x double precision, y double precision")
            self.index, self.made = create(db, kind=kind, page_rows=4), 0
            self.index.pool_bytes = 2000

        def points(self, seed, count, spread):
            rng = np.random.default_rng(seed)
            return (
                rng.integers(-3, 3, 2) * 10 + np.round(rng.standard_normal((count, 2)) * spread)
            ).tolist()

        @rule(spot=spots)
        def insert(self, spot):
            db.insert(
                "t", [(named(self.made + i), *row) for i, row in enumerate(self.points(*spot))]
            )
            self.made += spot[1]

        @rule(
            axis=st.sampled_from("xy"),
            test=st.sampled_from(["<", ">", "<>"]),
            edge=st.integers(-30, 30),
        )
        def delete(self, axis, test, edge):
            db.sql(f"DELETE FROM t WHERE {axis} {test} {edge}")

        @rule(
            change=st.sampled_from(["x = y, y = x", "x = x + 11", "y = NULL", "y = 5"]),
            edge=st.integers(-30, 30),
        )
        def update(self, change, edge):
            db.sql(f"UPDATE t SET {change} WHERE x < {edge}")

        @rule()
        def change_a_key(self):
            db.sql(f"UPDATE t SET id = '{named(self.made)}' WHERE id = (SELECT min(id) FROM t)")
            self.made += 1

        @invariant()
        def answers_as_brute_force_does(self):
            assert self.index.refresh() in ("current", "updated")
            rows = db.sql("SELECT * FROM t WHERE y IS NOT NULL")
            X = np.array([row[1:] for row in rows]).reshape(-1, 2)
            queries = np.vstack([X[::25], (0, 0), (25, -25)])
            assert_answers(self.index, [row[0] for row in rows], X, queries, 5)
            assert self.index.check() == []
            assert all(0 < page.count <= 4 for page in self.index.pages())

    examples, steps = (3, 8) if db.is_postgres else (4, 14)
    run_state_machine_as_test(
        Changes, settings=settings(max_examples=examples, stateful_step_count=steps)
    )


def test_pages_merge_as_rows_go(lite, kind):
    lite.points(np.random.default_rng(5).random((2000, 2)))
    index = create(lite, kind=kind, page_rows=16)
    before = index.facts()["pages"]
    lite.sql("DELETE FROM t WHERE id % 20 > 0")
    assert index.refresh() == "updated"
    assert (index.facts()["pages"] < before / 4, index.check()) == (True, [])


def test_composite_keys_and_arrays(db):
    rows = [("a", 1, "[0,0]"), ("a", 2, "[3,4]"), ("b", 1, None)]
    db.table("t", "k text, n integer, v text, PRIMARY KEY (k, n)", rows)
    index = create(db, columns="v")
    db.sql("UPDATE t SET v = '[0,1]' WHERE k = 'b'")
    found = index.nearest([0, 0], 9)
    assert (found.keys.tolist(), found.distances.tolist()) == (
        [("a", 1), ("b", 1), ("a", 2)],
        [0, 1, 5],
    )


def test_an_enum_key(pg):
    pg.sql("CREATE TYPE mood AS ENUM ('up', 'down')")
    pg.table("t", "id mood PRIMARY KEY, x real, y real", [("up", 0, 0), ("down", 1, 1)])
    index = create(pg)
    pg.sql("UPDATE t SET x = 9 WHERE id = 'up'")
    assert (index.refresh(), index.nearest([9, 0]).keys.tolist()) == ("updated", ["up"])


def test_an_index_of_skipped_rows_only(db):
    db.points([(None, 1)])
    create(db)
    assert (db.cluster(columns="x,y").index, db.labels()) == ("i", [None])


def pages_table(db):
    return next(name for name in db.relations() if "pages_" in name and not name.endswith("idx"))


DAMAGE = {
    "is damaged": "UPDATE {t} SET data = substr(data, 1, length(data) - 8) WHERE id = {id}",
    "is missing": "DELETE FROM {t} WHERE id = {id}",
    "is misplaced": "UPDATE {t} SET data = (SELECT data FROM {t} WHERE id = 20) WHERE id = {id}",
}


@pytest.mark.parametrize("page_kind", [0, 1, 2], ids=["rows", "directory", "locator"])
@pytest.mark.parametrize("problem", DAMAGE)
@pytest.mark.thinned
def test_damage_is_found_and_never_gives_a_wrong_answer(db, kind, problem, page_kind, caplog):
    X = oracle.clumps(np.random.default_rng(6), 200, 2)
    db.points(X)
    index, table = create(db, kind=kind), pages_table(db)
    (victim,) = db.column(f"SELECT max(id) FROM {table} WHERE id % 4 = {page_kind}")
    db.sql(DAMAGE[problem].format(t=table, id=victim), "UPDATE t SET x = x")
    (found,) = index.check()
    assert problem in found

    assert db.cluster(columns="x,y", eps=0.3).index == "i"
    assert db.labels() == oracle.dbscan(X, 0.3, 2)[0].tolist()
    assert ("Rebuilding the index" in caplog.text, index.check()) == (True, [])


def test_a_dropped_table_of_pages(db):
    db.points([(0, 0), (1, 0)])
    index = create(db)
    db.sql(f"DROP TABLE {pages_table(db)}")
    assert "is missing" in index.check()[0]
    assert (index.nearest([1, 0]).keys.tolist(), index.check()) == ([1], [])


def test_an_old_copy_of_a_page(db):
    db.points([(0, 0), (1, 0)])
    index, table = create(db), pages_table(db)
    db.sql(
        f"CREATE TABLE old AS SELECT * FROM {table} WHERE id % 4 = 0",
        "UPDATE t SET x = 9 WHERE id = 1",
    )
    db.insert("t", [(2, 0, 0)])
    index.refresh()
    table = pages_table(db)
    (page,) = db.column(f"SELECT id FROM {table} WHERE id % 4 = 0")
    db.sql(f"UPDATE {table} SET data = (SELECT data FROM old) WHERE id = {page}")
    assert index.check()
    db.cluster(columns="x,y")
    assert db.labels() == [0, -1, 0]


@pytest.mark.parametrize("key", ["integer", "text"])
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.thinned
def test_a_run_from_an_index_equals_one_from_the_table(
    db, kind, key, tiled, small_pages, monkeypatch
):
    X = oracle.clumps(np.random.default_rng(7), 900, 3)
    rows = [(i * 31 % 1000 * (10**6 if tiled else 1), *row) for i, row in enumerate(X.tolist())] + [
        (-1, None, 0, 0)
    ]
    db.table(
        "t",
        f"id {key} PRIMARY KEY, x double precision, y double precision, z double precision",
        rows,
    )
    options = {"columns": feature_names(3), "eps": 0.4, "min_samples": 4}
    create(db, columns=feature_names(3), kind=kind)
    db.sql("DELETE FROM t WHERE x > 3", "UPDATE t SET y = y + 1 WHERE x < -3")
    if tiled:
        monkeypatch.setattr("shoal.storage.index.copy._BLOCK_BYTES", 600)
        small_pages(30)
    from_index = db.cluster(**options)
    db.sql("CREATE VIEW mine AS SELECT * FROM r")
    from_table = db.cluster(**options, name="s", index="none")
    assert (from_index.index, from_table.index, from_index.skipped) == ("i", None, 1)
    assert db.sql("SELECT * FROM r ORDER BY id") == db.sql("SELECT * FROM s ORDER BY id")
    ours, theirs = (np.array(db.sql(f"SELECT * FROM {n}_clusters ORDER BY 1")) for n in "rs")
    assert ours == pytest.approx(theirs)
    db.cluster(**options, index="none")
    assert db.labels("mine") == db.labels("s")


def test_a_run_uses_only_an_index_that_has_its_rows(db):
    db.points([(0, 0, 1), (0, 0.5, 1), (9, 9, None)])
    create(db)
    assert db.cluster(columns="x,y", metric="manhattan").index == "i"
    others = [
        {"columns": "y,x"}, {"where": "x < 5"}, {"weight": "z"}, {"group_by": "z"}, {"keep": "z"},
        {"scale": "minmax"}, {"log": "x"}, {"metric": "cosine"}, {"key": "y"}, {"missing": "mean"},
    ]  # fmt: skip
    assert [db.cluster(**{"columns": "x,y"} | other).index for other in others] == [None] * len(
        others
    )
    db.insert("t", [(3, None, 0, 0)])
    with pytest.raises(shoal.InputError, match="at id = 3"):
        db.cluster(columns="x,y", missing="error")


def test_the_command_line(db, command):
    db.points([(0, 0), (3, 4), (-1, 0)])
    assert (
        "3 rows in 1 page"
        in command("index create DB t --columns x,y --kind gridfile --name i", db).out
    )
    found = command("index query DB i --near 0,0 --within 5", db)
    assert (found.out, found.err) == ("0\t0\n2\t1\n1\t5\n", "shoal: 3 rows; 2 pages read\n")
    assert command("index query DB i --near -2,0 --nearest 1 --json", db).json["keys"] == [2]
    assert command("index query DB i --box -inf,0,0,inf", db).out == "0\n2\n"
    assert "Read from the index i." in command("run dbscan DB t --columns x,y --eps 1", db).out
    db.insert("t", [(3, 1, 1)])
    assert "1 to apply" in command("index show DB i", db).out
    assert [each["name"] for each in command("index show DB --json", db).json["indexes"]] == ["i"]
    assert command("index check DB i --json", db).json["ok"]
    for line, message in [
        ("query DB i --near 0 --within 1", "2 coordinates"),
        ("query DB i --near 0,0", "--within"),
        ("query DB i --near 0,a --nearest 1", "numbers with commas"),
        ("query DB i --near 0,0 --within 1km", "has a unit"),
        ("query DB i --near 0,0 --nearest 0", "whole number"),
        ("query DB i --box 1,1,0,0", "high corner"),
        ("show DB j", "no index 'j'"),
        ("create DB t --columns x --kind btree", "one of rtree"),
        ("create DB t --columns x --kind metric --metric minkowski --p 0.5", "triangle"),
    ]:
        outcome = command(f"index {line}", db)
        assert (outcome.status, outcome.err.count("\n"), message in outcome.err) == (2, 1, True), (
            line
        )
    db.sql(f"DELETE FROM {pages_table(db)} WHERE id = 0")
    assert command("index check DB i", db)[:2] == (1, command("index check DB i", db).out)
    assert command("index drop DB i", db).out == "Dropped i.\n"


@pytest.mark.parametrize("options", [{"columns": "note"}, {"key": "n"}, {"key": "note"}])
def test_a_refused_index_leaves_nothing(db, options):
    db.table(
        "t",
        "id integer PRIMARY KEY, x real, y real, n integer, note text",
        [(i, 0, 0, 7, "a") for i in (1, 2)],
    )
    before = db.relations()
    with pytest.raises(shoal.InputError, match=r"not unique|not a number"):
        create(db, **options)
    assert db.relations() == before
