"""Names as users type them, and as SQL needs them."""

import re
import string
from typing import NamedTuple

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_QUOTED = r'"(?:[^"]|"")+"'


class Name(NamedTuple):
    """A relation. Without a schema it is in SQLite, or wherever the search path finds it."""

    schema: str | None
    name: str

    @property
    def sql(self) -> str:
        return ".".join(quote(part) for part in self if part is not None)

    def __str__(self) -> str:
        return ".".join(spelled(part) for part in self if part is not None)


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def spelled(name: str) -> str:
    """A name for people to read: in quotes only if it is not a plain lower-case word."""
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) else quote(name)


def lower(name: str) -> str:
    """Both databases fold the case of ASCII letters only."""
    return name.translate(_LOWER)


def readings(typed: str, *, folds: bool) -> list[str]:
    """What one typed name may mean, likeliest first.

    In double quotes it is exact. Otherwise it is what the database makes of a bare name or,
    failing that, exactly what was typed, since a shell strips the quotes that SQL would need.
    """
    if re.fullmatch(_QUOTED, typed):
        return [typed[1:-1].replace('""', '"'), typed]
    return [lower(typed), typed] if folds else [typed]


def relation_readings(typed: str, *, folds: bool) -> list[Name]:
    """What a typed name that may have a schema may mean, likeliest first."""
    whole = [Name(None, name) for name in readings(typed, folds=folds)]
    parts = re.fullmatch(rf'({_QUOTED}|[^".]+)\.({_QUOTED}|[^".]+)', typed)
    if not parts:
        return whole
    schemas, names = (readings(part, folds=folds) for part in parts.groups())
    return [Name(schema, name) for schema in schemas for name in names] + whole[-1:]


def balanced(terms: list[str], operator: str) -> str:
    """In bracketed runs, since SQLite limits the depth of an expression."""
    runs = [f" {operator} ".join(terms[at : at + 100]) for at in range(0, len(terms), 100)]
    return runs[0] if len(runs) == 1 else f" {operator} ".join(f"({run})" for run in runs)
