"""How rows are split and relabelled, and how their halos travel."""

import re

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.compiler import compile_program
from gpuflow.compiler.generalize import Form
from gpuflow.ir.program import Program
from gpuflow.sparse.matrix import as_sparse
from gpuflow_workers.contract.analyses import Partition, PatternType
from gpuflow_workers.contract.ir import PATTERN, Equation, Layout, Var
from gpuflow_workers.contract.ops.products import PLAIN_CSR, Product
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.runtime.executor import Executor
from gpuflow_workers.transports.shared import SharedTransport
from tests.conftest import DISTRIBUTED, on, threaded_cluster
from tests.helpers import T, assert_same, explained, partition_of, random_matrix, sample
from tests.workers.sparse.products import in_format


def from_gallery(name):
    with gf.Engine(device="reference"):
        return gf.gallery.by_name(name).to_scipy()


def shuffled(host):
    order = np.random.default_rng(0).permutation(host.shape[0])
    return host[order][:, order]


def halos_of(matrix):
    partition_of(matrix)
    return as_sparse(matrix).pattern.data.prepared.halo


def relabelled(host, method):
    with dask.config.set({"gpuflow.relabel": method}):
        return gf.csr(host)


@on(*DISTRIBUTED, long=["cpu-2"])
@pytest.mark.parametrize("method", ["auto", "rcm"])
@pytest.mark.parametrize("name", ["mesh2d:20000", "diffusion3d:24"])
def test_a_shuffled_mesh_gets_a_small_halo_and_keeps_the_users_order(engine, name, method):
    ordered = from_gallery(name) + sparse.eye_array(from_gallery(name).shape[0])
    host, well_ordered = shuffled(ordered), gf.csr(ordered)
    A, b = relabelled(host, method), np.arange(host.shape[0], dtype=float)
    assert partition_of(well_ordered).rows.order is None
    assert halos_of(A).total <= 2 * halos_of(well_ordered).total
    x, info = gf.linalg.cg(A, gf.sync_in(b), rtol=1e-10, M="jacobi")
    assert info == 0
    assert_same(host @ x.compute(), b, digits=8)
    assert_same(x.to_dask().compute(scheduler=engine._backend.client), x.compute())
    assert_same((A @ x - gf.arange(len(b)))[7].compute(), 0.0, digits=4)
    assert (A.to_scipy() != host).nnz == 0


@on("cpu-3", "cuda-nccl-3")
@pytest.mark.parametrize("method", ["rcm", "metis", "degree"])
def test_every_order_is_invisible(engine, capsys, method):
    random = np.random.default_rng(1)
    host = random_matrix(random, 1500, 1500)
    A, X = relabelled(host, method), sample(random, (1500, 2), "float64")
    Y = (A @ X).persist()
    assert f"relabelled by {method}" in explained(capsys, A @ Y)
    assert_same((A.T @ Y).compute(), host.T @ (host @ X))
    del A
    assert_same(gf.shift(Y, 1, periodic=True).compute(), np.roll(host @ X, 1, axis=0))


@on("cpu-3")
def test_a_graph_goes_by_degree_and_one_dense_row_does_not_spoil_a_mesh(engine):
    graph = from_gallery("rmat:13")
    assert partition_of(gf.csr(graph)).rows.order is None  # its hubs are spread already
    hubs_first = np.argsort(-np.diff(graph.indptr))
    graph = graph[hubs_first][:, hubs_first]
    dealt, plain = (relabelled(graph, method) for method in ("auto", "none"))
    assert partition_of(dealt).rows.order.method == "degree"
    assert partition_of(plain).rows.order is None
    assert max(halos_of(dealt).sizes) < 0.7 * max(halos_of(plain).sizes)
    mesh = from_gallery("poisson2d:60")
    bordered = sparse.block_array([[mesh, np.ones((3600, 1))], [None, [[1]]]], format="csr")
    assert halos_of(relabelled(shuffled(bordered), "rcm")).total < 500


@on("cpu-2")
def test_related_matrices_share_one_relabelling(engine, capsys):
    host = shuffled(from_gallery("poisson2d:50"))
    mass, K = gf.csr(sparse.eye_array(2500)), gf.csr(host)
    x = gf.loop(lambda x: (mass + 0.1 * K.T) @ (K @ x), np.ones(2500), steps=2)
    before, inside = explained(capsys, x).split("loop,")
    assert "unpack(" in before and "unpack(" not in inside and "move(" not in inside
    step = (sparse.eye_array(2500) + 0.1 * host.T) @ host
    assert_same(x.compute(), step @ (step @ np.ones(2500)))


