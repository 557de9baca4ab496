"""What the compiler makes of users' own loops, as their plans show it."""

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow_workers.contract.ops.index_maps import Reindex, Shadow
from gpuflow_workers.contract.ops.products import Refill, RowProduct
from gpuflow_workers.contract.ops.transfers import AllGather, Exchange, Move, Pack
from gpuflow_workers.contract.plan import (
    Kernel,
    Merged,
    Standalone,
    Transfer,
    segments_of,
    steps_of,
)
from tests.compiler.plans import kernels, launches, operations, planned, transfers
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix
from tests.test_row_wise import relax

N = 5000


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
def test_a_users_cg_is_three_kernels_and_ten_passes_all_in_place(engine):
    x = users_cg(gf.csr(T(N)), gf.sync_in(np.ones(N)))
    made = planned(x)
    assert made.passes(made.loop.body, N) == [2, 3, 5]
    assert len(kernels(made.loop.body)) == 3 and made.double_buffers() == 0
    assert_same(T(N) @ x.compute(), np.ones(N), digits=6)


@on("cpu-2", "cuda-nccl")
def test_on_two_workers_it_adds_a_halo_and_two_gathers(engine):
    made = planned(users_cg(gf.csr(T(N)), gf.sync_in(np.ones(N))))
    assert len(made.passes(made.loop.body, N)) == 3
    assert operations(transfers(made.loop.body)) == [Exchange, AllGather, AllGather]
    assert made.bytes_crossing(made.loop.body) == [16, 16, 16]
    assert made.loop.is_replayable(with_transfers=True)


@on("cpu-2", "cuda-nccl")
def test_a_sum_beside_a_halo_is_whole_when_its_gather_waits(engine):
    random = np.random.default_rng(0)
    u, V = random.random(N), random.random((N, 20))
    x = gf.sync_in(u)
    w = gf.csr(T(N)) @ x
    own, shares = gf.sync_out(x @ w, V.T @ w)
    assert_same(own, u @ (T(N) @ u))
    assert_same(shares, V.T @ (T(N) @ u))


@on("cpu-2", "cuda-nccl")
def test_column_sums_share_a_gather_however_long_the_arithmetic_on_them(engine):
    A, host = gf.csr(T(N)), np.random.default_rng(0).random((N, 3))

    def step(state, A=A):
        X, scales = state
        X = X * scales
        return X, np.sqrt((X * X).sum(0) + 1) / (X * (A @ X)).sum(0)

    ends = gf.loop(step, (host, np.ones(3)), steps=2)
    made = planned(*ends)
    assert [operations([each]) for each in transfers(made.loop.body)] == [
        [Exchange],
        [AllGather, AllGather],
    ]
    assert_same(ends[1].compute(), step(step((host, 1), T(N)), T(N))[1])


@on("cpu", "cpu-2")
def test_a_step_of_gmres_reads_its_basis_twice(engine):
    x = gf.loop(lambda b: gf.linalg.gmres(T(N), b)[0], np.ones(N), steps=1)
    made = planned(x)
    assert made.passes(made.loop.body, N) == [1 + engine.workers, 3, 5]
    assert len(transfers(made.loop.body)) == (0 if engine.workers == 1 else 3)


@on("cpu")
def test_our_own_cg_is_no_different(engine):
    A = gf.csr(T(N))
    x = gf.loop(lambda b: gf.linalg.cg(A, b, M="jacobi")[0], np.ones(N), steps=1)
    made = planned(x)
    assert made.passes(made.loop.body, N) == [2, 5, 5] and len(kernels(made.loop.body)) == 3


@on("cpu")
def test_a_time_step_is_one_kernel_and_constants_are_computed_outside(engine):
    A, source = gf.csr(T(N)), gf.sync_in(np.ones(N))
    made = planned(gf.loop(lambda u: u - 0.1 * (A @ u) + np.exp(source), source, steps=9))
    assert made.passes(made.loop.body, N) == [3] and made.double_buffers() == 1
    assert "exp" in operations(kernels(made.outside))
    assert "exp" not in operations(kernels(made.loop.body))


