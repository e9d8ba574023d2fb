"""One record per cluster: its size, centre and extent, in the columns' own units.

Rows are added one at a time in source order, so the sums are the same under any budget.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, spans
from shoal.engine.blocks import Block
from shoal.engine.features import Space, degrees_of, unit_vectors
from shoal.engine.jit import inline, kernel
from shoal.engine.labels import CORE, NEW_LOCATION, NOISE, SKIPPED, Labels, code_of, part_of
from shoal.engine.scans import changed, fold, placed
from shoal.engine.shuffle import by_range
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace

_SIZE, _CORE_ROWS, _LOCATIONS, _FIRST_ROW, _GROUP = range(5)
_REPEATED_VALUES = 1 << 16
_MOST_SENT_PARTS = 1 << 16


def record_type(features: int) -> np.dtype[np.void]:
    """A cluster's record. Every field is made of 8-byte words.

    On the globe, `pull` is the weighted sum of its rows' unit vectors.
    """
    counts = [(name, "i8") for name in ("first_row", "part", "size", "core_rows", "locations")]
    points = [(name, "f8", (features,)) for name in ("least", "centre", "low", "high")]
    return np.dtype([*counts, ("group", "i8"), ("weight", "f8"), ("pull", "f8", (3,)), *points])


@dataclass
class Summary:
    """`least` is a cluster's lexicographically smallest row; `group`, 52 bits of its digest."""

    records: Spool[Array]
    noise: int = 0
    skipped: int = 0


class _Members(NamedTuple):
    codes: Ints
    first_row: int
    numbers: Ints  # empty if they run on from `first_row`
    groups: Ints  # this and the weights are empty when the source has none
    weights: Floats
    values: Floats
    places: Ints = np.empty(0, np.int64)  # the row that each code is for, if not one each


class _Sums(NamedTuple):
    """One row per part of a range."""

    counts: Ints
    least: Floats
    low: Floats
    high: Floats
    first: Floats  # the first row; sums are of offsets from it, which keeps their digits
    offsets: Floats
    weights: Floats
    present: Floats  # the weight on each axis, where values may be missing; else empty


