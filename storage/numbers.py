"""Reading numbers from values that a database does not vouch for: text, and all of SQLite's."""

import math
import re
from array import array
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from shoal.engine.arrays import Array, Floats
from shoal.engine.errors import BadValue, InputError

DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_DECIMAL_CHARACTERS = re.compile(r"[-+.\deE ,]*", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_TIME = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", re.ASCII)
_COMMAS = re.compile(r"[+-]?[\d.]+(,\d+)+(\.\d+)?", re.ASCII)
MISSING = re.compile(r"([+-]?(nan|inf|infinity))?")
_TRUTHS = {"true": 1.0, "t": 1.0, "false": 0.0, "f": 0.0}
_BRACKETS = ("[]", "{}")


class NumberReader:
    """Reads one column, block by block, and sees that all its values are of one shape."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.width = 0  # numbers per row; 0 until a value has been seen
        self.kind: str | None = None  # such as numbers or dates, where values had to show it

    def read(self, values: Array | list[Any]) -> Floats:
        """[row, width], with NaN for what is missing."""
        if isinstance(values, list):
            plain = plain_numbers(values)
            if plain is None or self.width > 1 or self.kind not in (None, "numbers"):
                return self._one_by_one(values)
            values, self.kind = plain, "numbers"
        matrix = values.reshape(len(values), -1) if values.ndim == 1 else values
        if not matrix.shape[1]:
            return np.full((len(matrix), self.width), np.nan)
        if matrix.shape[1] != self.width:
            row = int(np.isnan(matrix).all(axis=1).argmin())
            self._note_width(row, matrix[row].tolist(), matrix.shape[1])
        return matrix

    def absorb(self, other: NumberReader) -> None:
        """Take in what another has seen of later rows."""
        if self.width and other.width not in (0, self.width):
            raise InputError(
                f"column {self.column!r} has rows of length {self.width} and of {other.width}"
            )
        if self.kind and other.kind not in (None, self.kind):
            raise InputError(f"column {self.column!r} mixes {self.kind} and {other.kind}")
        self.width, self.kind = self.width or other.width, self.kind or other.kind

    def _one_by_one(self, values: list[Any]) -> Floats:
        rows, numbers = [], array("d")
        for row, value in enumerate(values):
            try:
                kind, found = _parse(value)
            except ValueError as problem:
                raise BadValue(self.column, row, value, str(problem)) from None
            if found:
                self._note_width(row, value, len(found))
                self.kind = self.kind or kind
                if kind != self.kind:
                    problem_text = f"the column mixes {self.kind} and {kind}"
                    raise BadValue(self.column, row, value, problem_text)
                rows.append(row)
                numbers.extend(found)
        matrix = np.full((len(values), self.width), np.nan)
        matrix[rows] = np.reshape(numbers, (len(rows), self.width))
        return matrix

    def _note_width(self, row: int, value: Any, width: int) -> None:
        self.width = self.width or width
        if width != self.width:
            problem = f"its length is {width}, but earlier rows have length {self.width}"
            raise BadValue(self.column, row, value, problem)


def plain_numbers(values: list[Any]) -> Floats | None:
    """The quick way, for a list of nothing but numbers, or nothing but numbers as text."""
    with suppress(TypeError):
        return np.frombuffer(array("d", values))
    with suppress(TypeError, ValueError):
        if _DECIMAL_CHARACTERS.fullmatch(",".join(values)):
            numbers = np.fromiter(map(float, values), np.float64, len(values))
            return numbers if np.isfinite(numbers).all() else None
    return None


def _parse(value: Any) -> tuple[str, list[float]]:
    """A value's kind and its numbers, of which a missing value has none."""
    if isinstance(value, float | int):
        return "numbers", [value]
    if isinstance(value, str):
        text = value.strip()
        if text[:1] + text[-1:] not in _BRACKETS:
            return _parse_text(text)
        value = text[1:-1].split(",") if text[1:-1].strip() else []
    if isinstance(value, list):
        return "numbers", _elements(value)
    if value is None:
        return "", []
    raise ValueError("it is binary data, not a number")


def _elements(values: list[Any]) -> list[float]:
    plain = plain_numbers(values)
    if plain is not None:
        return plain.tolist()  # type: ignore[no-any-return]
    parsed = [_parse(None if str(v).strip().lower() == "null" else v)[1] for v in values]
    if any(len(numbers) > 1 for numbers in parsed):
        raise ValueError("an array must have one dimension")
    return [numbers[0] if numbers else math.nan for numbers in parsed]


def _parse_text(text: str) -> tuple[str, list[float]]:
    word = text.lower()
    if DECIMAL.fullmatch(word):
        if math.isinf(float(word)):
            raise ValueError("it is outside the range of a float")
        return "numbers", [float(word)]
    if MISSING.fullmatch(word):
        return "", []
    if word in _TRUTHS:
        return "numbers", [_TRUTHS[word]]
    if _DATE.match(text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
            return "dates", [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]
    if clock := _TIME.fullmatch(text):
        hours, minutes, seconds = map(float, clock.groups("0"))
        return "times", [hours * 3600 + minutes * 60 + seconds]
    if _COMMAS.fullmatch(text):
        raise ValueError(
            "a comma may mark decimals or thousands; store it with a decimal point only"
        )
    raise ValueError("it is not a number, a boolean or an ISO 8601 date; use NULL if it is missing")
