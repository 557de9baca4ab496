"""The FDTD example keeps a mode of its box, with one kernel for each component."""

import numpy as np

import gpuflow as gf
from examples import fdtd as example
from tests.compiler.plans import kernels, planned
from tests.conftest import on


@on("cpu", "cpu-3", "cuda", "cuda-nccl")
def test_it_is_right(engine, capsys):
    assert example.main(cells=20, steps=8)
    assert "verified" in capsys.readouterr().out


@on("cpu")
def test_no_difference_is_stored(engine):
    E, _ = example.standing_wave(20)
    E, H = gf.loop(example.step, (E, tuple(map(np.zeros_like, example.curl(*E)))), steps=2)
    sweeps = [kernel for kernel in kernels(planned(*E, *H).loop.body) if kernel.split]
    assert [var.axis for kernel in sweeps for var in kernel.writes if var.split] == [0] * 6


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(example, "step", lambda fields: fields)
    assert not example.main(cells=6, steps=3)
    assert "WRONG" in capsys.readouterr().out
