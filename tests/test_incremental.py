"""A watched DBSCAN equals a full run after any changes: labels, ids, figures and history."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import shoal
from shoal.storage.live import build, editor
from shoal.storage.live.ledger import Cargo, Ledger
from shoal.storage.live.region import Region
from tests import oracle
from tests.test_worker import own

SHAPES = {
    "plain": {"columns": "x,y", "eps": 1.5},
    "line": {"columns": "x", "eps": 1, "min_samples": 2},
    "weights and groups": {"columns": "x,y", "eps": 2, "weight": "w", "group_by": "g"},
    "globe": {"lon": "x", "lat": "y", "eps": "170km", "group_by": "g"},
    "text key": {"columns": "x,y", "eps": 1.5, "key": "tag,g2", "keep": "w", "where": "y <> 3"},
    "scaled": {"columns": "x,y,w,id", "eps": 1.3, "scale": "standard", "missing": "mean"},
}
COLUMNS = "id integer PRIMARY KEY, x float8, y float8, w float8, g text, tag text, g2 integer"


@pytest.fixture
def tiny_pages(monkeypatch):
    monkeypatch.setattr(Cargo, "page_rows", 3)
    for module in (build, editor):
        monkeypatch.setattr(module, "DISTRICT_PAGES", 3)
    monkeypatch.setattr("shoal.engine.portals._LEAST_PIECE", 2)


class Twins:
    """`r` is watched, and `full` is the same clustering, refreshed in full."""

    def __init__(self, db, rng, options, rows, side=14):
        self.db, self.rng, self.side, self.next = db, rng, side, 0
        self.options = {"min_samples": 4} | options
        db.table("t", COLUMNS)
        self.insert(rows)
        self.watched, self.full = (
            shoal.connect(db.url).cluster("t", "dbscan", name=name, **self.options)
            for name in ("r", "full_r")
        )
        self.watched.watch()
        self.full.refresh()
        self.modes = []

    def place(self):
        if self.rng.random() < 0.03:
            return None, 1
        return self.rng.integers(self.side, size=2).tolist()

    def insert(self, count):
        rng, ids = self.rng, range(self.next, self.next + count)
        extras = ([rng.choice([0, 0.5, 1, 3]).item(), [None, "a", "b"][i % 3]] for i in ids)
        rows = [
            [i, *self.place(), *e, f"k{i // 2}", i % 2] for i, e in zip(ids, extras, strict=True)
        ]
        self.db.insert("t", rows)
        self.next += count

    def some(self, count):
        ids = self.db.column("SELECT id FROM t ORDER BY id")
        return self.rng.permutation(ids)[:count].tolist()

    def delete(self, count):
        self.db.sql(f"DELETE FROM t WHERE id IN ({','.join(map(str, [-1, *self.some(count)]))})")

    def update(self, count):
        for row in self.some(count):
            x, y = self.place()
            change = self.rng.choice([f"x = {x or 'NULL'}, y = {y}", "w = 2", "g = 'a'", "x = x"])
            self.db.sql(f"UPDATE t SET {change} WHERE id = {row}")

    def check(self):
        db, key = self.db, self.options.get("key", "id")
        ours, theirs = self.watched.refresh(), self.full.refresh()
        self.modes.append(ours.mode)
        for fact in ("rows", "clusters", "noise", "skipped"):
            assert getattr(ours, fact) == getattr(theirs, fact)
        labels, expected = (db.sql(f"SELECT * FROM {v} ORDER BY {key}") for v in ("r", "full_r"))
        assert labels == expected
        clusters = (db.sql(f"SELECT * FROM {v}_clusters ORDER BY 1") for v in ("r", "full_r"))
        for row, other in zip(*clusters, strict=True):
            assert row == pytest.approx(other, abs=1e-9)
        if ours.mode != "unchanged":
            assert ours.history()[-1]["events"] == theirs.history()[-1]["events"]
        if self.options == {"min_samples": 4} | SHAPES["plain"]:
            rows = db.sql("SELECT x, y, cluster, core FROM t JOIN r USING (id) WHERE x IS NOT NULL")
            labels, core = (
                oracle.dbscan([row[:2] for row in rows] or np.empty((0, 2)), 1.5, 4)
                if rows
                else ([], [])
            )
            assert oracle.same_partition([row[2] for row in rows], list(labels))
            assert [row[3] for row in rows] == list(core)

    def end(self):
        shoal.connect(self.db.url).uninstall()
        self.db.sql("DROP TABLE t")


@pytest.mark.usefixtures("tiny_pages")
def test_any_sequence_of_changes(db):
    modes = []

    class Table(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.twins = Twins(db, np.random.default_rng(len(modes)), SHAPES["plain"], 50, side=12)

        @rule(counts=st.tuples(*[st.sampled_from([0, 0, 1, 2, 5, 20])] * 3))
        def write(self, counts):
            twins = self.twins
            for change, count in zip(
                (twins.delete, twins.update, twins.insert), counts, strict=True
            ):
                change(count)

        @rule(low=st.integers(0, 11), axis=st.sampled_from("xy"))
        def cut_across(self, low, axis):
            db.sql(f"DELETE FROM t WHERE {axis} = {low}")

        @rule(step=st.integers(1, 3))
        def renumber(self, step):
            db.sql(f"UPDATE t SET id = -1 - id WHERE id % 5 = {step}")

        @invariant()
        def equals_a_full_run(self):
            self.twins.check()

        def teardown(self):
            modes.extend(self.twins.modes)
            self.twins.end()

    run_state_machine_as_test(Table, settings=settings(max_examples=4, stateful_step_count=10))
    assert modes.count("incremental") > len(modes) / 2


@pytest.mark.usefixtures("tiny_pages")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.thinned
def test_every_option(db, shape):
    twins = Twins(db, np.random.default_rng(1), SHAPES[shape], 20 if shape == "line" else 150)
    for step in range(8):
        twins.delete([1, 12, 0, 5][step % 4])
        twins.update([2, 3][step % 2])
        twins.insert([0, 9, 14][step % 3])
        twins.check()
    assert "full" not in twins.modes


@pytest.mark.usefixtures("tiny_pages")
def test_a_batch_that_does_not_fit_is_taken_in_turns(lite, monkeypatch):
    twins, sizes, start = (
        Twins(lite, np.random.default_rng(2), SHAPES["plain"], 1100, 60),
        [],
        Region.__init__,
    )

    def cramped(self, *arguments):
        start(self, *arguments)
        self._room = 600 if len(self.arrived) + len(self.gone) > 4 else self._room
        sizes.append(len(self.arrived) + len(self.gone))

    monkeypatch.setattr(Region, "__init__", cramped)
    monkeypatch.setattr("shoal.jobs.increment._MOST_PASSES", 100)
    for _ in range(4):
        twins.delete(60)
        twins.update(30)
        twins.insert(60)
        twins.check()
    assert set(twins.modes) == {"incremental"}
    assert min(sizes) < max(sizes) / 3


def test_a_delete_splits(db):
    db.points(range(9))
    result = db.cluster(min_samples=3).watch()
    db.sql("DELETE FROM t WHERE x = 4")
    assert (result.refresh().mode, db.labels()) == ("incremental", [0] * 4 + [1] * 4)
    assert db.column("SELECT id FROM r WHERE NOT core ORDER BY id") == [0, 3, 5, 8]
    db.sql("INSERT INTO t VALUES (4, 4)")
    assert (result.refresh().mode, db.labels()) == ("incremental", [0] * 9)
    assert (result.refresh().mode, result.changes) == ("unchanged", 0)
    assert db.sql(f"SELECT event, cluster, other, size FROM {own(db, 'events')} ORDER BY run") == [
        ("birth", 0, None, 9), ("split", 1, 0, 4), ("merge", 1, 0, 4),
    ]  # fmt: skip
    assert db.column(f"SELECT mode FROM {own(db, 'runs')} WHERE name = 'r' ORDER BY run") == [
        "full", "full", "incremental", "incremental",
    ]  # fmt: skip


def test_one_delete_splits_four_ways_and_a_border_row_changes_sides(db):
    arms = [
        (s * i * a, s * i * (1 - a)) for a in (0, 1) for s in (1, -1) for i in range(1, 5 + a + s)
    ]
    db.points(
        [(0, 0), *arms, (20, 0), (20.5, 0), (21, 0), (21.8, 0), (22.7, 0), (23, 0), (23.5, 0)]
    )
    result = db.cluster(columns="x,y", min_samples=3).watch()
    db.sql("DELETE FROM t WHERE id = 0")
    assert (result.refresh().mode, result.clusters) == ("incremental", 5)
    db.sql("DROP TABLE t")
    db.points([0, 0.1, 0.2, 1, 1.95, 2.9, 3.8, 3.85, 3.9])
    result = db.cluster(min_samples=4, name="s").watch()
    assert db.labels("s") == [0] * 5 + [1] * 4
    db.sql("DELETE FROM t WHERE x = 0")
    db.sql("DELETE FROM t WHERE x = 0.1")
    assert (result.refresh().mode, db.labels("s")) == ("incremental", [-1, -1] + [1] * 5)


@pytest.fixture
def reads(monkeypatch):
    """Counts the rows that come out of a ledger's pages and sketches."""
    counts, read = [], Ledger.read

    def counted(*arguments):
        for entries, pages in read(*arguments):
            counts.append(len(pages))
            yield entries, pages

    monkeypatch.setattr(Ledger, "read", counted)
    return counts


