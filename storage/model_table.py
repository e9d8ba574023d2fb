"""What a result needs in order to label new rows, as pages in the table `model_<token>`.

Pages of kind NODE are the nodes of CF-trees (see `engine/cf_nodes.py`), one tree after another.
Pages of kind MODEL are records, each of which is:

    0  4  n
    4  n  JSON: {"kind": ..., other values, "arrays": [[name, NumPy's type, shape], ...]}
          then each array's bytes, little-endian

The first is of kind "head" and the last of kind "end". Between them are any of: a model for each
group (see `engine/models.py`); blocks of "rows" in their own units, with the clusters of those that
label new rows; and those clusters' "radii". Pages of kind ROWS are records too: stretches of the
vectors of a structure (see `engine/nested.py`), column by column,
each in the least type that holds it. Pages of kind LOCATOR are the shelf that the rows' handles are
for (see `shelf_pages.py`). Any "vocabulary" comes right after the head.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shoal.engine.arrays import Array, Ints
from shoal.engine.blocks import Block
from shoal.engine.clique import Units
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.ids import ids_of
from shoal.engine.labels import ANCHOR, SKIPPED, Labels, Structure, part_of
from shoal.engine.models import Fitted, Mixture, Model, Models
from shoal.engine.predicting import Radii
from shoal.engine.scans import Afar, Later, kept, placed
from shoal.engine.shelf import Shelf
from shoal.engine.spaces import space_from
from shoal.engine.spill import Spool, Vector
from shoal.engine.tree_models import Merges, Representatives, Splits
from shoal.engine.workspace import Workspace
from shoal.storage import shelf_pages
from shoal.storage.address import Address
from shoal.storage.catalog import Catalog
from shoal.storage.index.page_table import COLUMNS, KINDS_OF_PAGE, PageTable, page_batches
from shoal.storage.layout import Tables
from shoal.storage.page_format import DamagedPage, Kind, seal, unseal
from shoal.storage.page_store import BufferPool
lazy from shoal.engine.rulers import sparse

if TYPE_CHECKING:  # a field would load a lazy import
    from shoal.engine.rulers.sparse import Vocabulary


type Record = dict[str, Any]
KINDS = {each.kind: each for each in (Model, Mixture, Representatives, Merges, Splits, Units)}


@dataclass
class StoredModel:
    head: Record
    models: Models
    anchors: Spool[Block]  # with their clusters for weights
    rows: Spool[Block]  # the whole source, if there is a tree or an order to cut
    structure: Structure
    radii: Radii | None = None
    shelf: Shelf | None = None
    vocabulary: Vocabulary | None = None

    @cached_property
    def space(self) -> Space:
        return space_from(self.head["space"], shelf=self.shelf, vocabulary=self.vocabulary)


def write_model(
    workspace: Workspace, catalog: Catalog, token: str, head: Record, labels: Labels, ids: Vector,
    space: Space, blocks: Iterable[Block] | None,
) -> None:  # fmt: skip
    """`blocks` are those that were labelled. With none, a ledger has them and the whole shelf."""
    structure, models = labels.structure or {}, labels.models or Models.empty(workspace)
    sizes = {name: [len(v), v.dtype.base.str, v.dtype.shape] for name, v in structure.items()}
    shelf = space.shelf if blocks is None else space.shelf and Shelf(workspace)

    def shelved(record: Record) -> Record:
        for name in ("values",) if record["kind"] == "rows" else ("centres", "points"):
            if name in record and shelf and space.shelf and shelf is not space.shelf:
                record[name] = shelf.adopted(space.shelf, record[name], space.handle)
        return record

    def records() -> Iterator[Record]:
        yield {
            "kind": "head",
            "reach": labels.reach,
            "structure": sizes,
            "space": space.stored(),
            **head,
        }
        if space.vocabulary is not None:
            yield {"kind": "vocabulary", **space.vocabulary._asdict()}
        yield from (_record(replace(each, parts=ids_of(each.parts, ids))) for each in models.fitted)
        if labels.reach is not None or labels.tree is not None:
            yield from _rows(workspace, blocks or (), labels, ids)
        if labels.radii is not None:
            yield {"kind": "radii", **Radii.by_id(labels.radii, ids)._asdict()}
        yield {
            "kind": "end",
            **({"shelved": shelf.count, "shelf_bytes": shelf.size} if shelf else {}),
        }

    bodies = {
        Kind.MODEL: map(_encode, map(shelved, records())),
        Kind.LOCATOR: shelf_pages.bodies_of(shelf),
        Kind.NODE: (node.astype("<f8").tobytes() for node in chain.from_iterable(models.nodes)),
        Kind.ROWS: map(_encode, _stretches(structure)),
    }
    pages = (
        (kind, page, seal(page, kind, body, int(token, 16)))
        for kind, each in bodies.items()
        for page, body in enumerate(each)
    )
    table = Tables.of_result(catalog, token).model
    catalog.database.load(workspace, table, COLUMNS, page_batches(pages), key=1, ascends=True)


def read_model(
    workspace: Workspace, catalog: Catalog, token: str, *, whole: bool = False
) -> StoredModel | None:
    """None if the result has none. Unless it is to be `whole`, only what labels new rows."""
    table = Tables.of_result(catalog, token).model
    if catalog.database.find(table) is None:
        return None

    bodies = partial(_bodies, catalog, token)
    kind, spools = None, (Spool[Block](workspace), Spool[Block](workspace))
    stored = StoredModel({}, Models.empty(workspace), *spools, {})
    for record in map(_decode, bodies(Kind.MODEL)):
        if (kind := record.pop("kind")) == "head":
            stored.head = record
            if workspace.crew and record["reach"] and not whole:  # see `anchors_afar`
                return stored
        elif kind == "rows":
            block = Block(record["values"], record.get("weights"), record.get("groups"))
            (stored.rows if whole else stored.anchors).extend(
                [block if whole else _anchors(block, record)]
            )
        elif kind == "vocabulary":
            stored.vocabulary = _vocabulary(record)
        elif kind == "radii":
            stored.radii = Radii(**record)
        elif kind in KINDS:
            stored.models.fitted.append(_fitted(kind, record))
        elif kind != "end":
            raise InputError("this model is from a newer Shoal; upgrade Shoal to use it")
    if kind != "end":
        raise DamagedPage(Kind.MODEL, None, "is missing")
    if "shelved" in record:
        stored.shelf = shelf_pages.whole_shelf(workspace, bodies(Kind.LOCATOR), record["shelved"])
        if stored.shelf.size < record["shelf_bytes"]:
            raise DamagedPage(Kind.LOCATOR, None, "is missing")
    if whole:
        _fill(workspace, stored, map(_decode, bodies(Kind.ROWS)))
        nodes = bodies(Kind.NODE)
        for fitted in stored.models.fitted:
            stored.models.nodes.extend(_blocks(workspace, nodes, fitted.nodes))
        next(nodes, None)  # ends the query
    return stored


def read_space(catalog: Catalog, token: str) -> Space:
    """With no shelf."""
    records = list(map(_decode, _bodies(catalog, token, Kind.MODEL, " LIMIT 2")))
    if len(records) < 2:
        raise DamagedPage(Kind.MODEL, None, "is missing")
    vocabulary = _vocabulary(records[1]) if records[1]["kind"] == "vocabulary" else None
    return space_from(records[0]["space"], vocabulary=vocabulary)


def _vocabulary(record: Record) -> Vocabulary:
    return sparse.Vocabulary(record["tokens"], record["weights"])


def _bodies(catalog: Catalog, token: str, kind: Kind, limit: str = "") -> Iterator[memoryview]:
    table = Tables.of_result(catalog, token).model
    sql = f"SELECT data FROM {table.sql} WHERE id % {KINDS_OF_PAGE} = {kind:d} ORDER BY id{limit}"
    for page, ((data,),) in enumerate(catalog.database.batches(sql, 1)):
        yield unseal(page, kind, data if isinstance(data, bytes) else b"", int(token, 16))


def _blocks(workspace: Workspace, nodes: Iterator[memoryview], wanted: int) -> Iterator[Array]:
    step = 1
    while wanted:
        if not (some := list(islice(nodes, min(step, wanted)))):
            raise DamagedPage(Kind.NODE, None, "is missing")
        yield np.frombuffer(b"".join(some), "<f8").reshape(len(some), -1)
        wanted, step = wanted - len(some), max(1, workspace.block_bytes // len(some[0]))


def _rows(
    workspace: Workspace, blocks: Iterable[Block], labels: Labels, ids: Vector
) -> Iterator[Record]:
    """Those that label no new row are SKIPPED, or left out if there is nothing to cut."""
    has_tree, are_anchors = labels.tree is not None, labels.radii is not None

    def chosen(_: int, block: Block, codes: Ints) -> tuple[Ints, dict[str, Array]]:
        is_anchor = (codes & ANCHOR == ANCHOR) | are_anchors
        rows = np.arange(len(block)) if has_tree else np.flatnonzero(is_anchor)
        own = {"values": block.values, "groups": block.groups}
        own["weights"] = block.weights if has_tree else None
        parts = np.where(is_anchor, part_of(codes), SKIPPED).take(rows)
        return parts, {name: a.take(rows, axis=0) for name, a in own.items() if a is not None}

    for parts, arrays in placed(blocks, chosen, labels.codes):
        step = max(1, 2 * workspace.block_bytes // max(arrays["values"][:1].nbytes, 1))
        for at in range(0, len(parts), step):
            clusters = _narrowed(ids_of(parts[at : at + step], ids))
            yield {"kind": "rows", "clusters": clusters} | {
                n: a[at : at + step] for n, a in arrays.items()
            }


def anchors_afar(workspace: Workspace, store: Address, catalog: Catalog, token: str) -> Afar[Block]:
    """Those of a model that has nothing else between its head and its end."""
    table, seed = Tables.of_result(catalog, token).model, int(token, 16)
    ((count, size),) = catalog.database.run(f"SELECT count(*), max(length(data)) FROM {table.sql}")
    pages = range(1, count - 1)
    step = max(1, min(workspace.share_bytes // size, len(pages) // workspace.shares))

    def read(some: range) -> Block:
        with store.open() as database:
            found = BufferPool(PageTable(database, table), 0, seed).read_many(Kind.MODEL, some)
        records = map(_decode, found)
        return Block.joined(
            [_anchors(Block(r["values"], None, r.get("groups")), r) for r in records]
        )

    parts = [Later(read, pages[at : at + step]) for at in range(0, len(pages), step)]
    return cast(Afar[Block], kept(workspace, Afar[Block](workspace, parts, [])))


def _anchors(block: Block, record: Record) -> Block:
    clusters = np.broadcast_to(record["clusters"], len(block))
    rows = np.flatnonzero(clusters != SKIPPED)
    groups = None if block.groups is None else block.groups[rows]
    return Block(block.values[rows], clusters[rows].astype(float), groups)


def _stretches(structure: Structure) -> Iterator[Record]:
    for name, vector in structure.items():
        for start, block in vector.windows():
            columns = map(_narrowed, block.reshape(len(block), -1).T)
            yield {"name": name, "start": start, "rows": len(block)} | {
                str(i): c for i, c in enumerate(columns)
            }


def _narrowed(values: Array) -> Array:
    """One value stands for a column of equal ones."""
    low, high = values.min(initial=values[:1].sum()), values.max(initial=values[:1].sum())
    if low == high or max(-low, high) >= 2**31:
        return values[:1] if low == high else values
    narrow = values.astype(np.int16 if max(-low, high) < 2**15 else np.int32)
    return narrow if (narrow == values).all() else values


def _fill(workspace: Workspace, stored: StoredModel, records: Iterable[Record]) -> None:
    missing = 0
    for name, (size, kind, shape) in stored.head["structure"].items():
        stored.structure[name], missing = (
            Vector(workspace, size, (kind, tuple(shape))),
            missing + size,
        )
    for record in records:
        vector, start, rows = (
            stored.structure[record.pop("name")],
            record.pop("start"),
            record.pop("rows"),
        )
        columns = np.column_stack([np.broadcast_to(column, rows) for column in record.values()])
        vector.write(start, columns.reshape(rows, *vector.dtype.shape))
        missing -= rows
    if missing:
        raise DamagedPage(Kind.ROWS, None, "is missing")


def _record(fitted: Fitted) -> Record:
    own = {name: value for name, value in vars(fitted).items() if name != "model"}
    return {"kind": fitted.model.kind, **own, "group": fitted.group.hex(), **vars(fitted.model)}


def _fitted(kind: str, record: Record) -> Fitted:
    own = {name: record.pop(name) for name in ("parts", "rows", "fingerprint", "facts", "nodes")}
    return Fitted(bytes.fromhex(record.pop("group")), KINDS[kind](**record), **own)


def _encode(record: Record) -> bytes:
    arrays = {
        name: np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        for name, value in record.items()
        if isinstance(value, np.ndarray)
    }
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    values = {name: value for name, value in record.items() if name not in arrays}
    text = json.dumps(values | {"arrays": listed}).encode()
    return b"".join([len(text).to_bytes(4, "little"), text, *(a.data for a in arrays.values())])


def _decode(body: memoryview) -> Record:
    at = 4 + int.from_bytes(body[:4], "little")
    record: Record = json.loads(bytes(body[4:at]))
    for name, kind, shape in record.pop("arrays"):
        record[name] = np.frombuffer(body, kind, math.prod(shape), at).reshape(shape).copy()
        at += record[name].nbytes
    return record
