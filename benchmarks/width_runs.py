"""Every method through every interface, and awkward tables, against only moving the rows."""

import json
import sys
from functools import cache, partial

import numpy as np
from threadpoolctl import threadpool_limits

import shoal
from benchmarks import workloads
from benchmarks.bench import CONTESTANTS, KINDS, print_row, report, size, timed
from tests.databases import SHOAL
from tests.measure import run_measured

SIZES = (10**4, 10**6, 10**7)
METHODS = {
    "dbscan": ("DBSCAN", {"eps": 0.2, "min_samples": 10}),
    "gdbscan": ("GDBSCAN", {"eps": 0.2, "min_weight": 10}),
    "optics": ("OPTICS", {"min_samples": 10}),
    "hdbscan": ("HDBSCAN", {"min_cluster_size": 50, "min_samples": 10}),
    "linkage": ("AgglomerativeClustering", {"n_clusters": 12}),
    "cure": ("CURE", {"n_clusters": 12}),
    "grid": ("GridClustering", {}),
    "kmeans": ("KMeans", {"n_clusters": 12}),
    "isodata": ("ISODATA", {"n_clusters": 12}),
    "pam": ("PAM", {"n_clusters": 12}),
    "clarans": ("CLARANS", {"n_clusters": 12}),
    "em": ("GaussianMixture", {"n_components": 12}),
    "kmodes": ("KModes", {"n_clusters": 12}),
    "birch": ("Birch", {"n_clusters": 12}),
    "clique": ("CLIQUE", {}),
}

# The columns of a table that is made from `base`, its key, and more options.
CORNERS = {
    "text key": ("'row-' || (id * 7919 % 1000003) AS id, x, y, z", "id", ""),
    "uuid key": ("{uuid} AS id, x, y, z", "id", ""),
    "no key": ("x, y, z", None, ""),
    "a view": (None, None, "--key id"),
    "wide rows": ("id, x, y, z, '" + "padding " * 100 + "' AS rest", "id", ""),
    "numbers as text": ("id, CAST(x AS text) AS x, CAST(y AS text) AS y, z", "id", ""),
    "heavy duplicates": ("id, round(x / 8) AS x, round(y / 8) AS y, 0 * z AS z", "id", ""),
    "10,000 groups": ("id, x, y, z, id % 10000 AS g", "id", "--group-by g"),
}


def flags(method):
    pairs = METHODS[method][1].items()
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in pairs)


def moving(bench, db, table):
    """A script that reads the rows with ADBC, and writes and indexes a label for each."""
    words = [*CONTESTANTS, "only_move", db.url, table]
    return bench.best(
        db, lambda: run_measured(words), lambda: db.sql("DROP TABLE IF EXISTS peer"), 2
    )


def width(bench):
    for rows in SIZES:
        X, table, times = workloads.trails(rows), f"trails{rows}", 1 + (rows < 10**6)
        np.save(path := bench.folder / "trails.npy", X)
        floors = []
        for db in map(bench.database, KINDS):
            bench.load(db, table, X)
            floors.append(moving(bench, db, table))
        del X
        for method in METHODS:
            fit = run_measured([sys.executable, "-m", "benchmarks.width_runs", method, path])
            options, command = f"--columns x,y,z {flags(method)}", f"run {method}"
            both = [
                bench.first_run(bench.database(k), table, options, times, command) for k in KINDS
            ]
            asked = _requested(bench, table, method)
            ours = _listed(float(fit.output), *(each.seconds for each in both), asked)
            ratio = min(
                floor.seconds / own.seconds for floor, own in zip(floors, both, strict=True)
            )
            peak = f"{max(each.megabytes for each in both):,.0f} MB"
            print_row(
                f"Width, {method}, {size(rows)} rows", ours, peak,
                "only moving the rows", _listed(*(each.seconds for each in floors)), "",
                f"{ratio:.2f}x", "",
            )  # fmt: skip
        for db in map(bench.database, KINDS):
            db.sql(f"DROP TABLE {table}")


def _listed(*seconds):
    return ", ".join(f"{each:.2g}" if each < 10 else f"{each:.0f}" for each in seconds) + " s"


def _requested(bench, table, method):
    """From a worker's start to the end of the job."""
    db = bench.database("PostgreSQL")
    shoal.connect(db.url).uninstall()
    shoal.connect(db.url).install()
    options = json.dumps({"columns": "x,y,z", "name": "r", **METHODS[method][1]})
    db.sql(f"SELECT shoal.cluster('{table}', '{method}', '{options}')")
    bench.settle(db)
    seconds = run_measured([*SHOAL, "worker", db.url, "--once"]).seconds
    assert db.column("SELECT state FROM shoal.jobs") == ["done"]
    return seconds


