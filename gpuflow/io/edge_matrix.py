"""Reads the file of an adjacency matrix as one part of an edge list."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from . import matrices
from .columns import Chosen
from .contents import Span
from .files import decode, flags, line_at
from .formats import FileFormat
from .limits import require_shape
from .parts import Notes, Part
from .storage import File


@dataclass(frozen=True)
class MatrixReader:
    file: File
    weighted: bool
    spans: list[Span] = field(default_factory=lambda: [(0, None)])
    choice: None = None
    lines_above: int = 0

    def read(self, span: Span) -> Part:
        format_, data = matrices.contents_of(self.file)
        matrix, has_values, mirrored = matrices.load(format_, data)
        rows, width = matrix.shape
        if rows != width:
            raise ValueError(f"an adjacency matrix must be square, not {rows} x {width}")
        require_shape(matrix.shape)
        real = has_values and matrix.dtype.kind != "c"
        if self.weighted and not real:
            kind = "complex" if has_values else "pattern"
            raise ValueError(f"a {kind} matrix has no real weights; omit {flags(weight=...)}")
        edges = sparse.coo_array(matrix)
        text = data if format_ == FileFormat.MARKET else b""
        weights = _weights(edges, text) if self.weighted else None
        first = 0 if format_ == FileFormat.NPZ else 1  # As the format counts its rows.
        notes = Notes(unused_values=real and not self.weighted and bool((edges.data != 1).any()))
        ids = pd.RangeIndex(first, first + rows)
        return Part(ids, np.array(edges.coords), weights, notes, mirrored=mirrored)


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


def survey(file: File, chosen: Chosen) -> MatrixReader:
    if chosen.keys() & {"source", "target"}:
        omit = flags(source=..., target=...)
        raise ValueError(f"a matrix has no columns to choose; omit {omit}")
    return MatrixReader(file, "weight" in chosen)
