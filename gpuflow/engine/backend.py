"""What the graph needs of an engine. By default, it is this process alone."""

import sys
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Any

import dask
import numpy as np
import psutil

from gpuflow_workers.errors import Error
from gpuflow_workers.ir import Layout, Partition
from gpuflow_workers.splits import Relabelled, Split
from gpuflow_workers.store import Job

from ..ir.program import Program
from .data import MatrixData, Resident, Stored

OWN_CLIENT = "gpuflow"
"""The name of a Dask client that an engine opens, and closes with itself."""
Output = tuple[np.ndarray | Resident, np.ndarray | None]
"""What stands for a value from now on, and the value itself if it was fetched."""


class _Flag(threading.local):
    is_set = False


class Backend(ABC):
    device: str
    ranks: int = 1
    client: Any = None
    """The Dask client, on a cluster."""

    def __init__(self, owner: str) -> None:
        self.sync_lock = threading.RLock()
        """A sync point rewrites the graph that it has run, so threads take turns."""
        self.prefix = f"{owner}/{uuid.uuid4().hex}/"
        """Starts the key of everything that this engine leaves on the workers."""
        self.serving = _Flag()
        """Whether this thread serves a feed or a tap, which the running gang may be waiting for."""
        self._latest: threading.Thread | None = None
        self._queueing = threading.Lock()
        self._numbers = count()
        self._tokens: weakref.WeakValueDictionary[str, Resident] = weakref.WeakValueDictionary()

    @abstractmethod
    def launch(self, jobs: Sequence[Job]) -> list[Any]:
        """Each rank's result, or the error of the first to fail."""

    @abstractmethod
    def release(self, key: str) -> None:
        """Called by the garbage collector, so it must not block."""

    @abstractmethod
    def partition(self, matrix: MatrixData) -> Partition: ...

    @abstractmethod
    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        """Raises `CheckFailed` if a check fails. `fetch` has positions among the outputs."""

    @abstractmethod
    def explain(self, program: Program, inputs: Sequence[Any]) -> str: ...

    @abstractmethod
    def stats(self) -> dict[str, dict[str, int]]: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def host_memory(self) -> int:
        """Over all the hosts of the workers."""
        return psutil.virtual_memory().total

    @property
    def scheduler(self) -> Any:
        """For `dask.compute`."""
        return self.client or "threads"

    def take_in(self, given: Any) -> Resident | None:
        """Copies an array straight to the device, if that is in this process and can take it."""
        return None

    def forbid_in_pump(self) -> None:
        if self.serving.is_set:
            raise Error(
                "a tap's function and a feed's iterable cannot use the engine whose loop waits "
                "for them; work on the NumPy arrays, or keep them for afterwards"
            )

    def later(self, work: Callable[[], Any]) -> Future[Any]:
        """Does work on a thread, after whatever else was put off."""
        future: Future[Any] = Future()

        def run(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        with self._queueing:
            # A thread for each, because OpenMP's waits are slower while a second team exists.
            self._latest = threading.Thread(target=run, args=[self._latest], name="gpuflow-sync")
            self._latest.start()
        return future

    def catch_up(self) -> None:
        if self._latest not in (None, threading.current_thread()):
            self._latest.join()

    def ready(self, future: Any) -> Any:
        """Waits for one of Dask's futures, and returns what stands for it in a graph of ours."""
        return future.result()

    def persist(self, *lazy: Any) -> list[Any]:
        """Has Dask compute collections together, and waits. The results must be held while used."""
        return list(dask.persist(*lazy, scheduler=_own_scheduler(lazy)))

    def compute(self, *lazy: Any) -> list[Any]:
        return list(dask.compute(*lazy, scheduler=_own_scheduler(lazy)))

    def for_ranks(self, function: Callable[..., Any], args: Sequence[Sequence[Any]]) -> list[Any]:
        """Has Dask call a function on each rank's arguments, which may be lazy, for a job's use."""
        return self.compute(*(dask.delayed(function)(*own) for own in args))

    def token(self, layout: Layout | None = None) -> Resident:
        order = self.order_token(layout.split) if layout and layout.split else None
        token = Resident(f"{self.prefix}{next(self._numbers)}", layout, order)
        weakref.finalize(token, self.release, token.key).atexit = False
        self._tokens[token.key] = token
        return token

    def order_token(self, split: Split) -> Resident | None:
        return self._tokens[split.order.key] if isinstance(split.order, Relabelled) else None

    def ask(self, function: Callable[..., Any], *args: Any, each: Iterable[Any] = ()) -> list[Any]:
        """Runs a gang. If there is `each`, it has one more argument for each rank."""
        self.forbid_in_pump()
        own = [(last,) for last in each] or [()] * self.ranks
        return self.launch([Job(function, (*args, *last)) for last in own])

    def store(
        self,
        function: Callable[..., Any],
        home: Split,
        columns: int,
        *args: Any,
        each: Iterable[Any] = (),
    ) -> Stored:
        """Runs one of the jobs that leave a matrix's rows on the workers."""
        token = self.token()
        summaries = self.ask(function, token.key, home, *args, each=each)
        entries = Split(tuple(summary.entries for summary in summaries))
        return Stored(token, (home.total, columns), summaries[0].dtype, home, entries)


def _own_scheduler(lazy: Sequence[Any]) -> Any:
    """Collections that are made of futures can be computed only by their client."""
    futures = sys.modules["distributed"].futures_of(lazy) if "distributed" in sys.modules else []
    return futures[0].client if futures else "threads"
