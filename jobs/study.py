"""All that a report or a picture shows of a clustering, each part read when it is first needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shoal.engine.arrays import Floats
from shoal.engine.blocks import Block
from shoal.engine.declaration import is_function
from shoal.engine.density_based import DBSCAN
from shoal.engine.errors import InputError
from shoal.engine.models import Fitted
from shoal.engine.options import parsed_parts
from shoal.engine.progress import Progress
from shoal.engine.task import Task
from shoal.engine.workspace import Workspace
from shoal.jobs.definition import Describing, Job, Resources
from shoal.jobs.home import Home
from shoal.jobs.predict import job_of
from shoal.jobs.profiling import Profile, profiles_of, sizes_of
from shoal.jobs.sample import Sample
from shoal.storage.catalog import Entry
from shoal.storage.layout import view_names
from shoal.storage.model_table import read_model
from shoal.storage.names import quote
from shoal.storage.sources import LooseRows
lazy from shoal.engine.k_distances import KDistances
lazy from shoal.jobs import indexes

_BARS = 900
_BRANCHES = 60
_MOST_PAGES = 200_000


class Branch(NamedTuple):
    """Of a tree without its light branches."""

    height: float
    size: float
    cluster: int | None
    children: list[Branch]


@contextmanager
def study_of(
    home: Home, typed: str, limit: int, options: dict[str, Any], progress: Progress | None
) -> Iterator[Study]:
    """Of its `limit` largest clusters, within its own budget unless the options give another."""
    entry = home.entry(typed)
    job, (asked, resources) = job_of(entry), parsed_parts((Describing, Resources), options)
    if options.get("memory") is None:
        resources.memory = job.resources.memory
    with Workspace(**asdict(resources), progress=progress) as workspace:
        describe = (*job.data.describe, *asked.describe)
        yield Study(workspace, home, entry, job, sizes_of(home, entry, limit), describe)


@dataclass
class Study:
    workspace: Workspace
    home: Home
    entry: Entry
    job: Job
    sizes: dict[int, int]
    describe: Sequence[str] = field(default=())

    @cached_property
    def sample(self) -> Sample:
        return Sample.read(
            self.workspace, self.home, self.entry, self.job, self.sizes, self.describe
        )

    @cached_property
    def profiles(self) -> list[Profile]:
        return profiles_of(self.sample, self.sizes) if self.sizes else []

    @cached_property
    def models(self) -> list[Fitted]:
        with self.home.catalog(writes=False) as catalog:
            stored = read_model(self.workspace, catalog, self.entry.result)
        return list(stored.models.fitted) if stored else []

    def k_distances(self) -> tuple[Floats, Any] | None:
        """Those of a sample, ascending, and the eps. Weights count, and groups stay apart."""
        asked = self.job.algorithm.with_chosen(self.entry.facts["chosen"])
        if (
            not isinstance(asked, DBSCAN)
            or asked.is_general
            or asked.min_weight
            or asked.eps is None
        ):
            return None
        if is_function(asked.metric):
            return None
        extract, space = self.sample.extract, self.sample.space

        class Features:
            def __iter__(self) -> Iterator[Block]:
                for block in extract:
                    values = np.ascontiguousarray(block.values[:, : space.features])
                    yield replace(block, values=values)

        source = LooseRows.of_blocks(self.workspace, space, Features(), extract.rows)
        try:
            curve = KDistances(
                Task(self.workspace, space, source), asked.p, max(asked.min_samples, 2)
            )
        except InputError:  # min_samples is past what a search keeps
            return None
        return curve.distances, asked.eps

    def reachability(self) -> tuple[Floats, list[tuple[Any, ...]]]:
        """The highest in each of some equal stretches of the order, and the widest xi-clusters."""
        labels, _, tree = view_names(self.entry.name)
        with self.home.catalog(writes=False) as catalog:
            run = catalog.database.run
            count = 1 + run(f"SELECT max(position) FROM {labels.sql}")[0][0]
            bars = min(count, _BARS)
            rows = run(
                f"SELECT position * {bars} / {count}, max(reachability), "
                f"count(*) - count(reachability) FROM {labels.sql} WHERE position >= 0 GROUP BY 1"
            )
            valleys = run(
                f"SELECT first_position, last_position, cluster FROM {tree.sql} WHERE "
                f"(last_position - first_position + 1) * 300 >= {count} "
                "ORDER BY size DESC, node DESC LIMIT 300"
            )
        heights = np.zeros(bars)
        for bar, height, starts in rows:
            heights[bar] = np.inf if starts else height
        return heights, valleys

    def top_of_tree(self) -> Branch | None:
        """Of the largest group's. Children come before their parents."""
        tree, waiting = view_names(self.entry.name)[2], dict[int | None, list[Branch]]()
        sql = (
            f"SELECT node, parent, height, size, cluster FROM {tree.sql} WHERE "
            f"size * {_BRANCHES} >= (SELECT max(size) FROM {tree.sql}) AND size > 0 ORDER BY node"
        )
        with self.home.catalog(writes=False) as catalog:
            for rows in catalog.database.batches(sql, 10_000):
                for node, parent, height, size, cluster in rows:
                    below = waiting.pop(node, [])
                    own = Branch(height, size, cluster, below)
                    if len(below) == 1:  # it only takes in a light branch
                        is_end = not below[0].children and cluster == below[0].cluster
                        own = own._replace(children=[]) if is_end else below[0]
                    waiting.setdefault(parent, []).append(own)
                waiting[None] = sorted(waiting.get(None, []), key=lambda each: each.size)[-1:]
        return next(iter(waiting.get(None, [])), None)

    def page_boxes(self) -> tuple[Floats, Floats] | None:
        """The corners of the pages of the index that the run read, if they are boxes."""
        name = self.entry.facts["index"]
        with self.home.catalog(writes=False) as catalog:
            found = catalog.indexes.get(name) if name else None
        if not found or found.state["kind"] == "metric" or found.state["pages"] > _MOST_PAGES:
            return None
        with indexes.as_it_is(self.home, quote(name), 0) as session:
            lows, highs, _ = session.index.directory.leaves(3).regions
        return (lows, highs) if lows.shape[1] > 1 and found.state["axes"][:2] == [0, 1] else None
