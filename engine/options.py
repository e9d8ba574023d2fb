"""Declaring an option once, so that flags, estimators and stored definitions all derive from it.

A parser takes a value as typed on a command line or as given in Python, and returns its one
canonical, JSON-ready form, or raises `ValueError` with what was expected.
"""

import dataclasses
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

lazy import numpy as np

from shoal.engine.errors import InputError, brief, suggestion

type Parser = Callable[[Any], Any]

METRES = {"m": 1.0, "km": 1000.0, "mi": 1609.344, "ft": 0.3048, "nmi": 1852.0}
LARGEST = 1e150  # of a coordinate or a distance: squares and their sums must stay finite
MOST_CLUSTERS = 65_536

_MOST_COUNTS = 100
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_LEAST_MEMORY = 16 << 20


class Option(NamedTuple):
    name: str
    default: Any
    parse: Parser
    metavar: str
    help: str
    aliases: tuple[str, ...]

    @property
    def flags(self) -> list[str]:
        names = [f"--{self.name}"] * (self.name not in self.aliases)
        names += ["-" * min(len(name), 2) + name for name in self.aliases]
        return [name.replace("_", "-") for name in names]


def option(default: Any, parse: Parser, metavar: str, help: str, *aliases: str) -> Any:
    """A dataclass field that is an option."""
    return dataclasses.field(default=default, metadata={"option": (parse, metavar, help, aliases)})


def options_of(declaration: Any) -> list[Option]:
    """The options of a dataclass, or of an instance of one."""
    fields = dataclasses.fields(declaration)
    return [Option(f.name, f.default, *f.metadata["option"]) for f in fields if f.metadata]


def values_of(declaration: Any) -> dict[str, Any]:
    return {each.name: getattr(declaration, each.name) for each in options_of(declaration)}


def parsed[Declared](declaration: type[Declared], given: dict[str, Any]) -> Declared:
    """An instance with the given values in canonical form. None stands for the default."""
    options = {each.name: each for each in options_of(declaration)}
    values = {}
    for name, value in given.items():
        each = options[name]
        values[name] = each.default if value is None else checked(name, each.parse, value)
    return declaration(**values)


def parsed_parts(parts: Sequence[type[Any]], given: dict[str, Any]) -> list[Any]:
    """An instance of each declaration, from the options of them all in one dict."""
    homes = {each.name: part for part in parts for each in options_of(part)}
    aliases = {a: each.name for part in parts for each in options_of(part) for a in each.aliases}
    given = {k: v for k, v in given.items() if k not in aliases} | {
        aliases[k]: v for k, v in given.items() if k in aliases and v is not None
    }
    for name in given.keys() - homes.keys():
        raise InputError(f"there is no option {name!r}{suggestion(name, homes)}")
    return [parsed(part, {k: v for k, v in given.items() if homes[k] is part}) for part in parts]


def changed_values(*parts: Any) -> dict[str, Any]:
    """The options that differ from their defaults. `parsed_parts` takes them back."""
    values = [(each, getattr(part, each.name)) for part in parts for each in options_of(part)]
    return {each.name: value for each, value in values if value != each.default}


def _number(value: Any) -> float:
    """NaN for whatever is not plainly a number."""
    if isinstance(value, str):
        plain = re.fullmatch(r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)\s*", value, re.I | re.A)
        return float(value) if plain else math.nan
    is_number = isinstance(value, numbers.Number) and not isinstance(value, bool | complex)
    return float(value) if is_number else math.nan


