"""The nodes of a CF-tree, and the kernels that change them.

An *entry* is a clustering feature as BETULA keeps it (Lang and Schubert 2020): a mean, a weight,
and the weighted squares about the mean. A node is one row of float64, with `width` places:

    axes x width  the entries' means, axis by axis; infinity in an unused place
    width         their weights
    width         their squares
    width         their children's numbers; unused in a leaf
    8             the count of entries; the next leaf, or -1; then zeros

All leaves are at one depth, and node 0 is the first of them.
"""

import math
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.lanes import NARROW, fused, if_less, load_narrow, store
from shoal.engine.nearest import closest
from shoal.engine.slabs import weight_at

WEIGHT, SQUARES, CHILD = -3, -2, -1  # in an entry, after its mean
HEADER, COUNT, NEXT = 8, -8, -7
ROOT, NODES, HEIGHT, ENTRIES, FREE, MISSING, CLOCK = range(7)

_PLACES = np.arange(NARROW, dtype=float)


class Shape(NamedTuple):
    axes: int
    width: int
    branching: int
    capacity: int  # of a leaf
    on_diameter: bool


class Frames(NamedTuple):
    """The nodes that are in memory."""

    nodes: Floats
    frame_of: Ints  # for each node; -1 if it is not here
    node_in: Ints
    used: Ints  # when each frame was last
    free: Ints  # the first `state[FREE]` are
    state: Ints
    path: Ints  # [level, 2]: the frames and places that lead to the row at hand
    gaps: Floats  # and its squared distances from those entries
    loose: Floats  # [entry, axes + 3]: those of a node that splits; last, one on its way in


def leaf_means(nodes: Floats, axes: int) -> Floats:
    """Those of the leaf entries of a whole tree."""
    leaves = nodes[np.append(0, nodes[nodes[:, NEXT] >= 0, NEXT]).astype(int)]
    means = leaves[:, :-HEADER].reshape(len(leaves), axes + 3, -1)[:, :axes].transpose(0, 2, 1)
    return np.asarray(means[np.isfinite(means[:, :, 0])])


@inline
def _size(shape: Shape, weight: float, squares: float) -> float:
    """The square of an entry's radius or diameter."""
    if shape.on_diameter:
        return 2 * squares / max(weight - 1, 1e-300)
    return squares / weight


@kernel
def insert(
    shape: Shape, frames: Frames, points: Floats, weights: Floats, squares: Floats, start: int,
    threshold: float, limit: int,
) -> int:  # fmt: skip
    """Add rows or entries from `start`, and return where it stopped.

    It stops at a node that is not in memory, when frames run low, and past `limit` entries.
    """
    state, path, gaps, nodes = frames.state, frames.path, frames.gaps, frames.nodes
    axes, width, bound = shape.axes, shape.width, threshold * threshold
    for row in range(start, len(points)):
        point, weight = points[row], weight_at(weights, row)
        own = squares[row] if len(squares) else 0.0
        if state[FREE] <= state[HEIGHT] or state[ENTRIES] > limit:
            return row
        if weight == 0:
            continue
        node, leaf = state[ROOT], state[HEIGHT] - 1
        for level in range(leaf + 1):
            frame = frames.frame_of[node]
            if frame < 0:
                state[MISSING] = node
                return row
            frames.used[frame] = state[CLOCK] + row
            place, gaps[level] = closest(nodes[frame], width, point)
            path[level, 0], path[level, 1] = frame, place
            node = int(nodes[frame, (axes + 2) * width + place])
        for level in range(leaf + 1):
            record, place = nodes[path[level, 0]], path[level, 1]
            entry = record[place:]
            before = entry[axes * width]
            share = weight / (before + weight)
            merged = entry[(axes + 1) * width] + own + gaps[level] * before * share
            if level == leaf and not _size(shape, before + weight, merged) <= bound:
                _add_entry(shape, frames, point, weight, own)
                break
            entry[axes * width], entry[(axes + 1) * width] = before + weight, merged
            # A whole vector is stored, since the next row's load would wait for a part of one.
            others, at = abs(load_narrow(_PLACES, 0) - place % NARROW), place & -NARROW
            for axis in range(axes):
                means = load_narrow(record, axis * width + at)
                moved = fused(means - point[axis], -share, means)
                store(record, axis * width + at, if_less(others, 0.5, moved, means))
    return len(points)


