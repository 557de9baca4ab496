"""The Newton-Krylov example finds SciPy's root in one gang, and needs its line search."""

import re
import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import root

import gpuflow as gf
from examples import newton_krylov as example
from tests.conftest import on
from tests.helpers import total


@on("cpu", "cuda")
def test_it_is_right_and_shortens_only_its_first_steps(engine, capsys):
    assert example.main(side=24)
    lengths = list(map(float, re.findall(r"length (\S+)", capsys.readouterr().out)))
    assert lengths[0] < 0.5 and lengths[-3:] == [1, 1, 1] and len(lengths) <= 10


@on("cpu-2")
def test_it_is_right_with_enough_rows_to_work_while_halos_travel(engine):
    assert example.main(side=48)


@on("reference", "cuda-nccl")
def test_it_finds_scipys_root(engine):
    stiffness, charge, exact = example.make_problem(5)  # small, since exchanges can be slow
    F = example.equation(gf.csr(stiffness), gf.sync_in(charge))
    u = example.newton_krylov(F, gf.zeros(25)).compute()
    np.testing.assert_allclose(u, root(example.equation(stiffness, charge), exact).x, atol=1e-7)


@on("cpu")
def test_the_whole_solve_is_one_gang(engine):
    stiffness, charge, _ = example.make_problem(24)
    F = example.equation(gf.csr(stiffness), gf.sync_in(charge))
    F(gf.zeros(24**2)).compute()  # prepares the matrix
    before = total(engine, "gangs")
    example.newton_krylov(F, gf.zeros(24**2)).compute()
    assert total(engine, "gangs") <= before + 2  # the second only checks and fetches the answer


@on("reference")
def test_a_failure_names_its_cause(engine):
    with pytest.raises(gf.Error, match="over 2 steps"):
        example.newton_krylov(np.arctan, gf.sync_in([10.0]), maxiter=2).compute()
    with pytest.raises(gf.Error, match="no step"):
        example.newton_krylov(lambda u: u**2 + 1, gf.zeros(1)).compute()


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(example, "newton_krylov", lambda F, u: u + example.make_problem(8)[2])
    assert not example.main(side=8)
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program():
    command = [sys.executable, example.__file__, "--side", "24", "--device", "cpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "verified" in run.stdout
