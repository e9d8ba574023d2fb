"""Refreshing clusterings by the clock. A schedule only adds requests; a worker does the rest."""

import time
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from shoal.engine.errors import InputError, brief, suggestion
from shoal.jobs.home import Home
from shoal.storage.catalog import Catalog, Schedule
from shoal.storage.requests import Requests

_NAMED = {
    "@hourly": "0 * * * *", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *",
}  # fmt: skip


def next_run(cron: Any, timezone: Any, after: float) -> int:
    """As in Debian's cron, a fixed time that a clock change skips or repeats still runs once."""
    try:
        zone = ZoneInfo(timezone)
    except ZoneInfoNotFoundError, ValueError, TypeError, OSError:
        hint = suggestion(str(timezone), available_timezones())
        raise InputError(f"there is no time zone {brief(timezone)}{hint}") from None
    try:
        moments = (
            m.timestamp()
            for m in CronSim(_NAMED.get(str(cron), str(cron)), datetime.fromtimestamp(after, zone))
        )
        return int(next(moment for moment in moments if moment > after))
    except (CronSimError, StopIteration) as error:
        cause = str(error).lower() or "it never comes"
        raise InputError(
            f"{brief(cron)} is no cron expression such as '0 3 * * *': {cause}"
        ) from None


def schedule_of(home: Home, typed: str) -> Schedule | None:
    with home.catalog(writes=False) as catalog:
        return catalog.schedules.get(catalog.named(typed).name.sql)


def set_schedule(home: Home, typed: str, cron: str | None, timezone: str) -> None:
    """None ends it. Setting the same again keeps a run that is due."""
    due = 0 if cron is None else next_run(cron, timezone, time.time())
    with home.catalog(writes=True) as catalog:
        name = catalog.named(typed).name
        catalog.lock(name)
        catalog.install()
        old = catalog.schedules.get(catalog.named(typed).name.sql)
        if cron is None:
            catalog.schedules.delete(name.sql)
        elif old is None or (old.cron, old.timezone) != (cron, timezone):
            catalog.schedules.save(Schedule(name.sql, cron, timezone, due))


def request_due(catalog: Catalog, now: float) -> None:
    """One request for each schedule that is due, however many times it has been missed."""
    catalog.database.lock(f"schedules {catalog.own_name('')}")
    for each in catalog.schedules.all():
        if each.due <= now:
            due = next_run(each.cron, each.timezone, now)
            if catalog.schedules.change(each, due=due):
                Requests(catalog).add_refresh(str(catalog.named(each.name).name))


def facts_of(schedule: Schedule | None) -> dict[str, Any] | None:
    if schedule is None:
        return None
    due = datetime.fromtimestamp(schedule.due, ZoneInfo(schedule.timezone))
    return {"cron": schedule.cron, "timezone": schedule.timezone, "next": due.isoformat()}
