"""The command line: a thin layer over `connection`. It imports little, so that help is quick."""

import gc
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import click

from shoal import cli_index, cli_jobs, console, flags
from shoal.engine.algorithms import ALGORITHMS
from shoal.engine.declaration import Algorithm
from shoal.engine.density_based import DBSCAN
from shoal.engine.errors import InputError, ShoalError
from shoal.jobs.definition import (
    PROFILED_ROWS,
    Cut,
    Data,
    Describing,
    Resources,
    Suggestion,
    Target,
)
lazy from shoal import demo
lazy from shoal.connection import Clustering


def _summarise(clustering: Clustering, as_json: bool) -> None:
    if as_json:
        console.print_json(clustering.facts())
    else:
        console.print_summary(clustering)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="shoal")
def shoal() -> None:
    """Cluster PostgreSQL and SQLite tables in place.

    DB is a PostgreSQL URL, a SQLite URL, or the path of a SQLite file. Start with `shoal demo`.
    """


for _command in (cli_index.index, *cli_jobs.COMMANDS):
    shoal.add_command(_command)


@shoal.group(subcommand_metavar="ALGORITHM DB TABLE [OPTIONS]", options_metavar="")
def run() -> None:
    """Cluster a table or a view."""


def _add_algorithm(algorithm: type[Algorithm]) -> None:
    @run.command(algorithm.name, help=algorithm.__doc__)
    @flags.database
    @click.argument("table")
    @flags.declared(algorithm, Data, Resources)
    @flags.dask
    @click.option(
        "--overwrite", is_flag=True, help="Replace a relation, or fill a column, of yours."
    )
    @flags.common
    def command(
        db: str, table: str, store: str | None, catalog_schema: str | None, as_json: bool,
        **options: Any,
    ) -> None:  # fmt: skip
        with console.progress() as progress:
            connection = flags.connect(db, store, catalog_schema)
            clustering = connection.cluster(table, algorithm.name, progress=progress, **options)
        _summarise(clustering, as_json)


for _algorithm in ALGORITHMS.values():
    _add_algorithm(_algorithm)


@shoal.command()
@flags.database
@flags.name
@click.option("--full", is_flag=True, help="Cluster every row again, even if it is watched.")
@click.option("--refit", is_flag=True, help="Fit scales, k and the model afresh.")
@flags.declared(Resources)
@flags.dask
@flags.common
def refresh(
    db: str, name: str, store: str | None, catalog_schema: str | None, as_json: bool, **options: Any
) -> None:
    """Bring a clustering up to date with its source. Clusters keep their ids."""
    with console.progress() as progress:
        clustering = flags.connect(db, store, catalog_schema).clustering(name)
        clustering.refresh(progress=progress, **options)
    _summarise(clustering, as_json)


@shoal.command()
@flags.database
@flags.name
@click.argument("table")
@flags.declared(Target, Resources)
@flags.dask
@click.option("--overwrite", is_flag=True, help="Replace a relation of yours.")
@flags.common
def predict(
    db: str, name: str, table: str, store: str | None, catalog_schema: str | None, as_json: bool,
    **options: Any,
) -> None:  # fmt: skip
    """Label the rows of a table by a clustering, and write the labels to another."""
    with console.progress() as progress:
        clustering = flags.connect(db, store, catalog_schema).clustering(name)
        facts = clustering.predict(table, progress=progress, **options)
    console.print_prediction(facts, as_json)


@shoal.command()
@flags.database
@flags.name
@flags.declared(Cut, Resources)
@flags.common
def cut(
    db: str, name: str, store: str | None, catalog_schema: str | None, as_json: bool, **options: Any
) -> None:
    """Read other clusters from a stored tree or order, without clustering again."""
    with console.progress() as progress:
        clustering = flags.connect(db, store, catalog_schema).clustering(name)
        clustering.cut(progress=progress, **options)
    _summarise(clustering, as_json)


@shoal.command()
@flags.database
@click.argument("table")
@flags.declared(Suggestion)
@flags.declared(DBSCAN, Data, Resources, only=Suggestion.SHARES)
@flags.json_flag
def suggest(db: str, table: str, as_json: bool, **options: Any) -> None:
    """Draw the k-distance curve, and suggest eps for DBSCAN. Nothing is written."""
    with console.progress() as progress:
        facts = flags.connect(db, None, None).suggest(table, progress=progress, **options)
    console.print_suggestion(facts, db, as_json)


@shoal.command("list")
@flags.database
@flags.common
def list_clusterings(as_json: bool, **where: Any) -> None:
    """List the clusterings in a database."""
    found = [clustering.facts() for clustering in flags.connect(**where).clusterings()]
    shown = ("algorithm", "table", "rows", "clusters", "noise", "published")
    if as_json:
        console.print_json({"clusterings": found})
    elif found:
        console.print_table([{"name": c["sql"][0]} | {key: c[key] for key in shown} for c in found])
    else:
        console.say("No clusterings.")


