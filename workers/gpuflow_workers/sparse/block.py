"""One rank's rows of a stored matrix, in the user's numbering."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ..contract.csr import assembled, fingerprint, index_dtype
from ..contract.errors import InputError
from ..contract.splits import Split
from ..support.threaded import converted

_WORTH_DROPPING = 1 << 28


class Spillable:
    """An array on the host, on the device or on both. The device's copy only borrows room."""

    def __init__(self, array: Any) -> None:
        is_on_host = isinstance(array, np.ndarray)
        self.host: Any = array if is_on_host else None
        self.device: Any = None if is_on_host else array
        self.used = 0
        """When a job last asked for it on the device."""

    @property
    def nearest(self) -> Any:
        return self.host if self.device is None else self.device


class StoredBlock:
    """Canonical CSR that nothing changes. `split` is contiguous, and the same on all ranks."""

    def __init__(
        self,
        split: Split,
        columns: int,
        arrays: dict[str, Spillable],
        remake: Callable[[], csr_array] | None = None,
    ) -> None:
        self.split, self.columns = split, columns
        self.arrays = arrays
        """Its "indptr", "indices" and "data", and perhaps the "rows" of its entries."""
        self.entries = len(arrays["indices"].nearest)
        self.was_dropped = False
        self.longest: int | None = None
        """The result of `longest_row` for it, once that is known."""
        self._remake, self._fingerprint = remake, 0

    @classmethod
    def of(cls, rows: csr_array, split: Split, remake: Any = None) -> "StoredBlock":
        return cls(split, rows.shape[1], _arrays_of(rows), remake)

    def __getitem__(self, name: str) -> Spillable:
        if not self.arrays:
            assert self._remake
            if fingerprint(rows := self._remake()) != self._fingerprint:
                raise InputError(
                    "the function of gf.csr_from_rows gave other rows when it was called again; "
                    "make it pure, and seed any random numbers"
                )
            self.arrays = _arrays_of(rows)
        return self.arrays[name]

    @property
    def is_on_host(self) -> bool:
        return self["indices"].host is not None

    def rows(self, to_host: Callable[[Any], np.ndarray]) -> csr_array:
        arrays = (self[name] for name in ("data", "indices", "indptr"))
        data, indices, indptr = (to_host(a.device) if a.host is None else a.host for a in arrays)
        return assembled(data, indices, indptr, self.columns)

    def drop(self) -> bool:
        """Frees rows that are large and can be made again, if they are on the host."""
        if self._remake and sum(a.nearest.nbytes for a in self.arrays.values()) > _WORTH_DROPPING:
            self._fingerprint = self._fingerprint or fingerprint(self.rows(np.asarray))
            self.arrays, self.was_dropped = {}, True
        return not self.arrays


def _arrays_of(rows: csr_array) -> dict[str, Spillable]:
    indices = converted(rows.indices, index_dtype(rows.shape[1]))
    return {
        "indptr": Spillable(rows.indptr),
        "indices": Spillable(indices),
        "data": Spillable(rows.data),
    }
