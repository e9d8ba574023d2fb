"""Matching a job's names to the database, and refusing it early if it could not finish."""

from dataclasses import dataclass, replace
from typing import Any

from shoal.engine.declaration import GREAT_CIRCLE
from shoal.engine.errors import InputError
from shoal.engine.partitioners import Partitioner
from shoal.jobs.definition import Data, Job, has_profiles
from shoal.jobs.home import Home
from shoal.storage import layout, views
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.database import Database
from shoal.storage.label_column import LabelColumn
from shoal.storage.marked import profile_tables
from shoal.storage.names import Name, quote, relation_readings, spelled
from shoal.storage.tables import Column, Form, Selection, Table

_MOST_COLUMNS = 500  # that are carried to the result


@dataclass
class Plan:
    job: Job  # with every name spelled as it is stored
    name: Name
    selection: Selection
    logged: tuple[Column, ...]
    store_dialect: str | None  # None when the result goes beside the source
    previous: Entry | None
    index: str | None = None  # a stored one that has the rows
    label_column: LabelColumn | None = None
    overwrites_column: bool = False  # the user has let Shoal fill a column of their own
    is_watched: bool = False

    def takes_changes(self, is_steady: bool) -> bool:
        """Whether a watched result will be changed in place, given what its log can tell."""
        is_sampled = self.job.data.sample and not isinstance(self.job.algorithm, Partitioner)
        return is_steady and self.job.algorithm.takes_changes and not is_sampled

    def definition(self, home: Home) -> dict[str, Any]:
        """What the catalog keeps."""
        return {
            "algorithm": self.job.algorithm.name,
            "table": self.job.table,
            "options": self.job.options,
            "source": home.remote_source,
            "overwrites_column": self.overwrites_column,
        }


def make_plan(home: Home, job: Job, *, overwrite: bool) -> Plan:
    if home.dask is not None and (job.data.sample or not job.algorithm.suits_crew):
        raise InputError(
            "--dask runs dbscan, kmeans, em, kmodes and birch on all the rows of numbers or "
            "categories; it takes no --sample, own function or --variant macqueen"
        )
    with home.source.open() as source, source.transaction(writes=False):
        selection, logged = select_logged(source, job)

    with home.catalog(writes=False) as catalog:
        catalog.act_as_owner()
        store = catalog.database
        wanted = job.data.name or quote(f"{selection.table.name.name}_{job.algorithm.name}")
        name = result_name(catalog, wanted, selection, beside=home.store is None)
        layout.check_names(
            store,
            selection,
            job.algorithm.adds,
            job.algorithm.notes,
            has_model=isinstance(job.algorithm, Partitioner),
        )
        store.check_writable(name, catalog.own_name(""))
        views.in_the_way(catalog, name, job.algorithm.has_tree, overwrite=overwrite)
        for table in profile_tables(catalog, name) if has_profiles(job.options) else ():
            found = table.existing(overwrite=overwrite)
            if found and found.name == selection.table.name and home.store is None:
                raise InputError(f"profiles would replace the source, {found.name}; choose a name")
        dialect = store.dialect if home.store else None
        plan = Plan(job, name, selection, logged, dialect, catalog.entry(name))
        plan.index = None if home.dask is not None else matching_index(catalog, plan, home)
        plan.is_watched = catalog.watches.get(name.sql) is not None
        if plan.is_watched and home.dask is not None:
            raise InputError(f"{name} is watched, and so is kept on one machine; leave out --dask")
        has_result = home.store is None and views.shows_key(catalog, plan.previous, selection.key)

    if job.data.write_column is not None:
        with home.source.open() as source, source.transaction(writes=False):
            _plan_column(source, plan, job.data.write_column, overwrite, has_result)
    plan.job = _as_stored(plan)
    return plan


def select_logged(source: Database, job: Job) -> tuple[Selection, tuple[Column, ...]]:
    """What a job reads, once that is known to be readable, and the features under --log."""
    selection = select(source, job.table, job.data, job)
    logged = _columns(source, selection.table, job.data.log)
    selection = _with_categories(source, selection, job, logged)
    source.check_readable(selection)
    for column in set(_columns(source, selection.table, job.data.describe)) - set(
        selection.carried
    ):
        if not selection.key:
            raise InputError(f"to describe {column.name!r} with no key, name it in --keep too")
    for column in set(logged) - set(selection.placed):
        raise InputError(f"--log names {column.name!r}, which is not one of the features")
    return selection, logged


def select(source: Database, typed_table: str, data: Data, job: Job | None = None) -> Selection:
    """A job may have more to say of what is read."""
    table, attributes = source.table(typed_table), job.algorithm.attributes if job else ((), ())
    form = Form.of(job.algorithm.metric, job.shaping) if job else None
    key, groups, keep, features, same, close = (
        _columns(source, table, tuple(map(str, typed)))
        for typed in (data.key, data.group_by, data.keep, data.features, *attributes)
    )
    key, features = key or table.key, features + close
    groups = tuple(column for column in groups if column not in same) + same
    needed = tuple(dict.fromkeys((key or features) + groups))
    carried = tuple(dict.fromkeys(needed + keep))
    if len(carried) > _MOST_COLUMNS:
        raise InputError(
            f"the result would carry {len(carried)} columns, and the most is {_MOST_COLUMNS}; "
            "name a key, or keep fewer"
        )
    weight = None if data.weight is None else source.column(table, data.weight)
    kept = len(carried) - len(needed)
    return Selection(
        table,
        key,
        groups,
        carried,
        kept,
        features,
        weight,
        data.where,
        form=form,
        gates=len(close),
        same=same,
    )


