"""What `gf.solve` finds out about a square matrix: its symmetry, its diagonal and its units."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..array.creation import zeros
from ..array.sync import fetch, known, persist, sync_in
from ..sparse.derived import derived
from ..sparse.matrix import Matrix, diags, is_traced, plain
from ..trace.tracing import deferred, outside_loops
from .dirichlet import Dirichlet
from .equilibration import equilibrations
from .magnitudes import EVEN, PROBES, inverse, row_sizes, scaled, spread, unless_even
from .multigrid_cost import is_slow_for_jacobi, multigrid_cost
from .operators import Operator, as_operator, inexact, is_hermitian, probe_symmetry
from .preconditioners.multigrid.structure import Traits, block_size, has_hubs, row_lengths
from .preconditioners.schur import blocks_of
from .trace_cache import traced_for_any_size, traced_once

_SWEEPS = 8
_FITTED_SYMMETRY = 1e-9
"""Symmetry that a fit has restored is a little less exact than rounding alone would leave it."""


class Units(NamedTuple):
    """`diag(rows) A diag(columns)` is well scaled. None stands for ones."""

    rows: Any
    columns: Any
    spread: Any
    """How far apart the user's units are."""


class Survey(NamedTuple):
    """The first three are about the matrix as `units` scale it, and are None if A is traced."""

    is_hermitian: bool | None
    has_full_diagonal: bool | None
    has_one_sign: bool | None
    units: Units | None = None
    """None if A is well scaled as it is."""
    has_real_diagonal: bool = False
    is_slow_for_jacobi: bool = False
    traits: Traits | None = None
    """What multigrid would ask first, if it is worth a thought."""
    is_saddle: bool = False
    dirichlet: Dirichlet | None = None
    """If it is given, all the rest is about its decoupled matrix, which is Hermitian."""

    @property
    def is_symmetrised(self) -> bool:
        """Whether it is Hermitian only once it is scaled."""
        return bool(self.is_hermitian and self.units and self.units.rows is not self.units.columns)


def survey(A: Operator, diagonal: Any, others: Sequence[Any]) -> Survey:
    """`diagonal` is None for a function. Some `others` may be computed at the same sync point."""
    matrix = A._matrix
    if matrix is None:
        return _of_function(A)
    if is_traced(matrix):
        sizes = abs(diagonal.astype(inexact(A.dtype)))
        ratio = np.where(diagonal.all(), spread(sizes), 1 / np.finfo(sizes.dtype).eps)
        return Survey(None, None, None, Units(None, None, np.where(ratio > EVEN, ratio, 1)))
    with outside_loops():
        return derived(matrix, "survey", lambda: _of_matrix(A, matrix, diagonal, others))


def _of_matrix(A: Operator, matrix: Matrix, diagonal: Any, others: Sequence[Any]) -> Survey:
    if (cost := multigrid_cost(matrix)) is None:
        wanted = _facts(matrix, diagonal)
    else:
        whole = plain(matrix)
        wanted = _facts(matrix, diagonal, whole, sync_in(float(cost)))
        wanted += has_hubs(whole), block_size(whole)
    facts = fetch(wanted, others)
    hermitian, full, one_signed, is_real, is_even, is_bounded = map(bool, facts[:6])
    found = Survey(hermitian, full, one_signed, None, is_real)
    if cost is not None:
        is_slow, has_held_rows, is_skewed, block = facts[6:]
        is_candidate = has_held_rows and one_signed and not hermitian
        if is_candidate and (decoupled := _if_decoupled(whole, diagonal)):
            return decoupled
        traits = Traits(hermitian, bool(is_skewed), int(block)) if full else None
        found = found._replace(is_slow_for_jacobi=bool(is_slow), traits=traits)
    if not one_signed and A.shape[0]:
        with deferred():
            _, sizes, is_saddle = blocks_of(plain(matrix))
        found = found._replace(is_saddle=bool(is_saddle))
    if full and is_bounded and is_even:
        return found
    if full and is_bounded and hermitian:
        factors, ratio = _unit_diagonal(diagonal)  # they can wait for the solve's sync point
        return found._replace(units=Units(factors, factors, ratio))
    if hermitian and not full and is_even and fetch(_has_even_rows(matrix, diagonal))[0]:
        return found
    if found.is_saddle and not full:
        factors = np.sqrt(inverse(sizes))
        with deferred():
            _, largest = probe_symmetry(scaled(A, factors, factors))
        if largest <= EVEN:
            return found._replace(units=_kept(A, factors, factors))

    for rows, columns in equilibrations(matrix):
        if hermitian:
            both = np.sqrt(rows) * np.sqrt(columns)
            if _is_hermitian(A, units := _kept(A, both, both)):
                return found._replace(units=units)
        if _is_hermitian(A, units := _kept(A, rows, columns)):
            return found._replace(is_hermitian=True, units=units)
    return found._replace(is_hermitian=False, units=units)


