"""Runs a program as a gang: compiles it once, and gives each rank a job with its own rows."""

import threading
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from gpuflow_workers.codegen.ctext.dialects import WARP
from gpuflow_workers.contract.analyses import Partition, PatternKeys, PatternType
from gpuflow_workers.contract.errors import described
from gpuflow_workers.contract.ir import REGISTER_WIDTH, Var
from gpuflow_workers.contract.pieces import Piece
from gpuflow_workers.contract.plan import KEPT_PLANS, Plan
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs.prepare import WantedSplits, prepare
from gpuflow_workers.jobs.run import describe, run
from gpuflow_workers.runtime.checkpoints import Schedule
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.support.lru import LRUCache
from gpuflow_workers.support.settings import setting

from ..compiler import compile_program
from ..compiler.generalize import Form
from ..compiler.infer_splits import partition_patterns
from ..compiler.orders import NARROW_ON_A_CPU
from ..compiler.report import Findings, Report
from ..compiler.resume import resumable
from ..compiler.simplify import simplify
from ..dashboard.jobs import Title
from ..ir.outline import Entry
from ..ir.program import CheckFailed, Program
from ..ir.subprograms import inlined
from ..lines import raising_line
from .backend import Backend, Output
from .data import Chunked, Entries, OfStored, PatternData, Prepared, Resident, as_declared
from .pieces import divided, joined
from .port_threads import PortThreads
from .ports import FeedSource, TapSink, open_ports
from .titles import (
    BACKUP,
    EndedJob,
    follow_set_up,
    note_end,
    only_fetches_results,
    printable,
    title_of,
)


class _Latest(threading.local):
    job = ""


