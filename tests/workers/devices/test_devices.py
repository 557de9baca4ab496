import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import psutil
import pytest
from scipy import special

import gpuflow as gf
from gpuflow_workers.codegen.ctext.source import Grid
from gpuflow_workers.contract.ops.ufuncs import ARITY, UFUNCS
from gpuflow_workers.devices import cpu
from gpuflow_workers.devices.compilers import CUDACompiler
from gpuflow_workers.sparse import formats
from gpuflow_workers.sparse.formats.plain import longest_row
from tests.compiler.test_random_graphs import RandomProgram
from tests.conftest import GPU_FORMATS, on, threaded_cluster
from tests.helpers import T, random_matrix, total
from tests.steps import WANDERING, WEIGHTS, wander, wanderers
from tests.test_row_wise import relax
from tests.workers.sparse.products import as_it_lies, in_format, refilled
from tests.workers.sparse.test_products import FORMATS, bordered, case_of

MET_BY_CAPABILITY = {"75": set(), "80": set(), "90": set(), "100": set()}


@on("cpu-sliced")
def test_the_generated_cuda_compiles(engine, tmp_path):
    """The CPU runs the GPU's formats, so its kernels are the GPU's. NVRTC needs no device."""
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    gf.linalg.cg(gf.gallery.mesh2d(500), np.arange(500), M="jacobi")
    gf.pagerank(gf.gallery.rmat(11))
    grid = gf.gallery.diffusion3d(13)
    gf.loop(lambda X: grid @ X, np.ones((13**3, 2), complex), steps=2).compute()
    for seed in range(4):
        RandomProgram(seed, 1, split=True).results()
    for dtype in map(np.dtype, ("bool", "int32", "int64", "f4", "f8", "c8", "c16")):
        x = gf.sync_in(np.ones(2, dtype), split=gf.split.Block())
        ufuncs = [getattr(np, n) for n, kind in UFUNCS if kind == dtype.kind and n not in ARITY]
        gf.sync_out(x.max(), x.min(), gf.csr([[1, 2]]) @ x, *(f(*[x] * f.nin) for f in ufuncs))

    assert {Grid.CROWDED, Grid.WHOLE} <= {
        code.grid for code in engine._backend._runtime.device._functions
    }
    assert compile_as_cuda(engine._backend._runtime, tmp_path) > 50


@on("cpu-sliced")
def test_the_cuda_of_semirings_and_refills_compiles(engine, tmp_path, monkeypatch):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    monkeypatch.setattr(formats, "_FEWEST_HYBRID", 0)
    for name in FORMATS:
        host = case_of(name, engine)
        refilled(host, np.ones(host.shape[1]), add=np.minimum, multiply=np.add).compute()
    long = bordered(np.random.default_rng(0), 300)
    for dtype, add in [("?", np.logical_or), ("i4", np.maximum), ("f4", np.fmin), ("c16", np.add)]:
        x = np.ones((307, 2), dtype)
        A = gf.csr(long.astype(dtype))
        gf.sync_out(as_it_lies(A, x, add=add), A.diagonal(), A.sum(1), A.sum(0))
        in_format(A, x, add=add).compute()
    gf.csr(long).with_values(gf.random(long.nnz)).T.sum(1).compute()
    longest_row(long.indptr, engine._backend._runtime.device)
    assert compile_as_cuda(engine._backend._runtime, tmp_path) > 30


