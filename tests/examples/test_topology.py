"""The topology example designs SciPy's beam, in one loop with one sync point."""

from unittest import mock

import numpy as np

import gpuflow as gf
from examples import topology as example
from gpuflow.ir.program import Loop
from tests.conftest import on


@on("cpu", "cuda")
def test_it_is_right_and_is_one_loop_with_one_sync_point(engine, capsys):
    with mock.patch.object(engine._backend, "run", wraps=engine._backend.run) as run:
        assert example.main(width=36, height=16, steps=6)
    assert "verified" in capsys.readouterr().out
    *preparing, (program, _, fetched) = (call.args for call in run.call_args_list)
    assert len(preparing) <= 1 and not any(fetches for _, _, fetches in preparing)
    assert len(fetched) == 2 and sum(isinstance(e.op, Loop) for e in program.equations) == 1


@on("cpu-3", "cuda-nccl")
def test_it_is_right_on_several_workers(engine):
    assert example.main(width=6, height=3, steps=2)  # small, since exchanges can be slow


@on("reference")
def test_the_design_uses_its_share_and_grows_stiffer(engine):
    beam = example.make_beam(12, 4)
    (_, first), (density, last) = (gf.sync_out(*example.on_devices(beam, n)) for n in (1, 15))
    assert abs(density.mean() - example.VOLUME) < 1e-9 and last < first / 2


def test_the_element_has_the_stiffness_of_its_closed_form():
    nu = example.POISSON
    row = np.array([12 - 4 * nu, 3 + 3 * nu, -6 - 2 * nu, 9 * nu - 3, 2 * nu - 6, -3 - 3 * nu])
    np.testing.assert_allclose(example.element_stiffness()[0, :6], row / 24 / (1 - nu**2))


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(example, "on_devices", lambda beam, steps: example.with_scipy(beam, 1))
    assert not example.main(width=6, height=2, steps=3)
    assert "WRONG" in capsys.readouterr().out
