"""Kernels that walk their row of a matrix in `gf.launch`."""

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.split import Block, Cyclic, GBlock
from gpuflow_workers.contract.ops.transfers import Exchange, Move
from gpuflow_workers.contract.plan import Repeat, Segment, loops_of, steps_of
from gpuflow_workers.language.analysis import with_types
from gpuflow_workers.language.proofs import ArgumentFacts, prove
from gpuflow_workers.language.types import ROW, ArrayOf, MatrixOf
from tests.compiler.plans import planned
from tests.conftest import DISTRIBUTED, PARTITIONS, on, threaded_cluster
from tests.helpers import T, partition_of, random_matrix
from tests.workers.language.running import compile_as_cuda, kernel_of


@gf.kernel
def weighed(A, row, X, k):
    total = 0.0
    for j, a in A.row(row):
        total += a * X[j, k]
    return total


@gf.kernel
def survey(i, A, x, X, whole, y, trail):
    """Both results depend on the order of the entries."""
    for j, a in A.row(i):
        if j % 7 == 3:
            continue
        y[i] = y[i] / 3 + a * x[j] + whole[j - 1]
        trail[i] = (31 * trail[i] + j + A.shape[1] + len(x)) % 1_000_003
        if a > 0.9:
            break
    for k in range(X.shape[1]):
        y[i] = y[i] / 3 + weighed(A, i, X, k)


@gf.kernel
def diffuse(i, A, x, y):
    for j, a in A.row(i):
        y[i] += a * (x[j] - x[i]) / (1 + abs(j - i))


def in_python(kernel, *arguments, out):
    out = [x.copy() for x in out]
    for i in range(len(out[0])):
        kernel(i, *arguments, *out)
    return out


def matrix_in(host, layout, workers):
    last = [0] * (workers - 1)
    splits = {
        "cyclic": Cyclic(3),
        "apart": (Cyclic(2), Block()),
        "empty ranks": (GBlock([*last, host.shape[0]]), GBlock([host.shape[1], *last])),
    }
    with dask.config.set({"gpuflow.relabel": "rcm" if layout == "relabelled" else "none"}):
        return gf.csr(host, split=splits.get(layout))


def assert_surveys(A, host):
    random, (rows, columns) = np.random.default_rng(1), host.shape
    arrays = random.random(columns), random.random((columns, 2)), random.random(columns)
    out = random.random(rows), np.arange(rows)
    results = gf.sync_out(*gf.launch(survey, A, *arrays, out=out))
    for result, expected in zip(results, in_python(survey, host, *arrays, out=out), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@on(*PARTITIONS)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("plain", (90, 90)),
        ("cyclic", (90, 90)),
        ("relabelled", (90, 90)),
        ("empty ranks", (90, 70)),
        ("apart", (70, 90)),
    ],
)
def test_a_walk_gives_pythons_bits_on_any_split(engine, layout, shape):
    host = random_matrix(np.random.default_rng(0), *shape)
    assert not np.diff(host.indptr).all()
    A = matrix_in(host, layout, engine.workers)
    assert_surveys(A, host)
    if engine.workers > 1:
        assert bool(partition_of(A).columns.order) == (layout in ("cyclic", "relabelled"))


