"""Profiles of a result's clusters, and the two tables that keep them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shoal.engine import profiles
from shoal.engine.errors import ShoalError
from shoal.engine.labels import NOISE
from shoal.engine.profiles import Finding
from shoal.engine.rules import rule_for
from shoal.engine.workspace import Workspace
from shoal.jobs.home import Home
from shoal.jobs.predict import job_of
from shoal.jobs.sample import Sample
from shoal.storage.catalog import Entry
from shoal.storage.marked import PROFILED, profile_tables
from shoal.storage.names import Name
from shoal.storage.tables import Column, Sort, text_of

MOST_CLUSTERS = 500

_TYPICAL = 3
_DISTINCTIVE, _LEAST_CONTRAST = 3, 0.3
_MOST_FINDINGS = 100_000
_TEXTS = ("attribute", "kind", "value", "distinctive", "typical", "rule")
_WHOLE = ("rank", "size", "examined")


class Profile(NamedTuple):
    cluster: int
    size: int
    examined: int  # fewer rows than its size, if it rests on a sample
    distinctive: list[str]
    typical: list[Any]
    rule: str | None
    coverage: float | None
    precision: float | None
    findings: list[Finding]  # by attribute, the most distinctive first

    def facts(self) -> dict[str, Any]:
        return self._asdict() | {"findings": [each._asdict() for each in self.findings]}


def sizes_of(home: Home, entry: Entry, limit: int) -> dict[int, int]:
    """Of the largest clusters, and then of any noise."""
    widths = entry.basis.widths if entry.basis else [1]
    largest = home.largest_clusters(entry.name.sql, min(limit, 1 + _MOST_FINDINGS // sum(widths)))
    noise = {NOISE: entry.facts["noise"]} if entry.facts["noise"] else {}
    return {row["cluster"]: row["size"] for row in largest} | noise


def profiles_of(sample: Sample, sizes: dict[int, int]) -> list[Profile]:
    members = {cluster: sample.members[cluster] for cluster in sizes if cluster in sample.members}
    nearest = [
        profiles.typical(sample.points, sample.weights, r, _TYPICAL) for r in members.values()
    ]
    shown, found = np.unique(np.concatenate([np.empty(0, np.int64), *nearest])), []
    keys = dict(zip(shown.tolist(), sample.keys(shown), strict=True))
    for (cluster, rows), central in zip(members.items(), nearest, strict=True):
        ranked = profiles.ranked(sample.attributes, rows)
        rule = None if cluster == NOISE else rule_for(ranked, rows, sample.weights)
        distinctive = [
            attribute.name for attribute, findings in ranked[:_DISTINCTIVE]
            if max(abs(each.contrast) for each in findings) >= _LEAST_CONTRAST
        ]  # fmt: skip
        typical, findings = (
            [keys[r] for r in central.tolist()],
            [f for _, own in ranked for f in own],
        )
        text, coverage, precision = rule or (None, None, None)
        counts = cluster, sizes[cluster], len(rows)
        found.append(Profile(*counts, distinctive, typical, text, coverage, precision, findings))
    return found


def keep(workspace: Workspace, home: Home, entry: Entry, *, overwrite: bool) -> None:
    """Fill the tables, which publishing has emptied."""
    job = job_of(entry)
    with home.catalog(writes=False) as catalog:
        table = profile_tables(catalog, entry.name)[1]
        if table.is_own() and catalog.database.run(f"SELECT 1 FROM {table.name.sql} LIMIT 1"):
            return
    workspace.progress.stage("Profiling")
    sizes, found = sizes_of(home, entry, MOST_CLUSTERS), []
    try:
        if sizes:
            sample = Sample.read(workspace, home, entry, job, sizes, job.data.describe)
            found = profiles_of(sample, sizes)
    except ShoalError as error:
        raise ShoalError(f"{entry.name} is published, but has no profiles: {error}") from error
    contents = (
        (("rank", *Finding._fields), [row for each in found for row in _finding_rows(each)]),
        (Profile._fields[1:-1], [_rule_row(each) for each in found]),
    )
    with home.catalog(writes=True) as catalog:
        catalog.lock(entry.name)
        now = catalog.entry(entry.name)
        if now and (now.result, now.facts["published"]) == (entry.result, entry.facts["published"]):
            for table, (names, rows) in zip(
                profile_tables(catalog, entry.name), contents, strict=True
            ):
                columns = [PROFILED, *map(_column, names)]

                def load(name: Name, columns: list[Column] = columns, rows: Any = rows) -> None:
                    batches: Any = [list(map(list, zip(*rows, strict=True)))] if rows else []
                    catalog.database.load(workspace, name, columns, batches, key=0)

                table.write(columns, load, overwrite)


def _column(name: str) -> Column:
    sort = Sort.TEXT if name in _TEXTS else Sort.INTEGER if name in _WHOLE else Sort.REAL
    return Column(name, sort, is_loose=True)


def _finding_rows(profile: Profile) -> Iterator[tuple[Any, ...]]:
    ranks: dict[str, int] = {}
    for each in profile.findings:
        value = None if each.value is None else text_of(each.value).replace("\0", "")
        rank = ranks.setdefault(each.attribute, len(ranks) + 1)
        yield profile.cluster, rank, *each._replace(value=value)


def _rule_row(profile: Profile) -> tuple[Any, ...]:
    listed: Any = (json.dumps(v, default=text_of) for v in (profile.distinctive, profile.typical))
    return *profile[:3], *listed, *profile[5:-1]
