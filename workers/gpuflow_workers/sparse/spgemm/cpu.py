"""A CPU's kernels. Each thread has a cell for every column, and takes runs of rows in turn.

If most columns are unused, they are renumbered first. A row that has the same columns as the row
before it reuses that row's result columns.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...codegen.ctext.source import ENDED, Routine, Source
from ...devices.base import Device
from ..patterns import LocalRows
from .arguments import array, bound, declared, number, words_of
from .factors import Factors

_RUN = 128
_SLACK = 64
"""Spare cells between two blocks', so that they share no cache line and `sort` may overrun."""
_HELPERS = f"""
#define OWN(cells) (all_##cells + block * (width + {_SLACK}))
#define EACH_RUN(first, rows) \\
  for (int64 first = block * {_RUN}LL; first < rows; first += blocks * {_RUN}LL)
#define EACH_IN_RUN(row, first, rows) \\
  for (int row = first, stop = LESSER(first + {_RUN}, rows); row < stop; row++)
#define EACH_OF_A(row) for (int k = a_indptr[row], k_stop = a_indptr[row + 1]; k < k_stop; k++)
#define EACH_TERM(row, before, step) EACH_OF_A(row) {{ \\
  const int start = b_indptr[a_indices[k]], length = b_indptr[a_indices[k] + 1] - start; \\
  const int *__restrict__ columns = OF_B(indices, start); \\
  before; \\
  for (int p = 0; p < length; p++) {{ const int column = columns[p]; step; }} }}
// The rows of one node have the same columns, in A and so in the result.
#define IS_REPEAT(row, first) (row > first && repeats(a_indptr + row, a_indices))
FUNCTION int repeats(const int *starts, const int *columns) {{
  const int length = starts[1] - starts[0];
  return length > 8 && length == starts[0] - starts[-1] && columns[starts[0]] == columns[starts[-1]]
    && !__builtin_memcmp(columns + starts[0], columns + starts[-1], length * sizeof(int));
}}
#define ADD_TERM sums[column] = with_term(sums[column], a, values[p])
#define TAKE_SUMS(n) for (int p = 0; p < n; p++) {{ \\
  JUDGE(results[p] = sums[sorted[p]]); sums[sorted[p]] = ZERO; }}
#define LOAD_VALUES const T a = a_data[k]; const T *__restrict__ values = OF_B(data, start)
"""
_SORT = """
#define FEW 128
#define REMEMBERED 512
typedef int Eight __attribute__((vector_size(32), aligned(4)));
typedef struct { int n, order[REMEMBERED]; uint64 *bits, *groups; } Sorter;

// Sorts distinct columns, by counting the smaller ones or through a bitmap of two levels.
FUNCTION void sort(int *list, int n, int *__restrict__ sorted, Sorter *own, int alike) {
  int rising = 1, low = 0x7fffffff, high = 0;
  while (rising < n && list[rising - 1] < list[rising]) rising++;
  if (rising >= n && !alike) {
    __builtin_memcpy(sorted, list, n * sizeof(int));
    return;
  }
  if (n > FEW)
    for (int i = 0; i < n; i++) low = LESSER(low, list[i]), high = high < list[i] ? list[i] : high;
  if (n <= FEW || (alike && n <= REMEMBERED) || (int64)n * n < (high - low) >> 9) {
    for (int i = 0; i < n; i += 16) {
      const Eight first = *(Eight *)(list + i), second = *(Eight *)(list + i + 8);
      Eight of_first = {0}, of_second = {0};
      for (int j = 0; j < n; j++) of_first -= first > list[j], of_second -= second > list[j];
      const Eight places[2] = {of_first, of_second};
      for (int j = i; j < LESSER(i + 16, n); j++) {
        const int place = ((const int *)places)[j - i];
        sorted[place] = list[j];
        if (n <= REMEMBERED) own->order[place] = j;
      }
    }
    if (n <= REMEMBERED) own->n = n;
    return;
  }
  uint64 *bits = own->bits, *groups = own->groups;
  for (int i = 0; i < n; i++) {
    bits[list[i] >> 6] |= 1ULL << (list[i] & 63);
    groups[list[i] >> 12] |= 1ULL << (list[i] >> 6 & 63);
  }
  // Few words have a third column, so two are written whether or not they are there.
  int *next = list;
  for (int group = low >> 12; group <= high >> 12; groups[group++] = 0)
    for (uint64 words = groups[group]; words; words &= words - 1) {
      const int word = group << 6 | __builtin_ctzll(words);
      uint64 rest = bits[word];
      int *const end = next + __builtin_popcountll(rest);
      do {
        next[0] = word << 6 | __builtin_ctzll(rest), rest &= rest - 1;
        next[1] = word << 6 | __builtin_ctzll(rest | 1ULL << 63), rest &= rest - 1;
      } while ((next += 2) < end);
      next = end, bits[word] = 0;
    }
  __builtin_memcpy(sorted, list, n * sizeof(int));
}
"""


