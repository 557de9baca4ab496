"""The headers that say what a graph means: those of KONECT, Network Repository, SNAP and DIMACS."""

import re
from typing import NamedTuple

from .formats import not_read
from .limits import require_shape

_COMMENTS = re.compile(r"(?:[ \t]*[%#].*\n|[ \t,;]*\n)*+")
_KONECT = re.compile(r"(?m)^[ \t]*%[ \t]*(sym|asym|bip)(?:[ \t]+([a-z]+))?[ \t,;]*$")
_SNAP_UNDIRECTED = re.compile(r"(?m)^[ \t]*# Undirected graph\b")
_DIMACS = re.compile(r"(?:c(?:[ \t].*)?\n|[ \t]*\n)*+p[ \t]+([a-z]+)[ \t]+(\d+)[ \t]+(\d+)[ \t]*\n")
_DIMACS_EDGES = {"sp": "a", "max": "a", "edge": "e", "edges": "e", "col": "e"}
"""For each problem, the letter that starts a line of an arc with its value, or of an edge."""


class Declared(NamedTuple):
    undirected: bool = False
    bipartite: bool = False
    """Whether sources and targets are numbered apart."""

    def __str__(self) -> str:
        return "bipartite" if self.bipartite else "undirected" if self.undirected else "directed"


class Dimacs(NamedTuple):
    letter: str
    nodes: int
    edges: int
    line: int
    """The number of the problem's line, which ends the header."""


def declared(top: str, skip_rows: int) -> Declared:
    """What the comments above the first row say of the graph, less those that are skipped."""
    found = _COMMENTS.match(top.split("\n", min(skip_rows, len(top)))[-1])
    comments = found[0] if found else ""
    if konect := _KONECT.search(comments):
        if konect[2] == "dynamic":
            raise not_read("a KONECT log of added and removed edges; save the edges that remain")
        return Declared(undirected=konect[1] != "asym", bipartite=konect[1] == "bip")
    return Declared(undirected=bool(_SNAP_UNDIRECTED.search(comments)))


def dimacs(top: str) -> Dimacs | None:
    if not (found := _DIMACS.match(top)):
        return None
    problem, nodes, edges = found[1], int(found[2]), int(found[3])
    if problem in ("min", "asn", "mat", "cnf", "tw", "td"):
        raise not_read(f"a DIMACS problem of the kind {problem!r}; convert it to an edge list")
    if problem not in _DIMACS_EDGES:
        return None
    require_shape((nodes, nodes))
    return Dimacs(_DIMACS_EDGES[problem], nodes, edges, found[0].count("\n"))
