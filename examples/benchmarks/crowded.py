"""Times CG on the CPU beside processes that keep cores busy, with threads and with workers.

python examples/benchmarks/crowded.py [PROBLEM ...]

All of it is held to two cores. Beside one busy process, two threads or workers are due 4/3 of a
core, and beside two, one core: so in proportion they take 1.5 and 2 times as long.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import dask.config
from measure import microseconds, named_problems, print_rows, span_lasting, stopwatch
from on_workers import System, cpu_workers

import gpuflow as gf

CORES, REPEATS, RUN_SECONDS = 2, 5, 0.15


@contextmanager
def busy_processes(count):
    """Each also ends by itself if this process is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        time.sleep(0.1)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def row(title, name):
    """The loads take turns, so noise falls on all alike. Each has its median run."""
    system = System(name)
    system.check(*system.solve(20))
    seconds = stopwatch(system.solve)
    _, iterations = span_lasting(system.solve, RUN_SECONDS, system.rows // 20)
    times = [[], [], []]
    for _ in range(REPEATS):
        for count, own in enumerate(times):
            with busy_processes(count):
                own.append(1e6 * seconds(iterations) / iterations)
    idle, *crowded = (sorted(own)[REPEATS // 2] for own in times)
    cells = {f"Beside {k} busy": f"{t / idle:.1f}x" for k, t in enumerate(crowded, 1)}
    return {"Problem": f"`{name}`", "On": title, "Idle, us": microseconds(idle), **cells}


def rows(names):
    with dask.config.set({"gpuflow.cpu.threads": CORES}), gf.Engine(device="cpu"):
        yield from (row(f"{CORES} threads", name) for name in names)
    with cpu_workers(CORES) as client, gf.Engine(client, device="cpu"):
        yield from (row(f"{CORES} workers", name) for name in names)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    print_rows(rows(named_problems(__doc__, ["poisson2d:256", "poisson2d:1024"])))
