"""How a model is fitted to one group's rows, as `partition` sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shoal.engine import lottery
from shoal.engine.access import Rows
from shoal.engine.arrays import Floats
from shoal.engine.declaration import Measured
from shoal.engine.models import Fitted, Model
from shoal.engine.partitioners import Partitioner
from shoal.engine.sampling import index_sample
from shoal.engine.slabs import Slabs, slab_of
from shoal.engine.task import Task
lazy from shoal.engine.rulers.tabled import Tabled

_MOST_RESTARTS = 10
_TABLED_ROWS = 2400  # whose table of distances any budget can hold


class Earlier(NamedTuple):
    """The same group's last model."""

    fitted: Fitted
    nodes: Iterable[Floats]


@dataclass
class Method[Asked: Partitioner]:
    task: Task
    asked: Asked
    rows: Slabs
    earlier: Earlier | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # for the result
    blur: float = 0  # the variance of what each row stands for, on each axis

    @property
    def clustered(self) -> Slabs:
        """The rows, or whatever stands for them."""
        return self.rows

    def draft(self, k: int) -> Model:
        """A model that is cheap enough to make for each of many values of k."""
        raise NotImplementedError

    def finish(self, model: Model, k: int) -> Model:
        """The model for all the rows, from a draft."""
        return model

    def fit(self, k: int) -> Model:
        return self.finish(self.draft(k), k)

    def resume(self, model: Model, k: int) -> Model:
        """The same, from the model of rows that have since changed."""
        return self.finish(model, k) if len(model) == k else self.fit(k)

    def nodes(self) -> Iterable[Floats]:
        """Blocks of those of its tree, to be stored."""
        return ()

    def restarts(self, given: int | None, work: float, allowance: float) -> int:
        """As many as the allowance pays for, and even, so that two threads share them."""
        return given or max(1, min(_MOST_RESTARTS, int(allowance / work)) & ~1)


def method_for(
    task: Task, asked: Partitioner, rows: Slabs, size: int | None, earlier: Earlier | None = None,
    *, is_source: bool,
) -> Method[Any]:  # fmt: skip
    """On a sample of `size` rows, if there are more, or of as many as the method usually takes.

    `is_source` says that these are all the rows of the task's source, which may have pages already.
    """
    kind = asked.method()
    if task.space.ruler is not None and isinstance(asked, Measured):
        kind, size = Tabled, size or (None if getattr(asked, "exact", False) else _TABLED_ROWS)
    size = size or asked.usual_sample(rows.axes, rows.rows)
    if size is None or size >= rows.rows:
        return kind(task, asked, rows, earlier)
    if len(task.space.categories) or task.space.ruler:  # there are no places for pages to follow
        drawn = lottery.sample(rows, size, task.seed)
    else:
        space = replace(task.space, grouped=False)

        def blocks() -> Iterable[Rows]:
            return (Rows(s.points, s.numbers, s.weights if len(s.weights) else None) for s in rows)

        source = task.source if is_source else task.source.like(space, rows.rows, blocks)
        total, patches = source.patches()
        central = index_sample(task.workspace, space, patches, total, size)
        drawn = slab_of(central, central.numbers)
    facts = {"exact": False, "sample": {"rows": len(drawn), "parameters": asked.sampled_parameters}}
    sample = Slabs.of(task.workspace, drawn).with_some_weight()
    return kind(task, asked, sample, None, facts)
