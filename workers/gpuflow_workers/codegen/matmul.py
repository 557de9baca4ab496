"""A dense product by BLAS.

One over the rows is taken in chunks, whose results are added in double precision. That bounds the
rounding, and keeps a GPU busy however small the result is.
"""

from math import prod
from typing import Any

from ..contract.ir import Equation
from ..contract.ops.dense_products import Group, as_matrices
from ..contract.sizes import late, rows_in
from ..devices.blas import BlasMatrix, Gemm
from .context import EmitContext
from .ctext.source import LibraryCall, Routine
from .slabs import fold_partials
from .statements import reduction_of

_FEWEST_ROWS, _MOST_CHUNKS, _MOST_PARTIALS = 1024, 512, 1 << 22


def _chunks(rows: int, results: int) -> int:
    most = max(1, _MOST_PARTIALS // max(1, results))
    return min(-(-rows // _FEWEST_ROWS), _MOST_CHUNKS, most)


def matmul(equation: Equation, context: EmitContext) -> list[Routine | LibraryCall]:
    assert equation.rows
    (label, split), result = equation.rows, equation.result
    found = as_matrices(equation, reduction_of(equation), equation.rows)
    assert found

    def length(group: Group) -> Any:
        return prod(rows_in(split) if a == label else late(int, equation.extents[a]) for a in group)

    stack, m, n, k = map(length, found[:4])
    arrays = []
    each = zip((*equation.args, result), found.contiguous, (m * k, k * n, m * n), strict=True)
    # BLAS's matrices are column-major. If the result is not, it gets the product of the transposes.
    is_flipped = found.contiguous[2] == found.n
    firsts = (found.k, found.n, found.n) if is_flipped else (found.m, found.k, found.m)
    for (var, contiguous, size), first in zip(each, firsts, strict=True):
        pitch = late(max, 1, length(contiguous))
        arrays.append(BlasMatrix(context.buffer(var), 0, pitch, size, contiguous != first))
    a, b, c = arrays

    def call(count: Any, terms: Any, a: BlasMatrix, b: BlasMatrix, c: BlasMatrix) -> Any:
        sides = (n, m, terms, b, a) if is_flipped else (m, n, terms, a, b)
        return context.device.gemm(Gemm(result.dtype, count, *sides, c), context.scratch)

    if not equation.crosses_rows:
        return [call(stack, k, a, b, c)]
    chunks = late(_chunks, k, result.size)
    rows = k // late(max, chunks, 1)
    rest = k - rows * chunks
    partials = context.scratch((chunks + 1) * result.size * result.dtype.itemsize)
    a, b = (
        x._replace(step=rows * (1 if own == found.k else x.pitch))
        for x, own in zip((a, b), found.contiguous, strict=False)
    )
    whole = a, b, c._replace(buffer=partials)
    has_rest = late(min, rest, 1)
    return [
        call(chunks, rows, *whole),
        call(has_rest, rest, *(x._replace(start=x.step * chunks) for x in whole)),
        fold_partials(
            equation, partials, result.dtype, chunks + has_rest, result.memory_order[::-1], context
        ),
    ]
