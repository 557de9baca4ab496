"""Reads a DIMACS graph, block by block."""

import io
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from . import parts
from .columns import Chosen
from .contents import Span, blocks_of, read_lines
from .declarations import Dimacs
from .files import decode, error_at, flags
from .parts import Notes, Part, PartSummary
from .storage import File

_ENDS = r"[ \t]+[0-9]{1,18}[ \t]+[0-9]{1,18}"
_FIELDS: list[tuple[str, type]] = [
    ("source", np.int64),
    ("target", np.int64),
    ("weight", np.float64),
]
_LINES = {
    "a": (
        rf"a{_ENDS}[ \t]+[0-9]{{1,99}}(?:\.[0-9]*)?",
        "an arc such as 'a 1 2 7', with no negative value",
    ),
    "e": (rf"e{_ENDS}", "an edge such as 'e 1 2'"),
}


@dataclass(frozen=True)
class DimacsReader:
    file: File
    header: Dimacs
    spans: list[Span]
    newline: bytes
    choice: None = None
    lines_above: int = 0

    def read(self, span: Span) -> Part:
        data = read_lines(self.file, span, self.newline)
        text = decode(data, errors="replace") if data else ""
        letter, nodes, _, header_lines = self.header
        skipped = 0 if span[0] else header_lines
        # Lines of c are comments, and those of n say something of a node. They become blank.
        body = "\n" * (1 + skipped) + text.split("\n", skipped)[-1]
        body = re.sub(r"\n[cn](?:[ \t].*)?(?=\n)", "\n", body)
        line, example = _LINES[letter]
        if bad := re.search(rf"\n(?!(?:{line})?[ \t]*\n|\Z)", body):
            raise error_at(body[1:], bad.start(), f" should be {example}")
        rows = _parsed(body, _FIELDS[: 3 if letter == "a" else 2])
        ids, ends = parts.number_integers(np.append(rows["source"], rows["target"]))
        for node in ids[(ids < 1) | (ids > nodes)][:1]:
            found = re.search(rf"\n{letter}(?:[ \t]+\d+)??[ \t]+0*{node}\s", body)
            assert found
            problem = f": the nodes are 1 to {nodes:,}, by line {header_lines}"
            raise error_at(body[1:], found.start(), problem)
        weights = rows["weight"].copy() if letter == "a" else None
        notes = Notes(lines=text.count("\n"))
        part = Part(ids, ends, weights, notes, undirected=letter == "e")
        if span[0]:
            return part
        # The first block brings every node, since some may have no edge.
        places = ids.to_numpy().astype(np.int32) - 1
        return replace(part, ids=pd.RangeIndex(1, nodes + 1), ends=places[ends])

    def check_whole(self, summaries: list[PartSummary]) -> None:
        if (found := sum(each.edges for each in summaries)) != self.header.edges:
            fault = "truncated" if found < self.header.edges else "too long"
            raise ValueError(
                f"line {self.header.line} declares {self.header.edges:,} edges, "
                f"but the file is {fault}: it holds {found:,}"
            )


def _parsed(body: str, fields: list[tuple[str, type]]) -> np.ndarray:
    if body.isspace():
        return np.empty(0, fields)
    columns = range(1, 1 + len(fields))
    return np.loadtxt(io.BytesIO(body.encode()), fields, usecols=columns, ndmin=1)


def survey(file: File, header: Dimacs, start: bytes, chosen: Chosen, size: int) -> DimacsReader:
    if chosen.keys() & {"source", "target"}:
        raise ValueError(f"DIMACS has no columns to choose; omit {flags(source=..., target=...)}")
    if "weight" in chosen and header.letter == "e":
        raise ValueError(f"its edges have no weights; omit {flags(weight=...)}")
    top = sum(map(len, start.splitlines(keepends=True)[: header.line]))
    return DimacsReader(
        file, header, blocks_of(file, top, size), b"\n" if b"\n" in start else b"\r"
    )
