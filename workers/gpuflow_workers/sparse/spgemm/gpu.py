"""A GPU's kernels. Atomic operations touch only indices, so the values' order of adding is fixed.

A row's columns are found in a hash table in shared memory, by 8 lanes or by a warp, and a row that
overflows both goes to a whole block with a bitmap. Its values are summed in shared memory too, a
piece of the row at a time, with the lanes spread along one row of the right factor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...codegen.ctext.dialects import CUDA_THREADS, UNEVEN_THREADS, WARP
from ...codegen.ctext.source import ENDED, Grid, Routine, Source
from ...codegen.ctext.stand_ins import length_of
from ...contract.sizes import late
from ...devices.base import Device
from ..patterns import LocalRows
from .factors import Factors, declare, write_verdict


class _Team(NamedTuple):
    """The lanes that share a row, and the most entries that it may have in the result and in A."""

    lanes: int
    entries: int
    terms: int


_FEW, _WARP = _Team(8, 64, 256), _Team(WARP, 512, 4096)
_PIECE = 256
"""The most entries of a long row that a warp sums at once."""
_BITMAP_WORDS = 8192
_BUSY_WARPS = 8192
_PENDING = -1

_HELPERS = f"""
#define ALL 0xffffffffu
#define IS_FOR_FEW(entries, terms) ((entries) <= {_FEW.entries} && (terms) <= {_FEW.terms})
#define IS_FOR_WARP(entries, terms) ((entries) <= {_WARP.entries} && (terms) <= {_WARP.terms})
#define WARP_ID ((int64)block * (THREADS / 32) + THREAD / 32)
#define WARPS ((int64)blocks * (THREADS / 32))
// How many of some rising columns lie below one.
FUNCTION int below(const int *columns, int n, int column) {{
  if (!n) return 0;
  int at = 0;
  for (; n > 1; n -= n >> 1) at += columns[at + (n >> 1)] < column ? n >> 1 : 0;
  return at + (columns[at] < column);
}}
"""


def _source(device: Device, factors: Factors, result: LocalRows | None) -> Source:
    source = Source()
    source.helper("spgemm", _HELPERS)
    declare(source, device, factors, result)
    source.write(f"const int64 rows = {source.integer(length_of(factors.left.indptr) - 1)};")
    return source


def _each_row_of_few(source: Source) -> Any:
    """A warp's teams stay in step, so those past the last row have a turn too."""
    teams = WARP // _FEW.lanes
    return source.scope(
        f"for (int64 row = WARP_ID * {teams} + THREAD % 32 / {_FEW.lanes}; "
        f"row - THREAD % 32 / {_FEW.lanes} < rows; row += WARPS * {teams})"
    )


