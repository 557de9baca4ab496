"""The kernels that a GPU copies entries with are portable, so the CPU can check them."""

import numpy as np

from gpuflow_workers.sparse.copying import copy_kept, copy_rows
from gpuflow_workers.sparse.patterns import LocalRows
from tests.conftest import on
from tests.helpers import random_matrix


def arrays_of(matrix):
    return LocalRows(matrix.indptr, matrix.indices, matrix.data)


@on("cpu")
def test_rows_and_kept_entries_are_copied(engine):
    device, random = engine._backend._runtime.device, np.random.default_rng(0)
    S = random_matrix(random, 300, 200, skewed=True)
    ids, kept = random.integers(300, size=400), S.copy()
    kept.data[random.random(S.nnz) < 0.4] = 0
    counts = np.cumsum(kept.data != 0, dtype=np.int32)
    kept.eliminate_zeros()
    for copy, choice, expected in ((copy_rows, ids, S[ids]), (copy_kept, counts, kept)):
        new = LocalRows(*map(np.zeros_like, arrays_of(expected)))
        if copy is copy_rows:
            new.indptr[:] = expected.indptr
        copy(device, arrays_of(S), choice, new)
        assert all(map(np.array_equal, new, arrays_of(expected)))
