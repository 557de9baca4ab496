"""Has PyAMG coarsen a matrix, in this process and in double precision."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuflow_workers.contract.csr import assembled, row_of_entries
from gpuflow_workers.contract.errors import InputError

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
_LONGEST_CLASSICAL_ROW = 6
"""On average. With longer rows, aggregation takes fewer iterations and has smaller levels."""
_SKEWED = 4
"""The mean square of the rows' lengths against their mean squared, in a graph with hubs."""
_LIKE_SIGNED_SHARE = 0.05
_seeding = threading.Lock()


@dataclass
class HostLevel:
    """One level on the host. The coarsest has no P or R."""

    A: csr_array
    scale: np.ndarray
    """The diagonal's magnitudes had nothing cancelled, against which rounding is judged."""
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
    if A.dtype.kind == "c" or A.nnz > _LONGEST_CLASSICAL_ROW * A.shape[0] or _has_hubs(A):
        return False
    relative = A.data / A.diagonal()[row_of_entries(A)]
    like_signed = relative.sum(where=relative > 0) - A.shape[0]
    return like_signed <= -_LIKE_SIGNED_SHARE * relative.sum(where=relative < 0)


def _has_hubs(A: csr_array) -> bool:
    lengths = np.diff(A.indptr).astype(float)
    return bool(len(lengths) * (lengths @ lengths) > _SKEWED * float(A.nnz) ** 2)


def is_hermitian(A: csr_array, eps: float) -> bool:
    """To rounding, by a product from each side."""
    scale = 1 / np.sqrt(abs(A.diagonal()))
    x = scale * np.random.default_rng(0).standard_normal(len(scale))
    right, left = scale * (A @ x), scale * (x @ A).conj()
    return bool(np.linalg.norm(right - left) <= max(1e-11, 10 * eps) * np.linalg.norm(right))


def sign_of(A: csr_array) -> float:
    """That of its eigenvalues, if it is definite."""
    return -1.0 if A.diagonal().real.sum() < 0 else 1.0


def coarsened(
    A: csr_array, method: str, hermitian: bool, max_coarse: int, options: dict[str, Any]
) -> list[HostLevel]:
    """Finest first. It ends before a level that is no smaller, or that is not finite."""
    grids = [HostLevel(A, abs(A.diagonal()))]
    if A.shape[0] <= max_coarse:
        return grids
    # PyAMG has absolute thresholds, and expects a positive diagonal. This division is exact.
    unit = np.ldexp(sign_of(A), np.frexp(grids[0].scale.max())[1] - 1)
    scaled = assembled(A.data / unit, A.indices.copy(), A.indptr, A.shape[1])
    for level, next_level in pairwise(
        _pyamg_levels(scaled, method, hermitian, max_coarse, options)
    ):
        fine, (P, R, coarse) = grids[-1], map(csr_array, (level.P, level.R, next_level.A))
        shrinks = coarse.shape[0] < P.shape[0] and P.data.any()
        if not shrinks or not all(np.isfinite(each.data).all() for each in (P, R, coarse)):
            break
        fine.P, fine.R = P, R
        grids.append(HostLevel(coarse * unit, fine.scale @ abs(P).power(2)))
        if coarse.shape[0] <= max_coarse:
            break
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
        settings |= _aggregation_settings(A, hermitian)
        if "B" in options:  # PyAMG counts aggregates, which have a row for each of its columns
            settings["max_coarse"] = max(max_coarse // options["B"].shape[1], 1)
    may_draw = not options.keys() <= {"B", "BH", "max_levels"}
    try:
        with _seeded() if may_draw else nullcontext(), warnings.catch_warnings(action="ignore"):
            return build(A, **settings | options).levels
    except (TypeError, ValueError, NotImplementedError) as error:
        given = f" with these {', '.join(options)}" if options else ""
        raise InputError(f"PyAMG cannot coarsen A{given}: {error}") from error


def _aggregation_settings(A: csr_array, hermitian: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "symmetry": "hermitian" if hermitian else "nonsymmetric",
        "strength": ("classical", {"theta": 0.1}),
    }
    if _has_hubs(A):  # smoothing P would join all the aggregates around each hub
        settings["smooth"] = None
    else:  # row sums do as well as a spectral radius, which is random and would double the set-up
        settings["smooth"] = ("jacobi", {"weighting": "local"})
    return settings


@contextmanager
def _seeded() -> Iterator[None]:
    """Some of PyAMG's options draw from NumPy's global generator, which is then put back."""
    with _seeding:
        state = np.random.get_state(legacy=False)
        np.random.seed(0)
        try:
            yield
        finally:
            np.random.set_state(state)
