"""Gets a stored matrix ready for products: its splits, its halo and its formats."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .. import formats
from ..blocks import halo, partition
from ..blocks.block import Block, nbytes
from ..cache import PreparedMatrix
from ..formats.base import DeviceCSR, Format
from ..runtime import Runtime
from ..splits import Split
from ..store import Rank


class Wanted(NamedTuple):
    splits: tuple[Split, Split] | None
    """Of the rows and the columns. Unless `binding`, they are used only if they suit the matrix."""
    binding: bool
    relabel: str
    order_key: str
    """Names a new relabelling."""


class Summary(NamedTuple):
    rows: Split
    columns: Split
    how: str
    sent: int
    received: int
    formats: dict[str, str]


def prepare(rank: Rank[Runtime], key: str, of: str, wanted: Wanted) -> Summary:
    matrix = _build(rank, rank.store.blocks[of], wanted, None, ())
    rank.gang.inbox.raise_if_aborted()  # or it would be kept after its token was dropped
    rank.store.cache.matrices[key], plan = matrix, matrix.halo
    sent = sum(run.stop - run.start for run in plan.sends)
    chosen = {name: part.description for name, part in matrix.parts.items()}
    return Summary(matrix.rows, matrix.columns, plan.how, sent, plan.receives.total, chosen)


def rebuild(
    rank: Rank[Runtime], matrix: PreparedMatrix, pinned: Collection[PreparedMatrix]
) -> None:
    """All ranks must call it, since rows may have to move, but only evicted formats are built."""
    wanted = Wanted((matrix.rows, matrix.columns), True, "none", "")
    _build(rank, matrix.block, wanted, matrix, pinned)


def _placed(rank: Rank[Runtime], block: Block, wanted: Wanted) -> partition.Placed:
    runtime, gang, _ = rank
    routes = partial(runtime.route, gang.rank)
    if wanted.splits:
        placed = partition.place(block, *wanted.splits, routes, gang)
        if wanted.binding or partition.suits(placed, gang):
            return placed
        del placed
    placed = partition.choose(block, wanted.relabel, wanted.order_key, routes, gang)
    if placed.route:
        runtime.relabellings[wanted.order_key] = placed.route
    return placed


def _build(
    rank: Rank[Runtime],
    block: Block,
    wanted: Wanted,
    matrix: PreparedMatrix | None,
    pinned: Collection[PreparedMatrix],
) -> PreparedMatrix:
    with block.in_use():
        held = [_placed(rank, block, wanted)]  # passed on, so that two copies at most are alive
    runtime, splits = rank.store, (held[0].rows, held[0].columns)
    if runtime.device.is_host:
        block.drop()
    parts, plan = halo.cut([held.pop().block], splits[1], rank.gang)
    matrix = matrix or PreparedMatrix(block, *splits, plan)
    if not matrix.parts:
        twin = runtime.cache.twin(matrix)
        if twin:
            matrix.halo, pinned = twin.halo, [*pinned, twin]
        built: dict[str, Format] = {}
        for name in list(parts):
            like = twin.parts[name] if twin else None
            earlier = sum(array.nbytes for part in built.values() for array in part.arrays)
            built[name] = _format(runtime, parts.pop(name), like, earlier, pinned)
        runtime.cache.fill(matrix, built)
    return matrix


def _format(
    runtime: Runtime,
    part: csr_array,
    like: Format | None,
    earlier: int,
    pinned: Collection[PreparedMatrix],
) -> Format:
    device, needed = runtime.device, earlier + nbytes(part)

    def upload() -> DeviceCSR:
        arrays = (part.indptr, part.indices.astype(np.int32, copy=False), part.data)
        indptr, indices, data = map(device.to_device, arrays)
        return DeviceCSR(indptr, indices, data, part.shape[1])

    on_device = runtime.allocate("loading the matrix", needed, upload, pinned)
    peak, build = formats.choose(on_device, device, like)
    format_ = runtime.allocate("preparing the matrix", needed + peak, build, pinned)
    device.stream.synchronize()
    return format_
