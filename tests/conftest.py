import gc
import itertools
import json
import os
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from shoal import cli
from shoal.storage.paging import PageLimits
from tests import effort
from tests.databases import Db
from tests.server import running_server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # the imported modules are many objects, and no garbage

_NUMBERS = itertools.count()


def pytest_collection_modifyitems(config, items):
    tests = itertools.groupby(items, lambda item: (item.path, item.originalname))
    kept = [case for _, cases in tests for case in effort.chosen(list(cases))]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.fixture(scope="session")
def server():
    with running_server() as running:
        yield running


@pytest.fixture
def new_db(request, tmp_path):
    """Makes empty databases. In PostgreSQL an ordinary role owns them."""

    def make(kind):
        name = f"db{next(_NUMBERS)}"
        if kind == "sqlite":
            made = Db(tmp_path / f"{name}.db")
        else:
            server = request.getfixturevalue("server")
            server.as_superuser(f"CREATE DATABASE {name} OWNER analyst")
            server.as_superuser("ALTER SCHEMA public OWNER TO analyst", name)
            request.addfinalizer(lambda: server.as_superuser(f"DROP DATABASE {name} (FORCE)"))
            made = Db(server.url(name))
        made.name = name
        request.addfinalizer(made.connection.close)
        return made

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, new_db):
    return new_db(request.param)


@pytest.fixture
def pg(new_db):
    return new_db("postgres")


@pytest.fixture
def postgis(pg, server):
    if not pg.sql("SELECT FROM pg_available_extensions WHERE name = 'postgis'"):
        pytest.skip("PostGIS is not installed")
    server.as_superuser("CREATE EXTENSION postgis", pg.name)
    return pg


@pytest.fixture
def lite(new_db):
    return new_db("sqlite")


@pytest.fixture
def small_pages(monkeypatch):
    """Makes runs use pages of so many rows, and tiles of three pages."""

    def use(rows):
        limits = PageLimits(resident=0, tile=3 * rows, page=rows)
        monkeypatch.setattr(PageLimits, "within", lambda *_: limits)

    return use


@pytest.fixture(scope="session")
def data():
    if "SHOAL_TEST_DATA" not in os.environ:
        pytest.skip("SHOAL_TEST_DATA does not name a folder of real tables")
    return Path(os.environ["SHOAL_TEST_DATA"])


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capsys):
    """Runs a command line in this process. The word DB stands for the database."""

    def run(line, db=None):
        capsys.readouterr()
        status = cli.execute([db.url if word == "DB" else word for word in shlex.split(line)])
        out, err = capsys.readouterr()
        lines = [line for line in err.splitlines(keepends=True) if "Compiling" not in line]
        return Outcome(status, out, "".join(line for line in lines if " s] " not in line))

    return run
