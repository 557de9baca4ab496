"""The Python in the README and the manual runs, and leaves standard error empty."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name != "files.md"  # it names the reader's files
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    script = tmp_path / "example.py"
    script.write_text("\n".join(["import numpy as np", "import gpuflow as gf", *blocks]))
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert blocks and (run.returncode, run.stderr) == (0, "")
