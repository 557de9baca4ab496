"""Finds the public test data, which is kept outside the project."""

import json
import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("GPUFLOW_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
REFERENCE = (
    json.loads((DATA / "reference.json").read_text())
    if DATA.is_dir()
    else {"matrices": [], "graphs": [], "matrix_market": []}
)
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="set GPUFLOW_TEST_DATA to the data")
