"""A process that runs, indexes and refreshes without end, and what must hold however it stops."""

import itertools
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import shoal
from tests.databases import Db

ROWS = 4000


def prepare(db):
    """In `t`, eps 1 makes pairs and eps 3 fours. `u` is a chain whose row 0 joins it or not."""
    ids = np.arange(ROWS)
    db.points(ids // 4 * 10 + np.array([0, 1, 4, 5])[ids % 4])
    db.points([100, *range(100), *range(101, 300)], "u")
    db.cluster("u", name="w").watch()
    work(db, 0)
    return len(db.relations())


def work(db, step):
    db.cluster(eps=(1, 3)[step % 2], write_column="c")
    shoal.connect(db.url).create_index("t", columns="x", name="i")
    db.sql("UPDATE u SET x = -x WHERE id = 0")
    shoal.connect(db.url).clustering("w").refresh()


@contextmanager
def working(db):
    """The process, once it is warm. It exits with 3 on an error that Shoal has words for."""
    command, pipe = [sys.executable, "-m", "tests.faults", db.url], subprocess.PIPE
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, cwd=root) as process:
        try:
            assert process.stdout.readline() == "warm\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def check_whole(db):
    """Each result is all of one that could have been published, and agrees with the catalog."""
    connection = shoal.connect(db.url)
    size = {1: 2, 3: 4}[connection.clustering("r").options["eps"]]
    labels = np.reshape(db.labels(), (-1, size))
    assert (labels.size, np.ptp(labels, axis=1).max()) == (ROWS, 0)
    assert db.labels("r_clusters", "cluster", "1") == sorted(labels[:, 0])
    assert db.sql("SELECT count(*) FROM t GROUP BY c LIMIT 1")[0][0] in (2, 4)
    sizes = db.column("SELECT count(*) FROM w WHERE cluster >= 0 GROUP BY cluster ORDER BY 1")
    assert sizes == db.labels("w_clusters", "size", "1")
    assert sizes in ([300], [100, 199])
    assert len(sizes) == connection.clustering("w").clusters
    assert connection.index("i").nearest([[13.9]], 1)[0].ravel().tolist() == [6]


def check_recovery(db, relations):
    """The next round works, and leaves no debris."""
    check_whole(db)
    work(db, 1)
    check_whole(db)
    assert db.labels("t", "c") == db.labels()
    is_joined = db.column("SELECT x FROM u WHERE id = 0") == [100]
    assert db.column("SELECT count(*) FROM w_clusters") == [2 - is_joined]
    assert len(db.relations()) == relations


if __name__ == "__main__":
    own = Db(sys.argv[1])
    try:
        for number in itertools.count():
            work(own, number)
            if not number:
                print("warm", flush=True)
    except (shoal.ShoalError, own.connection.OperationalError) as error:
        print(error, file=sys.stderr)
        sys.exit(3)
