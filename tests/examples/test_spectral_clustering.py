"""The spectral clustering example has a dense solver's eigenvalues and finds known communities."""

import subprocess
import sys

import numpy as np
import pandas as pd

import gpuflow as gf
from examples import spectral_clustering as spectral
from tests.conftest import on


@on("reference", "cuda")
def test_each_part_of_a_disconnected_graph_has_the_eigenvalue_1(engine, tmp_path):
    planted = spectral.write_planted_graph(tmp_path / "g.parquet", 150, 3, outside=0)
    found, values, _ = spectral.find_communities(tmp_path / "g.parquet", 3)
    np.testing.assert_allclose(values, [1, 1, 1], atol=1e-12)
    assert spectral.agreement(found.to_numpy(), planted) == 1


@on("reference")
def test_a_users_graph_keeps_its_ids_and_has_the_dense_eigenvalues(engine, tmp_path, capsys):
    """Two triangles, and a bridge between c and x."""
    pairs = ["ab", "bc", "ca", "xy", "yz", "zx", "cx"]
    pd.DataFrame(map(list, pairs), columns=["from", "to"]).to_parquet(tmp_path / "g.parquet")
    assert spectral.main(tmp_path / "g.parquet", k=2, out=tmp_path / "found.csv")
    found = pd.read_csv(tmp_path / "found.csv")
    assert sorted(found.groupby("community")["id"].sum()) == ["abc", "xyz"]
    A = np.array([[i + j in pairs or j + i in pairs for j in "abcxyz"] for i in "abcxyz"])
    second = np.linalg.eigvalsh(A / np.sqrt(np.outer(A.sum(0), A.sum(0))))[-2]
    assert f"eigenvalues 1.000000 {second:.6f}\n" in capsys.readouterr().out


@on("reference", "cpu-2", "cuda", "cuda-nccl")
def test_k_means_ends_with_each_point_at_its_nearest_centre(engine):
    points = spectral.unit(np.random.default_rng(0).normal(size=(60, 3)), axis=1)
    labels = spectral.k_means(gf.sync_in(points), 4).compute()
    centres = spectral.unit(points.T @ np.eye(4)[labels], axis=0)
    assert set(labels) == {0, 1, 2, 3} and (labels == (points @ centres).argmax(axis=1)).all()


def test_agreement_ignores_the_names_of_communities():
    assert spectral.agreement(np.array([1, 1, 0, 0, 0]), np.array([0, 0, 1, 1, 0])) == 0.8


@on("reference")
def test_a_wrong_result_is_reported(engine, capsys, monkeypatch):
    monkeypatch.setattr(spectral, "k_means", lambda points, k: gf.arange(len(points)) % k)
    assert not spectral.main(k=2, nodes=20)
    assert "WRONG" in capsys.readouterr().out


def test_it_runs_as_a_program_and_is_right():
    command = [sys.executable, spectral.__file__, "--nodes", "300", "--device", "reference"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "") and "verified" in run.stdout
