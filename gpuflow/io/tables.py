"""Delimited text as a table of strings, and its cells as numbers."""

import io
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from gpuflow.io.files import decode, line_at

SPACES = r"\s+"
# A spreadsheet error such as #REF! and a URL escape such as %C3 only look like comments.
MARK = r"[ \t]*(?:#|%(?![0-9A-F]{2}))"
PREAMBLE = re.compile(rf'(?:(?:(?!#N/A|#[A-Z/0]+[!?]){MARK}.*|"?sep=."?|[ \t,;"]*)\n)*')
COMMENT = re.compile(r"\n[ \t]*[#%]+(?:[-=* \t].*)?(?=\n)")
THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+"
MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "?"}


class Table:
    """The text of a table, less its comments. Nothing here assumes a header."""

    def __init__(self, data: bytes) -> None:
        text = decode(data)
        start = preamble.end() if (preamble := PREAMBLE.match(text)) else 0
        if start == len(text):
            raise ValueError("holds only comments and blank lines")
        self.skipped = text.count("\n", 0, start)
        text = "\n" * self.skipped + COMMENT.sub("\n", text[start:])
        if unclear := re.match(f"(?={MARK})", text) or re.search(rf"\n(?={MARK})", text):
            raise ValueError(
                f"{line_at(text, unclear.end())} may be a comment or data; "
                "put a space after a comment's mark, or quotes around a value"
            )
        self.separator = _separator(text[self.skipped : self.skipped + 20_000])
        self.data = text.encode()

    def cells(self, lines: int | None = None) -> pd.DataFrame:
        """The rows that are not blank, as strings indexed by line number."""
        rows = self._parse(self.skipped, nrows=lines, dtype=object, skip_blank_lines=False)
        rows.index += self.skipped + 1
        unsure = rows[rows[0].to_numpy() == ""]
        rows = rows.drop(unsure.index[(unsure == "").all(axis=1)])
        if self.separator == SPACES:  # A space within a value shifts the columns after it.
            for line in rows.index[rows.iloc[:, -1].to_numpy() == ""][:1]:
                raise self._ragged(line, (rows.loc[line] != "").sum(), rows.shape[1])
        return rows

    def inferred(self, header: bool) -> pd.DataFrame:
        """The rows in the types that pandas infers: far faster, but spellings are lost."""
        return self._parse(self.skipped + header)

    def _parse(self, skip: int, **options: object) -> pd.DataFrame:
        try:
            return pd.read_csv(
                io.BytesIO(self.data),
                sep=self.separator,
                header=None,
                skiprows=skip,
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,  # In chunks, pandas lets some overlong rows through.
                **options,
            )
        except pd.errors.ParserError as error:
            if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
                expected, line, seen = map(int, found.groups())
                raise self._ragged(line, seen, expected) from error
            raise

    def _ragged(self, line: int, fields: int, expected: int) -> ValueError:
        return ValueError(
            f"line {line} has {fields} field(s) but line {self.skipped + 1} has {expected}; "
            "start a title or note with '# ', and quote values that hold the separator"
        )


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


def numbers(cells: pd.Series, what: str, kind: type = float) -> np.ndarray:
    """The cells as finite floats or complex numbers, correctly rounded."""
    try:
        values = cells.to_numpy().astype(kind)
    except ValueError:
        values = np.array([_number(cell, kind) for cell in _with_decimal_points(cells)])
    refuse(cells, ~np.isfinite(values), what, "is not a finite number written like 1234.5")
    return values


def _number(cell: str, kind: type) -> complex:
    return kind(cell) if "," not in cell and is_number(cell, kind) else np.nan


def _with_decimal_points(cells: pd.Series) -> Iterable[str]:
    """Commas are decimal if no cell has a point and some comma cannot be grouping thousands."""
    commas = cells[cells.str.contains(",")].str.strip()
    if cells.str.contains(".", regex=False).any() or commas.str.fullmatch(THOUSANDS).all():
        return cells
    return cells.str.replace(",", ".")


def refuse(cells: pd.Series, bad: np.ndarray, what: str, fault: str) -> None:
    """Raise for the first of the cells that is marked bad, if any is."""
    if bad.any():
        line, cell = cells.index[bad.argmax()], cells.iloc[bad.argmax()].strip()
        problem = f"{cell[:40]!r} {fault}" if cell else "is missing"
        raise ValueError(f"line {line}: the {what} {problem}")
