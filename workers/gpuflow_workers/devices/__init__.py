"""The devices: each allocates, copies, compiles, launches and replays."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..contract.metrics import Metrics
from .base import Device

WORKERS_GPU = 0
"""dask-cuda lets a worker see every GPU of its host, with its own first."""


def open_device(kind: str, threads: int, metrics: Metrics) -> Device:
    """Opens a device. The imports are late, so that a machine without a GPU never loads CuPy."""
    if kind == "cuda":
        from .cuda import CUDADevice

        return CUDADevice(metrics)
    from .cpu import CPUDevice

    return CPUDevice(metrics, threads)


def workers_device(kind: str) -> AbstractContextManager[Any]:
    """Selects a worker's GPU, since an earlier task may have left its thread on another."""
    if kind == "cuda":
        import cupy

        return cupy.cuda.Device(WORKERS_GPU)
    return nullcontext()