@on(*DISTRIBUTED)
@pytest.mark.parametrize(
    ("density", "how"), [(None, "in runs"), (0.001, "packed"), (0.03, "all-gathered")]
)
def test_how_a_halo_is_sent(engine, capsys, density, how):
    random = np.random.default_rng(2)
    host = sparse.random_array((400, 400), density=density, rng=random) if density else T(400)
    if how == "all-gathered":
        host = host @ sparse.diags_array(np.arange(400) % 10 != 5, dtype=float)
    X = sample(random, (400, 3), "float64")
    plan = explained(capsys, gf.csr(host) @ X)
    assert f"), {how}\n" in plan and ("= pack(" in plan) == (how == "packed")
    assert_same((gf.csr(host) @ X).compute(), host @ X)
    assert_same(in_format(host, X), host @ X)


@on(*DISTRIBUTED, "cpu-comms", "cuda-comms")
@pytest.mark.parametrize("name", ["poisson2d:111", "mesh2d:9000"])
def test_interior_rows_are_multiplied_while_the_halo_travels(engine, capsys, name):
    host = from_gallery(name) / 16
    A, start = gf.csr(host), sample(np.random.default_rng(3), (host.shape[0], 5), "float64")

    def step(state, A=A):
        X = state[0] - A @ state[0]
        return X, state[1] + (X * X).sum(axis=0), state[2] + abs(X).max()

    state = (start, np.zeros(5), 0.0)
    end = gf.loop(step, state, steps=7)
    inside = explained(capsys, end).split("loop,")[1]
    halo = re.search(r"exchange on stream (\d).*\n.* = exchange\(", inside)[1]
    assert re.search(r"kernel on stream (\d).* starts while its halo travels", inside)[1] != halo
    for _ in range(7):
        state = step(state, host)
    for pair in zip(gf.sync_out(*end), state, strict=True):
        assert_same(*pair)


def test_the_fused_kernel_runs_on_the_interior_before_the_halo_is_awaited(monkeypatch):
    events, launch, finish = {}, Executor._launch, SharedTransport.finish

    def launching(self, routines, *rest):
        events.setdefault(self._gang.rank, []).extend("kernel" for _ in routines)
        launch(self, routines, *rest)

    def finishing(self, stream):
        events.setdefault(self._gang.rank, []).append("halo")
        finish(self, stream)

    monkeypatch.setattr(Executor, "_launch", launching)
    monkeypatch.setattr(SharedTransport, "finish", finishing)
    with (
        threaded_cluster(2) as client,
        gf.Engine(client, device="cpu"),
    ):
        partition_of(A := gf.csr(T(5000)))
        events.clear()  # planning the halo is an exchange too
        assert (A @ np.ones(5000)).compute().sum() == 2
    # The first exchange is the ranks' vote that all are ready.
    assert events == {rank: ["halo", "kernel", "halo", "kernel"] for rank in (0, 1)}


@on("cpu-2", "cuda-nccl")
def test_independent_reductions_share_one_exchange(engine, capsys):
    A, start = gf.csr(T(5000)), np.cos(np.arange(5000.0))

    def step(x, A=A):
        y = A @ x
        return (x @ x) / (x @ y) * y / abs(A @ y).max()

    x = gf.loop(step, start, steps=3)
    exchanges = explained(capsys, x).split("loop,")[1].split("exchange on")[1:]
    assert [exchange.count("gather(") for exchange in exchanges] == [0, 0, 3]
    assert_same(x.compute(), step(step(step(start, T(5000)), T(5000)), T(5000)))


@pytest.mark.parametrize("format", ["auto", PLAIN_CSR])
def test_a_plan_counts_past_two_to_the_31(format):
    rows, float64 = Split((2**30,) * 3), np.dtype(float)
    partition = Partition(rows, rows, entries := Split((2**32,) * 3), "in runs")
    A = Var(0, (rows.total,) * 2, PATTERN)
    values = Var(1, (entries.total,), float64, Layout(0, entries))
    x, y = (Var(number, (rows.total,), float64) for number in (2, 3))
    program = Program((A, values, x), (Equation(Product(format), (A, values, x), (y,)),), (y,))
    form = Form(program, {0: PatternType(0, partition, partition)}, 3)
    plan = compile_program(*form.generalized()).at(form.sizes)
    assert plan.outputs[0].rows(2) == slice(2**31, 3_221_225_472)
    assert plan.outputs[0].nbytes(2) == 2**33
