"""k-modes and k-prototypes, and how columns come to be categories."""

import datetime
import uuid

import numpy as np
import pytest
from kmodes.kmodes import KModes
from kmodes.kprototypes import KPrototypes

import shoal
from benchmarks.workloads import blobs, categories
from tests.test_models import agrees_with_itself


def run(db, columns, k, table="t", **options):
    return shoal.connect(db.url).cluster(
        table, "kmodes", columns=columns, k=k, **{"name": "r"} | options
    )


def test_modes_are_modes_and_as_good_as_the_peers():
    X = categories(600, 6, 5)
    model = shoal.KModes(n_clusters=5).fit(X)
    mismatches = (X[:, None] != model.cluster_centers_).sum(axis=2)
    assert (mismatches[np.arange(600), model.labels_] == mismatches.min(axis=1)).all()
    for label, mode in enumerate(model.cluster_centers_):
        assert mode.tolist() == [np.bincount(x).argmax() for x in X[model.labels_ == label].T]
    assert model.inertia_ == mismatches.min(axis=1).sum() <= KModes(5).fit(X).cost_


def test_prototypes_mix_squares_and_mismatches():
    numbers, codes = blobs(300, 2, 3), categories(300, 3, 3)
    X = np.hstack([numbers, codes])
    model = shoal.KModes(n_clusters=3, gamma=20).fit(X)
    centres = model.cluster_centers_[model.labels_].astype(float)
    cost = np.square(numbers - centres[:, :2]).sum() + 20 * (codes != centres[:, 2:]).sum()
    assert (model.categorical_, model.inertia_) == ([2, 3, 4], pytest.approx(cost))
    peer = KPrototypes(3, gamma=20, n_init=1, random_state=0).fit(X, categorical=[2, 3, 4])
    assert cost <= 1.001 * peer.cost_
    assert shoal.KModes(n_clusters=3).fit(X).gamma_ == pytest.approx(numbers.var(axis=0).mean() / 2)


def test_missing_and_unseen_categories(db):
    rows = [("red", "S")] * 3 + [("blue", None), ("blue ", ""), ("blue", None)]
    db.table(
        "t", "id integer PRIMARY KEY, colour text, fit text", [(i, *r) for i, r in enumerate(rows)]
    )
    db.table("new", "id integer PRIMARY KEY, colour text, fit text", [(1, "green", "S")])
    result = run(db, "colour,fit", 2)
    modes = db.sql("SELECT colour_mode, fit_mode FROM r_clusters ORDER BY 1")
    assert (result.cost, result.warnings, modes) == (0, [], [("blue", None), ("red", "S")])
    agrees_with_itself(db, result)
    result.predict("new", into="p")
    assert db.sql("SELECT cluster, distance FROM p") == [(db.labels()[0], 1)]
    assert result.predict([["blue", None], ["x", "S"]]).tolist() == db.labels()[::-5]
    assert run(db, "colour,fit", 1, missing="skip").skipped == 3
    with pytest.raises(shoal.InputError, match=r"'fit'.*id = 3"):
        run(db, "colour,fit", 1, missing="error")


def test_a_tie_of_modes_goes_one_way(pg, lite):
    rows, found = [(0, "a", "b"), (1, "a", "c"), (2, "c", "b"), (3, "b", "c")], set()
    for db, order in ((pg, rows), (lite, rows[::-1])):
        db.table("t", "id integer, x text, y text", order)
        run(db, "x,y", 1, key="id")
        found |= set(db.sql("SELECT x_mode, y_mode FROM r_clusters"))
    assert found in ({("a", "b")}, {("a", "c")})


def test_modes_of_any_postgres_type(pg):
    pg.sql("CREATE TYPE mood AS ENUM ('low', 'it''s \\ ok')")
    one = (
        True,
        datetime.date(2020, 1, 2),
        uuid.UUID(int=5),
        "it's \\ ok",
        2**62 + 1,
        b"\0",
        [1, 2],
    )
    two = (None, datetime.date(2021, 1, 2), uuid.UUID(int=6), "low", 2**62, b"", None)
    moments = [datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in (1, 2)]
    rows = [(i, *(one, two)[i > 2], moments[i > 2]) for i in range(5)]
    types = "a bool, b date, c uuid, d mood, e bigint, f bytea, g int[], h timestamptz"
    pg.table("t", f"id integer PRIMARY KEY, {types}", rows)
    result = run(pg, list("abcdefgh"), 2)
    modes = pg.sql(
        f"SELECT {', '.join(c + '_mode' for c in 'abcdefgh')} FROM r_clusters ORDER BY cluster"
    )
    assert (modes, result.cost) == ([rows[0][1:], rows[-1][1:]], 0)
    pg.sql(f"ALTER DATABASE {pg.name} SET timezone = 'Asia/Tokyo'")
    pg.sql(f"ALTER DATABASE {pg.name} SET datestyle = 'German'")
    agrees_with_itself(pg, result)


