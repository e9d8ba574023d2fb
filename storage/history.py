"""Each clustering's last runs, and its clusters' births, deaths, merges and splits in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import sqlalchemy as sa

from shoal.storage.names import Name
from shoal.storage.tables import Column, Sort

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.storage.catalog import Catalog, Entry


EVENTS_PER_RUN = 10_000

_KEPT_EVENTS = 100_000
_COUNTS = ("rows", "clusters", "noise", "skipped", "changes")
_EVENTS = [
    Column(name, Sort.TEXT if name == "event" else Sort.INTEGER)
    for name in ("run", "event", "cluster", "other", "size")
]


def history_tables(runs: Name, events: Name, metadata: sa.MetaData) -> tuple[sa.Table, sa.Table]:
    """An event with no other cluster has -1."""
    return sa.Table(
        runs.name,
        metadata,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(sa.Column(name, sa.Text) for name in ("schema", "name", "mode")),
        sa.Column("published", sa.DateTime(True)),
        sa.Column("seconds", sa.Float),
        *(sa.Column(name, sa.BigInteger) for name in (*_COUNTS, "events")),
    ), sa.Table(
        events.name,
        metadata,
        *(sa.Column(c.name, sa.Text if c.sort is Sort.TEXT else sa.BigInteger) for c in _EVENTS),
        sa.Index(f"{events.name}_run", "run"),
    )


@dataclass
class History:
    """Use it inside one of the catalog's transactions."""

    catalog: Catalog

    def __post_init__(self) -> None:
        self._runs, self._events = self.catalog.history_tables
        self._execute = self.catalog.connection.execute

    def add(self, entry: Entry, events: Sequence[tuple[Any, ...]], kept: int) -> None:
        """Also forgets all but the last `kept` runs, or fewer if they have many events."""
        facts = {name: entry.facts.get(name) for name in ("mode", "seconds", *_COUNTS)}
        insert = sa.insert(self._runs).values(**entry.name._asdict(), **facts, events=len(events))
        keys: Any = self._execute(insert).inserted_primary_key
        if events:
            kinds, *numbers = zip(*events, strict=True)
            batch: list[Any] = [np.full(len(events), keys[0]), list(kinds), *map(np.array, numbers)]
            self.catalog.database.append(self.catalog.own_name("event_log"), _EVENTS, [batch])
        c, room = self._runs.c, _KEPT_EVENTS
        runs = self._execute(sa.select(c.id, c.events).where(self._of(entry.name)).order_by(-c.id))
        for place, (run, count) in enumerate(runs.all()):
            if place >= kept or (room := room - count) < 0:
                self._forget(self._of(entry.name) & (c.id <= run))
                break

    def runs(self, name: Name) -> list[dict[str, Any]]:
        """Oldest first, each with its events."""
        if not self.catalog.has("0003"):
            return []
        chosen = sa.select(self._runs).where(self._of(name)).order_by(self._runs.c.id)
        runs = {row.id: {**row._mapping, "events": []} for row in self._execute(chosen)}
        events = sa.select(self._events).where(self._events.c.run.in_(list(runs)))
        for row in self._execute(events):
            event = {**row._mapping, "other": None if row.other < 0 else row.other}
            runs[event.pop("run")]["events"].append(event)
        return list(runs.values())

    def drop(self, name: Name) -> None:
        if self.catalog.has("0003"):
            self._forget(self._of(name))

    def _of(self, name: Name) -> sa.ColumnElement[bool]:
        c = self._runs.c
        return sa.and_(c.name == name.name, c.schema.is_not_distinct_from(name.schema))

    def _forget(self, which: sa.ColumnElement[bool]) -> None:
        runs = sa.select(self._runs.c.id).where(which)
        self._execute(sa.delete(self._events).where(self._events.c.run.in_(runs)))
        self._execute(sa.delete(self._runs).where(which))
