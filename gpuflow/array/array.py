"""`gf.Array`: the user's handle on a value, with NumPy's operators and promotion rules."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from gpuflow_workers.contract.dtypes import supported
from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.contract.ir import Shape

from ..engine.engine import current_backend
from ..lines import user_line
from ..trace import build
from ..trace.evaluate import checkpoint, evaluate
from ..trace.tracing import is_deferred, making_template
from ..trace.values import Value, Watched, leaf
from . import indexing, scikit_learn, updates
from .dask_collection import DaskCollection
from .dispatch import FUNCTIONS, advice_for, dispatched
from .hosts import is_lazy, is_worth_a_direct_copy, snapshot
from .promotion import (
    PYTHON_TYPES,
    Operand,
    as_python_would,
    call,
    convert,
    result_type,
)

if TYPE_CHECKING:
    from ..observe.drawing import Drawing

MOST_PENDING = 32
"""An array is computed at once when its chain of pending operations is longer than this."""
_Axis = int | tuple[int, ...] | None


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., "Array"], Callable[..., "Array"]]:
    def forward(self: "Array", *other: Any) -> "Array":
        return _operate(ufunc, self, *other)

    def reflected(self: "Array", other: Any) -> "Array":
        return _operate(ufunc, other, self)

    return forward, reflected


def _augmented(ufunc: np.ufunc) -> Callable[..., "Array"]:
    def update(self: "Array", other: Any) -> "Array":
        result = _operate(ufunc, self, other)
        if result is not NotImplemented and self.shape:  # NumPy's scalars are immutable too
            self._update = Watched(result._own)
            if self._base and (base := self._base()) is not None:
                base._update = self._update
        return result

    return update


class Array(DaskCollection):
    """A lazy, immutable array with NumPy's operators. `gf.sync_in` makes one.

    Nothing runs until a sync point: `gf.sync_out`, `compute`, `persist`, `float`, `bool` or
    `np.asarray`.

    The shape is fixed, with up to 32 dimensions, of which workers split the first. The dtype is
    bool, int32, int64, float32, float64, complex64 or complex128, and narrower ones are widened.
    Promotion follows NumPy 2. A Python scalar does not widen an array's dtype. It is passed in when
    the plan runs, so a new value compiles nothing.

    Most of NumPy's functions take an array, with these rules:

    - An index may hold integers, slices, arrays of indices and host masks, on any axes, and may be
      a `gf.Array`. One that is out of range raises `IndexError`, at the next sync point if its
      value is not known before.
    - To write cells, use `at`. `x += y` makes a new array and names it `x`. If that array is
      dropped unused, as at the end of `def update(H, E): H += E`, the next use of the old one
      raises `gf.Error`, since NumPy would have changed it.
    - A result whose shape depends on values, such as `np.nonzero(x)` or `x[x > 0]`, is refused.
    - Running sums of floats add up in double precision, and never fall if no term is negative.
    - Sorting is always stable. A loop that sorts is driven by the host, step by step.
    - `np.pad` has the modes "constant", "edge", "wrap", "reflect" and "symmetric".
    - `X[:, :j]` with a `gf.Array` for `j`, as in a Krylov basis that grows, can only be multiplied,
      and keeps the full width of X. `X[:, :j].conj().T @ y` is zero from `j` on, and `X[:, :j] @ c`
      ignores those entries of `c`.
    - Overflow and NaN give no warning, and a complex function may give NaN for NumPy's infinity.

    >>> x = gf.sync_in([3.0, 4.0])
    >>> float(np.sqrt(x @ x))
    5.0
    """

    __slots__ = ("__weakref__", "_base", "_original", "_own", "_update", "_weak")

    def __init__(self, value: Value, weak: bool = False, siblings: bool = False) -> None:
        """A `weak` array stands for a Python scalar, and promotes as one."""
        if type(value) is not Value:
            raise TypeError("make an array with gf.sync_in, not by calling gf.Array")
        # A value has one holder, so that it can tell when the user has dropped it.
        if value.is_held:
            value = build.view(value, tuple(range(len(value.shape))), value.shape)
        self._own = value
        self._weak = weak
        self._update: Watched | None = None
        """The result of the latest `+=` or the like, which NumPy would have put in this array."""
        self._base: weakref.ref[Array] | None = None
        """The array of which NumPy would have made this a view."""
        self._original: Array | None = None
        """If this is a copy, the array that holds the shared value."""
        value.holder = weakref.ref(self)
        if not siblings:
            self._limit_depth()

    @property
    def _value(self) -> Value:
        if (update := self._update) and update.is_dropped:
            self._update = None
            raise Error(
                f"{user_line()} uses an array that {update.origin} meant to update in place. "
                "gpuflow's arrays are immutable, so `x += y` makes a new one, and that was "
                "dropped; return it, and go on with it in place of the old one"
            )
        return self._own

    def _view(self, value: Value) -> "Array":
        view = Array(value)
        view._base = self._base or weakref.ref(self)
        return view

    def _limit_depth(self) -> None:
        if self._own.depth > MOST_PENDING and not is_deferred():
            self.persist()

    @property
    def shape(self) -> Shape:
        return self._own.shape

    @property
    def dtype(self) -> np.dtype:
        return self._own.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        value = self._own
        state = "traced" if value.trace else "pending" if value.node else "computed"
        return f"<gpuflow.Array {self.dtype}{list(self.shape)}, {state}>"

    def _repr_html_(self) -> str:
        from ..observe.array import array_html

        return array_html(self._own)

    def visualize(
        self,
        filename: str | os.PathLike[str] | None = None,
        *,
        collapse: bool = True,
        rankdir: str = "TB",
        max_nodes: int = 300,
    ) -> "Drawing":
        """Draws the pending graph with its sync points, as `gf.visualize` does."""
        from ..observe.drawing import draw

        return draw([as_value(self)], filename, collapse, rankdir, max_nodes)

    def compute(self) -> Any:
        """The value on the host: a NumPy array, or a NumPy scalar."""
        return evaluate([self._value], fetch=True)[0][()]

    def persist(self) -> Self:
        """Computes the array, and leaves it on the devices."""
        evaluate([self._value], fetch=False)
        return self

    def checkpoint(self) -> Self:
        """Persists the array. On a cluster, this process keeps a copy that outlives the workers."""
        checkpoint(self._value)
        return self

    def to_dask(self) -> Any:
        """Computes the array, and returns a Dask array of NumPy row chunks, one on each worker."""
        from .dask_arrays import to_dask

        return to_dask(self._value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.compute(), dtype)

    def __bool__(self) -> bool:
        return bool(self.compute())

    def __int__(self) -> int:
        return int(self.compute())

    def __float__(self) -> float:
        return float(self.compute())

    def __complex__(self) -> complex:
        return complex(self.compute())

    def __format__(self, spec: str) -> str:
        return format(self.compute(), spec) if spec else str(self)

    def item(self) -> Any:
        """The only value, as a Python number. It is a sync point."""
        return self.compute().item()

    def copy(self) -> "Array":
        """An equal array. It shares this one's memory, since neither can change."""
        copy = object.__new__(Array)
        copy._own, copy._weak, copy._update, copy._base = self._value, self._weak, None, None
        copy._original = self if self._original is None else self._original
        return copy

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("iterating would run the graph once a row; sync the array out first")

    def __reduce__(self) -> Any:
        raise TypeError("a gpuflow array lives on its engine and cannot be pickled; sync it out")

    def __copy__(self, memo: Any = None) -> "Array":
        return self.copy()

    __deepcopy__ = __copy__

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __iadd__ = _augmented(np.add)
    __isub__ = _augmented(np.subtract)
    __imul__ = _augmented(np.multiply)
    __itruediv__ = _augmented(np.divide)
    __ifloordiv__ = _augmented(np.floor_divide)
    __imod__ = _augmented(np.remainder)
    __ipow__ = _augmented(np.power)
    __imatmul__ = _augmented(np.matmul)
    __iand__ = _augmented(np.bitwise_and)
    __ior__ = _augmented(np.bitwise_or)
    __ixor__ = _augmented(np.bitwise_xor)
    __ilshift__ = _augmented(np.left_shift)
    __irshift__ = _augmented(np.right_shift)
    __lt__, __gt__ = _operators(np.less)
    __le__, __ge__ = _operators(np.less_equal)
    __eq__ = _operators(np.equal)[0]  # type: ignore[assignment]
    __ne__ = _operators(np.not_equal)[0]  # type: ignore[assignment]
    __neg__ = _operators(np.negative)[0]
    __pos__ = _operators(np.positive)[0]
    __abs__ = _operators(np.absolute)[0]
    __invert__ = _operators(np.invert)[0]

    def __divmod__(self, other: Any) -> tuple["Array", "Array"]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        if method == "at":
            raise TypeError(
                f"{user_line()}: arrays are immutable; for {name}, write x.at[i].add(v)"
            )
        if "out" in options or "where" in options:
            raise TypeError(
                f"{user_line()}: gpuflow arrays are immutable and lazy, so {name} has no out= or "
                "where=. Use np.where, and write y = y + x for y += x, where y is NumPy's"
            )
        if method != "__call__":
            return dispatched(getattr(np.ufunc, method), (ufunc, *operands), options)
        if ufunc in FUNCTIONS:
            return FUNCTIONS[ufunc](*operands, **options)
        if (dtype := options.pop("dtype", None)) is not None:
            operands = tuple(as_array(x).astype(dtype) for x in operands)
        if options:
            raise TypeError(f"{user_line()}: {name} of a gf.Array has no {', '.join(options)}=")
        return Array(_call(ufunc, list(map(as_operand, operands))))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if scikit_learn.needs_numpy(function, caller):
            return scikit_learn.call(function, args, kwargs, Array)
        if caller.f_globals.get("__name__", "").startswith("scipy.sparse._base"):
            raise TypeError(f"{user_line()}: to multiply by a SciPy matrix, wrap it in gf.csr()")
        return dispatched(function, args, kwargs)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            is_numpys = not name.startswith("_") and (hasattr(np.ndarray, name) or name == "get")
            advice = f": {advice_for(name)}" if is_numpys else ""
            raise AttributeError(
                f"a gf.Array has no attribute {name!r}{advice}", name=name, obj=self
            )

    def astype(self, dtype: DTypeLike) -> "Array":
        """The values in another of gpuflow's dtypes."""
        if supported(dtype) != dtype:
            raise InputError(f"dtype {np.dtype(dtype)} is not supported; use {supported(dtype)}")
        is_same = dtype == self.dtype and not self._weak
        return self.copy() if is_same else Array(build.cast(self._value, dtype))

    def conj(self) -> "Array":
        """The complex conjugate."""
        return np.conjugate(self) if self.dtype.kind == "c" else self  # type: ignore[return-value]

    conjugate = conj

    @property
    def real(self) -> "Array":
        return self.astype(np.finfo(self.dtype).dtype) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Array":
        if self.dtype.kind != "c":
            return Array(build.full(self.shape, 0, self.dtype))
        return Array(build.elementwise("imag", [self._value], np.finfo(self.dtype).dtype))

    @property
    def T(self) -> "Array":
        return self.transpose()

    @property
    def mT(self) -> "Array":
        return self.swapaxes(-2, -1)

    def transpose(self, *axes: Any) -> "Array":
        """Permutes the axes as NumPy does. With no axes given, it reverses their order."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = self._axes(None)[::-1] if given is None else self._axes(given)
        if len(order) != self.ndim:
            raise InputError(f"{user_line()}: {given} is no order of the axes of {self.shape}")
        return self._view(build.transpose(self._value, order)) if self.ndim > 1 else self

    def swapaxes(self, axis1: int, axis2: int) -> "Array":
        """As `np.swapaxes`."""
        first, second = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        return self._view(build.swap_axes(self._value, first, second))

    def reshape(self, *shape: Any) -> "Array":
        """Reshapes as NumPy does, in C order. One length may be -1."""
        try:
            lengths = np.broadcast_to(False, self.shape).reshape(*shape).shape
        except ValueError as error:
            raise InputError(f"{user_line()}: {error}") from None
        return self._view(build.reshape(self._value, lengths))

    def ravel(self) -> "Array":
        """The values as a vector, row after row."""
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self, axis: _Axis = None) -> "Array":
        """As `np.squeeze`."""
        return FUNCTIONS[np.squeeze](self, axis)

    def repeat(self, repeats: Any, axis: int | None = None) -> "Array":
        """As `np.repeat`."""
        return FUNCTIONS[np.repeat](self, repeats, axis)

    def take(self, indices: Any, axis: int | None = None) -> "Array":
        """As `np.take`."""
        return FUNCTIONS[np.take](self, indices, axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Array":
        """As `np.diagonal`."""
        return FUNCTIONS[np.diagonal](self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Array":
        """As `np.trace`."""
        return FUNCTIONS[np.trace](self, offset, axis1, axis2)

    def round(self, decimals: int = 0) -> "Array":
        """As `np.round`."""
        return FUNCTIONS[np.round](self, decimals)

    def argsort(self, axis: int | None = -1) -> "Array":
        """As `np.argsort`. It is stable."""
        return FUNCTIONS[np.argsort](self, axis)

    def searchsorted(self, v: Any, side: str = "left") -> "Array":
        """As `np.searchsorted`."""
        return FUNCTIONS[np.searchsorted](self, v, side)

    def dot(self, other: Any) -> "Array":
        """As `np.dot`, which does not conjugate."""
        return FUNCTIONS[np.dot](self, other)

    def clip(self, min: Any = None, max: Any = None) -> "Array":
        """As `np.clip`."""
        if self.dtype.kind == "i":  # a Python integer beyond the dtype's range is no bound
            limits = np.iinfo(self.dtype)
            min = None if type(min) is int and min < limits.min else min
            max = None if type(max) is int and max > limits.max else max
        raised: Any = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def sum(
        self, axis: _Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> "Array":
        """As `np.sum`. Booleans and integers add up in int64."""
        return FUNCTIONS[np.sum](self, axis, dtype, keepdims=keepdims)

    def prod(
        self, axis: _Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> "Array":
        """As `np.prod`."""
        return FUNCTIONS[np.prod](self, axis, dtype, keepdims=keepdims)

    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> "Array":
        """As `np.cumprod`."""
        return FUNCTIONS[np.cumprod](self, axis, dtype)

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> "Array":
        """As `np.cumsum`. Booleans and integers add up in int64."""
        return FUNCTIONS[np.cumsum](self, axis, dtype)

    def min(self, axis: _Axis = None, *, keepdims: bool = False) -> "Array":
        """As `np.min`."""
        return self._extreme("minimum", axis, keepdims)

    def max(self, axis: _Axis = None, *, keepdims: bool = False) -> "Array":
        """As `np.max`."""
        return self._extreme("maximum", axis, keepdims)

    def any(self, axis: _Axis = None, *, keepdims: bool = False) -> "Array":
        """As `np.any`."""
        return self._reduce("maximum", bool, axis, keepdims)

    def all(self, axis: _Axis = None, *, keepdims: bool = False) -> "Array":
        """As `np.all`."""
        return self._reduce("minimum", bool, axis, keepdims)

    def mean(self, axis: _Axis = None, *, keepdims: bool = False) -> "Array":
        """The mean, which is float64 for integers."""
        return FUNCTIONS[np.mean](self, axis, keepdims=keepdims)

    def var(self, axis: _Axis = None, *, ddof: float = 0, keepdims: bool = False) -> "Array":
        """The variance, whose divisor is the count minus `ddof`."""
        return FUNCTIONS[np.var](self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: _Axis = None, *, ddof: float = 0, keepdims: bool = False) -> "Array":
        """The square root of `var`."""
        return FUNCTIONS[np.std](self, axis, ddof=ddof, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        """The index of the first smallest value; with no axis, into the flattened array."""
        return FUNCTIONS[np.argmin](self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        """The index of the first largest value; with no axis, into the flattened array."""
        return FUNCTIONS[np.argmax](self, axis, keepdims=keepdims)

    def _axes(self, axis: _Axis) -> tuple[int, ...]:
        return normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)

    def _extreme(self, combine: str, axis: _Axis, keepdims: bool) -> "Array":
        if 0 in [self.shape[a] for a in self._axes(axis)]:
            raise InputError(f"an empty array has no {combine}")
        return self._reduce(combine, self.dtype, axis, keepdims)

    def _reduce(self, combine: str, dtype: DTypeLike, axis: _Axis, keepdims: bool) -> "Array":
        return Array(
            build.reduce(combine, build.cast(self._value, dtype), self._axes(axis), keepdims)
        )

    def __getitem__(self, key: Any) -> Any:
        key = _unwrapped(key)
        if self.ndim == 2 and (count := indexing.traced_stop(key)):
            return FirstColumns(self, 1, indexing.from_the_end(count, self.shape[1]))
        value = indexing.get(self._value, key)
        is_basic = all(item is None or item is ... or isinstance(item, int | slice) for item in key)
        return self._view(value) if is_basic else Array(value)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a gpuflow array is immutable: write x = x.at[index].set(value)")

    @property
    def at(self) -> "At":
        """`x.at[index]` has `set`, `add`, `min` and `max`, each of which gives a new array.

        They take any index that can be read. If an index is repeated, `set` takes its last value,
        and the others combine all its values. `X.at[:, j].set(v)` reuses the memory of X if nothing
        else needs it.
        """
        return At(self, ())


class At:
    """The cells that `x.at[index]` names."""

    def __init__(self, array: Array, key: tuple[Any, ...]) -> None:
        self._array = array
        self._key = key

    def __getitem__(self, key: Any) -> "At":
        return At(self._array, _unwrapped(key))

    def set(self, value: Any) -> Array:
        """A new array with `value` in those cells. If an index repeats, its last value wins."""
        target = self._array.dtype
        if as_value(value := as_array(value)).dtype.kind == "c" and target.kind != "c":
            raise InputError(f"setting a complex value would lose its imaginary part in {target}")
        return self._updated(value, None)

    def add(self, value: Any) -> Array:
        """A new array with `value` added to those cells, once for each time that they are named.

        >>> gf.zeros(3).at[[0, 2, 2]].add([1, 2, 3]).compute()
        array([1., 0., 5.])
        """
        return self._combined(value, "add")

    def min(self, value: Any) -> Array:
        """As `add`, with `np.minimum`."""
        return self._combined(value, "minimum")

    def max(self, value: Any) -> Array:
        """As `add`, with `np.maximum`."""
        return self._combined(value, "maximum")

    def _combined(self, value: Any, combine: str) -> Array:
        target, own = self._array.dtype, as_value(value := as_array(value)).dtype
        if not np.can_cast(own, target, "same_kind"):
            raise InputError(f"{user_line()}: an array of {target} cannot take in {own}; cast one")
        if target.kind == "c" and combine != "add":
            raise TypeError(f"{user_line()}: complex numbers have no {combine}")
        is_wider = own.kind == target.kind == "i" and own.itemsize > target.itemsize
        # Narrowing the value first would wrap it around.
        if is_wider and combine != "add" and not value._weak:
            return At(self._array.astype(own), self._key)._updated(value, combine).astype(target)
        return self._updated(value, combine)

    def _updated(self, value: Array, combine: str | None) -> Array:
        target = self._array._value
        return Array(updates.update(target, self._key, as_value(value, target.dtype), combine))


class FirstColumns:
    """`X[:, :j]` with a traced `j`. It keeps X's shape, and the other columns count as zero."""

    __array_ufunc__ = None

    def __init__(self, array: Array, axis: int, count: Value) -> None:
        self._array = array
        self._axis = axis
        self._count = count

    def conj(self) -> "FirstColumns":
        """The complex conjugate."""
        return FirstColumns(self._array.conj(), self._axis, self._count)

    @property
    def T(self) -> "FirstColumns":
        return FirstColumns(self._array.T, 1 - self._axis, self._count)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(f"{user_line()}: X[:, :j] with a traced j can only be multiplied, with @")

    def __matmul__(self, other: Any) -> Array:
        return Array(build.matmul(self._array._value, as_value(other), (self._axis, self._count)))