def _if_decoupled(matrix: Matrix, diagonal: Any) -> Survey | None:
    """Its survey, if the matrix is Hermitian but for rows that hold a boundary's values."""
    with deferred():
        dirichlet = Dirichlet.of(matrix)
    A = dirichlet.decoupled
    hermitian, *_, is_bounded = fetch(_facts(A, diagonal), [dirichlet.is_held])
    if not (hermitian and is_bounded):
        return None
    return _of_matrix(as_operator(A, "A"), A, diagonal, [])._replace(dirichlet=dirichlet)


@traced_for_any_size
def _facts(A: Matrix, diagonal: Any, whole: Any = None, cost: Any = None) -> tuple[Any, ...]:
    diagonal = diagonal.astype(inexact(A.dtype))
    sizes = abs(diagonal)
    # With a unit diagonal, one huge entry cannot hide the other rows.
    factors = diags(np.sqrt(inverse(sizes)))
    hermitian, largest = probe_symmetry(as_operator(factors @ A @ factors, "A"))
    one_signed = (diagonal.real > 0).all() | (diagonal.real < 0).all()
    is_in_range = ((sizes == 0) | (np.isfinite(sizes * sizes) & (sizes * sizes > 0))).all()
    is_even = is_in_range & (spread(sizes) <= EVEN)
    facts = hermitian, diagonal.all(), one_signed, ~diagonal.imag.any(), is_even, largest <= EVEN
    if cost is None:
        return facts
    return *facts, is_slow_for_jacobi(whole, hermitian, cost), (row_lengths(whole) == 1).any()


@traced_for_any_size
def _unit_diagonal(diagonal: Any) -> tuple[Any, Any]:
    factors = 1 / np.sqrt(abs(diagonal.astype(inexact(diagonal.dtype))))
    return factors, spread(factors) ** 2


@traced_once
def _has_even_rows(A: Matrix, diagonal: Any) -> tuple[Any]:
    """In a saddle point, the diagonal may be small beside rows that are all alike."""
    sizes = row_sizes(as_operator(A, "A"))
    own = abs(diagonal).astype(sizes.dtype)
    ratio = np.maximum(spread(sizes), np.where(own > 0, sizes / own, 0).max())
    return (unless_even(ratio, len(sizes)) == 1,)


def _of_function(A: Operator) -> Survey:
    """Products show the sizes of its rows, and so those of its columns only if it is Hermitian."""
    with deferred():
        sizes = row_sizes(A)
        ratio = unless_even(spread(sizes), len(sizes))
        facts = known(is_hermitian(A), ratio > 1)
    if facts is None:
        return Survey(None, None, None, Units(None, None, ratio))
    hermitian, is_uneven = facts
    if not is_uneven:
        return Survey(hermitian, False, True)
    with outside_loops():
        if hermitian:
            both = zeros(len(sizes), sizes.dtype) + 1
            for _ in range(_SWEEPS):
                persist(both := both * np.sqrt(inverse(both * row_sizes(A, both, 4 * PROBES))))
            if _is_hermitian(A, units := _kept(A, both, both)):
                return Survey(True, False, True, units)
        return Survey(False, False, True, _kept(A, inverse(row_sizes(A, None, 8 * PROBES)), None))


def _kept(A: Operator, rows: Any, columns: Any) -> Units:
    """On the devices, in A's precision, and safe from the loss of a worker."""
    real, is_same = np.finfo(inexact(A.dtype)).dtype, rows is columns
    rows = rows.astype(real)
    columns = rows if is_same else None if columns is None else columns.astype(real)
    sides = [side for side in (rows, columns) if side is not None]
    return Units(rows, columns, math.prod(map(float, fetch(list(map(spread, sides)), sides))))


def _is_hermitian(A: Operator, units: Units) -> bool:
    with deferred():
        return bool(is_hermitian(scaled(A, units.rows, units.columns), least=_FITTED_SYMMETRY))
