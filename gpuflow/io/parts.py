"""The edges of one part of a file, numbered among that part's own ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from gpuflow.io import spelling
from gpuflow.io.columns import Choice
from gpuflow.io.files import LineError
from gpuflow.io.listing import File

ROLES = ("source", "target")
TEXT = "string[pyarrow]"  # Sorts as Python's strings do, but faster, and is cheap to send.

Span = tuple[int, int | None]
"""Where a part starts and stops, in the units of its format."""


class Notes(NamedTuple):
    """What a part adds to the judgements that take a whole file."""

    lines: int = 0
    quoted: bool = False
    first_row_recurs: bool = False
    decimal_point: bool = False
    decimal_comma: bool = False
    first_comma: LineError | None = None
    """The error to raise if commas turn out not to be decimal."""


class Summary(NamedTuple):
    """All that the client learns of a part."""

    ids: int
    integers: bool
    numbers: bool
    notes: Notes


@dataclass(frozen=True)
class Part:
    ids: pd.Index
    """Distinct, and int64 or text."""
    ends: np.ndarray
    """The places in `ids` of the sources and of the targets, as two rows."""
    weights: np.ndarray | None
    notes: Notes
    lines: pd.Index | None = None
    """The line of each edge, if some id may yet be refused."""
    unit: str = "line"
    mirrored: bool = False
    """Whether the reverse edges are there already."""

    def __sizeof__(self) -> int:
        """Dask goes by this to spill parts, and to run tasks where their part is."""
        arrays = (self.ids, self.ends, self.weights, self.lines)
        return sum(array.nbytes for array in arrays if array is not None)


class Reader(Protocol):
    """A file whose top a worker has looked at."""

    @property
    def file(self) -> File: ...
    @property
    def choice(self) -> Choice | None: ...
    @property
    def spans(self) -> list[Span]: ...
    @property
    def lines_above(self) -> int:
        """What to add to the line numbers of the first part."""

    def read(self, span: Span) -> Part: ...


def number_integers(ids: np.ndarray) -> tuple[pd.Index, np.ndarray]:
    """A part's `ids` and `ends`, from its sources followed by its targets."""
    places, distinct = pd.factorize(ids)
    return pd.Index(distinct), _as_ends(places, len(distinct))


def number_spellings(places: np.ndarray, spellings: Sequence[str]) -> tuple[pd.Index, np.ndarray]:
    """The same, from places among distinct strings, of which some may spell one id."""
    stripped = np.array([spelling.as_id(cell) for cell in spellings], dtype=object)
    ids = _integers_if_plain(stripped)
    if not np.array_equal(stripped, np.asarray(spellings, dtype=object)):
        merged, ids = ids.factorize()
        places = merged[places]
    return ids, _as_ends(places, len(ids))


def _as_ends(places: np.ndarray, count: int) -> np.ndarray:
    return places.astype(sparse.get_index_dtype(maxval=count)).reshape(2, -1)


def _integers_if_plain(ids: np.ndarray) -> pd.Index:
    """Ids become integers only if that changes no spelling, so that 007 and 7 stay apart."""
    try:
        integers = ids.astype(np.int64)
    except (ValueError, OverflowError):
        return pd.Index(ids, dtype=TEXT)
    plain = list(map(str, integers.tolist())) == ids.tolist()
    return pd.Index(integers) if plain else pd.Index(ids, dtype=TEXT)


def refuse_ids(part: Part, bad: np.ndarray, fault: str) -> None:
    """Raise for the first edge that has one of the ids that are marked bad."""
    if bad.any():
        edge, end = np.argwhere(bad[part.ends.T])[0]
        assert part.lines is not None
        cell = pd.Series([part.ids[part.ends[end, edge]]], index=[part.lines[edge]])
        raise spelling.cell_error(cell, 0, ROLES[end], fault, part.unit)


def summarize(part: Part | ValueError) -> Summary | ValueError:
    if isinstance(part, ValueError):
        return part
    integers = part.ids.dtype == np.int64
    numbers = integers or all(map(spelling.is_number, part.ids))
    return Summary(len(part.ids), integers, numbers, part.notes)


def ids_of(part: Part, integers: bool) -> pd.Index:
    return part.ids if integers else part.ids.astype(TEXT)


def whole_numbers(part: Part) -> pd.Index:
    """For each id, its plain spelling if it is like 30.0, 3e1 or 3,000, and otherwise ''."""
    return pd.Index([_whole_number(cell) for cell in part.ids], dtype=TEXT)


def _whole_number(cell: str) -> str:
    if re.fullmatch(spelling.THOUSANDS, cell) or (cell.isdecimal() and not cell.isascii()):
        return str(int(cell.replace(",", "")))
    if re.fullmatch(r"-?\d+(\.\d*|(\.\d*)?[eE][-+]?\d+)", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return ""


def triples(
    part: Part, positions: np.ndarray, directed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The data, rows and columns, given the positions of the part's ids among all nodes."""
    row, column = positions[part.ends]
    data = np.ones(len(row), bool) if part.weights is None else part.weights.copy()
    if directed or part.mirrored:
        return data, row, column
    off = row != column
    return np.append(data, data[off]), np.append(row, column[off]), np.append(column, row[off])
