"""Iterative sparse computations in NumPy style, fused and replayed on GPUs and Dask clusters.

The names in `__all__` are public, and other modules are not. The examples in docstrings assume
`import gpuflow as gf` and `import numpy as np`.
"""

from gpuflow_workers import __version__
from gpuflow_workers.contract.errors import Error, InputError, NotConverged, OutOfMemory, WorkerLost
from gpuflow_workers.parts.cache import CSRCache
from gpuflow_workers.parts.merger import KernelMerger
from gpuflow_workers.parts.queue import OrderedQueue
from gpuflow_workers.parts.streams import StreamPool

from . import csgraph, gallery, linalg, sparse, special, split
from .array import functions as _functions  # noqa: F401
from .array.array import Array
from .array.creation import arange, eye, full, integers, linspace, normal, ones, random, zeros
from .array.gauges import watch
from .array.loops import loop, scan
from .array.ports import feed, tap
from .array.shifts import shift
from .array.sync import check, explain, on_host, sync_in, sync_out, visualize
from .edges import read_edges
from .engine.engine import Engine
from .engine.titles import job
from .kernels.kernel import kernel
from .kernels.unit import Unit
from .linalg.automatic import solve
from .observe.progress import progress
from .ranking import pagerank
from .regions import region
from .row_wise import launch, map_blocks, run_units
from .sparse.constructors import csr, csr_from_rows
from .sparse.frontiers import Frontier
from .sparse.matrix import Matrix, diags
from .sparse.semirings import product
from .trace.tracing import deferred

__all__ = [
    "Array",
    "CSRCache",
    "Engine",
    "Error",
    "Frontier",
    "InputError",
    "KernelMerger",
    "Matrix",
    "NotConverged",
    "OrderedQueue",
    "OutOfMemory",
    "StreamPool",
    "Unit",
    "WorkerLost",
    "__version__",
    "arange",
    "check",
    "csgraph",
    "csr",
    "csr_from_rows",
    "deferred",
    "diags",
    "explain",
    "eye",
    "feed",
    "full",
    "gallery",
    "integers",
    "job",
    "kernel",
    "launch",
    "linalg",
    "linspace",
    "loop",
    "map_blocks",
    "normal",
    "on_host",
    "ones",
    "pagerank",
    "product",
    "progress",
    "random",
    "read_edges",
    "region",
    "run_units",
    "scan",
    "shift",
    "solve",
    "sparse",
    "special",
    "split",
    "sync_in",
    "sync_out",
    "tap",
    "visualize",
    "watch",
    "zeros",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    import numpy

    advice = f"; np.{name} may take a gf.Array, and gf.sync_in takes NumPy's arrays"
    is_numpys = not name.startswith("_") and name in dir(numpy)
    raise AttributeError(f"gpuflow has no attribute {name!r}{advice * is_numpys}", name=name)
