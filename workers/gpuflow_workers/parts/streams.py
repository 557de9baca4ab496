"""The stream pool: a device's streams, ordered among themselves by events and not by the host."""

import operator
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from itertools import pairwise
from typing import Any

import numpy as np

from ..contract.errors import InputError
from ..devices.base import Device, Event
from ..devices.local import local_device
from ..devices.staging import Stager
from ..support.arrays import is_cupy
from ..support.settings import whole_number


class _Slot:
    def __init__(self, device: Device, stream: Any) -> None:
        self.stream = stream
        self.event = device.new_event()
        self.stager = Stager(device, stream)
        self.submitted = 0
        self.recorded = 0
        """How many pieces of work the event stands for."""
        self._failure: tuple[int, BaseException] | None = None

    def perform(self, number: int, function: Callable[..., Any], *args: Any) -> None:
        """Runs a piece of work, unless an earlier one failed and left its input unwritten."""
        try:
            if not self._failure:
                function(*args)
        except (Exception, SystemExit) as error:
            self._failure = number, error

    def report(self, pieces: int) -> None:
        """Raises the error, if any, of the first `pieces` pieces of work.

        It is raised only once.
        """
        if self._failure and self._failure[0] <= pieces:
            self.stream.synchronize()
            (_, error), self._failure = self._failure, None
            raise error


