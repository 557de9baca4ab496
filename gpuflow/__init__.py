"""Iterative sparse computations in NumPy style, fused and replayed on GPUs and Dask clusters."""

from gpuflow_workers import __version__
from gpuflow_workers.cache import CSRCache
from gpuflow_workers.errors import Error, InputError, NotConverged, OutOfMemory, WorkerLost

from . import gallery, linalg, split
from .edges import read_edges
from .engine.engine import Engine
from .graph import numpy_functions as _numpy_functions  # noqa: F401
from .graph.array import Array
from .graph.constructors import csr, csr_from_rows
from .graph.creation import arange, random, zeros
from .graph.loops import loop, scan
from .graph.matrix import Matrix, diags
from .graph.shifts import shift
from .graph.sync import check, explain, on_host, sync_in, sync_out
from .ranking import pagerank

__all__ = [
    "Array",
    "CSRCache",
    "Engine",
    "Error",
    "InputError",
    "Matrix",
    "NotConverged",
    "OutOfMemory",
    "WorkerLost",
    "__version__",
    "arange",
    "check",
    "csr",
    "csr_from_rows",
    "diags",
    "explain",
    "gallery",
    "linalg",
    "loop",
    "on_host",
    "pagerank",
    "random",
    "read_edges",
    "scan",
    "shift",
    "split",
    "sync_in",
    "sync_out",
    "zeros",
]
