"""What all pictures share: figures, colours, and marks that a page can highlight."""

import io
from collections.abc import Iterable
from itertools import count
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from shoal.engine.labels import NOISE
from shoal.words import brief

INK, FAINT, GREY = "#22272e", "#5c6670", "#b4b8bd"
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#999933")
"""Six of Okabe and Ito's colours and two of Tol's, all made for readers who are colour-blind."""

_marks = count()


class Picture(Figure):
    """A Matplotlib figure that shows in a notebook, and knows its title and caption."""

    title = caption = ""

    def svg(self) -> str:
        """Its text stays text."""
        buffer = io.StringIO()
        with mpl.rc_context({"svg.fonttype": "none"}):
            self.savefig(
                buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
            )
        return "<svg" + buffer.getvalue().partition("<svg")[2]

    def _repr_svg_(self) -> str:
        return self.svg()


def picture(
    title: str, caption: str, size: tuple[float, float] = (6.2, 3.6), rows: Iterable[float] = (1,)
) -> Any:
    """A figure and its axes, one above the other, with heights in these ratios."""
    figure, heights = Picture(size, layout="constrained"), list(rows)
    figure.title, figure.caption = title, caption
    stack = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes in stack:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(GREY)
        axes.tick_params(colors=FAINT, labelsize=8, length=2)
        axes.locator_params(nbins=6)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set(color=INK, size=9)
            axis.offsetText.set(color=FAINT, size=8)
    return figure, *stack


def label(text: Any, most: int = 40) -> str:
    """A user's text, which Matplotlib must not take for mathematics."""
    return brief(text, most).replace("$", r"\$")


class Colours(dict[int, str]):
    """The largest clusters differ, and the rest go by their ids."""

    def __init__(self, largest: Iterable[int]) -> None:
        super().__init__({c: PALETTE[rank % len(PALETTE)] for rank, c in enumerate(largest)})
        self[NOISE] = GREY

    def __missing__(self, cluster: int) -> str:
        return PALETTE[cluster % len(PALETTE)]


def mark(cluster: object) -> str:
    """An id for an artist, by which the page's script knows its cluster."""
    return f"cluster_{cluster}_{next(_marks)}"
