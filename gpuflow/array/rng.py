"""Counter-based random numbers: SplitMix64 (Steele, Lea and Flood, 2014), at any position.

It is written in wrapping int64, so that NumPy's arrays and ours give the same bits.
"""

from numbers import Integral
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError

_GAMMA, _FIRST, _SECOND = (
    word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_REDRAWS = 8


def checked_seed(seed: int) -> int:
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"a seed is a whole number of 0 or more, not {seed!r}")
    return int(seed)


def start_of(seed: int) -> int:
    """Where a seed's stream begins."""
    words = np.random.SeedSequence(checked_seed(seed)).generate_state(1, np.uint64)
    return int(words.view(np.int64)[0])


def bits(counter: Any, start: Any) -> Any:
    """64 random bits for each of an int64 array of counters."""
    z = counter * _GAMMA + start
    z = (z ^ _shifted(z, 30)) * _FIRST
    z = (z ^ _shifted(z, 27)) * _SECOND
    return z ^ _shifted(z, 31)


def uniform(counter: Any, start: Any, dtype: Any = np.float64) -> Any:
    """Uniform numbers in [0, 1)."""
    digits = np.finfo(dtype).nmant + 1
    return _shifted(bits(counter, start), 64 - digits).astype(dtype) * 2.0**-digits


def normal(counter: Any, start: Any, dtype: Any) -> Any:
    """Standard normal numbers by the Box-Muller method, which takes two counters for each."""
    first, second = (uniform(2 * counter + k, start, dtype) for k in (0, 1))
    return np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)


def below(counter: Any, start: Any, stop: int) -> Any:
    """Integers in [0, stop).

    If `stop` exceeds 2**32, draws that would bias the result are repeated.
    """
    first = _shifted(bits(counter, start), 1)
    if stop & (stop - 1) == 0:
        return first & (stop - 1)
    for turn in range(1, 1 + _REDRAWS * (stop > 2**32)):
        again = _shifted(bits(counter, start ^ turn), 1)
        first = np.where(first < 2**63 // stop * stop, first, again)
    return first % stop


def _shifted(z: Any, places: int) -> Any:
    return (z >> places) & ((1 << 64 - places) - 1)
