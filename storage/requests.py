"""The queue of requests. Users' transactions only ever add rows to it, so they never wait for it.

A request is `queued`, `running`, and then `done`, `failed` or `cancelled`. Whoever runs it holds
the lock on its `target`, so a running request whose lock is free has lost its worker. Each try has
its own number, and only the latest may settle the request.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa

from shoal.engine.errors import InputError
from shoal.storage.names import Name, lower

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.storage.catalog import Catalog


MOST_JOB_BYTES = 16 << 20  # of a request's options, or of a job file
KEPT = 10_000  # finished requests

_OPEN = ("queued", "running")


class Request(NamedTuple):
    """With no source, it asks for a refresh of `name`."""

    id: int
    name: str | None
    source: str | None
    algorithm: str | None
    options: str | None  # as JSON
    attempt: int = 0
    result: str | None = None  # as JSON, if an earlier try published it

    @property
    def target(self) -> str:
        """Equal for the requests that are about one clustering, as far as their words tell."""
        try:
            name = json.loads(self.options or "{}").get("name")
        except ValueError, AttributeError, TypeError, RecursionError:
            name = None
        return target_of(str(name or self.name or f"{self.source}_{self.algorithm}"))


def target_of(name: str) -> str:
    return lower(name.replace('"', "").rpartition(".")[2])


def requests_table(name: Name, metadata: sa.MetaData) -> sa.Table:
    """`leader` is the request that does this one's work too; `made_in` is a transaction's id."""
    return sa.Table(
        name.name,
        metadata,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(
            sa.Column(c, sa.Text)
            for c in (*Request._fields[1:5], "made_in", "progress", "error", "result")
        ),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due", sa.Float, nullable=False),
        sa.Column("leader", sa.BigInteger),
        *(sa.Column(c, sa.DateTime(True)) for c in ("requested", "started", "finished")),
        sa.Index(f"{name.name}_state", "state"),
    )


@dataclass
class Requests:
    """Use it inside one of the catalog's transactions."""

    catalog: Catalog

    def __post_init__(self) -> None:
        self._table, self._execute = self.catalog.requests_table, self.catalog.connection.execute
        self._c = self._table.c

    def add_refresh(self, name: str, *, unless_open: bool = False) -> None:
        same = sa.select(self._c.id).where(self._c.state.in_(_OPEN), self._c.name == name).limit(1)
        if not (unless_open and self._execute(same).scalar()):
            self._execute(sa.insert(self._table).values(name=name))

    def waiting(self) -> list[tuple[Request, float]]:
        """The first unsettled request of each kind, oldest first, and when it may be tried."""
        c, words = self._c, [self._c[name] for name in Request._fields[1:5]]
        firsts = sa.select(sa.func.min(c.id)).where(c.state.in_(_OPEN)).group_by(*words)
        # SQLite stores anything in any column.
        typed = [sa.func.substr(sa.cast(each, sa.Text), 1, MOST_JOB_BYTES + 1) for each in words]
        typed.append(sa.cast(c.due, sa.Float))  # type: ignore[arg-type]
        rows = self._execute(sa.select(c.id, *typed).where(c.id.in_(firsts)).order_by(c.id))
        return [(Request(*row[:-1]), row[-1]) for row in rows]

    def claim(self, request: Request) -> Request | None:
        """Start a try, which also serves the same refreshes next in line. None if it is gone."""
        c = self._c
        is_same = (
            c[name].is_not_distinct_from(getattr(request, name)) for name in Request._fields[1:5]
        )
        mine = sa.select(c.attempts, c.result).where(c.id == request.id, c.state.in_(_OPEN))
        found = self._execute(mine.with_for_update(skip_locked=True)).first()
        if found is None:
            return None
        (before, result), alike = found, c.id == request.id
        if result is not None:
            alike |= c.leader == request.id
        elif not request.source:
            in_line = (each.id for each, _ in self.waiting() if each.target == request.target)
            alike |= sa.and_(*is_same, *(c.id < other for other in in_line if other != request.id))
        served = sa.select(c.id).where(alike, c.state.in_(_OPEN)).with_for_update(skip_locked=True)
        self._execute(
            sa.update(self._table).where(c.id.in_(served)).values(
                state="running", leader=request.id, attempts=before + 1, progress=None,
                started=sa.func.current_timestamp(),
            )
        )  # fmt: skip
        return request._replace(attempt=before + 1, result=result)

    def is_wanted(self, request: Request) -> bool:
        return (
            self._execute(sa.select(self._c.id).where(self._served_by(request)).limit(1)).scalar()
            is not None
        )

    def note(self, request: Request, progress: str) -> None:
        own = self._served_by(request) & (self._c.id == request.id)
        free = sa.select(self._c.id).where(own).with_for_update(skip_locked=True)
        self._execute(sa.update(self._table).where(self._c.id.in_(free)).values(progress=progress))

    def settle(self, request: Request, state: str, **values: Any) -> bool:
        """False if the try was cancelled or taken over."""
        finished = None if state in _OPEN else sa.func.current_timestamp()
        update = sa.update(self._table).where(self._served_by(request))
        return (
            self._execute(
                update.values(state=state, progress=None, finished=finished, **values)
            ).rowcount
            > 0
        )

    def last_error(self, name: Name) -> str | None:
        """That of the last try at a refresh that a watch asked for."""
        c = self._c
        tried = sa.select(c.error).where(c.name == str(name), c.started.is_not(None))
        return self._execute(tried.order_by(c.id.desc()).limit(1)).scalar()

    def newest(self) -> int:
        return self._execute(sa.select(sa.func.max(self._c.id))).scalar() or 0

    def withdraw(self, after: int, of: Name | None) -> None:
        """Take back this transaction's refreshes: of one clustering, or with None of all."""
        c = self._c
        own = sa.and_(c.id > after, c.source.is_(None), c.made_in == self.catalog.desk.own_mark())
        for typed in self._execute(sa.select(c.name).where(own).distinct()).scalars().all():
            with suppress(InputError):
                if of is None or self.catalog.named(str(typed)).name == of:
                    self._execute(sa.delete(self._table).where(own, c.name == typed))

    def forget_old(self) -> None:
        """The newest stays, so that no id is used twice."""
        c = self._c
        old = sa.select(c.id).where(c.id <= self.newest() - KEPT, c.state.not_in(_OPEN))
        self._execute(sa.delete(self._table).where(c.id.in_(old.with_for_update(skip_locked=True))))

    def _served_by(self, request: Request) -> sa.ColumnElement[bool]:
        c = self._c
        return sa.and_(c.state == "running", c.leader == request.id, c.attempts == request.attempt)
