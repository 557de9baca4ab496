"""Arrays that are made on the devices: `gf.zeros`, `gf.arange` and `gf.random`."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape

from ..split import Explicit
from ..trace import build
from ..trace.tracing import current_streams, current_trace
from . import rng
from .array import Array
from .sync import sync_in


def zeros(shape: Any, dtype: DTypeLike = float, *, split: Explicit | None = None) -> Array:
    """As `np.zeros`, made on the devices.

    >>> gf.zeros(3).compute()
    array([0., 0., 0.])
    """
    return sync_in(Array(build.full(_checked(shape), 0, supported(dtype))), split=split)


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    *,
    split: Explicit | None = None,
) -> Array:
    """As `np.arange` of Python's numbers, made on the devices.

    >>> gf.arange(1, 7, 2).compute()
    array([1, 3, 5])
    """
    start, stop = (0, start) if stop is None else (start, stop)
    whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    if not step or not (whole or all(map(math.isfinite, (start, stop, step)))):
        raise InputError(f"gf.arange cannot count from {start} to {stop} by {step}")
    length = len(range(start, stop, step)) if whole else max(0, math.ceil((stop - start) / step))
    values = start + Array(build.iota(length)) * (step if whole else (start + step) - float(start))
    return sync_in(values.astype(supported(dtype or values.dtype)), split=split)


def random(
    shape: Any,
    seed: int | None = None,
    dtype: DTypeLike = float,
    *,
    split: Explicit | None = None,
    draw: Any = None,
) -> Array:
    """Uniform numbers from 0 up to 1.

    With no seed, each call and each step of a loop gets new numbers, and a script gets the same
    ones at every run. With a seed they depend only on that and their index, and `draw`, which may
    be traced, counts the seed's arrays of this shape from 0. The device and the split never matter.

    >>> bool((gf.random(4, 7) == gf.random(9, 7)[:4]).all())
    True
    """
    shape, dtype = _checked(shape), np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise InputError(f"gf.random makes float32 or float64, not {dtype}")
    index: Any = Array(build.iota(shape[0]) if shape else build.scalar(0, np.int64))
    for length in shape[1:]:
        index = index[..., None] * length + Array(build.iota(length))
    if draw is not None:
        draw = sync_in(draw)
        if draw.shape or draw.dtype.kind != "i":
            raise InputError(f"draw must be one whole number, not {draw.dtype}{list(draw.shape)}")
        index = index + draw.astype(np.int64) * math.prod(shape)
    start = fresh_seed() if seed is None else rng.start_of(seed)
    return sync_in(rng.uniform(index, start, dtype), split=split)


def fresh_seed() -> Array:
    """One that differs from call to call, and from step to step of every loop around the call."""
    seed, trace = sync_in(np.int64(current_streams().next_seed())), current_trace()
    while trace:
        if trace.count:
            seed = rng.bits(Array(trace.count), seed) & (2**63 - 1)
        trace = trace.outer
    return seed


def _checked(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if min(lengths, default=0) >= 0:
            return lengths
    except TypeError:
        pass
    raise InputError(f"a shape is whole numbers of 0 or more, not {shape!r}")
