"""A result's own copy of its source, from which a tree or an order is cut again."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shoal.engine.arrays import Ints
from shoal.engine.errors import ShoalError
from shoal.engine.workspace import Workspace
from shoal.storage.catalog import Catalog, Entry
from shoal.storage.extract import Extract, as_fitted
from shoal.storage.layout import PLACE, Tables
from shoal.storage.model_table import StoredModel
from shoal.storage.names import Name
from shoal.storage.tables import Column, Form, Selection, Sort, Table


class StoredRows(Extract):
    """The values are in the model's pages, and the carried columns in the table of labels."""

    def __init__(
        self, workspace: Workspace, catalog: Catalog, entry: Entry, stored: StoredModel
    ) -> None:
        shape, store = stored.head["selection"], catalog.database
        table = store.find(Tables.of_result(catalog, entry.result).labels)
        if table is None or entry.basis is None:
            raise ShoalError(f"{entry.name} was refreshed meanwhile; try again")
        count, keys = len(shape["carried"]), shape["key"]
        own, names = table.columns[:count], [column.name for column in table.columns]
        order = f"{PLACE} = 0, {PLACE}" if PLACE in names else "c0"
        labels = Extract(
            workspace,
            Selection(
                table, own[:keys], (), own, 0, table.columns[count:][:1], None, None, order=order
            ),
        )
        labels.read(store, None, on_globe=False, strict=False)

        carried = tuple(
            replace(c, name=n) for c, n in zip(labels.columns, shape["carried"], strict=True)
        )
        named = {column.name: column for column in carried}
        features = tuple(named.get(name, Column(name, Sort.ANY)) for name in entry.basis.features)
        groups, source = (
            tuple(named[name] for name in shape["groups"]),
            Table(Name(None, ""), "", (), ()),
        )
        space = stored.space
        selection = Selection(
            source, carried[:keys], groups, carried, shape["kept"], features, None, None,
            form=Form.of(space.metric, space.options),
        )  # fmt: skip
        super().__init__(
            workspace, as_fitted(selection, space.fit, entry.basis.widths), space.shelf
        )
        self.settle_categories(keeps_null=False)
        self.carried, self._blocks, self.widths = labels.carried, stored.rows, entry.basis.widths
        self.key_ascends, self.absent = labels.key_ascends, labels.rows - stored.rows.rows

    def key_words(self) -> Iterator[Ints]:
        """Nothing is fitted again, so positions do."""
        start = 0
        for block in self._blocks:
            yield np.arange(start, start := start + len(block))
