"""Sets and documents as sparse rows, through an inverted index with prefix filtering.

After Bayardo, Ma and Srikant 2007 and Anastasiu and Karypis 2014. With tokens from rare to common,
two rows are near only if both still have enough of their *mass* left at their first shared token.
So only such tokens are indexed and looked up, and each candidate is then measured once.

On a shelf, a row is its tokens in ascending order, each a 64-bit hash and a float.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints
from shoal.engine.jit import inline, kernel
from shoal.engine.lottery import mixed
from shoal.engine.rulers.questions import Inquiry, offer, opening, wants
from shoal.engine.rulers.things import Lookup, Ruler
from shoal.engine.shelf import HANDLE, Shelf

TOKEN = np.dtype([("token", "<i8"), ("weight", "<f8")])
JACCARD, COSINE, MATCHING = range(3)

_SLACK = 1e-6
_PAIR_COST = 5  # of a pair in a scan, besides its shared tokens, in steps of a search
_VISIT_COST = 4  # of an entry of the index, likewise
_DIGITS = 1e13  # of a cosine distance, so that equal directions are at exactly 0


class Csr(NamedTuple):
    starts: Ints
    tokens: Ints
    weights: Floats


class Vocabulary(NamedTuple):
    """The tokens that more than one document has, ascending, and their idf; then any other's."""

    tokens: Ints
    weights: Floats

    def of(self, tokens: Ints) -> Floats:
        return self.weights[places_in(self.tokens, tokens)]


class _Prefixes(NamedTuple):
    """Entries in runs: each row's from rare to common, or each token's by falling mass."""

    starts: Ints
    targets: Ints  # the token, or the row
    masses: Floats  # of the row, from that token on


class Sparse:
    """Some rows. Their tokens are numbered from the rarest."""

    def __init__(self, rows: Csr, salts: Ints | None) -> None:
        self.rows, self.owners = rows, np.arange(len(rows.starts) - 1).repeat(np.diff(rows.starts))
        self.keys = rows.tokens if salts is None else rows.tokens + salts[self.owners]
        self.indexes: dict[float, _Prefixes] = {}

    @cached_property
    def known(self) -> tuple[Ints, Ints, Ints]:
        """The distinct keys, each one's number and then -1, and each entry's number."""
        keys, places, counts = np.unique(self.keys, return_inverse=True, return_counts=True)
        numbers = np.full(len(keys) + 1, -1)
        numbers[counts.argsort(kind="stable")] = np.arange(len(keys))
        return keys, numbers, numbers[places]

    def numbered(self, by: Sparse) -> Csr:
        """With another's numbers for tokens; -1 for one that it lacks."""
        keys, numbers, own = by.known
        return self.rows._replace(tokens=own if by is self else numbers[places_in(keys, self.keys)])

    @cached_property
    def postings(self) -> _Prefixes:
        keys, _, numbers = self.known
        order = numbers.argsort()
        starts = np.searchsorted(numbers[order], np.arange(len(keys) + 1))
        return _Prefixes(starts, self.owners[order], self.rows.weights[order])


