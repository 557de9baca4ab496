"""Matrix Market text, checked before SciPy parses it.

SciPy's parser trusts its input: it allocates what the header claims, reads `1,5` as 1, and
crashes the process on some damaged files.

Any letter case, blank lines and `%` comments are allowed. These are refused: more or fewer entries
than declared, indices out of range, NaN, infinity, lines that do not fit the field, a
skew-symmetric matrix with a diagonal or with no signs, and a Hermitian one with a complex diagonal.
"""

import io
import math
import re
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy
from scipy import sparse

from .files import decode, line_at, whole_lines
from .limits import require_fits, require_shape

INDEX = r"\+?[0-9]+"
INTEGER = r"[-+]?[0-9]+"
REAL = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eEdD][-+]?[0-9]+)?"
FIELDS = {
    "real": ([REAL], "one finite number"),
    "double": ([REAL], "one finite number"),
    "complex": ([REAL, REAL], "two finite numbers"),
    "integer": ([INTEGER], "one integer"),
    "unsigned-integer": ([INDEX], "one integer"),
    "pattern": ([], "no value"),
}
BANNER = re.compile(
    rf"\s*%+MatrixMarket\s+matrix\s+(coordinate|array(?!\s+pattern))\s+({'|'.join(FIELDS)})"
    r"\s+(general|symmetric|skew-symmetric|hermitian)[ \t]*(?=\n)",
    re.IGNORECASE,
)
SIZE_LINE = re.compile(r"\n[ \t]*([^%\s].*)")
COMMENTED_SIZE_LINE = re.compile(
    r"(?i).*coordinate.*\n(?:[ \t]*(?:%.*)?\n)*?(%+)[ \t]*\d+[ \t]+\d+[ \t]+(\d+)\s*\n(?=[ \t]*\d)"
)
BYTES_PER_ENTRY = 24
"""Two indices and a value, parsed and then as CSR."""
LONGEST_LINE = 1024
"""The limit in the format's definition."""
ROOM_FOR_COMMENTS = 2**24


class NoSizeLine(ValueError):
    """The text ends within the header."""


class Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int
    end: int  # The offset of the size line's line feed.


def most_bytes(start: bytes) -> float:
    """How long a file with this start may be. Raises if what it declares would not fit."""
    text = decode(whole_lines(start), errors="replace")
    if COMMENTED_SIZE_LINE.match(text):
        return math.inf  # Only the whole file tells which line gives its size.
    try:
        header = _header(text)
    except NoSizeLine:
        return math.inf
    require_shape(header.shape)
    require_fits(header.entries * BYTES_PER_ENTRY, f"declares {header.entries:,} entries")
    return header.entries * LONGEST_LINE + ROOM_FOR_COMMENTS


def parse(data: bytes) -> tuple[Header, np.ndarray | sparse.coo_array]:
    """The header and the whole matrix, which is dense for the array layout."""
    text = _with_size_line(decode(data, errors="replace"))  # Only comments hold more than ASCII.
    header = _header(text)
    body = _checked_body(text, header)
    require_shape(header.shape)
    if not header.entries:
        return header, sparse.coo_array(header.shape)
    sizes = [*header.shape, header.entries] if header.layout == "coordinate" else header.shape
    banner = f"%%MatrixMarket matrix {header.layout} {header.field} {header.symmetry}"
    padding = "\n" * text.count("\n", 0, header.end)  # Keeps SciPy's line numbers true.
    clean = banner + padding + " ".join(map(str, sizes)) + body
    matrix = scipy.io.mmread(io.BytesIO(clean.encode()), spmatrix=False)
    if header.layout == "coordinate" and header.symmetry != "general":
        _check_one_triangle(matrix, header)
    if header.symmetry in ("skew-symmetric", "hermitian"):
        _check_diagonal(matrix, header, text)
    return header, matrix


def _with_size_line(text: str) -> str:
    """Network Repository makes a comment of the size line, so that the file is an edge list too.

    Such a comment counts if no true size line follows it.
    """
    if not (comment := COMMENTED_SIZE_LINE.match(text)):
        return text
    lines = SIZE_LINE.finditer(text, comment.end() - 1)
    first, below = next(lines)[1].split(), sum(1 for _ in lines)
    if len(first) == 3 and (first[2] == str(below) or int(comment[2]) != below + 1):
        return text
    return text[: comment.start(1)] + text[comment.end(1) :]


