"""Promise 5: peak memory is at most the budget and 300 MB, for any row count and density."""

import json

import pytest

from tests.databases import SHOAL
from tests.effort import IS_FULL, only_in_full
from tests.measure import run_measured

BUDGET, ALLOWANCE = 16, 300
SCALE = 2 if IS_FULL else 1


def fill(db, rows, columns):
    """Table t, with columns computed from the row's number i."""
    numbers = f"generate_series(0::bigint, {rows - 1}) AS n(i)" if db.is_postgres else "n"
    prefix = f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {rows})"
    prefix = "" if db.is_postgres else prefix
    db.sql(f"CREATE TABLE t AS {prefix} SELECT i AS id, {columns} FROM {numbers}")


def measured(db, command, *arguments):
    """The facts of a command that stayed inside the budget."""
    words = [*SHOAL, *command.split(), db.url, *arguments, "--memory", f"{BUDGET}MB", "--json"]
    outcome = run_measured(words)
    assert outcome.megabytes <= BUDGET + ALLOWANCE
    return json.loads(outcome.output)


def run(db, *arguments):
    return measured(db, "run dbscan", "t", "--key", "id", "--name", "r", *arguments)


def test_one_neighbourhood_of_the_whole_table(db):
    fill(db, 200_000, "i / 500 * 0.001 AS x, i % 500 * 0.001 AS y")
    facts = run(db, "--columns", "x,y", "--eps", 1, "--min-samples", 5)
    assert (facts["clusters"], facts["noise"]) == (1, 0)
    assert db.sql("SELECT size, core_rows, locations FROM r_clusters") == [(200_000,) * 3]


@pytest.mark.thinned("postgres")
def test_a_count_that_needs_every_tile(db):
    fill(db, 150_000, "i % 2 * 0.9 AS x")
    db.sql("INSERT INTO t VALUES (-1, 1.8)")
    run(db, "--columns", "x", "--eps", 1, "--min-samples", 150_001)
    assert db.sql("SELECT size, core_rows, locations FROM r_clusters") == [(150_001, 75_000, 3)]


@pytest.mark.thinned("sqlite")
def test_very_many_clusters_and_groups(db):
    groups = 600_000 * SCALE
    fill(db, 2 * groups, "i % 2 AS x, i * 0.0 AS y, i / 2 * 7919 % 1200007 AS g")
    assert (
        run(db, "--columns", "x,y", "--group-by", "g", "--eps", 1, "--min-samples", 2)["clusters"]
        == groups
    )
    db.sql("DELETE FROM t WHERE id < 10")
    kept = db.sql("SELECT id, cluster FROM r WHERE id BETWEEN 10 AND 99 ORDER BY id")
    assert measured(db, "refresh", "r")["clusters"] == groups - 5
    assert db.sql("SELECT id, cluster FROM r WHERE id < 100 ORDER BY id") == kept


@pytest.mark.thinned("sqlite")
def test_wide_values(db):
    filler = "repeat('n', 100000)" if db.is_postgres else "printf('%.100000c', 'n')"
    fill(db, 4000, f"i AS x, {filler} AS note")
    assert (
        run(db, "--columns", "x", "--group-by", "note", "--eps", 1, "--min-samples", 2)["noise"]
        == 0
    )
    assert db.sql("SELECT length(note) FROM r WHERE id = 7") == [(100_000,)]


@pytest.mark.parametrize("kind", ["rtree", "gridfile", "metric"])
@pytest.mark.thinned("postgres-rtree")
def test_building_an_index_and_clustering_from_it(db, kind):
    rows = 500_000 if kind == "metric" else 1_500_000 * SCALE
    fill(db, rows, "i * 7919 % 2000 AS x, i / 2000 AS y")
    made = measured(db, "index create", "t", "--columns", "x,y", "--key", "id", "--kind", kind)
    facts = run(db, "--columns", "x,y", "--eps", "1", "--min-samples", "3")
    assert (made["rows"], facts["index"], facts["clusters"]) == (rows, made["name"], 1)


@only_in_full
def test_a_sample_and_grid_clustering(lite):
    fill(lite, 3_000_000, "i * 7919 % 2000 AS x, i / 2000 AS y")
    facts = run(lite, "--columns", "x,y", "--eps", "2", "--min-samples", "3", "--sample", "9000")
    assert (facts["clusters"], facts["noise"]) == (1, 0)
    assert measured(lite, "run grid", "t", "--columns", "x,y")["clusters"] == 1


@pytest.mark.parametrize(
    "options",
    ["kmeans", "em --probabilities --where id<200000 -k 60 --max-iter 1", "kmodes", "birch"],
)
@pytest.mark.thinned("kmeans", "birch")
def test_methods_of_k_clusters(lite, options):
    fill(lite, 1_000_000 * SCALE, "i % 5 * 10 + i % 7 * 0.1 AS x, i % 3 AS y, i % 11 AS z")
    method, *rest = options.split()
    facts = measured(lite, f"run {method}", "t", "--columns", "x,y,z", "-k", 5, *rest)
    assert facts["clusters"] >= 5
