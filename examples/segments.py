"""Customer segments from a purchase log: `python segments.py [LOG.csv]`.

The log has the columns customer_id, date and dollar_value. Without one, it is made up.
"""

import sqlite3
import sys

import numpy as np
import pandas as pd

import shoal

if sys.argv[1:]:
    log = pd.read_csv(sys.argv[1])
else:
    rng = np.random.default_rng(0)
    orders = rng.choice([1, 4, 20], 3000, p=[0.6, 0.3, 0.1])
    ids = np.arange(3000).repeat(rng.poisson(orders - 0.8) + 1)
    days = pd.to_timedelta(rng.integers(540, size=len(ids)), "D") + pd.Timestamp("2024-01-01")
    values = rng.lognormal(3.2, 0.5, len(ids))
    log = pd.DataFrame({"customer_id": ids, "date": days, "dollar_value": values})

db = sqlite3.connect("segments.db")
log.to_sql("purchases", db, if_exists="replace", index=False)
db.execute("""
    CREATE VIEW IF NOT EXISTS customers AS
    SELECT customer_id, count(*) AS orders, sum(dollar_value) AS spend, min(date) AS joined,
           (SELECT julianday(max(date)) FROM purchases) - julianday(max(date)) AS days_idle
    FROM purchases GROUP BY customer_id""")

segments = shoal.connect("segments.db").cluster(
    "customers", shoal.KMeans(n_clusters="3..7"), columns="days_idle,orders,spend",
    log="orders,spend", scale="standard", key="customer_id", describe="joined", name="segments",
)  # fmt: skip
print(segments.to_pandas("rules")[["cluster", "size", "rule", "coverage"]].to_string(index=False))
print("See", segments.report("segments.html"))
