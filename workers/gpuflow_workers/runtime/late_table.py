"""All the late numbers of a plan as one list, in which those that are alike are worked out once."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from ..contract.generic import Extent
from ..contract.sizes import SIZES, Late, Sizes

Getter = Callable[[Sequence[Any]], tuple[Any, ...]]


def getter(places: Sequence[int]) -> Getter:
    """Like `itemgetter`, but it gives a tuple for any number of places."""
    return (
        itemgetter(*places) if len(places) > 1 else lambda items: tuple(items[at] for at in places)
    )


class LateTable:
    def __init__(self) -> None:
        self._known: list[Any] = [None]
        self._places: dict[Hashable, int] = {}
        self._steps: list[tuple[int, Callable[..., Any], Getter]] = []

    def place(self, number: Any) -> int:
        """Adds a number, and returns its position in the list that `values` gives."""
        if number is SIZES:
            return 0
        if type(number) is Extent:
            key = number.factors, number.coefficient
            return self._step(key, partial(Sizes.extent, number=number), (0,))
        if type(number) is Late:
            args = tuple(map(self.place, number.args)) or (0,)
            return self._step((number.function, args), number.function, args)
        own = (type(number), number) if isinstance(number, Hashable) else id(number)
        if own not in self._places:
            self._places[own] = len(self._known)
            self._known.append(number)
        return self._places[own]

    def _step(self, key: Hashable, function: Callable[..., Any], args: Sequence[int]) -> int:
        if key not in self._places:
            self._places[key] = len(self._known)
            pick = itemgetter(*args) if args[1:] else itemgetter(slice(args[0], args[0] + 1))
            self._steps.append((len(self._known), function, pick))
            self._known.append(None)
        return self._places[key]

    def values(self, sizes: Sizes) -> list[Any]:
        values = [sizes, *self._known[1:]]
        for at, function, args in self._steps:
            values[at] = function(*args(values))
        return values
