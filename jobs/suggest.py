"""Suggesting DBSCAN's parameters for a table. Nothing is written to the database."""

import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np

from shoal.engine.errors import InputError
from shoal.engine.k_distances import KDistances
from shoal.engine.options import length
from shoal.engine.progress import Progress
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs import advice, reading
from shoal.jobs.definition import Job, Suggestion
from shoal.jobs.home import Home
from shoal.jobs.plan import select_logged

_CURVE_POINTS = 200
_FACTORS = (1 / 2, 1 / math.sqrt(2), 1, math.sqrt(2), 2)  # of the suggestion


def suggest(
    home: Home, table: str, options: dict[str, Any], progress: Progress | None
) -> dict[str, Any]:
    """The facts, as `--json` prints them."""
    started = time.perf_counter()
    asked, options = Suggestion.apart(options)
    job = Job.of(table, "dbscan", options)
    with home.source.open() as source, source.transaction(writes=False):
        selection, logged = select_logged(source, job)
    with Workspace(**asdict(job.resources), progress=progress) as workspace:
        extract = reading.read(workspace, home, job, selection, None)
        extract.settle_widths([1] * len(extract.widths))
        space = reading.space_of(job, extract, logged).fitted(
            extract, job.data.scale, job.data.missing
        )
        wanted = asked.min_samples or (asked.k + 1 if asked.k else 2 * space.dimensions)
        task = Task(workspace, space, extract.source(space), job.data.seed)
        curve = KDistances(task, getattr(job.algorithm, "p", None), wanted)
        if (eps := curve.valley()) is None:
            raise InputError(
                f"no row has {wanted - 1:,} neighbours among the {curve.rows:,} usable rows; "
                "lower --min-samples"
            )
        levels = curve.noise_levels()
        warnings = list(advice.about_scales(space, extract))
    distances = curve.distances[::-1]
    spread = (
        np.linspace(0, len(distances) - 1, min(_CURVE_POINTS, len(distances))).round().astype(int)
    )
    candidates = dict.fromkeys(eps if f == 1 else curve.spelled(length(eps) * f) for f in _FACTORS)
    if (duplicates := float(np.mean(distances == 0))) > 0.1:
        warnings.append(
            f"{duplicates:.0%} of the rows share their point with enough others to be core at any "
            "eps. The suggestion goes by the rest."
        )
    return {
        "table": table, "rows": extract.rows, "skipped": extract.rows - curve.rows,
        "sampled": len(distances), "k": wanted - 1, "min_samples": wanted, "eps": eps,
        "valley": float(np.mean(distances > space.level(eps))),
        "curve": [d if d < math.inf else None for d in distances[spread].tolist()],
        "candidates": [{"eps": c, "noise": np.mean(levels > space.level(c))} for c in candidates],
        "options": job.options | {"eps": eps, "min_samples": wanted},
        "warnings": warnings, "seconds": round(time.perf_counter() - started, 3),
    }  # fmt: skip
