"""A product of dense matrices, and its call of SciPy's BLAS on a CPU."""

import ctypes
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..codegen.ctext import scalars
from ..codegen.ctext.source import ENDED, Buffer, Routine, Source, c_type
from ..contract.ir import MOST_BLOCKS
from ..contract.sizes import late

PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_SMALL_CALL = 1 << 18
"""OpenBLAS starts no threads for a call with up to this many multiplications."""
_THIN = 64 * 64
_THINNEST = 32

# BLAS first copies its operands into panels, which is wasted on a thin product. This reads them in
# place, makes a cache line of four columns of the result at a time, and prefetches the next terms.
# The last tile of each side overlaps the one before.
_THIN_PRODUCT = f"""FUNCTION void thin_product(int m, int n, int k, const T *a, int64 a_pitch,
    int is_transposed, const T *b, int64 b_down, int64 b_across, T *c, int64 c_pitch, int adds) {{
  enum {{ LINE = 64 / sizeof(T), TERMS = {_THINNEST} }};
  T turned[TERMS * TERMS];
  for (int first = 0; !first || first < k; first += TERMS, adds = 1) {{
    const int terms = LESSER(TERMS, k - first);
    const int64 pitch = is_transposed ? TERMS : a_pitch;
    const T *own = is_transposed ? turned : a + first * pitch;
    for (int i = 0; is_transposed && i < m; i++)
      for (int l = 0; l < terms; l++) turned[l * TERMS + i] = a[first + l + i * a_pitch];
    for (int j = 0; j < n; j += 4) for (int i = 0; i < m; i += LINE) {{
      const int top = LESSER(i, m - LINE), left = LESSER(j, n - 4);
      T sums[4][LINE] = {{{{0}}}};
      for (int l = 0; l < terms; l++) {{
        const T *column = own + l * pitch + top, *row = b + (first + l) * b_down + left * b_across;
        if (k > TERMS) __builtin_prefetch(j > i ? row + TERMS * b_down : column + TERMS * pitch);
        UNROLL for (int u = 0; u < 4; u++) _Pragma("omp simd") for (int v = 0; v < LINE; v++)
          sums[u][v] = $fma(column[v], row[u * b_across], sums[u][v]);
      }}
      UNROLL for (int u = 0; u < 4; u++) if (left + u >= j) {{
        T *column = c + (left + u) * c_pitch + top;
        _Pragma("omp simd") for (int v = 0; v < LINE; v++)
          column[v] = !adds ? sums[u][v] : top + v < i ? column[v] : column[v] + sums[u][v];
      }}
    }}
  }}
}}"""


class BlasMatrix(NamedTuple):
    """Column-major matrices in a buffer. The numbers count values, and may be late."""

    buffer: Buffer
    start: Any
    pitch: Any
    """The distance from one column to the next."""
    step: Any
    """The distance from one matrix to the next."""
    is_transposed: bool


class Gemm(NamedTuple):
    """`c = a @ b`, of m by k and k by n, for each of `count` matrices."""

    dtype: np.dtype
    count: Any
    m: Any
    n: Any
    k: Any
    a: BlasMatrix
    b: BlasMatrix
    c: BlasMatrix


def _piece(axis: int, *sides: int) -> int:
    """How much of a side one call takes. Only a thin product is cut, along its longest side."""
    *short, longest = sorted(range(3), key=sides.__getitem__)
    across = max(1, prod(sides[own] for own in short))
    is_cut = axis == longest and across <= _THIN
    return max(1, _SMALL_CALL // across if is_cut else sides[axis])


def _blocks(count: int, *sides: int) -> int:
    is_small = prod(min(n, _piece(axis, *sides)) for axis, n in enumerate(sides)) <= _SMALL_CALL
    return max(1, min(count * prod(sides) // _SMALL_CALL, MOST_BLOCKS)) if is_small else 1


def on_the_host(gemm: Gemm) -> Routine:
    """The product as a kernel that calls BLAS, so that a loop in C can replay it.

    Small calls stay in the cache, and our threads share them. BLAS has threads for a large one.
    """
    source, type_, sides = Source(), c_type(gemm.dtype), (gemm.m, gemm.n, gemm.k)
    one, zero = (scalars.constant(source, number, gemm.dtype) for number in "10")
    pieces = [late(_piece, axis, *sides) for axis in range(3)]

    def corner(x: BlasMatrix, row: str, column: str) -> str:
        row, column = (column, row) if x.is_transposed else (row, column)
        start, step, pitch = map(source.integer, (x.start, x.step, x.pitch))
        offset = f"{start} + at * {step} + {row} + {column} * {pitch}"
        return f"{source.pointer(gemm.dtype, x.buffer)} + {offset}"

    m, n, k, of_m, of_n, of_k = map(source.integer, (*sides, *pieces))
    a, b, c = corner(gemm.a, "i", "l"), corner(gemm.b, "l", "j"), corner(gemm.c, "i", "j")
    own = ""
    if gemm.dtype.kind == "f":
        name = source.helper("thin_product", scalars.spelled_out(source, _THIN_PRODUCT, gemm.dtype))
        steps = "pitches[1], 1" if gemm.b.is_transposed else "1, pitches[1]"
        own = f"""if (sides[0] * sizeof({type_}) >= 64 && sides[1] >= 4 && {m} <= {_THINNEST} &&
                LESSER({n}, {k}) <= {_THINNEST})
              {name}(sides[0], sides[1], sides[2], {a}, pitches[0], {int(gemm.a.is_transposed)},
                {b}, {steps}, {c}, pitches[2], l > 0);
            else"""
    source.write(f"""
        if ({ENDED}) return;
        typedef void (*Gemm)({", ".join(["void *"] * 13)});
        char forms[] = {{{", ".join(repr("NT"[x.is_transposed]) for x in gemm[-3:-1])}}};
        int pitches[] = {{{", ".join(f"(int){source.integer(x.pitch)}" for x in gemm[-3:])}}};
        {type_} scales[] = {{{zero}, {one}}};
        const int64 down = ({m} + {of_m} - 1) / {of_m}, across = ({n} + {of_n} - 1) / {of_n};
        EACH_BLOCK {{ EACH_ITEM(item, {source.integer(gemm.count)} * down * across) {{
          const int64 at = item / across / down;
          const int64 i = item / across % down * {of_m}, j = item % across * {of_n};
          for (int64 l = 0; !l || l < {k}; l += {of_k}) {{
            int sides[] = {{
              (int)LESSER({of_m}, {m} - i), (int)LESSER({of_n}, {n} - j),
              (int)LESSER({of_k}, {k} - l)}};
            {own} ((Gemm){source.integer(_address(gemm.dtype))})(
              forms, forms + 1, sides, sides + 1, sides + 2, scales + 1,
              {a}, pitches, {b}, pitches + 1, scales + (l > 0), {c}, pitches + 2);
          }}
        }} }}
    """)
    return source.finish(late(_blocks, gemm.count, *sides), name="matmul")


@cache
def _address(dtype: np.dtype) -> int:
    from scipy.linalg import cython_blas

    capsule, api = cython_blas.__pyx_capi__[f"{PREFIXES[dtype.name]}gemm"], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return opener(("PyCapsule_GetPointer", api))(capsule, name_of(capsule))
