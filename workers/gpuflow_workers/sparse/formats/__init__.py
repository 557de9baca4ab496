"""Sparse formats. Each is lossless, chosen by rule from the matrix, and prepared on the device.

- Diagonals are chosen from 2,048 rows, for up to 32 diagonals that are three quarters full.
- Sliced is the default. On a CPU, its slices have one row if padding would more than double the
  entries.
- Binned is chosen on a GPU if padding would do that, or if a row is longer than 24 + entries /
  50,000, and so would set the time.
- Hybrid replaces binned from 2**18 entries, if at most one row in 32 is long, and the others need
  little padding and have a mean of at most 96 entries.

A multigrid's level serves only a few dozen products. So a small level stays as CSR, and a large one
gets a *quick* format, which skips the search for diagonals and accepts more padding.

Formats are built on the device, except that NumPy sorts up to 2**19 entries, which it does sooner
than CuPy compiles its kernels.
"""

from collections.abc import Callable
from functools import partial
from math import isqrt

import numpy as np

from ...codegen.ctext.dialects import WARP
from ...contract.ops.products import QUICK
from ...devices.base import Device
from .bands import diagonal_offsets
from .base import DeviceCSR, Format
from .binned import Binned
from .cusparse import Cusparse, serves
from .diagonal import Diagonals
from .hybrid import Hybrid
from .sliced import Sliced, survey_rows

_FEWEST_ROWS = 2048
"""The fewest rows for diagonals, whose kernels fit one stencil and must repay compiling."""
_LEAST_FILL = 0.75
_LONG_ROW = 24
"""Beyond this length, one thread takes longer over a row than one more launch does."""
_FEWEST_HYBRID = 1 << 18
"""With fewer entries, latency takes all the time, so one format for all rows is better."""
_LONGEST_MEAN = 96
"""The longest mean of a hybrid's short rows. Longer ones gain more from binning than fusing."""
_ENTRIES_IN_FLIGHT = 50_000
"""The entries that a whole GPU multiplies while one thread multiplies one."""
_PATIENCE = 4
"""A quick format bears rows this much longer, since binning costs hundreds of products."""
_BINNING_BYTES = 80
"""The bytes of indices for each entry that are alive at once while it is binned."""


def choose(
    matrix: DeviceCSR, device: Device, asked: str = "auto"
) -> tuple[int, Callable[[], Format]]:
    """Chooses a format. Returns the peak bytes of building it, and the function that does.

    A few full diagonals are stored as such. Otherwise the matrix is sliced, unless padding, or one
    thread's long row, would dominate its time: then all its rows are binned, or only the long ones.
    Where cuSPARSE is asked for and cannot serve, the same rule applies.
    """
    if asked == "cusparse" and serves(matrix):
        return 0, partial(Cusparse, matrix, device)
    may_be_banded = matrix.rows >= _FEWEST_ROWS and asked != QUICK
    offsets = diagonal_offsets(matrix, device) if may_be_banded else None
    if offsets and matrix.nnz >= _LEAST_FILL * len(offsets) * matrix.rows:
        nbytes = (4 + len(offsets) * matrix.data.itemsize) * (matrix.rows + 2 * WARP)
        return nbytes, partial(Diagonals, matrix, device, offsets)
    entry = 4 + matrix.data.itemsize
    survey = survey_rows(matrix, device, device.slice_height)
    patience = _PATIENCE if asked == QUICK and survey.height == WARP else 1
    padded = _is_padded(survey.entries, isqrt(patience) * matrix.nnz, matrix.rows)
    longest = patience * (_LONG_ROW + matrix.nnz // _ENTRIES_IN_FLIGHT)
    if survey.height == WARP and (padded or survey.longest > longest):
        nbytes = (2 * entry + _BINNING_BYTES) * (matrix.nnz + matrix.rows) + 32 * matrix.columns
        if matrix.nnz >= _FEWEST_HYBRID and _is_regular_but_for_few(matrix, device, longest):
            return nbytes, partial(Hybrid, matrix, device, longest)
        return nbytes, partial(Binned, matrix, device)
    if padded:  # a CPU's threads take long runs of rows, which evens out their lengths
        survey = survey_rows(matrix, device, 1)
    return entry * survey.entries + 8 * matrix.rows, partial(
        Sliced, matrix, device, survey, asked != QUICK
    )


def _is_padded(places: int, entries: int, rows: int) -> bool:
    return places > 2 * entries + 4 * rows + 1024


def _is_regular_but_for_few(matrix: DeviceCSR, device: Device, longest: int) -> bool:
    lengths = np.diff(device.to_host(matrix.indptr))
    short = np.where(lengths > longest, 0, lengths)
    widths = np.maximum.reduceat(short, np.arange(0, len(short), WARP))
    is_regular = short.any() and not _is_padded(WARP * widths.sum(), short.sum(), len(short))
    is_regular = is_regular and short.sum() <= _LONGEST_MEAN * len(short)
    return bool(is_regular and 0 < (lengths > longest).sum() <= len(lengths) // WARP)
