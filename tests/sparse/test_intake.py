"""The way of a SciPy matrix from a call to the device: checked in runs, and copied or borrowed."""

import gc
import subprocess
import sys
import weakref
from itertools import product

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.linalg import trace_cache
from gpuflow.sparse.constructors import borrowed_csr
from gpuflow_workers.contract import canonical
from gpuflow_workers.support import threaded
from tests.conftest import on
from tests.helpers import T, assert_same, total

SOLVERS = {
    "cg": lambda *args, **options: gf.linalg.cg(*args, rtol=1e-12, **options)[0],
    "lsqr": lambda *args, **options: gf.linalg.lsqr(*args, atol=0, btol=1e-13, **options).x,
    "solve": lambda *args, **options: gf.solve(*args, rtol=1e-12, **options),
}


@pytest.fixture(params=[threaded.RUN_BYTES, 64], ids=["one run", "threads"])
def runs(request, monkeypatch):
    monkeypatch.setattr(threaded, "RUN_BYTES", request.param)
    with dask.config.set({"gpuflow.cpu.threads": 2}):
        yield


@pytest.fixture
def by_kernel(monkeypatch):
    monkeypatch.setattr(canonical, "WORTH_A_KERNEL", 0)


@pytest.fixture
def checks(runs, by_kernel, device):
    with gf.Engine(device=device):
        yield


def ragged():
    """It has empty rows, the first and the last too, and rows that rise into the next."""
    rows = [[], [0, 2, 5], [5], [], [], [0, 1], [3, 4], [1, 2, 3, 4], [0], []]
    indptr = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    indices = np.array([column for row in rows for column in row], np.int32)
    return sparse.csr_array((np.arange(1.0, len(indices) + 1), indices, indptr), shape=(10, 6))


def arrays_of(matrix):
    return matrix.data, matrix.indices, matrix.indptr


def contents(matrix):
    return [(array.dtype, array.tobytes()) for array in arrays_of(matrix)]


def borrowed(source):
    return borrowed_csr(source).to_scipy()


def outcome(take, source):
    before = contents(source)
    try:
        result = contents(take(source))
    except gf.InputError as error:
        result = str(error)
    assert contents(source) == before
    return result


