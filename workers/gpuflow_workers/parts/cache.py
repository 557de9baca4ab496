"""`gf.CSRCache`: one matrix's prepared plan on one device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..contract.canonical import canonical
from ..contract.errors import Error, InputError
from ..contract.ops.products import QUICK, checked_format
from ..contract.splits import Split
from ..devices.base import Device
from ..devices.local import local_device
from ..sparse import formats
from ..sparse.formats import vectors
from ..sparse.formats.base import DeviceCSR, Format
from ..sparse.formats.intake import uploaded
from ..sparse.formats.matvec import Multiplier, preparing
from ..support.arrays import is_cupy
from .transfers import Transfers

Allocate = Callable[[str, int, Callable[[], Any]], Any]
"""Takes a purpose, its bytes and a function that allocates them. It makes room, and calls that."""


def _at_once(purpose: str, nbytes: int, make: Callable[[], Any]) -> Any:
    return make()


_shared_transfers = cache(Transfers)
"""The caches on a device share one `Transfers`, whose pinned buffers are slow to allocate."""


class CSRCache:
    """A SciPy or CuPy sparse matrix, prepared once for many products. It needs no engine.

    The matrix is checked as by `gf.csr`, and a copy is kept on the host, so a change to the
    original takes effect at the next `update`. The prepared format and its kernel are called the
    plan. `device` is "cuda", "cpu" or "auto".

    Any number of streams and threads may call `matvec` at once, but not during another method. A
    copy or a pickle has the same format and device, and holds no matrix until its `update`.

    `format` is "auto", for one of gpuflow's own, or "cusparse". These rules hold for "cusparse",
    here and in an engine:

    - An operand of k columns takes k products. An engine uses gpuflow's own product from 17 columns
      on.
    - For a vector of a wider dtype, or a complex one, the values are kept in that dtype too.
    - gpuflow's own format is used for a worker's part that has integer or boolean values, no
      entries, one row or column, or about `2**31` entries or more. It is always used to pack a
      halo.
    - The "cpu" device raises `gf.InputError`, and the "reference" device ignores formats.

    >>> from scipy import sparse
    >>> cache = gf.CSRCache(sparse.csr_array([[1.0, 2], [0, 3]]))
    >>> cache.matvec(np.ones(2)), cache.builds
    (array([3., 3.]), 1)
    """

    def __init__(
        self, matrix: Any = None, *, format: str = "auto", device: str | Device = "auto"
    ) -> None:
        self._device = local_device(device)
        self._format = format if format == QUICK else checked_format(format, self._device.is_host)
        self.builds = 0
        """Counts preparations: for a new structure or dtype, the transpose, or lost compression."""
        self._sides: dict[bool, Multiplier] = {}
        """The multipliers, keyed by whether they are for the transpose."""
        self._rows: csr_array | None = None
        if matrix is not None:
            self.update(matrix)

    @property
    def up_to_date(self) -> bool:
        """Whether it holds a plan. It does not watch the matrix that it was given."""
        return bool(self._sides)

    @property
    def descriptor(self) -> Format:
        """The prepared format, whose `description` says what was chosen."""
        return self._side(False).format

    @property
    def buffer(self) -> list[Any]:
        """The arrays that it holds on the device: the format's, and every stream's workspace."""
        return [array for side in list(self._sides.values()) for array in side.arrays]

    @property
    def buffer_size(self) -> int:
        """The bytes of `buffer`."""
        return sum(array.nbytes for array in self.buffer)

    def update(self, matrix: Any, *, allocate: Allocate | None = None) -> None:
        """Takes a new matrix, once the products in flight have ended.

        If the structure and dtype are unchanged, only the values are written, and `builds` stays
        the same. The exception is a matrix whose values were compressed because they repeated: all
        equal, at most 255 distinct, constant along a diagonal, or symmetric. If the new values do
        not repeat in that way, the cache is built once more without that compression, and does not
        return to it. A matrix that is refused changes nothing.

        To keep to a memory budget, give `allocate(purpose, nbytes, make)`, which returns `make()`
        once there is room. Workers do that, with rows that are already on their device. Their own
        work follows on the same stream, so nothing waits.
        """
        rows = None if isinstance(matrix, DeviceCSR) else canonical(matrix)
        Split((matrix.columns,) if rows is None else rows.shape[1:]).require_within_limit()
        with nullcontext() if allocate else preparing(self._device):
            try:
                if (
                    rows is not None
                    and self._rows is not None
                    and _same_structure(self._rows, rows)
                ):
                    self._refill(rows)
                else:
                    self.forget()
                    on_device = matrix if rows is None else self._uploaded(rows)
                    self._sides[False] = self._build(on_device, allocate or _at_once)
            except BaseException:
                self.forget()  # or it might hold parts of both matrices
                raise
        self._rows, self._dtype = (
            rows,
            (matrix.data if isinstance(matrix, DeviceCSR) else matrix).dtype,
        )

    def with_values(self, values: Any) -> "CSRCache":
        """A new cache with other values, which shares this one's structure and analysis.

        The values are in the order of the canonical CSR arrays: by row, and then by column.
        """
        side, sibling = self._side(False), CSRCache(format=self._format, device=self._device)
        if (rows := self._rows) is not None:
            host = values.get() if is_cupy(values) else np.asarray(values)
            if host.shape != (rows.nnz,):
                raise InputError(
                    f"the matrix has {rows.nnz:,} entries, but values has {host.shape}"
                )
            sibling._rows = canonical(csr_array((host, rows.indices, rows.indptr), side.shape))
            # CuSPARSE serves only some dtypes.
            if self._format == "cusparse" and host.dtype != self._dtype:
                return CSRCache(sibling._rows, format=self._format, device=self._device)
        sibling._dtype = (values if rows is None else host).dtype
        with preparing(self._device):
            if sibling._rows is not None:
                values = _shared_transfers(self._device).to_device(sibling._rows.data)
            sibling._sides[False] = Multiplier(
                side.format.with_values(values), side.shape, self._device
            )
        return sibling

    def forget(self) -> None:
        """Frees the plan, once the products in flight have ended."""
        self._sides = {}
        self._rows = None

    def swap(self, other: "CSRCache") -> None:
        """Trades contents with another cache, and copies nothing."""
        if not isinstance(other, CSRCache):
            raise InputError(f"a CSRCache swaps with another, not this {type(other).__name__}")
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def matvec(
        self, x: Any, y: Any = None, alpha: Any = 1, beta: Any = 0, *, transpose: bool = False
    ) -> Any:
        """Returns `alpha * A @ x + beta * y`, in `y` or else in a new vector of `x`'s kind.

        With a `beta` of 0, `y` is not read. `transpose` multiplies by `A.T`, which is prepared and
        stored at its first use.

        `x` and `y` are NumPy or CuPy arrays, which may be strided and may overlap. Those that are
        not on the cache's device are copied there and back.

        The product has NumPy's promoted dtype, with integers of 8 and 16 bits counted as int64 so
        that their sums do not wrap. `alpha` and `beta` can change its kind, as from real to
        complex, but not its precision. `y` may have a wider dtype, but not a narrower one.

        Vectors on the GPU are multiplied on the current stream. After the first call on a stream, a
        call with `y` neither waits nor allocates, and can be captured in a CUDA graph.
        """
        device, side = self._device, self._side(bool(transpose))
        rows, columns = side.shape
        x = vectors.checked_operand(x, columns)
        if y is not None:
            vectors.check_result(y, rows)
        side.require_own_gpu(x, y)
        given = None if y is None else y.dtype
        dtype, scales = vectors.promoted(self._dtype, x.dtype, given, alpha, beta)
        if y is None:
            y = vectors.module_of(x).empty(rows, dtype)
        operand, result = vectors.in_reach(x, device), vectors.in_reach(y, device)
        if operand and result:
            side.launch(operand, result, scales)
        else:
            self._through_copies(side, x, y, scales)
        return y

    def _through_copies(self, side: Multiplier, x: Any, y: Any, scales: vectors.Scales) -> None:
        device = self._device
        with preparing(device):
            near_x, near_y = vectors.brought(x, device), vectors.brought(y, device)
            operand, result = vectors.in_reach(near_x, device), vectors.in_reach(near_y, device)
            assert operand and result
            side.launch(operand, result, scales)
            if near_y is not y:
                y[...] = vectors.module_of(y).asarray(device.to_host(near_y))

    def _side(self, transpose: bool) -> Multiplier:
        if transpose not in self._sides:
            if self._rows is None:
                raise Error("this CSRCache holds no matrix; call update(matrix) first")
            with preparing(self._device):
                if transpose not in self._sides:  # another thread may have come first
                    self._sides[transpose] = self._build(self._uploaded(_transposed(self._rows)))
        return self._sides[transpose]

    def _build(self, matrix: DeviceCSR, allocate: Allocate = _at_once) -> Multiplier:
        device = self._device
        peak, build = formats.choose(matrix, device, self._format)
        format_ = allocate("preparing the matrix", peak, build)
        if allocate is _at_once:  # another thread may take the result at once, for its own stream
            device.stream.synchronize()
        self.builds += 1
        return Multiplier(format_, (matrix.rows, matrix.columns), device)

    def _uploaded(self, rows: csr_array) -> DeviceCSR:
        return uploaded(rows, _shared_transfers(self._device))

    def _refill(self, rows: csr_array) -> None:
        upload = _shared_transfers(self._device).to_device
        for transpose, side in self._sides.items():
            self.builds += not side.refill(upload((_transposed(rows) if transpose else rows).data))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), format=self._format, device=self._device_name), ()

    @property
    def _device_name(self) -> str:
        return "cpu" if self._device.is_host else "cuda"

    def __repr__(self) -> str:
        plan = "cold"
        if side := self._sides.get(False):
            plan = f"{self._dtype}{list(side.shape)}, {side.format.description}"
        return f"<gpuflow.CSRCache on {self._device_name}, {plan}>"


def _transposed(rows: csr_array) -> csr_array:
    """The transpose as canonical CSR. The conversion keeps zeros, and leaves each row sorted."""
    return rows.T.tocsr()


def _same_structure(old: csr_array, new: csr_array) -> bool:
    return (
        (old.shape, old.dtype) == (new.shape, new.dtype)
        and np.array_equal(old.indptr, new.indptr)
        and np.array_equal(old.indices, new.indices)
    )
