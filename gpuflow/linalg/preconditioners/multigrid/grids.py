"""One level's matrix, with the weights of its smoother. All of it is lazy, and may be traced."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.ops.products import PLAIN_CSR

from ....array.creation import zeros
from ....kernels.kernel import kernel
from ....row_wise import launch
from ....sparse.matrix import Matrix, as_sparse, plain, reformatted, unchecked_product
from ...trace_cache import traced_for_any_size
from ..ilu import Factors, factorized
from ..spectrum import largest_eigenvalue
from ..subdomains import subdomains

_RAISED_DIAGONAL = 1.05
"""Unless it is raised, the factors of a convective level amplify some errors."""


class Kind(NamedTuple):
    """What holds for all the levels of a hierarchy."""

    method: str
    is_hermitian: bool
    dtype: np.dtype
    """That of the cycle."""
    smoother: str = "jacobi"

    @property
    def rounding(self) -> float:
        """Against a grid's scale, what cannot be told from zero."""
        return max(1e-13, float(np.finfo(self.dtype).eps))


@dataclass
class Grid:
    A: Matrix
    scale: Any
    """The diagonal's magnitudes had nothing cancelled, against which rounding is judged."""
    weights: Any
    """Those of l1-Jacobi. The eigenvalues of `diags(weights) @ A` are at most about 1."""
    P: Any = None
    R: Any = None
    is_coarse: Any = None
    """For each row, if the level is a reduction, whose fine and coarse rows are relaxed in turn."""
    factors: Factors | None = None
    """If they are its smoother."""

    @classmethod
    def of(cls, A: Matrix, kind: Kind, scale: Any) -> "Grid":
        return cls(A, scale, _weights_of(plain(A), kind, scale))

    def factorize(self, kind: Kind, fill: int) -> None:
        A = plain(self.A)
        rows, columns = A.coords
        values = np.where(rows == columns, _RAISED_DIAGONAL * A.data, A.data).astype(kind.dtype)
        cut = subdomains(A, fill, 1, has_diagonal=True)
        self.factors = factorized(A.with_values(values), cut, kind.is_hermitian)

    def coarser(self, kind: Kind, A: Matrix | None = None) -> "Grid":
        """By default its matrix is Galerkin's, in double precision."""
        if A is None:
            wide = self.A.astype(np.result_type(self.A.dtype, np.float64))
            A = unchecked_product(self.R, unchecked_product(wide, self.P))
            as_sparse(A).pattern.relabel_only_if(as_sparse(self.A).pattern)
        return Grid(A, *_scale_and_weights(plain(A), kind, plain(self.R), self.scale))


@traced_for_any_size
def _scale_and_weights(A: Matrix, kind: Kind, R: Matrix, finer: Any) -> tuple[Any, Any]:
    """The cycle will read a rounded copy, so a few products here would not repay a format."""
    scale = launch(_coarse_scale, R, finer, out=zeros(A.shape[0]))
    return scale, _weights_of(reformatted(A, PLAIN_CSR), kind, scale)


@traced_for_any_size
def _weights_of(A: Matrix, kind: Kind, scale: Any) -> Any:
    facts, out = (kind.is_hermitian, kind.rounding), zeros(len(scale))
    if kind.method != "aggregation":
        return launch(_weights, A, scale, *facts, out=out)
    sizes = abs(A.diagonal())
    units = np.where(sizes > kind.rounding * scale, 1 / np.sqrt(sizes), 0)
    weights = launch(_weights_in_units, A, units, scale, *facts, out=out)
    if kind.is_hermitian:  # a system's row sums are far above its eigenvalues
        return weights / largest_eigenvalue(A, weights)
    if A.dtype.kind == "c":
        return abs(weights) * np.where(units > 0, sizes / A.diagonal(), 0)
    return weights


@kernel(checked=False)
def _weights(i: int, A: Any, scale: Any, is_hermitian: bool, rounding: float, out: Any) -> None:
    total, diagonal = 0.0, 0j
    for j, a in A.row(i):
        total += float(abs(a))
        if j == i:
            diagonal = complex(a)
    _store_weight(i, diagonal, total, rounding * scale[i], is_hermitian, out)


@kernel(checked=False)
def _weights_in_units(
    i: int, A: Any, units: Any, scale: Any, is_hermitian: bool, rounding: float, out: Any
) -> None:
    """The unknowns of a system may differ in their units, which must not change the weights."""
    total, diagonal = 0.0, 0j
    for j, a in A.row(i):
        total += float(abs(a) * units[j])
        if j == i:
            diagonal = complex(a)
    _store_weight(
        i, diagonal, total * math.sqrt(abs(diagonal)), rounding * scale[i], is_hermitian, out
    )


@kernel(checked=False)
def _store_weight(
    i: int, diagonal: complex, total: float, least: Any, is_hermitian: bool, out: Any
) -> None:
    """An unknown that stands for a whole component of a singular matrix has only rounding."""
    size = abs(diagonal)
    if size > least:
        if not is_hermitian:  # this keeps Gershgorin's discs where the smoother damps
            total = max(total, 2 * size)
        out[i] = math.copysign(1 / total, diagonal.real)


@kernel(checked=False)
def _coarse_scale(i: int, R: Any, scale: Any, out: Any) -> None:
    total = np.float64(0)
    for j, r in R.row(i):
        total += scale[j] * abs(r) * abs(r)
    out[i] = total
