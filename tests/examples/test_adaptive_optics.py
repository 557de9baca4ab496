"""The adaptive optics example recovers its wavefronts, with the same bits on any streams."""

import subprocess
import sys

import dask.config
import numpy as np
import pytest

import gpuflow as gf
from examples import adaptive_optics
from tests.conftest import on


@pytest.fixture(scope="module")
def observation():
    interaction = adaptive_optics.interaction_matrix()
    frames = list(adaptive_optics.camera(adaptive_optics.turbulence(10), interaction))
    return frames, len(frames), np.linalg.pinv(interaction).astype(np.float32)


def reconstruct_on(engine, streams, observation):
    with dask.config.set({"gpuflow.transfer-streams": streams}):
        striped = gf.Engine(engine._backend.client, device=engine.device)
    with striped:
        return adaptive_optics.reconstruct(*observation)


@on("reference", "cpu", "cpu-3", "cuda", "cuda-nccl")
def test_the_wavefronts_are_recovered(engine, capsys):
    assert adaptive_optics.main(10)
    assert "3,200 slopes" in capsys.readouterr().out


@on("cpu", "cpu-3", "cuda", "cuda-nccl")
def test_1_3_and_7_streams_give_the_same_bits(engine, observation):
    one, three, seven = (reconstruct_on(engine, n, observation).tobytes() for n in (1, 3, 7))
    assert one == three == seven


@on("cpu", "cuda")
def test_each_frame_is_striped(engine, observation, monkeypatch):
    (frames, count, _), copies, copy = observation, [], gf.StreamPool.start_copy

    def spy(pool, target, source, stripes):
        copies.append((source.nbytes, stripes))
        return copy(pool, target, source, stripes)

    monkeypatch.setattr(gf.StreamPool, "start_copy", spy)
    reconstruct_on(engine, 7, observation)
    assert copies.count((frames[0].nbytes, 7)) == count


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(adaptive_optics, "SPOT_WIDTH", 3)  # clipped spots understate the slopes
    assert not adaptive_optics.main(2)
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program():
    command = [sys.executable, adaptive_optics.__file__, "--frames", "10", "--streams", "3"]
    run = subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "verified" in run.stdout
