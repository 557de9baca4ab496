from dataclasses import replace

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.ir.checker import InvalidProgram, check
from gpuflow.ir.program import Program
from gpuflow_workers.contract.ir import Equation, Map, Var
from tests.conftest import on


@on("reference")
def test_the_printer_uses_index_notation(engine, capsys):
    X = gf.sync_in(np.ones((5, 2), complex))
    gf.explain(X.conj().T @ X[:, None, 0][:, 0])
    assert "complex128[2] = add_j vdot(v0[j, i], " in capsys.readouterr().out


def test_the_checker_names_the_fault_and_shows_the_equation():
    x, y = (Var(i, (3,), np.dtype(float)) for i in range(2))
    good = Equation(Map("negative", ((0,),)), (x,), (y,))
    check(Program((x,), (good,), (y,)), "a pass")
    with pytest.raises(InvalidProgram, match=r"(?s)a pass, an argument is not defined.*negative"):
        check(Program((), (good,), (y,)), "a pass")
    longer = replace(y, shape=(4,))
    with pytest.raises(InvalidProgram, match="extent"):
        check(Program((x,), (replace(good, results=(longer,)),), (longer,)), "a pass")
