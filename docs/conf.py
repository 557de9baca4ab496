"""Sphinx's settings. `make docs` builds the site in build/site."""

import io
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import gpuflow
from gpuflow import cli
from tests import surface


def _help(command):
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        cli.main([command, "--help"])
    return f"```text\n{text.getvalue()}```"


project, release = "gpuflow", gpuflow.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
default_role = "code"

add_module_names = False
autodoc_default_options = {"members": True, "undoc-members": True, "imported-members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"

myst_enable_extensions = ["substitution"]
myst_heading_anchors = 3
myst_substitutions = {
    "functions": ", ".join(f"`{name}`" for name in sorted(set(surface.numpy_functions()))),
    "commands": "\n".join(_help(command.__name__.rpartition(".")[2]) for command in cli.COMMANDS),
}
