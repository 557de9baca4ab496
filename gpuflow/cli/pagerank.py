"""Rank the nodes of a graph, given as an edge list."""

import argparse
import sys
import time

import numpy as np

from ..edges import read_edges
from ..io.vectors import check_output, write_vector
from ..ranking import ALPHA, MAXITER, TOL, rank_nodes
from .common import add_shared_arguments, open_engine, positive, progress, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "edges", metavar="EDGES", help="text, Parquet or Matrix Market: a file, a folder or a glob"
    )
    for name, default in (("source", "the first"), ("target", "the second"), ("weight", "none")):
        help_ = f"a column's name, or its position from 0 (default: {default})"
        parser.add_argument(f"--{name}", metavar="COLUMN", help=help_)
    parser.add_argument("--undirected", action="store_true", help="each edge goes both ways")
    parser.add_argument("--top", type=positive, default=10, metavar="N", help="default: 10")
    add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.out:
        check_output(arguments.out)
    with open_engine(arguments) as engine:
        edges = read_edges(
            arguments.edges,
            source=arguments.source,
            target=arguments.target,
            weight=arguments.weight,
            directed=not arguments.undirected,
        )
        nodes = edges.nodes
        start = time.perf_counter()
        with progress(engine, "pagerank"):
            ranked, info = rank_nodes(edges.matrix, ALPHA, TOL, MAXITER)
            scores = np.asarray(ranked)
        seconds = time.perf_counter() - start
    best = np.argsort(-scores, kind="stable")[: arguments.top]
    top = list(zip(nodes[best].tolist(), scores[best].tolist(), strict=True))
    report(arguments, engine, info, seconds, top=top)
    if not arguments.json:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        for node, score in top:
            print(f"{score:.8f}  {node if str(node).isprintable() else repr(node)}")
    if arguments.out:
        write_vector(arguments.out, scores, ids=nodes)
    return 0 if info.converged else 1
