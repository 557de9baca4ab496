"""Refuses a file that would not fit, before the memory for it is taken.

A size that a header, an archive's index or Parquet's metadata declares is checked before the data
is read. Compressed text declares none, so it is counted as it unpacks, until it ends or passes the
limit. Meanwhile at most 16 MiB plus 20 times the compressed size is kept in memory.
"""

from gpuflow_workers.contract.splits import MOST_ROWS

BYTES_PER_ROW = 96
"""A row or a column takes this, in the pointers of a matrix and its transpose, and in vectors."""
_ALWAYS_FITS = 2**26
"""Smaller sizes are not checked, which spares them the slow import of `distributed`."""


def machine_memory() -> int:
    """The bytes of this machine's memory, or of its container's if that is less."""
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT


def require_fits(size: int, claim: str) -> None:
    if size > _ALWAYS_FITS and size > (memory := machine_memory()):
        raise ValueError(
            f"{claim}, which would take at least {size / 2**30:,.1f} GiB; "
            f"this machine has {memory / 2**30:,.1f} GiB of memory"
        )


def require_shape(shape: tuple[int, ...]) -> None:
    """Empty rows and columns take memory too, so the size of a file does not bound it."""
    rows, columns = shape
    if rows > MOST_ROWS:
        raise ValueError(f"declares {rows:,} rows; the limit is {MOST_ROWS:,}")
    require_fits(max(shape) * BYTES_PER_ROW, f"declares {rows:,} rows and {columns:,} columns")
