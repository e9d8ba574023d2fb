"""Work on a sequence of blocks, written once for blocks that are here and for those `Afar`.

A task here may run on another machine, with a copy of all that it refers to. So it has no effect
but its result, and refers to nothing large. Blocks that are afar come here only if iterated over.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import getitem
from typing import Any

import numpy as np

from shoal.engine.spill import Sized, Spool, Vector, rebatched
from shoal.engine.workspace import Crew, Workspace


class Later:
    """A call that is made where this is unpickled."""

    def __init__(self, task: Callable[..., Any], *arguments: Any) -> None:
        self.task, self._arguments = task, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _called, (self.task, self._arguments)


def _called[Result](task: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    return task(*arguments)


@dataclass
class Excerpt:
    """A stretch of a vector, which is read only as its task is sent."""

    vector: Vector
    start: int
    count: int

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.vector.read(self.start, self.count),)


@dataclass
class Afar[Block]:
    """Blocks that a crew holds, or would make from those it holds. A task gets them as a spool."""

    workspace: Workspace
    parts: list[Any]  # each turns into its block on a worker
    sizes: list[int]  # of the blocks that these were made from

    @property
    def crew(self) -> Crew:
        assert self.workspace.crew is not None
        return self.workspace.crew

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    def __iter__(self) -> Iterator[Block]:
        return results(self.crew, self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool.of, (self.workspace, self.parts)


def results(crew: Crew, works: Iterable[Any]) -> Iterator[Any]:
    """What each turns into on a worker, in order. Only a few are under way at a time."""
    pending: deque[Any] = deque()
    for work in works:
        if len(pending) > 4 * crew.threads:
            yield crew.result(pending.popleft())
        pending.append(crew.submit(work))
    while pending:
        yield crew.result(pending.popleft())


def shared_out[Result](
    workspace: Workspace, task: Callable[[Any], Result], items: Iterable[Any]
) -> Iterator[Result]:
    """`workspace.map`, or the same on its crew."""
    if workspace.crew is None:
        return workspace.map(task, items)
    return results(workspace.crew, (Later(task, item) for item in items))


def changed[Block, Result](
    blocks: Iterable[Block], task: Callable[[Block], Result], run: Callable[..., Any] = map
) -> Iterable[Result]:
    """`task` of each block, when that is needed. Here, `run` maps it."""
    if isinstance(blocks, Afar):
        return Afar(blocks.workspace, [Later(task, part) for part in blocks.parts], blocks.sizes)
    return run(task, blocks)  # type: ignore[no-any-return]


def placed[Result](
    blocks: Iterable[Any], task: Callable[..., Result], *vectors: Vector,
    run: Callable[..., Any] = map,
) -> Iterable[Result]:  # fmt: skip
    """`task` of the count of rows before each block, the block, and its stretch of each vector."""
    if isinstance(blocks, Afar):
        spans = zip(accumulate(blocks.sizes, initial=0), blocks.sizes, blocks.parts, strict=False)
        parts = [
            Later(task, at, part, *(Excerpt(v, at, n) for v in vectors)) for at, n, part in spans
        ]
        return Afar(blocks.workspace, parts, blocks.sizes)

    def items() -> Iterator[tuple[Any, ...]]:
        start = 0
        for block in blocks:
            yield start, block, *(vector.read(start, len(block)) for vector in vectors)
            start += len(block)

    return run(lambda item: task(*item), items())  # type: ignore[no-any-return]


def kept[Kept: Sized](workspace: Workspace, blocks: Iterable[Kept]) -> Spool[Kept] | Afar[Kept]:
    """Those that have rows, to be scanned again and again."""
    if not isinstance(blocks, Afar):
        return Spool.of(workspace, blocks)
    held = [blocks.crew.submit(part, turn=at) for at, part in enumerate(blocks.parts)]
    sizes = list(results(blocks.crew, (Later(len, each) for each in held)))
    return Afar(
        workspace, [h for h, n in zip(held, sizes, strict=True) if n], [*filter(None, sizes)]
    )


def chained[Block](first: Iterable[Block], second: Iterable[Block]) -> Iterable[Block]:
    """Both are here, or both afar."""
    if isinstance(first, Afar) and isinstance(second, Afar):
        return Afar(first.workspace, first.parts + second.parts, first.sizes + second.sizes)
    return (block for blocks in (first, second) for block in blocks)


def recut(
    blocks: Iterable[Any], rows: int, join: Callable[[list[Any]], Any] = np.concatenate
) -> Iterable[Any]:
    """`rebatched`. Blocks that are afar must have been `kept`."""
    if not isinstance(blocks, Afar):
        return rebatched(blocks, rows, join)
    spans = (_Span(part, range(n)) for part, n in zip(blocks.parts, blocks.sizes, strict=True))
    parts, sizes = [], []
    for some in rebatched(spans, rows, list):
        listed = some if isinstance(some, list) else [some]
        parts.append(Later(join, listed))
        sizes.append(sum(map(len, listed)))
    return Afar(blocks.workspace, parts, sizes)


@dataclass
class _Span:
    """Some rows of a block that is afar."""

    part: Any
    rows: range
    nbytes = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> _Span:
        return _Span(self.part, self.rows[rows])

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, (self.part, slice(self.rows.start, self.rows.stop))


def _stepped[State, Block](
    step: Callable[[State, Block], State], block: Block, state: State
) -> State:
    return step(state, block)


def fold[Block, State](
    blocks: Iterable[Block], step: Callable[[State, Block], State], state: State
) -> State:
    """The state after each block in turn. Afar, it travels to them, so sums keep their order."""
    return folds(blocks, step, [state])[0]


def folds[Block, State](
    blocks: Iterable[Block], step: Callable[[State, Block], State], states: list[State],
    run: Callable[..., Any] = map,
) -> list[State]:  # fmt: skip
    """Several in one scan. Afar, each follows a block behind the last."""
    if not isinstance(blocks, Afar):
        for block in blocks:
            states = list(run(partial(_stepped, step, block), states))
        return states
    crew, parts, states = blocks.crew, blocks.parts, list(states)
    for turn in range(len(parts) + len(states) - 1):
        moving = [at for at in range(len(states)) if 0 <= turn - at < len(parts)]
        held = [
            crew.submit(Later(step, states[at], parts[turn - at]), is_urgent=True) for at in moving
        ]
        for at, each in zip(moving, held, strict=True):
            states[at] = crew.result(each)
    return states