@on("cpu-sliced")
def test_the_cuda_of_scatters_and_index_maps_compiles(engine, tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    ids = np.arange(2000)[::-3]
    for dtype in map(np.dtype, ("bool", "int32", "int64", "f4", "f8", "c8", "c16")):
        x = gf.sync_in(np.ones(2000, dtype))
        at, items = x.at[ids], x[: len(ids)]
        gf.sync_out(at.add(items), *([] if dtype.kind == "c" else [at.min(items), at.max(items)]))
    X = gf.random((2000, 6))
    gf.loop(lambda X: X.at[ids].add(X[ids]).at[1::2].set(X[::-2]), X, steps=1).compute()
    gf.sync_out(X.reshape(3000, 4), X.ravel(), gf.shift(X, 3), gf.shift(X, -1, periodic=True))
    runtime = engine._backend._runtime
    assert any("ATOMIC_MAX" in code.body for code in runtime.device._functions)
    assert compile_as_cuda(runtime, tmp_path) > 30


def test_the_cuda_of_several_ranks_compiles(tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    with (
        dask.config.set(GPU_FORMATS),
        threaded_cluster(2) as client,
        gf.Engine(client, device="cpu"),
    ):
        A, X = gf.gallery.mesh2d(5000), gf.random((5000, 20), split=gf.split.Cyclic())
        gf.sync_out(
            (A @ X[:, 0]).sum(), A @ gf.shift(X, -2), gf.gallery.rmat(11) @ gf.zeros((2048, 3))
        )
        x, ids = X[:, 0] + gf.arange(5000), np.arange(5000)[::-3]
        gf.sync_out(x[ids], x.at[ids].add(1.0), in_format(A, x), x[::-2], x.reshape(50, 100))
        kinds = (gf.arange(5000).astype(dtype) for dtype in ("?", "i4", "f4", "f8", "c16"))
        gf.sync_out(*(each[gf.sync_in(7)] for each in kinds))
        runtime = client.cluster.workers[0].plugins["gpuflow"].runtimes["cpu"]
        for word in ("MOVE_GROUP", "merge_bits"):
            assert any(word in code.body for code in runtime.device._functions)
        assert compile_as_cuda(runtime, tmp_path) > 10


def test_the_cuda_of_scans_and_factorizations_compiles(tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu"):
        x = gf.sync_in(np.tile(np.eye(5), (2000, 1, 1)))
        z = x.astype(np.complex64)
        gf.sync_out(
            [(np.linalg.inv(each), *np.linalg.qr(each), each.cumsum(0)) for each in (x, z)],
            (x[:, 0, 0] > 0).cumsum(),
        )
        runtime = client.cluster.workers[0].plugins["gpuflow"].runtimes["cpu"]
        assert {"solve", "qr", "scan"} <= {code.name for code in runtime.device._functions}
        assert compile_as_cuda(runtime, tmp_path) > 10


@on("cpu-sliced")
def test_the_cuda_of_sweeps_by_lines_compiles(engine, tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    A = gf.csr(random_matrix(np.random.default_rng(0), 5000, 5000, skewed=True))
    for dtype in ("int32", "complex64"):
        X, grid = gf.ones((5000, 40), dtype).persist(), gf.ones((30, 20, 600), dtype).persist()
        sums = [x.sum(axis) for x in (X, grid) for axis in (None, 0, 1, -1)]
        gf.sync_out(sums, A @ X, X.T @ X, X - X.prod(1)[:, None], grid.at[3].set(grid[4]))
    M = gf.random((40, 50, 50))
    gf.sync_out(
        np.linalg.slogdet(M), np.linalg.cholesky(M @ M.mT), special.ndtri(M) + special.psi(M)
    )
    gf.sync_out(
        np.linalg.solve(M, M), np.searchsorted(M[0, 0], M), special.psi(special.j0(M.astype("f4")))
    )
    runtime = engine._backend._runtime
    assert {"sum chunks", "put", "matmul"} <= {code.name for code in runtime.device._functions}
    assert compile_as_cuda(runtime, tmp_path) > 30


def compile_as_cuda(runtime, folder):
    """Returns how many kernels there were. Shared memory and BLAS are the CPU's alone."""

    def build(number, code, capability):
        compiler, target = CUDACompiler(capability), folder / f"{number}-sm_{capability}"
        compiler.compile(compiler.render(code), target)
        return target.read_bytes()[:4]

    codes = [c for c in runtime.device._functions if not re.search("Message|Gemm", c.body)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = [pool.submit(build, *each) for each in spread_over_gpus(codes)]
        assert {done.result() for done in builds} == {b"\x7fELF"}
    return len(codes)


def spread_over_gpus(codes):
    """Each kernel goes to one GPU, and to any other that has not met its grid or a macro of it."""
    for number, code in enumerate(sorted(codes, key=lambda code: len(code.body))):
        traits = {code.grid, *re.findall(r"\b[A-Z_]{4,}\b", " ".join([*code.helpers, code.body]))}
        for turn, (capability, met) in enumerate(MET_BY_CAPABILITY.items()):
            if turn == number % 4 or traits - met or os.environ.get("GPUFLOW_TEST_LONG"):
                met |= traits
                yield number, code, capability


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_come_from_disk_in_the_next_engine(device, tmp_path):
    counts = []
    for _ in range(2):
        with dask.config.set({"gpuflow.cache-directory": tmp_path}), gf.Engine(device=device) as e:
            assert (gf.csr(T(4)) @ np.ones(4)).compute().tolist() == [1, 0, 0, 1]
            counts.append((total(e, "kernels_compiled"), total(e, "kernels_from_disk")))
    assert counts[0][0] > 0 and counts[0][1] == 0 and counts[1] == counts[0][::-1]


def test_an_unusable_cache_folder_names_the_setting():
    setting = dask.config.set({"gpuflow.cache-directory": __file__})
    with setting, gf.Engine(device="cpu"), pytest.raises(gf.Error, match="cache-directory"):
        float(gf.sync_in(1) + 1)


def test_kernels_load_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(cpu, "_linked", cpu._linked.__wrapped__)
    with gf.Engine(device="cpu"):
        assert float(gf.sync_in(1) + 1) == 2


@pytest.mark.parametrize("threads", ["two", 1.5, 0, -1, 10**6])
def test_a_bad_number_of_threads_names_the_setting(threads):
    setting = dask.config.set({"gpuflow.cpu.threads": threads})
    with setting, pytest.raises(gf.InputError, match=r"gpuflow\.cpu\.threads must be"):
        gf.Engine(device="cpu")


@gf.kernel
def count_visit(i, visits):
    visits[i] += 1


def visiting(threads, launches=200):
    """A check of a plain kernel, with fixed shares, and a merged one, which hands out blocks."""
    visits, mergers = np.zeros((3, 40_000), int), [gf.KernelMerger(), gf.KernelMerger()]
    for merger, row in zip([*mergers, mergers[1]], visits, strict=True):
        merger.add(count_visit.over(len(row), row))
    with dask.config.set({"gpuflow.cpu.threads": threads}):
        for merger in mergers:
            merger.setup()
    return lambda: [m.compute() for m in mergers * launches] and (visits == launches).all()


def test_each_block_runs_once_with_more_threads_than_cores_and_several_callers():
    runs = [visiting(threads) for threads in (2, 3, 4 * os.cpu_count())]
    with ThreadPoolExecutor(len(runs)) as pool:
        assert all(pool.map(lambda run: run(), runs))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_a_team_of_its_own():
    assert visiting(3, launches=1)()
    run = visiting(3)
    if not (child := os.fork()):
        try:
            os._exit(0 if run() and psutil.Process().num_threads() == 3 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_number_of_threads_changes_no_bit():
    x, sums = np.random.default_rng(0).standard_normal(100_003), set()
    for threads in (1, 2, 5):
        with dask.config.set({"gpuflow.cpu.threads": threads}), gf.Engine(device="cpu"):
            sums.add(float(gf.sync_in(x).sum()))
    assert len(sums) == 1


def test_with_no_gpu_and_no_compiler_auto_warns_and_interprets():
    program = "import gpuflow as gf; print(gf.sync_out(gf.sync_in(2) * 3), gf.Engine(device='cpu'))"
    environment = os.environ | {"CC": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert run.stderr.count("gpuflow is using NumPy and SciPy") == 1
    assert "cannot use the cpu device: no C compiler" in run.stderr


@on("cpu")
def test_the_cuda_of_queues_launches_and_merged_kernels_compiles(engine, tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    units = wanderers(np.random.default_rng(0), 2000)
    done = gf.run_units(wander, units, WEIGHTS, 0.3, **WANDERING)
    x = gf.random(3000)
    gf.sync_out(done["left"], gf.launch(relax, x, 0.5, out=x), gf.random(2000).sum(), x.max())
    (gf.random((3000, 16))[:, : gf.sync_in(3)].T @ x).compute()
    runtime = engine._backend._runtime
    assert {code.grid for code in runtime.device._functions} >= set(Grid) - {
        Grid.CROWDED,
        Grid.WHOLE,
    }
    assert compile_as_cuda(runtime, tmp_path) > 4
