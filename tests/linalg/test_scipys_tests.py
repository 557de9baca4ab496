"""SciPy's own tests of its solvers, from its wheel, with ours in their place."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg

import gpuflow as gf
from tests.conftest import long_only, on

OURS = ("bicgstab", "cg", "gmres", "lsqr", "minres")
FOLDER = Path(scipy.sparse.linalg._isolve.__file__).parent / "tests"
# Each small size compiles kernels of its own, so the usual run takes one matrix to the CPU.
COMPILED_CASE = "poisson1d"


def _loaded(name):
    """A copy of the module of our own, whose imports find our solvers."""
    spec = importlib.util.spec_from_file_location(name.removeprefix("test_"), FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for solver in OURS:
            for package in (scipy.sparse.linalg, scipy.sparse.linalg._isolve):
                patch.setattr(package, solver, getattr(gf.linalg, solver))
        # From SciPy 1.18 on, these look a function up in its table of array back ends.
        array_api = importlib.import_module("scipy._lib._array_api")
        patch.setattr(array_api, "make_xp_pytest_param", pytest.param, raising=False)
        patch.setattr(array_api, "make_xp_pytest_marks", lambda *_: [], raising=False)
        spec.loader.exec_module(module)
    return module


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
