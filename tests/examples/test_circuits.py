"""The circuits example solves many small systems at once, as SciPy does one by one."""

import gpuflow as gf
from examples import circuits as example
from tests.conftest import on


@on("cpu", "cpu-3", "cuda", "cuda-nccl")
def test_it_is_right(engine, capsys):
    assert example.main(count=40)
    assert "verified" in capsys.readouterr().out


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch, capsys):
    monkeypatch.setattr(example, "operating_points", lambda G: gf.zeros(G.shape[:2]))
    assert not example.main(count=3, nodes=4)
    assert "WRONG" in capsys.readouterr().out
