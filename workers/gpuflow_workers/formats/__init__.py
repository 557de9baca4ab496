"""Sparse formats. Each is lossless, chosen by rule from the matrix, and prepared on the device."""

from ..codegen.dialects import WARP
from ..devices.base import Device
from .base import DeviceCSR, Format
from .binned import Binned
from .sliced import Sliced, survey_rows

_LONG_ROW = 256
_ROWS_IN_FLIGHT = 100_000


def prepare(matrix: DeviceCSR, device: Device) -> Format:
    """Slices the matrix, unless padding, or one thread's long row, would dominate its time."""
    survey = survey_rows(matrix, device, device.slice_height)
    padded = survey.entries > 2 * matrix.nnz + 4 * matrix.rows + 1024
    lopsided = survey.longest > _LONG_ROW and survey.longest * _ROWS_IN_FLIGHT > matrix.nnz
    if survey.height == WARP and (padded or lopsided):
        return Binned(matrix, device)
    if padded:  # a CPU's threads take long runs of rows, which evens out their lengths
        survey = survey_rows(matrix, device, 1)
    return Sliced(matrix, device, survey)
