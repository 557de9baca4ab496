"""When `gf.solve` takes multigrid, and how that shows."""

import dask.config
import numpy as np
import pytest
from scipy.sparse import diags_array

import gpuflow as gf
from gpuflow.linalg import attempts, multigrid_cost
from tests.conftest import on

SIDE = 110
B = np.cos(np.arange(SIDE**2) ** 2)


@pytest.fixture(autouse=True)
def cheap_multigrid(monkeypatch):
    monkeypatch.setattr(multigrid_cost, "_ITERATIONS", 100)
    monkeypatch.setattr(multigrid_cost, "_FIXED_SECONDS", {"cpu": 0, "cuda": 0})


def path(A, b=B, **options):
    x, info = gf.solve(A, b, return_info=True, **options)
    assert np.linalg.norm(b - A.to_scipy() @ x) <= 1e-8 * np.linalg.norm(b)
    return [(attempt.method, attempt.precond, attempt.reason) for attempt in info.attempts]


@pytest.mark.parametrize(
    ("engine", "name", "method"),
    [
        ("cpu", "convection:22", "bicgstab"),
        ("cpu-2", "poisson2d:110", "cg"),
        pytest.param("cuda", "convection:22", "bicgstab", marks=pytest.mark.gpu),
    ],
    indirect=["engine"],
)
def test_it_is_taken_from_the_start_and_kept(engine, monkeypatch, name, method):
    A = gf.gallery.by_name(name)
    with gf.job(name):
        assert path(A, B[: A.shape[0]]) == [(method, "amg", "converged")]
    kinds = [job["kind"] for job in engine.stats().jobs if job["name"] == name]
    assert [kind for kind in kinds if kind not in ("sync", "fetch")] == [method]
    monkeypatch.setattr(attempts, "of_traits", None)
    assert path(A, 2 * B[: A.shape[0]]) == [(method, "amg", "converged")]


@on("cpu", "cpu-2")
def test_a_set_up_alone_is_one_job(engine):
    A = gf.gallery.poisson2d(SIDE)
    with gf.job("levels"):
        gf.linalg.amg(A)
    jobs = [job for job in engine.stats().jobs if job["name"] == "levels"]
    assert [(job["kind"], job["runs"], job["recoveries"]) for job in jobs] == [("set-up", 1, 0)]


@on("cpu")
def test_it_is_held_in_reserve_where_the_mesh_is_unknown(engine):
    order = np.random.default_rng(0).permutation(len(B))
    A = gf.gallery.poisson2d(SIDE)[order][:, order]
    assert path(A) == [("cg", "jacobi", "maxiter"), ("cg", "amg", "converged")]


@on("cpu", "cuda")
@pytest.mark.parametrize("stiffness", [1, 1e10])
def test_rows_replaced_for_a_boundary_keep_cg(engine, stiffness):
    K, is_held = gf.gallery.poisson2d(SIDE).to_scipy(), np.arange(len(B)) % SIDE == 0
    A = diags_array(stiffness * ~is_held, dtype=float) @ K + diags_array(1.0 * is_held)
    expected = np.sin(np.arange(len(B)) / 1000)
    x, info = gf.solve(A, A @ expected, x0=B, return_info=True)
    assert [(attempt.method, attempt.precond) for attempt in info.attempts] == [("cg", "amg")]
    np.testing.assert_allclose(x, expected, atol=1e-6)


@on("cpu")
def test_a_short_time_step_does_not_need_it(engine):
    A = gf.gallery.poisson2d(SIDE) + gf.sparse.eye_array(len(B))
    assert path(A) == [("cg", "jacobi", "converged")]


@on("cpu")
def test_an_indefinite_matrix_falls_back(engine):
    first, *_, last = path(gf.gallery.poisson2d(SIDE) - 0.005 * gf.sparse.eye_array(len(B)))
    assert first == ("cg", "amg", "indefinite") and last == ("minres", "jacobi", "converged")


def test_one_that_does_not_fit_is_done_without():
    with dask.config.set({"gpuflow.memory-limit": "1400 kB"}), gf.Engine(device="cpu"):
        assert path(gf.gallery.poisson2d(SIDE)) == [("cg", "jacobi", "converged")]
