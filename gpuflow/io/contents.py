"""Reads a whole file, unless it would not fit in memory once decompressed and parsed."""

import math
from collections.abc import Callable

from gpuflow.io.limits import require_fits
from gpuflow.io.listing import File, read_up_to

CHUNK = 2**20
BINARY_STARTS = (b"PK\x03\x04", b"\x93NUMPY")
# The memory that parsing takes for a byte of the file, and for a line of text.
BINARY_COPIES, TEXT_COPIES, BYTES_PER_LINE = 3, 5, 48
_USUAL_COMPRESSION = 20

Judge = Callable[[bytes], float]
"""From the start of a long file, the most bytes that it may hold. It raises if the start is bad."""


def read_whole(file: File, judge: Judge = lambda start: math.inf) -> bytes:
    # What unpacks to far more than is usual is measured first, and then read again.
    keep = 16 * CHUNK + _USUAL_COMPRESSION * file.stored_size() if file.is_packed() else math.inf
    data = _read(file, judge, keep)
    if data is None:
        data = _read(file, judge, math.inf)
    if not data:
        raise ValueError("the file is empty")
    return data


def _read(file: File, judge: Judge, keep: float) -> bytes | None:
    """None if there are more than `keep` bytes."""
    kept: list[bytes] = []
    size = lines = 0
    with file.open() as stream:
        chunk = read_up_to(stream, CHUNK)
        if len(chunk) < CHUNK:
            return chunk
        most, binary = judge(chunk), chunk.startswith(BINARY_STARTS)
        copies = BINARY_COPIES if binary else TEXT_COPIES
        known = file.member.size if file.member else file.seekable_size()
        require_fits(copies * known, f"holds {known:,} bytes")
        while chunk:
            size += len(chunk)
            lines += 0 if binary else chunk.count(b"\n") or chunk.count(b"\r")
            if size > most:
                raise ValueError(f"too long: its header accounts for {most:,} bytes at most")
            require_fits(copies * size + BYTES_PER_LINE * lines, f"holds {size:,} bytes or more")
            if size <= keep:
                kept.append(chunk)
            chunk = stream.read(CHUNK)
    return b"".join(kept) if size <= keep else None
