"""A block preconditioner for a saddle point, `[[F, G], [B, C]]` in some order of the unknowns.

It solves with `[[F, G], [0, S]]`, where multigrid stands for F and S is near `C - B F^-1 G`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ...array.creation import ones
from ...array.sync import fetch, sync_in
from ...engine.titles import setting_up
from ...sparse.matrix import Matrix, diags, plain
from ...trace.tracing import deferred, outside_loops
from ..operators import Operator, inexact
from .jacobi import scaled_rows
from .multigrid.amg import amg
from .setup_checks import constant_matrix

_COUPLED = 0.9
"""The share of the constraints that must act on the other unknowns."""
_NEGLIGIBLE = 100
"""F has no mass term if its least eigenvalue is under this times `rows ** (-2 / 3)`."""


class Blocks(NamedTuple):
    is_constraint: Any
    """The rows whose diagonal is zero, or has the rarer sign."""
    sizes: Any
    """About the magnitudes on the diagonals of F and S."""
    is_saddle: Any


def blocks_of(A: Matrix) -> Blocks:
    """Finds A's constraint rows lazily, and whether they make it a saddle point."""
    diagonal, squares = A.diagonal().real, abs(A.astype(inexact(A.dtype))).astype(float).power(2)
    is_constraint = diagonal * np.where(np.sign(diagonal).sum() < 0, -1, 1) <= 0
    sizes: Any = abs(A.diagonal()).astype(float)
    coupling = squares @ np.where(is_constraint, 0, 1 / sizes)
    count, coupled = is_constraint.sum(), (is_constraint & (coupling > 0)).sum()
    sizes = np.where(is_constraint, sizes + coupling, sizes)
    # A multiplier may act on constraints alone, as one that fixes the mean pressure does.
    sizes = np.where(sizes > 0, sizes, squares @ np.where(sizes > 0, 1 / sizes, 0))
    is_saddle = (count > 0) & (2 * count <= len(sizes)) & (coupled >= _COUPLED * count)
    return Blocks(is_constraint, sizes, is_saddle & np.isfinite(sizes).all())


def schur(A: Any) -> Operator:
    """A block-triangular preconditioner for a saddle point, such as Stokes's or Darcy's flow.

    A is `[[F, G], [B, C]]` in any order of the unknowns. The constraints, `[B, C]`, are the rows
    whose diagonal is zero or has the rarer sign. The result is not symmetric, so use it with
    `gmres`. `gf.solve` chooses it if the constraints are at most half of the rows, and nine in ten
    of them are coupled to the other unknowns.

    Multigrid stands for F. With D for F's diagonal, the Schur complement is approximated by the
    diagonal of `C - B D^-1 G`, which acts as a pressure's mass matrix does. Where F has a mass
    term, multigrid on all of `C - B D^-1 G` is added, in proportion.

    >>> A = gf.csr([[2.0, 0, 1], [0, 2, 1], [1, 1, 0]])
    >>> x, info = gf.linalg.gmres(A, np.array([5.0, 7, 3]), M=gf.linalg.schur(A), rtol=1e-10)
    >>> x.round(6)
    array([1., 2., 3.])
    """
    A = plain(constant_matrix(A, "the Schur preconditioner"))
    with outside_loops(), setting_up(), deferred():
        is_constraint, sizes, _ = blocks_of(A)
        order = np.argsort(is_constraint)
        (count,) = fetch([(~is_constraint).sum()], [order, sizes])
        if count in (0, len(order)):
            raise InputError("A is no saddle point: its diagonal has one sign, or is all zero")
        first, second = order[:count], order[count:]
        F, G = A[first][:, first], A[first][:, second]
        of_F, diagonal = amg(F), F.diagonal()
        weights = -np.sign(diagonal.real.sum()) / np.where(sizes > 0, sizes, 1)[second]
        weights = weights.astype(real := np.finfo(inexact(A.dtype)).dtype)
        places = np.argsort(order)
        least = _least_eigenvalue(F, of_F, diagonal)
        (least,) = fetch([least], [first, second, places, weights])
        of_S = None
        if least > _NEGLIGIBLE * count ** (-2 / 3) or count <= of_F.rows[-1]:
            below = A[second]
            S = below[:, second] - below[:, first] @ diags(1 / diagonal) @ G
            of_S = amg(S) if fetch([S.diagonal().all()])[0] else None
        return _Schur(
            of_F, G, weights, of_S, first, second, places, sync_in(real.type(min(least, 1)))
        )


def _least_eigenvalue(F: Matrix, inverse: Operator, diagonal: Any) -> Any:
    """Estimates the least eigenvalue of `D^-1 F`, by two steps of inverse iteration."""
    x = ones(len(diagonal), inverse.dtype)
    for _ in range(2):
        x = inverse @ (diagonal * x)
        x = x / abs(x).max()
    return abs(np.vdot(x, F @ x) / np.vdot(x, diagonal * x))


class _Schur(Operator):
    """Cahouet and Chabard's preconditioner (1988), with F's diagonal D as the mass matrix.

    Where F is a Laplacian, S is like the diagonal of `B D^-1 G`. Where it is a mass matrix, S is
    like all of that. The sum of the two inverses serves for whatever lies between.
    """

    def __init__(self, *parts: Any) -> None:
        of_F, G, weights, of_S, first, second, places, least = parts

        def apply(r: Any) -> Any:
            p = scaled_rows(weights, r[second])
            if of_S is not None:
                p = (1 - least) * p + least * (of_S @ r[second])
            return np.concatenate([of_F @ (r[first] - G @ p), p])[places]

        super().__init__(places.shape * 2, apply, blocks=True, dtype=of_F.dtype, name="schur")
        self._made_of = _Schur, *parts
