"""Every exchange, an all-gather too, is one batch of sends and receives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..devices.base import Event


class Message(NamedTuple):
    peer: int
    address: int
    nbytes: int


class Transport(ABC):
    capturable: bool
    """Whether an exchange can be part of a replayed graph."""
    is_in_step = False
    """Whether all ranks must capture and launch the same graphs."""

    def waited(self) -> float | None:
        """The seconds for which queued exchanges have waited for peers, if it can tell."""
        return 0

    @abstractmethod
    def start(self, sends: Sequence[Message], receives: Sequence[Message], stream: Any) -> None:
        """Begins an exchange. The n-th send to a rank meets its n-th receive from this one."""

    def finish(self, stream: Any) -> None:  # noqa: B027
        """Ends an exchange. Call it before the next, or any other use of its stream or memory."""

    def wait(self, event: Event) -> None:
        """Waits for queued work, which may include exchanges."""
        event.synchronize()
