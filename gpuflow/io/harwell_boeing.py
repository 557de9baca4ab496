"""Harwell-Boeing and Rutherford-Boeing text, respelled so that SciPy reads it.

SciPy takes only square, unsymmetric matrices with spaces between their numbers and no right-hand
side, which few published files are.
"""

import io
import re

import numpy as np
import scipy
from scipy import sparse

from gpuflow_workers.contract.canonical import check_indices

from .files import decode
from .formats import not_read
from .limits import require_shape


def parse(data: bytes) -> tuple[str, sparse.sparray]:
    """The type, such as RSA, and the whole matrix."""
    _, cards, sizes, formats, *lines = decode(data, errors="replace").upper().split("\n")
    kind, (rows, columns, entries) = sizes[:3], map(int, sizes[3:].split()[:3])
    if kind[0] not in "RIP" or kind[2] == "E":
        raise not_read(f"a Harwell-Boeing matrix of type {kind}; convert it to Matrix Market")
    require_shape((rows, columns))
    counts = [*map(int, cards.split()[1:]), 0]
    start = int(counts[3] > 0)  # One more line describes the right-hand sides, which come last.
    sections = {"column pointers": columns + 1, "row indices": entries, "values": entries}
    widths = re.findall(r"[IEDFG](\d+)", formats)
    if kind[0] == "P":
        del sections["values"]
    if len(widths) < len(sections):
        raise ValueError(f"line 4 ({formats.strip()!r:.80}) should hold the Fortran formats")
    body = []
    for (what, expected), count, width in zip(sections.items(), counts, widths, strict=False):
        body.append(_spaced(lines[start : start + count], int(width), expected, what))
        start += count
    if kind[0] == "P":
        body.append("1 " * entries)
    header = [
        " " * 80,
        f"{3:14}{1:14}{1:14}{1:14}",
        f"{'RUA':14}{rows:14}{columns:14}{entries:14}{0:14}",
        "(1I9) (1I9) (1E9.1)",
    ]
    matrix = scipy.io.hb_read(io.StringIO("\n".join(header + body)), spmatrix=False)
    check_indices(matrix)
    if matrix.nnz != entries:
        raise ValueError(f"damaged: its column pointers account for {matrix.nnz:,} of {entries:,}")
    return kind, matrix if kind[1] in "UR" else _mirrored(matrix.tocoo(), kind)


def _spaced(lines: list[str], width: int, expected: int, what: str) -> str:
    """Fortran's fields may touch. SciPy's own files have spaces, but not the declared width."""
    words = " ".join(lines).split()
    if len(words) != expected:
        words = [line[k : k + width] for line in lines for k in range(0, len(line.rstrip()), width)]
    if len(words) != expected:
        raise ValueError(f"truncated or damaged: it has {len(words):,} {what}, not {expected:,}")
    return " ".join(words).replace("D", "E")


def _mirrored(stored: sparse.coo_array, kind: str) -> sparse.coo_array:
    row, column = stored.coords
    skew, below = kind[1] == "Z", row > column
    misplaced = (row < column) | (skew & (row == column) & (stored.data != 0))
    if stored.shape[0] != stored.shape[1] or misplaced.any():
        raise ValueError(f"a matrix of type {kind} must be square, and store its lower triangle")
    data = np.append(stored.data, stored.data[below] * (-1 if skew else 1))
    indices = np.append(row, column[below]), np.append(column, row[below])
    return sparse.coo_array((data, indices), shape=stored.shape)