@on(*DISTRIBUTED)
def test_every_kind_of_halo_names_its_columns(engine):
    random, n = np.random.default_rng(0), 90
    hosts = {
        "": sparse.eye_array(n, format="csr") / 2,
        "in runs": T(n) / 4,
        "packed": sparse.csr_array((random.random(n), (range(n), np.arange(n)[::-1] // 4 * 4))),
        "all-gathered": sparse.csr_array(random.random((n, n)) * (np.arange(n) % 29 != 5)),
    }
    for kind, host in hosts.items():
        assert_surveys(A := gf.csr(host, split=Block()), host)
        assert partition_of(A).halo == kind


@pytest.mark.parametrize("layout", ["relabelled", "apart"])
def test_a_walk_in_a_loop_has_traced_values(engine, layout):
    host = random_matrix(np.random.default_rng(0), 90, 90) / 8
    A = matrix_in(host, layout, engine.workers)

    def step(state):
        x, values = state
        return gf.launch(diffuse, A.with_values(values), x, out=x), values * 0.75

    x = np.linspace(0, 1, 90)
    result, _ = gf.loop(step, (x, A.data), steps=40)
    for _ in range(40):
        (x,), host = in_python(diffuse, host, x, out=[x]), host * 0.75
    np.testing.assert_array_equal(result.compute(), x)


@on("reference", "cpu", "cuda")
def test_sums_scipys_matrices_and_one_with_no_entries_are_walked_as_they_would_be_stored(engine):
    twice = sparse.coo_array((np.uint8([200, 7, 100]), ([0, 0, 0], [2, 1, 2])), (3, 3))
    x, A = np.array([1.0, 3, 4]), gf.csr(twice)
    for matrix, host, first in [
        (twice, twice, 7 + 300),
        (2 * A + A.T, 2 * A.to_scipy() + A.to_scipy().T, 14 + 600),
        (gf.csr(sparse.csr_array((3, 3))), sparse.csr_array((3, 3)), 0),
    ]:
        (expected,) = in_python(diffuse, host, x, out=[0 * x])
        assert expected[0] == first
        assert np.array_equal(gf.launch(diffuse, matrix, x, out=0 * x).compute(), expected)


def transfers(block):
    ops = (equation.op for step in steps_of(block) for equation in step.equations)
    return [op for op in ops if isinstance(op, Exchange | Move)]


@on("cpu-2", "cuda-nccl")
def test_a_replayed_walk_exchanges_only_its_halo(engine):
    A = gf.csr(T(3000))
    x = gf.loop(lambda x: gf.launch(diffuse, A, x, out=x), gf.random(3000), steps=9)
    plan, sizes = planned(x)
    (loop,) = loops_of(plan.body)
    (halo,) = transfers(plan.body)
    assert loop.is_replayable(True) and transfers(loop.body) == [halo] and halo.is_halo
    assert sizes.analysed[halo.via].received.sizes == (1, 1)


@on("cpu-2", "cuda-nccl")
def test_a_constant_that_is_read_whole_moves_once_before_the_loop(engine):
    backwards = kernel_of("i, table, y", "y[i] += table[-1 - i]")
    table = (gf.arange(3000.0) * 2).persist()
    y = gf.loop(lambda y: gf.launch(backwards, table, out=y), gf.zeros(3000), steps=3)
    before, loop, *after = planned(y).plan.body
    assert isinstance(before, Segment) and isinstance(loop, Repeat)
    assert transfers([before]) == [Move()] and not transfers([loop, *after])
    assert np.array_equal(y.compute(), 6 * np.arange(3000.0)[::-1])


def test_a_column_is_checked_only_against_an_array_that_is_too_short(engine):
    look_up = kernel_of("i, A, x, y", "for j, _ in A.row(i):", "    y[i] = x[j]")
    typed = with_types(look_up._ir, (ROW, MatrixOf(np.dtype(float)), *[ArrayOf(float, 1)] * 2))
    for length, checks in ((40, 0), (39, 1)):
        shapes = ((1,), (40, 40)), ((2,), (length,)), ((3,), (40,))
        assert len(prove(typed, ArgumentFacts(40, shapes=shapes)).checks) == checks
    with pytest.raises(IndexError, match="index 39"):
        gf.launch(look_up, T(40), np.zeros(39), out=np.zeros(40)).compute()
    longer = gf.launch(look_up, T(40), np.arange(50.0), out=np.zeros(40))
    assert longer.compute().tolist() == [*range(1, 40), 39]


@on("reference")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("for j, a in A.row(i + 1): pass", "only its own row"),
        ("for k, b in A.row(j): pass", "only its own row"),
        ("i = 0", "only its own row"),
        ("for k, b in x.row(i): pass", "only a matrix given to gf.launch has"),
        ("for entry in A.row(i): pass", "or two over a matrix's row"),
        ("y[i] = A[i, j]", "cannot index a sparse matrix of float64"),
        ("y[j] = a", "only its row i can be used"),
        ("x[j] = a", "x of f is immutable"),
    ],
)
def test_what_a_worker_could_not_do_is_refused_with_its_line(engine, line, cause):
    lines = "for _ in range(2):", "  for j, a in A.row(i):", f"    {line}"
    with pytest.raises(gf.InputError, match=cause) as caught:
        gf.launch(kernel_of("i, A, x, y", *lines), T(4), np.zeros(4), out=np.zeros(4))
    assert (lines[1].strip() if line == "i = 0" else line) in str(caught.value)


@on("reference")
def test_a_launch_takes_one_matrix_with_the_rows_of_out(engine):
    with pytest.raises(gf.InputError, match="A of diffuse has 4 rows, but out= has 5"):
        gf.launch(diffuse, T(4), np.zeros(4), out=np.zeros(5))
    with pytest.raises(gf.InputError, match="A of diffuse and x of diffuse are both matrices"):
        gf.launch(diffuse, T(4), T(4), out=np.zeros(4))


def test_the_cuda_of_walks_compiles(tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    host = random_matrix(np.random.default_rng(0), 90, 90)
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu"):
        assert_surveys(matrix_in(host, "cyclic", 2), host)
        x, A = np.ones(90, complex), gf.csr(sparse.eye_array(90) * 1j)
        assert np.array_equal(gf.launch(diffuse, A, x, out=x).compute(), x)
        device = client.cluster.workers[0].plugins["gpuflow"].runtimes["cpu"].device
        codes = [code for code in device._functions if ".places[" in "".join(code.helpers)]
    assert len(codes) == 2
    for code in codes:
        compile_as_cuda(code, tmp_path)
