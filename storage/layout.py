"""The columns of a result: tables of Shoal's own, and the views on them that users read.

    labels_<token>    c0.. (the carried columns), part, and core if the method marks it
    clusters_<token>  part, cluster, c0.. (the group), f0.. (the figures), position
    tree_<token>      node, parent, height, size, cluster; only for a hierarchy

The tables name their columns by number, so that no user's name can clash with them. `position`
is `ids.position_of` in little-endian float64, for pairing clusters on the next run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shoal.engine.arrays import Array
from shoal.engine.errors import InputError
from shoal.engine.labels import SKIPPED, Labels
from shoal.storage.catalog import Catalog
from shoal.storage.database import Database
from shoal.storage.names import Name, quote
from shoal.storage.tables import Column, Selection, Sort

CLUSTERS_SUFFIX = "_clusters"

_COUNTS = ("size", "core_rows", "locations")
_CORNERS = {"centre": "centre", "low": "min", "high": "max"}
_MOST_LISTED_FEATURES = 250  # a PostgreSQL row holds about a thousand floats
_MOST_PREFIX_BYTES = 56


class Tables(NamedTuple):
    labels: Name
    clusters: Name
    tree: Name

    @classmethod
    def of_result(cls, catalog: Catalog, token: str) -> "Tables":
        return cls(*(catalog.own_name(f"{table}_{token}") for table in cls._fields))

    @classmethod
    def views(cls, name: Name) -> "Tables":
        return cls(*(Name(name.schema, name.name + end) for end in ("", CLUSTERS_SUFFIX, "_tree")))


class Figure(NamedTuple):
    """A column of `<name>_clusters`, and where a summary's records have it."""

    name: str
    sort: Sort
    field: str
    features: int | slice | None = None

    def values(self, records: Array) -> Array:
        values = records[self.field]
        return values if self.features is None else values[:, self.features]


def figures(features: Sequence[Column], widths: Sequence[int], has_flags: bool) -> list[Figure]:
    spans = list(_spans(features, widths))
    if len(spans) > _MOST_LISTED_FEATURES:
        spans = [("features", Sort.VECTOR, slice(None))]
    return [Figure(name, Sort.INTEGER, name) for name in _COUNTS[: None if has_flags else 1]] + [
        Figure(f"{prefix}_{suffix}", sort, field, span)
        for prefix, sort, span in spans
        for field, suffix in _CORNERS.items()
    ]


def _spans(
    features: Sequence[Column], widths: Sequence[int]
) -> Iterator[tuple[str, Sort, int | slice]]:
    start = 0
    for number, (column, width) in enumerate(zip(features, widths, strict=True), 1):
        prefix, encoded = column.name, column.name.encode()
        if len(encoded) > _MOST_PREFIX_BYTES:
            prefix = encoded[: _MOST_PREFIX_BYTES - 4].decode(errors="ignore") + f"~{number}"
        if width > 1:
            yield prefix, Sort.VECTOR, slice(start, start + width)
        else:
            yield prefix, Sort.REAL, start
        start += width


def check_names(store: Database, selection: Selection) -> None:
    """Refuse carried columns that the views could not name."""
    summary = [
        each.name for each in figures(selection.features, [1] * len(selection.features), True)
    ]
    for columns, taken in ((selection.carried, ["cluster", "core"]), (selection.groups, summary)):
        names = set(map(store.same_name, taken))
        for column in columns:
            store.check_length(column.name)
            if store.same_name(column.name) in names:
                role = "key column" if column in selection.key else "column"
                raise InputError(
                    f"the {role} {column.name!r} is named like a column of the result; "
                    "cluster a view that renames it"
                )
            names.add(store.same_name(column.name))


def numbered(columns: Sequence[Column]) -> list[Column]:
    return [replace(column, name=f"c{place}") for place, column in enumerate(columns)]


def selects(
    selection: Selection, widths: Sequence[int], tables: Tables, labels: Labels
) -> list[str]:
    """The definitions of a result's views, in the order of `Tables`."""
    tree = (
        "SELECT node, nullif(parent, -1) AS parent, height, size, "
        f"nullif(cluster, {SKIPPED}) AS cluster FROM {tables.tree.sql}"
    )
    return [
        _labels_view(selection, tables, labels.has_flags),
        _clusters_view(selection, figures(selection.features, widths, labels.has_flags), tables),
        *([] if labels.tree is None else [tree]),
    ]


def _labels_view(selection: Selection, tables: Tables, has_flags: bool) -> str:
    """Kept columns come last, so that adding one leaves users' views on the result valid."""
    fields = [f"l.c{place} AS {quote(c.name)}" for place, c in enumerate(selection.carried)]
    leading = len(selection.carried) - selection.kept
    fields[leading:leading] = [
        f"coalesce(c.cluster, nullif(l.part, {SKIPPED})) AS cluster",
        f"CASE WHEN l.part <> {SKIPPED} THEN l.core END AS core",
    ][: 1 + has_flags]
    return (
        f"SELECT {', '.join(fields)} FROM {tables.labels.sql} AS l "
        f"LEFT JOIN {tables.clusters.sql} AS c ON c.part = l.part"
    )


def _clusters_view(selection: Selection, shown: list[Figure], tables: Tables) -> str:
    groups = [f"c{place} AS {quote(c.name)}" for place, c in enumerate(selection.groups)]
    fields = ["cluster", *groups, *(f"f{i} AS {quote(each.name)}" for i, each in enumerate(shown))]
    return f"SELECT {', '.join(fields)} FROM {tables.clusters.sql}"
