"""The command line: what it prints, and how it refuses."""

import os
import pty
import shlex
import subprocess
import sys

import pytest

from tests.databases import SHOAL

RUN = "run dbscan DB t --columns x --eps 1 --min-samples 2"


def test_a_clustering_from_run_to_uninstall(db, command):
    db.points([0, 1, 1, 5, None])
    ran = command(RUN, db)
    assert ran.out.startswith("t_dbscan: 1 cluster in 5 rows; 1 noise (20.0%), 1 skipped; exact")
    clusters, labels = (db.sql(line) for line in ran.out.splitlines()[1:])
    assert (clusters, len(labels)) == ([(0, 3, 3, 2, pytest.approx(2 / 3), 0, 1)], 5)
    assert "Skipped 1 of 5 rows" in ran.err

    db.insert("t", [(5, 5)])
    facts = command("refresh DB t_dbscan --full --json --memory 32MB", db).json
    expected = {
        "name": "t_dbscan",
        "rows": 6,
        "clusters": 2,
        "noise": 0,
        "skipped": 1,
        "exact": True,
    }
    assert facts.items() >= expected.items()
    assert facts["seconds"] > 0

    assert "t_dbscan" in command("list DB", db).out
    assert [c["rows"] for c in command("list DB --json", db).json["clusterings"]] == [6]
    assert [c["size"] for c in command("show DB t_dbscan --json", db).json["largest"]] == [3, 2]
    (again,) = [
        line for line in command("show DB t_dbscan", db).out.splitlines() if "shoal run" in line
    ]
    assert "--memory" not in again
    assert command(again.removeprefix("  shoal") + " --json", db).json.items() >= expected.items()

    assert command("drop DB t_dbscan --json", db).json["dropped"] == ["t_dbscan"]
    assert command("list DB", db).out == "No clusterings.\n"
    assert command("uninstall DB --json", db).json == {"dropped": []}
    assert not [name for name in db.relations() if "shoal" in name]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run dbscan DB place --columns x --eps 1", "did you mean 'places'"),
        ("run dbscn DB places --columns x --eps 1", "dbscan"),
        ("--columns prize --eps 1", "did you mean 'price'"),
        ("--columns x,x --eps 1", "named twice"),
        ("--columns x, --eps 1", "columns must be column names"),
        ("--eps 1", "--columns"),
        ("--lon x --eps 1m", "--lon and --lat go together"),
        ("--columns x --eps -1", "eps must be a number from 0"),
        ("--columns x --eps nan", "eps must be"),
        ("--columns x --eps 0,5", "eps must be"),
        ("--columns x --eps 150m", "has a unit"),
        ("--lon x --lat price --eps 150", "needs a unit, such as 150m"),
        ("--lon x --lat price --eps 3parsecs", "km"),
        ("--lon x --lat price --eps 1m --metric cosine", "on the globe"),
        ("--lon x --lat price --eps 1m --scale standard", "do not apply"),
        ("--columns x --eps 1 --min-samples 0", "min_samples must be a whole number"),
        ("--columns x --eps 1 --min-samples 2.5", "min_samples must be a whole number"),
        ("--columns x --eps 1 --metric taxi", "one of euclidean"),
        ("--columns x --eps 1 --p 3", "minkowski"),
        ("--columns x --eps 1 --metric minkowski --p 0", "above 0"),
        ("--columns x --eps 1 --memory 1MB", "at least 16MB"),
        ("--columns x --eps 1 --threads 0", "threads must be"),
        ("--columns x --eps 1 --scratch-dir no/such/folder", "a folder that exists"),
        ("--columns x --eps 1 --log price", "not one of the features"),
        ("--columns x --eps 1 --epz 2", "--eps"),
        ("--columns note --eps 1", "'note' holds 'cheap' at id = 1"),
        ("--columns x --eps 1 --weight price", "'price' holds -3.0 at id = 2: a weight cannot"),
        ("--columns x --eps 1 --key note", "'note' is NULL"),
        ("--columns x --eps 1 --key size", "not unique: more than one row has size = 7"),
        (
            "--columns x --eps 1 --key core",
            "key column 'core' is named like a column of the result",
        ),
        ("--columns x --eps 1 --group-by size", "'size' is named like"),
        ("--columns x --eps 1 --where 'prize > 1'", "the filter is wrong"),
        ("--columns x --eps 1 --name " + "n" * 1000, "too long"),
        ("--columns x --eps 1 --write-column " + "c" * 1001, "too long"),
        ("--columns x --eps 1 --name nowhere.r", "no schema 'nowhere'"),
        ("--columns x --eps 1 --store absent.db", "no SQLite file 'absent.db'"),
        ("run dbscan DB v --columns x --eps 1 --key id --write-column c", "it is a view"),
        ("refresh DB nothing", "no clustering 'nothing'"),
        ("show DB nothing", "no clustering"),
        ("drop DB places", "no clustering"),
        ("run dbscan absent.db t --columns x --eps 1", "no SQLite file"),
        ("list sqlite:///absent.db", "no SQLite file"),
        ("list notes.txt", "not a database"),
        ("demo notes.txt", "is not the demo's"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    db, command, tmp_path, monkeypatch, line, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a database, but long enough to have a header " * 9)
    columns = "id integer PRIMARY KEY, x real, price real, note text, size integer, core integer"
    db.table("places", columns, [(1, 0, 2, "cheap", 7, 1), (2, 1, -3, None, 7, 2)])
    db.sql("CREATE VIEW v AS SELECT * FROM places")
    before = db.relations(), sorted(tmp_path.iterdir())

    outcome = command(f"run dbscan DB places {line}" if line.startswith("--") else line, db)

    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome.err
    assert message in outcome.err
    assert (db.relations(), sorted(tmp_path.iterdir())) == before


def test_postgresql_refusals(pg, command, server):
    pg.table("t", "id integer PRIMARY KEY, x real, u uuid")
    pg.sql("GRANT CREATE ON SCHEMA public TO guest")

    def refusal(options="", role="analyst"):
        outcome = command(f"{RUN.replace('DB', server.url(pg.name, role))} {options}")
        assert (outcome.status, outcome.err.count("\n")) == (2, 1)
        return outcome.err

    assert "the most is 54 bytes" in refusal("--name " + "é" * 28)
    assert "the type uuid" in refusal("--columns u")
    assert "cannot hold labels" in refusal("--write-column u --overwrite")
    assert "permission denied for table t" in refusal(role="guest")
    pg.sql("GRANT SELECT ON t TO guest")
    assert "--catalog-schema" in refusal(role="guest")
    assert "cannot add column" in refusal("--catalog-schema public --write-column c", "guest")
    pg.sql(f"ALTER DATABASE {pg.name} SET default_transaction_read_only = on")
    assert "read-only" in refusal()


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("--columns x --eps 0.1", "Every row is noise. Try a larger --eps"),
        ("--columns x --eps 100", "Every row is in one cluster. Try a smaller --eps"),
        ("--columns x,y --eps 1500", "Column 'y' spreads 1,000 times as far"),
        ("--columns x,y --eps 0.5 --scale standard", ""),
    ],
)
def test_warnings(db, command, options, warning):
    db.points([(x, 1000 * x) for x in (0, 1, 2, 20, 21, 22)])
    outcome = command(f"run dbscan DB t --min-samples 2 --json {options}", db)
    assert warning in outcome.err
    assert len(outcome.json["warnings"]) == outcome.err.count("\n") == bool(warning)


