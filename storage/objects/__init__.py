"""Columns whose values have any length: sets, documents and shapes.

A reader puts each value on a shelf, and gives a few features that end with its handle there.
"""

from collections.abc import Iterable
from typing import Any

from shoal.engine.arrays import Floats
from shoal.engine.declaration import DOCUMENTS, SHAPES
from shoal.engine.errors import BadValue
from shoal.engine.shelf import Shelf
from shoal.engine.workspace import Workspace
from shoal.storage.tables import Form
lazy from shoal.storage.objects.shapes import ShapeReader
lazy from shoal.storage.objects.tokens import SetReader, TextReader

MOST_VALUE_BYTES = 8 << 20


class ObjectReader:
    width: int
    crs: dict[str, Any] | None = None  # see `Fit.crs`
    areas: Floats | None = None  # of the last rows read, if the form asks for them
    repaired = 0

    def __init__(self, workspace: Workspace, column: str, form: Form, shelf: Shelf) -> None:
        self.column, self.form, self.shelf, self._workspace = column, form, shelf, workspace

    def read(self, values: Any) -> Floats:
        """[row, width], with NaN for what is missing or empty."""
        raise NotImplementedError

    def _check_size(self, values: list[Any], rows: Iterable[int]) -> None:
        for row, value in zip(rows, values, strict=True):
            if isinstance(value, str | bytes) and len(value) > MOST_VALUE_BYTES:
                problem = f"a value may have at most {MOST_VALUE_BYTES >> 20}MB"
                raise BadValue(self.column, int(row), value[:100], problem)


def reader_for(workspace: Workspace, column: str, form: Form, shelf: Shelf) -> ObjectReader:
    if form.kind == SHAPES:
        return ShapeReader(workspace, column, form, shelf)
    return (TextReader if form.kind == DOCUMENTS else SetReader)(workspace, column, form, shelf)
