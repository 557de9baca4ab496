"""Has the workers read an edge list, so that only summaries of it come to the client."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from dask import delayed
from dask.delayed import Delayed

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.settings import setting
from gpuflow_workers.support.urls import redact

from . import (
    archives,
    declarations,
    edge_checks,
    edge_dimacs,
    edge_frames,
    edge_matrix,
    edge_parquet,
    edge_text,
    formats,
    listing,
    parts,
)
from .columns import Chosen, Column
from .contents import Span
from .edge_checks import HeldPart, checked
from .edge_dimacs import DimacsReader
from .edge_text import TextReader
from .files import Location, decode, naming, whole_lines
from .formats import FileFormat
from .layout import TableLayout, checked_layout
from .numbering import Numbering, SortedIds
from .parts import Reader
from .storage import File, locate
from .tasks import Scheduler, attempt, compute, persist


@dataclass(frozen=True)
class EdgeParts:
    chunks: list[Delayed]
    """Each computes to `(data, row, col)`: float64 weights or True, and positions in `ids`."""
    ids: SortedIds
    """Integers of 64 bits, or text."""
    dtype: Any
    """Of the ids, as the source has them."""
    weighted: bool
    unused: list[str]
    """What could have been chosen as the weight."""


def read_edge_parts(
    path: Location | Sequence[Location],
    *,
    source: Column = None,
    target: Column = None,
    weight: Column = None,
    directed: bool = True,
    separator: str | None = None,
    skip_rows: int | None = None,
    scheduler: Scheduler,
) -> EdgeParts:
    """The edges at a path, URL, glob or folder, or at a list of them. Repeated edges are kept.

    A column is a header name or a position from 0. `directed=False` adds the reverse of every
    edge but a self-loop. All input has been read and checked when this returns.
    """
    chosen, layout = roles(source, target, weight), checked_layout(separator, skip_rows)
    readers = _readers(_files(path, scheduler), chosen, layout, scheduler)
    held = _read(readers, scheduler)
    if not any(each.summary.ids for each in held):
        others = ", nor do the other files" * (len(readers) > 1)
        raise InputError(f"{readers[0].file.name}: holds no edges{others}")
    edge_checks.refuse_missing_ids(held)
    edge_checks.refuse_counts(held, scheduler)
    held = [each for each in held if each.summary.ids]
    integers = all(each.summary.integers for each in held)
    numbering = Numbering([delayed(parts.ids_of)(each.part, integers) for each in held], scheduler)
    if not integers:
        edge_checks.refuse_twins(held, numbering, scheduler)
        edge_checks.refuse_edges_as_comments(readers, numbering, scheduler)
    chunks = _chunks([each.part for each in held], numbering, directed)
    weighted = any(each.summary.weighted for each in held)
    unused = readers[0].choice.unused() if readers[0].choice else []
    unused = [name for name in unused if not edge_parquet.is_unnamed(name)]
    unused += ["values"] * any(each.summary.notes.unused_values for each in held)
    dtype = np.dtype(np.int64) if integers else pd.api.types.pandas_dtype(parts.TEXT)
    return EdgeParts(chunks, numbering.ids, dtype, weighted, unused)


def read_frame_parts(
    frame: Any, unused: list[str], directed: bool, scheduler: Scheduler
) -> EdgeParts:
    """The same for the `chosen_columns` of a frame."""
    held, dtype = edge_frames.read(frame, setting("gpuflow.block-size"), scheduler)
    numbering = Numbering([part.ids for part in held], scheduler)
    chunks = _chunks(held, numbering, directed)
    return EdgeParts(chunks, numbering.ids, dtype, len(frame.columns) > 2, unused)


def roles(source: Column, target: Column, weight: Column) -> Chosen:
    given = {"source": source, "target": target, "weight": weight}
    return {role: column for role, column in given.items() if column is not None}


def _chunks(held: list[Delayed], numbering: Numbering, directed: bool) -> list[Delayed]:
    pairs = zip(held, numbering.positions, strict=True)
    return [delayed(parts.triples)(part, positions, directed) for part, positions in pairs]


def _files(path: Location | Sequence[Location], scheduler: Scheduler) -> list[File]:
    paths: Sequence[Any] = path if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(each, str | os.PathLike) and each for each in paths):
        shown = redact(repr(path))
        raise InputError(
            f"expected a path, URL, glob or folder, or a list of them, or a frame: {shown:.80}"
        )
    given = [locate(each, on_cluster=not isinstance(scheduler, str)) for each in paths]
    found = compute([attempt(listing.expand, each) for each in given], scheduler)
    return [file for files in map(checked, found, given) for file in files]


def _survey(file: File, chosen: Chosen, layout: TableLayout, block_size: int) -> Reader:
    file = file.examined(archives.main_matrix)
    if not (start := file.head(formats.START)):
        raise ValueError("the file is empty")
    format_ = formats.format_of(file.own_name, start)
    if format_ == FileFormat.TEXT:
        top = decode(whole_lines(start), errors="replace")
        # Read as a table with the default columns, DIMACS would have its letter as every source.
        as_table = layout.skip_rows and chosen.keys() >= {"source", "target"}
        if as_table or not (header := declarations.dimacs(top)):
            return edge_text.survey(file, start, chosen, layout, block_size)
        layout.require_unused("DIMACS")
        return edge_dimacs.survey(file, header, start, chosen, block_size)
    layout.require_unused(format_)
    if format_ == FileFormat.PARQUET:
        return edge_parquet.survey(file, chosen, block_size)
    if format_ == FileFormat.NPY:
        raise ValueError(f"is {format_}; save its edges as text or Parquet")
    return edge_matrix.survey(file, chosen)


def _readers(
    files: list[File], chosen: Chosen, layout: TableLayout, scheduler: Scheduler
) -> list[Reader]:
    size = setting("gpuflow.block-size")
    surveys = compute([attempt(_survey, file, chosen, layout, size) for file in files], scheduler)
    readers = list(map(checked, surveys, files))
    for each in readers:
        if type(each) is not type(readers[0]):
            problem = f"is not in the format of {files[0].name}; choose the files with a glob"
            raise InputError(f"{each.file.name}: {problem}")
    named = [
        (each.file, each.choice.names()) for each in readers if each.choice and each.choice.header
    ]
    for file, names in named:
        if str(names).lower() != str(named[0][1]).lower():
            problem = f"the columns would be {names}, but {named[0][1]} in {named[0][0].name}"
            raise InputError(f"{file.name}: {problem}; choose columns that all files have, by name")
    if not isinstance(readers[0], TextReader) or (len(readers) == 1 and not files[0].path):
        return readers
    texts = edge_text.share_headers(readers)
    for text in texts:
        with naming(text.file.name):
            edge_text.check_not_displaced(text, chosen)
            if text.declared != texts[0].declared:
                raise ValueError(
                    f"is {text.declared} by its header, but {files[0].name} is "
                    f"{texts[0].declared}; give all the files the same header"
                )
    return [*texts]


def _read(readers: list[Reader], scheduler: Scheduler) -> list[HeldPart]:
    """Reads every part, and again where a cut turns out to be inside a quoted value."""
    spans = [reader.spans for reader in readers]
    kept: dict[tuple[int, Span], Delayed] = {}
    summaries: dict[tuple[int, Span], Any] = {}
    while new := [(k, s) for k, each in enumerate(spans) for s in each if (k, s) not in kept]:
        read = persist([attempt(readers[k].read, span) for k, span in new], scheduler)
        kept.update(zip(new, read, strict=True))
        found = compute([delayed(parts.summarize)(part) for part in read], scheduler)
        summaries.update(zip(new, found, strict=True))
        spans = [
            edge_text.mend_cuts(each, [summaries[k, span] for span in each])
            for k, each in enumerate(spans)
        ]
    held = []
    for k, reader in enumerate(readers):
        above = reader.lines_above
        for span in spans[k]:
            summary = checked(summaries[k, span], reader.file, above)
            held.append(HeldPart(kept[k, span], summary, reader, above))
            above += summary.notes.lines
        if isinstance(reader, TextReader | DimacsReader):
            with naming(reader.file.name):
                reader.check_whole([summaries[k, span] for span in spans[k]])
    return held
