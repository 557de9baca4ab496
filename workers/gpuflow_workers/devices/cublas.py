"""cuBLAS's product, through its C interface, because CuPy's wrappers refuse to be captured."""

import threading
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

import numpy as np

from ..codegen.ctext.source import Buffer, LibraryCall
from .blas import PREFIXES, Gemm
from .libraries import Library

_CUBLAS = Library("cuBLAS", "Create_v2", "GetStatusString")
_WORKSPACE_BYTES = 4 << 20
"""Each call has its own workspace, so that calls on different streams repeat bit for bit."""

_turn = threading.Lock()
"""A handle has one stream, which must not change between setting it and launching."""


def on_a_gpu(gemm: Gemm, gpu: int, scratch: Callable[[Any], Buffer]) -> LibraryCall:
    forms = gemm.a.is_transposed, gemm.b.is_transposed
    matrices = (word for matrix in gemm[-3:] for word in matrix[:4])
    arguments = scratch(_WORKSPACE_BYTES), *gemm[1:5], *matrices
    return LibraryCall(partial(_launch, _CUBLAS.handle(gpu), gemm.dtype, forms), arguments)


def _launch(
    handle: c_void_p, dtype: np.dtype, forms: tuple[bool, bool], words: Sequence[int], stream: Any
) -> None:
    workspace, count, m, n, k, *rest = map(int, words)
    if not count * m * n:
        return
    a, b, c = (
        (c_void_p(buffer + start * dtype.itemsize), pitch, c_int64(step))
        for buffer, start, pitch, step in (rest[:4], rest[4:8], rest[8:])
    )
    scales = np.array([1, 0], dtype)
    one, zero = (c_void_p(scales.ctypes.data + at * dtype.itemsize) for at in (0, 1))
    name = f"{PREFIXES[dtype.name].upper()}gemm"
    arguments: tuple[Any, ...]
    if count == 1:
        name, arguments = f"{name}_v2", (one, *a[:2], *b[:2], zero, *c[:2])
    else:
        name, arguments = f"{name}StridedBatched", (one, *a, *b, zero, *c, count)
    with _turn:
        _CUBLAS.call("SetStream_v2", handle, c_void_p(stream.ptr))  # this resets the workspace
        _CUBLAS.call("SetWorkspace_v2", handle, c_void_p(workspace), c_size_t(_WORKSPACE_BYTES))
        _CUBLAS.call(name, handle, *map(int, forms), m, n, k, *arguments)
