"""Time in a plan is a sequence of stages, each with four phases.

The phases are the three parts of a `Kernel`, and then whatever is not a fused kernel.
"""

from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    HEAD = 0
    SWEEP = 1
    TAIL = 2
    AFTER = 3


class Time(NamedTuple):
    stage: int
    phase: Phase
