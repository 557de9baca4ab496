"""The kernels in which each row waits for earlier ones.

A CPU takes the rows in order. A GPU's warps take them in order too, a thread for each, and a row is
marked when it is done. No thread blocks: one that finds no mark tries again, after the rest of its
warp has had a turn. So the first unfinished row always runs, and its sums keep their order.
"""

from math import sqrt
from typing import Any

import numpy as np

from ..contract.ir import Equation
from ..contract.ops.triangles import Depths, IncompleteLU, InTurn, Substitute
from ..contract.sizes import late
from .context import EmitContext
from .ctext import scalars
from .ctext.source import ENDED, Buffer, Grid, Routine, Source, c_type
from .long_tasks import local_shape

_MARK = np.dtype(np.uint32)
_TICKETS = 2

_FIND = """FUNCTION int find(const int32 *columns, int low, int high, int column) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (columns[middle] < column) low = middle + 1; else high = middle;
  }
  return low;
}"""

# Each pass is what starts row `i`, what takes in row `j` at its entry `at`, and what finishes it.
Pass = tuple[str, str, str]
_DEPTHS: Pass = "total = 0;", "total = $maximum(total, READ_FRESH(x + j) + 1);", "x[i] = total;"
_TERM = "total = $fma($negative(CAST(values[at])), READ_FRESH(x + j), total);"
_FORWARD: Pass = "total = b[i];", _TERM, "x[i] = total;"
_BACKWARD: Pass = (
    "total = x[i];",
    _TERM,
    "x[i] = start < stop ? $divide(total, CAST(values[at])) : total;",
)
# The shorter of the two rows is searched for in the longer, since one may be a hub.
_FACTORIZE: Pass = (
    """for (int e = start; e < stop; e++) {
      factors[e] = values[e];
      if ($absolute(values[e]) > largest) largest = $absolute(values[e]);
    }""",
    """const int end = stops[j], pivot = find(columns, j ? stops[j - 1] : 0, end, j);
    const T factor = factors[at] = $divide(factors[at], READ_FRESH(factors + pivot));
    for (int e = at + 1, other = pivot + 1; e < stop && other < end;)
      if (columns[e] < columns[other]) e = find(columns, e + 1, stop, columns[other]);
      else if (columns[e] > columns[other]) other = find(columns, other + 1, end, columns[e]);
      else {
        factors[e] = $fma($negative(factor), READ_FRESH(factors + other), factors[e]);
        e++, other++;
      }""",
    """if (start < stop && ($absolute(factors[at]) <= ROOT_OF_EPS * $absolute(values[at]) ||
        $absolute(factors[at]) <= EPS * largest)) factors[at] = LARGEST;""",
)
_PASSES: dict[type, list[Pass]] = {
    Depths: [_DEPTHS],
    IncompleteLU: [_FACTORIZE],
    Substitute: [_FORWARD, _BACKWARD],
}


def in_turn(equation: Equation, context: EmitContext) -> list[Routine]:
    (rows,) = local_shape(equation.args[0])
    device, source = context.device, Source()
    marks = context.scratch((rows + _TICKETS) * _MARK.itemsize)
    source.write(f"""
        if ({ENDED}) return;
        EACH_BLOCK {{ EACH_ROW(int64, row, {source.integer(rows + _TICKETS)})
          {source.pointer(_MARK, marks)}[row] = 0; }}
    """)
    passes = enumerate(_PASSES[type(equation.op)])
    kernels = [_pass(equation, texts, turn, marks, context) for turn, texts in passes]
    return [device.routine(source, rows + _TICKETS, "clear marks"), *kernels]


def _pass(
    equation: Equation, texts: Pass, turn: int, marks: Buffer, context: EmitContext
) -> Routine:
    """The kernel of one pass. `turn` 0 takes the rows forwards, and 1 backwards."""
    op, result, source = equation.op, equation.result, Source()
    assert isinstance(op, InTurn)
    parts, dtype = 1 if result.split else op.parts, result.dtype
    rows, room = (local_shape(var)[0] // parts for var in equation.args[:2])
    arrays = dict(zip(("stops", "columns", "values", "b"), equation.args, strict=False))
    arrays["factors" if isinstance(op, IncompleteLU) else "x"] = result
    start, take, finish = (_spelled_out(source, text, equation) for text in texts)
    source.helper("find", _FIND)
    source.write(f"if ({ENDED}) return;")
    source.write(f"const int rows = {source.integer(rows)}, room = {source.integer(room)};")
    first, count = source.pointer(_MARK, marks), f"(int64)rows * {parts}"
    with source.scope(f"EACH_IN_TURN(item, {count}, {first} + {turn})"):
        source.write(f"""
            int is_waiting = item < {count};
            const int64 own = is_waiting ? item : 0, part = {"own / rows" if parts > 1 else 0};
            const int i = {"rows - 1 - " * turn}(own - part * rows);
            uint32 *marks = {first} + {_TICKETS} + part * rows;
        """)
        for name, var in arrays.items():
            length = "rows" if name in ("stops", "b", "x") else "room"
            address = source.pointer(var.dtype, context.buffer(var))
            source.write(f"{c_type(var.dtype)} *{name} = {address} + part * {length};")
        has_more = "at >= start && columns[at] > i" if turn else "at < stop && columns[at] < i"
        source.write(f"""
            const int start = i ? stops[i - 1] : 0, stop = stops[i];
            int at = {"stop - 1" if turn else "start"};
            {c_type(dtype)} total;
            float64 largest = 0;
        """)
        with source.scope("if (is_waiting)"):
            source.write(start)
        with source.scope("while (ANY_LANE(is_waiting)) if (is_waiting)"):
            is_marked = f"IS_MARKED(marks + columns[at], {turn + 1})"
            with source.scope(f"for (; {has_more} && {is_marked}; at{'--' if turn else '++'})"):
                source.write(f"const int j = columns[at];\n{take}")
            with source.scope(f"if (!({has_more}))"):
                source.write(f"{finish}\nMARK(marks + i, {turn + 1});\nis_waiting = 0;")
    blocks: Any = 1 if context.device.is_host else late(context.device.blocks_for, rows * parts)
    return source.finish(blocks, Grid.ROOMY, op.word(equation))


def _spelled_out(source: Source, text: str, equation: Equation) -> str:
    dtype = equation.result.dtype
    if "CAST" in text:
        stored = equation.args[2].dtype
        text = text.replace("CAST(values[at])", scalars.cast(source, "values[at]", stored, dtype))
    if "EPS" in text:
        eps = float(np.finfo(dtype).eps)
        text = text.replace("ROOT_OF_EPS", repr(sqrt(eps))).replace("EPS", repr(eps))
        text = text.replace("LARGEST", scalars.cast(source, "largest", np.dtype(float), dtype))
    return scalars.spelled_out(source, text, dtype)
