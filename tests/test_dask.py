"""Runs on a real scheduler and two worker processes give what one machine gives."""

import pickle

import numpy as np
import psycopg
import pytest
import sqlalchemy as sa

import shoal
from shoal.engine import slabs
from shoal.engine.progress import Progress
from shoal.jobs.crew import DaskCrew
from tests.dask_cluster import Cluster
from tests.server import PASSWORD

RUNS = {
    "dbscan": "dbscan --columns x,y --eps 0.05 --min-samples 8",
    "dbscan with all": "dbscan --columns x,v --eps 0.1 --group-by g --weight w --scale robust "
    "--missing mean --keep c --key u --min-weight 0.1%",
    "dbscan on the globe": "dbscan --lon x --lat y --min-samples 8 --where 'id % 3 > 0'",
    "kmeans": "kmeans --columns x,y,v -k 9 --scale standard --weight w --key u",
    "kmeans, any k": "kmeans --columns x,y -k 2..6",
    "kmeans, groups": "kmeans --columns x,y -k 3 --group-by g",
    "kmeans, empty start": "kmeans --columns x,y -k 3 --init [[0,0],[900,900],[999,999]]",
    "profiles": "kmeans --columns x,y -k 2 --describe c",
    "bisecting": "kmeans --columns x,y -k 3 --variant bisecting",
    "em": "em --columns x,y -k 4 --probabilities --max-iter 5",
    "kmodes": "kmodes --columns c,g,x -k 5 --weight w",
    "birch": "birch --columns x,y -k 6 --max-entries 200 --where 'x < 9'",
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, "debug") as running:
        yield running


@pytest.fixture
def pg(pg):
    """Group 0 is too large for one worker at 16MB. The first pages have no vector."""
    pg.sql(
        "SELECT setseed(0.5)",
        """CREATE TABLE t AS SELECT i AS id, md5(i::text) AS u, greatest(i % 70 - 60, 0) AS g,
        i % 5 * 2 + random() * random() AS x,
        CASE WHEN i % 997 > 0 THEN i % 3 + random() END AS y, 0.1 * (1 + i % 7)::float8 AS w,
        CASE WHEN i > 4000 THEN ARRAY[random(), i % 2] END AS v, chr(97 + i % 5 + i / 20000) AS c
        FROM generate_series(1, 24000) i""",
        "ALTER TABLE t ADD PRIMARY KEY (id)",
    )
    return pg


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """So that these few rows make several slabs."""
    monkeypatch.setattr(slabs, "_RUN_VALUES", 0)


def contents(db, *names):
    return [db.sql(f"SELECT * FROM {name} ORDER BY 1") for name in names]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.thinned("dbscan with all", "kmeans, groups", "em", "kmodes", "birch")
def test_results_equal_those_of_one_machine(pg, cluster, command, run):
    algorithm, options = RUNS[run].split(" ", 1)
    facts = []
    for name, more in (("one", ""), ("many", f"--dask {cluster.address} --memory 16MB")):
        found = command(f"run {algorithm} DB t {options} --name {name} {more} --json", pg).json
        facts.append(
            [found[k] for k in ("rows", "clusters", "noise", "skipped", "cost", "warnings")]
        )
        assert command(f"predict DB {name} t --into {name}_new {more}", pg).status == 0
    assert facts[0] == facts[1]
    assert facts[0][1] > 1
    for end in ("", "_clusters", "_new"):
        assert contents(pg, "one" + end) == contents(pg, "many" + end)


@pytest.mark.parametrize("algorithm", ["birch", "kmeans"])
@pytest.mark.parametrize("groups", [None, "g"])
@pytest.mark.thinned
def test_refreshes_go_on_from_the_last_model(pg, cluster, algorithm, groups):
    db, options = shoal.connect(pg.url), {"columns": "x,y", "n_clusters": 4, "group_by": groups}
    one, many = (db.cluster("t", algorithm, name=name, **options) for name in ("one", "many"))
    pg.sql("INSERT INTO t (id, g, x, y) SELECT -id, g * 3, y, x FROM t WHERE id < 900")
    one.refresh()
    many.refresh(dask=cluster.client)
    assert contents(pg, "one", "one_clusters") == contents(pg, "many", "many_clusters")
    assert one.tree == many.tree


@pytest.mark.parametrize("kind", ["rtree", "gridfile", "metric"])
@pytest.mark.thinned("rtree")
def test_indexes_are_the_same(pg, cluster, kind):
    pg.sql(
        "CREATE TABLE wide AS SELECT id, u, CASE WHEN y > 0 THEN "
        "ARRAY[x, y] || array_fill(w, ARRAY[60]) END AS v FROM t"
    )
    db, options = shoal.connect(pg.url), {"columns": "v", "kind": kind}
    options["key"] = "u" if kind == "metric" else "id"
    db.create_index("wide", name="one", **options)
    many = db.create_index("wide", name="many", dask=cluster.client, **options)
    one_state, many_state = pg.column("SELECT state::jsonb - 'following' FROM shoal.indexes")
    assert one_state == many_state  # which has a digest of every page
    assert not many.check()


def test_partitions_and_materialized_views(pg, cluster):
    pg.sql(
        "CREATE TABLE p (LIKE t) PARTITION BY RANGE (x)",
        "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (5) TO (99)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (5)",
        "INSERT INTO p SELECT * FROM t",
        "CREATE MATERIALIZED VIEW m AS SELECT * FROM t",
    )
    db, options = shoal.connect(pg.url), {"columns": "x,y", "n_clusters": 5, "key": "id"}
    for table, where in (
        ("p", "p.id > 7"),
        ("m", "extract(day from date '2020-01-02') < id"),
        ("t", "id < 0"),
    ):
        for name, dask in (("one", None), ("many", cluster.client)):
            db.cluster(table, "birch", name=table + name, where=where, dask=dask, **options)
        assert contents(pg, f"{table}one") == contents(pg, f"{table}many")


