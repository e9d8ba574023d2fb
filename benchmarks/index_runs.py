"""Stored indexes: building, querying, clustering from them, and what their triggers cost."""

from functools import partial
from itertools import product

import numpy as np

import shoal
from benchmarks.bench import KINDS, note, report, size, timed
from benchmarks.dbscan_runs import MILLION, OPTIONS
from benchmarks.workloads import towns
from tests.databases import SHOAL
from tests.measure import run_measured

BATCHES, RADIUS, NEAREST = (20_000, 100_000), 0.02, 10
INDEX_KINDS = ("gridfile", "rtree")


def indexes(bench):
    for rows in (MILLION, 10 * MILLION):
        queries = towns(rows)[: max(BATCHES)] + 0.001
        for kind in KINDS:
            _one_table(bench, kind, rows, queries)


def _one_table(bench, kind, rows, queries):
    db, table = bench.towns(kind, rows)
    where, connection = f"{kind}, {size(rows)} rows", shoal.connect(db.url)
    peer, peers = (_gist if db.is_postgres else _rtree_module)(bench, db, table, queries)
    from_table = bench.first_run(db, table, OPTIONS, times=2)

    def run(algorithm, options):
        words = [*SHOAL, "run", algorithm, db.url, table, "--name", "c", *options.split()]
        drop = lambda: [each.drop() for each in connection.clusterings()]  # noqa: E731
        measured = bench.best(db, lambda: run_measured(words), drop, times=2)
        assert "from the index" in measured.output
        return measured

    for index_kind in INDEX_KINDS:
        what, options = f"{where}, {index_kind}", f"--columns x,y --kind {index_kind}"
        built = bench.first_run(db, table, options, times=2, command="index create")
        report(f"{what}: build", built, peer, peers.get("build"), "3x" * db.is_postgres)
        index = connection.index("r")
        asks = {
            "range": partial(index.within, eps=RADIUS),
            "nearest": partial(index.nearest, k=NEAREST),
        }
        for work, batch in product(asks, BATCHES):
            ours = bench.best(db, partial(timed, partial(asks[work], queries[:batch])))
            against = (peer, peers[work, batch], "5x") if (work, batch) in peers else ()
            report(f"{what}: {batch:,} {work} queries", ours, *against)
        assert peers.get("hits") in (None, len(index.within(queries, RADIUS).keys))
        if db.is_postgres:
            reads = [index.within(query, 0).pages_read for query in queries[:200]]
            note(
                f"{what}: pages read for a point, from cold",
                f"{np.mean(reads):.2f}",
                "log" if index_kind == "rtree" else "flat",
            )
        report(
            f"{what}: DBSCAN from it",
            run("dbscan", OPTIONS),
            "Shoal, from the table",
            from_table,
            "over 1x",
        )
        if index_kind == "gridfile":
            report(f"{what}: GRID from it", run("grid", "--columns x,y"), target="linear")
    connection.uninstall()


def _gist(bench, db, table, queries):
    """The points are ready as geometry, in the index's order, and the hits stay in the server."""
    if not bench.has_postgis():
        return "", {}
    db.sql(f"CREATE TABLE shapes AS SELECT id, ST_MakePoint(x, y) AS g FROM {table} ORDER BY id")
    db.sql("SET maintenance_work_mem = '1GB'", "SET jit = off", "VACUUM (FREEZE, ANALYZE) shapes")
    _queries(db, queries)
    times = {
        "build": bench.best(
            db, lambda: timed(lambda: db.sql("CREATE INDEX gist ON shapes USING gist (g)")), times=1
        )
    }
    db.sql("CLUSTER shapes USING gist", "VACUUM (FREEZE, ANALYZE) shapes")
    point = "ST_MakePoint(q.x, q.y)"
    measured = f"SELECT id, g <-> {point} AS d FROM shapes"
    joins = {
        "range": f"{measured} WHERE ST_DWithin(g, {point}, {RADIUS})",
        "nearest": f"{measured} ORDER BY 2 LIMIT {NEAREST}",
    }
    for work, join in joins.items():
        sql = f"SELECT count(*), sum(s.id), sum(d) FROM queries q, LATERAL ({join}) s WHERE TRUE"
        times |= _batches(bench, db, work, sql)
    times["hits"] = db.sql(f"SELECT count(*) FROM queries q, LATERAL ({joins['range']}) s")[0][0]
    db.sql("DROP TABLE shapes, queries", "RESET ALL")
    return "PostGIS GiST", times


def _rtree_module(bench, db, table, queries):
    """The module has no nearest-neighbour search. Its exact coordinates are auxiliary columns."""
    db.sql(
        "PRAGMA cache_size = -2000000",
        "CREATE VIRTUAL TABLE shapes USING rtree(id, x0, x1, y0, y1, +x, +y)",
    )
    _queries(db, queries)
    fill = f"INSERT INTO shapes SELECT id, x, x, y, y, x, y FROM {table} ORDER BY round(x), y"
    times = {"build": timed(lambda: db.sql(fill))}
    square = "(s.x - q.x) * (s.x - q.x) + (s.y - q.y) * (s.y - q.y)"
    sql = (
        "SELECT count(*), sum(s.id) FROM queries q CROSS JOIN shapes s "
        f"WHERE {square} <= {RADIUS**2}"
        + "".join(f" AND {a}1 >= q.{a} - {RADIUS} AND {a}0 <= q.{a} + {RADIUS}" for a in "xy")
    )
    times |= _batches(bench, db, "range", sql)
    times["hits"] = db.sql(sql)[0][0]
    db.sql("DROP TABLE shapes", "DROP TABLE queries", "PRAGMA cache_size = -2000")
    return "SQLite R*Tree", times


def _batches(bench, db, work, sql):
    asks = {batch: partial(db.sql, f"{sql} AND q.i < {batch}") for batch in BATCHES}
    return {(work, n): bench.best(db, partial(timed, ask), times=2) for n, ask in asks.items()}


def _queries(db, queries):
    rows = [(i, *row) for i, row in enumerate(queries.tolist())]
    db.table("queries", "i integer, x double precision, y double precision", rows)
    db.sql("ANALYZE queries")


def capture(bench):
    """Inserts by the server alone, so that no client's time hides the triggers'."""
    for kind, target in zip(KINDS, ("0.67x", "0.33x"), strict=True):
        db, source = bench.towns(kind, MILLION)
        for batch in (MILLION, 10_000):
            plain, logged = (
                _inserts(bench, db, source, batch, indexed) for indexed in (False, True)
            )
            work = f"{kind}, inserting 1M rows into a captured table, {size(batch)} a statement"
            report(work, logged, "no triggers", plain, target)


def _inserts(bench, db, source, batch, indexed):
    def prepare():
        shoal.connect(db.url).uninstall()
        db.sql("DROP TABLE IF EXISTS target")
        bench.load(db, "target", towns(1000)[:0])
        if indexed:
            shoal.connect(db.url).create_index("target", columns="x,y")

    insert = f"INSERT INTO target SELECT id, x, y FROM {source} WHERE id >= {{}} AND id < {{}}"
    statements = [insert.format(start, start + batch) for start in range(0, MILLION, batch)]
    return bench.best(db, lambda: timed(lambda: db.sql("BEGIN", *statements, "COMMIT")), prepare)
