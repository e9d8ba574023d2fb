"""The tables that the benchmarks run on."""

import csv
import gzip
import os
from pathlib import Path

import numpy as np


def towns(rows, dimensions=2, seed=0):
    """Map-like points: Gaussian towns of Zipf-distributed sizes over 10% uniform noise, shuffled.

    The area grows with the rows, so one eps suits every size.
    """
    rng = np.random.default_rng(seed)
    count = max(8, rows // 2000)
    side = 100.0 * (rows / 1e6) ** (1 / dimensions)
    centres = rng.uniform(0, side, (count, dimensions))
    shares = 1 / np.arange(1, count + 1) ** 0.8
    spreads = rng.lognormal(np.log(0.25), 0.5, count)
    settled = int(rows * 0.9)
    town = rng.choice(count, settled, p=shares / shares.sum())
    offsets = rng.standard_normal((settled, dimensions)) * spreads[town, None]
    noise = rng.uniform(0, side, (rows - settled, dimensions))
    return np.vstack([centres[town] + offsets, noise])[rng.permutation(rows)]


def real_points():
    """(name, points, eps) for each real set, if SHOAL_TEST_DATA says where they are."""
    sets = [
        ("geonames_cities500.csv.gz", ("lon", "lat"), 0.1),
        ("houston_crime_2010.csv.gz", ("lon", "lat"), 0.0015),
        ("mopsi_finland.csv", ("lon_e4", "lat_e4"), 100.5),
    ]
    for name, columns, eps in sets if "SHOAL_TEST_DATA" in os.environ else ():
        path = Path(os.environ["SHOAL_TEST_DATA"], "points", name)
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            rows = [[row[column] for column in columns] for row in csv.DictReader(file)]
        yield name.split("_")[0], np.array([row for row in rows if all(row)], float), eps


def blobs(rows, dimensions, clusters, seed=0):
    """Equally sized, overlapping Gaussian clusters."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(-10, 10, (clusters, dimensions))
    return centres[rng.integers(clusters, size=rows)] + 3 * rng.standard_normal((rows, dimensions))


def categories(rows, columns=12, clusters=10, seed=0):
    """Codes 0 to 7 around random modes, with 30% of the cells redrawn."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(8, size=(clusters, columns))[rng.integers(clusters, size=rows)]
    redrawn = rng.random(codes.shape) < 0.3
    codes[redrawn] = rng.integers(8, size=redrawn.sum())
    return codes
