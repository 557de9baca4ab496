"""The kernels that factorize a stack of small matrices. As in NumPy, they work in double precision.

A matrix is copied to `W`, which is m by k, with any right-hand sides after it. A tiny one has a
thread to itself. Any other has a block, whose warps take its columns and whose lanes their rows.

In the texts, `T` is the working type and `$name` a ufunc of it. `FOR` runs in every thread, and
`SHARED` is dealt out to them all.
"""

from math import prod

import numpy as np

from ..contract.ir import Equation, Var
from ..contract.ops.factorizations import QR, Cholesky, Determinant, Solve
from ..contract.sizes import late
from .context import EmitContext
from .ctext import scalars
from .ctext.source import ENDED, Grid, Routine, Source, c_type
from .long_tasks import blocks_for, local_shape
from .statements import Statements

_TINY = 128
_SHARED_BYTES, _STEP = 48 << 10, 512
_MOST_BLOCKS, _MOST_SCRATCH = 4096, 1 << 24
_OF_OTHER_TYPES = {"largest": ("maximum", float), "sum": ("add", float), "least": ("minimum", "i4")}

_MACROS = """
#define W(i, j) work[(i) + (j) * m]
#define FOR(i, start, stop) for (int i = start; i < (stop); i++)
#define DEALT(i, start, stop, own, all) for (int i = (start) + (own); i < (stop); i += all)
#define IN_BATCH UNROLL for (int u = 0; u < BATCH; u++) if (!u || c + u < width)
#define EACH_CELL_OF(rows, columns) COLUMNS(i, 0, rows) ROWS(j, 0, columns)"""
_ALONE = """
#define BATCH 1
#define SHARED FOR
#define COLUMNS FOR
#define ROWS FOR
#define IS_FIRST 1
#define IS_FIRST_LANE 1
#define WAIT()
#define WAIT_FOR_LANES()
#define OVER_LANES(value, combine)"""
_TOGETHER = """
#define BATCH IN_FLIGHT(6)
#define SHARED(i, start, stop) DEALT(i, start, stop, THREAD, THREADS)
#define COLUMNS(i, start, stop) DEALT(i, start, stop, THREAD / LANES, THREADS / LANES)
#define ROWS(i, start, stop) DEALT(i, start, stop, THREAD % LANES, LANES)
#define IS_FIRST (THREAD == 0)
#define IS_FIRST_LANE (THREAD % LANES == 0)
#define WAIT BARRIER
#define WAIT_FOR_LANES WARP_BARRIER
#define OVER_LANES WARP_REDUCE"""

# Gaussian elimination with partial pivoting.
_ELIMINATE = """
bool8 is_regular = 1;
T sign = REAL(1);
FOR(j, 0, m) {
  float64 own = -1;
  int best = m;
  ROWS(i, j, m) if ($absolute(W(i, j)) > own) own = $absolute(W(i, j)), best = i;
  float64 most = own;
  OVER_LANES(most, $largest);
  if (own != most) best = m;
  OVER_LANES(best, $least);
  if (best == m) best = j;
  const T pivot = W(best, j);
  if (!$truth(pivot)) { is_regular = 0; continue; }
  WAIT();
  if (best != j) {
    sign = $negative(sign);
    SHARED(c, j, width) { const T other = W(best, c); W(best, c) = W(j, c); W(j, c) = other; }
    WAIT();
  }
  SHARED(i, j + 1, m) W(i, j) = $negative($divide(W(i, j), pivot));
  WAIT();
  COLUMNS(batch, 0, (width - j - 2 + BATCH) / BATCH) {
    const int c = j + 1 + batch * BATCH;
    T tops[BATCH], cells[BATCH];
    IN_BATCH tops[u] = W(j, c + u);
    ROWS(i, j + 1, m) {
      const T factor = W(i, j);
      IN_BATCH cells[u] = W(i, c + u);
      IN_BATCH W(i, c + u) = $fma(factor, tops[u], cells[u]);
    }
  }
  WAIT();
}
"""
_SOLVE = f"""{_ELIMINATE}
COLUMNS(c, m, width) for (int j = m - 1; j >= 0; j--) {{
  const T solved = $divide(W(j, c), W(j, j));
  WAIT_FOR_LANES();
  if (IS_FIRST_LANE) W(j, c) = solved;
  ROWS(i, 0, j) W(i, c) = $fma(W(i, j), $negative(solved), W(i, c));
  WAIT_FOR_LANES();
}}
WAIT();
EACH_CELL_OF(m, width - m) FIRST(i, j) = NARROWED(W(i, m + j));
if (IS_FIRST) SECOND = is_regular;
"""
_DETERMINANT = f"""{_ELIMINATE}
FOR(j, 0, m) sign = $multiply(sign, W(j, j));
if (IS_FIRST) FIRST = NARROWED(is_regular ? sign : REAL(0));
"""
_LOGARITHM = f"""{_ELIMINATE}
float64 sum = 0;
FOR(j, 0, m) sign = $multiply(sign, $sign(W(j, j))), sum += log($absolute(W(j, j)));
if (IS_FIRST) FIRST = NARROWED(sign), SECOND = sum;
"""
_CHOLESKY = """
bool8 is_definite = 1;
FOR(j, 0, m) {
  const float64 square = REAL_PART(W(j, j));
  if (square <= 0) is_definite = 0;
  const T root = REAL(sqrt(square));
  WAIT();
  SHARED(i, j, m) W(i, j) = i == j ? root : $divide(W(i, j), root);
  WAIT();
  COLUMNS(c, j + 1, m) {
    const T factor = $negative($conjugate(W(c, j)));
    ROWS(i, c, m) W(i, c) = $fma(W(i, j), factor, W(i, c));
  }
  WAIT();
}
EACH_CELL_OF(m, m) FIRST(i, j) = NARROWED(i >= j ? W(i, j) : REAL(0));
if (IS_FIRST) SECOND = is_definite;
"""

