"""Change logs as the catalog knows them: one for each table and key, shared by all its readers."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shoal.engine.errors import Busy
from shoal.storage.catalog import Capture, Catalog
from shoal.storage.change_log import ChangeLog
from shoal.storage.database import PATIENCE
from shoal.storage.names import relation_readings
from shoal.storage.tables import Selection


class Following(NamedTuple):
    """How far a reader has come in which log."""

    token: str
    epoch: str
    position: Any


@dataclass
class Captures:
    """Use it inside one of the catalog's transactions."""

    catalog: Catalog

    def log(self, token: str) -> ChangeLog:
        return self.catalog.database.change_log(self.catalog.own_name, token)

    def suits(self, selection: Selection) -> bool:
        """Whether a source has a working log, or could be given one."""
        capture, table = self._find(selection), selection.table
        return bool(capture and self.log(capture.token).stamp(table)) or self.log("").suits(table)

    def unread(self, selection: Selection, reader: Following) -> int | None:
        """How many keys a reader has still to apply; None if the log cannot bring it up to date."""
        capture, log = self._find(selection), self.log(reader.token)
        if capture is None or (capture.token, capture.epoch) != reader[:2]:
            return None
        if (log.stamp(selection.table), self.catalog.version) != (capture.stamp, capture.version):
            return None
        return log.unread(reader.position, capture.horizon)

    def ensure(self, selection: Selection, patience: float) -> Capture:
        """A log that misses nothing, from the moment that this commits."""
        catalog, table = self.catalog, selection.table
        catalog.database.lock(f"capture {table.name}")
        capture = self._find(selection)
        stamp = capture and self.log(capture.token).stamp(table)
        if capture and (stamp, catalog.version) == (capture.stamp, capture.version):
            return capture
        if capture and stamp:
            token = capture.token
        else:
            if capture:  # its triggers may have gone off with a renamed table
                catalog.captures.save(replace(capture, source=""))
            token = secrets.token_hex(6)
            catalog.database.patiently(
                lambda: self.log(token).install(table, selection.key), patience, [table.name]
            )
        epoch, now = secrets.token_hex(6), self.log(token).stamp(table) or ""
        capture = Capture(token, str(table.name), _key(selection), epoch, now, catalog.version, 0)
        catalog.captures.save(capture)
        return capture

    def tidy(self, *, must_remove: bool = False) -> None:
        """Trim what every reader has seen, and remove the logs and triggers that have none.

        Unless they must go now, those on a table in use are left for another time.
        """
        catalog = self.catalog
        for source, token in sorted((each.source, each.token) for each in catalog.captures.all()):
            catalog.database.lock(f"capture {source}")
            if readers := self._readers(token):
                self._trim(token, readers)
                continue
            with suppress(*([] if must_remove else [Busy])):
                catalog.database.patiently(self.log(token).remove, PATIENCE if must_remove else 0)
                catalog.captures.delete(token)

    def trim(self, reader: Following) -> None:
        """One log, up to where its readers and this one have come."""
        self._locked(reader.token)
        self._trim(reader.token, [reader, *self._readers(reader.token)])

    def keeps(self, reader: Following) -> bool:
        """Whether a log has all keys after a position, as it then will until the commit."""
        capture = self._locked(reader.token)
        return capture is not None and (
            self.log(reader.token).unread(reader.position, capture.horizon) is not None
        )

    def existing_log(self, token: str) -> ChangeLog | None:
        log = self.log(token)
        return log if self.catalog.database.query("relation", **log.name._asdict()) else None

    def news(self, reader: Following, table: str) -> Any:
        """None if a reader is up to date, and else something that changes with each write."""
        capture, log = self.catalog.captures.get(reader.token), self.log(reader.token)
        found = self.catalog.database.find(relation_readings(table, folds=False)[0])
        now = found and log.stamp(found), self.catalog.version, reader.epoch
        if capture is None or now != (capture.stamp, capture.version, capture.epoch):
            return found, now
        return log.latest(reader.position)

    def _locked(self, token: str) -> Capture | None:
        if capture := self.catalog.captures.get(token):
            self.catalog.database.lock(f"capture {capture.source}")
        return self.catalog.captures.get(token)

    def _readers(self, token: str) -> list[Following]:
        states = (
            each.state
            for records in (self.catalog.indexes, self.catalog.watches)
            for each in records.all()
        )
        listed = filter(None, (state["following"] for state in states))
        return [reader for reader in map(Following._make, listed) if reader.token == token]

    def _trim(self, token: str, readers: list[Following]) -> None:
        capture, log = self.catalog.captures.get(token), self.existing_log(token)
        positions = [each.position for each in readers if capture and each.epoch == capture.epoch]
        if capture and log and positions:
            capture.horizon = max(capture.horizon, log.trim(positions))
            self.catalog.captures.save(capture)

    def _find(self, selection: Selection) -> Capture | None:
        wanted = str(selection.table.name), _key(selection)
        return next((c for c in self.catalog.captures.all() if (c.source, c.key) == wanted), None)


def _key(selection: Selection) -> list[str]:
    return [column.name for column in selection.key]
