"""Reads a graph from an edge list or Matrix Market as an adjacency matrix."""

import re

import numpy as np
import pandas as pd
from scipy import sparse

from gpuflow.io import columns, market, tables
from gpuflow.io.columns import Column
from gpuflow.io.files import Location, decode, line_at, naming, read_bytes
from gpuflow.io.matrices import to_csr

Chosen = tuple[Column, Column, Column]
Graph = tuple[sparse.coo_array, np.ndarray]

ROLES = ("source", "target")
# 007, +7 and -0, which pandas would read as 7 and 0. An exponent as in 1e-07 is harmless.
ODD_INTEGERS = (rb"0(?<![\d.]0)(?<![eE][-+]0)\d", rb"\+(?<![eE]\+)", rb"-0(?<![eE]-0)(?!\.)")


def read_edge_list(
    path: Location,
    *,
    source: Column = None,
    target: Column = None,
    weight: Column = None,
    directed: bool = True,
) -> tuple[sparse.csr_array, np.ndarray]:
    """The adjacency A and the sorted ids: A[i, j] is the edge from nodes[i] to nodes[j].

    A column is a header name or a position from 0. Repeated edges count once, or have their
    weights summed. `directed=False` adds the reverse of every edge but a self-loop.
    """
    with naming(path):
        data = read_bytes(path)
        if not market.is_market(path, data):
            table, chosen = tables.Table(data), (source, target, weight)
            edges, nodes = _from_numbers(table, chosen) or _from_cells(table.cells(), chosen)
            return _adjacency(edges, weight is not None, directed), nodes
        if source is not None or target is not None:
            raise ValueError("Matrix Market has no columns to choose; omit source and target")
        return _from_market(data, weight is not None, directed)


def _adjacency(edges: sparse.coo_array, weighted: bool, directed: bool) -> sparse.csr_array:
    row, column = edges.coords
    values = edges.data.astype(np.float64) if weighted else np.ones(edges.nnz)
    if not directed:
        off = row != column
        row, column = np.append(row, column[off]), np.append(column, row[off])
        values = np.append(values, values[off])
    adjacency = to_csr(sparse.coo_array((values, (row, column)), shape=edges.shape))
    if not weighted:
        adjacency.data[:] = 1
    return adjacency


def _from_numbers(table: tables.Table, chosen: Chosen) -> Graph | None:
    """The fast way, for flawless files of numbers. Others are left to `_from_cells`."""
    head = table.cells(lines=100)
    if len(head) < 2 or not all(map(tables.is_number, head.to_numpy()[1:].ravel())):
        return None
    if any(re.search(pattern, table.data) for pattern in ODD_INTEGERS):
        return None
    positions, header = columns.choose(head, *chosen)
    rows = table.inferred(header)
    sources, targets, *weights = (rows[k].to_numpy() for k in positions.values())
    if any(kind.kind not in "if" for kind in rows.dtypes):
        return None
    values = weights[0] if weights else np.ones(len(rows))
    ids = np.append(sources, targets)
    if ids.dtype != np.int64 or not (np.isfinite(values) & (values >= 0)).all():
        return None
    ends, nodes = pd.factorize(ids, sort=True)
    return _graph(ends, nodes, values)


def _from_cells(cells: pd.DataFrame, chosen: Chosen) -> Graph:
    positions, header = columns.choose(cells, *chosen)
    rows = cells.iloc[int(header) :, list(positions.values())].set_axis(list(positions), axis=1)
    if rows.empty:
        raise ValueError("holds a header but no edges")
    ends, nodes = _number_nodes(rows)
    weights = np.ones(len(rows))
    if "weight" in rows:
        weights = tables.numbers(rows["weight"], "weight")
        tables.refuse(rows["weight"], weights < 0, "weight", "is negative")
    return _graph(ends, nodes, weights)


def _graph(ends: np.ndarray, nodes: np.ndarray, weights: np.ndarray) -> Graph:
    coords = ends.astype(sparse.get_index_dtype(maxval=len(nodes))).reshape(2, -1)
    return sparse.coo_array((weights, tuple(coords)), shape=(len(nodes), len(nodes))), nodes


def _number_nodes(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the sources and targets among the sorted ids, and those ids."""
    codes, distinct = pd.factorize(np.append(table["source"], table["target"]))
    codes = codes.reshape(2, -1)
    ids = np.array([cell.strip() for cell in distinct], dtype=object)
    broken = np.array([not cell or "\n" in cell for cell in ids])
    for role, ends in zip(ROLES, codes, strict=True):
        tables.refuse(table[role], broken[ends], role, "spans lines; close its quote")
    positions, nodes = pd.factorize(_integers_if_plain(ids), sort=True)
    if nodes.dtype == object and all(map(tables.is_number, nodes)):
        # A column that passed through floats would split each of its nodes in two.
        known = set(nodes)
        twins = np.array([_whole_number(cell) in known for cell in ids])
        for role, ends in zip(ROLES, codes, strict=True):
            tables.refuse(table[role], twins[ends], role, "is also spelled as a plain integer")
    return positions[codes], nodes


def _whole_number(cell: str) -> str | None:
    """The plain spelling of a whole number that is written like 30.0 or 3e1."""
    if re.fullmatch(r"-?\d+(\.\d*|(\.\d*)?[eE][-+]?\d+)", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return None


def _integers_if_plain(ids: np.ndarray) -> np.ndarray:
    """Ids become integers only if that changes no spelling, so that 007 and 7 stay apart."""
    try:
        integers = ids.astype(np.int64)
    except (ValueError, OverflowError):
        return ids
    return integers if list(map(str, integers.tolist())) == ids.tolist() else ids


def _from_market(
    data: bytes, weighted: bool, directed: bool
) -> tuple[sparse.csr_array, np.ndarray]:
    header, matrix = market.parse(data)
    rows, width = header.shape
    if rows != width:
        raise ValueError(f"an adjacency matrix must be square, not {rows} x {width}")
    edges = sparse.coo_array(matrix)
    if weighted:
        if header.field in ("pattern", "complex"):
            raise ValueError(f"a {header.field} matrix has no real weights; omit weight")
        for k in np.flatnonzero(edges.data < 0)[:1]:
            i, j = edges.row[k] + 1, edges.col[k] + 1
            text = decode(data, errors="replace")
            entry = re.search(rf"^[ \t]*{i}[ \t]+{j}[ \t]+-", text, re.MULTILINE)
            where = line_at(text, entry.start()) if entry else f"row {i}, column {j}"
            raise ValueError(f"{where}: the weight {edges.data[k]} is negative")
    mirrored = header.symmetry != "general"  # Then the reverse edges are there already.
    return _adjacency(edges, weighted, directed or mirrored), np.arange(1, rows + 1, dtype=np.int64)
