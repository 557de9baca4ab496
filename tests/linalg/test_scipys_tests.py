"""SciPy's own tests of its solvers, from its wheel, with ours in their place."""

import importlib

import numpy as np
import pytest
import scipy.sparse.linalg

import gpuflow as gf
from tests.conftest import long_only, on
from tests.linalg.scipys import loaded

OURS = ("bicgstab", "cg", "gmres", "lsqr", "minres")
# Each small size compiles kernels of its own, so the usual run takes one matrix to the CPU.
COMPILED_CASE = "poisson1d"


def _loaded(name):
    return loaded(scipy.sparse.linalg._isolve, name, OURS)


def _loaded_with_a_seed(name):
    """For a module that draws its problem from NumPy's global generator."""
    state = np.random.get_state()
    np.random.seed(0)
    try:
        return _loaded(name)
    finally:
        np.random.set_state(state)


iterative = _loaded("test_iterative")
iterative._SOLVERS[:] = [getattr(gf.linalg, name) for name in OURS if name != "lsqr"]
OF_OTHER_SOLVERS = ("test_show", "TestQMR")
for _module in (iterative, _loaded("test_minres"), _loaded_with_a_seed("test_lsqr")):
    for _name, _test in vars(_module).items():
        if _name.lower().startswith("test") and _name not in OF_OTHER_SOLVERS:
            globals()[f"{_name}_of_{_module.__name__}"] = _test


@pytest.fixture
def xp():
    return importlib.import_module("scipy._lib._array_api").array_namespace(np.ones(1))


@pytest.fixture(params=iterative._SOLVERS)
def solver(request):
    return request.param


@pytest.fixture(params=iterative.IterativeParams().generate_tests(), ids=lambda case: case.name)
def case(request):
    return request.param


pytestmark = on("reference", "cpu", "cuda")


@pytest.fixture(autouse=True)
def _on_an_engine(request, engine):
    case = request.node.callspec.params.get("case")
    usual = engine.device != "cpu" or (case and case.name.startswith(COMPILED_CASE))
    if not usual:
        long_only("minutes of compiling")
