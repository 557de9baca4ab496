from contextlib import contextmanager

import numpy as np
from dask.utils import key_split
from scipy import sparse

import gpuflow as gf
from gpuflow.sparse.matrix import as_sparse

INEXACT = ("float32", "float64", "complex64", "complex128")


def T(n, dtype="float64"):
    """Tridiagonal, with 2 on the diagonal and -1 beside it."""
    diagonals = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    return diagonals.tocsr().astype(dtype)


def sample(random, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "i":
        return np.asarray(random.integers(-9, 10, shape), dtype)
    values = random.uniform(-1, 1, shape)
    return np.asarray(
        values + 1j * random.uniform(-1, 1, shape) if dtype.kind == "c" else values, dtype
    )


def random_matrix(random, rows, columns, dtype="float64", skewed=False):
    """About a quarter of the rows are empty. If `skewed`, a few are nearly full."""
    lengths = random.integers(1, 7, rows) * (random.random(rows) < 0.75)
    if skewed:
        lengths = np.minimum((3 * random.pareto(0.8, rows)).astype(int), 2 * columns)
        lengths[random.integers(rows)] = 2 * columns
    row = np.repeat(np.arange(rows), lengths)
    entries = sample(random, len(row), dtype), (row, random.integers(columns, size=len(row)))
    return sparse.csr_array(entries, shape=(rows, columns))


def assert_same(actual, expected, digits=None):
    """Equal in shape and dtype, and in value to most of the dtype's digits."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "bi":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = 10.0 ** -(digits or np.finfo(expected.dtype).precision - 2)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * size)


def explained(capsys, *arrays):
    gf.explain(*arrays)
    return capsys.readouterr().out


def partition_of(matrix):
    return (pattern := as_sparse(matrix).pattern).backend.partition(pattern.data)


def total(engine, counter):
    return sum(worker[counter] for worker in engine.stats().values())


def on_host(array):
    return array.get() if hasattr(array, "get") else array


@contextmanager
def on_the_task_stream(engine):
    """Gives a list, which then has the name of each job of the block, once for each worker."""
    from distributed import get_task_stream

    names = []
    engine.stats()  # the scheduler hears of brief jobs a moment later
    with get_task_stream(engine._backend.client) as stream:
        yield names
        engine.stats()
    names += [name for task in stream.data if (name := key_split(task["key"])) != "gpuflow-lease"]
