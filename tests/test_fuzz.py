"""Whatever Shoal parses gives a value or one of its own errors, however it is damaged."""

from contextlib import suppress

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.engine.access import Rows
from shoal.engine.algorithms import ALGORITHMS
from shoal.engine.options import options_of
from shoal.engine.shelf import Shelf
from shoal.engine.workspace import Workspace
from shoal.jobs.definition import Data, Job
from shoal.jobs.schedules import next_run
from shoal.storage.categories import CategoryReader, Room
from shoal.storage.names import relation_readings
from shoal.storage.numbers import NumberReader
from shoal.storage.objects import reader_for
from shoal.storage.page_format import DamagedPage, decode_pages, decode_rows, encode_rows
from shoal.storage.tables import Form
from tests.effort import repeats

SHAPE = shapely.MultiPolygon([shapely.Point(179, 1).buffer(2, 1), shapely.box(0, 0, 1, 1)])
VALUES = [
    "1.5e3", "[1, 2.5]", "{1,NULL}", "2024-02-03 10:11:12+01", "10:11", '["a", 1]', '{"a b",c}',
    "naïve 東京", SHAPE.wkt, "SRID=4326;POINT (1 2)", SHAPE.wkb_hex, shapely.to_geojson(SHAPE),
]  # fmt: skip
OPTIONS = ["5", "0.5", "150m", "2..9", "auto", "a,b", "a=10min", "5%", "[[0, 1]]", "1GB", "4326"]
LETTERS = st.sampled_from("0123456789e.,-+ \"'\\[]{}():=%\n\0") | st.characters(codec="utf-8")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)


@st.composite
def damaged(draw, seeds):
    value = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(0, 3))):
        at, lost = draw(st.integers(0, len(value))), draw(st.sampled_from([0, 1, 2, 999]))
        new = draw(
            st.binary(max_size=3) if isinstance(value, bytes) else st.text(LETTERS, max_size=3)
        )
        value = value[:at] + new + value[at + lost :]
    return value


@settings(max_examples=repeats(400))
@given(damaged([encode_rows(Rows(np.eye(3), np.arange(3), w)) for w in (None, np.ones(3))]))
def test_pages(body):
    """As if the checksum had let it through."""
    with suppress(DamagedPage):
        rows = decode_rows(memoryview(body))
        assert len(rows.points) == len(rows.numbers) <= len(body) // 8
    with suppress(DamagedPage):
        ids, points, sizes = decode_pages([memoryview(body)] * 2)
        assert len(ids) == len(points) == sum(sizes)


@pytest.mark.parametrize(
    "kind", ["numbers", "categories", "jaccard", "documents", "shapes", "globe"]
)
@settings(max_examples=repeats(300))
@given(
    st.lists(
        damaged(VALUES)
        | damaged([SHAPE.wkb, b"GP\0\1" + bytes(4) + SHAPE.geoms[1].wkb])
        | st.floats()
        | st.none(),
        min_size=1,
        max_size=2,
    )
)
def test_values(kind, values):
    workspace = Workspace(threads=1)
    form = Form("shapes", crs="4326", area=True) if kind == "globe" else Form(kind)
    plain = {"numbers": NumberReader("v"), "categories": CategoryReader("v", False, Room())}
    reader = plain[kind] if kind in plain else reader_for(workspace, "v", form, Shelf(workspace))
    with suppress(shoal.InputError):
        assert len(reader.read(values)) == len(values)


@settings(max_examples=repeats(1500))
@given(
    st.data(),
    st.sampled_from(list(ALGORITHMS)),
    damaged(OPTIONS)
    | SCALARS
    | st.lists(SCALARS, max_size=2)
    | st.dictionaries(st.text(max_size=1), SCALARS, max_size=1),
)
def test_options(data, algorithm, value):
    option = data.draw(st.sampled_from(options_of(ALGORITHMS[algorithm]) + options_of(Data)[:4]))
    with suppress(shoal.InputError):
        job = Job.of("t", algorithm, {"columns": "x", option.name: value})
        assert Job.of("t", algorithm, job.options).options == job.options


@settings(max_examples=repeats(300))
@given(damaged(["*/5 3 1-9 * MON", "@daily", 'a."B ""c"', "Europe/Paris"]))
def test_schedules_and_names(text):
    for cron, zone in ((text, "UTC"), ("0 3 * * *", text)):
        with suppress(shoal.InputError):
            assert next_run(cron, zone, 1e9) > 1e9
    with suppress(shoal.InputError):
        assert relation_readings(text, folds=True)
