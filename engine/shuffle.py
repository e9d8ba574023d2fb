"""Reordering more rows than memory holds, by dealing them into spools until each share fits."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import getitem
from typing import Any, Protocol

import numpy as np

from shoal.engine.arrays import Array, Ints
from shoal.engine.jit import kernel
from shoal.engine.scans import Afar, Later, changed, placed, recut, results
from shoal.engine.spill import Spool, Vector, grouped, rebatched
from shoal.engine.workspace import Workspace

FAN_OUT = 128  # spools filled at once; each may hold a file open
_SAMPLED_PER_SHARE = 128
_SHORT_RUN = 32
_MOST_DEALT_BYTES = 8 << 20

type Router = Callable[[Array], Array]  # the share that each row of a block belongs to


class Scan(Protocol):
    """The first access path: rows in blocks, in the same order as often as needed."""

    @property
    def rows(self) -> int: ...

    def __iter__(self) -> Iterator[Array]: ...


def deal(workspace: Workspace, blocks: Iterable[Array], route: Router) -> list[tuple[int, Scan]]:
    """The non-empty shares by falling number, to be popped. Rows keep their order in each."""

    def cut(block: Array) -> list[tuple[int, Array]]:
        return [(share, block.take(rows, axis=0)) for share, rows in grouped(route(block))]

    if isinstance(blocks, Afar):
        return _dealt_afar(changed(blocks, lambda block: dict(cut(block))))
    shares: dict[int, Spool[Array]] = {}
    for pieces in workspace.map(cut, _in_hands(workspace, blocks)):
        for share, piece in pieces:
            if share not in shares:
                shares[share] = Spool(workspace)
            shares[share].append(piece)
    return sorted(shares.items(), reverse=True)


def _dealt_afar(hands: Any) -> list[tuple[int, Scan]]:
    """Each piece is held by itself, so that only it goes to the worker that joins its share."""
    workspace, crew, row_bytes = hands.workspace, hands.crew, 1
    held, shares = list(map(crew.submit, hands.parts)), dict[int, Afar[Array]]()
    shapes = (Later(lambda h: {n: (len(a), a[0].nbytes) for n, a in h.items()}, h) for h in held)
    for hand, found in zip(held, results(crew, shapes), strict=True):
        for number, (rows, row_bytes) in found.items():  # noqa: B007
            share = shares.setdefault(number, Afar(workspace, [], []))
            share.parts.append(crew.submit(Later(getitem, hand, number)))
            share.sizes.append(rows)
    for number, share in shares.items():
        joined: Any = recut(share, max(1, workspace.share_bytes // row_bytes))
        share.parts = [crew.submit(each, turn=number + at) for at, each in enumerate(joined.parts)]
        share.sizes = joined.sizes
    return sorted(shares.items(), reverse=True)


def columns_of(scan: Scan) -> int:
    """Of one that has rows."""
    return int(next(iter(changed(scan, np.shape)))[1])


def _in_hands(workspace: Workspace, blocks: Iterable[Array]) -> Iterator[Array]:
    """Blocks as large as the budget allows, so that each share's piece is worth a write."""
    rest = filter(len, blocks)
    for first in rest:
        size = min(workspace.work_bytes // (8 * workspace.tasks), _MOST_DEALT_BYTES)
        yield from rebatched(chain([first], rest), max(2, size // first[:1].nbytes))


def by_range(
    workspace: Workspace, blocks: Iterable[Array], start: int, stop: int, span: int
) -> Iterator[tuple[int, Iterable[Array]]]:
    """Rows grouped by their first column, which lies in [start, stop), in ranges of `span`.

    Yields the start and the rows of each range that has any, ascending.
    """
    if stop - start <= span:
        yield start, blocks
        return
    width = span * -(-(stop - start) // (span * FAN_OUT))
    shares = deal(workspace, blocks, lambda rows: (rows[:, 0].astype(np.int64) - start) // width)
    while shares:
        share, rows = shares.pop()
        first = start + share * width
        yield from by_range(workspace, rows, first, min(first + width, stop), span)


def scatter(workspace: Workspace, pairs: Iterable[Array], into: Vector) -> None:
    """Fill a new vector from blocks of (position, value) rows, with one write per range."""
    span = max(1, workspace.work_bytes // (2 * max(8, into.dtype.itemsize)))
    for start, blocks in by_range(workspace, pairs, 0, len(into), span):
        window = np.zeros(min(span, len(into) - start), into.dtype)
        for block in blocks:
            places = block[:, 0].astype(np.int64, copy=False) - start
            window[places] = block[:, 1:].reshape(-1, *into.dtype.shape)
        into.write(start, window)


def divide(
    workspace: Workspace, scan: Scan, limit: int, plan: Callable[[Array, int], Router]
) -> Iterator[Scan]:
    """Shares of at most `limit` rows, in the order of the routers that `plan` makes.

    `plan(sample, shares)` must separate at least two rows of the sample.
    """
    if scan.rows <= limit:
        if scan.rows:
            yield scan
        return
    count = min(FAN_OUT, -(-scan.rows * 4 // (limit * 3)))  # room for the sample's error
    route = plan(sample(scan, min(count * _SAMPLED_PER_SHARE, max(limit, 2))), count)
    shares = deal(workspace, scan, route)
    del scan
    while shares:
        yield from divide(workspace, shares.pop()[1], limit, plan)


def sample(scan: Scan, size: int) -> Array:
    """Up to `size` rows. They are the same under any budget."""
    chosen = np.sort(
        np.random.default_rng(0).choice(scan.rows, min(size, scan.rows), False, None, 0)
    )

    def among(start: int, block: Array) -> Array:
        first, last = np.searchsorted(chosen, [start, start + len(block)])
        return block[chosen[first:last] - start]

    return np.concatenate(list(placed(scan, among)))


def sort_records(workspace: Workspace, blocks: Iterable[Array]) -> Iterator[Array]:
    """Rows of unsigned 64-bit words, in lexicographic order. Few of them may be equal."""
    spool: Spool[Array] = Spool.of(
        workspace, (block.astype(np.uint64, copy=False) for block in blocks)
    )
    width = next((block.shape[1] for block in spool), 1)

    def as_text(block: Array) -> Array:
        return block.astype(">u8", order="C").view(f"S{8 * width}").ravel()

    def plan(few: Array, shares: int) -> Router:
        fences = few[as_text(few).argsort()][np.arange(1, shares) * len(few) // shares]

        def route(block: Array) -> Array:
            found = np.searchsorted(fences[:, 0], block[:, 0], side="right")
            tied = np.flatnonzero(fences[found - 1, 0] == block[:, 0])
            found[tied] = np.searchsorted(as_text(fences), as_text(block[tied]), side="right")
            return found

        return route

    def sort(share: Scan) -> Array:
        """By the first word, which is quick, and then only the ties by the others."""
        records = np.concatenate(list(share))
        records = records.take(np.ascontiguousarray(records[:, 0]).argsort(), axis=0)
        runs = np.empty((len(records) // _SHORT_RUN + 1, 2), np.int64)
        for start, end in runs[: _sort_short_runs(records, runs)].tolist():
            records[start:end] = records[start:end][as_text(records[start:end]).argsort()]
        return records

    limit = min(workspace.work_bytes // (32 * width + 128), 1 << 20)  # a sort cannot be stopped
    return map(sort, divide(workspace, spool, max(4, limit), plan))


@kernel
def _sort_short_runs(records: Array, runs: Ints) -> int:
    """Of rows with one first word. The long ones are listed instead, and counted."""
    count = start = 0
    while start < len(records):
        end = start + 1
        while end < len(records) and records[end, 0] == records[start, 0]:
            end += 1
        if end - start > _SHORT_RUN:
            runs[count, 0], runs[count, 1], count = start, end, count + 1
        for row in range(start + 1, end if end - start <= _SHORT_RUN else 0):
            for at in range(row, start, -1):
                a, b, word = records[at - 1], records[at], 0
                while word < len(a) - 1 and a[word] == b[word]:
                    word += 1
                if a[word] <= b[word]:
                    break
                for word in range(len(a)):
                    a[word], b[word] = b[word], a[word]
        start = end
    return count


def sort_pairs(workspace: Workspace, pairs: Scan) -> Iterator[Ints]:
    """Blocks of (key, value) by key. Many rows with one key come out in several blocks."""

    def plan(few: Ints, shares: int) -> Router:
        keys = np.unique(few[:, 0])
        if len(keys) == 1:
            return lambda block: np.select(
                [block[:, 0] < keys[0], block[:, 0] > keys[0]],
                [0, 3],
                1 + np.arange(len(block)) % 2,
            )
        fences = keys[np.maximum(np.arange(1, shares) * len(keys) // shares, 1)]
        return lambda block: np.searchsorted(fences, block[:, 0], side="right")

    def sort(share: Scan) -> Ints:
        block = np.concatenate(list(share))
        return block.take(np.ascontiguousarray(block[:, 0]).argsort(), axis=0)

    limit = max(4, min(workspace.work_bytes // (128 * workspace.tasks), 1 << 18))
    return workspace.map(sort, divide(workspace, pairs, limit, plan))


def ordered_words(values: Array) -> Array:
    """Floats as unsigned words that sort in the same order."""
    bits = (values + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
    return (bits ^ ((bits >> 63) | np.int64(-1 << 63))).view(np.uint64)
