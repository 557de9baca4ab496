"""NumPy's .npy and .npz, whose headers are checked first: NumPy allocates what they claim."""

import io
import math
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from .contents import BINARY_COPIES
from .limits import require_fits


def check_npy(stream: IO[bytes], size: float = math.inf) -> int:
    """The bytes that the header accounts for, in a stream of `size` bytes."""
    first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError("holds pickled objects, not numbers")
    count = math.prod(shape)
    declared, claim = stream.tell() + count * dtype.itemsize, f"declares {count:,} values"
    if declared > size:
        found = (size - stream.tell()) // dtype.itemsize
        raise ValueError(f"the header {claim}, but the file is truncated: it holds {found:,}")
    require_fits(BINARY_COPIES * declared, claim)
    return declared


def load_npy(data: bytes) -> np.ndarray:
    if check_npy(io.BytesIO(data), len(data)) < len(data):
        raise ValueError("goes on after its array; save one array to a file")
    return np.load(io.BytesIO(data), allow_pickle=False)


def check_npz(data: bytes) -> None:
    archive = zipfile.ZipFile(io.BytesIO(data))
    size = sum(member.file_size for member in archive.infolist())
    require_fits(BINARY_COPIES * size, f"declares {size:,} bytes")
    for member in archive.infolist():
        check_npy(archive.open(member), member.file_size)
