"""How a client reaches its workers: directly if it can, and else through the scheduler."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from distributed import Client

from gpuflow_workers.contract.errors import Unreachable
from gpuflow_workers.service.protocol import opened, parcel

_PROBE_SECONDS = 2
_CONNECTIONS_A_WORKER, _SPARE_CONNECTIONS = 8, 16
"""A gang holds one for its job, one for checkpoints, and one for each feed or tap that waits."""


class Routes:
    """Only the client's event loop may call its methods."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._direct: set[str] = set()
        self._probes: dict[str, asyncio.Task[None]] = {}
        """The latest probe of each worker, by the worker's id."""

    async def find(self, members: Mapping[str, str]) -> None:
        """`members` has the id at each address. Only a worker's first probe is waited for."""
        self._widen_pool(_CONNECTIONS_A_WORKER * len(members) + _SPARE_CONNECTIONS)
        first = []
        for address, identity in members.items():
            earlier = self._probes.get(identity)
            if not earlier or (earlier.done() and address not in self._direct):
                self._direct.discard(address)
                self._probes[identity] = asyncio.create_task(self._probe(address, identity))
                first += [] if earlier else [self._probes[identity]]
        if first:
            await asyncio.wait(first)

    def _widen_pool(self, connections: int) -> None:
        """Ranks wait for each other, so one whose job waited for a connection would hang all."""
        pool = self._client.rpc
        for _ in range(connections - pool.limit):
            pool.limit += 1
            pool.semaphore.release()

    async def _probe(self, address: str, identity: str) -> None:
        """Seen from another network, the address may be that of some other process."""
        with suppress(OSError, RuntimeError):  # a closing client raises the second
            answer = await asyncio.wait_for(self._client.rpc(address).identity(), _PROBE_SECONDS)
            if answer["id"] == identity:
                self._direct.add(address)

    async def ask(self, address: str, handler: str, gang: tuple[int, int], request: Any) -> Any:
        details = {"gang": gang, "request": parcel(request)}
        try:
            if address in self._direct:
                return opened(await getattr(self._client.rpc(address), handler)(**details))
            message = {"op": handler, **details}
            return opened(await self._client.scheduler.proxy(msg=message, worker=address))
        except OSError as error:
            raise Unreachable(f"worker {address} cannot be reached: {error}") from error
