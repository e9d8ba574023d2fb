"""A short rule for a cluster: up to three conditions, each chosen to raise the F1 score most.

Conditions are sought among a few of the rows, and the rule is then measured on them all.
"""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Floats, Ints, Mask
from shoal.engine.profiles import Attribute, Finding, Numbers, Tags

_MOST_CONDITIONS = 3
_TRIED_ATTRIBUTES = 6
_TRIED_ROWS = 2000  # inside the cluster, and outside it
_TAILS = np.array([0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.35])
_LEAST_GAIN = 0.01
_DAY = 86_400


class Rule(NamedTuple):
    text: str
    coverage: float  # the share of the cluster that meets it
    precision: float  # the share of those that meet it that is in the cluster


def rule_for(
    ranked: list[tuple[Attribute, list[Finding]]], rows: Ints, weights: Floats
) -> Rule | None:
    """None if no condition tells the cluster from the rest."""
    is_inside, meets = np.zeros(len(weights), bool), np.ones(len(weights), bool)
    is_inside[rows], size = True, weights[rows].sum()
    texts, best, left = [], float(2 * size / (size + weights.sum())), ranked[:_TRIED_ATTRIBUTES]
    for _ in range(_MOST_CONDITIONS):
        sides = [
            _thinned(np.flatnonzero(meets & side), weights) for side in (is_inside, ~is_inside)
        ]
        offers = [offer for each in left for offer in _offers(*each, sides, size)]
        if not offers or (offer := max(offers, key=lambda each: each[0]))[0] < best + _LEAST_GAIN:
            break
        _, attribute, asked = offer
        text, holds = _condition(attribute, asked)
        score = 2 * (weights @ (meets & holds & is_inside)) / (weights @ (meets & holds) + size)
        if score < best + _LEAST_GAIN:
            break
        best = float(score)
        texts.append(text)
        meets &= holds
        left = [each for each in left if each[0] is not attribute or attribute.kind == "term"]
    caught = weights @ (meets & is_inside)
    coverage, precision = np.minimum(caught / np.array([size, weights @ meets]), 1)
    return Rule(" AND ".join(texts), float(coverage), float(precision)) if texts else None


def _thinned(rows: Ints, weights: Floats) -> tuple[Ints, Floats]:
    some = rows[:: 1 + len(rows) // _TRIED_ROWS]
    return some, weights[some] * (weights[rows].sum() / weights[some].sum() if len(some) else 0)


def _offers(
    attribute: Attribute, findings: list[Finding], sides: list[tuple[Ints, Floats]], size: float
) -> Iterator[tuple[float, Attribute, Any]]:
    """Scores, with a range or with a few values."""
    if isinstance(attribute, Tags):
        values = [each.value for each in findings if each.contrast > 0]
        masks = list(map(attribute.has, values))
        choices = [[at] for at in range(len(values))] + [[0, 1], [0, 1, 2]][
            : max(len(values) - 1, 0)
        ]
        for chosen in choices:
            hits, misses = (w @ np.any([masks[at][r] for at in chosen], axis=0) for r, w in sides)
            yield float(2 * hits / (hits + misses + size)), attribute, [values[at] for at in chosen]
        return
    own = attribute.values[sides[0][0]]
    if not len(own := np.sort(own[~np.isnan(own)])):
        return
    tails = (_TAILS * len(own)).astype(int)
    width = float(own[-1 - tails[4]] - own[tails[4]]) or float(own[-1] - own[0])
    step = 10.0 ** (math.floor(math.log10(width)) - 1) if width > 1e-290 else 0.0
    if attribute.kind == "time":
        step = _DAY if width > 10 * _DAY else 1
    lows, highs = own[tails], own[-1 - tails]
    if step:
        places = 1 - math.floor(math.log10(step))
        lows = np.array([round(math.floor(low / step) * step, places) for low in lows.tolist()])
        highs = np.array([round(math.ceil(high / step) * step, places) for high in highs.tolist()])
    lows, highs, caught = np.append(-np.inf, lows), np.append(np.inf, highs), []
    for some, weights in sides:
        numbers = attribute.values[some]
        caught.append((numbers >= lows[:, None]) * weights @ (numbers <= highs[:, None]).T)
    scores = 2 * caught[0] / (caught[0] + caught[1] + size)
    scores[0, 0] = 0
    scores[1:, 1:] -= _LEAST_GAIN / 4  # one bound is simpler than two
    low, high = divmod(int(scores.argmax()), len(highs))
    yield scores[low, high], attribute, (float(lows[low]), float(highs[high]))


def _condition(attribute: Attribute, asked: Any) -> tuple[str, Mask]:
    name = attribute.name
    if isinstance(attribute, Numbers):
        low, high = (spelled(bound, attribute.kind) for bound in asked)
        text = f"BETWEEN {low} AND {high}" if low != high else f"= {low}"
        text = (
            f"<= {high}" if asked[0] == -math.inf else f">= {low}" if asked[1] == math.inf else text
        )
        return f"{name} {text}", (attribute.values >= asked[0]) & (attribute.values <= asked[1])
    words = ["'" + v.replace("'", "''") + "'" if isinstance(v, str) else str(v) for v in asked]
    text = f"IN ({', '.join(words)})" if words[1:] else f"= {words[0]}"
    if attribute.kind == "term":
        text = f"HAS ANY ({', '.join(words)})" if words[1:] else f"HAS {words[0]}"
    return f"{name} {text}", np.asarray(np.any(list(map(attribute.has, asked)), axis=0))


def spelled(number: float, kind: str) -> str:
    if kind == "time" and -6e10 < number < 2.5e11:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=round(number))
        return f"'{moment:%Y-%m-%d %H:%M:%S}'".replace(" 00:00:00", "")
    return repr(number + 0.0).removesuffix(".0")
