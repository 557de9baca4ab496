"""Sparse formats. Each is lossless, chosen by rule from the matrix, and prepared on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..codegen.dialects import WARP
from ..devices.base import Device
from .base import DeviceCSR, Format
from .binned import Binned
from .sliced import Sliced, survey_rows

_LONG_ROW = 256
_ROWS_IN_FLIGHT = 100_000
_BINNING_BYTES = 72
"""For each entry, the indices that are alive at once while it is sorted into its lane."""


def choose(matrix: DeviceCSR, device: Device, like: Any = None) -> tuple[int, Callable[[], Format]]:
    """The most bytes that building the format takes, and what builds it.

    The matrix is sliced, unless padding, or one thread's long row, would dominate its time. It
    shares its structure with `like`, a format of the same matrix with other values.
    """
    entry = 4 + matrix.data.itemsize
    survey = survey_rows(matrix, device, device.slice_height)
    padded = survey.entries > 2 * matrix.nnz + 4 * matrix.rows + 1024
    lopsided = survey.longest > _LONG_ROW and survey.longest * _ROWS_IN_FLIGHT > matrix.nnz
    if survey.height == WARP and (padded or lopsided):
        nbytes = (2 * entry + _BINNING_BYTES) * (matrix.nnz + matrix.rows) + 8 * matrix.columns
        return nbytes, partial(Binned, matrix, device, like)
    if padded:  # a CPU's threads take long runs of rows, which evens out their lengths
        survey = survey_rows(matrix, device, 1)
    return entry * survey.entries + 8 * matrix.rows, partial(Sliced, matrix, device, survey, like)
