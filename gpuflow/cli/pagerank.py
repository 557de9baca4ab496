"""Rank the nodes of a graph, given as an edge list."""

import argparse
import time

import numpy as np

from ..ranking import ALPHA, TOL, rank_nodes, require_settings
from .common import check_out, open_engine, positive, watched
from .graph import add_graph_arguments, print_nodes, print_notes, read_graph
from .out import write_out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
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


def run(arguments: argparse.Namespace) -> int:
    require_settings(arguments.alpha, arguments.tol)
    check_out(arguments.out, arguments.edges)
    with open_engine(arguments) as engine:
        graph = read_graph(arguments)
        seeds = arguments.seed and {graph.row_of(seed, "--seed"): 1 for seed in arguments.seed}
        print_notes(graph)
        start = time.perf_counter()
        with watched(arguments.edges):
            settings = arguments.alpha, arguments.tol, arguments.maxiter
            ranked, info = rank_nodes(graph.matrix, *settings, seeds)
            scores = np.asarray(ranked)
        seconds = time.perf_counter() - start
    if arguments.out:
        write_out(arguments.out, scores, info.converged, ids=graph.nodes)
    top = graph.listed(np.argsort(-scores, kind="stable")[: arguments.top], scores)
    graph.report(arguments, engine, info, seconds, top=top)
    if not arguments.json:
        print_nodes(top, ".8f")
    return 0 if info.converged else 1