class StreamPool:
    """A growable list of slots on one device, each a stream with an event.

    On "cuda" a stream is a non-blocking CuPy stream, and on "cpu" a thread that works in order.
    `len(pool)` is the number of slots, and `pool[i]` is a stream. An index that is out of range
    raises `IndexError`.

    >>> pool, done = gf.StreamPool(2, device="cpu"), []
    >>> pool.submit(0, done.append, "first")
    >>> pool.follow(1, pool.record(0))
    >>> pool.submit(1, done.append, "second")
    >>> pool.wait_all()
    >>> done
    ['first', 'second']
    """

    def __init__(self, count: int = 0, *, device: str | Device = "auto") -> None:
        self._device = local_device(device)
        self._slots: list[_Slot] = []
        self.add(count)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> Any:
        return self._slot(index).stream

    def __iter__(self) -> Iterator[Any]:
        return (slot.stream for slot in self._slots)

    def _slot(self, index: int) -> _Slot:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no stream {index} in a pool of {len(self)}")
        return self._slots[index]

    def add(self, count: int = 1) -> int:
        """Adds slots. It returns the new size, as `grow`, `remove` and `clear` do."""
        device = self._device
        with device.selected():
            for _ in range(whole_number("count", count, least=0)):
                self._slots.append(_Slot(device, device.new_stream()))
        return len(self)

    def grow(self, size: int) -> int:
        """Adds slots until there are at least `size`."""
        if size > len(self):
            self.add(size - len(self))
        return len(self)

    def remove(self, count: int = 1) -> int:
        """Removes the newest slots, once their work has ended, and raises its first error.

        The other slots keep their streams and events.
        """
        kept = max(0, len(self) - whole_number("count", count, least=0))
        removed, self._slots = self._slots[kept:], self._slots[:kept]
        _finish(removed)
        return kept

    def clear(self) -> int:
        """Removes all slots, once their work has ended."""
        return self.remove(len(self))

    def submit(self, index: int, fn: Callable[..., Any], *args: Any) -> None:
        """Queues `fn(*args)` on a stream.

        On CUDA the function is called at once with the stream current, as under
        `with pool[index]:`. If it raises, the stream skips its later work until you wait for it,
        and that wait raises the error.
        """
        slot = self._slot(index)
        slot.submitted += 1
        self._device.submit(slot.stream, slot.perform, slot.submitted, fn, *args)

    def event(self, index: int) -> Event:
        """A slot's event. One that was never recorded is complete."""
        return self._slot(index).event

    def record(self, index: int) -> Event:
        """Returns the slot's event, set to complete with the work queued on its stream so far."""
        slot = self._slot(index)
        slot.event.record(slot.stream)
        slot.recorded = slot.submitted
        return slot.event

    def mark(self, index: int) -> Event:
        """As `record`, with a new event, which later calls leave alone."""
        return self._device.mark(self[index])

    def follow(self, index: int, event: Event) -> None:
        """Makes a stream's later work wait for an event. The host does not wait."""
        if not hasattr(event, "record"):
            raise InputError(f"a stream follows an event, such as record(i) gives, not {event!r}")
        self[index].wait_event(event)

    def wait_event(self, index: int) -> None:
        """Waits for the work that a slot's event was recorded after, and raises any error of it."""
        slot = self._slot(index)
        slot.event.synchronize()
        slot.report(slot.recorded)

    def wait(self, index: int) -> None:
        """Waits for a stream's work, and raises any error of it."""
        _finish([self._slot(index)])

    def wait_all(self) -> None:
        """Waits for every stream's work, and raises the first error."""
        _finish(self._slots)

    def copy(self, target: Any, source: Any, stripes: int | None = None) -> None:
        """Copies a NumPy or CuPy array into another, a piece on each stream, and waits.

        With `stripes`, only that many streams take a piece, from the first on. The copy starts
        after the earlier work of the pool and of the current stream. The arrays must have the same
        shape and dtype, and be contiguous in the same order.
        """
        self.wait_all()
        for arrival in self.start_copy(target, source, stripes):
            arrival.synchronize()

    def start_copy(self, target: Any, source: Any, stripes: int | None = None) -> list[Event]:
        """As `copy`, but a piece waits only for its own stream and the current one.

        It returns as soon as `source` may be changed, with events for the pieces that are still
        under way.
        """
        device = self._device
        slots = self._slots[: None if stripes is None else whole_number("stripes", stripes)]
        _require_copyable(target, source, device)
        if not slots:
            raise InputError("the pool has no stream to copy on; add() one")
        if abs(_address(target) - _address(source)) < source.nbytes:
            source = source.copy("A")
        size, ends = source.size, (_address(target), _address(source))
        edges = [size * k // len(slots) * source.itemsize for k in range(len(slots) + 1)]
        spans = [(ends[0] + at, ends[1] + at, stop - at) for at, stop in pairwise(edges)]
        with device.selected():
            earlier = device.mark(device.current_stream())
            for slot in slots:
                slot.stream.wait_event(earlier)
            try:
                if is_cupy(target) and device.is_pageable(ends[1]):
                    _stage(Stager.to_device, slots, spans)
                    return [device.mark(slot.stream) for slot in slots]
                if is_cupy(source) and device.is_pageable(ends[0]):
                    _stage(Stager.to_host, slots, spans)
                else:
                    for slot, span in zip(slots, spans, strict=True):
                        device.copy(*span, slot.stream)
                _synchronize(slots)
                return []
            except BaseException:  # an interrupt must not free memory that a stripe still uses
                _synchronize(slots)
                raise


def pool_led_by(device: Device) -> StreamPool:
    """A worker's pool, whose first stream is the device's own."""
    pool = StreamPool(device=device)
    pool._slots.append(_Slot(device, device.stream))
    return pool


def _stage(
    move: Callable[..., None], slots: list[_Slot], spans: list[tuple[int, int, int]]
) -> None:
    """Copies the stripes through pinned memory, a thread each. The caller's takes the last."""
    others = []
    try:
        for slot, span in zip(slots[:-1], spans, strict=False):
            others.append(slot.stager.thread.submit(move, slot.stager, *span))
        move(slots[-1].stager, *spans[-1])
        for stripe in others:
            stripe.result()
    except BaseException:
        wait(others)
        raise


def _synchronize(slots: list[_Slot]) -> None:
    for slot in slots:
        slot.stream.synchronize()


def _finish(slots: list[_Slot]) -> None:
    _synchronize(slots)
    for slot in slots:
        slot.report(slot.submitted)


def _address(array: Any) -> int:
    return array.data.ptr if is_cupy(array) else array.ctypes.data


def _require_copyable(target: Any, source: Any, device: Device) -> None:
    for array in (target, source):
        is_array = isinstance(array, np.ndarray | device.xp.ndarray)
        if not (is_array and device.can_read(array)) or array.dtype.hasobject:
            raise InputError(
                "a pool copies arrays of numbers on the host or its own device, "
                f"not this {type(array).__name__}"
            )
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        types = (f"{array.dtype}{list(array.shape)}" for array in (source, target))
        raise InputError("cannot copy {} into {}".format(*types))
    a, b = target.flags, source.flags
    if not ((a.c_contiguous and b.c_contiguous) or (a.f_contiguous and b.f_contiguous)):
        raise InputError("the two arrays must be contiguous, in the same order")
    if isinstance(target, np.ndarray) and not a.writeable:
        raise InputError("the target is read-only")
