"""What the command line prints. Results go to stdout; progress and warnings go to stderr."""

import json
import logging
import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
lazy from rich import progress as bars
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from shoal.curve import drawn
from shoal.engine.declaration import GREAT_CIRCLE
from shoal.engine.options import length
from shoal.engine.progress import Progress
from shoal.words import amount, as_flag, brief, cell, command_of, count, plain, with_spread
lazy from shoal.connection import Clustering

_PASSWORD = re.compile(r"(://[^/:@\s]*:)\S*(?=@)|(password\s*=\s*)[^&\s]+", re.IGNORECASE)
_SHOWN_COLUMNS = 12
_SHOWN_FINDINGS = 8
_WATCHES = {
    "changes": "Watched: a refresh, or a worker, applies just the changes.",
    "reruns": "Watched: a worker clusters it afresh once its table has rested for {debounce:g} s.",
    "polling": (
        "Watched, but triggers cannot see all that may change it: each refresh reads the whole "
        "source, and a worker does so every {interval:g} s."
    ),
}


def say(line: str = "") -> None:
    click.echo(plain(line))


def complain(line: str) -> None:
    """Arguments in the wrong order can put a URL into any message, so passwords go here too."""
    print(plain(_PASSWORD.sub(r"\1\2***", line)), file=sys.stderr, flush=True)


def print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value, default=str))


def print_dropped(name: str, as_json: bool) -> None:
    if as_json:
        print_json({"name": name, "dropped": [name]})
    else:
        say(f"Dropped {name}.")


