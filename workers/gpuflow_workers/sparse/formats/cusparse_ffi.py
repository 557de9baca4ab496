"""cuSPARSE's product, through its C interface, because CuPy's wrappers refuse to be captured."""

import threading
import weakref
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from ...contract.errors import Error
from ...devices.base import Device
from ...devices.libraries import Library
from .base import DeviceCSR

_CUSPARSE = Library("cuSPARSE", "Create", "GetErrorString")
_DATA_TYPES = {"float32": 0, "float64": 1, "complex64": 4, "complex128": 5}
_INDEX_32I, _BASE_ZERO, _NON_TRANSPOSE = 2, 0, 0
_CSR_ALG2 = 3
"""Unlike the default, this algorithm gives the same bits on every run."""

_turn = threading.Lock()
"""A handle has one stream, which must not change between setting it and launching."""


class SpMV:
    """`y = A @ x` in the matrix's dtype, for one stream at a time. `y` is aligned to 16 bytes.

    cuSPARSE ties a preprocessed workspace to one descriptor, so each of these has its own.
    """

    def __init__(self, matrix: DeviceCSR, device: Device) -> None:
        if not _CUSPARSE.has("SpMV_preprocess"):
            raise Error("the cusparse format needs the cuSPARSE of CUDA 12.4 or newer")
        dtype = matrix.data.dtype
        data_type = _DATA_TYPES[dtype.name]
        self._matrix = matrix
        self._handle = _CUSPARSE.handle(matrix.data.device.id)
        sizes = map(c_int64, (matrix.rows, matrix.columns, matrix.nnz))
        arrays = (c_void_p(device.address(a)) for a in (matrix.indptr, matrix.indices, matrix.data))
        types = _INDEX_32I, _INDEX_32I, _BASE_ZERO, data_type
        described = self._describe("CreateCsr", "DestroySpMat", *sizes, *arrays, *types)

        x, y = device.xp.zeros(matrix.columns, dtype), device.empty(matrix.rows, dtype)
        views = [(c_int64(len(v)), c_void_p(device.address(v)), data_type) for v in (x, y)]
        self._x, self._y = (self._describe("CreateDnVec", "DestroyDnVec", *v) for v in views)
        self._scales = np.ones(1, dtype), np.zeros(1, dtype)
        alpha, beta = (c_void_p(scale.ctypes.data) for scale in self._scales)
        product = _NON_TRANSPOSE, alpha, described, self._x, beta, self._y, data_type, _CSR_ALG2

        nbytes = c_size_t()
        self._queue("SpMV_bufferSize", device.stream, *product, byref(nbytes))
        self.workspace = device.empty(max(nbytes.value, 1), np.uint8)
        self._arguments = (*product, c_void_p(device.address(self.workspace)))
        self._queue("SpMV_preprocess", device.stream, *self._arguments)
        # The first product loads the library's kernels, which must not be left to a capture.
        self._queue("SpMV", device.stream, *self._arguments)
        device.stream.synchronize()

    def launch(self, x: int, y: int, stream: Any) -> None:
        _CUSPARSE.call("DnVecSetValues", self._x, c_void_p(x))
        _CUSPARSE.call("DnVecSetValues", self._y, c_void_p(y))
        self._queue("SpMV", stream, *self._arguments)

    def _describe(self, create: str, destroy: str, *arguments: Any) -> c_void_p:
        descriptor = c_void_p()
        _CUSPARSE.call(create, byref(descriptor), *arguments)
        weakref.finalize(self, _CUSPARSE.call, destroy, descriptor).atexit = False
        return descriptor

    def _queue(self, name: str, stream: Any, *arguments: Any) -> None:
        with _turn:
            _CUSPARSE.call("SetStream", self._handle, c_void_p(stream.ptr))
            _CUSPARSE.call(name, self._handle, *arguments)
