"""A sketch of a district's core rows, from which long ways round can be proved without its pages.

A *piece* is a set of core rows that is connected inside the district. Its *portals* are its
outermost few rows on each side: those that are likeliest to have neighbours in the next district.
Linking portals never joins what is apart, but may miss a link that rows would show.
"""

import numpy as np

from shoal.engine.access import Rows
from shoal.engine.arrays import Floats, Ints
from shoal.engine.density import Density, linked
from shoal.engine.disjoint_set import number_sets
from shoal.engine.jit import kernel
from shoal.engine.workspace import Workspace

_PER_SIDE = 8
_LEAST_PIECE = 16  # rows


def portals(workspace: Workspace, density: Density, core: Rows, axes: Ints) -> tuple[Ints, Ints]:
    """Which of a district's core rows are portals on the sides of `axes`, and their pieces."""
    if len(core.points) < _LEAST_PIECE:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    index = density.index(workspace, core, core.points)
    units, sets = linked(index)
    number_sets(sets)
    pieces = np.empty_like(units)
    pieces[index.order] = sets[units]
    is_large = np.bincount(pieces) >= _LEAST_PIECE
    places = np.where(is_large, is_large.cumsum() - 1, -1)[pieces]
    shape = int(is_large.sum()), 2 * len(axes), _PER_SIDE
    rows, depths = np.empty(shape, np.int64), np.full(shape, np.inf)
    _outermost(core.points, axes, places, depths, rows)
    rows = np.unique(rows[depths < np.inf])
    return rows, pieces[rows]


@kernel
def _outermost(points: Floats, axes: Ints, pieces: Ints, depths: Floats, rows: Ints) -> None:
    """Keep each side's rows in the order of their depths."""
    for row, piece in enumerate(pieces):
        for side in range(2 * len(axes) if piece >= 0 else 0):
            depth, at = points[row, axes[side // 2]] * (1 - side % 2 * 2), _PER_SIDE
            while at and depth < depths[piece, side, at - 1]:
                at -= 1
                if at + 1 < _PER_SIDE:
                    depths[piece, side, at + 1] = depths[piece, side, at]
                    rows[piece, side, at + 1] = rows[piece, side, at]
            if at < _PER_SIDE:
                depths[piece, side, at], rows[piece, side, at] = depth, row
