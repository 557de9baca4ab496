"""Exchanges over Dask's comms, through host memory. They work wherever the cluster does."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..devices.base import Device
from .base import Message, Transport
from .gang import Gang


class CommsTransport(Transport):
    capturable = False

    def __init__(self, device: Device, gang: Gang) -> None:
        self._device = device
        self._gang = gang
        self._receives: Sequence[Message] = ()
        self._own = np.empty(0, np.uint8)

    def start(self, sends: Sequence[Message], receives: Sequence[Message], stream: Any) -> None:
        device, gang = self._device, self._gang
        stream.synchronize()
        parcels = {peer: self._pack(messages) for peer, messages in _by_peer(sends).items()}
        device.stream.synchronize()
        self._receives, self._own = receives, parcels.pop(gang.rank, self._own[:0])
        for peer, parcel in parcels.items():
            gang.send(peer, parcel.data)
            device.metrics.bytes_staged += parcel.nbytes

    def finish(self, stream: Any) -> None:
        gang = self._gang
        for peer, messages in _by_peer(self._receives).items():
            own = peer == gang.rank
            self._unpack(
                self._own if own else np.frombuffer(gang.receive(peer), np.uint8), messages
            )
        self._device.stream.synchronize()

    def _pack(self, messages: list[Message]) -> np.ndarray:
        parcel = np.empty(sum(message.nbytes for message in messages), np.uint8)
        at = parcel.ctypes.data
        for message in messages:
            self._device.copy(at, message.address, message.nbytes)
            at += message.nbytes
        return parcel

    def _unpack(self, parcel: np.ndarray, messages: list[Message]) -> None:
        assert parcel.nbytes == sum(message.nbytes for message in messages), "ranks disagree"
        at = parcel.ctypes.data
        for message in messages:
            self._device.copy(message.address, at, message.nbytes)
            at += message.nbytes


def _by_peer(messages: Sequence[Message]) -> dict[int, list[Message]]:
    grouped = defaultdict(list)
    for message in messages:
        grouped[message.peer].append(message)
    return grouped
