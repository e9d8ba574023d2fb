"""The columns of a result: tables of Shoal's own, and the views on them that users read.

    labels_<token>    c0.. (the carried columns), part, core or the method's measures, and if
                      the rows are stored in another order than their key's, their `place`
    clusters_<token>  part, cluster, c0.. (the group), m0.. (modes), f0.. (figures), position
    tree_<token>      node, parent, height, size, cluster; only for a hierarchy
    medoids_<token>   part, c0.. (the key); only for medoids
    members_<token>   part, member (a cluster's part); only if clusters overlap
    notes_<token>     see `notes.py`
    model_<token>     see `model_table.py`

A watched result's labels also have a `page` and, unless the key is one integer, an `id`. Its other
tables are described in `live/`.

The tables name users' columns by number, so that no name can clash with Shoal's. `position`
is `ids.position_of` in little-endian float64, for pairing clusters on the next run.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.declaration import SHAPES
from shoal.engine.errors import InputError
from shoal.engine.labels import SKIPPED, Labels
from shoal.storage.catalog import Catalog
from shoal.storage.database import Database
from shoal.storage.names import Name, quote
from shoal.storage.tables import Column, Selection, Sort
lazy from shoal.storage.extract import Extract

CLUSTERS_SUFFIX = "_clusters"
PLACE = "place"

_WHOLE = ("component", "node", "position", "predecessor", PLACE)
_UNDEFINED = ("reachability", "core_distance", "predecessor")  # where they are -1
_COUNTS = ("size", "core_rows", "locations")
_CORNERS = (("centre", "centre"), ("low", "min"), ("high", "max"))
_MODELS_FIGURES = ("cost", "silhouette", "weight", "component", "representatives")
_MOST_LISTED_FEATURES = 250  # a PostgreSQL row holds about a thousand floats
_MOST_PREFIX_BYTES = 56


class Tables(NamedTuple):
    labels: Name
    clusters: Name
    tree: Name
    medoids: Name
    model: Name
    pages: Name
    parts: Name
    places: Name
    members: Name
    notes: Name

    @classmethod
    def of_result(cls, catalog: Catalog, token: str) -> Tables:
        return cls(*(catalog.own_name(f"{table}_{token}") for table in cls._fields))


def view_names(name: Name) -> list[Name]:
    """Of the views on the first three `Tables`."""
    return [Name(name.schema, name.name + end) for end in ("", CLUSTERS_SUFFIX, "_tree")]


class Figure(NamedTuple):
    """A column of `<name>_clusters`, and where the summary or the method's figures have it."""

    name: str
    sort: Sort
    field: str
    features: int | slice | Ints | None = None

    def values(self, fields: Mapping[str, Array]) -> Array:
        values = fields[self.field]
        values = values if self.features is None else values[:, self.features]
        return values.astype(np.int64) if self.sort is Sort.INTEGER else values


def figures(extract: Extract, labels: Labels) -> list[Figure]:
    features, form, hidden = (
        extract.selection.features,
        extract.selection.form,
        {*extract.categories},
    )
    spans, first = [], list[Figure]()
    for span, column in zip(_spans(features, extract.widths), features, strict=True):
        if form and column == features[0]:
            first = first or _of_objects(span[0], form.kind)
        elif column not in hidden:
            spans.append(span)
            hidden.add(column)
    if len(spans) > _MOST_LISTED_FEATURES:
        axes = np.flatnonzero([column not in extract.categories for column in features])
        spans = [("features", Sort.VECTOR, axes if extract.categories else slice(None))]
    own = labels.figures.places if labels.figures else {}
    return [
        *(Figure(name, Sort.INTEGER, name) for name in _COUNTS[: None if labels.has_flags else 1]),
        *first,
        *(
            Figure(f"{p}_{end}", sort, field, at)
            for p, sort, at in spans
            for field, end in _CORNERS
        ),
        *(Figure(name, _sort_of(name, at), name) for name, at in own.items() if name != "modes"),
    ]


def _of_objects(prefix: str, kind: str) -> list[Figure]:
    """Of the features that `rulers/shapes.py` and `rulers/spaces.py` describe."""
    listed = {"x": (0, 2, 4), "y": (1, 3, 5)} if kind == SHAPES else {"length": (0, 0, 0)}
    return [
        Figure(f"{prefix[:48]}_{name}_{end}", Sort.REAL, field, at)
        for name, places in listed.items()
        for (field, end), at in zip(_CORNERS, places, strict=True)
    ]


def measure_columns(labels: Labels) -> list[Column]:
    places = labels.measures.places if labels.measures else {}
    return [Column(name, _sort_of(name, at)) for name, at in places.items()]


def _sort_of(name: str, place: int | slice) -> Sort:
    return (
        Sort.INTEGER if name in _WHOLE else Sort.VECTOR if isinstance(place, slice) else Sort.REAL
    )


def medoid_key(selection: Selection) -> tuple[Column, ...]:
    """The first of the carried columns, which tell a row."""
    return selection.key or selection.features


