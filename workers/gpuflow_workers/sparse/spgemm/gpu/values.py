"""Sums a product's values in shared memory, for any pattern of the result.

A few lanes take a short row, and a warp takes a piece of a longer one. They go through A's row in
order, and find each term's place by a binary search.

A short row has up to 64 entries and takes 8 lanes. A piece has 512 entries.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ....codegen.ctext.dialects import WARP
from ....codegen.ctext.source import ENDED, Grid, Routine, Source
from ....codegen.ctext.stand_ins import length_of
from ....devices.base import Device
from ...patterns import LocalRows
from ..arguments import bound, number, words_of
from ..factors import Factors
from .teams import FEW, begin, blocks_for, each_row_of_few, each_taken

SHORT_ROW, SHORT_TERMS = 64, 128
"""The most entries of a short row, in the result and in A."""
_PIECE = 512
_AHEAD = 3
"""The entries of A that each lane of a warp loads at once, which hides their latency."""

_HELPERS = f"""
#define IS_SHORT(entries, terms) ((entries) <= {SHORT_ROW} && (terms) <= {SHORT_TERMS})
template <class V> FUNCTION V of_lane(V value, int lane, int lanes) {{
  return __shfl_sync(ALL, value, lane, lanes);
}}
FUNCTION complex64 of_lane(complex64 z, int lane, int lanes) {{
  return {{of_lane(z.re, lane, lanes), of_lane(z.im, lane, lanes)}};
}}
FUNCTION complex128 of_lane(complex128 z, int lane, int lanes) {{
  return {{of_lane(z.re, lane, lanes), of_lane(z.im, lane, lanes)}};
}}
// Where a column is among some that rise and are padded to a power of two, or else `MOST`.
template <int MOST> FUNCTION int place_of(const int *wanted, int size, int column) {{
  const char *bytes = (const char *)wanted;
  int at = 0;
  #define HALVE(step) at += *(const int *)(bytes + at + 4 * (step)) <= column ? 4 * (step) : 0;
  if (size > 32) {{
    UNROLL for (int step = MOST / 2; step > 16; step /= 2) if (step < size) HALVE(step)
  }}
  UNROLL for (int step = 16; step; step /= 2) HALVE(step)
  return *(const int *)(bytes + at) == column ? at >> 2 : MOST;
}}
"""

# Rows of B are short here, so a warp takes 32 terms at once. Terms of one place take turns.
_TERM_BY_LANE = f"""
    const int end = running_sum<32>(length), total = __shfl_sync(ALL, end, 31);
    if (total < 20 * __popc(holders)) {{
      SELDOM_REPEATED for (int term = lane; term - lane < total; term += 32) {{
        int holder = 0, i = -1 - lane;
        UNROLL for (int step = 16; step; step /= 2)
          holder += __shfl_sync(ALL, end, holder + step - 1) <= term ? step : 0;
        const int at = __shfl_sync(ALL, start + length - end, holder) + term;
        const T a = of_lane(factor, holder, 32);
        T b = ZERO;
        if (term < total) {{
          const int column = *OF_B(indices, at);
          b = *OF_B(data, at);
          const int place = place_of<{_PIECE}>(wanted, size, column);
          if (place < {_PIECE}) i = place;
        }}
        const int turn = __popc(__match_any_sync(ALL, i) & ((1u << lane) - 1));
        for (int now = 0; __any_sync(ALL, now <= turn); now++) {{
          if (now == turn && i >= 0) sums[i] = with_term(sums[i], a, b);
          __syncwarp();
        }}
      }}
      continue;
    }}