def print_table(rows: Sequence[dict[str, Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name, value in rows[0].items():
        table.add_column(
            Text(plain(name)), justify="right" if type(value) in (int, float) else "left"
        )
    for row in rows:
        table.add_row(*(Text(plain(_cell(name, value))) for name, value in row.items()))
    Console(width=10_000).print(table)  # as wide as it needs: a number is never cut short


def _cell(name: str, value: Any) -> str:
    is_count = name in ("size", "core_rows", "locations", "rows", "clusters", "noise", "people")
    return f"{value:,}" if is_count and type(value) is int else cell(value)


def print_summary(clustering: Clustering) -> None:
    c = clustering
    share = f" ({c.noise / c.rows:.1%})" if c.rows else ""
    say(
        f"{c.name}: {count(c.clusters, 'cluster')} in {count(c.rows, 'row')}; "
        f"{c.noise:,} noise{share}, {c.skipped:,} skipped; "
        f"{'exact' if c.exact else 'approximate'}, {c.seconds:.1f} s"
    )
    if c.mode == "unchanged":
        say("Unchanged: no write has touched what it clusters.")
    elif c.mode == "incremental":
        drift = "" if c.drift is None else f", by a model that has drifted {c.drift:.1%}"
        say(f"Incremental: took in {count(c.changes or 0, 'changed row')}{drift}.")
    if c.index is not None:
        say(f"Read from the index {c.index}.")
    for name, value in (c.chosen or {}).items():
        say(f"Chose {as_flag(name, value)} from a sample's distances.")
    if c.tree is not None:
        within = f" of threshold {c.tree['threshold']:.4g}" if "threshold" in c.tree else ""
        say(f"Clustered the {c.tree['entries']:,} leaf entries of a CF-tree{within}.")
    if c.options.get("variant") == "minibatch" and c.iterations:
        say(f"Fitted the centres to {c.iterations:,} batches, and labelled every row by them.")
    if c.sample is not None:
        used = ", ".join(f"{name} {value}" for name, value in c.sample["parameters"].items())
        say(
            f"Clustered a sample of {count(c.sample['rows'], 'row')} ({used or 'defaults'}), "
            "and carried it to the rest."
        )
    _print_scores(c)
    if c.written is not None:
        say(f"Changed {c.options['write_column']} in {count(c.written, 'row')} of {c.table}.")
    say(f"  SELECT * FROM {c.sql[1]} ORDER BY size DESC LIMIT 10;")
    say(f"  SELECT * FROM {c.sql[0]} LIMIT 10;")


def print_watch(watch: dict[str, Any] | None) -> None:
    if watch is not None:
        say(_WATCHES[watch["how"]].format(**watch))
        if watch["error"]:
            say(f"A worker's last try failed: {watch['error']}")


def _print_scores(c: Clustering) -> None:
    if c.scores:
        rows = [
            {"k": row["k"], str(c.cost_kind): row["cost"]}
            | ({} if row["bic"] is None else {"BIC": row["bic"]})
            | {"silhouette": "" if row["silhouette"] is None else f"{row['silhouette']:.3f}"}
            | {"structure": row["reading"] or "", "": "chosen" * (row["k"] == c.k)}
            for row in c.scores
        ]
        print_table(rows)
    if c.cost is not None and c.clusters:
        line = f"{c.cost_kind} {c.cost:,.7g}"
        if c.silhouette is not None:
            line += f"; silhouette {c.silhouette:.3f} ({c.reading})"
        if c.sample_silhouette is not None:
            line += f", classic on a sample {c.sample_silhouette:.3f}"
        say(f"Cost: {line}.")


def print_prediction(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(facts)
        return
    say(
        f"{facts['into']}: {count(facts['rows'], 'row')} labelled by {facts['name']}; "
        f"{facts['noise']:,} noise, {facts['skipped']:,} skipped; {facts['seconds']:.1f} s"
    )
    say(f"  SELECT * FROM {facts['into']} LIMIT 10;")


def print_expression(name: str, expression: str, as_json: bool) -> None:
    """A program gets it exactly, and a terminal gets nothing that could steer it."""
    if as_json:
        print_json({"name": name, "expression": expression})
    elif sys.stdout.isatty():
        for line in expression.split("\n"):
            say(line)
    else:
        print(expression)


def print_matrix(name: str, rows: list[list[float]], as_json: bool) -> None:
    if as_json:
        print_json({"name": name, "linkage_matrix": rows})
    else:
        sys.stdout.writelines(
            f"{a:.0f},{b:.0f},{height!r},{size:.0f}\n" for a, b, height, size in rows
        )


def print_suggestion(facts: dict[str, Any], db: str, as_json: bool) -> None:
    for warning in facts["warnings"]:
        complain(f"shoal: {warning}")
    options = {k: v for k, v in facts["options"].items() if v != GREAT_CIRCLE}
    words = [shlex.quote(_PASSWORD.sub(r"\1\2***", db)), shlex.quote(facts["table"])]
    command = " ".join(["shoal run dbscan", *words, *(as_flag(*each) for each in options.items())])
    if as_json:
        print_json(facts | {"command": command})
        return
    eps, rows = facts["eps"], facts["rows"] - facts["skipped"]
    say(f"Distance to neighbour {facts['k']:,}, for {facts['sampled']:,} of {count(rows, 'row')}:")
    for line in [
        "",
        *drawn(facts["curve"], length(eps), facts["valley"], "m" * isinstance(eps, str)),
        "",
    ]:
        say(line)
    print_table(
        [
            {
                "eps": c["eps"],
                "expected noise": f"{c['noise']:.1%}",
                "": "suggested" * (c["eps"] == eps),
            }
            for c in facts["candidates"]
        ]
    )
    say()
    say(f"  {command}")


def print_details(clustering: Clustering, largest: list[dict[str, Any]]) -> None:
    print_summary(clustering)
    print_watch(clustering.watching())
    say(f"Published {clustering.published} by:")
    say("  " + command_of(clustering.algorithm, clustering.table, clustering.options))
    if largest:
        say()
        names = list(largest[0])
        if len(names) > _SHOWN_COLUMNS:
            names = [name for name in names if not name.endswith(("_min", "_max"))]
        print_table([{name: row[name] for name in names[:_SHOWN_COLUMNS]} for row in largest])


def print_profiles(profiles: list[dict[str, Any]]) -> None:
    for each in profiles:
        say()
        name = "Noise" if each["cluster"] < 0 else f"Cluster {each['cluster']}"
        typical = ", ".join(map(brief, each["typical"]))
        part = f", from {each['examined']:,} of them" * (each["examined"] < each["size"])
        say(f"{name}: {count(each['size'], 'row')}{part}. Typical: {typical}")
        if each["rule"]:
            coverage, precision = (amount(each[key], "share") for key in ("coverage", "precision"))
            say(f"  {brief(each['rule'], 200)}  (coverage {coverage}, precision {precision})")
        rows = [
            {
                " ": "*" * (row["attribute"] in each["distinctive"]),
                "column": row["attribute"] + ("" if row["value"] is None else f": {row['value']}"),
                "here": with_spread(row["mean"], row["spread"], row["kind"]),
                "whole table": with_spread(row["overall_mean"], row["overall_spread"], row["kind"]),
            }
            for row in each["findings"][:_SHOWN_FINDINGS]
        ]
        if rows:
            print_table(rows)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"shoal: {record.getMessage()}")


class _Lines(Progress):
    """One line as each stage begins, for a log. A run that is over in a moment stays quiet."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def stage(self, name: str, total: int | None = None) -> None:
        if (elapsed := time.monotonic() - self._start) > 2:
            complain(f"shoal: [{elapsed:.0f} s] {name}" + (f": {total:,} rows" if total else ""))


class _Bars(Progress):
    def __init__(self) -> None:
        self.display = bars.Progress(
            bars.TextColumn("{task.description:<18}"),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[rows]}"),
            bars.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self.display.add_task("Starting", total=None, rows="")
        self._rows = 0

    def stage(self, name: str, total: int | None = None) -> None:
        self.display.update(self._task, total=1, completed=1)
        self._task, self._rows = self.display.add_task(name, total=total, rows=""), 0

    def advance(self, rows: int) -> None:
        self._rows += rows
        self.display.update(self._task, completed=self._rows, rows=f"{self._rows:,} rows")


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars on a terminal, and plain lines anywhere else."""
    if sys.stderr.isatty():
        bars = _Bars()
        with bars.display:
            yield bars
    else:
        yield _Lines()


def show_warnings() -> None:
    logging.getLogger("shoal").handlers = [_Warnings()]
