"""Times a gang's transport between each rank and its neighbours in a ring.

Pairs that share no rank are timed at once, so any number of ranks takes three turns at most.
"""

import statistics
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..contract.errors import Error
from ..devices.base import Device
from ..runtime.store import Rank
from ..runtime.worker import Runtime
from ..transports.base import Message, Transport
from ..transports.gang import Gang

SMALL_BYTES, LARGE_BYTES = 8, 1 << 24
_SAMPLES = 5
_SAMPLE_SECONDS = 0.02
_MOST_EXCHANGES = 64
"""The most in one sample, which like a loop's run is one graph if the transport allows."""


class Link(NamedTuple):
    """The speed of a link, over which both ranks send at once."""

    ranks: tuple[int, int]
    latency: float
    """The seconds of a small exchange."""
    bandwidth: float
    """The bytes a second in each direction, in a large exchange."""


def ring_pairs(size: int) -> list[tuple[int, int]]:
    """Neighbouring ranks, in an order that all ranks follow so that none waits in a circle."""
    pairs = [(first, first + 1) for parity in (0, 1) for first in range(parity, size - 1, 2)]
    return [*pairs, (0, size - 1)] if size > 2 else pairs


def time_links(rank: Rank[Runtime]) -> list[Link]:
    """Times this rank's links, and returns those in which it is the first."""
    runtime, gang, transport = rank
    assert transport
    links = []
    for pair in ring_pairs(gang.size):
        if gang.rank in pair:
            end = _End(runtime.device, gang, transport, peer=sum(pair) - gang.rank)
            latency = end.exchange_seconds(SMALL_BYTES)
            links.append(Link(pair, latency, LARGE_BYTES / end.exchange_seconds(LARGE_BYTES)))
    return [link for link in links if link.ranks[0] == gang.rank]


class _End:
    """One rank's end of a link. Both ends make the same calls."""

    def __init__(self, device: Device, gang: Gang, transport: Transport, peer: int) -> None:
        self._device, self._gang, self._transport, self._peer = device, gang, transport, peer

    def exchange_seconds(self, nbytes: int) -> float:
        device, gang, transport, peer = self._device, self._gang, self._transport, self._peer
        outgoing = _contents(gang.rank, peer, nbytes)
        sent, received = device.to_device(outgoing), device.to_device(np.zeros_like(outgoing))
        sends = [Message(peer, device.address(sent), nbytes)]
        receives = [Message(peer, device.address(received), nbytes)]

        def exchange(times: int = 1) -> None:
            for _ in range(times):
                transport.start(sends, receives, device.stream)
                transport.finish(device.stream)

        self._greater(0)  # the peer may still be in its last turn, and a transport may spin
        self._seconds(exchange)  # connects, which cannot be captured
        once = self._greater(self._seconds(exchange))
        times = max(1, min(int(_SAMPLE_SECONDS / once), _MOST_EXCHANGES))
        sample: Callable[[], None] = partial(exchange, times)
        if transport.capturable:
            sample = partial(device.record(sample).launch, device.stream)
        seconds = statistics.median(self._seconds(sample) for _ in range(_SAMPLES))
        if not np.array_equal(device.to_host(received), _contents(peer, gang.rank, nbytes)):
            raise Error(
                f"{nbytes:,} bytes from worker {gang.members[peer]} were damaged on their way to "
                f"worker {gang.members[gang.rank]}"
            )
        return self._greater(seconds) / times

    def _seconds(self, queue: Callable[[], None]) -> float:
        start = time.perf_counter()
        queue()
        self._transport.wait(self._device.mark(self._device.stream))
        return time.perf_counter() - start

    def _greater(self, own: float) -> float:
        """The greater of the two ends' numbers."""
        self._gang.send(self._peer, struct.pack("<d", own))
        return max(own, *struct.unpack("<d", self._gang.receive(self._peer)))


def _contents(sender: int, receiver: int, nbytes: int) -> np.ndarray:
    """A message of the bit generator's raw words, which are the same in every NumPy."""
    return np.random.PCG64([sender, receiver]).random_raw(nbytes // 8)
