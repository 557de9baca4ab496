"""The stream pool: a device's streams, ordered among themselves by events and not by the host."""

from typing import Any

from .devices.base import Device, Event


class StreamPool:
    """Grows as it is indexed. Stream 0 is the device's own."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._streams = [device.stream]

    def __getitem__(self, index: int) -> Any:
        while len(self._streams) <= index:
            self._streams.append(self._device.new_stream())
        return self._streams[index]

    def record(self, index: int) -> Event:
        """An event that completes with the work that a stream holds now."""
        event = self._device.new_event()
        event.record(self[index])
        return event

    def follow(self, index: int, event: Event) -> None:
        """Makes a stream's later work wait for an event."""
        self[index].wait_event(event)

    def wait_all(self) -> None:
        for stream in self._streams:
            stream.synchronize()
