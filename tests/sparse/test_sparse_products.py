"""Sparse x sparse: its bits, its reuse of patterns, and each tier of the GPU's kernels."""

import gc
from collections import Counter

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.engine.backend import Backend
from gpuflow_workers.sparse.patterns import LocalRows
from gpuflow_workers.sparse.spgemm import gpu
from gpuflow_workers.sparse.spgemm.factors import alone
from tests.conftest import on
from tests.engine.harm import eventually
from tests.helpers import T, assert_same, random_matrix, total
from tests.sparse.chains import DTYPES, assert_same_matrix
from tests.workers.language.running import compile_as_cuda


def splits(engine, rows):
    empty = [0] * (engine.workers - 1)
    return None, gf.split.Cyclic(), gf.split.GBlock((*empty, rows)), gf.split.GBlock((rows, *empty))


@on("reference", "cpu", "cpu-2", "cpu-3", "cuda", "cuda-nccl", long=("cpu-2",))
def test_the_bits_are_scipys_on_every_split(engine):
    random = np.random.default_rng(0)
    S, R = (random_matrix(random, *shape, skewed=True) for shape in ((90, 70), (70, 110)))
    for left, right in zip(splits(engine, 90), np.roll(splits(engine, 70), 1), strict=True):
        A, B = gf.csr(S, split=left), gf.csr(R, split=right)
        assert_same_matrix(A @ B, S @ R)
        assert_same_matrix(A.with_values(A.data / 3) @ B, with_data(S, S.data / 3) @ R)


@on("cpu", "cpu-2")
def test_rows_that_repeat_their_columns(engine):
    random = np.random.default_rng(0)
    nodes, R = random_matrix(random, 100, 40, skewed=True), random_matrix(random, 120, 200)
    S = sparse.csr_array(sparse.kron(nodes, np.ones((3, 3))))
    S.data = random.normal(size=S.nnz)
    A, B = gf.csr(S), gf.csr(R)
    assert_same_matrix(A.with_values(A.data / 3) @ B, with_data(S, S.data / 3) @ R)
    assert_same_matrix(A @ B, S @ R)


def with_data(S, data):
    return sparse.csr_array((data, S.indices, S.indptr), S.shape)


@on("reference", "cpu", "cpu-2", "cuda", long=("cpu-2", "cuda"))
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_in_every_dtype(engine, dtype):
    random = np.random.default_rng(1)
    S, R = (random_matrix(random, *shape, dtype, skewed=True) for shape in ((50, 40), (40, 300)))
    assert_same_matrix(gf.csr(S) @ gf.csr(R), S @ R, exactly=S.dtype.kind != "c")


@on("reference", "cpu")
def test_entries_that_cancelled_come_back_with_new_values(engine):
    S, R = sparse.csr_array([[1.0, 1.0], [0.0, 2.0]]), sparse.csr_array([[1.0, 3.0], [-1.0, 0.0]])
    A, B = gf.csr(S), gf.csr(R)
    assert_same_matrix(first := A @ B, S @ R)
    assert first.nnz == 2
    for data in ([2.0, 1.0, 1.0], [0.0, 0.0, 1.0]):
        assert_same_matrix(A.with_values(data) @ B, with_data(S, np.array(data)) @ R)


