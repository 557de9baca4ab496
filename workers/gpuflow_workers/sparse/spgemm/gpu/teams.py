"""How rows are assigned to warps, and to teams of a few lanes in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....codegen.ctext.dialects import UNEVEN_THREADS, WARP
from ....codegen.ctext.source import Source
from ....contract.sizes import late
from ..arguments import declared

FEW = 8
"""The lanes that share a short row."""
_BUSY_WARPS = 8192

_HELPERS = """
#define ALL 0xffffffffu
#define LANE ((int)(threadIdx.x % 32))
#define NONE 0x7fffffff
#define WARP_ID ((int64)block * (THREADS / 32) + threadIdx.x / 32)
#define WARPS ((int64)blocks * (THREADS / 32))
#define EACH_HOLDER(holder, lanes) \\
  for (uint32 rest = lanes, holder; holder = __ffs(rest) - 1, rest; rest &= rest - 1)
// How many of some rising columns lie below one.
FUNCTION int below(const int *columns, int n, int column) {
  if (!n) return 0;
  int at = 0;
  for (; n > 1; n -= n >> 1) at += columns[at + (n >> 1)] < column ? n >> 1 : 0;
  return at + (columns[at] < column);
}
// The sum over this lane and those before it in its team.
template <int TEAM> FUNCTION int running_sum(int value) {
  UNROLL for (int d = 1; d < TEAM; d *= 2) {
    const int other = __shfl_up_sync(ALL, value, d);
    if (LANE % TEAM >= d) value += other;
  }
  return value;
}
"""


def begin(dtype: np.dtype | None, has_halo: bool) -> Source:
    source = declared(dtype, has_halo)
    source.helper("teams", _HELPERS)
    return source


def each_row_of_few(source: Source) -> Any:
    """A loop with a row for each team. A warp's teams stay in step, even past the last row."""
    teams, own = WARP // FEW, f"LANE / {FEW}"
    return source.scope(
        f"for (uint32 row = WARP_ID * {teams} + {own}; row - {own} < (uint32)rows; "
        f"row += WARPS * {teams})"
    )


@contextmanager
def each_taken(source: Source, units: str, choice: str) -> Iterator[None]:
    """A loop in which a warp looks at 32 units, far apart, and does those it takes in turn.

    `choice` sets `is_taken` for `unit`. Inside, `holder` is the lane that found the `taken` one.
    """
    with source.scope(f"for (int64 base = WARP_ID; base < {units}; base += 32 * WARPS)"):
        source.write("const int64 unit = base + LANE * WARPS;\nbool is_taken = false;")
        source.write(choice)
        with source.scope("EACH_HOLDER(holder, __ballot_sync(ALL, is_taken))"):
            source.write("const int64 taken = base + holder * WARPS;")
            yield


def blocks_for(units: Any, lanes: int) -> Any:
    return late(_blocks_for, units, lanes)


def _blocks_for(units: int, lanes: int) -> int:
    warps = units * FEW // WARP if lanes == FEW else max(units // WARP, min(units, _BUSY_WARPS))
    return warps // (UNEVEN_THREADS // WARP) + 1
