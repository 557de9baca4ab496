"""The faults of an edge list that show only once all its parts have been read."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask import delayed
from dask.delayed import Delayed

from . import parts
from .edge_text import TextReader
from .files import LineError, flags, naming
from .numbering import Numbering
from .parts import Part, PartSummary, Reader
from .storage import File
from .tasks import Scheduler, attempt, compute


class HeldPart(NamedTuple):
    """A part that a worker holds."""

    part: Delayed
    summary: PartSummary
    reader: Reader
    lines_above: int


def checked(result: Any, file: File, lines_above: int = 0) -> Any:
    """A task's result, unless that is an error, which is raised with its true line number."""
    with naming(file.name):
        if isinstance(result, ValueError):
            raise result.after(lines_above) if isinstance(result, LineError) else result
    return result


def refuse_missing_ids(held: list[HeldPart]) -> None:
    """In a column that holds no other word, one such as NaN is a gap and no name."""
    summaries = [each.summary for each in held if each.summary.ids]
    if not any(each.integers or each.notes.numeric_ids for each in summaries):
        return
    for end in (0, 1):
        if not any(each.notes.words[end] for each in summaries):
            for each in held:
                checked(each.summary.notes.first_missing[end], each.reader.file, each.lines_above)


def refuse_counts(held: list[HeldPart], scheduler: Scheduler) -> None:
    """A first row that counts the nodes and edges below it would be one more edge."""
    for _, group in groupby(held, key=lambda each: id(each.reader)):
        blocks = list(group)
        reader = blocks[0].reader
        if not (isinstance(reader, TextReader) and reader.doubts.counts):
            continue
        nodes, edges = reader.doubts.counts
        if not edges or edges != sum(each.summary.edges for each in blocks) - 1:
            continue
        integers = all(each.summary.integers for each in blocks)
        below = [delayed(_ids_below)(b.part, int(b is blocks[0]), integers) for b in blocks]
        # Isolated nodes hide their count, but then the count of edges is an id beyond all others.
        beyond = integers and max(compute([*map(delayed(_largest), below)], scheduler)) <= nodes
        if (beyond and nodes < edges) or Numbering(below, scheduler).ids.total == nodes:
            line = reader.dialect.first_line
            problem = (
                f" ({' '.join(reader.choice.first).strip()!r}) may be an edge, or count the nodes "
                f"and edges below it; give {flags(skip_rows=line)} if it counts them, "
                f"or {flags(skip_rows=0)} if it is an edge"
            )
            checked(LineError(line, problem), reader.file)


def _ids_below(part: Part, edges: int, integers: bool) -> pd.Index:
    return parts.ids_of(part, integers)[np.unique(part.ends[:, edges:])]


def _largest(ids: pd.Index) -> int:
    return int(ids.to_numpy().max(initial=0))


def refuse_twins(held: list[HeldPart], numbering: Numbering, scheduler: Scheduler) -> None:
    """A column of text that passed through floats would split each of its nodes in two."""
    if not all(isinstance(each.reader, TextReader) and each.summary.numbers for each in held):
        return
    held = [each for each in held if not each.summary.integers]
    respelled = numbering.ids.find([delayed(parts.whole_numbers)(each.part) for each in held])
    checks = [attempt(_refuse_respelled, each.part, respelled[k]) for k, each in enumerate(held)]
    for each, result in zip(held, compute(checks, scheduler), strict=True):
        checked(result, each.reader.file, each.lines_above)


def _refuse_respelled(part: Part, respelled: np.ndarray) -> None:
    parts.refuse_ids(part, respelled >= 0, "is also spelled as a plain integer")


def refuse_edges_as_comments(
    readers: list[Reader], numbering: Numbering, scheduler: Scheduler
) -> None:
    """Where ids are words, the first edges may start with a comment's mark, as hashtags do."""
    texts = [each for each in readers if isinstance(each, TextReader)]
    doubts = [(each.file, line, node) for each in texts for line, node in each.doubts.comments]
    if not doubts:
        return
    places, ids = pd.factorize(pd.Index([node for *_, node in doubts], dtype=parts.TEXT))
    occurs = compute(numbering.ids.find([delayed(ids)]), scheduler)[0][places] >= 0
    for k in np.flatnonzero(occurs)[:1]:
        file, line, node = doubts[k]
        problem = (
            f" may be a comment, or an edge of the node {node!r:.40}; put quotes around an id "
            f"that starts with its mark, or skip a comment with {flags(skip_rows=line)}"
        )
        checked(LineError(line, problem), file)
