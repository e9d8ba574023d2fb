"""Reading columns that may hold categories, and deciding by their values whether they do.

A category's *code* is a float that stands for it in any table and either database: a number is
its own code, and text has a hash from 2^53 up. So "3" in an imported file is the 3 of a typed
column, and a stored model needs no dictionary.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from shoal.engine.arrays import Array, Floats
from shoal.engine.errors import BadValue, InputError, brief
from shoal.storage.numbers import DECIMAL, MISSING, plain_numbers
from shoal.storage.tables import is_absent, text_of

MOST_CATEGORIES = 200_000  # in all the columns
NULL = 2.0**120

_EXACT = 2.0**53  # from here on, neighbouring integers share a float
_MOST_CODES = 20  # whole numbers in a column that is taken for categories
_MOST_BYTES = 32 << 20
_PADDED = re.compile(r"(?:^|,) *[+-]?0\d")  # as a postal code is
_DRESSED = re.compile(r"(?!\d+$)[-+(]?[$€£¥]? ?\d[\d.,']*( ?[%$€£¥)]| [^\W\d]{1,5})?")  # 3,750 kg


class Rounded(Exception):
    """Integers lost digits on their way here. The column must be read as text."""

    def __init__(self, column: str) -> None:
        self.column = column


@dataclass
class Room:
    """What the readers of one source may still remember."""

    values: int = MOST_CATEGORIES
    size: int = _MOST_BYTES


class CategoryReader(dict[Any, float]):
    """Maps a column's values to their codes. Unless `is_category` is set, `settle` decides."""

    width = 1

    def __init__(self, column: str, is_category: bool, room: Room) -> None:
        self.column, self.is_category, self._room = column, is_category, room
        self._numbers, self._rows = np.empty(0), 0  # distinct ones, until there are too many
        self._originals: dict[float, Any] = {}
        self.has_gaps = False  # whether `settled` could have anything to do

    def read(self, values: Array | list[Any]) -> Floats:
        """[row, 1], with NaN for NULL and for blank text."""
        codes = self._codes(values)
        self._rows += len(codes)
        self.has_gaps |= not codes.max() < (math.inf if self.is_category else _EXACT)
        self._note(codes)
        return codes[:, None]

    def absorb(self, other: Any) -> None:
        """What another reader has seen of the same column."""
        self._rows, self.has_gaps = self._rows + other._rows, self.has_gaps or other.has_gaps
        self._note(other._numbers)
        for code, value in other._originals.items():
            if code >= _EXACT and code not in self._originals:
                self._spend(1, len(str(value)))
            self._spelled(code, value)

    def _note(self, codes: Floats) -> None:
        if self.is_category or len(self._numbers) <= _MOST_CODES:
            before = len(self._numbers)
            self._numbers = np.union1d(self._numbers, codes[np.abs(codes) < _EXACT])
            self._spend(len(self._numbers) - before if self.is_category else 0, 0)

    def _spelled(self, code: float, value: Any) -> None:
        """Of several spellings, the shortest is kept."""
        known = self._originals.get(code, value)
        self._originals[code] = min(known, value, key=lambda v: (len(str(v)), str(v)))

    @property
    def could_be_numbers(self) -> bool:
        return len(self._numbers) > 2 and not any(code >= _EXACT for code in self._originals)

    def settle(self) -> bool:
        """Whether it holds categories: text, or a few whole numbers that are close or repeated."""
        numbers = self._numbers
        texts = [v for c, v in self._originals.items() if c >= _EXACT and not _is_missing(v)]
        if self.is_category:
            return True
        if texts and len(numbers) > max(_MOST_CODES, len(texts)):
            cure = "use NULL if that is missing, or name the column in --categorical"
            if all(map(_is_huge, texts)):
                cure = "that may be a code, so name the column in --numeric or in --categorical"
            raise InputError(
                f"column {self.column!r} holds many numbers, and also "
                f"{brief(min(texts, key=str))}; {cure}"
            )
        dressed = [text for text in map(str, texts) if _DRESSED.fullmatch(text.strip())]
        if len(dressed) + len(numbers) > _MOST_CODES and 2 * len(dressed) > len(texts):
            raise InputError(
                f"column {self.column!r} looks like amounts, such as {brief(min(dressed))}; store "
                "plain numbers, or name the column in --categorical"
            )
        are_codes = len(numbers) <= _MOST_CODES and not (numbers % 1).any()
        if texts or not len(numbers):
            return True
        return are_codes and bool(np.ptp(numbers) <= _MOST_CODES or 2 * len(numbers) <= self._rows)

    def original(self, code: float) -> Any:
        if code == NULL:
            return None
        return self._originals.get(code, int(code) if code.is_integer() else code)

    def _codes(self, values: Array | list[Any]) -> Floats:
        if not isinstance(values, list):
            codes = np.where(np.isfinite(values), values, np.nan)
            if (np.abs(codes) >= _EXACT).any():
                raise Rounded(self.column)
            return codes
        plain = None if self.is_category else plain_numbers(values)
        if plain is not None and not (np.abs(plain) >= _EXACT).any():
            are_many = len(np.union1d(self._numbers, plain[:256])) > _MOST_CODES + 1  # with NaN
            if are_many and not (isinstance(values[0], str) and _PADDED.search(",".join(values))):
                return plain
        try:
            return np.fromiter(map(self.__getitem__, values), np.float64, len(values))
        except TypeError:
            row = next(at for at, value in enumerate(values) if type(value).__hash__ is None)
            raise BadValue(self.column, row, values[row], "it is no category") from None

    def __missing__(self, value: Any) -> float:
        code = code_of_value(value)
        if self.is_category or not abs(code) < _EXACT or len(self._numbers) <= _MOST_CODES:
            if code >= _EXACT:
                self._spend(1, len(str(value)))
            if not math.isnan(code):
                self._spelled(code, value)
            if value is None or isinstance(value, str) or not math.isnan(code):
                self[value] = code
        return code

    def _spend(self, values: int, size: int) -> None:
        self._room.values -= values
        self._room.size -= size
        if min(self._room.values, self._room.size) < 0:
            raise InputError(
                f"column {self.column!r} has too many distinct values for categories (at most "
                f"{MOST_CATEGORIES:,}, or {_MOST_BYTES >> 20} MB, in all); leave it out, "
                "or name it in --numeric"
            )


def settled(codes: Floats, is_category: bool, *, keeps_null: bool) -> None:
    """In place: NULL becomes a category, or text such as 'NaN' among numbers becomes missing."""
    if not is_category:
        codes[codes >= _EXACT] = np.nan
    elif keeps_null:
        codes[np.isnan(codes)] = NULL


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_absent(value)


def _is_huge(value: Any) -> bool:
    text = str(value).strip().lower()
    return bool(DECIMAL.fullmatch(text)) and abs(float(text)) >= _EXACT


def _is_missing(value: Any) -> bool:
    return bool(MISSING.fullmatch(str(value).strip().lower()))


def code_of_value(value: Any) -> float:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return math.nan
    if isinstance(value, bool | np.bool_):
        return float(value)
    text = text_of(value).strip(" ")
    if not text:
        return math.nan
    if DECIMAL.fullmatch(text.lower()) and not _PADDED.match(text) and abs(float(text)) < _EXACT:
        return float(text) + 0.0
    bits = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
    return math.ldexp(2**52 | bits >> 12, 1 + (bits & 63))
