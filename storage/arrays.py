"""A user's array or data frame as a block, read by the same rules as a table's columns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, as_floats
from shoal.engine.blocks import Block, check
from shoal.engine.declaration import DOCUMENTS, GREAT_CIRCLE, SHAPES
from shoal.engine.errors import InputError, suggestion
from shoal.engine.features import Space
from shoal.engine.shelf import Shelf
from shoal.engine.workspace import Workspace
from shoal.storage.categories import CategoryReader, Room, Rounded, settled
from shoal.storage.keys import digests
from shoal.storage.numbers import NumberReader
from shoal.storage.objects import ObjectReader, reader_for
from shoal.storage.tables import Form, is_absent

_WKT = re.compile(r"(SRID=\d+;)?(MULTI)?(POINT|LINESTRING|POLYGON)[ ZM]*\(")


class ArrayRows(NamedTuple):
    block: Block
    readers: dict[int, CategoryReader]  # of the columns that are categories
    objects: ObjectReader | None = None


def matrix(values: Array) -> Array:
    """The messages have the words that scikit-learn's users know."""
    if values.ndim == 2 and not values.shape[1]:
        raise InputError(
            f"X has 0 feature(s) (shape={values.shape}) while a minimum of 1 is required."
        )
    if values.ndim != 2:
        raise InputError(
            f"X must have a row per sample and a column per feature, not shape {values.shape}. "
            "Reshape your data with X.reshape(-1, 1) for one feature"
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


class Split(NamedTuple):
    """X without the columns of `same` and `within`, and those."""

    main: Any
    gates: Floats | None = None
    groups: Array | None = None


def split(X: Any, same: Sequence[int | str], within: Sequence[int | str]) -> Split:
    if not (same or within):
        return Split(X)
    cells = _cells(X)
    names = [str(name) for name in getattr(X, "columns", range(cells.shape[1]))]
    equal, close = ([_place(column, names) for column in each] for each in (same, within))
    gates = read_mixed(cells[:, close], (), range(len(close))).block.values if close else None
    groups, main = None, np.delete(cells, equal + close, axis=1)
    if equal:
        codes = read_mixed(cells[:, equal], range(len(equal)), (), keeps_null=False).block
        check(codes, [names[place] for place in equal], "", on_globe=False, allow_missing=False)
        groups = digests([row.tobytes() for row in codes.values + 0.0])
    return Split(_with_crs(main, X), gates, groups)


def metric_for(X: Any, metric: str | None, *, wants_shapes: bool) -> str | None:
    """The one that X stands for: shapes, sets and texts need not be named."""
    if hasattr(X, "tocsr"):
        return DOCUMENTS if metric == "cosine" else metric
    values = _one_column(X)
    first = None if values is None else next((v for v in values if not is_absent(v)), None)
    is_shape = hasattr(first, "geom_type") or (isinstance(first, str) and _WKT.match(first))
    if metric in (None, "euclidean") and (wants_shapes or is_shape):
        return SHAPES
    if metric in (None, "cosine") and isinstance(first, str) and np.ndim(X) == 1:
        return DOCUMENTS
    return "jaccard" if metric is None and isinstance(first, set | frozenset) else metric


def read_objects(workspace: Workspace, X: Any, form: Form, shelf: Shelf) -> ArrayRows:
    """A matrix has a column for each term, or for each member."""
    if form.crs is None and getattr(X, "crs", None) is not None:
        form = replace(form, crs=str(X.crs))
    reader: Any = reader_for(workspace, "X", form, shelf)
    if form.kind != SHAPES and (entries := _entries(X)) is not None:
        values = reader.read_matrix(*entries)
    elif (column := _one_column(X)) is not None:
        values = reader.read(column)
    elif form.kind == "jaccard" and isinstance(X, Sequence):
        values = reader.read(list(X))
    else:
        raise InputError("X must be one column, with a shape, a text or a set for each row")
    return ArrayRows(Block(values, reader.areas), {}, reader)


def read_array(workspace: Workspace, X: Any, space: Space, missing: str | None) -> Block:
    """New rows for a fitted space, whose shelf takes any objects. `X` itself is never changed.

    Unless it is `Split`, its last columns are those of `within`.
    """
    if not isinstance(X, Split):
        width = _cells(X).shape[1] if space.gates else 0
        X = split(X, (), range(max(width - len(space.gates), 0), width))
    if (form := Form.of(space.metric, space.options)) and space.shelf:
        form = replace(form, area=False, usual_crs=space.fit.crs)
        block, _, objects = read_objects(workspace, X.main, form, space.shelf)
        check_crs(objects, space)
    elif space.fit.is_category is None:
        block = Block(matrix(as_floats(X.main, "X")))
    else:
        kinds = np.array(space.fit.is_category)
        _check_width(_cells(X.main), space)
        places = np.flatnonzero(kinds).tolist(), np.flatnonzero(~kinds).tolist()
        block = read_mixed(X.main, *places, keeps_null=missing != "skip" and space.is_placed).block
    block = joined_again(block, X)
    _check_width(block.values, space)
    if missing != "error":
        block.values = block.values.copy()
    check_array(block, space, allow_missing=missing != "error")
    return block


def joined_again(block: Block, X: Split) -> Block:
    values = block.values if X.gates is None else np.column_stack([block.values, X.gates])
    return Block(values, block.weights, X.groups)


def check_array(block: Block, space: Space, *, allow_missing: bool = False) -> None:
    """An empty object is no fault, and nor is a gap that Gower's distance allows for."""
    names = [f"X[:, {column}]" for column in range(space.features)]
    allow_missing |= space.shelf is not None or space.metric == "gower"
    on_globe = space.metric == GREAT_CIRCLE
    check(block, names, "sample_weight", on_globe=on_globe, allow_missing=allow_missing)


def check_crs(objects: ObjectReader | None, space: Space) -> None:
    own, fitted = objects.crs if objects else None, space.fit.crs
    if own is not None and (own["name"] != fitted["name"] if fitted else own["is_geographic"]):
        was = fitted["name"] if fitted else "no CRS"
        raise InputError(f"these shapes are in {own['name']}, but the clustering's are in {was}")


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
            column = [None if is_absent(value) else value for value in column.tolist()]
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


def _with_crs(main: Array, X: Any) -> Any:
    """A GeoDataFrame's shapes keep its CRS."""
    return X.geometry if hasattr(X, "crs") and main.shape[1] == 1 else main


def _one_column(X: Any) -> list[Any] | None:
    """Its values, if X is a flat sequence of things, or a table of one column of them."""
    if isinstance(X, list | tuple):
        return None if X and isinstance(X[0], list | tuple | np.ndarray) else list(X)
    shape = getattr(X, "shape", ())
    if not shape or shape[1:] not in ((), (1,)) or hasattr(X, "tocsr"):
        return None
    values = np.asarray(X)
    return None if values.dtype.kind in "biuf" else values.ravel().tolist()


def _entries(X: Any) -> tuple[Ints, Ints, Floats] | None:
    """Of a matrix of numbers. Lists are one only if they are of one length, and all 0 or 1."""
    if hasattr(X, "tocsr"):
        X = X.tocsr()
        return X.indptr, X.indices, X.data.astype(float)
    try:
        values = np.asarray(X) if hasattr(X, "shape") or isinstance(X[0], list | tuple) else None
    except ValueError, TypeError, LookupError:
        return None
    if values is None or values.ndim != 2 or values.dtype.kind not in "biuf":
        return None
    if not hasattr(X, "shape") and not np.isin(values, (0, 1)).all():
        return None
    rows, columns = np.nonzero(values)
    return (
        np.searchsorted(rows, range(len(values) + 1)),
        columns,
        values[rows, columns].astype(float),
    )


def _place(column: int | str, names: list[str]) -> int:
    if isinstance(column, int) and column < len(names):
        return column
    if column not in names:
        raise InputError(f"X has no column {column!r}{suggestion(str(column), names)}")
    return names.index(str(column))


def _check_width(values: Array, space: Space) -> None:
    if values.shape[1] != space.features:
        raise InputError(f"X has {values.shape[1]} features, but the model has {space.features}")
