"""A CPU's kernels. Each thread has a cell for every column, and takes runs of rows in turn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...codegen.ctext.source import ENDED, Routine, Source, c_type
from ...codegen.ctext.stand_ins import LateArray, length_of
from ...devices.base import Device
from ..patterns import LocalRows
from .factors import Factors, declare, write_verdict

_RUN = 128
_HELPERS = f"""
#define EACH_RUN(first, rows) \\
  for (int64 first = block * {_RUN}LL; first < rows; first += blocks * {_RUN}LL)
#define EACH_IN_RUN(row, first, rows) \\
  for (int row = first, stop = LESSER(first + {_RUN}, rows); row < stop; row++)
#define EACH_OF_A(row) for (int k = a_indptr[row], k_stop = a_indptr[row + 1]; k < k_stop; k++)
#define ROW_OF_B const int start = b_indptr[a_indices[k]], \\
  length = b_indptr[a_indices[k] + 1] - start, *__restrict__ columns = OF_B(indices, start)
"""
_SORT = """
#define FEW 320
typedef int Eight __attribute__((vector_size(32), aligned(4)));
typedef struct { int n, order[FEW]; uint64 *bits, *groups; } Sorter;

// Rows of a stencil, or of one node, find their columns in the same order as the row before.
FUNCTION int sort_as_before(const int *list, int n, int *__restrict__ sorted, const Sorter *own) {
  if (n != own->n) return 0;
  for (int i = 0, last = -1; i < n; last = sorted[i++])
    if ((sorted[i] = list[own->order[i]]) < last) return 0;
  return 1;
}

// Sorts distinct columns, by counting the smaller ones or through a bitmap of two levels.
FUNCTION void sort(const int *list, int n, int *__restrict__ sorted, Sorter *own) {
  if (sort_as_before(list, n, sorted, own)) return;
  int low = 0x7fffffff, high = 0;
  if (n > FEW)
    for (int i = 0; i < n; i++) low = LESSER(low, list[i]), high = high < list[i] ? list[i] : high;
  if (n <= FEW || (int64)n * n < (high - low) >> 9) {
    for (int i = 0; i < n; i += 16) {
      const Eight first = *(Eight *)(list + i), second = *(Eight *)(list + i + 8);
      Eight of_first = {0}, of_second = {0};
      for (int j = 0; j < n; j++) of_first -= first > list[j], of_second -= second > list[j];
      const Eight places[2] = {of_first, of_second};
      for (int j = i; j < LESSER(i + 16, n); j++) {
        const int place = ((const int *)places)[j - i];
        sorted[place] = list[j];
        if (n <= FEW) own->order[place] = j;
      }
    }
    if (n <= FEW) own->n = n;
    return;
  }
  uint64 *bits = own->bits, *groups = own->groups;
  for (int i = 0; i < n; i++) {
    bits[list[i] >> 6] |= 1ULL << (list[i] & 63);
    groups[list[i] >> 12] |= 1ULL << (list[i] >> 6 & 63);
  }
  for (int group = low >> 12; group <= high >> 12; group++)
    for (; groups[group]; groups[group] &= groups[group] - 1) {
      const int word = group << 6 | __builtin_ctzll(groups[group]);
      for (uint64 rest = bits[word]; rest; rest &= rest - 1)
        *sorted++ = word << 6 | __builtin_ctzll(rest);
      bits[word] = 0;
    }
}
"""


def _source(device: Device, factors: Factors, result: LocalRows | None) -> Source:
    source = Source()
    source.helper("runs", _HELPERS)
    declare(source, device, factors, result)
    rows, width = length_of(factors.left.indptr) - 1, factors.width
    source.write(f"const int64 rows = {source.integer(rows)}, width = {source.integer(width)};")
    return source


def _cells(source: Source, device: Device, count: int, dtype: Any) -> tuple[str, Any]:
    """So many zeros for each block: the expression for a block's own, and the array to hold."""
    count += 64  # no two blocks share a cache line, and `sort` may read past the end
    cells = np.zeros(device.threads * count, dtype)
    return f"{device.argument(source, cells)} + block * {source.integer(count)}", cells


def working_bytes(device: Device, factors: Factors) -> int:
    itemsize = 0 if factors.left.data is None else factors.left.data.itemsize
    return device.threads * factors.width * (9 + itemsize) + 8 * len(factors.left.indptr)


