"""The rows on a plane: a map, a scatter plot or a projection, with any ellipses or pages on it."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import shapely
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.patheffects import withStroke

from shoal.engine.arrays import Floats, Ints, signed_exp, signed_log
from shoal.engine.declaration import SHAPES
from shoal.engine.features import degrees_of
from shoal.engine.labels import NOISE
from shoal.engine.models import Mixture
from shoal.engine.rulers.shapes import BOX, load
from shoal.jobs.sample import Sample
from shoal.jobs.study import Study
from shoal.report.canvas import FAINT, INK, Colours, Picture, label, mark, picture

_MOST_DOTS = 10_000
_MOST_VERTICES = 60_000
_PIXELS = 230_000
_NAMED = 12
_MOST_BOXES = 3000
_SIZE = (8.0, 5.0)
_AROUND = np.array(
    sorted(product(range(-1, 3), repeat=2), key=lambda at: math.dist(at, (0.5, 0.5)))
)[:12]


@dataclass
class Plane:
    sample: Sample

    def __post_init__(self) -> None:
        sample, space = self.sample, self.sample.space
        self.is_map = space.on_globe or space.metric == SHAPES
        count = space.features - len(space.gates)
        is_plain = space.shelf is None and space.fit.is_category is None and not space.is_angular
        self.is_direct, self.logged = self.is_map or (is_plain and count <= 2), list[int]()
        if not self.is_direct:
            self.spots = self.of_points(sample.points)
            self.names = [
                f"Principal axis {i + 1} ({s:.0%} of the variance)"
                for i, s in enumerate(self._frame[2])
            ]
            return
        self.names = [attribute.name for attribute in sample.attributes[: min(count, 2)]]
        self.logged, self.spots = [a for a in space.logged if a < 2], sample.features[:, :2].copy()
        if count == 1:
            jitter = np.arange(len(self.spots)) * 0.618034 % 1
            self.spots, self.names = np.column_stack([self.spots[:, 0], jitter]), [*self.names, ""]
        self.spots = self._stretched(self.spots)

    def of_points(self, points: Floats) -> Floats:
        if self.is_direct:
            return self._stretched(self.sample.space.unprepared(points)[:, :2])
        return np.asarray((points - self._frame[0]) @ self._frame[1])

    @cached_property
    def extent(self) -> Floats:
        """[axis, end]. A few far rows are left out, if they would squeeze the rest."""
        is_shape = self.sample.space.metric == SHAPES
        corners = self.sample.features[:, BOX].reshape(-1, 2) if is_shape else self.spots
        least, low, high, most = np.nanquantile(corners, [0, 0.002, 0.998, 1], axis=0)
        is_squeezed = (most - least > 2 * (high - low)) & (high > low)
        low, high = np.where(is_squeezed, low, least), np.where(is_squeezed, high, most)
        margin = np.where(high > low, (high - low) * 0.03, np.maximum(np.abs(low) * 1e-3, 0.5))
        return np.asarray(np.nan_to_num(np.column_stack([low - margin, high + margin])))

    @cached_property
    def aspect(self) -> float | None:
        """Of a map's units, where it would not be a sliver."""
        width, height = np.diff(self.extent)[:, 0]
        latitude = min(abs(self.extent[1].mean()), 80) if self.sample.space.on_globe else 0
        aspect = 1 / math.cos(math.radians(latitude))
        return aspect if self.is_map and 0.1 < aspect * height / width < 10 else None

    @cached_property
    def _frame(self) -> tuple[Floats, Floats, Floats]:
        """The centre, the two widest axes, and their shares of the variance."""
        points = self.sample.points[:: 1 + len(self.sample.points) // 20_000]
        centre = points.mean(axis=0)
        gaps = (points - centre) / (np.abs(points - centre).max() or 1)
        axes = np.random.default_rng(0).standard_normal((len(centre), min(len(centre), 10)))
        for _ in range(4):
            axes = np.linalg.qr(gaps.T @ (gaps @ axes))[0]
        variances, turns = np.linalg.eigh((gaps @ axes).T @ (gaps @ axes))
        widest = np.pad((axes @ turns)[:, ::-1], ((0, 0), (0, 1)))[:, :2]
        return centre, widest, np.append(variances[::-1], 0)[:2] / ((gaps**2).sum() or 1)

    def _stretched(self, spots: Floats) -> Floats:
        spots[:, self.logged] = signed_log(spots[:, self.logged])
        return spots

    def frame(self, title: str, caption: str) -> Any:
        width, height = np.diff(self.extent)[:, 0]
        tall = (
            min(max(7.3 * self.aspect * height / width + 0.6, 2.6), 6) if self.aspect else _SIZE[1]
        )
        figure, axes = picture(title, caption, (_SIZE[0], tall))
        axes.set(
            xlim=self.extent[0],
            ylim=self.extent[1],
            xlabel=label(self.names[0], 60),
            ylabel=label(self.names[1], 60),
        )
        for at, axis in enumerate((axes.xaxis, axes.yaxis)):
            if at in self.logged:
                _log_ticks(axis, *self.extent[at])
            elif not self.names[at]:
                axis.set_ticks([])
        axes.set_autoscale_on(False)
        return figure, axes


def scatter(study: Study, colours: Colours) -> Picture:
    sample = study.sample
    plane, is_shaded = Plane(sample), len(sample.numbers) > _MOST_DOTS
    title = "Map" if plane.is_map else "Rows" if plane.is_direct else "Rows, projected"
    inside: Any = ((plane.spots >= plane.extent[:, 0]) & (plane.spots <= plane.extent[:, 1])).all(
        axis=1
    )
    notes = ["Darker is denser."] * is_shaded + ["Noise is grey."] * (NOISE in sample.members)
    notes += [f"From a sample of {len(inside):,} rows."] * (not sample.is_whole)
    notes += [f"Out of the frame: {(~inside).sum():,}."] * (not inside.all())
    notes += ["Clusters that overlap here may differ on other axes."] * (not plane.is_direct)
    figure, axes = plane.frame(title, " ".join(notes))
    listed = [NOISE, *reversed([cluster for cluster in study.sizes if cluster != NOISE])]
    layers = {c: rows[inside[rows]] for c in listed if (rows := sample.members.get(c)) is not None}
    others = np.flatnonzero(inside & ~np.isin(sample.labels, listed))
    if is_shaded:
        _shade(axes, plane, colours, layers, others)
    else:
        for cluster, rows in [("other", others), *layers.items()]:
            tints = (
                colours[cluster]
                if isinstance(cluster, int)
                else [colours[c] for c in sample.labels[rows].tolist()]
            )
            if len(rows):
                _dots(axes, plane, rows, tints, mark(cluster))
    if study.job.algorithm.name == "em" and not sample.space.grouped and sample.space.axes > 1:
        _ellipses(axes, plane, study, colours)
        figure.caption += " Each ellipse is two standard deviations of a Gaussian."
    _name(axes, plane, {c: layers[c] for c in listed[:0:-1] if len(layers.get(c, ()))})
    axes.set_aspect(plane.aspect or "auto")
    return figure  # type: ignore[no-any-return]


def pages(study: Study, colours: Colours) -> Picture | None:
    if (boxes := study.page_boxes()) is None or not (plane := Plane(study.sample)).is_direct:
        return None
    space, step = study.sample.space, 1 + len(boxes[0]) // _MOST_BOXES
    lows, highs = (
        np.clip(each[::step], *np.quantile(study.sample.points, [0, 1], axis=0)) for each in boxes
    )
    if space.on_globe:
        picks = np.array([[i >> axis & 1 for axis in range(3)] for i in range(8)], bool)
        degrees = degrees_of(np.where(picks, highs[:, None], lows[:, None]).reshape(-1, 3)).reshape(
            -1, 8, 2
        )
        lows, highs = degrees.min(axis=1), degrees.max(axis=1)
        lows, highs = (each[highs[:, 0] - lows[:, 0] < 90] for each in (lows, highs))
    caption = f"The {len(boxes[0]):,} pages of {study.entry.facts['index']}"
    caption += f"; one in {step} is drawn" * (step > 1) + ", roughly" * space.on_globe
    figure, axes = plane.frame("Index pages", caption + ".")
    corners = np.hstack([lows, highs])[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    axes.add_collection(
        PolyCollection(
            list(corners), facecolors=colours[0] + "14", edgecolors=colours[0], linewidths=0.4
        )
    )
    axes.set_aspect(plane.aspect or "auto")
    return figure  # type: ignore[no-any-return]


def _dots(axes: Any, plane: Plane, rows: Ints, tints: Any, gid: str) -> None:
    """Or the shapes themselves, where they are few."""
    sample, size = (
        plane.sample,
        22 if len(plane.spots) < 500 else 9 if len(plane.spots) < 4000 else 5,
    )
    shelf, handles = sample.space.shelf, sample.features[:, sample.space.handle]
    if sample.space.metric == SHAPES and shelf and np.nansum(handles[:, 1]) < 16 * _MOST_VERTICES:
        parts, owners = shapely.get_parts(load(shelf, handles[rows]), return_index=True)
        each = np.broadcast_to(tints, len(rows))[owners]
        is_area, is_dot = shapely.get_type_id(parts) == 3, shapely.get_dimensions(parts) == 0
        rings = list(map(shapely.get_coordinates, shapely.get_exterior_ring(parts[is_area])))
        lines = list(map(shapely.get_coordinates, parts[~is_area & ~is_dot]))
        axes.add_collection(
            PolyCollection(rings, color=each[is_area], alpha=0.75, linewidths=0.4, gid=gid)
        )
        axes.add_collection(LineCollection(lines, colors=each[~is_area & ~is_dot], gid=gid + "l"))
        rows, tints, gid = rows[owners[is_dot]], each[is_dot], gid + "d"
    if len(rows):
        axes.scatter(*plane.spots[rows].T, s=size, color=tints, alpha=0.8, linewidths=0, gid=gid)


def _shade(
    axes: Any, plane: Plane, colours: Colours, layers: dict[int, Ints], others: Ints
) -> None:
    """A small image for each cluster. The more rows a pixel stands for, the darker it is."""
    (west, east), (south, north) = plane.extent
    ratio = plane.aspect * (north - south) / (east - west) if plane.aspect else 0.66
    pixels = min(_PIXELS, max(4 * len(plane.spots), 60_000))
    shape = np.array([math.sqrt(pixels / ratio), math.sqrt(pixels * ratio)]).astype(int)
    side = np.array([east - west, north - south]) / shape
    cells = np.nan_to_num((plane.spots - (west, south)) / side).astype(int).clip(0, shape - 1)
    counts = np.bincount(cells @ (1, shape[0]), plane.sample.stands_for)
    unit = plane.sample.stands_for.max()
    darkest = math.log(max(float(np.quantile(counts[counts > 0], 0.99)) / unit, 4))
    clustered = np.flatnonzero(plane.sample.labels != NOISE)
    is_speckled = len(np.unique(cells[clustered] @ (1, shape[0]))) < shape.prod() // 50
    for cluster, rows in [*list(layers.items())[:1], ("other", others), *list(layers.items())[1:]]:
        if not len(rows):
            continue
        spread = cells[rows]
        if is_speckled and cluster != NOISE:  # or they would be lost
            steps = _AROUND[: 4 if cluster == "other" else None]
            rows, spread = rows.repeat(len(steps)), (spread[:, None] + steps).reshape(-1, 2)
        low, high = spread.min(axis=0), spread.max(axis=0) + 1
        places, (width, height) = (spread - low) @ (1, high[0] - low[0]), high - low
        own, image = (
            np.bincount(places, plane.sample.stands_for[rows], width * height),
            np.zeros((width * height, 4)),
        )
        ids, which = np.unique(
            plane.sample.labels[rows] if cluster == "other" else [cluster], return_inverse=True
        )
        depth = np.clip(np.log(own[places] / unit) / darkest, 0, 1)[:, None]
        image[places, :3] = np.array([to_rgb(colours[c]) for c in ids.tolist()])[which] * (
            1 - 0.3 * depth**2 * (cluster != NOISE)
        )
        image[places, 3:] = 0.45 + 0.55 * np.sqrt(depth)
        corners = np.column_stack([low, high]) * side[:, None] + plane.extent[:, :1]
        axes.imshow(
            (image * 255).astype(np.uint8).reshape(height, width, 4), origin="lower", aspect="auto",
            extent=corners.ravel(), interpolation="none", gid=mark(cluster),
        )  # fmt: skip


def _ellipses(axes: Any, plane: Plane, study: Study, colours: Colours) -> None:
    turns = np.linspace(0, 2 * math.pi, 80)
    for fitted in study.models:
        model = fitted.model
        assert isinstance(model, Mixture)
        for number in np.flatnonzero(
            np.isin(fitted.parts, list(study.sizes)) & (fitted.parts >= 0)
        ):
            factor, cluster = model.factors[number], int(fitted.parts[number])
            root = np.linalg.inv(factor) if factor.shape[1] > 1 else np.diag(1 / factor[:, 0])
            seen = root if plane.is_direct else plane._frame[1].T @ root
            directions = np.linalg.svd(seen)[2][:2] @ root.T
            outline = (
                model.centres[number]
                + 2 * np.column_stack([np.cos(turns), np.sin(turns)]) @ directions
            )
            spots = plane.of_points(outline)
            spots[1:][np.abs(np.diff(spots[:, 0])) > (180 if plane.is_map else np.inf)] = np.nan
            effects = [withStroke(linewidth=3, foreground="white")]
            axes.plot(
                *spots.T, color=colours[cluster], lw=1.4, path_effects=effects, gid=mark(cluster)
            )


def _name(axes: Any, plane: Plane, layers: dict[int, Ints]) -> None:
    """The largest clusters' ids, as far as they do not collide."""
    taken = np.empty((0, 2))
    for cluster, rows in list(layers.items())[:_NAMED]:
        own = plane.spots[rows]
        gaps = (own - np.median(own, axis=0)) / np.diff(plane.extent)[:, 0]
        spot = own[np.abs(gaps).sum(axis=1).argmin()]
        if (np.abs(taken - spot) / np.diff(plane.extent)[:, 0] > (0.035, 0.05)).any(axis=1).all():
            taken = np.vstack([taken, spot])
            box = {"boxstyle": "round,pad=0.2", "fc": "#ffffffd8", "ec": FAINT, "lw": 0.4}
            axes.annotate(
                str(cluster), spot, (6, 6), textcoords="offset points", color=INK, size=8,
                weight="bold", bbox=box, gid=mark(cluster), in_layout=False,
            )  # fmt: skip


def _log_ticks(axis: Any, low: float, high: float) -> None:
    powers = np.outer(10.0 ** np.arange(150), (1,) if high - low > 6 else (1, 2, 5)).ravel()
    values = np.concatenate([-powers[::-1], [0], powers])
    places = signed_log(values)
    shown = np.flatnonzero((places >= low) & (places <= high))
    shown = shown[:: 1 + len(shown) // 10]
    if len(shown) < 2:
        places = np.linspace(low, high, 5)
        values, shown = signed_exp(places), np.arange(5)
    axis.set_ticks(places[shown], [f"{float(f'{value:.4g}'):,.10g}" for value in values[shown]])