def assert_as_by_scipy(source):
    """SciPy checks and repairs whatever is not found sound."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(canonical, "_is_sound", lambda matrix: False)
        expected = outcome(canonical.canonical, source)
    assert outcome(canonical.canonical, source) == expected
    assert outcome(borrowed, source) == expected


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("data", [np.nan, np.inf, -np.inf, 1.7e308]),
        ("indices", [-(2**31), -1, 0, 2, 5, 6, 2**31 - 1]),
        ("indptr", [-(2**31), -1, 0, 4, 7, 13, 14, 2**31 - 1]),
    ],
)
def test_any_one_wrong_number_ends_as_scipy_has_it(checks, name, values):
    for place, value in product(range(len(getattr(ragged(), name))), values):
        source = ragged()
        assert source.has_canonical_format  # which SciPy now remembers
        getattr(source, name)[place] = value
        assert_as_by_scipy(source)


def _read_only(array):
    array.flags.writeable = False
    return array


def _unaligned(array):
    return np.frombuffer(b" " + array.tobytes(), array.dtype, offset=1)


ODD_ARRAYS = {
    "wide": lambda array: array.astype(complex if array.dtype.kind == "f" else np.int64),
    "narrow": lambda array: array.astype(np.int8),
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "strided": lambda array: np.repeat(array, 2)[::2],
    "backwards": lambda array: array[::-1].copy()[::-1],
    "read-only": _read_only,
    "unaligned": _unaligned,
    "long": lambda array: np.append(array, array[-1:]),
    "short": lambda array: array[:-1],
}


@pytest.mark.parametrize("how", ODD_ARRAYS)
def test_odd_arrays_end_as_scipy_has_them(checks, how):
    for names in (["data"], ["indices"], ["indptr"], ["data", "indices"], ["indices", "indptr"]):
        source = ragged()
        for name in names:
            setattr(source, name, ODD_ARRAYS[how](getattr(source, name)))
        assert_as_by_scipy(source)


@pytest.mark.parametrize("name", ["indices", "indptr"])
@pytest.mark.parametrize("error", [2**32, -(2**32)])
def test_a_wide_index_does_not_wrap_into_range(checks, name, error):
    source = ragged()
    source.indices, source.indptr = source.indices.astype(np.int64), source.indptr.astype(np.int64)
    getattr(source, name)[3] += error
    assert "must be" in outcome(borrowed, source)
    assert_as_by_scipy(source)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "complex128"])
def test_a_kernel_passes_a_sound_matrix_and_finds_a_fault_in_any_block(
    by_kernel, device, monkeypatch, dtype
):
    source = sparse.vstack([T(5000), np.ones((1, 5000)), T(5000)], "csr").astype(dtype)
    with gf.Engine(device=device) as engine:
        for at in (0, 14_999, 20_001, source.nnz - 2):
            faulty = source.copy()
            faulty.indices[at + 1] = faulty.indices[at]
            assert_as_by_scipy(faulty)
            if faulty.dtype.kind in "fc":
                faulty = source.copy()
                faulty.data[at] = complex(0, np.inf) if faulty.dtype.kind == "c" else np.nan
                assert "the matrix has" in outcome(borrowed, faulty)
        assert all(job["state"] == "done" for job in engine.stats().jobs)
        monkeypatch.delattr(canonical, "_is_sound")
        x = np.arange(5000) % 3
        assert_same((borrowed_csr(source) @ x).compute(), source @ x)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("copy", [True, False])
def test_a_sound_matrix_needs_no_repair_and_is_copied_only_if_asked(runs, monkeypatch, kind, copy):
    monkeypatch.delattr(canonical, "_repaired")
    source = kind(ragged())
    rows = canonical.canonical(source, copy=copy)
    assert contents(rows) == contents(source)
    assert list(map(np.shares_memory, arrays_of(rows), arrays_of(source))) == [not copy] * 3


@on("reference", "cpu", "cpu-2", "cuda")
def test_a_matrix_keeps_the_values_of_its_call(engine):
    source = T(9)
    A = gf.csr(source)
    source.data[:] = 0
    assert_same((A @ np.ones(9)).compute(), T(9) @ np.ones(9))


@on("reference", "cpu", "cuda")
@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_writes_nothing_to_a_borrowed_matrix_and_keeps_none_of_it(engine, by_kernel, name):
    source, b = T(9), np.ones(9)
    source.data = _read_only(source.data.copy())
    before, values = contents(source), weakref.ref(source.data)
    x = SOLVERS[name](source, gf.sync_in(b))
    assert contents(source) == before
    del source
    gc.collect()
    assert values() is None
    assert np.allclose(T(9) @ x.compute(), b)


@on("reference", "cpu", "cuda")
@pytest.mark.parametrize("name", SOLVERS)
def test_a_callback_that_changes_the_matrix_does_not_reach_the_solve(engine, name):
    source, b = T(9), np.arange(9.0)
    x = SOLVERS[name](source, b, callback=lambda x: source.data.fill(1))
    assert np.allclose(T(9) @ x, b)


@on("reference", "cpu", "cuda")
def test_a_solver_inside_a_loop_keeps_the_values_of_its_call(engine):
    source, b = T(9), np.arange(9.0)
    x = gf.loop(lambda x: SOLVERS["cg"](source, x), b, steps=2)
    source.data[:] = 1
    assert np.allclose(T(9) @ (T(9) @ x.compute()), b)


@on("cpu", "cpu-2", "cuda")
def test_new_values_are_seen_and_nothing_is_traced_or_compiled_again(engine, monkeypatch):
    source, b = T(9), np.arange(9.0)
    x = SOLVERS["cg"](source, b)
    loaded = total(engine, "kernels_compiled") + total(engine, "kernels_from_disk")
    monkeypatch.delattr(trace_cache, "_trace")
    source.data *= 2
    assert_same(SOLVERS["cg"](source, b), x / 2)
    assert total(engine, "kernels_compiled") + total(engine, "kernels_from_disk") == loaded


@on("cpu", "cuda")
def test_a_solver_words_a_bad_matrix_as_the_constructor_does(engine):
    source = T(9)
    source.data[4] = np.nan
    with pytest.raises(gf.InputError, match="the matrix has nan at row 1, column 2"):
        gf.linalg.cg(source, np.ones(9))


def test_a_matrix_that_travels_in_stripes_arrives_whole(device):
    source = T(700_000)
    source.data *= np.arange(source.nnz) % 1000
    x = np.arange(source.shape[0]) % 7.0
    assert np.array_equal(gf.CSRCache(source, device=device).matvec(x), source @ x)
    with gf.Engine(device=device):
        for take in (gf.csr, borrowed_csr):
            assert np.array_equal((take(source) @ x).compute(), source @ x)


def test_the_import_leaves_out_what_a_solve_does_not_need():
    script = """if True:
        import sys, gpuflow as gf
        slow = {"scipy.linalg", "scipy.io", "fsspec", "pandas", "distributed", "dask.array"}
        assert not slow & set(sys.modules), slow & set(sys.modules)
        for package in (gf, gf.linalg):
            assert set(package.__all__) <= set(dir(package)) and not hasattr(package, "missing")
            assert all(getattr(package, name) for name in package.__all__)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
