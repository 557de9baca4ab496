"""The Python in the README and the manual runs, and leaves standard error empty."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/csr-cache.md",
        *(f"docs/{n}.md" for n in ("programming", "algorithms", "engines", "scale")),
    ],
)
def test_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    script = tmp_path / "example.py"
    script.write_text("\n".join(["import numpy as np", "import gpuflow as gf", *blocks]))
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert blocks and (run.returncode, run.stderr) == (0, "")
