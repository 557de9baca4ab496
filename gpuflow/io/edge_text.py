"""Reads an edge list of delimited text, block by block."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import columns, declarations, formats, parts, spelling, tables
from .columns import Chosen, ColumnChoice
from .contents import Span, blocks_of, read_lines
from .declarations import Declared
from .files import decode, whole_lines
from .layout import SPACES, TableLayout
from .parts import Notes, Part, PartSummary
from .storage import File
from .tables import Dialect, OnlyComments, OpenQuote, Table

HEAD_SIZES = (formats.START, 2**18, 2**20, 2**23, 2**26)
"""Tried in turn. The last keeps a stray quote from pulling in a huge file."""
# 007, +7 and -0, which pandas would read as 7 and 0. An exponent as in 1e-07 is harmless.
ODD_INTEGERS = (rb"0(?<![\d.]0)(?<![eE][-+]0)\d", rb"\+(?<![eE]\+)", rb"-0(?<![eE]-0)(?!\.)")


class Doubts(NamedTuple):
    """What the top of a file leaves for the whole graph to settle."""

    counts: tuple[int, int] | None = None
    """The nodes and the edges that the first row would count, if it is no edge."""
    comments: tuple[tuple[int, str], ...] = ()
    """The lines and the ids of the comments above it that are shaped like edges."""


@dataclass(frozen=True)
class TextReader:
    file: File
    choice: ColumnChoice
    dialect: Dialect
    spans: list[Span]
    """In bytes. Each end moves on to the next `newline`."""
    newline: bytes
    top_rows: list[tuple[int, int]]
    """For the first row and the second, the bytes and the lines above it."""
    numeric: bool
    """Whether the top of the file holds only numbers, which a header does not."""
    declared: Declared
    doubts: Doubts

    @property
    def lines_above(self) -> int:
        return self.top_rows[bool(self.choice.header)][1] - 1  # A block starts at its line 2.

    def read(self, span: Span) -> Part:
        data = read_lines(self.file, span, self.newline)
        if not span[0]:
            data = data[self.top_rows[bool(self.choice.header)][0] :]
        table = Table(data, self.dialect)
        notes = Notes(lines=table.lines - 1, quoted=b'"' in data)
        part = self._from_numbers(table, notes) or self._from_cells(table, notes, span)
        part = parts.in_two_sets(part) if self.declared.bipartite else part
        return replace(part, undirected=self.declared.undirected)

    def check_whole(self, summaries: list[PartSummary]) -> None:
        """Makes the judgements that no block can make alone."""
        notes = [each.notes for each in summaries]
        if self.choice.header is None and not any(each.first_row_recurs for each in notes):
            raise columns.undecided(self.choice, self.dialect.first_line)
        if any(n.decimal_point for n in notes) or not any(n.decimal_comma for n in notes):
            above = self.lines_above
            for each in notes:
                if each.first_comma:
                    raise each.first_comma.after(above)
                above += each.lines

    def _from_numbers(self, table: Table, notes: Notes) -> Part | None:
        """Reads a flawless block of numbers, which is faster. `_from_cells` reads any other."""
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
            for k, name in enumerate(self.choice.first[rows.shape[1] :], rows.shape[1]):
                rows[k] = pd.Series(dict(self.file.partition)[name] or "", rows.index, object)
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
            notes = parts.noting_missing_ids(part)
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


def survey(
    file: File, start: bytes, chosen: Chosen, layout: TableLayout, block_size: int
) -> TextReader:
    top = decode(whole_lines(start), errors="replace")
    declared = declarations.declared(top, layout.skip_rows or 0)
    try:
        data, table, cells = _head(file, start, chosen, layout)
    except ValueError:
        formats.refuse_metis(file.own_name, start)
        raise
    choice = _choose(file, cells, chosen, layout)
    lines = data.splitlines(keepends=True)
    mark = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    above = [int(line) - 1 for line in [*cells.index[:2], len(lines) + 1][:2]]
    top_rows = [(max(mark, sum(map(len, lines[:count]))), count) for count in above]
    spans = blocks_of(file, top_rows[1][0], block_size)
    first, *rest = (all(map(spelling.is_number, row)) for row in cells.to_numpy()[:100])
    dialect = Dialect(table.separator, cells.shape[1], table.first_line)
    newline = b"\n" if b"\n" in data else b"\r"
    in_file = max(choice.positions.values()) < dialect.width
    numeric = all(rest) and not (first and choice.header) and in_file
    doubts = Doubts()
    if not choice.header:
        skipped = layout.skip_rows or 0
        settled = layout.skip_rows is not None or declared != Declared()
        comments = _edge_like(lines[skipped : above[0]], skipped + 1, dialect, choice)
        doubts = Doubts(None if settled else _counts(choice.first), tuple(comments))
    return TextReader(file, choice, dialect, spans, newline, top_rows, numeric, declared, doubts)


def _choose(file: File, cells: pd.DataFrame, chosen: Chosen, layout: TableLayout) -> ColumnChoice:
    """Partition columns follow the file's own, and only names can choose among them all."""
    first = [cell.strip() for cell in cells.iloc[0]]
    keys = [key for key, _ in file.partition if key not in first]
    if keys and columns.names_both_ends(first + keys, chosen):
        positions = columns.by_name(first + keys, chosen)
        if min(positions.values()) < len(first) <= max(positions.values()):
            return ColumnChoice((*cells.iloc[0], *keys), positions, header=True)
    if keys and any(column in keys for column in chosen.values()):
        raise columns.displaced(keys, first + keys if all(map(spelling.is_label, first)) else None)
    choice = columns.choose(cells, chosen, starts_here=layout.skip_rows is not None)
    if keys and choice.header and not columns.names_both_ends(first, chosen):
        raise columns.displaced(keys, first + keys)
    return choice


def check_not_displaced(reader: TextReader, chosen: Chosen) -> None:
    """For a file among others. With no header, only the caller knows if it holds both ends."""
    unsure = not reader.choice.header and not chosen.keys() >= {"source", "target"}
    if reader.file.partition and unsure:
        raise columns.displaced([key for key, _ in reader.file.partition], None)


def _counts(first: tuple[str, ...]) -> tuple[int, int] | None:
    """From a row such as `nodes edges`, or `rows columns entries` for a square matrix."""
    found = re.fullmatch(r"([0-9]{1,18})(?: \1)? ([0-9]{1,18})", " ".join(" ".join(first).split()))
    return (int(found[1]), int(found[2])) if found else None


def _edge_like(
    lines: list[bytes], first_line: int, dialect: Dialect, choice: ColumnChoice
) -> Iterator[tuple[int, str]]:
    """The ids of lines such as `#a #b`, with their line numbers. A space marks a true comment."""
    for number, line in enumerate(lines, first_line):
        text = decode(line, errors="replace").strip()
        if re.match(r"[#%]+[^-=*#%\s]", text):
            cells = text.split(None if dialect.separator == SPACES else dialect.separator)
            if len(cells) == dialect.width:
                ends = list(choice.positions.values())[:2]
                yield from ((number, spelling.as_id(cells[k].strip(' "'))) for k in ends)


def _head(
    file: File, start: bytes, chosen: Chosen, layout: TableLayout
) -> tuple[bytes, Table, pd.DataFrame]:
    """Enough whole lines to settle the separator and the header as the whole file would."""
    is_header = partial(columns.is_header, chosen)
    for size in HEAD_SIZES:
        data = start if size == HEAD_SIZES[0] else file.head(size)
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


def mend_cuts(spans: list[Span], summaries: list[PartSummary | ValueError]) -> list[Span]:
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