def summarise(
    workspace: Workspace,
    space: Space,
    blocks: Iterable[Block],
    labels: Labels,
    *,
    shapes: bool = True,
) -> Summary:
    """Scan the blocks that were labelled. Without `shapes`, centres and extents are left out."""
    summary = Summary(Spool(workspace))
    span = max(1, workspace.work_bytes // (128 * space.features + 256))
    span = min(span, _MOST_SENT_PARTS) if workspace.crew else span
    for _, codes in labels.codes.windows():
        summary.noise += int(np.count_nonzero(part_of(codes) == NOISE))
        summary.skipped += int(np.count_nonzero(codes < code_of(NOISE)))
    members = placed(blocks, partial(_members, space), labels.codes)
    if labels.members is not None:
        members = _repeated(workspace, members, labels.members)
    shares: Iterable[tuple[int, Iterable[_Members]]] = [(0, members)]
    if labels.parts > span:
        ranges = by_range(workspace, changed(members, _packed), 0, labels.parts, span)
        shares = ((start, changed(rows, _unpacked)) for start, rows in ranges)
    for start, share in shares:
        sums = _summed(space, share, start, min(span, labels.parts - start), shapes=shapes)
        step = max(1, workspace.block_bytes // record_type(space.features).itemsize)
        present = np.flatnonzero(sums.counts[:, _SIZE])
        for at in range(0, len(present), step):
            summary.records.append(_records(space, sums, present[at : at + step], start))
    return summary


def _repeated(
    workspace: Workspace, blocks: Iterable[_Members], members: Spool[Ints]
) -> Iterator[_Members]:
    """Where a part is a set of clusters: each row once for each of its clusters."""
    ends, clusters = (Vector(workspace, members.rows + 1) for _ in range(2))
    count = 0
    for pairs in members:
        ends.write(pairs[0, 0] + 1, count + np.bincount(pairs[:, 0] - pairs[0, 0]).cumsum())
        clusters.write(count, pairs[:, 1])
        count += len(pairs)
    for rows in blocks:
        inside = np.flatnonzero(part_of(rows.codes) > NOISE)
        first, last = (ends.take(part_of(rows.codes[inside]) + end) for end in (0, 1))
        shares = (last - first).cumsum() * rows.values.shape[1] // _REPEATED_VALUES
        for some in np.split(np.arange(len(inside)), np.flatnonzero(np.diff(shares)) + 1):
            own = inside[some].repeat(last[some] - first[some])
            codes = code_of(clusters.take(spans(first[some], last[some])))
            yield rows._replace(codes=codes, places=own)


def records_of(space: Space, block: Block, codes: Ints, numbers: Ints, parts: int) -> Array:
    """The records of a block in which every part has a row. `numbers` name its rows."""
    rows = _Members(codes, 0, numbers, *_groups_and_weights(block), space.summarised(block.values))
    return _records(space, _summed(space, [rows], 0, parts, shapes=True), np.arange(parts), 0)


def merged(space: Space, records: Array, parts: Ints) -> Array:
    """A record for each of the distinct `parts`, ascending, from those of its pieces."""
    order = np.lexsort([*records["least"].T[::-1], parts])
    records, parts = records.take(order), parts[order]
    starts = np.flatnonzero(np.diff(parts, prepend=SKIPPED))
    whole = records[starts]
    whole["part"] = parts[starts]
    for name in ("size", "core_rows", "locations", "weight"):
        whole[name] = np.add.reduceat(records[name], starts)
    whole["low"] = np.minimum.reduceat(records["low"], starts)
    whole["high"] = np.maximum.reduceat(records["high"], starts)
    centres = _summable(space, records["centre"].copy())
    first = centres[starts]
    gaps = (centres - first.repeat(np.diff(starts, append=len(parts)), axis=0)) * records["weight"][
        :, None
    ]
    offsets = np.add.reduceat(gaps, starts)
    if space.on_globe:
        offsets[:, :3] = np.add.reduceat(records["pull"], starts)
        first[:, :3] *= whole["weight"][:, None] == 0
    _centre(space, whole, first, offsets)
    return np.asarray(whole)


def _summed(
    space: Space, members: Iterable[_Members], start: int, size: int, *, shapes: bool
) -> _Sums:
    least, low, high = np.zeros((3, size, space.features))
    first, offsets = np.zeros((2, size, space.features + space.on_globe))
    counts, present = (
        np.zeros((size, 5), np.int64),
        np.zeros((size * (space.metric == "gower"), space.features)),
    )

    def add(sums: _Sums, rows: _Members) -> _Sums:
        _add(rows, _summable(space, rows.values) if shapes else rows.values, shapes, start, sums)
        return sums

    return fold(
        members, add, _Sums(counts, least, low, high, first, offsets, np.zeros(size), present)
    )


def _summable(space: Space, values: Floats) -> Floats:
    """On the globe, the first two features become a unit vector."""
    if not space.on_globe:
        return values
    return (
        np.hstack([unit_vectors(values), values[:, 2:]])
        if space.features > 2
        else unit_vectors(values)
    )


def _groups_and_weights(block: Block) -> tuple[Ints, Floats]:
    return (
        np.empty(0, np.int64) if block.groups is None else block.groups[:, 0] >> 12,
        np.empty(0) if block.weights is None else block.weights,
    )


def _members(space: Space, start: int, block: Block, codes: Ints) -> _Members:
    values = space.summarised(block.values)
    return _Members(codes, start, np.empty(0, np.int64), *_groups_and_weights(block), values)


def _packed(rows: _Members) -> Floats:
    """The rows that are in a cluster, as a matrix led by the part. Floats hold these exactly."""
    inside = np.flatnonzero(part_of(rows.codes) > NOISE)
    codes, own = rows.codes[inside], rows.places[inside] if len(rows.places) else inside
    groups = rows.groups[own] if len(rows.groups) else np.zeros(len(own))
    weights = rows.weights[own] if len(rows.weights) else np.ones(len(own))
    numbers = rows.numbers[own] if len(rows.numbers) else rows.first_row + own
    values = rows.values.take(own, axis=0)
    return np.column_stack([part_of(codes), codes, numbers, groups, weights, values])


def _unpacked(matrix: Floats) -> _Members:
    codes, numbers, groups = (matrix[:, column].astype(np.int64) for column in (1, 2, 3))
    return _Members(codes, 0, numbers, groups, matrix[:, 4].copy(), matrix[:, 5:].copy())


def _records(space: Space, sums: _Sums, present: Ints, start: int) -> Array:
    records = np.empty(len(present), record_type(space.features))
    records["part"] = start + present
    for column, name in enumerate(("size", "core_rows", "locations", "first_row", "group")):
        records[name] = sums.counts[present, column]
    for name in ("least", "low", "high"):
        records[name] = getattr(sums, name)[present]
    records["weight"] = sums.weights[present]
    _centre(space, records, sums.first[present], sums.offsets[present])
    if len(sums.present):
        weights = sums.present[present]
        records["centre"] = sums.first[present] + sums.offsets[present] / np.where(
            weights, weights, 1
        )
        for name in ("centre", "low", "high"):
            records[name][np.isinf(records[name])] = np.nan
    return records


def _centre(space: Space, records: Array, first: Floats, offsets: Floats) -> None:
    """Fill in centres, from weighted sums of offsets from a first point."""
    low, high, weights = records["low"], records["high"], records["weight"]
    centres = first + offsets / np.where(weights > 0, weights, 1)[:, None]
    records["pull"] = centres[:, :3] * weights[:, None] if space.on_globe else 0
    if space.on_globe:
        centres = np.where(
            low == high, low, np.hstack([degrees_of(centres[:, :3]), centres[:, 3:]])
        )
        centres[:, 0] += 360 * ((centres[:, 0] < 0) & (high[:, 0] > 180))
    records["centre"] = centres


@kernel
def _add(rows: _Members, summed: Floats, shapes: bool, start: int, sums: _Sums) -> None:
    values, counts = rows.values, sums.counts
    for place, code in enumerate(rows.codes):
        row = rows.places[place] if len(rows.places) else place
        at = (code >> 2) + SKIPPED - start
        if at < 0:
            continue
        if not counts[at, _SIZE]:
            counts[at, _FIRST_ROW] = (
                rows.numbers[row] if len(rows.numbers) else rows.first_row + row
            )
            counts[at, _GROUP] = rows.groups[row] if len(rows.groups) else 0
            for axis in range(values.shape[1]):
                sums.least[at, axis] = sums.low[at, axis] = sums.high[at, axis] = values[row, axis]
            for axis in range(summed.shape[1]):
                sums.first[at, axis] = summed[row, axis]
        counts[at, _SIZE] += 1
        counts[at, _CORE_ROWS] += code & CORE
        counts[at, _LOCATIONS] += (code & NEW_LOCATION) // NEW_LOCATION
        if values[row, 0] <= sums.least[at, 0]:
            _keep_least(values[row], sums.least[at])
        if not shapes:
            continue
        weight = rows.weights[row] if len(rows.weights) else 1.0
        sums.weights[at] += weight
        if len(sums.present):
            _add_present(values[row], weight, at, sums)
            continue
        for axis in range(values.shape[1]):
            sums.low[at, axis] = min(sums.low[at, axis], values[row, axis])
            sums.high[at, axis] = max(sums.high[at, axis], values[row, axis])
        for axis in range(summed.shape[1]):
            sums.offsets[at, axis] += weight * (summed[row, axis] - sums.first[at, axis])


@inline
def _add_present(values: Floats, weight: float, at: int, sums: _Sums) -> None:
    for axis, value in enumerate(values):
        if value == np.inf:
            continue
        if sums.first[at, axis] == np.inf:
            sums.first[at, axis] = sums.high[at, axis] = value
        sums.low[at, axis] = min(sums.low[at, axis], value)
        sums.high[at, axis] = max(sums.high[at, axis], value)
        sums.present[at, axis] += weight
        sums.offsets[at, axis] += weight * (value - sums.first[at, axis])


@inline
def _keep_least(point: Floats, least: Floats) -> None:
    smaller = False
    for axis in range(len(point)):
        if not smaller and point[axis] > least[axis]:
            return
        smaller |= point[axis] < least[axis]
        least[axis] = point[axis]
