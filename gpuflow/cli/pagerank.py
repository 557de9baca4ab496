"""Rank the nodes of a graph, given as an edge list."""

import argparse
import re
import sys
import time
from bisect import bisect_left

import numpy as np

from gpuflow_workers.contract.errors import InputError

from .. import gallery
from ..edges import read_edges
from ..io.spelling import as_id
from ..ranking import ALPHA, TOL, rank_nodes, require_settings
from ..sparse.matrix import Matrix
from .common import (
    add_layout_arguments,
    add_shared_arguments,
    check_out,
    file_name,
    open_engine,
    positive,
    report,
    watched,
)
from .ids import notes_on
from .matrix import GALLERY
from .out import write_out

_NAMED_COLUMNS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "edges",
        type=file_name,
        metavar="EDGES",
        help="text, Parquet or a matrix, as a file, a folder or a glob; or gallery:rmat:16",
    )
    for name, default in (("source", "the first"), ("target", "the second"), ("weight", "none")):
        help_ = f"a column's name, or its position from 0 (default: {default})"
        parser.add_argument(f"--{name}", metavar="COLUMN", help=help_)
    add_layout_arguments(parser, "a text file")
    parser.add_argument("--undirected", action="store_true", help="each edge goes both ways")
    parser.add_argument(
        "--seed", action="append", metavar="ID", help="jump only to this node; may be repeated"
    )
    for name, type_, value, meaning in (
        ("alpha", float, ALPHA, "the chance of following an edge"),
        ("tol", float, TOL, "the change of the scores, in all, at which to stop"),
    ):
        help_ = f"{meaning} (default: {value})"
        parser.add_argument(f"--{name}", type=type_, default=value, help=help_)
    help_ = "the step limit (default: enough for this --alpha and --tol)"
    parser.add_argument("--maxiter", type=positive, metavar="N", help=help_)
    parser.add_argument("--top", type=positive, default=10, metavar="N", help="default: 10")
    add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    require_settings(arguments.alpha, arguments.tol)
    check_out(arguments.out, arguments.edges)
    with open_engine(arguments) as engine:
        matrix, nodes, weighted, unused = _graph(arguments)
        seeds = arguments.seed and {_row_of(seed, nodes): 1 for seed in arguments.seed}
        for note in notes_on(nodes):
            print(f"gpuflow: note: {note}", file=sys.stderr)
        start = time.perf_counter()
        with watched(arguments.edges):
            ranked, info = rank_nodes(
                matrix, arguments.alpha, arguments.tol, arguments.maxiter, seeds
            )
            scores = np.asarray(ranked)
        seconds = time.perf_counter() - start
    if arguments.out:
        write_out(arguments.out, scores, info.converged, ids=nodes)
    best = np.argsort(-scores, kind="stable")[: arguments.top]
    top = list(zip(nodes[best].tolist(), scores[best].tolist(), strict=True))
    if not arguments.json:
        print(f"{len(nodes):,} nodes, {matrix.nnz:,} directed edges{_weighting(weighted, unused)}")
    report(arguments, engine, info, seconds, weighted=weighted, unused_columns=unused, top=top)
    if not arguments.json:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        for node, score in top:
            print(f"{score:.8f}  {node if str(node).isprintable() else repr(node)}")
    return 0 if info.converged else 1


def _weighting(weighted: bool, unused: list[str]) -> str:
    """A column of weights that was not asked for would otherwise be left out in silence."""
    if weighted or not unused:
        return ", weighted" * weighted
    names = ", ".join(f"{name!r:.40}" for name in unused[:_NAMED_COLUMNS])
    more = f" or {len(unused) - _NAMED_COLUMNS:,} more" * (len(unused) > _NAMED_COLUMNS)
    return f", unweighted; --weight can choose the column {names}{more}"


def _graph(arguments: argparse.Namespace) -> tuple[Matrix, np.ndarray, bool, list[str]]:
    """The adjacency matrix, the ids of its rows, whether it has weights, and the unused columns."""
    names = ("source", "target", "weight", "separator", "skip_rows")
    options = {name: getattr(arguments, name) for name in names}
    if not arguments.edges.startswith(GALLERY):
        edges = read_edges(arguments.edges, directed=not arguments.undirected, **options)
        return edges.matrix, edges.nodes, edges.weighted, edges.unused_columns
    if arguments.undirected or any(value is not None for value in options.values()):
        raise InputError(f"{arguments.edges} is not a file, so it takes no option that reads one")
    matrix = gallery.by_name(arguments.edges.removeprefix(GALLERY))
    return matrix, np.arange(matrix.shape[0]), False, []


def _row_of(seed: str, nodes: np.ndarray) -> int:
    numbered = nodes.dtype.kind == "i"
    if not numbered or re.fullmatch(r"0|-?[1-9][0-9]{0,18}", seed):
        # Parquet's ids are as they were stored, and those of text are normalised.
        for node in [int(seed)] if numbered else [seed, as_id(seed)]:
            row = bisect_left(nodes, node)
            if row < len(nodes) and nodes[row] == node:
                return row
    raise InputError(f"--seed {seed!r} is not a node of the graph")
