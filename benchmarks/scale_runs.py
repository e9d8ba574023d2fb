"""The largest table, and many kills."""

import time

import numpy as np

import shoal
from benchmarks.bench import KINDS, note, report
from tests import faults

RUNS = {
    "dbscan": "--eps 0.1 --min-samples 10",
    "kmeans": "-k 16",
    "birch": "-k 16",
}


def hundred_million(bench):
    """It needs about 30 GB of disk."""
    tables = [bench.towns("PostgreSQL", rows) for rows in (10**7, 10**8)]
    for algorithm, options in RUNS.items():
        words, command = f"--columns x,y {options} --memory 512MB", f"run {algorithm}"
        small, large = (
            bench.first_run(*table, words, times, command)
            for table, times in zip(tables, (2, 1), strict=True)
        )
        report(
            f"PostgreSQL, {algorithm}, 100M rows, 512MB",
            large,
            "Shoal, 10M rows",
            small,
            "0.083x; 812 MB",
        )
    shoal.connect(tables[1][0].url).uninstall()


def kills(bench):
    for kind in KINDS:
        db = bench.database(kind)
        shoal.connect(db.url).uninstall()
        db.sql("DROP TABLE IF EXISTS t", "DROP TABLE IF EXISTS u")
        relations = faults.prepare(db)
        for moment in np.random.default_rng(0).uniform(0, 0.3, 100):
            with faults.working(db):
                time.sleep(moment)
            faults.check_recovery(db, relations)
        note(f"{kind}, 100 random kills", "all whole, no debris", "all")
