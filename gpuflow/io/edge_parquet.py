"""Reads an edge list from Parquet, some row groups at a time."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from . import columns, parts, spelling
from .columns import Chosen, ColumnChoice
from .contents import Span
from .edge_arrow import part_of
from .files import flags
from .limits import require_fits
from .parts import Part
from .storage import File

BYTES_PER_ROW = 16
"""Two ids. The size in the file says little, since runs and dictionaries shrink it."""
WORKING_BYTES_PER_ROW = 64
"""While the ids are numbered."""


@dataclass(frozen=True)
class ParquetReader:
    file: File
    choice: ColumnChoice
    spans: list[Span]
    """In row groups."""
    ranges: dict[str, range]
    """The levels of a pandas index that are stored only as their start, stop and step."""
    lines_above: int = 0

    def read(self, span: Span) -> Part:
        names = [self.choice.first[k] for k in self.choice.positions.values()]
        with self.file.open(seeking=True) as file:
            metadata = pq.read_metadata(file)
            fields = metadata.schema.to_arrow_schema().names
            stored = [name for name in names if name in fields]
            # As dictionaries, a long id that many rows share takes its memory once.
            # If Arrow's own threads read a Python file, the interpreter can hang at its exit.
            parquet = pq.ParquetFile(
                file,
                metadata=metadata,
                read_dictionary=[name for name in names[:2] if name in fields],
                pre_buffer=False,
                page_checksum_verification=True,
            )
            groups = range(parquet.num_row_groups)[slice(*span)]
            table = parquet.read_row_groups(groups, stored, use_threads=False)
        sizes = [metadata.row_group(k).num_rows for k in range(groups.stop)]
        above, declared = sum(sizes[: groups.start]), sum(sizes[groups.start :])
        if len(table) != declared:
            raise ValueError(
                f"damaged: {declared:,} rows are declared where it holds {len(table):,}"
            )
        return part_of(
            [
                table[name] if name in stored else self._made(role, name, above, declared)
                for role, name in zip(self.choice.positions, names, strict=True)
            ]
        )

    def _made(self, role: str, name: str, above: int, rows: int) -> pa.ChunkedArray:
        """A column that the file does not store row by row."""
        if name in self.ranges:
            own = self.ranges[name][above : above + rows]
            return pa.chunked_array([np.arange(own.start, own.stop, own.step)])
        text = dict(self.file.partition)[name]
        if text is None:
            return pa.chunked_array([pa.nulls(rows)])
        if role == "weight":
            value = spelling.numbers(pd.Series([text], index=[1], dtype=object), role)[0]
        else:  # A folder's name is text, so it follows the rule for text.
            value = parts.integers_if_plain(np.array([text], object))[0]
        return pa.chunked_array([pa.repeat(value, rows)])


def survey(file: File, chosen: Chosen, block_size: int) -> ParquetReader:
    with file.open(seeking=True) as opened:
        parquet = pq.ParquetFile(opened)
    own, ranges = _columns(parquet.schema_arrow)
    keys = [key for key, _ in file.partition if key not in own]
    names = own + keys
    if len(names) < 2:
        raise ValueError(f"has the columns {names}; an edge needs two")
    if keys and not columns.names_both_ends(names, chosen):
        raise columns.displaced(keys, names)
    choice = ColumnChoice(tuple(names), columns.by_name(names, chosen), header=True)
    _check_index(choice, chosen, ranges, parquet.metadata.num_rows)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    sizes = [_declared_rows(group, choice.names()) for group in groups]
    blocks = (np.cumsum(sizes) - sizes) * BYTES_PER_ROW // block_size
    cuts = [*np.unique(blocks, return_index=True)[1].tolist(), len(sizes)]
    if not file.on_cluster:  # Then one machine holds all the parts.
        require_fits(sum(sizes) * BYTES_PER_ROW, f"declares {sum(sizes):,} rows")
    spans: list[Span] = [(a, b) for a, b in pairwise(cuts) if any(sizes[a:b])]
    return ParquetReader(file, choice, spans, ranges)


def _columns(schema: pa.Schema) -> tuple[list[str], dict[str, range]]:
    """The names in the order of `to_csv`, and the levels of the index that are ranges.

    pandas stores its index last. A single level with no name only numbers the rows, and stays so.
    """
    index, ranges = [], {}
    levels = (schema.pandas_metadata or {}).get("index_columns", [])
    for level in levels:
        if isinstance(level, str):
            if level in schema.names and (len(levels) > 1 or not is_unnamed(level)):
                index.append(level)
        elif level["name"] is not None and (name := str(level["name"])) not in schema.names:
            index.append(name)
            ranges[name] = range(level["start"], level["stop"], level["step"])
    return index + [name for name in schema.names if name not in index], ranges


def is_unnamed(column: str) -> bool:
    return column.startswith(("__index_level_", "__null_dask_index__"))


def _check_index(choice: ColumnChoice, chosen: Chosen, ranges: dict[str, range], rows: int) -> None:
    for role, name in zip(choice.positions, choice.names(), strict=True):
        if role not in chosen and is_unnamed(name):
            raise ValueError(
                f"the {role} would be an index with no name; choose the columns with "
                f"{flags(source=..., target=...)}, from {list(choice.first)}"
            )
        if name in ranges and len(ranges[name]) != rows:
            raise ValueError(f"the index {name!r} was not stored; write it after .reset_index()")


def _declared_rows(group: pq.RowGroupMetaData, names: list[str]) -> int:
    """Raises if the group, which is read whole, would not fit."""
    chunks = map(group.column, range(group.num_columns))
    size = sum(each.total_uncompressed_size for each in chunks if each.path_in_schema in names)
    claim = f"declares a row group of {group.num_rows:,} rows and {size:,} bytes"
    require_fits(group.num_rows * WORKING_BYTES_PER_ROW + size, claim)
    return group.num_rows
