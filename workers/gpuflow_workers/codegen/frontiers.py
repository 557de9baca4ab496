"""The kernels of a frontier's step, which pushes along a few edges or pulls along many.

The first kernel notes each sender's offer and cuts its edges into pieces. To *push*, a team takes
each piece, and lists the nodes that it improves. To *pull*, each node reads its incoming edges, and
if all edges weigh the same, it stops at an offer that none can beat (Beamer and others, 2012). Only
the best offer counts, so neither the direction nor the order of the threads shows in the result.

A list of the frontier lies in its notes. Their header has a stamp of the split that it is good for.
Without a list, the step searches all the marks.

A frontier is three arrays over the nodes, which a loop updates in place: values, marks and notes.
The values and marks are its whole meaning, and a list with another split's stamp is ignored. So a
frontier can be moved, checkpointed and recovered like any arrays.

A step is three kernels. It pulls if the frontier has over a sixteenth of the edges, or over a third
if they have weights. A rank owns the edges that end at its nodes, and gets the values and marks of
their other ends as a halo.
"""

import re
from typing import Any

import numpy as np

from ..contract.ir import Equation
from ..contract.ops.frontiers import Relax
from ..contract.sizes import Late, late, rows_in
from .context import EmitContext
from .ctext import scalars
from .ctext.source import ENDED, Grid, Routine, Source, c_type

_PULLS_FROM = {True: 1 / 16, False: 1 / 3}
"""The frontier's share of the edges from which a step pulls, by whether all weigh the same."""
_PIECE = 64
_BLOCKS_PER_THREAD = 8
"""On a CPU, enough to share uneven work, and so few that a small step does not wait for them."""
_WORD = np.dtype(np.int64)
_TALLIES = "piece_count", "work", "bound", "size", "work_ahead", "best"
"""Counters that the threads add to. The last kernel of a step sets them to zero again."""

_HELPERS = f"""
enum {{ HEADER = 3, PIECE = {_PIECE}, ALONE = 32 }};
#define WAITS 0xffffffffLL
typedef union {{ T value; W bits; }} Cell;
FUNCTION T better(T a, T b) {{ return b BEATS a ? b : a; }}
FUNCTION int64 plus(int64 a, int64 b) {{ return a + b; }}
// A tally holds a key, which rises as its value gets better. Zero stands for none.
#define SIGN ((W)1 << (8 * sizeof(W) - 1))
FUNCTION W key_of(T value) {{
  Cell cell;
  cell.value = value;
  const W rising = IS_FLOAT && cell.bits & SIGN ? ~cell.bits : cell.bits ^ SIGN;
  return 1 BEATS 0 ? rising : ~rising;
}}
FUNCTION T tallied(const int64 *tally) {{
  const W rising = 1 BEATS 0 ? (W)*tally : ~(W)*tally;
  Cell cell;
  cell.bits = IS_FLOAT && !(rising & SIGN) ? ~rising : rising ^ SIGN;
  return *tally ? cell.value : WORST;
}}
FUNCTION int improves(T *address, T offer) {{
  Cell seen, own;
  own.value = offer;
  for (seen.bits = READ_FRESH((W *)address); offer BEATS seen.value;) {{
    const W old = seen.bits;
    if ((seen.bits = COMPARE_AND_SWAP((W *)address, old, own.bits)) == old) return 1;
  }}
  return 0;
}}
FUNCTION void add_up(int64 *tally, int64 own) {{
  if (!ANY_LANE(own != 0)) return;
  WARP_REDUCE(own, plus);
  if (THREAD % LANES == 0) ATOMIC_ADD(tally, own);
}}
FUNCTION void keep_best(int64 *tally, T own) {{
  if (!ANY_LANE(own BEATS WORST)) return;
  WARP_REDUCE(own, better);
  if (THREAD % LANES == 0) UNSIGNED_MAX((uint64 *)tally, key_of(own));
}}
// A CPU's thread holds a group of items before it takes room for them in a shared list.
#define FLUSH(list, room, tally) {{ \\
  const int count = GROUP > 1 ? held_count : 1; \\
  taken = ATOMIC_ADD(tally, count); \\
  for (int k = 0; k < count && taken + k < (room); k++) (list)[taken + k] = held[k]; \\
  held_count = 0; }}
#define APPEND(item, list, room, tally) {{ \\
  held[GROUP > 1 ? held_count++ : 0] = item; \\
  if (GROUP == 1 || held_count == GROUP) FLUSH(list, room, tally) }}
"""
_START = """
    const int is_listed = rows > HEADER && notes[0] == (int)stamp && notes[1] == (int)(stamp >> 32);
    int64 held[GROUP], taken = 0, own_work = 0;
    int held_count = 0;
    T own_best = WORST;
"""
_PULLS = "const int pulls = !is_listed && (*work > most_work || *piece_count > most_work);"

