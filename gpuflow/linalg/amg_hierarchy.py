"""Has PyAMG coarsen a matrix, in this process and in double precision."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.blocks.block import assembled, row_of_entries
from gpuflow_workers.errors import InputError

_OPTIONS = {
    "classical": ("strength", "CF", "interpolation", "max_levels"),
    "aggregation": (
        "B",
        "BH",
        "strength",
        "aggregate",
        "smooth",
        "improve_candidates",
        "diagonal_dominance",
        "max_levels",
    ),
}
_LONGEST_CLASSICAL_ROW = 10
"""On average. With longer rows the classical method's coarse levels fill in."""
_LIKE_SIGNED_SHARE = 0.05
_seeding = threading.Lock()


@dataclass
class Grid:
    """One level on the host. The coarsest has no P or R."""

    A: csr_array
    scale: np.ndarray
    """What the diagonal's magnitudes would be if nothing had cancelled; rounding is relative to it."""
    P: Any = None
    R: Any = None


def chosen_method(A: csr_array, method: str, options: dict[str, Any]) -> str:
    """It refuses options that the method does not have."""
    if method not in ("auto", *_OPTIONS):
        raise InputError(f"method must be auto, {' or '.join(_OPTIONS)}, not {method!r}")
    if method == "auto":
        fitting = [name for name, known in _OPTIONS.items() if set(options) <= set(known)]
        by_matrix = "classical" if _suits_classical(A) else "aggregation"
        method = fitting[0] if len(fitting) == 1 else by_matrix
    if unknown := [name for name in options if name not in _OPTIONS[method]]:
        raise InputError(
            f"AMG has no option {unknown[0]!r}; the {method} method passes on to PyAMG only "
            + ", ".join(_OPTIONS[method])
        )
    if method == "classical" and A.dtype.kind == "c":
        raise InputError('the classical method needs a real matrix; use method="aggregation"')
    return method


def _suits_classical(A: csr_array) -> bool:
    """Whether it is like an M-matrix or the negative of one, with short rows."""
    if A.dtype.kind == "c" or A.nnz > _LONGEST_CLASSICAL_ROW * A.shape[0]:
        return False
    relative = A.data / A.diagonal()[row_of_entries(A)]
    like_signed = relative.sum(where=relative > 0) - A.shape[0]
    return like_signed <= -_LIKE_SIGNED_SHARE * relative.sum(where=relative < 0)


def is_hermitian(A: csr_array, eps: float) -> bool:
    """To rounding, by a product from each side."""
    scale = 1 / np.sqrt(abs(A.diagonal()))
    x = scale * np.random.default_rng(0).standard_normal(len(scale))
    right, left = scale * (A @ x), scale * (x @ A).conj()
    return bool(np.linalg.norm(right - left) <= max(1e-11, 10 * eps) * np.linalg.norm(right))


def coarsened(
    A: csr_array, method: str, hermitian: bool, max_coarse: int, options: dict[str, Any]
) -> list[Grid]:
    """Finest first. It ends before a level that is no smaller, or that is not finite."""
    grids = [Grid(A, abs(A.diagonal()))]
    levels = _pyamg_levels(A, method, hermitian, max_coarse, options) if A.shape[0] else []
    for level, next_level in pairwise(levels):
        fine, (P, R, coarse) = grids[-1], map(csr_array, (level.P, level.R, next_level.A))
        shrinks = coarse.shape[0] < P.shape[0] and P.data.any()
        if not shrinks or not all(np.isfinite(each.data).all() for each in (P, R, coarse)):
            break
        fine.P, fine.R = P, R
        grids.append(Grid(coarse, fine.scale @ abs(P).power(2)))
    return grids


def _pyamg_levels(
    A: csr_array, method: str, hermitian: bool, max_coarse: int, options: dict[str, Any]
) -> list[Any]:
    import pyamg

    if A.nnz >= 2**31:
        raise InputError(f"PyAMG has 32-bit indices, and A has {A.nnz:,} entries")
    settings = {
        "max_levels": 30,
        "max_coarse": max_coarse,
        "presmoother": None,
        "postsmoother": None,
    }
    if method == "classical":
        build = pyamg.ruge_stuben_solver
    else:
        build = pyamg.smoothed_aggregation_solver
        settings["symmetry"] = "hermitian" if hermitian else "nonsymmetric"
    own = assembled(A.data.copy(), A.indices.copy(), A.indptr, A.shape[1])  # PyAMG reorders it
    try:
        with _seeded(), warnings.catch_warnings(action="ignore"):
            return build(own, **settings | options).levels
    except (TypeError, ValueError, NotImplementedError) as error:
        given = f" with these {', '.join(options)}" if options else ""
        raise InputError(f"PyAMG cannot coarsen A{given}: {error}") from error


@contextmanager
def _seeded() -> Iterator[None]:
    """PyAMG draws from NumPy's global generator, which is left as it was found."""
    with _seeding:
        state = np.random.get_state(legacy=False)
        np.random.seed(0)
        try:
            yield
        finally:
            np.random.set_state(state)