def whole(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        number = _number(value)
        if not (least <= number <= most and number.is_integer()):
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(number)

    return parse


def at_least(least: float) -> Parser:
    def parse(value: Any) -> float:
        if not least <= _number(value) < math.inf:
            raise ValueError(f"a number of at least {least}")
        return _number(value)

    return parse


def switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("true or false")
    return bool(value)


def cluster_counts(value: Any) -> int | str:
    """A count, a range of them such as '2..20', or 'auto'."""
    if isinstance(value, range) and value.step == 1:
        value = f"{value.start}..{value.stop - 1}"
    with suppress(ValueError):
        if not isinstance(value, str) or ".." not in value:
            return "auto" if str(value).strip().lower() == "auto" else _count(value)
        low, high = map(_count, value.split(".."))
        if 0 <= high - low < _MOST_COUNTS:
            return f"{low}..{high}"
    raise ValueError(
        f"a whole number from 1 to {MOST_CLUSTERS:,}, auto, "
        f"or a range such as 2..20 of at most {_MOST_COUNTS} counts"
    )


def _count(value: Any) -> int:
    return int(whole(1, MOST_CLUSTERS)(value))


def nested_numbers(value: Any) -> list[Any]:
    """An array, or lists of lists, or the same as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        array = np.array(json.loads(value) if isinstance(value, str) else value, float)
        if array.ndim and array.size and (np.abs(array) <= LARGEST).all():
            return list(array.tolist())
    raise ValueError("an array of numbers, such as [[0, 0], [5, 5]]")


def coordinates(value: str) -> list[float]:
    found = [_number(part) for part in value.split(",")]
    if any(map(math.isnan, found)):
        raise ValueError("numbers with commas between, such as 1.5,2.5")
    return found


def checked(name: str, parse: Parser, value: Any) -> Any:
    """One parsed value."""
    try:
        return parse(value)
    except ValueError as expected:
        raise InputError(f"{name} must be {expected}, not {brief(value)}") from None


def exponent(value: Any) -> float | str:
    number = _number(value)
    if not number > 0:
        raise ValueError("a number above 0, or inf")
    return "inf" if number == math.inf else number


def distance(value: Any) -> float | str:
    """A number, or a number and a unit such as '150m'."""
    spelled = (
        re.fullmatch(r"(.*[\d.])\s*([a-z]+)\s*", value.lower()) if type(value) is str else None
    )
    number, unit = (_number(spelled[1]), spelled[2]) if spelled else (_number(value), "")
    if not 0 <= number <= LARGEST or (unit and unit not in METRES):
        units = ", ".join(METRES)
        raise ValueError(f"a number from 0 to {LARGEST:g}, with a unit ({units}) on the globe")
    return f"{number!r}".removesuffix(".0") + unit if unit else number


def metres(length: str) -> float:
    """The length that `distance` gave with a unit."""
    number = length.rstrip("".join(METRES))
    return float(number) * METRES[length[len(number) :]]


def length(value: float | str) -> float:
    """A `distance` as a number: in metres, if it has a unit."""
    return metres(value) if isinstance(value, str) and value != "inf" else float(value)


def fraction(value: Any) -> float:
    if not 0 <= _number(value) <= 1:
        raise ValueError("a number from 0 to 1")
    return _number(value)


def choice(*choices: str, **aliases: str) -> Parser:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices and word not in aliases:
            raise ValueError(f"one of {', '.join(choices)}")
        return aliases.get(word, word)

    return parse


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("some text")
    return value


def names(value: Any) -> tuple[str, ...]:
    """A list of names, or one string of them with commas between, outside double quotes."""
    if isinstance(value, str):
        value = [name.strip() for name in re.split(r',(?=(?:[^"]*"[^"]*")*[^"]*$)', value)]
    try:
        return tuple(map(text, value if isinstance(value, Iterable) else [value]))
    except ValueError:
        raise ValueError("column names, such as a,b") from None


def names_or_places(value: Any) -> tuple[str | int, ...]:
    """`names`, or the positions of an array's columns."""
    places = [value] if isinstance(value, numbers.Integral) else value
    if isinstance(places, Iterable) and all(isinstance(p, numbers.Integral) for p in places):
        return tuple(map(whole(0, 2**31), places))
    return names(value)


def memory_size(value: Any) -> int:
    """Bytes, from a count of them or from a size such as '512MB'."""
    spelled = re.fullmatch(r"(.*?)([kmgt])i?b?\s*", value.lower()) if type(value) is str else None
    size = _number(spelled[1]) * _BYTES[spelled[2]] if spelled else _number(value)
    if not _LEAST_MEMORY <= size < 2**62:
        raise ValueError("a size of at least 16MB, such as 512MB or 2GB")
    return int(size)


def folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not Path(value).is_dir():
        raise ValueError("a folder that exists (a refresh may name another)")
    if not os.access(value, os.W_OK):
        raise ValueError("a folder that may be written to")
    return str(Path(value).resolve())
