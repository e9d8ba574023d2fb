"""The manual is true: its examples run, and it names every command and option."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import click
import pytest

from shoal import cli
from tests import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(sh|sql|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "demo.db"
    assert cli.execute(["demo", str(path)]) == 0
    return path


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, demo, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("demo.db").write_bytes(demo.read_bytes())
    names = {}
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", "").splitlines() if language != "python" else ():
            if language == "sh":
                outcome = command(line.removeprefix("shoal "))
                assert outcome.status == 0, outcome.err
            else:
                with closing(sqlite3.connect("demo.db")) as connection:
                    assert connection.execute(line).fetchall()


def words_of(command):
    if isinstance(command, click.Group):
        return {word for name, sub in command.commands.items() for word in {name} | words_of(sub)}
    return {flag for each in command.params if isinstance(each, click.Option) for flag in each.opts}


def test_every_command_and_option_is_in_the_manual():
    assert reference.PAGE.read_text() == reference.text(), "run make reference"
    manual = "".join(page.read_text() for page in PAGES if page != reference.PAGE)
    assert words_of(cli.shoal) <= set(re.findall(r"[-\w]+", manual))
    assert set(re.findall(r"`(--[-\w]+)", manual)) <= words_of(cli.shoal) | {"--help"}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (target or page.name)).read_text(errors="replace"), re.M
            )
            assert not anchor or anchor in [
                h.lower().replace("`", "").replace(" ", "-") for h in headings
            ]
