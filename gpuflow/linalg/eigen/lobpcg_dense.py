"""LOBPCG's small dense algebra. It runs on the host, in double precision.

The choice of P is that of Hetmaniuk and Lehoucq, "Basis selection in LOBPCG" (J. Comput. Phys. 218,
2006): orthonormal and orthogonal to X, so that the basis stays well conditioned near convergence.
"""

from itertools import combinations_with_replacement
from math import isqrt
from typing import Any

import numpy as np
import scipy.linalg

_NEGATIVE = -0.01
"""Rounding leaves no eigenvalue below this in a Gram matrix with a unit diagonal."""


def orthonormaliser(gram: np.ndarray) -> tuple[np.ndarray, bool, bool]:
    """Returns the C that makes `X C` orthonormal, and two flags.

    They say whether X has full rank, and whether B may be definite.
    """
    if not np.isfinite(gram).all():
        return gram * np.nan, True, True
    k, least = len(gram), 4 * np.finfo(gram.dtype).eps
    mix, definite = _orthonormal_basis(_hermitian([gram]), k, least)
    return _padded(mix, k).astype(gram.dtype), mix.shape[1] == k or not definite, definite


def rayleigh_ritz(largest: bool, *grams: np.ndarray) -> tuple[Any, ...]:
    """The best k vectors in the span of blocks that are k wide, of which X is the first.

    `grams` are the upper blocks of `S^H A S`, row by row, and then those of `S^H B S`. Returns
    whether B may be definite, the largest magnitude of any Ritz value, the k wanted ones, each
    block's share of the new X, and then of P.
    """
    k, dtype, half = len(grams[0]), grams[0].dtype, len(grams) // 2
    stiffness, mass = _hermitian(grams[:half]), _hermitian(grams[half:])
    values, radius, definite = np.full(k, np.nan), np.nan, True
    to_x = to_p = np.full((len(mass), k), np.nan)
    if np.isfinite(stiffness).all() and np.isfinite(mass).all():
        # A weaker direction would magnify the rounding in the products that are carried along.
        basis, definite = _orthonormal_basis(mass, k, np.finfo(dtype).eps ** 0.5)
        if basis.shape[1] >= k:
            values, vectors = np.linalg.eigh(basis.conj().T @ stiffness @ basis)
            radius = abs(values).max()
            if largest:
                values, vectors = values[::-1], vectors[:, ::-1]
            values, to_x, rest = values[:k], basis @ vectors[:, :k], vectors[:, k:]
            # The part of the old X that the new one lacks.
            left_behind = np.linalg.qr(rest[:k].conj().T)[0]
            to_p = _padded(basis @ rest @ left_behind, k)
    shares = np.vstack([to_x, to_p]).astype(dtype).reshape(-1, k, k)
    return definite, radius, values.astype(np.finfo(dtype).dtype), *shares


def whole_space(
    k: int, largest: bool, A: np.ndarray, B: np.ndarray, BY: np.ndarray | None = None
) -> tuple[np.ndarray, bool]:
    """The wanted eigenvectors of a tiny problem, and whether B is definite."""
    stiffness, mass = _hermitian([A]), _hermitian([B])
    nothing = np.full((len(A), k), np.nan, A.dtype)
    if not all(np.isfinite(given).all() for given in (A, B, BY) if given is not None):
        return nothing, True
    if BY is None:
        free = np.eye(len(A))
    else:
        free = np.linalg.qr(BY.astype(mass.dtype), "complete")[0][:, BY.shape[1] :]
    try:
        _, vectors = scipy.linalg.eigh(*(free.conj().T @ G @ free for G in (stiffness, mass)))
    except np.linalg.LinAlgError:
        return nothing, False
    return (free @ (vectors[:, ::-1] if largest else vectors)[:, :k]).astype(A.dtype), True


def _orthonormal_basis(mass: np.ndarray, k: int, least: float) -> tuple[np.ndarray, bool]:
    """A basis that is orthonormal under `mass`, and whether that may be definite.

    It goes block by block, and drops directions whose squared length falls below `least`.
    """
    lengths = np.sqrt(abs(mass.diagonal()))
    units = np.diag(1 / np.where(lengths > 0, lengths, np.inf))
    basis, definite = units[:, :0], True
    for start in range(0, len(mass), k):
        block = units[:, start : start + k]
        block = block - basis @ (basis.conj().T @ mass @ block)
        squares, directions = np.linalg.eigh(block.conj().T @ mass @ block)
        kept, definite = squares > least, definite and squares[0] > _NEGATIVE
        basis = np.hstack([basis, block @ directions[:, kept] / np.sqrt(squares[kept])])
    return basis, definite


def _hermitian(upper: Any) -> np.ndarray:
    count, k = isqrt(2 * len(upper)), len(upper[0])
    whole = np.zeros((count, k, count, k), np.result_type(upper[0], float))
    for (i, j), block in zip(combinations_with_replacement(range(count), 2), upper, strict=True):
        whole[i, :, j] = block / 2 if i == j else block
    square = whole.reshape(count * k, count * k)
    return square + square.conj().T


def _padded(columns: np.ndarray, k: int) -> np.ndarray:
    return np.hstack([columns, np.zeros((len(columns), k - columns.shape[1]))])
