"""`--plot` draws the history that the solver had, whatever it holds."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import scipy.io

from gpuflow.cli import plot
from tests.cli.test_cli import run
from tests.cli.test_solve import INDEFINITE

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("A.mtx", INDEFINITE)
    drawn, draw = [], plot.draw
    monkeypatch.setattr(plot, "draw", lambda *given: drawn.append(draw(*given)) or drawn[-1])
    return drawn


def history(residuals, tolerance=1e-8):
    return plot.History([("cg", residuals)], "iteration", "residual", tolerance, "tolerance")


def test_each_attempt_is_a_labelled_stretch(capsys, figures):
    status, text, _ = run(capsys, "solve A.mtx --maxiter 7 --plot p.PNG --json --device reference")
    first, second = json.loads(text)["attempts"]
    (axes,) = figures[0].axes
    cg, minres, tolerance = axes.lines
    assert status == 1 and Path("p.PNG").read_bytes().startswith(b"\x89PNG")
    assert cg.get_label() == "cg, preconditioner jacobi: indefinite"
    assert minres.get_label() == "minres, preconditioner jacobi: maxiter"
    assert [*cg.get_xdata(), *minres.get_xdata()] == [1, 2, 3, 4, 5, 6, 7]
    assert len(cg.get_xdata()) == first["iterations"]
    assert minres.get_ydata()[-1] == pytest.approx(second["residual"])
    assert (axes.get_yscale(), tolerance.get_ydata()[0]) == ("log", 1e-8)


def test_the_history_of_eigs_ends_below_its_tolerance(capsys, figures):
    status, text, _ = run(
        capsys, "eigs gallery:poisson2d:8 -k 1 --plot p.pdf --json --device reference"
    )
    curve, tolerance = (line.get_ydata() for line in figures[0].axes[0].lines)
    assert status == 0 and Path("p.pdf").read_bytes().startswith(b"%PDF")
    assert tolerance[0] == pytest.approx(1e-8 * json.loads(text)["values"][0])
    assert curve[0] > tolerance[0] > curve[-1]


def test_the_title_shows_the_name_literally():
    name = r"a$\frac_<b>&$ 行列"
    with matplotlib.rc_context({"text.usetex": True}):
        plot.write_plot("p.svg", f"folder/{name}\x01\udcff.mtx", history([1, 0.1]))
    assert rf"{name}\x01\udcff.mtx" in ElementTree.parse("p.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("residuals", "tolerance"),
    [([], 1e-8), ([0], 0), ([np.nan], np.nan), ([1e308, np.inf, np.nan, 5e-324, 0], np.inf)],
)
def test_odd_histories_are_drawn_without_a_warning(figures, residuals, tolerance):
    plot.write_plot("p.svg", "A.mtx", history(residuals, tolerance))
    (axes,) = figures[0].axes
    heights = axes.lines[0].get_ydata()
    assert np.isnan(heights).tolist() == np.isnan(residuals).tolist()
    assert (heights[np.equal(residuals, 0)] == axes.get_ylim()[0]).all()


def test_a_missing_extra_is_refused_before_the_matrix_is_read(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, text, errors = run(capsys, "solve missing.mtx --plot p.png")
    assert (
        (status, text) == (2, "") and "pip install matplotlib" in errors and errors.count("\n") == 1
    )
