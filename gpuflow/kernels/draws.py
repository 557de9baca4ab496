"""A unit's random numbers, in the kernel language, so that Python and the devices agree."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

K = TypeVar("K", bound=Callable[..., Any])
_GAMMA = 0x9E3779B97F4A7C15


def define_next_uniform(kernel: Callable[[Callable[..., Any]], K]) -> K:
    @kernel
    def _mixed(z: Any) -> Any:
        """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
        z = (z ^ z >> 27) * 0x94D049BB133111EB
        return z ^ z >> 31

    @kernel
    def next_uniform(unit: Any) -> Any:
        """A unit's next number. The seed's stream gives each unit the start of its own stream."""
        start = _mixed(_mixed(np.uint64(unit._seed) + _GAMMA) + np.uint64(unit.id) * _GAMMA)
        unit._draws += 1
        return np.float64(_mixed(start + np.uint64(unit._draws) * _GAMMA) >> 11) * 2.0**-53

    return next_uniform
