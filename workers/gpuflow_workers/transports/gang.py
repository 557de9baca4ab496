"""One rank's view of a gang: who the others are, messages between hosts, and the abort.

The ranks tell each other sizes and verdicts through Dask's comms, or through rings of their own
where they share memory.
"""

import math
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ..contract.activity import Activity
from ..contract.errors import WorkerLost


class Outbox:
    """Hands checkpoints to the client, which asks for the next as soon as it has one."""

    def __init__(self) -> None:
        self._items: SimpleQueue[Any] = SimpleQueue()
        self.collected_at = math.inf
        """When the client began to wait for a checkpoint, or infinity if it is not waiting."""

    def put(self, item: Any) -> None:
        """An item of None says that there will be no more checkpoints."""
        self.collected_at = math.inf
        self._items.put(item)

    def take(self) -> Any:
        self.collected_at = time.monotonic()
        if (item := self._items.get()) is None:
            self._items.put(None)
        return item


class Inbox:
    """What has arrived for one gang, perhaps before this rank has begun."""

    def __init__(self) -> None:
        self._queues: dict[int, SimpleQueue[Any]] = {}
        self._lock = threading.Lock()
        self._on_abort: list[Callable[[], object]] = []
        self._error: BaseException | None = None
        self._ports: Any = None
        self._settled: SimpleQueue[None] = SimpleQueue()
        """Serves as an event, since Ctrl-C can leave the lock of a `threading.Event` held."""
        self.outbox = Outbox()
        self._on_abort += [partial(self._settled.put, None), partial(self.outbox.put, None)]

    def publish(self, ports: Any) -> None:
        """Offers the rank's `Ports` to the client, or with None, withdraws them."""
        self._ports = ports
        self._settled.put(None)
        if ports is None:
            self.outbox.put(None)

    def serve(self, method: str, *args: Any) -> Any:
        """Calls a method of the ports once there are any. Returns None if the run is over."""
        self._settled.put(self._settled.get())
        ports = self._ports
        return ports and getattr(ports, method)(*args)

    def queue(self, sender: int) -> SimpleQueue[Any]:
        return self._queues.setdefault(sender, SimpleQueue())

    def abort(self, error: BaseException) -> None:
        """Ends every wait, now and later. Any thread may call it."""
        with self._lock:
            if self._error:
                return
            self._error = error
        for queue in list(self._queues.values()):
            queue.put(None)
        for callback in self._on_abort:
            callback()

    def on_abort(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._error:
                self._on_abort.append(callback)
                return
        callback()

    @property
    def is_aborted(self) -> bool:
        return self._error is not None

    def raise_if_aborted(self) -> None:
        if self._error:
            raise self._error


@dataclass(frozen=True)
class Gang:
    """A rank's handle on its gang. The defaults describe a gang of one."""

    rank: int = 0
    members: tuple[str, ...] = ("local",)
    timeout: float = float("inf")
    inbox: Inbox = field(default_factory=Inbox)
    post: Callable[[str, Any], None] | None = None
    """Queues bytes for the member at an address. They arrive in order."""
    name: str = ""
    """Unique among all gangs."""
    title: str = "gpuflow"
    """What a profiler calls this gang's work."""
    is_counted: bool = True
    """Whether the metrics count this gang. They leave out backups, which depend on timing."""
    activity: Activity = field(default_factory=Activity)
    lasting: set[str] = field(default_factory=set)
    """The keys of the values that this gang has stored, and that are kept even if it fails."""
    shortcut: Any = None
    """A `Shortcut` for the collectives' messages, if the ranks share memory."""

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def send(self, peer: int, data: Any) -> None:
        assert self.post
        self.post(self.members[peer], data)

    def receive(self, peer: int) -> Any:
        queue = self.inbox.queue(peer)
        self.inbox.raise_if_aborted()
        try:
            with self.activity.spending("peer"):
                data = queue.get(timeout=self.timeout)
        except Empty:
            raise self.timed_out(f"worker {self.members[peer]}") from None
        self.inbox.raise_if_aborted()
        return data

    def timed_out(self, whom: str) -> WorkerLost:
        return WorkerLost(
            f"{self.members[self.rank]} heard nothing from {whom} for {self.timeout:g} s; "
            "if the work is just slow, raise gpuflow.timeout in Dask's config"
        )

    def _exchange(self, outgoing: dict[int, Any], sources: Sequence[int] = ()) -> list[Any]:
        """Sends some peers a value each, and returns one from each source."""
        pickled = {peer: pickle.dumps(x, pickle.HIGHEST_PROTOCOL) for peer, x in outgoing.items()}
        if self.shortcut:
            return list(map(pickle.loads, self.shortcut.exchange(pickled, sources)))
        for peer, data in pickled.items():
            self.send(peer, data)
        return [pickle.loads(self.receive(peer)) for peer in sources]

    def scatter(self, values: list[Any]) -> Any:
        """This rank's item of rank 0's values."""
        if self.rank:
            return self._exchange({}, [0])[0]
        self._exchange({peer: values[peer] for peer in self.peers})
        return values[0]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        return self.scatter([value] * self.size)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        return self._exchange({0: value}) if self.rank else [value, *self._exchange({}, self.peers)]

    def all_gather(self, value: Any) -> list[Any]:
        return self.broadcast(self.gather(value))

    def all_to_all(self, values: list[Any]) -> list[Any]:
        """Gives each rank its item of `values`, and returns the item that each has for this one."""
        received = self._exchange({peer: values[peer] for peer in self.peers}, self.peers)
        return [*received[: self.rank], values[self.rank], *received[self.rank :]]
