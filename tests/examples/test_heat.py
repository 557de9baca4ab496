"""The heat example agrees with SciPy and the exact solution, and draws every 100th step."""

import re
import subprocess
import sys

import numpy as np
import pytest

from examples import heat
from tests.conftest import on


def plate(cells):
    points, triangles, inner = heat.make_mesh(cells)
    mass, stiffness = heat.assemble(points, triangles, inner)
    return points[inner], (mass + heat.DT / 2 * stiffness, mass - heat.DT / 2 * stiffness)


@on("cpu", "cuda")
def test_it_is_right_and_draws_every_100_steps(engine, capsys):
    assert heat.main(cells=12, steps=250)
    assert re.findall(r"(?m)^step (\d+)", capsys.readouterr().out) == ["0", "100", "200"]


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
def test_snapshots_and_the_host_array_hold_their_steps(engine, monkeypatch):
    monkeypatch.setattr(heat, "SNAPSHOT_STEPS", 4)  # few steps, since exchanges can be slow
    points, matrices = plate(12)
    start, temperature, snapshots = heat.exact(points, 0), heat.exact(points, 0), []
    heat.advance(temperature, *matrices, 10, show=lambda *snapshot: snapshots.append(snapshot))
    assert [step for step, _ in snapshots] == [4, 8]
    for step, u in [*snapshots, (10, temperature)]:
        np.testing.assert_allclose(u, heat.advance_by_scipy(start, *matrices, step), atol=1e-8)


def test_the_elements_are_second_order():
    def error(cells):
        points, matrices = plate(cells)
        u = heat.advance_by_scipy(heat.exact(points, 0), *matrices, 100)
        return abs(u - heat.exact(points, 100 * heat.DT)).max()

    assert error(16) / error(32) == pytest.approx(4, rel=0.1)


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(heat, "advance", lambda *_: None)
    assert not heat.main(cells=12, steps=10)
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program():
    command = [sys.executable, heat.__file__, "--cells", "12", "--steps", "100", "--device", "cpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "verified" in run.stdout
