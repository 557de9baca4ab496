"""Finds the matrix or the right-hand side in a MATLAB file, which SciPy reads."""

import pickle
import struct
import subprocess
import sys
import zlib
from typing import Any

import numpy as np
from scipy import sparse

from gpuflow_workers.contract.canonical import check_indices

from .contents import BINARY_COPIES
from .limits import require_fits

_HEADER, _COMPRESSED = 128, 15
_GROWTH = 16
"""The most memory for a byte of an intact file, which a cell array of scalars comes near."""
# On a damaged file, SciPy's reader may crash or take any memory, so it gets a process of its own.
_LOADMAT = """
import io, pickle, resource, sys, psutil, scipy.io
most = psutil.Process().memory_info().vms + int(sys.argv[1])
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] < 0:
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
found = scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read()), spmatrix=False)
pickle.dump(found, sys.stdout.buffer, protocol=5)
"""


def matrix_in(data: bytes) -> sparse.sparray:
    found = _variables(data)
    matrices = [name for name, value in found.items() if sparse.issparse(value)]
    matrix = _chosen(found, "A", matrices, "sparse matrix")
    if matrix.ndim != 2:
        raise ValueError(f"holds an array of shape {matrix.shape}, not a matrix")
    # MATLAB stores doubles as integers where that loses nothing.
    return matrix.astype(np.float64) if matrix.dtype.kind in "iu" else matrix


def vector_in(data: bytes) -> np.ndarray | sparse.sparray:
    found = _variables(data)
    # A SuiteSparse problem may hold a solution or coordinates, and no right-hand side.
    vectors = [name for name, value in found.items() if min(value.shape) == 1 < max(value.shape)]
    return _chosen(found, "b", [name for name in vectors if "." not in name], "vector")


def _chosen(found: dict[str, Any], usual: str, fitting: list[str], what: str) -> Any:
    names = [name for name in (f"Problem.{usual}", usual) if name in found][:1] or fitting
    if len(names) != 1:
        among = f" among {', '.join(fitting or found):.200}" * bool(found)
        raise ValueError(
            f"holds {'more than one' if names else 'no'} {what}{among}; "
            f"save the one that you want as {usual}"
        )
    check_indices(found[names[0]])
    return found[names[0]]


def _variables(data: bytes) -> dict[str, Any]:
    """The arrays of numbers, with those in SuiteSparse's structure, as Problem.A."""
    size = _unpacked_size(data)
    require_fits(BINARY_COPIES * size, f"declares {size:,} bytes")
    command = [sys.executable, "-P", "-c", _LOADMAT, str(2**30 + _GROWTH * size)]
    child = subprocess.run(command, input=data, capture_output=True)
    if child.returncode:
        said = child.stderr.decode(errors="replace").splitlines() or ["SciPy's reader crashed"]
        raise ValueError(f"truncated, or not an intact MATLAB file: {said[-1]:.200}")
    found = pickle.loads(child.stdout)
    problem = found.get("Problem")
    if isinstance(problem, np.ndarray) and problem.size == 1:
        found |= {f"Problem.{name}": problem[name].item() for name in problem.dtype.names or ()}
    return {
        name: value
        for name, value in found.items()
        if hasattr(value, "dtype") and value.dtype.kind in "biufc" and not name.startswith("__")
    }


def _unpacked_size(data: bytes) -> int:
    """Each variable starts with its kind and size, and so do the contents of a compressed one."""
    if not data.startswith(b"MATLAB"):
        return len(data)  # Version 4 has no compression.
    tag = struct.Struct("<II" if data[_HEADER - 2 : _HEADER] == b"IM" else ">II")
    total, start = 0, _HEADER
    while start + tag.size <= len(data):
        kind, size = tag.unpack_from(data, start)
        start += tag.size
        if start + size > len(data):
            raise ValueError("truncated: it ends within a variable")
        total += size
        if kind == _COMPRESSED:
            inner = zlib.decompressobj().decompress(memoryview(data)[start:][:4096], tag.size)
            total += tag.unpack(inner.ljust(tag.size, b"\0"))[1]
        start += size
    return total
