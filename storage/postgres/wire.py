"""Columns in PostgreSQL's binary encoding, which goes from the source to the result undecoded.

field       int32 length, or -1 for NULL; then that many bytes. Everything is big-endian.
COPY row    int16 count of fields; then the fields
array       int32 dimensions, has-NULL and element type; int32 length and first index for
            each dimension; then a field for each element
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from psycopg import DataError, adapt, pq
from psycopg.postgres import types as builtin

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.jit import kernel
from shoal.engine.shelf import copy_runs

COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
COPY_TRAILER = b"\xff\xff"
ARRAY_HEADER = 20  # bytes, with one dimension
ROW_HEADER = 2

_LENGTH = 4
DELIMITER = bytes(_LENGTH)


@dataclass
class Wire:
    """Implements `tables.Encoded`: consecutive fields of one type."""

    oid: int
    data: Array  # bytes; if the fields have one size, then one void element for each
    starts: Ints | None = None  # of each field, and of the end

    def __len__(self) -> int:
        return len(self.data) if self.starts is None else len(self.starts) - 1

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.starts is None else self.starts.nbytes)

    def spans(self) -> tuple[Array, Ints, Ints]:
        """The bytes, and the start and size of each field in them."""
        starts = (
            np.arange(len(self) + 1) * self.data.itemsize if self.starts is None else self.starts
        )
        return self.data.view(np.uint8), starts[:-1], np.diff(starts)

    def sizes(self) -> Ints:
        return self.spans()[2] - _LENGTH

    def take(self, rows: Ints) -> Wire:
        data, starts, sizes = self.spans()
        return _gathered(self.oid, data, starts[rows], sizes[rows])

    def first_null(self) -> int | None:
        if self.starts is None and self.data.itemsize > _LENGTH:
            return None
        data, starts, _ = self.spans()
        nulls = np.flatnonzero(data[starts] == 0xFF)
        return int(nulls[0]) if len(nulls) else None

    def delimited(self) -> bytes:
        """Text fields with `DELIMITER` between them, which is safe because text has no NUL."""
        data, starts, _ = self.spans()
        data = data.copy()
        data[starts[:, None] + np.arange(_LENGTH)] = 0
        return data[_LENGTH:].tobytes()

    def tolist(self) -> list[Any]:
        """Python values. A type that psycopg does not know, such as an enum, is taken for text."""
        data, starts, sizes = self.spans()
        if self.oid == builtin["text"].oid and len(self):
            texts: list[Any] = self.delimited().decode().split(DELIMITER.decode())
            for row in np.flatnonzero(data[starts] == 0xFF).tolist():
                texts[row] = None
            return texts
        known = self.oid if builtin.get(self.oid) else builtin["text"].oid
        load, whole = adapt.Transformer().get_loader(known, pq.Format.BINARY).load, data.tobytes()
        return [
            None if whole[start] == 0xFF else _loaded(load, whole[start + _LENGTH : end])
            for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        ]

    def payload_spans(self) -> tuple[Array, Ints, Ints]:
        """The bytes, and where each field starts without its length, and ends."""
        data, starts, sizes = self.spans()
        return data, starts + _LENGTH, starts + sizes

    def payloads(self) -> list[bytes]:
        data, starts, ends = self.payload_spans()
        return list(map(data.tobytes().__getitem__, map(slice, starts.tolist(), ends.tolist())))

    def integers(self) -> Ints:
        size = self.data.itemsize - _LENGTH
        return self.data.view([("", ">i4"), ("value", f">i{size}")])["value"].astype(np.int64)

    def floats(self) -> Floats:
        """The values of float8 fields, none of them NULL."""
        return self.data.view([("", ">i4"), ("value", ">f8")])["value"]

    def vectors(self) -> Floats | list[Any]:
        """The values of float8[] fields; as a list if their shapes differ. Empty means NULL."""
        data, starts, sizes = self.spans()
        present = np.flatnonzero(sizes > _LENGTH + ARRAY_HEADER)
        if not len(present):
            return np.empty((len(self), 0))
        dimensions = data[starts[present] + 2 * _LENGTH - 1]
        if np.ptp(sizes[present]) or (dimensions != 1).any():
            return self.tolist()
        rows = self.take(present).data.view(np.uint8).reshape(len(present), -1)
        elements = rows[:, _LENGTH + ARRAY_HEADER :].view("V12")
        vectors = np.full((len(self), elements.shape[1]), np.nan)
        vectors[present] = Wire(0, elements).floats()
        return vectors


def split(
    data: Array, rows: int, oids: Sequence[int], sizes: Sequence[int], row_header: int
) -> list[Wire]:
    """The columns of rows of fields. `sizes` are those of the types, negative if they vary."""
    layout = [f"V{_LENGTH + size}" for size in sizes]
    if min(sizes) > 0 and len(data) == rows * (row_header + _LENGTH * len(sizes) + sum(sizes)):
        records = data.view([("", part) for part in [f"V{row_header}", *layout]])
        return [Wire(oid, records[f"f{i + 1}"].copy()) for i, oid in enumerate(oids)]
    starts, lengths = np.empty((2, len(oids), rows), np.int64)
    _locate(data, row_header, starts, lengths)
    return list(map(_gathered, oids, [data] * len(oids), starts, lengths))


def encode(values: Array) -> Wire:
    """Numbers, booleans, byte strings of one size, or rows of floats as arrays."""
    if values.ndim == 2:
        header = np.array([1, 0, builtin["float8"].oid, values.shape[1], 1], ">i4").view(np.uint8)
        elements = encode(values.ravel()).data.view(np.uint8).reshape(len(values), -1)
        whole = np.hstack([np.tile(header, (len(values), 1)), elements])
        values = whole.view(f"V{whole.shape[1]}").ravel()
    fields = np.empty(len(values), [("length", ">i4"), ("value", values.dtype.newbyteorder(">"))])
    fields["length"], fields["value"] = values.itemsize, values
    return Wire(0, fields.view(f"V{fields.itemsize}"))


def encode_blobs(values: list[bytes | None]) -> Wire:
    heads = (b"\xff" * _LENGTH if v is None else len(v).to_bytes(_LENGTH) for v in values)
    bodies = [value or b"" for value in values]
    data = bytearray().join(part for pair in zip(heads, bodies, strict=True) for part in pair)
    starts = np.cumsum([0, *(_LENGTH + len(body) for body in bodies)])
    return Wire(0, np.frombuffer(data, np.uint8), starts)


def copy_rows(columns: Sequence[Wire]) -> memoryview:
    """The rows for a binary COPY."""
    count = np.full(len(columns[0]), len(columns), ">i2").view(f"V{ROW_HEADER}")
    columns = [Wire(0, count), *columns]
    if all(column.starts is None for column in columns):
        records = np.empty(len(count), [("", column.data.dtype) for column in columns])
        for i, column in enumerate(columns):
            records[f"f{i}"] = column.data
        return records.view(np.uint8).data
    spans = [column.spans() for column in columns]
    row_sizes: Ints = np.sum([sizes for *_, sizes in spans], axis=0)
    places, rows = np.cumsum(row_sizes) - row_sizes, np.empty(row_sizes.sum(), np.uint8)
    for data, starts, sizes in spans:
        copy_runs(data, starts, sizes, rows, places)
        places += sizes
    return rows.data


def _loaded(load: Callable[[bytes], Any], field: bytes) -> Any:
    try:
        return load(field)
    except DataError:  # only messages decode such types: a date beyond Python's years
        return "infinity, or as far"


def _gathered(oid: int, data: Array, starts: Ints, sizes: Ints) -> Wire:
    places = np.concatenate([[0], np.cumsum(sizes)])
    fields = np.empty(places[-1], np.uint8)
    copy_runs(data, starts, sizes, fields, places)
    if len(sizes) and not np.ptp(sizes):
        return Wire(oid, fields.view(f"V{sizes[0]}"))
    return Wire(oid, fields, places)


@kernel
def _locate(data: Array, row_header: int, starts: Ints, sizes: Ints) -> None:
    at = 0
    for row in range(starts.shape[1]):
        at += row_header
        for field in range(len(starts)):
            length = 0
            if data[at] != 0xFF:
                for i in range(_LENGTH):
                    length = length * 256 + int(data[at + i])
            starts[field, row], sizes[field, row] = at, _LENGTH + length
            at += _LENGTH + length
