"""How the benchmarks take their options, and how every figure is taken, checked and printed."""

import argparse
import re
import resource
import statistics
import time
from pathlib import Path

import numpy as np

SOLVED = (
    "poisson2d:128",
    "poisson2d:1024",
    "poisson2d:4096",
    "diffusion3d:200",
    "diffusion27:128",
    "mesh2d:2000000",
)
GRAPH = "rmat:22"


def option_parser(docstring, *parts):
    """If the script has `parts`, `options.parts` is those of the functions that the user names."""
    parser = argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    by_name = {part.__name__: part for part in parts}

    def part(name):
        if name not in by_name:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(by_name)}")
        return by_name[name]

    if parts:
        parser.add_argument("parts", nargs="*", type=part, default=parts, help=", ".join(by_name))
    return parser


def named_problems(docstring, usual):
    """For a script that has no other options."""
    parser = option_parser(docstring)
    parser.add_argument("problems", nargs="*", default=usual, help=f"default: {' '.join(usual)}")
    return parser.parse_args().problems


def timed(work, wait=tuple):
    """Its seconds and its result. `wait` waits for the device."""
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def race(calls, repeats, wait=tuple):
    """Each contender's median milliseconds, and its answer from a first call that is not timed.

    They take turns, so noise falls on all alike.
    """
    answers, times = {who: call() for who, call in calls.items()}, {who: [] for who in calls}
    for _ in range(repeats):
        for who, call in calls.items():
            times[who].append(1e3 * timed(call, wait)[0])
    return {who: statistics.median(each) for who, each in times.items()}, answers


def per_iteration(run, few, many, repeats=5):
    """Microseconds an iteration. `run(n)` does n iterations and waits for the device.

    It is the difference between a long run and a short one, so no one's set-up is counted.
    """
    return interleaved({"only": stopwatch(run)}, few, many, repeats)["only"]


def stopwatch(run):
    return lambda iterations: timed(lambda: run(iterations))[0]


def interleaved(stopwatches, few, many, repeats):
    """Each contender's microseconds an iteration. They take turns, so noise falls on all alike.

    It is NaN if the noise is so great that the long run seems no longer than the short one.
    """
    pairs = {who: [] for who in stopwatches}
    for seconds in stopwatches.values():
        seconds(few)
    for _ in range(repeats):
        for who, seconds in stopwatches.items():
            pairs[who].append((seconds(few), seconds(many)))
    times = {}
    for who, taken in pairs.items():
        short, long = map(statistics.median, zip(*taken, strict=True))
        times[who] = (long - short) / (many - few) * 1e6 if long > short else np.nan
    return times


def spans(matrix):
    """Few and many iterations, and repeats, at which the difference dwarfs a GPU's noise."""
    if matrix.nnz > 2e7:
        return 100, 300, 5
    return (100, 1100, 5) if matrix.nnz > 1e6 else (100, 3100, 7)


def span_lasting(run, seconds, most):
    """Few and many iterations, such that many take about `seconds` but are at most `most`."""
    few, many = 2, 8
    overhead = min(stopwatch(run)(few) for _ in range(2))
    while (taken := stopwatch(run)(many) - overhead) < seconds / 4 and many < most:
        many *= 4
    return few, min(most, few + max(8, round((many - few) * seconds / max(taken, seconds / 4))))


def peak_rss():
    """The most bytes that this process has had resident."""
    if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
        return int(found[1]) * 1024
    # Only for kernels without VmHWM: this one survives exec, so it may be the parent's peak.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def require_close(who, actual, expected, tolerance=1e-8):
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise SystemExit(f"{who} has the wrong answer: relative error {error:.1e}")


def on_host(x):
    return x.get() if hasattr(x, "get") else np.asarray(x)


def require_solved(who, matrix, x, b, rtol=1e-8):
    """Solvers stop by their running residual, which the true one may exceed a little."""
    require_close(who, matrix @ on_host(x), b, 2 * rtol)


def right_hand_side(matrix):
    return np.random.default_rng(0).standard_normal(matrix.shape[0])


def microseconds(time):
    return f"{time:,.{0 if time >= 100 else 1}f}"


def print_rows(rows):
    """Each row maps the headings to its cells, and is printed as soon as it comes."""
    for number, row in enumerate(rows):
        if number == 0:
            print(f"\n| {' | '.join(row)} |")
            print("| --- " + "| ---: " * (len(row) - 1) + "|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
    print()  # or Markdown would take a line of text after it for another row


def with_ratios(title, times, ratios):
    """Rows, from each problem's times by contender. `ratios` maps a heading to (peer, ours)."""
    found = {
        heading: {name: own[peer] / own[ours] for name, own in times.items()}
        for heading, (peer, ours) in ratios.items()
    }
    for name, own in times.items():
        cells = {who: microseconds(taken) for who, taken in own.items()}
        yield {title: f"`{name}`"} | cells | {k: f"{each[name]:.2f}" for k, each in found.items()}
    if len(times) > 1:
        means = {k: f"{statistics.geometric_mean(each.values()):.2f}" for k, each in found.items()}
        yield {title: "geometric mean"} | dict.fromkeys(cells, "") | means
