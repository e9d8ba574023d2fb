"""Generalised DBSCAN against Shapely by brute force, PostGIS, and geodesics."""

import itertools

import numpy as np
import pandas as pd
import pyogrio
import pyproj
import pytest
import shapely

import shoal
from shoal.engine.workspace import Workspace
from shoal.storage.objects.survey import survey
from tests import oracle
from tests.databases import Db
from tests.test_incremental import tiny_pages  # noqa: F401

TABLE = "id integer PRIMARY KEY, g text"
SPHERE = pyproj.Geod(a=oracle.EARTH_RADIUS, f=0)


def mixed(rng, rows, side=40):
    """Points, lines and polygons on a grid, so that many touch and some are equal."""
    corners, sizes = rng.integers(side, size=(rows, 2)), rng.integers(1, 4, size=(rows, 2))
    kinds = [
        shapely.points(corners),
        shapely.linestrings(np.stack([corners, corners + sizes], axis=1)),
        shapely.box(*corners.T, *(corners + sizes).T),
        shapely.polygons(np.stack([corners, corners + sizes, corners + sizes * [1, 0]], axis=1)),
    ]
    return np.choose(rng.integers(4, size=rows), kinds)


def brute(shapes, eps=None, predicate=None):
    apart = shapely.distance(shapes[:, None], shapes)
    return apart, apart <= eps if eps else getattr(shapely, predicate)(shapes[:, None], shapes)


def store(db, shapes):
    db.table("t", TABLE, enumerate(s if isinstance(s, str | None) else s.wkt for s in shapes))


def test_extent_not_centroid(db):
    store(db, [shapely.box(1.5 * i, 0, 1.5 * i + 1, 1) for i in range(1000)])
    assert (db.cluster(geometry="g", eps=0.6).clusters, set(db.labels())) == (1, {0})
    assert db.sql("SELECT g_x_min, g_x_max, g_y_centre FROM r_clusters") == [(0, 1499.5, 0.5)]
    assert db.cluster(geometry="g", eps=0.4).noise == 1000


@pytest.mark.parametrize(
    "near", [{"eps": 1}, {"eps": 0.3}, {"predicate": "intersects"}, {"predicate": "touches"}]
)
@pytest.mark.thinned
def test_shapes_agree_with_brute_force(db, small_pages, near):
    shapes = mixed(np.random.default_rng(0), 400)
    store(db, shapes)
    labels = shoal.GDBSCAN(min_samples=3, **near).fit_predict(shapes).tolist()
    oracle.check_density(labels, *brute(shapes, **near), 3)
    small_pages(16)
    result = shoal.connect(db.url).cluster(
        "t", "gdbscan", geometry="g", min_samples=3, name="r", **near
    )
    assert db.labels() == labels
    result.predict("t", into="p")
    assert db.labels("p") == result.predict(shapes).tolist()
    twins = shapely.equals_exact(shapes[:, None], shapes).sum(axis=1) > 1  # these do not touch
    assert (np.equal(db.labels("p"), labels) | (twins & ("touches" in near.values()))).all()


@pytest.mark.parametrize(
    ("table", "eps"), [("columbus.csv", 0.05), ("nc_sids.csv", 0), ("us_counties.csv.gz", 0.02)]
)
def test_real_polygons_agree_with_postgis(postgis, data, table, eps):
    texts = pd.read_csv(data / "polygons" / table)["wkt"]
    store(postgis, texts.astype(object).where(texts.notna(), None))
    postgis.sql("CREATE VIEW v AS SELECT id, g::geometry FROM t WHERE id % 5 > 1")
    result = postgis.cluster("v", geometry="g", eps=eps, min_samples=4, key="id")
    rows = postgis.sql(
        f"SELECT cluster, core, ST_ClusterDBSCAN(ST_MakeValid(g), {eps}, 4) OVER () "
        "FROM v JOIN r USING (id) WHERE g IS NOT NULL ORDER BY id"
    )
    assert [ours == -1 for ours, *_ in rows] == [theirs is None for *_, theirs in rows]
    assert oracle.same_partition(*zip(*((a, b) for a, core, b in rows if core), strict=True))
    counts = "SELECT count(*) - count(g), count(*) FILTER (WHERE NOT ST_IsValid(g)) FROM v"
    assert [(result.skipped, result.repaired)] == postgis.sql(counts)
    shapes = shapely.make_valid(shapely.from_wkt(texts[texts.index % 5 > 1].dropna().to_numpy()))
    if len(shapes) < 100:
        oracle.check_density([row[0] for row in rows], *brute(shapes, eps, "intersects"), 4)


