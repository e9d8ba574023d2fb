"""How each PostgreSQL type is read: as a number, as a group, or to be copied."""

from dataclasses import dataclass
from typing import Any

from psycopg.postgres import types as builtin

from shoal.engine.errors import InputError
from shoal.storage.names import quote
from shoal.storage.tables import Column, Sort

_FIRST_USER_OID = 16_384
_INTEGERS = ("int2", "int4", "int8")
_NUMBERS = (*_INTEGERS, "float4", "float8", "numeric")
_TEXTS = ("text", "varchar", "bpchar", "citext", "json", "jsonb")
_TIMES = ("date", "timestamp", "timestamptz", "time", "timetz", "interval")
_VECTORS = ("vector", "halfvec")
_UNLIKE_AS_TEXT = ("jsonb", "numrange", "_numeric", "_float4", "_float8", "_citext", "_interval")
_SORTS = {
    **dict.fromkeys(_INTEGERS, Sort.INTEGER),
    "float4": Sort.REAL,
    "float8": Sort.REAL,
    "bool": Sort.BOOLEAN,
    "bytea": Sort.BLOB,
}
_PLAIN = {  # name and size in bytes
    Sort.INTEGER: ("int8", 8),
    Sort.SMALL_INTEGER: ("int4", 4),
    Sort.REAL: ("float8", 8),
    Sort.BOOLEAN: ("bool", 1),
    Sort.BLOB: ("bytea", -1),
    Sort.TEXT: ("text", -1),
    Sort.ANY: ("text", -1),
}


@dataclass(frozen=True)
class PostgresColumn(Column):
    """`type` is the SQL for its type, with any domain seen through."""

    base: str = "text"  # the name in pg_type
    oid: int = 0
    size: int = -1  # in bytes; negative if it varies
    element: str | None = None  # the base of its elements, if it is an array
    is_portable: bool = True  # it has a binary form, and comes with the server or an extension
    collation: str | None = None
    is_deterministic: bool = True  # equal only when the bytes are

    @classmethod
    def described(cls, name: str, base: str, type_sql: str, *more: Any) -> PostgresColumn:
        """From a row of the `columns` query."""
        return cls(name, _SORTS.get(base, Sort.TEXT), type_sql, base, *more)

    @classmethod
    def plain(cls, column: Column) -> PostgresColumn:
        """The type that stands for a column's sort."""
        base, size = _PLAIN[column.sort]
        return cls(column.name, column.sort, base, base, builtin[base].oid, size)

    @property
    def is_builtin(self) -> bool:
        return self.oid < _FIRST_USER_OID and self.collation is None

    @property
    def is_vector(self) -> bool:
        return self.element in _NUMBERS or self.base in _VECTORS

    @property
    def is_text(self) -> bool:
        return self.base in _TEXTS

    @property
    def is_number(self) -> bool:
        return self.base in (*_NUMBERS, "bool", "money")

    @property
    def is_ranked(self) -> bool:
        """Whether `as_identity` means something only within one query."""
        return not self.is_deterministic or self.base in _UNLIKE_AS_TEXT

    def as_text(self, value: str) -> str:
        """SQL for text that does not depend on the session's date style or time zone."""
        if self.base == "timestamptz":
            return f"((to_json({value} AT TIME ZONE 'UTC') #>> '{{}}') || 'Z')"
        return f"(to_json({value}) #>> '{{}}')" if self.base in _TIMES else f"{value}::text"

    @property
    def is_binary(self) -> bool:
        """PostGIS sends its types as EWKB."""
        return self.base in ("bytea", "geometry", "geography")

    def as_object(self, value: str) -> str:
        """SQL for a set, a document or a shape: as text, unless it `is_binary`."""
        if self.is_binary:
            return f"{value}::{self.type}"
        return f"to_json({value})::text" if self.element else self.as_text(value)

    def as_numbers(self, value: str) -> str:
        """SQL for a float8 that is never NULL, a float8 array, or text for Shoal to parse."""
        if self.is_text:
            return f"nullif({value}::text, 'null')" if "json" in self.base else f"{value}::text"
        if self.is_vector:
            return f"array_replace({value}{'::real[]' * (not self.element)}::float8[], NULL, 'NaN')"
        if self.base in _TIMES:
            value = f"date_part('epoch', {value})"
        elif self.base in ("bool", "money"):
            value += "::int" if self.base == "bool" else "::numeric"
        elif self.base not in _NUMBERS:
            raise InputError(f"column {self.name!r} has the type {self.type}, which is no number")
        return f"coalesce({value}::float8, 'NaN')"

    def as_identity(self) -> str:
        """SQL for text that is equal for the values that GROUP BY puts together.

        Integers and text come out as they do for SQLite, so that ties between groups break the
        same way in both.
        """
        value = quote(self.name)
        if self.is_ranked:
            return f"(dense_rank() OVER (ORDER BY {value}))::text"
        if self.base in (*_NUMBERS, "bool"):
            exact = {"numeric": f"trim_scale({value})", "bool": f"{value}::int"}
            return f"coalesce(({exact.get(self.base, value)} + 0)::text, 'NULL')"
        alike = {"citext": f"lower({value}::text)", "interval": f"date_part('epoch', {value})"}
        text = f"replace({alike.get(self.base) or self.as_text(value)}::text, '''', '''''')"
        return f"coalesce('''' || {text} COLLATE \"C\" || '''', 'NULL')"


def definition(column: Column) -> str:
    """A column for CREATE TABLE."""
    if isinstance(column, PostgresColumn):
        collation = f" COLLATE {column.collation}" if column.collation else ""
        return f"{quote(column.name)} {column.type}{collation}"
    return f"{quote(column.name)} {_PLAIN.get(column.sort, ['float8[]'])[0]}"