@kernel
def _add_entry(shape: Shape, frames: Frames, point: Floats, weight: float, squares: float) -> None:
    """To the leaf on the path. Each node that overflows hands a new entry to its parent."""
    state, nodes, entry = frames.state, frames.nodes, frames.loose[-1]
    for axis in range(shape.axes):
        entry[axis] = point[axis]
    entry[WEIGHT], entry[SQUARES], entry[CHILD] = weight, squares, 0
    state[ENTRIES] += 1
    leaf = state[HEIGHT] - 1
    for level in range(leaf, -1, -1):
        frame = frames.path[level, 0]
        if nodes[frame, COUNT] < (shape.capacity if level == leaf else shape.branching):
            _append(shape, nodes[frame], entry)
            return
        other = new_node(shape, frames)
        _split(shape, nodes[frame], nodes[other], frames.loose)
        if level == leaf:
            nodes[other, NEXT], nodes[frame, NEXT] = nodes[frame, NEXT], frames.node_in[other]
        _summarise(shape, nodes[frame], frames.node_in[frame], entry)
        if level:
            _put(shape, nodes[frames.path[level - 1, 0]], frames.path[level - 1, 1], entry)
        else:
            top = new_node(shape, frames)
            state[ROOT], state[HEIGHT] = frames.node_in[top], state[HEIGHT] + 1
            _append(shape, nodes[top], entry)
        _summarise(shape, nodes[other], frames.node_in[other], entry)
    _append(shape, nodes[frames.frame_of[state[ROOT]]], entry)


@kernel
def new_node(shape: Shape, frames: Frames) -> int:
    """Returns its frame."""
    state = frames.state
    state[FREE] -= 1
    frame: int = frames.free[state[FREE]]
    frames.frame_of[state[NODES]], frames.node_in[frame] = frame, state[NODES]
    frames.used[frame] = frames.used[frames.path[0, 0]]
    state[NODES] += 1
    _empty(shape, frames.nodes[frame])
    frames.nodes[frame, NEXT] = -1
    return frame


@inline
def _empty(shape: Shape, node: Floats) -> None:
    for at in range(len(node) + COUNT + 1):
        node[at] = math.inf if at < shape.axes * shape.width else 0


@inline
def _put(shape: Shape, node: Floats, place: int, entry: Floats) -> None:
    for field, value in enumerate(entry):
        node[field * shape.width + place] = value


@inline
def _append(shape: Shape, node: Floats, entry: Floats) -> None:
    _put(shape, node, int(node[COUNT]), entry)
    node[COUNT] += 1


@inline
def _apart(a: Floats, b: Floats) -> float:
    total = 0.0
    for axis in range(len(a) + WEIGHT):
        total += (a[axis] - b[axis]) ** 2
    return total


@inline
def _split(shape: Shape, node: Floats, other: Floats, loose: Floats) -> None:
    """The farthest pair of entries part, and the rest follow the nearer of them."""
    count, farthest, first, second = int(node[COUNT]), -1.0, 0, 1
    for field in range(loose.shape[1]):
        for place in range(count):
            loose[place, field] = node[field * shape.width + place]
        loose[count, field] = loose[-1, field]
    for a in range(count):
        for b in range(a + 1, count + 1):
            total = _apart(loose[a], loose[b])
            if total > farthest:
                farthest, first, second = total, a, b
    _empty(shape, node)
    for place, entry in enumerate(loose[: count + 1]):
        leaves = place == second or _apart(entry, loose[second]) < _apart(entry, loose[first])
        if leaves:
            _append(shape, other, entry)
        else:
            _append(shape, node, entry)


@inline
def _summarise(shape: Shape, node: Floats, number: int, entry: Floats) -> None:
    """The entry that stands for a node in its parent."""
    axes, width = shape.axes, shape.width
    for field in range(len(entry)):
        entry[field] = node[field * width]
    for place in range(1, int(node[COUNT])):
        before, weight, total = entry[WEIGHT], node[axes * width + place], 0.0
        share = weight / (before + weight)
        for axis in range(axes):
            gap = node[axis * width + place] - entry[axis]
            entry[axis], total = entry[axis] + gap * share, total + gap * gap
        entry[WEIGHT] += weight
        entry[SQUARES] += node[(axes + 1) * width + place] + total * before * share
    entry[CHILD] = number


@kernel
def read_leaves(shape: Shape, leaves: Floats, entries: Floats) -> int:
    """Copy their entries out, and count them.

    In place of a child, each gets the threshold at which it could merge with one in its leaf.
    """
    count = 0
    for leaf in leaves:
        own = entries[count : count + int(leaf[COUNT])]
        count += len(own)
        for place, entry in enumerate(own):
            for field in range(len(entry)):
                entry[field] = leaf[field * shape.width + place]
            entry[CHILD] = math.inf
            for other in own[:place]:
                weight = entry[WEIGHT] + other[WEIGHT]
                added = _apart(entry, other) * entry[WEIGHT] * (other[WEIGHT] / weight)
                size = _size(shape, weight, entry[SQUARES] + other[SQUARES] + added)
                entry[CHILD], other[CHILD] = min(entry[CHILD], size), min(other[CHILD], size)
        for entry in own:
            entry[CHILD] = math.sqrt(entry[CHILD])
    return count
