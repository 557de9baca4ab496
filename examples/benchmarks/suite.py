"""The benchmarks that all.py runs, and what each needs."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PACKAGES = {
    "dask_cuda": "dask-cuda",
    "graphblas": "python-graphblas",
    "jax": "jax",
    "pyamg": "pyamg",
    "skfem": "scikit-fem",
}
"""What to install, by the name that is imported."""


class Machine(NamedTuple):
    gpus: int
    cores: int
    gigabytes: float


class Benchmark(NamedTuple):
    """A word such as `{petsc}` in a command stands for what the user gives with `--petsc`."""

    name: str
    command: str
    full: str = ""
    """The further arguments of the full form."""
    quick: str = ""
    env: dict[str, str] = ONE_THREAD
    gpus: int = 0
    cores: int = 1
    gigabytes: float = 4
    """Of the host's memory, roughly, for the full form."""
    modules: tuple[str, ...] = ()

    @property
    def device(self):
        return "cuda" if self.gpus else "cpu"

    def words(self, quick):
        return shlex.split(f"{self.command} {self.quick if quick else self.full}")

    def lacks(self, machine, quick, given):
        """What it needs and does not have. `given` has the user's paths, by option."""
        if self.gpus > machine.gpus:
            yield "a GPU" if self.gpus == 1 else f"{self.gpus} GPUs"
        if self.cores > machine.cores:
            yield f"{self.cores} cores"
        if self.gigabytes > machine.gigabytes and not quick:
            yield f"{self.gigabytes} GB of memory"
        yield from (PACKAGES[module] for module in self.modules if not find_spec(module))
        for option, paths in given.items():
            if f"{{{option}}}" in self.words(quick) and not paths:
                yield f"`--{option}`"

    def arguments(self, quick, given):
        script, *words = self.words(quick)
        filled = {f"{{{option}}}": paths for option, paths in given.items()}
        rest = [str(each) for word in words for each in filled.get(word, [word])]
        return [sys.executable, str(Path(__file__).parent / script), *rest]


def on_gpu(name, command, gpus=1, **details):
    return Benchmark(name, command, gpus=gpus, **details)


DASK_CUDA = ("dask_cuda",)

