"""Users' own code over each worker's rows: `gf.launch`, `gf.run_units`, `gf.map_blocks`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.ops.calls import MapBlocks
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.language.analysis import Summary, analyse
from gpuflow_workers.language.arguments import argument_names, supported_dtype
from gpuflow_workers.language.operations import Consume, Launch, Oracle, Walk
from gpuflow_workers.language.types import ROW, ArrayOf, MatrixOf, Scalar
from gpuflow_workers.language.units import MAX_STEPS, Recipe, count_units, function_of, seed_word

from .array.array import Array, as_array, as_value
from .array.creation import fresh_seed
from .array.likes import Likes
from .array.loops import call_node
from .engine.engine import current_engine
from .kernels.kernel import frozen
from .kernels.unit import Unit
from .lines import user_line
from .sparse.constructors import csr
from .sparse.matrix import Matrix, as_sparse
from .sparse.sources import is_sparse
from .trace import build
from .trace.values import Type, function_leaf

_WIDEST_DEAL = 61
"""A prime, so that no usual period in the input gives one worker all the slow units."""
_DEALS_A_WORKER = 64


def launch(kernel: Any, *arrays: Any, out: Any) -> Any:
    """Runs a `gf.kernel` for each row of `out`, as a node of the graph.

    `out` is an array or a tuple of them. It is copied, `kernel(i, *arrays, *copies)` is called for
    each row `i`, and the copies are returned. `i` is the row's number in the whole array, so the
    result does not depend on the workers. In a loop, the kernel is replayed with the rest of the
    step.

    - The kernel may read and write only row `i` of the copies.
    - An array that is as long as `out`, and is read only at row `i`, stays split over the workers.
    - One argument may be a `gf.Matrix` or a SciPy sparse matrix with as many rows as `out`, and its
      values may be traced. The kernel can read `A.shape`, and walk its own row with
      `for j, a in A.row(i)`, in rising order of `j` on any workers. `j` is an `int`, and `a` has
      the matrix's dtype. Other rows and a second matrix are refused, since other workers may hold
      them.
    - An array whose first index is always such a `j` or `i`, as in `x[j]` or `X[j, k]`, stays split
      too. Each worker receives only the rows that its entries name, which is the matrix's halo.
    - Any other array is first gathered whole on every worker. That happens once before a loop, if
      the array is constant in it.
    - A dtype that an engine would widen, such as uint8, is refused, since the arithmetic would
      change.

    >>> @gf.kernel
    ... def scale(i, x, y):
    ...     y[i] = i * x[i]
    >>> gf.launch(scale, np.full(3, 2.0), out=gf.zeros(3)).compute()
    array([0., 2., 4.])
    """
    function, outs = function_of(kernel), Likes(out, "out")
    rows, given = outs.rows, [*arrays, *outs.each]
    names = argument_names(function, len(given))
    at, matrix = _matrix_among(arrays, names, rows)
    if matrix is not None:
        given[at] = as_sparse(matrix).values.astype(matrix.dtype)
    args = list(map(as_array, given))
    seen: list[Scalar | ArrayOf | MatrixOf] = list(map(_kernel_type, names, given, args))
    if matrix is not None:
        seen[at] = MatrixOf(matrix.dtype)
    types = ROW, *seen
    summary = analyse(function, types)
    by_rows = []
    for position, (name, array, type_) in enumerate(zip(names, args, seen, strict=True), 1):
        is_out = position > len(arrays)
        if type_.dtype != array.dtype:
            raise InputError(
                f"{name} is {type_.dtype}, which an engine widens to {array.dtype}, and the "
                "kernel's arithmetic would change; cast it yourself"
            )
        if not is_out and (line := summary.writes.get((position,))):
            raise InputError(f"{name} is immutable, but is written at {line}; pass it in out=")
        if is_out and (line := summary.elsewhere.get(position)):
            raise InputError(f"{name} is in out=, so only its row i can be used, unlike at {line}")
        by_rows.append(array.shape[:1] == (rows,) and position not in summary.elsewhere)
    op, operands = Launch(tuple(by_rows), function, types, _oracle(kernel)), [*map(as_value, args)]
    if matrix is not None:
        for out in range(len(arrays), len(args)):
            operands[out] = build.filling(operands[out])
            by_rows[out] = bool(operands[out].shape)
        op = _walk(replace(op, by_rows=tuple(by_rows)), summary, args, at, matrix.shape)
        operands.append(as_sparse(matrix).pattern.value)
    return outs.arranged(call_node(op, operands, outs.types))


def _walk(op: Launch, summary: Summary, args: list[Array], matrix: int, shape: Shape) -> Walk:
    """An array stays split if it is as long as each axis of the matrix that it is read along."""
    by_rows, by_columns = [own and at != matrix for at, own in enumerate(op.by_rows)], []
    for at in sorted(position - 1 for position in summary.at_columns):
        is_read_at_row, length = at + 1 in summary.at_row, len(args[at])
        if length == shape[1] and (length == shape[0] or not is_read_at_row):
            by_rows[at] = is_read_at_row
            by_columns.append(at)
    return Walk(tuple(by_rows), op.function, op.types, op.oracle, matrix, tuple(by_columns))


def _matrix_among(arrays: Sequence[Any], names: list[str], rows: int) -> tuple[int, Matrix | None]:
    """With its position."""
    found = [at for at, x in enumerate(arrays) if isinstance(x, Matrix) or is_sparse(x)]
    if not found:
        return 0, None
    at, *others = found
    if others:
        raise InputError(
            f"{names[at]} and {names[others[0]]} are both matrices, whose rows may lie on "
            "different workers; launch a kernel for each, and pass one's result to the other"
        )
    matrix = arrays[at] if isinstance(arrays[at], Matrix) else csr(arrays[at])
    if matrix.shape[0] != rows:
        raise InputError(f"{names[at]} has {matrix.shape[0]:,} rows, but out= has {rows:,}")
    return at, matrix


def run_units(
    step: Any,
    units: Mapping[str, Any],
    *args: Any,
    scratch: Mapping[str, tuple[int, Any]] | None = None,
    capacity: int | None = None,
    steps_per_round: int | None = None,
    max_steps: int = MAX_STEPS,
    seed: Any = None,
) -> dict[str, Array]:
    """Does `gf.OrderedQueue(step, ...).consume(units, *args)` as a node of the graph.

    Each worker runs a queue of `capacity` slots, and gets all of `args`. Units are dealt to the
    workers in turn, so that they share any stretch of slow ones.

    The options are those of `gf.OrderedQueue`, and `seed` may also be a `gf.Array`. With no seed,
    each call and each step of a loop draws new numbers.

    The step sees the dtypes that you gave, narrow ones too. The results are gpuflow's arrays, so
    they come back widened, and uint64 is refused.

    >>> @gf.kernel
    ... def make_odd(unit):
    ...     if unit.v % 2:
    ...         return False
    ...     unit.v //= 2
    ...     return True
    >>> gf.run_units(make_odd, {"v": np.array([12, 5, 8])})["v"].compute()
    array([3, 5, 1])
    """
    recipe = Recipe.checked(step, scratch, capacity, steps_per_round, max_steps)
    total, ranks = count_units(units), current_engine().workers
    fields, shared = {name: as_array(x) for name, x in units.items()}, list(map(as_array, args))
    field_types: dict[str, Any] = {n: _kernel_type(n, units[n], x) for n, x in fields.items()}
    shared_types = tuple(map(_kernel_type, argument_names(recipe.step, len(args)), args, shared))
    writes = recipe.summary(field_types, shared_types).writes
    written = tuple(name for name in fields if (0, name) in writes)
    if not written:
        return fields
    seed = fresh_seed() if seed is None else seed
    seed = as_array(seed if isinstance(seed, Array) else seed_word(seed))
    if seed.shape or seed.dtype.kind != "i":
        raise InputError(f"seed must be one whole number, not {seed!r}")
    width = max(1, min(_WIDEST_DEAL, total // (_DEALS_A_WORKER * ranks)))
    ids = Array(build.resplit(build.iota(total), Split.cyclic(total, ranks, width)))
    by_rows = (False, True, *[True] * len(fields), *[False] * len(shared))
    described = tuple(field_types.items())
    op = Consume(by_rows, recipe, described, written, shared_types, _oracle(step))
    types = [Type(fields[name].shape, fields[name].dtype) for name in written]
    results = call_node(op, list(map(as_value, [seed, ids, *fields.values(), *shared])), types)
    return fields | dict(zip(written, results, strict=True))


def map_blocks(fn: Callable[..., Any], *arrays: Any, like: Any) -> Any:
    """Calls a pure function on each worker's rows, as a node of the graph.

    `like` is an array with the shape and dtype of the whole result, or a tuple of arrays for
    several results. An array with as many rows as `like` is passed in blocks, as NumPy arrays on
    the CPU and CuPy arrays on a GPU. Any other array is passed whole, and a scalar as a NumPy
    scalar. A worker with no rows makes no call.

    The function gets its own copies of the arrays. It runs at the sync point, but sees its outer
    variables as they are now.

    >>> X = gf.sync_in([[3, 1], [2, 4]])
    >>> gf.map_blocks(lambda rows: rows.argmax(axis=1), X, like=X[:, 0]).compute()
    array([0, 1])
    """
    if not callable(fn):
        raise InputError(f"gf.map_blocks needs a function, not {fn!r}")
    likes, args = Likes(like), list(map(as_value, arrays))
    op = MapBlocks((False, *(array.shape[:1] == (likes.rows,) for array in args)))
    if not any(op.by_rows):
        shapes = [array.shape for array in args]
        raise InputError(
            f"like= has {likes.rows} rows, but no array has: their shapes are {shapes}"
        )
    return likes.arranged(call_node(op, [function_leaf(fn), *args], likes.types))


def map_ids(fn: Callable[..., Any], *whole: Any, like: Any) -> Any:
    """As `map_blocks`, but calls `fn(ids, *whole)` with the ids of each worker's rows.

    The other arrays are passed whole whatever their shapes, in either order in memory.
    """
    likes, op = Likes(like), MapBlocks((False, True, *[False] * len(whole)), keeps_order=True)
    args = [function_leaf(fn), build.iota(likes.rows), *map(as_value, whole)]
    return likes.arranged(call_node(op, args, likes.types))


def _oracle(kernel: Any) -> Oracle:
    return Oracle(frozen(kernel), Unit) if current_engine().device == "reference" else Oracle()


def _kernel_type(name: str, given: Any, array: Array) -> Scalar | ArrayOf:
    """It has the dtype that the user gave, which the array may have widened."""
    if array.ndim > 2:
        raise InputError(
            f"{user_line()}: a kernel takes a gf.Array of up to two dimensions, but {name} has "
            f"shape {array.shape}; reshape it"
        )
    dtype = supported_dtype(name, getattr(given, "dtype", array.dtype))
    return ArrayOf(dtype, array.ndim) if array.ndim else Scalar(dtype, array._weak)