def _header(text: str) -> Header:
    banner = BANNER.match(text)
    if not banner:
        example = "%%MatrixMarket matrix coordinate real general"
        raise ValueError(f"{line_at(text, 0)} is not a Matrix Market banner such as {example!r}")
    layout, field, symmetry = (word.lower() for word in banner.groups())
    if symmetry == "skew-symmetric" and field in ("pattern", "unsigned-integer"):
        problem = f"{field} entries have no sign, so they cannot be {symmetry}; correct the banner"
        raise ValueError(f"{line_at(text, 0)}: {problem}")
    if not (size_line := SIZE_LINE.search(text, banner.end())):
        raise NoSizeLine("truncated: the file ends before its size line")
    start, end = size_line.span(1)
    names = "rows columns entries" if layout == "coordinate" else "rows columns"
    words = text[start:end].split()
    if len(words) != len(names.split()) or not all(word.isdecimal() for word in words):
        raise ValueError(f"{line_at(text, start)} should be the size line, {names!r}")
    rows, columns, *declared = map(int, words)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"{line_at(text, start)}: a {symmetry} matrix must be square")
    dense = {"general": rows * columns, "skew-symmetric": rows * (rows - 1) // 2}
    entries = declared[0] if declared else dense.get(symmetry, rows * (rows + 1) // 2)
    return Header(layout, field, symmetry, (rows, columns), entries, end)


def _checked_body(text: str, header: Header) -> str:
    """The entries, well formed and as many as declared, in the spelling that SciPy reads."""
    patterns, expected = FIELDS[header.field]
    if header.layout == "coordinate":
        patterns, expected = [INDEX, INDEX, *patterns], f"a row, a column and {expected}"
    entry = r"[ \t]+".join(patterns)
    malformed = re.compile(rf"\n(?![ \t]*(?:{entry}[ \t]*|%.*)?\n|\Z)")
    if bad := malformed.search(text, header.end):
        raise ValueError(f"{line_at(text, bad.end())} should hold {expected}")
    body, skipped = re.subn(r"\n[ \t]*(?:%.*)?(?=\n)", "\n", text[header.end :])
    found = body.count("\n") - 1 - skipped
    if found != header.entries:
        fault = "truncated" if found < header.entries else "too long"
        last = text.rstrip().count("\n") + 1
        raise ValueError(
            f"the header declares {header.entries:,} entries, but the file is "
            f"{fault}: it holds {found:,}, and ends at line {last}"
        )
    return body.replace("+", "").replace("D", "e").replace("d", "e")  # As Fortran prints them.


def _check_diagonal(matrix: np.ndarray | sparse.coo_array, header: Header, text: str) -> None:
    """An entry of the diagonal is its own mirror image."""
    if isinstance(matrix, np.ndarray):  # The file holds the lower triangle, column by column.
        k = np.arange(len(matrix))
        values, places = matrix.diagonal(), k * len(k) - k * (k - 1) // 2
    else:
        places = np.flatnonzero(matrix.row == matrix.col)
        values = matrix.data[places]
    skew = header.symmetry == "skew-symmetric"
    for place in places[(values if skew else values.imag) != 0][:1]:
        entry = next(islice(SIZE_LINE.finditer(text, header.end), place, None))
        raise ValueError(
            f"{line_at(text, entry.start(1))}: the diagonal of a {header.symmetry} matrix is "
            f"{'zero' if skew else 'real'}; correct the entry, or store the matrix as 'general'"
        )


def _check_one_triangle(matrix: sparse.coo_array, header: Header) -> None:
    """An entry that is stored with its mirror image would be counted twice."""
    row, column = (index[: header.entries] + 1 for index in matrix.coords)  # Mirrors come last.
    below, above = row > column, row < column
    if below.any() and above.any():
        both = np.intersect1d(row[below] + 1j * column[below], column[above] + 1j * row[above])
        if both.size:
            i, j = int(both[0].real), int(both[0].imag)
            raise ValueError(
                f"entries '{i} {j}' and '{j} {i}' are both stored; keep one "
                f"triangle, or change {header.symmetry!r} to 'general' in the banner"
            )
