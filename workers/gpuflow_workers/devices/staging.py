"""Copies one stripe between ordinary host memory and a GPU, which can reach only pinned memory.

A thread moves a chunk through one pinned buffer while the GPU moves the other buffer's.
"""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .base import Device, Event

CHUNK_BYTES = 1 << 22
"""With smaller chunks, the threads spend their time waiting for the GIL."""


class _Buffer(NamedTuple):
    memory: np.ndarray
    copied: Event


class Stager:
    """A copy returns once it is done with the ordinary memory. `thread` can run one meanwhile."""

    def __init__(self, device: Device, stream: Any) -> None:
        self._device = device
        self._stream = stream
        self._turn = threading.Lock()
        self.thread = ThreadPoolExecutor(1, "gpuflow-stager")

    @cached_property
    def _buffers(self) -> list[_Buffer]:
        device = self._device
        return [_Buffer(device.pinned(CHUNK_BYTES, np.uint8), device.new_event()) for _ in range(2)]

    def _chunks(self, nbytes: int) -> list[tuple[int, int, int, Event]]:
        """For each chunk, its offset and length, and its buffer's address and event."""
        pinned = [(buffer.memory.ctypes.data, buffer.copied) for buffer in self._buffers]
        return [
            (at, min(CHUNK_BYTES, nbytes - at), *pinned[number % 2])
            for number, at in enumerate(range(0, nbytes, CHUNK_BYTES))
        ]

    def to_device(self, target: int, source: int, nbytes: int) -> None:
        with self._turn, self._device.selected():
            for at, length, pinned, copied in self._chunks(nbytes):
                copied.synchronize()
                ctypes.memmove(pinned, source + at, length)
                self._device.copy(target + at, pinned, length, self._stream)
                copied.record(self._stream)

    def to_host(self, target: int, source: int, nbytes: int) -> None:
        def request(at: int, length: int, pinned: int, copied: Event) -> None:
            self._device.copy(pinned, source + at, length, self._stream)
            copied.record(self._stream)

        with self._turn, self._device.selected():
            chunks = self._chunks(nbytes)
            for chunk in chunks[:2]:
                request(*chunk)
            for number, (at, length, pinned, copied) in enumerate(chunks):
                copied.synchronize()
                ctypes.memmove(target + at, pinned, length)
                if number + 2 < len(chunks):
                    request(*chunks[number + 2])
