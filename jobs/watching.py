"""Watching a clustering: what is kept to know its source's changes, and whether there are any."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from shoal.engine.errors import Busy, ShoalError
from shoal.engine.options import changed_values, parsed
from shoal.jobs.definition import Watching
from shoal.jobs.home import Home
from shoal.storage.captures import Captures, Following
from shoal.storage.catalog import Catalog, Entry, Watch
from shoal.storage.database import PATIENCE
from shoal.storage.filters import is_steady
from shoal.storage.names import Name
from shoal.storage.requests import Requests
from shoal.storage.tables import Selection


@dataclass
class Fitted:
    """How things stood when the model was fitted, and since. It is stored as JSON."""

    rows: int
    cost: float
    most: int  # the clusters that a row has probabilities for
    weight: float  # of the rows now
    changes: int = 0


@dataclass
class Tracking:
    """A watch's state. It is stored as JSON."""

    following: Sequence[Any] | None = None  # see `captures.Following`
    heard: Any = None  # a position past Shoal's own writes too, from which on a worker is woken
    is_steady: bool = False  # whether the log has all that can change the result
    result: str | None = None  # the one that this is true of
    digest: str | None = None  # of the rows that it was made from, where there is no ledger
    ledger: dict[str, Any] | None = None  # see `ledger.State`
    fitted: dict[str, Any] = field(default_factory=dict)  # see `Fitted`
    unwritten: bool = False  # the source's column may lack some labels

    def follow(self, following: Following | None) -> None:
        self.following, self.heard = following, following.position if following else None


@dataclass
class Watched:
    """A watch, as it was read in a transaction."""

    name: Name
    options: Watching
    tracking: Tracking

    @classmethod
    def of(cls, catalog: Catalog, name: Name) -> Watched | None:
        watch = catalog.watches.get(name.sql)
        return cls.read(name, watch) if watch else None

    @classmethod
    def read(cls, name: Name, watch: Watch) -> Watched:
        return cls(name, parsed(Watching, watch.options), Tracking(**watch.state))

    def save(self, catalog: Catalog) -> None:
        """Under the clustering's lock."""
        catalog.watches.save(
            Watch(self.name.sql, changed_values(self.options), asdict(self.tracking))
        )


def set_watch(home: Home, name: Name, options: Watching | None) -> bool:
    """Start a watch, change its options, or with None end it. Returns whether there was one."""
    with home.catalog(writes=True) as catalog:
        catalog.lock(name)
        catalog.install()
        old = Watched.of(catalog, name)
        if options is None:
            catalog.watches.delete(name.sql)
            Captures(catalog).tidy(must_remove=True)
        else:
            Watched(name, options, old.tracking if old else Tracking()).save(catalog)
    return old is not None


@contextmanager
def starting(home: Home, name: Name, options: Watching | None) -> Iterator[None]:
    """Watch with any options. If the run inside fails, nothing is left of a new watch."""
    is_new = options is not None and not set_watch(home, name, options)
    try:
        yield
    except BaseException:
        if is_new:
            with suppress(ShoalError):
                set_watch(home, name, None)
        raise


def facts_of(home: Home, typed: str) -> dict[str, Any] | None:
    with home.catalog(writes=False) as catalog:
        name = catalog.named(typed).name
        watched = Watched.of(catalog, name)
        if watched is None:
            return None
        error = Requests(catalog).last_error(name)
    tracking = watched.tracking
    how = "changes" if tracking.ledger else "reruns" if tracking.is_steady else "polling"
    return {"how": how, "error": error, **asdict(watched.options)}


def begin(home: Home, name: Name, selection: Selection, written: str | None) -> Tracking:
    """Before a watched clustering's source is read whole: log whatever that read may miss.

    If the table is in use for long, a refresh does without triggers until the next time.
    """
    tracking = Tracking()
    if home.store is not None or not selection.key:
        return tracking
    with suppress(Busy), home.catalog(writes=True) as catalog:
        catalog.lock(name)
        captures, watched = Captures(catalog), Watched.of(catalog, name)
        if watched is None or not captures.suits(selection):
            return tracking
        old = watched.tracking
        capture = captures.ensure(selection, PATIENCE if old == Tracking() else 1)
        following = Following(capture.token, capture.epoch, captures.log(capture.token).position())
        if list((old.following or ())[:2]) != list(following[:2]):  # a log needs a reader to last
            old.follow(following)
            old.is_steady = False
            watched.save(catalog)
        tracking.follow(following)
        tracking.is_steady = is_steady(selection, written)
    return tracking


def news(catalog: Catalog, entry: Entry, tracking: Tracking) -> Any:
    """None if its log shows no need of a refresh, and else something that changes with the need."""
    if tracking.following is None:
        return None
    heard = Following(*tracking.following)._replace(position=tracking.heard)
    found = Captures(catalog).news(heard, entry.definition["table"])
    is_behind = tracking.unwritten or tracking.result not in (None, entry.result)
    return (found, tracking.heard, entry.result) if found or is_behind else None
