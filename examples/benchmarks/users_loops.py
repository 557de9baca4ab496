"""Loops as users write them in NumPy, each once for all the libraries that run it.

Each takes a library `lib` and a `scale` of its usual size, and gives a step and a first state. The
library has NumPy's namespace `xp`, makes its own arrays and matrices, and writes into a slice.
"""

from functools import cache

import numpy as np
import problems
from scipy import sparse

load = cache(lambda name: problems.load(name))


def uniform(lib, *shape, dtype=float, seed=0):
    return lib.array(np.random.default_rng(seed).random(shape, dtype))


def mesh(lib, scale):
    """A Laplacian whose eigenvalues are below 2."""
    A = load(f"mesh2d:{int(1_500_000 * scale)}")
    return lib.matrix(A / A.diagonal().max())


def text(lib, scale):
    """With its transpose. Its norm is about 1."""
    A = load(f"text:{int(1_000_000 * scale)}")
    A = A / np.linalg.norm(A.T @ np.full(A.shape[0], A.shape[0] ** -0.5))
    return lib.matrix(A), lib.matrix(A, transposed=True)


def sine_gordon(lib, scale):
    A, xp = mesh(lib, scale), lib.xp

    def step(state):
        u, v = state
        v = v - 0.1 * (A @ u + xp.sin(u))
        return u + 0.1 * v, v

    return step, (uniform(lib, A.shape[0]), uniform(lib, A.shape[0], seed=1))


def allen_cahn(lib, scale):
    A, dt = mesh(lib, scale), 0.1

    def slope(u):
        return u - u * u * u - A @ u

    def step(u):
        k1 = slope(u)
        k2 = slope(u + dt / 2 * k1)
        k3 = slope(u + dt / 2 * k2)
        return u + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(u + dt * k3))

    return step, uniform(lib, A.shape[0])


def pdhg(lib, scale):
    (A, AT), xp = text(lib, scale), lib.xp
    b, c = uniform(lib, A.shape[0]), uniform(lib, A.shape[1]) / 100

    def step(state):
        x, y = state
        new = xp.maximum(x - 0.9 * (c - AT @ y), 0)
        return new, xp.maximum(y + 0.9 * (b - A @ (2 * new - x)), 0)

    return step, (c, b)


def softmax_regression(lib, scale, classes=10):
    (A, AT), xp = text(lib, scale), lib.xp
    Y = lib.array(np.eye(classes)[np.random.default_rng(0).integers(classes, size=A.shape[0])])

    def step(W):
        Z = A @ W
        E = xp.exp(Z - Z.max(axis=1, keepdims=True))
        return W - 0.5 * (AT @ (E / E.sum(axis=1, keepdims=True) - Y))

    return step, uniform(lib, A.shape[1], classes)


def propagation(lib, scale, columns):
    A = load(f"rmat:{20 + round(np.log2(scale))}")
    A = lib.matrix((sparse.diags_array(1 / np.maximum(A.sum(1), 1)) @ A).astype(np.float32))
    H = uniform(lib, A.shape[0], columns, dtype=np.float32)
    return lambda X: 0.9 * (A @ X) + 0.1 * H, H


def smoothing(lib, scale, columns=32):
    A = mesh(lib, scale)
    return lambda X: X - 0.05 * (A @ X), uniform(lib, A.shape[0], columns)


def nmf(lib, scale, rank=32):
    A, AT = text(lib, scale)

    def step(state):
        W, H = state
        H = H * (AT @ W) / (H @ (W.T @ W) + 1e-9)
        return W * (A @ H) / (W @ (H.T @ H) + 1e-9), H

    return step, (uniform(lib, A.shape[0], rank), uniform(lib, A.shape[1], rank))


def jacobi(lib, scale):
    def step(u):
        mean = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return lib.set(u, np.s_[1:-1, 1:-1], mean)

    return step, uniform(lib, *[int(4096 * scale**0.5)] * 2)


def acoustic_wave(lib, scale):
    n = int(384 * scale ** (1 / 3))
    speed = uniform(lib, n, n, n, dtype=np.float32) / 4

    def step(state):
        old, u = state
        inner = u[1:-1, 1:-1, 1:-1]
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        around = around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
        new = 2 * inner - old[1:-1, 1:-1, 1:-1] + speed[1:-1, 1:-1, 1:-1] * (around - 6 * inner)
        return u, lib.set(old, np.s_[1:-1, 1:-1, 1:-1], new)

    return step, tuple(uniform(lib, n, n, n, dtype=np.float32, seed=1) for _ in range(2))


def k_means(lib, scale, features=64, clusters=32):
    X, xp = uniform(lib, int(2_000_000 * scale), features), lib.xp

    def step(C):
        nearest = ((C * C).sum(axis=1) - 2 * X @ C.T).argmin(axis=1)
        members = (nearest[:, None] == xp.arange(clusters)).astype(float)
        return members.T @ X / xp.maximum(members.sum(axis=0), 1)[:, None]

    return step, X[:clusters]


def newton(lib, scale, unknowns=50):
    """On each of many small systems `A x + x**3 = 1`."""
    xp, count = lib.xp, int(10_000 * scale)
    eye = lib.array(np.eye(unknowns))
    A = uniform(lib, count, unknowns, unknowns) + 8 * eye

    def step(x):
        residual = (A * x[:, None]).sum(axis=2) + x * x * x - 1
        return x - xp.linalg.solve(A + 3 * (x * x)[:, None] * eye, residual[..., None])[..., 0]

    return step, uniform(lib, count, unknowns)


NINE = {
    "Sine-Gordon leapfrog, mesh": sine_gordon,
    "Allen-Cahn by RK4, mesh": allen_cahn,
    "PDHG, text": pdhg,
    "Softmax regression, text, 10 classes": softmax_regression,
    "`0.9 A X + 0.1 H`, R-MAT, 8 columns": lambda lib, scale: propagation(lib, scale, 8),
    "The same, 64 columns": lambda lib, scale: propagation(lib, scale, 64),
    "`X - 0.05 A X`, mesh, 32 columns": smoothing,
    "NMF, text, rank 32": nmf,
    "Jacobi on 4096 x 4096, by slices": jacobi,
}
THREE_MORE = {
    "Acoustic wave on 384³, by slices": acoustic_wave,
    "k-means, 2 M x 64, 32 clusters": k_means,
    "Newton on 10,000 systems of 50": newton,
}
