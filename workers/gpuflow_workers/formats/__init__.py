"""Sparse formats. Each is lossless, chosen by rule from the matrix, and prepared on the device."""

from ..devices.base import Device
from .base import DeviceCSR, Format
from .binned import Binned
from .sliced import Sliced, survey_rows

_LONG_ROW = 256
_ROWS_IN_FLIGHT = 100_000


def prepare(matrix: DeviceCSR, device: Device) -> Format:
    """Slices the matrix, unless padding, or one thread's long row, would dominate its time."""
    survey = survey_rows(matrix, device)
    padded = survey.entries > 2 * matrix.nnz + 4 * matrix.rows + 1024
    lopsided = survey.longest > _LONG_ROW and survey.longest * _ROWS_IN_FLIGHT > matrix.nnz
    if device.slice_height > 1 and (padded or lopsided):
        return Binned(matrix, device)
    return Sliced(matrix, device, survey)
