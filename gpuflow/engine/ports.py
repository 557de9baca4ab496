"""The client's ends of feeds and taps: what they take from, and what they call."""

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
    """Whether they take just that many."""
    is_spent: bool = False
    _inputs: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def is_shared(self) -> bool:
        """Whether reading it uses it up, for all that we can tell."""
        return not (isinstance(self.iterable, Sequence | np.ndarray) or is_cupy(self.iterable))

    def repeat(self, steps: int | None, may_end_early: bool) -> None:
        """Notes a loop around it."""
        self.most = 0 if 0 in (self.most, steps) else self.most * (inf if steps is None else steps)
        self.is_exact &= steps is not None and not may_end_early

    def expect_a_run(self) -> None:
        """Its outermost loop is built. The program may refill an array before that loop runs."""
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
    """Makes the function's arguments of the arrays."""
    origin: str
    _fired: int = field(default=0, init=False)
    _reminder: Any = field(default=None, init=False)

    def expect_a_run(self) -> None:
        """Loops are lazy, and a tap must not be lost without a word."""
        remedy = "sync out or persist a result of its loop"
        message = f"the tap at {self.origin} never fired, because its loop never ran; {remedy}"
        self._reminder = weakref.finalize(self, warnings.warn, message, RuntimeWarning)

    def begin(self, is_future: bool) -> None:
        self.closure.begin(is_future)

    def open(self) -> Callable[..., None]:
        """A loop that failed or was stopped starts again, and skips the taps that have fired."""
        if self._reminder:
            self._reminder.detach()
        numbers = count(1)

        def fire(*arrays: Any) -> None:
            if (number := next(numbers)) > self._fired:
                self._fired = number
                self.closure.function(*self.arrange(arrays))

        return fire


class Feeding:
    """One run of a source."""

    def __init__(self, source: FeedSource) -> None:
        if source.is_shared and source.is_spent:
            raise Error(
                f"the feed at {source.origin} was partly used by a run that failed; build the loop "
                "again, from the item that you want"
            )
        source.is_spent = True
        self._source, self._iterator, self._taken = source, iter(source.iterable), 0
        self.reads_ahead = source.is_exact or not source.is_shared
        """An item that was read in vain would be lost to the iterator's owner."""

    def numbers(self) -> Iterable[int]:
        return count() if self._source.most == inf else range(int(self._source.most))

    def __next__(self) -> list[Any]:
        """The next item's arrays, NumPy's or CuPy's."""
        source, number = self._source, self._taken
        try:
            item = next(self._iterator)
        except StopIteration:
            raise InputError(
                f"the feed at {source.origin} ended after {number:,} items, and its loop wants "
                "more; lower steps=, or end the loop with until="
            ) from None
        self._taken += 1
        return conformed(
            f"item {number} of the feed at {source.origin} is", item, source.likes, None
        )


def open_ports(inputs: Sequence[Any]) -> dict[int, Any]:
    """By position, a `Feeding` for each source and a function for each sink."""
    sinks = {at: port.open() for at, port in enumerate(inputs) if isinstance(port, TapSink)}
    sources = {at: port for at, port in enumerate(inputs) if isinstance(port, FeedSource)}
    seen: dict[int, FeedSource] = {}
    for source in sources.values():
        earlier = seen.setdefault(id(source.iterable), source)
        if earlier is not source and isinstance(source.iterable, Iterator):
            raise InputError(
                f"the feeds at {earlier.origin} and {source.origin} share an iterator within one "
                "loop; have it yield tuples, and give one feed a tuple as like="
            )
    return sinks | {at: Feeding(source) for at, source in sources.items()}
