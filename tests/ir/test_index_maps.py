"""`Reindex` serves more dimensions than users' arrays have."""

from math import prod

import numpy as np
import pytest

from gpuflow.engine.engine import current_backend
from gpuflow.ir.interpreter import interpret
from gpuflow.ir.program import Program
from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.ops.index_maps import AxisMap, Reindex
from tests.conftest import on


def sliced(x, *key):
    ranges = [range(*item.indices(n)) for item, n in zip(key, x.shape, strict=True)]
    return [AxisMap(((axis, own.step),), own.start) for axis, own in enumerate(ranges)], x[key]


def transposed(x, *axes):
    return [AxisMap.plain(axes.index(axis)) for axis in range(x.ndim)], x.transpose(axes)


def rolled(x, *shifts):
    maps = [AxisMap(((axis, 1),), -by, 1, "wrap") for axis, by in enumerate(shifts)]
    return maps, np.roll(x, shifts, range(x.ndim))


def padded(x):
    widths = [(1, 2) if n > 16 else (axis % 2, 0) for axis, n in enumerate(x.shape)]
    maps = [AxisMap(((axis, 1),), -first, 1, "edge") for axis, (first, _) in enumerate(widths)]
    return maps, np.pad(x, widths, "edge")


def reshaped(x, *shape):
    steps = tuple((axis, prod(shape[axis + 1 :])) for axis in range(len(shape)))
    maps = [
        AxisMap(steps, 0, prod(x.shape[axis + 1 :]), "modulo" if axis else "never")
        for axis in range(x.ndim)
    ]
    return maps, x.reshape(shape)


@on("cpu", "cpu-3", "cuda", "cuda-nccl-3")
@pytest.mark.parametrize("shape", [(1200, 3, 2), (2, 1200, 3, 2)])
def test_compiled_and_interpreted_maps_are_numpys(engine, shape):
    x = np.arange(prod(shape), dtype=float).reshape(shape)
    cases = [
        sliced(x, *np.s_[1:, 1::2, ::-1, :3][: x.ndim]),
        sliced(x, *[np.s_[::-1]] * x.ndim),
        transposed(x, *range(1, x.ndim), 0),
        rolled(x, *[1, -2, 1, -1][: x.ndim]),
        padded(x),
        reshaped(x, x.size // 6, 2, 3),
        reshaped(x, 2, 3, 2, x.size // 12),
    ]
    source = Var(0, shape, x.dtype)
    results = tuple(Var(at, y.shape, x.dtype) for at, (_, y) in enumerate(cases, 1))
    equations = (
        Equation(Reindex(tuple(maps)), (source,), (result,))
        for (maps, _), result in zip(cases, results, strict=True)
    )
    program = Program((source,), tuple(equations), results)
    compiled = current_backend().run(program, [x], set(range(len(cases))))
    for (_, expected), (_, got), own in zip(cases, compiled, interpret(program, [x]), strict=True):
        np.testing.assert_array_equal(own, expected, strict=True)
        np.testing.assert_array_equal(got, own, strict=True)
