"""Find a few eigenvalues and eigenvectors of a symmetric or Hermitian matrix."""

import argparse
import time

import numpy as np

from gpuflow_workers.contract.errors import InputError, NotConverged

from .. import linalg
from ..array.array import Array
from ..linalg import Info
from ..linalg.arguments import require_at_least_zero
from ..sparse.matrix import Matrix
from .common import (
    add_shared_arguments,
    check_out,
    file_name,
    finite_or_none,
    positive,
    report,
    watched,
)
from .matrix import add_matrix_argument, open_matrices, size_of
from .out import write_out
from .plot import History, add_plot_argument, check_plot, write_plot

_K = 6
_CODES = {
    "largest": "LA",
    "smallest": "SA",
    "magnitude": "LM",
    "nearest-zero": "SM",
    "both-ends": "BE",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_argument(parser)
    parser.add_argument(
        "-k", type=positive, metavar="K", help=f"how many (default: {_K}, or the rows if fewer)"
    )
    parser.add_argument(
        "--which",
        choices=_CODES,
        default="magnitude",
        type=_in_words,
        help=f"or SciPy's {', '.join(_CODES.values())} (default: magnitude, farthest from zero)",
    )
    parser.add_argument(
        "--mass",
        type=file_name,
        metavar="MATRIX",
        help="M, to solve A v = w M v, as for vibrations",
    )
    parser.add_argument(
        "--near", type=float, metavar="W", help="find the values nearest to this, as SciPy's sigma"
    )
    parser.add_argument(
        "--tol",
        type=float,
        default=1e-8,
        metavar="T",
        help="each residual over its value; 0 is as small as rounding allows (default: 1e-8)",
    )
    for name, meaning in (
        ("maxiter", "the limit on restarts (default: 10 times the rows)"),
        ("ncv", "the vectors in the basis (default: 2 K + 1, and at least 20)"),
    ):
        parser.add_argument(f"--{name}", type=positive, metavar="N", help=meaning)
    add_plot_argument(parser)
    add_shared_arguments(parser)


def _in_words(which: str) -> str:
    return {code: word for word, code in _CODES.items()}.get(which.upper(), which.lower())


def run(arguments: argparse.Namespace) -> int:
    require_at_least_zero(tol=arguments.tol)
    check_out(arguments.out, arguments.matrix, arguments.mass)
    if arguments.near is not None and arguments.which != "magnitude":
        raise InputError("--near says which values are wanted, so leave out --which")
    if arguments.plot:
        check_plot(arguments.plot)
    residuals: list[float] = []
    with open_matrices(arguments, arguments.matrix, arguments.mass) as (engine, A, M):
        start = time.perf_counter()
        with watched(arguments.matrix):
            w, v, info = _best_pairs(A, M, arguments, residuals)
        seconds = time.perf_counter() - start
        values = w.compute().tolist()
        vectors = v.compute() if arguments.out else v
    if arguments.out:
        write_out(arguments.out, vectors, info.converged)
    if arguments.plot:
        write_plot(arguments.plot, arguments.matrix, _history(info, residuals, values, arguments))
    if not arguments.json:
        print(f"{len(values)} eigenvalue(s), {_wanted(arguments)}, {size_of(A)}")
    numbers = list(map(finite_or_none, values))
    report(arguments, engine, info, seconds, which=_wanted(arguments), values=numbers)
    if not arguments.json:
        print(*(f"{value: .12g}" for value in values), sep="\n")
    return 0 if info.converged else 1


def _wanted(arguments: argparse.Namespace) -> str:
    return arguments.which if arguments.near is None else f"near {arguments.near:g}"


def _best_pairs(
    A: Matrix, M: Matrix | None, arguments: argparse.Namespace, residuals: list[float]
) -> tuple[Array, Array, Info]:
    try:
        return linalg.eigsh(
            A,
            arguments.k or min(_K, A.shape[0]),
            M,
            arguments.near,
            which=_CODES[arguments.which],
            ncv=arguments.ncv,
            maxiter=arguments.maxiter,
            tol=arguments.tol,
            residuals=residuals if arguments.plot else None,
            return_info=True,
        )
    except NotConverged as failure:
        return *failure.x, failure.info
    except InputError as error:
        raise InputError(f"{arguments.matrix}: {error}") from error


def _history(
    info: Info, residuals: list[float], values: list[float], arguments: argparse.Namespace
) -> History:
    """Each pair has its own tolerance, so the largest residual is held against the largest."""
    stretch = f"{len(values)} eigenvalue(s), {_wanted(arguments)}: {info.reason}", residuals
    tolerance = arguments.tol * float(np.abs(values).max())
    label = f"tolerance {arguments.tol:g} times the largest |value|"
    return History([stretch], "restart", "largest residual", tolerance, label)
