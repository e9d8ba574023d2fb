"""Making a database agree with a job file. What the file does not name is left alone."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.engine.errors import InputError, suggestion
from shoal.engine.progress import Progress
from shoal.jobs import indexes, run, schedules
from shoal.jobs.definition import Job
from shoal.jobs.home import Home
from shoal.jobs.index_definition import IndexJob
from shoal.jobs.plan import Plan, make_plan
from shoal.storage import layout
from shoal.storage.names import lower

_SECTIONS = ("indexes", "clusterings")


@dataclass
class _Declared:
    job: Job
    overwrite: bool
    cron: str | None
    timezone: str


def apply(
    home: Home, path: Path, progress: Progress | None, *, dry_run: bool
) -> list[dict[str, str]]:
    """What was done to each thing, or would be. The whole file is checked first."""
    try:
        sections = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    for name in sections.keys() - _SECTIONS:
        hint = suggestion(name, _SECTIONS) or f"; the sections are {' and '.join(_SECTIONS)}"
        raise InputError(f"{path}: there is no section {name!r}{hint}")
    index_jobs, declared = {}, {}
    for name, options in _entries(path, sections, "indexes"):
        with _located(path, "indexes", name):
            index_jobs[name] = IndexJob.of(_required(options, "table"), options)
    for name, options in _entries(path, sections, "clusterings"):
        with _located(path, "clusterings", name):
            declared[name] = _clustering(options)

    steps = []
    for name, index_job in index_jobs.items():
        with _located(path, "indexes", name):
            steps.append(_step("index", name, indexes.plan(home, index_job).change))
            if steps[-1]["action"] != "unchanged" and not dry_run:
                indexes.create(home, index_job, progress)
    for name, each in declared.items():
        with _located(path, "clusterings", name):
            steps += _apply_clustering(home, name, each, progress, dry_run=dry_run)
    return steps


def _entries(
    path: Path, sections: dict[str, Any], section: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    entries = sections.get(section, {})
    if not isinstance(entries, dict) or not all(
        isinstance(each, dict) for each in entries.values()
    ):
        raise InputError(f"{path}: each of the {section} needs a heading such as [{section}.NAME]")
    for name, options in entries.items():
        if '"' not in name and sum(lower(name) == lower(other) for other in entries) > 1:
            raise InputError(f"{path}: [{section}.{name}] is there twice, in different case")
        if "name" in options:
            raise InputError(f"{path}: [{section}.{name}] has its name in its heading")
        yield (
            name,
            {key.replace("-", "_"): value for key, value in options.items()} | {"name": name},
        )


@contextmanager
def _located(path: Path, section: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: [{section}.{name}]: {error}") from None


def _required(options: dict[str, Any], key: str) -> str:
    if not isinstance(options.get(key), str):
        keys = ", ".join(name for name in options if name != "name")
        raise InputError(f'it needs {key} = "..."; its keys are {keys or "none"}')
    return str(options.pop(key))


def _clustering(options: dict[str, Any]) -> _Declared:
    table, algorithm = _required(options, "table"), _required(options, "algorithm")
    cron, timezone = options.pop("schedule", None), options.pop("timezone", None)
    if cron is not None:
        schedules.next_run(cron, timezone or "UTC", 0)
    elif timezone is not None:
        raise InputError("a timezone goes with a schedule")
    overwrite = options.pop("overwrite", False) is True
    return _Declared(Job.of(table, algorithm, options), overwrite, cron, timezone or "UTC")


def _apply_clustering(
    home: Home, name: str, declared: _Declared, progress: Progress | None, *, dry_run: bool
) -> Iterator[dict[str, str]]:
    plan = make_plan(home, declared.job, overwrite=declared.overwrite)
    wanted, previous = json.loads(json.dumps(plan.definition(home))), plan.previous
    action = "create" if previous is None else "replace"
    if previous and previous.definition == wanted and _is_whole(home, plan):
        action = "unchanged"
    old = previous and schedules.schedule_of(home, plan.name.sql)
    if action != "unchanged" and not dry_run:
        run.run(home, declared.job, progress, overwrite=declared.overwrite)
    yield _step("clustering", name, action)
    if old is None and declared.cron is None:
        return
    action = "remove" if declared.cron is None else "create" if old is None else "replace"
    if old and (old.cron, old.timezone) == (declared.cron, declared.timezone):
        action = "unchanged"
    elif not dry_run:
        schedules.set_schedule(home, plan.name.sql, declared.cron, declared.timezone)
    yield _step("schedule", name, action)


def _is_whole(home: Home, plan: Plan) -> bool:
    """Whether what the last run should have left is there."""
    with home.catalog(writes=False) as catalog:
        views = layout.view_names(plan.name)[: 2 + plan.job.algorithm.has_tree]
        if not all(map(catalog.database.find, views)):
            return False
    if plan.label_column is None:
        return True
    with home.source.open() as source, source.transaction(writes=False):
        return plan.label_column.is_filled(source, beside=home.store is None)


def _step(kind: str, name: str, action: str) -> dict[str, str]:
    return {"kind": kind, "name": name, "action": action}
