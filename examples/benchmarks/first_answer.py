"""Times the way to an answer, with everything that a solve needs before and after its iterations.

OMP_NUM_THREADS=1 python examples/benchmarks/first_answer.py [PROBLEM ...] [--device cpu]

The first table is `cg(scipy_matrix, b)` from host to host, with kernels cached, beside CuPy.
The second is the first solve of a new process, with empty caches and then with full ones.
On the CPU there is only the second.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import scipy.sparse
from measure import option_parser, print_rows, race, require_solved, right_hand_side

import gpuflow as gf

PROBLEMS = "poisson2d:1024", "diffusion3d:200", "diffusion27:128", "mesh2d:2000000"
FIRST_PROBLEMS = "poisson2d:128", "mesh2d:20000"
"""They take different formats, and so different kernels. Their iterations take no time."""
RTOL = 1e-8
REPEATS = 3

NEW_PROCESS = f"""
import json, sys, time

start = time.perf_counter()
import gpuflow as gf

imported = time.perf_counter()
import numpy as np, scipy.sparse

matrix = scipy.sparse.load_npz(sys.argv[1])
b = np.ones(matrix.shape[0])
loaded = time.perf_counter()
with gf.Engine(device=sys.argv[2]) as engine:
    opened = time.perf_counter()
    x, info = gf.linalg.cg(matrix, b, rtol={RTOL})
    solved = time.perf_counter()
    assert np.linalg.norm(b - matrix @ x) <= 2 * {RTOL} * np.linalg.norm(b)
    compiled = engine.stats()["local"]["kernels_compiled"]
print(json.dumps([imported - start, opened - loaded, solved - opened, compiled]))
"""


def gpuflow_cg(matrix, b):
    return gf.linalg.cg(matrix, b, rtol=RTOL)[0]


def cupy_cg(matrix, b):
    import cupy
    import cupyx.scipy.sparse.linalg

    on_gpu = cupyx.scipy.sparse.csr_matrix(matrix)
    return cupyx.scipy.sparse.linalg.cg(on_gpu, cupy.asarray(b), rtol=RTOL)[0].get()


def on_the_device(matrix, b):
    """The iterations of a solve whose matrix and vectors stay there, and its milliseconds."""
    A, resident = gf.csr(matrix), gf.sync_in(b).persist()
    times, infos = race({"cg": lambda: gf.linalg.cg(A, resident, rtol=RTOL)[1]}, 1)
    return infos["cg"].iterations, times["cg"]


def host_to_host(name):
    """The two take turns. Each has solved once before, so its kernels and memory pools are warm."""
    matrix = gf.gallery.by_name(name).to_scipy()
    b = right_hand_side(matrix)
    solvers = {"CuPy": partial(cupy_cg, matrix, b), "gpuflow": partial(gpuflow_cg, matrix, b)}
    times, answers = race(solvers, REPEATS)
    for who, x in answers.items():
        require_solved(who, matrix, x, b, RTOL)
    theirs, ours = times.values()
    iterations, iterating = on_the_device(matrix, b)
    return {
        "Host to host, ms": f"`{name}`",
        "iterations": f"{iterations:,}",
        "CuPy": f"{theirs:,.0f}",
        "gpuflow": f"{ours:,.0f}",
        "of that, iterating": f"{iterating:,.0f}",
        "ratio": f"{theirs / ours:.2f}",
    }


def new_process(folder, device):
    """Every cache of kernels is in `folder`, or is off."""
    caches = {
        "DASK_GPUFLOW__CACHE_DIRECTORY": str(folder / "gpuflow"),
        "CUPY_CACHE_DIR": str(folder / "cupy"),
        "CUDA_CACHE_DISABLE": "1",
    }
    command = [sys.executable, "-c", NEW_PROCESS, str(folder / "matrix.npz"), device]
    return json.loads(subprocess.check_output(command, env=os.environ | caches))


def first_solve(name, device):
    """Compilation is what the cold solve takes longer than the warm one."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        scipy.sparse.save_npz(folder / "matrix.npz", gf.gallery.by_name(name).to_scipy())
        *_, cold, kernels = new_process(folder, device)
        importing, opening, warm, compiled_again = new_process(folder, device)
    assert not compiled_again
    return {
        "New process, s": f"`{name}`",
        "`import gpuflow`": f"{importing:.2f}",
        "opening the device": f"{opening:.2f}",
        "first solve, cold": f"{cold:.2f}",
        "first solve, warm": f"{warm:.2f}",
        "compilation": f"{cold - warm:.2f}",
        "kernels": kernels,
    }


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with gf.Engine(device=options.device) as engine:
        if engine.device == "cuda":
            print_rows(map(host_to_host, options.problems))
        print_rows(first_solve(name, engine.device) for name in FIRST_PROBLEMS)