def test_modes_of_any_sqlite_value_in_either_store(lite, pg):
    lite.table(
        "t", "a, b, c, d", [(2**62 + 1, b"\0", "007", 3)] * 3 + [(2**62, b"a", "7", "x")] * 2
    )
    agrees_with_itself(lite, run(lite, "a,b,c,d", 2, key="rowid"), key="rowid")
    modes = "SELECT a_mode, b_mode, c_mode, d_mode FROM r_clusters ORDER BY cluster"
    assert lite.sql(modes) == [(2**62 + 1, b"\0", "007", 3), (2**62, b"a", "7", "x")]
    run(lite, "a,b,c,d", 2, store=pg.url)
    assert pg.sql(modes)[0] == (str(2**62 + 1), "\\x00", "007", "3")


def test_imported_text_gives_what_typed_columns_do(db):
    rng = np.random.default_rng(0)
    values = zip(rng.integers(18, 90, 900).tolist(), categories(900, 2, 3).tolist(), strict=True)
    rows = [
        (i, age if i % 50 else None, a if i % 7 else None, "xyz"[b % 3])
        for i, (age, (a, b)) in enumerate(values)
    ]
    db.table("t", "id integer PRIMARY KEY, age integer, code integer, word text", rows)
    texts = [(i, *("" if v is None else str(v) for v in row)) for i, *row in rows]
    texts[0] = (0, "NaN", *texts[0][2:])
    db.table("u", "id integer PRIMARY KEY, age text, code text, word text", texts)
    typed, text = (run(db, "age,code,word", 4, n, scale="standard", name=f"{n}r") for n in "tu")
    assert db.sql("SELECT * FROM tr ORDER BY id") == db.sql("SELECT * FROM ur ORDER BY id")
    assert (typed.categorical, typed.skipped, typed.warnings) == (
        ["code", "word"],
        18,
        text.warnings,
    )
    assert "Took age for numbers, and the numbers in code for categories" in typed.warnings[1]
    agrees_with_itself(db, text, "u")
    assert run(db, "age,code", 2, categorical="age", numeric="code").categorical == ["age"]

    db.sql("UPDATE t SET code = id")
    assert typed.refresh().categorical == ["code", "word"]
    assert typed.refresh(refit=True).categorical == ["word"]
    db.sql("UPDATE u SET age = 'N/A' WHERE id = 9")
    with pytest.raises(shoal.InputError, match="'age' holds many numbers, and also 'N/A'"):
        text.refresh(refit=True)
    db.sql("UPDATE u SET age = '1e20' WHERE id = 9")
    with pytest.raises(shoal.InputError, match=r"'1e20'; that may be a code, so .* --numeric"):
        text.refresh(refit=True)


@pytest.mark.parametrize("form", ["{:,}", "{} g", "${}", "0{}", "A{}"])
def test_amounts_with_commas_or_units_are_not_taken_for_categories(form):
    model, rows = shoal.KModes(n_clusters=2), [[form.format(n)] for n in range(3000, 3030)]
    if form[0] in "0A":
        assert model.fit(rows).categorical_ == [0]
    else:
        with pytest.raises(shoal.InputError, match="looks like amounts"):
            model.fit(rows)


def test_an_identifier_is_refused(lite):
    lite.table("t", "a", [(f"user {i}",) for i in range(200_001)])
    with pytest.raises(shoal.InputError, match="'a' has too many distinct values"):
        run(lite, "a", 2)


def test_lists_of_mixed_values():
    rows = [
        ["a", 1.5, None],
        ["a", 2.5, None],
        ["b", 30.5, True],
        ["b", 31.5, True],
        ["b", 32.5, True],
    ]
    model = shoal.KModes(n_clusters=2).fit(rows)
    assert model.cluster_centers_.tolist() == [["b", 31.5, True], ["a", 2, None]]
    assert model.predict([["c", 3, float("nan")]]).tolist() == [1]
    assert shoal.KModes(n_clusters=2, categorical=[1]).fit(rows).categorical_ == [0, 1, 2]
