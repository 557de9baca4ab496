"""The `kernel` decorator."""

from collections.abc import Callable
from functools import cache, partial, update_wrapper
from types import CellType, FunctionType
from typing import Any, overload

from scipy.sparse import issparse

from gpuflow_workers.language.ir import Function
from gpuflow_workers.language.matrix_rows import MatrixRows
from gpuflow_workers.parts.merger import Member

from .definition import look_up, read_definition
from .draws import define_next_uniform
from .parser import parse


class Kernel:
    """A function in the kernel language. Calling it runs it as plain Python.

    A SciPy matrix among the arguments of such a call has `.row(i)`, as in `gf.launch`.
    """

    __name__: str

    def __init__(self, python: Callable[..., Any], checked: bool) -> None:
        self._definition = read_definition(python)
        self._checked = checked
        parse(self._definition, None, checked)
        self._python: Any = python
        self._parsed: tuple[Function, dict[tuple[str, ...], object]] | None = None
        update_wrapper(self, python, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        named = {name: _as_seen(value) for name, value in keywords.items()}
        return self._python(*map(_as_seen, arguments), **named)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_parsed": None}

    @property
    def _ir(self) -> Function:
        """The kernel's IR, with the present values of the global and closure names that it uses."""
        return self._function(())

    def over(self, size: int, *args: Any) -> Member:
        """The work of `for i in range(size): kernel(i, *args)`, to run in parallel."""
        return Member(self._ir, size, args)

    def _function(self, callers: tuple["Kernel", ...]) -> Function:
        if self in callers:
            raise RecursionError
        names = _Names(self, (*callers, self))
        parsed = self._parsed
        if parsed is None or not names.still_are(parsed[1]):
            names = _Names(self, (*callers, self))
            parsed = self._parsed = parse(self._definition, names, self._checked), names.seen
        return parsed[0]


def _as_seen(argument: Any) -> Any:
    return MatrixRows.of(argument) if issparse(argument) else argument


class _Names:
    """Looks names up, and remembers what it found."""

    def __init__(self, owner: Kernel, callers: tuple[Kernel, ...]) -> None:
        self._owner = owner
        self._callers = callers
        self.seen: dict[tuple[str, ...], object] = {}

    def value(self, dotted: tuple[str, ...]) -> object:
        found = look_up(self._owner._python, dotted)
        self.seen[dotted] = found._function(self._callers) if isinstance(found, Kernel) else found
        return self.seen[dotted]

    def random(self) -> Function:
        return random_kernel()._ir

    def still_are(self, earlier: dict[tuple[str, ...], object]) -> bool:
        try:
            return all(self.value(dotted) is value for dotted, value in earlier.items())
        except RecursionError:
            return False


def frozen(kernel: Kernel) -> Callable[..., Any]:
    """A kernel's Python function, with its outer names fixed at their present values."""
    python, code = kernel._python, kernel._python.__code__

    def fixed(name: str) -> Any:
        value = look_up(python, (name,))
        return frozen(value) if isinstance(value, Kernel) else value

    scope = {name: fixed(name) for name in code.co_names if name in python.__globals__}
    cells = tuple(CellType(fixed(name)) for name in code.co_freevars)
    return FunctionType(code, python.__globals__ | scope, closure=cells)


@overload
def kernel(fn: Callable[..., Any], *, checked: bool = True) -> Kernel: ...
@overload
def kernel(*, checked: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(fn: Callable[..., Any] | None = None, *, checked: bool = True) -> Any:
    """Makes a kernel of a function of numbers and arrays; see docs/kernels.md for a guide.

    Calling the kernel runs it as Python, where a SciPy matrix among the arguments has `row(i)`.
    `gf.launch` and `gf.OrderedQueue` run it compiled. So does `kernel.over(size, *args)`, which
    stands for `for i in range(size): kernel(i, *args)` in parallel: launch that with its
    `compute()`, or add it to a `gf.KernelMerger`.

    Syntax is checked now, and types when the kernel meets its arguments. A kernel can contain:

    - Positional arguments without defaults: numbers, arrays, units and a sparse matrix.
    - The dtypes bool, int8 to int64, uint8 to uint64, float32, float64, complex64 and complex128.
    - The statements `=`, `+=` and the like, `a, b = b, a`, `if`, `while`, `for` over a `range` or a
      matrix's row, `break`, `continue`, `pass`, and `return` of one number. A variable must have a
      value on every path that reaches its use.
    - The operators `+ - * / // % **` and `& | ^ ~ << >>`, chained comparisons, `and`, `or`, `not`,
      and `x if c else y`.
    - `a[i]`, `a[i, j]`, `a[i, j, k]`, `len(a)` and `a.shape`. Negative indices count from the end.
    - Local arrays of a constant length and up to 16 KiB: `np.zeros(8)`, `np.zeros(8, np.int32)` or
      `np.zeros(8, a.dtype)`.
    - `abs`, `min`, `max`, `round(x)`, `bool`, `int`, `float`, `complex`, `.real` and `.imag`.
    - From `math`: its constants, roots, powers, logarithms, trigonometric and hyperbolic functions,
      `floor`, `ceil`, `trunc`, `fabs`, `fmod`, `copysign`, `nextafter`, `hypot(x, y)`, `isnan`,
      `isinf`, `isfinite`, `erf`, `erfc`, `gamma` and `lgamma`.
    - NumPy's casts, such as `np.uint64(x)`, and its ufuncs of scalars, such as `np.sqrt(x)`.
    - Calls of other kernels, with any of the arguments above or tuples of them, but no recursion.
    - Global and closure names of numbers and of tuples of them, nested too. They are constants,
      read again at each `gf.launch`, `over` or run of a queue. An `if` that depends only on them is
      decided at compile time.

    Where the Python would raise, the compiled kernel raises the same error, with your line:

    - `IndexError` for an index out of range.
    - `ZeroDivisionError` for Python's numbers. NumPy's scalars give 0, an infinity or NaN instead.
    - `OverflowError` for `math.exp(1000)`, or an `int` that does not fit the dtype that it is
      stored in or combined with.
    - `ValueError` for `math.sqrt(-1)`, `int(math.nan)`, a negative shift or a `range` with a step
      of 0.
    - `TypeError` for an operation on None, or one that fails for only some of the types that a
      value may have.

    `checked=False` drops these checks, after which a bad index can overwrite any memory.

    >>> @gf.kernel
    ... def square(i, a):
    ...     a[i] = i * i
    >>> a = np.zeros(4, int)
    >>> square.over(4, a).compute()
    >>> a
    array([0, 1, 4, 9])
    """
    if fn is None:
        return partial(kernel, checked=checked)
    if isinstance(fn, Kernel):
        return fn if checked else Kernel(fn._python, False)
    return Kernel(fn, bool(checked))


@cache
def random_kernel() -> Kernel:
    """What `unit.random()` calls. It is parsed at first use, to keep the import quick."""
    return define_next_uniform(kernel)
