"""`dask scheduler --preload gpuflow.dashboard.preload` adds the tab and metrics at once."""

from typing import Any

from .monitor import Monitor


def dask_setup(scheduler: Any) -> None:
    scheduler.add_plugin(Monitor(), idempotent=True)