# Reflects the columns from j + 1 up to `stop` by I - tau v v^H, where v is 1 and then column j.
_REFLECT = """COLUMNS(c, j + 1, stop) {
    const T top = W(j, c);
    T along = REAL(0);
    ROWS(i, j + 1, m) along = $fma($conjugate(W(i, j)), W(i, c), along);
    OVER_LANES(along, $add);
    along = $negative($multiply(tau, $add(top, along)));
    WAIT_FOR_LANES();
    if (IS_FIRST_LANE) W(j, c) = $add(top, along);
    ROWS(i, j + 1, m) W(i, c) = $fma(W(i, j), along, W(i, c));
  }
  WAIT();"""

# LAPACK's geqr2, with the taus in column k. A column is scaled first, so that no square overflows,
# and what rounding leaves of a dependent one still gives an exact reflection.
_R = f"""
const int steps = LESSER(m, k);
FOR(j, 0, steps) {{
  float64 scale = 0, squares = 0;
  ROWS(i, j + 1, m) scale = $largest(scale, $absolute(W(i, j)));
  OVER_LANES(scale, $largest);
  if (scale == 0 && $equal(W(j, j), $conjugate(W(j, j)))) {{
    if (IS_FIRST) W(j, k) = REAL(0);
    continue;
  }}
  scale = $largest(scale, $absolute(W(j, j)));
  ROWS(i, j, m) {{
    const T scaled = $divide(W(i, j), REAL(scale));
    squares += REAL_PART($multiply($conjugate(scaled), scaled));
  }}
  OVER_LANES(squares, $sum);
  const T alpha = $divide(W(j, j), REAL(scale));
  const T beta = REAL(-copysign(sqrt(squares), REAL_PART(alpha)));
  const T factor = $reciprocal($subtract(alpha, beta));
  const T tau = $conjugate($divide($subtract(beta, alpha), beta));
  WAIT();
  SHARED(i, j + 1, m) W(i, j) = $multiply($divide(W(i, j), REAL(scale)), factor);
  if (IS_FIRST) W(j, j) = $multiply(beta, REAL(scale)), W(j, k) = $conjugate(tau);
  WAIT();
  const int stop = k;
  {_REFLECT}
}}
EACH_CELL_OF(steps, k) FIRST(i, j) = NARROWED(i <= j ? W(i, j) : REAL(0));
WAIT();
"""