def corners(bench):
    for kind in KINDS:
        db = bench.database(kind)
        bench.load(db, "base", workloads.trails(10**6))

        @cache
        def plain(method, db=db):
            return bench.first_run(
                db, "base", f"--columns x,y,z {flags(method)}", 2, f"run {method}"
            )

        for corner, (columns, key, more) in CORNERS.items():
            for method in ("dbscan", "kmeans", "hdbscan"):
                _make(db, columns, key)
                options = f"--columns x,y,z {flags(method)} {more}"
                ours = bench.first_run(db, "odd", options, 1, f"run {method}")
                report(
                    f"{kind}, {method}, 1M trails, {corner}", ours, "Shoal, plain", plain(method)
                )
                db.sql(f"DROP {'TABLE' if columns else 'VIEW'} odd")
        db.sql("DROP TABLE base")


def _make(db, columns, key):
    if columns is None:
        db.sql("CREATE VIEW odd AS SELECT * FROM base")
        return
    uuid = "gen_random_uuid()" if db.is_postgres else "lower(hex(randomblob(16)))"
    select = f"SELECT {columns.format(uuid=uuid)} FROM base"
    if db.is_postgres:
        db.sql(
            f"CREATE TABLE odd AS {select}", *["ALTER TABLE odd ADD PRIMARY KEY (id)"] * bool(key)
        )
        db.sql("VACUUM (FREEZE, ANALYZE) odd")
        return
    types = {"id": "integer PRIMARY KEY" if columns.startswith("id") else "text PRIMARY KEY"}
    listed = ", ".join(f"{name} {types.get(name, '')}" for name in db.columns(f"({select})"))
    db.sql(f"CREATE TABLE odd ({listed})", f"INSERT INTO odd {select}")


def many_models(bench):
    """The peer has the rows in memory, stores nothing, and tries one start."""
    from sklearn import cluster, mixture

    db, X, groups = bench.database("PostgreSQL"), workloads.trails(10**5), 1000
    bench.load(db, "base", X)
    _make(db, f"id, x, y, z, id % {groups} AS g", "id")

    def fit_each(peer):
        with threadpool_limits(1):  # threads only slow it on so few rows
            for group in range(groups):
                peer(12).fit_predict(X[group::groups])

    for method, peer in (("kmeans", cluster.KMeans), ("em", mixture.GaussianMixture)):
        theirs = timed(partial(fit_each, peer))
        for more in ("", " --n-init 1"):
            options = f"--columns x,y,z --group-by g {flags(method)}{more}"
            ours = bench.first_run(db, "odd", options, 2, f"run {method}")
            report(f"PostgreSQL, {method}{more}, 1,000 groups of 100", ours, "scikit-learn", theirs)
    db.sql("DROP TABLE base, odd")


def write_column(bench):
    """Against a plain run, and then one UPDATE from its result."""
    for db in map(bench.database, KINDS):
        bench.load(db, "base", workloads.trails(10**6))
        options = f"--columns x,y,z {flags('kmeans')}"
        plain = bench.first_run(db, "base", options, 2, "run kmeans")
        db.sql("ALTER TABLE base ADD c bigint")
        bench.settle(db)
        update = timed(partial(db.sql, "UPDATE base SET c = cluster FROM r WHERE r.id = base.id"))
        theirs = plain._replace(seconds=plain.seconds + update.seconds)
        db.sql("DROP TABLE base")
        bench.load(db, "base", workloads.trails(10**6))
        ours = bench.first_run(db, "base", f"{options} --write-column c", 1, "run kmeans")
        work = f"{KINDS[not db.is_postgres]}, kmeans, 1M trails, --write-column"
        report(work, ours, "Shoal, and an `UPDATE`", theirs)
        db.sql("DROP TABLE base")


def real_sets(bench):
    """Each is a whole command on SQLite."""
    db = bench.database("SQLite")
    for name, X, eps in workloads.real_points():
        bench.load(db, name, X)
        times = {}
        for method in METHODS:
            options = "--columns x,y " + flags(method).replace("--eps 0.2", f"--eps {eps}")
            times[method] = bench.first_run(db, name, options, 1, f"run {method}")
        slowest, quickest = (pick(times, key=times.get) for pick in (max, min))
        report(
            f"SQLite, {name}, slowest: {slowest}",
            times[slowest],
            f"Shoal, {quickest}",
            times[quickest],
        )


if __name__ == "__main__":
    import time

    name, options = METHODS[sys.argv[1]]
    points, estimator = np.load(sys.argv[2]), getattr(shoal, name)(**options)
    estimator.fit(points[:3000])
    start = time.perf_counter()
    estimator.fit(points)
    print(time.perf_counter() - start)
