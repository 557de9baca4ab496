"""Tells the scheduler's board of an engine's jobs, in batches, so that no job waits for it."""

import asyncio
import pickle
import time
from collections import deque
from contextlib import suppress
from typing import Any

from distributed import Client

_BATCH_SECONDS = 0.025


class News:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._items: deque[tuple[str, dict[str, Any]]] = deque()
        self._is_due = False
        self._in_order = asyncio.Lock()

    def add(self, method: str, **details: Any) -> None:
        """Queues a call of one of the board's methods. Any thread may call it."""
        self._items.append((method, details))
        if not self._is_due:
            self._is_due = True
            self._client.loop.add_callback(self._send_soon)

    async def _send_soon(self) -> None:
        await asyncio.sleep(_BATCH_SECONDS)
        await self.send()

    async def send(self) -> None:
        async with self._in_order:
            self._is_due = False
            items = [self._items.popleft() for _ in range(len(self._items))]
            if items and self._client.status == "running":
                with suppress(OSError, RuntimeError):  # the next gang reports a lost scheduler
                    packed = pickle.dumps(items)  # or Dask would walk them all to guess their size
                    details = {"client": self._client.id, "sent": time.time(), "items": packed}
                    await self._client.scheduler.gpuflow_news(**details)
