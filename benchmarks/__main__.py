"""`python -m benchmarks [SECTION ...]` prints a Markdown table of time, peak memory and ratio."""

import sys

from benchmarks import (
    dbscan_runs,
    hierarchy_runs,
    index_runs,
    live_runs,
    object_runs,
    partition_runs,
    quality,
    scale_runs,
    width_runs,
)
from benchmarks.bench import Bench, print_header, print_row

SECTIONS = {
    section.__name__: section
    for section in (
        dbscan_runs.arrays,
        dbscan_runs.postgis,
        dbscan_runs.commands,
        dbscan_runs.groups,
        dbscan_runs.start,
        dbscan_runs.reports,
        index_runs.indexes,
        index_runs.capture,
        partition_runs.kmeans,
        partition_runs.models,
        partition_runs.birch,
        partition_runs.clarans,
        partition_runs.model_commands,
        partition_runs.model_budget,
        quality.quality,
        hierarchy_runs.optics,
        hierarchy_runs.trees,
        hierarchy_runs.hierarchy_commands,
        hierarchy_runs.hierarchy_budget,
        live_runs.live,
        live_runs.break_even,
        live_runs.incdbscan,
        object_runs.polygons,
        object_runs.distances,
        object_runs.ruled_trees,
        object_runs.clique,
        width_runs.width,
        width_runs.corners,
        width_runs.many_models,
        width_runs.write_column,
        width_runs.real_sets,
        scale_runs.dask,
        scale_runs.dask_stages,
        scale_runs.hundred_million,
        scale_runs.kills,
    )
}

if not set(sys.argv[1:]) <= set(SECTIONS):
    sys.exit(f"The sections are: {' '.join(SECTIONS)}")
print_header()
with Bench() as bench:
    for name in sys.argv[1:] or SECTIONS:
        print_row(f"**`{name}`**", *[""] * 7)
        SECTIONS[name](bench)
