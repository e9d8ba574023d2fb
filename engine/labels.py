"""What an algorithm gives back: one integer code for each source row.

    code = (part + 2) * 4 + NEW_LOCATION + CORE

A *part* is a cluster under a provisional number. Parts need not be consecutive, and their numbers
may vary with the budget; `ids` turns them into the ids that users see. Code 0 is a skipped row.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Array, Floats, Ints, Mask
from shoal.engine.spill import Spool, Vector

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.engine.models import Models


SKIPPED = -2
NOISE = -1

CORE = 1
NEW_LOCATION = 2  # set on exactly one of the rows that share a point
ANCHOR = CORE | NEW_LOCATION
PART_STEP = 4

TREE_NODE = np.dtype(
    [("node", "i8"), ("parent", "i8"), ("height", "f8"), ("size", "f8"), ("part", "i8")]
)
"""A root's parent is -1. `part` is the one part that all the node's rows are in, or SKIPPED."""

type Structure = dict[str, Vector]  # see `nested`


class Extras(NamedTuple):
    """Named columns of floats, side by side in a vector's elements."""

    places: dict[str, int | slice]  # a slice is an array
    values: Vector

    def split(self, matrix: Floats) -> dict[str, Floats]:
        return {name: matrix[:, place] for name, place in self.places.items()}


class Labels(NamedTuple):
    codes: Vector
    parts: int  # more than any part's number
    has_flags: bool = False  # whether the codes mark core rows and new locations
    tree: Callable[[], Iterable[Array]] | None = None  # gives records that begin as TREE_NODE
    structure: Structure | None = None  # what the labels were read from
    measures: Extras | None = None  # of each row
    figures: Extras | None = None  # of each part
    has_medoids: bool = False  # whether CORE marks each part's medoid
    models: Models | None = None  # these label new rows,
    reach: tuple[Any, Any] | None = None  # or the rows marked ANCHOR do, within this eps and p
    radii: Floats | float | None = None  # or the nearest row does, within its part's radius
    members: Spool[Ints] | None = None  # (set, part) pairs, if codes name sets of parts
    facts: Mapping[str, Any] = {}
    warnings: Sequence[str] = ()


def code_of(parts: Any) -> Any:
    """Codes with no flag set."""
    return (parts - SKIPPED) * PART_STEP


def part_of(codes: Ints) -> Ints:
    return (codes >> 2) + SKIPPED


def is_core(codes: Ints) -> Mask:
    return (codes.astype(np.uint8) & CORE).view(bool)


def with_parts(codes: Ints, parts: Ints) -> Ints:
    """The same flags on other parts."""
    return np.asarray(code_of(parts) | (codes & (PART_STEP - 1)))
