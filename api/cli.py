"""The command line: a thin layer over `connection`. It imports little, so that help is quick."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from shoal import console
from shoal.engine.algorithms import ALGORITHMS, Algorithm
from shoal.engine.errors import InputError, ShoalError
from shoal.engine.options import options_of
from shoal.jobs.definition import Data, Resources

if TYPE_CHECKING:
    from shoal.connection import Clustering, Connection

Decorator = Callable[[Any], Any]

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_database = click.argument("db")
_name = click.argument("name")


def _common(command: Any) -> Any:
    """The options that say where clusterings are kept, and --json."""
    store = click.option(
        "--store", metavar="DB2", help="Keep results and catalog in this database."
    )
    schema = click.option(
        "--catalog-schema",
        metavar="SCHEMA",
        help="The schema of Shoal's own tables [default: shoal].",
    )
    return store(schema(_json(command)))


def _declared(*declarations: type) -> Decorator:
    """Flags for declared options. Their values stay text; the declaration parses them."""

    def decorate(command: Any) -> Any:
        for each in reversed([each for part in declarations for each in options_of(part)]):
            shown = each.default not in (None, ()) and "default" not in each.help
            text = each.help + (f" [default: {each.default}]" if shown else "")
            command = click.option(each.flag, metavar=each.metavar, help=text)(command)
        return command

    return decorate


def _connect(db: str, store: str | None, catalog_schema: str | None) -> "Connection":
    from shoal.connection import connect

    return connect(db, store=store, catalog_schema=catalog_schema)


def _report(clustering: "Clustering", as_json: bool) -> None:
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


@shoal.group(subcommand_metavar="ALGORITHM DB TABLE [OPTIONS]", options_metavar="")
def run() -> None:
    """Cluster a table or a view."""


def _add_algorithm(algorithm: type[Algorithm]) -> None:
    @run.command(algorithm.name, help=algorithm.__doc__)
    @_database
    @click.argument("table")
    @_declared(algorithm, Data, Resources)
    @click.option(
        "--overwrite", is_flag=True, help="Replace a relation, or fill a column, of yours."
    )
    @_common
    def command(
        db: str, table: str, store: str | None, catalog_schema: str | None, as_json: bool,
        **options: Any,
    ) -> None:  # fmt: skip
        with console.progress() as progress:
            connection = _connect(db, store, catalog_schema)
            clustering = connection.cluster(table, algorithm.name, progress=progress, **options)
        _report(clustering, as_json)


for _algorithm in ALGORITHMS.values():
    _add_algorithm(_algorithm)


@shoal.command()
@_database
@_name
@click.option("--full", is_flag=True, help="Read the whole source, as every refresh does.")
@click.option("--refit", is_flag=True, help="Fit means and scales again, instead of reusing them.")
@_declared(Resources)
@_common
def refresh(
    db: str, name: str, store: str | None, catalog_schema: str | None, as_json: bool, **options: Any
) -> None:
    """Run a clustering again on its source as it is now. Clusters keep their ids."""
    with console.progress() as progress:
        clustering = _connect(db, store, catalog_schema).clustering(name)
        clustering.refresh(progress=progress, **options)
    _report(clustering, as_json)


@shoal.command("list")
@_database
@_common
def list_clusterings(as_json: bool, **where: Any) -> None:
    """List the clusterings in a database."""
    found = [clustering.facts() for clustering in _connect(**where).clusterings()]
    shown = ("algorithm", "table", "rows", "clusters", "noise", "published")
    if as_json:
        console.print_json({"clusterings": found})
    elif found:
        console.print_table([{"name": c["sql"][0]} | {key: c[key] for key in shown} for c in found])
    else:
        console.say("No clusterings.")


@shoal.command()
@_database
@_name
@click.option(
    "--limit", default=10, type=click.IntRange(0, 2**31), help="Clusters to list [default: 10]."
)
@_common
def show(name: str, limit: int, as_json: bool, **where: Any) -> None:
    """Show a clustering's definition and its largest clusters."""
    clustering = _connect(**where).clustering(name)
    largest = clustering.largest(limit)
    if as_json:
        console.print_json(clustering.facts() | {"largest": largest})
    else:
        console.print_details(clustering, largest)


@shoal.command()
@_database
@_name
@_common
def drop(name: str, as_json: bool, **where: Any) -> None:
    """Remove a clustering and its result. The source is not touched."""
    clustering = _connect(**where).clustering(name)
    clustering.drop()
    if as_json:
        console.print_json({"name": clustering.name, "dropped": [clustering.name]})
    else:
        console.say(f"Dropped {clustering.name}.")


@shoal.command()
@_database
@_common
def uninstall(as_json: bool, **where: Any) -> None:
    """Remove every clustering, and Shoal's own tables."""
    dropped = _connect(**where).uninstall()
    if as_json:
        console.print_json({"dropped": dropped})
    else:
        console.say(f"Shoal is uninstalled. Clusterings dropped: {', '.join(dropped) or 'none'}.")


@shoal.command()
@click.argument("file", default="demo.db", type=click.Path(dir_okay=False, path_type=Path))
@_json
def demo(file: Path, as_json: bool) -> None:
    """Load the world's towns into the SQLite FILE (demo.db), and find the conurbations."""
    from shoal import demo

    with console.progress() as progress:
        clustering, conurbations = demo.run(file, progress)
    if as_json:
        console.print_json(clustering.facts() | {"largest": conurbations, "credit": demo.CREDIT})
        return
    console.print_summary(clustering)
    console.say()
    console.print_table(conurbations)
    for line in ["", demo.CREDIT, "", "Try next:", *demo.next_steps(file)]:
        console.say(line)


def main() -> NoReturn:
    """Exit with 0 when done, 2 when the request or the data is wrong, and 1 otherwise."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no BLAS is used: spare its start-up
    gc.set_threshold(100_000)  # imports make many objects and no garbage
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
    except (click.Abort, KeyboardInterrupt):
        console.complain("shoal: stopped")
    except (ShoalError, OSError, MemoryError) as error:
        console.complain(f"shoal: error: {error or 'out of memory'}")
        return 2 if isinstance(error, InputError) else 1
    except Exception:
        for line in traceback.format_exc().splitlines():
            console.complain(line)
    return 1
