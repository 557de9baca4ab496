"""How much of the host's memory this process may use."""

import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def memory_limit() -> int:
    """Dask's `MEMORY_LIMIT`: the least of the host's memory, a container's limit and Slurm's.

    Its module is run by itself, because importing all of `distributed` takes half a second.
    """
    package = find_spec("distributed")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("system.py")))["MEMORY_LIMIT"]
