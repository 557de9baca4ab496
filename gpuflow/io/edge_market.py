"""Reads a Matrix Market file as one part of an edge list."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from gpuflow.io import market
from gpuflow.io.columns import Chosen
from gpuflow.io.contents import read_whole
from gpuflow.io.files import decode, flags, line_at
from gpuflow.io.listing import File
from gpuflow.io.parts import Notes, Part, Span


@dataclass(frozen=True)
class MarketReader:
    file: File
    weighted: bool
    spans: list[Span] = field(default_factory=lambda: [(0, None)])
    choice: None = None
    lines_above: int = 0

    def read(self, span: Span) -> Part:
        data = read_whole(self.file, market.most_bytes)
        header, matrix = market.parse(data)
        rows, width = header.shape
        if rows != width:
            raise ValueError(f"an adjacency matrix must be square, not {rows} x {width}")
        if self.weighted and header.field in ("pattern", "complex"):
            raise ValueError(
                f"a {header.field} matrix has no real weights; omit {flags(weight=...)}"
            )
        edges = sparse.coo_array(matrix)
        weights = _weights(edges, data) if self.weighted else None
        ids, mirrored = pd.RangeIndex(1, rows + 1), header.symmetry != "general"
        return Part(ids, np.array(edges.coords), weights, Notes(), mirrored=mirrored)


def _weights(edges: sparse.coo_array, data: bytes) -> np.ndarray:
    for k in np.flatnonzero(edges.data < 0)[:1]:
        i, j = edges.row[k] + 1, edges.col[k] + 1
        text = decode(data, errors="replace")
        entry = re.search(rf"^[ \t]*{i}[ \t]+{j}[ \t]+-", text, re.MULTILINE)
        where = line_at(text, entry.start()) if entry else f"row {i}, column {j}"
        raise ValueError(f"{where}: the weight {edges.data[k]} is negative")
    for k in np.flatnonzero(~np.isfinite(edges.data))[:1]:
        i, j = edges.row[k] + 1, edges.col[k] + 1
        raise ValueError(f"row {i}, column {j} (counted from 1) is {edges.data[k]}")
    return edges.data.astype(np.float64)


def survey(file: File, chosen: Chosen) -> MarketReader:
    if chosen.keys() & {"source", "target"}:
        omit = flags(source=..., target=...)
        raise ValueError(f"Matrix Market has no columns to choose; omit {omit}")
    return MarketReader(file, "weight" in chosen)
