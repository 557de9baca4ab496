"""The CSR cache: each matrix is prepared once on a device, and kept until it is released."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from . import formats
from .devices.base import Device
from .errors import Error
from .formats.base import DeviceCSR, Format
from .halo import HaloPlan


@dataclass(frozen=True)
class PreparedMatrix:
    key: str
    parts: dict[str, Format]
    halo: HaloPlan


class CSRCache:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.matrices: dict[str, PreparedMatrix] = {}

    def build(self, key: str, parts: dict[str, csr_array], halo: HaloPlan) -> PreparedMatrix:
        prepared = PreparedMatrix(key, {name: self._prepare(p) for name, p in parts.items()}, halo)
        self.matrices[key] = prepared
        self._device.metrics.matrix_builds += 1
        return prepared

    def _prepare(self, part: csr_array) -> Format:
        device = self._device
        arrays = (part.indptr, part.indices.astype(np.int32, copy=False), part.data)
        indptr, indices, data = map(device.to_device, arrays)
        format_ = formats.prepare(DeviceCSR(indptr, indices, data, part.shape[1]), device)
        device.stream.synchronize()
        return format_

    def get(self, key: str) -> PreparedMatrix:
        if key not in self.matrices:
            raise Error("a matrix is missing from its worker, which may have restarted")
        self._device.metrics.matrix_hits += 1
        return self.matrices[key]

    @property
    def nbytes(self) -> int:
        matrices = list(self.matrices.values())
        return sum(part.nbytes for matrix in matrices for part in matrix.parts.values())
