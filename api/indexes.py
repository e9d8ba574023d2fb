"""Stored indexes from Python: querying them, walking their pages and sampling their rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shoal.engine.access import Rows, joined
from shoal.engine.arrays import Array, Floats, Ints, as_floats
from shoal.engine.blocks import Block, check
from shoal.engine.declaration import check_unit
from shoal.engine.errors import InputError
from shoal.engine.options import checked, distance, whole
from shoal.engine.progress import Progress
from shoal.engine.sampling import central_rows, draw
from shoal.engine.spill import Spool
from shoal.engine.workspace import Workspace
from shoal.jobs import indexes
from shoal.jobs.home import Home
from shoal.jobs.indexes import Session
from shoal.storage.index import check as checking
from shoal.storage.index import search
from shoal.storage.index.copy import in_spatial_order
from shoal.storage.index.stored import keys_of
from shoal.storage.names import quote

_POOL_BYTES = 64 << 20
_PATCH_BYTES = 2 << 20


class Matches(NamedTuple):
    """Query i found the rows starts[i] to starts[i + 1] of `keys` and `distances`."""

    keys: Array
    distances: Floats
    starts: Ints
    pages_read: int

    def of(self, query: int) -> Matches:
        """One query's rows, nearest first."""
        start, end = self.starts[query : query + 2]
        keys, distances = self.keys[start:end], self.distances[start:end]
        order = np.lexsort([distances] if keys.dtype == object else [keys, distances])
        return Matches(keys[order], distances[order], np.array([0, len(keys)]), self.pages_read)


class Sample(NamedTuple):
    keys: Array
    values: Floats
    weights: Floats  # how many rows each stands for


@dataclass
class Page:
    """Its rows' points lie within `radius` of the box from `low` to `high`, on the index's axes."""

    id: int
    low: Floats
    high: Floats
    radius: float
    count: int
    keys: Array
    values: Floats

    def __len__(self) -> int:
        return self.count

    @property
    def nbytes(self) -> int:
        return 2 * self.values.nbytes + 128 * self.count + 1024


