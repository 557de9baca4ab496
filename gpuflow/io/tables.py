"""Delimited text as a table of strings, and its cells as numbers."""

import io
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpuflow.io.files import LineError, decode, error_at

SPACES = r"\s+"
# A spreadsheet error such as #REF! and a URL escape such as %C3 only look like comments.
MARK = r"[ \t]*(?:#|%(?![0-9A-F]{2}))"
PREAMBLE = re.compile(rf'(?:(?:(?!#N/A|#[A-Z/0]+[!?]){MARK}.*|"?sep=."?|[ \t,;"]*)\n)*')
COMMENT_OR_BLANK = re.compile(r"\n(?=[ \t#%])[ \t]*(?:[#%]+(?:[-=* \t].*)?)?(?=\n)")
THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+"
MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "?"}
SEPARATOR_SAMPLE = 20_000
NOT_A_NUMBER = "is not a finite number written like 1234.5"


class OnlyComments(ValueError):
    """The text ends before its first row."""


class OpenQuote(LineError):
    """The text ends inside a quoted value."""


class Dialect(NamedTuple):
    """What the top of a file settles for the rest of it."""

    separator: str
    width: int
    first_line: int


class Table:
    """The text of a table, less its comments. Nothing here assumes a header.

    With a `dialect`, the text is a block of a file. A row of zeros then goes first, as line 1, so
    that the block's own first line is not taken for a preamble or for the table's width.
    """

    def __init__(self, data: bytes, dialect: Dialect | None = None) -> None:
        if dialect:
            gap = " " if dialect.separator == SPACES else dialect.separator
            data = f"{gap.join('0' * dialect.width)}\n".encode() + data
        text = decode(data)
        start = preamble.end() if (preamble := PREAMBLE.match(text)) else 0
        if start == len(text):
            raise OnlyComments("holds only comments and blank lines")
        self.skipped = text.count("\n", 0, start)
        text = "\n" * self.skipped + COMMENT_OR_BLANK.sub("\n", text[start:])
        if unclear := re.match(f"(?={MARK})", text) or re.search(rf"\n(?={MARK})", text):
            advice = "put a space after a comment's mark, or quotes around a value"
            raise error_at(text, unclear.end(), f" may be a comment or data; {advice}")
        self.sample = text[self.skipped : self.skipped + SEPARATOR_SAMPLE]
        self.separator = dialect.separator if dialect else _separator(self.sample)
        self.first_line = dialect.first_line if dialect else self.skipped + 1
        self.lines = text.count("\n")
        self.data = text.encode()

    def cells(self) -> pd.DataFrame:
        """The rows that are not blank, as strings indexed by line number."""
        try:
            rows = self._parse(dtype=object, skip_blank_lines=False)
        except pd.errors.ParserError as error:
            raise self._explained(error) from error
        rows.index += self.skipped + 1
        if self.skipped + len(rows) < self.lines:
            breaks = _line_breaks(rows)
            rows.index += breaks.cumsum() - breaks
        unsure = rows[rows[0].to_numpy() == ""]
        rows = rows.drop(unsure.index[(unsure == "").all(axis=1)])
        if self.separator == SPACES:  # A space within a value shifts the columns after it.
            for line in rows.index[rows.iloc[:, -1].to_numpy() == ""][:1]:
                raise self._ragged(line, (rows.loc[line] != "").sum(), rows.shape[1])
        return rows

    def inferred(self, as_text: list[int]) -> pd.DataFrame:
        """The rows in the types that pandas infers: far faster, but spellings are lost."""
        return self._parse(dtype=dict.fromkeys(as_text, object))

    def _parse(self, **options: object) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(self.data),
            sep=self.separator,
            header=None,
            skiprows=self.skipped,
            na_filter=False,
            skipinitialspace=True,
            low_memory=False,  # In chunks, pandas lets some overlong rows through.
            **options,
        )

    def _explained(self, error: pd.errors.ParserError) -> ValueError:
        if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            expected, row, seen = map(int, found.groups())
            return self._ragged(self._line_of(row), seen, expected)
        if found := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            return OpenQuote(self._line_of(int(found[1]) + 1), " opens a quote that never closes")
        return ValueError(str(error))

    def _line_of(self, row: int) -> int:
        """pandas counts a row as one line, however many its quoted values span."""
        if not (above := row - 1 - self.skipped):
            return row
        rows = self._parse(nrows=above, dtype=object, skip_blank_lines=False)
        return row + _line_breaks(rows).sum()

    def _ragged(self, line: int, fields: int, expected: int) -> LineError:
        return LineError(
            line,
            f" has {fields} field(s) but line {self.first_line} has {expected}; "
            "start a title or note with '# ', and quote values that hold the separator",
        )


def _line_breaks(rows: pd.DataFrame) -> np.ndarray:
    return np.array(["".join(row).count("\n") for row in rows.to_numpy().tolist()])


def _separator(sample: str) -> str:
    lines = [line for line in re.sub(r'"[^"]*"', "x", sample).splitlines() if line.strip()][:20]
    if all(re.fullmatch(r"\s*\d+\s+\d+(\s+[-+.,\deE]+)*\s*", line) for line in lines):
        return SPACES  # Numbers may be aligned with any mix of tabs and spaces.
    for separator in "\t;,":
        if 2 * sum(separator in line.strip() for line in lines) > len(lines):
            return separator
    one_column = lines[1:] and all(map(is_number, lines[1:]))  # Its header may hold spaces.
    return next((s for s in "\t;," if s in lines[0].strip()), "," if one_column else SPACES)


def is_number(cell: str, kind: type = complex) -> bool:
    try:
        kind(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def is_label(cell: str) -> bool:
    """Whether a cell could name a column, unlike a number, a damaged one or a missing value."""
    return cell.strip().lower() not in MISSING and not (is_number(cell) or re.match(r"\W*\d", cell))


def numbers(cells: pd.Series, what: str, kind: type = float, commas: bool = False) -> np.ndarray:
    """The cells as finite floats or complex numbers, correctly rounded.

    Commas are decimal if no cell has a point and some comma cannot be grouping thousands.
    `commas` takes them as decimal regardless, for a caller that judges more cells than these.
    """
    try:
        values = cells.to_numpy().astype(kind)
    except ValueError:
        commas = commas or (has_decimal_comma(cells) and not has_point(cells))
        spelled = cells.str.replace(",", ".") if commas else cells
        values = np.array([_number(cell, kind) for cell in spelled])
    refuse(cells, ~np.isfinite(values), what, NOT_A_NUMBER)
    return values


def _number(cell: str, kind: type) -> complex:
    return kind(cell) if "," not in cell and is_number(cell, kind) else np.nan


def has_point(cells: pd.Series) -> bool:
    return "." in "".join(cells.to_numpy())


def has_decimal_comma(cells: pd.Series) -> bool:
    """Whether some comma cannot be grouping thousands."""
    return any("," in cell and not re.fullmatch(THOUSANDS, cell.strip()) for cell in cells)


def refuse(cells: pd.Series, bad: np.ndarray, what: str, fault: str, unit: str = "line") -> None:
    """Raise for the first of the cells that is marked bad, if any is."""
    if bad.any():
        raise cell_error(cells, int(bad.argmax()), what, fault, unit)


def cell_error(cells: pd.Series, k: int, what: str, fault: str, unit: str = "line") -> LineError:
    cell = str(cells.iloc[k]).strip()
    problem = f"{cell[:40]!r} {fault}" if cell else "is missing"
    return LineError(cells.index[k], f": the {what} {problem}", unit)
