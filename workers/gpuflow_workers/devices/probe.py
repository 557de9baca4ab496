"""Finds out what this machine can run."""

import ctypes
import os
import socket
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from ..contract.errors import Error
from ..support.host_memory import memory_limit
from . import WORKERS_GPU
from .compilers import c_compiler

DRIVER = "libcuda.so.1"
SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Abilities:
    """Each `no_...` is the reason that something is missing, or empty if it is there."""

    no_cuda: str
    no_compiler: str
    no_nccl: str
    has_gpu: bool
    """Whether the driver offers a GPU, with or without CuPy."""
    gpu: tuple[str, str] | None
    """The host and the bus address by which NCCL tells devices apart."""
    host: str
    memory: int
    """The host's memory, or the limit of the container or the job that the worker runs in."""
    shared_memory: tuple[int, int] | None
    """The file system of shared memory and the user. On one host, equal ones can share a file."""
    gpu_uuid: str = ""
    """MIG instances of one GPU have its bus address, but each has its own UUID and memory."""
    nccl_version: int = 0
    nccl_on_loopback: bool = False
    container: str = ""
    """The container's name, if `memory` is its limit. Each container has its own limit."""


@cache
def why_no_cuda() -> str:
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed: install gpuflow with its cu12 or cu13 extra"
    try:
        return "" if cupy.cuda.runtime.getDeviceCount() else "no GPU is visible"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"no GPU is usable ({error})"


def gpu_count() -> int:
    if why_no_cuda():
        return 0
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def visible_gpus() -> list[str]:
    """The GPUs that can each serve a worker, by their names in CUDA_VISIBLE_DEVICES.

    CUDA ignores all after an invalid name, and does not show one process every MIG instance.
    """
    count, listed = gpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(count)))
    return names if count and all(name.startswith("MIG-") for name in names) else names[:count]


def driver_has_gpu() -> bool:
    """Asks the driver, which unlike /dev heeds CUDA_VISIBLE_DEVICES and a job's limits."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def why_no_compiler() -> str:
    try:
        c_compiler()
    except Error as error:
        return str(error)
    return ""


def why_no_nccl() -> str:
    if why_no_cuda():
        return "it needs a GPU"
    with warnings.catch_warnings(action="ignore"):
        from cupy.cuda import nccl
    return "" if nccl.available else "NCCL is not installed: it comes with the cu12 and cu13 extras"


def nccl_version() -> int:
    """NCCL's version, or 0 where it is missing."""
    if why_no_nccl():
        return 0
    from cupy.cuda import nccl

    return nccl.get_version()


def abilities() -> Abilities:
    """What this process can run as a worker."""
    gpu, uuid = None, ""
    if not why_no_cuda():
        import cupy

        host = os.environ.get("NCCL_HOSTID", f"{socket.gethostname()} {_host()}")
        gpu, uuid = (host, cupy.cuda.Device(WORKERS_GPU).pci_bus_id), _uuid(WORKERS_GPU)
    shared = (
        (os.stat(SHARED_MEMORY).st_dev, os.geteuid()) if os.access(SHARED_MEMORY, os.W_OK) else None
    )
    return Abilities(
        no_cuda=why_no_cuda(),
        no_compiler=why_no_compiler(),
        no_nccl=why_no_nccl(),
        has_gpu=gpu is not None or driver_has_gpu(),
        gpu=gpu,
        host=_host(),
        memory=memory_limit(),
        shared_memory=shared,
        gpu_uuid=uuid,
        nccl_version=nccl_version(),
        nccl_on_loopback=os.environ.get("NCCL_SOCKET_IFNAME") in ("lo", "=lo"),
        container=socket.gethostname() if memory_limit() < psutil.virtual_memory().total else "",
    )


def _uuid(gpu: int) -> str:
    """The GPU's UUID. Only the second version of the driver's call tells MIG instances apart."""
    driver, handle, uuid = ctypes.CDLL(DRIVER), ctypes.c_int(), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(handle), gpu)
    driver.cuDeviceGetUuid_v2(uuid, handle)
    return uuid.raw.hex()


def _host() -> str:
    """An id for this machine. Host names differ between containers, and clones may share one."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()