def _prefix(column: Column, number: int) -> str:
    encoded = column.name.encode()
    if len(encoded) <= _MOST_PREFIX_BYTES:
        return column.name
    return encoded[: _MOST_PREFIX_BYTES - 4].decode(errors="ignore") + f"~{number}"


def _spans(
    features: Sequence[Column], widths: Sequence[int]
) -> Iterator[tuple[str, Sort, int | slice | Ints]]:
    start = 0
    for number, (column, width) in enumerate(zip(features, widths, strict=True), 1):
        prefix = _prefix(column, number)
        if width > 1:
            yield prefix, Sort.VECTOR, slice(start, start + width)
        else:
            yield prefix, Sort.REAL, start
        start += width


def check_names(
    store: Database,
    selection: Selection,
    adds: Sequence[str],
    notes: Sequence[str],
    *,
    has_model: bool,
) -> None:
    """Refuse carried columns that the views could not name, beside those that a method adds."""
    ends = [end for _, end in _CORNERS] + ["mode"]
    summary = [f"{column.name}_{end}" for column in selection.features for end in ends]
    summary += _COUNTS if "core" in adds else ["size", *_MODELS_FIGURES * has_model]
    check_carried(store, selection.carried, selection, ["cluster", *adds])
    check_carried(store, selection.groups, selection, [*summary, *notes])


def check_carried(
    store: Database, columns: Sequence[Column], selection: Selection, taken: Sequence[str]
) -> None:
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


def positions(ids: Sequence[int], stored: Sequence[bytes]) -> Floats:
    """Rows of a cluster's id and its position."""
    return np.column_stack([ids, np.frombuffer(b"".join(stored), "<f8").reshape(len(ids), -1)])


def selects(
    store: Database,
    extract: Extract,
    tables: Tables,
    labels: Labels,
    notes: Sequence[str],
    *,
    is_live: bool,
) -> list[str]:
    """The definitions of a result's views, in the order of `Tables`."""
    is_order = "order" in (labels.structure or {})
    tree = (
        "SELECT node, nullif(parent, -1) AS parent, height, size, "
        f"nullif(cluster, {SKIPPED}) AS cluster{', first_position, last_position' * is_order} "
        f"FROM {tables.tree.sql}"
    )
    return [
        _labels_view(
            extract.selection, tables, tables.parts if is_live else tables.clusters, labels
        ),
        _clusters_view(store, extract, tables, labels, notes),
        *([] if labels.tree is None else [tree]),
    ]


def _labels_view(selection: Selection, tables: Tables, ids: Name, labels: Labels) -> str:
    """Kept columns come last, so that adding one leaves users' views on the result valid."""
    fields = [f"l.c{place} AS {quote(c.name)}" for place, c in enumerate(selection.carried)]
    leading = len(selection.carried) - selection.kept
    added = ["core"] * labels.has_flags + [column.name for column in measure_columns(labels)]
    fields[leading:leading] = [
        f"coalesce(c.cluster, nullif(l.part, {SKIPPED})) AS cluster",
        *(
            f"CASE WHEN l.part <> {SKIPPED}{f' AND l.{name} >= 0' * (name in _UNDEFINED)} "
            f"THEN l.{name} END AS {quote(name)}"
            for name in added
        ),
    ]
    joins = f"LEFT JOIN {ids.sql} AS c ON c.part = " + ("m.member" if labels.members else "l.part")
    if labels.members:
        joins = f"LEFT JOIN {tables.members.sql} AS m ON m.part = l.part {joins}"
    return f"SELECT {', '.join(fields)} FROM {tables.labels.sql} AS l {joins}"


def _clusters_view(
    store: Database, extract: Extract, tables: Tables, labels: Labels, notes: Sequence[str]
) -> str:
    selection, source = extract.selection, f"{tables.clusters.sql} AS c"
    groups = [f"c.c{place} AS {quote(c.name)}" for place, c in enumerate(selection.groups)]
    has_gaps, shown = (
        bool(selection.unsure or selection.categories) and not selection.has_modes,
        [],
    )
    for place, each in enumerate(figures(extract, labels)):
        value = f"nullif(f{place}, 'NaN')" if has_gaps and each.sort is Sort.REAL else f"f{place}"
        shown.append(f"{value} AS {quote(each.name)}")
    for place, column in reversed(list(enumerate(extract.moded))):
        typed, name = extract.category_types[column], f"{_prefix(column, place + 1)}_mode"
        mode = f"m{place}" if typed.is_loose else store.cast(f"m{place}", typed)
        shown.insert(1, f"{mode} AS {quote(name)}")
    if notes:
        source += f" LEFT JOIN {tables.notes.sql} AS n ON n.part = c.part"
        at = 1 if labels.members else len(shown)
        shown[at:at] = notes
    if labels.has_medoids:
        source += f" LEFT JOIN {tables.medoids.sql} AS m ON m.part = c.part"
        key = enumerate(medoid_key(selection))
        shown[1:1] = [f"m.c{i} AS {quote('medoid_' + _prefix(c, i + 1))}" for i, c in key]
    return f"SELECT {', '.join(['cluster', *groups, *shown])} FROM {source}"
