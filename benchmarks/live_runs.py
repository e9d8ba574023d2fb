"""Watched DBSCAN: how soon a label shows, what a batch costs, and when a full run is quicker."""

import statistics
import time
from unittest.mock import patch

import numpy as np

import shoal
from benchmarks.bench import KINDS, note, report, size, timed
from benchmarks.workloads import towns
from tests.databases import SHOAL
from tests.measure import run_measured

MILLION = 10**6
OPTIONS = {"columns": "x,y", "eps": 0.1, "min_samples": 10}


class Table:
    """A watched table of towns. New rows come from the same towns as the old ones."""

    def __init__(self, bench, kind, rows, spare=100_000):
        self.db, self.rows, self.rng = bench.database(kind), rows, np.random.default_rng(1)
        self.points, self.used = towns(rows + spare), rows
        self.ids = iter(self.rng.permutation(rows).tolist())
        shoal.connect(self.db.url).uninstall()
        self.db.sql(
            "DROP TABLE IF EXISTS live", *["PRAGMA journal_mode = WAL"] * (kind == "SQLite")
        )
        bench.load(self.db, "live", self.points[:rows])
        self.result = shoal.connect(self.db.url).cluster("live", "dbscan", name="r", **OPTIONS)
        self.unwatched = min(timed(self.result.refresh) for _ in range(2))
        self.result.watch()
        self._bench = bench

    def new(self, count):
        self.used += count
        ids = range(self.used - count, self.used)
        return list(zip(ids, *self.points[self.used - count : self.used].T.tolist(), strict=True))

    def change(self, inserts=0, updates=0, deletes=0):
        """In statements that are small enough to be logged."""
        for _, x, y in self.new(updates):
            self.db.sql(f"UPDATE live SET x = {x}, y = {y} WHERE id = {next(self.ids)}")
        for at in range(0, max(inserts, deletes), 10_000):
            self.db.insert("live", self.new(max(0, min(10_000, inserts - at))))
            if gone := [next(self.ids) for _ in range(min(10_000, deletes - at))]:
                self.db.sql(f"DELETE FROM live WHERE id IN ({','.join(map(str, gone))})")

    def refreshed(self, times=5, mode="incremental", **counts):
        """The median time of a refresh in this process."""
        results = []
        for _ in range(times):
            self.change(**counts)
            if times == 1:
                self._bench.settle(self.db)
            results.append(timed(self.result.refresh))
            assert mode in (None, self.result.mode)
        return sorted(results)[times // 2]

    def in_full(self):
        self._bench.settle(self.db)
        return timed(lambda: self.result.refresh(full=True))

    def latency(self):
        """From an insert's commit until its label can be read, beside a worker."""
        waits = []
        with self.db.start("worker") as worker:
            for row in self.new(43):
                self.db.sql(f"INSERT INTO live VALUES {row}")
                start = time.perf_counter()
                while not self.db.sql(f"SELECT 1 FROM r WHERE id = {row[0]}"):
                    time.sleep(0.002)
                waits.append(time.perf_counter() - start)
                time.sleep(self.rng.uniform(0.1, 0.3))
            worker.terminate()
        return statistics.median(waits[3:]), max(waits[3:])

    def end(self):
        shoal.connect(self.db.url).uninstall()
        self.db.sql(
            "DROP TABLE live", *["PRAGMA journal_mode = DELETE"] * (not self.db.is_postgres)
        )


def live(bench):
    mixed = {"inserts": 334, "updates": 333, "deletes": 333}
    for kind in KINDS:
        small = Table(bench, kind, MILLION).refreshed(**mixed)
        table = Table(bench, kind, 10 * MILLION)
        work = f"{kind}, watched, 10M rows"
        full, batch = table.in_full(), table.refreshed(**mixed)
        report(f"{work}, full refresh", full, "Shoal, unwatched", table.unwatched)
        report(f"{work}, 1,000 mixed changes", batch, "Shoal, unwatched", table.unwatched, "10x")
        report(f"{work}, 1,000 mixed changes", batch, "Shoal, the same in 1M rows", small, "0.5x")
        table.change(**mixed)
        command = [*SHOAL, "refresh", table.db.url, "r"]
        report(f"{work}, 1,000 mixed changes, whole command", run_measured(command))
        report(f"{work}, unchanged, whole command", min(run_measured(command) for _ in range(3)))
        median, most = table.latency()
        note(f"{work}, commit to label", f"{median:.3f} s; at most {most:.3f} s", "0.25 s")
        table.end()


def break_even(bench):
    """Half of the changes are deletes. First as Shoal chooses, and then always in place."""
    for kind in KINDS:
        table = Table(bench, kind, MILLION, spare=MILLION)
        table.refreshed(2, inserts=2000, deletes=2000)
        for share in (0.005, 0.01, 0.02, 0.05, 0.1, 0.25):
            counts = dict.fromkeys(("inserts", "deletes"), int(share * MILLION / 2))
            work = f"{kind}, {share:.1%} of {size(MILLION)} rows changed"
            table.change(**counts)
            full, chosen = table.in_full(), table.refreshed(1, None, **counts)
            report(f"{work}: {table.result.mode}", chosen, "Shoal, `--full`", full, "0.83x")
            if table.result.mode == "full":
                with patch.dict("shoal.jobs.increment._SHARES", postgres=1, sqlite=1):
                    forced = table.refreshed(1, None, **counts)
                report(f"{work}: forced {table.result.mode}", forced, "Shoal, `--full`", full)
        table.end()


def incdbscan(bench):
    from incdbscan import IncrementalDBSCAN

    points, peer = towns(25_000), IncrementalDBSCAN(eps=0.1, min_pts=10)
    peer.insert(points[:20_000])
    batches = np.split(points[20_000:23_000], 3)
    inserts = sorted(timed(lambda b=b: peer.insert(b)) for b in batches)[1]
    deletes = sorted(timed(lambda b=b: peer.delete(b)) for b in np.split(points[:3000], 3))[1]
    for kind in KINDS:
        table = Table(bench, kind, 20_000, spare=5000)
        table.refreshed(1, inserts=10, deletes=10)
        for what, theirs, target in (("inserts", inserts, "20x"), ("deletes", deletes, "5x")):
            ours = table.refreshed(3, **{what: 1000})
            report(f"{kind}, 1,000 {what} among 20,000", ours, "PyPI `incdbscan`", theirs, target)
        table.end()
