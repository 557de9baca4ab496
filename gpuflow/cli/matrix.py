"""The MATRIX of `solve` and `eigs`: a file, or a name from the gallery."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from .. import gallery
from ..engine.engine import Engine
from ..io.matrices import read_matrix
from ..linalg.operators import as_operator, is_hermitian
from ..sparse.constructors import csr
from ..sparse.matrix import Matrix
from .common import file_name, open_engine

GALLERY = "gallery:"


def add_matrix_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "matrix", type=file_name, metavar="MATRIX", help="a file, or gallery:poisson2d:1024"
    )


@contextmanager
def open_matrix(arguments: argparse.Namespace) -> Iterator[tuple[Engine, Matrix]]:
    # A file is read before a cluster starts, so that a bad one is refused at once.
    name = arguments.matrix
    stored = None if name.startswith(GALLERY) else read_matrix(name)
    with open_engine(arguments) as engine:
        yield (
            engine,
            gallery.by_name(name.removeprefix(GALLERY)) if stored is None else csr(stored),
        )


def is_symmetric(A: Matrix) -> bool:
    """Or Hermitian, if it is complex."""
    return A.shape[0] == A.shape[1] and bool(is_hermitian(as_operator(A, "A")))


def size_of(A: Matrix) -> str:
    rows, columns = A.shape
    shape = f"{rows:,} rows" if rows == columns else f"least squares of {rows:,} x {columns:,}"
    return f"{shape}, {A.nnz:,} entries"