def aggregation(n):
    return sparse.csr_array((1 + np.arange(n) % 3.0, (np.arange(n), np.arange(n) // 3)))


@pytest.fixture
def pattern_jobs(monkeypatch):
    """How many times each job that makes a matrix or an index map has run."""
    counts = Counter()

    def counted(method):
        def call(self, job, *args, **each):
            counts[job.__name__] += 1
            return method(self, job, *args, **each)

        return call

    for name in ("store", "index_map"):
        monkeypatch.setattr(Backend, name, counted(getattr(Backend, name)))
    return counts


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_a_galerkin_product_with_new_values_repeats_only_the_arithmetic(engine, pattern_jobs):
    S, Q, x = T(60), aggregation(60), np.arange(20.0)
    A, P = gf.csr(S), gf.csr(Q)
    for turn in range(4):
        v, gangs = np.random.default_rng(turn).random(S.nnz), total(engine, "gangs")
        pattern_jobs.clear()
        assert_same((P.T @ A.with_values(v) @ P) @ x, Q.T @ with_data(S, v) @ Q @ x)
        if turn:
            assert not pattern_jobs
            assert total(engine, "gangs") - gangs <= 2 * engine.workers


@on("cpu", "cpu-2", "cuda")
def test_a_loop_solves_with_a_galerkin_product_of_its_state(engine, pattern_jobs):
    S, Q, b = T(60), aggregation(60), np.arange(20.0)
    A, P = gf.csr(S), gf.csr(Q)

    def step(x):
        coarse = P.T @ A.with_values(A.data * (1 + x.max())) @ P
        return gf.linalg.cg(coarse, b, rtol=1e-12)[0]

    expected, gangs = np.zeros(20), []
    for steps in range(1, 4):
        expected = np.linalg.solve((1 + expected.max()) * (Q.T @ S @ Q).toarray(), b)
        before = total(engine, "gangs")
        assert_same(gf.loop(step, np.zeros(20), steps=steps), expected, digits=8)
        gangs.append(total(engine, "gangs") - before)
    assert pattern_jobs["product"] == 2
    assert gangs[0] > gangs[1] >= gangs[2]


@on("cpu", "cpu-2")
def test_nothing_is_kept_of_matrices_that_are_dropped(engine):
    def held():
        gc.collect()
        return total(engine, "array_bytes") + total(engine, "matrix_bytes")

    def use(A):
        P = gf.csr(aggregation(60))
        coarse = P.T @ A.with_values(np.ones(A.nnz)) @ P
        assert (coarse @ coarse).multiply(coarse)[::2, [3, 1]].nnz
        assert (A @ A + A).nnz and held()

    before = held()
    use(gf.csr(T(60)))
    eventually(lambda: held() == before, held)


def of_rows(random, rows, width):
    indices, indptr = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    S = sparse.csr_array(
        (random.standard_normal(len(indices)), indices, indptr), (len(rows), width)
    )
    return S.sorted_indices()


def factors_for_every_tier():
    """Rows on both sides of each limit of `gpu`, in entries of the result and in terms."""
    random, width = np.random.default_rng(0), 3 * 32 * gpu.columns._BITMAP_WORDS + 5
    words = 1 + random.choice(width // 32 - 1, 2998, replace=False)  # a column in each
    columns, teams = np.r_[0, width - 1, 32 * words + words % 32], gpu.columns._TEAMS
    limits = gpu.values.SHORT_ROW, gpu.values._PIECE, *(team.words for team in teams)
    lengths = [0, 1, *(limit + more for limit in limits for more in (0, 1)), len(columns)]
    right, left = [], []
    for n in lengths:  # from one row of B, and from three that overlap
        left += [np.array([len(right)]), len(right) + np.arange(1, 4)]
        right += [
            columns[:n],
            columns[: n // 2 + n % 2],
            columns[n // 4 : n // 2],
            columns[n // 2 : n],
        ]
    limits = gpu.values.SHORT_TERMS, *(team.terms for team in teams)
    terms = [limit + more for limit in limits for more in (0, 1)]
    for n in terms:  # runs of columns, which fill their words
        left.append(len(right) + np.arange(2))
        right += [np.arange(n) + 29, np.arange(0, n, 3)]
    for reach in (40, len(columns)):  # many terms, that make a short row and a long one
        left += [len(right) + np.arange(n) for n in terms]
        right += [random.choice(columns[:reach], at % 3, replace=False) for at in range(terms[-1])]
    left += [np.arange(0), *(random.choice(len(right), 5, replace=False) for _ in range(70))]
    S, R = of_rows(random, left, len(right)), of_rows(random, right, width)
    assert set(lengths) <= set(np.diff((S @ R).indptr))
    sizes = np.resize([3, 0, 70, 1, 300, 700], len(left))
    masks = [np.r_[7, random.choice(columns, n, replace=False)][: n or 0] for n in sizes]
    return S, R, of_rows(random, list(map(np.unique, masks)), width)


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_rows_of_every_tier(engine):
    S, R, M = factors_for_every_tier()
    A, B = gf.csr(S), gf.csr(R)
    assert_same_matrix(A.with_values(A.data * 2) @ B, 2 * S @ R)  # the pattern, and then a plan
    assert_same_matrix(A @ B, S @ R)
    for mask in (M, M[::-1]):
        assert_same_matrix((A @ B).multiply(gf.csr(mask)), (S @ R).sorted_indices().multiply(mask))


@on("cpu")
@pytest.mark.parametrize("dtype", [None, "bool", "int64", "float64", "complex128"])
def test_the_gpus_kernels_compile(engine, dtype, monkeypatch, tmp_path):
    """NVRTC needs no device. Those for the pattern do not depend on the dtype."""
    device, S, routines = engine._backend._runtime.device, T(4), []
    monkeypatch.setattr(device, "start", lambda *given: routines.extend(given))
    monkeypatch.setattr(device, "processors", 1, raising=False)
    rows = LocalRows(S.indptr, S.indices, dtype and S.data.astype(dtype))
    factors = alone(rows, rows, 4)
    if dtype:
        routines += gpu.value_kernels(device, factors, rows, int, np.zeros(2, np.int64))
    else:
        state = gpu.count_columns(device, factors, 100)[2]
        gpu.fill(device, factors, rows, state, None)
    assert len(routines) >= 2
    for routine in routines:
        compile_as_cuda(routine.code, tmp_path)


@on("reference")
@pytest.mark.parametrize("name", ["product", "sum", "transposed sum"])
def test_a_steps_matrix_may_first_be_needed_in_an_inner_loop(engine, name):
    S, x = T(6), np.arange(6.0)
    A = gf.csr(S)

    def step(u, A, loop):
        M = (u.max() * A) @ A if name == "product" else u.max() * A + A[::-1]

        def times(v):
            return abs(M.T if name == "transposed sum" else M) @ v

        return times(loop(times, u, steps=2))

    expected = step(x, S, lambda times, u, steps: times(times(u)))
    assert_same(gf.loop(lambda u: step(u, A, gf.loop), x, steps=1), expected)


@on("reference")
def test_a_product_is_not_formed_for_being_an_operand(engine, pattern_jobs):
    A = gf.csr(T(6))
    square = A @ A
    assert_same_matrix(A.multiply(square), T(6).multiply(T(6) @ T(6)))
    assert pattern_jobs["product"] == 1 and "pending" in repr(square)
