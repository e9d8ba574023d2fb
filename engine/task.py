"""What an algorithm is asked to do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.engine.access import Source
from shoal.engine.features import Space
from shoal.engine.workspace import Workspace

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.engine.labels import Structure
    from shoal.engine.models import Models


@dataclass
class Task:
    workspace: Workspace
    space: Space
    source: Source
    seed: int = 0
    sample: int | None = None  # the rows to cluster, if not all
    in_full: bool = False  # give all that a table's result shows, and not only labels
    earlier: Models | None = None  # to start from
    adds_rows: bool = False  # the earlier models' rows are not in the source, and still count
    recuts: bool = False  # the earlier models, or this structure, are only to be cut elsewhere
    structure: Structure | None = None