def hold(values: list[Value], weak: list[bool] | None = None) -> list[Array]:
    """Wraps one node's results in arrays.

    All are held before any is computed, so that the node runs only once.
    """
    pairs = zip(values, weak or [False] * len(values), strict=True)
    arrays = [Array(*pair, siblings=True) for pair in pairs]
    arrays[0]._limit_depth()
    return arrays


def as_operand(given: Any) -> Operand:
    """Wraps anything as an operand.

    Host data becomes a new leaf, and promotes by its original dtype.
    """
    if isinstance(given, Array):
        return Operand(given._value, PYTHON_TYPES[given.dtype.kind] if given._weak else given.dtype)
    if type(given) in PYTHON_TYPES.values():
        return Operand(given, type(given))
    if is_lazy(given):
        from .dask_arrays import from_dask

        value = from_dask(given)
        return Operand(value, value.dtype)
    is_direct = is_worth_a_direct_copy(given) and not making_template.get()
    if is_direct and (resident := current_backend().take_in(given)):
        return Operand(leaf(resident, given.shape, given.dtype), given.dtype)
    host = snapshot(given)
    original = given.dtype if isinstance(given, np.ndarray | np.generic) else host.dtype
    return Operand(leaf(host, host.shape, host.dtype), original)


def as_value(given: Any, dtype: DTypeLike | None = None) -> Value:
    if dtype is None and isinstance(given, Array) and not given._weak:
        return given._value
    operand = as_operand(given)
    return convert(operand, result_type(operand) if dtype is None else np.dtype(dtype))


def as_array(given: Any) -> Array:
    if isinstance(given, Array):
        return given
    return Array(as_value(given), weak=type(given) in PYTHON_TYPES.values())


def _unwrapped(key: Any) -> Any:
    def unwrap(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(unwrap(item.start), unwrap(item.stop), unwrap(item.step))
        return item._value if isinstance(item, Array) else item

    return tuple(map(unwrap, key if isinstance(key, tuple) else (key,)))


def _operate(ufunc: np.ufunc, *given: Any) -> Array:
    if any(getattr(x, "__array_ufunc__", True) is None for x in given):
        return NotImplemented
    operands = list(map(as_operand, given))
    weak = all(operand.is_weak for operand in operands)
    return Array(_call(ufunc, as_python_would(ufunc, operands) if weak else operands), weak)


def _call(ufunc: np.ufunc, operands: list[Operand]) -> Value:
    if ufunc is np.matmul:
        dtype = result_type(*operands)
        return build.matmul(convert(operands[0], dtype), convert(operands[1], dtype))
    return call(ufunc, operands)
