"""Seeded random programs give the interpreter's results when compiled."""

import os

import dask.config
import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import COMPILED, on
from tests.helpers import INEXACT, assert_same, random_matrix, sample

SEEDS = range(int(os.environ.get("GPUFLOW_TEST_SEEDS", 6)))


class RandomProgram:
    """Grows a pool of arrays of a few shapes, all kept near 1 in size so that errors stay small."""

    def __init__(self, seed, ranks, split):
        self.random = random = np.random.default_rng(seed)
        self.dtype = INEXACT[seed % 4]
        self.n, self.m = random.choice([1, 2, 31, 97, 1031, 4099], 2).tolist()
        self.k = int(random.choice([1, 3, 5, 19]))
        self.shapes = [(), (self.n,), (self.m,), (self.k,), (self.n, self.k), (self.k, self.k)]
        self.matrices = []
        for rows, columns in [
            (self.n, self.n),
            (self.n, self.n),
            (self.m, self.n),
            (self.n, self.m),
        ]:
            host = random_matrix(
                random, rows, columns, self.pick([self.dtype, "float32"]), random.random() < 0.3
            )
            host = host / np.float32(max(1, abs(host).sum(axis=1).max()))
            with dask.config.set({"gpuflow.relabel": self.pick(["auto", "rcm", "degree"])}):
                self.matrices.append(gf.csr(host, split=self._uneven(rows, ranks, split)))
        self.inputs = [
            gf.sync_in(
                sample(random, shape, self.dtype),
                split=self._uneven(shape[0], ranks, split) if shape else None,
            )
            for shape in self.shapes + self.shapes[1:2]
        ]

    def _uneven(self, rows, ranks, wanted):
        """Half of the time, cyclic, or random sizes with one rank empty."""
        own = np.random.default_rng(self.random.integers(1 << 30))  # its draws depend on `ranks`
        sizes = own.multinomial(rows, np.ones(max(ranks - 1, 1)) / max(ranks - 1, 1)).tolist()
        if ranks > 1:
            sizes.insert(own.integers(ranks), 0)
        explicit = [gf.split.GBlock(sizes), gf.split.Cyclic(own.integers(1, 9))]
        return [*explicit, None, None][own.integers(4)] if wanted else None

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def of(self, pool, shape):
        return self.pick([x for x in pool if x.shape == shape][-3:])

    def grow(self, pool, count, depth=0, counter=None):
        pool = list(pool)
        for _ in range(count):
            if depth < 2 and self.random.random() < 0.12:
                pool += self._loop(pool, depth)
            else:
                pool.append(self._operation(pool, counter))
        return pool

    def _operation(self, pool, counter):
        n, k = self.n, self.k
        x = self.pick(pool)
        y, scalar = self.of(pool, x.shape), self.of(pool, ())
        u, v, X, Y = (self.of(pool, shape) for shape in [(n,), (n,), (n, k), (n, k)])
        c, C, A = self.of(pool, (k,)), self.of(pool, (k, k)), self.pick(self.matrices)
        j = gf.sync_in(self.random.integers(k)) if counter is None else counter % k
        i, rows = int(self.random.integers(n)), self.random.integers(n, size=self.m)
        return self.pick(
            [
                lambda: (x + y) / 2,
                lambda: x * y / (1 + abs(y)),
                lambda: x - 0.25 * scalar * y,
                lambda: np.where(j % 2 == 0, x, -y),
                lambda: A @ self.of(pool, A.shape[1:]),
                lambda: A @ self.of(pool, A.shape[1:]),
                lambda: A.T @ self.of(pool, A.shape[:1]),
                lambda: self.matrices[0] @ X,
                lambda: (scalar * self.matrices[0] - gf.diags(u) @ self.matrices[1]) @ v / 2,
                lambda: gf.shift(X, i - n // 2, fill=scalar),
                lambda: gf.shift(u, i, periodic=True) * (gf.arange(n) % 3 == 0),
                lambda: np.vdot(u, v) / n,
                lambda: abs(x).max() / 2 * scalar,
                lambda: x / (1 + np.linalg.norm(x)),
                lambda: X.sum(axis=0) / n,
                lambda: X.sum(axis=1) / k,
                lambda: X.conj().T @ Y / n,
                lambda: X[:, : j + 1].conj().T @ u / n,
                lambda: X[:, :j] @ c / k,
                lambda: X @ C / k,
                lambda: C.T @ c / k,
                lambda: (u[:, None] * c + X) / 2,
                lambda: X[:, j],
                lambda: X.at[:, j].set(u),
                lambda: C.at[j].set(c).at[j, 0].set(scalar),
                lambda: X[i],
                lambda: u.at[i].set(scalar),
                lambda: u[rows],
                lambda: gf.on_host(np.negative, x, like=x),
                lambda: gf.check(abs(scalar) >= 0, x, "a size is never negative"),
            ]
        )()

    def _loop(self, pool, depth):
        state = [self.pick(pool) for _ in range(self.random.integers(1, 5))]
        seed, steps = self.random.integers(1 << 30), int(self.random.integers(8))

        def step(carried):
            # A step may be traced more than once, and must be the same each time.
            outer, self.random = self.random, np.random.default_rng(seed)
            counter, *old = carried
            grown = self.grow(pool + old, 7, depth + 1, counter)
            new = [self.of(grown, x.shape) for x in old]
            self.random = outer
            return [counter + 1, *new]

        return gf.loop(step, [0, *state], steps=9, until=lambda s: s[0] >= steps)[1:]

    def results(self):
        pool = self.grow(self.inputs, 14)
        return gf.sync_out(*pool[len(self.inputs) :])


@on(*COMPILED, "cpu-comms")
@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_equals_interpreted(engine, seed):
    actual = RandomProgram(seed, engine.workers, split=True).results()
    with gf.Engine(device="reference"):
        expected = RandomProgram(seed, engine.workers, split=False).results()
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, digits=4 if seed % 2 == 0 else 11)
