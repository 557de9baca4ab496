"""A solver that is traced once gives each call its own answer."""

import gc
import inspect
import sys
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.sparse import diags
from scipy.sparse.linalg import spsolve

import gpuflow as gf
from gpuflow.linalg import trace_cache
from gpuflow.linalg.stand_ins import Parts
from gpuflow_workers.support.lru import LRUCache
from tests.conftest import on
from tests.helpers import T, assert_same, total

N = 40


@on("reference", "cpu", "cpu-2", "cuda")
@pytest.mark.parametrize("name", ["cg", "minres", "bicgstab", "gmres"])
def test_new_arrays_and_matrices_are_not_traced_again(engine, name, monkeypatch):
    solver, host = getattr(gf.linalg, name), T(N) + T(N).power(2) / 4
    A = gf.csr(host)
    solver(A, gf.zeros(N) + 2, rtol=1e-11)
    monkeypatch.setattr(trace_cache, "_trace", Mock(side_effect=AssertionError))
    for scale, b in enumerate([np.arange(N) / 2, gf.zeros(N) + 3, np.broadcast_to(5.0, N)], 1):
        x, info = solver(A.with_values(scale * host.data), b, rtol=1e-11)
        assert info == 0
        assert_same(x, spsolve(scale * host.tocsc(), np.array(b)), digits=9)


@on("cpu")
def test_whatever_else_differs_is_heeded(engine):
    A, b = gf.csr(T(N)), np.ones(N)
    assert [gf.linalg.cg(A, b, maxiter=n)[1] for n in (2, 3, 2)] == [2, 3, 2]
    assert gf.linalg.cg(A, b, rtol=10)[1].iterations == 0
    assert gf.linalg.cg(A, b.astype(complex))[0].dtype == complex
    exact, _ = gf.linalg.cg(A, b)
    assert gf.linalg.cg(A, b, exact)[1].iterations == 0
    same = gf.sync_in(b)
    assert_same(gf.linalg.cg(A, same, same)[0], exact, digits=8)
    for scale in (2, 4):
        assert_same(gf.linalg.cg(scale * A, b)[0], exact / scale, digits=8)
    with pytest.raises(gf.InputError, match="maxiter must be a whole number"):
        gf.linalg.cg(A, b, maxiter=2.0)


@on("cpu")
def test_a_failed_call_keeps_nothing_alive(engine):
    A, references = gf.csr(T(N)), []
    for _ in range(2):
        b = np.full(N, np.nan)
        references.append(weakref.ref(b))
        with pytest.raises(gf.InputError, match="b has a NaN"):
            gf.linalg.cg(A, b)
    del b
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@on("cpu")
@pytest.mark.parametrize("name", ["cg", "minres", "bicgstab", "gmres"])
def test_numpy_arrays_besides_the_vectors_are_checked(engine, name):
    solver, A, b = getattr(gf.linalg, name), gf.csr(T(N)), np.ones(N)
    spoilt = T(N).toarray()
    spoilt[3, 3] = np.nan
    for matrix, options, cause in [
        (spoilt, {}, "row 3"),
        (A, {"M": spoilt}, "row 3"),
        (A, {"rtol": np.array(-1.0)}, "rtol must be 0 or more"),
        (A, {"atol": np.ones(2)}, "atol must be 0 or more"),
    ]:
        with pytest.raises(gf.InputError, match=cause):
            solver(matrix, b, **options)


@on("cpu", "cuda")
@pytest.mark.parametrize("name", ["cg", "minres", "bicgstab", "gmres"])
def test_new_tolerances_and_diagonals_are_not_traced_again(engine, name, monkeypatch):
    solver, b = getattr(gf.linalg, name), np.ones(N)
    A, host = gf.csr(T(N) + diags(np.arange(1.0, N + 1))), T(N) + diags(np.arange(N, 0.0, -1))
    solver(A, b, M="jacobi")
    monkeypatch.setattr(trace_cache, "_trace", Mock(side_effect=AssertionError))
    A = gf.csr(host)
    loose, tight = (solver(A, b, rtol=rtol, M="jacobi") for rtol in (1e-2, 1e-12))
    assert 1e-2 > loose[1].residual > 1e-12 > tight[1].residual
    assert_same(tight[0], spsolve(host.tocsc(), b), digits=9)
    assert solver(A, b, atol=100, maxiter=3, M=gf.linalg.jacobi(A))[1].iterations == 0


