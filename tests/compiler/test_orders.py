"""A kept array has its order in memory, which need not be the one that its next reader prefers."""

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.array.array import as_value
from tests.conftest import on
from tests.helpers import T, random_matrix

ROWS, WIDTH = 300, 20
HOST = np.random.default_rng(0).random((ROWS, WIDTH))
MATRIX = random_matrix(np.random.default_rng(2), ROWS, ROWS)
IDS = np.random.default_rng(1).permutation(ROWS)


@gf.kernel
def copy_row(i, X, Y):
    for k in range(X.shape[1]):
        Y[i, k] += X[i, k]


@gf.kernel
def from_afar(i, X, Y):
    Y[i, 1] += X[len(X) - 1 - i, 2]


@gf.kernel
def walk(i, A, X, Y):
    for j, a in A.row(i):
        for k in range(X.shape[1]):
            Y[i, k] += a * (X[j, k] - X[i, k])


@gf.kernel
def look_up(unit, X):
    unit.v = X[int(unit.v), 3]
    return False


def readers(X):
    """Those that prefer an order, and those that copy bytes."""

    def add_a_column(state):
        k, Y = state
        return k + 1, Y.at[:, k].add(X[:, k + 1])

    A, ids, zeros = gf.csr(MATRIX), gf.sync_in(IDS), gf.zeros(HOST.shape)
    return {
        "launch": gf.launch(copy_row, X, out=X),
        "launch, whole": gf.launch(from_afar, X, out=zeros),
        "walk": gf.launch(walk, A, X, out=X),
        "walk, in place": gf.launch(walk, T(ROWS), X, out=zeros),
        "units": gf.run_units(look_up, {"v": IDS.astype(float)}, X)["v"],
        "blocks": gf.map_blocks(lambda rows: 2 * rows, X, like=X),
        "host": gf.on_host(np.sort, X, like=X),
        "columns": gf.loop(add_a_column, (0, X), steps=3)[1],
        "gather": X[ids],
        "scatter": X.at[ids].add(X),
        "product": A @ X,
        "scan": np.cumsum(X, axis=0),
        "join": np.concatenate([X, gf.launch(copy_row, X, out=zeros)]),
        "flat": X.reshape(-1),
        "gram": X.T @ X,
        "qr": abs(np.linalg.qr(X, mode="r")),
    }


@on("cpu", "cpu-2", "cuda", "cuda-nccl", long=["cpu-2"])
@pytest.mark.parametrize("is_row_major", [True, False])
def test_either_order_gives_the_same(engine, is_row_major):
    with gf.Engine(device="reference"):
        expected = {name: x.compute() for name, x in readers(gf.sync_in(HOST)).items()}
    X = gf.sync_in(HOST) if is_row_major else gf.sync_in(HOST).at[:, gf.arange(2).min()].add(0)
    assert as_value(X.persist()).layout.row_major == is_row_major
    for name, x in readers(X).items():
        np.testing.assert_allclose(x.compute(), expected[name], 1e-10, 1e-12, err_msg=name)
