"""Draws a convergence history into a file, with no display."""

import argparse
import io
import textwrap
import warnings
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpuflow_workers.contract.errors import InputError

from ..io.files import naming
from ..io.output import check_output, write_whole
from .common import file_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENDINGS = (".png", ".svg", ".pdf")
_STYLE = {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
_TITLE_WIDTH = 60
_RANGE = 1e-200, 1e200
"""Beyond it, the ticks of a logarithmic axis overflow."""


class History(NamedTuple):
    stretches: list[tuple[str, list[float]]]
    """The label and the residuals of each attempt, in order."""
    step: str
    measure: str
    tolerance: float
    tolerance_label: str


def add_plot_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", type=file_name, metavar="FILE", help="draw the residuals as .png, .svg or .pdf"
    )


def check_plot(path: str) -> None:
    """Raise now if `write_plot` would, before a long run is spent."""
    check_output(path, _ENDINGS)
    try:
        import_module("matplotlib.figure")
    except ImportError as error:
        raise InputError("--plot needs matplotlib: pip install matplotlib") from error


def write_plot(path: str, matrix: str, history: History) -> None:
    from matplotlib import style

    picture = io.BytesIO()
    # The default style, since a user's own may send all text through TeX.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        draw(_title(matrix), history).savefig(picture, format=Path(path).suffix[1:].lower())
    with naming(path):
        write_whole(path, picture.getvalue())


def draw(title: str, history: History) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7.5, 4.8), dpi=150, layout="constrained")
    axes = figure.add_subplot(yscale="log", xlabel=history.step, ylabel=history.measure)
    axes.set_title(title, parse_math=False)
    bottom, top = axes.set_ylim(_limits(history))
    done = 0
    for label, residuals in history.stretches:
        steps = done + 1 + np.arange(len(residuals))
        # A logarithmic axis has no zero, so that lies on its lower edge. NaN leaves a gap.
        heights = np.clip(np.array(residuals, float), bottom, top)
        last = np.flatnonzero(~np.isnan(heights))[-1:].tolist()
        axes.plot(steps, heights, "o-", markevery=last, ms=5, lw=1.4, clip_on=False, label=label)
        done += len(residuals)
    if bottom <= history.tolerance <= top:
        axes.axhline(history.tolerance, color="0.3", ls="--", lw=1, label=history.tolerance_label)
    if not done:
        axes.text(0.5, 0.75, f"no {history.step}s", ha="center", transform=axes.transAxes)
    axes.set_xlim(0, 1.02 * max(done, 1))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(color="0.9")
    figure.legend(
        loc="outside lower center", frameon=False, ncols=2 if history.stretches[1:] else 1
    )
    return figure


def _limits(history: History) -> tuple[float, float]:
    """Whole decades, with some room around all that can be shown."""
    values = np.concatenate([[history.tolerance], *(part for _, part in history.stretches)])
    shown = values[np.isfinite(values) & (values > 0)]
    decades = np.log10(np.clip(shown, *_RANGE)) if shown.size else np.zeros(1)
    return 10 ** np.floor(decades.min() - 0.3), 10 ** np.ceil(decades.max() + 0.3)


def _title(matrix: str) -> str:
    """Neither a font nor an SVG file can hold a control character, or a byte that is not text."""
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in Path(matrix).name)
    return textwrap.fill(name, _TITLE_WIDTH)
