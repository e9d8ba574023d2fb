"""Reading shapes: repaired, in two dimensions, and in one piece across longitude 180."""

from typing import Any

import numpy as np
import shapely

from shoal.engine.arrays import Array, Floats, Ints, Mask
from shoal.engine.errors import BadValue
from shoal.engine.options import LARGEST
from shoal.engine.rulers.shape_space import MOST_DEGREES
from shoal.engine.rulers.shapes import BOX, CENTRE, FEATURES, areas, load
from shoal.engine.shelf import HANDLE, copy_runs
from shoal.storage.objects import ObjectReader
from shoal.storage.objects.formats import crs_named, parse
from shoal.storage.objects.survey import HEAD, Survey, survey
from shoal.storage.tables import take

_GRAIN = 256


class ShapeReader(ObjectReader):
    width = FEATURES
    _srid: int | None = None

    def read(self, values: Any) -> Floats:
        data, starts, ends = _as_bytes(values)
        found = survey(self._workspace, data, starts, ends)
        shapes, is_repaired = np.full(len(starts), None), np.zeros(len(starts), bool)
        boxes, rows = found.features[:, :4], np.flatnonzero(~found.is_plain)

        def fetch(rows: Ints) -> None:
            some: Any = take(values, rows)
            listed = some if isinstance(some, list) else some.payloads()
            self._check_size(listed, rows)
            shapes[rows], found.srids[rows], is_repaired[rows] = parse(self.column, listed, rows)

        def refuse(wrong: Mask, problem: str) -> None:
            for row in np.flatnonzero(wrong)[:1]:
                fetch(row[None])
                raise BadValue(self.column, int(row), shapes[row].wkt, problem)

        fetch(rows)
        coordinates, owners = shapely.get_coordinates(shapes[rows], return_index=True)
        shapes[rows[owners[~np.isfinite(coordinates).all(axis=1)]]] = None
        boxes[rows] = shapely.bounds(shapes[rows])
        is_there = ~np.isnan(boxes[:, 0])
        self._settle_crs(found.srids.clip(0), is_there, refuse)
        refuse(np.abs(boxes).max(axis=1) > LARGEST, f"coordinates may be at most {LARGEST:g}")
        on_globe, is_moved = bool(self.crs and self.crs["is_geographic"]), np.zeros_like(is_there)
        if on_globe:
            fetch(np.flatnonzero((is_moved := _are_wrapped(boxes, refuse)) & found.is_plain))
        rows = np.flatnonzero(is_there & (is_moved | ~found.is_plain))
        is_repaired[rows] |= self._mend(shapes, rows, is_moved[rows], boxes)
        self.repaired += int(is_repaired[is_there].sum())

        more, *spans = _as_bytes(
            shapely.to_wkb(shapes[rows], output_dimension=2, byte_order=1).tolist()
        )
        mended = survey(self._workspace, more, *spans)
        found.features[rows], found.kinds[rows] = mended.features, mended.kinds
        found.bodies[rows], ends[rows] = len(data) + mended.bodies, len(data) + spans[1]
        found.features[~is_there] = np.nan
        if on_globe and self.form.is_measured:
            problem = f"on the globe, a shape may span {MOST_DEGREES} degrees at most"
            refuse(_are_too_large(boxes), problem + "; split it, or give --crs planar")
        return self._shelved(found, np.concatenate([data, more]), ends, on_globe=on_globe)

    def _mend(self, shapes: Array, rows: Ints, is_moved: Mask, boxes: Floats) -> Mask:
        """In place. Returns which were invalid, both as they were written and as they are meant."""
        is_valid = np.empty(len(rows), bool)
        self._workspace.split(_check_valid, len(rows), _GRAIN, shapes[rows], is_valid)
        for row in rows[is_moved].tolist():
            if (shape := _unwrapped(shapes[row], boxes[row, 0], boxes[row, 2])) is None:
                problem = (
                    "it could go either way round the globe; add vertices along its long edges"
                )
                raise BadValue(self.column, row, shapes[row].wkt, problem)
            shapes[row] = shape
        doubtful = rows[is_moved | ~is_valid]
        invalid = doubtful[~shapely.is_valid(shapes[doubtful])]
        shapes[invalid] = shapely.make_valid(shapes[invalid])
        return np.isin(rows, invalid) & ~is_valid

    def _shelved(self, found: Survey, data: Array, ends: Ints, *, on_globe: bool) -> Floats:
        """As plain WKB, with no SRID."""
        rows = np.flatnonzero(~np.isnan(found.features[:, 0]))
        features = np.full((len(ends), FEATURES), np.nan)
        starts = found.bodies[rows] - HEAD
        sizes = ends[rows] - starts
        wkb, places = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        copy_runs(data, starts, sizes, wkb, places)
        for at, byte in enumerate((1, found.kinds[rows], 0, 0, 0)):
            wkb[places + at] = byte
        features[:, BOX.start : -HANDLE] = found.features
        features[:, CENTRE] = (found.features[:, :2] + found.features[:, 2:4]) / 2
        features[rows, -HANDLE:] = self.shelf.put(wkb, sizes)
        if self.form.area:
            self.areas = np.full(len(ends), np.nan)
            self.areas[rows] = areas(load(self.shelf, features[rows]), on_globe=on_globe)
        return features

    def _settle_crs(self, srids: Ints, is_there: Mask, refuse: Any) -> None:
        """A CRS that the user gave stands for the SRID of any shape, or for its lack."""
        given = self.form.crs
        counted = is_there & (srids > 0) if given else is_there
        if self._srid is None and counted.any():
            self._srid = int(srids[counted][0])
        for other in srids[counted & (srids != self._srid)][:1].tolist():
            cure = "transform them to one" if other and self._srid else "give --crs"
            problem = f"its SRID is {other}, but an earlier row's is {self._srid}; {cure}"
            refuse(counted & (srids == other), problem)
        name = given or self._srid
        self.crs = crs_named(name) if name else self.form.usual_crs
        if given and self.crs and not self.crs["srid"]:
            self.crs = self.crs | {"srid": self._srid or 0}


