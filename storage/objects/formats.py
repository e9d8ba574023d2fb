"""The ways in which a shape is stored: WKB, EWKB or GeoPackage, in hex or not; WKT; GeoJSON."""

import json
import math
import re
import warnings
from functools import cache
from typing import Any

import numpy as np
import shapely
lazy import pyproj

from shoal.engine.arrays import Array, Ints, Mask
from shoal.engine.errors import BadValue, InputError
from shoal.storage.objects.survey import ENVELOPES
from shoal.storage.tables import is_absent

_WKB, _WKT, _GEOJSON, _READY = range(4)
_PARSERS = {_WKB: shapely.from_wkb, _WKT: shapely.from_wkt, _GEOJSON: shapely.from_geojson}
_HEX = re.compile(r"(?:\\x)?((?:0[01]|4750)[0-9a-fA-F]+)")
_EWKT = re.compile(r"SRID=(\d{1,9})\s*;", re.IGNORECASE)
_NO_GEOMETRY = re.compile(r'"geometry"\s*:\s*null')
_SKEWED = re.compile(r"^(?!Transverse|.*Oblique).*Mercator|Equidistant Cylindrical")


def parse(column: str, values: list[Any], numbers: Ints) -> tuple[Array, Ints, Mask]:
    """The shapes, with None for what is missing; their SRIDs or 0; and which had open rings."""
    forms, srids = np.zeros((2, len(values)), np.int64)
    texts = np.fromiter(values, object, len(values))
    for row, value in enumerate(values):
        if type(value) is not bytes or not value or value[0] > 1:
            forms[row], texts[row], srids[row] = _unwrapped(value)
    shapes, is_mended = texts.copy(), np.zeros(len(values), bool)
    for form, parser in _PARSERS.items():
        rows = np.flatnonzero(forms == form)
        shapes[rows] = _parsed(parser, texts[rows], "ignore")
        for row in rows[shapely.is_missing(shapes[rows])].tolist():
            (shapes[row],), is_mended[row] = _parsed(parser, texts[row : row + 1], "fix"), True
            if shapes[row] is None:
                problem = "it is no point, line or polygon in WKB, WKT, GeoJSON or GeoPackage form"
                problem += "; convert any other form in a view"
                raise BadValue(column, int(numbers[row]), values[row], problem)
    return shapes, np.maximum(srids, shapely.get_srid(shapes)).clip(0), is_mended


def _parsed(parser: Any, texts: Array, on_invalid: str) -> Any:
    """None for each that is wrong. Shapely refuses a whole array for one curve."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return parser(texts, on_invalid=on_invalid)
    except NotImplementedError, shapely.errors.ShapelyError, UnicodeError:
        halves = np.array_split(texts, 2) if len(texts) > 1 else ()
        return np.concatenate([_parsed(parser, h, on_invalid) for h in halves] or [[None]])


def _unwrapped(value: Any) -> tuple[int, Any, int]:
    if isinstance(value, shapely.Geometry) or is_absent(value):
        return _READY, value if isinstance(value, shapely.Geometry) else None, 0
    if isinstance(value, bytes):
        if value[:2] == b"GP" and len(value) > 8:
            srid = int.from_bytes(value[4:8], "little" if value[3] & 1 else "big", signed=True)
            return _WKB, value[8 + ENVELOPES[value[3] >> 1 & 7] :], srid
        if value[:1] in (b"\0", b"\1"):
            return _WKB, value, 0
        value = value.decode(errors="replace")
    text = json.dumps(value) if isinstance(value, dict) else str(value).strip()
    if text in ("", "null") or (text[0] == "{" and _NO_GEOMETRY.search(text)):
        return _READY, None, 0
    if (digits := _HEX.fullmatch(text)) and not len(digits[1]) % 2:
        return _unwrapped(bytes.fromhex(digits[1]))
    if prefix := _EWKT.match(text):
        return _WKT, text[prefix.end() :], int(prefix[1])
    return _GEOJSON if text[0] == "{" else _WKT, text, 0


@cache
def crs_named(name: str | int) -> dict[str, Any]:
    """See `Fit.crs`. Only an SRID may be unknown, and is then taken for a flat map."""
    facts = {"name": "planar", "srid": 0, "is_geographic": False, "metres": None}
    if str(name).lower() == "planar":
        return facts
    try:
        crs = pyproj.CRS.from_user_input(name)
    except pyproj.exceptions.CRSError:
        if isinstance(name, int):
            return facts | {"name": f"SRID {name}", "srid": name}
        raise InputError(f"there is no CRS {name!r}; give an EPSG code such as 4326") from None
    unit, method = crs.axis_info[0].unit_conversion_factor, crs.coordinate_operation
    is_true = crs.is_projected and not (method and _SKEWED.search(method.method_name))
    return {
        "name": crs.name, "srid": name if isinstance(name, int) else crs.to_epsg() or 0,
        "is_geographic": crs.is_geographic and math.isclose(unit, math.pi / 180),
        "metres": unit if is_true else None,
    }  # fmt: skip
