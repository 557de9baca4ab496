"""Opens a gang's transport, and keeps what joins its ranks for the next gang."""

from typing import Any

from ..devices.base import Device
from .base import Transport
from .comms import CommsTransport
from .gang import Gang
from .shared import SharedSegment, SharedTransport
from .solo import SoloTransport


class Links:
    def __init__(self) -> None:
        self._epoch = 0
        self._segments: dict[tuple[str, ...], SharedSegment] = {}
        self._communicators: dict[tuple[str, ...], Any] = {}

    def open(self, kind: str, epoch: int, device: Device, gang: Gang) -> Transport:
        """A link serves one epoch, which ends when a gang fails or an engine's workers change."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._segments.clear()
            while self._communicators:
                self._communicators.popitem()[1].close()
        if kind == "solo":
            return SoloTransport(device)
        if kind == "comms":
            return CommsTransport(device, gang)
        if kind == "shared":
            if gang.members not in self._segments:
                self._segments[gang.members] = SharedSegment(gang)
            return SharedTransport(self._segments[gang.members], device, gang)
        from .nccl import NCCLCommunicator, NCCLTransport

        if gang.members not in self._communicators:
            self._communicators[gang.members] = NCCLCommunicator(device, gang)
        return NCCLTransport(self._communicators[gang.members], gang)

    def abort(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.abort()
