"""A cluster's engine that goes on when its workers change."""

import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client
from distributed.comm import CommClosedError

from gpuflow_workers.contract.errors import OutOfMemory, Unreachable, WorkerLost
from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.ops.transfers import Resplit
from gpuflow_workers.contract.plan import KEPT_PLANS, Plan
from gpuflow_workers.contract.splits import Dealt, Relabelled, Split
from gpuflow_workers.runtime.checkpoints import Schedule
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.support.host_memory import memory_limit
from gpuflow_workers.support.lru import LRUCache
from gpuflow_workers.support.settings import setting

from ...compiler.resume import retyped
from ...ir.outline import Entry
from ...ir.program import Program
from ...lines import user_line, warn
from ...split import GBlock, resolved
from ..backend import H, Output, T, acting
from ..data import Backup, Entries, Held, Resident, Results
from ..lineage import Recipe, descend, lineage_of, recipes_of
from ..port_threads import PortThreads
from . import driving
from .backend import ClusterBackend, frozen
from .backups import on_the_devices, present_keepers
from .driving import Driver, Handle
from .lease import NEWS_SECONDS, GangCancelled
from .progress import Compiled, Progress
from .protection import Protection
from .restore import Restorer
from .worker_group import named

_BYTES_OF_AN_ITEM = 256
"""What Python takes to keep one of a feed's items, besides its values."""
_CHECKPOINT_COPIES = 4
"""The client holds two checkpoints while one replaces the other, and more while it sends one."""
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
        self._retries = setting("gpuflow.retries")
        super().__init__(client, device)
        self._former_sizes: set[int] = set()
        self._recipes: LRUCache[list[Recipe | None]] = LRUCache(KEPT_PLANS)
        self._protection = Protection(self)
        self._most_replayed = setting("gpuflow.replay-limit")
        self._current: LRUCache[Program] = LRUCache(KEPT_PLANS)
        """Programs as they are for the present workers."""
        self._restorer: Restorer | None = None
        """The restorer of the running attempt, if there is one."""
        self._progress: Progress | None = None
        self._renewed_for = self.holders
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
        protection = self._protection
        while True:
            self._restorer = restorer = Restorer(self)
            restorer.require(needed := needs())
            if self.group.lost:
                self._regroup()
                # More workers may have left meanwhile, with the last copy of a checkpoint.
                restorer.require(needed := needs())
            try:
                if self._renewed_for != self.holders:
                    restorer.renew([*(progress.backups if progress else ()), *protection.backups])
                    self._renewed_for = self.holders
                restorer.restore(needed)
                del needed
                return self._protected(work())
            except Exception as error:
                if not self._comes_of_a_loss(error):
                    if isinstance(error, OutOfMemory) and not (progress and progress.ends):
                        has_freed = not has_collected and self._free_garbage()
                        has_collected = True
                        if has_freed or self._regroup(needs_more=True):
                            continue
                    self._blame_lost_data(error)
                    raise
            lost = f"{named(self.group.lost)} lost"
            if progress and progress.saved_at != saved_at:
                losses, saved_at = 0, progress.saved_at
            if (losses := losses + 1) > self._retries:
                raise WorkerLost(
                    f"{lost}, and gpuflow.retries allows no more than {self._retries} in a row; "
                    "the work itself may be killing its workers"
                )

    def _comes_of_a_loss(self, error: Exception) -> bool:
        if self.group.has_lost(within=NEWS_SECONDS * isinstance(error, _SYMPTOMS)):
            return True
        return isinstance(error, Unreachable) and self.group.has_a_dying_member(NEWS_SECONDS)

    def _protected(self, result: T) -> T:
        """A loss before the backups are made has the work done again."""
        self._protection.protect()
        return result

    def _free_garbage(self) -> bool:
        """Whether collecting freed any value. A failed run's traceback holds values in a cycle."""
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
        def attempt() -> H:
            before = self.busy_seconds
            made = recipe(*parents, **once)
            made.origin = user_line()
            if self._retries:
                made.lineage = lineage_of(made, recipe, parents, self.busy_seconds - before)
                self._protection.note(made)
            return made

        return self.retry_on_loss(attempt, lambda: parents)

    def drive(self, driver: Driver, given: Sequence[Held]) -> tuple[bytes, list[Held]]:
        driver = frozen(driver)

        def attempt() -> tuple[bytes, list[Held]]:
            before = self.busy_seconds
            made = self._driven(driver, *given)
            seconds = self.busy_seconds - before
            made.lineage = lineage_of(made, self._driven, [driver, *given], seconds, has_loops=True)
            for at, held in enumerate(made.values):
                if self._retries and held not in given:
                    held.origin = user_line()
                    held.lineage = lineage_of(held, partial(_picked, at), [made])
                    self._protection.note(held)
            return made.pickled, made.values

        return self.retry_on_loss(attempt, lambda: given)

    def _driven(self, driver: Driver, *given: Held) -> Results:
        token, handles = self.token(), list(map(Handle.of, given))
        try:
            outcomes = self.ask(driving.drive, f"{token.key}/", self.transport, [driver], handles)
        except BaseException:
            self.release(f"{token.key}/")
            raise
        pickled, made = outcomes[0]
        lent = {held.key: held for held in given}
        values = [lent.get(handle.key) or handle.taken_by(self) for handle in made]
        shape = tuple(length for held in values for length in held.shape)
        return Results(token, shape, np.dtype(object), pickled, values)

    def remember(self, array: Resident, host: np.ndarray) -> None:
        if self._retries:
            self._protection.remember(array, host)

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
            may_resume = bool(self._retries) and current.has_loops
            plan = self._sized(current, patterns, may_resume)
            return Compiled(plan, current if may_resume else None)

        current = self._current.get(
            (program, variables), partial(retyped, program, variables, refit)
        )
        patterns = self._patterns(current, inputs)
        return self._plans.get((current, *patterns.values()), build)

    def _as_it_lies(self, var: Var, given: Any) -> Var:
        layout = given.layout if isinstance(given, Resident | Entries) else None
        return var if var.layout == layout else replace(var, layout=layout)

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        inputs = list(map(frozen, inputs))
        return self.unrecorded(program, inputs, fetch, partial(self._record, program, inputs))

    def unrecorded(
        self,
        program: Program,
        inputs: Sequence[Any],
        fetch: set[int],
        record: Callable[[list[Output], float], None] | None = None,
    ) -> list[Output]:
        """As `run`, but its outputs get no lineage, unless `record` gives them one."""
        progress, began = Progress(program, inputs, bool(self._retries)), self.busy_seconds

        def attempt() -> list[Output]:
            rest, given, *_ = progress.start
            given = [on_the_devices(self, x) if type(x) is Backup else x for x in given]
            compiled = self._compiled(rest, given)
            threads = progress.port_threads = PortThreads(self, compiled.plan, given, progress.ends)
            schedule = self._scheduled(compiled, progress, threads) if compiled.resumable else None
            try:
                count = len(rest.outputs)
                outputs = self._execute(compiled.plan, count, given, fetch, threads, schedule)
            finally:
                threads.on_checkpoint = None  # its collector lingers, and must not keep the inputs
            if record:
                is_resumed = bool(progress.start.saved_at)  # its earlier time went uncounted
                record(outputs, self.busy_seconds - began + self._interval * is_resumed)
            return outputs

        with self.sync_order.take():
            self._progress = self._progress if self._restorer else progress
            try:
                outputs = self.retry_on_loss(
                    attempt, partial(progress.advance, Restorer(self).missing)
                )
            finally:
                progress.port_threads = None  # a cycle, which would keep the inputs
        if progress.was_refused:
            self._protection.warn_once("a loop's state, so a lost worker would start it again")
        return outputs

    def _scheduled(self, compiled: Compiled, progress: Progress, threads: PortThreads) -> Schedule:
        plan, token = compiled.plan, self.token()
        replayed = {
            port: sum(var.size * var.dtype.itemsize for var in map(plan.sizes.var, call.carried))
            + _BYTES_OF_AN_ITEM
            for port, call in plan.ports.items()
            if getattr(threads.ends[port], "keeps_items", False)
        }
        room = present_keepers(self), memory_limit() // _CHECKPOINT_COPIES
        replays = replayed, self._most_replayed
        schedule = Schedule(self._interval, token.key, *room, *replays, progress.start.reading)
        threads.on_checkpoint = progress.keeper(compiled, schedule, token)
        return schedule

    def _record(
        self, program: Program, inputs: Sequence[Any], outputs: list[Output], seconds: float
    ) -> None:
        recipes, origin = self._recipes.get(program, partial(recipes_of, program)), ""
        for (array, fetched), recipe in zip(outputs, recipes, strict=True):
            if isinstance(array, Resident):
                array.origin = origin = origin or user_line()
                if self._retries:
                    if recipe:
                        descend(array, recipe, inputs, self.unrecorded, seconds)
                    self._protection.note(array, fetched)


def _picked(at: int, results: Results) -> Held:
    return results.values[at]
