"""What both databases say about their tables, and the form in which rows move."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.engine.arrays import Array, Ints
from shoal.engine.declaration import OBJECTS
from shoal.storage.names import Name


class Sort(Enum):
    """The kinds of value that both databases have."""

    INTEGER = "integer"
    SMALL_INTEGER = "small integer"  # of 32 bits
    REAL = "real"
    BOOLEAN = "boolean"
    TEXT = "text"
    BLOB = "blob"
    VECTOR = "vector"
    ANY = "any"


@dataclass(frozen=True)
class Column:
    name: str
    sort: Sort
    type: str | None = None  # PostgreSQL's name for it, or SQLite's affinity
    is_loose: bool = field(default=False, kw_only=True)  # its values come as Python objects
    mark: str | None = field(default=None, kw_only=True)  # to leave on it; see `column_mark`


@dataclass(frozen=True)
class Table:
    """A table or a view."""

    name: Name
    kind: str  # "table", "view" and so on, as DROP spells it
    columns: tuple[Column, ...]
    key: tuple[Column, ...]  # the primary key, or SQLite's rowid, or nothing


@dataclass(frozen=True)
class Form:
    """How a column of sets, documents or shapes is read."""

    kind: str  # the metric that stands for them
    delimiter: str | None = None
    damping: str | None = None
    crs: str | None = None
    area: bool = False  # each shape weighs its area
    is_measured: bool = False  # distances between the shapes are needed
    usual_crs: dict[str, Any] | None = field(default=None, compare=False)  # where none is named

    @classmethod
    def of(cls, metric: str | None, options: dict[str, Any]) -> Form | None:
        """From those of a space."""
        if metric not in OBJECTS:
            return None
        given = {k: v for k, v in options.items() if k in ("delimiter", "damping", "crs", "area")}
        return cls(metric, **given, is_measured=options.get("eps") is not None)


class Piece(NamedTuple):
    """A range of the pages of a table, or of one of its partitions."""

    table: Name
    file: int  # which changes when the table is rewritten
    start: int
    stop: int


@dataclass(frozen=True)
class Selection:
    """What a run reads from its source."""

    table: Table
    key: tuple[Column, ...]
    groups: tuple[Column, ...]
    carried: tuple[Column, ...]  # copied to the result; the key comes first
    kept: int  # how many of them, at the end, are there only because the user asked
    features: tuple[Column, ...]
    weight: Column | None
    where: str | None
    categories: tuple[Column, ...] = ()  # among the features
    unsure: tuple[Column, ...] = ()  # those whose values will tell
    verbatim: tuple[Column, ...] = ()  # those of either kind whose numbers must come as text
    has_modes: bool = False  # the result gives each cluster's commonest categories
    order: str | None = None  # SQL, for one of Shoal's own tables
    form: Form | None = None  # of the first feature
    gates: int = 0  # how many of the features, at the end, are those of --within
    same: tuple[Column, ...] = ()  # the last groups. A row that has no value there is skipped
    piece: Piece | None = None  # if it is not the whole table

    @property
    def placed(self) -> tuple[Column, ...]:
        """The features that say where a row is."""
        return self.features[: len(self.features) - self.gates]

    @property
    def is_weighted(self) -> bool:
        return self.weight is not None or bool(self.form and self.form.area)

    @property
    def numeric(self) -> tuple[Column, ...]:
        return self.features if self.weight is None else (*self.features, self.weight)

    @property
    def filter(self) -> str:
        """The line break ends any comment that the user's SQL ends with."""
        return "1 = 1" if self.where is None else f"({self.where}\n)"

    @property
    def ordering(self) -> str:
        return f" ORDER BY {self.order}" if self.order else ""


class Encoded(Protocol):
    """A column of values that are still in a database's own encoding."""

    data: Array

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def take(self, rows: Ints) -> Encoded: ...

    def tolist(self) -> list[Any]: ...

    def first_null(self) -> int | None: ...

    def sizes(self) -> Ints: ...

    def integers(self) -> Ints: ...

    def payloads(self) -> list[bytes]: ...


type Values = Array | list[Any] | Encoded  # one column of a block of rows


class Batch(NamedTuple):
    """Consecutive rows, as a database hands them over."""

    carried: list[Values]
    numeric: list[Array | list[Any]]  # a list still has to be parsed
    groups: list[bytes] | None  # equal exactly when the rows' groups are


def as_list(values: Values) -> list[Any]:
    return values if isinstance(values, list) else values.tolist()


def is_absent(value: Any) -> bool:
    """pandas has two values of its own for that."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def text_of(value: Any) -> str:
    """Binary data is spelled as PostgreSQL spells it."""
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)


def as_integers(values: Values) -> Ints:
    """Of a column whose sort is INTEGER, with no NULL."""
    return (
        np.asarray(values, np.int64) if isinstance(values, list | np.ndarray) else values.integers()
    )


def take(values: Values, rows: Ints) -> Values:
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return values[rows] if isinstance(values, np.ndarray) else values.take(rows)


def sizes_of(values: Values) -> Ints:
    """In bytes, or characters. A number has none."""
    if isinstance(values, list):
        return np.array([len(v) if isinstance(v, str | bytes) else 0 for v in values])
    return np.zeros(len(values), np.int64) if isinstance(values, np.ndarray) else values.sizes()


def first_null(values: Values) -> int | None:
    if isinstance(values, list):
        return values.index(None) if None in values else None
    return None if isinstance(values, np.ndarray) else values.first_null()
