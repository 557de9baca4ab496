"""An operation needs only its class and a node, as docs/internals.md says."""

from dataclasses import dataclass

import numpy as np

import gpuflow as gf
from gpuflow.array.array import as_value
from gpuflow.trace import build
from gpuflow_workers.contract.ir import Op
from tests.conftest import on


@dataclass(frozen=True)
class Ramp(Op):
    """Each element of a vector times its index."""

    def operand_axes(self, equation):
        return ((0,),)

    def interpret(self, equation, args):
        return args[0] * np.arange(len(args[0]))

    def element(self, writer, equation, index):
        return f"{writer.operands(equation, index)[0]} * {writer.id_of(index[0])}"


def ramp(x):
    return gf.Array(build.node(Ramp(), [as_value(x)], x.shape, x.dtype))


@on("reference", "cpu", "cpu-2", "cuda")
def test_it_is_split_fused_and_looped(engine):
    x = np.linspace(0, 1, 3000)
    result = gf.loop(lambda y: ramp(y + 1), gf.sync_in(x), steps=2)
    assert np.array_equal(result.compute(), ((x + 1) * np.arange(3000) + 1) * np.arange(3000))
