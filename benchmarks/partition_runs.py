"""The methods of k clusters: on arrays, as whole commands, and under a small budget."""

import json
import os
from itertools import product
from pathlib import Path

import numpy as np

import shoal
from benchmarks import fitters
from benchmarks.bench import CONTESTANTS, KINDS, report, size, timed
from benchmarks.workloads import blobs, categories, towns
from tests.measure import run_measured

MILLION = 10**6
KMEANS_PEERS = [
    name for name in fitters.PEERS if "faiss" in name or name.startswith("scikit-learn,")
]
PEERS = {
    "kmeans": ["scikit-learn", *KMEANS_PEERS],
    "em": ["scikit-learn EM"],
    "pam": ["`kmedoids`", "`kmedoids`, float32"],
    "birch": ["`betula-cluster`"],
    "kmodes": ["`kmodes`"],
    "hdbscan": ["`fast_hdbscan`"],
    "single": ["`quitefastmst`"],
    "average": ["`fastcluster`"],
}


def on_array(bench, work, X, k, target=""):
    """Against the fastest of the work's peers."""
    ours, cost = bench.fitted(work, X, k)
    runs = {peer: bench.fitted(peer, X, k) for peer in PEERS[work]}
    peer = min(runs, key=runs.get)
    theirs, their_cost = runs[peer]
    against = (
        f"{peer}; Shoal's cost is {cost / their_cost:.4f} of it"
        if cost > 0 or work == "em"
        else peer
    )
    report(
        f"Array, {work}, {size(len(X))} x {X.shape[1]}" + f", k {k}" * (k > 2),
        ours,
        against,
        theirs,
        target,
    )


def kmeans(bench):
    on_array(bench, "kmeans", blobs(10_000, 16, 64), 64)
    for rows, axes, k in ((MILLION, 16, 64), (2 * MILLION, 2, 100), (200_000, 384, 64)):
        on_array(bench, "kmeans", blobs(rows, axes, k), k, "2x")


def models(bench):
    on_array(bench, "em", blobs(5000, 8, 16), 16)
    on_array(bench, "em", blobs(200_000, 8, 16), 16, "10x")
    for rows in (10_000, 20_000):
        on_array(bench, "pam", blobs(rows, 8, 20), 20, "2x; cost 1.005")
    on_array(bench, "kmodes", categories(2000), 10)
    on_array(bench, "kmodes", categories(50_000), 10, "50x")


def birch(bench):
    on_array(bench, "birch", towns(20_000), 100)
    on_array(bench, "birch", towns(MILLION), 100, "2x; cost 1")
    on_array(bench, "birch", blobs(MILLION, 16, 64), 64, "2x; cost 1")


def clarans(bench):
    """The engine alone, since only a table's run takes a sample of a given size."""
    if "SHOAL_TEST_DATA" not in os.environ:
        return
    from shoal.engine.blocks import Block
    from shoal.engine.features import Space
    from shoal.engine.task import Task
    from shoal.engine.workspace import Workspace
    from shoal.storage.sources import LooseRows

    path = Path(os.environ["SHOAL_TEST_DATA"], "benchmarks/birch1.csv.gz")
    X, space, costs = np.loadtxt(path, delimiter=",", skiprows=1)[:, :2].copy(), Space(2), {}

    def run(sample):
        asked = shoal.CLARANS(n_clusters=20, max_neighbor=5000, exact=sample is None)
        with Workspace() as workspace:
            source = LooseRows.of_blocks(workspace, space, [Block(X)], len(X))
            costs[sample] = asked.cluster(Task(workspace, space, source, 0, sample)).facts["cost"]

    ours, theirs = (min(timed(lambda n=n: run(n)) for _ in range(3)) for n in (1024, None))
    against = f"All 100,000 rows; the sample's cost is {costs[1024] / costs[None]:.4f} of it"
    report("CLARANS, 1,024 rows of `birch1`, k 20", ours, against, theirs, "20x; cost 1.03")


def flags(options):
    return [
        word
        for name, value in options.items()
        for word in (
            f"--{name.replace('_', '-')}",
            value if isinstance(value, str) else json.dumps(value),
        )
    ]


def as_commands(bench, work, peer, k, tables, times=2):
    def compare(X, kind):
        db, (name, options) = bench.database(kind), fitters.shoal_options(work, X, k)
        words = ["--columns", bench.load(db, "wide", X), *flags(options)]
        theirs = bench.best(
            db,
            lambda: run_measured([*CONTESTANTS, "fit_script", db.url, "wide", peer, k]),
            lambda: db.sql("DROP TABLE IF EXISTS peer"),
            times,
        )
        ours = bench.first_run(db, "wide", words, 2, f"run {getattr(shoal, name).name}")
        report(f"{kind}, {work}, {size(len(X))} x {X.shape[1]}", ours, f"ADBC + {peer}", theirs)
        db.sql("DROP TABLE wide", "DROP TABLE peer")

    for X, kind in product(tables, KINDS):
        compare(X, kind)


def model_commands(bench):
    as_commands(
        bench, "kmeans", "scikit-learn, float32", 64, [blobs(n, 16, 64) for n in (10_000, MILLION)]
    )
    as_commands(bench, "em", "scikit-learn EM", 16, [blobs(n, 8, 16) for n in (5000, 200_000)])
    as_commands(bench, "pam", "`kmedoids`, float32", 20, [blobs(n, 8, 20) for n in (2000, 20_000)])
    as_commands(bench, "birch", "`betula-cluster`", 100, [towns(20_000), towns(MILLION)])
    as_commands(bench, "kmodes", "`kmodes`", 10, [categories(2000), categories(50_000)])


def model_budget(bench):
    for make, works in (
        (lambda n: blobs(n, 8, 16), ("kmeans", "em", "birch")),
        (categories, ("kmodes",)),
    ):
        for kind in KINDS:
            db = bench.database(kind)
            options = f"--columns {bench.load(db, 'wide', make(10 * MILLION))} -k 16 --memory "
            for work in works:
                ample = bench.first_run(db, "wide", options + "8GB", 1, f"run {work}")
                db.sql("CREATE TABLE ample AS SELECT * FROM r")
                tight = bench.first_run(db, "wide", options + "128MB", 1, f"run {work}")
                same = db.column("SELECT count(*) FROM r JOIN ample USING (id, cluster)")
                assert same == [10 * MILLION], "the budget changed the labels"
                db.sql("DROP TABLE ample")
                name = f"{kind}, {work}, 10M rows, 128MB"
                report(name, tight, "Shoal, 8GB; the same labels", ample, "428 MB")
            db.sql("DROP TABLE wide")
