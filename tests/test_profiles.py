"""Profiles against the database's own aggregates, and rules run as SQL."""

import json

import numpy as np
import pytest

import shoal


def customers(db, rows=900, key="id integer PRIMARY KEY"):
    rng = np.random.default_rng(0)
    kinds = np.searchsorted([0.6, 0.97], rng.random(rows))
    X = rng.standard_normal((rows, 2)) + np.array([[0, 0], [9, 0], [0, 30]])[kinds]
    towns = np.where(rng.random(rows) < 0.8, np.array(["Aix", "O'Fallon", "Ys"])[kinds], "Ys")
    listed = [
        (i, *X[i].tolist(), str(towns[i]), f"2024-0{1 + kinds[i]}-{1 + i % 28:02}", i % 7 or None)
        for i in range(rows)
    ]
    db.table("t", f"{key}, x float8, y float8, town text, joined date, w integer", listed)
    return shoal.connect(db.url)


def test_the_relations_agree_with_sql(db):
    options = {"columns": "x,y", "k": 3, "name": "r", "weight": "w", "describe": "town,joined"}
    result = customers(db).cluster("t", "kmeans", **options)
    joined = "FROM t JOIN r USING (id) WHERE cluster >= 0"
    sums = "sum(w * x) / sum(w), sum(w * x * x) / sum(w)"
    expected = np.array(db.sql(f"SELECT {sums} {joined} GROUP BY cluster ORDER BY cluster"))
    found = db.sql("SELECT mean, spread FROM r_profile WHERE attribute = 'x' ORDER BY cluster")
    assert np.allclose([(mean, spread**2 + mean**2) for mean, spread in found], expected)
    share = "1.0 * sum(CASE WHEN town = 'Aix' THEN w END) / sum(w)"
    (shares,) = db.sql("SELECT mean, overall_mean FROM r_profile WHERE value = 'Aix'")
    expected = [db.column(f"SELECT {share} {joined} {more}")[0] for more in ("AND cluster = 0", "")]
    assert shares == pytest.approx(list(map(float, expected)))
    assert db.column("SELECT DISTINCT kind FROM r_profile WHERE attribute = 'joined'") == ["time"]

    rules = db.sql('SELECT cluster, rule, coverage, "precision", typical FROM r_rules')
    assert len(rules) == 3
    for cluster, rule, coverage, precision, typical in rules:
        own = f"cluster = {cluster}"
        hits, size, met = (
            db.column(f"SELECT sum(w) {joined} AND {c}")[0]
            for c in (f"{own} AND {rule}", own, rule)
        )
        assert (coverage, precision) == pytest.approx((hits / size, hits / met))
        assert min(coverage, precision) > 0.95
        nearest = db.column(f"SELECT id FROM r WHERE {own} ORDER BY distance LIMIT 3")
        assert json.loads(typical) == nearest
    assert result.profiles()[2]["distinctive"][0] == "y"


def test_the_relations_follow_the_result(db, command):
    connection = customers(db)
    connection.install()
    before = db.relations()
    result = db.cluster(columns="x,y", min_samples=5, describe="town").watch()
    db.sql("CREATE VIEW mine AS SELECT * FROM r_profile WHERE cluster = 0 AND attribute = 'town'")
    result.refresh()
    db.sql("UPDATE t SET town = 'New' WHERE x < 5")
    assert (result.refresh().mode, db.column("SELECT value FROM mine")) == ("unchanged", ["New"])
    db.sql("DELETE FROM t WHERE y > 20")
    assert connection.work(once=True)["done"] == 1
    assert db.column("SELECT cluster FROM r_rules ORDER BY 1") == [-1, 0, 1]
    db.sql("DROP VIEW mine")
    result.drop()
    assert db.relations() == before
    db.sql("CREATE TABLE r_rules (a integer)")
    assert (
        "Shoal did not create it"
        in command("run dbscan DB t --columns x --profile --name r", db).err
    )


@pytest.mark.parametrize("key", ["id integer PRIMARY KEY", "id text PRIMARY KEY", "id integer"])
@pytest.mark.thinned
def test_a_sample_keeps_small_clusters_whole(db, new_db, monkeypatch, key):
    customers(db, 6000, key)
    db.sql("CREATE VIEW v AS SELECT * FROM t")
    store = new_db("sqlite" if db.is_postgres else "postgres")
    result = shoal.connect(db.url, store=store.url).cluster(
        "t" if "KEY" in key else "v", "kmeans", columns="x,y", k=3, name="r", keep="town"
    )
    whole = result.profiles(describe="town")
    monkeypatch.setattr("shoal.jobs.sample.MOST_ROWS", 1000)
    for exact, sampled in zip(whole, result.profiles(describe="town"), strict=True):
        is_small = exact["size"] < 500 and "KEY" in key
        assert exact["examined"] == exact["size"]
        assert sampled["examined"] == pytest.approx(exact["size"] / (1 if is_small else 6), rel=0.4)
        ours, theirs = ({f["attribute"]: f for f in p["findings"][::-1]} for p in (sampled, exact))
        assert ours["y"]["mean"] == pytest.approx(theirs["y"]["mean"], abs=0.4)
        assert ours["y"]["overall_mean"] == pytest.approx(theirs["y"]["overall_mean"], abs=0.3)
        assert ours["town"]["value"] == theirs["town"]["value"]


def test_show_gives_top_terms_and_does_without_the_source(db, command):
    texts = [
        f"My {thing} is late, {i}" for i in range(20) for thing in ("Card PIN", "refund money")
    ]
    db.table("t", "id integer PRIMARY KEY, s text", enumerate(texts))
    command("run kmeans DB t --text s -k 2 --name r", db)
    found = command("show DB r --json", db).json["profiles"]
    terms = sorted(sorted(f["value"] for f in each["findings"][:2]) for each in found)
    assert terms == [["card", "pin"], ["money", "refund"]]
    assert "s HAS 'card'  (coverage 100%, precision 100%)" in command("show DB r", db).out
    assert "did you mean 's'" in command("show DB r --describe ss", db).err
    db.sql("DROP TABLE t")
    assert "No profiles: there is no table" in command("show DB r", db).out


def test_frames_and_the_notebook_display(db):
    db.table("t", 'id integer PRIMARY KEY, "<x>" float8', enumerate([0, 1, None, 9]))
    result = db.cluster(columns="<x>")
    assert result.to_arrow().sort_by("id")["cluster"].to_pylist() == [0, 0, None, -1]
    assert result.to_polars("clusters")["<x>_max"].to_list() == [1]
    assert str(result.to_pandas()["cluster"].dtype) == "Int64"
    assert "<td>&lt;x&gt;_centre</td>" in result._repr_html_()
    with pytest.raises(shoal.InputError, match="has no 'tree'"):
        result.to_pandas("tree")


def test_profiles_never_replace_a_table_of_the_users(db):
    db.points([0, 1, 5], "q_rules")
    with pytest.raises(shoal.InputError, match="would replace the source"):
        db.cluster("q_rules", name="q", profile=True, overwrite=True)
    result = db.cluster("q_rules", profile=True).watch()
    db.sql("DROP TABLE r_rules", "CREATE TABLE r_rules AS SELECT 7 AS mine")
    with pytest.raises(shoal.InputError, match="Shoal did not create it"):
        result.refresh()
    result.drop()
    assert db.sql("SELECT * FROM r_rules") == [(7,)]
