"""Runs a program with NumPy and SciPy: the `reference` device, and the oracle of the tests."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuflow_workers.contract.ir import (
    Axes,
    Const,
    Equation,
    Iota,
    Map,
    Product,
    Put,
    Reduce,
    Shape,
    Shift,
    Take,
)
from gpuflow_workers.contract.ops.calls import Call, Launch

from .calls import interpret_call
from .program import Check, CheckFailed, Loop, Program, Resplit

_OF_BOOLS = {"minimum": "logical_and", "maximum": "logical_or"}


def interpret(
    program: Program, inputs: Sequence[Any], poll: Callable[[], object] = tuple
) -> list[np.ndarray]:
    """Matrices come as SciPy arrays. Like a device, it does not warn of overflow or of NaN.

    `poll` is called before each iteration, and can end the run by raising.
    """
    values = {var.id: value for var, value in zip(program.inputs, inputs, strict=True)}
    for equation in program.equations:
        args = [values[arg.id] for arg in equation.args]
        match equation.op:
            case Loop(body, carried=carried):
                results = args[:carried]
                while results[0]:
                    poll()
                    results = interpret(body, [*results, *args[carried:]], poll)
            case Call() | Launch():
                results = interpret_call(equation, args)
            case _:
                with np.errstate(all="ignore"):
                    value = np.asarray(_evaluate(equation, args), equation.result.dtype)
                results = [_broadcast(value, equation.result.shape)]
        values.update(zip((var.id for var in equation.results), results, strict=True))
    return [values[var.id] for var in program.outputs]


def _evaluate(equation: Equation, args: list[Any]) -> Any:
    shape = equation.result.shape
    match equation.op:
        case Const(value):
            return value
        case Iota():
            return np.arange(shape[0])
        case Map(function, axes):
            operands = [_align(*pair, len(shape)) for pair in zip(args, axes, strict=True)]
            return operands[0] if function == "copy" else getattr(np, function)(*operands)
        case Reduce():
            return _reduce(equation, args)
        case Take(axis):
            return np.take(args[0], args[1], axis, mode="clip")
        case Put(axis):
            result = args[0].copy()
            np.moveaxis(result, axis, 0)[np.clip(args[1], 0, shape[axis] - 1)] = args[2]
            return result
        case Product():
            return args[0] @ args[1]
        case Shift(by):
            return np.roll(args[0], by, 0)
        case Resplit():
            return args[0]
        case Check():
            if not args[0]:
                raise CheckFailed(int(args[2]))
            return args[1]
    raise AssertionError(f"{equation.op} is not part of a traced program")


def _broadcast(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Most of a solver's equations are scalar, and NumPy's function would take most of the time."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _align(array: np.ndarray, axes: Axes, labels: int) -> np.ndarray:
    """The array with one axis for each label, in order, of length 1 where it has no such axis.

    A scalar needs none.
    """
    if not axes or axes == tuple(range(labels)):
        return array
    own = [label for label in axes if label is not None]
    array = array[tuple(0 if label is None else slice(None) for label in axes)]
    array = np.transpose(array, np.argsort(own))
    return np.expand_dims(array, [label for label in range(labels) if label not in own])


def _reduce(equation: Equation, args: list[Any]) -> np.ndarray:
    op, extents, kept = equation.op, equation.extents, len(equation.result.shape)
    window = [slice(None)] * len(extents)
    for label, limit in zip(op.limits, args[len(op.axes) :], strict=True):
        window[label] = slice(max(0, int(limit)))
    aligned = [
        _align(array, axes, len(extents)) for array, axes in zip(args, op.axes, strict=False)
    ]
    if op.function == "vdot":
        aligned[0] = aligned[0].conj()
    terms = [_broadcast(array, extents)[tuple(window)] for array in aligned]

    result = np.zeros(equation.result.shape, equation.result.dtype)
    if op.function == "copy":
        fold = getattr(np, _OF_BOOLS[op.combine] if result.dtype == bool else op.combine)
        folded = fold.reduce(terms[0], axis=tuple(range(kept, len(extents))))
    else:
        labels = list(range(len(extents)))
        folded = np.einsum(terms[0], labels, terms[1], labels, labels[:kept], dtype=result.dtype)
    result[tuple(window[:kept])] = folded
    return result
