"""The arguments and options that several commands share."""

from collections.abc import Callable, Collection
from typing import Any

import click

from shoal.engine.options import options_of
lazy from shoal import connection

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
dask = click.option(
    "--dask", metavar="ADDRESS", help="Use a Dask scheduler's workers: tcp://scheduler:8786."
)
database = click.argument("db")
name = click.argument("name")


def common(command: Any) -> Any:
    """The options that say where Shoal's tables are, and --json."""
    store = click.option(
        "--store", metavar="DB2", help="Keep results and catalog in this database."
    )
    schema = click.option(
        "--catalog-schema",
        metavar="SCHEMA",
        help="The schema of Shoal's own tables [default: shoal].",
    )
    return store(schema(json_flag(command)))


def declared(*declarations: type, only: Collection[str] | None = None) -> Callable[[Any], Any]:
    """Flags for declared options. Their values stay text; the declaration parses them.

    An option with no metavar is a switch, and one whose metavar ends with dots may be repeated.
    """

    def decorate(command: Any) -> Any:
        for each in reversed([each for part in declarations for each in options_of(part)]):
            if only is not None and each.name not in only:
                continue
            shown = each.default not in (None, ()) and each.metavar and "default" not in each.help
            text = each.help + (f" [default: {each.default}]" if shown else "")
            command = click.option(
                *each.flags, each.name, metavar=each.metavar or None, help=text,
                is_flag=not each.metavar or None, multiple=each.metavar.endswith("..."),
            )(command)  # fmt: skip
        return command

    return decorate


def connect(db: str, store: str | None, catalog_schema: str | None) -> connection.Connection:
    return connection.connect(db, store=store, catalog_schema=catalog_schema)
