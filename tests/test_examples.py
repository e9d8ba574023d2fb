"""Each example runs by itself, and on its real table."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = {
    "segments": ("mixed/cdnow_purchases.csv.gz", "orders"),
    "visitors": ("weblog/access_log.csv.gz", "sessions: pages HAS"),
    "topics": ("text/banking77.csv.gz", "card"),
    "thematic_map": ("multidim/landsat_satellite.csv.gz", "classes of ground"),
    "hotspots": ("points/houston_crime_2010.csv.gz", "birth"),
}
FOLDER = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
@pytest.mark.thinned
def test_an_example(name, is_real, request, tmp_path, monkeypatch, capsys):
    table, expected = EXAMPLES[name]
    arguments = [str(request.getfixturevalue("data") / table)] if is_real else []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(FOLDER / f"{name}.py"))
    assert expected in capsys.readouterr().out
    assert all("<svg" in page.read_text() for page in [next(tmp_path.glob("*.html"))])
