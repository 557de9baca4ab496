"""Programs with a kill at a random moment. The long form has 200, of every kind."""

import os
import signal
import threading
import time
import warnings
from itertools import accumulate, count

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import expm_multiply, spsolve

import gpuflow as gf
from tests.conftest import long_only, nccl_cluster
from tests.engine.harm import assert_nothing_left, await_loss, open_engine, settle
from tests.helpers import T, assert_same

N = 3000
LINE = T(N)
GRID = sparse.csr_array(sparse.kronsum(T(60), T(50)))
WINDY = sparse.csr_array(GRID + 0.3 * sparse.eye_array(N, k=1) + 0.3 * sparse.eye_array(N))


# A case gives a function that solves with gpuflow, and the right answer.


def linear(name, A, **options):
    def case(b):
        return lambda: getattr(gf.linalg, name)(A, b, rtol=1e-9, **options)[0], spsolve(
            A.tocsc(), b
        )

    return case


def automatic(b):
    return lambda: gf.solve(LINE, b), spsolve(LINE.tocsc(), b)


def least_squares(b):
    options = {"atol": 1e-12, "btol": 1e-12, "iter_lim": 10**5}
    return lambda: gf.linalg.lsqr(WINDY, b, **options)[0], spsolve(WINDY.tocsc(), b)


def ranks(b):
    """The graph is random, so its rows are relabelled."""
    targets = np.argsort(b)[np.minimum(np.arange(3 * N) ** 2 // (9 * N), N - 1)]
    graph = sparse.csr_array((np.ones(3 * N), (np.arange(3 * N) % N, targets)), shape=(N, N))
    exact = spsolve((sparse.eye_array(N) - 0.999 / 3 * graph.T).tocsc(), np.full(N, 0.001 / N))
    return lambda: gf.pagerank(graph, alpha=0.999, tol=1e-12, maxiter=10**5) * N, exact * N


def eigenvalues(b):
    sums = np.add.outer(*(2 - 2 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1)) for n in (60, 50)))
    least = np.sort(sums.ravel())[:3]
    return lambda: gf.linalg.eigsh(GRID, 3, which="SA", v0=b, tol=1e-10)[0], least


def exponential(b):
    return lambda: gf.linalg.expm_multiply(-300 * GRID, b), expm_multiply(-300 * GRID, b)


def persisted(b):
    """Results of loops and of a host function stay on the devices between sync points."""

    def program(loop, sort, A, u):
        for _ in range(4):
            u = sort(loop(lambda u: u - 0.1 * (A @ u), u, steps=200)) + b
        return u

    def plain(step, u, steps):
        for _ in range(steps):
            u = step(u)
        return u

    def kept(*args, **options):
        return gf.loop(*args, **options).persist()

    def sort(u):
        return gf.on_host(np.sort, u, like=u).persist()

    return lambda: program(kept, sort, gf.csr(GRID), b).compute(), program(plain, np.sort, GRID, b)


def algebra(b):
    def program(A, x):
        keep = x > 1
        B = (A @ A.T + A)[keep][:, keep]
        return B.multiply(B.T) @ x[np.asarray(keep)]

    return lambda: program(gf.csr(WINDY), gf.sync_in(b)).compute(), program(WINDY, b)


def streamed(b):
    """What it gives has the end of the loop, each tap, and how many items were read."""

    def program():
        seen, items = [], (b * k for k in range(41))

        def step(u):
            u = 0.5 * u + gf.feed(items, like=b)
            gf.tap(seen.append, u.sum())
            return u

        end = gf.loop(step, b, steps=40).persist()
        return np.r_[(end + 1).compute(), seen, len(list(items))]

    states = list(accumulate(range(40), lambda u, k: 0.5 * u + b * k, initial=b))[1:]
    return program, np.r_[states[-1] + 1, np.sum(states, axis=1), 1]


def watched(b):
    def program():
        residuals = []
        x, info = gf.linalg.cg(GRID, gf.sync_in(b), rtol=1e-9, residuals=residuals)
        assert len(residuals) == info.iterations
        return x.compute()

    return program, spsolve(GRID.tocsc(), b)


CASES = [
    streamed,
    persisted,
    algebra,
    linear("cg", LINE),
    watched,
    automatic,
    linear("cg", GRID, M="amg"),
    linear("cg", LINE, M="chebyshev"),
    linear("minres", GRID),
    linear("gmres", GRID, M="jacobi"),
    linear("bicgstab", WINDY, M="block-jacobi"),
    least_squares,
    ranks,
    eigenvalues,
    exponential,
]


@pytest.mark.parametrize(
    ("programs", "kinds"), [(8, 4), pytest.param(200, len(CASES), marks=pytest.mark.timeout(3000))]
)
def test_every_program_is_right_whenever_a_worker_dies(client, programs, kinds):
    if programs > 10:
        long_only("it kills two hundred workers")
    run_with_kills(client, programs, kinds, lambda: settle(client, 3))


@pytest.mark.gpu
def test_so_it_is_over_nccl():
    with nccl_cluster(3) as client:
        run_with_kills(client, 2, 2, lambda: client.wait_for_workers(3, timeout=120), "cuda")


def run_with_kills(client, solves, kinds, await_workers, device="cpu"):
    random, seconds, messages = np.random.default_rng(0), {}, []
    settings = {"transport": "nccl"} if device == "cuda" else {}
    with open_engine(client, device, replay_limit="200 kB", **settings):
        for number in count():
            if len(messages) == solves:
                break
            # Two rounds with no kill compile the kernels, and show how long a solve takes.
            is_trial, b = number < 2 * kinds, random.uniform(0.5, 1.5, N)
            case = CASES[(number if is_trial else len(messages)) % kinds]
            solve, expected = case(b)
            await_workers()
            # Taking on the last round's replacement can outlast a solve, as where it loads CuPy.
            # A kill in that time loses no work, so every other round gets it over with first.
            if number % 2:
                gf.csr(LINE)
            address, pid = sorted(client.run(os.getpid).items())[random.integers(3)]
            harm = [pid, 0 if is_trial else signal.SIGKILL]
            killer = threading.Timer(random.random() * seconds.get(case, 0), os.kill, harm)
            start = time.monotonic()
            killer.start()
            with warnings.catch_warnings(record=True, action="always") as caught:
                assert_same(solve(), expected, digits=5)
            seconds[case] = min(seconds.get(case, np.inf), time.monotonic() - start)
            killer.join()
            assert len(caught) <= 1
            messages += [str(warning.message) for warning in caught]  # a kill can come too late
            if not is_trial:
                await_loss(client, address)
        assert_nothing_left(client)
    resumed = sum("checkpoint" in message for message in messages)
    print(f"{solves} programs lost a worker and were right; {resumed} went on from a checkpoint")
    print(f"{number - 2 * kinds - solves} more were right, with a kill too early or too late")
