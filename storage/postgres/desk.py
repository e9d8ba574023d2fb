"""PostgreSQL's desk: functions that add requests, LISTEN, and advisory locks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg.sql import quote as literal

from shoal.engine.errors import InputError
from shoal.sql import statements
from shoal.storage.desk import Desk

_ROUTINES = {  # by name: the parameters, and the rest of the heading
    "cluster": ("source text, algorithm text, options jsonb DEFAULT '{}'", "RETURNS bigint"),
    "refresh": (
        "name text",
        "RETURNS bigint SECURITY DEFINER SET search_path = pg_catalog, pg_temp",
    ),
    "cancel": ("id bigint", "RETURNS boolean"),
    "wait": ("id bigint, timeout interval DEFAULT NULL", ""),
}


class PostgresDesk(Desk):
    def install(self) -> None:
        """Only `refresh` runs as the owner, so no grant on the others gives anything away."""
        super().install()
        table = self.own_name("requests").sql
        for name, (parameters, heading) in _ROUTINES.items():
            body = statements("postgres")[f"desk_{name}"].format(
                requests=table, requests_text=literal(table)
            )
            kind = "FUNCTION" if heading else "PROCEDURE"
            self.database.run(
                f"CREATE OR REPLACE {kind} {self.own_name(name).sql}({parameters}) {heading} "
                f"LANGUAGE plpgsql AS {literal(body)};"
                f"REVOKE ALL ON ROUTINE {self._signature(name)} FROM PUBLIC"
            )
        written = f"{table}, {self.own_name('jobs').sql}, {self.own_name('schedules').sql}"
        self.database.run(f"REVOKE ALL ON {written} FROM PUBLIC")  # from default privileges

    def remove(self) -> None:
        super().remove()
        self.database.run(f"DROP ROUTINE IF EXISTS {', '.join(map(self._signature, _ROUTINES))}")

    def callers(self) -> list[str]:
        schema = str(self.own_name("").schema)
        call = rf'\m{re.escape(schema)}"?\."?(cluster|refresh)\M'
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

    def wait(self, seconds: float) -> bool:
        for _ in self.database.connection.notifies(timeout=seconds, stop_after=1):
            pass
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
        return f"{self.own_name(name).sql}({parameters})"
