"""Refuses what a file claims before the memory for it is taken."""

from gpuflow_workers.splits import MOST_ROWS

BYTES_PER_ROW = 64
"""A row's pointer in the copies that are made of it, and the vectors of the smallest solve."""


def machine_memory() -> int:
    """Or the container's, if that is less."""
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT


def require_fits(size: int, claim: str) -> None:
    if size > (memory := machine_memory()):
        raise ValueError(
            f"{claim}, which would take {size / 2**30:,.1f} GiB; "
            f"this machine has {memory / 2**30:,.1f} GiB of memory"
        )


def require_rows(rows: int) -> None:
    """Empty rows take memory too, so the size of a file does not bound it."""
    if rows > MOST_ROWS:
        raise ValueError(f"declares {rows:,} rows; the limit is {MOST_ROWS:,}")
    require_fits(rows * BYTES_PER_ROW, f"declares {rows:,} rows")
