"""The lattice-Boltzmann example reaches Poiseuille's profile, with its boundaries in one launch."""

import re
import subprocess
import sys

import gpuflow as gf
from examples import lattice_boltzmann
from tests.conftest import on


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
def test_the_flow_is_poiseuilles(engine):
    assert lattice_boltzmann.main(length=7, width=5)


@on("cuda")
def test_the_default_size(engine):
    assert lattice_boltzmann.main()


@on("cpu", "cpu-3", "cuda", "cuda-nccl")
def test_the_boundary_kernels_share_one_launch(engine, capsys):
    gf.explain(*lattice_boltzmann.simulate(length=64, width=32, steps=100))
    plan = capsys.readouterr().out
    # A launch's members are the lines indented under it.
    launches = re.findall(r"(?m)^( *)one launch .* merged:\n((?:\1 .*\n)+)", plan)
    assert 8 in [members.count("launch boundary") for _, members in launches]
    assert plan.count("launch boundary") == 8


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(lattice_boltzmann, "TAU", 1.0)  # which does not match VISCOSITY
    assert not lattice_boltzmann.main(length=2, width=2)
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program():
    command = [sys.executable, lattice_boltzmann.__file__, "--length", "7", "--width", "5"]
    run = subprocess.run([*command, "--explain", "--device", "cpu"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert "of 8 merged" in run.stdout and "verified" in run.stdout
