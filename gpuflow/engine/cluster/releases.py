"""Tells a cluster's workers which values the client has dropped."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from distributed import Client

from .worker_group import WorkerGroup

_BATCH_SECONDS = 0.1


class Releases:
    """Keys go with the next gang, or by themselves if none comes soon. A repeat is harmless."""

    def __init__(self, client: Client, group: WorkerGroup) -> None:
        self._client = client
        self._loop = client.loop
        self._group = group
        self._keys: set[str] = set()
        self._sending = False
        self._closed = False
        self.on_their_way: list[str] = []
        """The scheduler passes them on before any later task, but perhaps after a direct call."""

    def add(self, key: str) -> None:
        """Called by the garbage collector, in any thread."""
        if not self._closed:
            self._keys.add(key)
            self._loop.add_callback(self._send)

    def pending(self) -> list[str]:
        return list(self._keys.copy())

    def confirm(self, keys: Iterable[str]) -> None:
        self._keys.difference_update(keys)

    def close(self) -> None:
        self._closed = True

    async def _send(self) -> None:
        if self._sending:
            return
        self._sending = True
        try:
            while self._keys and self._is_open():
                await asyncio.sleep(_BATCH_SECONDS)
                if (keys := self.pending()) and self._is_open():
                    members, self.on_their_way = list(self._group.present.values()), keys
                    with suppress(OSError):  # a lost scheduler is reported by the next gang
                        await self._client.scheduler.gpuflow_release(members=members, keys=keys)
                    self.confirm(keys)
        finally:
            self._sending = False

    def _is_open(self) -> bool:
        return not self._closed and self._client.status == "running"
