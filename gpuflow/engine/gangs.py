"""Runs a program as a gang: compiles it once, and gives each rank a job with its own rows."""

import threading
import uuid
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from gpuflow_workers.ir import Layout, Partition, Split, Var
from gpuflow_workers.lru import Recent
from gpuflow_workers.plan import Plan
from gpuflow_workers.runtime import Job, Prepare, Run

from ..compiler import compile_program
from ..compiler.report import Report
from ..ir.program import CheckFailed, Program
from .backend import Backend, Output
from .data import HostMatrix, Prepared, Resident

_KEPT_PLANS = 128


class GangBackend(Backend):
    transport = "solo"

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.prefix = f"{owner}/{uuid.uuid4().hex}/"
        """Starts the key of everything that this engine leaves on the devices."""
        self._numbers = count()
        self._plans: Recent[Plan] = Recent(_KEPT_PLANS)
        self._lock = threading.RLock()

    @abstractmethod
    def launch(self, jobs: Sequence[Job]) -> list[Any]:
        """Each rank's result, or the error of the first to fail."""

    @abstractmethod
    def release(self, key: str) -> None:
        """Called by the garbage collector, so it must not block."""

    def _token(self, layout: Layout | None = None) -> Resident:
        token = Resident(f"{self.prefix}{next(self._numbers)}", layout)
        weakref.finalize(token, self.release, token.key).atexit = False
        return token

    def partition(self, matrix: HostMatrix) -> Partition:
        with self._lock:
            if matrix.prepared is None:
                matrix.prepared = self._prepare(matrix)
        return matrix.prepared.partition

    def _prepare(self, matrix: HostMatrix) -> Prepared:
        token, csr = self._token(), matrix.csr
        blocks = [csr[matrix.rows.rows(r)] for r in range(self.ranks)] if self.ranks > 1 else [csr]
        summaries = self.launch([Prepare(token.key, block, matrix.columns) for block in blocks])
        sent = Split(tuple(summary.sent for summary in summaries))
        halo = Split(tuple(summary.received for summary in summaries))
        partition = Partition(matrix.rows, matrix.columns, sent, halo, csr.nnz)
        return Prepared(token, partition, tuple(summary.formats for summary in summaries))

    def _plan(self, program: Program) -> Plan:
        with self._lock:
            return self._plans.get(program, lambda: compile_program(program, self.ranks))

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        plan = self._plan(program)
        # Scalars are kept on the host: they go in with the next run's arguments for nothing.
        tokens = [self._token(var.layout) if var.shape else None for var in plan.outputs]
        keys = tuple(token.key if token else None for token in tokens)
        wanted = [p for p, token in enumerate(tokens) if p in fetch or token is None]
        jobs = [
            Run(
                plan,
                tuple(_share(*pair, rank) for pair in zip(plan.inputs, inputs, strict=True)),
                keys,
                tuple(p for p in wanted if rank == 0 or plan.outputs[p].split),
            )
            for rank in range(self.ranks)
        ]
        pieces: dict[int, list[np.ndarray]] = {position: [] for position in wanted}
        for job, fetched in zip(jobs, self.launch(jobs), strict=True):
            for position, piece in zip(job.fetch, fetched, strict=True):
                pieces[position].append(piece)
        values = {
            p: np.concatenate(parts, plan.outputs[p].axis) if len(parts) > 1 else parts[0]
            for p, parts in pieces.items()
        }
        if code := values.get(len(program.outputs)):
            raise CheckFailed(int(code))
        return [(tokens[p] or values[p].copy(), values.get(p)) for p in range(len(program.outputs))]

    def explain(self, program: Program, inputs: Sequence[Any]) -> str:
        matrices = {p: x.prepared for p, x in enumerate(inputs) if isinstance(x, HostMatrix)}
        formats = {p: prepared.formats for p, prepared in matrices.items() if prepared}
        hosts = {position for position, x in enumerate(inputs) if isinstance(x, np.ndarray)}
        report = Report(self._plan(program), self.ranks, self.transport != "comms")
        return "\n".join(report.lines(formats, hosts))


def _share(var: Var, given: Any, rank: int) -> Any:
    """What a rank is sent for an input."""
    if isinstance(given, HostMatrix):
        assert given.prepared
        return given.prepared.resident.key
    if isinstance(given, Resident):
        return given.key
    if var.split:
        return given[(slice(None),) * var.axis + (var.rows(rank),)]
    return given if var.is_array or rank == 0 else None
