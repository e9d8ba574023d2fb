"""How much of the costliest tests is run: all of it only with `make test ALL=1`."""

import math
import os
from collections import Counter

import pytest

IS_FULL = bool(os.environ.get("SHOAL_TEST_ALL"))
only_in_full = pytest.mark.skipif(not IS_FULL, reason="make test ALL=1 runs it")


def repeats(count):
    """How many random examples or moments to try."""
    return count if IS_FULL else math.ceil(count / 3)


def chosen(cases):
    """Which cases of one test are run."""
    mark = cases[0].get_closest_marker("thinned")
    if mark is None or IS_FULL:
        return cases
    if mark.args:  # none of them is here if other cases were asked for by name
        return [case for case in cases if case.callspec.id in mark.args] or cases
    return _covering(cases)


def _covering(cases):
    """Few cases, in which each parameter takes each of its values."""
    values = {case: [repr(pair) for pair in case.callspec.params.items()] for case in cases}
    uses, kept = Counter(), set()

    def worth(case):
        counts = [uses[value] for value in values[case]]
        return counts.count(0), -sum(counts)

    while worth(best := max(cases, key=worth))[0]:
        uses.update(values[best])
        kept.add(best)
    return [case for case in cases if case in kept]