def _finish(source: Source, team: _Team, units: Any, name: str) -> Routine:
    """A whole warp looks at 32 units, far apart, and takes those that are for it in turn."""

    def blocks(units: int) -> int:
        warps = max(units // WARP + 1, min(units, _BUSY_WARPS))
        warps = units * team.lanes // WARP + 1 if team is _FEW else warps
        return warps // (UNEVEN_THREADS // WARP) + 1

    return source.finish(late(blocks, units), Grid.UNEVEN, name)


def _write_hashing(source: Source, team: _Team, factors: Factors, keeps: bool) -> None:
    """Of the entries of A from `low` to `high`. It leaves `n`, which is too many on an overflow."""
    lanes, most, slots = team.lanes, team.entries, 2 * team.entries
    mean = len(factors.right.indices) // max(1, len(factors.right.indptr) - 1)
    across = min(lanes, 1 << max(0, mean.bit_length() - 3))
    source.write(f"""
        __shared__ int4 tables[THREADS / {lanes}][{slots // 4}];
        __shared__ int lists[THREADS / {lanes}][{most if keeps else 1}], found[THREADS / {lanes}];
        const int team = THREAD / {lanes}, lane = THREAD % {lanes};
        int *table = (int *)tables[team], *list = lists[team];
        __syncwarp();
        UNROLL for (int i = 0; i < {slots // 4}; i += {lanes})
          tables[team][i + lane] = make_int4(-1, -1, -1, -1);
        if (!lane) found[team] = 0;
        __syncwarp();
        int across = {source.integer(across)};
        while (across < {lanes} && 2 * across * (high - low) <= {lanes}) across *= 2;
        const int shift = __popc(across - 1);
        bool is_full = false;
        for (int k = low + (lane >> shift); k < high && !is_full; k += {lanes} >> shift) {{
          const int start = b_indptr[a_indices[k]], length = b_indptr[a_indices[k] + 1] - start;
          const int *columns = OF_B(indices, start);
          if (length > {most}) is_full = true, atomicAdd(found + team, {most + 1});
          for (int p = lane & (across - 1); p < length && !is_full; p += across) {{
            const int column = columns[p];
            int slot = column * 0x9E3779B1u >> {33 - slots.bit_length()};
            for (;; slot = (slot + 1) & {slots - 1}) {{
              int seen = ((volatile int *)table)[slot];
              if (seen < 0 && (seen = atomicCAS(table + slot, -1, column)) < 0) {{
                // Each lane stops at its first column too many, so the table never fills.
                const int place = atomicAdd(found + team, 1);
                is_full = place >= {most};
                {"list[place] = column;" * keeps}
                break;
              }}
              if (seen == column) break;
            }}
          }}
        }}
        __syncwarp();
        const int n = found[team];
    """)


def _write_sorting(source: Source, team: _Team) -> None:
    """A bitonic sort of the list, into the row of the result that starts at `first`."""
    lanes = team.lanes
    source.write(f"""
        int size = 1;
        while (__any_sync(ALL, size < n)) size *= 2;
        for (int i = n + lane; i < size; i += {lanes}) list[i] = 0x7fffffff;
        __syncwarp();
        for (int run = 2; run <= size; run *= 2)
          for (int gap = run / 2; gap; gap /= 2) {{
            for (int pair = lane; pair < size / 2; pair += {lanes}) {{
              const int i = 2 * pair - (pair & (gap - 1)), x = list[i], y = list[i + gap];
              if ((x > y) == !(i & run)) list[i] = y, list[i + gap] = x;
            }}
            __syncwarp();
          }}
        for (int i = lane; i < n; i += {lanes}) c_indices[first + i] = list[i];
    """)


def _each_of_warp(source: Source, units: str, choice: str) -> Any:
    """`choice` sets `is_taken` for `unit`. Inside, `holder` is the lane of a unit that is taken."""
    source.write(f"for (int64 base = WARP_ID; base < {units}; base += 32 * WARPS) {{")
    source.write("const int64 unit = base + THREAD % 32 * WARPS;\nbool is_taken = false;")
    source.write(choice)
    return source.scope(
        "for (uint32 rest = __ballot_sync(ALL, is_taken), holder; "
        "holder = __ffs(rest) - 1, rest; rest &= rest - 1)"
    )


def _count_few(device: Device, factors: Factors, counts: Any) -> Routine:
    source = _source(device, factors, None)
    with _each_row_of_few(source):
        source.write(f"""
            const int low = a_indptr[LESSER(row, rows)], stop = a_indptr[LESSER(row + 1, rows)];
            const int high = stop - low <= {_FEW.terms} ? stop : low;
        """)
        _write_hashing(source, _FEW, factors, keeps=False)
        source.write(f"""
            if (row < rows && !lane)
              {device.argument(source, counts)}[row] = IS_FOR_FEW(n, stop - low) ? n : {_PENDING};
        """)
    return _finish(source, _FEW, len(counts), "count short products")


def _count_warp(device: Device, factors: Factors, counts: Any, state: "State") -> Routine:
    source = _source(device, factors, None)
    own, long_rows, words = (device.argument(source, a) for a in (counts, state.rows, state.words))
    with _each_of_warp(source, "rows", f"is_taken = unit < rows && {own}[unit] < 0;"):
        source.write(f"""
            const int row = base + holder * WARPS, low = a_indptr[row], stop = a_indptr[row + 1];
            const int high = stop - low <= {_WARP.terms} ? stop : low;
        """)
        _write_hashing(source, _WARP, factors, keeps=False)
        source.write(f"""
            if (!lane) {{
              const bool fits = IS_FOR_WARP(n, stop - low);
              {own}[row] = fits ? n : 0;
              if (!fits) {long_rows}[ATOMIC_ADD({words} + {_LONG}, 1)] = row;
            }}
        """)
    source.write("}")
    return _finish(source, _WARP, len(counts), "count middling products")


def _fill_few(device: Device, factors: Factors, result: LocalRows) -> Routine:
    source = _source(device, factors, result)
    with _each_row_of_few(source):
        source.write("""
            const int64 at = LESSER(row, rows), next = LESSER(row + 1, rows);
            const int low = a_indptr[at], stop = a_indptr[next], first = c_indptr[at];
            const int high = IS_FOR_FEW(c_indptr[next] - first, stop - low) ? stop : low;
        """)
        _write_hashing(source, _FEW, factors, keeps=True)
        _write_sorting(source, _FEW)
    return _finish(source, _FEW, len(result.indptr), "fill short products")


def _fill_warp(device: Device, factors: Factors, result: LocalRows) -> Routine:
    source = _source(device, factors, result)
    choice = """
        if (unit < rows) {
          const int entries = c_indptr[unit + 1] - c_indptr[unit];
          const int terms = a_indptr[unit + 1] - a_indptr[unit];
          is_taken = !IS_FOR_FEW(entries, terms) && IS_FOR_WARP(entries, terms);
        }
    """
    with _each_of_warp(source, "rows", choice):
        source.write("""
            const int row = base + holder * WARPS, first = c_indptr[row];
            const int low = a_indptr[row], high = a_indptr[row + 1];
        """)
        _write_hashing(source, _WARP, factors, keeps=True)
        _write_sorting(source, _WARP)
    source.write("}")
    return _finish(source, _WARP, len(result.indptr), "fill middling products")


_LONG, _LONG_ENTRIES, _TICKETS = range(3)


class State(NamedTuple):
    """What counting leaves for filling."""

    rows: Any
    """The long ones."""
    words: Any
    """How many those are, their entries so far, and the next that each pass is to take."""
    has_long_rows: bool = True


def _long_rows(device: Device, factors: Factors, state: State, target: Any, most: int) -> Routine:
    """It counts into an array, or fills a result. Its bitmap is a window that moves along a row."""
    fills, warps = isinstance(target, LocalRows), CUDA_THREADS // WARP
    source, of_warp = _source(device, factors, target if fills else None), _BITMAP_WORDS // warps
    rows, words = device.argument(source, state.rows), device.argument(source, state.words)
    writing = """
        int at = c_indptr[row] + done + before;
        for (int i = first + lane; i < first + OF_WARP; i += 32) {
          uint32 word = bitmap[i];
          if (!__any_sync(ALL, word)) continue;
          int through = __popc(word);
          UNROLL for (int d = 1; d < 32; d *= 2) {
            const int other = __shfl_up_sync(ALL, through, d);
            if (lane >= d) through += other;
          }
          for (int place = at + through - __popc(word); word; word &= word - 1)
            c_indices[place++] = low + 32 * i + __ffs(word) - 1;
          at += __shfl_sync(ALL, through, 31);
        }"""
    noting = "" if fills else f"{device.argument(source, target)}[row] = done, "
    source.write(f"""
        constexpr int OF_WARP = {of_warp}, WINDOW = {32 * _BITMAP_WORDS}, NONE = 0x7fffffff;
        __shared__ uint32 bitmap[{_BITMAP_WORDS}];
        __shared__ int totals[{warps}], next_low, taken;
        volatile int64 *words = {words};
        const int warp = THREAD / 32, lane = THREAD % 32, first = warp * OF_WARP;
        for (int i = first + lane; i < first + OF_WARP; i += 32) bitmap[i] = 0;
        for (;;) {{
          BARRIER();
          if (!THREAD) {{
            const int64 ticket = ATOMIC_ADD({words} + {_TICKETS + fills}, 1);
            const bool goes_on = words[{_LONG_ENTRIES}] <= {source.integer(most)};
            taken = goes_on && ticket < words[{_LONG}] ? {rows}[ticket] : -1, next_low = NONE;
          }}
          BARRIER();
          const int row = taken;
          if (row < 0) return;
          const int k_first = a_indptr[row], k_stop = a_indptr[row + 1];
          int least = NONE, done = 0;
          for (int k = k_first + THREAD; k < k_stop; k += THREADS) {{
            const int start = b_indptr[a_indices[k]];
            if (start < b_indptr[a_indices[k] + 1]) least = min(least, *OF_B(indices, start));
          }}
          for (;;) {{
            if (least != NONE) atomicMin(&next_low, least);
            BARRIER();
            const int low = next_low;
            BARRIER();
            if (low == NONE) break;
            if (!THREAD) next_low = NONE;
            least = NONE;
            // Each lane finds the part of one row of B that is in the window, and all then mark it.
            for (int base = k_first + warp; base < k_stop; base += THREADS) {{
              const int k = base + lane * {warps};
              int start = 0, from = 0, to = 0;
              if (k < k_stop) {{
                start = b_indptr[a_indices[k]], to = b_indptr[a_indices[k] + 1] - start;
                const int *columns = OF_B(indices, start);
                if (done) from = below(columns, to, low);
                if (from < to && columns[to - 1] - low >= WINDOW)
                  least = min(least, columns[to = below(columns, to, low + WINDOW)]);
              }}
              for (uint32 rest = __ballot_sync(ALL, from < to); rest; rest &= rest - 1) {{
                const int holder = __ffs(rest) - 1, theirs = __shfl_sync(ALL, start, holder);
                const int *columns = OF_B(indices, theirs), stop = __shfl_sync(ALL, to, holder);
                _Pragma("unroll 4")
                for (int p = __shfl_sync(ALL, from, holder) + lane; p < stop; p += 32)
                  atomicOr(bitmap + ((columns[p] - low) >> 5), 1u << ((columns[p] - low) & 31));
              }}
            }}
            BARRIER();
            int ones = 0, before = 0, all = 0;
            for (int i = first + lane; i < first + OF_WARP; i += 32) ones += __popc(bitmap[i]);
            UNROLL for (int d = 16; d; d /= 2) ones += from_lane(ones, d);
            if (!lane) totals[warp] = ones;
            BARRIER();
            UNROLL for (int w = 0; w < {warps}; w++)
              all += totals[w], before += w < warp ? totals[w] : 0;
            if (ones) {{
              {writing * fills}
              for (int i = first + lane; i < first + OF_WARP; i += 32) bitmap[i] = 0;
            }}
            done += all;
          }}
          {f"if (!THREAD) {noting}ATOMIC_ADD({words} + {_LONG_ENTRIES}, done);" * (not fills)}
        }}
    """)
    blocks = min(len(state.rows) + 1, 4 * device.processors)
    return source.finish(blocks, Grid.WAVE, f"{'fill' if fills else 'count'} long products")


def working_bytes(device: Device, factors: Factors) -> int:
    return 24 * len(factors.left.indptr)


def count(device: Device, factors: Factors, most: int) -> tuple[Any, int, State]:
    """The result's `indptr` and its entries. Past the `most`, it stops, and those are too few."""
    rows = len(factors.left.indptr) - 1
    cells = device.xp.zeros(rows + 5, np.int64)  # one copy brings the total and the state's words
    counts, state = cells[1 : rows + 1], State(device.empty(rows, np.int32), cells[rows + 1 :])
    device.start(
        _count_few(device, factors, counts),
        _count_warp(device, factors, counts, state),
        _long_rows(device, factors, state, counts, most),
    )
    if rows:
        counts[:] = device.xp.cumsum(counts)
    total, long_rows = map(int, device.to_host(cells[rows : rows + 2]))
    return cells[: rows + 1], total, state._replace(has_long_rows=bool(long_rows))


def fill(device: Device, factors: Factors, result: LocalRows, state: State, verdict: Any) -> None:
    """The result's columns and, if the factors have values, then its values."""
    left, right, halo, pattern = (part._replace(data=None) for part in (*factors[:3], result))
    bare = Factors(left, right, halo, factors.width)
    device.start(_fill_few(device, bare, pattern), _fill_warp(device, bare, pattern))
    if state.has_long_rows:
        device.start(_long_rows(device, bare, state, pattern, 2**62))
    if verdict is not None:
        device.start(*value_kernels(device, factors, result, int, verdict))


def _write_sums(source: Source, lanes: int, most: int, noted: str) -> None:
    """Of the `n` entries from `first`, over those of A from `low` to `high`."""
    folded = "terms |= terms >> 16, terms = (terms | terms >> 8) & 255;" * (lanes < WARP)
    source.write(f"""
        __shared__ int all_columns[THREADS / {lanes}][{most} + {lanes % WARP}];
        __shared__ T all_sums[THREADS / {lanes}][{most} + {lanes % WARP}];
        const int lane = THREAD % {lanes};
        int *wanted = all_columns[THREAD / {lanes}];
        T *sums = all_sums[THREAD / {lanes}];
        __syncwarp();
        for (int i = lane; i < n; i += {lanes}) wanted[i] = c_indices[first + i], sums[i] = ZERO;
        __syncwarp();
        for (int k = low + lane; __any_sync(ALL, k < high); k += {lanes}) {{
          int start = 0, length = 0;
          T factor = ZERO;
          if (k < high) {{
            start = b_indptr[a_indices[k]], length = b_indptr[a_indices[k] + 1] - start;
            factor = a_data[k];
            if (length && (is_piece || length > 4 * n)) {{
              const int *columns = OF_B(indices, start), from = below(columns, length, wanted[0]);
              length = below(columns + from, length - from, wanted[n - 1] + 1), start += from;
            }}
          }}
          uint32 terms = __ballot_sync(ALL, length);
          {folded}
          for (; terms; terms &= terms - 1) {{
            const int holder = __ffs(terms) - 1, at = __shfl_sync(ALL, start, holder, {lanes});
            const int count = __shfl_sync(ALL, length, holder, {lanes});
            const T a = of_lane(factor, holder, {lanes}), *values = OF_B(data, at);
            const int *columns = OF_B(indices, at);
            if (count <= 4 * n)
              for (int p = lane; p < count; p += {lanes}) {{
                const int column = columns[p];
                const T b = values[p];
                int i = 0;
                for (int rest = n; rest > 1; rest -= rest >> 1)
                  i += wanted[i + (rest >> 1)] <= column ? rest >> 1 : 0;
                if (wanted[i] == column) sums[i] = with_term(sums[i], a, b);
              }}
            else  // only a mask is so much shorter than a row of B
              for (int i = lane; i < n; i += {lanes}) {{
                const int p = below(columns, count, wanted[i]);
                if (p < count && columns[p] == wanted[i])
                  sums[i] = with_term(sums[i], a, values[p]);
              }}
            __syncwarp();
          }}
        }}
        for (int i = lane; i < n; i += {lanes}) {{
          const T sum = c_data[first + i] = sums[i];
          {noted}
        }}
    """)


_OF_LANE = """
template <class V> FUNCTION V of_lane(V value, int lane, int lanes) {
  return __shfl_sync(ALL, value, lane, lanes);
}
FUNCTION complex64 of_lane(complex64 z, int lane, int lanes) {
  return {of_lane(z.re, lane, lanes), of_lane(z.im, lane, lanes)};
}
FUNCTION complex128 of_lane(complex128 z, int lane, int lanes) {
  return {of_lane(z.re, lane, lanes), of_lane(z.im, lane, lanes)};
}
"""


def value_kernels(
    device: Device,
    factors: Factors,
    result: LocalRows,
    scratch: Callable[[Any], Any],
    verdict: Any = None,
) -> list[Routine]:
    """For any pattern of the result. Terms outside it are left out."""

    def begin() -> tuple[Source, str]:
        source = _source(device, factors, result)
        source.helper("of_lane", _OF_LANE)
        source.write(f"if ({ENDED}) return;")
        return source, write_verdict(source, device, result.data.dtype, verdict)

    (short, noted), rows = begin(), length_of(result.indptr) - 1
    with _each_row_of_few(short):
        short.write("""
            const int64 here = LESSER(row, rows), next = LESSER(row + 1, rows);
            const int low = a_indptr[here], stop = a_indptr[next], first = c_indptr[here];
            const int entries = c_indptr[next] - first;
            const int n = IS_FOR_FEW(entries, stop - low) ? entries : 0;
            const int high = n ? stop : low;
            const bool is_piece = false;
        """)
        _write_sums(short, _FEW.lanes, _FEW.entries, noted)

    # The first units are the rows' first pieces. At most one later piece starts in each aligned run
    # of entries, in the row that has the run's first entry, so those runs are the other units.
    (long, noted), runs = begin(), length_of(result.indices) // _PIECE + 1
    choice = f"""
        int own_row = 0, own_first = 0;
        if (unit < rows) {{
          own_row = unit, own_first = c_indptr[unit];
          const int entries = c_indptr[unit + 1] - own_first;
          is_taken = entries && !IS_FOR_FEW(entries, a_indptr[unit + 1] - a_indptr[unit]);
        }} else if ((unit - rows) * {_PIECE} < c_indptr[rows]) {{
          const int entry = (unit - rows) * {_PIECE};
          own_row = below(c_indptr, rows, entry + 1) - 1;
          own_first = entry + ((c_indptr[own_row] - entry) & {_PIECE - 1});
          is_taken = own_first > c_indptr[own_row] && own_first < c_indptr[own_row + 1];
        }}
    """
    with _each_of_warp(long, f"rows + {long.integer(runs)}", choice):
        long.write(f"""
            const int row = __shfl_sync(ALL, own_row, holder);
            const int first = __shfl_sync(ALL, own_first, holder), end = c_indptr[row + 1];
            const int n = min(end - first, {_PIECE}), low = a_indptr[row], high = a_indptr[row + 1];
            const bool is_piece = n < end - c_indptr[row];
        """)
        _write_sums(long, WARP, _PIECE, noted)
    long.write("}")
    return [
        _finish(short, _FEW, rows, "sum short products"),
        _finish(long, _WARP, rows + runs, "sum long products"),
    ]