# LAPACK's org2r.
_Q = f"""
for (int j = steps - 1; j >= 0; j--) {{
  const T tau = W(j, k);
  const int stop = steps;
  {_REFLECT}
  SHARED(i, 0, m) W(i, j) =
    i < j ? REAL(0) : i == j ? $subtract(REAL(1), tau) : $negative($multiply(W(i, j), tau));
  WAIT();
}}
EACH_CELL_OF(m, steps) SECOND(i, j) = NARROWED(W(i, j));
"""
_TEXTS: dict[tuple[type, int], str] = {
    (Solve, 2): _SOLVE,
    (Determinant, 1): _DETERMINANT,
    (Determinant, 2): _LOGARITHM,
    (Cholesky, 2): _CHOLESKY,
    (QR, 1): _R,
    (QR, 2): _R + _Q,
}
"""By the operation and its number of results."""


def factorization(equation: Equation, context: EmitContext) -> Routine:
    (x, *sides), source, device = equation.args, Source(), context.device
    *stack, m, k = local_shape(x)
    more = sides[0].shape[-1] if sides else int(isinstance(equation.op, QR))
    width, count, wide = k + late(int, more), prod(stack), np.result_type(x.dtype, np.float64)
    is_tiny = type(m * width) is int and m * width <= _TINY
    source.helper("macros", _MACROS + (_ALONE if is_tiny else _TOGETHER))
    _define_casts(source, x.dtype, wide)
    sizes = (str(n) if type(n) is int else source.integer(n) for n in (m, k, width))
    source.write(f"if ({ENDED}) return;")
    source.write("const int m = {}, k = {}, width = {};".format(*sizes))
    if is_tiny:
        blocks, each = blocks_for(device, count, count * m * width), "EACH_ROW(int64, task,"
        room = f"{c_type(wide)} work[{max(m * width, 1)}];"
    else:
        blocks, each = late(_blocks, count, m * width), "EACH_ITEM(task,"
        # The less shared memory a block asks for, the more of them hide each other's waits.
        if size := context.decide(late(_shared_values, m * width, wide.itemsize)):
            room = f"IN_BLOCK {c_type(wide)} work[{size}];"
        else:
            spare = source.pointer(wide, context.scratch(blocks * m * width * wide.itemsize))
            room = f"{c_type(wide)} *work = {spare} + (int64)block * m * width;"
    with source.scope("EACH_BLOCK"), source.scope(f"{each} {source.integer(count)})"):
        source.write(room)
        _define_cells(Statements(source, context), equation)
        text = "EACH_CELL_OF(m, k) W(i, j) = WIDENED(GIVEN(i, j));\n"
        text += "EACH_CELL_OF(m, width - k) W(i, k + j) = WIDENED(SIDES(i, j));\n" * len(sides)
        text += f"WAIT();\n{_TEXTS[type(equation.op), len(equation.results)]}\nWAIT();"
        source.write(scalars.spelled_out(source, text, wide, **_OF_OTHER_TYPES))
    return source.finish(blocks, Grid.UNEVEN, equation.op.word(equation))


def _shared_values(size: int, itemsize: int) -> int:
    """Rounded up, so that few sizes need kernels of their own; or 0 if so many do not fit."""
    rounded = max(1, -(-size // _STEP)) * _STEP
    return rounded * (rounded * itemsize <= _SHARED_BYTES)


def _blocks(count: int, size: int) -> int:
    return max(1, min(count, _MOST_BLOCKS, _MOST_SCRATCH // max(1, size)))


def _define_cells(statements: Statements, equation: Equation) -> None:
    """Macros for the task's part of each operand and result."""
    x, source, rest, stack = equation.args[0], statements.source, "task", list[str]()
    for axis in reversed(range(len(x.shape) - 2)):
        stack.insert(0, statements.let(f"{rest} % {statements.length(x, axis)}" if axis else rest))
        rest = f"{rest} / {statements.length(x, axis)}"

    def define(name: str, var: Var, at: list[str]) -> None:
        is_matrix = len(var.shape) > len(at)
        cell = statements.in_memory(var, at + ["(i)", "(j)"] * is_matrix)
        source.write(f"#define {name}{'(i, j)' * is_matrix} {cell}")

    for name, var in zip(("GIVEN", "SIDES"), equation.args, strict=False):
        define(name, var, stack * (len(var.shape) > 2))
    for name, var in zip(("FIRST", "SECOND"), equation.results, strict=False):
        define(name, var, stack)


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
