"""This process's own device, for the parts that are used without an engine."""

from functools import cache
from typing import Any

from ..contract.errors import Error, InputError
from ..contract.metrics import Metrics
from ..support.settings import setting
from . import open_device
from .base import Device
from .probe import why_no_cuda


def local_device(device: str | Device) -> Device:
    """The device of this name, where "cuda" is CuPy's current one. A `Device` is returned as is."""
    if isinstance(device, Device):
        return device
    if device == "auto":
        configured = setting("gpuflow.device")
        device = (
            "cuda"
            if configured == "cuda" or (configured == "auto" and not why_no_cuda())
            else "cpu"
        )
    if device == "cpu":
        return _opened(device, setting("gpuflow.cpu.threads"), setting("gpuflow.cpu.slice-height"))
    if device != "cuda":
        raise InputError(f"device must be one of auto, cuda, cpu, not {device!r}")
    if reason := why_no_cuda():
        raise Error(f"cannot use the cuda device: {reason}")
    import cupy

    return _opened(device, 1, cupy.cuda.runtime.getDevice())


@cache
def _opened(kind: str, threads: int, variant: Any) -> Device:
    """Opens a device once, because CuPy keeps freed memory apart for each stream."""
    return open_device(kind, threads, Metrics())
