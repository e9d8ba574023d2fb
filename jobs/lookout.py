"""When a worker asks for the refresh of a watched clustering."""

import math
from dataclasses import dataclass, field
from typing import Any

from shoal.jobs.watching import Tracking, Watched, news
from shoal.storage.catalog import Catalog, Entry

_MOST_DELAYS = 10  # a table that never rests is refreshed after this many times its debounce


@dataclass
class _Seen:
    asked_at: float
    asked_for: Any = None
    asked_with: Tracking | None = None
    tries: int = 0  # in a row, that left the watch as it was
    tracking: Tracking | None = None
    news: Any = None
    first: float = math.inf  # when news began to come
    last: float = math.inf


@dataclass
class Lookout:
    """It remembers what it has asked for, so that a failing refresh makes no loop."""

    is_hasty: bool  # nothing is put off
    _seen: dict[str, _Seen] = field(default_factory=dict)

    def dues(self, catalog: Catalog, now: float) -> dict[str, float]:
        """When each watched clustering will need a refresh, as things stand."""
        watches = {watch.name: watch for watch in catalog.watches.all()}
        entries = [
            entry for entry in (catalog.entries() if watches else ()) if entry.name.sql in watches
        ]
        seen, self._seen = self._seen, {}
        dues = {}
        for entry in entries:
            name, watched = str(entry.name), Watched.read(entry.name, watches[entry.name.sql])
            is_starting = watched.tracking.result is None and not self.is_hasty
            self._seen[name] = seen.get(name) or _Seen(now if is_starting else -math.inf)
            dues[name] = self._due(catalog, entry, watched, self._seen[name], now)
        return dues

    def asked(self, name: str, now: float) -> None:
        seen = self._seen[name]
        tries = 1 + seen.tries * (seen.tracking == seen.asked_with)
        self._seen[name] = _Seen(now, seen.news, seen.tracking, tries)

    def _due(
        self, catalog: Catalog, entry: Entry, watched: Watched, seen: _Seen, now: float
    ) -> float:
        seen.tracking = tracking = watched.tracking
        options, again = watched.options, seen.asked_at + watched.options.interval
        found = news(catalog, entry, tracking) if tracking.result else None
        if found != seen.news:
            seen.news, seen.first, seen.last = found, min(seen.first, now), now
        if found is None:
            seen.first = math.inf
            return math.inf if tracking.is_steady and tracking.result else again
        if found == seen.asked_for:
            return again
        delay = 0 if tracking.ledger or self.is_hasty else options.debounce
        due = min(seen.last + delay, seen.first + _MOST_DELAYS * delay)
        if tracking == seen.asked_with:  # it failed, and a write since may have mended the cause
            return max(due, min(seen.asked_at + 2.0 ** min(seen.tries - 1, 30), again))
        return due
