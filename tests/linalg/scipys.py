"""Loads one of SciPy's test modules, from its wheel, with our functions in the place of its own."""

import importlib.util
from pathlib import Path

import pytest
import scipy.sparse.linalg

import gpuflow as gf


def loaded(package, name, ours):
    """A copy of our own of the module in `package`'s tests."""
    path = Path(package.__file__).parent / "tests" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name.removeprefix("test_"), path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for function in ours:
            for home in (scipy.sparse.linalg, package):
                patch.setattr(home, function, getattr(gf.linalg, function))
        # From SciPy 1.18 on, these look a function up in its table of array back ends.
        array_api = importlib.import_module("scipy._lib._array_api")
        patch.setattr(array_api, "make_xp_pytest_param", pytest.param, raising=False)
        patch.setattr(array_api, "make_xp_pytest_marks", lambda *_: [], raising=False)
        spec.loader.exec_module(module)
    return module
