"""Users' own code over each worker's rows: `gf.launch`, `gf.run_units`, `gf.map_blocks`."""

from collections.abc import Callable, Mapping
from typing import Any

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.calls import MapBlocks
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.language.analysis import analyse
from gpuflow_workers.language.arguments import argument_names, supported_dtype
from gpuflow_workers.language.operations import Consume, Launch, Oracle
from gpuflow_workers.language.types import ROW, ArrayOf, Scalar
from gpuflow_workers.language.units import MAX_STEPS, Recipe, count_units, function_of, seed_word

from .array.array import Array, as_array, as_value
from .array.creation import fresh_seed
from .array.likes import Likes
from .array.loops import call_node
from .engine.engine import current_engine
from .kernels.kernel import frozen
from .kernels.unit import Unit
from .trace import build
from .trace.values import Type, function_leaf

_WIDEST_DEAL = 61
"""A prime, so that no usual period in the input gives one worker all the slow units."""
_DEALS_A_WORKER = 64


def launch(kernel: Any, *arrays: Any, out: Any) -> Any:
    """Returns what copies of `out` hold after `kernel(i, *arrays, *copies)` for each of their rows.

    `out` is an array or a tuple of them, and the kernel uses only their row `i`. An array that it
    reads only at row `i` stays split; any other is first gathered on every worker.

    >>> @gf.kernel
    ... def scale(i, x, y):
    ...     y[i] = i * x[i]
    >>> gf.launch(scale, np.full(3, 2.0), out=gf.zeros(3)).compute()
    array([0., 2., 4.])
    """
    function, outs = function_of(kernel), Likes(out, "out")
    rows, given = outs.rows, [*arrays, *outs.each]
    names, args = argument_names(function, len(given)), list(map(as_array, given))
    types = (ROW, *map(_kernel_type, names, given, args))
    summary = analyse(function, types)
    by_rows = []
    for position, (name, array, type_) in enumerate(zip(names, args, types[1:], strict=True), 1):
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
    op = Launch(tuple(by_rows), function, types, _oracle(kernel))
    return outs.arranged(call_node(op, list(map(as_value, args)), outs.types))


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
    """`gf.OrderedQueue(step, ...).consume(units, *args)` as a node, with a queue on each worker.

    Units are dealt out in turn, so a run of slow ones is shared. Each worker gets all of `args`.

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
    """Calls a pure function on each worker's run of rows, as NumPy or CuPy arrays on its device.

    `like` has the shape and dtype of the whole result, or is a tuple of such. Arrays with as many
    rows as it come in blocks, and any others whole. A worker with no rows makes no call.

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


def _oracle(kernel: Any) -> Oracle:
    return Oracle(frozen(kernel), Unit) if current_engine().device == "reference" else Oracle()


def _kernel_type(name: str, given: Any, array: Array) -> Scalar | ArrayOf:
    """It has the dtype that the user gave, which the array may have widened."""
    dtype = supported_dtype(name, getattr(given, "dtype", array.dtype))
    return ArrayOf(dtype, array.ndim) if array.ndim else Scalar(dtype, array._weak)
