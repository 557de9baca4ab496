"""The devices: each allocates, copies, compiles, launches and replays."""

from ..metrics import Metrics
from .base import Device


def open_device(kind: str, threads: int, metrics: Metrics) -> Device:
    """Imports are late, so that a machine without a GPU never loads CuPy."""
    if kind == "cuda":
        from .cuda import CUDADevice

        return CUDADevice(metrics)
    from .cpu import CPUDevice

    return CPUDevice(metrics, threads)
