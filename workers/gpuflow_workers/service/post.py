"""Carries the messages between the ranks' hosts, over Dask's comms, on connections kept open."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed.comm import Comm, CommClosedError, connect
from distributed.protocol import to_serialize

from ..contract.errors import Unreachable
from ..transports.gang import Inbox

_INLINE_BYTES = 1 << 16


class Post:
    def __init__(self, worker: Any, inbox: Callable[[Any], Inbox]) -> None:
        self._worker = worker
        self._inbox = inbox
        self._epoch = 0
        self._queues: dict[str, asyncio.Queue[dict[str, Any]]] = {}
        self._gangs: dict[str, tuple[int, int]] = {}
        """The gang that last sent a message to each address."""
        self._senders: set[asyncio.Task[None]] = set()
        worker.handlers["gpuflow_listen"] = self._listen

    def send(self, epoch: int, gang: tuple[int, int], rank: int, address: str, data: Any) -> None:
        """Queues a message for the worker at `address`. Any thread may call it."""
        data = bytes(data) if len(data) < _INLINE_BYTES else to_serialize(data)
        message = {"gang": gang, "rank": rank, "data": data}
        self._worker.loop.add_callback(self._enqueue, epoch, address, message)

    def close(self) -> None:
        self._queues, self._gangs = {}, {}
        for sender in self._senders:
            sender.cancel()

    async def _listen(self, comm: Comm) -> None:
        try:
            while True:
                message = await comm.read()
                self._inbox(message["gang"]).queue(message["rank"]).put(message["data"])
        except CommClosedError:
            pass  # if a gang needs that peer, the scheduler aborts it

    def _enqueue(self, epoch: int, address: str, message: dict[str, Any]) -> None:
        if epoch != self._epoch:  # another worker may have taken a lost one's address
            self._epoch = epoch
            self.close()
        if address not in self._queues:
            self._queues[address] = asyncio.Queue()
            sender = asyncio.create_task(self._send_all(address, self._queues[address]))
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        self._gangs[address] = message["gang"]
        self._queues[address].put_nowait(message)

    async def _send_all(self, address: str, queue: asyncio.Queue[dict[str, Any]]) -> None:
        comm = None
        try:
            comm = await connect(address, **self._worker.connection_args)
            await comm.write({"op": "gpuflow_listen", "reply": False})
            while True:
                await comm.write(await queue.get())
        except Exception as error:  # not all of UCX's errors are OSErrors
            if self._queues.get(address) is queue:
                del self._queues[address]
                lost = Unreachable(f"worker {address} cannot be reached: {error}")
                self._inbox(self._gangs[address]).abort(lost)
        finally:
            if comm:
                comm.abort()
