"""Runs a program as a gang: compiles it once, and gives each rank a job with its own rows."""

import threading
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import dask.config
from dask.utils import parse_bytes

from gpuflow_workers.contract.errors import InputError, described
from gpuflow_workers.contract.ir import Partition, Var
from gpuflow_workers.contract.plan import Plan
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs.prepare import Wanted, prepare
from gpuflow_workers.jobs.run import run
from gpuflow_workers.runtime.checkpoints import Schedule
from gpuflow_workers.runtime.frame import Piece
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.support.lru import LRUCache
from gpuflow_workers.support.settings import whole_number

from ..compiler import compile_program
from ..compiler.report import Report
from ..dashboard.jobs import Title
from ..ir.outline import Entry
from ..ir.program import CheckFailed, Program
from ..lines import raising_line
from .backend import Backend, Output
from .data import Chunked, MatrixData, Placement, Prepared, Resident, Token, as_declared
from .pieces import divided, joined
from .port_threads import PortThreads
from .ports import Sink, Source, open_ports
from .titles import EndedJob, note_end, only_fetches_results, printable, title_of

KEPT_PLANS = 128


class _Latest(threading.local):
    job = ""


class GangBackend(Backend):
    transport = "solo"

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.budget = _configured_budget()
        stripes = dask.config.get("gpuflow.transfer-streams", None)
        self.stripes = (
            None if stripes is None else whole_number("gpuflow.transfer-streams", stripes, most=64)
        )
        self._plans: LRUCache[Any] = LRUCache(KEPT_PLANS)
        self._latest = _Latest()
        self._job_numbers = count(uuid.uuid4().int)
        self._interrupted: dict[Title, str] | None = None
        """During work that a loss would repeat, its failed gangs, for the repeats to resume."""

    @abstractmethod
    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]: ...

    @abstractmethod
    def _tell_board(self, news: str, **details: Any) -> None:
        """Calls a method of the board."""

    @contextmanager
    def _recorded(self, job: Job) -> Iterator[tuple[str, Title]]:
        """Gives a gang its name, whose first words Dask shows as that of its tasks."""
        title = title_of(job)
        name = f"gpuflow-{title.kind}-{next(self._job_numbers):032x}"
        try:
            yield name, title
        except BaseException as error:
            self._fail(name, error)
            if self._interrupted is not None:
                self._interrupted[title] = name
            raise
        finally:
            if not only_fetches_results(title):
                self._latest.job = name
                note_end(EndedJob(name, partial(self._fail, name)))

    def conclude(self, outcome: str, converged: bool) -> None:
        self._tell_board("conclude", gang=self._latest.job, outcome=outcome, converged=converged)

    def fail(self, error: BaseException) -> None:
        self._fail(self._latest.job, error)

    def _fail(self, gang: str, error: BaseException) -> None:
        outcome, line = printable(described(error)), raising_line(error)
        self._tell_board("fail", gang=gang, outcome=outcome, raised_at=line and printable(line))

    def partition(self, matrix: MatrixData) -> Partition:
        if (prepared := matrix.prepared) and prepared.token.holders == self.holders:
            return prepared.partition
        return self.retry_on_loss(lambda: self._prepared(matrix).partition, lambda: [matrix])

    def _prepared(self, matrix: MatrixData) -> Prepared:
        if not (matrix.prepared and matrix.prepared.token.holders == self.holders):
            matrix.prepared = None  # its room is needed
            matrix.prepared = self._prepare(matrix)
        return matrix.prepared

    def _prepare(self, matrix: MatrixData) -> Prepared:
        token, order, shared = self.token(), self.token(), matrix.placement
        if shared.chosen_for not in (None, self.holders):
            shared.splits = shared.order = shared.chosen_for = None
        splits = shared.splits and (self.fitted(shared.splits[0]), self.fitted(shared.splits[1]))
        splits = splits and _flip(splits, matrix.flipped)
        wanted = Wanted(splits, matrix.binding, shared.relabel, order.key, matrix.format)
        summaries = self.ask(prepare, token.key, matrix.stored.key, wanted)
        rows, columns, how, *_ = summaries[0]
        if (rows, columns) != splits:
            own = matrix.placement = Placement(shared.relabel) if splits else shared
            own.splits, own.order = _flip((rows, columns), matrix.flipped), self.order_token(rows)
            own.chosen_for = self.holders
        packed = Split(tuple(summary.sent for summary in summaries)) if how == "packed" else None
        halo = Split(tuple(summary.received for summary in summaries))
        partition = Partition(rows, columns, packed, halo, matrix.stored.entries.total)
        return Prepared(token, partition, how, tuple(summary.formats for summary in summaries))

    def _plan(self, program: Program, inputs: Sequence[Any]) -> Plan:
        return self._plans.get(program, lambda: compile_program(program, self.ranks))

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        plan = self._plan(program, inputs)
        port_threads = PortThreads(self, plan, open_ports(inputs) if plan.ports else {})
        return self._execute(plan, len(program.outputs), inputs, fetch, port_threads)

    def _execute(
        self,
        plan: Plan,
        outputs: int,
        inputs: Sequence[Any],
        fetch: set[int],
        port_threads: PortThreads,
        schedule: Schedule | None = None,
    ) -> list[Output]:
        """The plan may have one more output, the status of its checks."""
        # Scalars are kept on the host: they go in with the next run's arguments for nothing.
        kept = {
            p: self.resident(v.shape, v.dtype, v.layout)
            for p, v in enumerate(plan.outputs)
            if v.shape
        }
        keys = {p: array.token.key for p, array in kept.items()}
        wanted = [p for p in range(len(plan.outputs)) if p in fetch or p not in kept]
        in_pieces = [p for p in wanted if p in kept and plan.outputs[p].split]
        jobs = [
            Job(run, (plan, keys, schedule, in_pieces if rank else wanted, *given))
            for rank, given in enumerate(self._shares(plan, inputs))
        ]
        outcomes = self._served(jobs, port_threads)
        values = {p: piece.values for p, piece in outcomes[0].items()}
        for p in in_pieces:
            values[p] = joined([outcome[p] for outcome in outcomes], plan.outputs[p])
        if code := values.get(outputs):
            raise CheckFailed(int(code))
        return [(kept.get(p) or values[p].copy(), values.get(p)) for p in range(outputs)]

    def _served(self, jobs: Sequence[Job], port_threads: PortThreads) -> list[dict[int, Piece]]:
        try:
            outcomes = self.launch(jobs, port_threads)
        except BaseException as error:
            try:
                port_threads.raise_cause_of(error)
            except BaseException as cause:
                self.fail(cause)
                raise
            raise
        port_threads.finish()
        return outcomes

    def _shares(self, plan: Plan, inputs: Sequence[Any]) -> list[list[Any]]:
        """What each rank is sent for the inputs. Scalars go as they are, unless Dask has them."""
        shares = [list(inputs) for _ in self.holders]
        for at in range(len(inputs)) if Chunked in map(type, inputs) else plan.other_inputs:
            for own, part in zip(shares, self._parts(plan.inputs[at], inputs[at]), strict=True):
                own[at] = part
        return shares

    def _parts(self, var: Var, given: Any) -> list[Any]:
        """Of one input, by rank."""
        if isinstance(given, MatrixData):
            assert given.prepared
            given = given.prepared.token
        if isinstance(given, Resident | Token):
            return [given.key] * self.ranks
        if not var.is_array:
            return [None if isinstance(given, Source | Sink) else given] * self.ranks
        if not isinstance(given, Chunked):
            return divided(given, var, self.ranks)
        parts = divided(given.array, var, 1)
        parts = self.for_ranks(as_declared, [(part, part.shape) for part in parts])
        return parts if var.split else parts * self.ranks

    def explain(self, program: Program, inputs: Sequence[Any]) -> list[Entry]:
        prepared = {p: x.prepared for p, x in enumerate(inputs) if isinstance(x, MatrixData)}
        matrices = {p: (matrix.halo, matrix.formats) for p, matrix in prepared.items() if matrix}
        hosts = {p for p, var in enumerate(program.inputs) if var.is_array and not var.layout}
        report = Report(self._plan(program, inputs), self.ranks, self.transport != "comms")
        return list(report.entries(matrices, hosts))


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
