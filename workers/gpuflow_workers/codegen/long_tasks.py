"""Kernels in which each thread has a long task to itself, and needs no other thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..contract.ir import Var
from ..contract.sizes import late, rows_in
from ..devices.base import Device
from .ctext.dialects import UNEVEN_THREADS
from .ctext.source import ENDED, Source


def local_shape(var: Var) -> list[Any]:
    """The extents of a rank's part, which may be late."""
    return [
        rows_in(var.split) if var.split and axis == var.axis else late(int, extent)
        for axis, extent in enumerate(var.shape)
    ]


def blocks_for(device: Device, tasks: Any, values: Any) -> Any:
    """For a `Grid.UNEVEN`, whose small blocks spread a few threads over many processors."""

    def count(tasks: int, values: int) -> int:
        return max(1, min(-(-tasks // UNEVEN_THREADS), device.blocks_for(values)))

    return late(count, tasks, values)


@contextmanager
def each_task(source: Source, tasks: Any) -> Iterator[None]:
    source.write(f"if ({ENDED}) return;")
    with (
        source.scope("EACH_BLOCK"),
        source.scope(f"EACH_ROW(int64, task, {source.integer(tasks)})"),
    ):
        yield
