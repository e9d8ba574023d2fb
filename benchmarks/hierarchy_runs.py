"""OPTICS, HDBSCAN, linkage, CURE and `suggest`: on arrays, as commands, and under a budget."""

import shutil
import subprocess
import sys

import numpy as np

import shoal
from benchmarks import fitters
from benchmarks.bench import KINDS, report, size
from benchmarks.dbscan_runs import OPTIONS
from benchmarks.partition_runs import as_commands, flags, on_array
from benchmarks.workloads import blobs, towns
from tests.databases import SHOAL
from tests.measure import Measured, run_measured

MILLION = 10**6

_IN_R = """
x <- matrix(readBin("{path}", "double", {count}), ncol = 2, byrow = TRUE)
library(dbscan)
cat(min(replicate({times}, system.time(extractXi(optics(x, 0.5, 10), 0.05))[["elapsed"]])), "\\n")
"""


def _in_r(bench, X):
    """The peer's time inside R, or None if it is not installed."""
    X.tofile(path := bench.folder / "points.bin")
    script = _IN_R.format(path=path, count=X.size, times=3 if len(X) < 10**5 else 1)
    r = shutil.which("Rscript")
    if r is None or subprocess.run([r, "-e", "library(dbscan)"], capture_output=True).returncode:
        print("R's dbscan is missing (Debian: r-cran-dbscan)", file=sys.stderr)
        return None
    run = run_measured([r, "-e", script.strip().replace("\n", "; ")])
    return Measured(float(run.output), run.megabytes, "", "")


def optics(bench):
    for rows, target in ((20_000, "5x"), (200_000, "20x")):
        X = towns(rows)
        ours, theirs = bench.fitted("optics", X, 2)[0], _in_r(bench, X)
        report(f"Array, optics, {size(rows)} x 2", ours, "R `dbscan`", theirs, target)
        for kind in KINDS:
            db, table = bench.towns(kind, rows)
            options = ["--columns", "x,y", *flags(fitters.shoal_options("optics", X, 2)[1])]
            whole = bench.first_run(db, table, options, 2, "run optics")
            report(f"{kind}, optics, {size(rows)} x 2", whole, "R `dbscan`, on the array", theirs)


def trees(bench):
    for work, target in (("hdbscan", "10x"), ("single", "2x")):
        on_array(bench, work, towns(20_000), 2)
        on_array(bench, work, towns(MILLION), 2, target)
    on_array(bench, "average", blobs(2000, 8, 20), 20)
    on_array(bench, "average", blobs(20_000, 8, 20), 20, "2x; 1/10 the peak")


def hierarchy_commands(bench):
    as_commands(bench, "hdbscan", "`fast_hdbscan`", 2, [towns(20_000), towns(MILLION)], times=1)
    as_commands(bench, "single", "`quitefastmst`", 2, [towns(20_000), towns(MILLION)])
    as_commands(
        bench, "average", "`fastcluster`", 20, [blobs(n, 8, 20) for n in (2000, 20_000)], times=1
    )
    for kind in KINDS:
        db, table = bench.towns(kind, MILLION)
        ours = bench.first_run(db, table, "--columns x,y -k 20", command="run cure")
        report(
            f"{kind}, cure, 1M rows",
            ours,
            "Shoal's DBSCAN",
            bench.first_run(db, table, OPTIONS),
            "0.5x",
        )
        db, table = bench.towns(kind, 10 * MILLION)
        ours = min(
            run_measured([*SHOAL, "suggest", db.url, table, "--columns", "x,y"]) for _ in range(2)
        )
        theirs = bench.first_run(db, table, OPTIONS, times=2)
        report(f"{kind}, suggest, 10M rows", ours, "Shoal's DBSCAN", theirs, "1x")


def hierarchy_budget(bench):
    """The result must equal that of the same rows as an array, which is one tile in memory."""
    X = towns(10 * MILLION)
    for work in ("optics", "hdbscan", "single"):
        name, options = fitters.shoal_options(work, X, 1000)
        expected = getattr(shoal, name)(**options).fit_predict(X)
        words, command = (
            ["--columns", "x,y", "--memory", "256MB", *flags(options)],
            getattr(shoal, name).name,
        )
        for kind in KINDS:
            small, large = (
                bench.first_run(*bench.towns(kind, rows), words, times, f"run {command}")
                for rows, times in ((MILLION, 2), (10 * MILLION, 1))
            )
            found = bench.database(kind).sql("SELECT sum((id % 1009) * cluster) FROM r")[0][0]
            assert int(found) == expected @ (np.arange(len(X)) % 1009), (
                "the budget changed the labels"
            )
            report(
                f"{kind}, {work}, 10M rows, 256MB", large, "Shoal, 1M rows", small, "0.067x; 556 MB"
            )
