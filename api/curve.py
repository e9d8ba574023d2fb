"""The k-distance curve, drawn in characters."""

import math
from collections.abc import Iterator, Sequence

_WIDTH, _HEIGHT = 64, 14


def drawn(curve: Sequence[float | None], level: float, valley: float, unit: str) -> Iterator[str]:
    """`curve` falls, and `valley` is the share of it that lies above `level`. Heights are logs."""
    columns = [curve[round(at * (len(curve) - 1) / (_WIDTH - 1))] for at in range(_WIDTH)]
    logs = [math.log(value) for value in (*columns, level) if value]
    low, high = min(logs, default=0), max(logs, default=0)

    def row_of(value: float | None) -> int:
        if not value:
            return _HEIGHT if value is None else -1
        return round((math.log(value) - low) / ((high - low) or 1) * (_HEIGHT - 1))

    rows, marked = list(map(row_of, columns)), round(valley * (_WIDTH - 1))
    for row in range(_HEIGHT - 1, -1, -1):
        is_level = row == max(row_of(level), 0)
        cells = ["#" if row <= top else "-" if is_level else " " for top in rows]
        value = level if is_level else math.exp(low + (high - low) * row / (_HEIGHT - 1))
        label = _short(value) + unit if is_level or (row in (0, _HEIGHT - 1) and high > low) else ""
        yield f"{label:>10} |{''.join(cells)}{' eps' * is_level}".rstrip()
    yield " " * 11 + "+" + "-" * marked + "^" + "-" * (_WIDTH - 1 - marked)
    yield " " * 12 + f"the first valley (^) has {valley:.1%} of the rows to its left"


def _short(value: float) -> str:
    return f"{float(f'{value:.3g}'):.8g}"