def test_metres_agree_with_postgis_geography(postgis, data):
    store(postgis, pd.read_csv(data / "polygons/nc_sids.csv")["wkt"][::3])
    postgis.sql("ALTER TABLE t ALTER g TYPE geography USING g::geography")
    apart = postgis.column("SELECT ST_Distance(a.g, b.g, false) FROM t a, t b ORDER BY a.id, b.id")
    apart = np.reshape(apart, (34, 34))
    for metres in np.unique(apart)[[1, 5, 20, 60]]:
        for eps in (metres * (1 - 1e-4), metres * (1 + 1e-4)):
            postgis.cluster(geometry="g", eps=f"{eps}m", min_samples=3)
            oracle.check_density(postgis.labels(), apart, apart <= eps, 3)
    with pytest.raises(shoal.InputError, match="eps needs a unit"):
        postgis.cluster(geometry="g", eps=1)


def test_the_180th_meridian_and_the_pole(db):
    store(db, [
        "POLYGON ((179.9 0, 179.999 0, 179.999 1, 179.9 1, 179.9 0))", "POINT (-179.9999 0.5)",
        "LINESTRING (179 10, -179 10)", "POINT (180 10.002)", "POINT (0 10)",
        "POINT (0 89.9995)", "POINT (180 89.9995)",
        "MULTIPOLYGON (((179 20, 180 20, 180 21, 179 20)), ((-180 20, -179 20, -180 21, -180 20)))",
        "POINT (180.2 20.2)",
    ])  # fmt: skip
    result = db.cluster(geometry="g", eps="125m", crs=4326)
    assert oracle.same_partition(db.labels(), [0, 0, 1, 1, -1, 2, 2, 3, 3])
    assert result.repaired == 0
    db.cluster(geometry="g", eps="120m", crs=4326)
    assert db.labels()[:2] == [-1, -1]
    db.cluster(geometry="g", eps=None, predicate="intersects", crs=4326)
    assert [label >= 0 for label in db.labels()] == [False] * 7 + [True] * 2


def test_every_format_is_the_same_shape(db):
    shape = shapely.set_srid(shapely.box(0, 0, 1, 1), 0)
    wkb, raised = shape.wkb, shapely.force_3d(shape, 7)
    texts = [
        shape.wkt.lower(), f" {raised.wkt} ", shape.wkb_hex, "\\x" + wkb.hex(),
        shapely.to_geojson(shape),
        f'{{"type": "Feature", "properties": {{}}, "geometry": {shapely.to_geojson(shape)}}}',
        "POLYGON ((1 0, 1 1, 0 1, 0 0))", None, "", "POLYGON EMPTY", "POINT (NaN 1)",
    ]  # fmt: skip
    header = b"GP\0\3" + bytes(4) + bytes(32)
    blobs = [wkb, shapely.to_wkb(raised, byte_order=0), header + wkb, shape.wkt.encode(), b"", None]
    db.table("t", TABLE, enumerate(texts))
    db.table("u", "id integer PRIMARY KEY, g bytea", enumerate(blobs))
    for table, rows, skipped, repaired in (("t", 7, 4, 1), ("u", 4, 2, 0)):
        result = db.cluster(table, geometry="g", eps=0)
        assert (result.skipped, result.repaired) == (skipped, repaired)
        assert db.sql("SELECT size, locations FROM r_clusters") == [(rows, 1)]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ("POLYGON ((0 0, 1", {}, "at id = 1: it is no point, line or polygon"),
        ("CIRCULARSTRING (0 0, 1 1, 2 0)", {}, "at id = 1: it is no point"),
        ("SRID=3857;POINT (0 0)", {}, "its SRID is 3857, but an earlier row's is 0"),
        ("POINT (10 100)", {"crs": 4326, "eps": "1m"}, "at id = 1: a latitude"),
        ("LINESTRING (0 0, 60 0)", {"crs": 4326, "eps": "1m"}, "may span 40 degrees"),
        ("LINESTRING (-100 0, 100 0)", {"crs": 4326, "eps": "1m"}, "either way round"),
        ("POINT (0 0)", {"eps": "1m"}, "the shapes have no SRID"),
        ("POINT (0 0)", {"eps": "1m", "crs": 3857}, "has no true unit"),
        ("POINT (0 0)", {"crs": "nowhere"}, "there is no CRS"),
        ("POINT (0 0)", {"predicate": "touches"}, "either --eps or --predicate"),
        ("POINT (0 0)", {"within": "id=1y"}, "the units of time are"),
    ],
)
def test_refusals(lite, value, options, message):
    store(lite, ["POINT (0 0)", value])
    with pytest.raises(shoal.InputError, match=message):
        lite.cluster(geometry="g", **options)