def test_values_cannot_steer_the_terminal(db, command):
    db.table("t", "id integer PRIMARY KEY, g text, x text", [(1, "\x1b[2J[bold]\n", "1")])
    command("run dbscan DB t --columns x --eps 1 --min-samples 1 --group-by g", db)
    assert r"\x1b[2J[bold]\n" in command("show DB t_dbscan", db).out
    assert "\x1b" not in command("run dbscan DB t --columns g --eps 1", db).err


def test_progress_bars_only_on_a_terminal(lite):
    lite.points([0, 1, 5, 6])
    words = [*SHOAL, *RUN.replace("DB", lite.url).split(), "--json"]
    assert b"\x1b" not in subprocess.run(words, capture_output=True, check=True).stderr
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:
        shown = b""
        while b"Publishing" not in shown:
            shown += os.read(screen, 1 << 16)
        assert process.stdout.read().startswith(b'{"name"')
    assert b"\x1b[" in shown
    assert b"4 rows" in shown


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import shoal.cli", "numpy sqlalchemy rich"),
        ("import shoal; shoal.DBSCAN().fit([[0.0]])", "sklearn sqlalchemy psycopg"),
        (
            "import shoal; shoal.connect(sys.argv[1]).clustering('r').refresh()",
            "alembic psycopg rtree",
        ),
    ],
)
def test_only_what_is_needed_is_imported(lite, code, heavy):
    lite.points([0, 1])
    lite.cluster()
    script = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, lite.url], text=True)
    assert not set(heavy.split()) & set(loaded.split())


def test_the_demo_and_the_commands_it_suggests(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, _, page = command("demo").out.partition("\nOpen the report: ")
    assert page == (tmp_path / "demo.html").as_uri() + "\n"
    assert all(word in out for word in ("Tokyo", "São Paulo", "GeoNames", "CC BY 4.0"))
    for line in out.partition("Try next:\n")[2].splitlines():
        words = shlex.split(line)
        start = next(i for i, word in enumerate(words) if word.endswith("shoal"))
        assert command(shlex.join(words[start + 1 :])).status == 0
    assert command("demo --json").json["rows"] > 200_000
