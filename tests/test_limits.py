"""Past a stated limit on groups, a job or a value, a refusal is quick and clear."""

import pytest

import shoal
from shoal.engine import grouping


@pytest.mark.parametrize("algorithm", ["kmeans", "clique"])
def test_groups(lite, monkeypatch, algorithm):
    monkeypatch.setattr(grouping, "MOST_GROUPS", 4)
    lite.table("t", "id integer PRIMARY KEY, g, x", [(i, i % 4, i) for i in range(40)])
    assert shoal.connect(lite.url).cluster("t", algorithm, columns="x", group_by="g").rows == 40
    with pytest.raises(shoal.InputError, match="at most 4 of them"):
        shoal.connect(lite.url).cluster("t", algorithm, columns="x", group_by="id")


def test_a_request(db):
    connection, table = shoal.connect(db.url), f"shoal{'.' if db.is_postgres else '_'}requests"
    connection.install()
    options = '{"where": "' + " " * (17 << 20) + '"}'
    db.sql(f"INSERT INTO {table}(source, algorithm, options) VALUES ('t', 'dbscan', '{options}')")
    assert connection.work(once=True)["failed"] == 1
    assert db.column(f"SELECT error FROM {table}") == ["the options may take at most 16 MB"]


def test_a_job_file(lite, tmp_path):
    lite.points([1])
    (path := tmp_path / "jobs.toml").write_text("#" * (17 << 20))
    with pytest.raises(shoal.InputError, match="at most 16 MB"):
        shoal.connect(lite.url).apply(path)


def test_a_kept_value(db):
    db.table("t", "id integer PRIMARY KEY, x real, note text", [(1, 1, "a"), (2, 2, "a" * 2**25)])
    assert db.cluster(columns="x", keep="note").rows == 2
    db.sql("UPDATE t SET note = note || 'a'")
    with pytest.raises(shoal.InputError, match="'note' has a value of over 32 MB in row 2"):
        db.cluster(columns="x", keep="note")
