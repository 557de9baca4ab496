"""Find the shortest paths in a graph, given as an edge list."""

import argparse
import time

import numpy as np

from ..csgraph import dijkstra
from ..io.output import write_vector
from .common import check_out, open_engine, watched
from .graph import add_graph_arguments, print_nodes, print_notes, read_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph_arguments(parser)
    help_ = "the node to start from; if it is repeated, each path starts from the nearest"
    parser.add_argument("--seed", action="append", required=True, metavar="ID", help=help_)
    parser.add_argument("--to", metavar="ID", help="list the path to this node")
    parser.add_argument("--limit", type=float, default=np.inf, metavar="D", help="go no further")


def run(arguments: argparse.Namespace) -> int:
    check_out(arguments.out, arguments.edges)
    with open_engine(arguments) as engine:
        graph = read_graph(arguments, repeats="min")
        seeds = [graph.row_of(seed, "--seed") for seed in arguments.seed]
        end = None if arguments.to is None else graph.row_of(arguments.to, "--to")
        print_notes(graph)
        start = time.perf_counter()
        with watched(arguments.edges):
            options = end is not None, not graph.weighted, arguments.limit
            found = dijkstra(graph.matrix, True, seeds, *options, min_only=True)
            distances, *tree = map(np.asarray, [found] if end is None else found[:2])
        seconds = time.perf_counter() - start
    if arguments.out:
        write_vector(arguments.out, distances, graph.nodes, "distance")
    reached = np.flatnonzero(np.isfinite(distances))
    furthest = reached[np.argsort(-distances[reached], kind="stable")[: arguments.top]]
    lists = {"top": graph.listed(furthest, distances)}
    if end is not None:
        lists["path"] = graph.listed(_path(end, distances, *tree), distances)
    summary = f"reached {len(reached):,} of them"
    graph.report(arguments, engine, summary, seconds, reached=len(reached), **lists)
    if not arguments.json:
        title = "The furthest:" if end is None else "The path:" if lists["path"] else "No path."
        print(title)
        print_nodes(lists.get("path", lists["top"]), ">10.8g")
    return 0


def _path(end: int, distances: np.ndarray, predecessors: np.ndarray) -> np.ndarray:
    rows = [end] if np.isfinite(distances[end]) else []
    while rows and predecessors[rows[-1]] >= 0:
        rows.append(predecessors[rows[-1]])
    return np.array(rows[::-1], int)