@on("cpu")
def test_a_basis_is_updated_in_place_and_buffers_are_reused(engine):
    A, x = gf.csr(T(N)), gf.sync_in(np.ones(N))

    def step(state):
        j, V = state
        return j + 1, V.at[:, j + 1].set(A @ V[:, j])

    basis = gf.loop(step, (0, np.zeros_like(x, shape=(N, 30)).at[:, 0].set(x)), steps=29)[1]
    made = planned(basis)
    assert made.double_buffers() == 0 and made.bytes_held() // (8 * N) < 33
    y = x
    for _ in range(10):
        y = A @ y
    assert planned(y).bytes_held() // (8 * N) == 3


@on("cpu", "cuda")
def test_independent_branches_take_their_own_streams(engine):
    matrices, starts = zip(
        *((gf.csr(T(n) / 4), np.ones(n)) for n in (7 * N, 8 * N, 9 * N)), strict=True
    )
    ends = gf.loop(
        lambda xs: tuple(A @ x for A, x in zip(matrices, xs, strict=True)), starts, steps=41
    )
    (segment,) = planned(*ends).loop.body
    assert {each.stream for each in segment.steps if isinstance(each.step, Kernel)} == {0, 1, 2}
    for A, x, end in zip(matrices, starts, gf.sync_out(*ends), strict=True):
        for _ in range(41):
            x = A.to_scipy() @ x
        assert_same(end, x)


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_small_kernels_and_halo_packing_share_a_launch_and_keep_their_bits(engine, monkeypatch):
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
    merged = next(s for s in launches(planned(*ends).loop.body) if isinstance(s, Merged))
    assert {"sin", Pack if engine.workers > 1 else RowProduct} <= set(operations([merged]))
    assert any(isinstance(member, Standalone) for member in merged.members)
    together = gf.sync_out(*ends)
    monkeypatch.setattr("gpuflow.compiler.merge", lambda steps, ranks: steps)
    with gf.Engine(engine._backend.client, device=engine.device):
        ends = results(gf.csr(host))
        assert Merged not in map(type, launches(planned(*ends).plan.body))
        assert all(map(np.array_equal, gf.sync_out(*ends), together))


@on("cpu-2")
def test_vectors_take_the_matrixs_split_and_a_mismatch_moves_rows(engine):
    A = gf.csr(T(N), split=gf.split.GBlock((1000, 4000)))
    assert Move not in operations(transfers(planned(A @ (2 * gf.sync_in(np.ones(N)))).plan.body))
    y = A @ gf.sync_in(np.arange(N), split=gf.split.Block())
    made = planned(y)
    assert operations(transfers(made.plan.body)[:1]) == [Move]
    assert made.bytes_crossing(made.plan.body)[0] == 12_000
    assert_same(y.compute(), T(N) @ np.arange(N))


@on("cpu", "cuda")
@pytest.mark.parametrize("size", [3, 2000])
def test_a_very_wide_graph_is_cut_into_kernels_that_fit(engine, size):
    x = gf.sync_in(np.ones(size))
    results = gf.sync_out(*(x * k for k in range(300)))
    assert [result[-1] for result in results] == list(range(300))


@on("cpu-2", "cpu-comms", "cuda-comms")
def test_a_kernel_beside_an_old_halo_still_waits_for_a_later_exchange(engine):
    host = np.random.default_rng(0).random(N)
    x = gf.sync_in(host)
    y = (gf.csr(T(N)) @ x) * (x / x.sum()).max() + x
    (segment,) = segments_of(planned(y).plan.body)
    (at,) = (at for at, placed in enumerate(segment.steps) if placed.beside is not None)
    earlier = segment.steps[at - 1].step
    assert isinstance(earlier, Transfer) and AllGather in operations([earlier])
    assert segment.steps[at].beside < at - 1
    assert_same(y.compute(), T(N) @ host * (host / host.sum()).max() + host)


@on("cpu-2", "cuda-nccl")
def test_what_is_constant_in_a_loop_moves_once(engine):
    A, host = gf.csr(T(N) / 4, split=gf.split.GBlock((1000, 4000))), np.arange(N) / N
    source = gf.sync_in(host, split=gf.split.Block()).persist()

    def step(x):
        return gf.loop(lambda y: A @ y + source * x.max(), x, steps=1)

    x = gf.loop(step, np.ones(N), steps=2)
    made = planned(x)
    assert operations(transfers(made.outside)).count(Move) == 1
    assert operations(transfers(made.plan.body)).count(Move) == 1
    first = T(N) @ np.ones(N) / 4 + host
    assert_same(x.compute(), T(N) @ first / 4 + host * first.max())


