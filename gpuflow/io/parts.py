"""The edges of one part of a file, numbered among that part's own ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from . import spelling
from .columns import ColumnChoice
from .contents import Span
from .files import LineError
from .storage import File

ROLES = ("source", "target")
TEXT = "string[pyarrow]"  # Sorts as Python's strings do, but faster, and is cheap to send.


class Notes(NamedTuple):
    """What a part adds to the judgements that take a whole file."""

    lines: int = 0
    quoted: bool = False
    first_row_recurs: bool = False
    decimal_point: bool = False
    decimal_comma: bool = False
    first_comma: LineError | None = None
    """The error to raise if commas turn out not to be decimal."""
    unused_values: bool = False
    """Whether a matrix has values that could have been weights."""
    words: tuple[bool, bool] = (False, False)
    """Whether some source, and some target, is neither a number nor a mark of a missing value."""
    numeric_ids: bool = False
    first_missing: tuple[LineError | None, LineError | None] = (None, None)
    """The errors to raise if no source, or no target, turns out to be a word."""


class PartSummary(NamedTuple):
    """All that the client learns of a part."""

    edges: int
    ids: int
    integers: bool
    numbers: bool
    weighted: bool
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
    undirected: bool = False
    """Whether the file says that each edge goes both ways."""

    def __sizeof__(self) -> int:
        """Dask goes by this to spill parts, and to run tasks where their part is."""
        arrays = (self.ids, self.ends, self.weights, self.lines)
        return sum(array.nbytes for array in arrays if array is not None)


class Reader(Protocol):
    """A file whose top a worker has looked at."""

    @property
    def file(self) -> File: ...
    @property
    def choice(self) -> ColumnChoice | None: ...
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
    ids = integers_if_plain(stripped)
    if not np.array_equal(stripped, np.asarray(spellings, dtype=object)):
        merged, ids = ids.factorize()
        places = merged[places]
    return ids, _as_ends(places, len(ids))


def number_strings(places: np.ndarray, strings: Any) -> tuple[pd.Index, np.ndarray]:
    """The same, from places among distinct strings that are ids just as they are."""
    return pd.Index(pd.array(strings, dtype=TEXT)), _as_ends(places, len(strings))


def in_two_sets(part: Part) -> Part:
    """The part of a bipartite graph, whose source 1 and target 1 are different nodes."""
    (sources, left), (targets, right) = map(pd.factorize, part.ends)
    names = part.ids.astype(TEXT)
    ids = ("left:" + names[left]).append("right:" + names[right])
    return replace(part, ids=ids, ends=_as_ends(np.append(sources, targets + len(left)), len(ids)))


def _as_ends(places: np.ndarray, count: int) -> np.ndarray:
    return places.astype(sparse.get_index_dtype(maxval=count)).reshape(2, -1)


def integers_if_plain(ids: np.ndarray) -> pd.Index:
    """Ids become integers only if that changes no spelling, so that 007 and 7 stay apart."""
    try:
        integers = ids.astype(np.int64)
    except (ValueError, OverflowError):
        return pd.Index(ids, dtype=TEXT)
    plain = list(map(str, integers.tolist())) == ids.tolist()
    return pd.Index(integers) if plain else pd.Index(ids, dtype=TEXT)


def refuse_ids(part: Part, bad: np.ndarray, fault: str) -> None:
    """Raise for the first edge that has one of the ids that are marked bad."""
    if error := first_error(part, bad, fault):
        raise error


def first_error(
    part: Part, bad: np.ndarray, fault: str, roles: Sequence[int] = (0, 1)
) -> LineError | None:
    if not (bad.any() and (found := np.argwhere(bad[part.ends[list(roles)].T])).size):
        return None
    edge, end = found[0, 0], roles[found[0, 1]]
    assert part.lines is not None
    cell = pd.Series([part.ids[part.ends[end, edge]]], index=[part.lines[edge]])
    return spelling.cell_error(cell, 0, ROLES[end], fault, part.unit)


def noting_missing_ids(part: Part) -> Notes:
    """Among names, NA may be one. Among numbers it is a gap, which only all the parts can tell."""
    missing = np.asarray(part.ids.str.fullmatch(spelling.MISSING_ID, case=False), bool)
    words = ~(missing | np.asarray(part.ids.str.fullmatch(spelling.NUMERIC_ID), bool))
    fault = "marks a missing id, since the others are numbers; fill it in, or remove the row"
    return part.notes._replace(
        words=(bool(words[part.ends[0]].any()), bool(words[part.ends[1]].any())),
        first_missing=(
            first_error(part, missing, fault, roles=[0]),
            first_error(part, missing, fault, roles=[1]),
        ),
        numeric_ids=bool((~words & ~missing).any()),
    )


def summarize(part: Part | ValueError) -> PartSummary | ValueError:
    if isinstance(part, ValueError):
        return part
    integers = part.ids.dtype == np.int64
    numbers = integers or all(map(spelling.is_number, part.ids))
    weighted = part.weights is not None
    return PartSummary(part.ends.shape[1], len(part.ids), integers, numbers, weighted, part.notes)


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
    if part.mirrored or (directed and not part.undirected):
        return data, row, column
    off = row != column
    return np.append(data, data[off]), np.append(row, column[off]), np.append(column, row[off])