"""


def _write_sums(source: Source, lanes: int, most: int, ahead: int) -> None:
    """Sums the result's `n` entries from `first`, over A's entries from `low` to `high`."""
    folded = "holders |= holders >> 16, holders = (holders | holders >> 8) & 255;"
    each = f"UNROLL for (int u = 0; u < {ahead}; u++)"
    source.write(f"""
        __shared__ int all_columns[THREADS / {lanes}][{most + FEW}];
        __shared__ T all_sums[THREADS / {lanes}][{most + lanes}];
        const int lane = threadIdx.x % {lanes};
        int *wanted = all_columns[threadIdx.x / {lanes}], size = 32;
        T *sums = all_sums[threadIdx.x / {lanes}];
        while (__any_sync(ALL, size < n)) size *= 2;
        __syncwarp();
        SELDOM_REPEATED for (int from = lane; from < size; from += 32)
          UNROLL for (int i = from; i < from + 32; i += {lanes})
            wanted[i] = i < n ? c_indices[first + i] : NONE, sums[i] = ZERO;
        __syncwarp();
        for (int k = low + lane; __any_sync(ALL, k < high); k += {ahead * lanes}) {{
          int starts[{ahead}], lengths[{ahead}], lows[{ahead}], highs[{ahead}];
          T factors[{ahead}];
          {each} {{
            const int own_k = min(k + u * {lanes}, high - 1);
            starts[u] = low < high ? a_indices[own_k] : 0;
            factors[u] = low < high ? a_data[own_k] : ZERO;
          }}
          {each} {{
            const int of_b = starts[u];
            starts[u] = b_indptr[of_b];
            lengths[u] = k + u * {lanes} < high ? b_indptr[of_b + 1] - starts[u] : 0;
          }}
          {each} if (is_piece && lengths[u]) {{
            const int *columns = OF_B(indices, starts[u]);
            lows[u] = columns[0], highs[u] = columns[lengths[u] - 1];
          }}
          {each} {{
            int start = starts[u], length = lengths[u];
            const T factor = factors[u];
            if (length && is_piece && (highs[u] < wanted[0] || lows[u] > wanted[n - 1])) length = 0;
            if (length > (is_piece ? 2 : 4 * n)) {{
              const int *columns = OF_B(indices, start), from = below(columns, length, wanted[0]);
              length = below(columns + from, length - from, wanted[n - 1] + 1), start += from;
            }}
            uint32 holders = __ballot_sync(ALL, length);
            if (!holders) continue;
            {_TERM_BY_LANE if lanes == WARP else folded}
            EACH_HOLDER(holder, holders) {{
              const int at = __shfl_sync(ALL, start, holder, {lanes});
              const int count = __shfl_sync(ALL, length, holder, {lanes});
              const T a = of_lane(factor, holder, {lanes}), *values = OF_B(data, at);
              const int *columns = OF_B(indices, at);
              if (count <= 4 * n)
                SELDOM_REPEATED for (int p = lane; p < count; p += {lanes}) {{
                  // A term outside the pattern goes to the lane's spare cell, so no load waits.
                  const T b = values[p];
                  const int place = place_of<{most}>(wanted, size, columns[p]);
                  const int i = place < {most} ? place : {most} + lane;
                  sums[i] = with_term(sums[i], a, b);
                }}
              else  // only a mask is so much shorter than a row of B
                SELDOM_REPEATED for (int i = lane; i < n; i += {lanes}) {{
                  const int p = below(columns, count, wanted[i]);
                  if (p < count && columns[p] == wanted[i])
                    sums[i] = with_term(sums[i], a, values[p]);
                }}
              __syncwarp();
            }}
          }}
        }}
        SELDOM_REPEATED for (int i = lane; i < n; i += {lanes})
          JUDGE(c_data[first + i] = sums[i]);
    """)


def _begin(dtype: np.dtype, has_halo: bool) -> Source:
    source = begin(dtype, has_halo)
    source.helper("of_lane", _HELPERS)
    source.write(f"if ({ENDED}) return;")
    return source


@cache
def _short_rows(dtype: np.dtype, has_halo: bool) -> Routine:
    with each_row_of_few(source := _begin(dtype, has_halo)):
        source.write("""
            const uint32 here = LESSER(row, (uint32)rows), next = LESSER(row + 1, (uint32)rows);
            const int low = a_indptr[here], stop = a_indptr[next], first = c_indptr[here];
            const int entries = c_indptr[next] - first;
            const int n = IS_SHORT(entries, stop - low) ? entries : 0, high = n ? stop : low;
            const bool is_piece = false;
        """)
        _write_sums(source, FEW, SHORT_ROW, 1)
    return source.finish(0, Grid.UNEVEN, "sum short products", resident=12)


@cache
def _pieces(dtype: np.dtype, has_halo: bool) -> Routine:
    """The kernel for long rows. Its units are the rows' first pieces, then runs of entries.

    The runs are aligned, so at most one later piece starts in each, and it is in the row of the
    run's first entry.
    """
    number(source := _begin(dtype, has_halo), "units")
    choice = f"""
        int own_row = 0, own_first = 0;
        if (unit < rows) {{
          own_row = unit, own_first = c_indptr[unit];
          const int entries = c_indptr[unit + 1] - own_first;
          is_taken = entries && !IS_SHORT(entries, a_indptr[unit + 1] - a_indptr[unit]);
        }} else if ((unit - rows) * {_PIECE} < c_indptr[rows]) {{
          const int entry = (unit - rows) * {_PIECE};
          own_row = below(c_indptr, rows, entry + 1) - 1;
          own_first = entry + ((c_indptr[own_row] - entry) & {_PIECE - 1});
          is_taken = own_first > c_indptr[own_row] && own_first < c_indptr[own_row + 1];
        }}
    """
    with each_taken(source, "units", choice):
        source.write(f"""
            const int row = __shfl_sync(ALL, own_row, holder);
            const int first = __shfl_sync(ALL, own_first, holder), last = c_indptr[row + 1];
            const int n = min(last - first, {_PIECE});
            const int low = a_indptr[row], high = a_indptr[row + 1];
            const bool is_piece = n < last - c_indptr[row];
        """)
        _write_sums(source, WARP, _PIECE, _AHEAD)
    return source.finish(0, Grid.UNEVEN, "sum long products", resident=9)


def sum_kernels(dtype: np.dtype, has_halo: bool) -> list[Routine]:
    return [_short_rows(dtype, has_halo), _pieces(dtype, has_halo)]


def value_kernels(
    device: Device,
    factors: Factors,
    result: LocalRows,
    scratch: Callable[[Any], Any],
    verdict: Any = None,
) -> list[Routine]:
    """The kernels that sum values on any pattern. Terms outside it are left out."""
    words = words_of(device, factors, result, verdict=verdict)
    return bound_sums(result, factors.has_halo, words, has_pieces=True)


def bound_sums(
    result: LocalRows, has_halo: bool, words: dict[str, Any], has_pieces: bool
) -> list[Routine]:
    """The kernels that sum the result's values. It `has_pieces` unless all its rows are short."""
    dtype, rows = result.data.dtype, words["rows"]
    routines = [bound(_short_rows(dtype, has_halo), words, blocks_for(rows, FEW))]
    if has_pieces:
        units = rows + length_of(result.indices) // _PIECE + 1
        pieces = _pieces(dtype, has_halo)
        routines.append(bound(pieces, words | {"units": units}, blocks_for(units, WARP)))
    return routines
