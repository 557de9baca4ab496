"""A product of dense matrices, and its call of SciPy's BLAS on a CPU."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..codegen.ctext import scalars
from ..codegen.ctext.source import ENDED, Buffer, Routine, Source, c_type

PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


class BlasMatrix(NamedTuple):
    """Column-major matrices in a buffer. The numbers count values, and may be late."""

    buffer: Buffer
    start: Any
    pitch: Any
    """From a column to the next."""
    step: Any
    """From a matrix to the next."""
    is_transposed: bool


class Gemm(NamedTuple):
    """`c = a @ b`, of m by k and k by n, for each of `count` matrices."""

    dtype: np.dtype
    count: Any  # type: ignore[assignment]
    m: Any
    n: Any
    k: Any
    a: BlasMatrix
    b: BlasMatrix
    c: BlasMatrix


def on_the_host(gemm: Gemm) -> Routine:
    """It is a kernel, so that a loop in C can replay it. BLAS has threads of its own."""
    source, type_ = Source(), c_type(gemm.dtype)
    one, zero = (scalars.constant(source, number, gemm.dtype) for number in "10")
    sizes = ", ".join(map(source.integer, (gemm.m, gemm.n, gemm.k)))
    pitches = ", ".join(source.integer(x.pitch) for x in gemm[-3:])
    a, b, c = (
        f"{source.pointer(gemm.dtype, x.buffer)} + {source.integer(x.start)}"
        f" + at * {source.integer(x.step)}"
        for x in gemm[-3:]
    )
    source.write(f"""
        if ({ENDED}) return;
        typedef void (*Gemm)({", ".join(["void *"] * 13)});
        char forms[] = {{{", ".join(repr("NT"[x.is_transposed]) for x in gemm[-3:-1])}}};
        const int64 given[] = {{{sizes}, {pitches}}};
        int n[6];
        for (int at = 0; at < 6; at++) n[at] = given[at];
        {type_} one = {one}, zero = {zero};
        for (int64 at = 0; at < {source.integer(gemm.count)}; at++)
          ((Gemm){source.integer(_address(gemm.dtype))})(
            forms, forms + 1, n, n + 1, n + 2, &one, {a}, n + 3, {b}, n + 4, &zero, {c}, n + 5);
    """)
    return source.finish(1, name="matmul")


@cache
def _address(dtype: np.dtype) -> int:
    from scipy.linalg import cython_blas

    capsule, api = cython_blas.__pyx_capi__[f"{PREFIXES[dtype.name]}gemm"], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return opener(("PyCapsule_GetPointer", api))(capsule, name_of(capsule))
