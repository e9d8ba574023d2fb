"""The pictures that fit each method. Each is None where it does not."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from shoal.engine.errors import InputError, suggestion
from shoal.engine.labels import NOISE
from shoal.engine.options import length
from shoal.engine.profiles import Numbers
from shoal.jobs.study import Branch, Study
from shoal.report import plane
from shoal.report.canvas import FAINT, GREY, INK, PALETTE, Colours, Picture, label, mark, picture

_MOST_ATTRIBUTES = 12
_MOST_SUBSPACES, _MOST_COLUMNS = 25, 30
_WHOLE = StrMethodFormatter("{x:,.0f}")


def k_distances(study: Study, _: Colours) -> Any:
    if (found := study.k_distances()) is None or not len(found[0]):
        return None
    distances, eps = found[0][::-1], length(found[1])
    caption = f"Rows below the line are core: {np.mean(distances <= eps):.0%} of a sample."
    figure, axes = picture(
        "Distance at which a row is core", caption + " A good eps lies at the knee."
    )
    places = np.linspace(0, len(distances) - 1, min(len(distances), 500)).astype(int)
    finite = distances[np.isfinite(distances)]
    top = max(float(np.quantile(finite, 0.98)) if len(finite) else 0, 1.5 * eps) or 1
    top = min(top, 20 * eps or top)
    axes.plot(
        (places + 0.5) / len(distances), np.minimum(distances[places], 2 * top), color=PALETTE[0]
    )
    axes.axhline(eps, color=PALETTE[5], lw=1, ls="--")
    axes.annotate(
        f"eps {found[1]}",
        (0.01, eps),
        (0, 4),
        textcoords="offset points",
        color=PALETTE[5],
        size=9,
    )
    unit = ", m" * isinstance(found[1], str)
    axes.set(
        xlim=(0, 1), ylim=(0, top), xlabel="Rows, from the sparsest", ylabel=f"k-distance{unit}"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    return figure


def reachability(study: Study, colours: Colours) -> Any:
    if study.job.algorithm.name != "optics" or study.sample.positions is None:
        return None
    sample, (heights, valleys) = study.sample, study.reachability()
    numbers = [a for a in sample.attributes if isinstance(a, Numbers)][:_MOST_ATTRIBUTES]
    caption = "Valleys are clusters. The bars under them mark the nested xi-clusters."
    caption += " Below, each column's values in the same order, from light to dark." * bool(numbers)
    rows = [3, 0.8, *[0.22 * len(numbers)] * bool(numbers)]
    figure, axes, nested, *below = picture("Reachability", caption, (12.6, sum(rows) + 0.5), rows)
    count, bars = study.entry.facts["rows"] - study.entry.facts["skipped"], len(heights)
    assert sample.positions is not None
    places, edges = (sample.positions * bars // count).astype(int), np.linspace(0, count, bars + 1)
    finite, owners = heights[np.isfinite(heights)], np.full(bars, NOISE)
    top = 1.15 * float(np.quantile(finite, 0.98) if len(finite) else 0) or 1
    owners[places] = sample.labels
    for cluster in np.unique(owners).tolist():
        own = np.flatnonzero(owners == cluster)
        boxes = _boxes(edges[own], edges[own + 1], 0 * own, np.minimum(heights[own], top))
        axes.add_collection(
            PolyCollection(boxes, color=colours[cluster], lw=0.3, gid=mark(cluster))
        )
    axes.set(xlim=(0, count), ylim=(0, top), ylabel="Reachability" + ", m" * sample.space.on_globe)
    depths: list[int] = []
    for first, last, cluster in valleys:
        above = [
            d for d, (a, b, _) in zip(depths, valleys, strict=False) if a <= first and last <= b
        ]
        depths.append(max(above, default=-1) + 1)
        colour = INK if cluster is None else colours[cluster]
        nested.plot(
            [first, last + 1],
            [depths[-1]] * 2,
            color=colour,
            lw=2,
            solid_capstyle="butt",
            gid=mark(cluster),
        )
    nested.set(yticks=[], ylabel="xi", ylim=(-1, max(depths, default=0) + 1))
    for strips in below:
        ranks = [np.nan_to_num(a.values, nan=a.overall[0]).argsort().argsort() for a in numbers]
        means = [
            np.bincount(places, r, bars) / np.maximum(np.bincount(places, None, bars), 1)
            for r in ranks
        ]
        strips.imshow(
            means, "Blues", aspect="auto", extent=(0, count, len(numbers), 0), interpolation="none"
        )
        strips.set_yticks(np.arange(len(numbers)) + 0.5, [label(a.name, 18) for a in numbers])
    figure.axes[-1].set_xlabel("Position in the order")
    figure.axes[-1].xaxis.set_major_formatter(_WHOLE)
    return figure


def dendrogram(study: Study, colours: Colours) -> Any:
    if len(study.entry.facts["sql"]) < 3 or study.job.algorithm.name == "optics":
        return None
    if (root := study.top_of_tree()) is None or not root.children:
        return None
    caption = "Branches with under 2% of the weight are left out. A leaf's number is its weight."
    figure, axes = picture(
        "Dendrogram", caption + " It is the largest group's." * bool(study.job.data.group_by)
    )
    lines, leaves = dict[int | None, list[Any]](), list[Branch]()

    heights: list[float] = []

    def place(branch: Branch, above: float) -> float:
        own = lines.setdefault(branch.cluster, [])
        if branch.children:
            heights.append(branch.height)
            places = [place(child, branch.height) for child in branch.children]
            own.append([(places[0], branch.height), (places[-1], branch.height)])
        else:
            places = [len(leaves)]
            leaves.append(branch)
        middle = (places[0] + places[-1]) / 2
        own.append([(middle, branch.height if branch.children else 0), (middle, above)])
        return middle

    place(root, root.height)
    for cluster, own in lines.items():
        colour = FAINT if cluster is None else colours[cluster]
        axes.add_collection(
            LineCollection(
                own, colors=colour, linewidths=1.3, capstyle="projecting", gid=mark(cluster)
            )
        )
    axes.set_xticks(
        range(len(leaves)), [f"{leaf.size:,.0f}" for leaf in leaves], rotation=90, size=6
    )
    axes.autoscale_view()
    axes.set(
        ylabel="Height", ylim=(max(0, 2 * min(heights) - max(heights)) * (len(heights) > 2), None)
    )
    return figure


def scores(study: Study, _: Colours) -> Any:
    if not (tried := study.entry.facts.get("scores")):
        return None
    names = {"silhouette": "Silhouette"} | ({} if tried[0]["bic"] is None else {"bic": "BIC"})
    chosen = study.entry.facts["k"]
    caption = f"k = {chosen} has the " + (
        "lowest BIC." if "bic" in names else "highest silhouette."
    )
    figure, *stack = picture("Silhouette by k", caption, rows=[1] * len(names))
    for axes, (name, title) in zip(stack, names.items(), strict=True):
        values = np.array([row[name] for row in tried], float)
        axes.plot([row["k"] for row in tried], values, "o-", color=PALETTE[0], ms=4)
        axes.axvline(chosen, color=PALETTE[5], lw=1, ls="--")
        axes.set_ylabel(title)
    stack[-1].set_xlabel("k")
    stack[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def subspaces(study: Study, colours: Colours) -> Any:
    listed = [cluster for cluster in study.sizes if cluster != NOISE]
    if not (study.job.algorithm.overlaps and listed):
        return None
    found = {}
    for fitted in study.models:
        model: Any = fitted.model
        for cluster, (own, boxes) in zip(fitted.parts.tolist(), model.covers(), strict=True):
            if cluster in study.sizes:
                ends = [np.searchsorted(model.edges[a], boxes[:, i]) for i, a in enumerate(own)]
                found[cluster] = own, np.array(ends) / (model.edges.shape[1] - 1)
    shown = sorted(found, key=lambda c: (-len(found[c][0]), listed.index(c)))[:_MOST_SUBSPACES]
    used = np.array(
        sorted(list(dict.fromkeys(a for c in shown for a in found[c][0].tolist()))[:_MOST_COLUMNS])
    )
    caption = "Each cell is a column's range, and its bar the part that the cluster is in."
    figure, axes = picture(
        "Subspaces", caption, (12.6 if len(used) > 10 else 6.2, 1.1 + 0.22 * len(shown))
    )
    for row, cluster in enumerate(shown):
        own, ends = found[cluster]
        lefts, ends = (
            np.searchsorted(used, own[np.isin(own, used)]) - 0.45,
            ends[np.isin(own, used)],
        )
        axes.add_collection(
            PolyCollection(_boxes(lefts, lefts + 0.9, row - 0.35, row + 0.35), color="#eceef0")
        )
        starts, stops = (lefts[:, None] + 0.9 * ends[..., side] for side in (0, 1))
        boxes = _boxes(starts.ravel(), stops.ravel(), row - 0.35, row + 0.35)
        axes.add_collection(
            PolyCollection(boxes, color=colours[cluster], lw=0.2, gid=mark(cluster))
        )
    names = study.sample.extract.feature_names
    axes.set_xticks(range(len(used)), [label(names[a], 14) for a in used], rotation=30, ha="right")
    axes.set_yticks(range(len(shown)), map(str, shown))
    axes.set(xlim=(-0.5, len(used) - 0.5), ylim=(len(shown) - 0.4, -0.6), ylabel="Cluster")
    return figure


def history(study: Study, _: Colours) -> Any:
    if len(runs := study.home.history(study.entry.name.sql)) < 2:
        return None
    events = [event["event"] for run in runs[1:] for event in run["events"]]
    counts = ", ".join(
        f"{kind}s {events.count(kind):,}" for kind in ("birth", "split", "merge", "death")
    )
    since = datetime.fromisoformat(str(runs[0]["published"]))
    since = since.astimezone(UTC) if since.tzinfo else since
    caption = f"{len(runs):,} runs since {since:%Y-%m-%d %H:%M} UTC: {counts}."
    figure, top, bottom = picture("History", caption, rows=(1, 1))
    for axes, name, colour in (
        (top, "clusters", PALETTE[0]),
        (bottom, "rows", INK),
        (bottom, "noise", GREY),
    ):
        dots = "o" if len(runs) < 50 else None
        axes.plot(
            range(1, len(runs) + 1),
            [run[name] for run in runs],
            color=colour,
            marker=dots,
            ms=3,
            label=name,
        )
        axes.yaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=_WHOLE)
    top.set_ylabel("Clusters")
    bottom.set(xlabel="Run", ylabel="Rows", ylim=(0, None))
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    bottom.legend(frameon=False, fontsize=8, ncols=2)
    return figure


PICTURES: dict[str, Callable[[Study, Colours], Picture | None]] = {
    "rows": plane.scatter, "reachability": reachability, "subspaces": subspaces,
    "k-distance": k_distances, "dendrogram": dendrogram, "silhouette": scores, "pages": plane.pages,
    "history": history,
}  # fmt: skip


def named(study: Study, name: str) -> Picture:
    if name not in PICTURES:
        hint = suggestion(name, PICTURES) or f"; choose from {', '.join(PICTURES)}"
        raise InputError(f"there is no picture {name!r}{hint}")
    if (found := PICTURES[name](study, Colours(study.sizes))) is None:
        raise InputError(f"this {study.job.algorithm.name} clustering has no {name} picture")
    return found


def _boxes(left: Any, right: Any, bottom: Any, top: Any) -> Any:
    sides = np.broadcast_arrays(left, bottom, right, bottom, right, top, left, top)
    return np.column_stack(sides).reshape(-1, 4, 2)