@on("cuda")
def test_a_cupy_right_hand_sides_answer_stays_on_the_device(engine):
    import cupy

    A, B = gf.csr(T(N)), np.arange(2.0 * N).reshape(N, 2)
    for b in (B[:, 0], B):
        before = total(engine, "bytes_out")
        answers = [gf.linalg.cg(A, scale * cupy.asarray(b), rtol=1e-12)[0] for scale in (1, 2, 3)]
        assert total(engine, "bytes_out") - before < b.nbytes
        for scale, x in enumerate(answers, 1):
            assert_same(x.get(), spsolve(T(N).tocsc(), scale * b), digits=8)


@on("cpu", "cpu-2", "cuda")
def test_a_multigrids_trace_serves_other_matrices(engine, monkeypatch):
    host, b = T(N), np.arange(N) / 2
    A = gf.csr(host)
    M = gf.linalg.amg(A, max_coarse=8)
    gf.linalg.cg(A, b, M=M, rtol=1e-11)
    order = np.r_[1, 0, 2:N]
    for other in (host[order][:, order], 2 * host):  # of the same shape and number of entries
        x, _ = gf.linalg.cg(gf.csr(other), b, M=M, rtol=1e-11)
        assert_same(x, spsolve(other.tocsc(), b), digits=8)
    gf.linalg.cg(A.with_values(5 * host.data), b, M=M, rtol=1e-11)
    monkeypatch.setattr(trace_cache, "_trace", Mock(side_effect=AssertionError))
    x, _ = gf.linalg.cg(A.with_values(3 * host.data), 2 * b, M=M, rtol=1e-11)
    assert_same(x, spsolve(3 * host.tocsc(), 2 * b), digits=8)


@on("cpu", "cpu-2", "cuda")
def test_another_mesh_of_the_same_kind_is_not_traced_again(engine, monkeypatch):
    def solve(side):
        host = gf.gallery.poisson2d(side).to_scipy()
        A, b = gf.csr(host), np.ones(side * side)
        M = gf.linalg.amg(A, max_coarse=100)
        assert len(M.rows) == 3
        assert_same(gf.linalg.cg(A, b, M=M, rtol=1e-11)[0], spsolve(host.tocsc(), b), digits=8)

    solve(50)
    monkeypatch.setattr(trace_cache, "_trace", Mock(side_effect=AssertionError))
    solve(54)


@on("cpu")
def test_a_trace_for_any_size_is_that_of_the_true_sizes(engine, monkeypatch):
    def parts_of(args, is_for_any_size):
        parts = Parts(args, is_for_any_size)
        parts.exact = Parts(args, False)
        return parts

    def compared(function, parts, names):
        general, sizes = trace(function, parts, names), list(parts.sizes)
        exact = trace(function, parts.exact, names).template
        assert general.template.at(sizes).body == exact.body, function
        for pair in zip(general.template.constants(sizes), exact.constants([]), strict=True):
            assert not isinstance(pair[0], np.ndarray) or pair[0].tobytes() == pair[1].tobytes()
        seen.add(function.__code__)
        return general

    trace, seen = trace_cache._trace, set()
    monkeypatch.setattr(trace_cache, "_traced", LRUCache(128))
    monkeypatch.setattr(trace_cache, "Parts", parts_of)
    monkeypatch.setattr(trace_cache, "_trace", compared)
    for name in ("reservoir:23", "convection:13", "elasticity:5"):
        A = gf.gallery.by_name(name)
        gf.solve(A, np.ones(A.shape[0]), M="amg")
    A = gf.gallery.convection(11)
    gf.linalg.amg(A, method="aggregation")
    modules = [module for name, module in sys.modules.items() if name.startswith("gpuflow.linalg")]
    marked = sum(inspect.getsource(module).count("@traced_for_any_size") for module in modules)
    assert len(seen) == marked
