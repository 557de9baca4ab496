"""The transport of a gang of one, whose only messages are to itself."""

from collections.abc import Sequence
from typing import Any

from ..codegen.ctext.source import Code, Routine
from ..devices.base import Device
from .base import Message, Transport

_COPY = Code(
    (("uint8 *", "to"), ("uint8 *", "from"), ("int64 ", "count")),
    (),
    "  EACH_BLOCK { EACH_ROW(int64, byte, count) to[byte] = from[byte]; }",
)


class SoloTransport(Transport):
    capturable = True

    def __init__(self, device: Device) -> None:
        self._device = device

    def start(self, sends: Sequence[Message], receives: Sequence[Message], stream: Any) -> None:
        device = self._device
        device.load([_COPY])
        for send, receive in zip(sends, receives, strict=True):
            routine = Routine(_COPY, (), device.blocks_for(send.nbytes))
            device.launch(routine, [0, 0, receive.address, send.address, send.nbytes], stream)
