"""A cluster's engine that goes on when its workers change."""

import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import Any

import dask.config
import numpy as np
from distributed import Client
from distributed.comm import CommClosedError

from gpuflow_workers.contract.errors import OutOfMemory, Unreachable, WorkerLost
from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.ops.transfers import Resplit
from gpuflow_workers.contract.plan import Plan
from gpuflow_workers.contract.splits import Dealt, Relabelled, Split
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.support.lru import LRUCache
from gpuflow_workers.support.settings import whole_number

from ...compiler.resume import resumable, retyped
from ...ir.outline import Entry
from ...ir.program import Loop, Program
from ...lines import user_line, warn
from ...split import GBlock, resolved
from ..backend import H, Output, T, acting
from ..data import Entries, Resident
from ..gangs import KEPT_PLANS
from ..lineage import descend, lineage_of, repeatable_parts
from ..port_threads import PortThreads
from ..ports import open_ports
from .backend import ClusterBackend
from .lease import NEWS_SECONDS, GangCancelled
from .progress import Compiled, Progress
from .restore import Restorer
from .worker_group import named

_SYMPTOMS = (
    Unreachable,
    GangCancelled,
    CancelledError,
    ConnectionError,
    TimeoutError,
    CommClosedError,
)


class RecoveringBackend(ClusterBackend):
    def __init__(self, client: Client, device: str) -> None:
        self._retries = whole_number("gpuflow.retries", dask.config.get("gpuflow.retries", 3), 0)
        super().__init__(client, device)
        self._former_sizes: set[int] = set()
        self._repeatable: LRUCache[list[Any]] = LRUCache(KEPT_PLANS)
        self._current: LRUCache[Program] = LRUCache(KEPT_PLANS)
        """Programs as they are for the present workers."""
        self._restorer: Restorer | None = None
        """That of the running attempt."""
        self._progress: Progress | None = None
        self._unreported: list[str] = []
        """Lost workers that the user has not been told of."""

    def retry_on_loss(self, work: Callable[[], T], needs: Callable[[], Sequence[Any]] = tuple) -> T:
        with self.sync_order.take():
            if self._restorer:  # the outermost work is the one to repeat
                self._restorer.restore(needs())
                return work()
            acting.backend, self._interrupted = self, {}
            try:
                with self.group.watched():
                    result = self._until_done(work, needs)
                self._report()
                return result
            except WorkerLost:
                self._unreported = []
                raise
            finally:
                acting.backend = self._restorer = self._progress = self._interrupted = None

    def _until_done(self, work: Callable[[], T], needs: Callable[[], Sequence[Any]]) -> T:
        if not (self._tokens or self.has_a_lease) and self.group.has_lost(within=0):
            self.welcome()
        losses, saved_at, progress, has_collected = 0, None, self._progress, False
        while True:
            self._restorer = restorer = Restorer(self)
            restorer.require(needed := needs())
            if self.group.lost:
                self._regroup()
            try:
                restorer.restore(needed)
                return work()
            except Exception as error:
                had_effects = (
                    progress and progress.port_threads and progress.port_threads.has_had_effects
                )
                if not self.group.has_lost(within=NEWS_SECONDS * isinstance(error, _SYMPTOMS)):
                    if isinstance(error, OutOfMemory) and not had_effects:
                        has_freed = not has_collected and self._free_garbage()
                        has_collected = True
                        if has_freed or self._regroup(needs_more=True):
                            continue
                    self._blame_lost_data(error)
                    raise
            lost = f"{named(self.group.lost)} lost"
            if had_effects:
                raise WorkerLost(
                    f"{lost} during a loop that has read a feed or fired a tap, which cannot be "
                    "repeated"
                )
            if progress and progress.saved_at != saved_at:
                losses, saved_at = 0, progress.saved_at
            if (losses := losses + 1) > self._retries:
                raise WorkerLost(
                    f"{lost}, and gpuflow.retries allows no more than {self._retries} in a row; "
                    "the work itself may be killing its workers"
                )

    def _free_garbage(self) -> bool:
        """Whether that freed any value. The traceback of a failed run holds its own in a cycle."""
        held = len(self._tokens)
        gc.collect()
        return len(self._tokens) < held

    def _blame_lost_data(self, error: Exception) -> None:
        """Dask cancels what needs scattered data that is gone."""
        if isinstance(error, CancelledError) and self.group.last_lost:
            lost = named([member.address for member in self.group.last_lost])
            raise WorkerLost(f"{lost} lost, with data that Dask cannot compute: {error}")

    def _regroup(self, needs_more: bool = False, is_idle: bool = False) -> bool:
        """Whether the workers have changed. An idle engine has lost nothing with them."""
        ranks = self.ranks
        lost = self.group.regroup(needs_more, is_idle)
        self._unreported += [] if is_idle else lost
        if tuple(self.group.members) == self.holders:
            return False
        self._former_sizes.add(ranks)
        self._plans, self._current = LRUCache(KEPT_PLANS), LRUCache(KEPT_PLANS)
        self._follow_group()
        return True

    def _report(self) -> None:
        if self._unreported:
            lost, self._unreported = self._unreported, []
            message = f"{named(lost)} lost; gpuflow goes on with {self.ranks} worker(s)"
            if self._progress and self._progress.saved_at:
                message += (
                    f", from a checkpoint of {time.monotonic() - self._progress.saved_at:.1f} s ago"
                )
            self._tell_board("note_recovery", lost=lost, workers=self.ranks, message=message)
            warn(message)

    def launch(self, jobs: Sequence[Job], port_threads: PortThreads | None = None) -> list[Any]:
        self._report()
        return super().launch(jobs, port_threads)

    def require(self, needs: Sequence[Any]) -> None:
        if self.group.departed:
            Restorer(self).require(needs)

    def welcome(self) -> None:
        with self.sync_order.take():
            if not self._restorer:
                self._regroup(is_idle=not self._tokens)

    def fitted(self, split: Split) -> Split:
        order = self.order_token(split)
        is_known = not isinstance(split.order, Relabelled) or (
            order and order.holders == self.holders
        )
        if len(split.sizes) == self.ranks and is_known:
            return split
        if isinstance(split.order, Dealt):
            return Split.cyclic(split.total, self.ranks, split.order.width)
        return Split.even(split.total, self.ranks)

    def resolved(self, split: Any, rows: int) -> Split:
        is_former = isinstance(split, GBlock) and len(split.sizes) in self._former_sizes
        return self.fitted(resolved(split, rows, len(split.sizes) if is_former else self.ranks))

    def make(self, recipe: Callable[..., H], *parents: Any, **once: Any) -> H:
        made = self.retry_on_loss(partial(recipe, *parents, **once), lambda: parents)
        made.origin = user_line()
        made.lineage = lineage_of(made, recipe, parents) if self._retries else None
        return made

    def remember(self, array: Resident, host: np.ndarray) -> None:
        if self._retries:
            var = Var(0, array.shape, array.dtype)
            descend(array, Program((var,), (), (var,)), [host], self.run)

    def explain(self, program: Program, inputs: Sequence[Any]) -> list[Entry]:
        return self.retry_on_loss(partial(super().explain, program, inputs), lambda: inputs)

    def _plan(self, program: Program, inputs: Sequence[Any]) -> Plan:
        return self._compiled(program, inputs).plan

    def _compiled(self, program: Program, inputs: Sequence[Any]) -> Compiled:
        """A program may have been traced before its workers changed."""
        variables = tuple(map(self._as_it_lies, program.inputs, inputs))

        def refit(op: Any) -> Any:
            return Resplit(self.fitted(op.split)) if isinstance(op, Resplit) else op

        def build() -> Compiled:
            if not (self._retries and loops) or any(loop.has_effect for loop in loops):
                return Compiled(self._sized(current, patterns), None)
            return Compiled(self._sized(saved := resumable(current), patterns), saved)

        current = self._current.get(
            (program, variables), partial(retyped, program, variables, refit)
        )
        loops = [equation.op for equation in current.equations if isinstance(equation.op, Loop)]
        patterns = self._patterns(current, inputs)
        return self._plans.get((current, *patterns.values()), build)

    def _as_it_lies(self, var: Var, given: Any) -> Var:
        layout = given.layout if isinstance(given, Resident | Entries) else None
        return var if var.layout == layout else replace(var, layout=layout)

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        progress, ports = Progress(program, inputs, self.remember), open_ports(inputs)

        def attempt() -> list[Output]:
            compiled = self._compiled(progress.program, progress.inputs)
            schedule = progress.schedule(compiled, self._interval)
            port_threads = progress.port_threads = PortThreads(self, compiled.plan, ports)
            port_threads.on_checkpoint = progress.keeper(compiled) if schedule else None
            count = len(program.outputs)
            return self._execute(
                compiled.plan, count, progress.inputs, fetch, port_threads, schedule
            )

        with self.sync_order.take():
            self._progress = self._progress if self._restorer else progress
            try:
                outputs = self.retry_on_loss(attempt, progress.advance)
            finally:
                progress.port_threads = None  # a cycle, which would keep the inputs
            self._record_outputs(program, inputs, [kept for kept, _ in outputs])
        return outputs

    def _record_outputs(self, program: Program, inputs: Sequence[Any], kept: list[Any]) -> None:
        parts = self._repeatable.get(program, partial(repeatable_parts, program))
        origin = user_line()
        for array, part in zip(kept, parts, strict=True):
            if isinstance(array, Resident):
                array.origin = origin
                if part and self._retries:
                    descend(array, part[0], [inputs[position] for position in part[1]], self.run)