@dataclass
class Index:
    """Each call first applies the source's changes, unless it is made inside `snapshot`."""

    name: str
    _home: Home
    pool_bytes: int = _POOL_BYTES
    progress: Progress | None = None
    _session: Session | None = None

    def __repr__(self) -> str:
        return f"<shoal.Index {self.name}>"

    @contextmanager
    def snapshot(self) -> Iterator[Index]:
        """The index as it is now, in one transaction and with one buffer pool, for many calls."""
        where = self._home, self._exact, None, self.progress
        with indexes.current(*where, pool_bytes=self.pool_bytes) as session:
            yield replace(self, _session=session)

    def within(self, points: ArrayLike, eps: float | str) -> Matches:
        """The rows at most `eps` from a point, or from each row of a matrix of points."""

        def ask(session: Session, values: Floats) -> search.Hits:
            length = checked("the distance", distance, eps)
            check_unit("the distance", length, session.index.state.metric)
            return search.within(session.index, values, length)

        return self._query(ask, points)

    def nearest(self, points: ArrayLike, k: int = 1) -> Matches:
        """The `k` rows nearest to a point, or to each row of a matrix of points."""
        count = checked("the number of rows", whole(1, 10**9), k)
        return self._query(lambda s, values: search.nearest(s.index, values, count), points)

    def box(self, low: ArrayLike, high: ArrayLike) -> Matches:
        """The rows in a closed box, or in each of several. Their distances are 0."""

        def ask(session: Session, lows: Floats) -> search.Hits:
            highs, first = _matrix(session, high, is_corner=True), int(session.index.space.on_globe)
            if lows.shape != highs.shape or (lows > highs)[:, first:].any():
                raise InputError(
                    "each box needs a low corner, and a high corner that is not below it"
                )
            return search.inside(session.index, lows, highs)

        return self._query(ask, low, is_corner=True)

    def pages(self) -> Iterator[Page]:
        """Every page of rows. They are copied to scratch space first, so no lock is held."""

        def copy(session: Session) -> Spool[Page]:
            index, spool = session.index, Spool[Page](workspace)
            leaves, step = index.directory.leaves(), index.pages_per_read
            entries = zip(leaves.targets.tolist(), *leaves.regions, strict=True)
            reads = [
                leaves.targets[at : at + step].tolist()
                for at in range(0, len(leaves.targets), step)
            ]
            for loaded in index.load_all(reads):
                keys = _keys(session, loaded.ids)
                for start, end in pairwise(loaded.starts.tolist()):
                    rows = keys[start:end].copy(), loaded.values[start:end].copy()
                    spool.append(Page(*next(entries), end - start, *rows))
            return spool

        with Workspace(self.pool_bytes) as workspace:
            return iter(self._use(copy))

    def sample(self, n: int | None = None) -> Sample:
        """The most central row of each page, or `n` rows spread over the pages."""
        size = None if n is None else checked("the sample's size", whole(1, 2**62), n)

        def take(session: Session) -> Sample:
            index, axes = session.index, session.index.space.axes
            runs = [run.tolist() for run in in_spatial_order(index, _PATCH_BYTES)[1]]

            def patches() -> Iterator[tuple[Rows, Ints]]:
                for loaded in index.load_all(runs):
                    yield Rows(index.points(loaded.values), loaded.ids, None), loaded.starts

            if size is None:
                drawn = [central_rows(*patch) for patch in patches()]
            else:
                drawn = list(draw((rows for rows, _ in patches()), index.state.rows, size))
            points, ids, weights = joined(
                drawn or [Rows(np.empty((0, axes)), np.empty(0, int), np.empty(0))]
            )
            assert weights is not None
            return Sample(
                _keys(session, ids),
                index.values_of(ids) if index.space.is_projected else points,
                weights,
            )

        return self._use(take)

    def refresh(self) -> str:
        """Apply the source's changes now. Returns current, updated, verified or rebuilt."""
        return self._use(lambda session: session.upkeep)

    def facts(self) -> dict[str, Any]:
        """The definition and the sizes, without applying any change."""
        with indexes.as_it_is(self._home, self._exact, 0) as session:
            entry, state = session.entry, session.index.state
            try:
                unread = indexes.unread(self._home, session.catalog, entry)
            except InputError:  # the source is gone, or no longer fits
                unread = None
            shown = ("kind", "metric", "rows", "skipped", "pages", "axes")
            return {
                "name": entry.name,
                **{key: entry.definition[key] for key in ("table", "options")},
                **{key: getattr(state, key) for key in shown},
                "page_rows": state.capacity,
                "captured": state.following is not None,
                "pending": unread,
            }

    def check(self) -> list[str]:
        """What is wrong with the stored pages; nothing, if they are whole. It changes nothing."""
        with indexes.as_it_is(self._home, self._exact, 0) as session:
            return list(checking.problems(session.catalog, session.entry.token, session.index))

    def drop(self) -> None:
        """Remove the index, and the triggers if no other index uses them."""
        indexes.drop(self._home, self._exact)

    @property
    def _exact(self) -> str:
        return quote(self.name)

    def _use[Result](self, use: Callable[[Session], Result]) -> Result:
        if self._session is not None:
            return use(self._session)
        return indexes.using(
            self._home, self._exact, use, None, self.progress, pool_bytes=self.pool_bytes
        )

    def _query(
        self,
        ask: Callable[[Session, Floats], search.Hits],
        points: ArrayLike,
        is_corner: bool = False,
    ) -> Matches:
        def answer(session: Session) -> Matches:
            before = session.index.pool.reads
            starts, ids, distances = ask(session, _matrix(session, points, is_corner))
            return Matches(
                _keys(session, ids), distances, starts, session.index.pool.reads - before
            )

        matches = self._use(answer)
        return matches.of(0) if np.ndim(points) < 2 else matches


def _keys(session: Session, ids: Ints) -> Array:
    return keys_of(session.catalog, session.entry.token, session.index.state, ids)


def _matrix(session: Session, points: ArrayLike, is_corner: bool = False) -> Floats:
    """Checked points, one to a row. A box's corner may be at infinity."""
    space, values = session.index.space, np.atleast_2d(as_floats(points, "a point"))
    if values.ndim != 2 or values.shape[1] != space.features:
        raise InputError(
            f"a point of this index has {space.features} coordinates, not {values.shape[-1]}"
        )
    names = [f"coordinate {axis + 1}" for axis in range(space.features)]
    finite = np.nan_to_num(values, nan=np.nan, posinf=0, neginf=0) if is_corner else values
    check(Block(finite), names, "", on_globe=space.on_globe, allow_missing=False)
    if space.is_angular and not is_corner and np.isnan(space.points(values)).any():
        raise InputError("a point of zeros has no direction")
    return values
