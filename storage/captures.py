"""Change logs as the catalog knows them: one for each table and key, shared by all its readers."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shoal.engine.errors import Busy
from shoal.storage.catalog import Capture, Catalog
from shoal.storage.change_log import ChangeLog
from shoal.storage.database import PATIENCE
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
                lambda: self.log(token).install(table, selection.key), patience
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
            listed = filter(None, (index.state["following"] for index in catalog.indexes.all()))
            readers = [reader for reader in map(Following._make, listed) if reader.token == token]
            capture, log = catalog.captures.get(token), self.log(token)
            positions = [
                each.position for each in readers if capture and each.epoch == capture.epoch
            ]
            if not readers:
                with suppress(*([] if must_remove else [Busy])):
                    catalog.database.patiently(log.remove, PATIENCE if must_remove else 0)
                    catalog.captures.delete(token)
            elif capture and positions and catalog.database.find(log.name):
                capture.horizon = max(capture.horizon, log.trim(positions))
                catalog.captures.save(capture)

    def _find(self, selection: Selection) -> Capture | None:
        wanted = str(selection.table.name), _key(selection)
        return next((c for c in self.catalog.captures.all() if (c.source, c.key) == wanted), None)


def _key(selection: Selection) -> list[str]:
    return [column.name for column in selection.key]
