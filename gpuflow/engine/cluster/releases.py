"""Tells a cluster's workers which values the client has dropped."""

import asyncio
from collections.abc import Collection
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
        self._on_their_way: set[str] = set()
        """Keys that were sent through the scheduler, so that a direct call may overtake them."""

    def add(self, key: str) -> None:
        """Called by the garbage collector, in any thread."""
        if not self._closed:
            self._keys.add(key)
            if not self._sending:
                self._sending = True
                self._loop.add_callback(self._send)

    def unconfirmed(self) -> tuple[str, ...]:
        return tuple(self._keys.copy() | self._on_their_way)

    def confirm(self, keys: Collection[str]) -> None:
        self._keys.difference_update(keys)
        self._on_their_way = self._on_their_way.difference(keys)

    def close(self) -> None:
        self._closed = True

    async def _send(self) -> None:
        await asyncio.sleep(_BATCH_SECONDS)
        self._sending = False
        if (keys := self._keys.copy()) and self._is_open():
            members, self._on_their_way = list(self._group.present.values()), keys
            self._keys.difference_update(keys)
            with suppress(OSError):  # a lost scheduler is reported by the next gang
                await self._client.scheduler.gpuflow_release(members=members, keys=list(keys))

    def _is_open(self) -> bool:
        return not self._closed and self._client.status == "running"
