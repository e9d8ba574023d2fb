"""The ids that users see: by falling size on a first run, and kept from run to run after that."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, Mask
from shoal.engine.box_tree import BoxTree
from shoal.engine.jit import kernel
from shoal.engine.labels import Labels
from shoal.engine.metrics import GROUP_GAP, ball
from shoal.engine.shuffle import ordered_words, sort_records
from shoal.engine.spill import Spool, Vector, rebatched
from shoal.engine.workspace import Workspace

_SHARES_KEYS, _PAIRED = 1, 2
_MOST_ROUNDS = 4
_NONE = 0, -1
_TOP = np.int64(2**63 - 1)


class Event(NamedTuple):
    """A split is a new cluster's, from the `other`; a merge is an old one's, into the `other`."""

    event: str
    cluster: int
    other: int
    size: int


def position_of(records: Array) -> Floats:
    """Where clusters lie, as rows of: the group, the centre, the low corner, the high corner."""
    groups = records["group"] * GROUP_GAP
    return np.column_stack([groups, records["centre"], records["low"], records["high"]])


def ids_of(parts: Ints, ids: Vector) -> Ints:
    """Noise and skipped rows keep their negative numbers."""
    found, members = parts.copy(), np.flatnonzero(parts >= 0)
    found[members] = ids.take(parts[members])
    return found


def lowest_ids(workspace: Workspace, labels: Labels, ids: Vector) -> Vector:
    """Of each part that rows have: its cluster's, or the lowest of its clusters'."""
    if labels.members is None:
        return ids
    lowest = Vector(workspace, labels.members.rows)
    for pairs in labels.members:  # a block has all the pairs of its parts, in order
        parts, firsts = np.unique(pairs[:, 0], return_index=True)
        lowest.put(parts, np.minimum.reduceat(ids.take(pairs[:, 1]), firsts))
    return lowest


class Numbering:
    """Gives each part an id. Pair with the last run's clusters first, then `finish`.

    `next_id` is above every id ever given, so a retired id never comes back.
    """

    def __init__(self, workspace: Workspace, records: Spool[Array], parts: int, next_id: int):
        self.next_id = next_id
        self._workspace, self._records = workspace, records
        self._ranked: Spool[Ints] = Spool(workspace)
        for words in sort_records(workspace, map(_rank_words, records)):
            self._ranked.append(words[:, -1].astype(np.int64))
        self._ids = Vector(workspace, parts)
        self._new, self._old = Vector(workspace, parts, "u1"), Vector(workspace, next_id, "u1")
        self._ranks: Vector | None = None
        self._first_new, self._overlaps = next_id, Spool[Ints](workspace)

    def pair_by_keys(self, overlaps: Iterable[Ints]) -> None:
        """Pair greedily by most shared keys, given blocks of (old id, part, shared keys)."""

        def candidates() -> Iterator[Ints]:
            for block in rebatched(overlaps, self._workspace.batch_rows):
                old, parts, shared = block.T
                self._overlaps.append(block)
                self._old.put(old, np.full(len(old), _SHARES_KEYS))
                self._new.put(parts, np.full(len(parts), _SHARES_KEYS))
                yield np.column_stack([_TOP - shared, old, self._rank_of(parts), parts])

        self._pair(candidates())

    def pair_by_position(self, old: Iterable[Floats]) -> None:
        """Pair clusters that share no key with any other, given blocks of (old id, position).

        Each asks for the nearest old one, and gets it if their extents meet, closest pairs first.
        One that loses to another asks again, a few times.
        """
        spool = Spool.of(self._workspace, _unmarked(old, self._old))
        for _ in range(_MOST_ROUNDS if spool.rows else 0):
            if not self._pair(self._nearest(spool)):
                break

    def finish(self) -> Vector:
        """Number the unpaired parts by rank, and return each part's id."""
        for parts in rebatched(self._ranked, self._workspace.batch_rows):
            fresh = parts[self._new.take(parts) != _PAIRED]
            self._ids.put(fresh, self.next_id + np.arange(len(fresh)))
            self.next_id += len(fresh)
        return self._ids

    def events(self, old: Iterable[Ints], most: int) -> list[Event]:
        """After `finish`, what befell the largest clusters, given blocks of (old id, size)."""
        ended = (block[self._old.take(block[:, 0]) != _PAIRED] for block in old)
        numbered = (np.column_stack([self._ids.take(r["part"]), r["size"]]) for r in self._records)
        begun = (block[block[:, 0] >= self._first_new] for block in numbered)
        largest = np.empty((0, 2), np.int64)
        for block in chain(ended, begun):
            largest = np.concatenate([largest, block])
            largest = largest[np.lexsort([largest[:, 0], -largest[:, 1]])[:most]]
        partners: dict[int, tuple[int, int]] = {}  # whom each shares most keys with
        for block in self._overlaps:
            both = np.column_stack([block[:, 0], self._ids.take(block[:, 1]), block[:, 2]])
            both = np.concatenate([both, both[:, [1, 0, 2]]])
            for own, other, shared in both[np.isin(both[:, 0], largest[:, 0])].tolist():
                partners[own] = min(partners.get(own, (0, 0)), (-shared, other))
        kinds = ("death", "merge"), ("birth", "split")
        return [
            Event(
                kinds[own >= self._first_new][own in partners], own, partners.get(own, _NONE)[1], n
            )
            for own, n in largest.tolist()
        ]

    def _rank_of(self, parts: Ints) -> Ints:
        if self._ranks is None:
            self._ranks, rank = Vector(self._workspace, len(self._ids)), 0
            for ranked in rebatched(self._ranked, self._workspace.batch_rows):
                self._ranks.put(ranked, rank + np.arange(len(ranked)))
                rank += len(ranked)
        return self._ranks.take(parts)

    def _pair(self, candidates: Iterable[Ints]) -> int:
        """Accept (cost, old id, rank, part) rows in sorted order while both sides are free."""
        count = 0
        for words in sort_records(self._workspace, candidates):
            old, parts = words[:, 1].astype(np.int64), words[:, 3].astype(np.int64)
            free = (self._old.take(old) != _PAIRED) & (self._new.take(parts) != _PAIRED)
            old, parts = old[free], parts[free]
            left, right = (np.unique(side, return_inverse=True)[1] for side in (old, parts))
            chosen, left_taken, right_taken = np.zeros((3, len(old)), bool)
            _first_come(left, right, left_taken, right_taken, chosen)
            old, parts = old[chosen], parts[chosen]
            self._old.put(old, np.full(len(old), _PAIRED))
            self._new.put(parts, np.full(len(parts), _PAIRED))
            self._ids.put(parts, old)
            count += len(old)
        return count

    def _nearest(self, old: Spool[Floats]) -> Iterator[Ints]:
        """Candidates that match each free new cluster with the nearest free old one."""
        workspace, width = self._workspace, next(iter(old)).shape[1]
        size = max(1, workspace.work_bytes // (128 * width))
        anywhere = ball(np.inf, GROUP_GAP / 2)
        located = (np.column_stack([r["part"], position_of(r)]) for r in self._records)
        for new in rebatched(_unmarked(located, self._new), size):
            tree = BoxTree(workspace, anywhere, new[:, 1:].copy())
            new = new[tree.order]
            best, least = np.zeros_like(new), np.full(len(new), np.inf)
            for rivals in rebatched(_unmarked(old, self._old), size):
                others = tree.alike(rivals[:, 1:].copy())
                nearest = tree.nearest(others)
                rivals = rivals[others.order[nearest]]
                gaps = np.where(nearest < 0, np.inf, np.abs(rivals - new)[:, 1:].max(axis=1))
                better = (gaps < least) | ((gaps == least) & _precedes(rivals[:, 1:], best[:, 1:]))
                best[better], least[better] = rivals[better], gaps[better]
            (_, low, high), (_, old_low, old_high) = (np.hsplit(m[:, 2:], 3) for m in (new, best))
            meet = (least < np.inf) & ((low <= old_high) & (old_low <= high)).all(axis=1)
            ids, parts = best[meet, 0].astype(np.int64), new[meet, 0].astype(np.int64)
            yield np.column_stack([least[meet].view(np.int64), ids, self._rank_of(parts), parts])


def _unmarked(blocks: Iterable[Floats], marks: Vector) -> Iterator[Floats]:
    """The rows whose first column names a cluster that is free and shares no key."""
    for block in blocks:
        free = marks.take(block[:, 0].astype(np.int64)) == 0
        if free.any():
            yield block[free]


def _precedes(a: Floats, b: Floats) -> Mask:
    """Lexicographic order, row by row: the tie rule within a tree, applied between trees."""
    first_difference = (a != b).argmax(axis=1)
    return np.asarray((a < b)[np.arange(len(a)), first_difference])


def _rank_words(records: Array) -> Array:
    """Words that sort by falling size, then by smallest coordinates, then by group."""
    size, group, part = (records[name].astype(np.uint64) for name in ("size", "group", "part"))
    return np.column_stack([~size, ordered_words(records["least"]), group, part])


@kernel
def _first_come(left: Ints, right: Ints, left_taken: Mask, right_taken: Mask, chosen: Mask) -> None:
    for i in range(len(left)):
        if not (left_taken[left[i]] or right_taken[right[i]]):
            chosen[i] = left_taken[left[i]] = right_taken[right[i]] = True
