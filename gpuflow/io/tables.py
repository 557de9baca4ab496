"""Delimited text as a table of strings."""

import io
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from .files import LineError, decode, error_at, flags
from .layout import SPACES, IsHeader, LateHeader, TableLayout, count_title_lines, find_separator

# A spreadsheet error such as #REF! and a URL escape such as %C3 only look like comments.
MARK = r"[ \t]*(?:#|%(?![0-9A-F]{2}))"
FIRST_ROW = re.compile(rf'^(?!(?!#N/A|#[A-Z/0]+[!?]){MARK}|"?sep=."?$|[ \t,;|"]*$)', re.MULTILINE)
COMMENT_OR_BLANK = re.compile(r"\n(?=[ \t#%])[ \t]*(?:[#%]+(?:[-=* \t].*)?)?(?=\n)")
MARKED_LINE = re.compile(rf"\n(?={MARK})")
SEPARATOR_SAMPLE = 20_000
_MOSTLY_COMMENTS = 50
"""To fill the sample, up to this many times as much text is read, since most may be comments."""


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

    With a `Dialect`, the text is a block of a file. A row of zeros then goes first, as line 1, so
    that the block's own first line is not taken for a preamble or for the table's width.
    """

    def __init__(
        self, data: bytes, given: TableLayout | Dialect, is_header: IsHeader = lambda cells: False
    ) -> None:
        if isinstance(given, Dialect):
            gap = " " if given.separator == SPACES else given.separator
            data = f"{gap.join('0' * given.width)}\n".encode() + data
        skip_rows = given.skip_rows if isinstance(given, TableLayout) else 0
        self.skipped, text = _from_first_row(decode(data), skip_rows or 0)
        if skip_rows is None:
            try:
                titles = count_title_lines(_sample(text, given), given.separator, is_header)
            except LateHeader as error:
                raise error.located(self.skipped) from None
            titles, text = _from_first_row(text, titles)
            self.skipped += titles
        self.sample = _sample(text, given)
        self.separator = given.separator or find_separator(self.sample)
        text, unclear = _without_comments("\n" * (1 + self.skipped) + text, self.separator)
        text = text[1:]
        if unclear is not None:
            advice = "put a space after a comment's mark, or quotes around a value"
            raise error_at(text, unclear, f" may be a comment or data; {advice}")
        self.first_line = given.first_line if isinstance(given, Dialect) else self.skipped + 1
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
            f"skip a title with {flags(skip_rows=...)}, give {flags(separator=...)}, "
            "or quote values that hold the separator",
        )


def _sample(text: str, given: TableLayout | Dialect) -> str:
    """The top of the text, less its comments. Until the separator is known, any may be it."""
    top = "\n" + text[: SEPARATOR_SAMPLE * _MOSTLY_COMMENTS]
    return _without_comments(top, given.separator or "\t;,| ")[0][1 : 1 + SEPARATOR_SAMPLE]


def _without_comments(text: str, separators: str) -> tuple[str, int | None]:
    """The text, which starts with a line feed, with blank lines in place of its comments.

    With it comes the offset of the first line feed that is still followed by a comment's mark.
    Nothing in quotes is a comment, and a quote in a comment opens nothing.
    """
    if '"' not in text or not MARKED_LINE.search(text):
        text = COMMENT_OR_BLANK.sub("\n", text)
        unclear = MARKED_LINE.search(text)
        return text, unclear and unclear.start()
    marks = re.escape(" \t" if separators == SPACES else separators)
    # As for pandas, a quote opens only at the start of a value.
    quoted = rf'([\n{marks}] *+"(?:[^"]++|"")*+"?)'
    text = re.sub(f"{quoted}|{COMMENT_OR_BLANK.pattern}", lambda found: found[1] or "\n", text)
    rest = re.finditer(f"{quoted}|{MARKED_LINE.pattern}", text)
    return text, next((found.start() for found in rest if not found[1]), None)


def _from_first_row(text: str, skip_rows: int) -> tuple[int, str]:
    """The count of lines that are skipped, comments or blank, and the text below them."""
    *skipped, text = text.split("\n", min(skip_rows, len(text)))
    if not (first := FIRST_ROW.search(text)):
        below = f" below the {skip_rows} line(s) skipped" * bool(skip_rows)
        raise OnlyComments(f"holds only comments and blank lines{below}")
    return len(skipped) + text.count("\n", 0, first.start()), text[first.start() :]


def _line_breaks(rows: pd.DataFrame) -> np.ndarray:
    return np.array(["".join(row).count("\n") for row in rows.to_numpy().tolist()])
