"""Tells numbers from words in the cells of a table, and converts them."""

from __future__ import annotations

import re
import unicodedata
from typing import TYPE_CHECKING

import numpy as np

from .files import LineError

if TYPE_CHECKING:
    import pandas as pd

THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+"
MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "?"}
MISSING_ID = r"(?:[-+]?nan|#?n/a|<?na>?|null|none|nil|\\N|[-?.]|#[a-z/0]+[!?])"
NUMERIC_ID = r"[-+]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?"
NOT_A_NUMBER = "is not a finite number written like 1234.5"


def as_id(cell: str) -> str:
    """An accented letter is the same text whether it is stored as one character or as two."""
    return unicodedata.normalize("NFC", cell.strip())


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
