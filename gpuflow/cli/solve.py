"""Solve A x = b, or least squares if A is not square."""

import argparse
import sys
import time
from itertools import islice

import numpy as np

from gpuflow_workers.contract.errors import InputError, NotConverged

from ..array.array import Array
from ..array.sync import sync_in
from ..io.vectors import read_vector
from ..linalg import Info
from ..linalg.arguments import require_at_least_zero
from ..linalg.attempts import METHODS
from ..linalg.automatic import named, solve
from ..linalg.preconditioners.names import BY_NAME
from ..sparse.matrix import Matrix
from .common import (
    add_layout_arguments,
    add_shared_arguments,
    check_out,
    ending,
    file_name,
    positive,
    report,
    watched,
)
from .matrix import add_matrix_argument, is_symmetric, open_matrices, size_of
from .out import write_out
from .plot import History, add_plot_argument, check_plot, write_plot

_NEED_SYMMETRY = ("cg", "minres")
_DEFAULT_RHS = "A @ ones"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_matrix_argument(parser)
    parser.add_argument(
        "--rhs", type=file_name, metavar="FILE", help="b (default: A times a vector of ones)"
    )
    parser.add_argument(
        "--column", help="b's column in the --rhs file: a name, or a position from 0"
    )
    add_layout_arguments(parser, "the --rhs file")
    for name, choices in (("method", METHODS), ("precond", ("none", *BY_NAME))):
        parser.add_argument(
            f"--{name}",
            choices=("auto", *choices),
            default="auto",
            type=str.lower,
            help="default: auto, which chooses from the matrix, and again after a failure",
        )
    parser.add_argument("--rtol", type=float, default=1e-8, metavar="R", help="default: 1e-8")
    parser.add_argument(
        "--maxiter",
        type=positive,
        metavar="N",
        help="iterations of all attempts together (default: for each, 10 n, and 1000 at least)",
    )
    add_plot_argument(parser)
    add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    require_at_least_zero(rtol=arguments.rtol)
    check_out(arguments.out, arguments.matrix, arguments.rhs)
    if arguments.plot:
        check_plot(arguments.plot)
    b = _read_rhs(arguments)
    residuals: list[float] = []
    with open_matrices(arguments, arguments.matrix) as (engine, A):
        rhs = _right_hand_side(A, b, arguments)
        start = time.perf_counter()
        with watched(arguments.matrix):
            x, info = _best_answer(A, rhs, arguments, residuals)
        seconds = time.perf_counter() - start
        asymmetric = arguments.method in _NEED_SYMMETRY and not (info.converged or is_symmetric(A))
        x = x.compute() if arguments.out else x
    if arguments.out:
        write_out(arguments.out, x, info.converged)
    if arguments.plot:
        write_plot(arguments.plot, arguments.matrix, _history(info, residuals, arguments.rtol))
    if not arguments.json:
        print(f"{_account(info)}, {size_of(A)}")
        if not arguments.rhs:
            print(f"no --rhs was given, so b is {_DEFAULT_RHS}")
    attempts = [_choice(attempt) | ending(attempt) for attempt in info.attempts]
    source = arguments.rhs or _DEFAULT_RHS
    report(arguments, engine, info, seconds, rhs=source, **_choice(info), attempts=attempts)
    if asymmetric:
        cause = f"the matrix is not symmetric or Hermitian, which {arguments.method} needs"
        print(f"gpuflow: {cause}; leave out --method", file=sys.stderr)
    return 0 if info.converged else 1


def _read_rhs(arguments: argparse.Namespace) -> np.ndarray | None:
    options = {name: getattr(arguments, name) for name in ("column", "separator", "skip_rows")}
    if arguments.rhs:
        return read_vector(arguments.rhs, **options)
    if any(value is not None for value in options.values()):
        raise InputError("--column, --separator and --skip-rows describe the --rhs file; give one")
    return None


def _right_hand_side(A: Matrix, b: np.ndarray | None, arguments: argparse.Namespace) -> Array:
    """In double precision, without which the default tolerance is out of reach."""
    if b is None:
        return A.sum(axis=1, dtype=np.result_type(A.dtype, float))
    if len(b) != (rows := A.shape[0]):
        raise InputError(f"{arguments.rhs} has {len(b)} values, but the matrix has {rows} rows")
    return sync_in(b.astype(complex if b.dtype.kind == "c" else float))


def _best_answer(
    A: Matrix, b: Array, arguments: argparse.Namespace, residuals: list[float]
) -> tuple[Array, Info]:
    try:
        return solve(
            A,
            b,
            method=arguments.method,
            M=None if arguments.precond == "none" else arguments.precond,
            rtol=arguments.rtol,
            maxiter=arguments.maxiter,
            residuals=residuals if arguments.plot else None,
            return_info=True,
        )
    except NotConverged as failure:
        return failure.x, failure.info


def _choice(info: Info) -> dict[str, str]:
    return {"method": info.method, "precond": info.precond}


def _account(info: Info) -> str:
    """A line for each attempt that failed, and then the one whose x is the answer."""
    several = len(info.attempts) > 1
    failures = [
        f"tried {named(tried)}: {_outcome(tried, info)} after {tried.iterations} iterations, "
        f"residual {tried.residual:.2e}\n"
        for tried in info.attempts
        if several and not tried.converged
    ]
    best = "the best was " if several and not info.converged else ""
    return "".join(failures) + best + named(info)


def _outcome(tried: Info, info: Info) -> str:
    """A limit after which another attempt goes on is gpuflow's own, and not --maxiter."""
    handed_over = tried.reason == "maxiter" and tried is not info.attempts[-1]
    return "slow" if handed_over else tried.reason


def _history(info: Info, residuals: list[float], rtol: float) -> History:
    remaining = iter(residuals)
    stretches = [
        (f"{named(tried)}: {_outcome(tried, info)}", list(islice(remaining, tried.iterations)))
        for tried in info.attempts
    ]
    caveat = " (a least-squares residual may stay above it)" if info.method == "lsqr" else ""
    label = f"tolerance {rtol:g}{caveat}"
    return History(stretches, "iteration", "relative residual", rtol, label)
