"""From a job's source to its blocks and its space, for a run or for a prediction."""

from dataclasses import replace

import numpy as np

from shoal.engine.features import Fit, Space
from shoal.engine.workspace import Workspace
from shoal.jobs.definition import Job
from shoal.jobs.home import Home
from shoal.storage.categories import Rounded
from shoal.storage.extract import Extract
from shoal.storage.tables import Column, Selection


def read(
    workspace: Workspace, home: Home, job: Job, selection: Selection, store: str | None
) -> Extract:
    """`store` is the dialect of the database that the result goes to, if that is another."""
    data = job.data
    while True:
        extract = Extract(workspace, selection)
        try:
            with home.source.open() as source:
                extract.read(source, store, on_globe=bool(data.lon), strict=data.missing == "error")
        except Rounded as rounded:
            exact = (column for column in selection.features if column.name == rounded.column)
            selection = replace(selection, verbatim=(*selection.verbatim, *exact))
        else:
            extract.settle_categories(keeps_null=data.missing != "skip")
            return extract


def as_fitted(selection: Selection, fit: Fit, widths: list[int]) -> Selection:
    """With the features that were categories at the fit as categories again, and no others."""
    if fit.is_category is None:
        return selection
    firsts = np.cumsum([0, *widths[:-1]])
    pairs = zip(selection.features, firsts.tolist(), strict=True)
    return replace(
        selection, categories=tuple(c for c, at in pairs if fit.is_category[at]), unsure=()
    )


def space_of(job: Job, extract: Extract, logged: tuple[Column, ...]) -> Space:
    """Not fitted yet."""
    features, widths = extract.selection.features, extract.widths
    is_logged = np.repeat([column in logged for column in features], widths)
    is_category = np.repeat([column in extract.categories for column in features], widths)
    return Space(
        sum(widths), job.algorithm.metric or "euclidean", tuple(np.flatnonzero(is_logged).tolist()),
        bool(extract.selection.groups),
        Fit(is_category=is_category.tolist() if job.algorithm.takes_categories else None),
    )  # fmt: skip
