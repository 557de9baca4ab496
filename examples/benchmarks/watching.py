"""What watching costs a solve, and whether the dashboard's figures are true.

python examples/benchmarks/watching.py [--device cuda] [--workers 1] [PROBLEM ...]

A watched solve has a progress bar, and its page and `/metrics` are fetched twice a second. A bare
one has the gauges, samples and reports patched out. They take turns, and the ratio is a median.
"""

import io
import multiprocessing.pool
import re
import statistics
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.request import urlopen

import psutil
from contenders import gpuflow_cg
from dask.utils import parse_bytes
from distributed import Client
from measure import (
    option_parser,
    per_iteration,
    print_rows,
    require_close,
    right_hand_side,
    stopwatch,
)

import gpuflow as gf
from gpuflow_workers.support.lru import LRUCache

CG_PASSES = 10
BARE_TRACES = LRUCache(8)


def strip(is_bare, dask_worker):
    """Takes out of a worker all that serves only to watch it, or puts that back."""
    vars(dask_worker).setdefault("patches", ExitStack()).close()
    if is_bare:
        for name in ("timeline.Sampler.turn", "executor.read_gauges"):
            nothing = patch(f"gpuflow_workers.runtime.{name}", lambda *args: None)
            dask_worker.patches.enter_context(nothing)
        pulse = dask_worker.plugins["gpuflow"]._pulse
        for name, value in {"_runtime": None, "following": lambda *args: ExitStack()}.items():
            dask_worker.patches.enter_context(patch.object(pulse, name, value))


@contextmanager
def bare(client):
    client.run(strip, True)
    with (
        patch("gpuflow.linalg.system.gauge"),
        patch("gpuflow.linalg.trace_cache._traced", BARE_TRACES),
        patch("gpuflow.engine.cluster.backend.ClusterBackend.conclude", lambda *args: None),
    ):
        yield
    client.run(strip, False)


def browse(link, is_open):
    """As an open page does, and as a Prometheus that scrapes as often."""
    while is_open.wait():
        for url in (link, link.removesuffix("gpuflow") + "metrics"):
            urlopen(url).read()
        time.sleep(0.5)


@contextmanager
def watched(client, is_open):
    client.run(strip, False)  # as before a bare solve, Dask's last batches go meanwhile
    is_open.set()
    with gf.progress(file=io.StringIO()):
        yield
    is_open.clear()


def cost(solve, iterations, client, is_open, options):
    ways = {"Bare, ms": lambda: bare(client), "Watched, ms": lambda: watched(client, is_open)}
    times, answers = {name: [] for name in ways}, []
    once = min(stopwatch(solve)(iterations) for _ in range(2))
    repeats = max(options.repeats, int(options.seconds / 2 / once))
    for turn in range(repeats + 1):
        for name in sorted(ways, reverse=turn % 2):
            with ways[name]():
                times[name].append(stopwatch(solve)(iterations))
                if not turn:
                    answers.append(solve(iterations).compute())
    require_close("the watched solve", *answers, 0)
    ratios = [ours / theirs for theirs, ours in zip(*times.values(), strict=True)][1:]
    cells = {name: f"{1e3 * statistics.median(each[1:]):,.0f}" for name, each in times.items()}
    return cells | {"Watched / bare": f"{statistics.median(ratios):.3f}"}


def allocated(device):
    if device != "cuda":
        return psutil.Process().memory_info().rss
    import cupy

    return cupy.get_default_memory_pool().used_bytes()


def truth(solve, iterations, matrix, engine, client):
    """The page during a solve, beside the allocator and beside bytes counted here and timed."""
    solving = multiprocessing.pool.ThreadPool(1).apply_async(solve, [iterations])
    while not solving.ready() and not any(
        job["state"] == "running" and job["iterations"] > iterations / 3
        for job in engine.stats().jobs
    ):
        time.sleep(0.01)
    page = urlopen(engine.dashboard_link).read().decode()
    in_use = sum(client.run(allocated, engine.device).values())
    solving.get()
    memory = sum(map(parse_bytes, re.findall(r"<small>([\d.]+ \w*B) of", page)))
    bandwidth = sum(float(x.replace(",", "")) for x in re.findall(r"([\d.,]+) GB/s", page))
    nbytes = CG_PASSES * 8 * matrix.shape[0]
    nbytes += sum(worker["matrix_bytes"] for worker in engine.stats().values())
    microseconds = per_iteration(solve, 10, iterations, repeats=3)
    return {
        "Page, MiB": f"{memory / 2**20:,.1f}",
        "Allocator, MiB": f"{in_use / 2**20:,.1f}",
        "Page, GB/s": f"{bandwidth:,.1f}",
        "Timed, GB/s": f"{nbytes / microseconds / 1e3:,.1f}",
    }


def main(options):
    with gf.Engine(workers=options.workers, device=options.device) as engine:
        client, spawning = Client.current(), multiprocessing.get_context("spawn")
        is_open = spawning.Event()
        spawning.Process(target=browse, args=(engine.dashboard_link, is_open), daemon=True).start()
        for name in options.problems:
            name, _, iterations = name.partition("@")
            iterations, matrix = int(iterations or 1000), gf.gallery.by_name(name)
            solve = gpuflow_cg(matrix, right_hand_side(matrix))
            row = {"Problem": f"`{name}`", "Iterations": f"{iterations:,}"}
            row |= cost(solve, iterations, client, is_open, options)
            print_rows([row])
            if float(row["Bare, ms"].replace(",", "")) > 700:  # long enough to be looked at
                print_rows(
                    [{"Problem": row["Problem"]} | truth(solve, iterations, matrix, engine, client)]
                )
            del solve, matrix


if __name__ == "__main__":
    parser = option_parser(__doc__)
    default = ["poisson2d:128@300", "poisson2d:2048@8000"]
    parser.add_argument("problems", nargs="*", default=default, help="each with @ITERATIONS")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=5, help="of solving, for each problem")
    parser.add_argument("--repeats", type=int, default=5, help="at least")
    main(parser.parse_args())
