import pytest

import gpuflow as gf
from examples import graph_pipeline as example
from tests.conftest import cpu_cluster, on
from tests.engine.harm import kill, last_worker, open_engine


@on("cpu", "cuda")
def test_it_is_right(engine, capsys):
    assert example.main(edges=1)
    assert "verified" in capsys.readouterr().out


@on("reference")
def test_a_wrong_result_is_reported(engine, monkeypatch):
    monkeypatch.setattr(gf, "pagerank", lambda A, **_: gf.full(A.shape[0], 1 / 18_003))
    assert not example.main(edges=1)


@pytest.mark.alone
@pytest.mark.filterwarnings("ignore:.*goes on")
def test_it_outlives_a_worker_before_the_search_and_one_before_the_writing(monkeypatch):
    def killing(function):
        def call(*args, **options):
            result = function(*args, **options)
            kill(client, *last_worker(client))
            return result

        return call

    monkeypatch.setattr(gf, "read_edges", killing(gf.read_edges))
    monkeypatch.setattr(example, "analyse", killing(example.analyse))
    with cpu_cluster(3) as client, open_engine(client), client.as_current():
        assert example.main(edges=1)
