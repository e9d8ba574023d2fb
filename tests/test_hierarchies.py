"""Trees and orders as results: their views, `shoal cut`, and `predict`."""

import numpy as np
import pytest
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score

import shoal
from benchmarks.workloads import towns
from tests.effort import only_in_full
from tests.test_budget import fill, measured
from tests.test_models import TRUTH, X

CUTS = {  # a run, a cut, and the run that the cut must equal
    "optics": (
        "--min-samples 8 --max-eps 0.3",
        "--eps 0.1",
        "--min-samples 8 --max-eps 0.3 --eps 0.1",
    ),
    "optics xi": ("--eps 0.1 --max-eps inf", "--xi 0.2", "--xi 0.2 --max-eps inf"),
    "hdbscan": (
        "--min-cluster-size 9",
        "--min-cluster-size 60",
        "--min-cluster-size 60 --min-samples 9",
    ),
    "hdbscan k": ("--min-cluster-size 9", "-k 4", "--min-cluster-size 9 -k 4"),
    "linkage": ("--linkage single -k 9", "--height 0.2", "--linkage single --height 0.2"),
    "linkage ward": ("--height 3", "-k 12", "-k 12"),
    "grid": ("", "-k 3", "-k 3"),
    "kmeans": ("--variant bisecting -k 9", "-k 4", "--variant bisecting -k 4"),
    "birch": ("--then linkage -k 3", "-k 5", "--then linkage -k 5"),
}


def same_clusters(db, one, other):
    mine, theirs = (np.array(db.labels(name), float) for name in (one, other))
    assert np.array_equal(np.minimum(mine, 0), np.minimum(theirs, 0), equal_nan=True)
    assert adjusted_rand_score(np.nan_to_num(mine, nan=-2), np.nan_to_num(theirs, nan=-2)) == 1


@pytest.mark.parametrize("method", CUTS)
@pytest.mark.thinned
def test_a_cut_needs_no_source_and_equals_a_run(db, command, method):
    rows = [
        (f"k{i * 7 % 900}", x, y, "ab"[i % 2], 1 + i % 3)
        for i, (x, y) in enumerate(towns(900).tolist())
    ]
    db.table(
        "t",
        "id text PRIMARY KEY, x float8, y float8, g text, w integer",
        [*rows, ("z", None, 0, "a", 1)],
    )
    first, cut, direct = CUTS[method]
    run = f"run {method.split()[0]} DB t --columns x,y --group-by g --weight w --keep w --json"
    command(f"{run} --name r {first}", db).json  # noqa: B018
    expected = command(f"{run} --name s {direct}", db).json
    db.sql("CREATE VIEW mine AS SELECT * FROM r", "ALTER TABLE t RENAME TO gone")
    facts = command(f"cut DB r {cut} --json", db).json
    assert (facts["mode"], facts["clusters"], facts["skipped"]) == ("cut", expected["clusters"], 1)
    assert facts["clusters"] >= 2
    same_clusters(db, "mine", "s")
    shown = ", ".join(db.columns("r_clusters")[1:])
    assert sorted(db.sql(f"SELECT {shown} FROM r_clusters")) == sorted(
        db.sql(f"SELECT {shown} FROM s_clusters")
    )
    assert db.sql("SELECT r.id FROM r JOIN gone t USING (id) WHERE r.g <> t.g OR r.w <> t.w") == []
    if "node" in db.columns("r") and method != "grid":
        assert (
            db.sql("SELECT id FROM r JOIN r_tree t USING (node) WHERE r.cluster <> t.cluster") == []
        )
    command("predict DB r gone --into p --json", db).json  # noqa: B018
    labels = db.labels()
    assert db.labels("p") == labels
    db.sql("ALTER TABLE gone RENAME TO t")
    assert (command("refresh DB r --json", db).json["clusters"], db.labels()) == (
        facts["clusters"],
        labels,
    )


@pytest.mark.parametrize("method", ["optics", "hdbscan", "linkage", "grid"])
@pytest.mark.thinned
def test_from_an_index_or_a_sample_and_into_a_column(db, command, method):
    db.points([(None, 0), *X.tolist()])
    run = f"run {method} DB t --columns x,y --json " + "--linkage single" * (method == "linkage")
    run += "--max-eps inf" * (method == "optics")
    cut = "--eps 4" if method == "optics" else "-k 3"
    command("index create DB t --columns x,y --name ix", db)
    for name, more in (("r", "--write-column c"), ("s", "--sample 150")):
        assert command(f"{run} --name {name} {more}", db).json["index"] == "ix"
        for _ in range(2):
            facts = command(f"cut DB {name} {cut} --json", db).json
            skipped, *labels = db.labels(name)
            assert (facts["exact"], skipped, facts["rows"]) == (name == "r", None, 601)
            assert adjusted_rand_score(TRUTH, labels) > 0.9
    assert db.labels("t", "c") == db.labels()


