"""What the tests of `gf.CSRCache` share."""

from typing import NamedTuple

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from tests.conftest import GPU_FORMATS


class Setting(NamedTuple):
    device: str
    format: str = "auto"
    gpu_formats: bool = True

    def cache(self, matrix=None):
        with dask.config.set(GPU_FORMATS if self.gpu_formats else {}):
            return gf.CSRCache(matrix, format=self.format, device=self.device)

    @property
    def xp(self):
        return np if self.device == "cpu" else pytest.importorskip("cupy")

    def array(self, values, dtype=None):
        return self.xp.asarray(np.array(values, dtype))


_SETTINGS = {
    "cpu": Setting("cpu", gpu_formats=False),
    "cpu-sliced": Setting("cpu"),
    "cuda": Setting("cuda"),
    "cusparse": Setting("cuda", "cusparse"),
}


def settings(*names):
    marks = {name: [] if name.startswith("cpu") else [pytest.mark.gpu] for name in names}
    chosen = [pytest.param(_SETTINGS[name], id=name, marks=marks[name]) for name in names]
    return pytest.mark.parametrize("setting", chosen)


usual = settings("cpu", "cuda", "cusparse")
every = settings(*_SETTINGS)
on_gpu = settings("cuda", "cusparse")


def example(dtype="float64"):
    entries = np.array([1, 2, 3, 2, 5, 4, 1], dtype), [0, 3, 4, 0, 2, 1, 4], [0, 3, 5, 7]
    return sparse.csr_array(entries)


def host(vector):
    return vector if isinstance(vector, np.ndarray) else vector.get()


def addresses(cache):
    return [a.ctypes.data if isinstance(a, np.ndarray) else a.data.ptr for a in cache.buffer]
