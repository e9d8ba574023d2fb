"""The views that users read: whose they are, swapping them to a new result, and dropping them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from shoal.engine.errors import InputError, ShoalError
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.history import History
from shoal.storage.layout import Tables, view_names
from shoal.storage.names import Name
from shoal.storage.tables import Column, Sort, Table


def in_the_way(catalog: Catalog, name: Name, has_tree: bool, *, overwrite: bool) -> list[Table]:
    """The user's relations that a result of this name would replace. Refuses unless allowed to."""
    store, entry = catalog.database, catalog.entry(name)
    wanted = view_names(name)[: 2 + has_tree]
    found = [store.find(view) for view in wanted if view not in _own(catalog, entry)]
    for table in filter(None, found):
        check_replaceable(catalog, table, overwrite=overwrite)
    return list(filter(None, found))


def check_replaceable(catalog: Catalog, table: Table, *, overwrite: bool) -> None:
    for other in catalog.entries():
        if table.name in view_names(other.name) and table.name in _own(catalog, other):
            raise InputError(
                f"{table.name} belongs to the clustering {other.name}; choose another name"
            )
    if not overwrite:
        raise InputError(
            f"the {table.kind} {table.name} exists and Shoal did not create it; "
            "choose another name, or replace it with --overwrite"
        )


def swap(
    catalog: Catalog,
    name: Name,
    selects: list[str],
    replaced: list[Table],
    previous: Entry | None,
    kept: set[str],
) -> None:
    """Point the views at a new result, and drop what they replace and the results not `kept`."""
    store, old = catalog.database, previous.results - kept if previous else set()

    def attempt() -> None:
        for table in replaced:
            with store.keeping_views():
                store.run(f"DROP {table.kind} {table.name.sql}")
        for view in set(_own(catalog, previous)) & set(view_names(name)[len(selects) :]):
            store.run(f"DROP VIEW {view.sql}")
        for view, select in zip(view_names(name), selects, strict=False):
            store.replace_view(view, select)
        _drop_results(catalog, old)

    with store.keeping_views():
        store.patiently(attempt, tables=_tables(catalog, old))


def drop(catalog: Catalog, entries: list[Entry]) -> None:
    """Drop clusterings, but not a relation that a user has put in a view's place."""
    store = catalog.database

    def attempt() -> None:
        for entry in entries:
            for view in _own(catalog, entry):
                store.run(f"DROP VIEW {view.sql}")
                store.list_layer(view, None)
            _drop_results(catalog, entry.results)
            catalog.delete(entry.name)
            catalog.schedules.delete(entry.name.sql)
            catalog.watches.delete(entry.name.sql)
            History(catalog).drop(entry.name)

    with store.keeping_views():
        store.patiently(attempt, tables=_tables(catalog, (t for e in entries for t in e.results)))


def largest_clusters(catalog: Catalog, entry: Entry, limit: int | None) -> list[dict[str, Any]]:
    """Rows of `<name>_clusters`, by falling size."""
    view = view_names(entry.name)[1]
    if view not in _own(catalog, entry):
        raise InputError(f"the view {view} was dropped or replaced; refresh the clustering")
    first = "" if limit is None else f" LIMIT {limit:d}"
    cursor = catalog.database.connection.execute(
        f"SELECT * FROM {view.sql} ORDER BY size DESC, cluster{first}"
    )
    names = [column[0] for column in cursor.description]
    hidden = "geometry" if entry.definition["options"].get("hull") else None
    return [{n: v for n, v in zip(names, row, strict=True) if n != hidden} for row in cursor]


def as_stored(catalog: Catalog, entry: Entry) -> dict[int, Sequence[Any]]:
    """By id, each cluster's group and then its modes: in PostgreSQL, as text."""
    store = catalog.database
    table = store.find(Tables.of_result(catalog, entry.result).clusters)
    if table is None:
        raise ShoalError(f"{entry.name} was refreshed meanwhile; try again")
    names = [column.name for column in table.columns if re.fullmatch(r"[cm]\d+", column.name)]
    fields = ["cluster", *(store.cast(name, Column(name, Sort.TEXT, "text")) for name in names)]
    rows = store.run(f"SELECT {', '.join(fields)} FROM {table.name.sql}")
    return {row[0]: row[1:] for row in rows}


def are_whole(catalog: Catalog, entry: Entry) -> bool:
    """Whether all of a result's views are there."""
    return len(_own(catalog, entry)) == len(entry.facts["sql"])


def shows_key(catalog: Catalog, entry: Entry | None, key: Sequence[Column]) -> bool:
    """Whether a clustering's labels can be looked up by these columns."""
    view = entry and entry.name in _own(catalog, entry) and catalog.database.find(entry.name)
    return isinstance(view, Table) and {c.name for c in key} <= {c.name for c in view.columns}


def _own(catalog: Catalog, entry: Entry | None) -> list[Name]:
    """A clustering's views, as far as they are still the ones that Shoal made."""
    if entry is None:
        return []
    pairs = zip(view_names(entry.name), Tables.of_result(catalog, entry.result), strict=False)
    return [view for view, table in pairs if catalog.database.view_reads(view, table)]


def _tables(catalog: Catalog, tokens: Iterable[str]) -> list[Name]:
    return [table for token in tokens for table in Tables.of_result(catalog, token)]


def _drop_results(catalog: Catalog, tokens: Iterable[str]) -> None:
    for token in tokens:
        for table in Tables.of_result(catalog, token):
            catalog.database.run(f"DROP TABLE IF EXISTS {table.sql}")
        catalog.desk.drop_scorer(token)
