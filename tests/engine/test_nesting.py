"""A function that a running plan calls may use the same engine, in this process."""

import threading

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator

import gpuflow as gf
from tests.conftest import on
from tests.engine.harm import eventually
from tests.engine.test_memory import budget
from tests.helpers import T, assert_same, total
from tests.workers.sparse.products import formats_of, in_format

N = 40
pytestmark = on("cpu", "cuda")


def test_it_takes_neither_the_matrices_nor_the_room_of_the_running_plan(engine):
    n = 5000
    with budget(engine, 2**21) as small:
        A, x = gf.csr(T(n).multiply(np.arange(n))), np.ones(n)

        def ask_for_the_rest(v):
            held = total(small, "array_bytes")
            (prepared,) = formats_of(small)
            for spared in (prepared.caches["inner"].buffer_size, total(small, "working_bytes")):
                with pytest.raises(gf.OutOfMemory):
                    gf.zeros((2**21 - held - spared - 4096) // 8).persist()
            return v

        assert_same(in_format(A, gf.on_host(ask_for_the_rest, x, like=x)), A.to_scipy() @ x)
        assert total(small, "matrix_evictions") == total(small, "working_bytes") == 0


def test_what_it_prepares_outlasts_a_failure_of_the_plan(engine):
    A, x = gf.csr(T(N)), np.ones(N)
    with pytest.raises(ZeroDivisionError):
        gf.on_host(lambda v: (A @ v).compute() * (1 / 0), x, like=x).compute()
    assert_same((A @ x).compute(), T(N) @ x)


def test_a_solver_may_precondition_another_and_each_keeps_its_record(engine):
    A, b = gf.csr(T(N)), np.arange(N) + 1.0
    M = LinearOperator(A.shape, lambda r: gf.linalg.cg(A, r, rtol=1e-12)[0], dtype=float)
    with gf.job("outer"):
        x, info = gf.linalg.bicgstab(A, b, M=M)
    assert info == 0 and np.allclose(T(N) @ x, b)
    latest = engine.stats().jobs[0]
    assert (latest["kind"], latest["converged"]) == ("bicgstab", True)


def test_another_thread_may_wait_to_prepare_a_matrix_meanwhile(engine, monkeypatch):
    A, b, is_asking = gf.csr(T(N)), np.ones(N), threading.Event()
    other = threading.Thread(target=lambda: gf.linalg.cg(A.T, b), daemon=True)
    make = engine._backend.make
    monkeypatch.setattr(engine._backend, "make", lambda *args: is_asking.set() or make(*args))

    def multiply(v):
        other.start()
        assert is_asking.wait(30)
        other.join(0.05)
        return (A.T @ v).compute()

    assert_same(gf.on_host(multiply, b, like=b).compute(), T(N) @ b)
    other.join()


@pytest.mark.parametrize("outer_waits", [True, False])
def test_a_future_that_it_asks_for_does_not_wait_for_the_running_plan(engine, outer_waits):
    def double(v):
        refused = gf.sync_out(gf.check(False, gf.sync_in(v), "refused"), wait=False)
        assert str(refused.exception()) == "refused"
        return gf.sync_out(2 * gf.sync_in(v), wait=False).result()

    x = gf.arange(N)
    doubled = gf.sync_out(gf.on_host(double, x, like=x), wait=outer_waits)
    assert_same(doubled if outer_waits else doubled.result(), 2 * np.arange(N))


def test_a_futures_function_and_callback_use_the_engine_that_runs_it(engine):
    later_is_open, called_back = threading.Event(), []

    def add_ramp(v):
        later_is_open.wait()
        return (x + gf.sync_in(v)).compute()

    x = gf.arange(N).persist()
    future = gf.sync_out(gf.on_host(add_ramp, x, like=x), wait=False)
    future.add_done_callback(lambda _: called_back.append(gf.sync_in(1)))
    with gf.Engine(device="reference"):
        later_is_open.set()
        assert_same(future.result(), 2 * np.arange(N))
        eventually(lambda: called_back, "no callback")
    assert_same((x + called_back[0]).compute(), np.arange(N) + 1)