class During(Progress):
    def __init__(self, stage, action):
        self._stage, self._action, self.has_acted = stage, action, False
        self._is_due = False

    def stage(self, name, total=None):
        self._is_due = name == self._stage

    def advance(self, rows):
        if self._is_due and not self.has_acted:
            self.has_acted = True
            self._action()


@pytest.mark.parametrize(
    ("algorithm", "own"), [("dbscan", {"eps": 0.05}), ("kmeans", {"n_clusters": 30})]
)
def test_a_killed_worker_changes_nothing(pg, cluster, algorithm, own):
    """What it held is read again, as the table was."""

    def upset():
        pg.sql("UPDATE t SET x = -x WHERE id % 2 = 0", "VACUUM t")
        cluster.kill_worker()

    db, progress = shoal.connect(pg.url), During("Clustering", upset)
    db.cluster("t", algorithm, columns="x,y", name="one", **own)
    db.cluster(
        "t", algorithm, columns="x,y", name="many", dask=cluster.client, progress=progress, **own
    )
    cluster.add_workers(1)
    assert progress.has_acted
    assert contents(pg, "one", "one_clusters") == contents(pg, "many", "many_clusters")


def test_a_table_that_is_rewritten_is_not_misread(pg, cluster):
    progress = During("Clustering", lambda: (pg.sql("TRUNCATE t"), cluster.kill_worker()))
    with pytest.raises(shoal.ShoalError, match="rewritten during the run"):
        shoal.connect(pg.url).cluster(
            "t", "kmeans", columns="x,y", n_clusters=9, dask=cluster.client, progress=progress
        )
    cluster.add_workers(1)
    assert PASSWORD not in cluster.log.read_text()


def test_features_stay_with_the_workers_and_passwords_out_of_sight(pg, cluster, monkeypatch):
    pg.sql(
        "CREATE TABLE wide AS SELECT i AS id, array_fill(i % 4 + random(), ARRAY[64]) AS v "
        "FROM generate_series(1, 100000) i"
    )
    db, sizes, names, result = shoal.connect(pg.url), [], [], DaskCrew.result
    db.cluster("wide", "kmeans", columns="v", key="id", n_clusters=4, name="r")

    def counted(crew, held):
        names.append(held.key)
        sizes.append(len(pickle.dumps(found := result(crew, held))))
        return found

    monkeypatch.setattr(DaskCrew, "result", counted)
    db.clustering("r").refresh(dask=cluster.client)
    assert 0 < sum(sizes) < 0.3 * 100_000 * 64 * 8
    seen = cluster.client.run_on_scheduler(
        lambda dask_scheduler: repr(dask_scheduler.transition_log)
    )
    assert names[-1] in seen
    assert PASSWORD not in seen + cluster.log.read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optics DB t --columns x,y", "--dask runs dbscan"),
        ("dbscan DB t --columns x --eps 1 --where 'x < random()'", "only the row's columns"),
        ("dbscan DB guarded --columns x --eps 1", "row-level security"),
        ("dbscan DB seen --columns x --eps 1", "seen is neither"),
        ("dbscan DB t --columns x,y --eps 1 --missing error", "column 'y' holds NULL, NaN or"),
        ("dbscan DB t --columns x,c --eps 1", "column 'c' holds 'b' at id = 1"),
        ("dbscan DB t --columns x --eps 1 --key g", "the key is not unique"),
    ],
)
def test_refusals(pg, cluster, command, line, message):
    pg.sql(
        "CREATE VIEW seen AS SELECT * FROM t",
        "CREATE TABLE guarded (LIKE t)",
        "ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    )
    before, outcome = pg.relations(), command(f"run {line} --dask {cluster.address}", pg)
    assert (outcome.status, pg.relations()) == (2, before)
    assert message in outcome.err


def test_a_watched_clustering_is_refused(pg, cluster):
    watched = pg.cluster(columns="x", eps=1).watch()
    with pytest.raises(shoal.InputError, match="kept on one machine"):
        watched.refresh(full=True, dask=cluster.client)


def test_an_engine_gives_the_workers_its_password(pg, cluster):
    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(pg.url))
    found = shoal.connect(engine).cluster("t", "dbscan", columns="x", eps=1, dask=cluster.client)
    assert found.rows == 24_000
    assert PASSWORD not in cluster.log.read_text()


def test_a_lost_scheduler_leaves_the_last_result(pg):
    result = pg.cluster(columns="x,y", eps=0.05)
    before = pg.relations(), pg.labels()
    with Cluster(1) as doomed, pytest.raises(shoal.ShoalError, match="scheduler was lost"):
        result.refresh(dask=doomed.address, progress=During("Reading", doomed.scheduler.kill))
    assert (pg.relations(), pg.labels()) == before


def test_a_worker_is_no_scheduler(pg, cluster, command):
    worker = next(iter(cluster.client.nthreads()))
    outcome = command(f"run dbscan DB t --columns x --eps 1 --dask {worker}", pg)
    assert (outcome.status, "a scheduler's address" in outcome.err) == (2, True)


def test_sqlite_is_refused(lite):
    lite.points(np.arange(5.0))
    with pytest.raises(shoal.InputError, match="needs PostgreSQL"):
        lite.cluster(dask="tcp://127.0.0.1:1")
