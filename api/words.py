"""How numbers, options and users' text are spelled for people, in a terminal or on a page."""

import json
import shlex
from typing import Any

lazy from shoal.engine.rules import spelled


def plain(text: str) -> str:
    """Text that cannot move the cursor, start a line or otherwise steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def brief(value: Any, most: int = 64) -> str:
    text = plain("NULL" if value is None else str(value)[: most + 1])
    return text if len(text) <= most else text[: most - 3] + "..."


def cell(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else brief(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def amount(number: float, kind: str = "number", spread: float | None = None) -> str:
    """To the digits that a spread makes worth reading."""
    if kind == "time":
        return spelled(number, kind).strip("'")[: 10 if (spread or 0) > 5 * 86_400 else None]
    if kind != "number":
        return f"{number:.0%}" if number >= 0.095 else f"{100 * number:.2g}%"
    extra = (
        len(str(int(min(abs(number) / spread, 1e9)))) - 1 if spread else 0 if spread is None else 4
    )
    rounded = float(f"{number:.{3 + extra}g}")
    return f"{rounded:,.12g}" if 1e-4 <= abs(rounded) < 1e12 else f"{rounded:.{3 + extra}g}"


def with_spread(mean: float, spread: float | None, kind: str) -> str:
    if spread is None:
        return amount(mean, kind)
    if kind != "time":
        return f"{amount(mean, kind, spread)} ± {amount(spread)}"
    unit, seconds = next(
        (u, s) for u, s in (("days", 86_400), ("h", 3600), ("s", 1)) if spread >= s or s == 1
    )
    return f"{amount(mean, kind, spread)} ± {amount(spread / seconds)} {unit}"


def as_flag(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    if name == "within":
        value = [f"{column}={delta!r}" for column, delta in value]
    if isinstance(value, list | tuple):
        value = ",".join(value) if isinstance(value[0], str) else json.dumps(value)
    return flag if value is True else f"{flag} {shlex.quote(str(value))}"


def command_of(algorithm: str, table: str, options: dict[str, Any]) -> str:
    is_implied = bool(options.keys() & {"lon", "geometry", "text", "set"})
    flags = " ".join(as_flag(k, v) for k, v in options.items() if k != "metric" or not is_implied)
    return f"shoal run {algorithm} DB {shlex.quote(table)} {flags}"
