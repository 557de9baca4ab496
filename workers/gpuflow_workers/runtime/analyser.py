"""Carries out a plan's analyses on one rank. All ranks must build each of them together.

Values that an analysis needs are computed in an earlier run. For a scatter by constant ids, in a
loop or between ranks, the analysis sorts the ids once, so that each row can sum its own items in
order.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..codegen.ctext.stand_ins import LateArray
from ..contract.analyses import (
    Analysis,
    Formatted,
    Gathering,
    Partition,
    PatternKeys,
    PlacedRows,
    ProductPatterns,
    Reordering,
    RowIds,
    Segments,
    StoredRows,
    Traversed,
    WalkedRows,
)
from ..contract.ir import Var
from ..contract.plan import Plan
from ..contract.sizes import NO_SIZES, Sizes
from ..contract.splits import Relabelled, Split
from ..parts.cache import CSRCache
from ..primitives.communicator import Communicator
from ..primitives.exchange import ExchangePlan, Planned, plan_exchange
from ..primitives.orders import own_ids, positions_of, redistributed
from ..sparse import halo, partition
from ..sparse.formats.base import DeviceCSR
from ..sparse.formats.plain import PlainRows, longest_row
from ..sparse.patterns import LocalRows, moved
from ..sparse.spgemm import factors as spgemm
from .evictable import Analysed
from .store import Rank, entries_to_work_on
from .worker import Runtime

_WORKING_BYTES = 32
"""The bytes of indices for each entry or id that are alive at once while it is analysed."""


class Request(NamedTuple):
    key: Hashable
    owners: tuple[str, ...]
    build: Callable[[], Analysed]


class Analyser:
    def __init__(self, rank: Rank[Runtime]) -> None:
        self._rank, self._runtime, self._gang = rank, rank.store, rank.gang
        self._device = rank.store.device

    def request(self, via: Analysis, plan: Plan, given: Sequence[Any]) -> Request:
        split = plan.sizes.split
        match via:
            case StoredRows(pattern):
                block = given[pattern].block
                return Request(("stored", block), (block,), partial(self._stored, block))
            case PlacedRows(pattern, by_lanes=True) if self._gang.size == 1:
                block = given[pattern].block
                return Request(("lanes", block), (block,), partial(self._whole, block, None))
            case PlacedRows(pattern, placed):
                return self.placed_rows(given[pattern], placed, plan.sizes)
            case Formatted(rows, format, dtype, position, tag):
                keys = given[rows.pattern]
                values = None if position is None else (given[position], plan.inputs[position])
                key = (
                    "format",
                    keys.placement,
                    format,
                    dtype,
                    values[0] if values else (plan.key, tag),
                )
                owners = (keys.placement, *([_owner(values[0])] if values else []))
                is_last_use = partial(_is_only_reader, via, keys.block, plan, given)
                sized = partial(rows.partition.resized, plan.sizes)
                build = partial(self._formatted, key, keys, sized, values, is_last_use)
                return Request(key, owners, build)
            case WalkedRows(rows):
                keys, placed = given[rows.pattern], rows.partition.resized(plan.sizes)
                return Request(("walked", *keys), keys, partial(self._walked, keys, placed))
            case Traversed(rows, outgoing):
                keys, block = given[rows.pattern], given[outgoing].block
                build = partial(self._traversed, keys, rows.partition.resized(plan.sizes), block)
                return Request(("traversed", *keys, block), (*keys, block), build)
            case ProductPatterns(left, right, result):
                blocks = tuple(given[at].block for at in (left, right, result))
                return Request(("product", *blocks), blocks, partial(self._product, *blocks))
            case Gathering(ids, source, result) | Segments(ids, source, result):
                splits, is_gather = (split(source), split(result)), isinstance(via, Gathering)
                method = self._gathering if is_gather else self._segments
                owners = _owner(given[ids]), *_orders_of(*splits)
                key = is_gather, given[ids], *splits  # type: ignore[assignment]
                return Request(key, owners, partial(method, given[ids], plan.inputs[ids], *splits))
            case Reordering(name, into):
                build = partial(self._reordering, ordered := split(name), into)
                return Request((ordered, into, self._gang.rank), _orders_of(ordered), build)
            case RowIds(name):
                build = partial(self._row_ids, ordered := split(name))
                return Request((ordered, self._gang.rank), _orders_of(ordered), build)
        raise AssertionError(f"no worker knows the analysis {via}")

    def placed_rows(self, keys: PatternKeys, placed: Partition, sizes: Sizes = NO_SIZES) -> Request:
        key = "placed", keys.block, keys.placement
        return Request(key, keys, lambda: self._placed(keys.block, placed.resized(sizes)))

    def build(self, request: Request) -> Analysed:
        """Carries out an analysis and keeps it. What the build used may be evicted afterwards."""
        evictable = self._runtime.evictable
        with self._gang.activity.spending("prepare"), evictable.pinning():
            analysed = request.build()
        return evictable.get(request.key) or self.keep(request, analysed)

    def keep(self, request: Request, analysed: Analysed) -> Analysed:
        analysed.finish(self._device, self._gang.rank, self._gang.size)
        self._runtime.evictable.put(request.key, request.owners, analysed)
        return analysed

    def needed(self, request: Request) -> Analysed:
        analysed = self._runtime.evictable.get(request.key)
        is_missing = any(self._gang.all_gather(analysed is None))
        return self.build(request) if is_missing or not analysed else analysed

    def communicator(self, what: str, entries: float, count: int) -> Communicator:
        """A communicator, with room for work on `count` entries if that runs on the device."""
        comm = self._rank.communicator(entries)
        if comm.xp is not np and self._gang.size > 1:
            self._runtime.allocate(what, _WORKING_BYTES * count, tuple)
        return comm

    def _whole(self, key: str, longest: int | None) -> Analysed:
        """The analysis that is just the rows as they are stored."""
        block, on_device = self._runtime.block(key), self._runtime.on_device
        rows = PlainRows(
            on_device(block["indptr"]), on_device(block["indices"]), longest, self._device
        )
        return Analysed(rows, entries=block.entries)

    def _longest(self, key: str) -> int:
        block = self._runtime.block(key)
        if block.longest is None:
            indptr = block["indptr"]
            block.longest = longest_row(self._runtime.on_device(indptr), self._device, indptr.host)
        return block.longest

    def _stored(self, key: str) -> Analysed:
        analysed = self._whole(key, self._longest(key))
        analysed.tables = {"indptr": analysed.rows.indptr, "places": analysed.rows.places}
        return analysed

    def _placed(self, key: str, placed: Partition) -> Analysed:
        if self._gang.size == 1:
            return self._whole(key, self._longest(key))
        block = self._runtime.block(key)
        entries = 0 if placed.entries.order else entries_to_work_on(block)
        comm = self.communicator("placing the matrix", entries, block.entries)
        own, orders = self._rank.pattern(block, comm), self._runtime.orders
        own = partition.place(comm, own, block.split, placed.rows, placed.columns, orders).own
        return self.with_halo(comm, own, placed.columns)

    def with_halo(
        self, comm: Communicator, own: LocalRows, columns: Split, must_pack: bool = False
    ) -> Analysed:
        planned = plan_exchange(comm, own.indices, columns, must_pack)
        indptr, places = self._sent("placing the matrix", comm, own.indptr, planned.places)
        longest = longest_row(indptr, self._device, own.indptr if comm.xp is np else None)
        analysed = self._exchange(comm, planned._replace(places=None))
        analysed.rows, analysed.entries = (
            PlainRows(indptr, places, longest, self._device),
            len(places),
        )
        analysed.interior = halo.interior(comm, own.indptr, planned.remote)
        return analysed

    def _walked(self, keys: PatternKeys, placed: Partition) -> Analysed:
        """The tables for users' kernels.

        They are made on the host, since only it has the orders.
        """
        placed.columns.require_within_limit()
        if self._gang.size == 1:
            whole = self._whole(keys.block, 0)
            indptr, places = whole.rows.read_arrays
            tables = {"indptr": indptr, "places": places.astype(np.int32, copy=False)}
            return Analysed(tables=tables, entries=whole.entries)
        rows, comm = self.needed(self.placed_rows(keys, placed)), self._rank.communicator()
        assert rows.rows
        indptr, places, found = rows.rows.indptr, rows.rows.places, {}
        if placed.halo or placed.columns.order:
            ids = own_ids(placed.columns, comm.rank, self._runtime.orders).astype(np.int64)
            if placed.halo:
                exchange = rows.exchange
                assert exchange
                source = ids[comm.fetched(rows.tables["pack"])] if "pack" in rows.tables else ids
                runs = [source[run] for run in exchange.sends]
                sent = Split(tuple(map(len, runs)))
                ids = np.append(ids, comm.exchange(np.concatenate(runs), sent, exchange.receives))
            found["ids"] = ids
        if placed.columns.order:
            by = ids[comm.fetched(places)], comm.owners(comm.fetched(indptr))
            found["order"] = np.lexsort(by).astype(np.int64, copy=False)
        arrays = self._sent("placing the matrix", comm, *found.values())
        tables = dict(zip(found, arrays, strict=True))
        tables |= {"indptr": indptr, "places": places.astype(np.int32, copy=False)}
        return Analysed(None, {}, rows.tables | tables, rows.exchange, entries=rows.entries)

    def _traversed(self, keys: PatternKeys, placed: Partition, outgoing: str) -> Analysed:
        rows = self.needed(self.placed_rows(keys, placed))
        indptr, places = rows.rows.read_arrays
        if self._gang.size == 1:
            by_source = self._whole(outgoing, 0).rows.read_arrays
        else:
            comm = self.communicator("sorting the edges", rows.entries, rows.entries)
            received = rows.exchange.receives.total if rows.exchange else 0
            order, starts = comm.grouped(comm.fetched(places), len(indptr) - 1 + received)
            targets = comm.owners(comm.fetched(indptr))[order].astype(np.int32)
            wide = (array.astype(indptr.dtype, copy=False) for array in (starts, order))
            by_source = self._sent("sorting the edges", comm, next(wide), targets, next(wide))
        tables = dict(zip(("starts", "targets", "entries"), by_source, strict=False))
        tables |= {"indptr": indptr, "places": places}
        return Analysed(None, {}, rows.tables | tables, rows.exchange, entries=rows.entries)

    def _sent(self, what: str, comm: Communicator, *arrays: Any) -> list[Any]:
        nbytes = sum(array.nbytes for array in arrays)
        return self._runtime.allocate(what, nbytes, lambda: list(map(comm.sent, arrays)))

    def _exchange(self, comm: Communicator, planned: Planned) -> Analysed:
        tables = {
            name: t for name in ("pack", "places") if (t := getattr(planned, name)) is not None
        }
        sent = self._sent("planning an exchange", comm, *tables.values())
        return Analysed(tables=dict(zip(tables, sent, strict=True)), exchange=planned.plan)

    def _formatted(
        self,
        key: Any,
        keys: PatternKeys,
        sized: Callable[[], Partition],
        values: tuple[str, Var] | None,
        is_last_use: Callable[[], bool],
    ) -> Analysed:
        """Builds a format. Other values on the same pattern share their analysis and indices."""
        runtime, evictable, placed = self._runtime, self._runtime.evictable, sized()
        kin = (item for of, item in evictable.items() if _is_kin(of, key))
        if sibling := next(kin, None):
            evictable.use(sibling)
        rows = sibling
        if any(self._gang.all_gather(sibling is None)):
            is_alone, request = self._gang.size == 1, self.placed_rows(keys, placed)
            rows = self._whole(keys.block, 0) if is_alone else self.needed(request)
        data = self._values(*values, placed.entries) if values else LateArray(key[3])
        if kept := evictable.get(key):
            return kept
        assert rows
        if self._device.is_host:
            runtime.to_drop.add(keys.block)
        if sibling:
            caches = {name: self._refilled(cache, data) for name, cache in sibling.caches.items()}
        else:
            # Memory peaks here, so free any rows that can be made again as early as possible.
            is_dropped = is_last_use() and keys.block in runtime.drop_blocks()
            parts = self._parts(rows, data, placed)
            rows.rows = None if is_dropped else rows.rows
            caches = self._built(parts, key[2])
        runtime.metrics.matrix_builds += 1
        runtime.metrics.matrix_misses += evictable.was_evicted(key)
        return Analysed(None, caches, rows.tables, rows.exchange, rows.interior, rows.entries)

    def _refilled(self, cache: CSRCache, data: Any) -> CSRCache:
        nbytes = 0 if isinstance(data, LateArray) else data.nbytes
        return self._runtime.allocate("new values", nbytes, partial(cache.with_values, data))

    def _parts(self, rows: Analysed, data: Any, placed: Partition) -> dict[str, DeviceCSR]:
        assert rows.rows
        own = placed.columns.sizes[self._gang.rank]
        columns = own + (rows.exchange.receives.total if rows.exchange else 0)
        whole = DeviceCSR(rows.rows.indptr, rows.rows.places, data, columns)
        work = self.communicator("preparing the matrix", whole.nnz, whole.nnz)
        if not placed.halo:
            return {"inner": whole}
        return dict(zip(("inner", "outer"), halo.parts(work, whole, own), strict=True))

    def _built(self, parts: dict[str, DeviceCSR], format: str) -> dict[str, CSRCache]:
        caches: dict[str, CSRCache] = {}

        def allocate(purpose: str, needed: int, make: Callable[[], Any]) -> Any:
            earlier = sum(cache.buffer_size for cache in caches.values())
            return self._runtime.allocate(purpose, earlier + needed, make)

        for name, part in parts.items():
            cache = CSRCache(format=format, device=self._device)
            cache.update(part, allocate=allocate)
            caches[name] = cache
        return caches

    def _values(self, key: str, var: Var, entries: Split) -> Any:
        runtime = self._runtime
        runtime.let_spill(key)
        if var.split == entries:
            return runtime.on_device(runtime.held_as(key, self._gang.rank))
        comm = self.communicator(
            "moving the matrix's values", count := var.nbytes(self._gang.rank) // 8, count
        )
        own = self._rank.array(key, comm)
        own = redistributed(comm, own, var.split, entries, runtime.orders)
        return self._sent("moving the matrix's values", comm, own)[0]

    def _product(self, *keys: str) -> Analysed:
        blocks, comm = list(map(self._runtime.block, keys)), self._rank.communicator(inf)
        (a, b, c), (left, right, result) = blocks, (self._rank.pattern(x, comm) for x in blocks)
        analysed = Analysed(entries=a.entries)
        if comm.size == 1:
            factors = spgemm.alone(left, right, b.columns)
        else:
            self.communicator("analysing a product", inf, a.entries)
            result = moved(comm, result, c.split, a.split)
            needs = spgemm.needs_of(comm, left.indices, b.split)
            factors, sent, received = spgemm.with_halo(comm, left, right, b.columns, needs)
            pack = comm.entries_of(right.indptr, needs.requests.rows)[0]
            analysed.tables = {"pack": pack.astype(np.int32, copy=False)}
            analysed.exchange = ExchangePlan("packed", sent.runs(), received)
            analysed.made = comm.split_of(len(result.indices))
        factors, narrow, _ = spgemm.narrowed(comm, factors, result)
        analysed.rows = spgemm.ProductRows(factors, narrow or result)
        return analysed

    def _ids(self, key: str, var: Var, split: Split, of: Split) -> tuple[Communicator, Any]:
        """Moves ids to `split`, and turns them into positions in the split that they index."""
        count, orders = split.sizes[self._gang.rank], self._runtime.orders
        is_alone = self._gang.size == 1  # and so the ids may have come straight from CuPy
        comm = self.communicator("analysing indices", inf if is_alone and count else count, count)
        ids = redistributed(comm, self._rank.array(key, comm), var.split, split, orders)
        return comm, positions_of(comm, comm.xp.clip(ids, 0, of.total - 1), of, orders)

    def _gathering(self, key: str, var: Var, source: Split, result: Split) -> Analysed:
        comm, positions = self._ids(key, var, result, source)
        return self._exchange(comm, plan_exchange(comm, positions, source, must_pack=True))

    def _segments(self, key: str, var: Var, source: Split, result: Split) -> Analysed:
        comm, targets = self._ids(key, var, source, result)
        own, items = comm.send_to_owners(targets, [comm.positions(source)], result)
        order, indptr = comm.grouped(own, result.sizes[comm.rank])
        return self.with_halo(comm, LocalRows(indptr, items[order]), source, must_pack=True)

    def _reordering(self, split: Split, into: bool) -> Analysed:
        count, orders = split.sizes[self._gang.rank], self._runtime.orders
        comm = self.communicator("reordering rows", count, count)
        if into:
            positions = comm.fetched(own_ids(split, comm.rank, orders))
        else:
            positions = positions_of(comm, comm.positions(split), split, orders)
        return self._exchange(comm, plan_exchange(comm, positions, split, must_pack=True))

    def _row_ids(self, split: Split) -> Analysed:
        ids = own_ids(split, self._gang.rank, self._runtime.orders).astype(np.int64, copy=False)
        (sent,) = self._sent("numbering the rows", self._rank.communicator(), ids)
        return Analysed(tables={"ids": sent})


def formats_of(runtime: Runtime, placement: str, values: str) -> list[tuple[str, str]]:
    """The name and the description of each part, in the formats that a matrix has just now."""
    return [
        (name, cache.descriptor.description)
        for key, analysed in runtime.evictable.items()
        if key[:2] == ("format", placement) and key[4] == values
        for name, cache in analysed.caches.items()
    ]


def _is_kin(key: Any, other: Any) -> bool:
    """Whether two formats can share a structure. cuSPARSE's can only within one dtype."""
    return key[:3] == other[:3] and (key[2] != "cusparse" or key[3] == other[3])


def _owner(key: str) -> str:
    return key.partition("#")[0]


def _orders_of(*splits: Split) -> tuple[str, ...]:
    return tuple(split.order.key for split in splits if isinstance(split.order, Relabelled))


def _is_only_reader(via: Analysis, block: str, plan: Plan, given: Sequence[Any]) -> bool:
    read = (given[at] for at in plan.other_inputs if at not in plan.unread)
    return plan.analyses == (via,) and block not in [_owner(x) for x in read if type(x) is str]
