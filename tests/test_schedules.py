"""Schedules, and job files."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

import shoal
from shoal.jobs.schedules import next_run
from tests.test_worker import jobs, own, until, working

FILE = """
[indexes.ix]
table = "t"
columns = ["x"]

[clusterings.r]
table = "t"
algorithm = "dbscan"
columns = ["x"]
eps = 1
min-samples = 2
schedule = "0 3 * * *"
"""


@pytest.mark.parametrize(
    ("cron", "start", "runs"),
    [
        ("30 2 * * *", "2027-03-27T00:00", ["27 01:30", "28 01:00", "29 00:30"]),
        ("30 2 * * *", "2027-10-30T00:00", ["30 00:30", "31 00:30", "01 01:30"]),
        ("30 2 * * *", "2027-10-31T01:10", ["01 01:30"]),
        ("30 * * * *", "2027-10-31T00:00", ["31 00:30", "31 01:30", "31 02:30"]),
    ],
)
def test_no_run_is_doubled_or_lost_at_a_clock_change(cron, start, runs):
    moment = datetime.fromisoformat(start + "Z").timestamp()
    for expected in runs:
        moment = next_run(cron, "Europe/Paris", moment)
        assert f"{datetime.fromtimestamp(moment, UTC):%d %H:%M}" == expected


def test_one_catch_up_with_two_workers(db, command):
    db.points([0, 1, 5])
    result = db.cluster()
    assert "T03:00:00+09:00" in command("schedule DB r '0 3 1 1 *' --timezone Asia/Tokyo", db).out
    db.sql("UPDATE t SET x = 2 WHERE x = 5")
    assert shoal.connect(db.url).work(once=True)["done"] == 0
    with working(db), working(db):
        db.sql(f"UPDATE {own(db, 'schedules')} SET due = 0")
        until(lambda: ("done",) in jobs(db))
    assert (jobs(db), db.labels()) == ([("done",)], [0, 0, 0])
    assert result.schedule()["next"].endswith("-01-01T03:00:00+09:00")
    assert command("schedule DB r --off --json", db).json["schedule"] is None
    result.set_schedule("* * * * *")
    result.drop()
    assert db.sql(f"SELECT * FROM {own(db, 'schedules')}") == []


def test_a_job_file_is_applied_once(db, command, tmp_path):
    def actions(text, more=""):
        (tmp_path / "jobs.toml").write_text(text)
        steps = command(f"apply DB {tmp_path / 'jobs.toml'} --json {more}", db).json["steps"]
        return [step["action"] for step in steps]

    db.points([0, 1, 5])
    before = db.relations()
    assert (actions(FILE, "--dry-run"), db.relations()) == (["create"] * 3, before)
    assert (actions(FILE), db.labels()) == (["create"] * 3, [0, 0, -1])
    before = db.relations()
    assert (actions("\ufeff" + FILE.replace("\n", "\r\n")), db.relations()) == (
        ["unchanged"] * 3,
        before,
    )
    changed = FILE.replace("eps = 1", "eps = 4").replace('schedule = "0 3 * * *"', "")
    assert (actions(changed), db.labels()) == (["unchanged", "replace", "remove"], [0, 0, 0])
    changed += 'write_column = "c"'
    actions(changed)
    for harm in ("DROP VIEW r_clusters", "UPDATE t SET c = NULL", "ALTER TABLE t DROP c"):
        db.sql(harm)
        assert (actions(changed)[1], actions(changed)[1]) == ("replace", "unchanged")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eps", "esp", "[clusterings.r]: there is no option 'esp'; did you mean 'eps'?"),
        ("[indexes", "[index", "no section 'index'; did you mean 'indexes'?"),
        ("[clusterings.r]", "[[clusterings]]", "a heading such as [clusterings.NAME]"),
        ('algorithm = "dbscan"', "", "it needs algorithm"),
        ("[clusterings.r]", "[clusterings.R]\n[clusterings.r]", "is there twice"),
        ("0 3", "0 25", "no cron expression"),
        ("eps = 1", 'timezone = "Europe/Pariss"', "did you mean 'Europe/Paris'"),
        ("eps = 1", "eps = ", "line 10"),
    ],
)
def test_a_wrong_file_changes_nothing(lite, command, tmp_path, old, new, message):
    lite.points([0, 1, 5])
    Path(path := tmp_path / "jobs.toml").write_text(FILE.replace(old, new))
    before, outcome = lite.relations(), command(f"apply DB {path}", lite)
    assert (outcome.status, message in outcome.err, lite.relations()) == (2, True, before)


def test_apply_starts_changes_and_ends_a_watch(db, command, tmp_path):
    db.points([0, 1, 5])
    path, found = tmp_path / "jobs.toml", []
    for watch in ("true", "true", "{ history = 5 }", "false"):
        entry = 'table = "t"\nalgorithm = "dbscan"\ncolumns = ["x"]\neps = 1'
        path.write_text(f"[clusterings.r]\n{entry}\nwatch = {watch}")
        assert command(f"apply DB {path}", db).status == 0
        clustering = shoal.connect(db.url).clustering("r")
        found.append((clustering.watching() or {}).get("history"))
    assert found == [1000, 1000, 5, None]
