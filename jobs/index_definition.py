"""What an index is on, and of which kind."""

from dataclasses import dataclass
from typing import Any

from shoal.engine.declaration import POINTS, check_p, metric_option, p_option
from shoal.engine.errors import InputError
from shoal.engine.options import changed_values, choice, option, parsed_parts, text, whole
from shoal.jobs.definition import Features, Resources, check_table


@dataclass(kw_only=True)
class IndexOptions(Features):
    name: str | None = option(
        None,
        text,
        "NAME",
        "The index's name; <table>_<kind> by default. Using it again replaces it.",
    )
    kind: str = option(
        "rtree", choice("rtree", "gridfile", "metric"), "KIND",
        "rtree or gridfile for a few dimensions; metric for many.",
    )  # fmt: skip
    metric: str | None = metric_option()
    p: float | str | None = p_option()
    page_rows: int | None = option(
        None, whole(2, 10**5), "N", "The most rows in a page; by default, as many as fit in 8 kB."
    )


@dataclass
class IndexJob:
    table: str
    index: IndexOptions
    resources: Resources

    @classmethod
    def of(cls, table: str, options: dict[str, Any]) -> IndexJob:
        job = cls(check_table(table), *parsed_parts((IndexOptions, Resources), options))
        index = job.index
        if index.metric not in (None, *POINTS):
            raise InputError(f"an index is on points, and takes {', '.join(POINTS)}")
        index.metric = index.checked_metric(index.metric)
        check_p(index.metric, index.p)
        if index.kind == "metric" and float(index.p or 2) < 1:
            raise InputError("metric pages need the triangle inequality, so p must be at least 1")
        return job

    @property
    def options(self) -> dict[str, Any]:
        return changed_values(self.index, self.resources)
