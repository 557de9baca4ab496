"""What the compiler makes of users' own loops, as `gf.explain` shows it."""

import re

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T, assert_same, explained, random_matrix
from tests.test_row_wise import relax

N = 5000


def passes_in_loop(plan):
    """For each kernel of an iteration that is as long as the vectors, its reads and writes."""
    found = re.findall(r"^ +kernel .* over 5,000 rows, reads (\d+), writes (\d+)", plan, re.M)
    return [int(reads) + int(writes) for reads, writes in found]


def users_cg(A, b):
    def step(state):
        x, r, p, rr = state
        q = A @ p
        alpha = rr / (p @ q)
        x = x + alpha * p
        r = r - alpha * q
        return x, r, r + (r @ r) / rr * p, r @ r

    start = np.zeros_like(b), b, b, b @ b
    return gf.loop(step, start, steps=N, until=lambda state: np.linalg.norm(state[1]) < 1e-8)[0]


@on("cpu", "cuda")
def test_a_users_cg_is_three_kernels_and_ten_passes_all_in_place(engine, capsys):
    x = users_cg(gf.csr(T(N)), gf.sync_in(np.ones(N)))
    plan = explained(capsys, x)
    assert passes_in_loop(plan) == [2, 3, 5]
    assert plan.count("\n  kernel") == 3 and "0 double buffer" in plan
    assert_same(T(N) @ x.compute(), np.ones(N), digits=6)


@on("cpu-2", "cuda-nccl")
def test_on_two_workers_it_adds_a_halo_and_two_gathers(engine, capsys):
    plan = explained(capsys, users_cg(gf.csr(T(N)), gf.sync_in(np.ones(N))))
    assert len(passes_in_loop(plan)) == 3
    assert re.findall(r"^  exchange .* (\d+) bytes", plan, re.M) == ["16", "16", "16"]
    assert "driven by the host" not in plan


@on("cpu-2", "cuda-nccl")
def test_a_sum_beside_a_halo_is_whole_when_its_gather_waits(engine):
    random = np.random.default_rng(0)
    u, V = random.random(N), random.random((N, 20))
    x = gf.sync_in(u)
    w = gf.csr(T(N)) @ x
    own, shares = gf.sync_out(x @ w, V.T @ w)
    assert_same(own, u @ (T(N) @ u))
    assert_same(shares, V.T @ (T(N) @ u))


@on("cpu", "cpu-2")
def test_a_step_of_gmres_reads_its_basis_twice(engine, capsys):
    x = gf.loop(lambda b: gf.linalg.gmres(T(N), b)[0], np.ones(N), steps=1)
    innermost = re.search(r"( +)loop, \d+ iterations a run.*\n((?:\1 .*\n)+)", explained(capsys, x))
    assert passes_in_loop(innermost[2]) == [1 + engine.workers, 3, 5]
    assert innermost[2].count("exchange") == (0 if engine.workers == 1 else 3)


@on("cpu")
def test_our_own_cg_is_no_different(engine, capsys):
    A = gf.csr(T(N))
    x = gf.loop(lambda b: gf.linalg.cg(A, b, M="jacobi")[0], np.ones(N), steps=1)
    innermost = re.search(r"( +)loop, \d+ iterations a run.*\n((?:\1 .*\n)+)", explained(capsys, x))
    assert passes_in_loop(innermost[2]) == [2, 5, 5] and innermost[2].count("kernel") == 3


@on("cpu")
def test_a_time_step_is_one_kernel_and_constants_are_computed_outside(engine, capsys):
    A, source = gf.csr(T(N)), gf.sync_in(np.ones(N))
    plan = explained(capsys, gf.loop(lambda u: u - 0.1 * (A @ u) + np.exp(source), source, steps=9))
    before, inside = plan.split("loop,")
    assert passes_in_loop(plan) == [3] and "1 double buffer" in inside
    assert "exp(" in before and "exp(" not in inside


