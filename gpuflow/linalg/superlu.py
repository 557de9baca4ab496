"""SciPy's SuperLU, as the first worker calls it, and an estimate of the room that it needs."""

from typing import Any

import numpy as np
from scipy.sparse import csc_array

_GROWTH = 4
_FIRST_ROWS = 2000
_NEARLY_SINGULAR = 0.01
"""A matrix is nearly singular if its condition number exceeds this times `1 / eps`."""


class Factors:
    """Solves with one matrix, which it factorizes at its first call. A copy starts afresh."""

    __name__ = "SuperLU"

    def __init__(self, is_symmetric: bool) -> None:
        self._is_symmetric, self._condition = is_symmetric, np.inf
        self._factors: Any = None

    def __reduce__(self) -> Any:
        return Factors, (self._is_symmetric,)

    def __call__(self, is_wary: Any, b: np.ndarray, *entries: np.ndarray) -> np.ndarray:
        """Solves for b. Returns zeros if the matrix is singular, or with `is_wary` nearly so."""
        if self._factors is None:
            A = _matrix(len(b), *entries)
            self._factors = _factorized(A, self._is_symmetric) or False
            if self._factors:
                x = self._factors.solve(np.random.default_rng(0).standard_normal(len(b)))
                self._condition = abs(x).max(initial=0) * abs(A.data).max(initial=0)
        is_doubtful = not self._condition * np.finfo(entries[0].dtype).eps < _NEARLY_SINGULAR
        if not self._factors or (is_wary and is_doubtful):
            return np.zeros_like(b)
        if b.dtype.kind == "c" and entries[0].dtype.kind != "c":
            return self._factors.solve(b.real.astype(float)) + 1j * self._factors.solve(b.imag)
        return self._factors.solve(b)


def _matrix(n: int, values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> csc_array:
    places = rows.astype(np.int32), columns.astype(np.int32)
    A = csc_array((values.astype(np.result_type(values, float)), places), (n, n))
    A.eliminate_zeros()
    return A


def _factorized(A: csc_array, is_symmetric: bool) -> Any:
    """SuperLU's factors, or None if a pivot is exactly zero."""
    from scipy.sparse.linalg import splu  # slow to import

    try:
        if is_symmetric:  # pivots on the diagonal halve the fill
            return splu(A, "MMD_AT_PLUS_A", 0.01, options={"SymmetricMode": True})
        return splu(A)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise MemoryError(str(error)) from error
        return None


def envelope(n: int, *entries: np.ndarray) -> float:
    """Counts the entries of banded factors. SuperLU's own ordering seldom makes more."""
    return _banded(_matrix(n, *entries))[0]


def _banded(A: csc_array) -> tuple[float, np.ndarray]:
    """The entries of the factors in reverse Cuthill-McKee order, and that order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    order = reverse_cuthill_mckee(abs(A))
    place, first = np.argsort(order), np.arange(len(order))
    ends = [place[side] for side in A.tocoo().coords]
    np.minimum.at(first, np.maximum(*ends), np.minimum(*ends))
    return 2.0 * (np.arange(len(order)) - first).sum() + len(order), order


def fill(n: int, is_symmetric: bool, most: float, *entries: np.ndarray) -> float:
    """Estimates the entries of the factors. It stops early if the band has no more than `most`.

    SuperLU cannot be stopped or bounded. So ever larger neighbourhoods are factorized, and their
    growth is extrapolated to the whole.
    """
    from scipy.sparse import eye_array

    A = _matrix(n, *entries)
    estimate, order = _banded(A)
    shift, last = abs(A.data).max(initial=0) * 1e-6, 0.0
    steps = int(np.log(max(n / _FIRST_ROWS, 1)) / np.log(_GROWTH))
    for step in range(steps + 1, 0, -1) if estimate > most else ():
        near = np.sort(order[-(n // _GROWTH**step) - 1 :])
        # A part of a regular matrix may be singular.
        factors = _factorized(A[near][:, near] + shift * eye_array(len(near)), is_symmetric)
        count = factors.nnz if factors else _GROWTH * last
        if last:
            estimate = count * max(count / last, _GROWTH) ** step
            if estimate > most * _GROWTH ** (step - 1):
                break
        last = count
    return estimate