def test_the_survey_of_wkb_agrees_with_shapely():
    """On rings that often touch or cross themselves, and on damaged bytes."""
    rng = np.random.default_rng(0)
    rings = [
        shapely.Polygon(rng.integers(4, size=(rng.integers(3, 7), 2)) / 10) for _ in range(4000)
    ]
    simple = mixed(rng, 200)
    whole = [
        shapely.MultiPolygon(rings[:1]),
        shapely.MultiPolygon(rings[:2]),
        shapely.GeometryCollection(list(simple[:5])),
    ]
    wkb = [*shapely.to_wkb([*rings, *simple, *whole])]
    for value in wkb[-1000:] * 3:
        damaged, at = bytearray(value), rng.integers(min(len(value), 22))
        damaged[at] = rng.choice([0, 1, 2, 3, 4, 6, 7, 32, 255])
        wkb.append(bytes(damaged[: None if at % 4 else rng.integers(len(value))]))
    ends = np.cumsum([len(value) for value in wkb])
    found = survey(
        Workspace(), np.frombuffer(bytearray().join(wkb), np.uint8), np.append(0, ends[:-1]), ends
    )
    shapes = shapely.from_wkb(np.array(wkb, object)[found.is_plain])
    assert shapely.is_valid(shapes).all()
    assert (shapely.bounds(shapes) == found.features[found.is_plain, :4]).all()
    assert found.is_plain[4000:4200].all()
    assert (found.features[4200:4203, :4] == shapely.bounds(whole)).all()


def test_detailed_shapes_and_the_whole_world():
    rng, disc = np.random.default_rng(0), shapely.Point(0, 0).buffer(0.8, 200)
    shapes = np.append(
        shapely.points(rng.uniform(-1.5, 1.5, (300, 2))),
        [disc, shapely.Point(2, 0).buffer(1.15, 200)],
    )
    for near in ({"eps": 0.06}, {"predicate": "intersects"}):
        oracle.check_density(shoal.GDBSCAN(**near).fit_predict(shapes), *brute(shapes, **near), 5)
    world, area = [shapely.box(-180, -90, 180, 90).wkt], 4 * np.pi * oracle.EARTH_RADIUS**2
    for factor, label in ((0.9999, 0), (1.0001, -1)):
        fitted = shoal.GDBSCAN(
            predicate="intersects", crs=4326, area=True, min_weight=area * factor
        )
        assert fitted.fit_predict(world).tolist() == [label]


def test_a_unit_in_a_projected_crs(lite):
    store(lite, ["SRID=2263;POINT (0 0)", "SRID=2263;POINT (100 0)"])  # in feet
    assert [lite.cluster(geometry="g", eps=eps).clusters for eps in ("30m", "31m", 99)] == [0, 1, 0]


def test_areas_and_shares(db):
    shapes = mixed(np.random.default_rng(1), 300)
    store(db, shapes)
    areas, near = shapely.area(shapes), brute(shapes, 1)
    for need, least in ((12, 12), ("2%", areas.sum() * 0.02)):
        db.cluster(geometry="g", area=True, min_weight=need)
        assert 0 < oracle.check_density(db.labels(), *near, least, areas).mean() < 1
    db.cluster(geometry="g", min_weight="2%")
    oracle.check_density(db.labels(), *near, 6)
    square = shapely.box(10, 50, 10.1, 50.1)
    area = abs(SPHERE.geometry_area_perimeter(square)[0])
    for factor, label in ((0.9999, 0), (1.0001, -1)):
        fitted = shoal.GDBSCAN(eps="1m", crs=4326, area=True, min_weight=area * factor)
        assert fitted.fit_predict([square]).tolist() == [label]


