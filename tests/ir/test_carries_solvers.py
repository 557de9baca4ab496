"""Restarted GMRES and LOBPCG, over the public graph alone, each as one program."""

import numpy as np
import pytest
import scipy.linalg
from scipy import sparse

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T, assert_same

norm = np.linalg.norm


def gmres(A, b, restart, cycles, tolerance):
    def arnoldi(state):
        j, V, H, _ = state
        w, h = A @ V[:, j], 0
        for _ in range(2):
            correction = V[:, : j + 1].conj().T @ w
            w, h = w - V[:, : j + 1] @ correction, h + correction
        size = norm(w)
        V = V.at[:, j + 1].set(w / np.where(size > 0, size, 1))
        return j + 1, V, H.at[:, j].set(h.at[j + 1].set(size)), size

    def least_squares(H, size):
        return np.linalg.lstsq(H, size * np.eye(restart + 1)[0])[0]

    def cycle(state):
        x, r = state
        V = np.zeros_like(r, shape=(len(r), restart + 1)).at[:, 0].set(r / norm(r))
        start = 0, V, np.zeros((restart + 1, restart), r.dtype), 1.0
        _, V, H, _ = gf.loop(arnoldi, start, steps=restart, until=lambda s: s[3] < 1e-14)
        x = x + V[:, :restart] @ gf.on_host(least_squares, H, norm(r), like=H[0])
        return x, b - A @ x

    b = gf.sync_in(b)
    return gf.loop(
        cycle, (np.zeros_like(b), b), steps=cycles, until=lambda s: norm(s[1]) <= tolerance
    )


def lobpcg(A, X, steps, tolerance):
    k = X.shape[1]

    def rayleigh_ritz(stiffness, mass):
        scale = 1 / np.sqrt(np.maximum(mass.diagonal(), 1e-300))
        sizes, vectors = np.linalg.eigh(mass * scale * scale[:, None])
        basis = scale[:, None] * vectors[:, sizes > 1e-10] / np.sqrt(sizes[sizes > 1e-10])
        values, mixes = scipy.linalg.eigh(basis.T @ stiffness @ basis, subset_by_index=[0, k - 1])
        return values, basis @ mixes

    def step(state):
        S = np.column_stack(state[1:])
        AS = A @ S
        like = np.zeros(k), np.zeros((3 * k, k))
        values, C = gf.on_host(rayleigh_ritz, S.conj().T @ AS, S.conj().T @ S, like=like)
        return values, S @ C, AS @ C - S @ C * values, S[:, k:] @ C[k:]

    start = np.zeros(k), X, A @ X, np.zeros_like(X)
    return gf.loop(step, start, steps=steps, until=lambda s: norm(s[2], axis=0).max() < tolerance)


@pytest.mark.parametrize("dtype", [float, complex])
def test_gmres(engine, dtype):
    host = T(1201, dtype) + sparse.diags_array([3.0, 0.5], offsets=[0, 2], shape=(1201, 1201))
    host = host * (1 + 0.5j if dtype is complex else 1)
    expected = np.cos(np.arange(1201)).astype(dtype)
    x, _ = gmres(gf.csr(host), host @ expected, 17, 5, 1e-10)
    assert_same(x.compute(), expected, digits=9)


@on("reference", "cpu")
def test_gmres_needs_the_whole_space_for_a_cyclic_shift(engine):
    A, b = gf.csr(np.roll(np.eye(8), 1, axis=0)), np.eye(8)[0]
    assert float(norm(gmres(A, b, 4, 3, 1e-12)[1])) == pytest.approx(1)
    assert_same(gmres(A, b, 8, 3, 1e-12)[0].compute(), np.eye(8)[7])


def test_lobpcg(engine):
    A, X = gf.csr(sparse.kronsum(T(10), T(10))), np.random.default_rng(0).random((100, 6))
    values = lobpcg(A, X, 200, 1e-5)[0].compute()
    expected = [0.16202811, 0.39850699, 0.39850699, 0.63498587, 0.77129258, 0.77129258]
    np.testing.assert_allclose(values, expected, atol=1e-7)
