"""Reads a block of a file, or all of it if that fits in memory once decompressed and parsed."""

import math
from collections.abc import Callable

from fsspec.utils import read_block

from .formats import BINARY, format_of
from .limits import require_fits
from .storage import CHUNK, File, read_up_to

# The memory that parsing takes for a byte of the file, and for a line of text.
BINARY_COPIES, TEXT_COPIES, BYTES_PER_LINE = 3, 5, 48
_USUAL_COMPRESSION = 20

Judge = Callable[[bytes], float]
"""From the start of a long file, the most bytes that it may hold. It raises if the start is bad."""

Span = tuple[int, int | None]
"""Where a part starts and stops, in the units of its format."""


def blocks_of(file: File, top: int, block_size: int) -> list[Span]:
    """The blocks' spans in bytes. The first also holds the file's `top`, which is never cut."""
    size = file.seekable_size()
    cuts = range(top + block_size, size, block_size)
    return list(zip([0, *cuts], [*cuts, size], strict=True)) if cuts else [(0, None)]


def read_lines(file: File, span: Span, newline: bytes) -> bytes:
    """A block, each end of which has moved on to the next `newline`."""
    start, stop = span
    if stop is None:
        return read_whole(file)
    with file.open() as stream:
        return read_block(stream, start, stop - start, newline)


def read_whole(file: File, judge: Judge = lambda start: math.inf) -> bytes:
    # What unpacks to far more than is usual is measured first, and then read again.
    keep = 16 * CHUNK + _USUAL_COMPRESSION * file.stored_size if file.is_packed() else math.inf
    data = _read(file, judge, keep)
    if data is None:
        data = _read(file, judge, math.inf)
    if not data:
        raise ValueError("the file is empty")
    return data


def _read(file: File, judge: Judge, keep: float) -> bytes | None:
    """The file's contents, or None if they are more than `keep` bytes."""
    kept: list[bytes] = []
    size = lines = 0
    with file.open() as stream:
        chunk = read_up_to(stream, CHUNK)
        if len(chunk) < CHUNK:
            return chunk
        most, binary = judge(chunk), format_of(file.own_name, chunk) in BINARY
        copies = BINARY_COPIES if binary else TEXT_COPIES
        known = file.member.size if file.member else 0 if file.codec else file.stored_size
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
