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


class ProgramByIndex(RandomProgram):
    """Most of its operations slice, gather or scatter, or work on a matrix's values."""

    def __init__(self, seed, ranks, split):
        super().__init__(seed, ranks, split)
        self.ids = [self.random.integers(-self.n, self.n, size) for size in (self.n, self.m)]
        self.resident_ids = [
            gf.sync_in(ids, split=self._uneven(len(ids), ranks, split)).persist()
            for ids in self.ids
        ]

    def _operation(self, pool, counter):
        kinds = [super()._operation, self._indexed, self._updated, self._of_a_matrix]
        return self.pick(kinds)(pool, counter)

    def _ids(self, counter, which):
        """`n` or `m` of them, with repeats: on the host, resident, or changing in a loop."""
        resident = self.resident_ids[which]
        changing = (resident * 3 + (1 if counter is None else counter)) % self.n
        return self.pick([self.ids[which], resident, changing])

    def _slices(self, length):
        """Two that have the same number of items."""
        steps = [self.pick([1, 1, -1, 2, -3, 20]) for _ in range(2)]
        count = int(self.random.integers((length - 1) // max(map(abs, steps)) + 1)) + 1
        for step in steps:
            low = int(self.random.integers(length - (count - 1) * abs(step)))
            high = low + (count - 1) * abs(step)
            yield slice(low, high + 1, step) if step > 0 else slice(high, low - length - 1, step)

    def _indexed(self, pool, counter):
        n, k = self.n, self.k
        u, X, w = (self.of(pool, shape) for shape in [(n,), (n, k), (self.m,)])
        (rows, other_rows), (columns, _) = self._slices(n), self._slices(k)
        ids, others = self._ids(counter, 0), self._ids(counter, 1)
        return self.pick(
            [
                lambda: np.vdot(u[rows], u[other_rows]) / n,
                lambda: X[rows, columns].mean(),
                lambda: X[::-1, ::-1],
                lambda: X.T.reshape(n, k),
                lambda: X.reshape(k, n).T,
                lambda: X.ravel()[k - 1 :: k],
                lambda: u[others],
                lambda: X[ids],
                lambda: X.T[:, others].mean(axis=0),
                lambda: self._bounded(np.bincount(gf.sync_in(others) % n, w.real, n)),
            ]
        )()

    def _updated(self, pool, counter):
        n, k = self.n, self.k
        u, v, X, Y = (self.of(pool, shape) for shape in [(n,), (n,), (n, k), (n, k)])
        w, c, scalar = (self.of(pool, shape) for shape in [(self.m,), (k,), ()])
        (rows, other_rows), (columns, other_columns) = self._slices(n), self._slices(k)
        ids, others = self._ids(counter, 0), self._ids(counter, 1)
        i = int(self.random.integers(-n, n)) if counter is None else counter % n
        x, key, value = self.pick(
            [
                lambda: (u, rows, v[other_rows]),
                lambda: (X, (rows, columns), Y[other_rows, other_columns]),
                lambda: (u, others, w),
                lambda: (u, others, scalar),
                lambda: (X, ids, Y),
                lambda: (X, (others, columns), w[:, None]),
                lambda: (X, (ids, i % k), v),
                lambda: (X, (slice(None), self.random.integers(k, size=k)), Y),
                lambda: (X, i, c),
                lambda: (u, (mask := self.random.random(n) < 0.5), v[mask]),
                lambda: (X, gf.sync_in(ids) % 2 == 0, c),
            ]
        )()
        method = self.pick(["set", "add", "min", "max"])
        if method in ("min", "max"):
            x, value = x.real, value.real
        return self._bounded(getattr(x.at[key], method)(value))

    def _of_a_matrix(self, pool, counter):
        A, scalar = self.pick(self.matrices), self.of(pool, ())
        (y, x), (rows, columns) = (self.of(pool, (length,)) for length in A.shape), A.coords
        u, v, X = (self.of(pool, shape) for shape in [(self.n,), (self.n,), (self.n, self.k)])
        B = self.pick([lambda: A, lambda: A.with_values(A.data * (y[rows] + x[columns]))])()
        places = self.ids[0] % self.n // 2, self.random.integers(min(self.n, 9), size=self.n)
        add, multiply = self.pick(
            [(np.minimum, np.add), (np.maximum, np.multiply), (np.add, np.subtract)]
        )
        result = self.pick(
            [
                lambda: B @ x,
                lambda: B.T @ y,
                lambda: gf.loop(lambda y: y / 2 + B @ (B.T @ y), y, steps=2),
                lambda: B.diagonal(),
                lambda: B.sum(self.pick([0, 1, None])),
                lambda: (B.T.data * B.T.coords[0]).sum() / max(1, B.nnz * B.shape[1]),
                lambda: (scalar * B).astype(np.result_type(self.dtype, np.complex64)) @ x,
                lambda: gf.product(
                    B.with_values(B.data.real), x.real, add=add, multiply=multiply
                ).clip(-9, 9),
                lambda: gf.csr((u, places), shape=(self.n, self.n)) @ self.pick([v, X]),
            ]
        )()
        return self._bounded(result)

    def _bounded(self, x):
        x = x if "complex" in self.dtype else x.real
        return (x / (1 + abs(x))).astype(self.dtype)


class ProgramOfStacks(RandomProgram):
    """Half of its operations join, scan or factorize, or go through three dimensions."""

    def _operation(self, pool, counter):
        return self.pick([super()._operation, self._of_a_stack])(pool, counter)

    def _of_a_stack(self, pool, counter):
        n, k = self.n, self.k
        u, w, X, Y = (self.of(pool, shape) for shape in [(n,), (self.m,), (n, k), (n, k)])
        C, cut, axis = self.of(pool, (k, k)), int(self.random.integers(n)), self.pick([0, 1])
        outer = X[:, :, None] * Y[:, None]
        # A dominant diagonal keeps errors small, and decides the signs of a reflection.
        regular = outer / (k + k * abs(outer)) + 3 * np.eye(k, dtype=self.dtype)
        return self.pick(
            [
                lambda: np.concatenate([u[cut:], w, u[:cut]])[-n:],
                lambda: np.concatenate([X, Y], axis=1)[:, ::2],
                lambda: u.cumsum() / n,
                lambda: X.cumsum(axis) / X.shape[axis],
                lambda: outer.cumsum(axis).mean(2) / X.shape[axis],
                lambda: (np.linalg.inv(regular) @ X[..., None])[..., 0],
                lambda: np.linalg.qr(regular).Q.mean(0),
                lambda: np.linalg.qr(regular[cut], "r") / 4,
                lambda: (outer.mT @ C).reshape(n, -1)[:, ::k] / k,
            ]
        )()


def assert_compiled_equals_interpreted(kind, seed, ranks):
    actual = kind(seed, ranks, split=True).results()
    with gf.Engine(device="reference"):
        expected = kind(seed, ranks, split=False).results()
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, digits=4 if seed % 2 == 0 else 11)


@on(*COMPILED, "cpu-comms")
@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_equals_interpreted(engine, seed):
    assert_compiled_equals_interpreted(RandomProgram, seed, engine.workers)


@on(*COMPILED, long=["cpu"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_so_do_slices_gathers_scatters_and_values(engine, seed):
    """They are slow to compile, so each number of workers has a few programs of its own."""
    ranks = engine.workers
    assert_compiled_equals_interpreted(ProgramByIndex, 3 * seed + ranks - 1, ranks)


@on(*COMPILED, long=["cpu-sliced", "cpu-2"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
def test_so_do_joins_scans_and_stacks(engine, seed):
    ranks = engine.workers
    assert_compiled_equals_interpreted(ProgramOfStacks, 3 * seed + ranks - 1, ranks)
