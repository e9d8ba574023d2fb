"""The programs that are timed. Each runs in a process of its own, since the threads of PyPI
`dbscan` keep spinning after it returns, and so that each has its own peak memory."""

import json
import sys
import time

import numpy as np

MIN_SAMPLES = 10


def on_array(who, path, eps):
    """Prints the best time of several, after a warm-up, and the count of core rows."""
    if who == "shoal":
        import shoal

        def count_core(X):
            model = shoal.DBSCAN(eps=float(eps), min_samples=MIN_SAMPLES).fit(X)
            return len(model.core_sample_indices_)

    else:
        import dbscan

        def count_core(X):
            return int(dbscan.DBSCAN(X, float(eps), MIN_SAMPLES)[1].sum())

    X, times = np.load(path), []
    count_core(X[:5000].copy())
    while len(times) < 20 and sum(times) < 5:
        start = time.perf_counter()
        core = count_core(X)
        times.append(time.perf_counter() - start)
    print(json.dumps({"seconds": min(times), "core": core}))


def script(url, table, eps):
    """The best hand-built way: ADBC read, PyPI `dbscan`, ADBC write, an index on the key."""
    import dbscan
    import pyarrow as pa

    if url.startswith("postgresql:"):
        from adbc_driver_postgresql import dbapi
    else:
        from adbc_driver_sqlite import dbapi

    with dbapi.connect(url) as connection, connection.cursor() as cursor:
        if not url.startswith("postgresql:"):
            cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": "65536"})
        cursor.execute(f"SELECT id, x, y FROM {table}")
        rows = cursor.fetch_arrow_table()
        X = np.column_stack([rows["x"], rows["y"]])
        labels, core = dbscan.DBSCAN(X, float(eps), MIN_SAMPLES)
        cursor.adbc_ingest("peer", pa.table({"id": rows["id"], "cluster": labels, "core": core}))
        cursor.execute("CREATE UNIQUE INDEX peer_key ON peer (id)")
        connection.commit()


if __name__ == "__main__":
    {"on_array": on_array, "script": script}[sys.argv[1]](*sys.argv[2:])
