"""Show the devices, the compiler and the versions, and what is missing."""

import argparse
import json
import platform
import shlex
from importlib import metadata

from dask.system import CPU_COUNT

from gpuflow_workers import __version__
from gpuflow_workers.devices import probe
from gpuflow_workers.devices.compilers import c_compiler
from gpuflow_workers.devices.kernel_cache import cache_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    facts = {
        "gpuflow": __version__,
        "python": platform.python_version(),
        **{name: _version(name) for name in ("numpy", "scipy", "dask", "distributed", "dask-cuda")},
        "cpu": _cpu(),
        **_cuda(),
        "kernel cache": str(cache_directory()),
    }
    lines = (f"{name:<13} {fact}" for name, fact in facts.items())
    print(json.dumps(facts) if arguments.json else "\n".join(lines))
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing: it comes with the cu12 and cu13 extras"


def _cpu() -> str:
    if reason := probe.why_no_compiler():
        return f"missing: {reason}"
    compiler = c_compiler()
    threads = f"{CPU_COUNT} threads" if "-fopenmp" in compiler.flags else "1 thread (no OpenMP)"
    return f"{threads}, compiler {shlex.join(compiler.command)} {compiler.version}"


def _cuda() -> dict[str, str]:
    if reason := probe.why_no_cuda():
        return {"cuda": f"missing: {reason}"}
    import cupy

    runtime = cupy.cuda.runtime
    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    facts = {"cuda": f"CuPy {cupy.__version__}, NVRTC {nvrtc}, driver {runtime.driverGetVersion()}"}
    for index in range(probe.gpu_count()):
        gpu = runtime.getDeviceProperties(index)
        memory, target = gpu["totalGlobalMem"] / 2**30, f"sm_{gpu['major']}{gpu['minor']}"
        facts[f"gpu {index}"] = f"{gpu['name'].decode()}, {memory:.0f} GiB, {target}"
    reason = probe.why_no_nccl()
    return facts | {"nccl": f"missing: {reason}" if reason else str(cupy.cuda.nccl.get_version())}
