"""Arrays that are made on the devices: constant, evenly spaced or random."""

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
from .array import Array, as_value
from .sync import sync_in


def zeros(shape: Any, dtype: DTypeLike = float, *, split: Explicit | None = None) -> Array:
    """As `np.zeros`, made on the devices.

    >>> gf.zeros(3).compute()
    array([0., 0., 0.])
    """
    return sync_in(Array(build.full(_checked(shape), 0, supported(dtype))), split=split)


def ones(shape: Any, dtype: DTypeLike = float, *, split: Explicit | None = None) -> Array:
    """As `np.ones`, made on the devices.

    >>> gf.ones(2, int).compute()
    array([1, 1])
    """
    return full(shape, 1, dtype, split=split)


def full(
    shape: Any, fill_value: Any, dtype: DTypeLike | None = None, *, split: Explicit | None = None
) -> Array:
    """As `np.full`, made on the devices.

    >>> gf.full(2, 0.5).compute()
    array([0.5, 0.5])
    """
    value = as_value(fill_value, None if dtype is None else supported(dtype))
    return sync_in(Array(build.broadcast(value, _checked(shape))), split=split)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike = float,
    *,
    split: Explicit | None = None,
) -> Array:
    """As `np.eye`, made on the devices.

    >>> gf.eye(1, 3, 1).compute()
    array([[0., 1., 0.]])
    """
    rows, columns = (Array(build.iota(n)) for n in _checked((N, N if M is None else M)))
    return sync_in((columns - rows[:, None] == k).astype(supported(dtype)), split=split)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike = float,
    *,
    split: Explicit | None = None,
) -> Array:
    """As `np.linspace` of two numbers, made on the devices.

    >>> gf.linspace(0, 1, 3).compute()
    array([0. , 0.5, 1. ])
    """
    index, steps = Array(build.iota(*_checked(num))), max(1, num - endpoint)
    values: Any = np.where(index == steps, stop, index * ((stop - start) / steps) + start)
    values = np.floor(values) if np.dtype(dtype).kind in "iu" else values
    return sync_in(values.astype(supported(dtype)), split=split)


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
    numbers = rng.uniform(*_stream(shape, seed, draw), _real(dtype, "random"))
    return sync_in(numbers, split=split)


def normal(
    shape: Any,
    seed: int | None = None,
    dtype: DTypeLike = float,
    *,
    split: Explicit | None = None,
    draw: Any = None,
) -> Array:
    """As `gf.random`, from the standard normal distribution. Devices differ only by rounding.

    >>> round(float(gf.normal(100_000, 0).std()), 1)
    1.0
    """
    return sync_in(rng.normal(*_stream(shape, seed, draw), _real(dtype, "normal")), split=split)


def integers(
    low: int,
    high: int,
    shape: Any,
    seed: int | None = None,
    dtype: DTypeLike = np.int64,
    *,
    split: Explicit | None = None,
    draw: Any = None,
) -> Array:
    """As `gf.random`, of whole numbers from `low` up to, but without, `high`.

    >>> int(gf.integers(1, 7, 1000, 0).max())
    6
    """
    low, high, dtype = operator.index(low), operator.index(high), np.dtype(dtype)
    if dtype not in (np.int32, np.int64):
        raise InputError(f"gf.integers makes int32 or int64, not {dtype}")
    bound = 2 ** (8 * dtype.itemsize - 1)
    if not (-bound <= low < high <= bound and high - low <= 2**63):
        raise InputError(f"gf.integers cannot draw {dtype} from {low} up to {high}")
    numbers = low + rng.below(*_stream(shape, seed, draw), high - low)
    return sync_in(numbers.astype(dtype), split=split)


def _real(dtype: DTypeLike, name: str) -> np.dtype:
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise InputError(f"gf.{name} makes float32 or float64, not {dtype}")
    return dtype


def _stream(shape: Any, seed: int | None, draw: Any) -> tuple[Any, Any]:
    """Returns each element's counter, and the start of the seed's stream."""
    shape = _checked(shape)
    index: Any = Array(build.iota(shape[0]) if shape else build.scalar(0, np.int64))
    for length in shape[1:]:
        index = index[..., None] * length + Array(build.iota(length))
    if draw is not None:
        draw = sync_in(draw)
        if draw.shape or draw.dtype.kind != "i":
            raise InputError(f"draw must be one whole number, not {draw.dtype}{list(draw.shape)}")
        index = index + draw.astype(np.int64) * math.prod(shape)
    return index, fresh_seed() if seed is None else rng.start_of(seed)


def fresh_seed() -> Array:
    """Returns a seed that differs at each call, and at each step of every enclosing loop."""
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
