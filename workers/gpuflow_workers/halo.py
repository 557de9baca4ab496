"""Cuts a rank's rows into an inner and an outer part, and agrees the halo with the other ranks."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from .gang import Gang
from .ir import Split


@dataclass(frozen=True)
class HaloPlan:
    """How many entries go to each rank, and come from each."""

    sends: Split
    receives: Split


def cut(block: csr_array, columns: Split, gang: Gang) -> tuple[dict[str, csr_array], HaloPlan]:
    """The parts that `Product` names. The halo holds just the remote entries that are used."""
    if gang.size == 1:
        return {"inner": block}, HaloPlan(Split((0,)), Split((0,)))
    own = columns.rows(gang.rank)
    is_own = (block.indices >= own.start) & (block.indices < own.stop)
    own_before = np.concatenate([[0], np.cumsum(is_own)])[block.indptr]
    needed, outer_columns = np.unique(block.indices[~is_own], return_inverse=True)

    by_owner = np.split(needed, np.searchsorted(needed, columns.bounds[1:-1]))
    requested = gang.all_to_all(by_owner)
    packed = np.concatenate(requested) - own.start

    width = own.stop - own.start
    parts = {
        "inner": _csr(block.data[is_own], block.indices[is_own] - own.start, own_before, width),
        "outer": _csr(block.data[~is_own], outer_columns, block.indptr - own_before, len(needed)),
        "pack": _csr(np.ones(len(packed), bool), packed, np.arange(len(packed) + 1), width),
    }
    return parts, HaloPlan(Split(tuple(map(len, requested))), Split(tuple(map(len, by_owner))))


def _csr(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: int) -> csr_array:
    return csr_array((data, indices, indptr), shape=(len(indptr) - 1, columns))
