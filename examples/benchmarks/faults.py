"""What outliving a worker costs, how soon a fault ends a wait, and whether anything grows.

python examples/benchmarks/faults.py [PART ...] [--workers 2] [--quick]

`checkpoints` runs a heat loop. `backups` runs a Python loop that leaves a vector on the devices at
each sync point. Both give medians of 3. A round of `rounds` builds a matrix of 65,536 rows, solves
with it and drops it. Its device memory is CuPy's pool. What grows on the host is Dask's own: its
profiler's last hour, and a few kilobytes for every gang's tasks.
"""

import multiprocessing
import os
import signal
import statistics
import threading
import time
import warnings
from contextlib import suppress
from functools import partial

import dask.config
import numpy as np
import psutil
from distributed import Client
from measure import (
    option_parser,
    peak_rss,
    print_rows,
    require_close,
    require_solved,
    right_hand_side,
    span_lasting,
    timed,
)
from on_workers import total

import gpuflow as gf


def heat(A, steps):
    return gf.loop(lambda u: u - 0.1 * (A @ u), gf.random(A.shape[0], 0), steps=steps)


def checkpoints(client, options):
    """The settings take turns, each with an engine of its own."""
    settings = {
        "none": {"gpuflow.retries": 0},
        "every 30 s": {},
        "as often as allowed": {"gpuflow.checkpoint-interval": "10 ms"},
    }
    times, counts, steps, expected = {name: [] for name in settings}, {}, 0, None
    for name in [*settings] * (1 if options.quick else 3):
        with dask.config.set(settings[name]), gf.Engine(client, device=options.device) as engine:
            A = gf.gallery.poisson2d(options.size)

            def run(steps, A=A):
                return heat(A, steps).persist()

            run(10)
            steps = steps or span_lasting(run, options.seconds, 10**9)[1]
            before = total(engine, "checkpoints")
            seconds, x = timed(partial(run, steps))
            times[name].append(seconds)
            counts[name] = (total(engine, "checkpoints") - before) // engine.workers
            expected = x.compute() if expected is None else expected
            require_close(name, x.compute(), expected, 0)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print_rows(
        [
            {
                "Checkpoints": name,
                "Taken": counts[name],
                "Seconds": f"{seconds:.2f}",
                "Against none": f"{seconds / medians['none']:.3f}",
            }
            for name, seconds in medians.items()
        ]
    )


