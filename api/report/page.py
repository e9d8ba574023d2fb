"""The report: one page that loads nothing."""

from typing import Any

import jinja2

from shoal import words
from shoal.engine.errors import InputError
from shoal.engine.labels import NOISE
from shoal.jobs.study import Study
from shoal.report.canvas import Colours, Picture
from shoal.report.pictures import PICTURES

LISTED = 50  # clusters

_SHOWN_FINDINGS = 16


def page_of(study: Study) -> str:
    """Without its source, a clustering still has its facts and some of its pictures."""
    entry, colours, lack = study.entry, Colours(study.sizes), None
    try:
        profiles = study.profiles if study.sample else []
    except InputError as error:
        if study.describe != study.job.data.describe:
            raise
        profiles, lack = [], f"There are no profiles, and some pictures are missing: {error}."
    study.workspace.progress.stage("Drawing")
    names = ("dendrogram", "silhouette", "history") if lack else PICTURES
    drawn = {name: PICTURES[name](study, colours) for name in names}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shoal.report", "."), autoescape=True, trim_blocks=True,
        lstrip_blocks=True, undefined=jinja2.StrictUndefined,
    )  # fmt: skip
    definition = (entry.definition[key] for key in ("algorithm", "table", "options"))
    return environment.get_template("page.html").render(
        words=words, name=entry.name.name, definition=entry.definition, facts=entry.facts,
        command=words.command_of(*definition), quality=_quality(entry.facts), sizes=study.sizes,
        colours=colours, profiles={each.cluster: each for each in profiles}, noise=NOISE,
        warnings=[*entry.facts["warnings"], *filter(None, [lack])], shown=_SHOWN_FINDINGS,
        pictures={name: _inline(each) for name, each in drawn.items() if each is not None},
    )  # fmt: skip


def _inline(picture: Picture) -> dict[str, Any]:
    is_wide = picture.get_figwidth() > 10
    return {
        "title": picture.title,
        "caption": picture.caption,
        "svg": picture.svg(),
        "is_wide": is_wide,
    }


def _quality(facts: dict[str, Any]) -> list[tuple[str, str]]:
    found = []
    if facts.get("silhouette") is not None:
        found.append((f"{facts['silhouette']:z.2f}", f"silhouette: {facts['reading']}"))
    if facts.get("sample_silhouette") is not None:
        found.append((f"{facts['sample_silhouette']:z.2f}", "classic silhouette"))
    if facts.get("cost") is not None:
        found.append((words.amount(facts["cost"]), facts["cost_kind"]))
    return found + [
        (str(value), f"{name}, chosen") for name, value in (facts["chosen"] or {}).items()
    ]
