"""CLIQUE's descriptions: the subspaces worth keeping, and a cluster as a few boxes."""

from collections import Counter
from itertools import product

import numpy as np

from shoal.engine.arrays import Floats, Mask

type Cell = tuple[int, ...]
type Box = list[range]

_MOST_CUTS = 1024


def worth_keeping(coverages: Floats) -> Mask:
    """The best-covered subspaces, cut off where the two lists take the fewest bits to write.

    Each list is its mean and its members' deviations. Of very many, the widest gaps are tried.
    """
    falling = np.sort(coverages)[::-1]
    gaps = np.append(-np.diff(falling), np.inf)
    cuts = 1 + np.sort(np.argsort(-gaps, kind="stable")[: min(_MOST_CUTS, (gaps > 0).sum())])[::-1]

    def bits(values: Floats) -> float:
        mean = np.ceil(values.mean()) if len(values) else 1
        return float(np.log2(np.maximum(np.append(np.abs(values - mean), mean), 1)).sum())

    best = min(cuts.tolist(), key=lambda cut: bits(falling[:cut]) + bits(falling[cut:]))
    return np.asarray(coverages >= falling[best - 1])


def cover(cells: list[Cell]) -> list[Box]:
    """Maximal boxes grown greedily, without those that others cover, the smallest dropped first."""
    inside, uses, boxes = set(cells), Counter[Cell](), []
    for cell in cells:
        if uses[cell]:
            continue
        box = [range(at, at + 1) for at in cell]
        for axis, side in product(range(len(cell)), (-1, 1)):
            while True:
                at = box[axis].start - 1 if side < 0 else box[axis].stop
                if not inside.issuperset(product(*box[:axis], [at], *box[axis + 1 :])):
                    break
                box[axis] = range(min(at, box[axis].start), max(at + 1, box[axis].stop))
        uses.update(product(*box))
        boxes.append(box)
    kept = []
    for box in sorted(boxes, key=lambda box: np.prod(list(map(len, box)), dtype=float)):
        if all(uses[cell] > 1 for cell in product(*box)):
            uses.subtract(product(*box))
        else:
            kept.append(box)
    return kept[::-1]
