"""Seeds for what draws random numbers without one: all different, and the same on each run."""

from collections.abc import Callable
from itertools import count

import numpy as np

Key = tuple[int, ...]


class Streams:
    """Numbers the random streams of a scope, such as a loop's step, in the order of their use."""

    def __init__(self, scope: Callable[[], Key] = tuple) -> None:
        self._scope, self._numbers = scope, count()

    def next_key(self) -> Key:
        return (*self._scope(), next(self._numbers))

    def next_seed(self) -> int:
        """A hash of 63 bits, so it is none of the small seeds that people give."""
        sequence = np.random.SeedSequence(0, spawn_key=self.next_key())
        return int(sequence.generate_state(1, np.uint64)[0] >> 1)


PROCESS = Streams()