@dataclass
class SparseRuler(Ruler):
    form: int
    grouped: bool
    shelf: Shelf | None = None  # or each axis is a category
    vocabulary: Vocabulary | None = None

    has_index = True
    horizon = math.nextafter(1, 0)

    def __post_init__(self) -> None:
        shelf = self.shelf
        self.handle = HANDLE * (shelf is not None)
        self.bytes_per_row = 10 * (shelf.size // max(shelf.count, 1)) if shelf else 0

    def load(self, points: Floats) -> Sparse:
        salts = np.ascontiguousarray(points[:, 0]).view(np.int64) if self.grouped else None
        return Sparse(self.rows(points), None if salts is None else (salts >> 20) * 0x2545F491)

    def rows(self, points: Floats) -> Csr:
        if self.shelf is None:
            words = np.ascontiguousarray(points[:, int(self.grouped) :]).view(np.int64)
            tokens = np.empty(words.shape, np.int64)
            _categories(words, tokens)
            return Csr(
                np.arange(len(words) + 1) * words.shape[1], tokens.ravel(), np.ones(words.size)
            )
        data, places = self.shelf.take(points)
        rows = Csr(
            places // TOKEN.itemsize, *(data.view(TOKEN)[f].copy() for f in ("token", "weight"))
        )
        if self.vocabulary is not None:
            rows.weights[:] *= self.vocabulary.of(rows.tokens)
        if self.form == COSINE:
            normalise(rows)
        return rows

    def measure(self, items: Sparse, others: Sparse) -> Floats:
        block = np.zeros((len(items.rows.starts) - 1, len(others.rows.starts) - 1))
        _measure(self.form, items.numbered(others), others.rows.starts, others.postings, block)
        return block

    def lookup(self, items: Sparse, others: Sparse, radius: float) -> Lookup | None:
        """Within a radius of `horizon`, it is left to the caller to see whether this pays."""
        is_open = radius == self.horizon
        has_opposites = is_open and any(s.rows.weights.min() < 0 for s in (items, others))
        if radius > self.horizon or has_opposites:
            return None
        likeness, count = (1 - radius) * (1 - _SLACK), len(others.rows.starts) - 1
        own, theirs, tokens = items.numbered(others), others.numbered(others), len(others.known[0])
        if likeness not in others.indexes:
            rows, numbers, masses = self._prefixes(others, theirs, likeness)
            order = np.lexsort([-masses, numbers])
            starts = np.searchsorted(numbers[order], np.arange(tokens + 1))
            others.indexes[likeness] = _Prefixes(starts, rows[order], masses[order])
        index, (rows, numbers, masses) = (
            others.indexes[likeness],
            self._prefixes(items, own, likeness),
        )
        probes = _Prefixes(np.searchsorted(rows, np.arange(len(own.starts))), numbers, masses)

        listed, pairs = np.diff(index.starts)[numbers].sum(), (len(own.starts) - 1) * count
        shared = np.bincount(theirs.tokens + 1, minlength=tokens + 1)[own.tokens + 1].sum()
        checked = min(listed, pairs) * len(theirs.tokens) / count
        if checked > shared + _PAIR_COST * pairs and not is_open:  # as with long documents
            return None

        def run(first: int, last: int, inquiry: Inquiry) -> float:
            room = np.zeros(tokens + 1), np.full(count, -1)
            steps = _search(first, last, self.form, inquiry, own, probes, theirs, index, *room)
            return float(steps / (_PAIR_COST + shared / pairs))

        return run

    def _prefixes(self, items: Sparse, rows: Csr, likeness: float) -> tuple[Ints, Ints, Floats]:
        """The row, the token and the mass of each entry that could be a first shared one."""
        order = (items.owners * (rows.tokens.max(initial=0) + 2) + rows.tokens).argsort()
        masses = np.empty(len(order))
        _masses(rows, order, masses)
        numbers, whole = rows.tokens[order], masses[rows.starts[items.owners]]
        least = likeness**2 if self.form == COSINE else likeness * whole
        kept = np.flatnonzero((masses >= least) & (numbers >= 0))
        return items.owners[kept], numbers[kept], masses[kept]


def places_in(known: Ints, tokens: Ints) -> Ints:
    """Where each is among ascending ones, or else just past their end."""
    places = np.searchsorted(known, tokens)
    return np.where(np.append(known, 0)[places] == tokens, places, len(known))


@kernel
def normalise(rows: Csr) -> None:
    for row in range(len(rows.starts) - 1):
        weights, largest, squares = rows.weights[rows.starts[row] : rows.starts[row + 1]], 0.0, 0.0
        for weight in weights:
            largest = max(largest, abs(weight))
        for weight in weights:
            squares += (weight / largest) ** 2
        for at in range(len(weights)):
            weights[at] = weights[at] / largest / np.sqrt(squares)


@kernel
def _categories(words: Ints, tokens: Ints) -> None:
    for row in range(len(words)):
        for axis in range(words.shape[1]):
            tokens[row, axis] = mixed(mixed(words[row, axis]) + axis)


@kernel
def _masses(rows: Csr, order: Ints, masses: Floats) -> None:
    for row in range(len(rows.starts) - 1):
        mass = 0.0
        for at in range(rows.starts[row + 1] - 1, rows.starts[row] - 1, -1):
            mass += rows.weights[order[at]] ** 2
            masses[at] = mass


@inline
def _distance(form: int, shared: float, size: int, other: int) -> float:
    if form == COSINE:
        return max(float(np.rint((1 - shared) * _DIGITS)), 0.0) / _DIGITS
    whole = size + other - shared if form == JACCARD else size
    return (whole - shared) / whole


@kernel
def _measure(form: int, rows: Csr, starts: Ints, postings: _Prefixes, block: Floats) -> None:
    """Products are added in the order of the tokens' hashes, here and in a search."""
    for row, sums in enumerate(block):
        for at in range(rows.starts[row], rows.starts[row + 1]):
            token = rows.tokens[at]
            for entry in range(postings.starts[token], postings.starts[token + 1] * (token >= 0)):
                sums[postings.targets[entry]] += rows.weights[at] * postings.masses[entry]
        size = rows.starts[row + 1] - rows.starts[row]
        for other in range(len(sums)):
            sums[other] = _distance(form, sums[other], size, starts[other + 1] - starts[other])


@kernel
def _search(
    first: int, last: int, form: int, inquiry: Inquiry, rows: Csr, probes: _Prefixes, others: Csr,
    index: _Prefixes, dense: Floats, seen: Ints,
) -> int:  # fmt: skip
    """Returns its steps. A reach only shrinks, so a pair that was too far stays so."""
    steps = 0
    for row in range(first, last):
        size, reach = rows.starts[row + 1] - rows.starts[row], opening(inquiry, row)
        if reach < 0:
            continue
        for at in range(rows.starts[row], rows.starts[row + 1]):
            dense[rows.tokens[at] + 1] = rows.weights[at]
        for probe in range(probes.starts[row], probes.starts[row + 1]):
            token, mass = probes.targets[probe], probes.masses[probe]
            for entry in range(index.starts[token], index.starts[token + 1]):
                other, likeness = index.targets[entry], (1 - reach) * (1 - _SLACK)
                most, steps = min(mass, index.masses[entry]), steps + _VISIT_COST
                if reach < 0 or (
                    mass * index.masses[entry] < likeness**2 if form == COSINE
                    else most < likeness * size
                ):  # fmt: skip
                    break
                if seen[other] == row:
                    continue
                seen[other], start, end = row, others.starts[other], others.starts[other + 1]
                if form == JACCARD and most < likeness * (size + end - start - most):
                    continue
                if wants(inquiry, row, other, other + 1):
                    shared, steps = 0.0, steps + end - start + 4 * _VISIT_COST
                    for at in range(start, end):
                        shared += dense[others.tokens[at] + 1] * others.weights[at]
                    distance = _distance(form, shared, size, end - start)
                    if distance <= reach:
                        reach = offer(inquiry, row, other, distance, reach)
        for at in range(rows.starts[row], rows.starts[row + 1]):
            dense[rows.tokens[at] + 1] = 0
    return steps
