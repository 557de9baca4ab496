"""The interface between the graph and an engine. Its defaults suit an engine in this process."""

import sys
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import dask
import numpy as np

from gpuflow_workers.contract.analyses import Partition
from gpuflow_workers.contract.csr import index_dtype
from gpuflow_workers.contract.ir import Equation, Layout, Shape, Var
from gpuflow_workers.contract.ops.transfers import Resplit
from gpuflow_workers.contract.splits import Relabelled, Split
from gpuflow_workers.runtime.store import Job
from gpuflow_workers.support.host_memory import memory_limit

from ..ir.outline import Entry
from ..ir.program import Program
from ..split import resolved
from .data import Held, PatternData, Resident, Stored, Token
from .futures import result_of
from .sync_order import SyncOrder

T = TypeVar("T")
H = TypeVar("H", bound=Held)
OWN_CLIENT = "gpuflow"
"""The name of a Dask client that an engine opens, and closes with itself."""
Output = tuple[np.ndarray | Resident, np.ndarray | None]
"""What stands for a value after a run, and its host array if it was fetched."""


class _Acting(threading.local):
    backend: "Backend | None" = None


acting = _Acting()
"""The backend that is running a recipe in this thread, which need not be the current engine's."""


class Backend(ABC):
    device: str
    holders: tuple[str, ...] = ("local",)
    """The id of each rank's worker."""
    client: Any = None
    """The Dask client, on a cluster."""

    def __init__(self, owner: str) -> None:
        self.prefix = f"{owner}/{uuid.uuid4().hex}/"
        """The prefix of every key that this engine leaves on the workers."""
        self.sync_order = SyncOrder()
        self.assertions: deque[Any] = deque()
        """The graph's checks outside loops, until it is known that their results are used."""
        self._numbers = count()
        self._tokens: weakref.WeakValueDictionary[str, Token] = weakref.WeakValueDictionary()

    @abstractmethod
    def launch(self, jobs: Sequence[Job]) -> list[Any]:
        """Runs a job on each rank. Returns their results, or raises the first error."""

    @abstractmethod
    def release(self, key: str) -> None:
        """Frees a value on the workers. The garbage collector calls it, so it must not block."""

    @abstractmethod
    def partition(self, pattern: PatternData) -> Partition: ...

    @abstractmethod
    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        """Runs a program, and fetches the outputs at the positions in `fetch`.

        Raises `CheckFailed` if a check fails.
        """

    @abstractmethod
    def explain(self, program: Program, inputs: Sequence[Any]) -> list[Entry]: ...

    @abstractmethod
    def stats(self) -> dict[str, dict[str, float]]: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def ranks(self) -> int:
        return len(self.holders)

    budget: int | None = None
    """Each worker's memory budget in bytes, if one has been set."""

    @property
    def host_memory(self) -> int:
        """The bytes of memory of all the workers' hosts together."""
        return memory_limit()

    @property
    def first_host_memory(self) -> int:
        """The bytes of memory that a function on the first worker's host may count on."""
        return memory_limit()

    @property
    def scheduler(self) -> Any:
        """The scheduler to give to `dask.compute`."""
        return self.client or "threads"

    def can_read(self, array: Any) -> bool:
        """Whether a CuPy array is on this engine's GPU, in this process."""
        return False

    def take_in(self, given: Any) -> Resident | None:
        """Copies an array straight to the device, if that is in this process and can take it."""
        return None

    def copy_on_device(self, array: np.ndarray | Resident) -> Any:
        """Copies a computed array to a new one of the device's kind, for an in-process engine."""
        raise NotImplementedError

    def history(self) -> dict[str, Any]:
        """The records of jobs and recoveries, which on a cluster include other engines'."""
        return {"jobs": [], "recoveries": []}

    def live_jobs(self, ended: Sequence[str] = ()) -> list[dict[str, Any]]:
        """The records of this engine's live jobs, and then those of the `ended` gangs."""
        return []

    def conclude(self, outcome: str, converged: bool) -> None:  # noqa: B027
        """Records a solver's verdict on the job that this thread ran last."""

    def fail(self, error: BaseException) -> None:  # noqa: B027
        """Records that the job that this thread ran last has led to an error."""

    @property
    def dashboard_link(self) -> str | None:
        return None

    def ready(self, future: Any) -> Any:
        """Waits for one of Dask's futures, and returns what stands for it in a graph of ours."""
        return result_of(future)

    def persist(self, *lazy: Any) -> list[Any]:
        """Has Dask persist collections together, and waits.

        Hold the results while they are used.
        """
        return list(dask.persist(*lazy, scheduler=_own_scheduler(lazy)))

    def compute(self, *lazy: Any) -> list[Any]:
        return list(dask.compute(*lazy, scheduler=_own_scheduler(lazy)))

    def for_ranks(self, function: Callable[..., Any], args: Sequence[Sequence[Any]]) -> list[Any]:
        """Has Dask call a function on each rank's arguments, which may be lazy, to feed a job."""
        return self.compute(*(dask.delayed(function)(*own) for own in args))

    def token(self, key: str = "") -> Token:
        """The token for a key that is on the workers already, or else a new token."""
        if not (token := self._tokens.get(key)):
            token = Token(key or f"{self.prefix}{next(self._numbers)}", self.holders, self.release)
            self._tokens[token.key] = token
        return token

    def resident(self, shape: Shape, dtype: np.dtype, layout: Layout | None = None) -> Resident:
        order = self.order_token(layout.split) if layout and layout.split else None
        return Resident(self.token(), shape, dtype, layout, order)

    def order_token(self, split: Split) -> Token | None:
        return self._tokens.get(split.order.key) if isinstance(split.order, Relabelled) else None

    def ask(self, function: Callable[..., Any], *args: Any, each: Iterable[Any] = ()) -> list[Any]:
        """Runs a function on every rank. `each` may give one more argument for each rank."""
        own = [(last,) for last in each] or [()] * self.ranks
        with self.sync_order.take():
            return self.launch([Job(function, (*args, *last)) for last in own])

    def ask_about(self, held: Held, function: Callable[..., Any]) -> list[Any]:
        return self.retry_on_loss(lambda: self.ask(function, held.key), lambda: [held])

    def store(self, function: Callable[..., Any], *args: Any, each: Iterable[Any] = ()) -> Stored:
        """Runs one of the jobs that leave a matrix's rows on the workers."""
        token = self.token()
        (rows, *_), columns, dtypes, entries, prints, notes = zip(
            *self.ask(function, token.key, *args, each=each), strict=True
        )
        facts = rows, Split(entries), frozenset().union(*notes)
        shape, fingerprint = (rows.total, columns[0]), sum(prints) % 2**64
        return Stored(token, shape, dtypes[0], *facts, fingerprint=fingerprint)

    def index_map(
        self, function: Callable[..., Any], length: int, *args: Any, each: Any = ()
    ) -> Resident:
        """Runs one of the jobs that leave a vector of positions below `length` on the workers."""
        token = self.token()
        split = Split(tuple(self.ask(function, token.key, *args, each=each)))
        return Resident(token, (split.total,), index_dtype(length), Layout(0, split))

    def laid_out(self, given: Any, split: Split) -> Any:
        """Moves a resident array to this split, and returns anything else as it is.

        Hold the result while it is used.
        """
        if not isinstance(given, Resident) or self.ranks == 1 or given.layout == Layout(0, split):
            return given
        before, after = (
            Var(0, given.shape, given.dtype, given.layout),
            Var(1, given.shape, given.dtype),
        )
        program = Program((before,), (Equation(Resplit(split), (before,), (after,)),), (after,))
        return self.run(program, [given], set())[0][0]

    # Only a cluster's workers change, so only it has more to do in the methods below.

    def retry_on_loss(self, work: Callable[[], T], needs: Callable[[], Sequence[Any]] = tuple) -> T:
        """Runs `work` on one set of workers, and repeats it if one of them is lost.

        First it brings the values that the work `needs` to those workers.
        """
        with self.sync_order.take():
            return work()

    def require(self, needs: Sequence[Any]) -> None:  # noqa: B027
        """Raises `WorkerLost` if one of these values is known to be lost for good."""

    def make(self, recipe: Callable[..., H], *parents: Any, **once: Any) -> H:
        """Calls `recipe(*parents, **once)`.

        If the result is lost, `recipe(*parents)` remakes it.
        """
        return recipe(*parents, **once)

    def drive(self, driver: Callable[..., Any], given: Sequence[Held]) -> tuple[bytes, list[Held]]:
        """Runs a function on the ranks; see `drivers`."""
        raise NotImplementedError

    def drive_here(self, driver: Callable[[], T]) -> T:
        """Runs a driver in this process, for an engine with no cluster."""
        return driver()

    def remember(self, array: Resident, host: np.ndarray) -> None:  # noqa: B027
        """Keeps a host copy from which to replace an array."""

    def welcome(self) -> None:  # noqa: B027
        """Takes on the workers that have joined the cluster."""

    def fitted(self, split: Split) -> Split:
        """Adapts a split, which may have been made for other workers, to the present ones."""
        return split

    def resolved(self, split: Any, rows: int) -> Split:
        return resolved(split, rows, self.ranks)


def shares(given: Any, split: Split) -> list[Any]:
    """What each rank's job is given for a vector in this split."""
    if isinstance(given, Resident):
        return [given.key] * len(split.sizes)
    return [given[run] for run in split.runs()]


def _own_scheduler(lazy: Sequence[Any]) -> Any:
    """The scheduler for these collections. Those made of futures need their own client."""
    futures = sys.modules["distributed"].futures_of(lazy) if "distributed" in sys.modules else []
    return futures[0].client if futures else "threads"
