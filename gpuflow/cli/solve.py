"""Solve A x = b for a symmetric or Hermitian positive definite A."""

import argparse
import sys
import time

import numpy as np

from gpuflow_workers.errors import InputError

from .. import gallery
from ..graph.array import Array
from ..graph.constructors import csr
from ..graph.creation import random
from ..graph.matrix import Matrix
from ..graph.sync import sync_in
from ..io.matrices import read_matrix
from ..io.vectors import check_output, read_vector, write_vector
from ..linalg import cg
from .common import add_shared_arguments, open_engine, positive, progress, report

_GALLERY = "gallery:"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("matrix", metavar="MATRIX", help="a file, or gallery:poisson2d:1024")
    parser.add_argument("--rhs", metavar="FILE", help="b (default: A times a vector of ones)")
    parser.add_argument("--method", choices=("auto", "cg"), default="auto", type=str.lower)
    parser.add_argument(
        "--precond",
        choices=("auto", "none", "jacobi"),
        default="auto",
        type=str.lower,
        help="auto is Jacobi unless the diagonal has a zero",
    )
    parser.add_argument("--rtol", type=float, default=1e-8, metavar="R", help="default: 1e-8")
    parser.add_argument("--maxiter", type=positive, metavar="N", help="default: 10 times the rows")
    add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # Files are read before a cluster starts, so that a bad one is refused at once.
    if arguments.out:
        check_output(arguments.out)
    b = read_vector(arguments.rhs) if arguments.rhs else None
    name = arguments.matrix
    stored = None if name.startswith(_GALLERY) else read_matrix(name)
    with open_engine(arguments) as engine:
        A = gallery.by_name(name.removeprefix(_GALLERY)) if stored is None else csr(stored)
        rhs = _right_hand_side(A, b, arguments)
        precond = arguments.precond
        if precond == "auto":
            precond = "jacobi" if A.diagonal().all() else "none"
        start = time.perf_counter()
        with progress(engine, "cg"):
            M = None if precond == "none" else precond
            x, info = cg(A, rhs, rtol=arguments.rtol, maxiter=arguments.maxiter, M=M)
        seconds = time.perf_counter() - start
        asymmetric = not info.converged and not _is_hermitian(A)
        x = x.compute() if arguments.out else x
    if not arguments.json:
        print(f"cg, preconditioner {precond}, {A.shape[0]:,} rows, {A.nnz:,} entries")
    report(arguments, engine, info, seconds, method="cg", precond=precond)
    if asymmetric:
        print("gpuflow: the matrix is not symmetric, which cg needs", file=sys.stderr)
    if arguments.out:
        write_vector(arguments.out, x)
    return 0 if info.converged else 1


def _right_hand_side(A: Matrix, b: np.ndarray | None, arguments: argparse.Namespace) -> Array:
    rows, columns = A.shape
    if rows != columns:
        raise InputError(f"{arguments.matrix} is {rows} x {columns}, but cg needs a square matrix")
    if b is not None and len(b) != rows:
        raise InputError(f"{arguments.rhs} has {len(b)} values, but the matrix has {rows} rows")
    return A.sum(axis=1, dtype=np.result_type(A.dtype, float)) if b is None else sync_in(b)


def _is_hermitian(A: Matrix) -> bool:
    """Judged on one random vector, so that the matrix stays on the workers."""
    x, eps = random(A.shape[0]) - 0.5, np.finfo(np.result_type(A.dtype, np.float32)).eps
    return bool(np.linalg.norm(A @ x - A.H @ x) <= 100 * eps * np.linalg.norm(A @ x))
