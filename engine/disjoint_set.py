"""Union-find that many threads can share without locks.

Invariant: `parent[i] <= i`. So a set's root is its smallest member, whatever the order of unions.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from shoal.engine.arrays import Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.spill import Vector


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _peek(_: Any, array: Any, at: Any) -> Any:
    """Read an element that another thread may be changing."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, args), "monotonic", 8)

    return types.int64(array, types.intp), emit


def _exchange(_: Any, array: Any, at: Any, old: Any, new: Any) -> Any:
    """Replace `old` by `new` atomically; false if the element was no longer `old`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.extract_value(builder.cmpxchg(address, args[2], args[3], "monotonic"), 1)

    return types.boolean(array, types.intp, types.int64, types.int64), emit


peek, exchange = intrinsic(_peek), intrinsic(_exchange)


@inline
def find(parent: Ints, member: int) -> int:
    """The root of a member's set. Halving is safe in a race: it only ever writes an ancestor."""
    while True:
        above: int = peek(parent, member)
        top: int = peek(parent, above)
        if top == above:
            return above
        parent[member] = top
        member = top


@inline
def unite(parent: Ints, a: int, b: int) -> int:
    """Join two sets, and return their root."""
    while True:
        a, b = find(parent, a), find(parent, b)
        if a == b or exchange(parent, max(a, b), max(a, b), min(a, b)):
            return min(a, b)


@kernel
def number_sets(parent: Ints) -> int:
    """Overwrite each member's parent with the number of its set, from 0. Returns the count."""
    count = 0
    for member in range(len(parent)):
        if parent[member] == member:
            parent[member] = count
            count += 1
        else:
            parent[member] = parent[parent[member]]
    return count


@kernel
def unite_pairs(parent: Ints, pairs: Ints) -> None:
    for i in range(len(pairs)):
        unite(parent, pairs[i, 0], pairs[i, 1])


@kernel
def flatten(parent: Ints) -> None:
    """Point every member straight at its root."""
    for member in range(len(parent)):
        parent[member] = parent[parent[member]]


def sets_of(count: int, left: Ints, right: Ints) -> Ints:
    """The root of each of so many members, once these pairs are united."""
    parent = np.arange(count)
    unite_pairs(parent, np.column_stack([left, right]))
    flatten(parent)
    return parent


def joins(members: Ints, parent: Ints) -> Ints:
    """The (member, parent) pairs that rebuild a forest whose nodes stand for `members`."""
    moved = np.flatnonzero(parent != np.arange(len(parent)))
    return np.column_stack([members[moved], members[parent[moved]]])


class SpilledSets:
    """Union-find over a `Vector`, a batch at a time, for more members than memory holds."""

    def __init__(self, above: Vector) -> None:
        self._above = above  # the distance to the parent, so that zeros mean "all apart"

    def find(self, members: Ints) -> Ints:
        """The root of each member's set."""
        roots = members.copy()
        climbing = np.arange(len(roots))
        while len(climbing):
            steps = self._above.take(roots[climbing])
            climbing, steps = climbing[steps > 0], steps[steps > 0]
            parents = roots[climbing] - steps
            steps += self._above.take(parents)
            self._above.put(roots[climbing], steps)
            roots[climbing] -= steps
        return roots

    def flatten(self) -> None:
        """Point every member straight at its root."""
        for start, steps in self._above.windows():
            members = start + np.flatnonzero(steps)
            self._above.put(members, members - self.find(members))

    def roots(self, members: Ints) -> Ints:
        """`find` in one step, for flattened sets. It writes nothing, so threads may share it."""
        return members - self._above.take(members)

    def unite(self, pairs: Ints) -> None:
        """Join the sets of each pair."""
        roots, local = np.unique(self.find(pairs.ravel()), return_inverse=True)
        parent = np.arange(len(roots))
        unite_pairs(parent, local.reshape(-1, 2))
        self.attach(roots, roots[parent])

    def attach(self, roots: Ints, parents: Ints) -> None:
        """No parent may be larger than its root."""
        self._above.put(roots, roots - parents)
