"""Columns of `<name>_clusters` that are no numbers: CLIQUE's conditions, and hulls.

They are in the table `notes_<token>`, by part.
"""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np

from shoal.engine.features import Space
from shoal.engine.labels import Labels
from shoal.engine.workspace import Workspace
from shoal.storage.database import Database
from shoal.storage.extract import Extract
from shoal.storage.names import balanced, quote
from shoal.storage.tables import Column, Sort, Values
lazy from shoal.engine.clique import Units
lazy from shoal.engine.hulls import hulls_of

_PART, _TEXT = Column("part", Sort.INTEGER), Column("condition", Sort.TEXT, "text")
_BATCH_ROWS = 256


class Notes(NamedTuple):
    columns: list[Column]
    batches: Iterable[list[Values]]
    shown: list[str]  # the view's fields, from this table as `n` and the clusters' as `c`
    srid: int | None = None  # of any geometry


def hulls(
    workspace: Workspace, store: Database, extract: Extract, space: Space, labels: Labels
) -> Notes:
    srid = space.fit.crs["srid"] if space.fit.crs else 4326 * space.on_globe
    column, header, value = store.geometry(srid)
    batches: Iterator[list[Values]] = (
        [parts, [header + each for each in wkb]]
        for parts, wkb in hulls_of(workspace, space, extract, labels)
    )
    return Notes([_PART, column], batches, [f"{value.format('n.geometry')} AS geometry"], srid)


def conditions(
    source: Database, store: Database, extract: Extract, space: Space, labels: Labels
) -> Notes:
    """Each is SQL for the source's database, and leaves out the rows that the run did."""
    selection, names = extract.selection, extract.feature_names
    places = [
        (column, element if width > 1 else None)
        for column, width in zip(selection.features, extract.widths, strict=True)
        for element in range(width)
    ]
    values = [source.as_bounded(*place) for place in places]
    has_gaps = np.zeros(len(places) + 1, bool)
    for block in extract:
        has_gaps[:-1] |= False if block.is_whole else np.isnan(block.values).any(axis=0)
        has_gaps[-1] |= block.weights is not None and np.isnan(block.weights).any()
    for axis, fill in enumerate(space.fit.fill or ()):
        if fill is not None:
            values[axis], has_gaps[axis] = (
                f"coalesce({source.as_number(*places[axis])}, {fill!r})",
                False,
            )
    places += [(selection.weight, None)] if selection.weight else []
    guards = {
        a: f"{source.as_number(*places[a])} IS NOT NULL" for a in np.flatnonzero(has_gaps).tolist()
    }

    def described(model: Units, parts: list[int]) -> Iterator[tuple[int, str, int, str]]:
        for part, (axes, boxes) in zip(parts, model.covers(), strict=True):
            either = [
                " AND ".join(
                    f"{values[axis]} >= {low!r} AND {values[axis]} < {high!r}"
                    for axis, (low, high) in zip(axes, box, strict=True)
                )
                for box in boxes.tolist()
            ]
            tests = [f"({balanced([f'({e})' for e in either], 'OR')})" if either[1:] else either[0]]
            tests += [guard for axis, guard in guards.items() if axis not in axes]
            tests += [selection.filter] * bool(selection.where)
            yield part, ", ".join(names[axis] for axis in axes), len(axes), balanced(tests, "AND")

    def batches() -> Iterator[list[Values]]:
        assert labels.models is not None
        rows = (r for f in labels.models.fitted for r in described(f.model, f.parts.tolist()))  # type: ignore[arg-type]
        for batch in batched(rows, _BATCH_ROWS, strict=False):
            parts, subspaces, counts, texts = zip(*batch, strict=True)
            yield [np.array(parts), list(subspaces), np.array(counts), list(texts)]

    condition = ["n.condition"]
    for place, column in enumerate(selection.groups):
        value = f"CAST(c.c{place} AS text)" if source.is_remote else f"c.c{place}"
        condition.append(store.literal(_TEXT, f" AND {quote(column.name)}"))
        condition.append(
            f"CASE WHEN {value} IS NULL THEN ' IS NULL' ELSE ' = ' || {store.quoting}({value}) END"
        )
    columns = [_PART, Column("subspace", Sort.TEXT), Column("dimensions", Sort.INTEGER), _TEXT]
    return Notes(
        columns, batches(), ["subspace", "dimensions", " || ".join(condition) + " AS condition"]
    )