BENCHMARKS = [
    # One GPU
    on_gpu(
        "multigrid-cuda",
        "multigrid.py cuda",
        full="--no-cupy",
        quick="poisson2d:1500 convection:64 --no-cupy",
        gigabytes=24,
    ),
    on_gpu("multigrid-dask-cuda", "multigrid.py cluster", quick="poisson2d:700", modules=DASK_CUDA),
    on_gpu("multigrid-first-cuda", "multigrid.py first", quick="poisson2d:700"),
    on_gpu(
        "flows-cuda",
        "flows.py",
        quick="--unknowns 5e4 --limit 1 --host-limit 3",
        gigabytes=32,
        modules=("skfem",),
    ),
    on_gpu("solvers-cuda", "solvers.py", quick="--quick", gigabytes=8),
    on_gpu(
        "first-answer-cuda", "first_answer.py --device cuda", quick="poisson2d:1024", gigabytes=8
    ),
    on_gpu("overhead-cuda", "overhead.py --device cuda"),
    on_gpu("graphs-cuda", "graphs.py cuda", quick="rmat:18 grid:300", gigabytes=16),
    on_gpu("algebra-cuda", "algebra.py cuda", quick="poisson2d:700", gigabytes=16),
    on_gpu(
        "iteration-cuda",
        "gpu.py",
        quick="poisson2d:1024 rmat:18",
        gigabytes=24,
        modules=("jax", "dask_cuda"),
    ),
    on_gpu("formats-cuda", "formats.py", quick="bricks:24 bordered:200000", gigabytes=8),
    on_gpu("public-matrices-cuda", "formats.py {data}"),
    on_gpu(
        "loops-cuda",
        "loops.py cuda",
        quick="Sine-Gordon Softmax Jacobi --scale 0.1",
        gigabytes=16,
        modules=("jax",),
    ),
    on_gpu("values-cuda", "values.py", quick="mesh2d:200000"),
    on_gpu("parts-cuda", "parts.py", quick="--scale 0.0625", gigabytes=16),
    on_gpu("sync-points-cuda", "sync_points.py --device cuda --workers 1", modules=DASK_CUDA),
    on_gpu(
        "faults-cuda",
        "faults.py checkpoints rounds --device cuda --workers 1 --size 1024",
        full="--seconds 1.5",
        quick="--seconds 0.5 --quick",
        modules=DASK_CUDA,
    ),
    on_gpu(
        "watching-cuda",
        "watching.py --device cuda",
        full="poisson2d:2048@8000 poisson2d:1024@3000 poisson2d:128@300",
        quick="poisson2d:2048@8000 --seconds 1 --repeats 1",
        modules=DASK_CUDA,
    ),
    # As many GPUs as there are
    on_gpu(
        "scaling-cuda",
        "scaling.py --device cuda",
        quick="diffusion3d:100 --repeats 1 --model-side 200",
        gigabytes=8,
        modules=DASK_CUDA,
    ),
    on_gpu(
        "scaling-large-cuda",
        "scaling.py --device cuda --no-model",
        full="diffusion3d:400",
        quick="diffusion3d:200 --repeats 1",
        gpus=2,
        gigabytes=32,
        modules=DASK_CUDA,
    ),
    on_gpu(
        "scaling-weak-cuda",
        "scaling.py --device cuda --no-model",
        full="--weak 8e6",
        quick="--weak 1e6 --repeats 1",
        gpus=2,
        gigabytes=32,
        modules=DASK_CUDA,
    ),
    # The CPU, in one process
    Benchmark("multigrid-cpu", "multigrid.py cpu", quick="poisson2d:300", modules=("pyamg",)),
    Benchmark("first-answer-cpu", "first_answer.py --device cpu"),
    Benchmark("overhead-cpu", "overhead.py --device cpu"),
    Benchmark(
        "graphs-cpu", "graphs.py cpu", quick="rmat:16 grid:200", modules=("graphblas",), env={}
    ),
    Benchmark("algebra-cpu", "algebra.py cpu", quick="poisson2d:300"),
    Benchmark("loops-cpu", "loops.py cpu", quick="'times 8' LOBPCG '256 x 256'"),
    Benchmark("iteration-cpu", "cpu.py", quick="poisson2d:512", gigabytes=8),
    Benchmark("planning-cpu", "planning.py --device cpu"),
    # CPU workers
    Benchmark(
        "multigrid-petsc", "multigrid.py --petsc {petsc} petsc", quick="poisson2d:300", cores=2
    ),
    Benchmark(
        "multigrid-workers",
        "multigrid.py workers",
        quick="diffusion3d:48",
        cores=8,
        gigabytes=8,
    ),
    Benchmark(
        "algebra-workers",
        "algebra.py workers",
        full="diffusion3d:100",
        quick="diffusion3d:40",
        cores=8,
        gigabytes=8,
    ),
    Benchmark("crowded-workers", "crowded.py", quick="poisson2d:256", cores=2),
    Benchmark(
        "iteration-petsc",
        "peers.py --petsc {petsc} --no-dask",
        quick="--petsc-problem diffusion3d:48 --repeats 1",
        cores=2,
        gigabytes=8,
    ),
    Benchmark("iteration-dask", "peers.py", quick="--iterations 10 --repeats 1", cores=2),
    Benchmark(
        "scaling-workers",
        "scaling.py --device cpu",
        quick="diffusion3d:64 --workers 1 2 --repeats 1 --stream-mib 512",
        cores=2,
        gigabytes=8,
    ),
    Benchmark(
        "scaling-weak-workers",
        "scaling.py --device cpu",
        full="--weak 1e6",
        quick="--weak 2e5 --workers 1 2 --repeats 1 --stream-mib 512",
        cores=2,
        gigabytes=8,
    ),
    Benchmark("large-workers", "large.py", quick="64 --workers 2", gigabytes=8),
    Benchmark(
        "huge-workers",
        "large.py --workers 16",
        full="poisson2d:21000",
        quick="poisson2d:2000",
        cores=16,
        gigabytes=64,
    ),
    Benchmark("pipeline-workers", "pipeline.py", quick="4e6", gigabytes=20),
    Benchmark(
        "relabel-workers", "relabel.py", full="mesh2d:1000000", quick="mesh2d:100000", cores=2
    ),
    Benchmark("sync-points-workers", "sync_points.py", quick="--workers 2"),
    Benchmark("reductions-workers", "reductions.py", quick="poisson2d:256 --rounds 1", cores=2),
    Benchmark(
        "faults-workers",
        "faults.py checkpoints backups delays rounds steps",
        quick="--size 512 --seconds 0.5 --quick",
        cores=2,
    ),
    Benchmark(
        "large-state-workers",
        "faults.py state --workers 4",
        quick="--bytes 2e8 --quick",
        gigabytes=20,
    ),
    Benchmark(
        "watching-workers",
        "watching.py",
        full="poisson2d:512@300 poisson2d:128@300",
        quick="poisson2d:512@1500 --seconds 1 --repeats 1",
        env={"DASK_GPUFLOW__CPU__THREADS": "1"},
    ),
]
