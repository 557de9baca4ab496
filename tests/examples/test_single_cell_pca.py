from examples import single_cell_pca as example
from tests.conftest import on


@on("cpu", "cpu-3", "cuda", long=["cpu-3"])
def test_it_is_right(engine, capsys, monkeypatch):
    monkeypatch.setattr(example, "CELLS_A_CHUNK", 700)
    assert example.main(cells=2000)
    assert "verified" in capsys.readouterr().out
