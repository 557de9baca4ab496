"""Times a CG iteration on one problem as workers are added, and checks that the answers agree.

python examples/benchmarks/scaling.py [PROBLEM] --device cpu [--workers 1 2 4 8 16]
python examples/benchmarks/scaling.py [PROBLEM] --device cuda

With --weak ROWS, each worker has about that many rows of a cube of the stencil.
CPU workers are set beside the memory's bandwidth. GPUs are followed by a model of more of them.

CG's achieved bandwidth counts the prepared matrix and ten passes over a vector. The stream is `a +=
b * c + d` on as many processes, at the best of 8. In weak scaling, the efficiency is each worker's
rows a second, against those of one worker alone.

Leave cores for Dask's own threads. Each worker's event loop takes about 7% of one, and the client,
the scheduler and the nannies take some more.
"""

from contextlib import contextmanager
from typing import NamedTuple

import bandwidth
from dask.system import CPU_COUNT
from gpu_model import print_model
from measure import option_parser, print_rows, require_close
from on_workers import System, cpu_workers, total

import gpuflow as gf
from gpuflow_workers.devices.probe import gpu_count

VECTOR_PASSES = 10
CHECKED_ITERATIONS = 10


class Result(NamedTuple):
    microseconds: float
    bytes_moved: int
    rows: int
    residual: float
    energy: float


@contextmanager
def open_engine(device, workers):
    if device == "cuda":
        with gf.Engine(workers=workers, device=device) as engine:
            yield engine
    else:
        with cpu_workers(workers) as client, gf.Engine(client, device=device) as engine:
            yield engine


def time_cg(problem, device, workers, repeats):
    with open_engine(device, workers) as engine:
        system = System(problem)
        answer = system.check(*system.solve(CHECKED_ITERATIONS))
        bytes_moved = total(engine, "matrix_bytes") + VECTOR_PASSES * 8 * system.rows
        return Result(system.microseconds(system.solve, repeats), bytes_moved, system.rows, *answer)


def worker_counts(device, asked):
    """Those asked for, or else the powers of two up to the cores or GPUs present, and all."""
    present = gpu_count() if device == "cuda" else CPU_COUNT
    print(f"{present} GPU(s)" if device == "cuda" else f"{present} cores, one thread a worker")
    if asked and max(asked) > present:
        print(f"More than {present} workers take turns, so their times show nothing of scaling.")
    return sorted(set(asked or [present, *(2**k for k in range(present.bit_length()))]))


def rows(counts, options):
    results = []
    for workers in counts:
        problem = options.problem
        if options.weak:
            problem = f"{problem.partition(':')[0]}:{round((options.weak * workers) ** (1 / 3))}"
        results.append(time_cg(problem, options.device, workers, options.repeats))
        first, result = results[0], results[-1]
        if not options.weak:
            require_close(f"the residual on {workers} workers", result.residual, first.residual)
            require_close(f"the energy on {workers} workers", result.energy, first.energy)
        speed_up = first.microseconds / result.microseconds * result.rows / first.rows
        achieved = result.bytes_moved / result.microseconds * 1e6
        row = {
            "Workers": workers,
            "Problem": f"`{problem}`",
            "Microseconds": f"{result.microseconds:,.0f}",
            "Speed-up": f"{speed_up:.2f}",
            "Efficiency": f"{speed_up * counts[0] / workers:.0%}",
            "Achieved GB/s": f"{achieved / 1e9:,.1f}",
        }
        if options.device == "cpu":
            stream = bandwidth.stream_bandwidth(workers, options.stream_mib)
            row |= {"Stream GB/s": f"{stream / 1e9:,.1f}", "Share": f"{achieved / stream:.0%}"}
        yield row


def print_scaling(options):
    counts = worker_counts(options.device, options.workers)
    print("\nMeasured: a CG iteration, float64. The speed-up is in rows a second.")
    print_rows(rows(counts, options))
    print(f"Achieved counts the prepared matrix and {VECTOR_PASSES} passes over a vector.")
    if options.device == "cpu":
        print(f"Stream is {bandwidth.KERNEL}, on {options.stream_mib} MiB over as many processes.")


def main():
    parser = option_parser(__doc__)
    parser.add_argument("problem", nargs="?", default="diffusion3d:200")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--workers", type=int, nargs="+", help="default: 1 2 4 ... all present")
    parser.add_argument("--weak", type=float, metavar="ROWS", help="for a 3-D stencil")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--stream-mib", type=int, default=2048, help="far more than the caches")
    parser.add_argument("--no-model", dest="model", action="store_false", help="only measure")
    parser.add_argument("--model-side", type=int, default=400, help="of the modelled diffusion3d")
    options = parser.parse_args()
    print_scaling(options)
    if options.model and options.device == "cuda":
        print_model(options.model_side, options.repeats)


if __name__ == "__main__":
    main()
