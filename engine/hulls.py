"""Each cluster's convex hull, for any number of clusters of any size."""

from collections.abc import Iterable, Iterator

import numpy as np
import shapely

from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.blocks import Block
from shoal.engine.features import Space
from shoal.engine.labels import NOISE, Labels, part_of
from shoal.engine.rulers.shapes import load
from shoal.engine.shuffle import sort_records
from shoal.engine.spill import rebatched
from shoal.engine.workspace import Workspace

_BATCH_VERTICES = 1 << 16


def hulls_of(
    workspace: Workspace, space: Space, blocks: Iterable[Block], labels: Labels
) -> Iterator[tuple[Ints, list[bytes]]]:
    """Ascending parts and their WKB. On the globe, one may run on past longitude 180."""

    def outlines() -> Iterator[Array]:
        start = 0
        for block in blocks:
            parts, start = part_of(labels.codes.read(start, len(block))), start + len(block)
            values, parts = space.filled(block.values)[parts > NOISE], parts[parts > NOISE]
            if not len(parts):
                continue
            if space.shelf is not None:
                shapes = load(space.shelf, values[:, space.handle])
                values, owners = shapely.get_coordinates(shapes, return_index=True)
                parts = parts[owners]
            order = parts.argsort(kind="stable")
            yield _as_words(*_hulls(space, parts[order], values[order, :2]), start)

    held = np.empty((0, 5), np.uint64)
    for words in rebatched(sort_records(workspace, outlines()), _BATCH_VERTICES):
        parts, hulls = _from_words(space, np.concatenate([held, words]))
        held = _as_words(parts[-1:], hulls[-1:], 0)
        if len(parts) > 1:
            yield parts[:-1], shapely.to_wkb(hulls[:-1]).tolist()
    if len(held):
        parts, hulls = _from_words(space, held)
        yield parts, shapely.to_wkb(hulls).tolist()


def _hulls(space: Space, parts: Ints, vertices: Floats) -> tuple[Ints, Array]:
    distinct, firsts, owners = np.unique(parts, return_index=True, return_inverse=True)
    if space.on_globe:
        vertices[:, 0] -= 360 * np.round((vertices[:, 0] - vertices[firsts[owners], 0]) / 360)
        wests = np.minimum.reduceat(vertices[:, 0], firsts)
        vertices[:, 0] -= 360 * np.floor((wests + 180) / 360)[owners]
    lines = shapely.linestrings(  # which need two vertices, and are quicker made than points
        np.insert(vertices, firsts, vertices[firsts], axis=0),
        indices=np.insert(owners, firsts, owners[firsts]),
    )
    return distinct, np.asarray(shapely.normalize(shapely.convex_hull(lines)))


def _as_words(parts: Ints, hulls: Array, batch: int) -> Array:
    """For each vertex: the part, two numbers that tell it from all others, and its coordinates."""
    vertices, owners = shapely.get_coordinates(hulls, return_index=True)
    columns = (
        parts[owners],
        np.full(len(owners), batch),
        np.arange(len(owners)),
        vertices.view(np.int64),
    )
    return np.column_stack(columns).view(np.uint64)


def _from_words(space: Space, words: Array) -> tuple[Ints, Array]:
    return _hulls(space, words[:, 0].astype(np.int64), words[:, 3:].copy().view(np.float64))
