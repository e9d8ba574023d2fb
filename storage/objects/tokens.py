"""Reading sets and documents as sparse rows. A token is a hash, so a model needs no dictionary."""

import csv
import json
import unicodedata
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import regex
import xxhash

from shoal.engine.arrays import Floats, Ints
from shoal.engine.errors import BadValue
from shoal.engine.rulers.spaces import SPARSE_FEATURES, sparse_features
from shoal.engine.rulers.sparse import TOKEN
from shoal.storage.objects import ObjectReader
from shoal.storage.tables import is_absent

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)
_RUN = regex.compile(rf"[[{_UNSPACED}]&&[\p{{L}}\p{{N}}\p{{M}}]]+", regex.V1)
_NOT_FLAT = regex.compile(r'\{\s*(\{|"(?:[^"\\]|\\.)*"\s*:)')
_ASCII_SPACES = bytes(c if chr(c).isalnum() else ord(" ") for c in range(256))
_DAMPINGS: dict[str, Callable[[Any], Floats]] = {
    "log": lambda counts: 1 + np.log(counts), "sqrt": np.sqrt, "none": np.positive,
    "binary": np.sign,
}  # fmt: skip
_MOST_REMEMBERED = 1 << 16
_NO_TOKEN = 0


def terms_of(text: str) -> list[str]:
    """Runs of letters and digits, folded. A script with no spaces gives each pair of characters."""
    if text.isascii():
        return text.lower().encode().translate(_ASCII_SPACES).decode().split()
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    pairs = [run[at : at + 2] for run in _RUN.findall(text) for at in range(max(len(run) - 1, 1))]
    return [*_WORD.findall(text), *pairs]


def term_token(term: str) -> int:
    return xxhash.xxh3_64_intdigest(term.encode(errors="surrogatepass")) - 2**63


class _Tokens(dict[Any, int]):
    def __init__(self, token_of: Callable[[Any], int]) -> None:
        self._token_of = token_of

    def __missing__(self, item: Any) -> int:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        self[item] = token = self._token_of(item)
        return token


class _TokenReader(ObjectReader):
    width = SPARSE_FEATURES

    def read(self, values: Any) -> Floats:
        values, rows = values if isinstance(values, list) else values.payloads(), list[Any]()
        self._check_size(values, range(len(values)))
        try:
            for value in values:
                rows.append(() if is_absent(value) else self._items(value))
        except (ValueError, RecursionError, csv.Error) as problem:
            raise BadValue(self.column, len(rows), values[len(rows)], str(problem)) from None
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        try:
            tokens = np.fromiter(map(self._tokens.__getitem__, chain.from_iterable(rows)), np.int64)
        except TypeError:
            row = next(at for at, items in enumerate(rows) if any(not i.__hash__ for i in items))
            raise BadValue(self.column, row, values[row], "a set cannot be nested") from None
        return self._features(sizes, tokens, np.ones(len(tokens)), self._damping)

    def words(self, value: Any) -> list[str]:
        """The distinct members or terms of a value that was read, as people know them."""
        items = () if is_absent(value) else self._items(value)
        return list(dict.fromkeys(str(item).strip() for item in items if self._tokens[item]))

    def read_matrix(self, starts: Ints, columns: Ints, weights: Floats) -> Floats:
        """Compressed sparse rows, whose weights are taken as they are unless damping is named."""
        if not np.isfinite(weights).all() or (self.form.damping and (weights < 0).any()):
            at = int((~np.isfinite(weights) | (weights < 0)).argmax())
            row = int(np.searchsorted(starts, at, "right")) - 1
            raise BadValue(self.column, row, float(weights[at]), "it is no weight of a term")
        tokens = np.where(weights != 0, columns.astype(np.int64) + 1, _NO_TOKEN)
        damping = self._damping if isinstance(self, SetReader) else self.form.damping or "none"
        return self._features(np.diff(starts), tokens, weights, damping)

    def _features(self, sizes: Ints, tokens: Ints, weights: Floats, damping: str) -> Floats:
        """From rows of these sizes, whose tokens may repeat."""
        owners, order = np.arange(len(sizes)).repeat(sizes), np.flatnonzero(tokens != _NO_TOKEN)
        order = order[tokens[order].argsort()]
        order = order[owners[order].argsort(kind="stable")]
        owners, tokens, is_first = owners[order], tokens[order], np.ones(len(order), bool)
        is_first[1:] = (owners[1:] != owners[:-1]) | (tokens[1:] != tokens[:-1])
        entries = np.empty(is_first.sum(), TOKEN)
        entries["token"] = tokens[is_first]
        entries["weight"] = _DAMPINGS[damping](np.bincount(is_first.cumsum() - 1, weights[order]))
        counts = np.bincount(owners[is_first], minlength=len(sizes))
        return sparse_features(self.shelf, entries, counts)

    @cached_property
    def _tokens(self) -> _Tokens:
        raise NotImplementedError

    @property
    def _damping(self) -> str:
        return self.form.damping or "log"

    def _items(self, value: Any) -> Any:
        raise NotImplementedError


class TextReader(_TokenReader):
    @cached_property
    def _tokens(self) -> _Tokens:
        return _Tokens(term_token)

    def _items(self, value: Any) -> list[str]:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, str | bytes | int | float):
            raise ValueError("it is not text")
        return terms_of(_as_text(value) if isinstance(value, bytes) else str(value))


class SetReader(_TokenReader):
    """Members are equal as text: the number 3.0 is "3", and NULL and blanks are none."""

    @cached_property
    def _tokens(self) -> _Tokens:
        def token_of(member: Any) -> int:
            is_whole = isinstance(member, bool) or (
                isinstance(member, float) and member.is_integer()
            )
            text = "" if is_absent(member) else str(int(member) if is_whole else member).strip()
            return term_token(text) if text else _NO_TOKEN

        return _Tokens(token_of)

    @property
    def _damping(self) -> str:
        return "binary"

    def _items(self, value: Any) -> Any:
        if isinstance(value, set | frozenset | list | tuple | np.ndarray):
            return value
        if not isinstance(value, str | bytes):
            return [value]
        text = (_as_text(value) if isinstance(value, bytes) else value).strip()
        if self.form.delimiter is not None:
            return text.split(self.form.delimiter.strip() or None)
        if text[:1] == "[":
            try:
                return json.loads(text)
            except ValueError:
                raise ValueError("it is not a JSON array; to split it, give --delimiter") from None
        if text[:1] + text[-1:] == "{}":  # as PostgreSQL prints an array
            if _NOT_FLAT.match(text):
                raise ValueError("a set must be a flat array, and not nested or a JSON object")
            members = next(
                csv.reader(
                    [" ".join(text[1:-1].splitlines())], escapechar="\\", skipinitialspace=True
                )
            )
            return [member for member in members if member != "NULL"]
        return () if text == "null" else text.split(",")


def _as_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise ValueError("it is binary data, not text in UTF-8") from None
