"""The R*-tree of libspatialindex as a directory of pages. Its nodes are that library's:

    0   4  1 for an inner node, 2 for a leaf
    4   4  level
    8   4  n
    12     n entries: low corner and high corner (float64 for each of two axes or more),
           the node or page (int64), and 0 (uint32); then the node's own two corners

Node 1 is the library's header, which begins with the root's number (int64).

The library loads, inserts and deletes. Searches read the nodes directly, a whole batch of queries
at a time and from any thread. An exception in a storage callback would abort the process or lose a
node in silence, so nodes are written to a dict and saved afterwards, and a failed read is handed
back as an error code.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from rtree import index

from shoal.engine.arrays import Floats, Ints
from shoal.engine.kd_split import equal_parts, plan_split
from shoal.engine.probes import closest
from shoal.engine.scans import shared_out
from shoal.engine.shuffle import Scan, columns_of, divide
from shoal.engine.spill import grouped
from shoal.engine.workspace import Workspace
from shoal.storage.index.directory import (
    Directory,
    Node,
    PageEditor,
    Sink,
    boxes,
    child,
    patch_rows,
    stacked,
)
from shoal.storage.page_format import Kind

HEADER = 1

_FARTHEST = 1e30  # corners of pages are held within this, or the volumes of boxes would overflow
_LEAF = 2


class _Nodes(index.CustomStorage):
    def __init__(self, tree: RTree) -> None:
        self.written: dict[int, bytes | None] = {}
        self.failure: BaseException | None = None
        self._tree = tree

    @property
    def hasData(self) -> bool:
        return "root" in self._tree.state

    def loadByteArray(self, page: int, returnError: Any) -> bytes:
        try:
            return self.written.get(page) or bytes(self._tree.pool.read(Kind.NODE, page))
        except BaseException as failure:
            self.failure = failure
            returnError.contents.value = self.IllegalStateError
            return b""

    def storeByteArray(self, page: int, data: bytes, returnError: Any) -> int:
        page = self._tree.new_node() if page == self.NewPage else page
        self.written[page] = data
        return page

    def deleteByteArray(self, page: int, returnError: Any) -> None:
        self.written[page] = None

    def _nothing(self, returnError: Any) -> None:
        pass

    create = destroy = flush = _nothing


class RTree(Directory):
    def project(self, points: Floats) -> Floats:
        """A group's axis is beyond `_FARTHEST`, but such a tree is never changed."""
        points = super().project(points)
        return points if self.shape.grouped else np.clip(points, -_FARTHEST, _FARTHEST)

    def decode(self, body: memoryview) -> Node:
        kind, _, count = struct.unpack_from("<III", body)
        corner, axes = ("<f8", (self._dimension,)), len(self.shape.axes)
        layout = [("low", *corner), ("high", *corner), ("id", "<i8"), ("", "<u4")]
        entries = np.frombuffer(body, layout, count, offset=12)
        targets = entries["id"].copy() if kind == _LEAF else child(entries["id"])
        return boxes(entries["low"][:, :axes], entries["high"][:, :axes], targets)

    def bulk_load(self, workspace: Workspace, rows: Scan, sink: Sink) -> None:
        def arrange(patch: Scan) -> tuple[Floats, Ints]:
            return self._packed(np.concatenate(list(patch)), self.shape.capacity)

        entries = [
            self._entries(matrix, starts, sink(matrix, starts))
            for matrix, starts in shared_out(
                workspace, arrange, patches(workspace, rows, self.shape.axes)
            )
        ]
        self.load_entries(workspace, stacked(entries, len(self.shape.axes)))

    def load_entries(self, workspace: Workspace, entries: Node) -> None:
        """Build the nodes over pages that exist. On a worker, where Ctrl-C is not raised."""

        def build(_: None) -> None:
            stream = ((page, corners, None) for page, corners in self._listed(entries))
            with self._library(*([stream] if len(entries.targets) else [])):
                pass

        list(workspace.map(build, [None]))

    def insert(self, editor: PageEditor, rows: Floats) -> None:
        """A row goes to the nearest page. An entry changes only when its box must grow."""
        gone, new = [], []
        if not len(self.node(self.state["root"]).targets):
            new.append(self._split(editor, rows))
        for entry, arrivals in () if new else self._descend(editor, self.state["root"], rows):
            page, (low, high, _) = int(entry.targets[0]), entry.regions
            spots = self.project(arrivals)
            if len(editor.get(page)) + len(arrivals) > self.shape.capacity:
                gone.append(entry)
                new.append(self._split(editor, np.concatenate([editor.take(page), arrivals])))
                continue
            editor.append(page, arrivals)
            if (spots < low).any() or (spots > high).any():
                gone.append(entry)
                low, high = np.minimum(low, spots.min(axis=0)), np.maximum(high, spots.max(axis=0))
                new.append(boxes(low, high, entry.targets))
        self._change(gone, new)

    def shrink(self, editor: PageEditor, sparse: dict[int, Floats]) -> None:
        """As Guttman condenses a tree: the page goes, and its rows are inserted again."""
        places = [self.path_to(page, point)[-1] for page, point in sparse.items()]
        self._change([self.node(number).chosen([entry]) for number, entry in places], [])
        orphans = np.concatenate([editor.take(page) for page in sparse])
        if len(orphans):
            self.insert(editor, orphans)

    def _descend(
        self, editor: PageEditor, number: int, rows: Floats
    ) -> Iterator[tuple[Node, Floats]]:
        node = self.node(number)
        chosen, _ = closest(self.shape.metric, node.regions, self.project(rows))
        editor.prefetch(node.targets[np.unique(chosen)])
        for entry, which in grouped(chosen):
            if node.targets[entry] >= 0:
                yield node.chosen([entry]), rows[which]
            else:
                yield from self._descend(editor, child(int(node.targets[entry])), rows[which])

    def _split(self, editor: PageEditor, rows: Floats) -> Node:
        matrix, starts = self._packed(rows, max(1, self.shape.capacity * 3 // 4))
        return self._entries(matrix, starts, editor.add(matrix, starts))

    def _packed(self, rows: Floats, size: int) -> tuple[Floats, Ints]:
        order, starts = equal_parts(rows.take(self.shape.axes, axis=1), -(-len(rows) // size))
        return rows.take(order, axis=0), starts

    def _entries(self, matrix: Floats, starts: Ints, pages: Ints) -> Node:
        spots = self.project(matrix).T.copy()
        lows, highs = (
            each.reduceat(spots, starts[:-1], axis=1).T for each in (np.minimum, np.maximum)
        )
        return boxes(lows, highs, pages)

    def _change(self, gone: list[Node], new: list[Node]) -> None:
        if gone or new:
            with self._library() as tree:
                for entries, change in ((gone, tree.delete), (new, tree.insert)):
                    for page, corners in self._listed(stacked(entries, len(self.shape.axes))):
                        change(page, corners)

    def _listed(self, entries: Node) -> Iterable[tuple[int, list[float]]]:
        padding = np.zeros((len(entries.targets), self._dimension - len(self.shape.axes)))
        corners = np.hstack([entries.regions.lows, padding, entries.regions.highs, padding])
        return zip(entries.targets.tolist(), map(np.ndarray.tolist, corners), strict=True)

    @contextmanager
    def _library(self, *stream: Any) -> Iterator[index.Index]:
        nodes = _Nodes(self)
        header = {"index_id": HEADER} if nodes.hasData else {}
        properties = index.Property(dimension=self._dimension, overwrite=False, **header)  # type: ignore[arg-type]
        try:
            tree = index.Index(nodes, *stream, properties=properties)
            try:
                yield tree
            finally:
                tree.close()
        except Exception as failure:
            raise nodes.failure or failure from None
        for number, body in nodes.written.items():
            self.pool.write(Kind.NODE, number, body)
        (self.state["root"],) = struct.unpack_from("<q", nodes.written[HEADER] or b"")

    @property
    def _dimension(self) -> int:
        return max(2, len(self.shape.axes))  # the library needs two


def patches(workspace: Workspace, rows: Scan, axes: Ints) -> Iterator[Scan]:
    """Shares of nearby rows that are the same under any budget."""
    limit = patch_rows(columns_of(rows)) if rows.rows else 1
    return divide(workspace, rows, limit, lambda few, shares: plan_split(few, axes, shares))
