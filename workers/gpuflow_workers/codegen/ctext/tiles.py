"""A sparse product takes its operand's columns a tile at a time, for one read of the matrix.

In the code, `tile` is the first column of a tile and `c` counts within it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ...contract.ir import REGISTER_WIDTH
from .source import Source


def tile_width(width: int) -> int:
    return max(1, min(width, REGISTER_WIDTH))


@contextmanager
def each_tile(source: Source, width: int) -> Iterator[None]:
    if 0 < width <= REGISTER_WIDTH:
        with source.scope():
            source.write("const int tile = 0;")
            yield
    else:
        stop = source.extent(width)
        with source.scope(f"for (int tile = 0; tile < {stop}; tile += {REGISTER_WIDTH})"):
            yield


def each_column(source: Source, width: int) -> str:
    each = f"UNROLL for (int c = 0; c < {tile_width(width)}; c++)"
    return f"{each} if (tile + c < {source.extent(width)})" if width > REGISTER_WIDTH else each
