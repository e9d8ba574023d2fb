"""Real and published tables, against scikit-learn's results and ELKI's figures."""

import csv
import gzip
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import cluster, neighbors

import shoal
from tests import oracle
from tests.effort import only_in_full
from tests.test_estimator import agrees

BENCHMARKS = (
    "a3 aggregation birch1 chainlink chameleon_t4_8k chameleon_t5_8k cure_t0_2000n_2d "
    "cure_t1_2000n_2d engytime hepta jain r15 s1 s3 spiral unbalance"
)


def read(data, name):
    """(header, rows of text)."""
    (path,) = data.glob(f"{name}.csv*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return header, rows


def imported(db, header, rows):
    """Table t, all text, as a CSV import leaves it."""
    columns = ", ".join(f'"{name}" text' for name in header)
    db.table("t", f"id integer PRIMARY KEY, {columns}", [(i, *row) for i, row in enumerate(rows)])


def fitted(db):
    rows = np.array(db.sql("SELECT cluster, core FROM r WHERE cluster IS NOT NULL ORDER BY id"))
    return SimpleNamespace(labels_=rows[:, 0], core_sample_indices_=np.flatnonzero(rows[:, 1]))


@pytest.mark.parametrize(
    "name",
    [
        *(f"benchmarks/{name}" for name in BENCHMARKS.split()),
        "multidim/landsat_satellite",
        pytest.param("multidim/shuttle", marks=only_in_full),
    ],
)
def test_benchmark_sets_agree_with_scikit_learn(data, name):
    X = np.array([row[:-1] for row in read(data, name)[1]], float)
    tenth = neighbors.KDTree(X).query(X[::7], 10)[0][:, -1]
    for eps in np.quantile(tenth, [0.3, 0.8]) * 1.000001:
        theirs = cluster.DBSCAN(eps, min_samples=10, algorithm="kd_tree").fit(X)
        assert agrees(shoal.DBSCAN(eps=eps, min_samples=10).fit(X), theirs)


@pytest.mark.parametrize(
    ("name", "metres", "m"), [("geonames_cities500", 8000, 10), ("houston_crime_2010", 150, 40)]
)
@pytest.mark.thinned("postgres-houston_crime_2010-150-40")
def test_places_agree_with_scikit_learn(data, db, name, metres, m):
    header, rows = read(data, f"points/{name}")
    imported(db, header, rows)
    result = db.cluster(lon="lon", lat="lat", eps=f"{metres}m", min_samples=m, memory="16MB")
    places = [(row[header.index("lat")], row[header.index("lon")]) for row in rows]
    radians = np.radians(np.array([place for place in places if all(place)], float))
    theirs = cluster.DBSCAN(metres / oracle.EARTH_RADIUS, min_samples=m, metric="haversine")
    assert agrees(fitted(db), theirs.fit(radians))
    assert result.skipped == len(rows) - len(radians)
    distinct = "SELECT DISTINCT lon, lat FROM t JOIN r USING (id) WHERE cluster >= 0"
    assert db.column("SELECT sum(locations) FROM r_clusters") == [len(db.sql(distinct))]


def test_mopsi_agrees_with_scikit_learn(data, db):
    header, rows = read(data, "points/mopsi_finland")
    imported(db, header, rows)
    db.cluster(columns=header, eps=100, min_samples=10)
    assert agrees(fitted(db), cluster.DBSCAN(100, min_samples=10).fit(np.array(rows, float)))


def test_elkis_figures(data, db):
    cases = json.loads((data / "expected.json").read_text())["cases"]
    (case,) = [case for case in cases if case["algorithm"] == "dbscan"]
    header, rows = read(data, case["file"].removesuffix(".csv"))
    imported(db, header, rows)
    db.cluster(
        columns=header[:-1],
        eps=case["parameters"]["eps"],
        min_samples=case["parameters"]["min_pts"],
    )
    ours, published = db.labels(), [row[-1] for row in rows]

    def pairs(labels):
        return sum(count**2 for count in Counter(labels).values())

    f1 = 2 * pairs(zip(ours, published, strict=True)) / (pairs(ours) + pairs(published))
    assert sorted(Counter(ours).values()) == case["expected"]["cluster_sizes"]
    assert f1 == pytest.approx(case["expected"]["pair_f1"], abs=1e-4)
