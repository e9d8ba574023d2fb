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
        self._seen[name] = _Seen(now, self._seen[name].news)

    def _due(
        self, catalog: Catalog, entry: Entry, watched: Watched, seen: _Seen, now: float
    ) -> float:
        tracking: Tracking = watched.tracking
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
        return min(seen.last + delay, seen.first + _MOST_DELAYS * delay)
