"""Find the connected components of a graph, given as an edge list."""

import argparse
import time

import numpy as np

from ..csgraph import connected_components
from ..io.output import write_vector
from .common import check_out, open_engine, watched
from .graph import add_graph_arguments, print_nodes, print_notes, read_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
    help_ = "in a strong component, all nodes reach each other (default: weak)"
    parser.add_argument("--connection", choices=("weak", "strong"), default="weak", help=help_)


def run(arguments: argparse.Namespace) -> int:
    check_out(arguments.out, arguments.edges)
    with open_engine(arguments) as engine:
        print_notes(graph := read_graph(arguments))
        start = time.perf_counter()
        with watched(arguments.edges):
            count, found = connected_components(graph.matrix, connection=arguments.connection)
            labels = np.asarray(found)
        seconds = time.perf_counter() - start
    if arguments.out:
        write_vector(arguments.out, labels, graph.nodes, "component")
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    top = graph.listed(firsts[np.argsort(-sizes, kind="stable")[: arguments.top]], sizes[labels])
    summary = f"{count:,} {arguments.connection} component{'s' * (count != 1)}"
    graph.report(arguments, engine, summary, seconds, components=count, top=top)
    if not arguments.json:
        print("The largest, each with its size and its first node:")
        print_nodes(top, ">10,")
    return 0
