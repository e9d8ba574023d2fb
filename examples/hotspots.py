"""Live hotspots, driven by SQL: `python hotspots.py [EVENTS.csv]`.

The file has the columns date, lon and lat. Without one, the events are made up.
"""

import json
import sqlite3
import sys

import numpy as np
import pandas as pd

import shoal

if sys.argv[1:]:
    events = pd.read_csv(sys.argv[1])[["date", "lon", "lat"]]
else:
    rng = np.random.default_rng(0)
    days, spots = rng.integers(45, size=9000), rng.uniform(0, 0.06, (60, 2))
    places = spots[days // 3 + rng.integers(12, size=9000)] + rng.normal(0, 0.0012, (9000, 2))
    places[::3] = rng.uniform(0, 0.06, (3000, 2))
    dates = (np.datetime64("2024-01-01") + days).astype(str)
    events = pd.DataFrame({"date": dates, "lon": places[:, 0] - 95.4, "lat": places[:, 1] + 29.7})

db = sqlite3.connect("hotspots.db")
events.to_sql("feed", db, if_exists="replace", index=False)
db.isolation_level = None  # from here on, each statement commits
days = sorted(events["date"].unique())[:45]
db.execute("CREATE TABLE IF NOT EXISTS recent (id INTEGER PRIMARY KEY, date, lon REAL, lat REAL)")
db.execute("DELETE FROM recent")
db.execute("INSERT INTO recent (date, lon, lat) SELECT * FROM feed WHERE date < ?", [days[14]])

worker = shoal.connect("hotspots.db")  # in production, `shoal worker hotspots.db` runs beside you
worker.install()
options = {"lon": "lon", "lat": "lat", "eps": "200m", "min_samples": 12, "watch": True}
db.execute(
    "INSERT INTO shoal_requests (source, algorithm, options) VALUES ('recent', 'dbscan', ?)",
    [json.dumps(options | {"name": "hotspots"})],
)
for old, new in zip(days, days[14:], strict=False):  # a window of two weeks moves on
    db.execute("DELETE FROM recent WHERE date = ?", [old])
    db.execute("INSERT INTO recent (date, lon, lat) SELECT * FROM feed WHERE date = ?", [new])
    worker.work(once=True)

print(pd.read_sql("SELECT event, count(*) AS times FROM shoal_events GROUP BY 1", db))
print("See", worker.clustering("hotspots").report("hotspots.html"))
