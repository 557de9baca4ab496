"""Solves with a kill at a random moment. The long form has 100, of every kind."""

import os
import signal
import threading
import time
import warnings
from itertools import count

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import expm_multiply, spsolve

import gpuflow as gf
from tests.conftest import long_only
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


CASES = [
    linear("cg", LINE),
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
    ("solves", "kinds"), [(5, 1), pytest.param(100, len(CASES), marks=pytest.mark.timeout(3000))]
)
def test_every_solve_is_right_whenever_a_worker_dies(client, solves, kinds):
    if solves > 10:
        long_only("it kills a hundred workers")
    random, seconds, messages = np.random.default_rng(0), {}, []
    with open_engine(client):
        for number in count():
            if len(messages) == solves:
                break
            # Two rounds with no kill compile the kernels, and show how long a solve takes.
            is_trial, b = number < 2 * kinds, random.uniform(0.5, 1.5, N)
            case = CASES[(number if is_trial else len(messages)) % kinds]
            solve, expected = case(b)
            settle(client, 3)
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
    print(f"{solves} solves lost a worker and were right; {resumed} went on from a checkpoint")
    print(f"{number - 2 * kinds - solves} more were right, with a kill too early or too late")