@pytest.mark.parametrize(
    "method", ["optics", "hdbscan", "linkage --linkage single", "linkage", "cure", "dbscan"]
)
@pytest.mark.thinned
def test_no_rows_one_row_and_the_globe(db, command, method):
    db.table("t", "id integer PRIMARY KEY, x float8, y float8")
    assert command(f"run {method} DB t --lon x --lat y --name r --json", db).json["rows"] == 0
    db.sql("INSERT INTO t VALUES (-1, 5, 5)")
    assert command("refresh DB r --json", db).json["rows"] == 1
    places = np.array([[180, 0], [20, 80]])[np.arange(200) % 2] + X[TRUTH == 0] / 10
    db.sql("DELETE FROM t")
    db.insert("t", [(i, (x + 180) % 360 - 180, y) for i, (x, y) in enumerate(places.tolist())])
    assert command("refresh DB r --json", db).json["clusters"] >= 2
    if method == "optics":
        assert command("cut DB r --eps 12km --json", db).json["clusters"] == 2
    crossing = (
        "SELECT 1 FROM r WHERE cluster >= 0 GROUP BY cluster HAVING min(id % 2) < max(id % 2)"
    )
    assert db.sql(crossing) == []
    command("predict DB r t --into p", db)
    assert db.labels("p") == db.labels()


def test_optics_on_separate_groups_of_rows(db, command):
    db.points([0, 1, 2, 100, 101, 102])
    run = "run optics DB t --columns x --min-samples 2 --name r --json"
    assert command(f"{run} --max-eps 5", db).json["clusters"] == 2
    shown = "position, reachability, core_distance, predecessor"
    assert db.sql(f"SELECT {shown} FROM r ORDER BY id") == [
        (0, None, 1, None), (1, 1, 1, 0), (2, 1, 1, 1),
        (3, None, 1, None), (4, 1, 1, 3), (5, 1, 1, 4),
    ]  # fmt: skip
    assert db.sql("SELECT * FROM r_tree ORDER BY 1") == [
        (0, None, 1, 3, 0, 0, 2),
        (1, None, 1, 3, 1, 3, 5),
    ]
    assert command(f"{run} --max-eps 0.5", db).json["noise"] == 6
    assert "Chose --max-eps 1.0" in command(run.removesuffix("--json"), db).out


@pytest.mark.parametrize(
    "options", ["linkage --linkage single", "linkage --linkage average", "hdbscan --min-samples 1"]
)
def test_the_tree_exports_as_scipys(db, command, options):
    db.points([(None, 0), *X[:80].tolist()])
    command(f"run {options} DB t --columns x,y --name r", db)
    matrix = np.loadtxt(command("show DB r --linkage-matrix", db).out.splitlines(), delimiter=",")
    np.testing.assert_allclose(
        matrix, hierarchy.linkage(X[:80], "average" if "average" in options else "single")
    )
    assert db.column("SELECT size FROM r_tree WHERE parent IS NULL") == [80]


@pytest.mark.parametrize(
    ("method", "options"), [("grid", {}), ("kmeans", {"variant": "bisecting", "k": 6})]
)
def test_other_trees_export_too(lite, method, options):
    lite.points(X)
    matrix = shoal.connect(lite.url).cluster("t", method, columns="x,y", **options).linkage_matrix()
    assert (hierarchy.is_valid_linkage(matrix), hierarchy.is_monotonic(matrix)) == (True, True)


@pytest.mark.parametrize(
    ("run", "cut", "message"),
    [
        ("dbscan --eps 1", "--eps 2", "keeps no tree"),
        ("kmeans -k 3", "-k 2", "keeps no tree"),
        ("kmeans -k 3 --variant bisecting", "-k 4", "has 3 leaves"),
        ("linkage", "", "say where to cut: linkage takes -k, --height, --eps"),
        ("linkage", "-k 2 --height 1", "not both"),
        ("optics", "-k 2", "optics takes --height, --eps, --xi, --min-cluster-size"),
        ("optics", "--eps 1 --xi 0.1", "takes no other option"),
        ("optics", "--eps 99", "beyond max_eps"),
        ("hdbscan", "--eps 5km", "has a unit"),
    ],
)
def test_wrong_cuts(lite, command, run, cut, message):
    lite.points(X[:90])
    command(f"run {run} DB t --columns x,y --name r", lite)
    before, outcome = lite.relations(), command(f"cut DB r {cut}", lite)
    assert (outcome.status, message in outcome.err, lite.relations()) == (2, True, before)


def test_single_link_needs_no_matrix(lite):
    fill(lite, 64_000, "i + i / 32000 * 100 AS x")
    measured(lite, "run linkage", "t", "--columns", "x", "--linkage", "single", "--name", "r")
    assert lite.column("SELECT size FROM r_clusters") == [32_000] * 2
    assert lite.column("SELECT height FROM r_tree WHERE parent IS NULL") == [101]


@pytest.mark.parametrize("method", ["optics", "hdbscan"])
@pytest.mark.thinned("hdbscan")
def test_inside_the_budget(lite, method):
    lite.points(towns(400_000))
    facts = measured(
        lite, f"run {method}", "t", "--columns", "x,y", "--min-samples", 10, "--name", "r"
    )
    ample = shoal.connect(lite.url).cluster("t", method, columns="x,y", min_samples=10, name="s")
    assert facts["clusters"] == ample.clusters
    assert lite.sql("SELECT * FROM r EXCEPT SELECT * FROM s") == []


@only_in_full
def test_many_neighbours_inside_the_budget(lite):
    lite.points(towns(20_000))
    assert measured(lite, "run optics", "t", "--columns", "x,y", "--min-samples", 1000)["clusters"]
