"""What a rank keeps between gangs, by key. By itself it serves the reference engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..contract.errors import Error
from ..contract.metrics import Metrics
from ..contract.splits import Relabelled, Split
from ..primitives.routes import Route
from ..sparse.block import Block
from ..support.lru import LRUCache
from ..transports.base import Transport
from ..transports.gang import Gang

T = TypeVar("T")
_KEPT_ROUTES = 4


class Kept(dict[str, T]):
    def __missing__(self, key: str) -> T:
        raise Error("a value is missing from its worker, which may have restarted")


class Store:
    def __init__(self) -> None:
        self.metrics = Metrics()
        self.arrays: Kept[Any] = Kept()
        self.blocks: Kept[Block] = Kept()
        self.relabellings: Kept[Route] = Kept()
        self._kinds: list[Kept[Any]] = [self.arrays, self.blocks, self.relabellings]
        self._dealt: LRUCache[Route] = LRUCache(_KEPT_ROUTES)

    def keep(self, key: str, vector: np.ndarray) -> None:
        self.arrays[key] = vector

    def on_host(self, given: Any) -> Any:
        """The rank's part of a resident array, flat, if `given` is a key; and else `given`."""
        return self.arrays[given] if isinstance(given, str) else given

    def route(self, rank: int, split: Split) -> Route:
        if isinstance(split.order, Relabelled):
            return self.relabellings[split.order.key]
        return self._dealt.get((split, rank), lambda: Route.dealt(split, rank))

    def release(self, key: str) -> None:
        """Any thread may call it: a running job holds what it uses."""
        for kind in self._kinds:
            kind.pop(key, None)

    def release_all(self, prefix: str) -> None:
        for key in self.held():
            if key.startswith(prefix):
                self.release(key)

    def held(self) -> set[str]:
        return {key for kind in self._kinds for key in list(kind)}


S = TypeVar("S", bound=Store, covariant=True)


class Rank(NamedTuple, Generic[S]):
    """What a job runs with."""

    store: S
    gang: Gang
    transport: Transport | None = None


@dataclass(frozen=True)
class Job:
    """One rank's task in a gang: `function(rank, *args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def perform(self, rank: Rank[Store]) -> Any:
        return self.function(rank, *self.args)