def _begin(dtype: np.dtype | None, **cells: Any) -> Source:
    """A source with arrays of a cell for each column and block. `OWN(cells)` is a block's part."""
    source = declared(dtype)
    source.helper("runs", _HELPERS)
    for name, kind in cells.items():
        array(source, f"all_{name}", kind)
    return source


def _cells(device: Device, factors: Factors, **kinds: Any) -> dict[str, np.ndarray]:
    """The arrays that `_begin` declares. Only the pages that a kernel touches take memory."""
    count = device.threads * (factors.width + _SLACK)
    return {f"all_{name}": np.zeros(count, kind) for name, kind in kinds.items()}


def working_bytes(device: Device, factors: Factors) -> int:
    itemsize = 0 if factors.left.data is None else factors.left.data.itemsize
    return device.threads * factors.width * (9 + itemsize) + 8 * len(factors.left.indptr)


@cache
def _counting() -> Routine:
    source = _begin(None, marks=np.int32)
    array(source, "counts", np.int64)
    array(source, "total", np.int64)
    number(source, "most")
    source.write("""
        EACH_BLOCK {
          int *__restrict__ marks = OWN(marks);
          EACH_RUN(first, rows) {
            if (*(volatile int64 *)total > most) break;
            int64 in_run = 0;
            int last = 0, alike = 0;
            EACH_IN_RUN(row, first, rows) {
              int n = 0, tag = row + 1;
              if (IS_REPEAT(row, first)) { in_run += counts[row + 1] = last; continue; }
              // Where rows are alike, a branch is foreseen, and saves a store.
              if (alike > 3)
                EACH_TERM(row, , if (marks[column] != tag) { marks[column] = tag; n++; })
              else EACH_TERM(row, , n += marks[column] != tag; marks[column] = tag)
              alike = n == last ? alike + 1 : 0, last = n;
              in_run += counts[row + 1] = n;
            }
            ATOMIC_ADD(total, in_run);
          }
        }
    """)
    return source.finish(0, name="count products")


def count(device: Device, factors: Factors, most: int) -> tuple[Any, int, None]:
    """The result's `indptr` and entry count. Past `most` entries it stops, with too low a count."""
    values = factors.left.data  # both passes are compiled at once
    device.load([_counting().code, _filling(None if values is None else values.dtype).code])
    counts, total = np.zeros(len(factors.left.indptr), np.int64), np.zeros(1, np.int64)
    cells = _cells(device, factors, marks=np.int32)
    words = words_of(device, factors, None, counts=counts, total=total, **cells)
    device.start(bound(_counting(), words | {"most": most}, device.threads))
    return np.cumsum(counts, out=counts), int(total[0]), None


def _kinds(dtype: np.dtype | None) -> dict[str, Any]:
    sums = {} if dtype is None else {"sums": dtype}
    return {"marks": np.int32, "list": np.int32, **sums}


