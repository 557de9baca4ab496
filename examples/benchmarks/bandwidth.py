"""The memory bandwidth that a number of processes reach together, measured by stream.c."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

KERNEL = "`a += b * c + d`, counted as four reads and one write, best of 8"


def stream_bandwidth(processes, mebibytes):
    """Bytes a second, on arrays of `mebibytes` in all."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_name("stream.c")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "stream")
        flags = ["-O3", "-march=native", "-pthread"]
        subprocess.run([*compiler, *flags, source, "-o", program], check=True)
        command = [program, str(processes), str(mebibytes)]
        return float(subprocess.check_output(command, timeout=300))
