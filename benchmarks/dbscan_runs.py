"""DBSCAN: on arrays, as whole commands, under a small budget, and from a cold start."""

import json
import os

import numpy as np

import shoal
from benchmarks.bench import CONTESTANTS, KINDS, report, size, timed
from benchmarks.workloads import real_points, towns
from tests.databases import SHOAL
from tests.measure import run_measured

MILLION = 10**6
OPTIONS = "--columns x,y --eps 0.1 --min-samples 10"


def arrays(bench):
    def compare(work, X, eps, target=""):
        np.save(path := bench.folder / "points.npy", X)
        runs = [
            run_measured([*CONTESTANTS, "on_array", who, path, eps]) for who in ("shoal", "peer")
        ]
        facts = [json.loads(run.output) for run in runs]
        ours, theirs = (
            run._replace(seconds=f["seconds"]) for run, f in zip(runs, facts, strict=True)
        )
        note = "" if facts[0]["core"] == facts[1]["core"] else " (other core rows)"
        report(f"Array, {work}, eps {eps}", ours, f"PyPI `dbscan`{note}", theirs, target)

    for rows in (MILLION, 10 * MILLION):
        for eps in (0.03, 0.1, 0.5):
            compare(f"{size(rows)} x 2", towns(rows), eps, "5x")
    compare("1M x 3", towns(MILLION, 3), 0.2, "3x")
    compare("1M x 8", towns(MILLION, 8), 0.6, "5x")
    for name, X, eps in real_points():
        compare(f"{name}, {len(X):,} x 2", X, eps)


def postgis(bench):
    if not bench.has_postgis():
        return
    db, table = bench.towns("PostgreSQL", MILLION)
    db.sql(
        f"CREATE TABLE shapes AS SELECT id, ST_MakePoint(x, y) AS g FROM {table}",
        "SET work_mem = '1GB'",
    )
    clustering = "CREATE TABLE peer AS SELECT id, ST_ClusterDBSCAN(g, 0.1, 10) OVER () FROM shapes"
    theirs = bench.best(db, lambda: timed(lambda: db.sql(clustering)), times=1)
    db.sql("DROP TABLE peer, shapes", "RESET work_mem")
    ours = bench.first_run(db, table, OPTIONS)
    report("PostgreSQL, 1M rows", ours, "PostGIS `ST_ClusterDBSCAN`", theirs, "12x")


def commands(bench):
    for kind, target in zip(KINDS, ("1.5x", "1.2x"), strict=True):
        _ten_million_rows(bench, kind, target)


def _ten_million_rows(bench, kind, target):
    db, table = bench.towns(kind, 10 * MILLION)
    theirs = bench.best(
        db,
        lambda: run_measured([*CONTESTANTS, "script", db.url, table, 0.1]),
        lambda: db.sql("DROP TABLE IF EXISTS peer"),
    )
    db.sql("DROP TABLE peer")
    ours = bench.first_run(db, table, OPTIONS)
    report(f"{kind}, 10M rows", ours, "ADBC + `dbscan` script", theirs, f"{target}; 1/3 the peak")

    ample = bench.first_run(db, table, f"{OPTIONS} --memory 8GB")
    db.sql("CREATE TABLE ample AS SELECT * FROM r")
    tight = bench.first_run(db, table, f"{OPTIONS} --memory 128MB")
    same = "SELECT count(*) FROM r JOIN ample USING (id, cluster, core)"
    assert db.sql(same) == [(10 * MILLION,)], "the budget changed the labels"
    db.sql("DROP TABLE ample")
    report(f"{kind}, 10M rows, 128MB", tight, "Shoal, 8GB", ample, "0.67x; 428 MB")

    again = bench.best(
        db, lambda: run_measured([*SHOAL, "refresh", db.url, "r", "--memory", "1GB"])
    )
    report(f"{kind}, 10M rows, refresh", again, "Shoal, first run", ours)


def groups(bench):
    """Each group is 20 rows of one town, so that there is as much to find."""
    for kind in KINDS:
        db, table = bench.towns(kind, MILLION)
        rank = "row_number() OVER (ORDER BY round(x), round(y))"
        db.sql(
            f"CREATE TABLE grouped AS SELECT *, 'g' || ({rank} / 20) AS g FROM {table} ORDER BY id"
        )
        options = "--columns x,y --key id --eps 0.3 --min-samples 5"
        many = bench.first_run(db, "grouped", f"{options} --group-by g")
        one = bench.first_run(db, "grouped", f"{options} --keep g")
        report(f"{kind}, 1M rows in 50,000 groups", many, "Shoal, one group", one, "about 1x")
        db.sql("DROP TABLE grouped")


def start(bench):
    helps = [run_measured([*SHOAL, "--help"]) for _ in range(5)]
    report("`shoal --help`", min(helps), target="0.3 s")
    for kind in KINDS:
        db, table = bench.towns(kind, 1000)
        report(f"{kind}, 1,000 rows", bench.first_run(db, table, OPTIONS), target="1.5 s")
    db, table = bench.towns("PostgreSQL", MILLION)
    shoal.connect(db.url).uninstall()
    cold = run_measured(
        [*SHOAL, "run", "dbscan", db.url, table, *OPTIONS.split(), "--memory", "16MB"],
        env=os.environ | {"NUMBA_CACHE_DIR": str(bench.folder / "empty")},
    )
    assert "Compiling" in cold.errors
    report("PostgreSQL, 1M rows, 16MB, nothing compiled yet", cold, target="20 s; 316 MB")


def reports(bench):
    for kind in KINDS:
        for rows in (MILLION, 10 * MILLION):
            db, table = bench.towns(kind, rows)
            run, page = (
                bench.first_run(db, table, f"{OPTIONS} --memory 256MB", 1),
                bench.folder / "r.html",
            )
            words = [*SHOAL, "report", db.url, "r", "-o", page]
            ours = bench.best(db, lambda words=words: run_measured(words), times=2)
            megabytes = page.stat().st_size / 2**20
            work = f"{kind}, {size(rows)} rows, 256MB: a report of {megabytes:.1f} MB"
            report(work, ours, "Shoal, the run", run, "1x; 556 MB")