def backups(client, options):
    """A Python loop that leaves each result on the devices. The settings take turns."""
    rows = []
    for steps in (50,) if options.quick else (2, 50, 2000):
        times, saved, ends = {0: [], 3: []}, 0, {}
        for retries in [*times] * (1 if options.quick else 3):
            with (
                dask.config.set({"gpuflow.retries": retries}),
                gf.Engine(client, device=options.device) as engine,
            ):
                u = heat(A := gf.gallery.poisson2d(1024), 1).persist()
                before, start = total(engine, "bytes_saved"), time.perf_counter()
                for _ in range((1600 if options.quick else 16_000) // (steps + 14)):
                    u = gf.loop(lambda u, A=A: u - 0.1 * (A @ u), u, steps=steps).persist()
                times[retries].append(time.perf_counter() - start)
                saved = (total(engine, "bytes_saved") - before) // (8 * len(u))
                ends[retries] = u.compute()
        require_close("the loop", ends[3], ends[0], 0)
        bare, safe = map(statistics.median, times.values())
        cells = {"Seconds, unprotected": bare, "Protected": safe, "Ratio": safe / bare}
        counts = {"Steps a sync point": steps, "Backups": saved}
        rows.append(counts | {k: f"{x:.3f}" for k, x in cells.items()})
    print_rows(rows)


def state(client, options):
    """A worker is killed once a loop with a large state has taken a checkpoint."""

    def kill_after_a_checkpoint():
        while total(engine, "checkpoints") < before + engine.workers:
            time.sleep(0.1)
        time.sleep(1)
        os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)

    length, steps = int(options.bytes) // 8, 400
    with (
        dask.config.set({"gpuflow.checkpoint-interval": "0.5 s" if options.quick else "5 s"}),
        gf.Engine(client, device=options.device) as engine,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        before, start = total(engine, "checkpoints"), time.perf_counter()
        threading.Thread(target=kill_after_a_checkpoint, daemon=True).start()
        end = gf.loop(lambda u: u + 1, gf.arange(length), steps=steps)
        ends = gf.sync_out(end.min(), end.max(), end.sum())
    right = steps, steps + length - 1, length * steps + length * (length - 1) // 2
    if ends != right or "from a checkpoint" not in str([w.message for w in caught]):
        raise SystemExit(f"the loop gave {ends}, with {[str(w.message) for w in caught]}")
    cells = {"Seconds": time.perf_counter() - start, "Client MB": peak_rss() / 1e6}
    print_rows([{"State GB": options.bytes / 1e9} | {k: f"{x:.0f}" for k, x in cells.items()}])


def run_as_client(address, security, device):
    with gf.Engine(Client(address, security=security), device=device):
        heat(gf.gallery.poisson2d(256), 10**15).compute()


def delays(client, options):
    """From a fault in an endless loop. Each figure is the longest of five."""

    def once_iterating(engine, act):
        before, acted = total(engine, "iterations"), []

        def wait():
            while total(engine, "iterations") < before + 10:
                time.sleep(0.05)
            acted.append(time.perf_counter())
            act()

        threading.Thread(target=wait).start()
        return acted

    def until_free(acted):
        while not acted:
            time.sleep(0.001)
        assert float(gf.arange(2000).sum()) == 1999000
        return time.perf_counter() - acted[0]

    def kill():
        os.kill(pid, signal.SIGKILL)

    def interrupt(engine, A):
        acted = once_iterating(engine, lambda: os.kill(os.getpid(), signal.SIGINT))
        with suppress(KeyboardInterrupt):
            heat(A, 10**15).compute()
        return until_free(acted)

    def cancel(engine, A):
        acted = once_iterating(engine, lambda: future.cancel())
        future = gf.sync_out(heat(A, 10**15), wait=False)
        return until_free(acted)

    def dead_client(engine, A):
        args = client.scheduler.address, client.security, options.device
        other = multiprocessing.get_context("spawn").Process(target=run_as_client, args=args)
        acted = once_iterating(engine, other.kill)
        other.start()
        return until_free(acted)

    def recovery(engine, A):
        acted = once_iterating(engine, kill)
        future = gf.sync_out(heat(A, 10**15), wait=False)
        while not (
            acted and address not in engine.stats() and total(engine, "matrix_builds") > builds
        ):
            time.sleep(0.01)
        resumed = once_iterating(engine, future.cancel)
        until_free(resumed)
        return resumed[0] - acted[0]

    rows = []
    for event, measure in {
        "Ctrl-C, until the next gang has run": interrupt,
        "`cancel()`, the same": cancel,
        "A killed client, the same": dead_client,
        "A killed worker, until the loop runs again": recovery,
    }.items():
        taken = []
        for _ in range(1 if options.quick else 5):
            client.wait_for_workers(options.workers)
            with gf.Engine(client, device=options.device) as engine:
                address, pid = max(client.run(os.getpid).items())
                heat(A := gf.gallery.poisson2d(256), 1).persist()
                float(gf.arange(2000).sum())
                builds = total(engine, "matrix_builds") - engine.stats()[address]["matrix_builds"]
                with warnings.catch_warnings(action="ignore"):
                    taken.append(measure(engine, A))
        rows.append({"Event": event, "Seconds": f"{max(taken):.2f}"})
    print_rows(rows)


def used_bytes(device):
    """This process's, on the host and the device."""
    if device != "cuda":
        return psutil.Process().memory_info().rss, 0
    import cupy

    return psutil.Process().memory_info().rss, cupy.get_default_memory_pool().total_bytes()


def rounds(client, options):
    """Each builds a matrix of 65,536 rows from the host, solves with it, and drops it."""
    rows, last = [], 20 if options.quick else 200
    with gf.Engine(client, device=options.device):
        host = gf.gallery.poisson2d(256).to_scipy()
        b = right_hand_side(host)
        for number in range(1, last + 1):
            scaled = host * number
            x, _ = gf.linalg.cg(gf.csr(scaled), b, rtol=1e-8, M="jacobi")
            require_solved("gpuflow", scaled, x, b)
            if number in (last // 10, last // 2, last):
                hosts, devices = zip(*client.run(used_bytes, options.device).values(), strict=True)
                used = {
                    "Client": used_bytes("cpu")[0],
                    "Workers": sum(hosts),
                    "Devices": sum(devices),
                }
                rows.append({"MiB at round": number} | {k: n >> 20 for k, n in used.items()})
    print_rows(rows)


def steps(client, options):
    """A Python loop with a sync point in each step."""

    def per_step(A, count):
        u, start = gf.sync_in(np.ones(A.shape[0])), time.perf_counter()
        for _ in range(count):
            u = u - 1e-4 * (A @ u)
            size = float(u @ u)
        seconds = time.perf_counter() - start
        expected = gf.loop(lambda u: u - 1e-4 * (A @ u), np.ones(A.shape[0]), steps=count)
        require_close("the plain loop", size, float(expected @ expected))
        return 1e3 * seconds / count

    with gf.Engine(client, device=options.device):
        A = gf.gallery.poisson2d(64)
        short = [per_step(A, 100) for _ in range(3)][1:]
        long = per_step(A, many := 1000 if options.quick else 10_000)
        short = statistics.median([*short, *(per_step(A, 100) for _ in range(3))])
    cells = {"100 steps": short, f"{many:,} steps": long, "Ratio": long / short}
    print_rows([{"ms a step": "plain loop"} | {k: f"{x:.2f}" for k, x in cells.items()}])


if __name__ == "__main__":
    parser = option_parser(__doc__, checkpoints, backups, state, delays, rounds, steps)
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps, and no repeats")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2, help="0 is this process, for steps")
    parser.add_argument("--size", type=int, default=2048, help="of the grid, for checkpoints")
    parser.add_argument("--seconds", type=float, default=35, help="of a run, for checkpoints")
    parser.add_argument("--bytes", type=float, default=4e9, help="of the loop, for state")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with gf.Engine(workers=options.workers or None, device=options.device):
        for part in options.parts:
            part(Client.current() if options.workers else None, options)
