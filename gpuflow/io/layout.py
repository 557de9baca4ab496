"""Finds the separator of a text table and the titles above it, where the caller gave neither."""

import csv
import numbers
import re
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from gpuflow_workers.contract.errors import InputError

from .files import LineError, flags
from .spelling import is_label, is_number

SPACES = r"\s+"
MOST_TITLES = 20
_SEPARATORS = {mark: mark for mark in "\t,;|:!$&*/=@^~"}
_SEPARATORS |= {"tab": "\t", r"\t": "\t", "space": SPACES, " ": SPACES, SPACES: SPACES}

IsHeader = Callable[[list[str]], bool]
"""Whether a row's cells name the columns that are wanted."""


class TableLayout(NamedTuple):
    """What the caller says of a text table. None leaves it to the contents."""

    separator: str | None = None
    skip_rows: int | None = None

    def require_unused(self, kind: str) -> None:
        if self != TableLayout():
            raise ValueError(f"is {kind}, so omit {flags(separator=..., skip_rows=...)}")


def checked_layout(separator: str | None, skip_rows: int | None) -> TableLayout:
    if separator is not None and not (separator := _SEPARATORS.get(str(separator).lower())):
        choices = "'tab', 'space' or one mark such as ',', ';' or '|'"
        raise InputError(f"{flags(separator=...)} must be {choices}")
    if skip_rows is not None and not (isinstance(skip_rows, numbers.Integral) and skip_rows >= 0):
        raise InputError(f"{flags(skip_rows=...)} must be a count of lines, not {skip_rows!r}")
    return TableLayout(separator, skip_rows)


def find_separator(sample: str) -> str:
    """Raises if every line could as well be split at another."""
    lines = _lines(sample)[:20]
    separator = _likeliest(lines)
    if rival := _rival(lines, separator):
        one, other = ("space" if each == SPACES else each for each in (separator, rival))
        raise ValueError(
            f"the separator may be {one!r} or {other!r}; "
            f"give {flags(separator=one)} or {flags(separator=other)}"
        )
    return separator


def _lines(sample: str) -> list[str]:
    """Those that are not blank, with a stand-in for each quoted value."""
    lines = re.sub(r'"[^"]*"', '"', sample).split("\n")
    return [line.strip() for line in lines if line.strip()] or [""]


def _likeliest(lines: list[str]) -> str:
    if all(re.fullmatch(r"\d+\s+\d+(\s+[-+.,\deE]+)*", line) for line in lines):
        return SPACES  # Numbers may be aligned with any mix of tabs and spaces.
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,"}
    if usual := [mark for mark, count in counts.items() if 2 * count > len(lines)]:
        # Under the header `u,v,tags`, the semicolons of `1,2,red;blue` are part of a value.
        outer = all("," in line and ";" not in line.partition(",")[0] for line in lines)
        return "," if usual[0] == ";" and outer and counts[";"] < len(lines) else usual[0]
    if 2 * sum("|" in line and " " not in re.sub(r" ?\| ?", "", line) for line in lines) > len(
        lines
    ):
        return "|"
    # The header of a single column may hold spaces.
    one_column = lines[1:] and all(line == '"' or is_number(line) for line in lines[1:])
    if not one_column and lines[1:] and all(" " in line for line in lines[1:]):
        return SPACES  # Whatever marks a title holds.
    return next((mark for mark in counts if mark in lines[0]), "," if one_column else SPACES)


def _rival(lines: list[str], separator: str) -> str | None:
    """Another separator that the first cell of every line holds, as in `1,2,red;blue`."""
    if separator == "\t":
        return None
    cells = [re.split(SPACES if separator == SPACES else re.escape(separator), s)[0] for s in lines]
    signs = {"|": r"\|", ",": r",\S", SPACES: r"^\d+\s+\d+\s|^\S+\s+\S+\s+(\{|\d+$)"}
    if separator == SPACES and all("|" in line for line in lines):
        return "|"
    for rival, sign in signs.items():
        if all(re.search(sign, cell) and not is_number(cell) for cell in cells):
            return rival
    return None


class _Row(NamedTuple):
    line: int
    """Counted from 0."""
    cells: list[str]
    filled: list[str]