class GangBackend(Backend):
    transport = "solo"

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.budget = setting("gpuflow.memory-limit")
        self.stripes = setting("gpuflow.transfer-streams")
        self._plans: LRUCache[Any] = LRUCache(KEPT_PLANS)
        self._generic_plans: LRUCache[Plan] = LRUCache(KEPT_PLANS)
        self._acts_as_gpu = setting("gpuflow.cpu.slice-height") == WARP
        self._latest = _Latest()
        self._job_numbers = count(uuid.uuid4().int)
        self._interrupted: dict[Title, str] | None = None
        """The gangs that have failed within `retry_on_loss`, for their repeats to resume."""

    @abstractmethod
    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]: ...

    @abstractmethod
    def _tell_board(self, news: str, **details: Any) -> None:
        """Calls a method of the board."""

    @contextmanager
    def _recorded(self, job: Job) -> Iterator[tuple[str, Title, str]]:
        """Records a gang. Yields its name, which Dask shows, its title, and the gang it follows."""
        title = title_of(job)
        name = f"gpuflow-{title.kind}-{next(self._job_numbers):032x}"
        try:
            yield name, title, follow_set_up(name, title)
        except BaseException as error:
            self._fail(name, error)
            if self._interrupted is not None:
                self._interrupted[title] = name
            raise
        finally:
            if not (title.kind == BACKUP or only_fetches_results(title)):
                self._latest.job = name
                note_end(EndedJob(name, partial(self._fail, name)))

    def conclude(self, outcome: str, converged: bool) -> None:
        self._tell_board("conclude", gang=self._latest.job, outcome=outcome, converged=converged)

    def fail(self, error: BaseException) -> None:
        self._fail(self._latest.job, error)

    def _fail(self, gang: str, error: BaseException) -> None:
        outcome, line = printable(described(error)), raising_line(error)
        self._tell_board("fail", gang=gang, outcome=outcome, raised_at=line and printable(line))

    def partition(self, pattern: PatternData) -> Partition:
        if prepared := pattern.prepared_for(self.holders):
            return prepared.partition
        return self.retry_on_loss(partial(self._partition, pattern), lambda: [pattern])

    def _partition(
        self, pattern: PatternData, rows: Split | None = None, columns: Split | None = None
    ) -> Partition:
        """Partitions a pattern, in these splits if they suit it, else a relative's or its own."""
        if prepared := pattern.prepared_for(self.holders):
            return prepared.partition
        pattern.prepared, token = None, self.token()  # free the old partition first
        if self.ranks == 1:
            stored = pattern.stored.partition
            for split in (stored.rows, stored.columns):
                split.require_within_limit()
            pattern.prepared = Prepared(token, stored, Split((0,)))
            return stored
        for reference, is_transposed in pattern.relatives:
            if (relative := reference()) and (prepared := relative.prepared_for(self.holders)):
                theirs = prepared.partition[1::-1] if is_transposed else prepared.partition[:2]
                rows, columns = rows or theirs[0], columns or theirs[1]
        if pattern.splits:
            rows, columns = map(self.fitted, pattern.splits)
        orders = self.token(), self.token()
        wanted = WantedSplits(
            rows, columns, bool(pattern.splits), pattern.relabel, *(t.key for t in orders)
        )
        answers = self.ask(prepare, PatternKeys(pattern.stored.key, token.key), wanted)
        (found, *_), halos = zip(*answers, strict=True)
        kept = tuple(map(self.order_token, found[:3]))
        pattern.prepared = Prepared(token, found, Split(halos), kept)
        return found

    def _patterns(self, program: Program, inputs: Sequence[Any]) -> dict[int, PatternType]:
        """The patterns' types by position. It first partitions those that are multiplied."""
        if not program.patterns:
            return {}
        multiplied, placed = program.multiplied_patterns, {}
        for at in multiplied:
            if prepared := inputs[at].prepared_for(self.holders):
                placed[at] = prepared.partition
            elif self.ranks == 1 or inputs[at].splits:
                placed[at] = self._partition(inputs[at])

        def partition(at: int, rows: Split | None, columns: Split | None) -> Partition:
            placed[at] = self._partition(inputs[at], rows, columns)
            return placed[at]

        if pending := [at for at in multiplied if at not in placed]:
            pending.sort(key=lambda at: -inputs[at].stored.entries.total)
            partition_patterns(simplify(inlined(program)), dict(placed), pending, partition)
        return {
            at: PatternType(at, inputs[at].stored.partition, placed.get(at))
            for at in program.patterns
        }

    def _plan(self, program: Program, inputs: Sequence[Any]) -> Plan:
        patterns = self._patterns(program, inputs)
        return self._plans.get(
            (program, *patterns.values()), partial(self._sized, program, patterns)
        )

    def _sized(
        self, program: Program, patterns: dict[int, PatternType], is_resumable: bool = False
    ) -> Plan:
        def compiled() -> Plan:
            generic, types, ranks = form.generalized()
            generic = resumable(generic) if is_resumable else generic
            return compile_program(generic, types, ranks, narrow)

        form = Form(program, patterns, self.ranks)
        is_gpu = self.device == "cuda" or self._acts_as_gpu
        narrow = REGISTER_WIDTH if is_gpu else NARROW_ON_A_CPU
        return self._generic_plans.get((form.key, is_resumable, narrow), compiled).at(form.sizes)

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        plan = self._plan(program, inputs)
        port_threads = PortThreads(self, plan, inputs, open_ports(inputs) if plan.ports else {})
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
        """Runs a plan. Beyond `outputs`, the plan may have the status of its checks."""
        # Scalars stay on the host, since they cost nothing to send with the next run's arguments.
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
        """What each rank is sent for one input."""
        if isinstance(given, (Resident, Entries)):
            return [given.key] * self.ranks
        if isinstance(given, PatternData):
            placement = given.prepared.token.key if given.prepared else ""
            return [PatternKeys(given.stored.key, placement)] * self.ranks
        if not var.is_array:
            return [None if isinstance(given, FeedSource | TapSink) else given] * self.ranks
        if not isinstance(given, Chunked):
            return divided(given, var, self.ranks)
        parts = divided(given.array, var, 1)
        parts = self.for_ranks(as_declared, [(part, part.shape) for part in parts])
        return parts if var.split else parts * self.ranks

    def explain(self, program: Program, inputs: Sequence[Any]) -> list[Entry]:
        plan, findings = self._plan(program, inputs), {}
        hosts = {p for p, var in enumerate(program.inputs) if var.is_array and not var.layout}
        if plan.analyses:
            pairs = zip(plan.inputs, inputs, strict=True)
            keys = [
                self._parts(v, x)[0] if isinstance(x, Resident | OfStored) else None
                for v, x in pairs
            ]
            for via, *by_rank in zip(plan.analyses, *self.ask(describe, plan, *keys), strict=True):
                sent, received, made, formats = zip(*by_rank, strict=True)
                findings[via] = Findings(Split(sent), Split(received), made[0], formats)
        return list(Report(plan, findings, self.transport != "comms").entries(hosts))