@on("cpu")
def test_a_basis_is_updated_in_place_and_buffers_are_reused(engine, capsys):
    A, x = gf.csr(T(N)), gf.sync_in(np.ones(N))

    def step(state):
        j, V = state
        return j + 1, V.at[:, j + 1].set(A @ V[:, j])

    basis = gf.loop(step, (0, np.zeros_like(x, shape=(N, 30)).at[:, 0].set(x)), steps=29)[1]
    plan = explained(capsys, basis)
    assert "0 double buffer" in plan and held_vectors(plan) < 33
    y = x
    for _ in range(10):
        y = A @ y
    assert held_vectors(explained(capsys, y)) == 3


def held_vectors(plan):
    return int(re.search(r"([\d,]+) bytes of arrays", plan)[1].replace(",", "")) // (8 * N)


@on("cpu", "cuda")
def test_independent_branches_take_their_own_streams(engine, capsys):
    matrices, starts = zip(
        *((gf.csr(T(n) / 4), np.ones(n)) for n in (7 * N, 8 * N, 9 * N)), strict=True
    )
    ends = gf.loop(
        lambda xs: tuple(A @ x for A, x in zip(matrices, xs, strict=True)), starts, steps=41
    )
    assert set(re.findall(r"^  kernel on stream (\d)", explained(capsys, *ends), re.M)) == set(
        "012"
    )
    for A, x, end in zip(matrices, starts, gf.sync_out(*ends), strict=True):
        for _ in range(41):
            x = A.to_scipy() @ x
        assert_same(end, x)


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_small_kernels_and_halo_packing_share_a_launch_and_keep_their_bits(
    engine, capsys, monkeypatch
):
    host = T(N) / 4 + random_matrix(np.random.default_rng(0), N, N) @ sparse.diags_array(
        np.arange(N) % 7 == 0, dtype=float
    )

    def results(A):
        def step(state):
            x, y, z, total = state
            return A @ x / 2, np.sin(y), gf.launch(relax, z, 0.5, out=z), total + np.sin(y).sum()

        starts = (gf.random(n, seed=0) for n in (N, 9000, 2000))
        return gf.loop(step, (*starts, 0.0), steps=7)

    ends = results(gf.csr(host))
    merged = re.search(r"\n  one launch .* of \d merged:\n(    .*\n)+", explained(capsys, ends))[0]
    product = ".pack @" if engine.workers > 1 else ".inner @"
    assert all(part in merged for part in ("sin(", "launch relax", product))
    together = gf.sync_out(*ends)
    monkeypatch.setattr("gpuflow.compiler.merge", lambda steps: steps)
    with gf.Engine(engine._backend.client, device=engine.device):
        ends = results(gf.csr(host))
        assert "merged" not in explained(capsys, ends)
        assert all(map(np.array_equal, gf.sync_out(*ends), together))


@on("cpu-2")
def test_vectors_take_the_matrixs_split_and_a_mismatch_moves_rows(engine, capsys):
    A = gf.csr(T(N), split=gf.split.GBlock((1000, 4000)))
    assert "move(" not in explained(capsys, A @ (2 * gf.sync_in(np.ones(N))))
    y = A @ gf.sync_in(np.arange(N), split=gf.split.Block())
    assert re.search(r"exchange .* 12,000 bytes\n.*move\(", explained(capsys, y))
    assert_same(y.compute(), T(N) @ np.arange(N))


@on("cpu", "cuda")
@pytest.mark.parametrize("size", [3, 2000])
def test_a_very_wide_graph_is_cut_into_kernels_that_fit(engine, size):
    x = gf.sync_in(np.ones(size))
    results = gf.sync_out(*(x * k for k in range(300)))
    assert [result[-1] for result in results] == list(range(300))


@on("cpu-2", "cpu-comms", "cuda-comms")
def test_a_kernel_beside_an_old_halo_still_waits_for_a_later_exchange(engine, capsys):
    host = np.random.default_rng(0).random(N)
    x = gf.sync_in(host)
    y = (gf.csr(T(N)) @ x) * (x / x.sum()).max() + x
    assert re.search(r"gather.*\nkernel .* while its halo travels", explained(capsys, y))
    assert_same(y.compute(), T(N) @ host * (host / host.sum()).max() + host)
