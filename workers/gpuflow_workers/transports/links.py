"""Opens a gang's transport, and keeps what joins its ranks for the next gang."""

from dataclasses import replace
from typing import Any

from ..devices.base import Device
from .base import Transport
from .comms import CommsTransport
from .gang import Gang
from .shared import SharedSegment, SharedTransport
from .shortcut import RING_BYTES, Shortcut
from .solo import SoloTransport


class Links:
    def __init__(self) -> None:
        self._epoch = 0
        self._segments: dict[tuple[str, ...], tuple[SharedSegment, SharedSegment]] = {}
        self._communicators: dict[tuple[str, ...], Any] = {}

    def open(self, kind: str, epoch: int, device: Device, gang: Gang) -> tuple[Gang, Transport]:
        """A link serves one epoch, which ends when a gang fails or an engine's workers change."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._segments.clear()
            while self._communicators:
                self._communicators.popitem()[1].close()
        if kind == "solo":
            return gang, SoloTransport(device)
        if kind == "comms":
            return gang, CommsTransport(device, gang)
        if kind == "shared":
            if gang.members not in self._segments:
                self._segments[gang.members] = SharedSegment(gang), SharedSegment(gang, RING_BYTES)
            for_arrays, for_messages = self._segments[gang.members]
            quicker = replace(gang, shortcut=Shortcut(for_messages, device, gang))
            return quicker, SharedTransport(for_arrays, device, gang)
        from .nccl import NCCLCommunicator, NCCLTransport

        if gang.members not in self._communicators:
            self._communicators[gang.members] = NCCLCommunicator(device, gang)
        return gang, NCCLTransport(self._communicators[gang.members], gang)

    def abort(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.abort()
