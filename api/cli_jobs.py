"""The commands that keep clusterings going: watches, the worker, schedules and job files."""

from pathlib import Path
from typing import Any

import click

from shoal import console, flags
from shoal.engine.errors import InputError
from shoal.jobs.definition import Resources, Watching


@click.command()
@flags.database
@flags.common
def install(as_json: bool, **where: Any) -> None:
    """Create Shoal's own tables, so that SQL can make requests before any run."""
    flags.connect(**where).install()
    if as_json:
        console.print_json({"installed": True})
    else:
        console.say("Shoal is installed. Start `shoal worker` to serve requests.")


@click.command()
@flags.database
@flags.name
@flags.declared(Watching, Resources)
@flags.common
def watch(
    db: str, name: str, store: str | None, catalog_schema: str | None, as_json: bool, **options: Any
) -> None:
    """Capture a clustering's changes, so that a refresh or a worker applies just those."""
    with console.progress() as progress:
        clustering = flags.connect(db, store, catalog_schema).clustering(name)
        found = clustering.watch(progress=progress, **options).watching()
    if as_json:
        console.print_json(clustering.facts() | {"watch": found})
    else:
        console.print_summary(clustering)
        console.print_watch(found)


@click.command()
@flags.database
@flags.name
@flags.common
def unwatch(name: str, as_json: bool, **where: Any) -> None:
    """Stop capturing a clustering's changes. Its result stays."""
    clustering = flags.connect(**where).clustering(name)
    was_watched = clustering.unwatch()
    if as_json:
        console.print_json({"name": clustering.name, "watch": None})
    else:
        console.say(f"{clustering.name} {'is no longer' if was_watched else 'was not'} watched.")


@click.command()
@flags.database
@click.option("--once", is_flag=True, help="Do what is due, and exit.")
@flags.declared(Resources)
@flags.common
def worker(
    db: str, store: str | None, catalog_schema: str | None, as_json: bool, **options: Any
) -> None:
    """Serve watches, requests from SQL and schedules, until SIGTERM or Ctrl-C."""
    counts = flags.connect(db, store, catalog_schema).work(**options)
    if as_json:
        console.print_json(counts)
    else:
        console.say(
            "Jobs: " + ", ".join(f"{count:,} {state}" for state, count in counts.items()) + "."
        )


@click.command()
@flags.database
@flags.name
@click.argument("cron", required=False)
@click.option("--timezone", metavar="ZONE", help="Such as Europe/Paris [default: UTC].")
@click.option("--off", is_flag=True, help="End the schedule.")
@flags.common
def schedule(
    name: str, cron: str | None, timezone: str | None, off: bool, as_json: bool, **where: Any
) -> None:
    """Have a worker refresh a clustering by a CRON expression; without one, show its schedule."""
    if (off and cron is not None) or (timezone and cron is None):
        raise InputError("give a cron expression, with any --timezone, or else --off")
    clustering = flags.connect(**where).clustering(name)
    if off or cron is not None:
        clustering.set_schedule(cron, timezone or "UTC")
    found = clustering.schedule()
    if as_json:
        console.print_json({"name": clustering.name, "schedule": found})
    elif found:
        console.say(
            f"{clustering.name}: {found['cron']} ({found['timezone']}); "
            f"next at {found['next']}, if a worker runs."
        )
    else:
        console.say(f"{clustering.name} has no schedule.")


@click.command()
@flags.database
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@flags.common
def apply(file: Path, dry_run: bool, as_json: bool, **where: Any) -> None:
    """Create or change the indexes, clusterings, watches and schedules in a TOML FILE."""
    with console.progress() as progress:
        steps = flags.connect(**where).apply(file, dry_run=dry_run, progress=progress)
    if as_json:
        console.print_json({"dry_run": dry_run, "steps": steps})
    elif steps:
        console.print_table(steps)
        if dry_run:
            console.say("This was a dry run: nothing was changed.")
    else:
        console.say(f"{file} declares nothing.")


COMMANDS = (install, watch, unwatch, worker, schedule, apply)