def _columns(source: Database, table: Table, typed: tuple[str, ...]) -> tuple[Column, ...]:
    columns: dict[Column, None] = {}
    for name in typed:
        if (column := source.column(table, name)) in columns:
            raise InputError(f"the column {column.name!r} is named twice")
        columns[column] = None
    return tuple(columns)


def _with_categories(
    source: Database, selection: Selection, job: Job, logged: tuple[Column, ...]
) -> Selection:
    """A feature under --log is a number, as if the user had said so."""
    asked: Any = job.algorithm
    if not asked.takes_categories:
        return selection
    if asked.metric == "hamming":
        return replace(selection, categories=selection.features)
    categories, numbers = (
        _columns(source, selection.table, tuple(map(str, typed)))
        for typed in (asked.categorical, asked.numeric)
    )
    for column in set(categories + numbers) - set(selection.features):
        raise InputError(f"the column {column.name!r} is not one of the features in --columns")
    for column in set(categories) & set(numbers + logged):
        raise InputError(f"the column {column.name!r} cannot be both a category and a number")
    unsure = tuple(c for c in selection.features if c not in categories + numbers + logged)
    return replace(selection, categories=categories, unsure=unsure, has_modes=not asked.is_ruled)


def result_name(catalog: Catalog, typed: str, selection: Selection, *, beside: bool) -> Name:
    store, table = catalog.database, selection.table.name
    wanted = relation_readings(typed, folds=store.folds)
    name = store.result_name(wanted[0], table.schema if beside else None)
    for reading in wanted:  # a clustering that exists keeps its spelling
        if entry := catalog.entry(Name(reading.schema or name.schema, reading.name)):
            name = entry.name
            break
    if catalog.is_reserved(name) or "://" in name.name:
        raise InputError("that name is a URL, or belongs to Shoal's catalog; choose another name")
    store.check_length(name.name, spare=len(layout.CLUSTERS_SUFFIX))
    for view in layout.view_names(name):
        if beside and (found := store.find(view)) and found.name == table:
            raise InputError(
                f"the result would replace its own source, {table}; choose another name"
            )
    return name


def _plan_column(
    source: Database, plan: Plan, typed: str, overwrite: bool, has_result: bool
) -> None:
    plan.label_column = column = LabelColumn.resolve(
        source, plan.selection, typed, plan.name, overlaps=plan.job.algorithm.overlaps
    )
    last = plan.previous.definition if plan.previous else {}
    was_written = last.get("table") == str(plan.selection.table.name) and (
        last["options"].get("write_column") == spelled(column.name)
    )
    plan.overwrites_column = was_written and last["overwrites_column"]
    result = plan.name if has_result else None
    if not (
        plan.overwrites_column or column.is_own(source, was_written=was_written, result=result)
    ):
        if not overwrite:
            raise InputError(
                f"the column {column.name!r} exists and this clustering did not create it; "
                "choose another, or fill it with --overwrite"
            )
        plan.overwrites_column = True


def matching_index(catalog: Catalog, plan: Plan, home: Home) -> str | None:
    """An index has keys and features only, of every row, as they are in the table."""
    selection, data, metric = plan.selection, plan.job.data, plan.job.algorithm.metric
    is_plain = not (data.where or data.weight or data.log or data.group_by or selection.kept)
    if data.index == "none" or not is_plain or data.scale != "none" or data.missing == "mean":
        return None
    if not plan.job.algorithm.suits_index:
        return None
    wanted = [
        home.remote_source,
        str(selection.table.name),
        *map(list, map(exactly, (selection.key, selection.features))),
    ]
    found = []
    for entry in catalog.indexes.all():
        options, theirs = entry.definition["options"], entry.state["metric"]
        features = options.get("columns") or [options["lon"], options["lat"]]
        has_points = theirs == metric or not {theirs, metric} & {
            "cosine",
            "correlation",
            GREAT_CIRCLE,
        }
        if has_points and wanted == [
            entry.definition["source"],
            entry.definition["table"],
            options["key"],
            features,
        ]:
            found.append(entry)
    # GRID clustering can use a grid file's buckets as they are.
    is_grid = plan.job.algorithm.name == "grid"
    found.sort(key=lambda entry: (entry.state["kind"] == "gridfile") != is_grid)
    return found[0].name if found else None


def exactly(columns: tuple[Column, ...]) -> tuple[str, ...]:
    return tuple(spelled(column.name) for column in columns)


def _as_stored(plan: Plan) -> Job:
    """A refresh then finds the same objects, whatever the search path or the primary key is."""
    selection = plan.selection
    data = replace(
        plan.job.data.named(exactly(selection.placed)),
        name=str(plan.name),
        key=exactly(selection.key),
        keep=exactly(selection.carried[len(selection.carried) - selection.kept :]),
        group_by=exactly(selection.groups[: len(selection.groups) - len(selection.same)]),
        log=exactly(plan.logged),
        weight=spelled(selection.weight.name) if selection.weight else None,
        write_column=spelled(plan.label_column.name) if plan.label_column else None,
    )
    return replace(plan.job, table=str(selection.table.name), data=data)
