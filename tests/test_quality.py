"""With default settings, on real and published tables, costs are no worse than the peers'.

Each cost is a mean over two seeds here. `make benchmark ONLY=quality` takes ten, on more tables.
"""

import json

import numpy as np
import pytest

import shoal
from benchmarks import quality
from tests.test_real_tables import imported, read


@pytest.mark.parametrize("method", quality.NUMERIC)
@pytest.mark.parametrize(
    "name", ["benchmarks/aggregation", "benchmarks/r15", "elki/hierarchical_2d"]
)
def test_numbers(data, name, method):
    assert quality.excess(method, *quality.table(data, name), seeds=2) <= 0.01


def test_a_sample_does_not_miss_the_outliers(data):
    assert quality.excess("kmeans", *quality.table(data, "multidim/shuttle"), seeds=2) <= 0.01


@pytest.mark.parametrize("name", ["categorical/house_votes_84", "categorical/soybean_small"])
def test_categories(data, name):
    assert quality.excess("kmodes", *quality.table(data, name), seeds=2) <= 0.01


def test_elkis_sizes(data):
    cases = json.loads((data / "expected.json").read_text())["cases"]
    certain = [c for c in cases if (c["cross_check"] or {}).get("agrees")]
    for case in (c for c in certain if c["algorithm"] in ("clarans", "em")):
        X, _ = quality.table(data, case["file"].removesuffix(".csv"))
        given = case["parameters"]
        if case["algorithm"] == "em":
            model = shoal.GaussianMixture(
                n_components=given["k"], covariance_type=given["covariance"]
            )
        else:
            model = shoal.CLARANS(n_clusters=given["k"], num_local=given["num_local"])
        assert sorted(np.bincount(model.fit_predict(X))) == case["expected"]["cluster_sizes"]


@pytest.mark.thinned("sqlite")
def test_customers_with_a_long_tail(db, data):
    imported(db, *read(data, "mixed/cdnow_purchases"))
    db.sql(
        "CREATE VIEW c AS SELECT customer_id, count(*) AS orders, "
        "sum(CAST(dollar_value AS real)) AS spend FROM t GROUP BY 1"
    )
    options = {"columns": "orders,spend", "key": "customer_id", "scale": "standard"}
    plain = shoal.connect(db.url).cluster("c", "kmeans", **options)
    logged = shoal.connect(db.url).cluster("c", "kmeans", **options, log="orders,spend")
    assert (plain.reading, "try --log" in plain.warnings[0]) == ("strong", True)
    assert not any("--log" in warning for warning in logged.warnings)
