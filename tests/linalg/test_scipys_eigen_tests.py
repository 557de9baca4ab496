"""SciPy's own tests of `eigs`, `eigsh` and `svds`, with ours in their place."""

import zlib

import pytest
from scipy.sparse.linalg import _eigen

from tests.conftest import long_only, on
from tests.linalg.scipys import loaded

OF_WHAT_WE_ACCEPT = "k_1", "ncv_1", "tol_1", "v0_3"
"""Those of `svds`'s arguments that we take more of, such as a k of all the values."""
ONE_IN = 8

arpack = loaded(_eigen.arpack, "test_arpack", ("eigs", "eigsh"))
globals().update({name: test for name, test in vars(arpack).items() if name.startswith("test")})
Test_svds = loaded(_eigen, "test_svds", ("svds",)).Test_SVDS_ARPACK

pytestmark = on("reference", "cpu", long=["cpu"])


@pytest.fixture
def num_parallel_threads():
    return 1


@pytest.fixture(autouse=True)
def _on_an_engine(request, engine, monkeypatch):
    name, raises = request.node.originalname, pytest.raises
    if name.endswith(OF_WHAT_WE_ACCEPT):
        pytest.skip("gpuflow accepts some of these")
    if len(request.node.callspec.params) > 2 and zlib.crc32(request.node.name.encode()) % ONE_IN:
        long_only("they take minutes together")
    # Our messages are our own, and a bad argument of any type is a ValueError.
    monkeypatch.setattr(pytest, "raises", lambda kind, match=None: raises((kind, ValueError)))
