"""What a client and a worker say to each other."""

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed.protocol import Serialize, to_serialize
from distributed.protocol.pickle import dumps

from ..runtime.store import Job

TERM_SECONDS = 1.5
"""A client sends no job under a lease whose first job is older. A rank waits twice as long."""
_SMALL_BYTES = 1 << 14


@dataclass(frozen=True)
class Ticket:
    """One rank's place in a lease."""

    lease: int
    """The scheduler's number for the lease."""
    epoch: int
    """A worker drops the links and connections that it made in an earlier epoch."""
    rank: int
    members: tuple[str, ...]
    device: str
    transport: str
    timeout: float
    budget: int | None
    stripes: int | None
    sharers: int
    """How many of the ranks share this one's device."""
    neighbours: int
    """How many of the ranks share this one's host."""


class Order(NamedTuple):
    """One rank's part in a gang."""

    name: str
    title: str
    is_counted: bool
    job: Job
    released: tuple[str, ...]
    """Keys that the client has dropped, and that may not be freed yet."""


class Reply(NamedTuple):
    result: Any = None
    reading: dict[str, Any] | None = None
    pickled_error: bytes | None = None
    is_too_late: bool = False
    """Whether the rank had left when the order came."""


class _Frames(NamedTuple):
    """Dask pickles this class, and sends each of its arrays as a frame, with no copy.

    They are not `PickleBuffer`s, since the scheduler's comms use protocol 4, which has none.
    """

    buffers: list[Any]


def parcel(contents: Any) -> Any:
    """Pickles something for a message of Dask's, with its arrays' memory apart from the pickle.

    Something small goes as plain bytes, which spares each end Dask's serializers.
    """
    buffers: list[pickle.PickleBuffer] = []
    pickled = dumps(contents, buffer_callback=buffers.append)
    if len(pickled) + sum(buffer.raw().nbytes for buffer in buffers) <= _SMALL_BYTES:
        return [pickled, *(bytes(buffer.raw()) for buffer in buffers)]
    # Dask receives the first frame that is not `bytes` right behind its header, and so unaligned.
    # That must be the pickle, and not an array.
    frames = [memoryview(bytearray(pickled)), *(buffer.raw() for buffer in buffers)]
    return to_serialize(_Frames([np.frombuffer(frame, np.uint8) for frame in frames]))


def opened(parcel: Any) -> Any:
    """The contents of a parcel."""
    if isinstance(parcel, Serialize):  # within one process, Dask may hand it over as it was given
        parcel = parcel.data
    pickled, *buffers = parcel.buffers if isinstance(parcel, _Frames) else map(bytearray, parcel)
    return pickle.loads(pickled, buffers=buffers)