def count_title_lines(sample: str, separator: str | None, is_header: IsHeader) -> int:
    """The lines above the table. A row that could be data, even damaged, is never among them."""
    lines = _lines(sample)[: 2 * MOST_TITLES]
    lower = lines[len(lines) // 2 :]
    separator = separator or ("\t" if all("\t" in line for line in lower) else _likeliest(lower))
    rows = _rows(sample, separator)
    if len(rows) < 2:
        return 0
    for k, row in enumerate(rows[: MOST_TITLES + 1]):
        # Split at spaces, a title such as "Flights from A to B" has the usual names too.
        if is_header(row.cells) and (separator != SPACES or len(row.cells) == len(rows[-1].cells)):
            _require_titles(rows[:k], row, rows[k + 1 :])
            return row.line
    return _lines_above_numbers(rows, separator, is_header)


def _rows(sample: str, separator: str) -> list[_Row]:
    lines = sample.split("\n")[:-1]
    if separator == SPACES:
        lines, separator = [" ".join(line.split()) for line in lines], " "
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    # zip takes the line number before the reader moves on.
    numbered = zip(iter(lambda: reader.line_num, None), reader, strict=False)
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in numbered)
    rows = (_Row(line, cells, list(filter(None, cells))) for line, cells in stripped)
    return list(islice((row for row in rows if row.filled), 2 * MOST_TITLES))


def _require_titles(above: list[_Row], header: _Row, below: list[_Row]) -> None:
    gap_above = header.line > len(above)
    gap_below = bool(below) and below[0].line > header.line + 1
    set_apart = (gap_above and not gap_below) or _start_with_numbers(below)
    for row in above:
        unlike = len(row.filled) != len(header.filled)
        one_word = len(row.filled) == 1 and not re.search(r"[\s,;|]", row.filled[0])
        words = any(map(is_label, " ".join(row.filled).split()[:2])) or _has_words(row)
        if not (one_word or (words and (set_apart or unlike))):
            raise LateHeader(header.line)


class LateHeader(ValueError):
    """A row that reads like the header has rows above it that read like data."""

    def located(self, lines_above: int) -> LineError:
        skipped = lines_above + self.args[0]
        return LineError(
            skipped + 1,
            f" looks like the header, but the rows above it look like data; give "
            f"{flags(skip_rows=skipped)} to skip them, or {flags(skip_rows=0)} to keep them",
        )


def _lines_above_numbers(rows: list[_Row], separator: str, is_header: IsHeader) -> int:
    """With no names to look for, a column of numbers shows where the data start."""
    width = len(rows[-1].cells)
    top = min(_start_of_numbers(rows, column) for column in range(width))
    if not 0 < top < min(len(rows), MOST_TITLES + 2):
        return 0
    last, numeric = rows[top - 1], _start_with_numbers(rows[top:])
    # A header may be shorter than its rows, as R writes it, or use another separator.
    gap = rows[top].line > last.line + 1
    longer = separator == SPACES and len(last.cells) > width
    is_title = len(last.filled) == 1 < width or (len(last.cells) != width and (gap or longer))
    words = re.split(r"[\s,;|]+", " ".join(last.filled))
    if is_title and numeric and not (is_header(words) and len(words) <= len(rows[-1].filled)):
        start = top
    elif not is_title and all(map(is_label, last.filled)):
        start = top - 1
    else:
        return 0
    first = rows[start]
    for row in rows[:start]:
        unlike = len(row.filled) == 1 or len(row.cells) != len(first.cells)
        if not (_has_words(row) and (unlike or (numeric and len(row.filled) < len(first.filled)))):
            return 0
    return first.line


def _start_of_numbers(rows: list[_Row], column: int) -> int:
    """The first row from which the column holds only numbers."""
    others = [k for k, row in enumerate(rows) if not is_number("".join(row.cells[column:][:1]))]
    return others[-1] + 1 if others else 0


def _start_with_numbers(rows: list[_Row]) -> bool:
    return bool(rows) and all(is_number(row.cells[0]) for row in rows)


def _has_words(row: _Row) -> bool:
    return any(map(is_label, row.filled[0].split()))
