"""The client's ends of feeds and taps: what they take from, and what they call."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from math import inf
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.host_calls import conformed
from gpuflow_workers.support.arrays import is_cupy

from ..closures import Closure, copied, inputs_of


@dataclass(eq=False)
class FeedSource:
    iterable: Any
    likes: Sequence[Any]
    origin: str
    most: float = 1
    """The most items that its loops can take. No more are read."""
    is_exact: bool = True
    """Whether its loops take exactly `most` items."""
    is_spent: bool = False
    _inputs: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def is_shared(self) -> bool:
        """Whether reading the iterable may use it up."""
        return not (isinstance(self.iterable, Sequence | np.ndarray) or is_cupy(self.iterable))

    def repeat(self, steps: int | None, may_end_early: bool) -> None:
        """Multiplies the number of items by the steps of an enclosing loop."""
        self.most = 0 if 0 in (self.most, steps) else self.most * (inf if steps is None else steps)
        self.is_exact &= steps is not None and not may_end_early

    def expect_a_run(self) -> None:
        """Copies or fingerprints the items, which the program may change before the loop runs."""
        items, most = self.iterable, None if self.most == inf else int(self.most)
        if isinstance(items, list | tuple | deque):
            self.iterable = copied(list(islice(items, most and min(most, len(items)))))
        elif isinstance(items, np.ndarray) or is_cupy(items):
            self.iterable = copied(items[:most])
        else:
            self._inputs = inputs_of(items)

    def begin(self, is_future: bool) -> None:
        now = inputs_of(self.iterable) if self._inputs else {}
        for name in [name for name, then in self._inputs.items() if now.get(name, then) != then]:
            raise Error(
                f"the feed at {self.origin} reads {name}, which has changed since its loop was "
                "built. A loop runs only at a sync point, so call persist() on its result before "
                "the change, or feed it a list or an array, which is copied"
            )


@dataclass(eq=False)
class TapSink:
    closure: Closure
    arrange: Callable[[Sequence[Any]], Sequence[Any]]
    """Turns the flat list of arrays into the function's arguments."""
    origin: str
    _fired: int = field(default=0, init=False)
    _reminder: Any = field(default=None, init=False)

    def expect_a_run(self) -> None:
        """Arranges a warning in case the tap is dropped without its loop having run."""
        remedy = "sync out or persist a result of its loop"
        message = f"the tap at {self.origin} never fired, because its loop never ran; {remedy}"
        self._reminder = weakref.finalize(self, warnings.warn, message, RuntimeWarning)

    def begin(self, is_future: bool) -> None:
        self.closure.begin(is_future)


class Tapping:
    """One run of a sink. A loop that starts again skips the taps that have fired."""

    def __init__(self, sink: TapSink) -> None:
        if sink._reminder:
            sink._reminder.detach()
        self._sink = sink
        self.first = 0
        """The number of the present attempt's first tap."""

    def in_order(self) -> Callable[..., None]:
        """A function to call with the arrays of each tap of the present attempt."""
        sink, numbers = self._sink, count(self.first + 1)

        def fire(*arrays: Any) -> None:
            if (number := next(numbers)) > sink._fired:
                sink._fired = number
                sink.closure.function(*sink.arrange(arrays))

        return fire


class Feeding:
    """One run of a source. If it `may_replay`, it keeps the items that cannot be read again."""

    def __init__(self, source: FeedSource, may_replay: bool) -> None:
        if source.is_shared and source.is_spent:
            raise Error(
                f"the feed at {source.origin} was partly used by a run that failed; build the loop "
                "again, from the item that you want"
            )
        source.is_spent = True
        self._source = source
        self._iterator: Any = iter(source.iterable) if source.is_shared else None
        self._kept: dict[int, list[Any] | Exception] = {}
        self._taken = self._forgotten = 0
        self._reading = threading.Lock()
        self.keeps_items = may_replay and source.is_shared
        self.reads_ahead = source.is_exact or not source.is_shared
        """False if an item might be read in vain, and so lost to the iterator's owner."""
        self.first = 0
        """The number of the present attempt's first item."""

    def numbers(self) -> Iterable[int]:
        most = self._source.most
        return count(self.first) if most == inf else range(self.first, int(most))

    def in_order(self) -> Iterator[list[Any]]:
        return map(self.item, count(self.first))

    @property
    def can_replay(self) -> bool:
        return self.first >= (self._forgotten if self.keeps_items else self._taken)

    def forget(self, before: int) -> None:
        """Drops the items before a number, which a checkpoint has made needless."""
        for number in range(self._forgotten, before) if self.keeps_items else ():
            self._forgotten = number + 1
            self._kept.pop(number, None)

    def item(self, number: int) -> list[Any]:
        """An item's arrays. An earlier attempt's thread may be waiting for the same item."""
        if not self.keeps_items:
            return self._read(number)
        if number not in self._kept:
            with self._reading:
                if number == self._taken:
                    try:  # the iterator may fill one array again and again
                        self._kept[number] = list(map(_host_copy, self._read(number)))
                    except Exception as error:
                        self._kept[number], self._taken = error, number + 1
        if isinstance(item := self._kept[number], Exception):
            raise item
        return item

    def _read(self, number: int) -> list[Any]:
        source = self._source
        if source.is_shared:
            item, self._taken = next(self._iterator, _END), number + 1
        else:
            item = source.iterable[number] if number < len(source.iterable) else _END
        if item is _END:
            raise InputError(
                f"the feed at {source.origin} ended after {number:,} items, and its loop wants "
                "more; lower steps=, or end the loop with until="
            )
        return conformed(
            f"item {number} of the feed at {source.origin} is", item, source.likes, None
        )


_END = object()
End = Feeding | Tapping


def _host_copy(array: Any) -> np.ndarray:
    return array.get() if is_cupy(array) else array.copy()


def open_ports(inputs: Sequence[Any], may_replay: bool = False) -> dict[Any, End]:
    """A `Feeding` or a `Tapping` for each source and sink among a program's inputs."""
    sinks = {port: Tapping(port) for port in inputs if isinstance(port, TapSink)}
    sources = dict.fromkeys(port for port in inputs if isinstance(port, FeedSource))
    seen: dict[int, FeedSource] = {}
    for source in sources:
        earlier = seen.setdefault(id(source.iterable), source)
        if earlier is not source and isinstance(source.iterable, Iterator):
            raise InputError(
                f"the feeds at {earlier.origin} and {source.origin} share an iterator within one "
                "loop; have it yield tuples, and give one feed a tuple as like="
            )
    return {**sinks, **{source: Feeding(source, may_replay) for source in sources}}
