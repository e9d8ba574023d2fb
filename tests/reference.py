"""`make reference` writes docs/reference.md from the commands themselves."""

from pathlib import Path

import click

from shoal import cli

PAGE = Path(__file__).parents[1] / "docs/reference.md"


def text():
    runs = cli.run.commands
    shared = [row for row in _rows(runs["dbscan"]) if all(row in _rows(r) for r in runs.values())]
    parts = [
        "# Reference\n\nEvery command and option, as `make reference` writes them from the code."
    ]
    parts += ["## shoal run\n\nEvery algorithm takes these.", _table(shared)]
    for name, command in _commands("shoal", cli.shoal):
        rows = [row for row in _rows(command) if command not in runs.values() or row not in shared]
        arguments = [p.human_readable_name for p in command.params if isinstance(p, click.Argument)]
        usage = " ".join([name, *arguments])
        parts += [f"## {name}\n\n`{usage}`: {_escaped(command.help)}", _table(rows)]
    return "\n\n".join(parts) + "\n"


def _commands(name, command):
    if not isinstance(command, click.Group):
        return [(name, command)]
    return [
        each
        for own, sub in sorted(command.commands.items())
        for each in _commands(f"{name} {own}", sub)
    ]


def _rows(command):
    records = (
        each.get_help_record(click.Context(command))
        for each in command.params
        if isinstance(each, click.Option)
    )
    return [
        (flags.replace("|", "\\|"), _escaped(meaning)) for flags, meaning in filter(None, records)
    ]


def _escaped(prose):
    return " ".join(prose.split()).replace("<", "\\<").replace("|", "\\|")


def _table(rows):
    return "\n".join(["| Option | Meaning |", "|---|---|", *(f"| `{a}` | {b} |" for a, b in rows)])


if __name__ == "__main__":
    PAGE.write_text(text())
