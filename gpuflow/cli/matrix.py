"""The MATRIX of `solve` and `eigs`: a file, or a name from the gallery."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import gallery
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
def open_matrices(arguments: argparse.Namespace, *names: str | None) -> Iterator[tuple[Any, ...]]:
    """The engine, and the matrix of each name that is not None."""
    # A file is read before a cluster starts, so that a bad one is refused at once.
    stored = {name: read_matrix(name) for name in names if name and not name.startswith(GALLERY)}

    def matrix(name: str) -> Matrix:
        return csr(stored[name]) if name in stored else gallery.by_name(name.removeprefix(GALLERY))

    with open_engine(arguments) as engine:
        yield engine, *(name and matrix(name) for name in names)


def is_symmetric(A: Matrix) -> bool:
    """Or Hermitian, if it is complex."""
    return A.shape[0] == A.shape[1] and bool(is_hermitian(as_operator(A, "A")))


def size_of(A: Matrix) -> str:
    rows, columns = A.shape
    shape = f"{rows:,} rows" if rows == columns else f"least squares of {rows:,} x {columns:,}"
    return f"{shape}, {A.nnz:,} entries"