_SEND = """
    const int64 own = is_listed ? notes[2] : rows, all = own + halo_rows;
    EACH_BLOCK { EACH_ROW(int64, at, all) {
      const int is_own = at < own;
      const int64 node = !is_own ? rows + at - own : is_listed ? notes[HEADER + at] : at;
      int sends = is_own ? is_listed || marks[node] : halo_marks[at - own];
      if (sends) {
        const T value = is_own ? values[node] : halo_values[at - own];
        const int64 edges = starts[node + 1] - starts[node];
        const int may_push = is_listed || taken <= most_work;
        if (*cutoff BEATS value) {
          sends = 0, offers[node] = value;
          if (is_own && may_push) APPEND(node << 32 | WAITS, pieces, room, piece_count)
        } else {
          if (is_own) marks[node] = 0;
          offers[node] = SENT;
          own_work += edges;
          if (IS_UNIFORM && edges) own_best = better(own_best, SENT);
          if (may_push && edges > PIECE) {
            const int64 count = (edges + PIECE - 1) / PIECE;
            taken = ATOMIC_ADD(piece_count, count);
            for (int64 k = 0; k < count; k++) pieces[taken + k] = node << 32 | k;
          } else if (may_push && edges) APPEND(node << 32, pieces, room, piece_count)
        }
      }
      if (!is_listed) is_sender[node] = sends;
    } }
    if (held_count) FLUSH(pieces, room, piece_count)
    if (!is_listed) add_up(work, own_work), keep_best(bound, own_best);
"""

_PUSH = """
    const int64 lanes = *piece_count * TEAM(8);
    EACH_BLOCK { EACH_ROW(int64, lane, lanes) {
      const int64 piece = pieces[lane / TEAM(8)], node = piece >> 32, number = piece & WAITS;
      if (number == WAITS) {
        if (lane % TEAM(8)) continue;
        own_best = better(own_best, offers[node]);
        own_work += starts[node + 1] - starts[node];
        APPEND(node, notes + HEADER, rows - HEADER, size)
        continue;
      }
      const T sent = offers[node];
      const int64 first = starts[node] + number * PIECE;
      const int64 stop = LESSER(first + PIECE, (int64)starts[node + 1]);
      for (int64 at = first + lane % TEAM(8); at < stop; at += TEAM(8)) {
        const int64 target = targets[at];
        const T offer = PUSHED;
        if (!improves(values + target, offer)) continue;
        own_best = better(own_best, offer);
        const int64 edges = starts[target + 1] - starts[target];
        if (COMPARE_AND_SWAP(marks + target, 0, 1)) continue;
        own_work += edges;
        APPEND(target, notes + HEADER, rows - HEADER, size)
      }
    } }
    if (held_count) FLUSH(notes + HEADER, rows - HEADER, size)
    add_up(work_ahead, own_work);
"""

# A GPU's thread reads the start of its row alone. Then the warp finishes each long row together.
_PULL = """
    const T unbeaten = tallied(bound);
    const int64 padded = (rows + LANES - 1) / LANES * LANES;
    int64 found = 0;
    EACH_BLOCK { EACH_ROW(int64, row, padded) {
      const T old = row < rows ? values[row] : WORST;
      T value = old;
      int64 at = 0, stop = 0;
      if (row < rows && IS_OPEN(value)) at = indptr[row], stop = indptr[row + 1];
      for (const int64 end = LESSER(stop, at + ALONE); at < end && IS_OPEN(value); at++)
        READ_EDGE(value, at)
      if (!IS_OPEN(value)) at = stop;
      if (ANY_LANE(at < stop)) for (int lane = 0; lane < LANES; lane++) {
        const int64 end = FROM_TEAM(stop, lane, LANES);
        int64 next = FROM_TEAM(at, lane, LANES);
        if (next >= end) continue;
        T shared = FROM_TEAM(value, lane, LANES);
        for (; next < end && !ANY_LANE(!IS_OPEN(shared)); next += LANES * IN_FLIGHT(4))
          UNROLL for (int k = 0; k < IN_FLIGHT(4); k++)
            READ_EDGE(shared, LESSER(next + k * LANES + THREAD % LANES, end - 1))
        WARP_REDUCE(shared, better);
        if (lane == THREAD % LANES) value = shared;
      }
      if (row >= rows) continue;
      if (value BEATS old) values[row] = value, marks[row] = 1;
      if (value BEATS old || marks[row]) found++, own_best = better(own_best, value);
    } }
    add_up(size, found);
"""
_READ_EDGE = """
#define IS_OPEN(value) (!IS_UNIFORM || unbeaten BEATS (value))
#define READ_EDGE(value, entry) { \\
  const int64 edge = entry, node = places[edge]; \\
  if (is_sender[node]) { const T sent = offers[node]; value = better(value, PULLED); } }
"""

_FINISH = """
    if (THREAD) return;
    const int has_list = !pulls && *size <= rows - HEADER && *work_ahead <= most_work;
    if (rows > HEADER) notes[0] = has_list ? stamp : 0, notes[1] = stamp >> 32, notes[2] = *size;
    *own_size = *size, *own_value = tallied(best);
    *piece_count = *work = *bound = *size = *work_ahead = *best = 0;
"""


