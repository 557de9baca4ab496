"""Gets a stored matrix ready for products: its splits, its halo and its formats."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.splits import Split
from ..parts.cache import Allocate, CSRCache, adopt
from ..runtime.prepared import PreparedMatrix
from ..runtime.store import Rank
from ..runtime.worker import Runtime
from ..sparse import halo, partition
from ..sparse.block import Block, nbytes
from ..sparse.formats import intake
from ..sparse.formats.base import DeviceCSR


class Wanted(NamedTuple):
    splits: tuple[Split, Split] | None
    """Of the rows and the columns. Unless `binding`, they are used only if they suit the matrix."""
    binding: bool
    relabel: str
    order_key: str
    """Names a new relabelling."""
    format: str


class Summary(NamedTuple):
    rows: Split
    columns: Split
    how: str
    sent: int
    received: int
    formats: dict[str, str]


def check_rows(rank: Rank[Runtime], of: str) -> bool:
    """Whether the rows of a gang of one are canonical and finite. If so, `prepare` must follow."""
    runtime, block = rank.store, rank.store.blocks[of]
    rows = _on_device(runtime, block, block.rows(), partial(runtime.allocate, pinned=()))
    if is_sound := intake.is_sound(rows, runtime.device):
        block.uploaded = rows
    return is_sound


def prepare(rank: Rank[Runtime], key: str, of: str, wanted: Wanted) -> Summary:
    matrix = _build(rank, rank.store.blocks[of], wanted, None, ())
    rank.store.cache.matrices[key], plan = matrix, matrix.halo
    sent = sum(run.stop - run.start for run in plan.sends)
    chosen = {name: part.descriptor.description for name, part in matrix.parts.items()}
    return Summary(matrix.rows, matrix.columns, plan.how, sent, plan.receives.total, chosen)


def rebuild(
    rank: Rank[Runtime], matrix: PreparedMatrix, pinned: Collection[PreparedMatrix]
) -> None:
    """All ranks must call it, since rows may have to move, but only evicted formats are built."""
    wanted = Wanted((matrix.rows, matrix.columns), True, "none", "", matrix.format)
    _build(rank, matrix.block, wanted, matrix, pinned)


def positions(rank: Rank[Runtime], split: Split) -> np.ndarray:
    """Where the rank's run of ids lies, in a split with an order."""
    return rank.store.route(rank.gang.rank, split).positions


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
    matrix = matrix or PreparedMatrix(block, *splits, plan, wanted.format)
    if not matrix.parts:
        _fill(runtime, matrix, parts, pinned)
    return matrix


def _fill(
    runtime: Runtime,
    matrix: PreparedMatrix,
    parts: dict[str, csr_array],
    pinned: Collection[PreparedMatrix],
) -> None:
    """It empties `parts`, to free each one once it is on the device."""
    twin, uploaded = runtime.cache.twin(matrix), sum(map(nbytes, parts.values()))
    matrix.entries = sum(part.nnz for name, part in parts.items() if name != "pack")
    if twin:
        matrix.halo, pinned = twin.halo, [*pinned, twin]
    built = {name: CSRCache(format=matrix.format, device=runtime.device) for name in parts}

    def allocate(purpose: str, needed: int, make: Callable[[], Any]) -> Any:
        earlier = sum(cache.buffer_size for cache in built.values())
        return runtime.allocate(purpose, earlier + needed, make, pinned)

    for name, cache in built.items():
        like = twin.parts[name] if twin else None
        adopt(cache, _on_device(runtime, matrix.block, parts.pop(name), allocate), like, allocate)
    if matrix.built:
        runtime.metrics.bytes_rebuilt += uploaded
    else:
        runtime.metrics.bytes_prepared += uploaded
    runtime.cache.fill(matrix, built)


def _on_device(runtime: Runtime, block: Block, part: csr_array, allocate: Allocate) -> DeviceCSR:
    waiting, block.uploaded = block.uploaded, None
    if waiting and part is block.kept_rows:
        return waiting
    upload = partial(intake.uploaded, part, runtime.transfers)
    return allocate("loading the matrix", nbytes(part), upload)
