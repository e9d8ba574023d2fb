"""A thematic map from multi-band pixels: `python thematic_map.py [PIXELS.csv]`.

Each numeric column is a band, but for any col and row. Without a file, a scene is made up.
"""

import sqlite3
import sys

import numpy as np
import pandas as pd

import shoal

if sys.argv[1:]:
    pixels = pd.read_csv(sys.argv[1]).select_dtypes("number")
else:
    rng, (col, row) = np.random.default_rng(0), np.indices((180, 120)).reshape(2, -1)
    height = np.sin(col / 17) + np.cos(row / 13) + np.sin((col + row) / 29)
    spectra = np.array(
        [[60, 40, 25, 10], [40, 70, 40, 150], [70, 95, 85, 120], [120, 125, 130, 110]]
    )
    bands = spectra[np.digitize(height, [-1, 0.2, 1.3])] + rng.normal(0, 7, (len(col), 4))
    pixels = pd.DataFrame(bands, columns=["blue", "green", "red", "infrared"]).assign(
        col=col, row=row
    )
pixels.to_sql("pixels", sqlite3.connect("scene.db"), if_exists="replace", index=False)

db, names = shoal.connect("scene.db"), list(pixels.columns.difference(["col", "row"], sort=False))
classes = db.cluster(
    "pixels", shoal.GaussianMixture(n_components="2..6"), columns=names, write_column="class",
    name="classes",
)  # fmt: skip
print(f"{classes.k} classes of ground. See", classes.report("classes.html"))

if "col" in pixels:  # adjacent pixels of one class make a region
    regions = db.cluster(
        "pixels", shoal.GDBSCAN(eps=1.5, min_samples=4, same="class"), columns="col,row",
        name="regions",
    )  # fmt: skip
    regions.plot().savefig("regions.png")
    print(f"{regions.clusters} regions. See regions.png")
