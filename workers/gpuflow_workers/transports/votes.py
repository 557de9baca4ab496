"""All-gathers a few integers over the transport, which is far quicker than Dask's comms."""

from collections.abc import Sequence

import numpy as np

from ..devices.base import Device
from .base import Message, Transport
from .gang import Gang


def ballots(device: Device, gang: Gang, transport: Transport, own: Sequence[float]) -> np.ndarray:
    """A table with each rank's `own` as a row. It waits for the work on the device's stream."""
    words = np.array(own, np.int64)
    if gang.size == 1 or not transport.capturable:
        return np.array(gang.all_gather(words.tolist()))
    table = device.to_device(np.tile(words, (gang.size, 1)))
    rows = [device.address(table) + rank * words.nbytes for rank in range(gang.size)]
    sends = [Message(peer, rows[gang.rank], words.nbytes) for peer in gang.peers]
    receives = [Message(peer, rows[peer], words.nbytes) for peer in gang.peers]
    with gang.activity.spending("peer"):
        transport.start(sends, receives, device.stream)
        transport.finish(device.stream)
        transport.wait(device.mark(device.stream))
    gang.inbox.raise_if_aborted()
    return device.to_host(table)
