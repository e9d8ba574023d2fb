"""Handing a method one group's rows at a time, for any number of groups of any size.

Rows are dealt by the bits of their group's digest until a share fits in memory or is one group.
So groups come in the order of their digests, and each keeps its rows in source order.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, pairwise
from operator import itemgetter

import numpy as np

from shoal.engine.arrays import Array, Ints
from shoal.engine.distinct import numbers_of
from shoal.engine.errors import InputError
from shoal.engine.scans import Later, changed, kept, results
from shoal.engine.shuffle import Scan, deal
from shoal.engine.slabs import UNWEIGHTED, Slab, Slabs
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace

type Keyed = tuple[Slab, Array | None]  # rows, and the digest of each one's group

MOST_GROUPS = 1_000_000

_DIGEST, _NUMBER, _KEY, _POINT = slice(0, 2), 2, 3, 4  # the words of a packed row; then any weight


def each_group(task: Task) -> Iterator[tuple[bytes, Slabs]]:
    """Each group's digest and usable rows. A source with no groups is one, with no digest."""
    workspace, axes = task.workspace, task.space.axes
    if task.space.grouped:
        for share, is_one in _shares(task):
            yield from _groups(workspace, axes - 1, share, is_one)
        return
    slabs = changed(task.source.keyed(), itemgetter(0))
    if (rows := Slabs(workspace, slabs, axes, task.source.rows)).rows:
        yield b"", rows


def over_groups[Known, Result](
    task: Task, find: Callable[[bytes], Known], work: Callable[[bytes, Slabs, Known], Result]
) -> Iterator[Result]:
    """`work` of each group, with what `find` gives here for its digest.

    A crew takes a large group's slabs together, and gives each worker whole small groups.
    """
    workspace, crew, axes = task.workspace, task.workspace.crew, task.space.axes - 1
    if crew is None or not task.space.grouped:
        yield from (work(group, rows, find(group)) for group, rows in each_group(task))
        return

    def afar(share: Scan, is_one: bool, known: dict[bytes, Known]) -> list[Result]:
        return [work(g, rows, known[g]) for g, rows in _groups(workspace, axes, share, is_one)]

    def digests(share: Scan) -> list[bytes]:
        return sorted({bytes(d) for block in share for d in _digests(_distinct(block))})

    for is_large, run in groupby(_shares(task), lambda each: each[0].rows > _most_rows(task)):
        shares = list(run)
        if is_large:
            groups = chain.from_iterable(_groups(workspace, axes, *each) for each in shares)
            yield from (work(group, rows, find(group)) for group, rows in groups)
            continue
        listed = list(results(crew, (Later(digests, share) for share, _ in shares)))
        works = (
            Later(afar, *share, {group: find(group) for group in own})
            for share, own in zip(shares, listed, strict=True)
        )
        yield from chain.from_iterable(results(crew, works))


def _most_rows(task: Task) -> int:
    return max(1, task.workspace.work_bytes // (64 * (task.space.axes + _POINT)))


def _shares(task: Task) -> Iterator[tuple[Scan, bool]]:
    """Packed rows, and whether they are known to be one group. If not, they fit in memory."""
    workspace = task.workspace
    limit = min(_most_rows(task), -(-task.source.rows // workspace.shares))

    def within(scan: Scan, digit: int) -> Iterator[tuple[Scan, bool]]:
        if scan.rows <= limit:
            yield scan, False
            return
        first = _first_digest(scan)
        if all(changed(scan, lambda block: (_digests(block) == first).all())):
            yield scan, True
            return
        byte, shift = digit // 2, 4 * (1 - digit % 2)
        shares = deal(workspace, scan, lambda words: _digests(words)[:, byte] >> shift & 15)
        del scan
        while shares:
            yield from within(shares.pop()[1], digit + 1)

    packed = kept(workspace, changed(task.source.keyed(), lambda block: _packed(*block)))
    if packed.rows > MOST_GROUPS:
        _check_count(packed)
    return within(packed, 0) if packed.rows else iter(())


def _check_count(packed: Scan) -> None:
    def merged(held: list[Ints]) -> Ints:
        if len(found := _distinct(np.concatenate(held))) > MOST_GROUPS:
            raise InputError(
                f"this method fits each group by itself, and takes at most {MOST_GROUPS:,} of "
                "them; is --group-by a key?"
            )
        return found

    held: list[Ints] = []
    for found in changed(packed, _distinct):
        held.append(found)
        if sum(map(len, held)) > 1.25 * MOST_GROUPS:
            held = [merged(held)]
    merged(held)


def _distinct(words: Ints) -> Ints:
    """The digests of packed rows, each once."""
    digests = np.ascontiguousarray(words[:, _DIGEST])
    return digests[numbers_of(digests)[1]]


def _groups(
    workspace: Workspace, axes: int, share: Scan, is_one: bool
) -> Iterator[tuple[bytes, Slabs]]:
    def group(words: Iterable[Ints], rows: int) -> tuple[bytes, Slabs]:
        slabs = Slabs(workspace, changed(words, lambda block: _unpacked(block, axes)), axes, rows)
        return _first_digest(words).tobytes(), slabs

    if is_one:
        yield group(share, share.rows)
        return
    words = np.concatenate(list(share))
    words = words[np.lexsort(_digests(words).view(">u8").T[::-1])]
    edges = np.flatnonzero((words[1:, _DIGEST] != words[:-1, _DIGEST]).any(axis=1)) + 1
    for start, end in pairwise([0, *edges.tolist(), len(words)]):
        yield group([words[start:end]], end - start)


def _first_digest(words: Iterable[Ints]) -> Array:
    return next(iter(changed(words, lambda block: _digests(block[:1]))))


def _digests(words: Ints) -> Array:
    return words[:, _DIGEST].astype("<i8").view(np.uint8)


def _packed(slab: Slab, digests: Array | None) -> Ints:
    assert digests is not None
    floats = [slab.points, slab.weights] if len(slab.weights) else [slab.points]
    return np.column_stack([digests, slab.numbers, slab.keys, *(f.view(np.int64) for f in floats)])


def _unpacked(words: Ints, axes: int) -> Slab:
    floats = words[:, _POINT:].view(np.float64)
    weights = floats[:, axes].copy() if floats.shape[1] > axes else UNWEIGHTED
    return Slab(floats[:, :axes].copy(), weights, words[:, _NUMBER].copy(), words[:, _KEY].copy())
