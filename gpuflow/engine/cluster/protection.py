"""Decides which values are backed up. The others would be made again from their lineages.

A value is backed up within the attempt that made it.
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import Var
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs import matrices
from gpuflow_workers.runtime.checkpoints import SHARE_OF_TIME
from gpuflow_workers.support.host_memory import memory_limit

from ...ir.program import Program
from ...lines import warn
from ..data import Backup, Held, Resident, Stored
from ..lineage import Recipe, Source, descend, lineage_of, nbytes_of
from .backend import ClusterBackend
from .backups import backed_up, fetched, layout_of, on_the_devices

_SHORT_CHAIN = {False: 8, True: 100}
"""Of arrays and of matrices. With no loop in it, it is made again however long it took."""
_KEPT_FOR_A_BYTE, _ALWAYS_KEPT = 16, 1 << 16
"""Bound the bytes of sources that a value keeps: a small result must not hold a large input."""
_LATENCY_SECONDS = 0.003
_FIRST_SECONDS_A_BYTE = 1e-9
_TIMED_BYTES = 1 << 20
CLIENTS_SHARE = 0.25
"""Of its memory, for what a single worker has computed."""


class Protection:
    def __init__(self, backend: ClusterBackend) -> None:
        self._backend = weakref.proxy(backend)
        self.backups: weakref.WeakSet[Backup] = weakref.WeakSet()
        self._new: weakref.WeakSet[Held] = weakref.WeakSet()
        self._fetched: weakref.WeakSet[Held] = weakref.WeakSet()
        """Most of these are dropped at once, so they wait for the next sync point."""
        self._leaning: weakref.WeakKeyDictionary[Held, list[Any]] = weakref.WeakKeyDictionary()
        """Each keeps sources that will be too heavy for it once the values that read them go."""
        self._orphaned: list[weakref.ref[Held]] = []
        self._on_client: weakref.WeakSet[Source] = weakref.WeakSet()
        self._seconds_a_byte, self._spent = _FIRST_SECONDS_A_BYTE, 0.0
        self._has_warned = False

    def note(self, held: Held, host: np.ndarray | None = None) -> None:
        """Takes a value that has just been made, with its copy on the host if it was fetched."""
        if host is None:
            self._new.add(held)
        elif _needs_a_backup(held):
            assert isinstance(held, Resident)
            self.remember(held, host.copy())
        else:
            self._fetched.add(held)

    def protect(self) -> None:
        """At the end of a sync point."""
        while self._orphaned:
            self._new.update(filter(None, [self._orphaned.pop()()]))
        if not (self._new or self._fetched):
            return
        due = []
        for held in [held for held in self._new if held.token.holders == self._backend.holders]:
            if _needs_a_backup(held):
                self._back_up(held)
            elif _is_slow_to_make(held):
                due.append(held)
            self._watch_sources(held)
        if due and self._is_worth_it(due):  # all, since they may come from one loop
            for held in due:
                self._back_up(held)
        self._new.clear()
        self._new |= self._fetched
        self._fetched.clear()

    def _watch_sources(self, held: Held) -> None:
        sources = held.lineage.sources if held.lineage else ()
        if sum(source.nbytes for source in sources) > _most_kept(held):
            look_again = partial(_add, self._orphaned, weakref.ref(held))
            readers = filter(None, (source.reader() for source in sources))
            self._leaning[held] = [weakref.ref(reader, look_again) for reader in readers]

    def _is_worth_it(self, due: list[Held]) -> bool:
        """Backups take a share of the time that made the values, and of all the engine's time."""
        cost = sum(_LATENCY_SECONDS + nbytes_of(held) * self._seconds_a_byte for held in due)
        seconds = max(held.lineage.seconds for held in due if held.lineage)
        credit = SHARE_OF_TIME * self._backend.busy_seconds - self._spent
        return cost <= min(SHARE_OF_TIME * seconds, credit)

    def _back_up(self, held: Held) -> None:
        backend, start = self._backend, time.perf_counter()
        if backend.ranks > 1 and layout_of(held).split:
            is_safe = bool(backup := backed_up(backend, held))
            if backup:
                self.backups.add(backup)
                self._replace_lineage(held, partial(on_the_devices, backend), backup)
        elif is_safe := self._client_has_room(held):
            self._fetch(held)
        self._spent += (seconds := time.perf_counter() - start)
        if is_safe and (nbytes := nbytes_of(held)) > _TIMED_BYTES:
            self._seconds_a_byte = max(seconds - _LATENCY_SECONDS, 0) / nbytes
        if not is_safe and _needs_a_backup(held):
            held.lineage = None
            self.warn_once(f"the value of {held.origin}, which a lost worker would take with it")

    def warn_once(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"there is no memory left for a backup of {what}")

    def _client_has_room(self, held: Held) -> bool:
        kept = sum(source.nbytes for source in self._on_client)
        return kept + nbytes_of(held) <= CLIENTS_SHARE * memory_limit()

    def _fetch(self, held: Held) -> None:
        backend = self._backend
        if isinstance(held, Resident):
            self.remember(held, fetched(backend, held))
        else:
            self._replace_lineage(held, partial(_stored, backend), fetched(backend, held))
        self._on_client.update(held.lineage.sources if held.lineage else ())

    def remember(self, array: Resident, host: np.ndarray) -> None:
        """The client keeps this copy."""
        var = Var(0, array.shape, array.dtype)
        recipe = Recipe(Program((var,), (), (var,)), [0], has_loops=False)
        descend(array, recipe, [host], self._backend.unrecorded, seconds=0)
        self._leaning.pop(array, None)

    def _replace_lineage(self, held: Held, recipe: Callable[[Any], Held], source: Any) -> None:
        held.fingerprint = 0  # only a source that is the user's can change
        held.lineage = lineage_of(held, recipe, [source])
        self._leaning.pop(held, None)


def _stored(backend: ClusterBackend, rows: Any) -> Stored:
    split = Split.even(rows.shape[0], backend.ranks)
    return backend.store(matrices.store, split, each=[rows[run] for run in split.runs()])


def _add(orphaned: list[Any], living: Any, _: object) -> None:
    """The garbage collector calls it, in any thread."""
    orphaned.append(living)


def _most_kept(held: Held) -> int:
    return _ALWAYS_KEPT + _KEPT_FOR_A_BYTE * nbytes_of(held)


def _needs_a_backup(held: Held) -> bool:
    if not held.lineage:
        return True
    alone = (x.nbytes for x in held.lineage.sources if x.reader() in (None, held))
    return sum(alone) > _most_kept(held)


def _is_slow_to_make(held: Held) -> bool:
    step = held.lineage
    return bool(step and (step.has_loops or step.length > _SHORT_CHAIN[step.is_matrix]))
