"""Runs a program as a gang: compiles it once, and gives each rank a job with its own rows."""

import threading
from collections.abc import Sequence
from typing import Any

import dask.config
import numpy as np
from dask.utils import parse_bytes

from gpuflow_workers.errors import InputError
from gpuflow_workers.ir import Partition, Var
from gpuflow_workers.jobs.prepare import Wanted, prepare
from gpuflow_workers.jobs.run import Piece, run
from gpuflow_workers.lru import Recent
from gpuflow_workers.plan import Plan
from gpuflow_workers.splits import Split
from gpuflow_workers.store import Job

from ..compiler import compile_program
from ..compiler.report import Report
from ..ir.program import CheckFailed, Program
from .backend import Backend, Output
from .data import Chunked, MatrixData, Placement, Prepared, Resident, as_declared

_KEPT_PLANS = 128


class GangBackend(Backend):
    transport = "solo"

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.budget = _configured_budget()
        self._plans: Recent[Plan] = Recent(_KEPT_PLANS)
        self._lock = threading.RLock()

    def partition(self, matrix: MatrixData) -> Partition:
        with self._lock:
            if matrix.prepared is None:
                matrix.prepared = self._prepare(matrix)
        return matrix.prepared.partition

    def _prepare(self, matrix: MatrixData) -> Prepared:
        token, order, shared = self.token(), self.token(), matrix.placement
        splits = shared.splits and _flip(shared.splits, matrix.flipped)
        wanted = Wanted(splits, matrix.binding, shared.relabel, order.key, matrix.format)
        summaries = self.ask(prepare, token.key, matrix.stored.token.key, wanted)
        rows, columns, how, *_ = summaries[0]
        if (rows, columns) != splits:
            own = matrix.placement = Placement(shared.relabel) if splits else shared
            own.splits, own.order = _flip((rows, columns), matrix.flipped), self.order_token(rows)
        packed = Split(tuple(summary.sent for summary in summaries)) if how == "packed" else None
        halo = Split(tuple(summary.received for summary in summaries))
        partition = Partition(rows, columns, packed, halo, matrix.stored.entries.total)
        return Prepared(token, partition, how, tuple(summary.formats for summary in summaries))

    def _plan(self, program: Program) -> Plan:
        with self._lock:
            return self._plans.get(program, lambda: compile_program(program, self.ranks))

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        plan = self._plan(program)
        # Scalars are kept on the host: they go in with the next run's arguments for nothing.
        tokens = [self.token(var.layout) if var.shape else None for var in plan.outputs]
        keys = tuple(token.key if token else None for token in tokens)
        wanted = [p for p, token in enumerate(tokens) if p in fetch or token is None]
        fetches = [wanted, *[[p for p in wanted if plan.outputs[p].split]] * (self.ranks - 1)]
        shares = [self._shares(*pair) for pair in zip(plan.inputs, inputs, strict=True)]
        jobs = [Job(run, (plan, keys, *own)) for own in zip(fetches, *shares, strict=True)]
        pieces: dict[int, list[Piece]] = {position: [] for position in wanted}
        for positions, fetched in zip(fetches, self.launch(jobs), strict=True):
            for position, piece in zip(positions, fetched, strict=True):
                pieces[position].append(piece)
        values = {p: _joined(parts, plan.outputs[p]) for p, parts in pieces.items()}
        if code := values.get(len(program.outputs)):
            raise CheckFailed(int(code))
        return [(tokens[p] or values[p].copy(), values.get(p)) for p in range(len(program.outputs))]

    def _shares(self, var: Var, given: Any) -> list[Any]:
        """What each rank is sent for an input."""
        if isinstance(given, MatrixData):
            assert given.prepared
            given = given.prepared.token
        if isinstance(given, Resident):
            return [given.key] * self.ranks
        if not var.is_array:
            return [given, *[None] * (self.ranks - 1)]
        whole = given.array if isinstance(given, Chunked) else given
        parts = [whole[_along(var, run)] for run in var.split.runs()] if var.split else [whole]
        if isinstance(given, Chunked):
            parts = self.for_ranks(as_declared, [(part, part.shape) for part in parts])
        return parts if var.split else parts * self.ranks

    def explain(self, program: Program, inputs: Sequence[Any]) -> str:
        prepared = {p: x.prepared for p, x in enumerate(inputs) if isinstance(x, MatrixData)}
        matrices = {p: (matrix.halo, matrix.formats) for p, matrix in prepared.items() if matrix}
        hosts = {p for p, x in enumerate(inputs) if isinstance(x, np.ndarray | Chunked)}
        report = Report(self._plan(program), self.ranks, self.transport != "comms")
        return "\n".join(report.lines(matrices, hosts))


def _configured_budget() -> int | None:
    limit = dask.config.get("gpuflow.memory-limit", None)
    try:
        if limit is None or parse_bytes(limit) > 1:
            return limit and parse_bytes(limit)
    except (ValueError, TypeError, AttributeError):
        pass
    raise InputError(f'gpuflow.memory-limit must be a size such as "40 GiB", not {limit!r}')


def _flip(splits: tuple[Split, Split], flipped: bool) -> tuple[Split, Split]:
    return splits[::-1] if flipped else splits


def _along(var: Var, rows: Any) -> tuple[Any, ...]:
    return (slice(None),) * var.axis + (rows,)


def _joined(pieces: list[Piece], var: Var) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0].values
    whole = np.empty(var.shape, var.dtype)
    for rank, (values, ids) in enumerate(pieces):
        whole[_along(var, var.rows(rank) if ids is None else ids)] = values
    return whole
