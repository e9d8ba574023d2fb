"""Writing a published result's labels to a column of its source."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shoal.engine.errors import Busy, ShoalError
from shoal.jobs.home import Home
from shoal.jobs.watching import Tracking, Watched
from shoal.storage.captures import Captures, Following
from shoal.storage.catalog import Catalog
from shoal.storage.label_column import LabelColumn
from shoal.storage.requests import Requests


class Only(NamedTuple):
    """The rows whose labels may differ from the column."""

    since: Following  # those that were logged after this
    keys: str  # and those that this query gives
    until: tuple[str | None, Any]  # as long as this is the result, at this position


@contextmanager
def after_publishing(column: LabelColumn) -> Iterator[None]:
    halfway = f"{column.clustering} is published, but column {column.name!r} is unchanged"
    try:
        yield
    except ShoalError as error:
        raise (Busy if isinstance(error, Busy) else ShoalError)(f"{halfway}: {error}") from error
    except KeyboardInterrupt:
        logging.getLogger("shoal").warning("%s.", halfway)
        raise


def write_column(home: Home, column: LabelColumn, only: Only | None = None) -> int:
    """Returns how many rows changed. Neither users' triggers nor a watch start an endless round.

    A user's trigger could change other columns too. Then the writes are applied by the next
    refresh, but do not ask for one.
    """
    with after_publishing(column), home.idle_catalog() as catalog:
        return _write(catalog, column, only, home.row_patience)


def _write(catalog: Catalog, column: LabelColumn, only: Only | None, patience: float) -> int:
    database, requests, captures = catalog.database, Requests(catalog), Captures(catalog)
    column.add(database)
    with database.transaction(writes=True):
        catalog.lock(column.clustering)
        watched, newest = Watched.of(catalog, column.clustering), requests.newest()
        tracking = watched.tracking if watched else Tracking()
        reader = Following(*tracking.following) if tracking.following else None
        log = captures.existing_log(reader.token) if reader else None
        start, keys = log.position() if log else None, None
        if (
            log
            and only
            and only.until == (tracking.result, tracking.heard)
            and captures.keeps(only.since)
        ):
            keys = [log.unread_keys(only.since.position, column.selection.key), only.keys]
        changed = column.fill_from_view(database, keys, patience)
        requests.withdraw(newest, column.clustering if changed else None)
        if log and reader and changed:
            tracking.heard = log.past_own(tracking.heard, start)
            if not log.has_company(column.selection.table):
                tracking.following = reader._replace(position=log.past_own(reader.position, start))
        if watched:
            tracking.unwritten = False
            watched.save(catalog)
    return changed
