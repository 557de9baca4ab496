"""The kernels that invert or factorize a stack of small matrices, a thread a matrix.

As in NumPy, the arithmetic is in double precision. A thread works on a copy `W` in scratch, where a
block's threads interleave: a GPU's loads then coalesce, and a CPU's one thread has it contiguous.
In the texts, `T` is the working type and `$name` a ufunc of it.
"""

import re
from math import prod
from typing import Any

import numpy as np

from ..contract.ir import Equation
from ..contract.sizes import late
from .context import EmitContext
from .ctext import scalars
from .ctext.dialects import UNEVEN_THREADS
from .ctext.source import Grid, Routine, Source, c_type
from .long_tasks import blocks_for, each_task, local_shape

_MACROS = """
#define W(i, j) work[((i) + (j) * m) * lanes]
#define CELL(array, rows, i, j) array[task + ((i) + (j) * (rows)) * count]
#define FOR(i, start, stop) for (int i = start; i < (stop); i++)"""

# Gaussian elimination with partial pivoting on [A | I], and then back substitution.
_INVERSE = """
bool8 is_regular = 1;
FOR(j, 0, m) FOR(i, 0, m) W(i, m + j) = REAL(i == j);
FOR(j, 0, m) {
  int best = j;
  FOR(i, j + 1, m) if ($absolute(W(i, j)) > $absolute(W(best, j))) best = i;
  const T pivot = W(best, j);
  if (!$truth(pivot)) is_regular = 0;
  W(best, j) = W(j, j);
  W(j, j) = pivot;
  FOR(i, j + 1, m) W(i, j) = $divide(W(i, j), pivot);
  FOR(c, j + 1, 2 * m) {
    const T top = W(best, c);
    W(best, c) = W(j, c);
    W(j, c) = top;
    FOR(i, j + 1, m) W(i, c) = $subtract(W(i, c), $multiply(W(i, j), top));
  }
}
FOR(c, 0, m) for (int j = m - 1; j >= 0; j--) {
  const T solved = $divide(W(j, m + c), W(j, j));
  CELL(first, m, j, c) = NARROWED(solved);
  FOR(i, 0, j) W(i, m + c) = $subtract(W(i, m + c), $multiply(W(i, j), solved));
}
second[task] = is_regular;
"""

# Reflects the columns from j + 1 up to `stop` by I - tau v v^H, where v is 1 and then column j.
_REFLECT = """FOR(c, j + 1, stop) {
    T along = W(j, c);
    FOR(i, j + 1, m) along = $fma($conjugate(W(i, j)), W(i, c), along);
    along = $negative($multiply(tau, along));
    W(j, c) = $add(W(j, c), along);
    FOR(i, j + 1, m) W(i, c) = $fma(W(i, j), along, W(i, c));
  }"""

# LAPACK's geqr2, with the taus in column k. A column is scaled first, so that no square overflows,
# and what rounding leaves of a dependent one still gives an exact reflection.
_R = f"""
const int steps = LESSER(m, k);
FOR(j, 0, steps) {{
  float64 scale = 0, squares = 0;
  FOR(i, j + 1, m) scale = $largest(scale, $absolute(W(i, j)));
  W(j, k) = REAL(0);
  if (scale == 0 && $equal(W(j, j), $conjugate(W(j, j)))) continue;
  scale = $largest(scale, $absolute(W(j, j)));
  FOR(i, j, m) {{
    const T scaled = W(i, j) = $divide(W(i, j), REAL(scale));
    squares += REAL_PART($multiply($conjugate(scaled), scaled));
  }}
  const T alpha = W(j, j), beta = REAL(-copysign(sqrt(squares), REAL_PART(alpha)));
  const T factor = $reciprocal($subtract(alpha, beta));
  FOR(i, j + 1, m) W(i, j) = $multiply(W(i, j), factor);
  W(j, j) = $multiply(beta, REAL(scale));
  W(j, k) = $divide($subtract(beta, alpha), beta);
  const T tau = $conjugate(W(j, k));
  const int stop = k;
  {_REFLECT}
}}
FOR(j, 0, k) FOR(i, 0, steps) {{
  const T value = i <= j ? W(i, j) : REAL(0);
  CELL(first, steps, i, j) = NARROWED(value);
}}
"""

# LAPACK's org2r.
_Q = f"""
for (int j = steps - 1; j >= 0; j--) {{
  const T tau = W(j, k);
  const int stop = steps;
  {_REFLECT}
  FOR(i, 0, j) W(i, j) = REAL(0);
  W(j, j) = $subtract(REAL(1), tau);
  FOR(i, j + 1, m) W(i, j) = $negative($multiply(W(i, j), tau));
}}
FOR(j, 0, steps) FOR(i, 0, m) CELL(second, m, i, j) = NARROWED(W(i, j));
"""


def inverse_kernel(equation: Equation, context: EmitContext) -> Routine:
    return _kernel(equation, context, _INVERSE, equation.args[0].shape[-1])


def qr_kernel(equation: Equation, context: EmitContext) -> Routine:
    return _kernel(equation, context, _R + _Q * (len(equation.results) > 1), 1)


def _kernel(equation: Equation, context: EmitContext, text: str, more_columns: Any) -> Routine:
    """The text has the m by k matrix in `W`, and writes the results `first` and `second`."""
    (x,), source, device = equation.args, Source(), context.device
    *stack, m, k = local_shape(x)
    count, wide = prod(stack), np.result_type(x.dtype, np.float64)
    size = m * (k + late(int, more_columns))
    blocks = blocks_for(device, count, count * size)
    lanes = late(min, count, 1 if device.is_host else UNEVEN_THREADS)
    work = source.pointer(wide, context.scratch(blocks * lanes * size * wide.itemsize))
    source.helper("macros", _MACROS)
    _define_casts(source, x.dtype, wide)
    with each_task(source, count):
        names = "given", "first", "second"
        for name, var in zip(names, (x, *equation.results), strict=False):
            pointer = source.pointer(var.dtype, context.buffer(var))
            source.write(f"{c_type(var.dtype)} *{name} = {pointer};")
        source.write(f"""
            const int m = {source.integer(m)}, k = {source.integer(k)};
            const int64 count = {source.integer(count)}, lanes = LESSER(THREADS, count);
            {c_type(wide)} *work = {work} + block * lanes * {source.integer(size)} + THREAD;
            FOR(j, 0, k) FOR(i, 0, m) W(i, j) = WIDENED(CELL(given, m, i, j));
        """)
        text = text.replace("$largest", scalars.function(source, "maximum", np.dtype(np.float64)))
        text = re.sub(r"\$(\w+)", lambda used: scalars.function(source, used[1], wide), text)
        source.write(re.sub(r"\bT\b", c_type(wide), text))
    return source.finish(blocks, Grid.UNEVEN, equation.op.word(equation))


def _define_casts(source: Source, dtype: np.dtype, wide: np.dtype) -> None:
    real = scalars.real_type(wide)
    casts = {
        "WIDENED": (dtype, wide),
        "NARROWED": (wide, dtype),
        "REAL": (real, wide),
        "REAL_PART": (wide, real),
    }
    for name, (old, new) in casts.items():
        value = scalars.cast(source, "a", old, new)
        source.helper(name, f"FUNCTION {c_type(new)} {name}({c_type(old)} a) {{ return {value}; }}")