def test_raster_cells_of_similar_colour(db, small_pages, command):
    rng, cells = np.random.default_rng(0), np.array(list(itertools.product(range(25), repeat=2)))
    colours, kinds = rng.integers(4, 11, size=625), rng.integers(9, size=625) > 0
    rows = [(i, *cells[i].tolist(), int(colours[i]) / 100, "ab"[int(kinds[i])]) for i in range(625)]
    rows += [(625, 0, 0, None, "a"), (626, 0, 0, 0.05, None), (627, 0, 0, 0.05, "")]
    db.table("t", "id integer PRIMARY KEY, x integer, y integer, c float8, k text", rows)
    small_pages(30)
    line = "run gdbscan DB t --columns x,y --eps 1.5 --min-samples 3 --name r --json"
    assert command(f"{line} --within c=0.01 --within id=999 --same k", db).json["skipped"] == 3
    apart, labels = oracle.distances(cells), db.labels()[:625]
    near = (apart <= 1.5) & (abs(colours[:, None] - colours) <= 1) & np.equal.outer(kinds, kinds)
    oracle.check_density(labels, apart, near, 3)
    frame = pd.DataFrame(rows[:625], columns=list("ixyck")).drop(columns="i")
    fitted = shoal.GDBSCAN(eps=1.5, min_samples=3, within={"c": 0.01}, same="k").fit(frame)
    oracle.check_density(fitted.labels_, apart, near, 3)
    assert fitted.predict(frame).tolist() == fitted.labels_.tolist()
    assert "--within c=0.01,id=999.0" in command("show DB r", db).out
    assert command("refresh DB r", db).status == command("predict DB r t --into p", db).status == 0
    assert db.labels("p")[:625] == db.labels()[:625] == labels


def test_space_and_time(db):
    times = ["10:00:00", "10:10:00", "10:20:01", "10:25:00"]
    rows = [(i, 5, 50 + i * 1e-4, f"2024-01-01 {time}") for i, time in enumerate(times)]
    db.table("t", "id integer PRIMARY KEY, x float8, y float8, ts timestamp", rows)
    db.cluster(lon="x", lat="y", eps="50m", within="ts=10min")
    assert db.labels() == [0, 0, 1, 1]
    assert db.column("SELECT ts_max - ts_min FROM r_clusters ORDER BY cluster") == [600, 299]


def test_own_predicates(lite):
    X, shapes = (
        np.random.default_rng(0).integers(30, size=(200, 2)),
        mixed(np.random.default_rng(0), 99, 20),
    )
    apart, even = oracle.distances(X), (X[:, :1] + X[:, 0]) % 2 == 0
    fitted = shoal.GDBSCAN(eps=3, min_samples=3, predicate=lambda a, b: (a[0] + b[0]) % 2 == 0)
    oracle.check_density(fitted.fit_predict(X), apart, even & (apart <= 3), 3)
    lite.points(X)
    assert shoal.connect(lite.url).cluster("t", fitted, columns="x,y", name="r").refresh().exact
    oracle.check_density(lite.labels(), apart, even & (apart <= 3), 3)
    fitted = shoal.GDBSCAN(min_samples=8, predicate=lambda a, b: a[0] == b[0])
    oracle.check_density(fitted.fit_predict(X), 0 * apart, X[:, :1] == X[:, 0], 8)
    labels = shoal.GDBSCAN(min_samples=2, predicate=shapely.overlaps).fit_predict(shapes)
    oracle.check_density(labels, *brute(shapes, predicate="overlaps"), 2)


