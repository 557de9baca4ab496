"""The FISTA example takes the steps of a plain NumPy loop, and reaches L-BFGS-B's minimum."""

import subprocess
import sys

import numpy as np
import pytest

import gpuflow as gf
from examples import fista
from tests.conftest import on


@on("reference", "cpu-2", "cuda", "cuda-nccl")
def test_each_stage_has_the_history_of_a_plain_loop(engine):
    blur, seen = fista.make_problem(12)
    seen, penalties = 4 * seen, (0.1, 0.01)  # so bright that a few steps reach the bounds
    picture, histories = fista.sharpen(blur, seen, penalties, steps=6, power_steps=3)
    v = gf.random(144, seed=0).compute()
    for _ in range(3):
        v = blur.T @ blur @ v / np.linalg.norm(v)
    x, rate = np.zeros(144), 0.95 / np.linalg.norm(v)
    for penalty, history in zip(penalties, histories, strict=True):
        y, t = x, 1
        for value in history:
            z = y - rate * blur.T @ (blur @ y - seen)
            last, x = x, np.clip(z - np.clip(z, -rate * penalty, rate * penalty), -1, 1)
            last_t, t = t, 0.5 + (0.25 + t * t) ** 0.5
            y = x + (last_t - 1) / t * (x - last)
            assert value == pytest.approx(fista.objective(blur, seen, x, penalty), rel=1e-12)
    np.testing.assert_allclose(picture, x, atol=1e-12)
    assert histories.shape == (2, 6) and abs(picture).max() == 1 and (picture == 0).any()


@on("reference")
def test_the_step_size_is_safe_and_near_the_longest(engine):
    blur, _ = fista.make_problem(12)
    found = float(fista.largest_curvature(gf.csr(blur), 20))
    assert 0.95 < found / np.linalg.norm(blur.toarray(), 2) ** 2 <= 1


@on("reference")
def test_a_wrong_result_is_reported(engine, capsys):
    assert not fista.main(side=12, steps=3)
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program_and_is_right():
    options = ["--side", "8", "--steps", "150", "--device", "reference"]
    command = [sys.executable, fista.__file__, *options]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "verified" in run.stdout
    assert run.stdout.count("\npenalty ") == len(fista.PENALTIES)
