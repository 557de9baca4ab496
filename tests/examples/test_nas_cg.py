"""The NAS CG example reaches the published results, and fails if it does not."""

import subprocess
import sys

import pytest

from examples import nas_cg
from tests.conftest import on


@on("reference", "cpu", "cpu-1", "cpu-2", "cpu-3", "cuda", "cuda-nccl")
def test_class_s(engine):
    assert nas_cg.main("S")


@on("cpu", "cuda")
@pytest.mark.parametrize(("name", "entries"), [("W", "508,402"), ("A", "1,853,104")])
def test_larger_classes(engine, name, entries, capsys):
    assert nas_cg.main(name)
    assert f"{entries} entries" in capsys.readouterr().out


@on("cuda")
def test_class_a_by_cusparse(engine):
    assert nas_cg.main("A", "cusparse")


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(nas_cg, "CG_STEPS", 2)
    assert not nas_cg.main("S")
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program():
    command = [sys.executable, nas_cg.__file__, "S", "--device", "reference"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "verified" in run.stdout