class FrontierKernels:
    def __init__(self, equation: Equation, context: EmitContext) -> None:
        op, split = equation.op, equation.results[0].split
        assert isinstance(op, Relax) and split
        self._equation, self._context, self._semiring = equation, context, op.semiring
        self._dtype = equation.results[0].dtype
        cutoff, halos, self._weights = op.operands(equation)
        self._is_uniform = not self._weights[0].shape
        names = "values", "marks", "notes", "own_size", "own_value"
        named = dict(zip(names, equation.results, strict=True)) | {"cutoff": cutoff}
        named["halo_values"], named["halo_marks"] = halos or equation.results[:2]
        named["weights"], named["outgoing_weights"] = self._weights[0], self._weights[-1]
        self._arrays = {name: (var.dtype, context.buffer(var)) for name, var in named.items()}
        for name in ("indptr", "places", "starts", "targets", *["entries"] * context.has_peers):
            self._arrays[name] = context.table(op.via, name)[:2]

        rows, edges = rows_in(split), context.table(op.via, "places").length
        halo_rows = rows_in(halos[0].split) if halos and halos[0].split else 0
        share, nodes = _PULLS_FROM[self._is_uniform], rows + halo_rows
        self._numbers = {
            "rows": rows,
            "halo_rows": halo_rows,
            "room": nodes + edges // _PIECE,
            "most_work": late(lambda total: int(total * share), nodes + edges),
            "stamp": Late(lambda sizes: hash((sizes.split(split), sizes.rank)) | 1),
        }
        lengths = {"offers": nodes, "is_sender": nodes, "pieces": self._numbers["room"]}
        dtypes = {"offers": self._dtype, "is_sender": np.dtype(bool)}
        for name, length in (lengths | dict.fromkeys(_TALLIES, 1)).items():
            dtype = dtypes.get(name, _WORD)
            self._arrays[name] = dtype, context.scratch(length * dtype.itemsize)
        self._blocks: Any = late(context.device.blocks_for, nodes)
        if context.device.is_host:
            self._blocks = late(min, self._blocks, _BLOCKS_PER_THREAD * context.device.threads)

    def routines(self) -> list[Routine]:
        relax = f"if (pulls) {{{_PULL}}} else {{{_PUSH}}}\nkeep_best(best, own_best);"
        return [
            *self._copies(),
            self._kernel("send", _START + _SEND, self._blocks),
            self._kernel("relax", _READ_EDGE + _START + _PULLS + relax, self._blocks),
            self._kernel("count", _START + _PULLS + _FINISH, 1),
        ]

    def _copies(self) -> list[Routine]:
        """Copies the frontier's arrays that cannot be updated in place, if there are any."""
        source, context, pairs = Source(), self._context, []
        for old, new in zip(self._equation.args[:3], self._equation.results, strict=False):
            if context.buffer(old) != context.buffer(new):
                pairs.append([source.pointer(v.dtype, context.buffer(v)) for v in (new, old)])
        copies = " ".join(f"{new}[row] = {old}[row];" for new, old in pairs)
        source.write(f"""
            if ({ENDED}) return;
            EACH_BLOCK {{ EACH_ROW(int64, row, {source.integer(self._numbers["rows"])}) {{
              {copies} }} }}
        """)
        return [context.device.routine(source, self._numbers["rows"], "copy")] * bool(pairs)

    def _kernel(self, name: str, text: str, blocks: Any) -> Routine:
        source = Source()
        source.helper("frontier", self._spelled_out(source, _HELPERS))
        text = self._spelled_out(source, text)
        source.write(f"if ({ENDED}) return;")
        used = set(re.findall(r"\w+", text))
        for own, (dtype, address) in self._arrays.items():
            if own in used:
                source.write(f"{c_type(dtype)} *const {own} = {source.pointer(dtype, address)};")
        for own, number in self._numbers.items():
            source.write(f"const int64 {own} = {source.integer(number)};")
        source.write(text)
        return source.finish(
            blocks, Grid.UNEVEN if self._context.device.is_host else Grid.WAVE, name
        )

    def _spelled_out(self, source: Source, text: str) -> str:
        dtype, (add, multiply), is_uniform = self._dtype, self._semiring, self._is_uniform

        def offer(weight: str, value: str) -> str:
            """Adding zero turns -0.0 into 0.0, or the result would depend on which came first."""
            if multiply != "second":
                weight = scalars.cast(source, weight, self._weights[0].dtype, dtype)
                value = scalars.call(source, multiply, dtype, weight, value)
            return f"({value} + 0)"

        pushed = "weights[entries[at]]" if self._context.has_peers else "outgoing_weights[at]"
        words = {
            "T": c_type(dtype),
            "W": f"uint{8 * dtype.itemsize}",
            "BEATS": "<" if add == "minimum" else ">",
            "WORST": scalars.neutral(source, add, dtype),
            "IS_FLOAT": str(int(dtype.kind == "f")),
            "IS_UNIFORM": str(int(is_uniform)),
            "SENT": offer("*weights", "value") if is_uniform else "value",
            "PUSHED": "sent" if is_uniform else offer(pushed, "sent"),
            "PULLED": "sent" if is_uniform else offer("weights[edge]", "sent"),
        }
        return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)
