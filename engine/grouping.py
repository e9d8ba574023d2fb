"""Handing a method one group's rows at a time, for any number of groups of any size.

Rows are dealt by the bits of their group's digest until a share fits in memory or is one group.
So groups come in the order of their digests, and each keeps its rows in source order.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from shoal.engine.arrays import Array, Ints
from shoal.engine.shuffle import Scan, deal
from shoal.engine.slabs import UNWEIGHTED, Slab, Slabs
from shoal.engine.spill import Spool
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace

Keyed = tuple[Slab, Array | None]  # rows, and the digest of each one's group

_DIGEST, _NUMBER, _KEY, _POINT = slice(0, 2), 2, 3, 4  # the words of a packed row; then any weight


def each_group(task: Task) -> Iterator[tuple[bytes, Slabs]]:
    """Each group's digest and usable rows. A source with no groups is one, with no digest."""
    workspace, blocks, axes = task.workspace, task.source.keyed(), task.space.axes
    if task.space.grouped:
        yield from _groups(workspace, blocks, axes - 1)
    elif (rows := Slabs(workspace, (slab for slab, _ in blocks), axes, task.source.rows)).rows:
        yield b"", rows


def _groups(
    workspace: Workspace, blocks: Iterable[Keyed], axes: int
) -> Iterator[tuple[bytes, Slabs]]:
    limit = max(1, workspace.work_bytes // (64 * (axes + _POINT + 1)))

    def within(scan: Scan, digit: int) -> Iterator[tuple[bytes, Slabs]]:
        if scan.rows <= limit:
            words = np.concatenate(list(scan))
            words = words[np.lexsort(_digests(words).view(">u8").T[::-1])]
            edges = np.flatnonzero((words[1:, _DIGEST] != words[:-1, _DIGEST]).any(axis=1)) + 1
            for start, end in pairwise([0, *edges.tolist(), len(words)]):
                yield group([words[start:end]], end - start)
            return
        first = next(iter(scan))[0, _DIGEST].copy()
        if all((block[:, _DIGEST] == first).all() for block in scan):
            yield group(scan, scan.rows)
            return
        byte, shift = digit // 2, 4 * (1 - digit % 2)
        shares = deal(workspace, scan, lambda words: _digests(words)[:, byte] >> shift & 15)
        del scan
        while shares:
            yield from within(shares.pop()[1], digit + 1)

    def group(words: Iterable[Ints], rows: int) -> tuple[bytes, Slabs]:
        slabs = Slabs(workspace, (_unpacked(block, axes) for block in words), axes, rows)
        return _digests(next(iter(words))[:1]).tobytes(), slabs

    packed = Spool.of(workspace, (_packed(*block) for block in blocks))
    return within(packed, 0) if packed.rows else iter(())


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