@pytest.mark.usefixtures("tiny_pages")
@pytest.mark.parametrize(
    "options",
    [
        {"geometry": "g", "eps": 1, "area": True, "min_weight": 6},
        {"geometry": "g", "eps": None, "predicate": "touches", "same": "k"},
        {"geometry": "g", "eps": "120km", "crs": 4326, "within": "c=0.02"},
        {"columns": "x", "eps": 0, "within": "c=0.01", "same": "k"},
    ],
)
@pytest.mark.thinned
def test_a_watch_equals_a_full_run(db, options):
    rng, ids = np.random.default_rng(2), itertools.count()

    def insert(count):
        shapes, numbers = mixed(rng, count, 22), rng.integers([4, 12, 5], size=(count, 3)).tolist()
        rows = zip(shapes, numbers, strict=True)
        db.insert(
            "t", [(next(ids), s.wkt, x, c / 100, (k > 0 and "a") or "b") for s, (x, c, k) in rows]
        )

    db.table("t", f"{TABLE}, x float8, c float8, k text")
    insert(150)
    watched, full = (db.cluster(name=name, min_samples=3, **options) for name in ("r", "f"))
    watched.watch()
    for step in range(8):
        insert(6)
        db.sql(f"DELETE FROM t WHERE id % 29 = {step}", f"UPDATE t SET g = g WHERE id % 7 = {step}")
        assert (watched.refresh().mode, full.refresh().mode) == ("incremental", "full")
        for view, columns in (("", "*"), ("_clusters", "cluster, size, core_rows, locations")):
            ours, theirs = (db.sql(f"SELECT {columns} FROM {n}{view} ORDER BY 1") for n in "rf")
            assert ours == theirs
    db.sql("UPDATE t SET g = g WHERE id % 2 = 0")
    assert watched.refresh().mode == "unchanged"
    for result in (watched, full):
        result.predict("t", into=f"p{result.name}")
    assert db.labels("pr") == db.labels("pf")


def test_a_share_refreshes_in_full(lite):
    lite.points([0, 1, 5])
    result = lite.cluster(min_weight="50%").watch()
    lite.sql("INSERT INTO t VALUES (3, 9), (4, 19)")
    assert (result.clusters, result.refresh().mode, result.clusters) == (1, "full", 0)


def check_hulls(db, hulls, shapes):
    labels = np.array(db.labels(key=db.columns("r")[0]))
    expected = [shapely.union_all(shapes[labels == c]).convex_hull for c in range(labels.max() + 1)]
    assert len(hulls) > 3
    assert shapely.equals(shapely.from_wkb(hulls), expected).all()


def test_hulls_in_postgis(postgis):
    shapes = mixed(np.random.default_rng(0), 200)
    store(postgis, shapes)
    postgis.cluster(geometry="g", hull=True, crs=32633).refresh()
    check_hulls(postgis, postgis.labels("r_clusters", "ST_AsBinary(geometry)", "cluster"), shapes)
    assert postgis.sql("SELECT f_table_name, srid FROM geometry_columns") == [("r_clusters", 32633)]


def test_hulls_of_points(db, command, monkeypatch):
    monkeypatch.setattr("shoal.engine.hulls._BATCH_VERTICES", 7)
    X = np.random.default_rng(0).integers(30, size=(200, 2))
    db.points(X)
    db.cluster(columns="x,y", eps=1.5, hull=True)
    hulls = db.labels("r_clusters", "geometry", "cluster")
    check_hulls(db, hulls, shapely.points(X))
    assert "geometry" not in command("show DB r --json", db).json["largest"][0]


def test_a_geopackage_that_gdal_wrote_and_opens(tmp_path):
    shapes, path = mixed(np.random.default_rng(0), 200), tmp_path / "map.gpkg"
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), [], [], layer="t", geometry_type="Unknown", crs="EPSG:32633"
    )
    db = Db(path)
    result = db.cluster(geometry="geom", eps="1m", hull=True, write_column="c")
    oracle.check_density(db.labels("t", "c", "fid"), *brute(shapes, 1), 2)
    meta, ids, hulls, _ = pyogrio.raw.read(path, layer="r_clusters", return_fids=True)
    hulls = hulls[ids.argsort()]
    assert meta["crs"] == "EPSG:32633"
    check_hulls(db, hulls, shapes)
    result.drop()
    assert db.column("SELECT table_name FROM gpkg_contents") == ["t"]
    db.connection.close()
