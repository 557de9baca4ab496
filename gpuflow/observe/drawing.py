"""Draws a diagram with Graphviz, for `gf.visualize`."""

import html
from collections.abc import Sequence
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.support.settings import whole_number

from ..io.files import Location, naming
from ..io.output import check_output, write_whole
from ..trace.values import Value
from .collapse import collapsed
from .diagram import Box, boxes_of

ENDINGS = (".svg", ".png", ".pdf", ".dot")
_DIRECTIONS = ("TB", "LR", "BT", "RL")
_MOST_NAMES, _MOST_LETTERS = 4, 48
_GREY = "#858b94"
"""This grey shows on both a light page and a dark one."""
_BLUE = {"fillcolor": "#dcebff", "color": "#3b86e8"}
_ORANGE = {"fillcolor": "#ffd9b8", "color": "#e8742c", "style": "filled"}
_STATE = {"fillcolor": "#ffffff", "color": _GREY}
_STYLES: dict[str, dict[str, str]] = {
    "sync": _ORANGE | {"penwidth": "2"},
    "constant": _ORANGE,
    "resident": {"fillcolor": "#cdeedd", "color": "#24a06b", "style": "filled"},
    "product": _BLUE | {"fillcolor": "#a9cdfb"},
    "call": {"fillcolor": "#eadcfa", "color": "#a06ae0"},
    "scalar": {"fillcolor": "#e9ebee", "color": _GREY},
    "state": _STATE,
    "scalar state": _STATE,
}


class Drawing:
    """A picture that a notebook shows. `source` is its text in Graphviz's DOT language."""

    def __init__(self, source: str, svg: str | None) -> None:
        self.source = source
        self._svg = svg

    def _repr_svg_(self) -> str | None:
        return self._svg

    def __repr__(self) -> str:
        return "<gpuflow drawing; give filename= to write it to a file>"


def draw(
    wanted: Sequence[Value], filename: Location | None, collapse: bool, rankdir: str, max_nodes: int
) -> Drawing:
    if rankdir not in _DIRECTIONS:
        raise InputError(f"rankdir must be one of {', '.join(_DIRECTIONS)}, not {rankdir!r}")
    max_nodes = whole_number("max_nodes", max_nodes)
    if filename is not None:
        check_output(filename, ENDINGS)
    boxes = collapsed(boxes_of(wanted)) if collapse else boxes_of(wanted)
    if len(boxes) > max_nodes:
        raise Error(
            f"the drawing would have {len(boxes):,} nodes, which are slow to lay out and hard to "
            f"read; draw an earlier array, see gf.explain, or raise max_nodes from {max_nodes:,}"
        )
    graph = _graph(boxes, rankdir)
    ending = filename is not None and Path(filename).suffix.lower()[1:]
    if filename is not None:
        data = graph.source.encode() if ending == "dot" else _rendered(graph, str(ending))
        with naming(filename):
            write_whole(filename, data)
    if ending == "dot":
        return Drawing(graph.source, None)
    on_the_page = graph.copy()
    on_the_page.attr(bgcolor="transparent")
    return Drawing(graph.source, _rendered(on_the_page, "svg").decode())


def _graphviz() -> Any:
    try:
        import graphviz
    except ImportError:
        raise Error("drawing needs the package graphviz: pip install graphviz") from None
    return graphviz


def _rendered(graph: Any, format: str) -> bytes:
    try:
        return graph.pipe(format, quiet=True)
    except _graphviz().ExecutableNotFound:
        raise Error(
            "drawing needs Graphviz's program dot: apt install graphviz, or conda install "
            "graphviz; a filename that ends in .dot needs no program"
        ) from None
    except CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        raise Error(f"Graphviz's dot failed: {said}") from error


def _graph(boxes: list[Box], rankdir: str) -> Any:
    font = {"fontname": "Arial", "fontsize": "11"}
    graph = _graphviz().Digraph(
        "gpuflow",
        graph_attr=font | {"rankdir": rankdir, "ranksep": "0.25", "nodesep": "0.2", "pad": "0.1"},
        node_attr=font | {"shape": "box", "style": "filled,rounded", "height": "0.3"},
        edge_attr={"color": _GREY, "arrowsize": "0.6"},
    )
    graph.attr(newrank="true")  # ranking one cluster at a time can fail on nested ones
    ids = {box: f"n{number}" for number, box in enumerate(boxes)}
    _fill(graph, ids, ())
    for box, own in ids.items():
        for source in dict.fromkeys(box.sources):
            is_scalar = source.kind in ("scalar", "scalar state", "constant")
            graph.edge(ids[source], own, penwidth="0.6" if is_scalar else "1.3")
        for end in box.next_from:
            # Written from the state, so that the layout sees no cycle.
            graph.edge(own, ids[end], dir="back", style="dashed", color="#3b86e8", weight="0")
    return graph


def _fill(graph: Any, ids: dict[Box, str], loops: tuple[int, ...]) -> None:
    depth = len(loops)
    inside = [box for box in ids if box.loops[:depth] == loops]
    for box in inside:
        if box.loops == loops:
            graph.node(ids[box], _label(box), **_STYLES.get(box.kind, _BLUE))
    with graph.subgraph(graph_attr={"rank": "same"}) as top:
        for box in inside:
            if loops and box.loops == loops and box.kind in ("state", "scalar state"):
                top.node(ids[box])
    for number in sorted({box.loops[depth] for box in inside if box.loops != loops}):
        with graph.subgraph(name=f"cluster_{number}") as cluster:
            cluster.attr(label="<<b>loop</b>>", labeljust="l", fontsize="13", fontcolor=_GREY)
            cluster.attr(style="rounded,filled", color=_GREY, fillcolor="#88888818")
            _fill(cluster, ids, (*loops, number))


def _label(box: Box) -> str:
    names, details = list(dict.fromkeys(box.names)), box.details
    if box.kind == "scalar" and len(box.names) > 2:
        names = [f"{len(box.names)} scalar operations"]
    elif len(names) > _MOST_NAMES:
        names = [f"{len(box.names)} operations to {box.names[-1]}"]
    title = _text(", ".join(names))
    if box.kind in ("sync", "constant", "resident", "call", "product"):
        title = f"<b>{title}</b>"
    small = (f'<br/><font point-size="9" color="#444444">{_text(line)}</font>' for line in details)
    return f"<{title}{''.join(small)}>"


def _text(text: str) -> str:
    """Shortens and escapes a label, since Graphviz reads markup and refuses control codes."""
    if len(text) > _MOST_LETTERS:
        text = f"{text[: _MOST_LETTERS // 2]}…{text[-_MOST_LETTERS // 2 :]}"
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return html.escape(printable or " ").replace("\\", "\\\\")
