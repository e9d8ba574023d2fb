"""PostgreSQL's desk: functions that add requests, LISTEN, and advisory locks."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psycopg
from psycopg.sql import quote as literal

from shoal.engine.errors import InputError
from shoal.sql import statements
from shoal.storage.desk import VIEWS, Desk
from shoal.storage.names import quote
from shoal.storage.tables import Column

_POLL_SECONDS = 0.02
_ROUTINES = {  # by name: the parameters, and the rest of the heading
    "cluster": ("source text, algorithm text, options jsonb DEFAULT '{}'", "RETURNS bigint"),
    "refresh": (
        "name text",
        "RETURNS bigint SECURITY DEFINER SET search_path = pg_catalog, pg_temp",
    ),
    "cancel": ("id bigint", "RETURNS boolean"),
    "predict": ('name text, "row" anyelement', "RETURNS bigint STABLE"),
    "predict text": ('name text, "row" text', "RETURNS bigint STABLE"),
    "wait": ("id bigint, timeout interval DEFAULT NULL", ""),
}


class PostgresDesk(Desk):
    has_routines = True
    _seen: object = None

    def install(self) -> None:
        """Only `refresh` runs as the owner, so no grant on the others gives anything away."""
        super().install()
        table, schema = self.own_name("requests").sql, str(self.own_name("").schema)
        for name, (parameters, heading) in _ROUTINES.items():
            body = statements("postgres")[f"desk_{name.replace(' ', '_')}"].format(
                requests=table, requests_text=literal(table), schema=quote(schema),
                schema_text=literal(schema),
            )  # fmt: skip
            kind = "FUNCTION" if heading else "PROCEDURE"
            self.database.run(
                f"CREATE OR REPLACE {kind} {self.own_name(name.split()[0]).sql}({parameters}) "
                f"{heading} LANGUAGE plpgsql AS {literal(body)};"
                f"REVOKE ALL ON ROUTINE {self._signature(name)} FROM PUBLIC"
            )
        own = ("requests", "schedules", "watches", "run_log", "event_log", *VIEWS)
        written = ", ".join(self.own_name(name).sql for name in own)
        self.database.run(f"REVOKE ALL ON {written} FROM PUBLIC")  # from default privileges

    def remove(self) -> None:
        super().remove()
        self.database.run(f"DROP ROUTINE IF EXISTS {', '.join(map(self._signature, _ROUTINES))}")

    def add_scorer(self, token: str, columns: Sequence[Column], features: int, sql: str) -> None:
        names = [literal(column.name) for column in columns]
        body = statements("postgres")["scorer"].format(
            expression=sql, names=", ".join(names), features=", ".join(names[:features]),
            columns=", ".join(f"{quote(c.name)} {c.type}" for c in columns),
            is_vector=features == 1 and getattr(columns[0], "is_vector", False),
        )  # fmt: skip
        function = self._scorer(token)
        self.database.run(
            f"CREATE FUNCTION {function} RETURNS bigint STABLE LANGUAGE plpgsql AS {literal(body)};"
            f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC"
        )

    def drop_scorer(self, token: str) -> None:
        self.database.run(f"DROP FUNCTION IF EXISTS {self._scorer(token)}")

    def _scorer(self, token: str) -> str:
        return f"{self.own_name(f'predict_{token}').sql}(jsonb)"

    def callers(self) -> list[str]:
        schema = str(self.own_name("").schema)
        call = rf'\m{re.escape(schema)}"?\."?(cluster|refresh|predict)\M'
        return [name for (name,) in self.database.query("callers", call=call, schema=schema)]

    def own_mark(self) -> str:
        self.database.run("SET CONSTRAINTS ALL IMMEDIATE")
        return str(self.database.run("SELECT pg_current_xact_id()::text")[0][0])

    def open(self) -> None:
        """A stored filter could undo any SET ROLE, so the login itself must be the owner."""
        table = self.own_name("requests")
        for owner, login in self.database.query("other_login", **table._asdict()):
            raise InputError(
                f"the catalog in schema {table.schema} belongs to {owner}, so its worker must log "
                f"in as that role, and not as {login}"
            )
        self.database.run("LISTEN shoal")

    def wait(self, seconds: float, *, for_writes: bool) -> bool:
        """A log's trigger sends no notice: that would fail a prepared transaction, and make all
        writers commit one at a time. But any commit changes the server's snapshot."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            timeout = min(left, _POLL_SECONDS) if for_writes else left
            if list(self.database.connection.notifies(timeout=timeout, stop_after=1)):
                break
            if for_writes:
                seen, self._seen = (
                    self._seen,
                    self.database.run("SELECT pg_current_snapshot()::text"),
                )
                if seen != self._seen:
                    break
        return True

    @contextmanager
    def reserving(self, target: str) -> Iterator[bool]:
        key = f"shoal job {self.own_name('')} {target}"
        ((is_mine,),) = self.database.query("try_session_lock", key=key)
        try:
            yield is_mine
        finally:
            with suppress(psycopg.Error):  # a lost connection has let go already
                if is_mine:
                    self.database.query("session_unlock", key=key)

    def _signature(self, name: str) -> str:
        parameters = re.sub(r" DEFAULT [^,]*", "", _ROUTINES[name][0])
        return f"{self.own_name(name.split()[0]).sql}({parameters})"
