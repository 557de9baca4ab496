"""What the commands on a graph share: its options, its ids, and the report."""

import argparse
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from .. import gallery
from ..edges import read_edges
from ..engine.engine import Engine
from ..io.spelling import as_id
from ..linalg import Info
from ..sparse.matrix import Matrix
from .common import add_layout_arguments, add_shared_arguments, file_name, positive, report
from .ids import notes_on
from .matrix import GALLERY

_NAMED_COLUMNS = 5


class Graph(NamedTuple):
    matrix: Matrix
    nodes: np.ndarray
    weighted: bool
    unused: list[str]

    def row_of(self, text: str, option: str) -> int:
        nodes, numbered = self.nodes, self.nodes.dtype.kind == "i"
        if not numbered or re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text):
            # Parquet's ids are as they were stored, and those of text are normalised.
            for node in [int(text)] if numbered else [text, as_id(text)]:
                row = bisect_left(nodes, node)
                if row < len(nodes) and nodes[row] == node:
                    return row
        raise InputError(f"{option} {text!r} is not a node of the graph")

    def listed(self, rows: np.ndarray, figures: np.ndarray) -> list[tuple[Any, Any]]:
        """The id and the figure of each of the rows."""
        return list(zip(self.nodes[rows].tolist(), figures[rows].tolist(), strict=True))

    def report(
        self,
        arguments: argparse.Namespace,
        engine: Engine,
        ending: Info | str,
        seconds: float,
        **details: Any,
    ) -> None:
        if not arguments.json:
            weighting = _weighting(self.weighted, self.unused)
            print(f"{len(self.nodes):,} nodes, {self.matrix.nnz:,} directed edges{weighting}")
        facts = {"weighted": self.weighted, "unused_columns": self.unused}
        report(arguments, engine, ending, seconds, **facts, **details)


def add_graph_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--top", type=positive, default=10, metavar="N", help="default: 10")
    add_shared_arguments(parser)


def read_graph(arguments: argparse.Namespace, repeats: str = "sum") -> Graph:
    names = ("source", "target", "weight", "separator", "skip_rows")
    options = {name: getattr(arguments, name) for name in names}
    if not arguments.edges.startswith(GALLERY):
        edges = read_edges(
            arguments.edges, directed=not arguments.undirected, repeats=repeats, **options
        )
        return Graph(edges.matrix, edges.nodes, edges.weighted, edges.unused_columns)
    if arguments.undirected or any(value is not None for value in options.values()):
        raise InputError(f"{arguments.edges} is not a file, so it takes no option that reads one")
    matrix = gallery.by_name(arguments.edges.removeprefix(GALLERY))
    return Graph(matrix, np.arange(matrix.shape[0]), False, [])


def print_notes(graph: Graph) -> None:
    for note in notes_on(graph.nodes):
        print(f"gpuflow: note: {note}", file=sys.stderr)


def print_nodes(listed: Iterable[tuple[Any, Any]], form: str) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for node, figure in listed:
        print(f"{figure:{form}}  {node if str(node).isprintable() else repr(node)}")


def _weighting(weighted: bool, unused: list[str]) -> str:
    """A column of weights that was not asked for would otherwise be left out in silence."""
    if weighted or not unused:
        return ", weighted" * weighted
    names = ", ".join(f"{name!r:.40}" for name in unused[:_NAMED_COLUMNS])
    more = f" or {len(unused) - _NAMED_COLUMNS:,} more" * (len(unused) > _NAMED_COLUMNS)
    return f", unweighted; --weight can choose the column {names}{more}"
