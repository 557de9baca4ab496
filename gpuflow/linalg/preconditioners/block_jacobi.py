"""The block Jacobi preconditioner."""

from typing import Any

from gpuflow_workers.contract.errors import InputError

from ...sparse.constructors import csr
from ...sparse.matrix import as_sparse, of_sparse
from ...split import Like
from ..operators import Operator, inexact
from .setup_checks import constant_matrix, require_whole

_LARGEST_BLOCK = 2048


def block_jacobi(A: Any, block_size: int = 6) -> Operator:
    """Multiplies by the inverses of A's diagonal blocks, for a solver's `M`.

    A block is `block_size` consecutive rows, at most 2,048, and the last may be short. The default
    keeps together the unknowns of nodes that have 2, 3 or 6 each. The workers invert the blocks,
    and a singular one raises `gf.InputError`.

    The inverses are one sparse matrix that is split as A is, so a block whose rows lie on several
    workers needs an exchange between them. Most blocks do if A is relabelled.

    >>> A, b = gf.gallery.poisson2d(2), np.array([-1.0, 3, 7, 11])
    >>> x, info = gf.linalg.cg(A, b, rtol=1e-10, M=gf.linalg.block_jacobi(A, 2))
    >>> x.round(6)
    array([1., 2., 3., 4.])
    """
    require_whole(1, block_size=block_size)
    A = constant_matrix(A, "block Jacobi")
    size = min(int(block_size), max(A.shape[0], 1))
    if size > _LARGEST_BLOCK:
        raise InputError(f"blocks are dense, so block_size is at most {_LARGEST_BLOCK}, not {size}")
    inverse = csr(of_sparse(as_sparse(A).inverse_blocks(size, inexact(A.dtype))), split=Like(A))
    return Operator(
        A.shape,
        lambda r: inverse @ r,
        lambda r: inverse.H @ r,
        blocks=True,
        dtype=inverse.dtype,
        name="block-jacobi",
    )