@shoal.command()
@flags.database
@flags.name
@click.option(
    "--limit", default=10, type=click.IntRange(0, 2**31), help="Clusters to list [default: 10]."
)
@click.option("--sql", is_flag=True, help="Print a SQL expression that gives a row's cluster.")
@click.option("--linkage-matrix", is_flag=True, help="Print the tree in SciPy's form, as CSV.")
@click.option("--profile", is_flag=True, help="Profile the clusters, however many rows there are.")
@flags.declared(Describing)
@flags.common
def show(
    name: str, limit: int, sql: bool, linkage_matrix: bool, profile: bool, describe: str | None,
    as_json: bool, **where: Any,
) -> None:  # fmt: skip
    """Show a clustering's definition, and its largest clusters with their profiles."""
    clustering = flags.connect(**where).clustering(name)
    if sql:
        console.print_expression(clustering.name, clustering.expression(), as_json)
        return
    if linkage_matrix:
        console.print_matrix(clustering.name, clustering.linkage_matrix().tolist(), as_json)
        return
    largest, profiles, lack = clustering.largest(limit), [], None
    if profile or describe:
        with console.progress() as progress:
            profiles = clustering.profiles(limit, describe=describe, progress=progress)
    elif clustering.rows > PROFILED_ROWS:
        lack = "For profiles, which read the table, add --profile."
    elif limit:
        try:
            profiles = clustering.profiles(limit)
        except ShoalError as error:
            lack = f"No profiles: {error}."
    if as_json:
        more = {"largest": largest, "profiles": profiles, "watch": clustering.watching()}
        console.print_json(clustering.facts() | more)
        return
    console.print_details(clustering, largest)
    console.print_profiles(profiles)
    if lack:
        console.say(lack)


@shoal.command()
@flags.database
@flags.name
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="report.html",
    help="The page to write [default: report.html], or a .png, .svg or .pdf of one picture.",
)  # fmt: skip
@click.option("--picture", metavar="NAME", help="The picture for such a file [default: rows].")
@flags.declared(Describing, Resources)
@flags.common
def report(
    db: str, name: str, output: Path, picture: str | None, store: str | None,
    catalog_schema: str | None, as_json: bool, **options: Any,
) -> None:  # fmt: skip
    """Write a page that shows and explains a clustering, or one of its pictures."""
    kind = output.suffix.lower()
    if kind not in (".png", ".svg", ".pdf", *(() if picture else (".html", ".htm"))):
        raise InputError("--output must end with .png, .svg or .pdf, or for the whole page .html")
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {str(output.parent)!r}")
    with console.progress() as progress:
        clustering = flags.connect(db, store, catalog_schema).clustering(name)
        if kind.startswith(".htm"):
            clustering.report(output, progress=progress, **options)
        else:
            clustering.plot(picture or "rows", progress=progress, **options).savefig(
                output, dpi=150
            )
    if as_json:
        console.print_json({"name": clustering.name, "output": str(output)})
    else:
        console.say(f"Wrote {output}.")


@shoal.command()
@flags.database
@flags.name
@flags.common
def drop(name: str, as_json: bool, **where: Any) -> None:
    """Remove a clustering and its result. The source is not touched."""
    clustering = flags.connect(**where).clustering(name)
    clustering.drop()
    console.print_dropped(clustering.name, as_json)


@shoal.command()
@flags.database
@flags.common
def uninstall(as_json: bool, **where: Any) -> None:
    """Remove every clustering and index, and Shoal's own tables."""
    dropped = flags.connect(**where).uninstall()
    if as_json:
        console.print_json({"dropped": dropped})
    else:
        console.say(f"Shoal is uninstalled. Clusterings dropped: {', '.join(dropped) or 'none'}.")


@shoal.command("demo")
@click.argument("file", default="demo.db", type=click.Path(dir_okay=False, path_type=Path))
@flags.json_flag
def run_demo(file: Path, as_json: bool) -> None:
    """Load the world's towns into the SQLite FILE (demo.db), and find the conurbations."""
    with console.progress() as progress:
        clustering, conurbations = demo.run(file, progress)
        page = clustering.report(
            file.with_suffix(".html"), describe="country,population", progress=progress
        )
    if as_json:
        console.print_json(
            clustering.facts()
            | {"largest": conurbations, "credit": demo.CREDIT, "report": str(page)}
        )
        return
    console.print_summary(clustering)
    console.say()
    console.print_table(conurbations)
    for line in ["", demo.CREDIT, "", "Try next:", *demo.next_steps(file)]:
        console.say(line)
    console.say()
    console.say(f"Open the report: {page.resolve().as_uri()}")


def main() -> NoReturn:
    """Exit with 0 when done, 2 when the request or the data is wrong, and 1 otherwise."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # BLAS has little to do: spare its start-up
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")  # Shoal says what went wrong
    gc.set_threshold(400_000)  # imports make many objects and no garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = execute(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # everything is closed; do not wait for teardown, or for a stopped compiler


def execute(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    console.show_warnings()
    try:
        return shoal.main(arguments, prog_name="shoal", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        console.complain(f"shoal: error: {error.format_message()}")
        return 2
    except UnicodeEncodeError:
        console.complain("shoal: error: an argument is not valid UTF-8")
        return 2
    except click.Abort, KeyboardInterrupt:
        console.complain("shoal: stopped")
    except (ShoalError, OSError, MemoryError) as error:
        console.complain(f"shoal: error: {str(error) or 'out of memory'}")
        return 2 if isinstance(error, InputError) else 1
    except Exception:
        for line in traceback.format_exc().splitlines():
            console.complain(line)
    return 1