def count(device: Device, factors: Factors, most: int) -> tuple[Any, int, None]:
    """The result's `indptr` and its entries. Past the `most`, it stops, and those are too few."""
    source, counts = _source(device, factors, None), np.zeros(len(factors.left.indptr), np.int64)
    (marks, _held), total = _cells(source, device, factors.width, np.int32), np.zeros(1, np.int64)
    source.write(f"""
        volatile int64 *total = {device.argument(source, total)};
        EACH_BLOCK {{
          int *__restrict__ marks = {marks};
          EACH_RUN(first, rows) {{
            if (*total > {source.integer(most)}) break;
            int64 in_run = 0;
            EACH_IN_RUN(row, first, rows) {{
              int n = 0;
              EACH_OF_A(row) {{
                ROW_OF_B;
                for (int p = 0; p < length; p++) {{
                  n += marks[columns[p]] != row + 1;
                  marks[columns[p]] = row + 1;
                }}
              }}
              in_run += {device.argument(source, counts)}[row + 1] = n;
            }}
            ATOMIC_ADD(total, in_run);
          }}
        }}
    """)
    device.start(source.finish(device.threads, name="count products"))
    return np.cumsum(counts, out=counts), int(total[0]), None


def fill(device: Device, factors: Factors, result: LocalRows, state: None, verdict: Any) -> None:
    """The result's columns and, if the factors have values, its values in the same pass."""
    source, width, has_values = (
        _source(device, factors, result),
        factors.width,
        int(verdict is not None),
    )
    source.helper("sort", _SORT)
    kinds = (width, np.int32), (width, np.int32), (width >> 6, np.uint64), (width >> 12, np.uint64)
    cells, _held = zip(*(_cells(source, device, *kind) for kind in kinds), strict=True)
    dtype = result.data.dtype if has_values else np.dtype(bool)
    sums, _held_sums = _cells(source, device, width * has_values, dtype)
    add = "sums[column] = with_term(sums[column], a, values[p]);"
    finish = f"""
        for (int p = c_indptr[row]; p < c_indptr[row + 1]; p++) {{
          const T sum = c_data[p] = sums[c_indices[p]];
          sums[c_indices[p]] = ZERO;
          {write_verdict(source, device, dtype, verdict)}
        }}"""
    source.write(f"""
        EACH_BLOCK {{
          int *__restrict__ marks = {cells[0]}, *__restrict__ list = {cells[1]};
          {c_type(dtype)} *__restrict__ sums = {sums};
          Sorter sorter = {{.bits = {cells[2]}, .groups = {cells[3]}}};
          EACH_RUN(first, rows) EACH_IN_RUN(row, first, rows) {{
            int n = 0;
            EACH_OF_A(row) {{
              ROW_OF_B;
              {"const T a = a_data[k], *__restrict__ values = OF_B(data, start);" * has_values}
              for (int p = 0; p < length; p++) {{
                const int column = list[n] = columns[p];
                n += marks[column] != row + 1;
                marks[column] = row + 1;
                {add * has_values}
              }}
            }}
            sort(list, n, c_indices + c_indptr[row], &sorter);
            {finish * has_values}
          }}
        }}
    """)
    device.start(source.finish(device.threads, name="fill products"))


def value_kernels(
    device: Device,
    factors: Factors,
    result: LocalRows,
    scratch: Callable[[Any], Any],
    verdict: Any = None,
) -> list[Routine]:
    """For any pattern of the result. Terms outside it land in cells that nothing reads."""
    source, dtype = _source(device, factors, result), result.data.dtype
    sums = LateArray(dtype, scratch((factors.width + 64) * device.threads * dtype.itemsize))
    noted = write_verdict(source, device, dtype, verdict)
    source.write(f"""
        if ({ENDED}) return;
        EACH_BLOCK {{
          T *__restrict__ sums = {device.argument(source, sums)} + block * (width + 64);
          EACH_RUN(first, rows) EACH_IN_RUN(row, first, rows) {{
            const int low = c_indptr[row], high = c_indptr[row + 1];
            if (low == high) continue;
            for (int p = low; p < high; p++) sums[c_indices[p]] = ZERO;
            EACH_OF_A(row) {{
              ROW_OF_B;
              const T a = a_data[k], *__restrict__ values = OF_B(data, start);
              for (int p = 0; p < length; p++)
                sums[columns[p]] = with_term(sums[columns[p]], a, values[p]);
            }}
            for (int p = low; p < high; p++) {{
              const T sum = c_data[p] = sums[c_indices[p]];
              {noted}
            }}
          }}
        }}
    """)
    return [source.finish(device.threads, name="sum products")]
