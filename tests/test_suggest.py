"""`shoal suggest`, and DBSCAN with no eps."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import shoal
from benchmarks.workloads import towns
from tests.server import PASSWORD
from tests.test_real_tables import imported, read

VALUES = np.array([*range(10), *range(100, 110), 500])


def test_it_draws_suggests_a_command_and_writes_nothing(db, command):
    db.points(VALUES)
    db.points(VALUES * 1000, "u")
    before, said = db.relations(), command("suggest DB t --columns x --min-samples 3", db).out
    assert (db.relations(), "first valley" in said, PASSWORD in said) == (before, True, False)
    words = said.splitlines()[-1].split()
    facts = command(" ".join([*words[1:3], "DB", *words[4:], "--json"]), db).json
    assert (facts["clusters"], facts["noise"]) == (2, 1)
    scaled = shoal.connect(db.url).suggest("u", columns="x", k=2)
    assert scaled["eps"] == 1000 * facts["options"]["eps"]


def test_the_curve_and_the_noise_are_the_tables(lite):
    X = np.column_stack([towns(1500), np.arange(1500) % 2 * 999])
    lite.points(X)
    facts = shoal.connect(lite.url).suggest("t", columns="x,y", group_by="z", memory="16MB")
    distances = np.sort(np.sort(cdist(X, X))[:, 3])[::-1]
    assert (facts["k"], facts["min_samples"]) == (3, 4)
    np.testing.assert_allclose(
        facts["curve"], distances[np.linspace(0, 1499, 200).round().astype(int)]
    )
    for candidate in facts["candidates"]:
        noise = lite.cluster(columns="x,y", group_by="z", eps=candidate["eps"], min_samples=4).noise
        assert candidate["noise"] == pytest.approx(noise / 1500)


def test_a_sample_is_measured_against_every_row(lite):
    lite.points(towns(60_000))
    facts = shoal.connect(lite.url).suggest("t", columns="x,y", memory="16MB")
    (expected,) = (c["noise"] for c in facts["candidates"] if c["eps"] == facts["eps"])
    result = lite.cluster(columns="x,y", eps=None, min_samples=4)
    assert (facts["sampled"] < 10_000, result.chosen) == (True, {"eps": facts["eps"]})
    assert result.noise / 60_000 == pytest.approx(expected, abs=0.02)


def test_dbscan_prints_its_eps_and_keeps_it(db, command):
    db.points(VALUES)
    assert "Chose --eps" in command("run dbscan DB t --columns x --min-samples 3 --name r", db).out
    db.sql("UPDATE t SET x = x * 10")
    assert command("refresh DB r --json", db).json["clusters"] == 0
    assert command("refresh DB r --refit --json", db).json["clusters"] == 2


def test_too_few_rows(lite, command):
    lite.points([1, 2])
    outcome = command("suggest DB t --columns x -k 5", lite)
    assert (outcome.status, "no row has 5 neighbours" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", ["chameleon_t4_8k", "chameleon_t5_8k"])
def test_the_chameleon_sets(lite, data, name):
    header, rows = read(data, f"benchmarks/{name}")
    imported(lite, header, rows)
    lite.cluster(**shoal.connect(lite.url).suggest("t", columns="x,y")["options"])
    assert adjusted_rand_score([row[-1] for row in rows], lite.labels()) >= 0.9


def test_duplicates_do_not_drag_it_to_zero(lite, data):
    imported(lite, *read(data, "points/houston_crime_2010"))
    facts = shoal.connect(lite.url).suggest("t", lon="lon", lat="lat")
    assert 100 < float(facts["eps"].removesuffix("m")) < 2000
    assert "share their point" in facts["warnings"][0]
