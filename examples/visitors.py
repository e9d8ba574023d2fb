"""Visitor groups from a web log: `python visitors.py [LOG.csv]`.

The log has the columns client, ts and path. Without one, it is made up.
"""

import sqlite3
import sys

import numpy as np
import pandas as pd

import shoal

if sys.argv[1:]:
    log = pd.read_csv(sys.argv[1])
else:
    rng, hits = np.random.default_rng(0), []
    for visit in range(1500):
        area = rng.choice(["shop", "blog", "docs", "jobs"], p=[0.4, 0.3, 0.2, 0.1])
        start = pd.Timestamp("2024-05-01") + pd.Timedelta(minutes=7 * visit)
        pages = ["/", *(f"/{area}/{page}" for page in rng.integers(6, size=rng.integers(2, 9)))]
        hits += [(visit % 400, start + pd.Timedelta(minutes=i), p) for i, p in enumerate(pages)]
    log = pd.DataFrame(hits, columns=["client", "ts", "path"])

db = sqlite3.connect("visitors.db")
log.to_sql("hits", db, if_exists="replace", index=False)
db.execute("""
    CREATE VIEW IF NOT EXISTS sessions AS
    WITH gaps AS (  -- a session ends after half an hour of silence
        SELECT *, julianday(ts) - lag(julianday(ts)) OVER (PARTITION BY client ORDER BY ts) AS gap
        FROM hits
    ), numbered AS (
        SELECT *, total(gap > 1 / 48.0) OVER (PARTITION BY client ORDER BY ts) AS visit FROM gaps
    )
    SELECT client, CAST(visit AS integer) AS visit, count(*) AS requests,
           json_group_array(DISTINCT path) AS pages
    FROM numbered GROUP BY client, visit""")

groups = shoal.connect("visitors.db").cluster(
    "sessions", shoal.DBSCAN(eps=0.3, min_samples=8), set="pages", key="client,visit",
    describe="requests", name="visitor_groups",
)  # fmt: skip
for profile in groups.profiles(6):
    print(f"{profile['size']:5} sessions: {profile['rule'] or 'like no others'}")
print("See", groups.report("visitors.html"))