@pytest.mark.parametrize("width", [0.0, 6.0])
def test_a_ring_that_is_cut_is_not_walked(lite, reads, width):
    rng, rows = np.random.default_rng(0), 200_000
    radius = rows / (2 * np.pi * 8 * max(width, 1))
    angles, radii = np.arange(rows) * 2 * np.pi / rows, radius + rng.uniform(0, width, rows)
    lite.points(np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]))
    result = lite.cluster(columns="x,y", min_samples=4).watch()
    lite.sql("DELETE FROM t WHERE x > 0 AND y BETWEEN 0 AND 2.5")
    assert (result.refresh().mode, result.clusters) == ("incremental", 1)
    assert sum(reads) < rows / 8

    reads.clear()
    lite.sql(f"DELETE FROM t WHERE x > 0 AND y BETWEEN {radius / 8} AND {radius / 8 + 2.5}")
    assert (result.refresh().mode, result.clusters) == ("incremental", 2)
    assert sum(reads) < rows / 4
    between = f"x > 0 AND y BETWEEN 0 AND {radius / 8}"
    assert set(lite.sql(f"SELECT {between}, cluster FROM t JOIN r USING (id)")) == {(0, 0), (1, 1)}


def test_a_merge_rewrites_no_member(pg):
    pg.points([*range(3000), *range(3001, 5000)])
    result = pg.cluster().watch()
    (table,) = pg.column(
        "SELECT oid::regclass::text FROM pg_class WHERE relname ~ '^labels_[0-9a-f]+$'"
    )
    pg.sql("INSERT INTO t VALUES (-1, 3000)")
    assert (result.refresh().mode, set(pg.labels())) == ("incremental", {0})
    assert sorted(pg.column(f"SELECT count(*) FROM {table} GROUP BY xmin::text")) == [1, 4999]
    assert result.predict([[4000.5], [-5]]).tolist() == [0, -1]


def test_a_dense_cluster_is_not_walked(lite, reads):
    lite.points(np.indices((400, 500)).reshape(2, -1).T / 1000)
    result = lite.cluster(columns="x,y", min_samples=5).watch()
    lite.sql("DELETE FROM t WHERE id IN (0, 100250)", "INSERT INTO t VALUES (-1, 0.1005, 0.3)")
    assert (result.refresh().mode, result.clusters, result.noise) == ("incremental", 1, 0)
    assert sum(reads) < 10_000
