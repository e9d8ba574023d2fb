"""Every algorithm's report, in a real browser."""

import shutil

import numpy as np
import pytest
import shapely
from playwright.sync_api import sync_playwright

import shoal
from shoal.engine.algorithms import ALGORITHMS

MARKUP = "<img src=x onerror=alert(1)>$a^$"
VALUE = "</script><script>alert(2)</script>"
RUNS = {
    "dbscan": ({"eps": 0.7}, ["Rows", "Distance at which a row is core", "Index pages"]),
    "gdbscan": ({"columns": None, "geometry": "g", "eps": 0.5}, ["Map"]),
    "optics": ({"eps": 0.7}, ["Reachability"]),
    "hdbscan": ({"min_cluster_size": 20}, ["Dendrogram"]),
    "grid": ({"bucket_size": 20}, ["Dendrogram"]),
    "kmeans": (
        {"k": "2..5", "columns": ["x", "y", "z", MARKUP]},
        ["Rows, projected", "Silhouette by k"],
    ),
    "isodata": ({"columns": "y"}, ["Rows"]),
    "pam": ({"k": 3, "columns": "x,label", "metric": "gower"}, ["Rows, projected"]),
    "clarans": ({"k": 3, "columns": None, "text": "label"}, ["Rows, projected"]),
    "em": ({"k": "1..4", "log": "y"}, ["Rows", "Silhouette by k"]),
    "kmodes": ({"k": 3, "columns": "label"}, ["Rows, projected"]),
    "birch": ({"k": 3, "group_by": "label"}, ["Rows"]),
    "linkage": ({"k": 3}, ["Dendrogram"]),
    "cure": ({"k": 3, "columns": None, "lon": "x", "lat": "y"}, ["Map"]),
    "clique": ({"density": 0.05, "columns": ["x", "y", "z", MARKUP]}, ["Subspaces"]),
}


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def table(db, rows=450):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, 4)) + 8 * (np.arange(rows)[:, None] % 3)
    shapes = shapely.to_wkt(shapely.box(*X[:, :2].T, *(X[:, :2] + 0.3).T))
    listed = [(i, *X[i].tolist(), [VALUE, "b", "c\x1b"][i % 3], shapes[i]) for i in range(rows)]
    numbers = f'x float8, y float8, z float8, "{MARKUP}" float8'
    db.table("t", f"id integer PRIMARY KEY, {numbers}, label text, g text", listed)
    return shoal.connect(db.url)


def opened(browser, path):
    page, faults = browser.new_page(viewport={"width": 1300, "height": 900}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    page.goto(path.as_uri())
    return page, faults


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.thinned("dbscan", "optics", "hdbscan", "kmeans", "clique")
def test_a_report_opens_and_answers(new_db, browser, tmp_path, algorithm):
    db = new_db("postgres" if list(ALGORITHMS).index(algorithm) % 2 else "sqlite")
    connection, (options, titles) = table(db), RUNS[algorithm]
    options = {"columns": [MARKUP, "y"], "name": "<b>r"} | options
    connection.create_index("t", columns=[MARKUP, "y"], page_rows=20)
    result = connection.cluster("t", algorithm, **options).refresh()
    page, faults = opened(browser, result.report(tmp_path / "r.html", describe=["label", MARKUP]))
    assert {*titles, "History"} <= set(page.locator("figure h2").all_inner_texts())
    assert page.locator("h1").inner_text() == "<b>r"
    assert page.locator("img, h1 b").count() == 0 == page.locator("script").count() - 1
    assert MARKUP in page.locator("[data-profile]:visible").inner_text()
    assert "text" in options or VALUE in "".join(
        page.locator("[data-profile] td").all_text_contents()
    )
    if algorithm == "dbscan":
        assert MARKUP in page.locator("svg text").all_text_contents()

    row = page.locator("tr[data-cluster]").nth(1)
    cluster = row.get_attribute("data-cluster")
    row.click()
    assert page.locator("[data-profile]:visible").get_attribute("data-profile") == cluster
    lit = page.locator("svg [id^=cluster_]:not(.dim)").evaluate_all("all => all.map(m => m.id)")
    assert {name.split("_")[1] for name in lit} == {cluster}
    row.click()
    assert (page.locator(".dim").count(), faults) == (0, [])
    page.close()


def test_many_rows_are_shaded_and_the_page_stays_small(lite, browser, tmp_path):
    lite.points(np.random.default_rng(0).uniform(0, 100, (60_000, 2)))
    path = lite.cluster(columns="x,y", eps=0.5, min_samples=6).report(tmp_path / "r.html")
    page, faults = opened(browser, path)
    assert (page.locator("svg image").count(), faults) == (52, [])
    assert path.stat().st_size < 2 << 20


def test_pictures_by_themselves(lite, command, tmp_path):
    result = table(lite).cluster("t", "em", columns="x,y", k=3, name="r")
    ellipses = [line.get_xydata()[:-1] for line in result.plot().axes[0].lines]
    centres = sorted((row["x_centre"], row["y_centre"]) for row in result.largest())
    assert np.allclose(sorted(each.mean(axis=0).tolist() for each in ellipses), centres, atol=1e-3)
    assert np.allclose([np.ptp(each, axis=0) for each in ellipses], 4, rtol=0.15)
    for name, start in (("a.png", b"\x89PNG"), ("a.svg", b"<?xml")):
        assert command(f"report DB r -o {tmp_path / name}", lite).status == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    assert "has no dendrogram" in command("report DB r --picture dendrogram -o a.png", lite).err
    assert "must end with" in command(f"report DB r -o {lite.url}", lite).err


def test_odd_results_have_reports(db, tmp_path):
    db.points([[1, 1], [1, 1], [None, 2]])
    path, result = tmp_path / "r.html", db.cluster(columns="x,y")
    assert "Cluster 0: 2 rows" in result.report(path).read_text()
    db.sql("DELETE FROM t")
    assert "none of the clustered rows" in result.report(path).read_text()
    assert "has no rows to describe" in result.refresh().report(path).read_text()
