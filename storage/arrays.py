"""A user's array or data frame as a block, read by the same rules as a table's columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Array, as_floats
from shoal.engine.blocks import Block, check
from shoal.engine.errors import InputError, suggestion
from shoal.engine.features import Space
from shoal.storage.categories import CategoryReader, Room, Rounded, settled
from shoal.storage.numbers import NumberReader


class ArrayRows(NamedTuple):
    block: Block
    readers: dict[int, CategoryReader]  # of the columns that are categories


def matrix(values: Array) -> Array:
    if values.ndim != 2 or not values.shape[1]:
        raise InputError(
            f"X must have a row per sample and a column per feature, not shape {values.shape}; "
            "use X.reshape(-1, 1) for one feature"
        )
    return values


def column_names(X: Any) -> list[str] | None:
    """Those of a data frame, if they are text."""
    names = list(getattr(X, "columns", [None]))
    return names if all(isinstance(name, str) for name in names) else None


def in_order(X: Any, fitted: Sequence[str] | None) -> Any:
    """A data frame's features by their names at the fit."""
    names = column_names(X)
    if names is None or fitted is None or names == list(fitted):
        return X
    for name in sorted(set(fitted) - set(names)):
        raise InputError(f"X has no column {name!r}{suggestion(name, names)}")
    return X[list(fitted)]


def read_array(X: Any, space: Space, missing: str | None) -> ArrayRows:
    """New rows for a fitted space. `X` itself is never changed."""
    if space.fit.is_category is None:
        found = ArrayRows(Block(matrix(as_floats(X, "X"))), {})
    else:
        numeric = np.flatnonzero(np.logical_not(space.fit.is_category)).tolist()
        _check_width(_cells(X), space)
        found = read_mixed(X, space.categories.tolist(), numeric, keeps_null=missing != "skip")
    _check_width(found.block.values, space)
    if missing != "error":
        found.block.values = found.block.values.copy()
    check_array(found.block, space, allow_missing=missing != "error")
    return found


def check_array(block: Block, space: Space, *, allow_missing: bool = False) -> None:
    names = [f"X[:, {column}]" for column in range(space.features)]
    check(block, names, "sample_weight", on_globe=space.on_globe, allow_missing=allow_missing)


def read_mixed(
    X: Any,
    categorical: Sequence[int | str],
    numeric: Sequence[int | str],
    *,
    keeps_null: bool = True,
) -> ArrayRows:
    """Columns are given by position, or by a data frame's names. The others go by their values."""
    cells, room, readers = _cells(X), Room(), {}
    names = [str(name) for name in getattr(X, "columns", range(cells.shape[1]))]
    categories, numbers = ({_place(c, names) for c in each} for each in (categorical, numeric))
    for place in categories & numbers:
        raise InputError(f"column {names[place]} is named as both categorical and numeric")
    values = np.empty(cells.shape)
    for place, name in enumerate(names if len(cells) else ()):
        column: Any = cells[:, place]
        if cells.dtype.kind not in "biuf":
            column = [None if _is_absent(value) else value for value in column.tolist()]
        if place in numbers:
            values[:, place : place + 1] = NumberReader(name).read(column)
            continue
        reader = CategoryReader(name, place in categories, room)
        try:
            codes = reader.read(column)[:, 0]
        except Rounded:
            codes = reader.read(column.tolist())[:, 0]
        if is_category := reader.settle():
            readers[place] = reader
        settled(codes, is_category, keeps_null=keeps_null)
        values[:, place] = codes
    return ArrayRows(Block(values), readers)


def _cells(X: Any) -> Array:
    """Lists and frames keep their values' own types."""
    if hasattr(X, "toarray") or np.ma.is_masked(X):
        raise InputError("X must be dense: not sparse or masked")
    if not isinstance(X, np.ndarray) and np.asarray(X, object).ndim == 2:
        is_plain = {str(each) for each in getattr(X, "dtypes", ["object"])} in (
            {"int64"},
            {"float64"},
        )
        return matrix(np.asarray(X, None if is_plain else object))
    return matrix(np.asarray(X, None if isinstance(X, np.ndarray) else object))


def _is_absent(value: Any) -> bool:
    """pandas has two values of its own for that."""
    return type(value).__name__ in ("NAType", "NaTType")


def _place(column: int | str, names: list[str]) -> int:
    if isinstance(column, int) and column < len(names):
        return column
    if column not in names:
        raise InputError(f"X has no column {column!r}{suggestion(str(column), names)}")
    return names.index(str(column))


def _check_width(values: Array, space: Space) -> None:
    if values.shape[1] != space.features:
        raise InputError(f"X has {values.shape[1]} features, but the model has {space.features}")