def _check_valid(first: int, last: int, shapes: Array, is_valid: Mask) -> None:
    is_valid[first:last] = shapely.is_valid(shapes[first:last].copy())


def _as_bytes(values: Any) -> tuple[Array, Ints, Ints]:
    """One buffer, and each value's start and end in it. What is not binary has no bytes."""
    if not isinstance(values, list):
        found: tuple[Array, Ints, Ints] = values.payload_spans()
        return found
    blobs = [value if type(value) is bytes else b"" for value in values]
    edges = np.append(0, np.fromiter(map(len, blobs), np.int64, len(blobs)).cumsum())
    return np.frombuffer(bytearray().join(blobs), np.uint8), edges[:-1].copy(), edges[1:]


def _are_wrapped(boxes: Floats, refuse: Any) -> Mask:
    problem = "a latitude lies from -90 to 90; are the axes swapped, or is the CRS another?"
    refuse((boxes[:, 1] < -90) | (boxes[:, 3] > 90), problem)
    refuse((boxes[:, 0] < -180 - 1e-6) | (boxes[:, 2] > 360), "a longitude lies from -180 to 360")
    return np.asarray((boxes[:, 2] - boxes[:, 0] > 180) | (boxes[:, 0] >= 180))


def _unwrapped(shape: Any, west: float, east: float) -> Any:
    """Each edge takes the short way round, and the shape begins from -180 to 180.

    None if that way is itself long, and so may not be what was meant.
    """
    degrees = shapely.get_coordinates(shape)
    turned = degrees[:, 0] + 360 * (degrees[:, 0] < west + 180)
    if 0 < np.ptp(turned) <= 180 < east - west:
        parts = shapely.bounds(shapely.get_parts(shape))
        if np.ptp(turned) > 90 and (parts[:, 2] - parts[:, 0] > 180).any():
            return None
        degrees[:, 0] = turned
    degrees[:, 0] -= 360 * (degrees[:, 0].min() >= 180)
    return shapely.set_coordinates(shapely.force_2d(shape), degrees)


def _are_too_large(boxes: Floats) -> Mask:
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    narrowing = np.cos(np.radians(np.clip(0, boxes[:, 1], boxes[:, 3])))
    return np.asarray((np.maximum(widths * narrowing, heights) > MOST_DEGREES) | (widths > 180))
