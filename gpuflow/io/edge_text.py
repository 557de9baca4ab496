"""Reads an edge list of delimited text, block by block."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from fsspec.utils import read_block

from gpuflow.io import columns, parts, spelling, tables
from gpuflow.io.columns import Choice, Chosen
from gpuflow.io.contents import read_whole
from gpuflow.io.files import whole_lines
from gpuflow.io.layout import Layout
from gpuflow.io.listing import File
from gpuflow.io.parts import Notes, Part, Span, Summary
from gpuflow.io.tables import Dialect, OnlyComments, OpenQuote, Table

HEAD_SIZES = (2**16, 2**18, 2**20, 2**23, 2**26)
"""Tried in turn. The last keeps a stray quote from pulling in a huge file."""
# 007, +7 and -0, which pandas would read as 7 and 0. An exponent as in 1e-07 is harmless.
ODD_INTEGERS = (rb"0(?<![\d.]0)(?<![eE][-+]0)\d", rb"\+(?<![eE]\+)", rb"-0(?<![eE]-0)(?!\.)")


@dataclass(frozen=True)
class TextReader:
    file: File
    choice: Choice
    dialect: Dialect
    spans: list[Span]
    """In bytes. Each end moves on to the next `newline`."""
    newline: bytes
    top_rows: list[tuple[int, int]]
    """For the first row and the second, the bytes and the lines above it."""
    numeric: bool
    """Whether the top of the file holds only numbers, which a header does not."""

    @property
    def lines_above(self) -> int:
        return self.top_rows[bool(self.choice.header)][1] - 1  # A block starts at its line 2.

    def read(self, span: Span) -> Part:
        table = Table(self._bytes(span), self.dialect)
        notes = Notes(lines=table.lines - 1, quoted=b'"' in table.data)
        return self._from_numbers(table, notes) or self._from_cells(table, notes, span)

    def _bytes(self, span: Span) -> bytes:
        start, stop = span
        if stop is None:
            data = read_whole(self.file)
        else:
            with self.file.open() as file:
                data = read_block(file, start, stop - start, self.newline)
        return data if start else data[self.top_rows[bool(self.choice.header)][0] :]

    def _from_numbers(self, table: Table, notes: Notes) -> Part | None:
        """The fast way, for flawless blocks of numbers. Others are left to `_from_cells`."""
        if not self.numeric or any(re.search(odd, table.data) for odd in ODD_INTEGERS):
            return None
        source, target, *weight = self.choice.positions.values()
        with suppress(ValueError):
            rows = table.inferred(as_text=weight).iloc[1:]
            ids = np.append(rows[source], rows[target])
            kinds = {dtype.kind for dtype in rows.dtypes.drop(weight)}
            if ids.dtype == np.int64 and kinds <= {"i", "f"}:
                weights, notes = _weights(rows, weight, notes)
                if not notes.first_comma:  # Its line number would leave out blank lines.
                    return Part(*parts.number_integers(ids), weights, notes)
        return None

    def _from_cells(self, table: Table, notes: Notes, span: Span) -> Part:
        rows = table.cells().iloc[1:]
        source, target, *weight = self.choice.positions.values()
        if self.choice.header:
            columns.check_not_repeated(self.choice, rows)
        elif self.choice.header is None:
            below_first = rows if span[0] else rows.iloc[1:]
            notes = notes._replace(first_row_recurs=columns.recurs(self.choice, below_first))
            labelled = any(spelling.is_label(self.choice.first[k]) for k in weight)
            if labelled and not (span[0] or notes.first_row_recurs):  # It would fail as an edge.
                raise columns.undecided(self.choice, rows.index[0])
        ids, ends = parts.number_spellings(*pd.factorize(np.append(rows[source], rows[target])))
        part = Part(ids, ends, None, notes, rows.index)
        if ids.dtype != np.int64:
            broken = np.asarray((ids == "") | ids.str.contains("\n", regex=False), bool)
            parts.refuse_ids(part, broken, "spans lines; close its quote")
        weights, notes = _weights(rows, weight, notes)
        return replace(part, weights=weights, notes=notes)


def _weights(
    rows: pd.DataFrame, weight: list[int], notes: Notes
) -> tuple[np.ndarray | None, Notes]:
    if not weight:
        return None, notes
    cells = rows[weight[0]]
    weights = spelling.numbers(cells, "weight", commas=True)
    spelling.refuse(cells, weights < 0, "weight", "is negative")
    if "," in "".join(cells.to_numpy()):
        first = next(k for k, cell in enumerate(cells) if "," in cell)
        error = spelling.cell_error(cells, first, "weight", spelling.NOT_A_NUMBER)
        notes = notes._replace(first_comma=error, decimal_comma=spelling.has_decimal_comma(cells))
    return weights, notes._replace(decimal_point=spelling.has_point(cells))


def survey(file: File, chosen: Chosen, layout: Layout, block_size: int) -> TextReader:
    data, table, cells = _head(file, chosen, layout)
    choice = columns.choose(cells, chosen, starts_here=layout.skip_rows is not None)
    lines = data.splitlines(keepends=True)
    mark = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    above = [int(line) - 1 for line in [*cells.index[:2], len(lines) + 1][:2]]
    top_rows = [(max(mark, sum(map(len, lines[:count]))), count) for count in above]
    size = file.seekable_size()
    cuts = range(top_rows[1][0] + block_size, size, block_size)
    spans: list[Span] = list(zip([0, *cuts], [*cuts, size], strict=True)) if cuts else [(0, None)]
    first, *rest = (all(map(spelling.is_number, row)) for row in cells.to_numpy()[:100])
    dialect = Dialect(table.separator, cells.shape[1], table.first_line)
    newline = b"\n" if b"\n" in data else b"\r"
    numeric = all(rest) and not (first and choice.header)
    return TextReader(file, choice, dialect, spans, newline, top_rows, numeric)


def _head(file: File, chosen: Chosen, layout: Layout) -> tuple[bytes, Table, pd.DataFrame]:
    """Enough whole lines to settle the separator and the header as the whole file would."""
    is_header = partial(columns.is_header, chosen)
    for size in HEAD_SIZES:
        data = file.head(size)
        whole = len(data) < size
        if not whole:
            data = whole_lines(data)
        if whole or size == HEAD_SIZES[-1]:
            break
        with suppress(OnlyComments, OpenQuote):
            if data.endswith((b"\n", b"\r")):
                table = Table(data, layout, is_header)
                settled = len(table.sample) == tables.SEPARATOR_SAMPLE
                if settled and len(cells := table.cells()) > columns.HEADER_SAMPLE:
                    return data, table, cells
    table = Table(data, layout, is_header)
    return data, table, table.cells()


def share_headers(readers: list[TextReader]) -> list[TextReader]:
    """A row that is the header of one file is so in all, even where too few rows show it."""
    headers = {each.choice.first: each.choice for each in readers if each.choice.header}
    return [replace(each, choice=headers.get(each.choice.first, each.choice)) for each in readers]


def mend_cuts(spans: list[Span], summaries: list[Summary | ValueError]) -> list[Span]:
    """Joins each block that ends inside a quoted value to the next that could close it."""
    may_close = [isinstance(each, ValueError) or each.notes.quoted for each in summaries]
    mended: list[Span] = []
    k = 0
    while k < len(spans):
        last = k
        if isinstance(summaries[k], OpenQuote) and any(may_close[k + 1 :]):
            last = may_close.index(True, k + 1)
        elif isinstance(summaries[k], ValueError):
            return mended + spans[k:]  # The fault may be real, and then the rest does not matter.
        mended.append((spans[k][0], spans[last][1]))
        k = last + 1
    return mended


def check_whole(reader: TextReader, notes: list[Notes]) -> None:
    """Makes the judgements that no block can make alone."""
    if reader.choice.header is None and not any(each.first_row_recurs for each in notes):
        raise columns.undecided(reader.choice, reader.dialect.first_line)
    if any(each.decimal_point for each in notes) or not any(each.decimal_comma for each in notes):
        above = reader.lines_above
        for each in notes:
            if each.first_comma:
                raise each.first_comma.after(above)
            above += each.lines
