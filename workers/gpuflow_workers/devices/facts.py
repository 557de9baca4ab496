"""This process's versions and devices in words, for `gpuflow info`."""

import platform
import shlex
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from .. import __version__
from ..support.settings import setting
from . import WORKERS_GPU, probe
from .compilers import c_compiler

_PACKAGES = ("numpy", "scipy", "dask", "distributed", "dask-cuda")


def facts(threads: int, gpus: Iterable[int]) -> dict[str, str]:
    return {
        "gpuflow": __version__,
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        "cpu": _cpu(threads),
        **_cuda(gpus),
        "kernel cache": str(setting("gpuflow.cache-directory")),
    }


def worker_facts(dask_worker: Any) -> dict[str, str]:
    return facts(dask_worker.state.nthreads, gpus=[WORKERS_GPU])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing: it comes with the cu12 and cu13 extras"


def _cpu(threads: int) -> str:
    if reason := probe.why_no_compiler():
        return f"missing: {reason}"
    compiler = c_compiler()
    return f"{threads} thread(s), compiler {shlex.join(compiler.command)} {compiler.version}"


def _cuda(gpus: Iterable[int]) -> dict[str, str]:
    if reason := probe.why_no_cuda():
        return {"cuda": f"missing: {reason}"}
    import cupy

    runtime = cupy.cuda.runtime
    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    found = {"cuda": f"CuPy {cupy.__version__}, NVRTC {nvrtc}, driver {runtime.driverGetVersion()}"}
    for index in gpus:
        gpu = runtime.getDeviceProperties(index)
        memory, target = gpu["totalGlobalMem"] / 2**30, f"sm_{gpu['major']}{gpu['minor']}"
        found[f"gpu {index}"] = f"{gpu['name'].decode()}, {memory:.0f} GiB, {target}"
    reason = probe.why_no_nccl()
    return found | {"nccl": f"missing: {reason}" if reason else str(probe.nccl_version())}