@cache
def _filling(dtype: np.dtype | None) -> Routine:
    source = _begin(dtype, **_kinds(dtype))
    array(source, "bitmaps", np.uint64)
    source.helper("sort", _SORT)
    source.helper("IF_VALUES", f"#define IF_VALUES(...) {'__VA_ARGS__' * (dtype is not None)}")
    source.write("""
        EACH_BLOCK {
          int *__restrict__ marks = OWN(marks), *__restrict__ list = OWN(list);
          IF_VALUES(T *__restrict__ sums = OWN(sums));
          Sorter sorter = {.bits = bitmaps + block * (width / 32 + 128)};
          sorter.groups = sorter.bits + width / 64 + 1;
          int last = 0, alike = 0;
          EACH_RUN(first, rows) EACH_IN_RUN(row, first, rows) {
            int n = 0, tag = row + 1, *__restrict__ sorted = c_indices + c_indptr[row];
            IF_VALUES(T *__restrict__ results = c_data + c_indptr[row]);
            if (IS_REPEAT(row, first)) {
              __builtin_memcpy(sorted, sorted - last, last * sizeof(int));
              IF_VALUES(EACH_TERM(row, LOAD_VALUES, ADD_TERM) TAKE_SUMS(last))
              continue;
            }
            if (alike > 3) EACH_TERM(row, IF_VALUES(LOAD_VALUES),
              if (marks[column] != tag) { marks[column] = tag; list[n++] = column; }
              IF_VALUES(ADD_TERM))
            else EACH_TERM(row, IF_VALUES(LOAD_VALUES),
              list[n] = column; n += marks[column] != tag; marks[column] = tag; IF_VALUES(ADD_TERM))
            alike = n == last ? alike + 1 : 0, last = n;
            // Rows of a stencil, or of one node, find their columns in the same order.
            int done = 0;
            for (int below = -1; n == sorter.n && done < n; done++) {
              const int column = list[sorter.order[done]];
              if (column < below) break;
              sorted[done] = below = column;
              IF_VALUES(JUDGE(results[done] = sums[column]); sums[column] = ZERO);
            }
            if (done == n) continue;
            IF_VALUES(while (done--) sums[sorted[done]] = results[done]);
            sort(list, n, sorted, &sorter, alike > 1);
            IF_VALUES(TAKE_SUMS(n))
          }
        }
    """)
    return source.finish(0, name="fill products")


def fill(device: Device, factors: Factors, result: LocalRows, state: None, verdict: Any) -> None:
    """Writes the result's columns and, if the factors have values, its values in the same pass."""
    dtype = None if result.data is None else result.data.dtype
    cells = _cells(device, factors, **_kinds(dtype))
    cells["bitmaps"] = np.zeros(device.threads * (factors.width // 32 + 128), np.uint64)
    words = words_of(device, factors, result, verdict=verdict, **cells)
    device.start(bound(_filling(dtype), words, device.threads))


@cache
def _summing(dtype: np.dtype) -> Routine:
    source = _begin(dtype, sums=dtype)
    source.write(f"""
        if ({ENDED}) return;
        EACH_BLOCK {{
          T *__restrict__ sums = OWN(sums);
          EACH_RUN(first, rows) EACH_IN_RUN(row, first, rows) {{
            const int low = c_indptr[row], high = c_indptr[row + 1];
            if (low == high) continue;
            for (int p = low; p < high; p++) sums[c_indices[p]] = ZERO;
            EACH_TERM(row, LOAD_VALUES, ADD_TERM)
            for (int p = low; p < high; p++) JUDGE(c_data[p] = sums[c_indices[p]]);
          }}
        }}
    """)
    return source.finish(0, name="sum products")


def value_kernels(
    device: Device,
    factors: Factors,
    result: LocalRows,
    scratch: Callable[[Any], Any],
    verdict: Any = None,
) -> list[Routine]:
    """The kernels that sum values on any pattern. Terms outside it land in unread cells."""
    words, dtype = words_of(device, factors, result, verdict=verdict), result.data.dtype
    words["all_sums"] = scratch((factors.width + _SLACK) * device.threads * dtype.itemsize)
    return [bound(_summing(dtype), words, device.threads)]
