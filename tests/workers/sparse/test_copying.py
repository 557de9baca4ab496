"""The kernels that a GPU picks rows and entries with are portable, so the CPU can check them."""

import numpy as np
import pytest
from scipy import sparse

from gpuflow_workers.primitives import arranging
from gpuflow_workers.primitives.arranging import counted, run_sums
from gpuflow_workers.primitives.each import for_each
from gpuflow_workers.sparse import copying
from tests.conftest import on
from tests.helpers import random_matrix
from tests.workers.language.running import compile_as_cuda


def arrays_of(matrix):
    return matrix.indptr, matrix.indices, matrix.data


def assert_arrays(found, expected):
    assert all(map(np.array_equal, found, arrays_of(expected)))


@on("cpu")
def test_they_agree_with_scipy_and_compile_as_cuda(engine, tmp_path):
    device, random = engine._backend._runtime.device, np.random.default_rng(0)
    S, before = random_matrix(random, 300, 200, complex, skewed=True), set(device._functions)
    for ids in (
        random.integers(300, size=400),
        np.flatnonzero(np.diff(S.indptr) == 0),
        np.arange(0),
    ):
        offsets = copying.row_offsets(device, S.indptr, ids)
        found = copying.copy_rows(device, arrays_of(S), ids, offsets, int(offsets[-1]))
        assert_arrays(found, S[ids])
    for ids in (np.flatnonzero(random.random(200) < 0.6), np.arange(0)):
        assert_arrays(copying.copy_columns(device, arrays_of(S), 200, ids), S[:, ids])
    kept = S.copy()
    kept.data[random.random(S.nnz) < 0.4] = 0
    found = copying.copy_kept(device, arrays_of(S), kept.data != 0)
    kept.eliminate_zeros()
    assert_arrays(found, kept)
    assert copying.survey(device, np.array([1, 3, 4]), 5) == [0, 0, 0, 1, 4]
    assert copying.survey(device, np.array([1, -6, 4]), 5) == [-6, 1, 1, 1, 4]
    assert run_sums(np.arange(5.0), np.array([0, 1, 4]), device).tolist() == [0, 6, 4]
    assert counted(np.array([3, 0, 3], np.int32), 5, device).tolist() == [1, 0, 0, 2, 0]
    for code in set(device._functions) - before:
        compile_as_cuda(code, tmp_path)


@on("cpu")
@pytest.mark.parametrize("dtype", [bool, np.float32, complex])
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_slots_and_triples_become_rows(engine, dtype, density):
    device, random = engine._backend._runtime.device, np.random.default_rng(0)
    dense = (random.uniform(1, 2, (50, 7)) * (random.random((50, 7)) < density)).astype(dtype)
    S, columns = sparse.csr_array(dense), np.tile(np.arange(7, dtype=np.int32), 50)
    assert_arrays(copying.copy_filled(device, columns, dense.ravel(), 7), S)
    rows = np.empty(S.nnz, np.int32)
    for_each(device, S.nnz, arranging._OWNER, owners=rows, offsets=S.indptr, runs=50, first=0)
    assert_arrays(copying.copy_by_row(device, S.indices, 7, rows, S.data), S.T.tocsr())


@on("cpu")
def test_an_unaligned_array_is_copied_for_the_kernels(engine):
    given = np.frombuffer(b"-" + np.arange(3.0).tobytes(), offset=1)
    placed = engine._backend._runtime.device.to_device(given)
    assert placed.flags.aligned and not given.flags.aligned and placed.tolist() == [0, 1, 2]
