"""The core rows that label new rows, read from a ledger."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.engine.blocks import Block
from shoal.engine.features import Space
from shoal.engine.labels import ANCHOR, part_of
from shoal.storage.catalog import Catalog
from shoal.storage.index.page_table import PageTable
from shoal.storage.layout import Tables
from shoal.storage.live.ledger import Cargo, Ledger, State
from shoal.storage.live.parts import Parts

_DISTRICTS_PER_READ = 32


def read_anchors(
    catalog: Catalog, token: str, space: Space, head: dict[str, Any]
) -> Iterator[Block]:
    """With their clusters for weights. The result must not change meanwhile."""
    tables, state = Tables.of_result(catalog, token), State(**head["ledger"])
    is_weighted = bool({"weight", "area"} & head["definition"]["options"].keys())
    cargo, store = Cargo(space, is_weighted), catalog.database
    ledger = Ledger(token, cargo, state, PageTable(store, tables.pages), 0)
    for at in range(0, len(ledger.root), _DISTRICTS_PER_READ):
        pieces = ledger.pieces(ledger.root["district"][at : at + _DISTRICTS_PER_READ])
        pages = np.unique(pieces["page"][pieces["record"]["core_rows"] > 0])
        for entries, _ in ledger.read(pages.tolist()):
            anchors = entries.chosen(np.flatnonzero(entries.codes & ANCHOR == ANCHOR))
            clusters = Parts(store, tables, state).clusters(part_of(anchors.codes))
            yield replace(cargo.block(anchors.cargo), weights=clusters.astype(float))
