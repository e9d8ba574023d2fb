"""What a result needs in order to label new rows, as pages in the table `model_<token>`.

Pages of kind NODE are the nodes of CF-trees (see `engine/cf_nodes.py`), one tree after another.
Pages of kind MODEL are records, each of which is:

    0  4  n
    4  n  JSON: {"kind": ..., other values, "arrays": [[name, NumPy's type, shape], ...]}
          then each array's bytes, little-endian

The first is of kind "head" and the last of kind "end". Between them is a model for each group
(see `engine/models.py`), or blocks of "anchors": rows in their own units, with their clusters.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from shoal.engine.arrays import Array
from shoal.engine.blocks import Block
from shoal.engine.errors import InputError
from shoal.engine.ids import ids_of
from shoal.engine.labels import ANCHOR, Labels, part_of
from shoal.engine.models import KINDS, Fitted, Models
from shoal.engine.spill import Spool, Vector
from shoal.engine.workspace import Workspace
from shoal.storage.catalog import Catalog
from shoal.storage.index.page_table import COLUMNS, KINDS_OF_PAGE, page_batches
from shoal.storage.layout import Tables
from shoal.storage.page_format import DamagedPage, Kind, seal, unseal

Record = dict[str, Any]


@dataclass
class StoredModel:
    head: Record
    models: Models
    anchors: Spool[Block]  # with their clusters for weights


def write_model(
    workspace: Workspace, catalog: Catalog, token: str, head: Record, labels: Labels, ids: Vector,
    blocks: Iterable[Block],
) -> None:  # fmt: skip
    """`blocks` are those that were labelled."""
    records: Iterator[Record]
    nodes: Iterable[Array] = ()
    if labels.models is not None:
        records = (_record(replace(f, parts=ids_of(f.parts, ids))) for f in labels.models.fitted)
        nodes = chain.from_iterable(labels.models.nodes)
    elif labels.reach is not None:
        records = _anchors(blocks, labels, ids)
    else:
        return
    ends: list[Record] = [{"kind": "head", "reach": labels.reach, **head}, {"kind": "end"}]
    bodies = {
        Kind.MODEL: map(_encode, chain(ends[:1], records, ends[1:])),
        Kind.NODE: (node.astype("<f8").tobytes() for node in nodes),
    }
    pages = (
        (kind, page, seal(page, kind, body, int(token, 16)))
        for kind, each in bodies.items()
        for page, body in enumerate(each)
    )
    table = Tables.of_result(catalog, token).model
    catalog.database.load(workspace, table, COLUMNS, page_batches(pages), key=1, ascends=True)


def read_model(
    workspace: Workspace, catalog: Catalog, token: str, *, trees: bool = False
) -> StoredModel | None:
    """None if the result has none."""
    table = Tables.of_result(catalog, token).model
    if catalog.database.find(table) is None:
        return None

    def bodies(kind: Kind) -> Iterator[memoryview]:
        sql = f"SELECT data FROM {table.sql} WHERE id % {KINDS_OF_PAGE} = {kind:d} ORDER BY id"
        for page, ((data,),) in enumerate(catalog.database.batches(sql, 1)):
            yield unseal(page, kind, data if isinstance(data, bytes) else b"", int(token, 16))

    stored, kind = StoredModel({}, Models.empty(workspace), Spool(workspace)), None
    for record in map(_decode, bodies(Kind.MODEL)):
        if (kind := record.pop("kind")) == "head":
            stored.head = record
        elif kind == "anchors":
            clusters = record["clusters"].astype(float)
            stored.anchors.append(Block(record["values"], clusters, record.get("groups")))
        elif kind in KINDS:
            stored.models.fitted.append(_fitted(kind, record))
        elif kind != "end":
            raise InputError("this model is from a newer Shoal; upgrade Shoal to use it")
    if kind != "end":
        raise DamagedPage(Kind.MODEL, None, "is missing")
    if trees:
        nodes = bodies(Kind.NODE)
        for fitted in stored.models.fitted:
            stored.models.nodes.extend(_blocks(workspace, nodes, fitted.nodes))
        next(nodes, None)  # ends the query
    return stored


def _blocks(workspace: Workspace, nodes: Iterator[memoryview], wanted: int) -> Iterator[Array]:
    step = 1
    while wanted:
        if not (some := list(islice(nodes, min(step, wanted)))):
            raise DamagedPage(Kind.NODE, None, "is missing")
        yield np.frombuffer(b"".join(some), "<f8").reshape(len(some), -1)
        wanted, step = wanted - len(some), max(1, workspace.block_bytes // len(some[0]))


def _anchors(blocks: Iterable[Block], labels: Labels, ids: Vector) -> Iterator[Record]:
    start = 0
    for block in blocks:
        codes, start = labels.codes.read(start, len(block)), start + len(block)
        if len(rows := np.flatnonzero(codes & ANCHOR == ANCHOR)):
            clusters = ids.take(part_of(codes[rows]))
            yield {
                "kind": "anchors",
                "clusters": clusters.astype(np.min_scalar_type(clusters.max())),
                "values": block.values.take(rows, axis=0),
                **({} if block.groups is None else {"groups": block.groups[rows]}),
            }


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