@on("cpu-2")
def test_a_constant_that_changing_ids_read_is_gathered_once(engine):
    host = np.random.default_rng(0).permutation(N)
    table = gf.sync_in(host).persist()
    ids = gf.loop(lambda ids: table[ids], np.arange(N), steps=3)
    made = planned(ids)
    assert made.bytes_crossing(made.outside) == [8 * N]
    assert set(operations(transfers(made.loop.body))) == {AllGather}  # of the check of the ids
    assert_same(ids.compute(), host[host[host]])


@on("cpu")
def test_values_are_written_into_a_format_once_for_an_inner_loop(engine):
    A = gf.csr(T(N))

    def step(x):
        B = A.with_values(A.data * x.max())
        return gf.loop(lambda y: B @ y, x, steps=5)

    made = planned(gf.loop(step, np.ones(N), steps=2))
    assert operations(steps_of(made.plan.body)).count(Refill) == 1
    assert Refill not in operations(steps_of(made.outside + made.loop.body))


@on("cpu-2", "cuda-nccl")
def test_a_gather_by_constant_ids_moves_only_the_rows_that_are_needed(engine):
    host, ids = np.arange(N) / N, np.arange(N)
    ids[[0, 1, 2, 3, -1]] = N - 1, N - 1, N - 9, N // 2, 7
    x = gf.loop(lambda x: x[ids] + 1, host, steps=2)
    made = planned(x)
    assert made.bytes_crossing(made.loop.body) == [4 * 8] and not transfers(made.outside)
    assert_same(x.compute(), host[ids][ids] + 2)


@on("cpu-2", "cuda-nccl")
def test_a_slice_moves_only_its_shadow(engine):
    x = gf.sync_in(host := np.arange(N) ** 2.0).persist()
    for own in (x[3:-5], x[1::2]):
        assert not transfers(planned(own).plan.body)
    made = planned(differences := x[3:] - x[:-3])
    assert set(operations(transfers(made.plan.body))) == {Shadow}
    assert made.bytes_crossing(made.plan.body) == [3 * 8]
    assert_same(differences.compute(), host[3:] - host[:-3])


@on("cpu", "cuda")
def test_slices_fuse_into_their_reader(engine):
    x = gf.sync_in(host := np.arange(N) ** 2.0).persist()
    made = planned(second := x[2:] - 2 * x[1:-1] + x[::-1][2:])
    (kernel,) = steps_of(made.plan.body)
    assert operations([kernel]).count(Reindex) == 3 and made.passes(made.plan.body, N - 2) == [2]
    assert not made.plan.analyses
    assert_same(second.compute(), host[2:] - 2 * host[1:-1] + host[::-1][2:])


@on("cpu-2", "cuda-nccl")
def test_a_stencil_by_slices_is_one_kernel_with_shadow_rows(engine):
    def mean(u):
        return 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])

    host = np.random.default_rng(0).random((300, 40))
    made = planned(u := gf.loop(lambda u: u.at[1:-1, 1:-1].set(mean(u)), host, steps=2))
    assert sum(bool(kernel.split) for kernel in kernels(made.loop.body)) == 1
    assert set(operations(transfers(made.loop.body))) == {Shadow}
    assert sum(made.bytes_crossing(made.loop.body)) == 2 * 40 * 8
    for _ in range(2):
        host[1:-1, 1:-1] = mean(host)
    assert_same(u.compute(), host)


@on("cpu", "cuda")
@pytest.mark.parametrize("columns", [5, 40])
def test_a_softmax_fuses_into_the_product_before_it(engine, columns):
    def step(A, X):
        E = np.exp((Z := A @ X + X) - Z.max(axis=1, keepdims=True))
        return E / E.sum(axis=1, keepdims=True)

    A, host = gf.csr(T(N)), np.random.default_rng(0).random((N, columns))
    made = planned(X := gf.loop(lambda X: step(A, X), host, steps=2))
    has_format = engine.device == "cuda" and columns == 5  # which holds the values
    assert made.passes(made.loop.body, N) == [3 - has_format]  # the values, X and the result
    assert_same(X.compute(), step(T(N), step(T(N), host)))


@on("cpu", "cuda")
def test_all_threads_share_a_reduction_of_a_broadcast(engine):
    for total, expected in [(gf.ones(N).any(), True), (gf.ones(N) @ gf.ones(N), N)]:
        made = planned(total)
        assert made.passes(made.outside, N) == [0]
        assert total.compute() == expected
