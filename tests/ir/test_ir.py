from dataclasses import dataclass, replace

import numpy as np
import pytest

import gpuflow as gf
from gpuflow import compiler
from gpuflow.array.array import as_value
from gpuflow.ir.checker import InvalidProgram, check
from gpuflow.ir.printer import Printer
from gpuflow.ir.program import Check, Program
from gpuflow.trace.values import flatten, input_var
from gpuflow_workers.contract.ir import REPLICATED, Equation, Op, Var
from gpuflow_workers.contract.ops.elementwise import Map
from gpuflow_workers.contract.ops.reductions import Reduce
from gpuflow_workers.contract.ops.transfers import Move
from gpuflow_workers.contract.plan import Kernel
from tests.conftest import on
from tests.helpers import T


@on("reference")
def test_a_product_reads_through_views_and_is_printed_in_index_notation(engine):
    X, x = gf.sync_in(np.ones((5, 2), complex)), gf.sync_in(np.ones(5, complex))
    product = as_value(X.conj().T @ x)
    inputs = {value: input_var(at, value) for at, value in enumerate(map(as_value, (X, x)))}
    (equation,) = flatten(inputs, [product.node], [product]).equations
    assert equation.op == Reduce("add", "vdot", ((1, 0), (1,)), (5,))
    assert "complex128[2] = add_j vdot(v1[j, i], v2[j])" in Printer().equation(equation)


def test_the_checker_names_the_fault_and_shows_the_equation():
    x, y = (Var(i, (3,), np.dtype(float)) for i in range(2))
    good = Equation(Map("negative", ((0,),)), (x,), (y,))
    check(Program((x,), (good,), (y,)), "a pass")
    with pytest.raises(InvalidProgram, match=r"(?s)a pass, an argument is not defined.*negative"):
        check(Program((), (good,), (y,)), "a pass")
    longer = replace(y, shape=(4,))
    with pytest.raises(InvalidProgram, match="extent"):
        check(Program((x,), (replace(good, results=(longer,)),), (longer,)), "a pass")


@dataclass(frozen=True)
class Ruleless(Op):
    pass


@pytest.mark.parametrize(
    ("op", "is_placed"),
    [
        ("negative", False),
        (Ruleless(), False),
        (Ruleless(), True),
        (Move(), False),
        (Check(), True),
    ],
)
def test_the_checker_refuses_an_operation_that_it_does_not_know(op, is_placed):
    x, y = (Var(i, (3,), np.dtype(float), REPLICATED if is_placed else None) for i in range(2))
    good = Equation(Map("negative", ((0,),)), (x,), (y,))
    check(Program((x,), (good,), (y,)), "a pass", is_placed)
    with pytest.raises(InvalidProgram, match="after a pass, the operation is unknown"):
        check(Program((x,), (replace(good, op=op),), (y,)), "a pass", is_placed)


def without_stores(steps):
    return [replace(step, stored=()) if isinstance(step, Kernel) else step for step in steps]


def in_one_buffer(buffers):
    buffers.of.update(dict.fromkeys(buffers.of, 0))
    return buffers


def each_on_its_own_stream(block):
    (segment,) = block
    steps = (replace(placed, stream=at, after=()) for at, placed in enumerate(segment.steps))
    return (replace(segment, steps=tuple(steps)),)


@on("cpu")
@pytest.mark.parametrize(
    ("stage", "name", "damage"),
    [
        ("hoist", "hoist", lambda program: replace(program, equations=program.equations[1:])),
        ("fuse", "fuse", without_stores),
        ("merge", "merge", lambda steps: steps[::-1]),
        ("buffers", "assign_buffers", in_one_buffer),
        ("cache hints", "mark_uncached", lambda steps: steps[:-1]),
        ("schedule", "schedule", each_on_its_own_stream),
    ],
)
def test_the_checker_names_a_broken_pass(engine, monkeypatch, stage, name, damage):
    sound, A = getattr(compiler, name), gf.csr(T(2000))
    monkeypatch.setattr(compiler, name, lambda *args: damage(sound(*args)))
    with pytest.raises(InvalidProgram, match=f"^after {stage}, "):
        (A @ (A @ gf.sync_in(np.ones(2000)))).compute()
