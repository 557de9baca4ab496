"""`gf.region`: host arrays mirrored on the devices for a while, and synced by hand."""

import threading
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.splits import Relabelled
from gpuflow_workers.jobs.run import locate

from .array.array import Array, as_array, as_value
from .array.sync import check, sync_in, sync_out
from .engine.data import Resident
from .engine.engine import backend_of, current_engine
from .split import Block, Explicit
from .trace.tracing import forbid_in_trace

Side = Literal["host", "device", "neither"]

_open: list["Region"] = []
_opening = threading.Lock()


class DeviceBuffer(NamedTuple):
    """Where one worker's rows of a mirror lie."""

    address: int
    nbytes: int


class Description(NamedTuple):
    """A mirror, as `Region.describe` gives it."""

    name: str
    host: np.ndarray
    split: Explicit
    ranges: tuple[tuple[range, ...], ...]
    """For each worker, the runs of rows that it holds."""
    buffers: tuple[DeviceBuffer, ...] | None
    """Each worker's buffer, or None until there is a value on the devices."""
    newer: Side
    """Which side has the newer value. Writes to the host array are not seen."""


@dataclass
class _Mirror:
    host: np.ndarray
    split: Explicit = Block()  # noqa: RUF009
    value: Array | None = None
    newer: Side = "host"


class Region:
    """Host arrays with mirrors on the devices, as `gf.region` gives them."""

    def __init__(self, hosts: dict[str, Any]) -> None:
        for name, host in hosts.items():
            if not isinstance(host, np.ndarray) or np.ma.isMaskedArray(host) or not host.ndim:
                raise InputError(f"{name} must be a NumPy array of rows, not {type(host).__name__}")
            supported(host.dtype)
        self._mirrors = {name: _Mirror(host) for name, host in hosts.items()}
        self._engine = current_engine()

    def __enter__(self) -> Self:
        with _opening:
            taken = [pair for other in _open for pair in other._mirrors.items()]
            for name, mirror in self._mirrors.items():
                for other, theirs in taken:
                    if np.shares_memory(mirror.host, theirs.host):
                        raise InputError(f"{name} is already in an open region, as {other}")
                taken.append((name, mirror))
            _open.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with _opening:
            _open.remove(self)
        self._mirrors = {name: _Mirror(mirror.host) for name, mirror in self._mirrors.items()}

    def _mirror(self, name: str) -> _Mirror:
        if self not in _open:
            raise Error(f"the region is not open, so {name!r} has no mirror; use it inside `with`")
        if name not in self._mirrors:
            raise InputError(f"the region has no {name!r}; it has {', '.join(self._mirrors)}")
        return self._mirrors[name]

    def sync_in(self, *names: str, split: Explicit | None = None) -> None:
        """Copies the named host arrays, or all, to the devices. A given split is remembered."""
        forbid_in_trace()
        for mirror in list(map(self._mirror, names or self._mirrors)):
            value = sync_in(mirror.host, split=split or mirror.split).persist()
            mirror.value, mirror.split, mirror.newer = value, split or mirror.split, "neither"

    def sync_out(self, *names: str) -> None:
        """Computes the named mirrors together, or all of them, into their host arrays."""
        mirrors = {name: self._mirror(name) for name in names or self._mirrors}
        for name, mirror in mirrors.items():
            if not mirror.host.flags.writeable:
                raise InputError(f"the host array of {name} is read-only")
        values = sync_out(*map(self.__getitem__, mirrors))
        pairs = zip(mirrors.items(), [values] if len(mirrors) == 1 else values, strict=True)
        fitted = [_fitted(name, value, mirror.host) for (name, mirror), value in pairs]
        for mirror, value in zip(mirrors.values(), fitted, strict=True):
            mirror.host[...], mirror.newer = value, "neither"

    def __getitem__(self, name: str) -> Array:
        value = self._mirror(name).value
        if value is None:
            raise Error(f"{name} has no value on the devices yet; sync it in or assign to it first")
        return value

    def __setitem__(self, name: str, given: Any) -> None:
        forbid_in_trace()
        mirror, value = self._mirror(name), as_array(given)
        shape, dtype = mirror.host.shape, supported(mirror.host.dtype)
        if value.shape != shape or not np.can_cast(value.dtype, dtype, "same_kind"):
            raise InputError(
                f"{name} is {dtype}{list(shape)}, and cannot hold {value.dtype}{list(value.shape)}"
            )
        if value.dtype.kind == "i" and not np.can_cast(value.dtype, dtype):
            fits = value.astype(dtype) == value
            value = check(fits, value, InputError(f"a value of {name} is too much for {dtype}"))
        mirror.value, mirror.newer = value.astype(dtype), "device"

    def describe(self, name: str) -> Description:
        """Where a mirror lies. A value that is still pending is computed, in the mirror's split."""
        mirror, backend = self._mirror(name), backend_of(self._engine)
        split, buffers = backend.resolved(mirror.split, len(mirror.host)), None
        if isinstance(split.order, Relabelled):
            raise InputError(f"{name} is split like a relabelled matrix, so it has no runs of rows")
        if mirror.value is not None:
            mirror.value = sync_in(mirror.value, split=mirror.split).persist()
            data = as_value(mirror.value).data
            on_device = isinstance(data, Resident)
            found = (
                backend.ask_about(data, locate) if on_device else [(data.ctypes.data, data.nbytes)]
            )
            buffers = tuple(map(DeviceBuffer._make, found))
        ranges = tuple(map(split.ids, range(len(split.sizes))))
        return Description(name, mirror.host, mirror.split, ranges, buffers, mirror.newer)


def _fitted(name: str, value: np.ndarray, host: np.ndarray) -> np.ndarray:
    """Casts a mirror back to its host array's dtype, which may be narrower."""
    cast = value.astype(host.dtype, copy=False)
    if host.dtype.kind in "iu" and cast is not value and not np.array_equal(cast, value):
        raise InputError(f"a value of {name} is too much for {host.dtype}")
    return cast


def region(**host_arrays: np.ndarray) -> Region:
    """A context in which each NumPy array has a mirror on the devices, copied only when you ask.

    Leaving it frees the mirrors, and discards what was not synced out. The region `r` offers:

    - `r.sync_in(*names, split=None)` copies host arrays to the devices now, or all of them if none
      is named. The split is `Block()` until another is given.
    - `r.sync_out(*names)` computes mirrors together, and writes them into the host arrays.
    - `r[name]` is a mirror as a `gf.Array`, once it has been synced in or assigned. In
      `r[name] = value`, the value must have the same shape, and is cast to the mirror's dtype.
    - `r.describe(name)` gives the mirror's `name`, `host` array and `split`, and each worker's
      `ranges` of rows and device `buffers` (`address` and `nbytes`). Its `newer` is "host",
      "device" or "neither", and does not see your own writes to the host array. Describing a mirror
      computes its pending value.

    A host array's memory can be in only one open region, and a region cannot be used after it is
    left.

    >>> u, v = np.arange(3), np.zeros(3, int)
    >>> with gf.region(u=u, v=v) as r:
    ...     r.sync_in("u")
    ...     r["v"] = 2 * r["u"]
    ...     r.sync_out("v")
    >>> v
    array([0, 2, 4])
    """
    return Region(host_arrays)
